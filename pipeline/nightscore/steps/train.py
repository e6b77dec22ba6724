"""Trains a model, logs the run, and registers the result as the challenger."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from nightscore.config.training import TrainingSettings
from nightscore.context import Context
from nightscore.dataset.batches import LabeledBatch
from nightscore.dataset.labeled import LabeledDataset
from nightscore.errors import SettingsError
from nightscore.execution.partitioned.mpi import is_mpi_launch
from nightscore.metrics.evaluation import Table
from nightscore.model.baseline import Baseline
from nightscore.monitoring.baselines import (
    build_baseline,
    compute_daily_metrics,
    get_baseline_sample_size,
)
from nightscore.registry.records import Provenance
from nightscore.registry.run_logging import log_curves, log_lineage, log_tables
from nightscore.registry.store import Registry
from nightscore.serialization import stored_as
from nightscore.steps.training_data import get_default_run_date, open_dataset
from nightscore.training.distributed.fit import fit_distributed
from nightscore.training.fit import TrainingResult, fit_and_evaluate
from nightscore.training.plots import save_plots
from nightscore.training.preparation import load_problem
from nightscore.training.problem import TrainingProblem

_SUMMARY_TABLES = ("deciles", "classes", "importances")
_MAX_SUMMARY_ROWS = 10
_MAX_BASELINE_BYTES_READ = 500e6


@dataclass(frozen=True)
class TrainingRun:
    """A logged training run. `tables` has only the first rows of each table; MLflow has all."""

    model: str
    date: date
    run_id: str
    row_counts: dict[str, int] = stored_as("rows")
    metrics: dict[str, float] = stored_as("metrics")
    notes: list[str] = stored_as("notes")
    tables: dict[str, Table] = stored_as("tables")


@dataclass(frozen=True)
class TrainResult(TrainingRun):
    """A training run whose model was registered as `version`."""

    version: int = stored_as("version")


@dataclass(frozen=True)
class _ActiveRun:
    summary: TrainingRun
    result: TrainingResult
    dataset: LabeledDataset
    problem: TrainingProblem | None  # None for a distributed engine


def train_model(context: Context, name: str, day: date | None = None) -> TrainResult:
    """Train model `name` as of `day`, and register it. `get_default_run_date` gives the default."""
    settings = context.project.get_model(name)
    with _start_training_run(context, name, day) as run:
        result = run.result
        run_id = run.summary.run_id
        batch, holdout_mask = _read_baseline_rows(run, settings)
        baseline = _build_baseline(result, batch, holdout_mask)
        daily_metrics = compute_daily_metrics(
            result.validation_model, batch, holdout_mask, settings.label
        )
        context.registry.log_run_data(run_id, {}, daily_metrics)
        provenance = Provenance(run.summary.date, result.scope, result.constant_score)
        validation_model = None
        if result.is_refitted:
            last_day = str(run.dataset.days[-1]) if run.dataset.days else None
            provenance = replace(provenance, is_refitted=True, refit_through=last_day)
            validation_model = result.validation_model
        model = replace(result.model, population=run.dataset.population)
        version = context.registry.register_model(
            name, model, run_id, provenance.to_tags(), baseline, validation_model
        )
    return TrainResult(**vars(run.summary), version=version.number)


def train_without_registering(context: Context, name: str, day: date | None = None) -> TrainingRun:
    """Train model `name` as of `day` and log the run, but store no model."""
    with _start_training_run(context, name, day) as run:
        return run.summary


@contextmanager
def _start_training_run(context: Context, name: str, day: date | None) -> Iterator[_ActiveRun]:
    """Train and log the model. The MLflow run ends with the `with` block."""
    project = context.project
    settings = project.get_model(name)
    day = day or get_default_run_date(project, name)
    if settings.engine != "mpi" and is_mpi_launch():
        raise SettingsError(
            f"{name} has engine: {settings.engine}. Set engine: mpi, or run without mpiexec."
        )
    dataset = open_dataset(context, name, day)
    registry = context.registry  # connects now, so that an outage is reported before a long fit
    keys = project.get_model_keys(name)
    problem = None
    if settings.engine == "local":
        problem = load_problem(dataset, settings, keys)
        result = fit_and_evaluate(problem)
    else:
        result = fit_distributed(dataset, settings, keys, project.settings.spark)
    metrics = result.evaluation.metrics
    tables = result.evaluation.tables
    short_tables = {
        key: tables[key][:_MAX_SUMMARY_ROWS] for key in _SUMMARY_TABLES if key in tables
    }
    with registry.start_run(name, f"{name} {day}") as run_id:
        _log_result(registry, run_id, settings, day, result)
        log_lineage(registry, run_id, name, dataset.describe())
        summary = TrainingRun(
            name, day, run_id, result.row_counts, metrics, result.notes, short_tables
        )
        yield _ActiveRun(summary, result, dataset, problem)


def _log_result(
    registry: Registry, run_id: str, settings: TrainingSettings, day: date, result: TrainingResult
) -> None:
    setting_names = set(TrainingSettings.model_fields) - {"params"}
    params = settings.model_dump(include=setting_names, exclude_none=True)
    params |= result.params | {"date": day}
    row_counts = {f"{subset}_rows": count for subset, count in result.row_counts.items()}
    registry.log_run_data(run_id, params, result.evaluation.metrics | row_counts)
    log_curves(registry, run_id, result.learning_curves)
    log_tables(registry, run_id, result.evaluation.tables)
    with TemporaryDirectory() as directory:
        save_plots(result, Path(directory))
        registry.log_artifacts(run_id, Path(directory), "plots")


def _build_baseline(
    result: TrainingResult, batch: LabeledBatch, holdout_mask: np.ndarray
) -> Baseline:
    baseline = build_baseline(
        result.model, batch.table, batch.days, holdout_mask, result.importances
    )
    # A model is overconfident on its training rows, and a refit has no others. So the validation
    # model's scores represent those of new rows, unless the same keys are scored every day.
    validation_model = result.validation_model
    has_same_classes = validation_model.classes == result.model.classes
    if result.is_refitted and has_same_classes and result.scope.label_window == 1:
        unseen_baseline = build_baseline(validation_model, batch.table, batch.days, holdout_mask)
        return replace(baseline, score=unseen_baseline.score)
    return baseline


def _read_baseline_rows(
    run: _ActiveRun, settings: TrainingSettings
) -> tuple[LabeledBatch, np.ndarray]:
    """Return rows that are representative of the window, and their holdout mask."""
    # Rows that `sample` has downsampled are distributed unlike those that will be scored.
    if run.problem and not settings.sample.drops_rows:
        return run.problem.data, run.problem.split.holdout_mask
    model = run.result.model
    scope = run.result.scope
    sample_rows = partial(
        run.dataset.sample_rows,
        [*model.feature_names, *run.result.validation_model.feature_names, *scope.identity],
        max_rows=get_baseline_sample_size(model),
        seed=settings.seed,
    )
    batch = sample_rows(max_bytes_read=_MAX_BASELINE_BYTES_READ) or sample_rows()
    assert batch  # training found labeled rows
    return batch, scope.get_unseen_mask(batch)
