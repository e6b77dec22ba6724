"""Infers the settings of a first model from a labeled table."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, product

import pyarrow as pa
import pyarrow.compute as pc

from nightscore.dataset.labels import (
    MAX_CLASSES,
    find_na_labels,
    get_label_spellings,
    is_boolean_label,
)
from nightscore.dataset.value_counts import count_values
from nightscore.errors import DataError
from nightscore.model.columns import resolve_column_names
from nightscore.model.features import is_number, is_text
from nightscore.tables.dates import DateColumn
from nightscore.tables.formats.text import get_value_parser
from nightscore.tables.partitions import find_date_partitions, format_date_partition_hint
from nightscore.tables.source import Source, concat_tables, decode_dictionary, prefix_errors
from nightscore.training.features import PANDAS_INDEX_PATTERN, check_not_numeric

_MAX_SAMPLE_BATCHES = 16
_MAX_INTEGER_CLASSES = 20
_MIN_IDENTIFIER_ROWS = 50
_MIN_REPEATED_IDENTIFIERS = 100
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|key|uuid|guid|index|row_?(number|num|no)))$|[a-z]I[Dd]$"
)
_IDENTIFIER_REASON = "The column looks like an identifier."


@dataclass
class InferredSettings:
    """What `init` writes to the model's file and to the job."""

    label: str
    task: str = "binary"
    positive: str | None = None  # the rarer class, if the label is not Boolean
    key: str | None = None
    date_column: str | None = None  # if the table has one snapshot of its keys for each day
    date_candidates: list[str] = field(default_factory=list)  # other columns that contain dates
    excluded: dict[str, str] = field(default_factory=dict)  # the reason for each column
    repeated_identifiers: list[str] = field(default_factory=list)  # of customers or shops, say
    null_values: list[str] = field(default_factory=list)  # the label's spellings of null
    read: dict[str, str] = field(default_factory=dict)  # detected `read` settings


def infer_settings(source: Source, label: str, key: str | None = None) -> InferredSettings:
    """Infer the task of `label` in `source`, the columns to exclude and, unless given, `key`."""
    schema = source.schema()
    with prefix_errors(source.name):
        [label] = resolve_column_names([label], schema.names)
    settings = InferredSettings(label)
    unique_identifiers = _inspect_columns(source, schema, settings)
    if key is not None:
        [settings.key] = resolve_column_names([key], schema.names)
    elif unique_identifiers:
        settings.key = min(unique_identifiers, key=lambda name: not _IDENTIFIER_NAME.search(name))
    _infer_date_column(source, schema, settings)
    if settings.key is not None:
        settings.excluded.pop(settings.key, None)
    # The complete column is read, because a file may be sorted by its label.
    labels = source.read([label])[label]
    if value_parser := get_value_parser(source.format):
        settings.read = value_parser.get_detected_settings()
        if is_text(labels.type):
            settings.null_values = find_na_labels(labels.unique().drop_null().to_pylist())
            is_null = pc.is_in(labels, pa.array(settings.null_values, labels.type))
            labels = labels.filter(pc.invert(is_null))
    _infer_task(settings, labels)
    return settings


def _inspect_columns(source: Source, schema: pa.Schema, settings: InferredSettings) -> list[str]:
    """Record the columns that are not features in `settings`, and return the unique identifiers."""
    # pandas saves its index in only some files, and it is never a feature.
    columns = [
        column
        for column in schema
        if column.name == settings.label or not PANDAS_INDEX_PATTERN.fullmatch(column.name)
    ]
    sample = _read_sample(source, [column.name for column in columns])
    date_partitions = find_date_partitions(source)
    value_parser = get_value_parser(source.format)
    unique_identifiers = []
    for column, encoded_values in zip(columns, sample.columns, strict=True):
        name = column.name
        if not (is_number(column.type) or is_text(column.type)):
            continue
        if name in date_partitions:
            settings.excluded[name] = format_date_partition_hint(name)
            continue
        raw_values = decode_dictionary(encoded_values)
        values = raw_values
        if value_parser:
            try:
                values = value_parser.parse(name, raw_values.combine_chunks(), column.type)
            except DataError as error:
                if name == settings.label:
                    raise
                settings.excluded[name] = str(error)
        elif is_text(column.type) and name != settings.label:
            try:
                check_not_numeric(name, count_values(values.cast(pa.large_string())), ())
            except DataError as error:
                settings.excluded[name] = str(error)
        if name == settings.label or not _is_discrete(values):
            continue
        if name in settings.excluded and not _IDENTIFIER_NAME.search(name):
            continue  # distinct amounts are not identifiers
        distinct_count = pc.count_distinct(raw_values).as_py()
        is_unique = distinct_count == len(raw_values)
        if _is_identifier(name, values, is_unique=is_unique):
            settings.excluded[name] = _IDENTIFIER_REASON
            if is_unique:
                unique_identifiers.append(name)
        elif _IDENTIFIER_NAME.search(name) and distinct_count >= _MIN_REPEATED_IDENTIFIERS:
            settings.repeated_identifiers.append(name)
    return unique_identifiers


