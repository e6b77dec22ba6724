"""The interface of every output: tasks write files, and one atomic step publishes them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from nightscore.errors import SettingsError, redact_secrets
from nightscore.tables.files import DataFile, FileListing, get_local_path, open_filesystem
from nightscore.tables.formats.parquet import ParquetFormat
from nightscore.tables.manifest import Manifest, create_upgrade_error
from nightscore.tables.source import Source

if TYPE_CHECKING:
    from nightscore.tables.spark_source import SparkSource

# The property that marks a Delta or catalog table as ours, and its value.
TABLE_KEY = "nightscore.format"
TABLE_VERSION = "1"
DATE_COLUMN = "date"  # the partition column

# Receives the manifest that is about to be replaced, and raises to prevent the replacement.
type Precondition = Callable[[Manifest | None], None]


class OutputFile(NamedTuple):
    """A file that a successful task attempt wrote."""

    name: str
    row_count: int
    size: int


@dataclass(frozen=True)
class WriteTransaction:
    """An unpublished write of one day.

    Tasks write Parquet files with `schema` into `directory`. A file's name is `file_name_pattern`
    with a unique 32-digit hexadecimal ID in place of `{}`. `publish` commits only the files that
    it is given, which excludes those of failed or duplicate task attempts, and returns the
    manifest as stored.
    """

    directory: str
    file_name_pattern: str
    schema: pa.Schema
    publish: Callable[[Sequence[OutputFile], Manifest], Manifest]

    def open_files(self, output_files: Sequence[OutputFile]) -> Source:
        """Return `output_files` as a table, to validate them before they are published."""
        filesystem, directory = open_filesystem(self.directory)
        files = [DataFile(f"{directory}/{file.name}", file.size, 0) for file in output_files]
        return Source(FileListing(self.directory, filesystem, files), ParquetFormat())


class Sink(ABC):
    """A table of scores, partitioned by day.

    A `day` of None addresses an unpartitioned directory, which only `ParquetSink` supports.
    """

    @abstractmethod
    def get_location(self, day: date | None) -> Path | str:
        """Return the directory of `day`, or for a table, its name and the day. Safe to show."""

    @abstractmethod
    def list_days(self) -> list[date]:
        """Return the published days, oldest first."""

    def get_latest_day(self) -> date | None:
        """Return the newest published day that is not in the future, or None."""
        return get_latest_day(self.list_days())

    def read_manifest(self, day: date | None) -> Manifest | None:
        """Return the manifest of `day`, or None if that day is not published."""
        return self.read_manifests([day]).get(day) if day else None

    @abstractmethod
    def read_manifests(self, days: Sequence[date]) -> dict[date, Manifest]:
        """Return the manifests of the published days among `days`, in the same order."""

    @abstractmethod
    def open_day(self, day: date) -> Source | SparkSource:
        """Return the published rows of `day`."""

    @abstractmethod
    def validate_output(self, input_location: str, day: date | None = None) -> None:
        """Raise if writing `day` would touch `input_location` or data that we did not write."""

    @abstractmethod
    def begin_write(
        self, day: date | None, schema: pa.Schema, *, precondition: Precondition | None = None
    ) -> AbstractContextManager[WriteTransaction]:
        """Start to replace `day` with rows of `schema`. Unpublished files are deleted on exit.

        `precondition` is checked on entry, and again when the transaction publishes.
        """

    @abstractmethod
    def delete_day(self, day: date) -> None:
        """Remove `day` from the table atomically."""

    @abstractmethod
    def list_orphans(self) -> list[str]:
        """Return the locations of the files that crashed runs left anywhere in the table."""

    @abstractmethod
    def delete_orphans(self) -> None:
        """Delete the files that `list_orphans` reports."""


def get_latest_day(days: Iterable[date]) -> date | None:
    """Return the newest of `days` that is not in the future, or None.

    A day that was scored under a mistyped future date must not make the real days look old.
    """
    tomorrow = date.today() + timedelta(days=1)  # the current date in some time zone
    return max((day for day in days if day <= tomorrow), default=None)


def is_scores_table(properties: Mapping[str, str], location: object) -> bool:
    """Return whether `properties` mark a table as ours. Errors name `location`."""
    if properties.get(TABLE_KEY, TABLE_VERSION) != TABLE_VERSION:
        raise create_upgrade_error(location)
    return TABLE_KEY in properties


def check_no_overlap(output_location: str, input_location: str) -> None:
    """Raise if one of `output_location` and `input_location` contains the other."""
    output_path = _to_comparable_path(output_location)
    input_path = _to_comparable_path(input_location)
    if output_path.is_relative_to(input_path) or input_path.is_relative_to(output_path):
        raise SettingsError(
            f"The output {redact_secrets(output_location)} overlaps the input "
            f"{redact_secrets(input_location)}. Choose another output."
        )


def _to_comparable_path(location: str) -> Path:
    return get_local_path(location) or Path(redact_secrets(location))


def check_no_date_column(column_names: Sequence[str]) -> None:
    """Raise if one of `column_names` collides with the partition column."""
    if DATE_COLUMN in map(str.lower, column_names):
        raise SettingsError(
            f"The output is partitioned by the column {DATE_COLUMN!r}, so no key, passthrough "
            "column or model can have that name. Remove or rename it."
        )


def merge_schemas(table_schema: pa.Schema, day_schema: pa.Schema, location: object) -> pa.Schema:
    """Return `table_schema` followed by the new columns of `day_schema`.

    Readers need one type for each column, so a changed type is an error that names `location`.
    """
    fields = {field.name.lower(): field for field in table_schema}
    for field in day_schema:
        existing = fields.setdefault(field.name.lower(), field)
        has_same_type = _get_parquet_type_key(existing.type) == _get_parquet_type_key(field.type)
        if existing.name != field.name or not has_same_type:
            raise SettingsError(
                f"{location} stores {existing.name!r} as {existing.type}, but this run would write "
                f"{field.name!r} as {field.type}. Restore the key's type, or give the model or "
                "the output a new name."
            )
    return pa.schema(fields.values())


def _get_parquet_type_key(data_type: pa.DataType) -> object:
    """Return a value that is equal for the Arrow types that Parquet stores in the same way."""
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        return (_get_parquet_type_key(data_type.value_type),)
    if pa.types.is_timestamp(data_type):
        return "local time" if data_type.tz is None else "instant"
    return str(data_type).removeprefix("large_").removesuffix("_view")
