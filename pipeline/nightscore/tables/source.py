"""A table in files, which is read in full or in splits that are distributed to tasks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import pyarrow as pa
from pyarrow import fs

from nightscore.errors import DataError, redact_secrets, summarize_error
from nightscore.tables.files import DataFile, FileListing, translate_read_errors

# The columns that a caller will read. A schemaless format parses each as the given type, if any.
type ColumnTypes = Mapping[str, pa.DataType | None]
# Requested for a categorical column of integers. If it has a null, pandas writes 7 as 7.0.
CATEGORY_CODE_TYPE = pa.large_string()


class FileSplit(NamedTuple):
    """A range of a file in its format's own units, such as row groups. `stop=None` is the end."""

    path: str
    size: int
    start: int = 0
    stop: int | None = None
    rows_before: int = 0  # the table's rows before this split; counted only to number rows


class FileFormat(ABC):
    """Reads one file format. An instance is pickled to Spark's workers, so it has settings only."""

    @property
    def base_format(self) -> FileFormat:
        """The format of the files themselves, if this one wraps another."""
        return self

    def with_column_types(self, column_types: ColumnTypes, /) -> Self:
        """Return this format with `column_types` added to the requested columns."""
        return self

    def with_dictionary_columns(self, columns: Sequence[str], /) -> Self:
        """Return this format, allowed to yield the text `columns` as dictionary arrays."""
        return self

    def read_small_files(
        self, filesystem: fs.FileSystem, paths: Sequence[str], columns: Sequence[str], /
    ) -> pa.RecordBatch | None:
        """Return `columns` of all the files at `paths`, or None if they must be read one by one."""
        return None

    @abstractmethod
    def schema(self, filesystem: fs.FileSystem, file: DataFile, /) -> pa.Schema:
        """Return the columns of `file` in `filesystem`."""

    @abstractmethod
    def split_file(
        self, filesystem: fs.FileSystem, file: DataFile, split_count: int, /
    ) -> list[FileSplit]:
        """Divide `file` into at most `split_count` splits of about equal work."""

    @abstractmethod
    def iter_batches(
        self,
        filesystem: fs.FileSystem,
        file_split: FileSplit,
        columns: Sequence[str],
        batch_rows: int,
        /,
    ) -> Iterator[pa.RecordBatch]:
        """Yield `columns` of `file_split`, in that order and spelling, `batch_rows` at a time."""


@dataclass(frozen=True)
class Reader:
    """The part of a `Source` that a task needs: it omits the file listing."""

    filesystem: fs.FileSystem
    format: FileFormat

    def iter_batches(
        self, file_split: FileSplit, columns: Sequence[str], batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        """Yield `columns` of `file_split`, `batch_rows` at a time. Errors name the file."""
        with translate_file_errors(file_split.path):
            yield from self.format.iter_batches(self.filesystem, file_split, columns, batch_rows)


@dataclass(frozen=True)
class Source:
    """A table that Arrow reads directly from the files of `listing`."""

    listing: FileListing
    format: FileFormat

    @property
    def name(self) -> str:
        """The table's location, without credentials."""
        return redact_secrets(self.listing.location)

    @property
    def reader(self) -> Reader:
        """A picklable reader for this table's splits."""
        return Reader(self.listing.filesystem, self.format)

    def with_column_types(self, column_types: ColumnTypes) -> Self:
        """Return this table with `column_types` added to the requested columns."""
        return replace(self, format=self.format.with_column_types(column_types))

    def schema(self) -> pa.Schema:
        """Return the schema of the largest file, because an empty file may have no types.

        The other files are checked when they are read.
        """
        file = self.listing.largest
        with translate_file_errors(file.path):
            return self.format.schema(self.listing.filesystem, file)

    def iter_splits(self, max_bytes: int) -> Iterator[FileSplit]:
        """Yield splits in file order, of about `max_bytes` at most where the format allows it."""
        for file in self.listing.files:
            if file.size <= max_bytes:
                yield FileSplit(file.path, file.size)
            else:
                split_count = math.ceil(file.size / max_bytes)
                with translate_file_errors(file.path):
                    yield from self.format.split_file(self.listing.filesystem, file, split_count)

    def read(self, columns: Sequence[str]) -> pa.Table:
        """Return `columns` of all rows. If there are no rows, the result has no columns either."""
        return concat_tables([pa.table(batch) for batch in self.iter_batches(columns)], self.name)

    def iter_batches(
        self, columns: Sequence[str], batch_rows: int = 1 << 17
    ) -> Iterator[pa.RecordBatch]:
        """Yield `columns` of all rows in file order, `batch_rows` at a time."""
        for file_split in self.iter_splits(self.listing.size):
            yield from self.reader.iter_batches(file_split, columns, batch_rows)


def concat_tables(tables: Sequence[pa.Table], location: str) -> pa.Table:
    """Concatenate `tables`, promoting types such as int32 and double. Errors name `location`."""
    if not tables:
        return pa.table({})
    if any(not table.schema.equals(tables[0].schema) for table in tables):
        tables = [_prepare_for_promotion(table) for table in tables]
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(
            f"A column changes its type within {location}: {summarize_error(error)}. "
            "Give it one type in all files."
        ) from error


def _prepare_for_promotion(table: pa.Table) -> pa.Table:
    """Decode dictionaries, and give all-null columns the null type, which promotes to any type."""
    columns = [
        pa.nulls(len(column)) if column.null_count == len(column) else decode_dictionary(column)
        for column in table.columns
    ]
    return pa.table(columns, names=table.column_names)


def decode_dictionary(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column` with its value type if it is dictionary-encoded, and otherwise unchanged."""
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Prefix the message of a `DataError` with `location`."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{location}: {error}") from error


@contextmanager
def translate_file_errors(path: str) -> Iterator[None]:
    """Make every storage, format or column error a `DataError` that names the file at `path`."""
    with translate_read_errors(path), prefix_errors(path):
        yield
