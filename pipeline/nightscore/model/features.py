"""Encodes raw columns as numbers, for training, the gate and every scoring route."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nightscore.errors import DataError, ModelError, format_values
from nightscore.model.kernels.columns import copy_with_nulls
from nightscore.model.preprocessing import Step, are_steps_valid
from nightscore.model.vectors import (
    MAX_VECTOR_SIZE,
    SparseRows,
    build_arrow_array,
    is_vector,
    read_vectors,
    to_arrow_array,
)

MAX_FLOAT32 = float(np.finfo(np.float32).max)  # replaces infinity, which a DMatrix rejects

type Levels = tuple[str, ...] | tuple[int, ...] | tuple[float, ...]

_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())
# Keyed by type ID, because hashing an Arrow type takes as long as copying thousands of values.
_NATIVE_DTYPES = {
    pa.from_numpy_dtype(dtype).id: np.dtype(dtype)
    for dtype in (np.float32, np.float64, np.int32, np.int64)
}
_EMPTY_BITMAP = np.frombuffer(b"", np.uint8)
_FLOAT64_DIGITS = 15
_INT64_DIGITS = 18
_DECIMAL128_DIGITS = 38


@dataclass(frozen=True)
class Feature:
    """One input column. Null and NaN are missing; zero is zero.

    With `levels` (all text, all integers or all floats) the feature is categorical: a value is
    encoded as its index in `levels`, and any other value is missing. Empty `levels` ignore the
    column. `sentinels` are numbers that also mean missing. They are compared after rounding to
    float32, as XGBoost compares its `missing`.

    `has_unknown_levels` marks a category of an imported model that stores only codes. It accepts
    only a pandas category, whose codes it takes.

    With `trims_text`, whitespace around a text value is ignored and an empty value is missing, as
    in a CSV file. Training sets it. An imported model matches text exactly, as its library does.

    With `size` the column contains vectors of that length, whose absent entries are zero. A linear
    model takes the whole vector, and reads NaN as zero. Trees take one entry, which `steps` select.

    `steps` are an imported pipeline's operations on the encoded values. `encode` does not apply
    them; a batch's `encode` does.
    """

    name: str
    levels: Levels | None = None
    sentinels: tuple[float, ...] = ()
    size: int | None = None
    has_unknown_levels: bool = False
    trims_text: bool = False
    steps: tuple[Step, ...] = ()

    def __post_init__(self) -> None:
        levels = self.levels or ()
        level_types = {type(level) for level in levels}
        if not (
            isinstance(self.name, str)
            and (level_types <= {str} or level_types in ({int}, {float}))
            and all(isinstance(sentinel, int | float) for sentinel in self.sentinels)
            and all(-(2**63) <= level < 2**63 for level in levels if not isinstance(level, str))
        ):
            raise ModelError(
                f"Feature {self.name!r} is invalid. Its name must be text, its levels all text or "
                "all numbers within int64, and its sentinels numbers."
            )
        if self.size is not None and not (
            isinstance(self.size, int) and 0 < self.size <= MAX_VECTOR_SIZE and self.levels is None
        ):
            raise ModelError(
                f"Feature {self.name!r} has the invalid size {self.size!r}. A vector feature has "
                f"no levels, and a size from 1 to {MAX_VECTOR_SIZE:,}."
            )
        if not are_steps_valid(self.steps, self.n_levels, self.size):
            raise ModelError(f"Feature {self.name!r} has the invalid steps {self.steps!r}.")

    @property
    def is_number(self) -> bool:
        return self.levels is None and self.size is None and not self.has_unknown_levels

    @property
    def n_levels(self) -> int | None:
        return None if self.levels is None else len(self.levels)

    @property
    def is_text(self) -> bool:
        return self.levels is not None and (not self.levels or isinstance(self.levels[0], str))

    def accepts(self, column_type: pa.DataType) -> bool:
        """Return whether the feature can encode a column of `column_type`."""
        if pa.types.is_null(column_type) or self.levels == ():
            return True
        if self.has_unknown_levels:
            return False
        if self.size:
            return is_vector(column_type)
        if self.is_text:
            is_exact_integer = pa.types.is_integer(column_type) or (
                column_type == pa.float64() and self._max_level_length <= _FLOAT64_DIGITS
            )
            return (
                is_text(column_type)
                or _is_binary(column_type)
                or (is_exact_integer and self._has_integer_text_levels)
                or self._matches_as_numbers(column_type)
            )
        return is_number(column_type)

    def check_type(self, column_type: pa.DataType) -> None:
        """Raise DataError unless the feature can encode a column of `column_type`."""
        if self.accepts(column_type):
            return
        if self.has_unknown_levels:
            raise DataError(format_unknown_levels_error([self.name]))
        expected = "text" if self.is_text else "numbers"
        if self.size:
            expected = "vectors"
        raise DataError(
            f"Column {self.name!r} has the type {column_type}, but the model was trained on "
            f"{expected}. Restore the column's type, or retrain the model on the new type."
        )

    def encode(
        self, column: pa.Array | pa.ChunkedArray, out: np.ndarray, *, is_from_pandas: bool = False
    ) -> int:
        """Write `column` to `out` (float32 or float64), with NaN for missing values.

        Returns the number of rows with an unseen level. `is_from_pandas` states that the indices of
        a dictionary are the codes of a pandas category, and not an artifact of a file.
        """
        if self.has_unknown_levels and is_from_pandas and pa.types.is_dictionary(column.type):
            codes = pa.chunked_array([column] if isinstance(column, pa.Array) else column)
            plain_feature = Feature(self.name, sentinels=self.sentinels)
            return plain_feature.encode(codes.combine_chunks().indices, out)
        unseen_count = 0
        start = 0
        for chunk in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
            stop = start + len(chunk)
            unseen_count += self._encode_chunk(chunk, out[start:stop])
            start = stop
        return unseen_count

    def read_vectors(self, column: pa.Array | pa.ChunkedArray) -> tuple[SparseRows, int]:
        """Return the entries of a vector `column`, and how many rows had entries beyond `size`."""
        if column.null_count < len(column):
            self.check_type(column.type)
        rows, sizes = read_vectors(column, self.name, keeps_nan=bool(self.steps))
        wrong_sizes = sizes[sizes != self.size]
        if len(wrong_sizes):
            raise DataError(
                f"Column {self.name!r} has a vector of size {wrong_sizes[0]:,.0f}, but the model "
                f"expects {self.size:,}. Give every vector the size that it had in training."
            )
        is_in_range = rows.indices < self.size
        if is_in_range.all():
            return rows, 0
        return rows.where(is_in_range), len(np.unique(rows.row_numbers[~is_in_range]))

    def mask_sentinels(self, values: np.ndarray) -> None:
        """Replace the sentinels in `values` with NaN, in place."""
        for sentinel in self.sentinels:
            with np.errstate(over="ignore"):
                values[values.astype(np.float32, copy=False) == np.float32(sentinel)] = np.nan

    def _encode_chunk(self, chunk: pa.Array, out: np.ndarray) -> int:
        # The type of an all-null column means nothing: pandas makes it float.
        if chunk.null_count == len(chunk) or self.levels == ():
            out[:] = np.nan
            return 0
        if not (self.is_number and chunk.type.id in _NATIVE_DTYPES):
            self.check_type(chunk.type)
        if self.levels is None:
            _copy_numbers(chunk, out)
            self.mask_sentinels(out)
            return 0
        if pa.types.is_dictionary(chunk.type):
            codes = self._find_codes(chunk.dictionary).take(chunk.indices)
        else:
            codes = self._find_codes(chunk)
        _copy_numbers(codes, out)
        unseen_count = codes.null_count - pc.is_null(chunk, nan_is_null=True).true_count
        if unseen_count and self.trims_text and is_text(chunk.type):
            return self._encode_trimmed(chunk, out)
        return max(0, unseen_count)  # NaN may be a level

    def _encode_trimmed(self, chunk: pa.Array, out: np.ndarray) -> int:
        """Look up the rows that are NaN in `out` again, trimmed. Return how many are unseen."""
        rows = np.flatnonzero(np.isnan(out))
        if chunk.type == pa.string_view():  # Arrow has no `take` for it
            chunk = chunk.cast(pa.large_string())
        values = chunk.take(to_arrow_array(rows)).cast(pa.large_string())
        values = pc.utf8_trim_whitespace(values)
        codes = self._find_codes(values)
        trimmed_codes = np.empty(len(rows), out.dtype)
        _copy_numbers(codes, trimmed_codes)
        out[rows] = trimmed_codes
        has_text = pc.binary_length(values).cast(pa.bool_())
        return has_text.true_count - (len(codes) - codes.null_count)

    def _find_codes(self, values: pa.Array) -> pa.Array:
        if values.type in _BINARY_TYPES:  # text that a file does not annotate as UTF-8
            levels = self._level_array.cast(pa.large_binary())
            return pc.index_in(values.cast(pa.large_binary()), value_set=levels)
        if self.is_text and self._matches_as_numbers(values.type):
            number_type = values.type if pa.types.is_floating(values.type) else pa.float64()
            if pa.types.is_decimal(values.type):
                number_type = pa.decimal256(2 * _DECIMAL128_DIGITS, _DECIMAL128_DIGITS)
            levels = self._level_array.cast(number_type, safe=False)
            return pc.index_in(values.cast(number_type, safe=False), value_set=levels)
        if self.is_text and values.type != pa.float64():
            values = values.cast(pa.large_string())
        elif not pa.types.is_integer(values.type) or self._level_array.type == pa.float64():
            # One null turns a pandas integer column into floats. Adding 0.0 turns -0.0 into 0.0.
            levels = self._level_array.cast(pa.float64(), safe=False)
            return pc.index_in(pc.add(values.cast(pa.float64()), 0.0), value_set=levels)
        return pc.index_in(values, value_set=self._level_array)

    def _matches_as_numbers(self, column_type: pa.DataType) -> bool:
        """Whether the levels are the text that Spark's StringIndexer made of such a column."""
        if pa.types.is_decimal(column_type):
            return self._has_integer_text_levels or (
                self._has_fractional_text_levels and "NaN" not in (self.levels or ())
            )
        is_wide_float = column_type in (pa.float32(), pa.float64())
        return is_wide_float and self._has_fractional_text_levels

    @cached_property
    def _has_fractional_text_levels(self) -> bool:
        levels = [str(level) for level in self.levels or ()]
        pattern = r"-?(0|[1-9][0-9]*)(\.[0-9]+|(\.[0-9]+)?E-?[0-9]{1,3})|NaN"
        if self.trims_text or not all(re.fullmatch(pattern, level) for level in levels):
            return False
        return len(set(map(float, levels))) == len(levels)

    @cached_property
    def _has_integer_text_levels(self) -> bool:
        """True where Spark indexed an integer column, or training read codes from a text file."""
        return bool(self.levels) and all(
            re.fullmatch(r"0|-?[1-9][0-9]*", str(level)) for level in self.levels or ()
        )

    @cached_property
    def _max_level_length(self) -> int:
        return max((len(str(level)) for level in self.levels or ()), default=0)

    @cached_property
    def _level_array(self) -> pa.Array:
        levels = build_arrow_array(self.levels or ())
        return levels.cast(pa.large_string()) if self.is_text else levels


