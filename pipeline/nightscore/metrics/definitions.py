"""The metrics that models are compared by.

`scores` are the output of `Model.predict`, and `y_true` that of `encode_labels`.
"""

from dataclasses import dataclass

import numpy as np

_MIN_PROBABILITY = 1e-15


@dataclass(frozen=True)
class Metric:
    """A metric that the gate can compare models by."""

    name: str
    tasks: frozenset[str]
    greater_is_better: bool = False
    is_loss: bool = False  # minimized by training and tuning, and the gate's default
    is_primary: bool = False  # reported in summaries and used by alerts

    def compute_gain(self, values: np.ndarray, reference_values: np.ndarray) -> np.ndarray:
        """Return the differences that are positive where `values` beat `reference_values`."""
        return values - reference_values if self.greater_is_better else reference_values - values


METRICS = {
    metric.name: metric
    for metric in (
        Metric("log_loss", frozenset({"binary", "multiclass"}), is_loss=True),
        Metric("auc", frozenset({"binary"}), greater_is_better=True, is_primary=True),
        Metric("accuracy", frozenset({"multiclass"}), greater_is_better=True, is_primary=True),
        Metric("rmse", frozenset({"regression"}), is_loss=True, is_primary=True),
        Metric("mae", frozenset({"regression"})),
    )
}
# Metric names by task.
LOSS_METRIC = {
    task: name for name, metric in METRICS.items() if metric.is_loss for task in metric.tasks
}
PRIMARY_METRIC = {
    task: name for name, metric in METRICS.items() if metric.is_primary for task in metric.tasks
}


def compute_row_losses(task: str, scores: np.ndarray, y_true: np.ndarray) -> np.ndarray:
    """Return each row's log loss, or its squared error if `task` is regression.

    An unknown label, which is -1 in `y_true`, counts as predicted with probability 0.
    """
    if task == "regression":
        return (scores - y_true) ** 2
    if task == "binary":
        scores = np.stack([1 - scores, scores], axis=1)
    probabilities = np.where(y_true >= 0, scores[np.arange(len(y_true)), y_true], 0)
    return -np.log(np.maximum(probabilities, _MIN_PROBABILITY))


def compute_metrics(
    task: str, scores: np.ndarray, y_true: np.ndarray, weights: np.ndarray | None
) -> dict[str, float]:
    """Return the metrics of `task`, the loss first. Those undefined on these rows are omitted."""
    if not len(y_true) or (weights is not None and not weights.any()):
        return {}
    loss = float(np.average(compute_row_losses(task, scores, y_true), weights=weights))
    if task == "regression":
        mae = float(np.average(np.abs(scores - y_true), weights=weights))
        return {"rmse": loss**0.5, "mae": mae}
    metrics = {"log_loss": loss}
    if task == "multiclass":
        metrics["accuracy"] = float(np.average(scores.argmax(axis=1) == y_true, weights=weights))
    elif 0 < np.average(y_true == 1, weights=weights) < 1:
        from sklearn.metrics import roc_auc_score  # workers import this module and may lack it

        metrics["auc"] = float(roc_auc_score(y_true == 1, scores, sample_weight=weights))
    return metrics


def compute_constant_score(
    task: str, y_true: np.ndarray, weights: np.ndarray | None
) -> list[float]:
    """Return the best score that ignores the features: the mean of `y_true`, or class priors."""
    if task == "multiclass":
        class_weights = np.bincount(y_true, weights)
        return (class_weights / class_weights.sum()).tolist()
    return [float(np.average(y_true, weights=weights))]
