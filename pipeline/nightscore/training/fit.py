"""Trains and evaluates a model in memory. Nothing here logs or registers it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nightscore.config.training import TrainingSettings
from nightscore.dataset.scope import TrainingScope
from nightscore.metrics.evaluation import Evaluation, Table, evaluate_scores
from nightscore.model.model import Model
from nightscore.training.algorithms.interface import ALGORITHMS
from nightscore.training.calibration import estimate_intercept_shift
from nightscore.training.problem import FitResult, IterationCallback, TrainingProblem


@dataclass(frozen=True)
class FittedModel:
    """A model and the details of its fit."""

    model: Model
    details: FitResult
    row_count: int  # for fitting and early stopping


@dataclass(frozen=True)
class TrainingResult:
    """A trained model and its report, from any engine.

    `evaluation`, `scope` and `constant_score` describe `validation_model`, which did not train on
    the holdout. `model` is the refit on all rows or, if there was none, the same object.
    """

    model: Model
    validation_model: Model
    params: dict[str, Any]
    evaluation: Evaluation
    learning_curves: dict[str, list[float]]
    row_counts: dict[str, int]  # "training", "holdout" and, after a refit, "refit"
    scope: TrainingScope
    constant_score: list[float]
    importances: np.ndarray
    notes: list[str]

    @classmethod
    def from_fits(
        cls,
        validation_fit: FittedModel,
        refit: FittedModel | None,
        evaluation: Evaluation,
        holdout_row_count: int,
        scope: TrainingScope,
        constant_score: list[float],
        notes: list[str],
    ) -> Self:
        """Add the tables and notes of the final fit to `evaluation` and `notes`."""
        final_fit = refit or validation_fit
        details = final_fit.details
        importance_table = _build_importance_table(final_fit.model, details.importances)
        tables = evaluation.tables | {"importances": importance_table} | details.tables
        offset_count = len(final_fit.model.features) - len(details.importances)
        row_counts = {"training": validation_fit.row_count, "holdout": holdout_row_count}
        if refit:
            row_counts["refit"] = refit.row_count
        # Curves on the validation rows show where early stopping ended, and a refit has none.
        has_validation_curves = validation_fit.details.skipped_validation_rows
        curves = details.curves
        if has_validation_curves or not curves:
            curves = validation_fit.details.curves
        return cls(
            model=final_fit.model,
            validation_model=validation_fit.model,
            params=details.params,
            evaluation=replace(evaluation, tables=tables),
            learning_curves=curves,
            row_counts=row_counts,
            scope=scope,
            constant_score=constant_score,
            importances=np.pad(details.importances, (0, offset_count)),
            notes=notes + details.notes,
        )

    @property
    def is_refitted(self) -> bool:
        return self.model is not self.validation_model


def fit_and_evaluate(problem: TrainingProblem) -> TrainingResult:
    """Fit `problem`, evaluate the model on the holdout, and then fit `problem.refit_problem`."""
    validation_fit = fit_model(problem)
    model = validation_fit.model
    holdout_mask = problem.split.holdout_mask
    scores = model.predict(problem.data.table.select(model.feature_names).filter(holdout_mask))
    weights = None if problem.data.weights is None else problem.data.weights[holdout_mask]
    evaluation = evaluate_scores(model, scores, problem.targets[holdout_mask], weights)
    refit = None
    if problem.refit_problem and needs_refit(validation_fit, len(problem.data)):
        settings = get_refit_settings(problem.settings, validation_fit)
        refit = fit_model(replace(problem.refit_problem, settings=settings))
    return TrainingResult.from_fits(
        validation_fit,
        refit,
        evaluation,
        int(holdout_mask.sum()),
        problem.split.scope,
        problem.constant_score,
        problem.notes,
    )


def fit_model(
    problem: TrainingProblem, on_iteration: IterationCallback | None = None
) -> FittedModel:
    """Fit and calibrate `problem` without the holdout, reporting losses to `on_iteration`."""
    details = ALGORITHMS[problem.settings.algorithm].fit(problem, on_iteration)
    model = Model(problem.features, details.predictor, problem.classes, problem.settings.threshold)
    model = model.with_offset(problem.settings.offset)
    if problem.odds_factor != 1:
        shift = estimate_intercept_shift(model, problem)
        model = replace(model, predictor=model.predictor.shift_intercept(shift))
        details.notes.append(
            f"Shifted the log-odds by {shift:+.2f}, so that probabilities match the true rate."
        )
    return FittedModel(model, details, problem.training_row_count)


def needs_refit(validation_fit: FittedModel, row_count: int) -> bool:
    """Return whether `validation_fit` left any of the data's `row_count` rows unfitted."""
    return validation_fit.row_count < row_count or validation_fit.details.skipped_validation_rows


def get_refit_settings(settings: TrainingSettings, validation_fit: FittedModel) -> TrainingSettings:
    """Return `settings` with what `validation_fit` chose on its validation rows made explicit."""
    params = ALGORITHMS[settings.algorithm].get_refit_params(
        settings.params, validation_fit.details
    )
    return settings.model_copy(update={"params": params})


def _build_importance_table(model: Model, importances: np.ndarray) -> Table:
    fractions = importances / (importances.sum() or 1)
    return [
        {"column": model.features[index].name, "importance": float(fractions[index])}
        for index in np.argsort(-fractions, kind="stable")
    ]
