"""Fits XGBoost in this process."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import xgboost

from nightscore.errors import DataError, summarize_error
from nightscore.model.booster import XGBoostPredictor
from nightscore.model.features import clip_to_finite
from nightscore.training.algorithms.xgboost.params import get_feature_types, resolve_params
from nightscore.training.missing_values import balance_default_directions, find_complete_features
from nightscore.training.offsets import read_offsets
from nightscore.training.problem import FitResult, IterationCallback, TrainingProblem

# The prefixes of the learning curves' metric names in MLflow.
TRAINING_CURVE = "training"
VALIDATION_CURVE = "stopping"
_MAX_ROUNDS = 1000
_EARLY_STOPPING_ROUNDS = 30
_MIN_VALIDATION_ROWS = 30
_ROUNDS_WITHOUT_EARLY_STOPPING = 100
_MAX_TRAINING_CURVE_ROWS = 200_000  # with more rows, computing the training loss is too slow
_BLOCK_VALUES = 1 << 23
_MIN_BLOCK_ROWS = 1024
# With fewer values, threads gain little, and on a busy machine their barriers cost much.
_MIN_MULTITHREADED_VALUES = 1_000_000


def fit_xgboost(
    problem: TrainingProblem, on_iteration: IterationCallback | None = None
) -> FitResult:
    """Fit `problem`, passing each round's validation loss to `on_iteration`."""
    params = resolve_params(problem.settings, problem.features, len(problem.classes))
    train_mask = problem.split.train_mask
    validation_mask = problem.split.validation_mask
    if train_mask.sum() * len(problem.features) < _MIN_MULTITHREADED_VALUES:
        params.setdefault("nthread", 1)
    weights = problem.data.weights
    weighted_mask = validation_mask if weights is None else validation_mask & (weights > 0)
    can_stop = can_stop_early(problem.targets[weighted_mask])
    max_rounds, early_stopping_rounds = pop_round_counts(params, can_stop)
    if not early_stopping_rounds and problem.odds_factor == 1:  # calibration needs unfitted rows
        train_mask = problem.split.scope_mask
    # A custom eval_metric may be one that increases, and `on_iteration` expects a loss.
    reports_loss = early_stopping_rounds and "eval_metric" not in params
    history: dict[str, Any] = {}
    try:
        train_matrix = _build_matrix(problem, train_mask, params)
        eval_sets = []
        # A refit usually has no validation rows, and its curve is not reported.
        if validation_mask.any() and train_mask.sum() <= _MAX_TRAINING_CURVE_ROWS:
            eval_sets.append((train_matrix, TRAINING_CURVE))
        if early_stopping_rounds:
            validation_matrix = _build_matrix(problem, validation_mask, params, train_matrix)
            eval_sets.append((validation_matrix, VALIDATION_CURVE))
        booster = xgboost.train(
            params,
            train_matrix,
            max_rounds,
            evals=eval_sets,
            evals_result=history,
            early_stopping_rounds=early_stopping_rounds or None,
            verbose_eval=False,
            callbacks=[_LossReporter(on_iteration)] if on_iteration and reports_loss else None,
        )
    except (xgboost.core.XGBoostError, TypeError) as error:
        cause = re.sub(r"^\[[\d:]+\] \S+ ", "", summarize_error(error))
        raise DataError(f"XGBoost cannot train: {cause}. Check params and the label.") from error
    missing_counts = _count_missing_values(problem, train_mask)
    is_complete = find_complete_features(missing_counts, int(train_mask.sum()))
    result = build_fit_result(
        booster,
        params,
        bool(early_stopping_rounds),
        history,
        is_complete,
        has_offset=problem.settings.offset is not None,
    )
    return replace(result, skipped_validation_rows=bool((validation_mask & ~train_mask).any()))


def pop_round_counts(params: dict[str, Any], can_stop: bool) -> tuple[int, int]:
    """Remove num_boost_round and early_stopping_rounds from `params`, and return them.

    The second is 0 if there is no early stopping, as when `can_stop` is false.
    """
    max_rounds = params.pop("num_boost_round", None)
    early_stopping_rounds = params.pop("early_stopping_rounds", _EARLY_STOPPING_ROUNDS)
    # Dropout rescales earlier trees, so the first N trees are not the model of round N.
    if params.get("booster") in ("dart", "gblinear") or params.get("rate_drop") or not can_stop:
        early_stopping_rounds = 0
    default_rounds = _MAX_ROUNDS if early_stopping_rounds else _ROUNDS_WITHOUT_EARLY_STOPPING
    return max_rounds or default_rounds, early_stopping_rounds


