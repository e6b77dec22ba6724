"""Writes CSV files whose text a spreadsheet displays and never evaluates as a formula."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from nightscore.errors import DataError, summarize_error

# Leading apostrophes match too, so that removing one always restores the original value.
_FORMULA_PATTERN = r"^'*(\s*[=+\-@＝＋－＠]|[\t\r\n])"  # noqa: RUF001
_SIGNED_NUMBER_PATTERN = r"^[+-]\d+(\.\d+)?$"


def write_csv(table: pa.Table, path: Path) -> dict[str, int]:
    """Write `table` to `path`, with an apostrophe before any text that would start a formula.

    Returns the number of escaped values for each column that has any.
    """
    columns = []
    escaped_counts = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if _can_contain_formula(column.type):
            column, escaped_count = _escape_formulas(_cast_to_string(name, column))
            if escaped_count:
                escaped_counts[name] = escaped_count
        columns.append(column)
    header, _ = _escape_formulas(pa.chunked_array([table.column_names], pa.large_string()))
    csv.write_csv(pa.table(columns, names=header.to_pylist()), str(path))
    return escaped_counts


def _can_contain_formula(data_type: pa.DataType) -> bool:
    return not (
        pa.types.is_integer(data_type)
        or pa.types.is_floating(data_type)
        or pa.types.is_decimal(data_type)
        or pa.types.is_boolean(data_type)
        or pa.types.is_temporal(data_type)
    )


def _cast_to_string(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    try:
        return column.cast(pa.large_string())
    except pa.ArrowException as error:
        raise DataError(
            f"CSV cannot store the column {name!r} ({summarize_error(error)}). "
            "Write Parquet instead."
        ) from error


def _escape_formulas(column: pa.ChunkedArray) -> tuple[pa.ChunkedArray, int]:
    is_formula = pc.and_not(
        pc.match_substring_regex(column, _FORMULA_PATTERN),
        pc.match_substring_regex(column, _SIGNED_NUMBER_PATTERN),
    )
    escaped = pc.utf8_replace_slice(column, 0, 0, "'")
    return pc.if_else(is_formula, escaped, column), pc.sum(is_formula).as_py() or 0
