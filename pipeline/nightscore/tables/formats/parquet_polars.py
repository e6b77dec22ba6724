"""Decodes local Parquet files with Polars where that is faster than Arrow.

Polars decodes numbers twice as fast, decimals stored as bytes ten times as fast, and opens small
files in half the time. It reads only types whose values are the same in both libraries. If
anything fails, Arrow reads the same rows, and reports the error if there is one.
"""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from nightscore.model.scorer import get_thread_count
from nightscore.tables.formats.parquet_checksums import (
    FILE_PREFIX_BYTES,
    has_checksums,
    verify_checksums,
)

if TYPE_CHECKING:
    import polars as pl

# Polars decodes a whole slice before it returns a row. A slice costs a read of its whole row group.
_MAX_SLICE_BYTES = 256 << 20
_MAX_SLICE_COUNT = 3
_MAX_SMALL_FILE_VALUES = 1 << 23
_PATH_COLUMN = "nightscore.path"
# Times, as the number of values for which Polars saves that much time over Arrow.
_IMPORT_COST = 50_000_000
_SCAN_COST = 400_000
_FOOTER_CHUNK_COST = 500  # each scan parses the footer, with an entry for every column chunk
_SMALL_CHUNK_SAVING = 6_000
_BYTE_DECIMAL_SAVING = 20  # for one value

_forgone_saving = 0


def is_supported_number(data_type: pa.DataType) -> bool:
    """Return whether Polars decodes a column of `data_type` to exactly that type."""
    return (
        data_type in (pa.float32(), pa.float64())
        or pa.types.is_integer(data_type)
        or pa.types.is_decimal128(data_type)
    )


