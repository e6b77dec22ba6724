"""Builds the arrays with which the kernels evaluate splits. They do not depend on the CPU."""

from collections.abc import Sequence

import numpy as np

from nightscore.model.forest import Forest
from nightscore.model.kernels.bit_planes import BLOCK_ROWS
from nightscore.model.kernels.lookups import TABLE_PADDING
from nightscore.model.kernels.simd import LANES
from nightscore.model.kernels.splits import (
    CATEGORICAL_COLUMN,
    MIN_RANK_BITS,
    NUMERIC_COLUMN,
    Splits,
)

_SPLITS_PER_CATEGORY_TABLE = 32


def make_table(rows: Sequence[Sequence[int]], width: int) -> np.ndarray:
    """Return `rows` as an int64 array of `width` columns, even if there are none."""
    return np.array(rows, np.int64).reshape(-1, width)


def _concatenate_padded(parts: Sequence[np.ndarray], dtype: np.dtype | type) -> np.ndarray:
    return np.concatenate([*parts, np.zeros(TABLE_PADDING, dtype)], dtype=dtype)


def group_nodes(nodes: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
    """Split `nodes` into groups of equal `keys[nodes]`, in ascending order."""
    nodes = nodes[np.argsort(keys[nodes], kind="stable")]
    return np.split(nodes, np.flatnonzero(np.diff(keys[nodes], prepend=-1)))[1:]


class CategoryTables:
    """For each category index, the decisions of up to 32 distinct splits of `forest` per word."""

    def __init__(self, forest: Forest) -> None:
        # For each table: column, code limit, start in `words`, and the nodes of each bit.
        self.groups: list[tuple[int, int, int, list[list[int]]]] = []
        tables = []
        table_start = 0
        for nodes in group_nodes(np.array(list(forest.categories), np.int64), forest.feature):
            equal_splits: dict[tuple[bool, bytes], list[int]] = {}
            for node in nodes.tolist():
                key = (forest.default_left[node], forest.categories[node].tobytes())
                equal_splits.setdefault(key, []).append(node)
            splits = list(equal_splits.values())
            code_limit = 1 + max(int(forest.categories[s[0]].max(initial=0)) for s in splits)
            for first in range(0, len(splits), _SPLITS_PER_CATEGORY_TABLE):
                group = splits[first : first + _SPLITS_PER_CATEGORY_TABLE]
                table = np.zeros(code_limit + 2, np.uint32)
                for bit, (node, *_) in enumerate(group):
                    table[forest.categories[node]] |= np.uint32(1 << bit)
                    table[code_limit + 1] |= np.uint32((not forest.default_left[node]) << bit)
                self.groups.append((forest.feature[nodes[0]], code_limit, table_start, group))
                tables.append(table)
                table_start += len(table)
        self.words = _concatenate_padded(tables, np.uint32)


class SplitLayout:
    """Assigns a plane to every distinct split of `forest`. Sizes and offsets count uint32 words."""

    def __init__(self, forest: Forest, category_tables: CategoryTables) -> None:
        self.planes_size = LANES  # plane 0 is all zeros, for the nodes that pad a tree
        self.codes_size = 0  # per block
        self.node_planes = np.zeros(len(forest.left), np.int64)
        numeric, self.searches, flips = self._add_numeric_splits(forest)
        self.categorical_columns, groups = self._add_categorical_splits(category_tables)
        self.splits = Splits(numeric, flips, groups, category_tables.words)

    def _allocate_planes(self, count: int) -> int:
        self.planes_size += count * LANES
        return self.planes_size - count * LANES

    def _add_numeric_splits(self, forest: Forest) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        columns = []
        searches = []
        flips = [np.empty((0, 2), np.int64)]
        search_start = flip_count = 0
        keys = 2 * forest.feature + forest.zero_is_missing
        for nodes in group_nodes(forest.numeric_splits, keys):
            thresholds, ranks = np.unique(forest.threshold[nodes], return_inverse=True)
            rank_bits = max(MIN_RANK_BITS, len(thresholds).bit_length())
            last_rank = (len(thresholds) + 8) // 8 * 8
            first_plane = self._allocate_planes(last_rank + 1)
            planes = first_plane + (ranks + 1) * LANES
            # The planes have the more common default direction. For the other splits they are
            # flipped: in place, or into a copy if splits with both directions share the threshold.
            default_left = forest.default_left[nodes]
            missing_goes_right = 2 * np.count_nonzero(default_left) < len(nodes)
            needs_flip = default_left == missing_goes_right
            if needs_flip.any():
                sources, flip_indices = np.unique(planes[needs_flip], return_inverse=True)
                shared = np.flatnonzero(np.isin(sources, planes[~needs_flip], kind="table"))
                targets = sources.copy()
                targets[shared] = self._allocate_planes(len(shared)) + LANES * np.arange(
                    len(shared)
                )
                planes[needs_flip] = targets[flip_indices]
                flips.append(np.stack([sources, targets], axis=1))
                flip_count += len(sources)
            self.node_planes[nodes] = planes
            columns.append(
                (
                    forest.feature[nodes[0]],
                    forest.zero_tolerance if forest.zero_is_missing[nodes[0]] else -1.0,
                    rank_bits,
                    search_start,
                    self.codes_size,
                    first_plane,
                    first_plane + last_rank * LANES,
                    missing_goes_right,
                    flip_count,
                )
            )
            searches.append(_build_search_table(thresholds, rank_bits))
            search_start += len(searches[-1])
            self.codes_size += (1 + rank_bits) * LANES
        return (
            np.array(columns, NUMERIC_COLUMN),
            _concatenate_padded(searches, forest.input_dtype),
            np.concatenate(flips),
        )

    def _add_categorical_splits(self, tables: CategoryTables) -> tuple[np.ndarray, np.ndarray]:
        columns: list[tuple[int, int, int]] = []
        groups = []
        for column, code_limit, table_start, splits in tables.groups:
            if not columns or columns[-1][0] != column:
                columns.append((column, code_limit, self.codes_size))
                self.codes_size += BLOCK_ROWS
            first_plane = self._allocate_planes(-(-len(splits) // 8) * 8)
            for bit, nodes in enumerate(splits):
                self.node_planes[nodes] = first_plane + bit * LANES
            groups.append((columns[-1][2], table_start, code_limit + 2, first_plane, len(splits)))
        return np.array(columns, CATEGORICAL_COLUMN), make_table(groups, 5)


def _build_search_table(thresholds: np.ndarray, rank_bits: int) -> np.ndarray:
    """Return a binary search tree whose level k starts at 2**k, then the sorted `thresholds`.

    Both parts have 2**rank_bits entries, padded with NaN.
    """
    by_rank = np.full((1 << rank_bits) + 1, np.nan, thresholds.dtype)
    by_rank[1 : len(thresholds) + 1] = thresholds
    steps = (1 << bit for bit in reversed(range(rank_bits)))
    levels = (by_rank[step : -1 : 2 * step] for step in steps)
    return np.concatenate([by_rank[:1], *levels, by_rank[1:]])
