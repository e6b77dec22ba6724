"""Plots a training run. Matplotlib's object interface needs no display and has no global state."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nightscore.metrics.evaluation import Table
from nightscore.model.model import Label
from nightscore.training.fit import TrainingResult

_MAX_BARS = 20
_MAX_LABELED_CLASSES = 20
_MAX_NAME_LENGTH = 28
_X_AXIS_CHARACTERS = 44
_REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "grey", "linestyle": ":"}
_CURVE_LABELS = {
    "roc": ("ROC", "false positive rate", "true positive rate"),
    "precision_recall": ("Precision and recall", "recall", "precision"),
}


def save_plots(result: TrainingResult, output_directory: Path) -> None:
    """Write each plot of `result` to `output_directory` as a PNG file."""
    output_directory.mkdir(parents=True, exist_ok=True)
    # Otherwise a column name with two dollar signs would be parsed as a formula.
    with matplotlib.rc_context({"text.parse_math": False}):
        for name, axes in _iter_plots(result):
            axes.figure.savefig(output_directory / f"{name}.png")  # type: ignore[union-attr]


def _iter_plots(result: TrainingResult) -> Iterator[tuple[str, Axes]]:
    evaluation = result.evaluation
    yield "importances", _plot_importances(evaluation.tables["importances"])
    if result.learning_curves:
        yield "learning_curves", _plot_learning_curves(result)
    for name, points in evaluation.curves.items():
        axes = _create_axes(*_CURVE_LABELS[name])
        axes.plot(*points)
        yield name, axes
    if deciles := evaluation.tables.get("deciles"):
        yield "calibration", _plot_calibration(deciles)
        if "lift" in deciles[0]:
            yield "lift", _plot_lift(deciles)
    if evaluation.confusion_matrix is not None:
        yield "confusion", _plot_confusion(evaluation.confusion_matrix, result.model.classes)


def _create_axes(title: str, x_label: str, y_label: str, *, wide_margin: bool = False) -> Axes:
    # The margins are fixed, since Matplotlib's automatic layout draws every plot twice.
    rectangle = (0.36, 0.12, 0.6, 0.8) if wide_margin else (0.12, 0.12, 0.84, 0.8)
    return Figure((6.4, 4.4)).add_axes(rectangle, title=title, xlabel=x_label, ylabel=y_label)


def _plot_importances(importances: Table) -> Axes:
    rows = importances[:_MAX_BARS][::-1]
    axes = _create_axes("Importance", "fraction", "", wide_margin=True)
    names = [row["column"][:_MAX_NAME_LENGTH] for row in rows]
    axes.barh(range(len(rows)), [row["importance"] for row in rows], tick_label=names)
    return axes


def _plot_learning_curves(result: TrainingResult) -> Axes:
    axes = _create_axes("Learning curves", "round", "")
    for name, curve in result.learning_curves.items():
        axes.plot(range(1, len(curve) + 1), curve, label=name)
    if round_count := result.params.get("num_boost_round"):
        axes.axvline(round_count, label="rounds kept", **_REFERENCE_LINE_STYLE)
    axes.legend(loc="upper right")
    return axes


def _plot_calibration(deciles: Table) -> Axes:
    predicted = [row["predicted"] for row in deciles]
    axes = _create_axes("Calibration by decile", "predicted", "actual")
    axes.plot(predicted, predicted, **_REFERENCE_LINE_STYLE)
    axes.plot(predicted, [row["actual"] for row in deciles], marker="o")
    return axes


def _plot_lift(deciles: Table) -> Axes:
    axes = _create_axes("Lift by decile", "decile, highest scores first", "lift")
    axes.bar([row["decile"] for row in deciles], [row["lift"] for row in deciles])
    axes.axhline(1, **_REFERENCE_LINE_STYLE)
    return axes


def _plot_confusion(matrix: np.ndarray, classes: Sequence[Label]) -> Axes:
    axes = _create_axes("Confusion matrix", "predicted", "actual", wide_margin=True)
    axes.imshow(matrix, cmap="Blues", aspect="auto", vmin=0, vmax=1.6 * matrix.max())
    if len(classes) <= _MAX_LABELED_CLASSES:
        names = [str(label)[:_MAX_NAME_LENGTH] for label in classes]
        short_names = [name[: _X_AXIS_CHARACTERS // len(names)] for name in names]
        axes.set_yticks(range(len(names)), names)
        axes.set_xticks(range(len(names)), short_names)
        for row, column in zip(*matrix.nonzero(), strict=True):
            axes.text(column, row, f"{matrix[row, column]:.0f}", ha="center", va="center")
    return axes
