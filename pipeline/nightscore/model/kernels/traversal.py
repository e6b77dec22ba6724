"""The traversal tree kernel, for a few rows or for trees with thousands of leaves.

A group of rows descends a tree together without branching, so the CPU overlaps their loads. Every
few levels, the rows that have reached a leaf are removed from the group.
"""

from typing import Any, NamedTuple

import numpy as np

from nightscore.model.kernels.jit import compile_inline, compile_kernel
from nightscore.model.kernels.simd import load_scalar, prefetch

GROUP_ROWS = 128
_LEVELS_PER_PASS = 4
# Each tree processes this many values before the next tree starts, so that they stay in the cache.
_CHUNK_VALUES = 1 << 20

# A node's rule is a sum of flags, or `FIRST_CATEGORICAL_RULE` plus a row of `category_splits`.
MISSING_GOES_RIGHT = 1
ZERO_IS_MISSING = 2
FIRST_CATEGORICAL_RULE = 4

CATEGORY_ROUNDINGS = ("floor", "truncate", "exact")
_TRUNCATE = CATEGORY_ROUNDINGS.index("truncate")
_EXACT = CATEGORY_ROUNDINGS.index("exact")


def get_node_dtype(threshold_dtype: np.dtype) -> np.dtype:
    """Return the dtype of `Trees.nodes`. A leaf is its own left child, with a NaN threshold."""
    integer_fields = [(name, np.uint32) for name in ("column", "left", "rule")]
    return np.dtype([("threshold", threshold_dtype), *integer_fields], align=True)


class Trees(NamedTuple):
    # (trees, 4) int64: root, levels of the first pass, output, and whether every rule is plain
    headers: np.ndarray
    nodes: np.ndarray  # (nodes,) of `get_node_dtype`
    leaf_values: np.ndarray  # (nodes, leaf_size) float32 or float64
    category_splits: np.ndarray  # (splits, 3) int64: code limit, table start, bit
    category_tables: np.ndarray  # as in `splits.Splits`
    category_rounding: int  # an index in `CATEGORY_ROUNDINGS`
    zero_tolerance: float


@compile_inline
def get_category_index(value: float, code_limit: int, rounding: int) -> np.int32:
    """Return the code of `value`, `code_limit` for an unknown code, or `code_limit + 1` for NaN."""
    code = np.trunc(value)
    is_known = (code >= 0) & (code < np.float32(code_limit))
    is_known &= (value >= code) | (rounding == _TRUNCATE)
    is_known &= (value == code) | (rounding != _EXACT)
    fallback = np.float32(code_limit + 1) if value != value else np.float32(code_limit)
    return np.int32(code if is_known else fallback)


@compile_inline
def _get_plain_child(_: Trees, node: Any, value: float) -> int:
    """Return the child of a `node` whose rule is 0 or `MISSING_GOES_RIGHT`."""
    return node.left + ((value >= node.threshold) | ((value != value) & node.rule))


@compile_inline
def _get_child(trees: Trees, node: Any, value: float) -> int:
    rule = node.rule
    if rule < ZERO_IS_MISSING:
        return _get_plain_child(trees, node, value)
    if rule < FIRST_CATEGORICAL_RULE:
        if abs(value) > trees.zero_tolerance:
            return node.left + (value >= node.threshold)
        return node.left + (rule & MISSING_GOES_RIGHT)
    code_limit, table_start, bit = trees.category_splits[rule - FIRST_CATEGORICAL_RULE]
    index = get_category_index(value, code_limit, trees.category_rounding)
    return node.left + (trees.category_tables[table_start + index] >> bit & 1)


def _make_descent(get_child: Any) -> Any:
    @compile_inline
    def descend_level(
        values: np.ndarray, start: int, trees: Trees, row_offsets: np.ndarray, nodes: np.ndarray
    ) -> None:
        """Advance `nodes` by one level, for the rows at `start + row_offsets` in `values`."""
        for index in range(len(nodes)):
            node = trees.nodes[nodes[index]]
            value = load_scalar(values, start + row_offsets[index] + node.column)
            child = get_child(trees, node, value)
            prefetch(trees.nodes, child)
            nodes[index] = child

    return descend_level


_descend_plain_level = _make_descent(_get_plain_child)
_descend_level = _make_descent(_get_child)


@compile_inline
def _find_leaves(
    values: np.ndarray, first_row: int, row_count: int, trees: Trees, tree: int, scratch: np.ndarray
) -> None:
    """Write the leaf of each of `row_count` rows to `scratch[0]`."""
    leaves, rows, row_offsets, nodes = scratch[0], scratch[1], scratch[2], scratch[3]
    root, level_count, _, is_plain = trees.headers[tree]
    column_count = values.shape[1]
    start = first_row * column_count
    for row in range(row_count):
        rows[row] = row
        nodes[row] = root
    active_count = row_count
    while active_count:
        for index in range(active_count):
            row_offsets[index] = rows[index] * column_count
        for _ in range(level_count):
            if is_plain:
                _descend_plain_level(values, start, trees, row_offsets, nodes[:active_count])
            else:
                _descend_level(values, start, trees, row_offsets, nodes[:active_count])
        level_count = _LEVELS_PER_PASS
        split_count = np.uint64(0)
        for index in range(active_count):
            row = rows[index]
            node = nodes[index]
            leaves[row] = node
            rows[split_count] = row
            nodes[split_count] = node
            split_count += np.uint64(trees.nodes[node].left != node)
        active_count = int(np.int64(split_count))


@compile_kernel
def add_margins(values: np.ndarray, trees: Trees, scratch: np.ndarray, margins: np.ndarray) -> None:
    """Add all `trees` to `margins` (outputs, rows).

    `values` is (rows, columns) in the dtype of the thresholds. `scratch` is (4, GROUP_ROWS) uint32.
    """
    chunk_rows = max(GROUP_ROWS, _CHUNK_VALUES // max(1, values.shape[1]))
    for chunk_start in range(0, len(values), chunk_rows):
        chunk_stop = min(chunk_start + chunk_rows, len(values))
        for tree in range(len(trees.headers)):
            for first_row in range(chunk_start, chunk_stop, GROUP_ROWS):
                row_count = min(GROUP_ROWS, chunk_stop - first_row)
                _find_leaves(values, first_row, row_count, trees, tree, scratch)
                for component in range(trees.leaf_values.shape[1]):
                    output = np.uint64(trees.headers[tree, 2] + component)
                    for row in range(row_count):
                        leaf_value = trees.leaf_values[scratch[0, row], component]
                        margins[output, np.uint64(first_row + row)] += leaf_value
