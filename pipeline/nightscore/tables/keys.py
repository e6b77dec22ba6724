"""The only module that normalizes keys: for output files, for joins, and for hashes."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from nightscore.errors import DataError, summarize_error
from nightscore.model.features import is_number, is_text

_VIEW_REPLACEMENTS = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}


def get_output_key_type(data_type: pa.DataType) -> pa.DataType:
    """Return the type that a key or pass-through column of `data_type` has in the scores."""
    if pa.types.is_dictionary(data_type):
        return get_output_key_type(data_type.value_type)
    if data_type in _VIEW_REPLACEMENTS:  # Parquet stores both alike; few Arrow kernels take views
        return _VIEW_REPLACEMENTS[data_type]
    if pa.types.is_timestamp(data_type) and data_type.unit == "ns":  # Spark cannot read these
        return pa.timestamp("us", data_type.tz)
    return data_type


def cast_key(column: pa.Array, field: pa.Field) -> pa.Array:
    """Cast `column` losslessly to the type of the output `field`.

    Input files may differ in a key's width (int32 and int64), but not in its kind (int and text).
    """
    if column.type == field.type:
        return column
    try:
        input_type = get_output_key_type(column.type)
        if getattr(input_type, "tz", None) and getattr(field.type, "tz", None):
            input_type = field.type  # an instant is the same in every time zone
        schemas = [pa.schema([field]), pa.schema([(field.name, input_type)])]
        pa.unify_schemas(schemas, promote_options="permissive")
        return column.cast(field.type)
    except pa.ArrowException as error:
        raise DataError(
            f"Key {field.name!r} has type {column.type}, which cannot be written unchanged as "
            f"{field.type} ({summarize_error(error)}). Give it that type in every file."
        ) from error


@dataclass(frozen=True)
class KeyNormalizer:
    """Makes the keys of several tables comparable.

    A key that is a signed integer in every table becomes int64. Any other key becomes text. If
    some table stores a key as a number, its text in other tables is read as a number: "007" is 7.
    """

    is_integer: dict[str, bool]  # by key name
    numeric_names: frozenset[str]  # the keys that are numbers in at least one table

    @classmethod
    def from_schemas(cls, *schemas: pa.Schema) -> Self:
        """Build a normalizer for the tables' `schemas`, of which the first has only the keys."""
        is_integer = {
            name: all(pa.types.is_signed_integer(schema.field(name).type) for schema in schemas)
            for name in schemas[0].names
        }
        numeric_names = frozenset(
            name
            for name in is_integer
            if any(is_number(schema.field(name).type) for schema in schemas)
        )
        return cls(is_integer, numeric_names)

    @property
    def columns(self) -> list[str]:
        """The names of the normalized columns. They are generated, so SQL needs no quoting."""
        return [f"k{index}" for index in range(len(self.is_integer))]

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema of the normalized columns."""
        types = [pa.int64() if value else pa.string() for value in self.is_integer.values()]
        return pa.schema(zip(self.columns, types, strict=True))

    def read(self, batch: pa.RecordBatch | pa.Table) -> dict[str, pa.Array]:
        """Return the normalized keys of `batch`, under the names in `columns`."""
        table = pa.table(batch)
        return {
            column_name: self._normalize_key(name, table[name]).combine_chunks()
            for column_name, name in zip(self.columns, self.is_integer, strict=True)
        }

    def _normalize_key(self, name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
        try:
            if self.is_integer[name]:
                return column.cast(pa.int64())
            text = _format_key(to_storage_type(column))
            if name in self.numeric_names and is_text(column.type):
                return _strip_zeros(pc.utf8_trim_whitespace(text))
            return text
        except pa.ArrowException as error:
            raise DataError(
                f"Key {name!r} has type {column.type}, which cannot be matched "
                f"({summarize_error(error)}). Give it the same primitive type in every table."
            ) from error


def _format_key(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column` as text that is equal for equal values, whatever their types."""
    data_type = column.type
    binary_tests = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary)
    if any(is_binary(data_type) for is_binary in binary_tests):
        texts = [None if value is None else value.hex() for value in column.to_pylist()]
        return pa.chunked_array([texts], pa.string())
    if pa.types.is_floating(data_type):  # one null turns a pandas integer column into floats
        fits_int64 = pc.less(pc.abs(column), 2.0**63)
        is_integral = pc.and_(pc.equal(column, pc.floor(column)), fits_int64)
        integers = pc.if_else(is_integral, column, None).cast(pa.int64())
        return pc.coalesce(integers.cast(pa.string()), column.cast(pa.string()))
    if pa.types.is_timestamp(data_type):  # writers differ in the unit, and in how they name UTC
        column = column.cast(pa.timestamp("us"))
    text = column.cast(pa.string())
    if pa.types.is_timestamp(data_type) or pa.types.is_decimal(data_type):
        return pc.replace_substring_regex(text, r"\.0+$", "")
    return text


def to_storage_type(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Unwrap a `column` of an extension type, such as UUID, which Arrow cannot sort or compare."""
    return column.cast(getattr(column.type, "storage_type", column.type))


def normalize_key_for_hashing(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column` in a form that hashes alike as text (from CSV) and as numbers (from Parquet).

    The hashes identify the rows that stored versions trained on, so this output must never change.
    """
    if pa.types.is_nested(column.type):
        return pa.chunked_array([[*map(str, column.to_pylist())]])
    if pa.types.is_floating(column.type):
        with suppress(pa.ArrowInvalid):  # one null turns a pandas integer column into floats
            column = pc.if_else(pc.is_nan(column), None, column).cast(pa.int64())
    if not (is_text(column.type) or is_number(column.type)):
        return column
    text = column.cast(pa.large_string())
    if pa.types.is_integer(column.type):
        return text
    return _strip_zeros(text)


def to_hashable_key(column: pa.Array) -> pa.Array:
    """Return a `column` without nulls as int64 or large_binary, with equal values still equal."""
    data_type = column.type
    if pa.types.is_dictionary(data_type):
        return to_hashable_key(column.dictionary_decode())
    if isinstance(column, pa.ExtensionArray):
        return to_hashable_key(column.storage)
    if pa.types.is_integer(data_type) or pa.types.is_boolean(data_type):
        return column.cast(pa.int64(), safe=False)
    if pa.types.is_nested(data_type):
        return pa.array(map(repr, column.to_pylist()), pa.large_binary())
    if pa.types.is_primitive(data_type) or pa.types.is_decimal(data_type):
        column = column.view(pa.binary(data_type.byte_width))
    return column.cast(pa.large_binary())


def _strip_zeros(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Remove the leading zeros and a zero fraction from each value that spells an integer."""
    return pc.replace_substring_regex(text, r"^(-?)0*(\d+)(\.0+)?$", r"\1\2")
