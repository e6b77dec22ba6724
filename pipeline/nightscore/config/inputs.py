"""Settings that name a table to read, and a model's `labels`."""

import re
from typing import Annotated, Self

from pydantic import Discriminator, Field, Tag, model_validator

from nightscore.config.formats import ReadSettings
from nightscore.config.parsing import Days, Settings, Template

TableName = Annotated[str, Field(pattern=r"^[\w-]+(\.[\w-]+)*$")]

# With a plain union, one mistake would be reported once for each form.
PATH_OR_TABLE = Discriminator(
    lambda raw_value: "[table]" if isinstance(raw_value, dict | Settings) else "[path]"
)


class TableReference(Settings):
    """Files, a catalog's table, or a query in which `:date` stands for the day."""

    path: Template | None = None
    table: TableName | None = None
    sql: str | None = None

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        if [self.path, self.table, self.sql].count(None) != 2:
            raise ValueError("give a path, or table with its date_column, or sql.")
        if self.sql and re.search(r"\{date|'\:date'", self.sql):
            raise ValueError("in sql, write the day as :date, with no quotes or braces.")
        return self

    @property
    def is_dated(self) -> bool:
        """Whether each day has its own rows."""
        return "{date" in (self.path or "") or bool(re.search(r"(?<!:):date\b", self.sql or ""))


class TableInput(TableReference):
    """A table whose `date_column` may give each row's day."""

    date_column: str | None = None

    @model_validator(mode="after")
    def _check_date_column(self) -> Self:
        if self.sql and self.date_column:
            raise ValueError("give a path, or table with its date_column, or sql.")
        if self.table and "date_column" not in self.model_fields_set:
            raise ValueError("date_column is missing. Name it, or write null to read all rows.")
        if self.date_column and super().is_dated:
            raise ValueError("path has {date}, and date_column is set. Keep one of them.")
        return self

    @property
    def is_dated(self) -> bool:
        return bool(self.date_column) or super().is_dated


Input = Annotated[
    Annotated[Template, Tag("[path]")] | Annotated[TableInput, Tag("[table]")], PATH_OR_TABLE
]
_Events = Annotated[
    Annotated[Template, Tag("[path]")] | Annotated[TableReference, Tag("[table]")], PATH_OR_TABLE
]


def to_table_input(setting: str | TableReference) -> TableInput:
    """Return `setting`, which may be only a path, in its general form."""
    if isinstance(setting, str):
        return TableInput(path=setting)
    return TableInput(**{"date_column": None} | setting.model_dump())


class LabelSettings(Settings):
    """Labels that are a column of the table `data`, or that are derived from `events`."""

    data: Input | None = None
    events: _Events | None = None
    time_column: str | None = None
    horizon: Days | None = Field(None, ge=1)
    where: str | None = None
    negate: bool = False
    read: ReadSettings = ReadSettings()

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        if (self.data is None) == (self.events is None):
            raise ValueError("give data, or events with time_column and horizon.")
        if self.data and (keys := self.model_fields_set - {"data", "events", "read"}):
            raise ValueError(f"{min(keys)} goes with events, not with data. Remove it.")
        for key in ("time_column", "horizon") if self.events else ():
            if getattr(self, key) is None:
                raise ValueError(f"events needs {key}. Add it.")
        return self
