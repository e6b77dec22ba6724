"""Infers the type of a column of strings, and parses its values as that type."""

import re
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from nightscore.errors import DataError
from nightscore.tables.source import CATEGORY_CODE_TYPE

# These are null only in numeric columns. In a text column, NA may be Namibia.
NA_VALUES = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", r"\n")
_DIGIT_SEPARATORS = " \u00a0\u202f'\u2019"
_CURRENCY = r"(?:[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|INR|JPY|CNY|CAD|AUD|Rs\.?|kr\.?|zł|Kč)"
# Matches more than can be parsed, so that "$1,200" is an error and does not become a category.
_NUMBER_PATTERN = (
    rf"^[-+\x{{2212}}(]?{_CURRENCY}?\pZ?-?[.,]?\pN[\pN.,{_DIGIT_SEPARATORS}]*([eE][-+]?\d+)?"
    rf"\s?([-%)]|{_CURRENCY})?$"
    "|^[-+]?(?i:inf|infinity)$"
)
_DATE_PATTERN = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    r"|\d\d?[- ](?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[- ]\d{2,4})([T ].*)?$"
)
# A fraction, a number with thousands separators, a percentage or a currency amount.
_AMOUNT_PATTERN = rf"^-?\d+[.,]\d*[1-9]$|^-?\d{{1,3}}(,\d{{3}})+(\.\d+)?$|%|{_CURRENCY}"
_OTHER_SEPARATOR = {".": ",", ",": "."}
# Numbers in which the separator could be the decimal or the thousands separator.
_AMBIGUOUS_PATTERNS = {
    separator: rf"^[-+]?[1-9]\d{{0,2}}\{separator}\d{{3}}$" for separator in ".,"
}
_MAX_INFERENCE_VALUES = 5000
_MIN_NUMERIC_LEVELS = 50


@dataclass(frozen=True)
class ValueParser:
    """Converts the strings of one table."""

    decimal: str | None = None  # the decimal separator; None if no value determines it
    is_point_ambiguous: bool = False  # whether 1.234 may mean 1234 while `decimal` is None
    null_values: tuple[str, ...] = ()  # `read.blank`

    def get_detected_settings(self) -> dict[str, str]:
        """Return the `read` settings that a later, smaller file of the table may not determine."""
        return {"decimal": self.decimal} if self.decimal and self.is_point_ambiguous else {}

    def infer(self, column: pa.ChunkedArray) -> pa.DataType | None:
        """Return the type of the strings in `column`, or None if all are null.

        Integers with leading zeros are `CATEGORY_CODE_TYPE`. Dates are recognized only so that they
        can be excluded from the features.
        """
        values = self._sample_values(column)
        if not len(values):
            return None
        if pc.all(pc.is_in(pc.ascii_lower(values), pa.array(["true", "false"]))).as_py():
            return pa.bool_()
        if 2 * find_dates(values).true_count > len(values):
            return pa.date32()
        is_number = _match(values, _NUMBER_PATTERN)
        numbers = values.filter(is_number)
        words = values.filter(pc.invert(is_number))
        # A placeholder such as "unknown" can fill most of a numeric column.
        has_only_placeholders = len(words.unique()) <= 2 and len(numbers.unique()) >= 10
        if len(numbers) < len(words) and not has_only_placeholders:
            return pa.string()
        return CATEGORY_CODE_TYPE if _are_codes(numbers, column) else pa.float64()

    def detect_decimal(self, table: pa.Table) -> Self:
        """Return this parser with the decimal separator that a number in `table` determines."""
        if self.decimal:
            return self
        columns = [
            self._sample_values(column)
            for column in table.columns
            if self.infer(column) == pa.float64()
        ]
        if any(_has_decimal_separator(values, ".") for values in columns):
            # A column of versions, such as 2.1, does not determine what 1,100 means in another.
            is_contested = self.is_point_ambiguous and any(map(_has_only_ambiguous_commas, columns))
            return self if is_contested else replace(self, decimal=".")
        if any(_has_decimal_separator(values, ",") for values in columns):
            return replace(self, decimal=",")
        return self

    def parse(self, name: str, values: pa.Array, data_type: pa.DataType | None) -> pa.Array:
        """Return the strings `values` of the column `name` as `data_type`.

        Only numbers and Booleans are converted. Any other type gives trimmed strings.
        """
        values = pc.utf8_trim_whitespace(values)
        if data_type == CATEGORY_CODE_TYPE:
            values = pc.replace_substring_regex(values, r"^(-?\d+)\.0+$", r"\1")
        if data_type not in (pa.float64(), pa.bool_()):
            return _set_null(values, pc.is_in(values, pa.array(["", *self.null_values])))
        numbers = self._parse_numbers(name, _set_null(values, self._find_na_values(values)))
        if (
            data_type == pa.bool_()
            and pc.all(pc.is_in(numbers, pa.array([0.0, 1.0, None]))).as_py()
        ):
            return numbers.cast(data_type)
        return numbers

    def _parse_numbers(self, name: str, values: pa.Array) -> pa.Array:
        if self.decimal is None:
            self._check_unambiguous(name, values)
        if self.decimal != "," and (numbers := _try_cast(values)) is not None:
            return numbers
        normalized = self._normalize_numbers(values)
        if (numbers := _try_cast(normalized)) is not None:
            return numbers
        while len(values) > 1:  # bisect to the first invalid value
            middle = len(values) // 2
            half = slice(middle) if _try_cast(normalized[:middle]) is None else slice(middle, None)
            normalized = normalized[half]
            values = values[half]
        raise _create_number_error(name, values[0].as_py())

    def _check_unambiguous(self, name: str, values: pa.Array) -> None:
        for separator in ",." if self.is_point_ambiguous else ",":
            if not pc.match_substring(values, separator).true_count:
                continue
            ambiguous_values = values.filter(_match(values, _AMBIGUOUS_PATTERNS[separator]))
            if len(ambiguous_values):
                raise DataError(
                    f"Column {name!r} contains {ambiguous_values[0].as_py()!r}, where "
                    f"{separator!r} may separate decimals or thousands. Set the decimal separator, "
                    'as in `read: {decimal: ","}` or `read: {decimal: "."}`.'
                )

    def _normalize_numbers(self, values: pa.Array) -> pa.Array:
        """Rewrite numbers in the syntax that Arrow parses. An invalid value stays invalid."""
        decimal = self.decimal or "."
        thousands = f"[{_OTHER_SEPARATOR[decimal]}{_DIGIT_SEPARATORS}]"
        if _match(values, thousands).true_count:
            is_grouped = _match(
                values, rf"^[-+]?[1-9]\d{{0,2}}({thousands}\d{{3}})+(\{decimal}\d*)?$"
            )
            values = pc.if_else(
                is_grouped, pc.replace_substring_regex(values, thousands, ""), values
            )
        if decimal == ",":
            values = pc.replace_substring(values, ".", "?")
            values = pc.replace_substring(values, ",", ".")
        values = pc.replace_substring(values, "\u2212", "-")
        lowercase_values = pc.ascii_lower(values)
        for word, digit in (("true", "1"), ("false", "0")):
            values = pc.if_else(pc.equal(lowercase_values, word), digit, values)
        return values

    def _find_na_values(self, values: pa.Array) -> pa.Array:
        na_values = pa.array([*NA_VALUES, *map(str.lower, self.null_values)])
        return pc.is_in(pc.utf8_lower(values), na_values)

    def _sample_values(self, column: pa.ChunkedArray) -> pa.Array:
        values = pc.utf8_trim_whitespace(column.combine_chunks().drop_null())
        return values.filter(pc.invert(self._find_na_values(values)))[:_MAX_INFERENCE_VALUES]


