"""Builds the arrays of trees and leaves for the two kernels. They do not depend on the CPU."""

import numpy as np

from nightscore.model.forest import Forest
from nightscore.model.kernels import bit_sliced, traversal
from nightscore.model.kernels.bit_sliced import DENSE_LEVELS, GROUP_SIZE, MAX_CODE_BITS, PREFIX_BITS
from nightscore.model.kernels.lookups import MAX_BYTE_TABLE_SIZE, TABLE_PADDING, split_bytes
from nightscore.model.kernels.simd import LANES
from nightscore.model.kernels.split_layout import (
    CategoryTables,
    group_nodes,
    make_table,
)
from nightscore.model.vectors import compute_offsets

# A tree gets a path code if that has at most this many values per leaf. A node of a dense level
# costs about a quarter of a node with a Gray code.
_MAX_PATHS_PER_LEAF = 4


def build_bit_sliced_trees(forest: Forest, node_planes: np.ndarray) -> bit_sliced.Trees:
    """Lay out `forest` for the bit-sliced kernel. `node_planes` is that of its `SplitLayout`."""
    depths = forest.tree_depths
    leaf_counts = forest.leaf_counts
    path_counts = 1 << np.minimum(depths, MAX_CODE_BITS)
    has_path_code = (depths > 0) & (depths <= MAX_CODE_BITS)
    has_path_code &= path_counts <= _MAX_PATHS_PER_LEAF * leaf_counts
    tree_index = np.repeat(np.arange(len(depths)), np.diff(forest.roots))
    is_split = forest.left >= 0
    is_path_node = has_path_code[tree_index]
    codes, operands = _compute_codes(forest, is_path_node)

    dense_sizes = np.where(has_path_code, (1 << np.minimum(depths, DENSE_LEVELS)) - 1, 0)
    dense_planes = np.zeros((dense_sizes.sum(), 1), np.int64)
    dense = np.flatnonzero(is_split & is_path_node & (forest.depth < DENSE_LEVELS))
    level_starts = compute_offsets(dense_sizes)[tree_index[dense]] + (1 << forest.depth[dense]) - 1
    dense_planes[level_starts + codes[dense], 0] = node_planes[dense]
    dense_trees = np.repeat(np.arange(len(depths)), dense_sizes)

    sparse = np.flatnonzero(is_split & is_path_node & (forest.depth >= DENSE_LEVELS))
    groups = _group_sparse_splits(sparse, [tree_index, forest.depth, operands[:, 1]])
    group_trees = tree_index[groups[:, 0]]
    group_planes = np.where(groups < 0, 0, node_planes[groups])
    group_prefixes = np.where(groups < 0, 0, operands[groups, 0])
    group_operands = np.column_stack([group_prefixes, operands[groups[:, 0], 1]])
    group_counts = np.zeros((len(depths), 16 - DENSE_LEVELS), np.int64)
    np.add.at(group_counts, (group_trees, forest.depth[groups[:, 0]] - DENSE_LEVELS), 1)

    gray = np.flatnonzero(is_split & ~is_path_node)
    planes, node_offsets = _merge_by_tree(
        len(depths),
        [dense_trees, group_trees, tree_index[gray]],
        [dense_planes, group_planes, node_planes[gray, None]],
    )
    mask_indices, operand_offsets = _merge_by_tree(
        len(depths), [group_trees, tree_index[gray]], [group_operands, operands[gray]]
    )
    code_counts = np.where(has_path_code, path_counts, leaf_counts)
    headers = np.zeros(len(depths), bit_sliced.TREE)
    headers["node_start"] = node_offsets[:-1]
    headers["node_stop"] = node_offsets[1:]
    headers["operand_start"] = operand_offsets[:-1]
    headers["path_length"] = np.where(has_path_code, depths, 0)
    headers["table_size"] = np.maximum(LANES, 1 << np.ceil(np.log2(code_counts)).astype(np.int64))
    headers["output"] = forest.outputs
    leaves = np.flatnonzero(~is_split)
    leaf_values, leaf_bytes = _build_leaf_tables(
        headers, tree_index[leaves], codes[leaves], forest.leaf_value[leaves]
    )
    return bit_sliced.Trees(
        headers=headers,
        node_planes=np.pad(planes.astype(np.uint32), (0, TABLE_PADDING)),
        operands=(mask_indices * LANES).astype(np.uint16),
        group_counts=group_counts,
        leaf_values=leaf_values,
        leaf_bytes=leaf_bytes,
        leaf_size=forest.leaf_value.shape[1],
    )


