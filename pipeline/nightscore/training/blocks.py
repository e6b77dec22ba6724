"""Training rows in the form that workers keep between iterations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from nightscore.model.features import Feature
from nightscore.model.inputs import NARROW_DTYPES
from nightscore.model.vectors import make_read_only
from nightscore.training.offsets import read_offsets


@dataclass(frozen=True)
class RowBlock:
    """Rows whose numeric features are encoded. The rest must wait for their vocabularies."""

    numbers: np.ndarray  # (numeric features, rows), NaN where missing
    raw_columns: pa.Table  # the label, the categories and the vectors, as they were read
    weights: np.ndarray
    offsets: np.ndarray | None  # added to the margins

    def __len__(self) -> int:
        return len(self.weights)


def build_row_block(
    table: pa.Table,
    weights: np.ndarray | None,
    features: Sequence[Feature],
    label: str,
    *,
    absent_is_zero: bool,
    offset: str | None = None,
) -> RowBlock:
    """Convert the `features`, `label` and `offset` of `table`.

    `absent_is_zero` makes missing numbers 0.
    """
    numeric_features = [feature for feature in features if feature.is_number]
    fits_float32 = all(table[feature.name].type.id in NARROW_DTYPES for feature in numeric_features)
    data_type = np.float32 if fits_float32 else np.float64
    numbers = np.empty((len(numeric_features), len(table)), data_type)
    for feature, values in zip(numeric_features, numbers, strict=True):
        feature.encode(table[feature.name], values)
    if absent_is_zero:
        numbers[~np.isfinite(numbers)] = 0
    raw_names = [label, *(feature.name for feature in features if not feature.is_number)]
    weights = np.ones(len(table)) if weights is None else weights
    return RowBlock(
        make_read_only(numbers),
        table.select(raw_names),
        make_read_only(weights),
        read_offsets(table, offset),
    )
