"""Selects the feature columns, and builds each category's vocabulary."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nightscore.dataset.value_counts import count_values, merge_value_counts, sort_by_frequency
from nightscore.errors import DataError, SettingsError
from nightscore.model.columns import find_columns, resolve_column_names
from nightscore.model.features import Feature, is_number, is_text
from nightscore.model.vectors import MAX_VECTOR_SIZE, is_vector, read_vectors
from nightscore.tables.formats.values import find_dates, find_numeric_example
from nightscore.tables.source import decode_dictionary

if TYPE_CHECKING:
    from nightscore.config.training import TrainingSettings

# pandas saves its index under these column names.
PANDAS_INDEX_PATTERN = re.compile(r"__index_level_\d+__|Unnamed: \d+")
# In a high-cardinality column, a rare level only lets the model memorize its rows' labels.
_MAX_LOW_CARDINALITY_LEVELS = 32
_MIN_ROWS_PER_LEVEL = 5
_DATE_REASON = "a date or time, neither a number nor text"


def select_feature_columns(
    schema: pa.Schema, settings: TrainingSettings, keys: Sequence[str], accepts_vectors: bool
) -> tuple[list[str], list[str]]:
    """Return the feature columns of `schema`, and a note for each column of an unusable type.

    `keys` are never features, and vector columns are only if the algorithm `accepts_vectors`.
    """
    roles = {key.casefold(): "a key" for key in keys}
    columns_by_role = {
        "the weight": settings.weight,
        "the offset": settings.offset,
        "the label": settings.label,
    }
    for role, name in columns_by_role.items():
        if name is not None:
            roles[resolve_column_names([name], schema.names)[0].casefold()] = role
    resolve_column_names([*settings.categorical, *settings.missing], schema.names)  # must exist
    excluded_indices = set(find_columns(settings.exclude, schema.names))
    indices = find_columns(settings.features or [], schema.names) or range(len(schema))
    columns = []
    notes = []
    for field in (schema.field(index) for index in indices if index not in excluded_indices):
        column_role = roles.get(field.name.casefold())
        reason = column_role or _describe_unusable_type(field.type, accepts_vectors)
        if reason and settings.features:
            raise SettingsError(f"{field.name!r} is {reason}. Remove it from features.")
        if reason and not column_role:
            notes.append(f"Left out {field.name!r}: it is {reason}.")
        if not reason and (settings.features or not PANDAS_INDEX_PATTERN.fullmatch(field.name)):
            columns.append(field.name)
    check_has_features(columns)
    return columns, notes


def build_features(
    table: pa.Table, columns: Sequence[str], mask: np.ndarray, settings: TrainingSettings
) -> tuple[tuple[Feature, ...], list[str]]:
    """Build features for `columns` from the rows of `table` in `mask`. See `finalize_features`."""
    features = infer_feature_types(table.schema, columns, settings)
    value_counts = {}
    for feature in features:
        if not feature.is_number:
            # A vector feature's size must cover all rows.
            column = table[feature.name] if feature.size else table[feature.name].filter(mask)
            value_counts[feature.name] = count_feature_values(feature, column)
    return finalize_features(features, value_counts, settings)


def infer_feature_types(
    schema: pa.Schema, columns: Sequence[str], settings: TrainingSettings
) -> list[Feature]:
    """Return provisional features for `columns` of `schema`, with placeholder levels and sizes."""
    categorical_names = {name.casefold() for name in settings.categorical}
    features = []
    for name in columns:
        data_type = schema.field(name).type
        missing_values = _get_missing_values(name, settings)
        is_categorical = name.casefold() in categorical_names
        has_integer_levels = pa.types.is_dictionary(data_type) and pa.types.is_integer(
            data_type.value_type
        )
        if is_vector(data_type):
            if missing_values or is_categorical:
                raise SettingsError(
                    f"{name!r} is a vector. Remove it from categorical and missing."
                )
            features.append(Feature(name, size=1))
        elif is_text(data_type):
            features.append(Feature(name, ("",)))
        elif has_integer_levels or (is_categorical and not pa.types.is_boolean(data_type)):
            features.append(Feature(name, (0,)))
        else:
            features.append(Feature(name, sentinels=_parse_sentinels(name, missing_values)))
    return features


def count_feature_values(feature: Feature, column: pa.ChunkedArray) -> pa.Table:
    """Count the levels in `column`. For a vector `feature`, the one value is the required size."""
    if feature.size:
        if column.null_count < len(column):
            feature.check_type(column.type)
        rows, sizes = read_vectors(column, feature.name)
        required_size = max(int(sizes.max(initial=0)), int(rows.indices.max(initial=-1)) + 1)
        return count_values(pa.chunked_array([[required_size]]))
    if feature.is_text:
        counts = count_values(column.cast(pa.large_string()).drop_null())
        counts = counts.set_column(0, "value", pc.utf8_trim_whitespace(counts["value"]))
        return merge_value_counts([counts.filter(pc.not_equal(counts["value"], ""))], feature.name)
    return count_values(_cast_to_integers(feature.name, decode_dictionary(column)))


def finalize_features(
    provisional_features: Sequence[Feature],
    value_counts: Mapping[str, pa.Table],
    settings: TrainingSettings,
) -> tuple[tuple[Feature, ...], list[str]]:
    """Give `provisional_features` their levels and sizes from `value_counts`.

    Also return a note for each category that is dropped because it has dates or no usable level.
    """
    categorical_names = {name.casefold() for name in settings.categorical}
    features = []
    notes = []
    for feature in provisional_features:
        name = feature.name
        missing_values = _get_missing_values(name, settings)
        if feature.size:
            feature = Feature(name, size=_get_vector_size(name, value_counts[name]))
        elif feature.levels:
            if feature.is_text and name.casefold() not in categorical_names:
                if _contains_dates(value_counts[name]):
                    if settings.features:
                        raise SettingsError(
                            f"{name!r} contains dates. Remove it from `features`, or list it "
                            "under `categorical`."
                        )
                    notes.append(f"Left out {name!r}: it is {_DATE_REASON}.")
                    continue
                check_not_numeric(name, value_counts[name], missing_values)
            excluded = (
                [value.strip() for value in missing_values]
                if feature.is_text
                else _parse_sentinels(name, missing_values)
            )
            levels = _select_levels(value_counts[name], excluded, settings.max_levels)
            feature = Feature(name, levels, trims_text=feature.is_text)
        if feature.levels == ():
            notes.append(f"Left out {name!r}: none of its values is common enough to learn from.")
        else:
            features.append(feature)
    check_has_features(features)
    return tuple(features), notes


def _describe_unusable_type(data_type: pa.DataType, accepts_vectors: bool) -> str | None:
    if is_vector(data_type):
        return None if accepts_vectors else "a vector, which only logistic_regression takes"
    if is_number(data_type) or is_text(data_type):
        return None
    if pa.types.is_temporal(data_type):
        return _DATE_REASON
    return f"of type {data_type}, neither a number nor text"


def _contains_dates(value_counts: pa.Table) -> bool:
    """Return whether most rows are dates, which is also the rule for a text file's column."""
    row_counts = value_counts["row_count"].to_numpy()
    is_date = find_dates(value_counts["value"].combine_chunks()).to_numpy(zero_copy_only=False)
    return bool(2 * row_counts[is_date].sum() > row_counts.sum())


