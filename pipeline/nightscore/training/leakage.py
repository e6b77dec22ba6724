"""Detects target leakage: features that alone predict the label suspiciously well."""

import numpy as np
from scipy.stats import rankdata
from sklearn.metrics import r2_score, roc_auc_score

from nightscore.model.features import Feature
from nightscore.training.problem import TrainingProblem

_BIN_COUNT = 32
_MAX_CLASSES = 20
_MIN_ROWS = 40
_MAX_ROWS = 50_000
# Between these scores only the strongest feature is reported, since valid features can reach them.
_MIN_SUSPICIOUS_SCORE = 0.8
_NEAR_PERFECT_SCORE = 0.95


def find_leaky_features(problem: TrainingProblem) -> dict[str, float]:
    """Return the suspicious features of `problem` with their AUC, or for regression their R².

    Each feature's bin means are fitted on half the training rows, and evaluated on the other half.
    """
    rng = np.random.default_rng(0)
    mask = problem.split.scope_mask
    mask = mask & (rng.random(len(mask)) < _MAX_ROWS / mask.sum())
    if mask.sum() < _MIN_ROWS:
        return {}
    y_true = problem.targets[mask]
    train_mask = rng.random(len(y_true)) < 0.5
    if problem.classes:
        class_count = 1 if len(problem.classes) == 2 else _MAX_CLASSES
        frequent_classes = np.argsort(-np.bincount(y_true))[:class_count]
        targets = [y_true == class_index for class_index in frequent_classes]
    else:
        targets = [rankdata(y_true)]  # ranks, so that a heavy tail does not dominate R²
    targets = [target for target in targets if len(np.unique(target[~train_mask])) > 1]
    if not targets:
        return {}
    compute_score = roc_auc_score if problem.classes else r2_score
    scores = {}
    values = np.empty(len(mask))
    for feature in (feature for feature in problem.features if not feature.size):
        feature.encode(problem.data.table[feature.name], values)
        bins = _assign_bins(feature, values[mask])
        target_scores = [
            compute_score(target[~train_mask], _predict_bin_means(bins, target, train_mask))
            for target in targets
        ]
        scores[feature.name] = float(np.mean(target_scores))
    threshold = np.clip(max(scores.values(), default=0), _MIN_SUSPICIOUS_SCORE, _NEAR_PERFECT_SCORE)
    return {name: score for name, score in scores.items() if score >= threshold}


def _assign_bins(feature: Feature, values: np.ndarray) -> np.ndarray:
    """Bin `values` by level or by quantile. Bin 0 contains the missing values."""
    is_present = ~np.isnan(values)
    bins = np.zeros(len(values), int)
    if feature.levels is None:
        bins[is_present] = 1 + rankdata(values[is_present], "min") * _BIN_COUNT // len(values)
    else:
        bins[is_present] = 1 + values[is_present]
    return bins


def _predict_bin_means(bins: np.ndarray, target: np.ndarray, train_mask: np.ndarray) -> np.ndarray:
    """Predict `target` outside `train_mask` by each bin's mean within it."""
    bin_count = bins.max() + 1
    sums = np.bincount(bins[train_mask], target[train_mask], bin_count)
    counts = np.bincount(bins[train_mask], minlength=bin_count)
    return np.where(counts, sums / counts.clip(1), target.mean())[bins[~train_mask]]
