"""A bounded, mergeable sample of keys, which shows whether keys recur on several days."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

_MAX_KEYS = 4096


@dataclass(frozen=True)
class KeyDaySample:
    """The keys with the lowest hashes, and the first and last day on which each occurs.

    The result does not depend on how the rows are divided into batches.
    """

    hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    first_days: np.ndarray = field(default_factory=lambda: np.empty(0, "datetime64[D]"))
    last_days: np.ndarray = field(default_factory=lambda: np.empty(0, "datetime64[D]"))

    @classmethod
    def from_rows(cls, key_hashes: np.ndarray, days: np.ndarray) -> Self:
        """Sample the rows that have the given `key_hashes` and `days`."""
        return cls._from_day_ranges(key_hashes, days, days)

    @property
    def key_count(self) -> int:
        """The number of distinct keys, up to the size of the sample."""
        return len(self.hashes)

    @property
    def has_recurring_keys(self) -> bool:
        return bool((self.first_days < self.last_days).any())

    def __add__(self, other: KeyDaySample) -> KeyDaySample:
        return self._from_day_ranges(
            np.concatenate([self.hashes, other.hashes]),
            np.concatenate([self.first_days, other.first_days]),
            np.concatenate([self.last_days, other.last_days]),
        )

    @classmethod
    def _from_day_ranges(
        cls, hashes: np.ndarray, first_days: np.ndarray, last_days: np.ndarray
    ) -> Self:
        if not len(hashes):
            return cls()
        sampled_hashes = np.unique(hashes, sorted=True)[:_MAX_KEYS]
        rows = np.flatnonzero(hashes <= sampled_hashes[-1])
        rows = rows[np.argsort(hashes[rows])]
        offsets = np.searchsorted(hashes[rows], sampled_hashes)
        return cls(
            sampled_hashes,
            np.minimum.reduceat(first_days[rows], offsets),
            np.maximum.reduceat(last_days[rows], offsets),
        )
