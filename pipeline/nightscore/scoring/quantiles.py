"""A mergeable quantile summary with a deterministic bound on the rank error.

A summary of size k keeps the values at the ranks (i + 1/2) / k, which moves no rank by more than
1 / 2k. Scores pass through three summaries: of a chunk, of a task and of the scan. With the
rounding of the result, the error of a percentile is below 0.006 points for any distribution.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from nightscore.model.kernels.jit import compile_kernel

_CHUNK_ROWS = 1 << 22
_CHUNK_SUMMARY_SIZE = 1 << 16
_TASK_SUMMARY_SIZE = 1 << 14
_SCAN_SUMMARY_SIZE = 1 << 15
_DECIMAL_PLACES = 3
_SEARCH_BLOCK_ROWS = 64


@dataclass(frozen=True)
class QuantileSummary:
    """Sorted `values`, each of which stands for an equal share of `row_count` rows."""

    values: np.ndarray
    row_count: int

    @classmethod
    def from_values(cls, values: np.ndarray) -> Self:
        """Summarize `values`, which have no NaN and are sorted in place."""
        values.sort()
        if len(values) <= _CHUNK_SUMMARY_SIZE:
            return cls(values, len(values))
        ranks = _get_midpoint_ranks(len(values), _CHUNK_SUMMARY_SIZE)
        return cls(values[ranks.astype(np.int64)], len(values))

    @classmethod
    def from_summaries(cls, summaries: Sequence[QuantileSummary], size: int) -> Self:
        """Merge `summaries` of different rows into one of at most `size` values."""
        summaries = [summary for summary in summaries if summary.row_count]
        row_count = sum(summary.row_count for summary in summaries)
        values = np.concatenate([np.empty(0), *(summary.values for summary in summaries)])
        if row_count <= size and len(values) == row_count:
            return cls(np.sort(values), row_count)
        weights = np.repeat(
            [summary.row_count / len(summary.values) for summary in summaries],
            [len(summary.values) for summary in summaries],
        )
        order = np.argsort(values, kind="stable")  # merges the sorted runs
        ranks = _get_midpoint_ranks(row_count, size)
        indices = np.searchsorted(weights[order].cumsum(), ranks, side="right")
        return cls(values[order[indices]], row_count)


class QuantileAccumulator:
    """Summarizes the scores of one task."""

    def __init__(self) -> None:
        self._summaries: list[QuantileSummary] = []
        self._pending: list[np.ndarray] = []
        self._pending_count = 0

    def update(self, scores: np.ndarray) -> None:
        """Add the `scores` that are not NaN."""
        is_missing = np.isnan(scores)
        self._pending.append(scores[~is_missing] if is_missing.any() else scores)
        self._pending_count += len(scores)
        if self._pending_count >= _CHUNK_ROWS:
            self._summarize_pending()

    def build_summary(self) -> QuantileSummary:
        """Return the summary of all scores so far."""
        self._summarize_pending()
        return QuantileSummary.from_summaries(self._summaries, _TASK_SUMMARY_SIZE)

    def _summarize_pending(self) -> None:
        if self._pending:
            self._summaries.append(QuantileSummary.from_values(np.concatenate(self._pending)))
        self._pending = []
        self._pending_count = 0


@dataclass(frozen=True)
class PercentileTable:
    """Maps a score to the percentage of rows below it, plus half the percentage equal to it."""

    # -inf, then the distinct summary values, then NaN up to a power of two.
    boundaries: np.ndarray
    # Row i is for a score that is equal to `boundaries[i]`, and for one just above it.
    percentiles: np.ndarray

    @classmethod
    def from_summaries(cls, summaries: Sequence[QuantileSummary]) -> Self:
        """Build the table for the rows of all task `summaries`."""
        values = QuantileSummary.from_summaries(summaries, _SCAN_SUMMARY_SIZE).values
        distinct, counts = np.unique(values, return_counts=True)
        cumulative_counts = counts.cumsum()
        ranks = np.zeros((len(distinct) + 1, 2))
        ranks[1:, 0] = cumulative_counts - counts / 2
        ranks[1:, 1] = cumulative_counts
        boundaries = np.full(1 << len(distinct).bit_length(), np.nan)
        boundaries[0] = -np.inf
        boundaries[1 : len(distinct) + 1] = distinct
        return cls(boundaries, (100 * ranks / max(1, len(values))).round(_DECIMAL_PLACES))

    def look_up(self, scores: np.ndarray) -> np.ndarray:
        """Return the percentile of each of `scores`. The result for NaN is arbitrary."""
        result = np.empty(len(scores))
        indices = np.empty(_SEARCH_BLOCK_ROWS, np.uint64)
        _search_percentiles(scores, self.boundaries, self.percentiles, indices, result)
        return result


def _get_midpoint_ranks(row_count: int, size: int) -> np.ndarray:
    return (np.arange(size) + 0.5) * (row_count / size)


@compile_kernel
def _search_percentiles(
    scores: np.ndarray,
    boundaries: np.ndarray,
    percentiles: np.ndarray,
    indices: np.ndarray,
    result: np.ndarray,
) -> None:
    """Search for a block of rows one level at a time, so that their memory reads overlap."""
    for start in range(0, len(scores), len(indices)):
        block = scores[start : start + len(indices)]
        indices[:] = 0
        step = np.uint64(len(boundaries) >> 1)
        while step:
            for row in range(len(block)):
                indices[row] += step * np.uint64(block[row] >= boundaries[indices[row] + step])
            step >>= np.uint64(1)
        for row in range(len(block)):
            is_above = np.uint64(block[row] != boundaries[indices[row]])
            result[start + row] = percentiles[indices[row], is_above]
