"""Encodes training rows as the Arrow batches from which `xgboost.spark` builds its matrices."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from nightscore.dataset.labels import encode_labels
from nightscore.model.features import Feature, clip_to_finite
from nightscore.model.model import Label
from nightscore.training.distributed.partition_reader import PartitionBatch

SCHEMA = "features array<float>, label double, weight double, offset double, is_validation boolean"
_EXTREME_COUNT = 100


@dataclass(frozen=True)
class BatchEncoder:
    """Runs on Spark's workers."""

    features: Sequence[Feature]
    label: str
    classes: Sequence[Label]
    seed: int
    validates_by_key: bool

    def encode_batches(self, batches: Iterable[PartitionBatch]) -> Iterator[pa.RecordBatch]:
        """Convert the training rows of `batches` to `SCHEMA`."""
        is_numeric = [feature.is_number for feature in self.features]
        for batch in filter(len, batches):
            values = np.empty((len(self.features), len(batch)), np.float32)
            values[is_numeric] = clip_to_finite(batch.numbers)
            for feature, feature_values in zip(self.features, values, strict=True):
                if not feature.is_number:
                    feature.encode(batch.raw_columns[feature.name], feature_values)
            offsets = np.arange(0, values.size + 1, len(values), dtype=np.int32)
            targets = encode_labels(batch.raw_columns, self.label, self.classes)
            yield pa.record_batch(
                {
                    "features": pa.ListArray.from_arrays(offsets, values.T.ravel()),
                    "label": targets.astype(float),
                    "weight": batch.weights,
                    "offset": np.zeros(len(batch)) if batch.offsets is None else batch.offsets,
                    "is_validation": batch.get_validation_mask(self.seed, self.validates_by_key),
                }
            )

    def count_missing_values(self, batches: Iterable[PartitionBatch]) -> np.ndarray:
        """Return how many rows of `batches` are missing each feature."""
        counts = np.zeros(len(self.features), np.int64)
        for batch in self.encode_batches(batches):
            values = batch["features"].values.to_numpy().reshape(len(batch), -1)
            counts += np.isnan(values).sum(axis=0)
        return counts

    def find_extreme_validation_targets(self, batches: Iterable[PartitionBatch]) -> np.ndarray:
        """Return enough of the validation targets in `batches` for `can_stop_early` to decide."""
        extremes = np.empty(0)
        for batch in filter(len, batches):
            mask = batch.get_validation_mask(self.seed, self.validates_by_key) & (batch.weights > 0)
            targets = encode_labels(batch.raw_columns, self.label, self.classes)
            extremes = merge_extremes(extremes, targets[mask])
        return extremes


def merge_extremes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the 100 lowest and the 100 highest of the values in `first` and `second`."""
    values = np.sort(np.concatenate([first, second]))
    return np.concatenate([values[:_EXTREME_COUNT], values[_EXTREME_COUNT:][-_EXTREME_COUNT:]])