@lru_cache
def is_text(column_type: pa.DataType) -> bool:
    """Return whether `column_type` is a string type, or a dictionary of one."""
    if pa.types.is_dictionary(column_type):
        return is_text(column_type.value_type)
    return column_type in (pa.string(), pa.large_string(), pa.string_view())


@lru_cache
def is_number(column_type: pa.DataType) -> bool:
    """Return whether `column_type` is a numeric or Boolean type, or a dictionary of one."""
    if pa.types.is_dictionary(column_type):
        return is_number(column_type.value_type)
    return (
        pa.types.is_floating(column_type)
        or pa.types.is_integer(column_type)
        or pa.types.is_boolean(column_type)
        or pa.types.is_decimal(column_type)
    )


def clip_to_finite(values: np.ndarray) -> np.ndarray:
    """Return `values` clipped to the finite range of float32."""
    return values.clip(-MAX_FLOAT32, MAX_FLOAT32)


def check_no_vectors(features: Iterable[Feature]) -> None:
    """Raise ModelError if one of `features` is a vector column."""
    for feature in features:
        if feature.size and not feature.steps:
            raise ModelError(
                f"Feature {feature.name!r} is a column of vectors, which only a linear model takes."
            )


def format_unknown_levels_error(names: list[str]) -> str:
    """Return the message for the categorical features `names`, whose levels are not known."""
    return (
        f"The model stores category codes but no levels for {format_values(names)}. List each "
        f"column's levels in training order, as in {{{names[0]!r}: ['a', 'b']}}, or write "
        f"{{{names[0]!r}: 'codes'}} if it contains the codes. Pass that as --levels FILE, or as "
        "nightscore.load(model, levels=...)."
    )


