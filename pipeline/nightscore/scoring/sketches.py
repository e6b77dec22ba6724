"""Small mergeable summaries of a scan for the checks: value magnitudes and repeated keys.

Their results do not depend on the order of the rows, or on how the rows are divided into tasks.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from nightscore.model.kernels.jit import compile_inline, compile_kernel
from nightscore.model.vectors import make_read_only
from nightscore.tables.keys import to_hashable_key
from nightscore.tables.manifest import KeySampleEntry, MagnitudeEntry

MAX_SAMPLED_KEYS = 8192
_MAX_HASH = np.uint64(2**64 - 1)
_MAX_STANDARD_ERRORS = 6
_CHUNK_ROWS = 1 << 16  # the 32-bit sums of a chunk cannot overflow
_DROPPED_BITS = 16
_FLOAT32_PRECISION = 24
_MAX_FINITE_BITS = 0x7F7FFFFF
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class MagnitudeAccumulator:
    """The geometric mean, the precision and a checksum of a column's finite, nonzero values.

    The bits of a positive float32 are nearly linear in its logarithm, so their mean gives the
    geometric mean within 6%, for the cost of an integer addition.
    """

    def __init__(self) -> None:
        # The count, the high bits of the absolute values, the checksum, and the OR of all bits.
        self._sums = np.zeros(4, np.int64)

    def update(self, values: np.ndarray) -> None:
        """Add a batch of `values`, in which NaN is missing."""
        _sum_bits(values, self._sums)

    def merge(self, other: MagnitudeAccumulator) -> None:
        """Add the accumulator `other`, which is of different rows."""
        self._sums[:3] += other._sums[:3]
        self._sums[3] |= other._sums[3]

    def to_entry(self) -> MagnitudeEntry:
        """Return the summary as a manifest stores it."""
        count, total, checksum, used_bits = self._sums.tolist()
        mean_bits = np.uint32((total << _DROPPED_BITS) // max(1, count))
        mean = float(f"{mean_bits.view(np.float32):.4g}")
        significand = used_bits | 1 << (_FLOAT32_PRECISION - 1)  # with the implicit leading bit
        trailing_zero_count = (significand & -significand).bit_length() - 1
        return {
            "mean": mean,
            "count": count,
            "checksum": checksum % 2**32,
            "precision": _FLOAT32_PRECISION - trailing_zero_count,
        }


class KeySample:
    """The keys with the lowest hashes, and the number of rows that each one has.

    All rows of a key have one hash, so a key is in the sample with all of its rows or with none.
    """

    def __init__(self) -> None:
        self._hashes = np.empty(0, np.uint64)
        self._counts = np.empty(0, np.int64)
        self._pending: list[np.ndarray] = []
        self._pending_count = 0
        self._max_hash = _MAX_HASH
        self._row_count = 0

    def update(self, columns: Sequence[pa.Array]) -> None:
        """Add a batch's key `columns`. A row with a null key is skipped."""
        hashes = _hash_keys(columns)
        self._row_count += len(hashes)
        self._pending.append(hashes[hashes <= self._max_hash])
        self._pending_count += len(self._pending[-1])
        if self._pending_count > MAX_SAMPLED_KEYS:
            self._compact()

    def merge(self, other: KeySample) -> None:
        """Add the sample `other`, which is of different rows."""
        self._row_count += other._row_count
        self._max_hash = min(self._max_hash, other._max_hash)
        self._hashes = np.concatenate([self._hashes, other._hashes])
        self._counts = np.concatenate([self._counts, other._counts])
        self._pending += other._pending
        self._compact()

    def to_entry(self) -> KeySampleEntry:
        """Return the mean number of rows for each key, which is exact for a complete sample."""
        self._compact()
        key_count = len(self._hashes)
        rows_per_key = self._counts.mean() if key_count else 1.0
        if key_count == MAX_SAMPLED_KEYS:
            # One key with a great many rows is rarely sampled, and distorts the mean if it is. The
            # range of the sampled hashes estimates the number of keys, which bounds that error.
            estimate = self._row_count * float(self._hashes[-1]) / 2.0**64 / key_count
            tolerance = 1 + _MAX_STANDARD_ERRORS / key_count**0.5
            if not estimate / tolerance <= rows_per_key <= estimate * tolerance:
                rows_per_key = max(1.0, estimate)
        return {"keys": key_count, "rows_per_key": round(float(rows_per_key), 6)}

    def _compact(self) -> None:
        new_hashes = np.concatenate([self._hashes[:0], *self._pending])
        new_hashes, new_counts = np.unique(new_hashes, return_counts=True)
        hashes = np.concatenate([self._hashes, new_hashes[:MAX_SAMPLED_KEYS]])
        counts = np.concatenate([self._counts, new_counts[:MAX_SAMPLED_KEYS]])
        hashes, indices = np.unique(hashes, return_inverse=True)
        self._hashes = hashes[:MAX_SAMPLED_KEYS]
        self._counts = np.bincount(indices, counts)[:MAX_SAMPLED_KEYS].astype(np.int64)
        self._pending = []
        self._pending_count = 0
        if len(self._hashes) == MAX_SAMPLED_KEYS:
            self._max_hash = self._hashes[-1]


