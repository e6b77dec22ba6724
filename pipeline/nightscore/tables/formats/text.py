"""The base of the text formats, which read blocks of complete rows.

Blocks bound the memory of a reader, and let several tasks share one file.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice, pairwise
from typing import Self

import pyarrow as pa
from pyarrow import fs

from nightscore.errors import DataError
from nightscore.tables.files import DataFile, get_codec
from nightscore.tables.formats.values import ValueParser
from nightscore.tables.source import ColumnTypes, FileFormat, FileSplit

BLOCK_BYTES = 4 << 20
_MAX_BLOCKS_PER_ROW = 16
_MAX_INFERENCE_BLOCKS = 16
_BYTE_ORDER_MARK = "\ufeff".encode()


@dataclass(frozen=True)
class TextFormat(FileFormat):
    """A line-oriented format. Splits are byte ranges that start at a row boundary."""

    encoding: str = "utf-8"
    column_types: ColumnTypes = field(default_factory=dict)
    # A field, so that every task uses the driver's value.
    block_bytes: int = field(default_factory=lambda: BLOCK_BYTES)

    def with_column_types(self, column_types: ColumnTypes) -> Self:
        current_types = _fold_names(self.column_types)
        added_types = {
            name: data_type or current_types.get(name.casefold())
            for name, data_type in column_types.items()
        }
        return replace(self, column_types={**self.column_types, **added_types})

    def split_file(
        self, filesystem: fs.FileSystem, file: DataFile, split_count: int
    ) -> list[FileSplit]:
        complete_file = FileSplit(file.path, file.size)
        if get_codec(file.path) or self.encoding != "utf-8":
            return [complete_file]
        # Only a pass from the start can distinguish a row boundary from a quoted line break.
        offsets = [0, *accumulate(map(len, self._iter_raw_blocks(filesystem, complete_file)))]
        block_count = len(offsets) - 1
        edges = {offsets[block_count * index // split_count] for index in range(split_count + 1)}
        return [
            FileSplit(file.path, stop - start, start, stop if stop < offsets[-1] else None)
            for start, stop in pairwise(sorted(edges))
        ]

    def iter_blocks(self, filesystem: fs.FileSystem, file_split: FileSplit) -> Iterator[bytes]:
        """Yield `file_split` as blocks of complete rows, in valid UTF-8."""
        try:
            for index, block in enumerate(self._iter_raw_blocks(filesystem, file_split)):
                if not block.isascii():
                    block.decode()
                yield block.removeprefix(_BYTE_ORDER_MARK) if index == 0 else block
        except UnicodeError as error:
            raise DataError(
                f"The file is not valid {self.encoding}. Save it as UTF-8, or set its encoding, "
                "as in `read: {encoding: cp1252}` or `read: {encoding: utf-16}`."
            ) from error

    def head(self, filesystem: fs.FileSystem, path: str) -> bytes:
        """Return the first block of the file at `path`."""
        return next(self.iter_blocks(filesystem, FileSplit(path, 0)), b"")

    def find_row_boundary(self, data: bytes) -> int:
        """Return the offset after the last complete row of `data`, which starts with a row."""
        return find_line_start(data, len(data))

    def _iter_raw_blocks(self, filesystem: fs.FileSystem, file_split: FileSplit) -> Iterator[bytes]:
        with filesystem.open_input_file(file_split.path) as file:
            stop = file.size() if file_split.stop is None else file_split.stop
            byte_range = file.get_stream(file_split.start, stop - file_split.start)
            stream = pa.input_stream(byte_range, get_codec(file_split.path))
            stream = pa.transcoding_input_stream(stream, self.encoding, "utf-8")
            data = stream.read(self.block_bytes)
            while next_data := stream.read(self.block_bytes):
                if boundary := self.find_row_boundary(data):
                    yield data[:boundary]
                elif len(data) >= _MAX_BLOCKS_PER_ROW * self.block_bytes:
                    raise DataError(
                        f"A row is longer than {len(data):,} bytes. Write one row on each line."
                    )
                data = data[boundary:] + next_data
            if data:
                yield data


def find_line_start(data: bytes, offset: int) -> int:
    """Return the offset after the last line break in `data[:offset]`, or 0 if there is none."""
    line_feed = data.rfind(b"\n", 0, offset)
    return max(line_feed, data.rfind(b"\r", line_feed + 1, offset)) + 1


@dataclass(frozen=True)
class SchemalessFormat(TextFormat):
    """A text format without types. A column has its requested type, or else an inferred one."""

    value_parser: ValueParser = field(default_factory=ValueParser)

    @abstractmethod
    def iter_text_tables(
        self, filesystem: fs.FileSystem, file_split: FileSplit, columns: Sequence[str] | None
    ) -> Iterator[pa.Table]:
        """Yield `columns` of each block of `file_split` as strings. None means all columns."""

    def schema(self, filesystem: fs.FileSystem, file: DataFile) -> pa.Schema:
        requested_types = _fold_names(self.column_types)
        is_fully_typed = bool(requested_types) and all(requested_types.values())
        types: dict[str, pa.DataType | None] = {}
        tables = self.iter_text_tables(filesystem, FileSplit(file.path, file.size), None)
        for table in islice(tables, _MAX_INFERENCE_BLOCKS):
            for name, column in zip(table.column_names, table.columns, strict=True):
                if types.get(name) is None:
                    types[name] = requested_types.get(name.casefold()) or self._infer_type(column)
            has_requested_columns = requested_types.keys() <= _fold_names(types).keys()
            if has_requested_columns and (is_fully_typed or all(types.values())):
                break
        if not types:
            raise DataError("The file has no rows. Check the job that writes it.")
        return pa.schema((name, data_type or pa.null()) for name, data_type in types.items())

    def iter_batches(
        self,
        filesystem: fs.FileSystem,
        file_split: FileSplit,
        columns: Sequence[str],
        batch_rows: int,
    ) -> Iterator[pa.RecordBatch]:
        types = _fold_names(self.column_types)
        if file_split.size and not all(types.get(name.casefold()) for name in columns):
            schema = self.schema(filesystem, DataFile(file_split.path, file_split.size, 0))
            types = {
                column.name.casefold(): pa.float64() if column.type == pa.null() else column.type
                for column in schema
            }
        for table in self.iter_text_tables(filesystem, file_split, columns):
            arrays = [
                self.value_parser.parse(name, column.combine_chunks(), types.get(name.casefold()))
                for name, column in zip(columns, table.columns, strict=True)
            ]
            yield from pa.table(arrays, names=columns).to_batches(batch_rows)

    def _infer_type(self, column: pa.ChunkedArray) -> pa.DataType | None:
        return self.value_parser.infer(column) if column.type == pa.string() else column.type


def get_value_parser(file_format: FileFormat) -> ValueParser | None:
    """Return what converts the text values of `file_format`, or None if its files have types."""
    base_format = file_format.base_format
    return base_format.value_parser if isinstance(base_format, SchemalessFormat) else None


def _fold_names(column_types: ColumnTypes) -> dict[str, pa.DataType | None]:
    return {name.casefold(): data_type for name, data_type in column_types.items()}
