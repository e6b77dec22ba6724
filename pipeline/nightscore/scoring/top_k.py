"""Selects the rows with the highest scores without sorting the others.

The first pass builds a fine histogram of the scores, which gives a lower bound for the selection.
The second pass returns only the rows from that bound up. Ties are broken by key, so the selection
is deterministic.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nightscore.errors import DataError
from nightscore.execution.base import Executor
from nightscore.tables.keys import to_storage_type
from nightscore.tables.splits import RowSource, map_batches

_DROPPED_BITS = 12  # of a score as float32
_BIN_COUNT = 1 << (32 - _DROPPED_BITS)
_MAX_ROWS_PER_ROUND = 2_000_000  # limits the results that pass through the driver's JVM together
_EXTRA_CANDIDATE_ROWS = 1000
MAX_CANDIDATE_ROWS = 100_000_000

# Returns a mask of the rows of a table that must not be selected.
type RowFilter = Callable[[pa.Table], np.ndarray]


class Selection(NamedTuple):
    """The selected rows, and the counts of higher-ranked rows that were skipped."""

    table: pa.Table
    duplicate_count: int
    excluded_count: int


@dataclass(frozen=True)
class TopKSelector:
    keys: Sequence[str]
    passthrough: Sequence[str]
    score_column: str
    class_index: int | None  # the class to rank by, if `score_column` contains lists

    def build_histogram(self, executor: Executor, rows: RowSource) -> np.ndarray:
        """Count the scores of `rows` on `executor`. Null and NaN scores are left out."""
        histogram = np.zeros(_BIN_COUNT, np.int64)
        for bins, counts in map_batches(executor, rows, [self.score_column], self._count_scores):
            histogram[bins] += counts
        return histogram

    def select_rows(
        self,
        executor: Executor,
        rows: RowSource,
        histogram: np.ndarray,
        count: int,
        exclude: RowFilter | None = None,
    ) -> Selection:
        """Return the `count` highest-scoring distinct `rows` that `exclude` does not match.

        `histogram` is from `build_histogram`. The driver filters the candidates, and fetches more
        if too few remain, so a large suppression list never has to reach the tasks.
        """
        max_count = min(int(histogram.sum()), MAX_CANDIDATE_ROWS)
        candidate_count = min(count, max_count)
        while True:
            candidates = self._fetch_candidates(executor, rows, histogram, candidate_count)
            is_duplicate = _find_duplicates(candidates)
            is_skipped = is_duplicate | exclude(candidates) if exclude else is_duplicate
            indices = np.flatnonzero(~is_skipped)[:count]
            if len(indices) == count or candidate_count == max_count:
                break
            estimate = 5 * candidate_count * count // (4 * max(1, len(indices)))
            candidate_count = min(
                max_count, min(estimate, 16 * candidate_count) + _EXTRA_CANDIDATE_ROWS
            )
        if len(indices) < count and candidate_count < histogram.sum():
            raise DataError(
                f"Only {len(indices):,} of the {candidate_count:,} highest-scoring rows are "
                "distinct and not excluded, and no more can be searched. Lower --n or --percent."
            )
        stop = indices[-1] + 1 if len(indices) == count else len(candidates)
        duplicate_count = int(is_duplicate[:stop].sum())
        excluded_count = int(is_skipped[:stop].sum()) - duplicate_count
        table = candidates.take(indices) if is_skipped.any() else candidates[:count]
        return Selection(table, duplicate_count, excluded_count)

    def _fetch_candidates(
        self, executor: Executor, rows: RowSource, histogram: np.ndarray, count: int
    ) -> pa.Table:
        min_bin = int(np.count_nonzero(histogram[::-1].cumsum() >= count)) - 1
        tables = map_batches(
            executor,
            rows,
            [*self.keys, *self.passthrough, self.score_column],
            partial(self._select_candidates, min_bin, count),
            round_count=-(-count // _MAX_ROWS_PER_ROUND),
        )
        return self._sort_rows(self._merge_candidates(tables, count))[:count]

    def _read_scores(self, batch: pa.RecordBatch) -> np.ndarray:
        scores = batch[self.score_column]
        if self.class_index is not None:
            scores = pc.list_element(scores, self.class_index)
        return scores.to_numpy(zero_copy_only=False) + 0.0  # turns -0.0 into 0.0

    def _count_scores(
        self, batches: Iterator[pa.RecordBatch]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        histogram = np.zeros(_BIN_COUNT, np.int64)
        for scores in map(self._read_scores, batches):
            np.add.at(histogram, _compute_bins(scores[~np.isnan(scores)]), 1)
        used_bins = np.flatnonzero(histogram)
        yield used_bins, histogram[used_bins]

    def _select_candidates(
        self, min_bin: int, count: int, batches: Iterator[pa.RecordBatch]
    ) -> Iterator[pa.Table]:
        def filter_batch(batch: pa.RecordBatch) -> pa.Table:
            scores = self._read_scores(batch)
            mask = (_compute_bins(scores) >= min_bin) & ~np.isnan(scores)
            table = pa.table(batch).drop_columns(self.score_column).filter(mask)
            return table.append_column(self.score_column, pa.array(scores[mask]))

        candidates = self._merge_candidates(map(filter_batch, batches), count)
        if len(candidates):
            yield candidates

    def _merge_candidates(self, tables: Iterator[pa.Table], count: int) -> pa.Table:
        """Return a superset of the top `count` rows of `tables`, of at most `2 * count` rows.

        The limit bounds memory when very many rows have the same score.
        """
        pending: list[pa.Table] = []
        row_count = 0
        for table in tables:
            pending.append(table)
            row_count += len(table)
            if row_count > 2 * count:
                pending = [self._sort_rows(pa.concat_tables(pending)).take(np.arange(count))]
                row_count = count
        return pa.concat_tables(pending) if pending else pa.table({})

    def _sort_rows(self, table: pa.Table) -> pa.Table:
        if not len(table):
            return table
        # Sort columns are named by position, because Arrow parses a dot in a name as a path.
        tie_breakers = {
            f"c{index}": column
            for index, column in enumerate(
                map(to_storage_type, table.drop_columns(self.score_column).columns)
            )
            if not pa.types.is_nested(column.type)
        }
        sort_table = pa.table({"score": table[self.score_column]} | tie_breakers)
        sort_keys = [("score", "descending"), *((name, "ascending") for name in tie_breakers)]
        return table.take(pc.sort_indices(sort_table, sort_keys))


def _find_duplicates(table: pa.Table) -> np.ndarray:
    """Return a mask of the rows of the sorted `table` that equal an earlier row in every column."""
    is_duplicate = np.arange(len(table)) > 0
    nested_columns = []
    for column in map(to_storage_type, reversed(table.columns)):
        if pa.types.is_nested(column.type):
            nested_columns.append(column)
        elif is_duplicate.any() and column.null_count < len(column):
            is_missing = pc.is_null(column, nan_is_null=True).to_numpy()
            is_equal = pc.equal(column[1:], column[:-1]).fill_null(False).to_numpy()
            is_duplicate[1:] &= is_equal | (is_missing[1:] & is_missing[:-1])
    if nested_columns and is_duplicate.any():
        # Arrow neither sorts nor compares nested values, so equal rows need not be adjacent.
        run_numbers = np.cumsum(~is_duplicate)
        seen_rows = set()
        for index in np.flatnonzero(is_duplicate | np.roll(is_duplicate, -1)):
            row = (run_numbers[index], *(repr(column[index].as_py()) for column in nested_columns))
            is_duplicate[index] = row in seen_rows
            seen_rows.add(row)
    return is_duplicate


def _compute_bins(scores: np.ndarray) -> np.ndarray:
    """Return bin indices that are monotonic in `scores`."""
    with np.errstate(over="ignore"):
        bits = (scores.astype(np.float32) + np.float32(0)).view(np.int32)
    return (bits ^ (bits >> 31 | np.int32(-(2**31)))).view(np.uint32) >> _DROPPED_BITS