def _hash_keys(columns: Sequence[pa.Array]) -> np.ndarray:
    if any(column.null_count for column in columns):
        columns = pa.record_batch(columns, [""] * len(columns)).drop_null().columns
    hashes = np.zeros(len(columns[0]), np.uint64)
    if not len(hashes):
        return hashes
    for column in map(to_hashable_key, columns):
        buffers = column.buffers()
        if column.type == pa.int64():
            values = np.frombuffer(buffers[1], np.uint64, len(column), 8 * column.offset)
            _hash_integers(make_read_only(values), hashes)
            continue
        offsets = np.frombuffer(buffers[1], np.int64, len(column) + 1, 8 * column.offset)
        data = make_read_only(np.frombuffer(buffers[2] or b"", np.uint8))
        # Element i is the 8 bytes from byte i.
        words = np.ndarray(max(0, len(data) - 7), np.uint64, data, strides=(1,))
        _hash_strings(make_read_only(offsets), data, words, hashes)
    return hashes


@compile_inline
def _mix(value: np.uint64) -> np.uint64:
    value = (value ^ (value >> np.uint64(32))) * _MULTIPLIER
    return (value ^ (value >> np.uint64(29))) * _MULTIPLIER


@compile_kernel
def _hash_integers(values: np.ndarray, hashes: np.ndarray) -> None:
    for row in range(len(hashes)):
        hashes[row] = _mix(hashes[row] + values[row] + _MULTIPLIER)


@compile_kernel
def _hash_strings(
    offsets: np.ndarray, data: np.ndarray, words: np.ndarray, hashes: np.ndarray
) -> None:
    for row in range(len(hashes)):
        start = offsets[row]
        end = offsets[row + 1]
        state = hashes[row] + np.uint64(end - start + 1) * _MULTIPLIER
        last_word = np.uint64(0)
        if end - start >= 8:
            for index in range(start, end - 8, 8):
                state = _mix(state ^ words[np.uint64(index)])
            last_word = words[np.uint64(end - 8)]
        else:
            for index in range(start, end):
                last_word = last_word << np.uint64(8) | np.uint64(data[np.uint64(index)])
        hashes[row] = _mix(state ^ last_word)


@compile_inline
def _sum_chunk_bits(values: np.ndarray, sums: np.ndarray) -> None:
    # The sums are as narrow as the values, so that the loop vectorizes at full width.
    count = total = checksum = used_bits = np.uint32(0)
    for row in range(len(values)):
        bits = np.float32(values[row]).view(np.uint32)
        # The subtraction wraps around for zero, so one comparison selects finite, nonzero values.
        is_counted = np.uint32(np.uint32(bits & 0x7FFFFFFF) - np.uint32(1)) < _MAX_FINITE_BITS
        bits = np.uint32(bits if is_counted else 0)
        used_bits = np.uint32(used_bits | bits)
        count = np.uint32(count + is_counted)
        total = np.uint32(total + (np.uint32(bits & 0x7FFFFFFF) >> _DROPPED_BITS))
        checksum = np.uint32(checksum + bits + (bits >> _DROPPED_BITS))
    sums[0] += count
    sums[1] += total
    sums[2] += checksum
    sums[3] |= used_bits


@compile_kernel
def _sum_bits(values: np.ndarray, sums: np.ndarray) -> None:
    for start in range(0, len(values), _CHUNK_ROWS):
        _sum_chunk_bits(values[start : start + _CHUNK_ROWS], sums)
