"""Labels that are a column of a separate table."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa

from nightscore.dataset.batches import drop_unlabeled
from nightscore.dataset.label_join import (
    Days,
    HashSample,
    Labels,
    count_unmatched,
    find_positions,
    read_days,
    to_day_number,
)
from nightscore.tables.formats.dated import DAY_COLUMN
from nightscore.tables.source import concat_tables, decode_dictionary, prefix_errors

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class _DayIndex:
    keys: pd.Index
    values: pa.Array  # the label of each of `keys`
    conflict_count: int  # the keys that were dropped because they have different labels

    @classmethod
    def from_table(cls, table: pa.Table) -> Self:
        """Index the column `value` of `table` by its column `key`."""
        import pandas as pd

        keys = pd.Index(table["key"].to_numpy())
        if keys.is_unique:
            return cls(keys, table["value"].combine_chunks(), 0)
        pairs = table.group_by(["key", "value"], use_threads=False).aggregate([])
        keys = pd.Index(pairs["key"].to_numpy())
        has_conflict = keys.duplicated(keep=False)
        values = pairs["value"].filter(~has_conflict).combine_chunks()
        return cls(keys[~has_conflict], values, keys[has_conflict].nunique())


@dataclass(frozen=True)
class TableLabels(Labels):
    """The label in the row of `tables` with the same key and day.

    A row has no label if there is no such row, or if there are several with different labels.
    """

    sample: HashSample | None = None

    @property
    def days(self) -> list[date | None]:
        return list(self.tables.sources)

    def with_sample(self, sample: HashSample) -> Self:
        return replace(self, sample=sample) if sample.fraction < 1 else self

    def look_up(self, keys: np.ndarray, has_key: np.ndarray, days: Days) -> pa.Array:
        if not len(keys):
            return pa.nulls(0, self.field.type)
        if len(days) == 1 or days.min() == days.max():
            # Rows arrive in order of day unless their table has a date column.
            return self._look_up_day(keys, has_key, int(days[0]), keeps_other_days=len(days) > 1)
        order = np.argsort(days, kind="stable")
        distinct_days, starts = np.unique(days[order], return_index=True)
        parts = [
            self._look_up_day(keys[indices], has_key[indices], int(day), keeps_other_days=True)
            for day, indices in zip(distinct_days, np.split(order, starts[1:]), strict=True)
        ]
        return pa.concat_arrays(parts).take(np.argsort(order))

    def describe_day(self, day: date) -> object:
        return self.tables.sources[day].listing.describe()

    def describe_matches(self, row_keys: Iterable[np.ndarray], day: date | None) -> list[str]:
        notes = []
        day_numbers = map(to_day_number, self.days)
        scope = " of the sample" if self.sample else ""
        if conflict_count := sum(self._get_index(number).conflict_count for number in day_numbers):
            notes.append(
                f"{conflict_count:,} keys{scope} have conflicting labels on one day. Their rows of "
                "that day have no label."
            )
        label_keys = self._get_index(to_day_number(day)).keys
        if unmatched_count := count_unmatched(label_keys, row_keys):
            notes.append(
                f"Of the {len(label_keys):,} labeled keys{scope}{f' of {day}' if day else ''}, "
                f"{unmatched_count:,} match no row."
            )
        return notes

    def _look_up_day(
        self, keys: np.ndarray, has_key: np.ndarray, day_number: int, *, keeps_other_days: bool
    ) -> pa.Array:
        index = self._get_index(day_number, keeps_other_days=keeps_other_days)
        positions = find_positions(index.keys, keys)
        return index.values.take(pa.array(positions, mask=(positions < 0) | ~has_key))

    @cached_property
    def _indexes(self) -> dict[int, _DayIndex]:
        return {}

    def _get_index(self, day_number: int, *, keeps_other_days: bool = False) -> _DayIndex:
        indexes = self._indexes
        if index := indexes.get(day_number):
            return index
        if not keeps_other_days:
            indexes.clear()
        day = next(day for day in self.days if to_day_number(day) == day_number)
        # A table with a date column is scanned once, for all days.
        loaded = self._read_indexes(None if self.tables.date_column else day)
        indexes |= loaded
        return loaded[day_number]

    def _read_indexes(self, day: date | None) -> dict[int, _DayIndex]:
        """Read the source that `merge_days` has under `day`, and index each of its days."""
        source = self.tables.merge_days()[day]
        name = self.field.name
        columns = [*self.keys.names, name, *([DAY_COLUMN] if self.tables.date_column else [])]
        empty = pa.schema({"key": pa.int64(), "value": self.field.type}).empty_table()
        parts: defaultdict[int, list[pa.Table]] = defaultdict(list)
        for raw_batch in source.iter_batches(columns):
            batch = drop_unlabeled(raw_batch, name)
            with prefix_errors(source.name):
                keys, mask = self.keys.read(batch)
            days = read_days(batch, day)
            if self.sample:
                mask &= self.sample.compute_mask(keys, days)
            table = pa.table({"key": keys, "value": decode_dictionary(batch[name])})
            for day_number in np.unique(days).tolist():
                parts[day_number].append(table.filter(mask & (days == day_number)))
        indexes = {}
        for day_number in map(to_day_number, self.days if self.tables.date_column else [day]):
            table = concat_tables([empty, *parts.pop(day_number, [])], source.name)
            indexes[day_number] = _DayIndex.from_table(table)
        return indexes