def build_fit_result(
    booster: xgboost.Booster,
    params: dict[str, Any],
    used_early_stopping: bool,
    history: dict[str, Any],
    is_complete: np.ndarray,
    *,
    has_offset: bool,
) -> FitResult:
    """Convert `booster`, cut at its best round if `used_early_stopping`, and its loss `history`.

    `is_complete` marks the features for which training could not learn a default direction.
    `has_offset` states that training had a base margin, which XGBoost uses instead of base_score.
    """
    if used_early_stopping:
        booster = booster[: booster.best_iteration + 1]
    is_linear = params.get("booster") == "gblinear"
    gains = booster.get_score(importance_type="weight" if is_linear else "total_gain")
    importances = [
        np.abs(gains.get(f"f{index}", 0)).sum() for index in range(booster.num_features())
    ]
    curves = {
        f"{eval_set}_{metric}": curve
        for eval_set, metric_curves in history.items()
        for metric, curve in metric_curves.items()
    }
    document = json.loads(booster.save_raw("json"))
    balance_default_directions(document, is_complete)
    predictor = XGBoostPredictor.from_document(document)
    return FitResult(
        predictor.with_base_margin(0) if has_offset else predictor,
        params | {"num_boost_round": booster.num_boosted_rounds()},
        np.array(importances),
        curves,
        skipped_validation_rows=used_early_stopping,
    )


def can_stop_early(validation_targets: np.ndarray) -> bool:
    """Return false if `validation_targets` are too few or constant: stopping would be random."""
    return bool(len(validation_targets) >= _MIN_VALIDATION_ROWS and np.ptp(validation_targets) > 0)


class _LossReporter(xgboost.callback.TrainingCallback):
    def __init__(self, on_iteration: IterationCallback) -> None:
        self._on_iteration = on_iteration

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        losses = next(iter(evals_log[VALIDATION_CURVE].values()))
        self._on_iteration(epoch, losses[-1])
        return False


def _build_matrix(
    problem: TrainingProblem,
    mask: np.ndarray,
    params: dict[str, Any],
    train_matrix: xgboost.DMatrix | None = None,
) -> xgboost.DMatrix:
    """Build the matrix of the rows in `mask`. A validation matrix takes `train_matrix`'s bins."""
    weights = problem.data.weights
    positive_weight = problem.settings.positive_weight
    if train_matrix is not None and positive_weight != 1:
        # XGBoost's metrics ignore scale_pos_weight, and would report overfitting as progress.
        class_weights = np.where(problem.targets == 1, positive_weight, 1)
        weights = class_weights if weights is None else class_weights * weights
    base_margins = read_offsets(problem.data.table, problem.settings.offset)
    # Feature names are not passed: XGBoost forbids some characters, and the model stores them.
    feature_types = get_feature_types(problem.features)

    def iter_blocks(block_rows: int) -> Iterator[dict[str, Any]]:
        for offset in range(0, len(mask), block_rows):
            rows = slice(offset, offset + block_rows)
            block_mask = mask[rows]
            if block_mask.any():
                yield {
                    "data": _encode_block(problem, offset, block_mask),
                    "label": problem.targets[rows][block_mask],
                    "weight": None if weights is None else weights[rows][block_mask],
                    "base_margin": None if base_margins is None else base_margins[rows][block_mask],
                    "feature_types": feature_types,
                }

    if params.get("booster") == "gblinear" or params.get("tree_method") in ("exact", "approx"):
        return xgboost.DMatrix(**next(iter_blocks(len(mask))), enable_categorical=True)
    block_rows = max(_MIN_BLOCK_ROWS, _BLOCK_VALUES // len(feature_types))
    return xgboost.QuantileDMatrix(
        _BlockIterator(lambda: iter_blocks(block_rows)),
        ref=train_matrix,
        max_bin=params.get("max_bin"),
        nthread=params.get("nthread"),
        enable_categorical=True,
    )


def _count_missing_values(problem: TrainingProblem, mask: np.ndarray) -> np.ndarray:
    values = np.empty(len(mask), np.float32)
    counts = []
    for feature in problem.features:
        feature.encode(problem.data.table[feature.name], values)
        counts.append(np.count_nonzero(np.isnan(values) & mask))
    return np.array(counts)


def _encode_block(problem: TrainingProblem, offset: int, mask: np.ndarray) -> np.ndarray:
    table = problem.data.table.slice(offset, len(mask))
    row_indices = np.flatnonzero(mask)
    values = np.empty((len(row_indices), len(problem.features)), np.float32, order="F")
    column = np.empty(len(mask), np.float32)
    for feature_index, feature in enumerate(problem.features):
        feature.encode(table[feature.name], column)
        values[:, feature_index] = clip_to_finite(column[row_indices])
    return values


class _BlockIterator(xgboost.DataIter):
    """Passes XGBoost one block at a time, so that no float copy of the whole table exists."""

    def __init__(self, iter_blocks: Callable[[], Iterator[dict[str, Any]]]) -> None:
        super().__init__()
        self._iter_blocks = iter_blocks
        self._blocks = iter_blocks()

    def reset(self) -> None:
        self._blocks = self._iter_blocks()

    def next(self, input_data: Callable[..., None]) -> bool:
        block = next(self._blocks, None)
        if block is not None:
            input_data(**block)
        return block is not None
