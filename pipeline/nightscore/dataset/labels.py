"""Finds the classes of a label column, and encodes labels as numbers."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nightscore.errors import DataError, format_values, suggest_name
from nightscore.model.features import MAX_FLOAT32, Feature, is_number, is_text
from nightscore.model.model import Label
from nightscore.tables.formats.values import NA_VALUES
from nightscore.tables.source import decode_dictionary

if TYPE_CHECKING:
    from nightscore.config.training import TrainingSettings

MAX_CLASSES = 1000
_TRUE_SPELLINGS = {"1", "true", "yes"}
_FALSE_SPELLINGS = {"0", "-1", "false", "no"}


def find_classes(value_counts: pa.Table, settings: TrainingSettings) -> tuple[Label, ...]:
    """Return the classes in the label's `value_counts`: (negative, positive), or all, sorted."""
    name = settings.label
    labels_by_spelling = get_label_spellings(value_counts, name)
    classes = sorted(labels_by_spelling.values(), key=lambda label: (isinstance(label, str), label))
    if len(classes) == 1:
        raise DataError(
            f"The label {name!r} is {classes[0]!r} in every training row, so there is nothing to "
            "learn. Check the label, or widen the window."
        )
    if settings.task == "multiclass":
        if len(classes) == 2:
            raise DataError(
                f"The label {name!r} has two values, {format_values(classes)}. Set task: binary."
            )
        has_one_type = len(set(map(type, classes))) == 1
        return tuple(classes) if has_one_type else tuple(map(str, classes))
    if na_labels := find_na_labels(classes):
        raise DataError(
            f"The label {name!r} also contains {format_values(na_labels)}. If that means no label, "
            f"make it null or, in a text file, set `read: {{blank: [{na_labels[0]}]}}`."
        )
    if len(classes) > 2:
        raise DataError(
            f"The label {name!r} has {len(classes)} values ({format_values(classes)}), not two. "
            "Set task: multiclass or task: regression."
        )
    positive = _find_positive_class(labels_by_spelling, settings)
    return (*(label for label in classes if label != positive), positive)


def get_label_spellings(value_counts: pa.Table, name: str) -> dict[str, Label]:
    """Return the labels in `value_counts` of column `name` by case-folded text, rarest first."""
    if len(value_counts) > MAX_CLASSES:
        raise DataError(
            f"The label {name!r} has {len(value_counts):,} values, and the limit is "
            f"{MAX_CLASSES:,}. For a quantity, set task: regression."
        )
    labels: dict[str, Label] = {}
    row_counts: Counter[str] = Counter()
    # In ascending order, so that the most frequent variant of a spelling names its class.
    for entry in sorted(value_counts.to_pylist(), key=lambda row: (row["row_count"], row["value"])):
        spelling = _get_spelling(entry["value"])
        labels[spelling] = _to_label(entry["value"])
        row_counts[spelling] += entry["row_count"]
    return {spelling: labels[spelling] for spelling in sorted(labels, key=row_counts.__getitem__)}


def is_boolean_label(labels: Sequence[Label]) -> bool:
    """Return whether `labels` are one spelling of true and one of false."""
    spellings = set(map(_get_spelling, labels))
    return len(labels) == 2 and bool(spellings & _TRUE_SPELLINGS and spellings & _FALSE_SPELLINGS)


def find_na_labels(labels: Sequence[Label]) -> list[str]:
    """Return the NA values among Boolean `labels`. Beside other labels, NA may be a region."""
    na_labels = [str(label) for label in labels if _get_spelling(label) in NA_VALUES]
    other_spellings = set(map(_get_spelling, labels)) - set(NA_VALUES)
    return na_labels if is_boolean_label(list(other_spellings)) else []


def encode_labels(table: pa.Table, name: str, classes: Sequence[Label]) -> np.ndarray:
    """Return the index in `classes` of each label in column `name` of `table`, or -1 if unknown.

    With no `classes`, return the labels as numbers.
    """
    if not classes:
        values = read_numbers(table, name, "label")
        if not (np.abs(values) <= MAX_FLOAT32).all():
            raise DataError(
                f"The label {name!r} contains values that are infinite or too large for float32. "
                "Remove those rows."
            )
        return values
    column = decode_dictionary(table[name])
    distinct_values = column.unique()
    indices = {_normalize_label(label, classes): index for index, label in enumerate(classes)}
    codes = [
        indices.get(_normalize_label(value, classes), -1) for value in distinct_values.to_pylist()
    ]
    return np.array(codes, np.int32)[pc.index_in(column, distinct_values).to_numpy()]


def read_numbers(table: pa.Table, name: str, role: str) -> np.ndarray:
    """Return column `name` of `table` as float64. `role`, such as "weight", is for the error."""
    column = table[name]
    if is_text(column.type):  # a text file's zero-padded numbers are read as codes
        with suppress(pa.ArrowInvalid):
            column = column.cast(pa.large_string()).cast(pa.float64())
    if not is_number(column.type):
        raise DataError(f"The {role} {name!r} has type {column.type}. Store it as numbers.")
    values = np.empty(table.num_rows)
    Feature(name).encode(column, values)
    return values


def _find_positive_class(labels_by_spelling: dict[str, Label], settings: TrainingSettings) -> Label:
    classes = list(labels_by_spelling.values())
    if settings.positive is not None:
        for label in classes:
            if _normalize_label(label, classes) == _normalize_label(settings.positive, classes):
                return label
        raise DataError(
            f"positive is {settings.positive!r}, which is not a value of the label "
            f"{settings.label!r}. {suggest_name(settings.positive, map(str, classes))}"
        )
    if not is_boolean_label(classes):
        raise DataError(
            f"The label {settings.label!r} has the values {format_values(classes)}. "
            "Name the positive one with `positive:` in the model's file."
        )
    return labels_by_spelling[(_TRUE_SPELLINGS & set(labels_by_spelling)).pop()]


def _normalize_label(value: object, classes: Sequence[Label]) -> str:
    """Return the spelling of `value`. If `classes` are Boolean, 1, true and yes are one label."""
    spelling = _get_spelling(value)
    if spelling.isdecimal() and all(isinstance(label, int) for label in classes):
        spelling = str(int(spelling))  # "07" is the class 7
    if is_boolean_label(classes):
        if spelling in _TRUE_SPELLINGS:
            return "1"
        if spelling in _FALSE_SPELLINGS:
            return "0"
    return spelling


def _to_label(value: object) -> Label:
    if isinstance(value, float | Decimal) and float(value).is_integer():
        return int(value)
    return value if isinstance(value, int) else str(value).strip()


def _get_spelling(value: object) -> str:
    return str(_to_label(value)).casefold()
