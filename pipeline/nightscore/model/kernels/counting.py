"""Kernels that summarize a one-dimensional column in float32. They skip NaN, which is missing."""

import numpy as np

from nightscore.model.kernels.jit import compile_inline, compile_kernel

EDGES_AT_ONCE = 4
_CHUNK_SIZE = 4096  # values, which stay in the L1 cache for all passes


@compile_inline
def _count_chunk(values: np.ndarray, edges: np.ndarray, start: int, counts: np.ndarray) -> None:
    edge0, edge1, edge2, edge3 = edges[start], edges[start + 1], edges[start + 2], edges[start + 3]
    # The counters are as narrow as the values, so that the loop vectorizes at full width.
    count0 = count1 = count2 = count3 = np.int32(0)
    for row in range(len(values)):
        value = np.float32(values[row])
        count0 = np.int32(count0 + (value >= edge0))
        count1 = np.int32(count1 + (value >= edge1))
        count2 = np.int32(count2 + (value >= edge2))
        count3 = np.int32(count3 + (value >= edge3))
    counts[start] += count0
    counts[start + 1] += count1
    counts[start + 2] += count2
    counts[start + 3] += count3


@compile_kernel
def count_from_edges(values: np.ndarray, edges: np.ndarray, counts: np.ndarray) -> None:
    """Add the number of `values` >= each of the float32 `edges` to the int64 `counts`.

    The length of `edges` is a multiple of `EDGES_AT_ONCE`.
    """
    for first_row in range(0, len(values), _CHUNK_SIZE):
        for start in range(0, len(edges), EDGES_AT_ONCE):
            _count_chunk(values[first_row : first_row + _CHUNK_SIZE], edges, start, counts)


@compile_kernel
def count_codes(codes: np.ndarray, counts: np.ndarray) -> None:
    """Add the frequency of each of the float `codes` to `counts`, which must cover them all."""
    for row in range(len(codes)):
        if codes[row] >= 0:
            counts[int(codes[row])] += 1


@compile_kernel
def find_two_values(values: np.ndarray, distinct_values: np.ndarray) -> None:
    """Replace each NaN in `distinct_values`, (2,) float32, with another value from `values`."""
    for row in range(len(values)):
        if not np.isnan(distinct_values[1]):
            return
        value = np.float32(values[row])
        if np.isnan(distinct_values[0]):
            distinct_values[0] = value
        elif value != distinct_values[0]:
            distinct_values[1] = value
