"""Opens some days of any table that a job can score, as files that Arrow reads."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import reduce
from typing import TYPE_CHECKING, Self

import pyarrow as pa

from nightscore.config.locations import Location
from nightscore.dataset.memory import estimate_row_count
from nightscore.errors import DataError, redact_secrets
from nightscore.execution.spark.errors import translate_spark_errors
from nightscore.tables.dates import DateColumn
from nightscore.tables.files import SparkRequiredError, TableNotFoundError, create_incomplete_error
from nightscore.tables.formats.dated import count_rows_by_day, select_days
from nightscore.tables.readers import list_data_files, open_input, open_source
from nightscore.tables.source import ColumnTypes, Source
from nightscore.tables.spark_source import SparkSource, filter_days, open_catalog_table
from nightscore.tables.staging import Staging

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

    from nightscore.config.formats import ReadSettings
    from nightscore.config.inputs import TableInput

# The day of each row of a query. Not `DAY_COLUMN`, which is added when the copy is read.
_QUERY_DAY_COLUMN = "nightscore_date"


@dataclass(frozen=True)
class DayTables:
    """The days of a table that have rows, oldest first. Undated data has the single day None.

    With a `date_column`, all days share one source, and `row_counts` has each day's size.
    """

    sources: dict[date | None, Source]
    date_column: DateColumn | None = None
    row_counts: dict[date, int] = field(default_factory=dict)

    @classmethod
    def from_date_column(
        cls, source: Source | None, date_column: DateColumn, days: Sequence[date]
    ) -> Self:
        """Find which of `days` occur in `date_column` of `source`, which is None if it is empty."""
        if source is None:
            return cls({})
        row_counts = count_rows_by_day(source, date_column, days)
        return cls(dict.fromkeys(row_counts, source), date_column, row_counts)

    def merge_days(self) -> dict[date | None, Source]:
        """Return sources that together have each row once, so that no file is scanned twice.

        A source under the key None is undated, or has the day of each row in `DAY_COLUMN`.
        """
        if self.date_column is None or not self.sources:
            return self.sources
        days = [day for day in self.sources if day]
        return {None: select_days(self.sources[days[0]], self.date_column, days)}

    def select_day(self, day: date) -> Source:
        """Return the rows of `day`."""
        source = self.sources[day]
        return select_days(source, self.date_column, [day]) if self.date_column else source

    def estimate_row_count(self) -> int:
        """Estimate the number of rows without reading them."""
        if self.date_column:
            return sum(self.row_counts[day] for day in self.sources if day)
        return sum(map(estimate_row_count, self.sources.values()))

    def with_column_types(self, column_types: ColumnTypes) -> Self:
        """Return these tables with `column_types` added to the requested columns."""
        sources = {
            day: source.with_column_types(column_types) for day, source in self.sources.items()
        }
        return replace(self, sources=sources)


@dataclass(frozen=True)
class InputTable:
    """A table and its `read` settings. What only Spark can read is first copied to `staging`."""

    table: Location | TableInput
    read: ReadSettings
    staging: Staging | None = None

    @property
    def is_dated(self) -> bool:
        return self.table.is_dated

    @property
    def name(self) -> str:
        """The setting without its secrets, for messages."""
        if isinstance(self.table, Location):
            return redact_secrets(self.table.template)
        return f"the table {self.table.table}" if self.table.table else "the query"

    def open_days(
        self, days: Sequence[date], column_types: ColumnTypes, *, reads_all_columns: bool = True
    ) -> DayTables:
        """Open those of `days` that are complete, or all rows of an undated table.

        `column_types` applies to formats that store no types. Unless `reads_all_columns`, it names
        every column that will be read.
        """
        table = self.table
        if isinstance(table, Location):
            try:
                return self._open_files(table, days, column_types)
            except SparkRequiredError:
                if self.staging is None:
                    raise
        assert self.staging
        columns = None if reads_all_columns else list(column_types)
        with translate_spark_errors():
            return self._copy_days(self.staging, days, column_types, columns)

    def _open_files(
        self, location: Location, days: Sequence[date], column_types: ColumnTypes
    ) -> DayTables:
        if not location.has_date_field:
            if location.date_column:
                column_types = {**column_types, location.date_column: pa.string()}
            source = open_source(location.for_date(days[-1]), self.read, column_types)
            if source.listing.is_being_written:
                raise create_incomplete_error(source.name)
            if location.date_column is None:
                return DayTables({None: source})
            date_column = DateColumn(location.date_column, location.timezone)
            return DayTables.from_date_column(source, date_column, days)
        paths = {day: location.for_date(day) for day in days}
        if len(set(paths.values())) < len(paths):
            raise DataError(
                f"{self.name} gives one path for several days, which would mix matured and "
                "immature labels. Put the day in the path, or name the date_column."
            )
        return DayTables(
            {
                day: open_source(path, self.read, column_types)
                for day, path in paths.items()
                if is_complete(path)
            }
        )

    def _copy_days(
        self,
        staging: Staging,
        days: Sequence[date],
        column_types: ColumnTypes,
        columns: list[str] | None,
    ) -> DayTables:
        table = self.table
        from nightscore.tables.job_input import JobInput  # imports pydantic, unlike workers

        job_input = JobInput(table, None, staging.executor.get_spark)

        def open_rows(day: date) -> SparkSource:
            rows = open_input(job_input.resolve(day), column_types, self.read)
            assert isinstance(rows, SparkSource)
            return rows

        if not table.is_dated:
            source = staging.copy_rows(open_rows(days[-1]), columns)
            if source is None:
                raise DataError(f"{self.name} has no rows. Check the job that writes it.")
            return DayTables({None: source})
        if table.date_column:
            rows, date_column = self._select_by_column(staging, days, column_types)
        else:
            if isinstance(table, Location):
                days = [day for day in days if job_input.is_complete(day)]
            if not days:
                return DayTables({})
            rows = _union_days(self.name, {day: open_rows(day) for day in days})
            date_column = DateColumn(_QUERY_DAY_COLUMN, "UTC")
        columns = columns and list(dict.fromkeys([*columns, date_column.name]))
        return DayTables.from_date_column(staging.copy_rows(rows, columns), date_column, days)

    def _select_by_column(
        self, staging: Staging, days: Sequence[date], column_types: ColumnTypes
    ) -> tuple[SparkSource, DateColumn]:
        table = self.table
        assert table.date_column
        if isinstance(table, Location):
            rows = open_input(table.for_date(days[-1]), column_types, self.read)
            assert isinstance(rows, SparkSource)
            selected = filter_days(rows, table.date_column, days, table.timezone)
            return selected, DateColumn(table.date_column, table.timezone)
        rows = open_catalog_table(table.table or "", None, days[-1])
        timezone = staging.executor.get_spark().conf.get("spark.sql.session.timeZone") or "UTC"
        return filter_days(rows, table.date_column, days), DateColumn(table.date_column, timezone)


def _union_days(name: str, rows_by_day: dict[date, SparkSource]) -> SparkSource:
    def load(spark: SparkSession) -> DataFrame:
        from pyspark.sql.functions import lit

        frames = [
            rows.load(spark).withColumn(_QUERY_DAY_COLUMN, lit(day))
            for day, rows in rows_by_day.items()
        ]
        return reduce(lambda first, second: first.unionByName(second), frames)

    return SparkSource(name, "The days are read with Spark.", load)


def is_complete(path: str) -> bool:
    """Return whether `path` has data files, and no sign that they are being written."""
    with suppress(TableNotFoundError):
        return not list_data_files(path).is_being_written
    return False
