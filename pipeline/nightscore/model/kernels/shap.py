"""Exact path-dependent TreeSHAP for a block of rows, by Gauss-Legendre quadrature.

For a feature on the path to a node, let z be the product of the cover fractions of the path's
splits on it, and let o be 1 if the row follows all of those splits, or else 0. With
g(t) = z (1 - t) + o t, a leaf of value v adds to the SHAP value of feature i

    v (o_i - z_i) * the integral from 0 to 1 of the product of g_j(t) over the other features j.

The integrand is a polynomial, so d / 2 points integrate it exactly for d distinct features. The
kernel keeps one product for each point and row. It multiplies by g / g' on the way down, where g'
is the feature's factor before the split, and sums the leaves' products on the way up. A split then
adds each child's sum, times o / g - o' / g', to its feature. These terms telescope along a path.

Every factor depends only on the row's state at the split, so it is a lookup in a table of four
entries: 0 if the row goes left, 1 if it goes right, and 2 or 3 if o' is 0.
"""

from typing import Any, NamedTuple

import numpy as np

from nightscore.model.kernels.bit_planes import BLOCK_ROWS
from nightscore.model.kernels.jit import compile_inline, compile_kernel
from nightscore.model.kernels.lookups import select_of_four
from nightscore.model.kernels.simd import LANES, load, load_scalar, multiply_add, store
from nightscore.model.kernels.splits import Splits, compute_planes

NODE = np.dtype(
    [
        ("left", np.int32),  # -1 at a leaf
        ("is_last", np.int32),  # whether both children are leaves
        ("plane", np.uint32),
        ("column", np.uint32),
        # Of the nearest ancestor that splits on the same feature: its depth plus 1, or 0 if there
        # is none, and whether the path takes its right child.
        ("previous_level", np.uint32),
        ("previous_side", np.uint32),
        ("previous_fraction", np.float32),  # z before this split
        ("left_fraction", np.float32),
        ("right_fraction", np.float32),
    ]
)
TABLE_SIZE = 8  # for each point: two tables of four states
STATE_WORDS = 2 * LANES  # two bits for each row of a block

_EVEN_BITS = 0x55555555
_ODD_BITS = 0xAAAAAAAA
# Added to every product, which could otherwise become subnormal and so very slow.
_MIN_PRODUCT = np.float32(1e-20)
_ZERO = np.float32(0)
_ONE = np.float32(1)


class Trees(NamedTuple):
    """The trees that add to one output."""

    headers: np.ndarray  # (trees, 4) int64: root, first of `points`, their count, row of `scales`
    nodes: np.ndarray  # (nodes,) NODE
    scales: np.ndarray  # (leaf size, nodes) float32: a leaf less its tree's mean, or 1 at a split
    points: np.ndarray  # (points, 2) float32: t, and its weight divided by 1 - t


class Scratch(NamedTuple):
    planes: np.ndarray  # uint32, as for `compute_planes`
    block: np.ndarray  # (BLOCK_ROWS,) uint32
    states: np.ndarray  # (levels + 1, STATE_WORDS) uint32
    stack: np.ndarray  # (levels, 3) int64: node, slot of `products`, next child
    tables: np.ndarray  # (most points, TABLE_SIZE) float32
    products: np.ndarray  # (levels + 1, most points * BLOCK_ROWS) float32
    sums: np.ndarray  # (columns, BLOCK_ROWS) float32, with the rows permuted


class _Frame(NamedTuple):
    level: int  # the node's depth plus 1, which is also the slot of its left child's products
    slot: int  # the row of `Scratch.products` for the node and its right child
    first_scale: int
    first_point: int
    point_count: int
    pair_count: int  # of vectors of rows


@compile_inline
def _compute_states(planes: np.ndarray, node: Any, states: np.ndarray, level: int) -> None:
    """Write the states at `node`: first of the rows at its plane's even bits, then at odd bits."""
    goes_right = load(planes, node.plane)
    for parity in range(2):
        previous = load(states, node.previous_level * STATE_WORDS + parity * LANES)
        differs = previous ^ node.previous_side * _EVEN_BITS
        words = ((goes_right >> parity) & _EVEN_BITS) | ((differs | (differs << 1)) & _ODD_BITS)
        store(states, level * STATE_WORDS + parity * LANES, words)