def check_not_numeric(name: str, value_counts: pa.Table, missing_values: Sequence[str]) -> None:
    """Raise if the text column `name`, with `value_counts`, is numbers and `missing_values`."""
    levels = value_counts["value"].combine_chunks()
    levels = levels.filter(pc.invert(pc.is_in(levels, pa.array(missing_values, levels.type))))
    if (example := find_numeric_example(levels)) is not None:
        raise DataError(
            f"Column {name!r} is text, but contains numbers: see its value {example!r}. Store it "
            "as numbers, with null for no value. If they are codes, list it under `categorical`."
        )


def check_has_features(features: Sequence[object]) -> None:
    """Raise if `features` is empty."""
    if not features:
        raise DataError("No column is left to be a feature. Check features and exclude.")


def _parse_sentinels(name: str, values: Sequence[str]) -> tuple[float, ...]:
    try:
        return tuple(number for number in map(float, values) if not np.isnan(number))
    except ValueError:
        raise SettingsError(
            f"{name!r} is numeric, so missing.{name} must list numbers. "
            "For a word in a text file's numeric column, use `read: {blank: [...]}`."
        ) from None


def _cast_to_integers(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    try:
        return column.filter(pc.invert(pc.is_null(column, nan_is_null=True))).cast(pa.int64())
    except pa.ArrowInvalid as error:
        raise DataError(
            f"{name!r} is listed under categorical, but not all its values are integers "
            "within int64. Store it as text, or remove it from the list."
        ) from error


def _get_missing_values(name: str, settings: TrainingSettings) -> list[str]:
    values_by_column = {column.casefold(): values for column, values in settings.missing.items()}
    return values_by_column.get(name.casefold(), [])


def _get_vector_size(name: str, size_counts: pa.Table) -> int:
    size = pc.max(size_counts["value"]).as_py()
    if size > MAX_VECTOR_SIZE:
        raise DataError(
            f"{name!r} contains vectors of size {size:,}, and the limit is {MAX_VECTOR_SIZE:,}. "
            "Hash its indices into a smaller range."
        )
    return max(1, size)


def _select_levels(value_counts: pa.Table, excluded: Sequence[object], max_levels: int) -> tuple:
    if len(value_counts) > _MAX_LOW_CARDINALITY_LEVELS:
        is_common = pc.greater_equal(value_counts["row_count"], _MIN_ROWS_PER_LEVEL)
        value_counts = value_counts.filter(is_common)
    candidates = sort_by_frequency(value_counts)["value"][: max_levels + len(excluded)].to_pylist()
    levels = [level for level in candidates if level not in excluded]
    return tuple(sorted(levels[:max_levels]))
