"""Arrow, pandas and NumPy input behind one interface: a batch that can be sliced and encoded."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from nightscore.errors import DataError, format_values, summarize_error
from nightscore.model.columns import find_columns
from nightscore.model.dtype_rules import FLOAT64, DtypeResolver
from nightscore.model.features import Feature
from nightscore.model.preprocessing import VectorElements, apply_steps, encode_nulls
from nightscore.model.vectors import convert_scipy_matrix, to_arrow_array

_NUMERIC_KINDS = "fiub"  # NumPy's dtype kinds for floats, integers and Booleans
# The types that float32 represents exactly, by Arrow's type ID.
NARROW_DTYPES = {
    pa.from_numpy_dtype(dtype).id: np.dtype(dtype)
    for dtype in (np.bool_, np.int8, np.uint8, np.int16, np.uint16, np.float16, np.float32)
}
_TRANSPOSE_ROWS = 512  # few enough that they stay in the cache while every column is copied


@dataclass(frozen=True)
class ColumnBatch:
    """Input columns as Arrow arrays, in the order in which they were requested."""

    arrays: list[pa.Array | pa.ChunkedArray]
    names: Sequence[str]
    is_from_pandas: bool = False  # if so, a dictionary's indices are the codes of a category
    get_pandas_dtypes: Callable[[], Iterable[Any]] = tuple  # a function, since that takes time

    def __len__(self) -> int:
        return len(self.arrays[0])

    def slice(self, start: int, stop: int) -> ColumnBatch:
        """Return the rows from `start` up to `stop`, without copying."""
        return replace(self, arrays=[array.slice(start, stop - start) for array in self.arrays])

    def take(self, row_indices: np.ndarray) -> ColumnBatch:
        """Return a copy of the rows `row_indices`."""
        indices = to_arrow_array(row_indices)
        return replace(self, arrays=[take_values(array, indices) for array in self.arrays])

    def encode(self, inputs: Sequence[tuple[Feature, int]], out: np.ndarray) -> list[int]:
        """Fill one row of `out` for each (feature, column index) of `inputs`.

        Returns each input's count of unseen levels.
        """
        return [
            self._encode_with_steps(feature, column_index, row)
            if feature.steps
            else feature.encode(self.arrays[column_index], row, is_from_pandas=self.is_from_pandas)
            for (feature, column_index), row in zip(inputs, out, strict=True)
        ]

    def read_raw_values(self, feature: Feature, column_index: int) -> tuple[np.ndarray, int]:
        """Return the float64 values of `feature` before its steps, and its unseen-level count.

        The values of a vector column are its `SparseRows.lengths`.
        """
        if feature.size:
            elements, oversized_count = self._read_vector_column(feature, column_index)
            return elements.lengths.copy(), oversized_count
        values = np.empty(len(self))
        return values, feature.encode(self.arrays[column_index], values)

    def _encode_with_steps(self, feature: Feature, column_index: int, out: np.ndarray) -> int:
        values, unseen_count = self.read_raw_values(feature, column_index)
        first_step, *later_steps = feature.steps
        if feature.size:
            elements, _ = self._read_vector_column(feature, column_index)
            elements.read_element(first_step.operand, values)
        elif feature.levels is not None:
            encode_nulls(self.arrays[column_index], first_step.operand, values)
        apply_steps(feature.steps if feature.is_number else later_steps, values, self._resolver)
        with np.errstate(over="ignore"):
            out[: len(values)] = values
        return unseen_count

    def _read_vector_column(
        self, feature: Feature, column_index: int
    ) -> tuple[VectorElements, int]:
        key = (column_index, feature.size)
        if key not in self._vector_columns:
            rows, oversized_count = feature.read_vectors(self.arrays[column_index])
            self._vector_columns[key] = (VectorElements(rows), oversized_count)
        return self._vector_columns[key]

    @cached_property
    def _resolver(self) -> DtypeResolver:
        dtypes = {
            name: NARROW_DTYPES.get(array.type.id, FLOAT64)
            for name, array in zip(self.names, self.arrays, strict=True)
        }
        for name, dtype in zip(self.names, self.get_pandas_dtypes(), strict=False):
            if not isinstance(dtype, np.dtype):  # scikit-learn reads a nullable type as float64
                dtypes[name] = FLOAT64
        # A column that the pipeline drops is not read, and must not widen the others' type.
        return DtypeResolver(dtypes, default_dtype=np.int8)

    @cached_property
    def _vector_columns(self) -> dict[tuple[int, int | None], tuple[VectorElements, int]]:
        """Trees have a feature for each entry of a vector, but the column is parsed once."""
        return {}

    def view_column(self, column_index: int, dtype: type) -> np.ndarray | None:
        """Return a column without copying, if it is one chunk of `dtype` without nulls."""
        array = self.arrays[column_index]
        if isinstance(array, pa.ChunkedArray) and array.num_chunks == 1:
            array = array.chunk(0)
        if isinstance(array, pa.ChunkedArray) or array.null_count:
            return None
        if array.type != pa.from_numpy_dtype(dtype):
            return None
        byte_offset = array.offset * array.type.byte_width
        return np.frombuffer(array.buffers()[1], dtype, len(array), byte_offset)

    def fits_float32(self, inputs: Sequence[tuple[Feature, int]]) -> bool:
        """Return whether the column types prove that float32 rounds no value of `inputs`."""
        return all(
            feature.levels is not None
            or (not feature.steps and self.arrays[column_index].type.id in NARROW_DTYPES)
            for feature, column_index in inputs
        )


@dataclass(frozen=True)
class MatrixBatch:
    """A `ColumnBatch` for plain numbers. One copy encodes every column, for small batches."""

    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    def slice(self, start: int, stop: int) -> MatrixBatch:
        """Return the rows from `start` up to `stop`, without copying."""
        return MatrixBatch(self.values[start:stop])

    def encode(self, inputs: Sequence[tuple[Feature, int]], out: np.ndarray) -> list[int]:
        """Fill one row of `out` for each of `inputs`, as `ColumnBatch.encode` does."""
        columns: slice | list[int] = slice(None)
        if len(inputs) < self.values.shape[1]:
            columns = [column_index for _, column_index in inputs]
        with np.errstate(over="ignore"):
            for start in range(0, len(self.values), _TRANSPOSE_ROWS):
                rows = self.values[start : start + _TRANSPOSE_ROWS, columns]
                out[:, start : start + len(rows)] = rows.T
        return [0] * len(inputs)

    def fits_float32(self, inputs: Sequence[tuple[Feature, int]]) -> bool:
        """Return whether the dtype proves that float32 rounds no value of `inputs`."""
        return np.can_cast(self.values.dtype, np.float32)


@dataclass(frozen=True)
class EncodedBatch:
    """A `ColumnBatch` whose features are already encoded."""

    values: Mapping[Feature, np.ndarray]

    def __len__(self) -> int:
        return len(next(iter(self.values.values())))

    def encode(self, inputs: Sequence[tuple[Feature, int]], out: np.ndarray) -> None:
        """Fill one row of `out` for each of `inputs`, as `ColumnBatch.encode` does."""
        with np.errstate(over="ignore"):
            for (feature, _), row in zip(inputs, out, strict=True):
                values = self.values[feature]
                if feature.steps and feature.is_number:
                    values = values.astype(np.float64)
                    apply_steps(feature.steps, values)
                elif feature.steps:  # an encoded category no longer tells null from unseen
                    values = np.nan_to_num(values, nan=feature.steps[0].operand)
                row[: len(self)] = values


type Batch = ColumnBatch | MatrixBatch


def take_values(array: pa.Array | pa.ChunkedArray, indices: Any) -> pa.Array | pa.ChunkedArray:
    """Return `array.take(indices)`. Views, which Arrow's `take` does not support, are converted."""
    plain_types = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    if array.type.id in {view_type.id for view_type in plain_types}:
        array = array.cast(plain_types[array.type])
    return array.take(indices)


