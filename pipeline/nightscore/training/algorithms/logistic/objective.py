"""Spark ML's objective, in well-conditioned variables:

    mean weighted log loss + reg_param * (a * |s b|_1 + (1 - a) / 2 * |s b|_2^2)

`a` is elastic_net_param, and `s` is each entry's unbiased standard deviation, or 1 without
standardization. The intercept is not penalized, and a constant entry's coefficient is 0.

The solver's variables are the coefficients of centered and scaled entries, flattened from shape
(outputs, free entries). That changes the speed of convergence, but not the minimum.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from nightscore.config.training import LogisticParams
from nightscore.errors import DataError
from nightscore.execution.partitioned.base import PartitionedData
from nightscore.model.features import Feature
from nightscore.model.linear import LinearPredictor
from nightscore.training.algorithms.logistic.blocks import get_coefficient_order
from nightscore.training.algorithms.logistic.solvers import ObjectiveValue
from nightscore.training.algorithms.logistic.sums import (
    LogLoss,
    compute_moments,
    get_output_pairs,
    merge_moments,
)


class Objective:
    """The objective over `data`, whose partitions each contain blocks and their encoded blocks."""

    def __init__(
        self,
        data: PartitionedData,
        features: Sequence[Feature],
        output_count: int,
        params: LogisticParams,
    ) -> None:
        self.output_count = output_count
        self._data = data
        self._params = params
        self._features = features
        self._coefficient_order = get_coefficient_order(features)
        self._intercept_index = intercept_index = sum(feature.is_number for feature in features)
        self.entry_count = len(self._coefficient_order) + 1
        self.moments = data.reduce(partial(compute_moments, self.entry_count))
        means, self.standard_deviations = self._compute_means_and_deviations()

        is_free = self.standard_deviations > 0
        is_free[intercept_index] = params.fit_intercept
        self._free_entries = free_entries = np.flatnonzero(is_free)
        centers = means * params.fit_intercept
        self._imputed_values = means[:intercept_index].copy()
        self._centers = centers[:intercept_index].copy()
        # Sparse entries stay sparse: their centers are subtracted through the intercept.
        self._sparse_centers = np.where(free_entries > intercept_index, centers[free_entries], 0)

        deviations = self.standard_deviations[free_entries]
        is_penalized = free_entries != intercept_index
        penalty_scales = (deviations if params.standardization else 1.0) * is_penalized
        l1 = params.reg_param * params.elastic_net_param * penalty_scales
        l2 = params.reg_param * (1 - params.elastic_net_param) * penalty_scales**2
        # The curvature is l2 plus, from the log loss, at most a quarter of an entry's mean square.
        mean_squares = deviations**2 + (means - centers)[free_entries] ** 2
        self._scales = np.where(is_penalized, np.sqrt(mean_squares + 4 * l2), 1)
        self.l2 = np.tile(l2 / self._scales**2, output_count)
        self.l1 = np.tile(l1 / self._scales, output_count) if l1.any() else None

    def get_initial_point(self, class_priors: np.ndarray) -> np.ndarray:
        """Return the point that predicts `class_priors` for every row."""
        logits = np.log(class_priors)
        logits = logits[1:] - logits[0] if self.output_count == 1 else logits - logits.mean()
        return np.outer(logits, self._free_entries == self._intercept_index).ravel()

    def __call__(self, x: np.ndarray, *, with_hessian: bool = False) -> ObjectiveValue:
        """Evaluate all terms except the L1 penalty at `x`."""
        loss = LogLoss(self._to_coefficients(x), self._imputed_values, self._centers, with_hessian)
        sums = self._data.reduce(loss)
        if sums.row_count != self.moments.row_count:
            raise DataError("The data changed while it was being read. Train again.")
        weight = self.moments.weight
        l2_gradient = self.l2 * x
        gradient = self._apply_chain_rule(sums.gradient).ravel() / weight + l2_gradient
        hessian = None
        if sums.hessian is not None:
            hessian = self._assemble_hessian(sums.hessian) / weight + np.diag(self.l2)
        return ObjectiveValue(sums.loss / weight + float(l2_gradient @ x) / 2, gradient, hessian)

    def build_predictor(self, x: np.ndarray) -> LinearPredictor:
        """Return the predictor at `x`, in the features' original units."""
        by_entry = self._to_coefficients(x)
        intercept_index = self._intercept_index
        intercepts = by_entry[:, intercept_index] - by_entry[:, :intercept_index] @ self._centers
        coefficients = self.to_model_order(by_entry)
        if self.output_count > 1:  # softmax is invariant to a shift, which Spark fixes this way
            intercepts -= intercepts.mean()
            if self._params.reg_param == 0:
                coefficients -= coefficients.mean(axis=0)
        imputed_values = np.zeros(len(self._features))
        imputed_values[[feature.is_number for feature in self._features]] = self._imputed_values
        return LinearPredictor(coefficients, intercepts, imputed_values)

    def to_model_order(self, by_entry: np.ndarray) -> np.ndarray:
        """Reorder the last axis of `by_entry` as a predictor does, dropping the intercept."""
        ordered = np.empty((*by_entry.shape[:-1], len(self._coefficient_order)))
        ordered[..., self._coefficient_order] = np.delete(by_entry, self._intercept_index, axis=-1)
        return ordered

    def _compute_means_and_deviations(self) -> tuple[np.ndarray, np.ndarray]:
        # A missing number takes the mean, and adds no deviation. An absent sparse entry is a zero.
        moments = self.moments
        sparse_entries = slice(self._intercept_index + 1, None)
        absent_weights = moments.weight - moments.entries[0, sparse_entries]
        is_significant = absent_weights > 1e-11 * moments.weight
        zero_moments = np.zeros((3, self.entry_count))
        zero_moments[0, sparse_entries] = np.where(is_significant, absent_weights, 0)
        with np.errstate(over="ignore", invalid="ignore"):
            _, means, squared_deviations = merge_moments(moments.entries, zero_moments)
        if not np.isfinite(squared_deviations).all():
            raise DataError("A feature's values are too large to be squared. Scale them down.")
        degrees_of_freedom = moments.weight - moments.squared_weight / moments.weight
        degrees_of_freedom = max(degrees_of_freedom, 1e-16 * moments.weight)
        return means, np.sqrt(squared_deviations / degrees_of_freedom)

    def _to_coefficients(self, x: np.ndarray) -> np.ndarray:
        free_coefficients = x.reshape(self.output_count, -1) / self._scales
        coefficients = np.zeros((self.output_count, self.entry_count))
        for row, values in zip(coefficients, free_coefficients, strict=True):
            row[self._free_entries] = values
        coefficients[:, self._intercept_index] -= free_coefficients @ self._sparse_centers
        return coefficients

    def _apply_chain_rule(self, derivatives: np.ndarray) -> np.ndarray:
        """Convert `derivatives` by coefficient to derivatives by variable, along the last axis."""
        through_intercept = derivatives[:, self._intercept_index, None] * self._sparse_centers
        return (derivatives.take(self._free_entries, axis=1) - through_intercept) / self._scales

    def _assemble_hessian(self, pair_blocks: np.ndarray) -> np.ndarray:
        free_count = len(self._free_entries)
        dense_count = self._intercept_index + 1
        hessian = np.empty((self.output_count, free_count, self.output_count, free_count))
        for (a, b), block in zip(get_output_pairs(self.output_count), pair_blocks, strict=True):
            block[:dense_count, dense_count:] = block[dense_count:, :dense_count].T
            converted = self._apply_chain_rule(self._apply_chain_rule(block).T)
            hessian[a, :, b] = hessian[b, :, a] = converted
        variable_count = self.output_count * free_count
        return hessian.reshape(variable_count, variable_count)
