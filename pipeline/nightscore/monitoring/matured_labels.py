"""Finds the labels of published days, by the definition that training uses."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Self

import pyarrow as pa

from nightscore.config.locations import Location
from nightscore.dataset.days import InputTable
from nightscore.dataset.label_join import Labels
from nightscore.dataset.label_sources import LabelSource
from nightscore.dataset.schema import unify_types
from nightscore.model.columns import find_columns
from nightscore.tables.files import SparkRequiredError, TableNotFoundError
from nightscore.tables.readers import get_column_types, list_data_files
from nightscore.tables.source import Source, prefix_errors


@dataclass(frozen=True)
class MaturedLabels:
    """The labels and weights of scored rows.

    `table` has the `columns` that are stored, and is None if there are none. `derived` has the
    label if that is not among them.
    """

    table: InputTable | None
    columns: Sequence[str]
    derived: Labels | None = None

    @classmethod
    def from_label_source(
        cls, data: InputTable, source: LabelSource, key_schema: pa.Schema, days: Sequence[date]
    ) -> Self | None:
        """Open `source` for scores of `days` with `key_schema`. The weight is a column of `data`.

        Returns None if no label has arrived.
        """
        settings = source.settings
        assert settings.labels
        if settings.labels.data and not settings.weight:
            return cls(source.table, [settings.label])
        derived = source.open_labels(key_schema, days)
        if derived is None:
            return None
        return cls(data, [settings.weight], derived) if settings.weight else cls(None, [], derived)

    def describe_day(self, day: date) -> object:
        """Return a value that changes with the labels of `day`, or None if they are late."""
        if self.derived:
            return self.derived.describe_day(day) if day in self.derived.days else None
        assert self.table
        if isinstance(self.table.table, Location):
            with suppress(SparkRequiredError):
                try:
                    listing = list_data_files(self.table.table.for_date(day))
                except TableNotFoundError:
                    return None
                return None if listing.is_being_written else listing.describe()
        return self.table.name  # Spark shows no version of a table, so a day is measured once

    def open_day(self, day: date, keys: Sequence[str]) -> Source | None:
        """Return the `keys` and `columns` of `day` in `table`, or None if it has no such day."""
        assert self.table
        column_types = dict.fromkeys(self.columns) | get_column_types([], keys)
        tables = self.table.open_days([day], column_types, reads_all_columns=False)
        if not tables.sources:
            return None
        source = tables.select_day(day)
        with prefix_errors(source.name):
            find_columns(list(column_types), source.schema().names)
        return unify_types({day: source}, self.columns)[day]
