"""Encodes a batch's columns to the codes from which `splits.compute_planes` evaluates splits."""

from bisect import bisect_left
from typing import Any

import numpy as np

from nightscore.model.forest import Forest, round_up
from nightscore.model.kernels.bit_planes import BLOCK_ROWS
from nightscore.model.kernels.memory import copy_aligned, get_scratch
from nightscore.model.kernels.split_layout import SplitLayout
from nightscore.model.kernels.splits import encode_categories, encode_numbers
from nightscore.model.kernels.traversal import CATEGORY_ROUNDINGS


class SplitEncoder:
    """The part of the `layout` of `forest` that a batch needs. It can be pickled."""

    def __init__(self, forest: Forest, layout: SplitLayout) -> None:
        self.splits = layout.splits
        self.planes_size = layout.planes_size
        self._codes_size = layout.codes_size
        self._dtype = forest.input_dtype
        self._searches = {
            np.dtype(np.float32): round_up(layout.searches, np.float32),
            self._dtype: layout.searches,
        }
        self._categorical = layout.categorical_columns
        self._numeric_list = self.splits.numeric["column"].tolist()
        self._categorical_list = self._categorical["column"].tolist()
        self._rounding = CATEGORY_ROUNDINGS.index(forest.category_rounding)
        self.bytes_per_row = 4 * layout.codes_size // BLOCK_ROWS
        self._align_tables()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._align_tables()

    def _align_tables(self) -> None:
        self._searches = {dtype: copy_aligned(table) for dtype, table in self._searches.items()}

    def get_input(self, group_index: int, row_count: int) -> np.ndarray:
        """Return the scratch array that `read_columns` fills with the codes of a batch."""
        shape = (-(-row_count // BLOCK_ROWS), self._codes_size)
        return get_scratch(f"input{group_index}", shape, np.uint32)

    def read_columns(self, values: np.ndarray, first_column: int, output: np.ndarray) -> None:
        """Encode `values`, which is (columns from `first_column` on, rows in whole blocks)."""
        numeric = self.splits.numeric[find_columns(self._numeric_list, first_column, len(values))]
        categorical = self._categorical[
            find_columns(self._categorical_list, first_column, len(values))
        ]
        if len(numeric) or len(categorical):
            values = narrow_values(values, self._dtype)
        if len(numeric):
            scratch = get_scratch("ranks", (2 * BLOCK_ROWS,), np.uint32)
            searches = self._searches[values.dtype]
            encode_numbers(values, first_column, numeric, searches, scratch, output)
        if len(categorical):
            encode_categories(values, first_column, categorical, self._rounding, output)


def narrow_values(values: np.ndarray, input_dtype: np.dtype) -> np.ndarray:
    """Round `values` to `input_dtype` if that is narrower."""
    if values.itemsize <= input_dtype.itemsize:
        return values
    with np.errstate(over="ignore"):
        return values.astype(input_dtype)


def find_columns(columns: list[int], first_column: int, column_count: int) -> slice:
    """Return the entries of the sorted `columns` among `column_count` from `first_column` on."""
    start = bisect_left(columns, first_column)
    return slice(start, bisect_left(columns, first_column + column_count, start))
