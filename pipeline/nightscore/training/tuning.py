"""Searches for better parameters with Optuna, without using the holdout."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import optuna

from nightscore.config.training import Holdout
from nightscore.dataset.batches import LabeledBatch
from nightscore.dataset.split import RowSplit, draw_uniform, split_rows
from nightscore.errors import DataError
from nightscore.metrics.definitions import LOSS_METRIC, compute_metrics
from nightscore.training.algorithms.interface import ALGORITHMS
from nightscore.training.calibration import compute_unsampled_weights
from nightscore.training.fit import fit_model
from nightscore.training.problem import TrainingProblem

_TUNING_FRACTION = 0.2
_MIN_TUNING_ROWS = 20
_REPORT_INTERVAL_ROUNDS = 10
_WARMUP_ROUNDS = 20


@dataclass(frozen=True)
class TuningTrial:
    """One parameter set and its metrics, which are empty if the trial was pruned."""

    number: int
    params: dict[str, Any]
    metrics: dict[str, float]


def search_params(problem: TrainingProblem, trial_count: int) -> Iterator[TuningTrial]:
    """Run `trial_count` trials on `problem`.

    Trial 0 uses the model's own parameters, so the best trial is never worse than they are.
    """
    settings = problem.settings
    algorithm = ALGORITHMS[settings.algorithm]
    user_params = algorithm.normalize_params(settings.params)
    search_space = algorithm.get_search_space(user_params)
    problem, weights = _build_tuning_problem(problem)
    tuning_table = problem.data.table.filter(problem.split.holdout_mask)
    y_true = problem.targets[problem.split.holdout_mask]
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(seed=settings.seed),
        pruner=optuna.pruners.MedianPruner(n_warmup_steps=_WARMUP_ROUNDS),
    )
    for number in range(trial_count):
        trial = study.ask(search_space if number else {})
        params = user_params | {name: _round_param(value) for name, value in trial.params.items()}
        trial_problem = replace(problem, settings=settings.model_copy(update={"params": params}))
        try:
            model = fit_model(trial_problem, partial(_report_loss, trial)).model
        except optuna.TrialPruned:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
            yield TuningTrial(number, params, {})
            continue
        metrics = compute_metrics(model.task, model.predict(tuning_table), y_true, weights)
        study.tell(trial, metrics[LOSS_METRIC[model.task]])
        yield TuningTrial(number, params, metrics)


def _report_loss(trial: optuna.Trial, iteration: int, loss: float) -> None:
    if iteration % _REPORT_INTERVAL_ROUNDS == 0:
        trial.report(loss, iteration)
        if trial.should_prune():
            raise optuna.TrialPruned


def _build_tuning_problem(problem: TrainingProblem) -> tuple[TrainingProblem, np.ndarray | None]:
    """Replace the holdout with training rows that score the trials. Also return their weights."""
    scope_mask = problem.split.scope_mask
    data = problem.data.filter(scope_mask)
    targets = problem.targets[scope_mask]
    split = _split_training_rows(data, problem.split.filter(scope_mask), problem.settings.seed)
    tuning_mask = split.holdout_mask
    has_weight = np.ones(len(data), bool) if data.weights is None else data.weights > 0
    tuning_targets = targets[tuning_mask & has_weight]
    if (
        len(tuning_targets) < _MIN_TUNING_ROWS
        or np.ptp(tuning_targets) == 0
        or len(np.unique(targets[split.scope_mask & has_weight])) < len(problem.classes)
    ):
        raise DataError(
            f"{len(data):,} training rows are too few, or some label value is too rare, to hold "
            "out rows for scoring trials. Add rows."
        )
    tuning_problem = replace(problem, data=data, targets=targets, split=split, refit_problem=None)
    if problem.settings.sample.negatives < 1:
        return tuning_problem, compute_unsampled_weights(tuning_problem, tuning_mask)
    return tuning_problem, None if data.weights is None else data.weights[tuning_mask]


def _split_training_rows(data: LabeledBatch, outer_split: RowSplit, seed: int) -> RowSplit:
    """Split `data`, the training rows of `outer_split`, by the rule that chose its holdout."""
    rng = np.random.default_rng([seed, 1])
    if data.days is not None and data.days.min() < data.days.max():
        rule = replace(
            outer_split.rule,
            holdout=Holdout(fraction=_TUNING_FRACTION),
            previous_key_fraction=outer_split.scope.holdout_fraction,
        )
        return split_rows(data, rule, rng, seed)
    # The rule would find no reserved rows, since the outer holdout has taken them all.
    mask = draw_uniform(len(data), outer_split.key_hashes, rng, [seed, 1]) < _TUNING_FRACTION
    return replace(
        outer_split,
        train_mask=outer_split.train_mask & ~mask,
        validation_mask=outer_split.validation_mask & ~mask,
        holdout_mask=mask,
    )


def _round_param(value: Any) -> Any:
    """Round to three digits, so that the printed parameters are exactly those that were tried."""
    return float(f"{value:.3g}") if isinstance(value, float) else value