def find_dates(values: pa.Array) -> pa.Array:
    """Return a mask of the strings in `values` that are dates or timestamps."""
    return _match(values, _DATE_PATTERN)


def _are_codes(sampled_numbers: pa.Array, column: pa.ChunkedArray) -> bool:
    """Return whether `sampled_numbers` are all digits, and `column` has a leading zero."""
    if not pc.all(pc.ascii_is_decimal(sampled_numbers)).as_py():
        return False
    # All of the column is searched, because a sorted file has its leading zeros together.
    values = pc.ascii_trim_whitespace(column)
    values = values.filter(pc.and_(pc.starts_with(values, "0"), pc.not_equal(values, "0")))
    return bool(pc.any(pc.ascii_is_decimal(values)).as_py())


def find_numeric_example(levels: pa.Array) -> str | None:
    """Return one of a text column's `levels` that shows it to be numbers stored as text.

    Integers alone, numbers with leading zeros, and versions such as 1.5.2 are codes.
    """
    levels = levels.filter(pc.not_equal(levels, ""))
    is_number = _match(levels, _NUMBER_PATTERN)
    numbers = levels.filter(is_number)
    words = levels.filter(pc.invert(is_number))
    has_codes = _match(numbers, r"^0\d|^\d+\.\d\d?\.").true_count
    if len(numbers) < _MIN_NUMERIC_LEVELS or len(words) > 2 or has_codes:
        return None
    amounts = numbers.filter(_match(numbers, _AMOUNT_PATTERN))
    return next((examples[0].as_py() for examples in (words, amounts) if len(examples)), None)


def _has_decimal_separator(values: pa.Array, separator: str) -> bool:
    """Return whether one of `values` is a number only if `separator` precedes its decimals."""
    integer_part = rf"[\d{_DIGIT_SEPARATORS}]*|\d{{1,3}}(\{_OTHER_SEPARATOR[separator]}\d{{3}})+"
    is_decimal = _match(values, rf"^-?({integer_part})\{separator}\d+$")
    return bool(pc.and_not(is_decimal, _match(values, _AMBIGUOUS_PATTERNS[separator])).true_count)


def _has_only_ambiguous_commas(values: pa.Array) -> bool:
    ambiguous_count = _match(values, _AMBIGUOUS_PATTERNS[","]).true_count
    return bool(0 < ambiguous_count == _match(values, "[,.]").true_count)


def _match(values: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(values, pattern)


def _set_null(values: pa.Array, mask: pa.Array) -> pa.Array:
    return pc.if_else(mask, None, values) if mask.true_count else values


def _try_cast(values: pa.Array) -> pa.Array | None:
    try:
        return values.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _create_number_error(name: str, value: str) -> DataError:
    if re.fullmatch(r"[-+]?[\d.,]*\d[.,][\d.,]+", value):
        remedy = 'Set the decimal separator, as in `read: {decimal: ","}`, and use only that one'
    else:
        remedy = "Correct it or, if it means null, list it under `read: {blank: [...]}`"
    return DataError(
        f"Column {name!r} contains {value[:60]!r}, which is not a number. {remedy}. "
        "To train on the column as text, list it under `categorical`."
    )
