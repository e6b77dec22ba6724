"""The paired bootstrap: a metric on many resamples, which are the same for every model."""

import numpy as np

from nightscore.metrics.definitions import compute_row_losses

_RESAMPLE_COUNT = 2000
_MAX_GROUPS = 1000
_MIN_CLUSTERS = 10


class PairedBootstrap:
    """Resamples rows that have the given `weights`. Rows with equal `cluster_ids` stay together.

    Clusters are assigned at random to at most 1,000 groups, and the groups are resampled. That has
    the variance of resampling clusters, at a cost that does not grow with their number.
    """

    def __init__(self, weights: np.ndarray, *, cluster_ids: np.ndarray | None = None) -> None:
        rng = np.random.default_rng(0)
        clusters = np.arange(len(weights))
        if cluster_ids is not None:
            cluster_indices = np.unique(cluster_ids, return_inverse=True)[1]
            # A few clusters cannot estimate a variance, and one would give an interval of width 0.
            if cluster_indices.max() + 1 >= _MIN_CLUSTERS:
                clusters = cluster_indices
        cluster_count = int(clusters.max()) + 1
        group_count = min(cluster_count, _MAX_GROUPS)
        self._weights = weights
        self._groups = (rng.permutation(cluster_count) % group_count)[clusters]
        probabilities = np.full(group_count, 1 / group_count)
        resamples = rng.multinomial(group_count, probabilities, _RESAMPLE_COUNT)
        self._group_counts = np.vstack([np.ones(group_count), resamples])

    def compute_metric(
        self, metric: str, task: str, scores: np.ndarray, y_true: np.ndarray
    ) -> np.ndarray:
        """Return `metric` of `scores` against `y_true`: on the original rows, then each resample.

        A value is NaN where the metric is undefined, such as AUC with one class.
        """
        with np.errstate(invalid="ignore"):
            if metric == "auc":
                return self._compute_auc(scores, y_true == 1)
            if metric == "accuracy":
                return self._compute_means(scores.argmax(axis=1) == y_true, self._weights)
            if metric == "mae":
                return self._compute_means(np.abs(scores - y_true), self._weights)
            losses = self._compute_means(compute_row_losses(task, scores, y_true), self._weights)
            return np.sqrt(losses) if metric == "rmse" else losses

    def _compute_means(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        group_sums = np.bincount(self._groups, values * weights)
        group_weights = np.bincount(self._groups, weights)
        return (self._group_counts @ group_sums) / (self._group_counts @ group_weights)

    def _compute_auc(self, scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
        """Approximate each resample's AUC to first order, with no sort for each resample.

        AUC is the mean, over either class, of the fraction of the other class that a row is ranked
        correctly against. Both means are resampled.
        """
        ranks = np.unique(scores, return_inverse=True)[1]
        positive_weights = self._weights * is_positive
        negative_weights = self._weights * ~is_positive

        def compute_fraction_below(weights: np.ndarray) -> np.ndarray:
            rank_weights = np.bincount(ranks, weights)
            return ((rank_weights.cumsum() - rank_weights / 2) / rank_weights.sum())[ranks]

        negatives_below = compute_fraction_below(negative_weights)
        positives_above = 1 - compute_fraction_below(positive_weights)
        by_positives = self._compute_means(negatives_below, positive_weights)
        by_negatives = self._compute_means(positives_above, negative_weights)
        return by_positives + by_negatives - by_positives[0]


def compute_confidence_bounds(gains: np.ndarray, confidence: float) -> tuple[float, float]:
    """Return the lower and upper bounds of bootstrapped `gains`, each at one-sided `confidence`."""
    lower_bound, upper_bound = np.nanquantile(gains[1:], [1 - confidence, confidence])
    return float(lower_bound), float(upper_bound)