def _make_row_loop(update: Any, adds_to_sums: bool) -> Any:
    """Return a function that calls `update` for each vector of rows and each point.

    `update(products, offset, left_offset, first, second, total)` receives the offsets of the node's
    and its left child's products, and the rows' entries of both tables. It returns the new `total`
    of the node's feature.
    """

    @compile_inline
    def update_rows(node: Any, frame: _Frame, scratch: Scratch) -> None:
        products, tables = scratch.products, scratch.tables
        offset = frame.slot * products.shape[1]
        distance = (frame.level - frame.slot) * products.shape[1]
        sum_offset = node.column * BLOCK_ROWS
        for pair in range(frame.pair_count):
            # Two pairs of vectors hold 64 rows, at four bits of a plane that are 8 apart.
            bit = (pair >> 1) + 16 * (pair & 1)
            words = load(scratch.states, frame.level * STATE_WORDS + (bit & 1) * LANES)
            low_states = words >> (bit & ~1)
            high_states = low_states >> 8
            low_total = load(scratch.sums, sum_offset)
            high_total = load(scratch.sums, sum_offset + LANES)
            for table in range(0, frame.point_count * TABLE_SIZE, TABLE_SIZE):
                first = select_of_four(tables, table, low_states)
                second = select_of_four(tables, table + 4, low_states)
                high_first = select_of_four(tables, table, high_states)
                high_second = select_of_four(tables, table + 4, high_states)
                low_total = update(products, offset, offset + distance, first, second, low_total)
                offset += LANES
                high_total = update(
                    products, offset, offset + distance, high_first, high_second, high_total
                )
                offset += LANES
            if adds_to_sums:
                store(scratch.sums, sum_offset, low_total)
                store(scratch.sums, sum_offset + LANES, high_total)
            sum_offset += 2 * LANES

    return update_rows


@compile_inline
def _split_product(
    products: np.ndarray, offset: int, left_offset: int, left: Any, right: Any, total: Any
) -> Any:
    product = load(products, offset)
    store(products, left_offset, multiply_add(product, left, _MIN_PRODUCT))
    store(products, offset, multiply_add(product, right, _MIN_PRODUCT))
    return total


@compile_inline
def _join_sums(
    products: np.ndarray, offset: int, left_offset: int, left: Any, right: Any, total: Any
) -> Any:
    left_sum, right_sum = load(products, left_offset), load(products, offset)
    store(products, offset, left_sum + right_sum)
    return multiply_add(right_sum, right, multiply_add(left_sum, left, total))


@compile_inline
def _sum_leaves(products: np.ndarray, offset: int, _: int, mean: Any, term: Any, total: Any) -> Any:
    product = load(products, offset)
    store(products, offset, product * mean)
    return multiply_add(product, term, total)


_split_products = _make_row_loop(_split_product, adds_to_sums=False)
_join_all_sums = _make_row_loop(_join_sums, adds_to_sums=True)
_sum_all_leaves = _make_row_loop(_sum_leaves, adds_to_sums=True)


@compile_inline
def _get_factors(node: Any, t: float) -> tuple[Any, Any, Any]:
    """Return z (1 - t) of the left and of the right child of `node`, and 1 / g'."""
    before = node.previous_fraction * (_ONE - t)
    return before * node.left_fraction, before * node.right_fraction, _ONE / (before + t)


@compile_inline
def _store_table(tables: np.ndarray, point: int, index: int, entries: tuple[Any, Any, Any]) -> None:
    row = tables[np.uint64(point)]
    row[4 * index], row[4 * index + 1] = entries[0], entries[1]
    row[4 * index + 2] = row[4 * index + 3] = entries[2]


@compile_inline
def _descend(trees: Trees, node: Any, frame: _Frame, scratch: Scratch) -> None:
    """Replace the products of `node` by its right child's, and write its left child's."""
    left_scale = load_scalar(trees.scales, frame.first_scale + node.left)
    right_scale = load_scalar(trees.scales, frame.first_scale + node.left + 1)
    for point in range(frame.point_count):
        t = load_scalar(trees.points, 2 * (frame.first_point + point))
        left, right, inverse = _get_factors(node, t)
        scale = left_scale * inverse
        entries = (left + t) * scale, left * scale, node.left_fraction * left_scale
        _store_table(scratch.tables, point, 0, entries)
        scale = right_scale * inverse
        entries = right * scale, (right + t) * scale, node.right_fraction * right_scale
        _store_table(scratch.tables, point, 1, entries)
    _split_products(node, frame, scratch)


@compile_inline
def _ascend(trees: Trees, node: Any, frame: _Frame, scratch: Scratch) -> None:
    """Add the children's terms to the feature of `node`, and replace their sums by one."""
    for point in range(frame.point_count):
        t = load_scalar(trees.points, 2 * (frame.first_point + point))
        left, right, inverse = _get_factors(node, t)
        _store_table(scratch.tables, point, 0, (right * inverse / (left + t), -inverse, _ZERO))
        _store_table(scratch.tables, point, 1, (-inverse, left * inverse / (right + t), _ZERO))
    _join_all_sums(node, frame, scratch)


