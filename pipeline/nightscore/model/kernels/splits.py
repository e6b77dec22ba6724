"""Evaluates every distinct split for a block of rows, as a bit plane: "this row goes right".

`encode_numbers` and `encode_categories` read one column at a time, for all rows of a batch, so that
its search table stays in the L1 cache. They store each number's rank among the column's thresholds
as a few planes, and each category's table index. `compute_planes` then expands one block of those
codes to one plane per split.

For a numeric column, let `at_least[k]` be the plane of rows whose rank is k or more. If the ranks
in [low, high) differ first in one bit, which is set from `middle` on, then

    at_least[middle] = at_least[low] where that bit is set, else at_least[high]

because a row outside the range is in both planes or in neither. So a plane costs one selection.
"""

from typing import Any, NamedTuple

import numpy as np

from nightscore.model.kernels.bit_planes import (
    ALL_ROWS,
    BLOCK_ROWS,
    make_block_lookup,
    pack_planes,
    select_bits,
)
from nightscore.model.kernels.jit import compile_inline, compile_kernel
from nightscore.model.kernels.lookups import (
    MAX_PERMUTE_SIZE,
    count_reached,
    permute,
    transpose_bytes,
)
from nightscore.model.kernels.simd import (
    LANES,
    allocate_on_stack,
    broadcast_word,
    clear_sign,
    load,
    load_scalar,
    prefetch,
    store,
)
from nightscore.model.kernels.traversal import get_category_index

MIN_RANK_BITS = 4
# With up to this many rank bits, a search proceeds level by level to its end.
_MAX_BITS_WITHOUT_SCAN = max(6, MAX_PERMUTE_SIZE.bit_length())

NUMERIC_COLUMN = np.dtype(
    [
        ("column", np.int64),
        ("zero_tolerance", np.float64),  # |x| up to this is missing; negative if only NaN is
        ("rank_bits", np.int64),
        ("search_start", np.int64),
        ("code_offset", np.int64),  # of the plane of missing rows, which the rank bits follow
        ("first_plane", np.int64),  # at_least[0]
        ("last_plane", np.int64),  # at_least[8 n], which no rank reaches
        ("missing_goes_right", np.int64),
        ("flip_stop", np.int64),  # the end of this column's rows in `Splits.flips`
    ]
)
CATEGORICAL_COLUMN = np.dtype(
    [("column", np.int64), ("code_limit", np.int64), ("code_offset", np.int64)]
)


class Splits(NamedTuple):
    """The input of `compute_planes`. Plane offsets count uint32 words, `LANES` per plane."""

    numeric: np.ndarray  # (columns,) NUMERIC_COLUMN
    flips: np.ndarray  # (flips, 2) int64: a plane, and its target with missing rows inverted
    # (groups, 5) int64: code offset, table start, table size, first plane, split count (up to 32)
    category_groups: np.ndarray
    category_tables: np.ndarray  # uint32: for each category index, one bit per split of a group


@compile_inline
def _descend_level(thresholds: Any, ranks: np.ndarray, row: int, values: Any, offset: int) -> None:
    # A true comparison is -1. It is false for a NaN value, and for the NaN that pads a table.
    store(ranks, row, (load(ranks, row) << 1) - (load(values, offset) >= thresholds))


@compile_inline
def _store_entries(entries: Any, _: np.ndarray, row: int, block: np.ndarray, offset: int) -> None:
    store(block, offset, entries)


_search_level = make_block_lookup(_descend_level)
_look_up_categories = make_block_lookup(_store_entries)


@compile_inline
def _search_first_levels(
    values: np.ndarray, offset: int, searches: np.ndarray, column: Any, ranks: np.ndarray
) -> Any:
    """Write the first `MIN_RANK_BITS` bits of `ranks`. Return the plane of non-missing rows."""
    start = column.search_start
    zero_tolerance = column.zero_tolerance
    present = broadcast_word(0)
    for plane in range(8):
        for byte in range(4):
            row = (4 * plane + byte) * LANES
            prefetch(values, offset + row + BLOCK_ROWS)
            value = load(values, offset + row)
            # The bit that `pack_planes` gives to these rows.
            row_bit = broadcast_word(1 << plane) << 8 * byte
            present = present | ((clear_sign(value) > zero_tolerance) & row_bit)
            rank = broadcast_word(0)
            for pivot in range(1, 4):  # the first two levels, by counting
                rank = rank - (value >= load_scalar(searches, start + pivot))
            rank = (rank << 1) - (value >= permute(searches, start + 4, rank, 4))
            rank = (rank << 1) - (value >= permute(searches, start + 8, rank, 8))
            store(ranks, row, rank)
    return transpose_bytes(present)


def _make_scan(bit_count: int) -> Any:
    size = 1 << bit_count

    @compile_inline
    def scan_thresholds(
        values: np.ndarray, offset: int, searches: np.ndarray, start: int, ranks: np.ndarray
    ) -> None:
        """Finish the search by comparing each value with its `size` candidates at once."""
        for row in range(0, BLOCK_ROWS, LANES):
            store(ranks, row, load(ranks, row) << bit_count)
        for first_row in range(0, BLOCK_ROWS, 8):
            for step in range(8):
                rank = load_scalar(ranks, first_row + step)
                value = load_scalar(values, offset + first_row + step)
                reached_count = count_reached(searches, start + rank, value, size)
                ranks[np.uint64(first_row + step)] = rank + reached_count

    return scan_thresholds


_scan_8_thresholds = _make_scan(3)
_scan_16_thresholds = _make_scan(4)


