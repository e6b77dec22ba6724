"""Parquet files. Arrow reads them, and Polars decodes the columns for which it is faster."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from nightscore.errors import DataError
from nightscore.tables.files import DataFile
from nightscore.tables.formats.parquet_columns import FIELD_ID_KEY, ColumnPlan, get_file_schema
from nightscore.tables.formats.parquet_polars import NumberDecoder, read_small_files
from nightscore.tables.source import FileFormat, FileSplit

_LOCAL_BUFFER_BYTES = 1 << 16
# Smaller row groups stay on the simplest path, and their batches can be concatenated.
_MIN_LARGE_GROUP_VALUES = 1 << 16
_MIN_DICTIONARY_ROWS = 1 << 13
_PLAIN_TEXT_BYTES = 4  # the length prefix of a text value that is not dictionary-encoded


@dataclass(frozen=True)
class ParquetFormat(FileFormat):
    """Splits are ranges of row groups."""

    # The schema in a table's log. A column that is newer than a file is null in that file's rows.
    declared_schema: pa.Schema | None = None
    dictionary_columns: frozenset[str] = frozenset()

    def with_dictionary_columns(self, columns: Sequence[str]) -> Self:
        return replace(self, dictionary_columns=frozenset(columns))

    def schema(self, filesystem: fs.FileSystem, file: DataFile) -> pa.Schema:
        if self.declared_schema is not None:
            # The fields' metadata and nullability only describe how to find the files' columns.
            return pa.schema((field.name, field.type) for field in self.declared_schema)
        with filesystem.open_input_file(file.path) as stream:
            return get_file_schema(_open_parquet_file(filesystem, stream))

    def split_file(
        self, filesystem: fs.FileSystem, file: DataFile, split_count: int
    ) -> list[FileSplit]:
        group_count = pq.read_metadata(file.path, filesystem=filesystem).num_row_groups
        edges = sorted({group_count * index // split_count for index in range(split_count + 1)})
        return [
            FileSplit(file.path, file.size * (stop - start) // group_count, start, stop)
            for start, stop in pairwise(edges)
        ]

    def iter_batches(
        self,
        filesystem: fs.FileSystem,
        file_split: FileSplit,
        columns: Sequence[str],
        batch_rows: int,
    ) -> Iterator[pa.RecordBatch]:
        is_local = isinstance(filesystem, fs.LocalFileSystem)
        open_file = pa.OSFile if is_local else filesystem.open_input_file  # OSFile has a descriptor
        with open_file(file_split.path) as stream:
            file = _open_parquet_file(filesystem, stream)
            # Some writers leave the footer's total at 0, so only the row groups' counts are used.
            groups = [
                group
                for group in range(file.num_row_groups)[file_split.start : file_split.stop]
                if file.metadata.row_group(group).num_rows
            ]
            if not groups:  # an empty file may have no columns
                return
            plan = ColumnPlan.from_file(file, columns, self.declared_schema)
            if dictionary_names := self._find_dictionary_columns(file, groups, plan):
                file = _open_parquet_file(filesystem, stream, file.metadata, dictionary_names)
                plan = _keep_dictionaries(plan, dictionary_names)
            read_columns = plan.read_columns
            row_counts = [file.metadata.row_group(group).num_rows for group in groups]
            is_large = max(row_counts) * len(read_columns) >= _MIN_LARGE_GROUP_VALUES
            decoder = None
            if is_large and is_local:
                decoder = NumberDecoder(file, stream.fileno(), read_columns)
            # Row groups are requested one at a time, because Arrow reads ahead through them all.
            for group, row_count in zip(groups, row_counts, strict=True):
                # Arrow allocates a full batch for each column, which is slow for a tiny file.
                step = min(batch_rows, row_count)
                if decoder and (slices := decoder.plan_slices(group, step)):
                    batches = _iter_decoded_batches(
                        file, group, read_columns, step, decoder, slices
                    )
                else:
                    batches = file.iter_batches(step, [group], read_columns, use_threads=False)
                yield from map(plan.convert, batches)

    def read_small_files(
        self, filesystem: fs.FileSystem, paths: Sequence[str], columns: Sequence[str]
    ) -> pa.RecordBatch | None:
        # A subclass may filter each file's rows, and field IDs may differ between files.
        if type(self) is not ParquetFormat or not isinstance(filesystem, fs.LocalFileSystem):
            return None
        if any(FIELD_ID_KEY in (field.metadata or {}) for field in self.declared_schema or ()):
            return None
        with filesystem.open_input_file(paths[0]) as stream:
            file = _open_parquet_file(filesystem, stream)
            plan = ColumnPlan.from_file(file, columns, self.declared_schema)
            batch = read_small_files(paths, file.schema_arrow, plan.read_columns)
        return None if batch is None else plan.convert(batch)

    def _find_dictionary_columns(
        self, file: pq.ParquetFile, groups: Sequence[int], plan: ColumnPlan
    ) -> list[str]:
        """Return the file's names of the `dictionary_columns` that `groups` store as codes."""
        if not self.dictionary_columns:
            return []
        row_groups = list(map(file.metadata.row_group, groups))
        row_count = sum(row_group.num_rows for row_group in row_groups)
        if row_count < _MIN_DICTIONARY_ROWS * len(groups):
            return []
        leaf_indices = {
            leaf.path: index
            for index, leaf in enumerate(file.schema)
            if leaf.logical_type.type == "STRING"
        }
        other_names = set()
        candidates = set()
        for field, name in zip(plan.schema, plan.file_columns, strict=True):
            is_text = field.type in (pa.string(), pa.large_string())
            if is_text and field.name in self.dictionary_columns:
                candidates.add(name)
            else:
                other_names.add(name)
        return [
            name
            for name, index in leaf_indices.items()
            if name in candidates
            and name not in other_names
            and sum(row_group.column(index).total_uncompressed_size for row_group in row_groups)
            < _PLAIN_TEXT_BYTES * row_count
        ]


