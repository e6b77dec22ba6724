"""Mergeable sums over bins of scores, from which the driver computes metrics without the rows.

Losses, accuracy and the confusion matrix are exact. AUC, the curves and the deciles treat the
scores in a bin as equal. With many rows, a bin's width is 1/500 of its distance from the center.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nightscore.metrics.definitions import compute_row_losses
from nightscore.model.model import Label, Model
from nightscore.model.vectors import to_arrow_array

MAX_EXACT_ROWS = 500_000
_DROPPED_MANTISSA_BITS = 14
_LABEL_BITS = 2
_MIN_PROBABILITY = 1e-300


class Target(NamedTuple):
    """The attributes of a model that are needed to evaluate its scores."""

    task: str
    classes: tuple[Label, ...]
    threshold: float | None = None


@dataclass(frozen=True)
class ScoreBins:
    """`sums` has one column for each of `keys`. Adding two instances merges equal keys.

    Its rows are the row count, the weight, and the weighted sums of the score (for multiclass, the
    predicted class), the label, the loss and the absolute error.
    """

    keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    sums: np.ndarray = field(default_factory=lambda: np.empty((6, 0)))

    @property
    def rows(self) -> int:
        return int(self.sums[0].sum())

    def get_mean_probabilities(self) -> np.ndarray:
        """Return each bin's mean score over all labels, so that rounding breaks no ties."""
        _, score_bins = np.unique(self.keys >> _LABEL_BITS, return_inverse=True)
        means = np.bincount(score_bins, self.sums[2]) / np.bincount(score_bins, self.sums[1])
        return means[score_bins].clip(0, 1)

    def __add__(self, other: ScoreBins) -> ScoreBins:
        # Hashing finds the distinct keys faster than sorting all of them does.
        encoded = to_arrow_array(np.concatenate([self.keys, other.keys])).dictionary_encode()
        distinct_keys = encoded.dictionary.to_numpy()
        indices = encoded.indices.to_numpy().astype(np.intp)
        order = np.argsort(distinct_keys)
        sums = np.concatenate([self.sums, other.sums], axis=1)
        totals = [np.bincount(indices, row, len(order))[order] for row in sums]
        return ScoreBins(distinct_keys[order], np.stack(totals))


def bin_scores(
    target: Model | Target,
    scores: np.ndarray,
    y_true: np.ndarray,
    weights: np.ndarray,
    is_exact: bool = False,
    center: float = 0.5,
) -> ScoreBins:
    """Bin the `scores` of `target`, with bins that are narrowest near the score `center`.

    With `is_exact`, scores share a bin only if they are equal to float32's precision. Rows whose
    entry in `weights` is 0 are dropped.
    """

    def get_bin_keys(values: np.ndarray) -> np.ndarray:
        bits = values.astype(np.float32).view(np.uint32)
        return (bits if is_exact else bits >> _DROPPED_MANTISSA_BITS).astype(np.int64)

    losses = compute_row_losses(target.task, scores, y_true)
    if target.task == "multiclass":
        scores = scores.argmax(axis=1)
        keys = scores * (len(target.classes) + 1) + y_true
    elif target.task == "binary":
        is_positive = scores >= (target.threshold or 0.5)
        score_keys = get_bin_keys(_to_log_odds(scores) - _to_log_odds(center))
        keys = ((2 * score_keys + is_positive) << _LABEL_BITS) + y_true + 1  # -1: unknown label
    else:
        keys = get_bin_keys(scores - center)
    weighted = [weights * values for values in (1, scores, y_true, losses, np.abs(scores - y_true))]
    sums = np.stack([np.ones(len(keys)), *weighted])
    mask = weights > 0
    return ScoreBins(keys, sums) if mask.all() else ScoreBins(keys[mask], sums[:, mask])


def _to_log_odds(probabilities: np.ndarray | float) -> np.ndarray:
    return np.log(probabilities + _MIN_PROBABILITY) - np.log(1 - probabilities + _MIN_PROBABILITY)
