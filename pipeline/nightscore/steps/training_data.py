"""Opens a model's labeled data, for training, the gate and `check`."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import date, timedelta

import numpy as np

from nightscore.config.project import Project
from nightscore.config.training import TrainingSettings
from nightscore.context import Context
from nightscore.dataset.batches import LabeledBatch
from nightscore.dataset.days import InputTable
from nightscore.dataset.label_sources import LabelSource, attach_labels
from nightscore.dataset.labeled import LabeledDataset
from nightscore.dataset.scope import TrainingScope
from nightscore.dataset.window import find_latest_day
from nightscore.errors import ModelError
from nightscore.execution.partitioned.mpi import get_communicator
from nightscore.model.features import Feature
from nightscore.model.model import Model
from nightscore.model.storage import load_model
from nightscore.model_refs import load_version
from nightscore.monitoring.screening import exclude_failed_days
from nightscore.registry.records import Provenance
from nightscore.registry.store import VALIDATION_MODEL_FILE, Registry, Version
from nightscore.tables.readers import get_column_types
from nightscore.tables.row_numbers import ROW_NUMBER
from nightscore.tables.staging import Staging
from nightscore.training.algorithms.interface import ALGORITHMS
from nightscore.training.preparation import (
    has_columns,
    load_problem,
    load_sample_problem,
    open_training_dataset,
)
from nightscore.training.problem import TrainingProblem


def get_default_run_date(project: Project, name: str) -> date:
    """Return the last complete day, or the latest before it on which model `name` has labels."""
    settings = project.get_model(name)
    last_complete_day = project.settings.schedule.get_last_complete_day()
    table = InputTable(project.resolve_table(settings.data), settings.read)
    labels = settings.labels
    if labels and labels.events:  # the snapshots continue until the run's own day
        return find_latest_day(table, last_complete_day) or last_complete_day
    if labels and labels.data:
        table = InputTable(project.resolve_table(labels.data), labels.read)
    label_delay = timedelta(settings.label_delay)
    latest_day = find_latest_day(table, last_complete_day - label_delay)
    return latest_day + label_delay if latest_day else last_complete_day


def open_data_table(context: Context, settings: TrainingSettings) -> InputTable:
    """Return the table `settings.data`, without reading it."""
    table = context.project.resolve_table(settings.data)
    return InputTable(table, settings.read, _open_staging(context, settings))


def open_label_source(context: Context, settings: TrainingSettings, day: date) -> LabelSource:
    """Return the table `settings.labels` as of `day`, without reading it."""
    project = context.project
    labels = settings.labels
    assert labels
    table = project.resolve_table(labels.data or labels.events or "")
    input_table = InputTable(table, labels.read, _open_staging(context, settings))
    return LabelSource(input_table, settings, day, project.settings.schedule.timezone)


def _open_staging(context: Context, settings: TrainingSettings) -> Staging:
    location = context.project.resolve_location(settings.staging)
    return Staging(location.for_date(date.min), context.executor)


def open_dataset(
    context: Context, name: str, day: date, features: Sequence[Feature] = ()
) -> LabeledDataset:
    """Open the window of model `name` as of `day`, without the days that fail the checks.

    Text files are read with the types of `features`.
    """
    project = context.project
    settings = project.get_model(name)
    # Row numbers change when rows are added or sorted, so they cannot identify training rows.
    keys = [key for key in project.get_model_keys(name) if key != ROW_NUMBER]
    table = open_data_table(context, settings)
    dataset = open_training_dataset(table, settings, day, get_column_types(features, keys))
    if settings.labels:
        dataset = attach_labels(dataset, open_label_source(context, settings, day), keys)
    # A label is not known when the day is scored, and a weight is often derived from one.
    reserved_columns = {
        column: f"the {role} of the model {other_name}"
        for other_name, other in project.models.items()
        for role, column in (("weight", other.weight), ("label", other.label))
        if column
    }
    dataset = replace(dataset, reserved_columns=reserved_columns)
    return exclude_failed_days(context, name, dataset, day)


def load_check_problem(context: Context, name: str, day: date) -> TrainingProblem:
    """Load what model `name` would train on as of `day`, and validate its params and engine.

    For a distributed engine, the problem contains a sample of the rows.
    """
    settings = context.project.get_model(name)
    keys = context.project.get_model_keys(name)
    dataset = open_dataset(context, name, day)
    if settings.engine == "mpi":
        get_communicator()
    load = load_problem if settings.engine == "local" else load_sample_problem
    problem = load(dataset, settings, keys)
    ALGORITHMS[settings.algorithm].validate_params(settings, problem.features, len(problem.classes))
    return problem


def load_validation_model(registry: Registry, version: Version) -> Model:
    """Load the model that stands for `version` on its holdout: the one from before any refit.

    It has no population, so that all versions are evaluated on the rows that `where` now selects.
    """
    provenance = Provenance.from_version(version)
    if not (provenance and provenance.is_refitted):
        return replace(load_version(registry, version).model, population=None)
    with registry.download_version(version) as directory:
        path = directory / VALIDATION_MODEL_FILE
        if not path.exists():
            raise ModelError(
                f"{version.uri} has no {VALIDATION_MODEL_FILE}, so it cannot be evaluated. "
                "Restore that file, or promote with --force."
            )
        return load_model(path)


def read_unseen_rows(
    context: Context,
    name: str,
    day: date,
    models: Sequence[tuple[Version, Model]],
    extra_columns: Sequence[str] = (),
    *,
    unpurged_versions: Collection[Version] = (),
) -> LabeledBatch | None:
    """Read the labeled rows of model `name`, as of `day`, that can evaluate all of `models`.

    The result has their features, the keys and `extra_columns`, and is None if there is no such
    row. If one version has found that label windows overlap, the rows are purged for every
    version except `unpurged_versions`.
    """
    provenances = [(version, Provenance.from_version(version)) for version, _ in models]
    stored_scopes = [
        (version, provenance.scope) for version, provenance in provenances if provenance
    ]
    label_window = max((scope.label_window for _, scope in stored_scopes), default=1)
    scopes = [
        scope if version in unpurged_versions else scope.with_label_window(label_window)
        for version, scope in stored_scopes
    ]
    features = [feature for _, model in models for feature in model.features]
    return read_rows_outside_scopes(
        open_dataset(context, name, day, features),
        context.project.get_model(name),
        scopes,
        [*(feature.name for feature in features), *extra_columns],
        context.project.get_model_keys(name),
    )


def read_rows_outside_scopes(
    dataset: LabeledDataset,
    settings: TrainingSettings,
    scopes: Sequence[TrainingScope],
    columns: Sequence[str],
    keys: Sequence[str],
) -> LabeledBatch | None:
    """Read `columns`, and `keys` if they exist, of the rows that are unseen in all `scopes`.

    For a distributed engine the rows may not fit in memory, so the result is a bounded sample.
    """
    dataset = dataset.filter_days(lambda day: all(scope.may_exclude_rows(day) for scope in scopes))
    if not dataset.sources:
        return None
    schema = dataset.get_schema()
    for key_columns in (keys, *(scope.identity for scope in scopes)):
        if has_columns(schema, key_columns):
            columns = [*columns, *key_columns]

    def get_unseen_mask(batch: LabeledBatch) -> np.ndarray:
        mask = np.ones(len(batch), bool)
        for scope in scopes:
            mask &= scope.get_unseen_mask(batch)
        return mask

    if settings.engine != "local":
        return dataset.sample_rows(columns, get_mask=get_unseen_mask, seed=settings.seed)
    # A row's side depends on the duplicates before it, so the mask is computed on the whole table.
    batch = dataset.read_all(columns)
    return batch.filter(get_unseen_mask(batch)) or None
