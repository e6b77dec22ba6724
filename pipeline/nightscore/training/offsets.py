"""Reads the `offset` column, which training adds to every row's margin."""

import numpy as np
import pyarrow as pa

from nightscore.errors import DataError
from nightscore.model.features import is_number


def read_offsets(table: pa.Table, name: str | None) -> np.ndarray | None:
    """Return the column `name` of `table` as float64, or None if `name` is None."""
    if name is None:
        return None
    column = table[name]
    if not (is_number(column.type) or pa.types.is_null(column.type)):
        raise DataError(f"The offset {name!r} has the type {column.type}. Store it as numbers.")
    offsets = column.cast(pa.float64(), safe=False).to_numpy()
    if invalid_count := np.count_nonzero(~np.isfinite(offsets)):
        raise DataError(
            f"The offset {name!r} is null or infinite in {invalid_count:,} of {len(offsets):,} "
            "rows. Give every row a finite offset, or exclude those rows."
        )
    return offsets
