"""Splits a model's margins into what each input column adds: SHAP values, or linear terms."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from nightscore.errors import ModelError, summarize_error
from nightscore.model.booster import XGBoostPredictor, to_dmatrix
from nightscore.model.features import Feature
from nightscore.model.inputs import Batch, ColumnBatch, EncodedBatch, MatrixBatch, read_columns
from nightscore.model.kernels.bit_planes import BLOCK_ROWS
from nightscore.model.kernels.columns import add_level_term, add_number_term, add_sparse_term
from nightscore.model.kernels.memory import get_scratch
from nightscore.model.kernels.plan import pad_row_count
from nightscore.model.kernels.shap_plan import ShapPlan
from nightscore.model.linear import LinearPredictor, get_coefficient_slices
from nightscore.model.predictor import EvaluatorKey
from nightscore.model.scorer import get_thread_count

if TYPE_CHECKING:
    from nightscore.model.model import Model

_MAX_CHUNK_VALUES = 1 << 20
_MAX_CHUNK_BLOCKS = 16

type Inputs = Sequence[tuple[Feature, int]]  # each feature, and the index of its column in a batch
type _Rows = Batch | EncodedBatch


class _Terms(Protocol):
    """The contributions of one kind of predictor, for each feature in `feature_indices`."""

    feature_indices: np.ndarray

    @property
    def biases(self) -> np.ndarray:
        """(outputs,): the part of each margin that is the same for every row."""

    def compute_terms(self, batch: _Rows, inputs: Inputs, output_index: int) -> np.ndarray:
        """Return a new array of (inputs, rows). `inputs` are those of `feature_indices`."""


class Explainer:
    """Explains `model`. It can be pickled, and shared among threads.

    Attributes:
        columns: The model's distinct input columns, which a batch must have in this order.
        used_names: The `columns` that can contribute, in the same order.
        chunk_rows: The row count up to which `compute_contributions` needs little memory.
    """

    def __init__(self, model: Model) -> None:
        predictor = model.predictor
        self.columns = model.feature_names
        self._output_count = predictor.n_outputs
        self._terms = _TERMS[predictor.evaluator_key](predictor, model.features)
        column_indices = {name: index for index, name in enumerate(self.columns)}
        features = [model.features[index] for index in self._terms.feature_indices]
        self._inputs = [(feature, column_indices[feature.name]) for feature in features]
        self._offset_inputs = [
            (Feature(name), column_indices[name]) for name in [model.offset] if name is not None
        ]
        term_columns = [index for _, index in self._inputs + self._offset_inputs]
        self._used_columns = np.unique(np.array(term_columns, np.int64))
        self.used_names = [self.columns[index] for index in self._used_columns]
        # The row of the result to which each term adds, or None if they correspond one to one.
        self._targets: np.ndarray | None = np.searchsorted(self._used_columns, term_columns)
        if term_columns == self._used_columns.tolist() and not self._offset_inputs:
            self._targets = None
        block_count = _MAX_CHUNK_VALUES // max(1, len(term_columns)) // BLOCK_ROWS
        self.chunk_rows = BLOCK_ROWS * min(max(1, block_count), _MAX_CHUNK_BLOCKS)

    def compute_contributions(self, batch: _Rows, output_index: int) -> np.ndarray:
        """Return what `used_names` add to margin `output_index`, as (used names, rows)."""
        terms = self._terms.compute_terms(batch, self._inputs, output_index)
        if self._targets is None:
            return terms
        offsets = np.empty((len(self._offset_inputs), len(batch)))
        if len(offsets):
            batch.encode(self._offset_inputs, offsets)
        contributions = np.zeros((len(self._used_columns), len(batch)))
        for target, term in zip(self._targets, [*terms, *offsets], strict=True):
            contributions[target] += term
        return contributions

    def explain(self, rows: Batch, threads: int | None) -> np.ndarray:
        """Return the result of `Model.explain` for `rows`, computed on up to `threads` threads."""
        if isinstance(rows, MatrixBatch) and self._targets is not None:
            rows = read_columns(rows.values, self.columns)  # a matrix cannot repeat a column
        row_count = len(rows)
        result = np.zeros((row_count, self._output_count, len(self.columns) + 1))
        result[:, :, -1] = self._terms.biases
        thread_count = min(threads or get_thread_count(), -(-row_count // BLOCK_ROWS))
        step = min(self.chunk_rows, pad_row_count(-(-row_count // max(1, thread_count))))
        uses_all_columns = len(self._used_columns) == len(self.columns)
        columns = slice(-1) if uses_all_columns else self._used_columns  # a slice copies faster

        def explain_chunk(start: int) -> None:
            batch = rows if step >= row_count else rows.slice(start, start + step)
            for output_index in range(self._output_count):
                output = result[start : start + step, output_index]
                output[:, columns] = self.compute_contributions(batch, output_index).T

        with ThreadPoolExecutor(max(1, thread_count)) as pool:
            starts = range(0, row_count, max(1, step))
            list((pool.map if thread_count > 1 else map)(explain_chunk, starts))
        return result if self._output_count > 1 else result[:, 0]


class _ForestTerms:
    """Exact path-dependent SHAP values, from the kernel."""

    def __init__(self, predictor: Any, _: Sequence[Feature]) -> None:
        forest = predictor.forest
        if forest.cover is None:
            raise ModelError(
                "The model was saved without the weights of its nodes, which SHAP values need. "
                "Save it again with the library that trained it."
            )
        self._plan = ShapPlan(forest, forest.cover)
        self._compares_float64 = forest.input_dtype == np.float64
        self.feature_indices = self._plan.used_features
        self.biases = self._plan.biases

    def compute_terms(self, batch: _Rows, inputs: Inputs, output_index: int) -> np.ndarray:
        dtype = np.float64 if self._compares_float64 else np.float32
        values = get_scratch("values", (len(inputs), pad_row_count(len(batch))), dtype)
        batch.encode(inputs, values)
        return self._plan.compute_values(values, len(batch), output_index)


class _XGBoostTerms:
    """Calls XGBoost for the models that the kernels do not support."""

    def __init__(self, predictor: XGBoostPredictor, _: Sequence[Feature]) -> None:
        self._booster = predictor.to_xgboost()
        self._booster.set_param("nthread", 1)
        self._output_count = predictor.n_outputs
        self.feature_indices = np.arange(predictor.n_features)
        self.biases = self._call_booster(np.full((predictor.n_features, 1), np.nan))[0, :, -1]

    def compute_terms(self, batch: _Rows, inputs: Inputs, output_index: int) -> np.ndarray:
        values = np.empty((len(inputs), len(batch)), np.float32)
        batch.encode(inputs, values)
        return np.ascontiguousarray(self._call_booster(values)[:, output_index, :-1].T)

    def _call_booster(self, values: np.ndarray) -> np.ndarray:
        import xgboost

        matrix = to_dmatrix(values.astype(np.float32, copy=False))
        try:
            terms = self._booster.predict(matrix, pred_contribs=True, validate_features=False)
        except xgboost.core.XGBoostError as error:
            raise ModelError(
                f"XGBoost gives no contributions for this model ({summarize_error(error)}). "
                "Score it without reasons."
            ) from error
        return terms.reshape(values.shape[1], self._output_count, -1)


class _LinearTerms:
    """Terms relative to a row of missing values, so a number counts from its imputed value."""

    def __init__(self, predictor: LinearPredictor, features: Sequence[Feature]) -> None:
        features = features[: predictor.n_features]
        self._coefficients = [
            predictor.coefficients[:, entries].copy()
            for entries in get_coefficient_slices(features)
        ]
        self._fills = predictor.fills
        self._origins = np.zeros((len(features), predictor.n_outputs))
        for index, feature in enumerate(features):
            if feature.is_number:
                origin = np.nan_to_num(self._fills[index])
                self._origins[index] = self._coefficients[index][:, 0] * origin
        self.feature_indices = np.arange(len(features))
        self.biases = predictor.intercepts + self._origins.sum(axis=0)

    def compute_terms(self, batch: _Rows, inputs: Inputs, output_index: int) -> np.ndarray:
        terms = np.repeat(0 - self._origins[:, output_index, None], len(batch), axis=1)
        values = np.empty((1, len(batch)))
        for index, (feature, column_index) in enumerate(inputs):
            weights = self._coefficients[index][output_index]
            if feature.size and isinstance(batch, ColumnBatch):
                vectors, _ = feature.read_vectors(batch.arrays[column_index])
                add_sparse_term(*vectors, weights, terms[index])
                continue
            batch.encode(inputs[index : index + 1], values)
            if feature.is_number:
                add_number_term(values[0], self._fills[index], weights[0], terms[index])
            else:
                add_level_term(values[0], weights, terms[index])
        return terms


_TERMS: dict[EvaluatorKey, Callable[[Any, Sequence[Feature]], _Terms]] = {
    "forest": _ForestTerms,
    "xgboost": _XGBoostTerms,
    "linear": _LinearTerms,
}
