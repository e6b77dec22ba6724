"""Verifies that an export, read by its real loader, gives the same scores as the model."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from nightscore.config.exports import Export
from nightscore.conversion.exporters.pipeline import ExportLayout, create_exporter
from nightscore.conversion.parity import reference_loader
from nightscore.conversion.parity.loader_process import score_in_subprocess
from nightscore.errors import ModelError
from nightscore.execution.spark.errors import translate_spark_errors
from nightscore.model.columns import find_columns
from nightscore.model.features import Feature
from nightscore.model.model import Model
from nightscore.model.vectors import convert_scipy_matrix

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

TOLERANCE = 1e-6
_MAX_SPARK_DECIMAL_PRECISION = 38


@dataclass(frozen=True)
class ParityCase:
    """An export of `model` in `directory`, and the `tables` to score with it."""

    model: Model
    directory: Path
    layout: ExportLayout
    tables: Sequence[pa.Table]

    def predict_all_rows(self, table: pa.Table) -> np.ndarray:
        """Return the model's scores for `table` without applying `where`, as an export does."""
        return replace(self.model, population=None).predict(table)


def compute_max_errors(
    cases: Sequence[ParityCase], export: Export, spark: SparkSession | None = None
) -> list[float]:
    """Return the largest difference between the loader's and the model's scores in each of `cases`.

    A difference is absolute for scores up to 1, and relative above that. The loader of `export`
    runs in `spark` or, without a session, in a new process.
    """
    with TemporaryDirectory() as temporary_directory:
        requests = [
            _write_request(case, export, Path(temporary_directory, str(index)))
            for index, case in enumerate(cases)
        ]
        if spark is None:
            results = score_in_subprocess(requests, export, Path(temporary_directory))
        else:
            with translate_spark_errors():
                results = [reference_loader.score_tables(spark, request) for request in requests]
    return [
        max(map(_compute_max_error, map(case.predict_all_rows, case.tables), scores, strict=True))
        for case, scores in zip(cases, results, strict=True)
    ]


def check_parity(export: Export, max_error: float) -> None:
    """Raise ModelError if `max_error`, measured for `export`, exceeds the tolerance."""
    if max_error > TOLERANCE:
        raise ModelError(
            f"The scores of the {export.name} export differ from the model's by up to "
            f"{max_error:.2g}, and the limit is {TOLERANCE:g}, so the export was discarded. "
            "Check the loader's version, or use another target."
        )


def _compute_max_error(expected: np.ndarray, scores: list[Any]) -> float:
    actual = np.array(scores, np.float64)
    if expected.ndim == 1 and actual.ndim == 2:
        expected = np.stack([1 - expected, expected], axis=1)
    if expected.shape != actual.shape:
        return float("inf")
    with np.errstate(invalid="ignore"):
        is_equal = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
        errors = np.where(is_equal, 0, np.abs(expected - actual) / np.maximum(1, np.abs(expected)))
    return float(np.where(np.isnan(errors), np.inf, errors).max())


def _write_request(case: ParityCase, export: Export, directory: Path) -> dict[str, Any]:
    """Write the tables of `case` into `directory`, and return the loader's request for them."""
    directory.mkdir()
    paths = [directory / f"{index}.parquet" for index in range(len(case.tables))]
    for table, path in zip(case.tables, paths, strict=True):
        indices = find_columns(
            [feature.name for feature in case.model.features], table.column_names
        )
        inputs = [table.column(index) for index in indices]
        if case.layout.features_column:
            columns = {case.layout.features_column: _assemble_vectors(case.model, inputs)}
        else:
            columns = {
                feature.name: _cast_for_spark(feature, column)
                for feature, column in zip(case.model.features, inputs, strict=True)
            }
        columns[reference_loader.ROW_NUMBER_COLUMN] = np.arange(len(table))
        pq.write_table(pa.table(columns), path)
    # Without the scheme, Spark would resolve the paths on the cluster's file system.
    return asdict(case.layout) | {
        "path": f"file:{case.directory.resolve()}",
        "in_jvm": export.target == "xgboost4j",
        "tables": [f"file:{path}" for path in paths],
    }


def _cast_for_spark(feature: Feature, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column` in its own type if Spark has that type, and else in the nearest one."""
    if feature.size:
        return convert_scipy_matrix(_to_csr(feature, column))
    if feature.is_text:
        return column.cast(pa.large_string())
    is_too_wide = (
        pa.types.is_decimal(column.type) and column.type.precision > _MAX_SPARK_DECIMAL_PRECISION
    )
    if column.null_count == len(column) or column.type == pa.float16() or is_too_wide:
        return column.cast(pa.float64())
    return column


def _to_csr(feature: Feature, column: pa.ChunkedArray) -> sparse.csr_array:
    """Each row's indices are sorted and distinct, as Spark requires."""
    rows, _ = feature.read_vectors(column)
    shape = (len(column), feature.size)
    matrix = sparse.csr_array((rows.values, rows.indices, rows.offsets), shape, copy=True)
    matrix.sum_duplicates()
    return matrix


def _assemble_vectors(model: Model, columns: list[pa.ChunkedArray]) -> pa.Array:
    """Return the input vectors that the user of a bare stage must assemble from `columns`."""
    exporter = create_exporter(model)
    components = []
    for index, (feature, column) in enumerate(zip(model.features, columns, strict=True)):
        if feature.size:
            components.append(_to_csr(feature, column))
        else:
            components += exporter.encode_components(index, column)
    if any(map(sparse.issparse, components)):
        row_count = len(columns[0])
        blocks = [sparse.csr_array(item.reshape(row_count, -1), dtype=float) for item in components]
        return convert_scipy_matrix(sparse.hstack(blocks))
    return pa.array(list(np.stack(components, axis=1, dtype=np.float64)))
