"""Counts of distinct values that can be merged across partitions."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from nightscore.tables.source import concat_tables

# Bounds the memory of a column of identifiers, whose counts would grow with the row count.
MAX_DISTINCT_VALUES = 200_000


def count_values(column: pa.ChunkedArray, weights: np.ndarray | None = None) -> pa.Table:
    """Return each distinct `value` of `column`, its `row_count` and its summed `weight`."""
    ones = np.ones(len(column), np.int64)
    weights = ones.astype(float) if weights is None else weights
    return _sum_by_value(pa.table({"value": column, "row_count": ones, "weight": weights}))


def merge_value_counts(value_counts: Sequence[pa.Table], column_name: str) -> pa.Table:
    """Add up the `value_counts` of `column_name`, keeping only the most frequent values."""
    merged = _sum_by_value(concat_tables(value_counts, f"the column {column_name!r}"))
    if len(merged) > MAX_DISTINCT_VALUES:
        return sort_by_frequency(merged)[:MAX_DISTINCT_VALUES]
    return merged


def sort_by_frequency(value_counts: pa.Table) -> pa.Table:
    """Sort `value_counts` by descending row count, and ties by value."""
    return value_counts.sort_by([("row_count", "descending"), ("value", "ascending")])


def _sum_by_value(table: pa.Table) -> pa.Table:
    groups = table.group_by("value", use_threads=False)
    sums = groups.aggregate([("row_count", "sum"), ("weight", "sum")])
    return sums.select(["value", "row_count_sum", "weight_sum"]).rename_columns(table.column_names)
