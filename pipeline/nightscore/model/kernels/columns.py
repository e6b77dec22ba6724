"""Kernels over one column of values. All arrays are one-dimensional."""

import ctypes
import math

import numpy as np

from nightscore.model.kernels.jit import compile_kernel
from nightscore.model.kernels.simd import LANES, load, load_scalar, mask_with_nan, store


@compile_kernel
def copy_with_nulls(
    values: np.ndarray, validity: np.ndarray, first_bit: int, out: np.ndarray
) -> None:
    """Copy `values` to the float array `out`, with NaN for nulls.

    `validity` is Arrow's uint8 bitmap, starting at `first_bit`. It is empty if there are no nulls.
    """
    row_count = len(values)
    for row in range(row_count):
        out[row] = values[row]
    if len(validity) == 0:
        return
    is_contiguous = out.strides[0] == out.itemsize
    vectors_start = min(row_count, -first_bit % 8) if is_contiguous else row_count
    vectors_stop = row_count - (row_count - vectors_start) % LANES
    for row in range(vectors_start, vectors_stop, LANES):
        byte = (first_bit + row) >> 3
        bits = load_scalar(validity, byte) | load_scalar(validity, byte + 1) << 8
        store(out, row, mask_with_nan(load(out, row), bits))
    for start, stop in ((0, vectors_start), (vectors_stop, row_count)):
        for row in range(start, stop):
            bit = first_bit + row
            if not validity[bit >> 3] >> (bit & 7) & 1:
                out[row] = np.nan


@compile_kernel
def add_number_term(
    values: np.ndarray, imputed_value: float, weight: float, margins: np.ndarray
) -> None:
    """Add `weight * values` to `margins`, with `imputed_value` for NaN and infinity."""
    for row in range(len(values)):
        value = values[row]
        margins[row] += weight * (value if math.isfinite(value) else imputed_value)


@compile_kernel
def add_level_term(codes: np.ndarray, weights: np.ndarray, margins: np.ndarray) -> None:
    """Add `weights[codes]` to `margins`. `codes` are floats, and NaN adds nothing."""
    for row in range(len(codes)):
        if codes[row] >= 0:
            margins[row] += weights[int(codes[row])]


@compile_kernel
def add_sparse_term(
    offsets: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    margins: np.ndarray,
) -> None:
    """Add the product of the CSR matrix (`offsets`, `indices`, `values`) and `weights`."""
    for row in range(len(margins)):
        total = 0.0
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            total += weights[np.uint32(indices[entry])] * values[entry]
        margins[row] += total


def log_float32(value: np.float32) -> float:
    """Return the C library's `logf(value)`, as XGBoost does. NumPy's can differ in the last bit."""
    logf = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(("logf", ctypes.CDLL(None)))
    return logf(value)
