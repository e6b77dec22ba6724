"""Adds labels to rows as they are read: the one join of training, the gate and monitoring.

Each process builds a hash table of the labels' keys, and probes it with each batch. So the rows
are never shuffled or copied, and memory depends only on the labels.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from nightscore.dataset.days import DayTables
from nightscore.dataset.hashing import hash_rows, map_to_unit_interval
from nightscore.model.scorer import get_thread_count
from nightscore.tables.formats.dated import DAY_COLUMN
from nightscore.tables.formats.derived import DerivedFormat
from nightscore.tables.keys import KeyNormalizer

if TYPE_CHECKING:
    import pandas as pd

type Days = np.ndarray  # int32 days since 1970: one for each row, or one for all rows

_EPOCH = date(1970, 1, 1)
_MIN_KEYS_PER_THREAD = 1 << 14
_GOLDEN_RATIO_BITS = np.uint64(0x9E3779B97F4A7C15)


def to_day_number(day: date | None) -> int:
    """Return `day` as Arrow's date32 stores it. Undated rows all have the number 0."""
    return (day - _EPOCH).days if day else 0


def read_days(batch: pa.RecordBatch, day: date | None) -> Days:
    """Return the days of `batch`: its `DAY_COLUMN` if it has one, and otherwise `day`."""
    if DAY_COLUMN in batch.schema.names:
        return batch[DAY_COLUMN].view(pa.int32()).to_numpy()
    return np.array([to_day_number(day)], np.int32)


def find_positions(index: pd.Index, keys: np.ndarray) -> np.ndarray:
    """Return the position in `index`, whose values are distinct, of each of `keys`, or -1."""
    thread_count = min(get_thread_count(), len(keys) // _MIN_KEYS_PER_THREAD)
    if thread_count < 2:
        return index.get_indexer(keys)
    # Each probe waits for a cache miss, and releases the GIL.
    index.get_indexer(keys[:1])  # builds the hash table on one thread
    with ThreadPoolExecutor(thread_count) as pool:
        return np.concatenate([*pool.map(index.get_indexer, np.array_split(keys, thread_count))])


def count_unmatched(keys: pd.Index, row_keys: Iterable[np.ndarray]) -> int:
    """Return how many of the distinct `keys` are in none of the arrays `row_keys`."""
    is_matched = np.zeros(len(keys) + 1, bool)  # the last entry takes the position -1
    for batch_keys in row_keys:
        is_matched[find_positions(keys, batch_keys)] = True
    return int(np.count_nonzero(~is_matched[:-1]))


@dataclass(frozen=True)
class JoinKeys:
    """Reduces the key of each row to one int64, which is equal in the rows and in the labels."""

    normalizer: KeyNormalizer

    @property
    def names(self) -> list[str]:
        return list(self.normalizer.is_integer)

    def read(self, batch: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return the keys of `batch`, and a mask of the rows in which no key column is null.

        Any key but a single integer is a 64-bit hash of its text.
        """
        columns = self.normalizer.read(batch.select(self.names))
        has_key = np.ones(len(batch), bool)
        for column in columns.values():
            if column.null_count:
                has_key &= column.is_valid().to_numpy(zero_copy_only=False)
        first, *others = columns.values()
        if first.type == pa.int64() and not others:
            return (first.fill_null(0) if first.null_count else first).to_numpy(), has_key
        texts = pa.table({name: column.cast(pa.string()) for name, column in columns.items()})
        return hash_rows(texts, texts.column_names, is_keyed=False).view(np.int64), has_key


@dataclass(frozen=True)
class HashSample:
    """A uniform `fraction` of all pairs of key and day, which is the same in every table."""

    fraction: float = 1.0
    seed: int = 0

    def compute_mask(self, keys: np.ndarray, days: Days) -> np.ndarray:
        """Return a mask of the sampled rows among those with `keys` and `days`."""
        salts = (days.astype(np.int64) + (self.seed << 20)).view(np.uint64) * _GOLDEN_RATIO_BITS
        return map_to_unit_interval(keys.view(np.uint64) + salts, is_keyed=True) < self.fraction


@dataclass(frozen=True)
class Labels(ABC):
    """The values of the column `field` for the rows that `keys` and a day identify.

    An instance is pickled to workers without its hash tables, which each builds on first use.
    """

    field: pa.Field
    keys: JoinKeys
    tables: DayTables

    @property
    @abstractmethod
    def days(self) -> Sequence[date | None]:
        """The days whose labels are complete."""

    @abstractmethod
    def look_up(self, keys: np.ndarray, has_key: np.ndarray, days: Days) -> pa.Array:
        """Return the label of each row with `keys` and `days`, or null if it has none."""

    @abstractmethod
    def describe_day(self, day: date) -> object:
        """Return a value whose `repr` changes whenever the labels of `day` do."""

    @abstractmethod
    def describe_matches(self, row_keys: Iterable[np.ndarray], day: date | None) -> list[str]:
        """Return notes on unusable labels, and on how `row_keys`, those of `day`, match them."""

    def with_sample(self, sample: HashSample, /) -> Self:
        """Return labels that need to cover only the rows of `sample`."""
        return self

    def join(
        self, batch: pa.RecordBatch, day: date | None, sample: HashSample | None = None
    ) -> pa.RecordBatch:
        """Return the rows of `batch` in `sample`, with labels. `day` is as in `read_days`."""
        keys, has_key = self.keys.read(batch)
        if sample and sample.fraction < 1:
            mask = sample.compute_mask(keys, read_days(batch, day))
            batch = batch.filter(mask)
            keys = keys[mask]
            has_key = has_key[mask]
        return batch.append_column(self.field, self.look_up(keys, has_key, read_days(batch, day)))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


@dataclass(frozen=True)
class LabeledFormat(DerivedFormat):
    """Adds `labels` to a `sample` of the rows of `day`, or with `has_day_column` of any days."""

    labels: Labels
    sample: HashSample
    day: date | None
    has_day_column: bool

    @property
    def input_columns(self) -> Sequence[str]:
        names = self.labels.keys.names
        return [*names, DAY_COLUMN] if self.has_day_column else names

    @property
    def added_fields(self) -> Sequence[pa.Field]:
        return [self.labels.field]

    def transform(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return self.labels.join(batch, self.day, self.sample)
