"""Maps the columns of a Parquet file to the columns that Spark would read from it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

from nightscore.errors import DataError
from nightscore.model.columns import find_columns
from nightscore.tables.formats.rebase import LegacyCalendar, is_calendar_dependent

# Metadata of a declared field. Without these keys, the field's name identifies its file column.
FIELD_ID_KEY = b"PARQUET:field_id"
FILE_COLUMN_KEY = b"file_column"
_SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"


@dataclass(frozen=True)
class ColumnPlan:
    """Which columns to decode from one file, and how to convert the decoded batches."""

    schema: pa.Schema  # of the converted batches
    file_columns: list[str | None]  # for each field of `schema`; None if the file lacks it
    calendars: dict[str, LegacyCalendar]  # by file column, for those that must be rebased

    @classmethod
    def from_file(
        cls, file: pq.ParquetFile, columns: Sequence[str], declared_schema: pa.Schema | None
    ) -> Self:
        """Plan to read `columns` from `file`, with the types of `declared_schema` if given."""
        file_schema = get_file_schema(file)
        schema = file_schema if declared_schema is None else declared_schema
        fields = [schema.field(index) for index in find_columns(columns, schema.names)]
        if declared_schema is None:
            file_fields = fields
        else:
            file_fields = _match_declared_fields(fields, file_schema)
        output_fields = [
            pa.field(name, field.type) for name, field in zip(columns, fields, strict=True)
        ]
        return cls(
            pa.schema(output_fields),
            [None if field is None else field.name for field in file_fields],
            _find_calendars(file, [field for field in file_fields if field is not None]),
        )

    @property
    def read_columns(self) -> list[str]:
        """The names of the file columns to decode."""
        return [name for name in dict.fromkeys(self.file_columns) if name is not None]

    def convert(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return `batch`, which has the `read_columns`, with the names and types of `schema`."""
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        for name, calendar in self.calendars.items():
            array = arrays[name]
            if pa.types.is_timestamp(array.type):  # INT96 is decoded without a time zone
                array = array.view(pa.timestamp(array.type.unit, "UTC"))
            arrays[name] = calendar.rebase_column(name, array)
        columns = [
            pa.nulls(len(batch), self.schema.field(index).type) if name is None else arrays[name]
            for index, name in enumerate(self.file_columns)
        ]
        return pa.RecordBatch.from_arrays(columns, schema=self.schema)


def get_file_schema(file: pq.ParquetFile) -> pa.Schema:
    """Return the schema of `file`, with Spark's types where they differ from Arrow's."""
    schema = file.schema_arrow
    types = schema.types
    replaced_types: dict[str, pa.DataType] = {}
    if any(map(pa.types.is_timestamp, types)):
        # Spark reads INT96 as an instant. Without a time zone, a key would become a local time.
        replaced_types |= dict.fromkeys(_list_int96_columns(file), pa.timestamp("us", "UTC"))
    if any(map(pa.types.is_binary, types)):
        replaced_types |= dict.fromkeys(_list_spark_string_columns(file), pa.string())
    if not replaced_types:
        return schema
    return pa.schema(
        field.with_type(replaced_types.get(field.name, field.type)) for field in schema
    )


def _list_int96_columns(file: pq.ParquetFile) -> list[str]:
    return [column.path for column in file.schema if column.physical_type == "INT96"]


def _list_spark_string_columns(file: pq.ParquetFile) -> list[str]:
    """Return the strings of the Spark schema in the footer, which overrides Parquet's own types."""
    try:
        fields = json.loads((file.metadata.metadata or {})[_SPARK_SCHEMA_KEY])["fields"]
    except KeyError, ValueError:
        return []
    return [field["name"] for field in fields if field["type"] == "string"]


def _match_declared_fields(
    fields: Sequence[pa.Field], file_schema: pa.Schema
) -> list[pa.Field | None]:
    """Return the file's field for each of the declared `fields`, or None if the file lacks it."""
    names = file_schema.names
    folded_names = {name.casefold() for name in names}
    if any(FIELD_ID_KEY in (field.metadata or {}) for field in fields):
        fields_by_id = {(field.metadata or {}).get(FIELD_ID_KEY): field for field in file_schema}
        if None in fields_by_id:
            raise DataError(
                f"Column {fields_by_id[None].name!r} has no field ID, which its table needs to "
                "identify it. Rewrite the file with the table's own engine."
            )
        matches = [fields_by_id.get(field.metadata[FIELD_ID_KEY]) for field in fields]
    else:
        stored_names = [
            (field.metadata or {}).get(FILE_COLUMN_KEY, b"").decode() or field.name
            for field in fields
        ]
        present_names = [name for name in stored_names if name.casefold() in folded_names]
        indices = dict(zip(present_names, find_columns(present_names, names), strict=True))
        matches = [
            file_schema.field(indices[name]) if name in indices else None for name in stored_names
        ]
    for field, match in zip(fields, matches, strict=True):
        if match is None and not field.nullable:
            raise DataError(
                f"Column {field.name!r} is missing, and its table requires a value. Rewrite the "
                "file with the table's own engine."
            )
    return matches


def _find_calendars(file: pq.ParquetFile, fields: Sequence[pa.Field]) -> dict[str, LegacyCalendar]:
    names = [field.name for field in fields if is_calendar_dependent(field.type)]
    if not names:
        return {}
    metadata = file.metadata.metadata or {}
    int96_columns = set(_list_int96_columns(file))
    return {
        name: calendar
        for name in names
        if (calendar := LegacyCalendar.from_footer(metadata, is_int96=name in int96_columns))
    }
