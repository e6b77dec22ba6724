"""Partition columns, whose values come from directory names (`region=eu`) or a table's log."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from nightscore.tables.files import DataFile
from nightscore.tables.formats.values import ValueParser
from nightscore.tables.formats.wrapper import WrapperFormat
from nightscore.tables.source import ColumnTypes, FileSplit, Source

_NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"
_CANONICAL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def parse_partition_values(relative_path: str) -> dict[str, str | None]:
    """Return the `name=value` components of `relative_path`, unescaped."""
    pairs = (part.split("=", 1) for part in relative_path.split("/") if "=" in part)
    return {
        unquote(name): None if value == _NULL_PARTITION_VALUE else unquote(value)
        for name, value in pairs
    }


def get_partition_values(root: str, paths: Sequence[str]) -> dict[str, dict[str, str | None]]:
    """Return, for each of `paths`, the values in the directory names between `root` and it.

    Names that differ only in letter case are one column, which has the first spelling.
    """
    spellings: dict[str, str] = {}
    values_by_path = {}
    for path in paths:
        values = parse_partition_values(path[len(root) :].rpartition("/")[0])
        values_by_path[path] = {
            spellings.setdefault(name.casefold(), name): value for name, value in values.items()
        }
    return values_by_path


def infer_partition_schema(
    values_by_path: Mapping[str, Mapping[str, str | None]], column_types: ColumnTypes
) -> pa.Schema:
    """Return the partition columns of `values_by_path`, typed as `column_types` requests.

    Any other column is an integer only if all its values are canonical, so `007` stays a string.
    """
    requested_types = {name.casefold(): data_type for name, data_type in column_types.items()}
    types = {}
    for name in dict.fromkeys(name for values in values_by_path.values() for name in values):
        texts = {values.get(name) or "0" for values in values_by_path.values()}
        inferred_type = pa.int64() if all(map(_CANONICAL_INTEGER.fullmatch, texts)) else pa.string()
        types[name] = requested_types.get(name.casefold()) or inferred_type
    return pa.schema(types)


@dataclass(frozen=True)
class PartitionedFormat(WrapperFormat):
    """Adds partition columns to `file_format`. They override file columns of the same name."""

    partition_schema: pa.Schema
    values_by_path: Mapping[str, Mapping[str, Any]]
    has_declared_types: bool = False  # whether a table's log defines `partition_schema`

    def with_column_types(self, column_types: ColumnTypes) -> Self:
        schema = self.partition_schema
        if not self.has_declared_types:
            current_types = {field.name: field.type for field in schema}
            schema = infer_partition_schema(self.values_by_path, current_types | dict(column_types))
        file_format = self.file_format.with_column_types(column_types)
        return replace(self, file_format=file_format, partition_schema=schema)

    def with_dictionary_columns(self, columns: Sequence[str]) -> Self:
        return replace(self, file_format=self.file_format.with_dictionary_columns(columns))

    def read_small_files(
        self, filesystem: fs.FileSystem, paths: Sequence[str], columns: Sequence[str]
    ) -> pa.RecordBatch | None:
        if any(map(self._find_field, columns)):
            return None
        return self.file_format.read_small_files(filesystem, paths, columns)

    def schema(self, filesystem: fs.FileSystem, file: DataFile) -> pa.Schema:
        file_schema = self.file_format.schema(filesystem, file)
        file_fields = [field for field in file_schema if not self._find_field(field.name)]
        return pa.schema([*file_fields, *self.partition_schema])

    def iter_batches(
        self,
        filesystem: fs.FileSystem,
        file_split: FileSplit,
        columns: Sequence[str],
        batch_rows: int,
    ) -> Iterator[pa.RecordBatch]:
        values = self.values_by_path[file_split.path]
        constants = {
            name: pa.scalar(values.get(field.name)).cast(field.type)
            for name in columns
            if (field := self._find_field(name))
        }
        file_columns = [name for name in columns if name not in constants]
        if not file_columns:  # one column must be read to count the rows
            file = DataFile(file_split.path, file_split.size, 0)
            file_columns = self.file_format.schema(filesystem, file).names[:1]
        batches = self.file_format.iter_batches(filesystem, file_split, file_columns, batch_rows)
        for batch in batches:
            arrays = [
                pa.repeat(constants[name], len(batch)) if name in constants else batch[name]
                for name in columns
            ]
            yield pa.RecordBatch.from_arrays(arrays, list(columns))

    def _find_field(self, name: str) -> pa.Field | None:
        fields = self.partition_schema
        return next((field for field in fields if field.name.casefold() == name.casefold()), None)


def find_date_partitions(source: Source) -> list[str]:
    """Return the columns of `source` that come from directories such as `date=2024-03-10`."""
    file_format = source.format
    if not isinstance(file_format, PartitionedFormat) or file_format.has_declared_types:
        return []
    values = pa.Table.from_pylist(list(file_format.values_by_path.values()))
    return [
        name
        for name, column in zip(values.column_names, values.columns, strict=True)
        if column.type == pa.string() and ValueParser().infer(column) == pa.date32()
    ]


def format_date_partition_hint(name: str) -> str:
    """Return the advice for a date partition column `name` that is not used as the day."""
    return f"It is a date partition. To read one day at a time, end the path with /{name}={{date}}."
