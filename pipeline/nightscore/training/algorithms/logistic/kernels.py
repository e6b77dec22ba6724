"""Numba loops over a block's values. Unsigned indices skip Numba's check for negative ones."""

import math

import numpy as np

from nightscore.model.kernels.jit import compile_kernel


@compile_kernel
def impute_and_center(
    numbers: np.ndarray,
    first_row: int,
    imputed_values: np.ndarray,
    centers: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out` with `numbers` from `first_row` on, imputed where not finite, minus `centers`."""
    for column in range(len(numbers)):
        imputed_value = imputed_values[column]
        center = centers[column]
        source = numbers[column, first_row:]
        destination = out[column]
        for row in range(len(destination)):
            value = np.float64(source[row])
            destination[row] = (value if abs(value) < np.inf else imputed_value) - center


@compile_kernel
def add_sparse_gradient(
    offsets: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    residuals: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Add to `gradient` each CSR row (`offsets`, `indices`, `values`) times its residual."""
    for row in range(len(residuals)):
        residual = residuals[row]
        for position in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            gradient[np.uint32(indices[position])] += residual * values[position]


@compile_kernel
def add_sparse_curvature(
    offsets: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    dense: np.ndarray,
    curvatures: np.ndarray,
    hessian: np.ndarray,
) -> None:
    """Add to the sparse entries' rows of `hessian`, whose first columns are the `dense` entries."""
    for row in range(len(curvatures)):
        start = np.uint64(offsets[row])
        stop = np.uint64(offsets[row + 1])
        for position in range(start, stop):
            hessian_row = hessian[np.uint32(indices[position])]
            factor = curvatures[row] * values[position]
            for column in range(len(dense)):
                hessian_row[column] += factor * dense[column, row]
            for other_position in range(start, stop):
                hessian_row[np.uint32(indices[other_position])] += factor * values[other_position]


@compile_kernel
def compute_dense_moments(numbers: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Set `out` to the (weight, mean, sum of squared deviations) of each column's finite values."""
    for column in range(len(numbers)):
        # Sums are taken around the first value, to avoid cancellation when the mean is large.
        origin = total_weight = total = squares = 0.0
        for row in range(len(weights)):
            if weights[row] > 0 and math.isfinite(numbers[column, row]):
                origin = np.float64(numbers[column, row])
                break
        for row in range(len(weights)):
            deviation = numbers[column, row] - origin
            is_finite = abs(deviation) < np.inf
            weight = weights[row] if is_finite else 0.0
            deviation = deviation if is_finite else 0.0
            total_weight += weight
            total += weight * deviation
            squares += weight * deviation * deviation
        if total_weight > 0:
            out[0, column] = total_weight
            out[1, column] = origin + total / total_weight
            out[2, column] = max(squares - total * total / total_weight, 0.0)


@compile_kernel
def add_sparse_moments(
    offsets: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Update the same moments for CSR rows by Welford's method. `out` has shape (entries, 3)."""
    for row in range(len(weights)):
        if weights[row] > 0:
            for position in range(offsets[row], offsets[row + 1]):
                moments = out[indices[position]]
                deviation = values[position] - moments[1]
                moments[0] += weights[row]
                moments[1] += deviation * (weights[row] / moments[0])
                moments[2] += weights[row] * deviation * (values[position] - moments[1])
