"""Row hashes. Stored versions identify their holdout by them, so no release may change them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from nightscore.dataset.labels import read_numbers
from nightscore.model.features import is_text
from nightscore.model.kernels.jit import compile_inline, compile_kernel
from nightscore.model.vectors import SparseRows, is_vector, make_read_only, read_vectors
from nightscore.tables.keys import normalize_key_for_hashing
from nightscore.tables.source import decode_dictionary

HASH_COLUMN = "nightscore.digest"  # precomputed hashes, in place of the columns that they cover
_NAN_BITS = np.uint64(0x7FF8 << 48)


def hash_rows(table: pa.Table, columns: Sequence[str], is_keyed: bool) -> np.ndarray:
    """Hash the values of `columns` in each row of `table`, ignoring column order and type width.

    With `is_keyed`, the columns are keys, and a key hashes alike as text and as a number.
    """
    if HASH_COLUMN in table.column_names:
        return table[HASH_COLUMN].to_numpy()
    hashes = np.zeros(table.num_rows, np.uint64)
    if not table.num_rows:
        return hashes
    for name in sorted(columns):
        column = table[name]
        if is_keyed:
            column = normalize_key_for_hashing(decode_dictionary(column))
        if pa.types.is_timestamp(column.type):
            column = column.cast(pa.timestamp("us", column.type.tz), safe=False)
        storage_type = getattr(column.type, "storage_type", column.type)
        if is_text(column.type) or pa.types.is_temporal(column.type):
            _hash_bytes(column.cast(pa.large_string()), hashes)
        elif "binary" in str(storage_type):
            _hash_bytes(column.cast(storage_type), hashes)
        elif is_vector(column.type):
            _hash_vectors(read_vectors(column, name)[0], hashes)
        else:
            _hash_numbers(make_read_only(read_numbers(table, name, "key")), hashes)
    return hashes


def map_to_unit_interval(hashes: np.ndarray, is_keyed: bool) -> np.ndarray:
    """Map `hashes` to uniform numbers in [0, 1). With `is_keyed`, equal hashes share a number."""
    values = hashes.copy()
    if not is_keyed:
        # Duplicates are numbered. Otherwise a table with few distinct rows would have all copies
        # of a row on one side of a split.
        ordered = np.sort(hashes)
        if (ordered[1:] == ordered[:-1]).any():
            occurrences = np.arange(len(hashes)) - np.searchsorted(ordered, ordered)
            values[np.argsort(hashes, kind="stable")] += occurrences.astype(np.uint64)
    _mix_all(values)
    return (values >> np.uint64(11)) / 2.0**53


@compile_inline
def _mix_bits(value: np.uint64) -> np.uint64:
    """Apply the finalizer of SplitMix64."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@compile_kernel
def _mix_all(values: np.ndarray) -> None:
    for row in range(len(values)):
        values[row] = _mix_bits(values[row])


@compile_kernel
def _hash_numbers(values: np.ndarray, hashes: np.ndarray) -> None:
    """Combine `values` into `hashes`. All NaNs hash alike, and so do 0.0 and -0.0."""
    for row in range(len(values)):
        value = np.float64(values[row] + 0.0)
        bits = value.view(np.uint64) if value == value else _NAN_BITS
        hashes[row] = _mix_bits(hashes[row] ^ _mix_bits(bits))


@compile_kernel
def _hash_lists(offsets: np.ndarray, items: np.ndarray, hashes: np.ndarray) -> None:
    for row in range(len(hashes)):
        list_hash = np.uint64(offsets[row + 1] - offsets[row])
        for index in range(offsets[row], offsets[row + 1]):
            list_hash = _mix_bits(list_hash) + np.uint64(items[index])
        hashes[row] = _mix_bits(hashes[row] ^ _mix_bits(list_hash))


def _hash_bytes(column: pa.ChunkedArray, hashes: np.ndarray) -> None:
    """Combine `column` into `hashes`. Null hashes as the empty string."""
    array = column.cast(pa.large_binary()).fill_null(b"").combine_chunks()
    _, offset_buffer, data_buffer = array.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[array.offset :]
    data = np.frombuffer(data_buffer or b"", np.uint8)
    _hash_lists(make_read_only(offsets), make_read_only(data), hashes)


def _hash_vectors(rows: SparseRows, hashes: np.ndarray) -> None:
    rows = rows.where(rows.values != 0)
    entry_hashes = rows.indices.astype(np.uint64)
    _hash_numbers(rows.values, entry_hashes)
    _hash_lists(rows.offsets, make_read_only(entry_hashes), hashes)