@compile_kernel
def encode_numbers(
    values: np.ndarray,
    first_column: int,
    columns: np.ndarray,
    searches: np.ndarray,
    scratch: np.ndarray,
    codes: np.ndarray,
) -> None:
    """Write the missing plane and the rank planes of `columns` (NUMERIC_COLUMN) to `codes`.

    `values` is (columns from `first_column` on, rows), and `searches` has the same float dtype.
    `scratch` is two blocks of uint32, and `codes` is (blocks, words) uint32.
    """
    tail = allocate_on_stack(values, BLOCK_ROWS)  # for a partial block
    for index in range(len(columns)):
        column = columns[index]
        rank_bits = column.rank_bits
        scan_bits = 0
        if rank_bits > _MAX_BITS_WITHOUT_SCAN:
            scan_bits = 3 if rank_bits <= 8 else 4
        start = column.search_start
        sorted_start = start + (1 << rank_bits)
        for block in range(len(codes)):
            offset = (column.column - first_column) * values.shape[1] + block * BLOCK_ROWS
            source = values
            remaining_count = values.shape[1] - block * BLOCK_ROWS
            if remaining_count < BLOCK_ROWS:
                for row in range(remaining_count):
                    tail[0, row] = load_scalar(values, offset + row)
                source = tail
                offset = 0
            present = _search_first_levels(source, offset, searches, column, scratch)
            for level in range(MIN_RANK_BITS, rank_bits - scan_bits):
                _search_level(searches, start + (1 << level), 1 << level, scratch, source, offset)
            if scan_bits == 3:
                _scan_8_thresholds(source, offset, searches, sorted_start, scratch)
            elif scan_bits == 4:
                _scan_16_thresholds(source, offset, searches, sorted_start, scratch)

            for shift in range(0, rank_bits, 8):
                pack_planes(scratch, shift, scratch, BLOCK_ROWS + shift * LANES)
            code_offset = block * codes.shape[1] + column.code_offset
            store(codes, code_offset, present ^ ALL_ROWS)
            for bit in range(rank_bits):
                plane = load(scratch, BLOCK_ROWS + bit * LANES) & present
                store(codes, code_offset + (bit + 1) * LANES, plane)


@compile_kernel
def encode_categories(
    values: np.ndarray, first_column: int, columns: np.ndarray, rounding: int, codes: np.ndarray
) -> None:
    """Write the table indices of `columns` (CATEGORICAL_COLUMN). See `encode_numbers`."""
    for index in range(len(columns)):
        column = columns[index]
        code_limit = column.code_limit
        for block in range(len(codes)):
            offset = (column.column - first_column) * values.shape[1] + block * BLOCK_ROWS
            code_offset = column.code_offset
            row_count = min(BLOCK_ROWS, values.shape[1] - block * BLOCK_ROWS)
            for row in range(row_count, BLOCK_ROWS):
                codes[block, code_offset + row] = 0
            for row in range(row_count):
                table_index = get_category_index(
                    load_scalar(values, offset + row), code_limit, rounding
                )
                codes[np.uint64(block), np.uint64(code_offset + row)] = table_index


@compile_inline
def _expand_low_bits(
    codes: np.ndarray, offset: int, planes: np.ndarray, first_plane: int, last_plane: int
) -> None:
    """Compute the seven planes between every eighth and the next, from three rank bits."""
    ones = load(codes, offset)
    twos = load(codes, offset + LANES)
    fours = load(codes, offset + 2 * LANES)
    for plane in range(first_plane, last_plane, 8 * LANES):
        low = load(planes, plane)
        high = load(planes, plane + 8 * LANES)
        middle = select_bits(fours, low, high)
        second = select_bits(twos, low, middle)
        sixth = select_bits(twos, middle, high)
        store(planes, plane + LANES, select_bits(ones, low, second))
        store(planes, plane + 2 * LANES, second)
        store(planes, plane + 3 * LANES, select_bits(ones, second, middle))
        store(planes, plane + 4 * LANES, middle)
        store(planes, plane + 5 * LANES, select_bits(ones, middle, sixth))
        store(planes, plane + 6 * LANES, sixth)
        store(planes, plane + 7 * LANES, select_bits(ones, sixth, high))


@compile_inline
def compute_planes(
    codes: np.ndarray, splits: Splits, scratch: np.ndarray, planes: np.ndarray
) -> None:
    """Fill `planes` from one block's `codes`. `scratch` is one block. All three are 1-D uint32."""
    store(planes, 0, 0)
    flip_start = 0
    for index in range(len(splits.numeric)):
        column = splits.numeric[index]
        first = column.first_plane
        last = column.last_plane
        rank_offset = column.code_offset + LANES
        missing = load(codes, column.code_offset)
        store(planes, first, ALL_ROWS)
        store(planes, last, missing & -column.missing_goes_right)
        for bit in range(column.rank_bits - 1, 2, -1):
            is_set = load(codes, rank_offset + bit * LANES)
            distance = LANES << bit
            middle = first + distance
            while middle < last:
                low = load(planes, middle - distance)
                high = load(planes, min(middle + distance, last))
                store(planes, middle, select_bits(is_set, low, high))
                middle += 2 * distance
        _expand_low_bits(codes, rank_offset, planes, first, last)
        for flip in range(2 * flip_start, 2 * column.flip_stop, 2):
            original = load(planes, load_scalar(splits.flips, flip))
            store(planes, load_scalar(splits.flips, flip + 1), original ^ missing)
        flip_start = column.flip_stop

    for group in range(len(splits.category_groups)):
        code_offset, table_start, table_size, first, split_count = splits.category_groups[group]
        indices = codes[code_offset:]
        _look_up_categories(splits.category_tables, table_start, table_size, indices, scratch, 0)
        for shift in range(0, split_count, 8):
            pack_planes(scratch, shift, planes, first + shift * LANES)
