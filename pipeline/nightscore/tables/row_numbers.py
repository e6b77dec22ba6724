"""A key for tables without one: the 1-based row number, counted through the files by name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from nightscore.tables.source import FileSplit, Reader, Source

ROW_NUMBER = "row_number"
_COUNTING_BATCH_ROWS = 1 << 16


@dataclass(frozen=True)
class _NumberedReader(Reader):
    counted_column: str

    def iter_batches(
        self, file_split: FileSplit, columns: Sequence[str], batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        file_columns = [name for name in columns if name != ROW_NUMBER] or [self.counted_column]
        next_number = file_split.rows_before + 1
        for batch in super().iter_batches(file_split, file_columns, batch_rows):
            row_numbers = pa.array(np.arange(next_number, next_number + len(batch)))
            yield batch.append_column(ROW_NUMBER, row_numbers).select(list(columns))
            next_number += len(batch)


@dataclass(frozen=True)
class NumberedSource(Source):
    """A table with the additional column `row_number`."""

    counted_column: str  # the column that is read to count rows

    @property
    def reader(self) -> Reader:
        return _NumberedReader(self.listing.filesystem, self.format, self.counted_column)

    def schema(self) -> pa.Schema:
        return super().schema().append(pa.field(ROW_NUMBER, pa.int64()))

    def iter_splits(self, max_bytes: int) -> Iterator[FileSplit]:
        file_splits = list(super().iter_splits(max_bytes))
        row_count = 0
        for file_split in file_splits:
            yield file_split._replace(rows_before=row_count)
            if file_split is not file_splits[-1]:
                row_count += self._count_rows(file_split)

    def _count_rows(self, file_split: FileSplit) -> int:
        batches = self.reader.iter_batches(file_split, [self.counted_column], _COUNTING_BATCH_ROWS)
        return sum(map(len, batches))
