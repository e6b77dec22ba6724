"""Builds a `TrainingProblem` from a dataset or from rows in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date

import numpy as np
import pyarrow as pa

from nightscore.config.training import TrainingSettings
from nightscore.dataset.batches import LabeledBatch, check_has_weight
from nightscore.dataset.days import InputTable
from nightscore.dataset.entity_keys import select_entity_keys
from nightscore.dataset.hashing import HASH_COLUMN, hash_rows
from nightscore.dataset.label_sources import select_join_keys
from nightscore.dataset.labeled import LabeledDataset
from nightscore.dataset.labels import encode_labels, find_classes
from nightscore.dataset.memory import check_memory
from nightscore.dataset.sampling import MAX_SAMPLE_ROWS
from nightscore.dataset.scope import HoldoutRule, TrainingScope
from nightscore.dataset.split import RowSplit, split_refit_rows, split_rows
from nightscore.dataset.value_counts import count_values
from nightscore.errors import DataError
from nightscore.metrics.definitions import compute_constant_score
from nightscore.model.columns import find_columns
from nightscore.model.model import Label
from nightscore.tables.partitions import find_date_partitions, format_date_partition_hint
from nightscore.tables.source import ColumnTypes, decode_dictionary, prefix_errors
from nightscore.training.algorithms.interface import ALGORITHMS
from nightscore.training.features import build_features, check_has_features, select_feature_columns
from nightscore.training.offsets import read_offsets
from nightscore.training.problem import TrainingProblem
from nightscore.training.sampling import read_masked_rows, sample_problems


@dataclass(frozen=True)
class TrainingInputs:
    """The columns that training reads from a dataset."""

    schema: pa.Schema
    feature_columns: list[str]
    keys: Sequence[str]  # empty if the dataset lacks any of them
    identity: tuple[str, ...]  # as in `TrainingScope`
    absent_is_zero: bool
    notes: list[str]


def open_training_dataset(
    table: InputTable,
    settings: TrainingSettings,
    run_date: date,
    column_types: ColumnTypes | None = None,
) -> LabeledDataset:
    """As `LabeledDataset.from_table`, in the column layout that suits `settings.algorithm`."""
    dataset = LabeledDataset.from_table(table, settings, run_date, column_types)
    if ALGORITHMS[settings.algorithm].accepts_vectors:
        return dataset.with_vector_column(settings)
    return dataset


def select_inputs(
    dataset: LabeledDataset, settings: TrainingSettings, keys: Sequence[str]
) -> TrainingInputs:
    """Select the columns of `dataset`. `keys` are not features, and identify rows if all exist."""
    algorithm = ALGORITHMS[settings.algorithm]
    schema = dataset.get_schema()
    date_columns = [dataset.tables.date_column.name] if dataset.tables.date_column else []
    with prefix_errors(dataset.newest_source.name):
        # Like a key, the date column is never a feature.
        columns, notes = select_feature_columns(
            schema, settings, [*keys, *date_columns], algorithm.accepts_vectors
        )
    notes = [*dataset.notes, *notes]
    if not settings.features:
        for name in find_date_partitions(dataset.newest_source):
            if name in columns and len(columns) > 1:
                columns.remove(name)
                notes.append(f"Left out {name!r}. {format_date_partition_hint(name)}")
        roles = {name.casefold(): role for name, role in dataset.reserved_columns.items()}
        for name in [name for name in columns if name.casefold() in roles]:
            columns.remove(name)
            notes.append(f"Left out {name!r}: it is {roles[name.casefold()]}.")
        added_columns = dataset.find_added_columns(columns)
        if len(added_columns) < len(columns):
            for name in added_columns:
                columns.remove(name)
                notes.append(f"Left out {name!r}: the window's first day lacks it.")
        check_has_features(columns)
    # With the date among the keys, no key would recur, and overlapping labels would not be purged.
    keys = select_join_keys(keys, settings) if has_columns(schema, keys) else []
    if settings.label_delay > 1:
        keys = select_entity_keys(dataset, keys)
    identity = _get_identity(settings, columns, keys)
    absent_is_zero = dataset.is_sparse and not algorithm.accepts_missing
    return TrainingInputs(schema, columns, keys, identity, absent_is_zero, notes)


def has_columns(schema: pa.Schema, names: Sequence[str]) -> bool:
    """Return whether `schema` has all `names`, in any letter case."""
    return {name.casefold() for name in names} <= {name.casefold() for name in schema.names}


def load_problem(
    dataset: LabeledDataset, settings: TrainingSettings, keys: Sequence[str]
) -> TrainingProblem:
    """Read `dataset` into memory, after checking that it fits. `keys` are as in `select_inputs`."""
    inputs = select_inputs(dataset, settings, keys)
    columns = [*inputs.feature_columns, *inputs.keys, *settings.offset_columns]
    schema = inputs.schema
    column_types = [schema.field(index).type for index in find_columns(columns, schema.names)]
    bytes_per_value = ALGORITHMS[settings.algorithm].bytes_per_value

    def replace_features_with_hash(batch: LabeledBatch) -> LabeledBatch:
        hashes = pa.array(hash_rows(batch.table, inputs.identity, bool(inputs.keys)))
        table = batch.table.select(settings.target_columns).append_column(HASH_COLUMN, hashes)
        return replace(batch, table=table)

    def read_rows(mask: np.ndarray) -> LabeledBatch:
        check_memory(int(mask.sum()), column_types, bytes_per_value)
        return read_masked_rows(dataset, columns, mask)

    if settings.sample.drops_rows:
        # Two passes, so that the rows that the sample drops are never in memory together.
        data = dataset.read_all(columns, replace_features_with_hash)
    else:
        check_memory(dataset.estimate_row_count(), column_types, bytes_per_value)
        data = dataset.read_all(columns)
    return build_problem(
        data,
        settings,
        inputs.feature_columns,
        inputs.keys,
        inputs.notes,
        read_rows=read_rows,
        absent_is_zero=inputs.absent_is_zero,
    )


def load_sample_problem(
    dataset: LabeledDataset, settings: TrainingSettings, keys: Sequence[str]
) -> TrainingProblem:
    """As `load_problem`, with a bounded sample of the rows."""
    inputs = select_inputs(dataset, settings, keys)
    data = dataset.sample_rows(
        [*inputs.feature_columns, *inputs.keys, *settings.offset_columns], seed=settings.seed
    )
    if data is None:
        raise DataError(f"{dataset.name} has no labeled row. Check the job that writes it.")
    notes = [f"These counts are of a sample of up to {MAX_SAMPLE_ROWS:,} rows.", *inputs.notes]
    return build_problem(data, settings, inputs.feature_columns, inputs.keys, notes)


def build_problem(
    data: LabeledBatch,
    settings: TrainingSettings,
    feature_columns: Sequence[str],
    keys: Sequence[str],
    notes: Sequence[str] = (),
    *,
    read_rows: Callable[[np.ndarray], LabeledBatch] | None = None,
    absent_is_zero: bool = False,
) -> TrainingProblem:
    """Split and sample `data`, and derive the classes and the features of `feature_columns`.

    If `settings.sample` drops rows, `data` may lack the feature columns. `read_rows` must then
    return all columns for a mask of its rows.
    """
    # A stream of its own: generated data often comes from default_rng(0), and would correlate.
    rng = np.random.default_rng([settings.seed, 3])
    identity = _get_identity(settings, feature_columns, keys)
    rule = HoldoutRule(settings.holdout, settings.label_delay, identity, bool(keys))
    split = split_rows(data, rule, rng, settings.seed)
    notes = [
        *notes,
        *format_unlabeled_notes(data.unlabeled_count),
        *format_overlap_notes(rule, split.scope),
    ]
    problem = _encode_problem(data, settings, split, absent_is_zero)
    refit_problem = None
    if settings.refit:
        # Calibration needs rows that were not fitted. The first fit's correction does not carry
        # over, because it depends on how much the model overfits.
        refit_split = split_refit_rows(
            split,
            np.random.default_rng([settings.seed, 2]),
            settings.seed,
            needs_validation_rows=problem.odds_factor != 1,
        )
        refit_problem = _encode_problem(data, settings, refit_split, absent_is_zero)
    if settings.sample.drops_rows:
        problem, refit_problem = sample_problems(
            problem, refit_problem, read_rows or data.filter, rng
        )
        sampled_count = problem.training_row_count
        notes.append(f"Sampled {sampled_count:,} of {split.scope_mask.sum():,} training rows.")
    read_offsets(problem.data.table, settings.offset)  # so that `check` validates the column
    problem = _add_features(problem, feature_columns)
    if refit_problem:
        refit_problem = _add_features(refit_problem, feature_columns)
    notes += (refit_problem or problem).notes
    return replace(problem, notes=notes, refit_problem=refit_problem)


def format_overlap_notes(rule: HoldoutRule, scope: TrainingScope) -> list[str]:
    """Return a note if label windows may overlap, and `rule` has no keys to separate them by."""
    if rule.is_keyed or rule.label_delay <= 1:
        return []
    effect = "early stopping" if scope.label_window > 1 else "early stopping and the holdout"
    return [
        f"The data has no key columns, so {effect} cannot separate rows that share a label window. "
        "If one entity occurs on several days, list its column in the job's keys."
    ]


def format_unlabeled_notes(row_count: int) -> list[str]:
    """Return a note about `row_count` unlabeled rows, or none if there are none."""
    return [f"Dropped {row_count:,} rows with no label."] if row_count else []


def fit_constant_score(
    settings: TrainingSettings,
    classes: Sequence[Label],
    targets: np.ndarray,
    weights: np.ndarray | None,
) -> list[float]:
    """Check that `targets` vary and all `classes` have weight. Return the constant score."""
    if not classes and targets.min() == targets.max():
        raise DataError(
            f"The label {settings.label!r} is {targets[0]:g} in every training row, so "
            "there is nothing to learn. Check the label, or widen the window."
        )
    check_has_weight(weights, settings.weight)
    if classes and not np.bincount(targets, weights).all():
        raise DataError(
            f"The weight {settings.weight!r} is 0 in all training rows of some label value. "
            "Give them a weight, or remove them."
        )
    return compute_constant_score(settings.task, targets, weights)


def _get_identity(
    settings: TrainingSettings, feature_columns: Sequence[str], keys: Sequence[str]
) -> tuple[str, ...]:
    return tuple(keys) or (*feature_columns, settings.label)


def _encode_problem(
    data: LabeledBatch, settings: TrainingSettings, split: RowSplit, absent_is_zero: bool
) -> TrainingProblem:
    """Return a problem with the classes of the training rows in `split`, and no features yet."""
    scope_mask = split.scope_mask
    labels = decode_dictionary(data.table[settings.label])
    classes: tuple[Label, ...] = ()
    if settings.task != "regression":
        classes = find_classes(count_values(labels.filter(scope_mask)), settings)
    targets = encode_labels(data.table, settings.label, classes)
    if len(classes) == 2 and (targets < 0).any():
        find_classes(count_values(labels), settings)  # raises: another row has a third value
    weights = None if data.weights is None else data.weights[scope_mask]
    constant_score = fit_constant_score(settings, classes, targets[scope_mask], weights)
    return TrainingProblem(
        settings, data, split, (), classes, targets, constant_score, absent_is_zero=absent_is_zero
    )


def _add_features(problem: TrainingProblem, feature_columns: Sequence[str]) -> TrainingProblem:
    features, notes = build_features(
        problem.data.table, feature_columns, problem.split.scope_mask, problem.settings
    )
    return replace(problem, features=features, notes=notes)
