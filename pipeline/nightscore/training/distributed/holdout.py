"""Scores the holdout rows on the workers that have them."""

from collections.abc import Iterable

import numpy as np

from nightscore.dataset.labels import encode_labels
from nightscore.metrics.binned import ScoreBins, bin_scores
from nightscore.model.model import Model
from nightscore.training.distributed.partition_reader import PartitionBatch


def bin_holdout(
    model: Model, label: str, is_exact: bool, center: float, batches: Iterable[PartitionBatch]
) -> ScoreBins:
    """Bin the scores of `model` on the holdout of `batches`. See `bin_scores` for the options."""
    bins = ScoreBins()
    for holdout in (batch.holdout for batch in batches if batch.holdout):
        scores = model.predict(holdout.table, threads=1)
        y_true = encode_labels(holdout.table, label, model.classes)
        weights = np.ones(len(holdout)) if holdout.weights is None else holdout.weights
        bins += bin_scores(model, scores, y_true, weights, is_exact, center)
    return bins
