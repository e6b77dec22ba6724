"""Rows that a Delta or Iceberg table has deleted from a Parquet file without rewriting it.

Each task reads the deletes of its own files, so the driver's memory does not grow with them.
"""

import base64
import struct
import uuid
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import fs

from nightscore.errors import DataError
from nightscore.tables.formats.parquet import ParquetFormat
from nightscore.tables.formats.roaring import decode_bitmap
from nightscore.tables.source import FileSplit

_VECTOR_MAGIC = struct.pack("<I", 1681511377)
_ENCODED_UUID_LENGTH = 20
# Up to this fraction of deleted rows, Arrow filters faster with a run-end encoded mask.
_MAX_SPARSE_FRACTION = 0.02


@dataclass(frozen=True)
class DeletionVector:
    """A bitmap of `row_count` row positions, at `offset` in the file `path`, or `inline_data`.

    Delta and Iceberg store it in the same way: a length, the data, and the data's CRC-32.
    """

    row_count: int
    path: str = ""
    offset: int = 0
    inline_data: bytes = b""

    @classmethod
    def from_delta(cls, descriptor: Mapping[str, Any], root: str) -> Self | None:
        """Parse the `descriptor` in the log of the table at `root`. None if it is elsewhere."""
        row_count = descriptor["cardinality"]
        text = descriptor["pathOrInlineDv"]
        if descriptor["storageType"] == "i":
            return cls(row_count, inline_data=base64.z85decode(text)[: descriptor["sizeInBytes"]])
        if descriptor["storageType"] != "u":
            return None
        directory = f"{root}/{text[:-_ENCODED_UUID_LENGTH]}".rstrip("/")
        file_id = uuid.UUID(bytes=base64.z85decode(text[-_ENCODED_UUID_LENGTH:]))
        path = f"{directory}/deletion_vector_{file_id}.bin"
        return cls(row_count, path, descriptor.get("offset") or 0)

    def read_positions(self, filesystem: fs.FileSystem) -> np.ndarray:
        """Return the positions of the deleted rows, reading `path` from `filesystem`."""
        try:
            data = self.inline_data or self._read_data(filesystem)
            if not data.startswith(_VECTOR_MAGIC):
                raise ValueError("unknown format")
            positions = decode_bitmap(data[len(_VECTOR_MAGIC) :])
            if len(positions) != self.row_count:
                raise ValueError(f"{len(positions):,} rows instead of {self.row_count:,}")
        except (ValueError, struct.error) as error:
            raise DataError(
                f"The deletion vector in {self.path or 'the log'} is corrupt ({error}). Restore "
                "an earlier version of the table."
            ) from error
        return positions

    def _read_data(self, filesystem: fs.FileSystem) -> bytes:
        with filesystem.open_input_file(self.path) as file:
            [size] = struct.unpack(">I", file.read_at(4, self.offset))
            content = file.read_at(min(size + 4, file.size()), self.offset + 4)
        if struct.pack(">I", zlib.crc32(content[:size])) != content[size:]:
            raise ValueError("wrong checksum")
        return content[:size]


@dataclass(frozen=True)
class PositionDeleteFile:
    """The rows of Iceberg's Parquet delete file `path` that refer to `data_file_location`."""

    path: str
    data_file_location: str

    def read_positions(self, filesystem: fs.FileSystem) -> np.ndarray:
        """Return the positions of the deleted rows, reading `path` from `filesystem`."""
        with filesystem.open_input_file(self.path) as stream:
            file = pq.ParquetFile(stream, read_dictionary=["file_path"])
            rows = file.read(["file_path", "pos"], use_threads=False)
        return rows["pos"].filter(pc.equal(rows["file_path"], self.data_file_location)).to_numpy()


type RowDeletes = DeletionVector | PositionDeleteFile


@dataclass(frozen=True, kw_only=True)
class ParquetWithDeletesFormat(ParquetFormat):
    """Parquet files without the rows in `deletes_by_path`."""

    deletes_by_path: Mapping[str, Sequence[RowDeletes]]

    def iter_batches(
        self,
        filesystem: fs.FileSystem,
        file_split: FileSplit,
        columns: Sequence[str],
        batch_rows: int,
    ) -> Iterator[pa.RecordBatch]:
        batches = super().iter_batches(filesystem, file_split, columns, batch_rows)
        deletes = self.deletes_by_path.get(file_split.path)
        if not deletes:
            yield from batches
            return
        positions = np.concatenate([delete.read_positions(filesystem) for delete in deletes])
        positions.sort(kind="stable")  # linear for runs that are already sorted
        first_row = _count_preceding_rows(filesystem, file_split)
        for batch in batches:
            start, stop = np.searchsorted(positions, [first_row, first_row + len(batch)])
            live_rows = _drop_rows(batch, positions[start:stop] - first_row)
            first_row += len(batch)
            if len(live_rows):
                yield live_rows


def _count_preceding_rows(filesystem: fs.FileSystem, file_split: FileSplit) -> int:
    if not file_split.start:
        return 0
    metadata = pq.read_metadata(file_split.path, filesystem=filesystem)
    return sum(metadata.row_group(group).num_rows for group in range(file_split.start))


def _drop_rows(batch: pa.RecordBatch, indices: np.ndarray) -> pa.RecordBatch:
    if not len(indices):
        return batch
    is_live = np.ones(len(batch), bool)
    is_live[indices] = False
    bitmap = pa.py_buffer(np.packbits(is_live, bitorder="little"))
    mask = pa.Array.from_buffers(pa.bool_(), len(batch), [None, bitmap])
    if len(indices) <= _MAX_SPARSE_FRACTION * len(batch):
        mask = pc.run_end_encode(mask)
    return pa.RecordBatch.from_arrays(
        [column.filter(mask) for column in batch.columns], schema=batch.schema
    )
