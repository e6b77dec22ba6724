"""The rows that a `where` predicate selects. DuckDB evaluates it, for every caller."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nightscore.errors import DataError, summarize_error
from nightscore.model.columns import find_columns
from nightscore.model.features import is_number, is_text
from nightscore.model.inputs import read_columns
from nightscore.model.predicates import compile_predicate, open_cursor, parse_predicate

type ColumnKind = Literal["number", "text", "boolean", "time"]
type Column = pa.Array | pa.ChunkedArray

_TYPES = {
    "number": pa.float64(),
    "text": pa.string(),
    "boolean": pa.bool_(),
    "time": pa.timestamp("us"),
}
# These are not converted: a float32 of 0.1 must stay equal to the literal 0.1.
_EXACT_NUMBER_TYPES = {pa.float32(), pa.uint64()}


@dataclass(frozen=True)
class Population:
    """The rows for which the SQL `predicate` is true, which excludes those for which it is null.

    Each of `columns` is first converted to its entry in `kinds`, which training determines, so the
    result does not depend on the file format or the reader. NaN is null.
    """

    predicate: str
    columns: tuple[str, ...]
    kinds: tuple[ColumnKind, ...]

    @classmethod
    def from_schema(cls, predicate: str, schema: pa.Schema) -> Self:
        """Return the population of `predicate`, after checking it against the table's `schema`."""
        columns = parse_predicate(predicate)
        types = _find_types(predicate, columns, schema)
        population = cls(predicate, columns, tuple(map(_get_kind, types)))
        population._evaluate([pa.nulls(0) for _ in columns])
        return population

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self:
        """Read the `document` that `to_document` returned."""
        kinds = document["columns"]
        if unknown_kinds := set(kinds.values()) - _TYPES.keys():
            raise ValueError(f"`where` has the unknown column type {unknown_kinds.pop()!r}")
        return cls(document["sql"], tuple(kinds), tuple(kinds.values()))

    def to_document(self) -> dict[str, Any]:
        """Return the model file's `where` entry."""
        return {"sql": self.predicate, "columns": dict(zip(self.columns, self.kinds, strict=True))}

    @property
    def column_types(self) -> dict[str, pa.DataType]:
        """The types to parse `columns` as, in a format without types."""
        return {
            name: pa.string() if kind == "time" else _TYPES[kind]
            for name, kind in zip(self.columns, self.kinds, strict=True)
        }

    def compute_mask(self, table: Any) -> np.ndarray:
        """Return a Boolean mask of the members among the rows of `table`, a table with names."""
        return self._evaluate(read_columns(table, list(self.columns)).arrays)

    def check_schema(self, schema: pa.Schema) -> None:
        """Raise if a table with `schema` lacks one of `columns`."""
        _find_types(self.predicate, self.columns, schema)

    def _evaluate(self, arrays: Sequence[Column]) -> np.ndarray:
        import duckdb

        expression = compile_predicate(self.predicate)
        try:
            arrays = list(map(_convert_column, arrays, self.kinds, strict=True))
            with open_cursor() as cursor:
                rows = cursor.from_arrow(pa.Table.from_arrays(arrays, list(self.columns)))
                result = rows.select(expression).to_arrow_table()
        except (duckdb.Error, pa.ArrowException) as error:
            kinds = ", ".join(map("{} ({})".format, self.columns, self.kinds, strict=True))
            raise DataError(
                f"`where` is {self.predicate!r}, which cannot be evaluated on {kinds}: "
                f"{summarize_error(error)}. Correct the values, or add a CAST."
            ) from error
        chunks = [np.from_dlpack(chunk) for chunk in result.column(0).chunks if len(chunk)]
        return np.concatenate([np.empty(0, np.uint8), *chunks]).view(bool)


def mask_rows(scores: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `scores`, whose first axis is rows, with NaN where `mask` is false."""
    return (scores.T * build_mask_factors(mask)).T


def build_mask_factors(mask: np.ndarray) -> np.ndarray:
    """Return 1 where `mask` is true, and else NaN. Multiplying by it is exact and branch-free."""
    with np.errstate(invalid="ignore"):
        ones = mask.astype(np.float32)
        return ones / ones


def _get_value_type(data_type: pa.DataType) -> pa.DataType:
    return data_type.value_type if pa.types.is_dictionary(data_type) else data_type


def _find_types(predicate: str, columns: Sequence[str], schema: pa.Schema) -> list[pa.DataType]:
    try:
        return [schema.field(index).type for index in find_columns(columns, schema.names)]
    except DataError as error:
        hint = " Text values need single quotes." if '"' in predicate else ""
        raise DataError(f"`where` is {predicate!r}: {error}{hint}") from error


def _get_kind(data_type: pa.DataType) -> ColumnKind:
    data_type = _get_value_type(data_type)
    if pa.types.is_boolean(data_type):
        return "boolean"
    if pa.types.is_date(data_type) or pa.types.is_timestamp(data_type):
        return "time"
    return "number" if is_number(data_type) else "text"


def _convert_column(column: Column, kind: ColumnKind) -> Column:
    """Return `column` in the type of `kind`. Instants are converted to UTC."""
    column = column.cast(_get_value_type(column.type))
    is_float = pa.types.is_floating(column.type)
    if is_float and pc.any(pc.is_nan(column)).as_py():
        column = pc.if_else(pc.is_nan(column), pa.nulls(1, column.type)[0], column)
    if kind == "number" and column.type in _EXACT_NUMBER_TYPES:
        return column
    if kind == "number" and pa.types.is_integer(column.type):
        return column.cast(pa.int64())  # arithmetic on a narrow type could overflow
    if kind == "time" and is_text(column.type):
        with suppress(pa.ArrowInvalid):  # Arrow needs a zoned type for text that has a UTC offset
            column = column.cast(pa.timestamp("us", "UTC"))
    return column.cast(_TYPES[kind], safe=False)
