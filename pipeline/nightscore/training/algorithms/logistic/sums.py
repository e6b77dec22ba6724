"""The sums over rows that logistic regression needs. Those of separate partitions can be added.

With margins m = offset + coefficients @ x, and p = softmax(m), a row of weight w and class y adds

    loss       w (log sum exp m - m[y])
    gradient   w (p[a] - [a = y]) x
    Hessian    w p[a] ([a = b] - p[b]) x x'

Two classes have one margin, and the other is fixed at 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from nightscore.model.kernels.columns import add_sparse_term
from nightscore.training.algorithms.logistic import kernels
from nightscore.training.algorithms.logistic.blocks import EncodedBlock
from nightscore.training.blocks import RowBlock

# A chunk of rows stays in the CPU cache between computing its margins and its gradient.
_CHUNK_VALUES = 100_000
_MIN_CHUNK_ROWS = 200


@dataclass(frozen=True)
class Moments:
    """The weighted moments of each entry, for imputation and standardization."""

    row_count: int
    value_count: int  # stored values, in all rows
    weight: float
    squared_weight: float
    entries: np.ndarray  # (weight, mean, sum of squared deviations) of each entry's stored values

    def __add__(self, other: Moments) -> Moments:
        return Moments(
            self.row_count + other.row_count,
            self.value_count + other.value_count,
            self.weight + other.weight,
            self.squared_weight + other.squared_weight,
            merge_moments(self.entries, other.entries),
        )


def merge_moments(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Merge `first` and `second` by Chan's formula. A constant entry's deviation is exactly 0."""
    weight = first[0] + second[0]
    mean_difference = second[1] - first[1]
    fraction = second[0] / np.where(weight > 0, weight, 1)
    deviation = first[2] + second[2] + mean_difference * (mean_difference * (first[0] * fraction))
    return np.stack([weight, first[1] + mean_difference * fraction, deviation])


def compute_moments(
    entry_count: int, blocks: Sequence[RowBlock], encoded_blocks: Sequence[EncodedBlock]
) -> Moments:
    """Compute the moments of the `entry_count` entries of `blocks` and their `encoded_blocks`."""
    entry_moments = np.zeros((entry_count, 3))
    dense_moments = None
    value_count = 0
    for block, encoded in zip(blocks, encoded_blocks, strict=True):
        kernels.add_sparse_moments(*encoded.sparse, block.weights, entry_moments)
        moments = np.zeros((3, len(block.numbers)))
        kernels.compute_dense_moments(block.numbers, block.weights, moments)
        dense_moments = moments if dense_moments is None else merge_moments(dense_moments, moments)
        value_count += block.numbers.size + len(encoded.sparse.values)
    if dense_moments is not None:
        entry_moments[: dense_moments.shape[1]] = dense_moments.T
    return Moments(
        sum(map(len, blocks)),
        value_count,
        sum(float(block.weights.sum()) for block in blocks),
        sum(float(block.weights @ block.weights) for block in blocks),
        entry_moments.T,
    )


@dataclass
class LossSums:
    """The loss and its derivatives, summed over `row_count` rows."""

    row_count: int
    loss: float
    gradient: np.ndarray  # (outputs, entries)
    # (output pairs, entries, entries). The dense entries' rows omit the sparse entries' columns.
    hessian: np.ndarray | None

    def __add__(self, other: LossSums) -> LossSums:
        return LossSums(
            self.row_count + other.row_count,
            self.loss + other.loss,
            self.gradient + other.gradient,
            None if self.hessian is None else self.hessian + other.hessian,
        )


def get_output_pairs(output_count: int) -> list[tuple[int, int]]:
    """Return the upper triangle's index pairs for `output_count` outputs."""
    return list(combinations_with_replacement(range(output_count), 2))