def _keep_dictionaries(plan: ColumnPlan, file_columns: Sequence[str]) -> ColumnPlan:
    dictionary_type = pa.dictionary(pa.int32(), pa.string())
    fields = (
        field.with_type(dictionary_type) if name in file_columns else field
        for field, name in zip(plan.schema, plan.file_columns, strict=True)
    )
    return replace(plan, schema=pa.schema(fields))


def _iter_decoded_batches(
    file: pq.ParquetFile,
    group: int,
    columns: Sequence[str],
    batch_rows: int,
    decoder: NumberDecoder,
    slices: Sequence[range],
) -> Iterator[pa.RecordBatch]:
    """Yield `columns` of a row group: the numbers from `decoder`, and the others from Arrow."""
    number_columns = set(decoder.columns)
    other_columns = [name for name in columns if name not in number_columns]
    numbers = decoder.iter_batches(group, slices, batch_rows)
    if not other_columns:
        yield from numbers
        return
    others = file.iter_batches(batch_rows, [group], other_columns, use_threads=False)
    other = None
    for number_batch in numbers:
        # Arrow ends a batch early if its text exceeds 2 GB, so the lengths need not be equal.
        while len(number_batch):
            other = other if other else next(others, None)
            if other is None:
                raise DataError("The file's columns have different lengths. Write the file again.")
            row_count = min(len(number_batch), len(other))
            arrays = [*number_batch[:row_count].columns, *other[:row_count].columns]
            yield pa.RecordBatch.from_arrays(arrays, [*decoder.columns, *other.schema.names])
            number_batch = number_batch[row_count:]
            other = other[row_count:]


def _open_parquet_file(
    filesystem: fs.FileSystem,
    stream: pa.NativeFile,
    metadata: pq.FileMetaData | None = None,
    dictionary_columns: Sequence[str] | None = None,
) -> pq.ParquetFile:
    # A local file is read through a small buffer, so that memory does not depend on the row group
    # size. An object store charges for each request, so it is read one row group at a time.
    is_local = isinstance(filesystem, fs.LocalFileSystem)
    return pq.ParquetFile(
        stream,
        metadata=metadata,
        read_dictionary=dictionary_columns,
        pre_buffer=not is_local,
        buffer_size=_LOCAL_BUFFER_BYTES if is_local else 0,
        # Spark's INT96 timestamps have microsecond precision, and can overflow int64 nanoseconds.
        coerce_int96_timestamp_unit="us",
        page_checksum_verification=True,
    )
