"""Reads a worker's splits once, and computes the statistics that define classes and levels."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from itertools import islice

import numpy as np
import pyarrow as pa

from nightscore.dataset.batches import LabeledBatch
from nightscore.dataset.hashing import hash_rows
from nightscore.dataset.key_sample import KeyDaySample
from nightscore.dataset.labeled import DatasetSplit
from nightscore.dataset.labels import encode_labels
from nightscore.dataset.scope import MIN_KEY_COUNT, TrainingScope
from nightscore.dataset.split import draw_validation_mask
from nightscore.dataset.value_counts import count_values, merge_value_counts
from nightscore.model.features import Feature
from nightscore.tables.source import decode_dictionary, prefix_errors
from nightscore.training.blocks import RowBlock, build_row_block
from nightscore.training.features import count_feature_values

type ValueCounts = dict[str, pa.Table]  # by column name


@dataclass(frozen=True)
class PartitionBatch(RowBlock):
    """A batch's training rows, and its `holdout` rows."""

    holdout: LabeledBatch
    days: frozenset[date]  # of all its labeled rows, including purged ones
    labeled_count: int
    unlabeled_count: int
    position: tuple[int, int]  # the split's index, and the batch's index within the split
    key_hashes: np.ndarray | None  # one for each training row

    def get_validation_mask(self, seed: int, by_key: bool) -> np.ndarray:
        """Select early stopping's rows from `seed`, independently of the worker count."""
        rng = np.random.default_rng([seed, *self.position])
        return draw_validation_mask(len(self), self.key_hashes if by_key else None, rng, seed)


@dataclass(frozen=True)
class DatasetStatistics:
    """Mergeable statistics. They describe the training rows, unless their name says otherwise."""

    training_row_count: int = 0
    holdout_row_count: int = 0
    labeled_count: int = 0  # including purged rows
    unlabeled_count: int = 0
    total_weight: float = 0.0
    labeled_days: frozenset[date] = frozenset()  # including holdout and purged days
    value_counts: ValueCounts = field(default_factory=dict)
    holdout_label_counts: ValueCounts = field(default_factory=dict)
    key_hashes: frozenset[int] = frozenset()  # up to MIN_KEY_COUNT of them
    # For regression:
    min_label: float = np.inf
    max_label: float = -np.inf
    weighted_label_sum: float = 0.0

    def __add__(self, other: DatasetStatistics) -> DatasetStatistics:
        return DatasetStatistics(
            self.training_row_count + other.training_row_count,
            self.holdout_row_count + other.holdout_row_count,
            self.labeled_count + other.labeled_count,
            self.unlabeled_count + other.unlabeled_count,
            self.total_weight + other.total_weight,
            self.labeled_days | other.labeled_days,
            _merge_by_column(self.value_counts, other.value_counts),
            _merge_by_column(self.holdout_label_counts, other.holdout_label_counts),
            frozenset(islice(self.key_hashes | other.key_hashes, MIN_KEY_COUNT)),
            min(self.min_label, other.min_label),
            max(self.max_label, other.max_label),
            self.weighted_label_sum + other.weighted_label_sum,
        )


@dataclass(frozen=True)
class PartitionReader:
    """Workers receive it, so it contains plain values and no settings object."""

    columns: Sequence[str]
    provisional_features: Sequence[Feature]  # from `infer_feature_types`
    label: str
    offset: str | None
    has_classes: bool
    scope: TrainingScope
    absent_is_zero: bool
    validation_keys: Sequence[str]  # the key columns, if the algorithm stops early

    def read_splits(self, splits: Iterable[DatasetSplit]) -> Iterator[PartitionBatch]:
        """Read `splits`, separating the training rows from the holdout."""
        for split in splits:
            for batch_index, batch in enumerate(split.iter_batches(self.columns)):
                with prefix_errors(split.file_split.path):
                    scope_mask, holdout_mask = self.scope.get_masks(batch)
                    training = batch if scope_mask.all() else batch.filter(scope_mask)
                    block = build_row_block(
                        training.table,
                        training.weights,
                        self.provisional_features,
                        self.label,
                        offset=self.offset,
                        absent_is_zero=self.absent_is_zero,
                    )
                key_hashes = None
                if self.validation_keys:
                    key_hashes = hash_rows(training.table, self.validation_keys, is_keyed=True)
                yield PartitionBatch(
                    **vars(block),
                    holdout=batch.filter(holdout_mask),
                    days=frozenset(() if batch.days is None else np.unique(batch.days).tolist()),
                    labeled_count=len(batch),
                    unlabeled_count=batch.unlabeled_count,
                    position=(split.index, batch_index),
                    key_hashes=key_hashes,
                )

    def compute_statistics(self, batches: Iterable[PartitionBatch]) -> DatasetStatistics:
        """Return the statistics of `batches`."""
        return sum(map(self._compute_batch_statistics, batches), DatasetStatistics())

    def _compute_batch_statistics(self, batch: PartitionBatch) -> DatasetStatistics:
        key_hashes = np.unique(() if batch.key_hashes is None else batch.key_hashes)
        statistics = DatasetStatistics(
            training_row_count=len(batch),
            holdout_row_count=len(batch.holdout),
            unlabeled_count=batch.unlabeled_count,
            total_weight=float(batch.weights.sum()),
            labeled_days=batch.days,
            labeled_count=batch.labeled_count,
            key_hashes=frozenset(map(int, key_hashes[:MIN_KEY_COUNT])),
        )
        if batch:
            statistics += self._count_training_values(batch)
        return statistics + self._count_holdout_values(batch.holdout)

    def _count_training_values(self, batch: PartitionBatch) -> DatasetStatistics:
        columns = batch.raw_columns
        value_counts = {
            feature.name: count_feature_values(feature, columns[feature.name])
            for feature in self.provisional_features
            if not feature.is_number
        }
        if self.has_classes:
            labels = decode_dictionary(columns[self.label])
            value_counts[self.label] = count_values(labels, batch.weights)
            return DatasetStatistics(value_counts=value_counts)
        targets = encode_labels(columns, self.label, ())
        return DatasetStatistics(
            value_counts=value_counts,
            min_label=targets.min(),
            max_label=targets.max(),
            weighted_label_sum=batch.weights @ targets,
        )

    def _count_holdout_values(self, holdout: LabeledBatch) -> DatasetStatistics:
        # A vector feature's size must cover the holdout rows too.
        vector_sizes = {
            feature.name: count_feature_values(feature, holdout.table[feature.name])
            for feature in self.provisional_features
            if feature.size
        }
        label_counts = {}
        if holdout and self.has_classes:
            label_counts[self.label] = count_values(decode_dictionary(holdout.table[self.label]))
        return DatasetStatistics(value_counts=vector_sizes, holdout_label_counts=label_counts)


def sample_keys(keys: Sequence[str], splits: Iterable[DatasetSplit]) -> KeyDaySample:
    """Read only the `keys` and the labels of dated `splits`, and sample the labeled rows' keys."""
    sample = KeyDaySample()
    for split in splits:
        for batch in split.iter_batches(keys):
            assert batch.days is not None
            sample += KeyDaySample.from_rows(
                hash_rows(batch.table, keys, is_keyed=True), batch.days
            )
    return sample


def _merge_by_column(first: ValueCounts, second: ValueCounts) -> ValueCounts:
    merged = {
        name: merge_value_counts([first[name], second[name]], name)
        for name in first.keys() & second
    }
    return first | second | merged