@dataclass(frozen=True)
class LogLoss:
    """Computes `LossSums` at `coefficients`. Numeric features are imputed and then centered."""

    coefficients: np.ndarray  # (outputs, entries)
    imputed_values: np.ndarray
    centers: np.ndarray
    with_hessian: bool = False

    def __call__(
        self, blocks: Sequence[RowBlock], encoded_blocks: Sequence[EncodedBlock]
    ) -> LossSums:
        output_count, entry_count = self.coefficients.shape
        hessian = None
        if self.with_hessian:
            hessian = np.zeros((len(get_output_pairs(output_count)), entry_count, entry_count))
        sums = LossSums(sum(map(len, blocks)), 0.0, np.zeros((output_count, entry_count)), hessian)
        dense_count = len(self.imputed_values) + 1
        chunk_rows = max(_MIN_CHUNK_ROWS, _CHUNK_VALUES // (dense_count + 3 * output_count))
        buffer = np.empty(dense_count * chunk_rows)
        for block, encoded in zip(blocks, encoded_blocks, strict=True):
            for start in range(0, len(block), chunk_rows):
                rows = slice(start, min(start + chunk_rows, len(block)))
                dense = buffer[: dense_count * (rows.stop - start)].reshape(dense_count, -1)
                kernels.impute_and_center(
                    block.numbers, start, self.imputed_values, self.centers, dense
                )
                dense[-1] = 1
                self._add_chunk(sums, dense, encoded, block, rows)
        return sums

    def _add_chunk(
        self,
        sums: LossSums,
        dense: np.ndarray,
        encoded: EncodedBlock,
        block: RowBlock,
        rows: slice,
    ) -> None:
        weights = block.weights[rows]
        dense_count = len(dense)
        has_sparse = len(encoded.sparse.values) > 0
        sparse = encoded.sparse._replace(offsets=encoded.sparse.offsets[rows.start : rows.stop + 1])
        margins = self.coefficients[:, :dense_count] @ dense
        if block.offsets is not None:
            margins += block.offsets[rows]
        if has_sparse:
            for coefficients, margin in zip(self.coefficients, margins, strict=True):
                add_sparse_term(*sparse, coefficients, margin)
        compute_losses = _compute_binomial if len(margins) == 1 else _compute_multinomial
        losses, probabilities, residuals = compute_losses(margins, encoded.targets[rows])
        residuals *= weights
        sums.loss += float(losses @ weights)
        sums.gradient[:, :dense_count] += residuals @ dense.T
        if has_sparse:
            for residual, gradient in zip(residuals, sums.gradient, strict=True):
                kernels.add_sparse_gradient(*sparse, residual, gradient)
        if sums.hessian is None:
            return
        for (a, b), hessian in zip(get_output_pairs(len(margins)), sums.hessian, strict=True):
            curvatures = weights * probabilities[a] * ((a == b) - probabilities[b])
            # The curvatures all have one sign, and a symmetric product takes half the operations.
            scaled = dense * np.sqrt(np.abs(curvatures))
            hessian[:dense_count, :dense_count] += (1 if a == b else -1) * (scaled @ scaled.T)
            if has_sparse:
                kernels.add_sparse_curvature(*sparse, dense, curvatures, hessian)


def _compute_binomial(margins: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return (losses, probabilities, residuals). No exponent is positive, so none overflows."""
    margin = margins[0]
    exponential = np.exp(-np.abs(margin))
    losses = np.log1p(exponential) + (np.maximum(margin, 0) - targets * margin)
    probabilities = np.maximum(exponential, margins >= 0) / (1 + exponential)
    return losses, probabilities, probabilities - targets


def _compute_multinomial(margins: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, ...]:
    """As `_compute_binomial`, for several outputs. Modifies `margins`."""
    target_indices = targets * np.int64(len(targets)) + np.arange(len(targets))
    margins -= margins.max(axis=0)
    probabilities = np.exp(margins)
    totals = probabilities.sum(axis=0)
    probabilities *= 1 / totals
    residuals = probabilities.copy()
    residuals.ravel()[target_indices] -= 1
    return np.log(totals) - margins.ravel()[target_indices], probabilities, residuals