@compile_inline
def _visit_last_split(trees: Trees, node: Any, frame: _Frame, scratch: Scratch) -> None:
    """Do `_descend` and `_ascend` at once, for a `node` whose children are both leaves."""
    left_value = load_scalar(trees.scales, frame.first_scale + node.left)
    right_value = load_scalar(trees.scales, frame.first_scale + node.left + 1)
    mean = left_value * node.left_fraction + right_value * node.right_fraction
    for point in range(frame.point_count):
        t = load_scalar(trees.points, 2 * (frame.first_point + point))
        left, right, inverse = _get_factors(node, t)
        shared = left * left_value + right * right_value
        entries = (shared + t * left_value) * inverse, (shared + t * right_value) * inverse, mean
        _store_table(scratch.tables, point, 0, entries)
        difference = (left_value - right_value) * inverse * inverse
        _store_table(scratch.tables, point, 1, (right * difference, -left * difference, _ZERO))
    _sum_all_leaves(node, frame, scratch)


@compile_inline
def _add_tree(trees: Trees, tree: int, pair_count: int, scratch: Scratch) -> None:
    """Add the SHAP values of `tree`, whose root is a split, to `scratch.sums`."""
    root, first_point, point_count, component = trees.headers[tree]
    first_scale = component * trees.scales.shape[1]
    for pair in range(pair_count):
        for point in range(point_count):
            offset = 2 * LANES * (pair * point_count + point)
            weight = load_scalar(trees.points, 2 * (first_point + point) + 1)
            store(scratch.products, offset, weight)
            store(scratch.products, offset + LANES, weight)
    entry = scratch.stack[0]
    entry[0], entry[1], entry[2] = root, 0, 0
    level = 1
    while level:
        entry = scratch.stack[np.uint64(level - 1)]
        node, slot, side = trees.nodes[np.uint64(entry[0])], entry[1], entry[2]
        frame = _Frame(level, slot, first_scale, first_point, point_count, pair_count)
        if side == 2:
            _ascend(trees, node, frame, scratch)
            level -= 1
            continue
        if side == 0:
            _compute_states(scratch.planes, node, scratch.states, level)
            if node.is_last:
                _visit_last_split(trees, node, frame, scratch)
                level -= 1
                continue
            _descend(trees, node, frame, scratch)
        entry[2] = side + 1
        if trees.nodes[np.uint64(node.left + side)].left >= 0:
            entry = scratch.stack[np.uint64(level)]
            entry[0], entry[1], entry[2] = node.left + side, slot if side else level, 0
            level += 1


@compile_kernel
def compute_shap_values(
    codes: np.ndarray, splits: Splits, trees: Trees, scratch: Scratch, output: np.ndarray
) -> None:
    """Write the SHAP values of the rows with `codes` to `output`, (columns, rows) float32."""
    store(scratch.states, 0, 0)
    store(scratch.states, LANES, 0)
    for block in range(len(codes)):
        first_row = block * BLOCK_ROWS
        row_count = min(BLOCK_ROWS, output.shape[1] - first_row)
        pair_count = row_count // 64 * 2 + min(2, (row_count % 64 + 1) // 2)
        compute_planes(codes[block], splits, scratch.block, scratch.planes)
        for column in range(len(output)):
            for vector in range(2 * pair_count):
                store(scratch.sums, column * BLOCK_ROWS + vector * LANES, 0)
        for tree in range(len(trees.headers)):
            _add_tree(trees, tree, pair_count, scratch)
        for column in range(len(output)):
            for row in range(row_count):
                # The inverse of the order of `pack_planes`.
                index = (row & ~63) | (row & 3) << 4 | (row & 12) | (row >> 4 & 3)
                value = load_scalar(scratch.sums, column * BLOCK_ROWS + index)
                output[np.uint64(column), np.uint64(first_row + row)] = value


@compile_kernel
def select_largest(values: np.ndarray, indices: np.ndarray, largest: np.ndarray) -> None:
    """Write each row's largest `values` (columns, rows), in descending order, to `largest`.

    `largest` and their column `indices` are (rows, count). Only values above the initial entries of
    `largest` are written. Of equal values, the first column ranks higher.
    """
    last = largest.shape[1] - 1
    for first_row in range(0, values.shape[1], BLOCK_ROWS):
        for column in range(len(values)):
            for row in range(first_row, min(first_row + BLOCK_ROWS, values.shape[1])):
                value = load_scalar(values, column * values.shape[1] + row)
                if value > load_scalar(largest, row * (last + 1) + last):
                    rank = last
                    while rank and value > largest[row, rank - 1]:
                        largest[row, rank] = largest[row, rank - 1]
                        indices[row, rank] = indices[row, rank - 1]
                        rank -= 1
                    largest[row, rank] = value
                    indices[row, rank] = column
