"""Evaluators compute the margins of several models of one kind, encoding each feature once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nightscore.model.booster import XGBoostPredictor, to_dmatrix
from nightscore.model.features import Feature
from nightscore.model.inputs import Batch, ColumnBatch
from nightscore.model.kernels.columns import add_level_term, add_number_term, add_sparse_term
from nightscore.model.kernels.memory import get_scratch
from nightscore.model.kernels.plan import KernelPlan, pad_row_count
from nightscore.model.linear import LinearPredictor, get_coefficient_slices
from nightscore.model.predictor import EvaluatorKey
from nightscore.model.trees import TreePredictor
from nightscore.model.vectors import make_read_only

type Margins = list[np.ndarray]  # (outputs, rows) for each model
type Offsets = Mapping[int, np.ndarray]  # (rows,) to add to the initial margin, by model index
# Receives a feature's index in `Scorer.features`, its encoded values and its unseen-level count.
type FeatureCallback = Callable[[int, np.ndarray, int], None]

# Encoded values are passed to the kernels in parts of this size, which stay in the L2 cache.
_PART_VALUES = 1 << 15


class Evaluator[P](ABC):
    """The base class. An input is a distinct feature of the models, and a slot is its index."""

    def __init__(
        self,
        predictors: Sequence[P],
        feature_lists: Sequence[Sequence[Feature]],
        column_indices: Mapping[str, int],
    ) -> None:
        """`feature_lists` has the features of each of `predictors`.

        `column_indices` maps a feature's name to its column in a batch.
        """
        slots: dict[Feature, int] = {}
        self.model_slots = [
            np.array([slots.setdefault(feature, len(slots)) for feature in features])
            for features in feature_lists
        ]
        self.inputs = [(feature, column_indices[feature.name]) for feature in slots]
        # By slot: the index to pass to the callback, or None if another evaluator reports it.
        self.reported_indices: list[int | None] = []
        self._prepare(predictors, feature_lists)

    @abstractmethod
    def _prepare(
        self, predictors: Sequence[P], feature_lists: Sequence[Sequence[Feature]]
    ) -> None: ...

    @abstractmethod
    def compute_margins(
        self, batch: Batch, offsets: Offsets, on_feature: FeatureCallback | None
    ) -> Margins:
        """Return each model's margins for `batch` and `offsets`. Report inputs to `on_feature`."""

    def get_bytes_per_row(self, batch: Batch) -> int:
        """Return the working memory that `compute_margins` needs for each row of `batch`."""
        return np.dtype(np.float32).itemsize * len(self.inputs)

    def _report_input(
        self,
        on_feature: FeatureCallback | None,
        batch: Batch,
        slot: int,
        values: np.ndarray,
        unseen_count: int,
    ) -> None:
        if on_feature and (feature_index := self.reported_indices[slot]) is not None:
            feature, column_index = self.inputs[slot]
            if feature.steps and isinstance(batch, ColumnBatch):
                values, _ = batch.read_raw_values(feature, column_index)
            on_feature(feature_index, make_read_only(values), unseen_count)

    def _encode_inputs(
        self, batch: Batch, on_feature: FeatureCallback | None, slots: range, dtype: type
    ) -> np.ndarray:
        """Return (slots, rows padded to blocks) of `dtype`, valid until the thread's next call."""
        row_count = len(batch)
        values = get_scratch("values", (len(slots), pad_row_count(row_count)), dtype)
        unseen_counts = batch.encode(self.inputs[slots.start : slots.stop], values)
        if on_feature:
            for slot, row, unseen_count in zip(slots, values, unseen_counts, strict=True):
                self._report_input(on_feature, batch, slot, row[:row_count], unseen_count)
        return values


