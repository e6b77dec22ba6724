"""Bit planes: one bit for each of a block's 512 rows, so one operation processes all of them.

A plane is one vector. A block of values is 32 vectors, with one row in each lane. `pack_planes`
defines which bit of a plane belongs to which row. Plane offsets count uint32 words.
"""

from typing import Any

import numpy as np

from nightscore.model.kernels.jit import compile_inline
from nightscore.model.kernels.lookups import MAX_PERMUTE_SIZE, gather, permute, transpose_bytes
from nightscore.model.kernels.simd import LANES, load, store

BLOCK_ROWS = 32 * LANES
ALL_ROWS = 0xFFFFFFFF


@compile_inline
def select_bits(condition: Any, if_set: Any, if_clear: Any) -> Any:
    """Return the bits of `if_set` where `condition` has a 1, and elsewhere those of `if_clear`."""
    return ((if_set ^ if_clear) & condition) ^ if_clear


@compile_inline
def _swap_bits(low: Any, high: Any, distance: int, mask: int) -> tuple[Any, Any]:
    difference = ((low >> distance) ^ high) & mask
    return low ^ (difference << distance), high ^ difference


@compile_inline
def transpose_planes(planes: np.ndarray, offset: int) -> None:
    """Convert the eight `planes` at `offset` to one byte per row, or back. Bit b is plane b."""
    p0, p1 = _swap_bits(load(planes, offset), load(planes, offset + LANES), 1, 0x55555555)
    second, third, fourth = offset + 2 * LANES, offset + 4 * LANES, offset + 6 * LANES
    p2, p3 = _swap_bits(load(planes, second), load(planes, second + LANES), 1, 0x55555555)
    p4, p5 = _swap_bits(load(planes, third), load(planes, third + LANES), 1, 0x55555555)
    p6, p7 = _swap_bits(load(planes, fourth), load(planes, fourth + LANES), 1, 0x55555555)
    p0, p2 = _swap_bits(p0, p2, 2, 0x33333333)
    p1, p3 = _swap_bits(p1, p3, 2, 0x33333333)
    p4, p6 = _swap_bits(p4, p6, 2, 0x33333333)
    p5, p7 = _swap_bits(p5, p7, 2, 0x33333333)
    _store_swapped_nibbles(p0, p4, planes, offset)
    _store_swapped_nibbles(p1, p5, planes, offset + LANES)
    _store_swapped_nibbles(p2, p6, planes, offset + 2 * LANES)
    _store_swapped_nibbles(p3, p7, planes, offset + 3 * LANES)


@compile_inline
def _store_swapped_nibbles(low: Any, high: Any, planes: np.ndarray, offset: int) -> None:
    low, high = _swap_bits(low, high, 4, 0x0F0F0F0F)
    store(planes, offset, low)
    store(planes, offset + 4 * LANES, high)


@compile_inline
def pack_planes(block: np.ndarray, shift: int, planes: np.ndarray, offset: int) -> None:
    """Write bits `shift` to `shift + 7` of a uint32 `block` as eight `planes` at `offset`."""
    for plane in range(8):
        packed = (load(block, 4 * plane * LANES) >> shift) & 0xFF
        for byte in range(1, 4):
            part = (load(block, (4 * plane + byte) * LANES) >> shift) & 0xFF
            packed = packed | (part << 8 * byte)
        store(planes, offset + plane * LANES, transpose_bytes(packed))
    transpose_planes(planes, offset)


@compile_inline
def unpack_bytes(planes: np.ndarray, block: np.ndarray) -> None:
    """Write the uint32 `block` whose low and high bytes are in the 16 transposed `planes`."""
    for plane in range(8):
        low = transpose_bytes(load(planes, plane * LANES))
        high = transpose_bytes(load(planes, (8 + plane) * LANES))
        for byte in range(4):
            value = ((low >> 8 * byte) & 0xFF) | (((high >> 8 * byte) & 0xFF) << 8)
            store(block, (4 * plane + byte) * LANES, value)


def make_block_lookup(consume: Any) -> Any:
    """Return a function that looks up a block of `indices` in `table[start : start + size]`.

    It calls `consume(entries, indices, row, array, offset + row)` for each vector of entries.
    """

    @compile_inline
    def gather_block(
        table: np.ndarray, start: int, size: int, indices: np.ndarray, array: Any, offset: int
    ) -> None:
        for row in range(0, BLOCK_ROWS, LANES):
            consume(gather(table, start, indices, row), indices, row, array, offset + row)

    def add_size(look_up_larger: Any, max_size: int) -> Any:
        @compile_inline
        def look_up_block(
            table: np.ndarray, start: int, size: int, indices: np.ndarray, array: Any, offset: int
        ) -> None:
            if size > max_size:
                look_up_larger(table, start, size, indices, array, offset)
                return
            for row in range(0, BLOCK_ROWS, LANES):
                entries = permute(table, start, load(indices, row), max_size)
                consume(entries, indices, row, array, offset + row)

        return look_up_block

    look_up = gather_block
    for max_size in (256, 128, 64, 32, 16):
        if max_size <= MAX_PERMUTE_SIZE:
            look_up = add_size(look_up, max_size)
    return look_up
