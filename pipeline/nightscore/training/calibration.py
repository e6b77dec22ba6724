"""Restores the true positive rate after sampling or class weights have inflated the odds.

The correction is one number added to every margin. It is stored in the model's intercept, so every
scoring route and every export includes it.
"""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from nightscore.model.model import Model
from nightscore.training.algorithms.interface import ALGORITHMS
from nightscore.training.problem import TrainingProblem

_MIN_ROWS_PER_CLASS = 10
_MAX_SHIFT = 50.0


def compute_unsampled_weights(problem: TrainingProblem, mask: np.ndarray) -> np.ndarray:
    """Return weights that give the rows in `mask` the positive rate of `problem` before sampling.

    The rows must contain both classes.
    """
    weights = np.ones(mask.sum()) if problem.data.weights is None else problem.data.weights[mask]
    targets = problem.targets[mask]
    [positive_rate] = problem.constant_score
    class_factors = np.array([1 - positive_rate, positive_rate]) / np.bincount(targets, weights, 2)
    return weights * class_factors[targets]


def estimate_intercept_shift(model: Model, problem: TrainingProblem) -> float:
    """Return the log-odds to add to `model`, which was fitted to `problem`."""
    # Dividing the odds by `odds_factor` is exact only for a perfect fit. Trees overfit the few
    # positives and then underpredict, so the shift is measured on rows that were not fitted.
    if ALGORITHMS[problem.settings.algorithm].uses_validation_rows:
        mask = problem.split.validation_mask
    else:
        mask = problem.split.scope_mask
    if problem.data.weights is not None:
        mask = mask & (problem.data.weights > 0)
    if np.bincount(problem.targets[mask], minlength=2).min() < _MIN_ROWS_PER_CLASS:
        return -float(np.log(problem.odds_factor))
    margins = model.margins(problem.data.table)[mask].astype(np.float64)
    weights = compute_unsampled_weights(problem, mask)
    [positive_rate] = problem.constant_score
    bound = _MAX_SHIFT + np.abs(margins).max()
    return brentq(lambda shift: weights @ expit(margins + shift) - positive_rate, -bound, bound)
