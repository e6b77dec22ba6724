"""Histograms of encoded columns and of scores. Histograms of disjoint rows can be added."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from nightscore.model.kernels.counting import (
    EDGES_AT_ONCE,
    count_codes,
    count_from_edges,
    find_two_values,
)

_MIN_FRACTION = 1e-4  # replaces an empty bin's fraction in the PSI, whose logarithm is infinite
_MAX_STORED_VALUE = 3.4e38  # JSON has no infinity


@dataclass(frozen=True)
class Bins:
    """For a numeric column, bin i contains edges[i - 1] <= x < edges[i], compared as float32.

    For a categorical column, each of `codes` has a bin, and the last bin has the other levels.
    """

    edges: tuple[float, ...] = ()
    codes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Histogram:
    """The row counts of one column. The field names are stored keys."""

    counts: list[int]  # by bin
    missing: int
    unseen: int = 0
    only: float | None = None  # the value, or the level's code, of a constant column

    @property
    def rows(self) -> int:
        return sum(self.counts) + self.missing + self.unseen

    @property
    def is_empty(self) -> bool:
        return not any(self.counts)

    @property
    def shares(self) -> np.ndarray:
        """The fraction of rows in each bin, then with a missing value, then an unseen level."""
        return np.array([*self.counts, self.missing, self.unseen]) / max(1, self.rows)

    @property
    def absent(self) -> float:
        """The fraction of rows that a model treats as missing."""
        return (self.missing + self.unseen) / max(1, self.rows)

    def psi(self, expected: Histogram) -> float:
        """Return the population stability index against `expected`: sum((a - e) * ln(a / e))."""
        actual_fractions = np.maximum(self.shares, _MIN_FRACTION)
        expected_fractions = np.maximum(expected.shares, _MIN_FRACTION)
        differences = actual_fractions - expected_fractions
        return float(differences @ np.log(actual_fractions / expected_fractions))


class HistogramAccumulator:
    """Counts a column in one pass, and then gives its histogram for any of `binnings`.

    `n_levels` is the level count of a categorical column, and None for a numeric column.
    """

    def __init__(self, n_levels: int | None, binnings: Iterable[Bins] = ()) -> None:
        self._is_categorical = n_levels is not None
        edges = np.unique(_to_lower_bounds(edge for bins in binnings for edge in bins.edges))
        padding = np.full(-len(edges) % EDGES_AT_ONCE, np.nan, edges.dtype)
        self._edges = np.concatenate([edges, padding])
        # By level, or for a numeric column the number of values at or above each edge.
        self._counts = np.zeros(len(self._edges) if n_levels is None else n_levels, np.int64)
        self._first_distinct_values = np.full(2, np.nan, np.float32)
        self._row_count = 0
        self.unseen = 0

    def count(self, values: np.ndarray, unseen: int = 0) -> None:
        """Add `values`: numbers or codes, with NaN for missing values and the `unseen` levels."""
        if self._is_categorical:
            count_codes(values, self._counts)
        else:
            count_from_edges(values, self._edges, self._counts)
        find_two_values(values, self._first_distinct_values)
        self._row_count += len(values)
        self.unseen += unseen

    def discard_missing(self, row_count: int) -> None:
        """Stop counting `row_count` rows that were added as NaN."""
        self._row_count -= row_count

    def add(self, other: HistogramAccumulator) -> None:
        """Add the counts of `other`, which must have the same levels or bins."""
        self._counts += other._counts
        find_two_values(other._first_distinct_values, self._first_distinct_values)
        self._row_count += other._row_count
        self.unseen += other.unseen

    def histogram(self, bins: Bins) -> Histogram:
        """Return the histogram for `bins`, which for a numeric column is one of `binnings`."""
        if self._is_categorical:
            level_counts = self._counts[list(bins.codes)]
            counts = np.append(level_counts, self._counts.sum() - level_counts.sum())
        else:
            edge_indices = np.searchsorted(self._edges, _to_lower_bounds(bins.edges))
            counts = -np.diff(self._counts[edge_indices], append=0)
        # A vector with entries beyond the model's size is both unseen and counted in a bin.
        missing_count = max(0, self._row_count - int(counts.sum()) - self.unseen)
        return Histogram(counts.tolist(), missing_count, self.unseen, self._get_constant_value())

    def _get_constant_value(self) -> float | None:
        first, second = self._first_distinct_values
        if np.isnan(first) or not np.isnan(second):
            return None
        # Converting through text stores 0.1 as 0.1, and not as its nearest float32.
        return float(np.clip(float(str(first)), -_MAX_STORED_VALUE, _MAX_STORED_VALUE))


def get_histogram_values(scores: np.ndarray) -> np.ndarray:
    """Return what a histogram counts of `scores`: the score, or the most likely class's index."""
    if scores.ndim == 1:
        return scores
    return np.where(np.isnan(scores[:, 0]), np.nan, scores.argmax(axis=1))


def _to_lower_bounds(edges: Iterable[float]) -> np.ndarray:
    return np.array([-np.inf, *edges], np.float32)
