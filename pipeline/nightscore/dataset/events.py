"""Labels from an events table: whether a key has an event in the days after the row's date."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from nightscore.dataset.label_join import (
    Days,
    Labels,
    count_unmatched,
    find_positions,
    to_day_number,
)
from nightscore.model.population import Population
from nightscore.tables.dates import DateColumn
from nightscore.tables.source import prefix_errors

if TYPE_CHECKING:
    import pandas as pd

_NO_EVENT = np.iinfo(np.int32).max


@dataclass(frozen=True)
class _EventIndex:
    keys: pd.Index  # each key that has a selected event
    # Bit k of row d is whether keys[k] has an event within the horizon of the first day plus d.
    # The last bit is 0, for the keys that have no event.
    bits: np.ndarray
    first_day: int  # of any event, selected or not
    last_day: int
    incomplete_count: int  # selected events with a null key or time


@dataclass(frozen=True)
class EventLabels(Labels):
    """1 if the key has an event in `population` on one of the `horizon` days after the row's day.

    `negate` exchanges 0 and 1. `requested_days` are the rows' days, oldest first. An event after
    `today` cannot have happened, so it is no evidence that the table is up to date.
    """

    time_column: DateColumn
    horizon: int
    population: Population | None
    negate: bool
    requested_days: Sequence[date]
    today: date

    @cached_property
    def days(self) -> list[date]:
        """The days for which every event of the horizon has arrived."""
        if None in self.tables.sources:
            # Only a later event shows that a day's events are complete.
            complete_days = set(range(self._index.first_day, self._index.last_day))
        else:
            complete_days = set(map(to_day_number, self.tables.sources))
        return [
            day
            for day in self.requested_days
            if complete_days.issuperset(self._get_horizon(to_day_number(day)))
        ]

    def look_up(self, keys: np.ndarray, has_key: np.ndarray, days: Days) -> pa.Array:
        index = self._index
        positions = find_positions(index.keys, keys)
        offsets = days - to_day_number(self.requested_days[0])
        # The position -1, of a key without events, selects the last bit.
        if len(offsets) == 1:
            packed = index.bits[offsets[0]].take(positions >> 3)
        else:
            packed = index.bits[offsets, positions >> 3]
        has_event = (packed >> (positions.astype(np.uint8) & 7)) & 1
        labels = (has_event ^ self.negate).view(np.int8)
        return pa.array(labels, mask=None if has_key.all() else ~has_key)

    def describe_day(self, day: date) -> object:
        index = self._index
        bits = index.bits[(day - self.requested_days[0]).days]
        has_event = np.unpackbits(bits, count=len(index.keys), bitorder="little").view(bool)
        digest = hashlib.sha256(np.sort(index.keys.to_numpy()[has_event]).tobytes())
        return digest.hexdigest(), self.negate

    def describe_matches(self, row_keys: Iterable[np.ndarray], day: date | None) -> list[str]:
        index = self._index
        notes = []
        if index.incomplete_count:
            notes.append(f"Ignored {index.incomplete_count:,} events with a null key or time.")
        if unmatched_count := count_unmatched(index.keys, row_keys):
            notes.append(
                f"Of the {len(index.keys):,} keys that have an event, {unmatched_count:,} match no "
                f"row of {day}."
            )
        return notes

    def _get_horizon(self, day_number: int) -> range:
        return range(day_number + 1, day_number + self.horizon + 1)

    @cached_property
    def _index(self) -> _EventIndex:
        import pandas as pd

        first_day = to_day_number(self.requested_days[0])
        last_day = to_day_number(self.requested_days[-1])
        reader = _EventReader(self, range(first_day + 1, last_day + self.horizon + 1))
        reader.read_tables()
        days = sorted(reader.keys_by_day)
        day_keys = [np.concatenate(reader.keys_by_day.pop(day)) for day in days]
        positions, keys = pd.factorize(np.concatenate([np.empty(0, np.int64), *day_keys]))
        boundaries = np.cumsum([len(chunk) for chunk in day_keys], dtype=np.int64)
        positions_by_day = dict(zip(days, np.split(positions, boundaries)[:-1], strict=True))
        next_event_days = np.full((len(keys) // 8 + 1) * 8, _NO_EVENT, np.int32)
        bits = np.empty((last_day - first_day + 1, len(next_event_days) // 8), np.uint8)
        for day in reversed(range(first_day, last_day + self.horizon)):
            if day + 1 in positions_by_day:
                next_event_days[positions_by_day[day + 1]] = day + 1
            if day <= last_day:
                has_event = next_event_days <= day + self.horizon
                bits[day - first_day] = np.packbits(has_event, bitorder="little")
        return _EventIndex(
            pd.Index(keys), bits, reader.first_day, reader.last_day, reader.incomplete_count
        )


class _EventReader:
    """Collects the keys of the events of `labels` that happened on one of `days`."""

    def __init__(self, labels: EventLabels, days: range) -> None:
        self._labels = labels
        self._days = days
        self.keys_by_day: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        self.first_day = days.stop
        self.last_day = days.start
        self.incomplete_count = 0

    def read_tables(self) -> None:
        labels = self._labels
        population_columns = labels.population.columns if labels.population else ()
        columns = [*labels.keys.names, labels.time_column.name, *population_columns]
        for source in labels.tables.merge_days().values():
            for batch in source.iter_batches(list(dict.fromkeys(columns))):
                with prefix_errors(source.name):
                    self._read_batch(batch)

    def _read_batch(self, batch: pa.RecordBatch) -> None:
        labels = self._labels
        times = labels.time_column.parse(batch[labels.time_column.name])
        days = times.view(pa.int32()).fill_null(_NO_EVENT).to_numpy()
        self.first_day = max(int(days.min(initial=self.first_day)), self._days.start)
        is_past = days <= to_day_number(labels.today)
        self.last_day = min(int(days.max(initial=self.last_day, where=is_past)), self._days.stop)
        keys, has_key = labels.keys.read(batch)
        is_selected = (days >= self._days.start) & (days < self._days.stop) | (days == _NO_EVENT)
        if labels.population and is_selected.any():
            is_selected &= labels.population.compute_mask(batch)
        is_usable = has_key & (days != _NO_EVENT)
        self.incomplete_count += int(np.count_nonzero(is_selected & ~is_usable))
        indices = np.flatnonzero(is_selected & is_usable)
        indices = indices[np.argsort(days[indices], kind="stable")]
        distinct_days, starts = np.unique(days[indices], return_index=True)
        for day, chunk in zip(distinct_days, np.split(keys[indices], starts)[1:], strict=True):
            self.keys_by_day[int(day)].append(chunk)
