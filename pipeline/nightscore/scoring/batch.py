"""The batch function of both routes: input columns in, keys and scores out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nightscore.errors import DataError, SettingsError
from nightscore.model.baseline import Baseline
from nightscore.model.columns import find_columns
from nightscore.model.evaluators import FeatureCallback
from nightscore.model.features import is_text
from nightscore.model.model import Model
from nightscore.model.population import Population
from nightscore.model.scorer import Scorer, apply_link
from nightscore.model.vectors import build_arrow_array, to_arrow_array
from nightscore.scoring.members import BatchMembers
from nightscore.scoring.reasons import ReasonBuilder
from nightscore.scoring.statistics import ScanStatistics
from nightscore.tables.keys import cast_key, get_output_key_type


@dataclass(frozen=True)
class NamedModel:
    """A model, the `name` of its score column, and the `source` that it was loaded from."""

    name: str
    model: Model
    source: str
    version: int | None = None
    baseline: Baseline | None = None
    is_shadow: bool = False  # compared with the model of the same name; has no output column
    reason_count: int = 0


class BatchScorer:
    """Scores record batches with all `models`, and copies the `keys` columns to the output."""

    def __init__(self, models: Sequence[NamedModel], keys: Sequence[str]) -> None:
        if not models:
            raise SettingsError("No model was given. Name at least one.")
        self.keys = list(keys)
        self._scorer = Scorer([named.model for named in models])
        self.features = self._scorer.features
        self.batch_rows = self._scorer.batch_rows
        self.populations = [named.model.population for named in models]
        input_names = (name for named in models for name in named.model.input_names)
        self.columns = list(dict.fromkeys([*self.keys, *self._scorer.columns, *input_names]))
        self._outputs = {
            model_index: _ModelOutput.from_model(named)
            for model_index, named in enumerate(models)
            if not named.is_shadow
        }
        self.score_fields = [field for output in self._outputs.values() for field in output.fields]
        self.required_columns = {
            name for output in self._outputs.values() for name in output.required_columns
        }
        check_unique_names([*keys, *(field.name for field in self.score_fields)])

    def check_schema(self, schema: pa.Schema) -> None:
        """Raise if the input's `schema` lacks a column, or has one of an unusable type."""
        for population in filter(None, self.populations):
            population.check_schema(schema)
        indices = find_columns(self.columns, schema.names)
        column_types = {
            name: schema.field(index).type
            for name, index in zip(self.columns, indices, strict=True)
        }
        for feature in self.features:
            data_type = column_types[feature.name]
            if feature.name in self.keys and is_text(data_type) and not feature.is_text:
                raise DataError(
                    f"{feature.name!r} is a key, which is text in this input, but a model reads it "
                    "as a number. Use a copy of the column as the key, or store it in Parquet."
                )
            feature.check_type(data_type)

    def get_output_schema(self, input_schema: pa.Schema) -> pa.Schema:
        """Return the keys, with their types in `input_schema`, followed by the score columns."""
        keys = [input_schema.field(index) for index in find_columns(self.keys, input_schema.names)]
        key_fields = [pa.field(key.name, get_output_key_type(key.type)) for key in keys]
        return pa.schema([*key_fields, *self.score_fields])

    def score(
        self,
        batch: pa.RecordBatch,
        output_schema: pa.Schema,
        statistics: ScanStatistics | None = None,
        on_feature: FeatureCallback | None = None,
    ) -> pa.RecordBatch:
        """Score `batch`, which contains `self.columns`, into a batch with `output_schema`.

        If `statistics` is given, it is updated, and NaN scores are left for the checks to judge.
        Otherwise a NaN score raises, and `on_feature` is as in `Scorer.margins`.
        """
        members = BatchMembers(batch, self.populations)
        if statistics:
            statistics.begin_batch(members, len(batch))
            on_feature = partial(statistics.update_feature, members)
        margins = self._scorer.margins(batch, on_feature)
        all_scores = map(apply_link, margins, self._scorer.links, strict=True)
        scores = list(map(members.mask_scores, all_scores, self.populations, strict=True))
        columns = [
            cast_key(batch.column(index), output_schema.field(index))
            for index in range(len(self.keys))
        ]
        if statistics:
            statistics.update_rows(dict(zip(self.keys, columns, strict=True)), scores, members)
        for model_index, output in self._outputs.items():
            population = output.population
            model_scores = scores[model_index]
            if not statistics and np.isnan(members.select_values(model_scores, population)).any():
                raise DataError(format_nan_score_error(output.name))
            columns += output.build_columns(batch, model_scores, members.get_validity(population))
        return pa.RecordBatch.from_arrays(columns, schema=output_schema)