class ForestEvaluator(Evaluator[XGBoostPredictor | TreePredictor]):
    """Scores trees with the kernels. Holds only arrays, and not the predictors."""

    def _prepare(
        self,
        predictors: Sequence[XGBoostPredictor | TreePredictor],
        feature_lists: Sequence[Sequence[Feature]],
    ) -> None:
        forests = [predictor.forest for predictor in predictors if predictor.forest is not None]
        self.plan = KernelPlan(forests, self.model_slots)
        self._needs_encoding = [feature != Feature(feature.name) for feature, _ in self.inputs]

    def compute_margins(
        self, batch: Batch, offsets: Offsets, on_feature: FeatureCallback | None
    ) -> Margins:
        return self.plan.compute_margins(self._encode_parts(batch, on_feature), len(batch), offsets)

    def get_bytes_per_row(self, batch: Batch) -> int:
        if isinstance(batch, ColumnBatch):
            return self.plan.bytes_per_row
        return self.plan.bytes_per_row + self.plan.input_dtype.itemsize * len(self.inputs)

    def _encode_parts(
        self, batch: Batch, on_feature: FeatureCallback | None
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the first slot and the encoded values of consecutive ranges of inputs."""
        slots = range(len(self.inputs))
        step = len(slots)  # a row-major matrix is transposed in one pass
        if isinstance(batch, ColumnBatch):
            step = max(1, _PART_VALUES // max(1, pad_row_count(len(batch))))
        compares_float64 = self.plan.input_dtype == np.float64
        for start in slots[::step]:
            inputs = self.inputs[start : start + step]
            dtype = (
                np.float64 if compares_float64 and not batch.fits_float32(inputs) else np.float32
            )
            # Ranking a long column in place overlaps the memory reads with the computation.
            if step == 1 and not self._needs_encoding[start] and isinstance(batch, ColumnBatch):
                view = batch.view_column(inputs[0][1], dtype)
                if view is not None:
                    yield start, view[None]
                    self._report_input(on_feature, batch, start, view, 0)
                    continue
            yield start, self._encode_inputs(batch, on_feature, slots[start : start + step], dtype)


class XGBoostEvaluator(Evaluator[XGBoostPredictor]):
    """Calls XGBoost for the models that the kernels do not support."""

    def _prepare(
        self, predictors: Sequence[XGBoostPredictor], feature_lists: Sequence[Sequence[Feature]]
    ) -> None:
        self.predictors = predictors

    @cached_property
    def boosters(self) -> list[Any]:
        boosters = [predictor.to_xgboost() for predictor in self.predictors]
        for booster in boosters:
            booster.set_param("nthread", 1)
        return boosters

    def compute_margins(
        self, batch: Batch, offsets: Offsets, on_feature: FeatureCallback | None
    ) -> Margins:
        values = self._encode_inputs(batch, on_feature, range(len(self.inputs)), np.float32)
        row_count = len(batch)
        model_margins = []
        for index, predictor in enumerate(self.predictors):
            margins = np.empty(0, np.float32)
            if row_count:
                # gblinear does not support inplace_predict.
                slots = self.model_slots[index][: predictor.n_features]
                matrix = to_dmatrix(values[slots, :row_count])
                booster = self.boosters[index]
                margins = booster.predict(matrix, output_margin=True, validate_features=False)
            if index in offsets:
                margins += offsets[index]
            model_margins.append(margins.reshape(row_count, predictor.n_outputs).T)
        return model_margins


class _LinearTerm(NamedTuple):
    model_index: int
    imputed_value: float
    coefficients: np.ndarray  # (outputs, the input's entries)


class LinearEvaluator(Evaluator[LinearPredictor]):
    """Adds one input's terms at a time, in float64."""

    def _prepare(
        self, predictors: Sequence[LinearPredictor], feature_lists: Sequence[Sequence[Feature]]
    ) -> None:
        self.intercepts = [predictor.intercepts for predictor in predictors]
        # Inputs are added in name order, so that a model's sum does not depend on the other models.
        slots = sorted(range(len(self.inputs)), key=lambda slot: self.inputs[slot][0].name)
        self.terms: dict[int, list[_LinearTerm]] = {slot: [] for slot in slots}
        for model_index, predictor in enumerate(predictors):
            slices = get_coefficient_slices(feature_lists[model_index])
            # An offset column has a slot, and no imputed value.
            for slot, imputed_value, entries in zip(
                self.model_slots[model_index], predictor.fills, slices, strict=False
            ):
                coefficients = predictor.coefficients[:, entries].copy()
                self.terms[slot].append(_LinearTerm(model_index, imputed_value, coefficients))

    def compute_margins(
        self, batch: Batch, offsets: Offsets, on_feature: FeatureCallback | None
    ) -> Margins:
        row_count = len(batch)
        model_margins = [np.repeat(start[:, None], row_count, axis=1) for start in self.intercepts]
        for model_index, offset in offsets.items():
            model_margins[model_index] += offset
        values = np.empty((1, row_count))
        for slot, terms in self.terms.items():
            feature, column_index = self.inputs[slot]
            if feature.size and isinstance(batch, ColumnBatch):
                vectors, oversized_count = feature.read_vectors(batch.arrays[column_index])
                if on_feature:
                    self._report_input(on_feature, batch, slot, vectors.lengths, oversized_count)
            else:
                [unseen_count] = batch.encode(self.inputs[slot : slot + 1], values)
                self._report_input(on_feature, batch, slot, values[0], unseen_count)
            is_number = feature.is_number
            for model_index, imputed_value, coefficients in terms:
                for weights, margins in zip(coefficients, model_margins[model_index], strict=True):
                    if is_number:
                        add_number_term(values[0], imputed_value, weights[0], margins)
                    elif feature.size:
                        add_sparse_term(*vectors, weights, margins)
                    else:
                        add_level_term(values[0], weights, margins)
        return model_margins


EVALUATORS: dict[EvaluatorKey, type[Evaluator[Any]]] = {
    "forest": ForestEvaluator,
    "xgboost": XGBoostEvaluator,
    "linear": LinearEvaluator,
}
