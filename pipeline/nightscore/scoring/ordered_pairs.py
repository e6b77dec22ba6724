"""Pairs of features that have one order in every row, as a start and an end time do."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations

import numpy as np

MAX_ORDERED_FEATURES = 32

_MIN_UNEQUAL_ROWS = 20
_MAX_VIOLATION_FRACTION = 0.01
_MIN_OVERLAP_FRACTION = 0.05


def find_ordered_pairs(columns: Mapping[str, np.ndarray]) -> list[list[str]]:
    """Return the names of the lower and the higher one of each ordered pair of numeric `columns`.

    The order must not hold between different rows. Otherwise it says only that the two ranges are
    apart, which drift can change.
    """
    row_count = len(next(iter(columns.values()), ()))
    permutation = np.random.default_rng(0).permutation(row_count)
    return [
        [lower, higher]
        for lower, higher in permutations(columns, 2)
        if _is_ordered(columns[lower], columns[higher])
        and np.mean(columns[lower] > columns[higher][permutation]) >= _MIN_OVERLAP_FRACTION
    ]


def iter_reversed_pairs(
    pairs: Sequence[Sequence[str]], columns: Mapping[str, np.ndarray]
) -> Iterator[Sequence[str]]:
    """Yield the `pairs` from `find_ordered_pairs` that have the opposite order in `columns`."""
    return (pair for pair in pairs if _is_ordered(columns[pair[1]], columns[pair[0]]))


def _is_ordered(lower: np.ndarray, higher: np.ndarray) -> bool:
    ordered_count = np.count_nonzero(lower < higher)
    violation_count = np.count_nonzero(lower > higher)
    max_violation_count = _MAX_VIOLATION_FRACTION * ordered_count
    return bool(ordered_count >= _MIN_UNEQUAL_ROWS and violation_count <= max_violation_count)