def read_input(table: Any, names: list[str], *, plain_numbers: bool) -> Batch:
    """Return the columns `names` of `table`.

    `plain_numbers` states that no feature has levels or sentinels, so a matrix needs no encoding.
    """
    if plain_numbers and isinstance(table, np.ndarray):
        _check_matrix_shape(table, names)
        if table.dtype.kind in _NUMERIC_KINDS and not np.ma.isMaskedArray(table):
            return MatrixBatch(np.asarray(table))
    return read_columns(table, names)


def read_columns(table: Any, names: list[str]) -> ColumnBatch:
    """Return the columns `names` of `table`, which is any input that `Model.predict` accepts."""
    if isinstance(table, pa.Table | pa.RecordBatch):
        indices = find_columns(names, table.schema.names)
        return ColumnBatch([table.column(index) for index in indices], names)
    if isinstance(table, np.ndarray):
        _check_matrix_shape(table, names)
        return ColumnBatch(list(map(_convert_column, table.T, names, strict=True)), names)
    if hasattr(table, "tocsr") and len(names) == 1:
        return ColumnBatch([convert_scipy_matrix(table)], names)
    if hasattr(table, "iloc") and table.ndim == 2:
        return _read_pandas_columns(table, names)
    if hasattr(table, "__arrow_c_stream__") and not hasattr(table, "iloc"):
        return read_columns(pa.table(table), names)
    raise DataError(
        f"Cannot score a {type(table).__name__}. Pass a pandas DataFrame, an Arrow table or a "
        "NumPy matrix; for a Spark DataFrame, call nightscore.score."
    )


