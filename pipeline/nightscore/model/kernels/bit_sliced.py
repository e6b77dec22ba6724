"""The bit-sliced tree kernel: one operation evaluates a node for a block of 512 rows.

For each block:

1. `splits.compute_planes` gives every distinct split of every tree a plane, "goes right".
2. Each tree combines its nodes' planes into the bits of each row's leaf code.
   - In a nearly complete tree, the code is the path: bit k is the decision at level k. The first 8
     levels are padded to be complete, and the decisions so far select among each level's planes.
     A deeper, sparse level ORs its splits' planes, each masked by the rows that reach that split.
   - For any other tree, number the leaves from the left, and let `at_least[k]` be the plane of rows
     that end in leaf k or later. A node over the leaves [low, high), whose right child starts at
     `middle`, gives `at_least[middle] = at_least[low] where it goes right, else at_least[high]`.
     Each `at_least[k]` flips one bit of the Gray code of the leaf number, which is the leaf code.
3. The code selects the leaf value, which is added in tree order and in the dtype of the margins.
   The planes of the next tree are prefetched meanwhile.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from nightscore.model.kernels.bit_planes import (
    ALL_ROWS,
    BLOCK_ROWS,
    select_bits,
    transpose_planes,
    unpack_bytes,
)
from nightscore.model.kernels.jit import compile_inline, compile_kernel
from nightscore.model.kernels.lookups import (
    HAS_AVX512,
    gather,
    gather_packed,
    get_max_packed_size,
    permute_packed,
)
from nightscore.model.kernels.simd import (
    INT32,
    INT64,
    LANES,
    WORDS,
    broadcast_word,
    emit_address,
    emit_load,
    load,
    load_scalar,
    prefetch,
    store,
)
from nightscore.model.kernels.splits import Splits, compute_planes

MAX_CODE_BITS = 15
MAX_LEAF_COUNT = 4095  # so that operands fit uint16. Larger trees are faster to traverse
DENSE_LEVELS = 8
PREFIX_BITS = 6
GROUP_SIZE = 4  # splits of a sparse level that share their path suffix
_PREFETCH_DISTANCE = 48

TREE = np.dtype(
    [
        ("node_start", np.int64),  # in `Trees.node_planes`
        ("node_stop", np.int64),
        ("operand_start", np.int64),  # in `Trees.operands`
        ("path_length", np.int64),  # the depth of a tree with a path code, and otherwise 0
        ("table_start", np.int64),  # in `Trees.leaf_values`
        ("table_size", np.int64),
        ("output", np.int64),
    ]
)


class Trees(NamedTuple):
    headers: np.ndarray  # (trees,) TREE
    node_planes: np.ndarray  # uint32: each split's plane offset, parents first
    # uint16 offsets in `Scratch.masks`: (low, middle, high) for each split of a tree with a Gray
    # code, and the path prefixes and then the suffix for each group of a sparse level.
    operands: np.ndarray
    group_counts: np.ndarray  # (trees, 8) int64: the groups of each sparse level
    leaf_values: np.ndarray  # float32 or float64: `leaf_size` tables per tree, by leaf code
    leaf_bytes: np.ndarray  # `split_bytes` of the small tables, which come first in `leaf_values`
    leaf_size: int


class Scratch(NamedTuple):
    """uint32 arrays, aligned to cache lines."""

    planes: np.ndarray  # one plane per distinct split
    masks: np.ndarray  # one plane per leaf of the largest tree, and one more
    code_bits: np.ndarray  # 16 planes
    indices: np.ndarray  # one block


@compile_inline
def _compute_gray_bits(
    at_least: np.ndarray, end: int, stride: int, code_bits: np.ndarray, offset: int
) -> None:
    """Write the three bits of the Gray code that flip at multiples of `stride`."""
    ones = twos = fours = broadcast_word(0)
    group = 0
    while group + stride < end:
        for odd in range(1, 8, 2):
            ones = ones ^ load(at_least, min(group + odd * stride, end))
        twos = twos ^ load(at_least, min(group + 2 * stride, end))
        twos = twos ^ load(at_least, min(group + 6 * stride, end))
        fours = fours ^ load(at_least, min(group + 4 * stride, end))
        group += 8 * stride
    store(code_bits, offset, ones)
    store(code_bits, offset + LANES, twos)
    store(code_bits, offset + 2 * LANES, fours)


@compile_inline
def _compute_gray_code(trees: Trees, tree: Any, scratch: Scratch) -> None:
    """Write the leaf code of a tree of any shape to `scratch.code_bits`."""
    at_least = scratch.masks
    node_start = tree.node_start
    operand_start = tree.operand_start
    leaf_count = tree.node_stop - node_start + 1
    end = leaf_count * LANES
    store(at_least, 0, ALL_ROWS)
    store(at_least, end, 0)
    for node in range(leaf_count - 1):
        goes_right = load(scratch.planes, load_scalar(trees.node_planes, node_start + node))
        low = load(at_least, load_scalar(trees.operands, operand_start + 3 * node))
        middle = load_scalar(trees.operands, operand_start + 3 * node + 1)
        high = load(at_least, load_scalar(trees.operands, operand_start + 3 * node + 2))
        store(at_least, middle, select_bits(goes_right, low, high))
    for bit in range(0, 18 if leaf_count > 256 else 9, 3):
        _compute_gray_bits(at_least, end, LANES << bit, scratch.code_bits, bit * LANES)


@intrinsic(prefer_literal=True)
def _select_decision(
    _: Any, node_planes: Any, start: Any, planes: Any, code_bits: Any, level: Any
) -> Any:
    """Return, for each row, the plane `node_planes[start + i]` where i is its first code bits.

    `level` is the number of those bits, and a constant. The selections are unrolled.
    """
    if not isinstance(level, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first_node = emit_address(context, builder, signature, args)
        plane_data = context.make_array(planes)(context, builder, args[2]).data
        bit_data = context.make_array(code_bits)(context, builder, args[3]).data

        def emit_plane(node: int) -> Any:
            offset = builder.zext(builder.load(builder.gep(first_node, [INT32(node)])), INT64)
            return emit_load(builder, builder.gep(plane_data, [offset]), INT32, LANES)

        def emit_bit(bit: int) -> Any:
            return emit_load(builder, builder.gep(bit_data, [INT32(bit * LANES)]), INT32, LANES)

        def emit_subtree(node: int, bit_count: int) -> Any:
            if bit_count == 0:
                return emit_plane(node)
            if bit_count == 2 and not HAS_AVX512:
                # Without a ternary instruction this is 7 operations, and three selections are 9.
                ones, twos = ([builder.not_(bit), bit] for bit in map(emit_bit, (0, 1)))
                masks = (builder.and_(one, two) for two in twos for one in ones)
                terms = [builder.and_(mask, emit_plane(node + i)) for i, mask in enumerate(masks)]
                return reduce(builder.or_, terms)
            bit = bit_count - 1
            left = emit_subtree(node, bit)
            right = emit_subtree(node + (1 << bit), bit)
            return builder.xor(builder.and_(builder.xor(left, right), emit_bit(bit)), left)

        return emit_subtree(0, level.literal_value)

    return WORDS(node_planes, start, planes, code_bits, level), emit


@compile_inline
def _compute_dense_levels(trees: Trees, tree: Any, scratch: Scratch) -> None:
    """Write the first 8 bits of a path code, in which bit k is the decision at level k."""
    nodes, planes, bits = trees.node_planes, scratch.planes, scratch.code_bits
    start = tree.node_start
    depth = tree.path_length
    for level in range(1, DENSE_LEVELS):
        store(bits, level * LANES, 0)
    store(bits, 0, _select_decision(nodes, start, planes, bits, 0))
    if depth > 1:
        store(bits, LANES, _select_decision(nodes, start + 1, planes, bits, 1))
    if depth > 2:
        store(bits, 2 * LANES, _select_decision(nodes, start + 3, planes, bits, 2))
    if depth > 3:
        store(bits, 3 * LANES, _select_decision(nodes, start + 7, planes, bits, 3))
    if depth > 4:
        store(bits, 4 * LANES, _select_decision(nodes, start + 15, planes, bits, 4))
    if depth > 5:
        store(bits, 5 * LANES, _select_decision(nodes, start + 31, planes, bits, 5))
    # Levels 6 and 7 loop over groups of 32 nodes, which keeps the code small.
    groups = scratch.masks
    for level in range(6, min(depth, DENSE_LEVELS)):
        for group in range(1 << level - 5):
            first_node = start + (1 << level) - 1 + 32 * group
            store(groups, group * LANES, _select_decision(nodes, first_node, planes, bits, 5))
        bit5 = load(bits, 5 * LANES)
        decisions = select_bits(bit5, load(groups, LANES), load(groups, 0))
        if level == 7:
            right_half = select_bits(bit5, load(groups, 3 * LANES), load(groups, 2 * LANES))
            decisions = select_bits(load(bits, 6 * LANES), right_half, decisions)
        store(bits, level * LANES, decisions)


@compile_inline
def _extend_path_masks(masks: np.ndarray, offset: int, bit_count: int, goes_right: Any) -> None:
    """Split the planes at `offset`, one for each path of `bit_count` decisions, by the next."""
    size = LANES << bit_count
    for left in range(offset, offset + size, LANES):
        rows = load(masks, left)
        store(masks, left + size, rows & goes_right)
        store(masks, left, rows ^ (rows & goes_right))


@compile_inline
def _compute_sparse_levels(trees: Trees, index: int, scratch: Scratch) -> None:
    """Write bits 8 to 15 of the path code of tree `index`, from only the splits that exist.

    The rows that reach a node are those that match both the prefix and the suffix of its path.
    """
    tree = trees.headers[index]
    masks, bits = scratch.masks, scratch.code_bits
    suffix_offset = LANES << PREFIX_BITS
    store(masks, 0, ALL_ROWS)
    for bit in range(PREFIX_BITS):
        _extend_path_masks(masks, 0, bit, load(bits, bit * LANES))
    store(masks, suffix_offset, ALL_ROWS)
    node = tree.node_start + (1 << DENSE_LEVELS) - 1
    operand = tree.operand_start
    # The leaf table is too large to stay in the cache, so it is prefetched meanwhile.
    leaf = tree.table_start
    leaf_step = GROUP_SIZE * tree.table_size // (tree.node_stop - node) + 1
    for level in range(PREFIX_BITS + 1, 16):
        decisions = broadcast_word(0)
        if level < tree.path_length:
            previous = load(bits, (level - 1) * LANES)
            _extend_path_masks(masks, suffix_offset, level - 1 - PREFIX_BITS, previous)
        if level < DENSE_LEVELS:
            continue
        for _ in range(trees.group_counts[index, level - DENSE_LEVELS]):
            prefetch(trees.leaf_values, leaf)
            _prefetch_planes(trees, node + _PREFETCH_DISTANCE, GROUP_SIZE, scratch)
            goes_right = broadcast_word(0)
            for member in range(GROUP_SIZE):
                prefix = load(masks, load_scalar(trees.operands, operand + member))
                plane = load(scratch.planes, load_scalar(trees.node_planes, node + member))
                goes_right = goes_right | (prefix & plane)
            suffix = load(masks, load_scalar(trees.operands, operand + GROUP_SIZE))
            decisions = decisions | (suffix & goes_right)
            node += GROUP_SIZE
            operand += GROUP_SIZE + 1
            leaf += leaf_step
        store(bits, level * LANES, decisions)


@compile_inline
def _prefetch_planes(trees: Trees, start: int, count: int, scratch: Scratch) -> None:
    if HAS_AVX512:  # prefetching is tuned only for the longer lookups of other CPUs
        return
    for node in range(count):
        prefetch(scratch.planes, load_scalar(trees.node_planes, start + node))


@compile_inline
def _add_vector(margins: np.ndarray, offset: int, values: Any) -> None:
    store(margins, offset, load(margins, offset) + values)


def _make_leaf_adder(size: int) -> Any:
    @compile_inline
    def add_leaves(
        trees: Trees, start: int, next_node: int, scratch: Scratch, margins: Any, offset: int
    ) -> None:
        """Add the table of `size` leaves at `start`, by the code bytes in `scratch.code_bits`."""
        for part in range(8):
            _prefetch_planes(trees, next_node + part * (size // 8), size // 8, scratch)
            codes = load(scratch.code_bits, part * LANES)
            values = permute_packed(trees.leaf_values, start, trees.leaf_bytes, codes, size)
            row = offset + 4 * LANES * part
            _add_vector(margins, row, values[0])
            _add_vector(margins, row + LANES, values[1])
            _add_vector(margins, row + 2 * LANES, values[2])
            _add_vector(margins, row + 3 * LANES, values[3])

    return add_leaves


_add_16, _add_32, _add_64, _add_128, _add_256 = map(_make_leaf_adder, (16, 32, 64, 128, 256))


@compile_inline
def _add_leaves(trees: Trees, tree: Any, scratch: Scratch, margins: Any, first_row: int) -> None:
    """Add the leaves that `scratch.code_bits` selects to one block of `margins`."""
    size = tree.table_size
    next_node = tree.node_stop
    transpose_planes(scratch.code_bits, 0)
    if size > 256:
        transpose_planes(scratch.code_bits, 8 * LANES)
        unpack_bytes(scratch.code_bits, scratch.indices)
    for component in range(trees.leaf_size):
        start = tree.table_start + component * size
        offset = (tree.output + component) * margins.shape[1] + first_row
        if size > 256:
            for row in range(0, BLOCK_ROWS, LANES):
                _prefetch_planes(trees, next_node + row // 2, LANES // 2, scratch)
                values = gather(trees.leaf_values, start, scratch.indices, row)
                _add_vector(margins, offset + row, values)
        elif size > get_max_packed_size(trees.leaf_values):
            for part in range(8):
                for quarter in range(4):
                    _prefetch_planes(trees, next_node + 32 * part + 8 * quarter, 8, scratch)
                    code_offset = part * LANES + quarter
                    values = gather_packed(trees.leaf_values, start, scratch.code_bits, code_offset)
                    _add_vector(margins, offset + (4 * part + quarter) * LANES, values)
        elif size <= 16:
            _add_16(trees, start, next_node, scratch, margins, offset)
        elif size <= 32:
            _add_32(trees, start, next_node, scratch, margins, offset)
        elif size <= 64:
            _add_64(trees, start, next_node, scratch, margins, offset)
        elif size <= 128:
            _add_128(trees, start, next_node, scratch, margins, offset)
        else:
            _add_256(trees, start, next_node, scratch, margins, offset)


@compile_kernel
def add_margins(
    codes: np.ndarray, splits: Splits, trees: Trees, scratch: Scratch, margins: np.ndarray
) -> None:
    """Add all `trees` to `margins` (outputs, rows in whole blocks). `codes` is (blocks, words)."""
    for block in range(len(codes)):
        compute_planes(codes[block], splits, scratch.indices, scratch.planes)
        for index in range(len(trees.headers)):
            tree = trees.headers[index]
            if tree.path_length:
                _compute_dense_levels(trees, tree, scratch)
                if tree.path_length > DENSE_LEVELS:
                    _compute_sparse_levels(trees, index, scratch)
            else:
                _compute_gray_code(trees, tree, scratch)
            _add_leaves(trees, tree, scratch, margins, block * BLOCK_ROWS)
