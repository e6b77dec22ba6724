"""Attributes the change in a model's mean margin since training to its input columns."""

from collections.abc import Mapping, Sequence

import numpy as np

from nightscore.errors import ModelError
from nightscore.model.explainer import Explainer
from nightscore.model.features import Feature
from nightscore.model.inputs import ColumnBatch, EncodedBatch, read_columns
from nightscore.model.kernels.bit_planes import BLOCK_ROWS
from nightscore.model.model import Model
from nightscore.scoring.sampling import RowSample
from nightscore.tables.manifest import MarginChangeEntry

TRAINING_SAMPLE_ROWS = 4096

_MAX_SAMPLE_ROWS = BLOCK_ROWS  # the SHAP kernel computes whole blocks
_MAX_SAMPLE_VALUES = 1 << 20
_MIN_ROWS_PER_TASK = 16
_MAX_LISTED_COLUMNS = 10
_MIN_STANDARD_ERRORS = 3


def create_feature_sample(feature_count: int) -> RowSample:
    """Return an empty sample for the encoded values of `feature_count` features."""
    capacity = max(_MIN_ROWS_PER_TASK, min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // feature_count))
    return RowSample(feature_count, capacity, _MIN_ROWS_PER_TASK)


def compute_training_means(model: Model, table: object) -> dict[str, list[float]]:
    """Return the mean contribution of each used column to each margin, over the rows of `table`.

    The result is empty for a model that cannot be explained from a sample of encoded values.
    """
    if any(feature.size for feature in model.features):
        return {}
    try:
        explainer = model.explainer
    except ModelError:
        return {}
    batch = read_columns(table, explainer.columns)
    outputs = range(model.predictor.n_outputs)
    means = np.array([_summarize(explainer, batch, index)[0] for index in outputs])
    return dict(zip(explainer.used_names, means.T.tolist(), strict=True))


def compute_margin_change(
    model: Model,
    training_means: Mapping[str, Sequence[float]],
    sample: Mapping[Feature, np.ndarray],
) -> MarginChangeEntry:
    """Compare the `sample` of encoded values with the result of `compute_training_means`.

    For a multiclass model, the result is about the class whose margin changed most.
    """
    explainer = model.explainer
    batch = EncodedBatch(sample)
    outputs = range(model.predictor.n_outputs)
    means, deviations = np.stack([_summarize(explainer, batch, index) for index in outputs], axis=1)
    names = explainer.used_names
    changes = means - np.array([training_means[name] for name in names]).T
    output_index = int(np.abs(changes.sum(axis=1)).argmax())
    changes = changes[output_index]
    errors = deviations[output_index] * np.sqrt(1 / len(batch) + 1 / TRAINING_SAMPLE_ROWS)
    listed = [
        index
        for index in np.argsort(-np.abs(changes), kind="stable").tolist()
        if round(abs(changes[index]), 6) > _MIN_STANDARD_ERRORS * errors[index]
    ]
    return {
        "rows": len(batch),
        "class": model.classes[output_index] if model.n_classes else None,
        "total": round(float(changes.sum()), 6),
        "features": {
            names[index]: round(float(changes[index]), 6) for index in listed[:_MAX_LISTED_COLUMNS]
        },
    }


def _summarize(
    explainer: Explainer, batch: ColumnBatch | EncodedBatch, output_index: int
) -> np.ndarray:
    """Return the mean and the standard deviation of each used column's contributions.

    A row without a finite margin counts as zeros.
    """
    values = explainer.compute_contributions(batch, output_index).astype(np.float64)
    values[:, ~np.isfinite(values).all(axis=0)] = 0
    with np.errstate(over="ignore"):
        return np.nan_to_num([values.mean(axis=1), values.std(axis=1)])
