"""Selects days from a table that has a date column, and skips the row groups of other days."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import fs

from nightscore.errors import DataError
from nightscore.model.columns import find_columns
from nightscore.tables.dates import DateColumn
from nightscore.tables.formats.derived import DerivedFormat
from nightscore.tables.formats.parquet import ParquetFormat
from nightscore.tables.partitions import PartitionedFormat
from nightscore.tables.source import FileSplit, Source, prefix_errors

DAY_COLUMN = "nightscore.day"


@dataclass(frozen=True)
class DatedFormat(DerivedFormat):
    """Selects the rows whose `date_column` is one of `days`, and adds their day as `DAY_COLUMN`."""

    date_column: DateColumn
    days: frozenset[date]

    @property
    def input_columns(self) -> Sequence[str]:
        return [self.date_column.name]

    @property
    def added_fields(self) -> Sequence[pa.Field]:
        return [pa.field(DAY_COLUMN, pa.date32())]

    def transform(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        days = self.date_column.parse(batch[self.date_column.name])
        if days.null_count:
            raise DataError(
                f"The date_column {self.date_column.name!r} is null in at least "
                f"{days.null_count:,} rows, which then belong to no day. Fill it in."
            )
        batch = batch.append_column(DAY_COLUMN, days)
        distinct_days = days.unique()
        indices = [index for index, day in enumerate(distinct_days.to_pylist()) if day in self.days]
        if len(indices) == len(distinct_days):
            return batch
        return batch.filter(pc.is_in(days, distinct_days.take(indices))) if indices else batch[:0]

    def iter_batches(
        self,
        filesystem: fs.FileSystem,
        file_split: FileSplit,
        columns: Sequence[str],
        batch_rows: int,
    ) -> Iterator[pa.RecordBatch]:
        for candidate in self._find_candidates(filesystem, file_split):
            yield from super().iter_batches(filesystem, candidate, columns, batch_rows)

    def _find_candidates(self, filesystem: fs.FileSystem, file_split: FileSplit) -> list[FileSplit]:
        """Return the parts of `file_split` that may have a row of `days`."""
        name = self.date_column.name.casefold()
        if isinstance(self.file_format, PartitionedFormat):
            for column, value in self.file_format.values_by_path[file_split.path].items():
                if column.casefold() == name:
                    return [file_split] if self._may_overlap(value, value) else []
        if not isinstance(self.base_format, ParquetFormat):
            return [file_split]
        metadata = pq.read_metadata(file_split.path, filesystem=filesystem)
        paths = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
        indices = [index for index, path in enumerate(paths) if path.casefold() == name]
        if len(indices) != 1:
            return [file_split]
        candidates: list[FileSplit] = []
        for group in range(metadata.num_row_groups)[file_split.start : file_split.stop]:
            statistics = metadata.row_group(group).column(indices[0]).statistics
            has_bounds = statistics and statistics.has_min_max and not statistics.null_count
            if has_bounds and not self._may_overlap(statistics.min, statistics.max):
                continue
            start = candidates.pop().start if candidates and candidates[-1].stop == group else group
            candidates.append(file_split._replace(start=start, stop=group + 1))
        return candidates

    def _may_overlap(self, min_value: object, max_value: object) -> bool:
        if isinstance(min_value, str | bytes) and min_value != max_value:
            return True  # text need not sort by date
        with suppress(DataError):  # reading the rows will report it
            first, last = self.date_column.parse(pa.array([min_value, max_value])).to_pylist()
            return first is None or any(first <= day <= last for day in self.days)
        return True


def select_days(source: Source, date_column: DateColumn, days: Collection[date]) -> Source:
    """Return the rows of `source` whose `date_column` is one of `days`."""
    return replace(source, format=DatedFormat(source.format, date_column, frozenset(days)))


def count_rows_by_day(
    source: Source, date_column: DateColumn, days: Collection[date]
) -> dict[date, int]:
    """Return the row count of each of `days` that occurs in `date_column` of `source`, in order."""
    if not source.listing.size:
        return {}
    with prefix_errors(f"{source.name}: date_column"):
        find_columns([date_column.name], source.schema().names)
    row_counts: Counter[date] = Counter()
    for batch in select_days(source, date_column, days).iter_batches([DAY_COLUMN]):
        for entry in batch[DAY_COLUMN].value_counts().to_pylist():
            row_counts[entry["values"]] += entry["counts"]
    return dict(sorted(row_counts.items()))
