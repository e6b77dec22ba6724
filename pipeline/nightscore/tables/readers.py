"""Opens a location as a table, with the reader and the column types that it needs."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING

import pyarrow as pa

from nightscore.errors import DataError, redact_secrets
from nightscore.model.features import Feature
from nightscore.model.model import Model
from nightscore.tables.dates import DateColumn
from nightscore.tables.delta import find_delta, open_delta
from nightscore.tables.files import FileListing, SparkRequiredError, list_files, open_filesystem
from nightscore.tables.formats.dated import select_days
from nightscore.tables.formats.detection import choose_format, get_declared_format
from nightscore.tables.partitions import (
    PartitionedFormat,
    get_partition_values,
    infer_partition_schema,
)
from nightscore.tables.row_numbers import ROW_NUMBER, NumberedSource
from nightscore.tables.source import CATEGORY_CODE_TYPE, ColumnTypes, Source, translate_file_errors
from nightscore.tables.spark_source import SparkSource, filter_days, open_with_spark

if TYPE_CHECKING:
    from nightscore.config.formats import ReadSettings

_INTEGER_LEVEL = re.compile(r"-?\d+(?P<fraction>\.0+)?")


@dataclass(frozen=True)
class DaySelection:
    """The rows at `location` whose `date_column` is `day`."""

    location: str
    date_column: DateColumn
    day: date

    @property
    def name(self) -> str:
        """The location without credentials."""
        return redact_secrets(self.location)


type InputRows = str | DaySelection | SparkSource


def open_input(
    rows: InputRows, column_types: ColumnTypes, settings: ReadSettings | None
) -> Source | SparkSource:
    """Open `rows` for Arrow if possible, and otherwise for Spark.

    `column_types` and `settings` are as for `open_source`.
    """
    if isinstance(rows, SparkSource):
        return rows
    if isinstance(rows, DaySelection):
        return _open_day(rows, column_types, settings)
    try:
        return open_source(rows, settings, column_types)
    except SparkRequiredError as error:
        if get_declared_format(rows, settings) not in (None, "parquet"):
            raise DataError(
                f"{error} Copy the text files to storage that Arrow can reach, or use Parquet."
            ) from error
        return open_with_spark(rows, error, column_types)


def _open_day(
    selection: DaySelection, column_types: ColumnTypes, settings: ReadSettings | None
) -> Source | SparkSource:
    date_column = selection.date_column
    column_types = {**column_types, date_column.name: pa.string()}
    rows = open_input(selection.location, column_types, settings)
    if isinstance(rows, SparkSource):
        return filter_days(rows, date_column.name, [selection.day], date_column.timezone)
    return select_days(rows, date_column, [selection.day])


def open_source(
    location: str, settings: ReadSettings | None = None, column_types: ColumnTypes | None = None
) -> Source:
    """Open the files or the Delta table at `location`.

    The largest file determines the format and the dialect, unless `settings` give them.
    `column_types` names the columns that will be read. Raises `SparkRequiredError` if Arrow cannot
    read the table.
    """
    column_types = column_types or {}
    if delta_slice := find_delta(location):
        source = open_delta(delta_slice)
    else:
        source = _open_files(location, settings, column_types)
    return _add_row_numbers(source, column_types) if ROW_NUMBER in column_types else source


def list_data_files(location: str) -> FileListing:
    """List the files that contain the rows of the table at `location`, without opening them."""
    delta_slice = find_delta(location)
    return open_delta(delta_slice).listing if delta_slice else list_files(location)


def _open_files(location: str, settings: ReadSettings | None, column_types: ColumnTypes) -> Source:
    listing = list_files(location)
    _, root = open_filesystem(location)
    partition_values = get_partition_values(root, [file.path for file in listing.files])
    partition_schema = infer_partition_schema(partition_values, column_types)
    file_column_types = {
        name: data_type
        for name, data_type in column_types.items()
        if name not in partition_schema.names
    }
    explicit_settings = settings.model_dump(exclude_defaults=True) if settings else {}
    with translate_file_errors(listing.largest.path):
        file_format = choose_format(listing, explicit_settings, file_column_types)
    if partition_schema.names:
        file_format = PartitionedFormat(file_format, partition_schema, partition_values)
    return Source(listing, file_format)


def _add_row_numbers(source: Source, column_types: ColumnTypes) -> Source:
    """Add the row number column, unless `source` has its own column of that name."""
    names = source.schema().names
    if ROW_NUMBER in map(str.lower, names):
        return source
    requested_names = [name for name in column_types if name != ROW_NUMBER]
    return NumberedSource(source.listing, source.format, (requested_names or names)[0])


def get_column_types(
    features: Sequence[Feature], keys: Sequence[str] = ()
) -> dict[str, pa.DataType]:
    """Return the types to parse `features` and `keys` as, in a format without types.

    Keys are strings, which keeps 00123 and 2**70 exact and the type the same on every day.
    """
    numeric_names = {feature.name for feature in features if not feature.is_text}
    feature_types = {
        feature.name: _get_feature_type(feature, is_numeric=feature.name in numeric_names)
        for feature in features
    }
    return feature_types | dict.fromkeys(keys, pa.string())


def get_population_types(models: Iterable[Model]) -> dict[str, pa.DataType]:
    """Return the types to parse the `where` columns of `models` as, in a format without types."""
    populations = (model.population for model in models if model.population)
    return {
        name: data_type
        for population in populations
        for name, data_type in population.column_types.items()
    }


def _get_feature_type(feature: Feature, *, is_numeric: bool) -> pa.DataType:
    """`is_numeric` is whether any model reads the column of `feature` as numbers."""
    if is_numeric:
        if feature.is_text and not feature.accepts(pa.int64()):
            raise DataError(
                f"One model reads {feature.name!r} as text, and another as numbers. List it under "
                "`categorical` in both or in neither, or score them in separate jobs."
            )
        return pa.float64()
    matches = (_INTEGER_LEVEL.fullmatch(str(level)) for level in feature.levels or ())
    integer_levels = [match for match in matches if match]
    if integer_levels and not any(match["fraction"] for match in integer_levels):
        return CATEGORY_CODE_TYPE
    return pa.string()
