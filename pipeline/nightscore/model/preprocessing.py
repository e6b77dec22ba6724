"""Operations of an imported pipeline that run between a feature's encoding and the predictor.

Drift checks and baselines see the encoded values before these steps, as the table has them.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nightscore.model.dtype_rules import FLOAT64, DtypeResolver, DtypeRule
from nightscore.model.vectors import SparseRows

type Operation = Literal[
    "element",  # take the entry at this index of a vector column; only as the first step
    "encode_null",  # give a null category this code, unlike an unseen level; only as the first step
    "impute",  # replace NaN
    "mask",  # replace this value with NaN, comparing as float32
    "is_missing",  # 1 for NaN, and else 0
    "add",
    "multiply",
    "divide",
    "maximum",
    "minimum",
]


class Step(NamedTuple):
    """One operation, whose input and result are rounded to the type that `dtype` gives."""

    operation: Operation
    operand: float = 0.0
    dtype: DtypeRule | None = None  # None is float64
    rounds_operand: bool = False  # whether `operand` is rounded to that type too


_FUNCTIONS: dict[Operation, Callable[[np.ndarray, float], Any]] = {
    "impute": lambda x, operand: np.putmask(x, np.isnan(x), operand),
    "mask": lambda x, operand: np.putmask(x, x.astype(np.float32) == np.float32(operand), np.nan),
    "is_missing": lambda x, _: np.copyto(x, np.isnan(x)),
    "add": lambda x, operand: np.add(x, operand, out=x),
    "multiply": lambda x, operand: np.multiply(x, operand, out=x),
    "divide": lambda x, operand: np.divide(x, operand, out=x),
    "maximum": lambda x, operand: np.maximum(x, operand, out=x),
    "minimum": lambda x, operand: np.minimum(x, operand, out=x),
}


def are_steps_valid(steps: Sequence[Step], level_count: int | None, size: int | None) -> bool:
    """Return whether `steps` suit a feature with `level_count` levels, or vectors of `size`."""
    if not steps:
        return True
    if level_count is not None:
        return list(steps) == [Step("encode_null", level_count)]
    if size is not None:
        (operation, index, *_), *steps = steps
        if operation != "element" or not isinstance(index, int) or not 0 <= index < size:
            return False
    return all(
        step.operation in _FUNCTIONS and isinstance(step.operand, int | float) for step in steps
    )


def apply_steps(
    steps: Sequence[Step], values: np.ndarray, resolver: DtypeResolver | None = None
) -> None:
    """Apply `steps`, none of which reads a column, to the float64 `values` in place.

    `resolver` has the dtypes of the table's columns, which default to float64.
    """
    resolver = resolver or DtypeResolver()
    with np.errstate(all="ignore"):
        for operation, operand, rule, rounds_operand in steps:
            dtype = resolver.resolve_rule(rule) if rule else FLOAT64
            rounded_values = values.astype(dtype, copy=False)
            operand_type = dtype.type if rounds_operand else np.float64
            _FUNCTIONS[operation](rounded_values, operand_type(operand))
            if rounded_values is not values:
                values[:] = rounded_values


def encode_nulls(column: pa.Array | pa.ChunkedArray, code: float, values: np.ndarray) -> None:
    """Set `values` to `code` in the rows where `column` is null or NaN."""
    is_null = pc.is_null(column, nan_is_null=True).cast(pa.int8())
    if isinstance(is_null, pa.ChunkedArray):
        is_null = is_null.combine_chunks()
    if len(values):
        np.putmask(values, np.from_dlpack(is_null).view(np.bool_), code)


class VectorElements:
    """The entries of the vectors `rows`, grouped by index so that each can be read as a column."""

    def __init__(self, rows: SparseRows) -> None:
        self.lengths = rows.lengths
        # NumPy sorts 16-bit integers in linear time.
        key_type = np.min_scalar_type(rows.indices.max(initial=0))
        order = np.argsort(rows.indices.astype(key_type), kind="stable")
        self._indices = rows.indices[order]
        self._row_numbers = rows.row_numbers[order]
        self._values = rows.values[order]

    def read_element(self, index: float, out: np.ndarray) -> None:
        """Write the entry at `index` of every vector to `out`. An absent entry is zero."""
        start, stop = self._indices.searchsorted(np.array([index, index + 1], np.int32))
        out[:] = 0
        out[self._row_numbers[start:stop]] = self._values[start:stop]
