"""The daily pipeline's export step: writes a version for Spark's loaders, and verifies parity."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from nightscore.config.exports import Export
from nightscore.context import Context
from nightscore.conversion.exporters.pipeline import get_default_export, write_export
from nightscore.conversion.parity.test_inputs import generate_test_rows
from nightscore.conversion.parity.verification import ParityCase, check_parity, compute_max_errors
from nightscore.errors import ModelError
from nightscore.model.model import Model
from nightscore.model_refs import load_version
from nightscore.registry.records import PARITY_TAG, Provenance
from nightscore.registry.store import Version
from nightscore.serialization import stored_as
from nightscore.steps.training_data import read_unseen_rows

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_MAX_HOLDOUT_ROWS = 5000


@dataclass(frozen=True)
class ExportResult:
    """The exports of a version. `max_errors` has each target's largest score difference."""

    model: str
    version: int
    max_errors: dict[str, float] = stored_as("gaps")
    row_count: int = stored_as("rows")


def export_version(context: Context, name: str, version_number: int) -> ExportResult:
    """Write and verify the `exports` of version `version_number` of model `name`.

    They are logged in the version's run. Raises ModelError if an export's scores differ.
    """
    exports = context.project.get_model(name).exports
    if exports == []:
        return ExportResult(name, version_number, {}, 0)
    registry = context.registry
    version = registry.get_version(name, version_number)
    if version.run_id is None:
        raise ModelError(f"{version.uri} has no run to log exports in. Use `nightscore convert`.")
    model = load_version(registry, version).model
    tables = [generate_test_rows(model), *_sample_holdout(context, version, model)]
    with TemporaryDirectory() as directory:
        try:
            max_errors = {
                export.name: _write_and_verify(context, model, export, Path(directory), tables)
                for export in exports or [get_default_export(model)]
            }
        except ModelError:  # other errors, such as a Spark failure, say nothing about the export
            registry.set_tag(version, PARITY_TAG, "failed")
            raise
        registry.log_artifacts(version.run_id, Path(directory), "exports")
    metrics = {f"parity_gap_{target}": max_error for target, max_error in max_errors.items()}
    registry.log_run_data(version.run_id, {}, metrics)
    registry.set_tag(version, PARITY_TAG, "passed")
    return ExportResult(name, version_number, max_errors, sum(map(len, tables)))


def _write_and_verify(
    context: Context, model: Model, export: Export, parent: Path, tables: list[pa.Table]
) -> float:
    directory = parent / export.name
    case = ParityCase(model, directory, write_export(model, export, directory), tables)
    spark = _get_usable_session(context, export)
    [max_error] = compute_max_errors([case], _resolve_paths(export, context.project.root), spark)
    check_parity(export, max_error)
    return max_error


def _sample_holdout(context: Context, version: Version, model: Model) -> list[pa.Table]:
    provenance = Provenance.from_version(version)
    if provenance is None:
        return []
    rows = read_unseen_rows(context, version.name, provenance.day, [(version, model)])
    if rows is None:
        return []
    row_count = min(len(rows), _MAX_HOLDOUT_ROWS)
    return [rows.table.take(np.linspace(0, len(rows) - 1, row_count).astype(np.int64))]


def _get_usable_session(context: Context, export: Export) -> SparkSession | None:
    """The project's session lacks XGBoost4J's jars, and a cluster cannot read local files."""
    if export.target == "xgboost4j" or export.python or export.java:
        return None
    spark = context.executor.get_spark()
    return spark if str(spark.conf.get("spark.master")).startswith("local") else None


def _resolve_paths(export: Export, root: Path) -> Export:
    def resolve_path(path: str) -> str:
        return str(root / Path(path).expanduser())

    def resolve_command(command: str | None) -> str | None:
        """A name without a slash is left for the PATH lookup."""
        return resolve_path(command) if command and "/" in command else command

    paths = {
        "jars": [resolve_path(path) for path in export.jars],
        "python": resolve_command(export.python),
        "java": resolve_command(export.java),
    }
    return export.model_copy(update=paths)