def _group_sparse_splits(splits: np.ndarray, keys: list[np.ndarray]) -> np.ndarray:
    """Sort `splits` by `keys` (nodes,), into rows of `GROUP_SIZE` with equal keys, padded by -1."""
    key_table = np.stack([key[splits] for key in keys])
    order = np.lexsort(key_table[::-1])
    run_starts = np.flatnonzero(np.diff(key_table[:, order], prepend=-1).any(axis=0))
    run_sizes = np.diff(run_starts, append=len(splits))
    padded_starts = compute_offsets(-(-run_sizes // GROUP_SIZE)) * GROUP_SIZE
    groups = np.full(padded_starts[-1], -1)
    shifts = np.repeat(padded_starts[:-1] - run_starts, run_sizes)
    groups[np.arange(len(splits)) + shifts] = splits[order]
    return groups.reshape(-1, GROUP_SIZE)


def _merge_by_tree(
    tree_count: int, row_trees: list[np.ndarray], tables: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the entries of the 2-D `tables` in tree order, and each tree's offset among them.

    `row_trees` has the tree index of each row of each table.
    """
    widths = (table.shape[1] for table in tables)
    entry_trees = np.concatenate([*map(np.repeat, row_trees, widths, strict=True)])
    entries = np.concatenate([table.ravel() for table in tables])
    offsets = compute_offsets(np.bincount(entry_trees, minlength=tree_count))
    return entries[np.argsort(entry_trees, kind="stable")], offsets


def _compute_codes(forest: Forest, is_path_node: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's code, and its operands (nodes, 3) as indices of `Scratch.masks` planes."""
    left = forest.left
    levels = group_nodes(np.flatnonzero(left >= 0), forest.depth)
    leaf_counts = np.ones(len(left), np.int64)
    for level in reversed(levels):
        leaf_counts[level] = leaf_counts[left[level]] + leaf_counts[left[level] + 1]
    first_leaves = np.zeros(len(left), np.int64)
    paths = np.zeros(len(left), np.int64)
    for depth, level in enumerate(levels):
        children = left[level]
        first_leaves[children] = first_leaves[level]
        first_leaves[children + 1] = first_leaves[level] + leaf_counts[children]
        paths[children] = paths[level]
        paths[children + 1] = paths[level] | 1 << min(depth, MAX_CODE_BITS)
    prefix_count = 1 << PREFIX_BITS
    operands = [
        np.where(is_path_node, paths % prefix_count, first_leaves),
        np.where(is_path_node, prefix_count + paths // prefix_count, first_leaves[left + 1]),
        first_leaves + leaf_counts,
    ]
    gray_codes = first_leaves ^ (first_leaves >> 1)
    return np.where(is_path_node, paths, gray_codes), np.stack(operands, axis=1)


def _build_leaf_tables(
    headers: np.ndarray, tree_index: np.ndarray, codes: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `leaf_values` and `leaf_bytes`, and set the `table_start` of `headers`.

    `tree_index` and `codes` are (leaves,), and `values` is (leaves, leaf_size).
    """
    leaf_size = values.shape[1]
    sizes = headers["table_size"]
    is_small = sizes * values.itemsize <= MAX_BYTE_TABLE_SIZE
    order = np.argsort(~is_small, kind="stable")
    offsets = compute_offsets(sizes[order] * leaf_size)
    headers["table_start"][order] = offsets[:-1]
    tables = np.zeros(offsets[-1] + TABLE_PADDING, values.dtype)
    first_entries = headers["table_start"][tree_index] + codes
    tables[first_entries[:, None] + sizes[tree_index, None] * np.arange(leaf_size)] = values
    small_offsets = compute_offsets(np.repeat(sizes[is_small], leaf_size))
    is_first_chunk = np.isin(np.arange(0, small_offsets[-1], LANES), small_offsets)
    return tables, split_bytes(tables[: small_offsets[-1]], is_first_chunk)


def build_traversal_trees(
    forest: Forest, used_columns: np.ndarray, category_tables: CategoryTables
) -> traversal.Trees:
    """Lay out `forest` for the traversal kernel, whose input has only the sorted `used_columns`."""
    is_split = forest.left >= 0
    nodes = np.zeros(len(is_split), traversal.get_node_dtype(forest.input_dtype))
    nodes["column"][is_split] = np.searchsorted(used_columns, forest.feature[is_split])
    nodes["threshold"] = forest.threshold
    nodes["left"] = np.where(is_split, forest.left, np.arange(len(is_split)))
    nodes["rule"][is_split & ~forest.default_left] = traversal.MISSING_GOES_RIGHT
    nodes["rule"][forest.zero_is_missing] += traversal.ZERO_IS_MISSING
    category_splits: list[tuple[int, int, int]] = []
    for _, code_limit, table_start, splits in category_tables.groups:
        for bit, split_nodes in enumerate(splits):
            nodes["rule"][split_nodes] = traversal.FIRST_CATEGORICAL_RULE + len(category_splits)
            category_splits.append((code_limit, table_start, bit))
    roots = forest.roots[:-1]
    balanced_depths = np.ceil(np.log2(forest.leaf_counts)).astype(np.int64)
    is_plain = np.maximum.reduceat(nodes["rule"], roots) < traversal.ZERO_IS_MISSING
    return traversal.Trees(
        headers=np.stack([roots, balanced_depths, forest.outputs, is_plain], axis=1),
        nodes=nodes,
        leaf_values=np.ascontiguousarray(forest.leaf_value),
        category_splits=make_table(category_splits, 3),
        category_tables=category_tables.words,
        category_rounding=traversal.CATEGORY_ROUNDINGS.index(forest.category_rounding),
        zero_tolerance=float(forest.zero_tolerance),
    )