def convert_series(series: Any) -> pa.Array:
    """Convert a pandas `series`, which may be sparse. The intervals of `pandas.cut` become text."""
    if hasattr(series.dtype, "fill_value"):
        series = series.sparse.to_dense()
    elif hasattr(getattr(series.dtype, "categories", None), "closed"):
        series = series.cat.rename_categories(str)
    return pa.array(series, from_pandas=True)


def check_matrix_is_unambiguous(matrix: np.ndarray, features: Sequence[Feature]) -> None:
    """Raise DataError if `matrix` could contain either the levels of `features` or codes."""
    if matrix.dtype.kind not in _NUMERIC_KINDS:
        return
    for feature in features:
        if any(str(level) != str(code) for code, level in enumerate(feature.levels or ())):
            raise DataError(
                f"A numeric matrix could contain the levels of {feature.name!r}, which are "
                f"{format_values(feature.levels or ())}, or their codes 0, 1, and so on. Pass a "
                "pandas DataFrame or an Arrow table that contains the levels."
            )


def _read_pandas_columns(frame: Any, names: list[str]) -> ColumnBatch:
    labels = frame.columns.tolist()
    texts = [str(label) for label in labels]
    # XGBoost joins the parts of a MultiIndex label with spaces.
    if frame.columns.nlevels > 1 and not set(names) <= set(texts):
        texts = [" ".join(map(str, label)) for label in labels]
    indices = find_columns(names, texts)
    arrays = [_convert_column(frame[labels[index]], texts[index]) for index in indices]
    return ColumnBatch(
        arrays, names, is_from_pandas=True, get_pandas_dtypes=lambda: frame.dtypes.iloc[indices]
    )


def _check_matrix_shape(matrix: np.ndarray, names: list[str]) -> None:
    if matrix.ndim != 2 or matrix.shape[1] != len(names):
        raise DataError(
            f"The array has shape {matrix.shape}, but the model needs (rows, {len(names)}), "
            f"with the columns {format_values(names)}."
        )


def _convert_column(column: Any, name: str) -> pa.Array:
    try:
        values = column if isinstance(column, np.ndarray) else column.values
        if isinstance(values, np.ndarray) and values.dtype.kind in _NUMERIC_KINDS:
            # Converting NaN to null takes time. Only an all-NaN column needs it, since an
            # all-null column is accepted whatever its type.
            starts_with_nan = bool(len(values) and values[0] != values[0])
            return pa.array(values, from_pandas=starts_with_nan)
        return convert_series(column)
    except (pa.ArrowException, OverflowError) as error:
        raise DataError(
            f"Column {name!r} mixes types ({summarize_error(error)}). Convert it to one type."
        ) from error
