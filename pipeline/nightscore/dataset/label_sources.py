"""Opens the table that a model's `labels` setting names, and joins it to a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

import pyarrow as pa

from nightscore.config.inputs import to_table_input
from nightscore.dataset.days import DayTables, InputTable
from nightscore.dataset.events import EventLabels
from nightscore.dataset.label_join import HashSample, JoinKeys, Labels
from nightscore.dataset.label_tables import TableLabels
from nightscore.dataset.labeled import LabeledDataset
from nightscore.dataset.schema import get_window_schema, unify_types
from nightscore.dataset.window import bind_population
from nightscore.errors import DataError, SettingsError
from nightscore.model.columns import find_columns
from nightscore.model.predicates import parse_predicate
from nightscore.tables.dates import DateColumn
from nightscore.tables.keys import KeyNormalizer
from nightscore.tables.readers import get_column_types
from nightscore.tables.source import prefix_errors

if TYPE_CHECKING:
    from nightscore.config.training import TrainingSettings

# The sample also contains the holdout and the purged rows, and its size is only an estimate.
_SAMPLE_HEADROOM = 3


@dataclass(frozen=True)
class LabelSource:
    """The `table` of `settings.labels`, as of `run_date`. An event's day is that in `timezone`."""

    table: InputTable
    settings: TrainingSettings
    run_date: date
    timezone: str

    def open_labels(self, key_schema: pa.Schema, days: Sequence[date]) -> Labels | None:
        """Open the labels of rows with the keys of `key_schema`, on `days` or else undated.

        Returns None if nothing has arrived for those days.
        """
        assert self.settings.labels
        with prefix_errors("labels"):
            if self.settings.labels.events:
                return self._open_events(key_schema, days)
            return self._open_table(key_schema, days)

    def _open_table(self, key_schema: pa.Schema, days: Sequence[date]) -> Labels | None:
        label = self.settings.label
        tables = self._open_days(days or [self.run_date], key_schema, [label])
        if not tables.sources:
            return None
        tables = replace(tables, sources=dict(unify_types(tables.sources, [label])))
        schema = self._select_fields(tables, [*key_schema.names, label])
        label_type = schema.field(label).type
        if pa.types.is_dictionary(label_type):
            label_type = label_type.value_type
        keys = JoinKeys(KeyNormalizer.from_schemas(key_schema, schema))
        return TableLabels(pa.field(label, label_type), keys, tables)

    def _open_events(self, key_schema: pa.Schema, days: Sequence[date]) -> Labels | None:
        settings = self.settings.labels
        assert settings and settings.time_column and settings.horizon
        # A partition's date may be that of the event's arrival, or be in another time zone.
        day_count = (self.run_date - days[0]).days + 1
        partition_days = [days[0] + timedelta(offset) for offset in range(day_count)]
        filter_columns = parse_predicate(settings.where) if settings.where else ()
        columns = [settings.time_column, *filter_columns]
        tables = self._open_days(partition_days, key_schema, columns)
        if not tables.sources:
            return None
        schema = self._select_fields(tables, [*key_schema.names, settings.time_column])
        tables, population = bind_population(tables, settings.where)
        return EventLabels(
            pa.field(self.settings.label, pa.int8()),
            JoinKeys(KeyNormalizer.from_schemas(key_schema, schema)),
            tables.with_column_types({settings.time_column: pa.string()}),
            DateColumn(settings.time_column, self.timezone),
            settings.horizon,
            population,
            settings.negate,
            days,
            today=datetime.now(ZoneInfo(self.timezone)).date(),
        )

    def _open_days(
        self, days: Sequence[date], key_schema: pa.Schema, columns: Sequence[str]
    ) -> DayTables:
        column_types = dict.fromkeys(columns) | get_column_types([], key_schema.names)
        return self.table.open_days(days, column_types, reads_all_columns=False)

    def _select_fields(self, tables: DayTables, names: Sequence[str]) -> pa.Schema:
        with prefix_errors(self.table.name):
            return _select_fields(get_window_schema(tables.sources), names)


