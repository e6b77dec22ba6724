"""Arrays that start on a cache line, so that no vector spans two lines."""

import math
import threading

import numpy as np
from numpy.typing import DTypeLike

_CACHE_LINE_BYTES = 64
_HUGE_PAGE_BYTES = 2 << 20
# From this size on, random access to 4 KB pages misses the first-level TLB.
_MIN_BYTES_FOR_HUGE_PAGES = 256 << 10

_thread_buffers = threading.local()


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return an aligned array of zeros with `shape` and `dtype`."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, _allocate_bytes(byte_count, _CACHE_LINE_BYTES))


def _allocate_bytes(byte_count: int, alignment: int) -> np.ndarray:
    buffer = np.zeros(byte_count + alignment, np.uint8)
    return buffer[-buffer.ctypes.data % alignment :]


def copy_aligned(array: np.ndarray) -> np.ndarray:
    """Return an aligned copy of `array`."""
    copy = allocate_aligned(array.shape, array.dtype)
    copy[...] = array
    return copy


def get_scratch(name: str, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return an aligned, uninitialized array, valid until this thread next requests `name`.

    New memory costs a page fault per 4 KB, so each thread reuses its buffers.
    """
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = getattr(_thread_buffers, name, None)
    if buffer is None or len(buffer) < byte_count:
        if byte_count < _MIN_BYTES_FOR_HUGE_PAGES:
            buffer = _allocate_bytes(byte_count, _CACHE_LINE_BYTES)
        else:  # NumPy requests transparent huge pages for 4 MB or more
            buffer = _allocate_bytes(byte_count + _HUGE_PAGE_BYTES, _HUGE_PAGE_BYTES)
        setattr(_thread_buffers, name, buffer)
    return np.ndarray(shape, dtype, buffer)