class NumberDecoder:
    """Decodes the numeric columns among `columns` from the local `file`, open as `descriptor`."""

    def __init__(self, file: pq.ParquetFile, descriptor: int, columns: Sequence[str]) -> None:
        self._file = file
        self._descriptor = descriptor
        file_schema = file.schema_arrow
        self._indices = [
            index
            for index in map(file_schema.get_field_index, columns)
            if index >= 0 and is_supported_number(file_schema.field(index).type)
        ]
        self._schema = pa.schema(map(file_schema.field, self._indices))
        self.columns = self._schema.names
        self._row_bytes = sum(data_type.byte_width for data_type in self._schema.types)
        leaves = {leaf.path: (index, leaf) for index, leaf in enumerate(file.schema)}
        self._leaf_indices = [leaves[name][0] for name in self.columns]
        self._row_saving = sum(
            _BYTE_DECIMAL_SAVING if "BYTE_ARRAY" in leaves[name][1].physical_type else 1
            for name in self.columns
        )

    def plan_slices(self, group: int, batch_rows: int) -> list[range] | None:
        """Return the file's row ranges in which to decode the row group `group`, or None."""
        metadata = self._file.metadata
        row_count = metadata.row_group(group).num_rows
        slice_count = -(-row_count * self._row_bytes // _MAX_SLICE_BYTES)
        scan_cost = _SCAN_COST + _FOOTER_CHUNK_COST * metadata.num_row_groups * metadata.num_columns
        saving = row_count * self._row_saving - scan_cost
        if not 0 < slice_count <= _MAX_SLICE_COUNT or not _is_worth_importing(saving):
            return None
        if not self._has_valid_checksums(group):
            return None
        start = sum(metadata.row_group(index).num_rows for index in range(group))
        rows = range(start, start + row_count)
        step = -(-row_count // (slice_count * batch_rows)) * batch_rows
        return [rows[offset : offset + step] for offset in range(0, row_count, step)]

    def iter_batches(
        self, group: int, slices: Sequence[range], batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        """Yield the `slices` of the row group `group`, `batch_rows` at a time."""
        for rows in slices:
            decoded = self._read_slice(rows)
            if decoded is None:
                yield from self._resume_with_arrow(group, rows.start - slices[0].start, batch_rows)
                return
            *offsets, last_offset = range(0, len(rows), batch_rows)
            for offset in offsets:
                yield decoded.slice(offset, batch_rows)
            # Callers keep their last batch while they ask for the next. A copy lets the slice's
            # memory go before the next slice is decoded.
            decoded = decoded.slice(last_offset)
            if offsets and len(rows) * self._row_bytes > _MAX_SLICE_BYTES // 4:
                decoded = pa.concat_batches([decoded])
            yield decoded

    def _resume_with_arrow(
        self, group: int, skipped_count: int, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        for batch in self._file.iter_batches(batch_rows, [group], self.columns, use_threads=False):
            if len(batch) > skipped_count:
                yield batch.slice(skipped_count)
            skipped_count = max(0, skipped_count - len(batch))

    def _read_slice(self, rows: range) -> pa.RecordBatch | None:
        def read_rows(polars: Any) -> pl.DataFrame:
            # The descriptor names the file that Arrow opened, even if its path has been replaced.
            scan = _scan_files(polars, [f"/dev/fd/{self._descriptor}"])
            return scan.select(polars.nth(self._indices)).slice(rows.start, len(rows)).collect()

        batch = _read_batch(read_rows)
        if batch is None or len(batch) != len(rows):
            return None
        is_expected = (
            batch.schema.names == self.columns and batch.schema.types == self._schema.types
        )
        return batch if is_expected else None

    def _has_valid_checksums(self, group: int) -> bool:
        if not has_checksums(os.pread(self._descriptor, FILE_PREFIX_BYTES, 0)):
            return True
        try:
            for chunk in map(self._file.metadata.row_group(group).column, self._leaf_indices):
                start = min(chunk.dictionary_page_offset or sys.maxsize, chunk.data_page_offset)
                verify_checksums(os.pread(self._descriptor, chunk.total_compressed_size, start))
        except ValueError:
            return False
        return True


def read_small_files(
    paths: Sequence[str], file_schema: pa.Schema, columns: Sequence[str]
) -> pa.RecordBatch | None:
    """Return `columns` of all rows of the files at `paths`, or None.

    `file_schema` is that of the first file. The result is None if another file's differs.
    """
    indices = list(map(file_schema.get_field_index, columns))
    if min(indices, default=-1) < 0:
        return None
    types = [file_schema.field(index).type for index in indices]
    text_types = (pa.string(), pa.large_string(), pa.bool_())
    if not all(is_supported_number(data_type) or data_type in text_types for data_type in types):
        return None
    if not _is_worth_importing(_SMALL_CHUNK_SAVING * len(paths) * len(columns) - _SCAN_COST):
        return None
    if any(map(_has_checksums, paths)):  # verifying tiny pages in Python costs what Polars saves
        return None

    def read_files(polars: Any) -> pl.DataFrame | None:
        scan = _scan_files(polars, paths, include_file_paths=_PATH_COLUMN)
        if scan.select(polars.len()).collect().item() * len(columns) > _MAX_SMALL_FILE_VALUES:
            return None
        frame = scan.select(polars.nth(indices), _PATH_COLUMN).collect()
        # Polars skips a file whose footer has a total of 0 rows, even if its row groups have rows.
        return frame.drop(_PATH_COLUMN) if frame[_PATH_COLUMN].n_unique() == len(paths) else None

    batch = _read_batch(read_files)
    return batch if batch is not None and batch.schema.names == list(columns) else None


def _has_checksums(path: str) -> bool:
    with Path(path).open("rb", buffering=0) as stream:
        return has_checksums(stream.read(FILE_PREFIX_BYTES))


def _is_worth_importing(saving: int) -> bool:
    """Return whether to use Polars for work on which it would save `saving`.

    A reader cannot know how much work will follow. Polars is imported once the process has forgone
    as much as the import costs, so small inputs never pay for it.
    """
    global _forgone_saving
    if saving <= 0:
        return False
    _forgone_saving += saving
    return _forgone_saving >= _IMPORT_COST


def _scan_files(polars: Any, paths: Sequence[str], **options: Any) -> pl.LazyFrame:
    return polars.scan_parquet(
        paths, glob=False, hive_partitioning=False, use_statistics=False, **options
    )


def _configure_polars() -> None:
    # New memory costs page faults. Polars would release it half a second after each row group.
    os.environ.setdefault("_RJEM_MALLOC_CONF", "dirty_decay_ms:10000")
    os.environ.setdefault("POLARS_THP", "1")
    if "OMP_NUM_THREADS" in os.environ:  # Spark sets it to the cores of one task
        os.environ.setdefault("POLARS_MAX_THREADS", str(get_thread_count()))


def _read_batch(read_frame: Callable[[Any], pl.DataFrame | None]) -> pa.RecordBatch | None:
    if "polars" not in sys.modules:
        _configure_polars()
    try:
        import polars
    except ImportError:  # optional on a cluster's executors
        return None
    try:
        frame = read_frame(polars)
        if frame is None or frame.is_empty():
            return None
        table = frame.rechunk().to_arrow(compat_level=polars.CompatLevel.oldest())
        [batch] = table.to_batches()
        return batch
    except polars.exceptions.PolarsError, polars.exceptions.PanicException, OSError:
        logging.getLogger(__name__).debug("Polars could not decode Parquet", exc_info=True)
        return None
