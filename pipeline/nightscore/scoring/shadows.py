"""Measures the agreement between a shadow model and the champion that is scored with it."""

import numpy as np

from nightscore.scoring.sampling import RowSample

MAX_PAIRS = 100_000
_MIN_PAIRS_PER_TASK = 500


class ScorePairSample(RowSample):
    """A sample of (champion, shadow) scores. `champion_index` is among the scan's models."""

    def __init__(self, champion_index: int) -> None:
        super().__init__(2, MAX_PAIRS, _MIN_PAIRS_PER_TASK)
        self.champion_index = champion_index

    def update(self, champion_scores: np.ndarray, shadow_scores: np.ndarray) -> None:
        """Sample from the `champion_scores` and `shadow_scores` of one batch."""
        indices, pairs = self.add_batch(len(champion_scores))
        pairs[:] = champion_scores[indices], shadow_scores[indices]

    def compute_agreement(self, *, by_class: bool) -> dict[str, float | None]:
        """Return the manifest's agreement metrics. With `by_class`, the scores are class codes."""
        champion_scores, shadow_scores = self.values[:, ~np.isnan(self.values).any(axis=0)]
        metrics: dict[str, float | None] = {"rows": len(champion_scores)}
        if not len(champion_scores):
            return metrics
        if by_class:
            return metrics | {"same_class": float(np.mean(champion_scores == shadow_scores))}
        champion_ranks, champion_top = _compute_ranks(champion_scores)
        shadow_ranks, shadow_top = _compute_ranks(shadow_scores)
        correlation = None
        if np.ptp(champion_ranks) and np.ptp(shadow_ranks):
            correlation = float(np.corrcoef(champion_ranks, shadow_ranks)[0, 1])
        overlap = float(np.minimum(champion_top, shadow_top).sum() / champion_top.sum())
        return metrics | {"rank_correlation": correlation, "top_decile_overlap": overlap}


def _compute_ranks(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's rank and its membership of the top decile, both averaged over ties."""
    _, group_indices, group_sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    higher_counts = group_sizes.cumsum() - group_sizes
    decile_size = -(-len(scores) // 10)
    ranks = higher_counts + group_sizes / 2
    memberships = np.clip((decile_size - higher_counts) / group_sizes, 0, 1)
    return ranks[group_indices], memberships[group_indices]
