"""Labeled rows in memory, and the validation of their labels and weights."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nightscore.dataset.labels import read_numbers
from nightscore.errors import DataError
from nightscore.model.features import is_text
from nightscore.tables.formats.dated import DAY_COLUMN
from nightscore.tables.source import concat_tables


@dataclass(frozen=True)
class LabeledBatch:
    """Rows that have a label."""

    table: pa.Table
    days: np.ndarray | None  # datetime64[D] for each row; None for undated data
    weights: np.ndarray | None
    unlabeled_count: int = 0  # rows that were dropped because their label is null

    @classmethod
    def from_table(
        cls, table: pa.Table, label: str, weight: str | None, day: date | None = None
    ) -> Self:
        """Select the rows of `table` that have a `label`, with their `weight`.

        Their day is in `DAY_COLUMN` if `table` has one, and is otherwise `day`.
        """
        labeled = drop_unlabeled(table, label)
        days = np.full(len(labeled), day, "datetime64[D]") if day else None
        if DAY_COLUMN in labeled.column_names:
            days = labeled[DAY_COLUMN].to_numpy()
            labeled = labeled.drop_columns(DAY_COLUMN)
        weights = read_weights(labeled, weight)
        return cls(labeled, days, weights, unlabeled_count=len(table) - len(labeled))

    def __len__(self) -> int:
        return self.table.num_rows

    def filter(self, mask: np.ndarray) -> LabeledBatch:
        """Return the rows for which `mask` is true."""
        days = None if self.days is None else self.days[mask]
        weights = None if self.weights is None else self.weights[mask]
        return LabeledBatch(self.table.filter(mask), days, weights)


def concat_labeled_batches(
    batches: Iterable[LabeledBatch], label: str, weight: str | None, dataset_name: str
) -> LabeledBatch:
    """Concatenate `batches`. Raise, naming `dataset_name`, if no row has a `label` or `weight`."""
    tables = []
    day_arrays = []
    unlabeled_count = 0
    for batch in batches:
        unlabeled_count += batch.unlabeled_count
        if batch:
            tables.append(batch.table)
            if batch.days is not None:
                day_arrays.append(batch.days)
    check_has_labels(sum(map(len, tables)), unlabeled_count, label, dataset_name)
    table = concat_tables(tables, dataset_name)
    pa.default_memory_pool().release_unused()  # XGBoost cannot reuse what Arrow's allocator keeps
    days = np.concatenate(day_arrays) if day_arrays else None
    weights = read_weights(table, weight)
    check_has_weight(weights, weight)
    return LabeledBatch(table, days, weights, unlabeled_count)


def check_has_labels(
    labeled_count: int, unlabeled_count: int, label: str, dataset_name: str
) -> None:
    """Raise if `labeled_count` is 0. `unlabeled_count` tells a null `label` from an empty table."""
    if not labeled_count and unlabeled_count:
        raise DataError(f"The label {label!r} is empty in all of {dataset_name}. Fill it in.")
    if not labeled_count:
        raise DataError(f"{dataset_name} has no rows. Check the job that writes it.")


def check_has_weight(weights: np.ndarray | None, name: str | None) -> None:
    """Raise if all `weights`, read from the column `name`, are 0."""
    if weights is not None and not weights.any():
        raise DataError(f"The weight {name!r} is 0 in every row. Give some rows a weight.")


def drop_unlabeled(table: pa.Table, label: str) -> pa.Table:
    """Return the rows of `table` whose `label` is not null, NaN or blank."""
    column = table[label]
    if is_text(column.type):
        mask = pc.not_equal(pc.utf8_trim_whitespace(column.cast(pa.large_string())), "")
    else:
        mask = pc.invert(pc.is_null(column, nan_is_null=True))
    return table if pc.all(mask, skip_nulls=False).as_py() else table.filter(mask)


def read_weights(table: pa.Table, name: str | None) -> np.ndarray | None:
    """Return the validated weights in the column `name` of `table`, or None without a `name`."""
    if name is None:
        return None
    weights = read_numbers(table, name, "weight") if len(table) else np.empty(0)
    if invalid_count := np.count_nonzero(~(np.isfinite(weights) & (weights >= 0))):
        raise DataError(
            f"The weight {name!r} is missing, negative or infinite in at least {invalid_count:,} "
            "rows. Give every row a weight of 0 or more."
        )
    return weights