def _infer_date_column(source: Source, schema: pa.Schema, settings: InferredSettings) -> None:
    """Choose the date column if an identifier occurs on several days, and once on each.

    Without that evidence a date may be an attribute, such as a birthday, so it is only proposed.
    """
    names = [name for name in schema.names if not PANDAS_INDEX_PATTERN.fullmatch(name)]
    sample = _read_sample(source, names)
    identifiers = [settings.key] if settings.key else list(filter(_IDENTIFIER_NAME.search, names))
    # Complete columns are read, because the first rows may all be of one day.
    text_source = source.with_column_types(dict.fromkeys(names, pa.string()))
    date_columns = []
    for name in names:
        if name in (settings.label, settings.key) or sample[name].null_count:
            continue
        with suppress(DataError):
            parse_dates = DateColumn(name, "UTC").parse
            parse_dates(sample[name][:_MIN_IDENTIFIER_ROWS].combine_chunks())
            days = parse_dates(text_source.read([name])[name].combine_chunks())
            if not days.null_count:
                date_columns.append((name, days))
    settings.date_candidates = [name for name, days in date_columns if len(days.unique()) > 1]
    for (name, days), key in product(date_columns, identifiers):
        pairs = pa.table({"key": decode_dictionary(text_source.read([key])[key]), "day": days})
        is_key_unique = len(pairs["key"].unique()) == len(pairs)
        if not is_key_unique and len(pairs.group_by(["key", "day"]).aggregate([])) == len(pairs):
            settings.date_column = name
            settings.date_candidates = []
            settings.key = key
            settings.excluded.pop(name, None)
            return


def _read_sample(source: Source, names: list[str]) -> pa.Table:
    """Return the first rows of `source`. A text file's values stay strings."""
    text_source = source.with_column_types(dict.fromkeys(names, pa.string()))
    batches = islice(text_source.iter_batches(names), _MAX_SAMPLE_BATCHES)
    sample = concat_tables([pa.table(batch) for batch in batches], source.name)
    if not sample.num_rows:
        raise DataError(f"{source.name} has no rows. Pass a table with labeled rows as --data.")
    return sample


def _is_discrete(values: pa.Array | pa.ChunkedArray) -> bool:
    """Return whether `values` are strings or integers."""
    if is_text(values.type):
        return True
    numbers = values.cast(pa.float64(), safe=False)
    return bool(pc.all(pc.or_(pc.equal(pc.floor(numbers), numbers), pc.is_nan(numbers))).as_py())


def _is_identifier(name: str, values: pa.Array | pa.ChunkedArray, *, is_unique: bool) -> bool:
    value_count = len(values) - values.null_count
    distinct_count = pc.count_distinct(values).as_py()
    if _IDENTIFIER_NAME.search(name):
        return is_unique or 2 * distinct_count > value_count
    if value_count < _MIN_IDENTIFIER_ROWS:
        return False
    if is_text(values.type):
        return distinct_count > 0.95 * value_count
    if not is_unique:
        return False
    # Amounts can be unique too, but they are neither consecutive nor all of the same length.
    numbers = values.cast(pa.float64(), safe=False)
    minimum = pc.min(numbers).as_py()
    maximum = pc.max(numbers).as_py()
    return maximum - minimum < 2 * value_count or (minimum >= 1e8 and maximum < 10 * minimum)


def _infer_task(settings: InferredSettings, labels: pa.ChunkedArray) -> None:
    labels = labels.filter(pc.invert(pc.is_null(labels, nan_is_null=True)))
    if len(labels.unique()) > MAX_CLASSES and is_number(labels.type):
        settings.task = "regression"
        return
    spellings = get_label_spellings(count_values(decode_dictionary(labels)), settings.label)
    spellings.pop("", None)
    classes = list(spellings.values())  # the rarest first
    if len(classes) < 2:
        raise DataError(
            f"The label {settings.label!r} has {len(classes)} value(s), so there is nothing to "
            "learn. Pass another column as --label."
        )
    are_integers = all(isinstance(value, int) for value in classes)
    if len(classes) == 2:
        settings.positive = None if is_boolean_label(classes) else str(classes[0])
    elif is_text(labels.type) or (are_integers and len(classes) <= _MAX_INTEGER_CLASSES):
        settings.task = "multiclass"
    else:
        settings.task = "regression"
