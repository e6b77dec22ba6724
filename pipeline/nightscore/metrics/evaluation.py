"""The metrics, tables and curves of a training report."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nightscore.metrics.binned import ScoreBins, Target
from nightscore.metrics.definitions import compute_metrics
from nightscore.model.model import Model

type Table = list[dict[str, Any]]
_MAX_CURVE_POINTS = 500


@dataclass(frozen=True)
class Evaluation:
    """The evaluation of one model on one set of rows."""

    metrics: dict[str, float]
    tables: dict[str, Table] = field(default_factory=dict)
    curves: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)  # x and y
    confusion_matrix: np.ndarray | None = None  # summed weights, (actual, predicted)


def evaluate_scores(
    model: Model | Target,
    scores: np.ndarray,
    y_true: np.ndarray,
    weights: np.ndarray | None,
    row_counts: np.ndarray | None = None,
) -> Evaluation:
    """Evaluate the `scores` of `model` against `y_true`.

    With `row_counts`, each element stands for that many rows, and all `weights` must be positive.
    """
    metrics = compute_metrics(model.task, scores, y_true, weights)
    if not metrics:
        return Evaluation({})
    if weights is None:
        weights = np.ones(len(y_true))
    else:
        mask = weights > 0
        scores, y_true, weights = (values[mask] for values in (scores, y_true, weights))
    if model.task == "regression":
        deciles = _build_decile_table(scores, y_true, weights, with_lift=False)
        return Evaluation(metrics, {"deciles": deciles})
    if model.task == "multiclass":
        tables, matrix = _build_class_tables(model, scores.argmax(axis=1), y_true, weights)
        return Evaluation(metrics, tables, confusion_matrix=matrix)

    y_true = (y_true == 1).astype(int)
    curves = {}
    deciles = _build_decile_table(scores, y_true, weights, with_lift="auc" in metrics)
    if "auc" in metrics:
        from sklearn.metrics import precision_recall_curve, roc_curve  # slow to import

        false_positive_rate, true_positive_rate, _ = roc_curve(
            y_true, scores, sample_weight=weights
        )
        precision, recall, _ = precision_recall_curve(y_true, scores, sample_weight=weights)
        curves["roc"] = _downsample_curve(false_positive_rate, true_positive_rate)
        curves["precision_recall"] = _downsample_curve(recall, precision)
        metrics["pr_auc"] = float(-np.diff(recall) @ precision[:-1])
        metrics["ks"] = float(np.abs(true_positive_rate - false_positive_rate).max())
        metrics["top_decile_lift"] = deciles[0]["lift"]
    metrics["calibration_error"] = sum(
        row["share"] * abs(row["predicted"] - row["actual"]) for row in deciles
    )
    metrics["mean_score"] = float(np.average(scores, weights=weights))
    metrics["positive_rate"] = float(np.average(y_true, weights=weights))
    y_pred = (scores >= (model.threshold or 0.5)).astype(int)
    tables, matrix = _build_class_tables(model, y_pred, y_true, weights, row_counts)
    return Evaluation(metrics, {"deciles": deciles, **tables}, curves, matrix)


def evaluate_bins(model: Model | Target, bins: ScoreBins) -> Evaluation:
    """Evaluate the scores of `model` from their `bins`."""
    row_counts, weights, score_sums, label_sums, loss_sums, error_sums = bins.sums
    if not len(row_counts):
        return Evaluation({})
    scores = score_sums / weights
    y_true = label_sums / weights
    loss = float(loss_sums.sum() / weights.sum())
    if model.task == "regression":
        evaluation = evaluate_scores(model, scores, y_true, weights)
        exact_metrics = {"rmse": loss**0.5, "mae": float(error_sums.sum() / weights.sum())}
        return replace(evaluation, metrics=evaluation.metrics | exact_metrics)
    y_true = y_true.round().astype(int)
    if model.task == "binary":
        probabilities = bins.get_mean_probabilities()
        evaluation = evaluate_scores(model, probabilities, y_true, weights, row_counts)
        return replace(evaluation, metrics=evaluation.metrics | {"log_loss": loss})
    y_pred = scores.round().astype(int)
    tables, matrix = _build_class_tables(model, y_pred, y_true, weights, row_counts)
    accuracy = float(np.average(y_pred == y_true, weights=weights))
    return Evaluation({"log_loss": loss, "accuracy": accuracy}, tables, confusion_matrix=matrix)


def _build_decile_table(
    scores: np.ndarray, y_true: np.ndarray, weights: np.ndarray, *, with_lift: bool
) -> Table:
    """List the highest scores first. Ties stay together, so a decile can be large or absent."""
    _, ranks = np.unique(-scores, return_inverse=True)
    rank_weights = np.bincount(ranks, weights)
    weight_before = rank_weights.cumsum() - rank_weights
    deciles = np.minimum(9, (10 * weight_before / rank_weights.sum() + 1e-9).astype(int))[ranks]
    decile_weights = np.bincount(deciles, weights)
    score_sums = np.bincount(deciles, weights * scores)
    label_sums = np.bincount(deciles, weights * y_true)
    table: Table = [
        {
            "decile": index + 1,
            "share": float(decile_weights[index] / decile_weights.sum()),
            "predicted": float(score_sums[index] / decile_weights[index]),
            "actual": float(label_sums[index] / decile_weights[index]),
        }
        for index in np.flatnonzero(decile_weights).tolist()
    ]
    if not with_lift:
        return table
    mean_label = float(label_sums.sum() / decile_weights.sum())
    return [row | {"lift": row["actual"] / mean_label} for row in table]


def _build_class_tables(
    model: Model | Target,
    y_pred: np.ndarray,
    y_true: np.ndarray,
    weights: np.ndarray,
    row_counts: np.ndarray | None = None,
) -> tuple[dict[str, Table], np.ndarray]:
    names = [str(label) for label in model.classes]
    # The extra last row collects labels that training never saw, which count against precision.
    matrix = np.zeros((len(names) + 1, len(names)))
    np.add.at(matrix, (y_true, y_pred), weights)
    predicted_weights = matrix.sum(axis=0)
    actual_weights = matrix.sum(axis=1)
    if row_counts is None:
        row_counts = np.ones(len(y_true))
    class_table = [
        {
            "class": name,
            "precision": float(matrix[index, index] / (predicted_weights[index] or 1)),
            "recall": float(matrix[index, index] / (actual_weights[index] or 1)),
            "rows": int(row_counts[y_true == index].sum()),
        }
        for index, name in enumerate(names)
    ]
    confusion_table = [
        {"actual": names[row], "predicted": names[column], "weight": float(matrix[row, column])}
        for row, column in np.argwhere(matrix[:-1])
    ]
    return {"classes": class_table, "confusion": confusion_table}, matrix[:-1]


def _downsample_curve(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    indices = np.unique(np.linspace(0, len(x) - 1, _MAX_CURVE_POINTS).astype(int))
    return x[indices], y[indices]
