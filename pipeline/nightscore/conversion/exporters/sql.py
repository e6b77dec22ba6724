"""The feature encoding of model/features.py and model/linear.py, as Spark SQL expressions."""

import re
from collections.abc import Sequence

import numpy as np

from nightscore.errors import ModelError
from nightscore.execution.spark.session import quote_identifier
from nightscore.model.features import MAX_FLOAT32, Feature
from nightscore.model.model import Label

# SQLTransformer and Spark's parser substitute these in a statement's text, even inside quotes.
_SUBSTITUTED_PATTERN = re.compile(r"__THIS__|\$\{")
_NAN = "CAST('NaN' AS FLOAT)"
_MAX_EXACT_DOUBLE_INTEGER = 2**53
# The characters that Arrow trims. The last is U+3000.
_WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))


def build_tree_input(feature: Feature, *, finite: bool) -> str:
    """Return `feature` as a FLOAT, NaN where missing. `finite` clips infinities, for a DMatrix."""
    if feature.levels is not None:
        if not feature.levels:
            return _NAN
        return f"coalesce(CAST({_build_code(feature)} AS FLOAT), {_NAN})"
    number = _build_number(feature)
    cases = [f"WHEN {_build_sentinel_test(feature)} THEN NULL"] if feature.sentinels else []
    if finite:
        cases.append(f"WHEN isnan({number}) THEN NULL")  # Spark orders NaN above every number
        limit = f"{MAX_FLOAT32}D"
        cases.append(f"WHEN abs({number}) > {limit} THEN signum({number}) * {limit}")
    value = f"CASE {' '.join(cases)} ELSE {number} END" if cases else number
    return f"coalesce(CAST({value} AS FLOAT), {_NAN})"


def build_linear_input(feature: Feature, imputed_value: float) -> str:
    """Return `feature` as a DOUBLE, or a vector column unchanged.

    A missing number becomes `imputed_value`, and a missing category the code after the last.
    """
    if feature.size:
        return _quote_column(feature)
    if feature.levels is not None:
        return f"CAST(coalesce({_build_code(feature)}, {len(feature.levels)}) AS DOUBLE)"
    number = _build_number(feature)
    is_present = f"abs({number}) < {_format_double(np.inf)}"
    if feature.sentinels:
        is_present += f" AND NOT ({_build_sentinel_test(feature)})"
    return f"CASE WHEN {is_present} THEN {number} ELSE {_format_double(imputed_value)} END"


def build_offset(name: str) -> str:
    """Return the offset column `name` as a DOUBLE, NaN where it is null."""
    return f"coalesce({_build_number(Feature(name))}, {_format_double(np.nan)})"


def build_lookup_index(code: str, code_count: int) -> str:
    """Return the table row of the expression `code`.

    It is the code if that is below `code_count`, `code_count` if not, and `code_count + 1` for NaN.
    """
    return (
        f"CAST(CASE WHEN isnan({code}) THEN {code_count + 1} "
        f"WHEN {code} >= 0 AND {code} < {code_count} THEN floor({code}) "
        f"ELSE {code_count} END AS DOUBLE)"
    )


def build_label_lookup(index: str, classes: Sequence[Label]) -> str:
    """Return the item of `classes` that the expression `index` selects."""
    return f"{_format_array(classes)}[CAST({index} AS INT)]"


def _quote_column(feature: Feature) -> str:
    if match := _SUBSTITUTED_PATTERN.search(feature.name):
        raise ModelError(
            f"Spark SQL cannot refer to the column {feature.name!r}, because it substitutes "
            f"{match[0]!r}. Rename the column, and retrain the model."
        )
    return quote_identifier(feature.name)


def _build_number(feature: Feature) -> str:
    return f"CAST({_quote_column(feature)} AS DOUBLE)"


def _build_sentinel_test(feature: Feature) -> str:
    rounded = f"CAST({_build_number(feature)} AS FLOAT)"
    return " OR ".join(
        f"{rounded} = CAST({_format_double(sentinel)} AS FLOAT)" for sentinel in feature.sentinels
    )


def _build_code(feature: Feature) -> str:
    """The index of the value among the levels, or null."""
    levels = feature.levels or ()
    # A double matches an integer in a column of any numeric type, but only while it is exact.
    is_uncast = feature.is_text or any(
        isinstance(level, int) and abs(level) >= _MAX_EXACT_DOUBLE_INTEGER for level in levels
    )
    value = _quote_column(feature) if is_uncast else _build_number(feature)
    array = _format_array(levels)
    position = f"nullif(array_position({array}, {value}), 0)"
    if feature.trims_text:
        # The untrimmed lookup stays first: `trim` alone would silently read 7.0 as unseen text.
        trimmed = f"trim(BOTH {_format_literal(_WHITESPACE)} FROM {value})"
        position = f"coalesce({position}, nullif(array_position({array}, {trimmed}), 0))"
    return f"({position} - 1)"


def _format_double(value: float) -> str:
    return f"{float(value)}D" if np.isfinite(value) else f"CAST('{value}' AS DOUBLE)"


def _format_array(values: Sequence[Label | float]) -> str:
    return f"array({', '.join(map(_format_literal, values))})"


def _format_literal(value: Label | float) -> str:
    if isinstance(value, float):
        return _format_double(value)
    if not isinstance(value, str):
        return str(value) if isinstance(value, bool) else f"{value}L"
    if re.fullmatch(r"[\w .,:+/-]*", value, re.ASCII) and not _SUBSTITUTED_PATTERN.search(value):
        return f"'{value}'"
    # The meaning of a backslash depends on the session's settings, but that of a hex literal not.
    return f"CAST(X'{value.encode().hex()}' AS STRING)"
