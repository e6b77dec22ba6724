"""Vector columns in Spark ML's layout, which keeps sparse features sparse."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nightscore.errors import DataError

# `type` is 0 for a sparse vector, and 1 for a dense vector, which has only `values`.
VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)
MAX_VECTOR_SIZE = 1 << 26
_FIELD_NAMES = [field.name for field in VECTOR]


class SparseRows(NamedTuple):
    """A CSR matrix: row r has the `values` at the `indices` from offsets[r] to offsets[r + 1]."""

    offsets: np.ndarray  # int64
    indices: np.ndarray  # int32
    values: np.ndarray  # float64

    @classmethod
    def from_arrays(
        cls, offsets: np.ndarray, indices: np.ndarray, values: np.ndarray
    ) -> SparseRows:
        """Convert `offsets`, `indices` and `values` to the types that the kernels expect."""
        return cls(
            make_read_only(np.ascontiguousarray(offsets, np.int64)),
            make_read_only(np.ascontiguousarray(indices, np.int32)),
            make_read_only(np.ascontiguousarray(values, np.float64)),
        )

    @property
    def row_numbers(self) -> np.ndarray:
        """The row of each stored value."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    @property
    def lengths(self) -> np.ndarray:
        """Each row's count of stored values, or NaN for none. Histograms of vectors count this."""
        lengths = np.diff(self.offsets)
        return np.where(lengths, lengths, np.nan)

    def where(self, mask: np.ndarray) -> SparseRows:
        """Return the same rows with only the stored values that `mask` selects."""
        if mask.all():
            return self
        offsets = compute_offsets(mask)[self.offsets]
        return self.from_arrays(offsets, self.indices[mask], self.values[mask])

    def to_arrow(self, size: int | None) -> pa.Array:
        """Return an array of sparse vectors of length `size`, or of unstated length for None."""
        row_count = len(self.offsets) - 1
        offsets = to_arrow_array(self.offsets.astype(np.int32))
        if size is None:
            sizes = pa.nulls(row_count, pa.int32())
        else:
            sizes = to_arrow_array(np.full(row_count, size, np.int32))
        children = [
            to_arrow_array(np.zeros(row_count, np.int8)),
            sizes,
            pa.ListArray.from_arrays(offsets, to_arrow_array(self.indices)),
            pa.ListArray.from_arrays(offsets, to_arrow_array(self.values)),
        ]
        return pa.StructArray.from_arrays(children, fields=list(VECTOR))


def is_vector(column_type: pa.DataType) -> bool:
    """Return whether `column_type` has the layout of `VECTOR`, with any integer or float widths."""
    if not pa.types.is_struct(column_type):
        return False
    if [field.name for field in column_type] != _FIELD_NAMES:
        return False
    tag_type, size_type, *list_types = (field.type for field in column_type)
    if not all(pa.types.is_list(item) or pa.types.is_large_list(item) for item in list_types):
        return False
    index_type, value_type = (list_type.value_type for list_type in list_types)
    has_integers = all(map(pa.types.is_integer, (tag_type, size_type, index_type)))
    return has_integers and pa.types.is_floating(value_type)


def read_vectors(
    column: pa.Array | pa.ChunkedArray, name: str, *, keeps_nan: bool = False
) -> tuple[SparseRows, np.ndarray]:
    """Return the finite values of the vector `column`, and the distinct sizes that its rows state.

    A null row has no values. `name` is the column's name, for error messages.
    `keeps_nan` keeps the values that are not finite too.
    """
    if column.null_count == len(column):
        empty = np.empty(0)
        return SparseRows.from_arrays(np.zeros(len(column) + 1), empty, empty), empty
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    tags, stated_sizes, index_lists, value_lists = column.flatten()
    value_counts = _get_list_lengths(value_lists)
    is_dense = _to_numpy(tags) == 1
    offsets = compute_offsets(value_counts)
    indices = _to_numpy(index_lists.flatten())
    sizes = np.where(is_dense, value_counts, _to_numpy(stated_sizes))
    sizes = np.unique(sizes[~np.isnan(sizes)])
    max_size = sizes[-1] if len(sizes) else MAX_VECTOR_SIZE
    do_lengths_match = (_get_list_lengths(index_lists) == value_counts * ~is_dense).all()
    if not (do_lengths_match and (indices >= 0).all() and (indices < max_size).all()):
        raise DataError(
            f"Column {name!r} has a vector whose indices do not fit its size or its values. "
            "Check the job that writes the column."
        )
    if is_dense.any():
        sparse_indices = indices
        indices = np.arange(offsets[-1]) - np.repeat(offsets[:-1], value_counts)
        indices[np.repeat(~is_dense, value_counts)] = sparse_indices
    rows = SparseRows.from_arrays(offsets, indices, _to_numpy(value_lists.flatten()))
    return rows if keeps_nan else rows.where(np.isfinite(rows.values)), sizes


def convert_scipy_matrix(matrix: Any) -> pa.Array:
    """Return the rows of the SciPy sparse `matrix` as a vector column."""
    rows = matrix.tocsr()
    return SparseRows.from_arrays(rows.indptr, rows.indices, rows.data).to_arrow(rows.shape[1])


def compute_offsets(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return 0 followed by the cumulative sums of `counts`."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def make_read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view of `array`. Numba compiles a kernel again for a writable array."""
    view = array.view()
    view.flags.writeable = False
    return view


def to_arrow_array(values: np.ndarray) -> pa.Array:
    """Wrap the contiguous numeric array `values`, without copying it or importing pandas."""
    buffers = [None, pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def build_arrow_array(values: Sequence[Any]) -> pa.Array:
    """Return `pa.array(values)` for texts, numbers or Booleans, without importing pandas."""
    if values and isinstance(values[0], str):
        texts = [value.encode() for value in values]
        offsets = compute_offsets([len(text) for text in texts]).astype(np.int32)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(texts))]
        return pa.Array.from_buffers(pa.string(), len(texts), buffers)
    numbers = np.array(values)
    if numbers.dtype == bool:
        return to_arrow_array(numbers.view(np.int8)).cast(pa.bool_())
    return to_arrow_array(numbers)


def _get_list_lengths(lists: pa.Array) -> np.ndarray:
    return np.nan_to_num(_to_numpy(pc.list_value_length(lists))).astype(np.int64)


def _to_numpy(array: pa.Array) -> np.ndarray:
    """Arrow's own NumPy conversions import pandas, which costs a worker half a second."""
    if not array.null_count:
        return np.from_dlpack(array)
    values = np.full(len(array), np.nan)
    values[_to_numpy(array.is_valid().cast(pa.int8())) == 1] = _to_numpy(array.drop_null())
    return values
