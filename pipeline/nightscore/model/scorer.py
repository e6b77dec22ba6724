"""Scores several models on the same rows, encoding and ranking each column once for all."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from nightscore.model.evaluators import EVALUATORS, Evaluator, FeatureCallback, Margins, Offsets
from nightscore.model.features import Feature
from nightscore.model.inputs import Batch, check_matrix_is_unambiguous, read_input
from nightscore.model.kernels.bit_planes import BLOCK_ROWS
from nightscore.model.kernels.plan import pad_row_count
from nightscore.model.predictor import EvaluatorKey, Link

if TYPE_CHECKING:
    from nightscore.model.model import Model

# A batch's encoded values should fit in the CPU cache, but the batch must be long enough that
# Python's and Arrow's overhead for each column is small compared with the kernel's time.
_TARGET_BATCH_VALUES = 1 << 22
_MAX_BATCH_VALUES = 1 << 24
_MAX_WORKING_BYTES = 1 << 25
_MIN_BATCH_ROWS = 32 * BLOCK_ROWS
_MAX_BATCH_ROWS = 256 * BLOCK_ROWS
_MIN_ROWS_PER_THREAD = 16 * BLOCK_ROWS


class Scorer:
    """Scores `models` together. Thread-safe, and cheap to pickle for Spark's workers."""

    def __init__(self, models: Sequence[Model]) -> None:
        all_features = (feature for model in models for feature in model.features)
        self.features = list(dict.fromkeys(all_features))
        self.columns = list(dict.fromkeys(feature.name for feature in self.features))
        self.links = [(model.predictor.link, model.predictor.link_scale) for model in models]
        self.batch_rows = _choose_batch_rows(len(self.features))
        self._has_plain_numbers = all(feature == Feature(feature.name) for feature in self.features)
        self._tree_categories = [
            feature
            for model in models
            if model.predictor.evaluator_key != "linear"
            for feature in model.features
            if feature.levels
        ]
        self._offset_inputs = {
            index: (Feature(model.offset), self.columns.index(model.offset))
            for index, model in enumerate(models)
            if model.offset is not None
        }
        self._evaluators = _create_evaluators(models, self.columns)
        # A feature that two evaluators encode is reported to the callback by the first only.
        unreported = {feature: index for index, feature in enumerate(self.features)}
        for evaluator, _ in self._evaluators:
            evaluator.reported_indices = [
                unreported.pop(feature, None) for feature, _ in evaluator.inputs
            ]

    def margins(self, table: Any, on_feature: FeatureCallback | None = None) -> Margins:
        """Return each model's margins for `table`, computed as one batch on the calling thread.

        `on_feature` is called once for each of `features`, with its encoded values.
        """
        return self._compute_margins(self.read_input(table), on_feature)

    def predict(
        self,
        table: Any,
        *,
        threads: int | None = None,
        margins: bool = False,
        on_feature: FeatureCallback | None = None,
    ) -> list[np.ndarray]:
        """Return each model's scores, or with `margins` its margins, for a `table` of any size.

        `threads` and the shapes of the results are as in `Model.predict`. `on_feature` is as in
        `margins`, and is called for each batch, from any thread.
        """
        rows = self.read_input(table)
        row_count = len(rows)

        def score_batch(batch: Batch) -> list[np.ndarray]:
            model_margins = self._compute_margins(batch, on_feature)
            return [
                _transpose_to_rows(values) if margins else apply_link(values, link)
                for values, link in zip(model_margins, self.links, strict=True)
            ]

        if row_count <= BLOCK_ROWS:
            return score_batch(rows)
        # A slice of `table` costs no memory, so these batches can be longer than `batch_rows`.
        bytes_per_row = sum(evaluator.get_bytes_per_row(rows) for evaluator, _ in self._evaluators)
        max_rows = min(_MAX_WORKING_BYTES // bytes_per_row, _MAX_BATCH_ROWS)
        max_rows = max(1, max_rows // BLOCK_ROWS) * BLOCK_ROWS
        if row_count <= min(max_rows, 2 * _MIN_ROWS_PER_THREAD):
            return score_batch(rows)
        thread_count = min(threads or get_thread_count(), -(-row_count // _MIN_ROWS_PER_THREAD))
        batch_count = thread_count * -(-row_count // (thread_count * max_rows))
        step = pad_row_count(-(-row_count // batch_count))
        batches = (rows.slice(start, start + step) for start in range(0, row_count, step))
        with ThreadPoolExecutor(thread_count) as pool:
            results = list((pool.map if thread_count > 1 else map)(score_batch, batches))
        return [np.concatenate(model_results) for model_results in zip(*results, strict=True)]

    def read_input(self, table: Any) -> Batch:
        """Return the `columns` of `table`, which is any input that `Model.predict` accepts."""
        batch = read_input(table, self.columns, plain_numbers=self._has_plain_numbers)
        if self._tree_categories and isinstance(table, np.ndarray):
            check_matrix_is_unambiguous(table, self._tree_categories)
        return batch

    def _read_offsets(self, batch: Batch, model_indices: list[int]) -> Offsets:
        offsets = {}
        for position, model_index in enumerate(model_indices):
            if model_index in self._offset_inputs:
                values = np.empty((1, len(batch)))
                batch.encode([self._offset_inputs[model_index]], values)
                offsets[position] = values[0]
        return offsets

    def _compute_margins(self, batch: Batch, on_feature: FeatureCallback | None) -> Margins:
        margins: dict[int, np.ndarray] = {}
        for evaluator, model_indices in self._evaluators:
            offsets = self._read_offsets(batch, model_indices) if self._offset_inputs else {}
            results = evaluator.compute_margins(batch, offsets, on_feature)
            margins.update(zip(model_indices, results, strict=True))
        return [margins[index] for index in range(len(margins))]


def get_thread_count() -> int:
    """Return OMP_NUM_THREADS if it is a positive integer, and else the number of usable cores."""
    setting = os.environ.get("OMP_NUM_THREADS", "")
    if setting.isdecimal() and int(setting):
        return int(setting)
    return os.process_cpu_count() or 1


def apply_link(margins: np.ndarray, link: tuple[Link, float]) -> np.ndarray:
    """Convert `margins`, (outputs, rows), to float64 scores, (rows,) or (rows, outputs).

    `link` is a predictor's `link` and `link_scale`.
    """
    name, scale = link
    values = margins.astype(np.float64)
    if scale != 1:
        values *= scale
    with np.errstate(over="ignore"):
        return _transpose_to_rows(_LINK_FUNCTIONS[name](values))


def _choose_batch_rows(feature_count: int) -> int:
    row_count = min(max(_TARGET_BATCH_VALUES // feature_count, _MIN_BATCH_ROWS), _MAX_BATCH_ROWS)
    row_count = min(row_count, _MAX_BATCH_VALUES // feature_count)
    return max(1, row_count // BLOCK_ROWS) * BLOCK_ROWS


def _create_evaluators(
    models: Sequence[Model], columns: Sequence[str]
) -> list[tuple[Evaluator[Any], list[int]]]:
    """Return one evaluator for each kind of model, with the indices of its `models`."""
    column_indices = {name: index for index, name in enumerate(columns)}
    groups: dict[EvaluatorKey, list[int]] = {}
    for index, model in enumerate(models):
        groups.setdefault(model.predictor.evaluator_key, []).append(index)
    evaluators = []
    for key, indices in groups.items():
        predictors = [models[index].predictor for index in indices]
        feature_lists = [models[index].features for index in indices]
        evaluators.append((EVALUATORS[key](predictors, feature_lists, column_indices), indices))
    return evaluators


# The link functions overwrite their argument: allocation would cost more than the arithmetic.
def _apply_sigmoid(margins: np.ndarray) -> np.ndarray:
    np.exp(np.negative(margins, out=margins), out=margins)
    margins += 1
    return np.reciprocal(margins, out=margins)


def _apply_softmax(margins: np.ndarray) -> np.ndarray:
    margins -= margins.max(axis=0)
    np.exp(margins, out=margins)
    margins /= margins.sum(axis=0)
    return margins


_LINK_FUNCTIONS: dict[Link, Callable[[np.ndarray], np.ndarray]] = {
    "identity": lambda margins: margins,
    "sigmoid": _apply_sigmoid,
    "softmax": _apply_softmax,
    "exp": np.exp,
    "probability": lambda margins: margins.clip(0, 1, out=margins),  # a sum may round beyond 1
    "softplus": lambda margins: np.logaddexp(0, margins, out=margins),
    "signed_square": lambda margins: margins * np.abs(margins),
    "step": lambda margins: (margins > 0).astype(np.float64),
}


def _transpose_to_rows(values: np.ndarray) -> np.ndarray:
    return values[0] if len(values) == 1 else np.ascontiguousarray(values.T)
