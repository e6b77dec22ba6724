"""Decodes a 64-bit Roaring bitmap in the portable format, which deletion vectors use.

It needs only NumPy, so that executors need no further library. The specification is at
https://github.com/RoaringBitmap/RoaringFormatSpec.
"""

from collections.abc import Iterator

import numpy as np

_COOKIE_WITH_RUNS = 12347
_COOKIE_WITHOUT_RUNS = 12346
_MIN_CONTAINERS_WITH_OFFSETS = 4  # in a bitmap with runs; any other always has offsets
_MAX_ARRAY_CARDINALITY = 4096
_BITSET_BYTES = 8192


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._offset = 0

    def read_array(self, dtype: str, count: int) -> np.ndarray:
        values = np.frombuffer(self._data, dtype, count, self._offset)
        self._offset += values.nbytes
        return values

    def read_integer(self, dtype: str) -> int:
        return int(self.read_array(dtype, 1)[0])

    def read_bits(self, byte_count: int) -> np.ndarray:
        return np.unpackbits(self.read_array("u1", byte_count), bitorder="little")


def decode_bitmap(data: bytes) -> np.ndarray:
    """Return the members of the bitmap `data` in ascending order. Raises ValueError if invalid."""
    cursor = _Cursor(data)
    members = [np.empty(0, np.int64)]
    for _ in range(cursor.read_integer("<u8")):
        high_bits = cursor.read_integer("<i4") << 32
        members += [high_bits + values for values in _iter_containers(cursor)]
    return np.concatenate(members)


def _iter_containers(cursor: _Cursor) -> Iterator[np.ndarray]:
    """Yield the members of each container of one 32-bit bitmap."""
    last_index, cookie = divmod(cursor.read_integer("<u4"), 1 << 16)
    if cookie == _COOKIE_WITH_RUNS:
        container_count = last_index + 1
        run_flags = cursor.read_bits((container_count + 7) // 8)
    elif cookie == _COOKIE_WITHOUT_RUNS:
        container_count = cursor.read_integer("<u4")
        run_flags = None
    else:
        raise ValueError(f"unknown cookie {cookie}")
    headers = cursor.read_array("<u2", 2 * container_count).reshape(-1, 2).tolist()
    if run_flags is None or container_count >= _MIN_CONTAINERS_WITH_OFFSETS:
        cursor.read_array("<u4", container_count)  # offsets, which only random access needs
    for index, (key, cardinality_minus_one) in enumerate(headers):
        if run_flags is not None and run_flags[index]:
            values = _read_runs(cursor)
        elif cardinality_minus_one < _MAX_ARRAY_CARDINALITY:
            values = cursor.read_array("<u2", cardinality_minus_one + 1).astype(np.int64)
        else:
            values = np.flatnonzero(cursor.read_bits(_BITSET_BYTES))
        yield (key << 16) + values


def _read_runs(cursor: _Cursor) -> np.ndarray:
    runs = cursor.read_array("<u2", 2 * cursor.read_integer("<u2")).astype(np.int64)
    starts = runs[::2]
    lengths = runs[1::2] + 1
    preceding_lengths = np.cumsum(lengths) - lengths
    return np.repeat(starts - preceding_lengths, lengths) + np.arange(lengths.sum())