def _is_binary(column_type: pa.DataType) -> bool:
    if pa.types.is_dictionary(column_type):
        return column_type.value_type in _BINARY_TYPES
    return column_type in _BINARY_TYPES


def _copy_numbers(chunk: pa.Array, out: np.ndarray) -> None:
    if dtype := _NATIVE_DTYPES.get(chunk.type.id):
        bitmap, data = chunk.buffers()
        values = np.frombuffer(data, dtype, len(chunk), dtype.itemsize * chunk.offset)
    elif pa.types.is_dictionary(chunk.type):
        return _copy_numbers(chunk.dictionary_decode(), out)
    elif pa.types.is_decimal(chunk.type) and chunk.type.precision <= _DECIMAL128_DIGITS:
        bitmap = chunk.buffers()[0]
        decimal_type = pa.decimal128(chunk.type.precision, chunk.type.scale)
        values = _convert_decimals(chunk.cast(decimal_type))
    else:
        return _copy_numbers(chunk.cast(pa.float64(), safe=False), out)
    validity = np.frombuffer(bitmap, np.uint8) if chunk.null_count else _EMPTY_BITMAP
    # Numba would compile the kernel a second time for writable arrays.
    values.setflags(write=False)
    validity.setflags(write=False)
    return copy_with_nulls(values, validity, chunk.offset, out)


def _convert_decimals(chunk: pa.Array) -> np.ndarray:
    """One division rounds correctly up to 15 digits. Arrow's cast does not, and is much slower."""
    words = np.frombuffer(chunk.buffers()[1], np.int64, 2 * len(chunk), 16 * chunk.offset)
    unscaled = words[::2]
    if chunk.type.precision > _INT64_DIGITS:
        high_words = words[1::2]
        wide_values = high_words * 2.0**64 + unscaled.view(np.uint64)
        unscaled = np.where(high_words == unscaled >> 63, unscaled, wide_values)
    return unscaled / 10.0**chunk.type.scale