def check_unique_names(column_names: Sequence[str]) -> None:
    """Raise if two of the output's `column_names` are equal, ignoring case."""
    for name, count in Counter(map(str.lower, column_names)).items():
        if count > 1:
            raise SettingsError(
                f"Two output columns would be called {name!r}. Rename a model or a key."
            )


def get_proba_column(model_name: str) -> str:
    """Return the name of the class probability column of the multiclass model `model_name`."""
    return f"{model_name}_proba"


def format_nan_score_error(model_name: str) -> str:
    """Return the message for NaN scores from the model `model_name`."""
    return (
        f"{model_name} gives no score for a row with a missing number, because it was saved "
        "without imputation. Impute its features in the input, or train it with nightscore."
    )


@dataclass(frozen=True)
class _ModelOutput:
    """The output columns of one model."""

    name: str
    population: Population | None
    version: int | None
    threshold: float | None
    labels: pa.Array | None  # the classes, if the model is multiclass or has a threshold
    is_multiclass: bool
    reasons: ReasonBuilder | None

    @classmethod
    def from_model(cls, named: NamedModel) -> Self:
        model = named.model
        is_multiclass = model.task == "multiclass"
        has_labels = is_multiclass or model.threshold is not None
        labels = build_arrow_array(model.classes) if has_labels else None
        reasons = None
        if named.reason_count:
            reasons = ReasonBuilder(model, named.reason_count, f"{named.name}_")
        settings = (model.population, named.version, model.threshold)
        return cls(named.name, *settings, labels, is_multiclass, reasons)

    @property
    def fields(self) -> list[pa.Field]:
        # Scores are always float64, so a table keeps its schema when a model changes algorithm.
        types = {self.name: pa.float64()}
        if self.labels is not None and self.is_multiclass:
            types[self.name] = self.labels.type
            types[get_proba_column(self.name)] = pa.list_(pa.float64())
        elif self.labels is not None:
            types[f"{self.name}_label"] = self.labels.type
        if self.version is not None:
            types[f"{self.name}_version"] = pa.int32()
        fields = [pa.field(name, data_type) for name, data_type in types.items()]
        return fields + (self.reasons.fields if self.reasons else [])

    @property
    def required_columns(self) -> list[str]:
        """The columns that never contain null, and so need no validity data in Parquet."""
        names = [] if self.is_multiclass or self.population else [self.name]
        return names if self.version is None else [*names, f"{self.name}_version"]

    def build_columns(
        self, batch: pa.RecordBatch, scores: np.ndarray, validity: pa.Buffer | None
    ) -> list[pa.Array]:
        """`validity` marks the members of the population. The other rows' `scores` are NaN."""
        values = to_arrow_array(scores.ravel())
        columns = [values if self.is_multiclass else _set_validity(values, validity)]
        if self.labels is not None and self.is_multiclass:
            offsets = np.arange(0, scores.size + 1, len(self.labels), dtype=np.int32)
            labels = _select_labels(self.labels, scores.argmax(axis=1), scores[:, 0])
            probabilities = pa.ListArray.from_arrays(to_arrow_array(offsets), values)
            if validity:  # Parquet's writer needs a null list to be empty
                is_member = pa.Array.from_buffers(pa.bool_(), len(scores), [None, validity])
                probabilities = pc.if_else(is_member, probabilities, pa.nulls(len(scores)))
            columns = [labels, probabilities]
        elif self.labels is not None:
            is_positive = scores >= self.threshold
            columns.append(_select_labels(self.labels, is_positive.view(np.int8), scores))
        if self.version is not None:
            columns.append(to_arrow_array(np.full(len(scores), self.version, np.int32)))
        if self.reasons:
            by_output = scores.reshape(len(scores), *scores.shape[1:] or [1])
            output_indices = np.where(np.isnan(by_output[:, 0]), -1, by_output.argmax(axis=1))
            columns += self.reasons.build_columns(batch, output_indices)
        return columns


def _set_validity(values: pa.Array, validity: pa.Buffer | None) -> pa.Array:
    return pa.Array.from_buffers(values.type, len(values), [validity, values.buffers()[1]])


def _select_labels(labels: pa.Array, class_indices: np.ndarray, scores: np.ndarray) -> pa.Array:
    """Return `labels` at `class_indices`, with null where `scores` is NaN."""
    selected = labels.take(to_arrow_array(class_indices))
    if np.isnan(scores).any():
        return pc.if_else(pc.is_nan(to_arrow_array(scores.copy())), pa.nulls(len(scores)), selected)
    return selected
