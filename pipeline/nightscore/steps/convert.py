"""The `convert` command: writes any model for one of Spark's loaders."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from nightscore.config.exports import Export
from nightscore.conversion.exporters.pipeline import ExportLayout, create_exporter, write_export
from nightscore.conversion.importers.readers import ORIGINAL_FILE
from nightscore.conversion.parity.test_inputs import generate_test_rows
from nightscore.conversion.parity.verification import ParityCase, check_parity, compute_max_errors
from nightscore.errors import ServiceError, SettingsError, is_uri
from nightscore.model.model import Model
from nightscore.serialization import stored_as
from nightscore.tables.files import write_atomically

# The names in an export's directory.
_REQUIRED_NAMES = {ORIGINAL_FILE, "metadata"}
_ALLOWED_NAMES = _REQUIRED_NAMES | {"stages", "data", "model"}


@dataclass(frozen=True)
class ConvertResult:
    """A written export. `max_error` is None, and `row_count` is 0, unless it was verified."""

    target: str
    directory: str = stored_as("folder")
    layout: ExportLayout = stored_as("layout")
    features: list[str] = stored_as("features")  # raw columns, or a bare stage's components
    max_error: float | None = stored_as("gap")
    row_count: int = stored_as("rows")


def convert_model(
    model: Model, export: Export, output_path: str, *, bare: bool = False, verify: bool = False
) -> ConvertResult:
    """Write `model` for the loader of `export` into the directory `output_path`.

    Only an earlier export is replaced. `bare` writes the model stage alone. With `verify`, an
    export whose scores differ from the model's raises ModelError and is not written.
    """
    directory = _resolve_output_directory(output_path)
    max_error = None
    row_count = 0
    with TemporaryDirectory() as temporary_directory:
        staged = Path(temporary_directory, "model")
        layout = write_export(model, export, staged, bare=bare)
        if verify:
            rows = generate_test_rows(model)
            row_count = len(rows)
            [max_error] = compute_max_errors([ParityCase(model, staged, layout, [rows])], export)
            check_parity(export, max_error)
        _replace_directory(directory, staged)
    features = _describe_vector(model, export) if bare else model.feature_names
    return ConvertResult(export.name, str(directory), layout, features, max_error, row_count)


def _resolve_output_directory(output_path: str) -> Path:
    if is_uri(output_path):
        raise SettingsError(
            "--out is a URI, but must be a local directory. Write there, then copy the directory."
        )
    directory = Path(output_path).expanduser().resolve()
    if directory.exists():
        paths = directory.iterdir() if directory.is_dir() else [directory]
        names = {path.name for path in paths}
        if names and not _REQUIRED_NAMES <= names <= _ALLOWED_NAMES:
            raise SettingsError(
                f"{directory} contains something other than an earlier export. "
                "Set --out to a new directory."
            )
    return directory


def _replace_directory(directory: Path, source: Path) -> None:
    try:
        with write_atomically(directory) as temporary_path:
            shutil.copytree(source, temporary_path)
            if directory.exists():  # a rename cannot replace a directory that has files
                directory.rename(temporary_path.with_name(temporary_path.name + ".old"))
    except OSError as error:
        raise ServiceError(f"Cannot write {directory}: {error}. Choose another --out.") from error


def _describe_vector(model: Model, export: Export) -> list[str]:
    exporter = create_exporter(model, export)
    indices = range(len(model.features))
    return [line for index in indices for line in exporter.describe_components(index)]
