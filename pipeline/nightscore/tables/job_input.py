"""A job's input table: where each day is, and whether that day is complete."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from typing import TYPE_CHECKING

from nightscore.config.formats import ReadSettings
from nightscore.config.inputs import TableInput
from nightscore.config.locations import Location
from nightscore.config.project import Project
from nightscore.errors import IncompleteInputError, redact_secrets
from nightscore.tables.dates import DateColumn
from nightscore.tables.files import (
    SUCCESS_FILE,
    SparkRequiredError,
    TableNotFoundError,
    create_incomplete_error,
)
from nightscore.tables.manifest import InputEntry
from nightscore.tables.readers import DaySelection, InputRows, list_data_files, open_input
from nightscore.tables.readiness import PartitionState, inspect_partition
from nightscore.tables.spark_source import SparkSource, open_catalog_table, open_query

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_DEFAULT_QUIET_PERIOD = timedelta(minutes=1)


@dataclass(frozen=True)
class JobInput:
    """The `input` setting of a job. `get_spark` is called only for tables that need Spark."""

    table: Location | TableInput
    quiet_period: timedelta | None  # schedule.input_quiet
    get_spark: Callable[[], SparkSession]
    read: ReadSettings | None = None

    @property
    def is_dated(self) -> bool:
        """Whether each day has its own rows."""
        return self.table.is_dated

    def resolve(self, day: date) -> InputRows:
        """Return the path or URI of `day`, or else what selects it from a table."""
        if isinstance(self.table, Location):
            path = self.table.for_date(day)
            if self.table.date_column is None:
                return path
            return DaySelection(path, DateColumn(self.table.date_column, self.table.timezone), day)
        if self.table.table:
            return open_catalog_table(self.table.table, self.table.date_column, day)
        return open_query(self.table.sql or "", day)

    def get_name(self, day: date) -> str:
        """Return a name for the input of `day` that contains no credentials."""
        rows = self.resolve(day)
        if isinstance(rows, DaySelection):
            return f"{rows.name}, {rows.date_column.name}={day}"
        return redact_secrets(rows) if isinstance(rows, str) else rows.name

    def has_data(self, day: date) -> bool:
        """Return whether any file or row exists for `day`, complete or not."""
        return self._inspect(day).exists

    def describe(self, day: date) -> InputEntry | None:
        """Return the input of `day` as a manifest records it.

        Returns None if only Spark reads the table, so that it never counts as unchanged. Raises
        `TableNotFoundError` if the day has no data.
        """
        rows = self.resolve(day)
        if isinstance(rows, str):
            with suppress(SparkRequiredError):
                return list_data_files(rows).describe()
        if not self.has_data(day):
            raise TableNotFoundError(self._format_missing_message(day))
        if isinstance(rows, DaySelection):
            with suppress(SparkRequiredError):
                return list_data_files(rows.location).describe()
        return None

    def is_complete(self, day: date) -> bool:
        """Return whether `day` has data, and no sign that it is being written."""
        state = self._inspect(day)
        return state.exists and not state.is_being_written

    def check_complete(self, day: date, *, compare_neighbors: bool = False) -> None:
        """Raise `IncompleteInputError` if there is evidence that `day` is partly written.

        With `compare_neighbors`, a missing `_SUCCESS` file is such evidence if the previous or the
        next day has one.
        """
        if not isinstance(self.table, Location):  # a catalog shows only complete commits
            return
        state = inspect_partition(self.table.for_date(day), self.get_spark)
        if state.is_being_written:
            raise create_incomplete_error(self.get_name(day))
        if not compare_neighbors or self.quiet_period or not state.exists or state.has_marker:
            return
        neighbors = (self.table.for_date(day + timedelta(days=offset)) for offset in (-1, 1))
        if any(inspect_partition(path, self.get_spark).has_marker for path in neighbors):
            raise IncompleteInputError(
                f"{self.get_name(day)} has no {SUCCESS_FILE} file although an adjacent day has "
                "one, so it may be incomplete. If it is complete, add that file."
            )

    def get_not_ready_reason(self, day: date) -> str | None:
        """Return why a scheduler must still wait for `day`, or None if it is provably complete."""
        state = self._inspect(day)
        name = self.get_name(day)
        if not state.exists:
            return self._format_missing_message(day)
        if state.is_being_written:
            return f"{name} is still being written."
        if not (state.has_marker or state.is_file or self.quiet_period):
            return (
                f"{name} has no {SUCCESS_FILE} file. If its writer creates none, set "
                "schedule.input_quiet."
            )
        last_modified = max(state.modified_times.values())
        # A copy can deliver the marker before the data.
        is_marker_newest = state.modified_times.get(SUCCESS_FILE, 0) >= last_modified
        age_seconds = time.time() - last_modified
        quiet_period = self.quiet_period or _DEFAULT_QUIET_PERIOD
        if not is_marker_newest and age_seconds < quiet_period.total_seconds():
            return f"{name} changed only {age_seconds:.0f} s ago."
        return None

    def _inspect(self, day: date) -> PartitionState:
        rows = self.resolve(day)
        if not isinstance(rows, DaySelection):
            return inspect_partition(rows, self.get_spark)
        state = inspect_partition(rows.location, self.get_spark)
        if not state.exists or state.is_being_written:
            return state
        return state if self._has_rows(rows) else PartitionState({})

    def _has_rows(self, selection: DaySelection) -> bool:
        rows = open_input(selection, {}, self.read)
        if isinstance(rows, SparkSource):
            return inspect_partition(rows, self.get_spark).exists
        return any(map(len, rows.iter_batches([selection.date_column.name])))

    def _format_missing_message(self, day: date) -> str:
        return f"There is no data at {self.get_name(day)}."


def open_job_input(project: Project, job: str, get_spark: Callable[[], SparkSession]) -> JobInput:
    """Return the input table of `job` in `project`, without reading it or calling `get_spark`."""
    settings = project.settings.jobs[job]
    table = project.resolve_table(settings.input)
    return JobInput(table, project.settings.schedule.input_quiet, get_spark, settings.read)
