"""Finds the days of a table whose labels have matured."""

from contextlib import suppress
from dataclasses import replace
from datetime import date, timedelta
from typing import TYPE_CHECKING

from nightscore.config.locations import Location
from nightscore.dataset.days import DayTables, InputTable, is_complete
from nightscore.dataset.schema import get_window_schema, unify_types
from nightscore.errors import DataError, redact_secrets
from nightscore.model.population import Population
from nightscore.model.predicates import parse_predicate
from nightscore.tables.files import SparkRequiredError
from nightscore.tables.source import ColumnTypes

if TYPE_CHECKING:
    from nightscore.config.training import TrainingSettings

_RECENT_DAY_COUNT = 7
_MAX_SEARCH_DAYS = 20 * 366


def open_window(
    table: InputTable, settings: TrainingSettings, run_date: date, column_types: ColumnTypes
) -> DayTables:
    """Open each complete day of the window that ends `settings.label_delay` before `run_date`.

    An undated `table` is opened as a whole. `column_types` applies to formats that store no types.
    """
    last_day = run_date - timedelta(settings.label_delay)
    first_day = last_day - timedelta(settings.window - 1)
    days = [first_day + timedelta(offset) for offset in range(settings.window)]
    tables = table.open_days(days, column_types)
    if not tables.sources:
        location = f" in {table.name}"
        if isinstance(table.table, Location) and table.table.has_date_field:
            location = f"; the last would be at {redact_secrets(table.table.for_date(last_day))}"
        raise DataError(
            f"There is no labeled day from {first_day} to {last_day}{location}. Check --date, and "
            "the model's data and window."
        )
    return tables


def bind_population(
    tables: DayTables, predicate: str | None
) -> tuple[DayTables, Population | None]:
    """Return `tables` with one type for each column of `predicate`, and its population, if any."""
    if predicate is None:
        return tables, None
    sources = dict(unify_types(tables.sources, parse_predicate(predicate)))
    population = Population.from_schema(predicate, get_window_schema(sources))
    return replace(tables, sources=sources), population


def find_latest_day(table: InputTable, max_date: date) -> date | None:
    """Return the last complete day of `table` up to `max_date`.

    Returns None if there is none, or if only Spark could find it.
    """
    location = table.table
    if not isinstance(location, Location) or not location.is_dated:
        return None
    days = [max_date - timedelta(offset) for offset in range(_MAX_SEARCH_DAYS)]
    with suppress(SparkRequiredError):
        if location.has_date_field:
            return next((day for day in days if is_complete(location.for_date(day))), None)
        for day_count in (_RECENT_DAY_COUNT, len(days)):
            tables = replace(table, staging=None).open_days(days[:day_count], {})
            if tables.row_counts:
                return max(tables.row_counts)
    return None
