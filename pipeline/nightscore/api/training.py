"""Trains a model on an in-memory table, with no project and no registry."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa

from nightscore.api.models import TrainedModel
from nightscore.config.parsing import validate_settings
from nightscore.config.training import TrainingSettings
from nightscore.dataset.batches import LabeledBatch, concat_labeled_batches
from nightscore.errors import DataError, SettingsError, summarize_error
from nightscore.model.columns import resolve_column_names
from nightscore.model.inputs import convert_series
from nightscore.model.population import Population
from nightscore.model.predicates import parse_predicate
from nightscore.training.algorithms.interface import ALGORITHMS
from nightscore.training.features import select_feature_columns
from nightscore.training.fit import fit_and_evaluate
from nightscore.training.preparation import build_problem

_FILE_SETTINGS = {"data", "labels", "staging", "read", "window", "label_delay", "engine"}
_DATASET_NAME = "the frame"


def train(
    frame: Any,
    label: str,
    *,
    algorithm: str = "xgboost",
    keys: str | Sequence[str] = (),
    **settings: Any,
) -> TrainedModel:
    """Train `algorithm` to predict the column `label` of `frame`, a DataFrame or an Arrow table.

    `keys` names the columns that identify a row, which are not features. `settings` are those of a
    model file.
    """
    if file_settings := _FILE_SETTINGS & settings.keys():
        raise SettingsError(f"{min(file_settings)} applies only to data in files. Remove it.")
    raw_settings = {"algorithm": algorithm, "data": _DATASET_NAME, "label": label} | settings
    validated = validate_settings(TrainingSettings, raw_settings, "nightscore.train")
    keys = [keys] if isinstance(keys, str) else list(keys)
    table = _to_table(frame, validated, keys)
    feature_columns, notes = select_feature_columns(
        table.schema, validated, keys, ALGORITHMS[validated.algorithm].accepts_vectors
    )
    population = None
    if validated.where is not None:
        population = Population.from_schema(validated.where, table.schema)
        table = table.filter(population.compute_mask(table))
    columns = list(
        dict.fromkeys(
            [*feature_columns, *keys, *validated.target_columns, *validated.offset_columns]
        )
    )
    table = table.select(resolve_column_names(columns, table.column_names)).rename_columns(columns)
    batches = [LabeledBatch.from_table(table, label, validated.weight)]
    data = concat_labeled_batches(batches, label, validated.weight, _DATASET_NAME)
    result = fit_and_evaluate(build_problem(data, validated, feature_columns, keys, notes))
    for note in result.notes:
        warnings.warn(note, stacklevel=2)
    evaluation = result.evaluation
    report = {"metrics": evaluation.metrics, "tables": evaluation.tables, "notes": result.notes}
    return TrainedModel.from_model(replace(result.model, population=population), report)


def _to_table(frame: Any, settings: TrainingSettings, keys: list[str]) -> pa.Table:
    if not isinstance(frame, pd.DataFrame):
        if hasattr(frame, "__arrow_c_stream__") and not isinstance(frame, pd.Series):
            return pa.table(frame)
        raise DataError(
            f"Cannot train on a {type(frame).__name__}. Pass a pandas DataFrame or an Arrow table."
        )
    names = [str(name) for name in frame.columns]
    excluded = set(resolve_column_names(settings.exclude, names))
    excluded -= set(resolve_column_names(keys, names))
    if settings.where is not None:
        excluded -= set(resolve_column_names(parse_predicate(settings.where), names))
    columns = []
    for name, (_, values) in zip(names, frame.items(), strict=True):
        try:
            columns.append(pa.nulls(len(frame)) if name in excluded else convert_series(values))
        except (pa.ArrowException, OverflowError) as error:
            raise DataError(
                f"Column {name!r} mixes types ({summarize_error(error)}). "
                "Convert it to one type, or exclude it."
            ) from error
    return pa.table(columns, names=names)
