"""Trains and evaluates a model on Spark or MPI. The driver receives sums and counts, never rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from nightscore.config.job import SparkSettings
from nightscore.config.training import TrainingSettings
from nightscore.dataset.batches import check_has_labels
from nightscore.dataset.key_sample import KeyDaySample
from nightscore.dataset.labeled import DatasetSplit, LabeledDataset, assign_splits
from nightscore.dataset.labels import encode_labels, find_classes
from nightscore.dataset.scope import HoldoutRule, TrainingScope
from nightscore.dataset.split import check_has_training_rows, should_validate_by_key
from nightscore.dataset.value_counts import merge_value_counts
from nightscore.errors import SettingsError
from nightscore.execution.partitioned.base import PartitionedData
from nightscore.execution.partitioned.mpi import distribute_to_ranks, get_communicator
from nightscore.execution.partitioned.spark import distribute_to_executors
from nightscore.execution.spark.session import get_spark, is_remote
from nightscore.metrics.binned import MAX_EXACT_ROWS
from nightscore.metrics.evaluation import Evaluation, evaluate_bins
from nightscore.model.model import Label, Model
from nightscore.training.algorithms.interface import ALGORITHMS
from nightscore.training.distributed.holdout import bin_holdout
from nightscore.training.distributed.partition_reader import (
    DatasetStatistics,
    PartitionReader,
    sample_keys,
)
from nightscore.training.features import finalize_features, infer_feature_types
from nightscore.training.fit import FittedModel, TrainingResult, get_refit_settings, needs_refit
from nightscore.training.preparation import (
    fit_constant_score,
    format_overlap_notes,
    format_unlabeled_notes,
    select_inputs,
)
from nightscore.training.problem import PartitionedProblem


def fit_distributed(
    dataset: LabeledDataset,
    settings: TrainingSettings,
    keys: Sequence[str],
    spark_settings: SparkSettings | None = None,
) -> TrainingResult:
    """Train on `dataset` with `settings.engine`. `keys` are as in `select_inputs`."""
    inputs = select_inputs(dataset, settings, keys)
    columns = [*inputs.feature_columns, *inputs.keys, *settings.offset_columns]
    rule = HoldoutRule(settings.holdout, settings.label_delay, inputs.identity, bool(inputs.keys))
    reader = PartitionReader(
        columns,
        infer_feature_types(inputs.schema, inputs.feature_columns, settings),
        settings.label,
        offset=settings.offset,
        has_classes=settings.task != "regression",
        scope=TrainingScope(),
        absent_is_zero=inputs.absent_is_zero,
        validation_keys=inputs.keys if ALGORITHMS[settings.algorithm].uses_validation_rows else (),
    )
    distribute = partial(_distribute_splits, dataset.plan_splits(columns), settings, spark_settings)
    with distribute() as (partitions, worker_count):
        key_sample = KeyDaySample()
        if rule.needs_key_sample(dataset.days):
            key_sample = partitions.reduce(partial(sample_keys, inputs.keys))
        scope = rule.choose_scope(dataset.days, key_sample)
        data, statistics = _read_partitions(partitions, replace(reader, scope=scope))
        check_has_labels(
            statistics.labeled_count, statistics.unlabeled_count, settings.label, dataset.name
        )
        # Only reading shows that a day has no labels, and that can move the holdout.
        labeled_scope = rule.choose_scope(sorted(statistics.labeled_days), key_sample)
        if labeled_scope != scope:
            scope = labeled_scope
            data, statistics = _read_partitions(partitions, replace(reader, scope=scope))
        check_has_training_rows(statistics.training_row_count, statistics.labeled_count)
        problem, feature_notes = _build_problem(
            data, statistics, replace(reader, scope=scope), settings, worker_count
        )
        validation_fit = _fit_problem(problem)
        evaluation = _evaluate_holdout(validation_fit.model, problem, statistics.holdout_row_count)
    refit = None
    if settings.refit and needs_refit(validation_fit, statistics.labeled_count):
        # The workers have freed the first fit's rows, so that they never store two copies.
        with distribute() as (partitions, worker_count):
            data, refit_statistics = _read_partitions(partitions, reader)
            refit_settings = get_refit_settings(settings, validation_fit)
            refit_problem, feature_notes = _build_problem(
                data, refit_statistics, reader, refit_settings, worker_count
            )
            refit = _fit_problem(refit_problem)
    notes = [
        *inputs.notes,
        *format_unlabeled_notes(statistics.unlabeled_count),
        *format_overlap_notes(rule, scope),
        *feature_notes,
    ]
    return TrainingResult.from_fits(
        validation_fit,
        refit,
        evaluation,
        statistics.holdout_row_count,
        scope,
        problem.constant_score,
        notes,
    )


def _read_partitions(
    partitions: PartitionedData, reader: PartitionReader
) -> tuple[PartitionedData, DatasetStatistics]:
    data = partitions.map(reader.read_splits)
    return data, data.reduce(reader.compute_statistics)


def _build_problem(
    data: PartitionedData,
    statistics: DatasetStatistics,
    reader: PartitionReader,
    settings: TrainingSettings,
    worker_count: int,
) -> tuple[PartitionedProblem, list[str]]:
    """Return the problem of the `data` that `reader` has read, and notes about its features."""
    classes, constant_score = _analyze_labels(statistics, settings)
    features, notes = finalize_features(
        reader.provisional_features, statistics.value_counts, settings
    )
    problem = PartitionedProblem(
        settings,
        data,
        features,
        classes,
        constant_score,
        reader.absent_is_zero,
        statistics.training_row_count,
        worker_count,
        should_validate_by_key(reader.scope, len(statistics.key_hashes)),
    )
    return problem, notes


def _fit_problem(problem: PartitionedProblem) -> FittedModel:
    details = ALGORITHMS[problem.settings.algorithm].fit_partitioned(problem)
    model = Model(problem.features, details.predictor, problem.classes, problem.settings.threshold)
    return FittedModel(
        model.with_offset(problem.settings.offset), details, problem.training_row_count
    )


@contextmanager
def _distribute_splits(
    splits: list[DatasetSplit], settings: TrainingSettings, spark_settings: SparkSettings | None
) -> Iterator[tuple[PartitionedData, int]]:
    """Assign `splits` to the engine's workers, and yield them with the worker count."""
    if settings.engine == "mpi":
        rank_count = get_communicator().size
        with distribute_to_ranks(assign_splits(splits, rank_count)) as mpi_data:
            yield mpi_data, rank_count
        return
    spark = get_spark(spark_settings)
    if is_remote(spark):
        raise SettingsError(
            "engine: spark needs RDDs, which Spark Connect does not offer. "
            "Name the cluster's own master in spark.master, or use engine: local."
        )
    cores_per_task = int(spark.sparkContext.getConf().get("spark.task.cpus", "1"))
    default_worker_count = max(1, spark.sparkContext.defaultParallelism // cores_per_task)
    worker_count = settings.workers or default_worker_count
    partitions = assign_splits(splits, max(1, min(worker_count, len(splits))))
    with distribute_to_executors(spark, partitions, settings.aggregation_depth) as spark_data:
        yield spark_data, worker_count


def _analyze_labels(
    statistics: DatasetStatistics, settings: TrainingSettings
) -> tuple[tuple[Label, ...], list[float]]:
    """Return the classes and the constant score, from a few weighted values that summarize all."""
    name = settings.label
    if settings.task == "regression":
        label_range = (statistics.min_label, statistics.max_label)
        mean = np.clip(statistics.weighted_label_sum / (statistics.total_weight or 1), *label_range)
        weights = np.array([0, 0, statistics.total_weight])
        return (), fit_constant_score(settings, (), np.array([*label_range, mean]), weights)
    label_counts = statistics.value_counts[name]
    classes = find_classes(label_counts, settings)
    if len(classes) == 2 and statistics.holdout_row_count:  # raises if it has a third value
        holdout_counts = statistics.holdout_label_counts[name]
        find_classes(merge_value_counts([label_counts, holdout_counts], name), settings)
    targets = encode_labels(pa.table({name: label_counts["value"]}), name, classes)
    weights = label_counts["weight"].to_numpy()
    return classes, fit_constant_score(settings, classes, targets, weights)


def _evaluate_holdout(model: Model, problem: PartitionedProblem, row_count: int) -> Evaluation:
    if not row_count:
        return Evaluation({})
    picklable_model = replace(model)  # without the scorer that a model caches on first use
    is_exact = row_count <= MAX_EXACT_ROWS
    compute_bins = partial(
        bin_holdout, picklable_model, problem.settings.label, is_exact, problem.constant_score[0]
    )
    return evaluate_bins(model, problem.data.reduce(compute_bins))