def select_join_keys(keys: Sequence[str], settings: TrainingSettings) -> list[str]:
    """Return `keys` without the date column of `settings.data`: rows are also joined by day."""
    date_column = to_table_input(settings.data).date_column or ""
    return [key for key in keys if key.casefold() != date_column.casefold()]


def attach_labels(
    dataset: LabeledDataset, source: LabelSource, keys: Sequence[str]
) -> LabeledDataset:
    """Return the days of `dataset` whose labels have arrived in `source`, joined by `keys`."""
    settings = source.settings
    keys = select_join_keys(keys, settings)
    if not keys:
        raise SettingsError(
            "`labels` are joined by the job's keys, and a row number or a date identifies no "
            "entity. Set `keys` to a column that both tables have."
        )
    with prefix_errors(dataset.name):
        key_schema = _select_fields(dataset.get_schema(), keys)
    labels = source.open_labels(key_schema, dataset.days)
    labeled_days = set(labels.days if labels else ())
    labeled = dataset.filter_days(labeled_days.__contains__)
    if labels is None or not labeled.sources:
        raise DataError(
            f"No day from {dataset.days[0]} to {dataset.days[-1]} has complete labels in "
            f"{source.table.name}. {_describe_completeness(settings)} Check --date and that table."
        )
    notes = []
    if skipped_days := [day for day in dataset.days if day not in labeled_days]:
        notes.append(
            f"Left out {len(skipped_days):,} of {len(dataset.days):,} days, from {skipped_days[0]} "
            f"to {skipped_days[-1]}: their labels are incomplete. "
            f"{_describe_completeness(settings)}"
        )
    sample = _choose_sample(labeled, labels, settings)
    if sample.fraction < 1:
        notes.append(f"Sampled {100 * sample.fraction:.3g}% of the rows before joining the labels.")
    labels = labels.with_sample(sample)
    notes += _describe_matches(labeled, labels)
    return replace(labeled, labels=labels, sample=sample, notes=notes)


def _describe_matches(dataset: LabeledDataset, labels: Labels) -> list[str]:
    """Return notes on the keys of `labels` that conflict, or that `dataset`'s newest day lacks."""
    day = dataset.days[-1] if dataset.days else None
    source = dataset.tables.select_day(day) if day else dataset.newest_source
    batches = source.iter_batches(labels.keys.names)
    pairs = map(labels.keys.read, batches)
    with prefix_errors("labels"):
        return labels.describe_matches((keys[has_key] for keys, has_key in pairs), day)


def _choose_sample(
    dataset: LabeledDataset, labels: Labels, settings: TrainingSettings
) -> HashSample:
    """Return a sample that is large enough for `settings.sample` to draw its rows from."""
    if settings.sample.max_rows is None:
        return HashSample()
    row_count: float = dataset.estimate_row_count()
    if isinstance(labels, TableLabels):  # it may label only a few of the rows
        table_row_count = max(1, dataset.tables.estimate_row_count())
        row_count *= min(1, labels.tables.estimate_row_count() / table_row_count)
    required_count = _SAMPLE_HEADROOM * settings.sample.max_rows / settings.sample.negatives
    return HashSample(required_count / max(required_count, row_count), settings.seed)


def _describe_completeness(settings: TrainingSettings) -> str:
    assert settings.labels
    if not settings.labels.events:
        return "A day needs its own rows in the label table."
    horizon = settings.labels.horizon
    if to_table_input(settings.labels.events).is_dated:
        return f"A day needs the event partitions of all {horizon} days after it."
    return (
        f"A day needs the events to start by the next day, and to continue past the {horizon} "
        "days after it."
    )


def _select_fields(schema: pa.Schema, names: Sequence[str]) -> pa.Schema:
    types = [schema.types[index] for index in find_columns(names, schema.names)]
    return pa.schema(zip(names, types, strict=True))
