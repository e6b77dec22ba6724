"""The only reader of labeled rows, for every training engine and for the gate."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from nightscore.dataset.batches import LabeledBatch, concat_labeled_batches
from nightscore.dataset.days import DayTables, InputTable
from nightscore.dataset.label_join import HashSample, LabeledFormat, Labels
from nightscore.dataset.sampling import MAX_SAMPLE_ROWS, sample_tables
from nightscore.dataset.schema import Sources, get_window_schema, iter_schemas, unify_types
from nightscore.dataset.window import bind_population, open_window
from nightscore.model.population import Population
from nightscore.model.vectors import VECTOR
from nightscore.tables.files import translate_read_errors
from nightscore.tables.formats.dated import DAY_COLUMN
from nightscore.tables.formats.derived import PopulationFormat
from nightscore.tables.formats.libsvm import ALL_FEATURES, LibsvmFormat
from nightscore.tables.source import (
    CATEGORY_CODE_TYPE,
    ColumnTypes,
    FileSplit,
    Reader,
    Source,
    prefix_errors,
)

if TYPE_CHECKING:
    from nightscore.config.training import TrainingSettings

MAX_BATCH_ROWS = 1 << 16
_MIN_BATCH_ROWS = 1024
_MAX_BATCH_VALUES = 1 << 24
_IN_MEMORY_BATCH_ROWS = 1 << 17
_MIN_SPLIT_BYTES = 4 << 20
_MAX_SPLITS_PER_DAY = 1024
_POPULATION_SAMPLE_SPLITS = 8


@dataclass(frozen=True)
class DatasetSplit:
    """A part of one file. Spark and MPI workers receive it, so it contains no settings object."""

    index: int
    day: date | None
    reader: Reader
    file_split: FileSplit
    label: str
    weight: str | None
    has_day_column: bool = False  # whether each row has its own day

    def iter_batches(
        self, columns: Sequence[str], batch_rows: int | None = None
    ) -> Iterator[LabeledBatch]:
        """Yield `columns`, the label and the weight, in batches of up to `batch_rows` rows.

        Every labeled row that is read from a file passes through this method.
        """
        columns = _add_target_columns(columns, self.label, self.weight)
        if self.has_day_column:
            columns.append(DAY_COLUMN)
        if batch_rows is None:
            batch_rows = max(_MIN_BATCH_ROWS, _MAX_BATCH_VALUES // len(columns))
            batch_rows = min(MAX_BATCH_ROWS, batch_rows)
        for batch in self.reader.iter_batches(self.file_split, columns, batch_rows):
            yield LabeledBatch.from_table(pa.table(batch), self.label, self.weight, self.day)


@dataclass(frozen=True)
class LabeledDataset:
    """The labeled rows that a run may use: only days whose labels have matured."""

    tables: DayTables
    label: str
    weight: str | None
    name: str  # the `data` setting without its secrets, for messages
    # Columns that are not features unless `features` lists them, with what each one is.
    reserved_columns: Mapping[str, str] = field(default_factory=dict)
    population: Population | None = None
    labels: Labels | None = None  # None if the label is a column of `tables`
    sample: HashSample = field(default_factory=HashSample)  # applies before `labels` are joined
    notes: Sequence[str] = ()

    @classmethod
    def from_table(
        cls,
        table: InputTable,
        settings: TrainingSettings,
        run_date: date,
        column_types: ColumnTypes | None = None,
    ) -> Self:
        """Open the window that `settings` defines in `table` as of `run_date`.

        `column_types` overrides type inference in formats that store no types.
        """
        joined_label = settings.label if settings.labels else None
        column_types = {
            **dict.fromkeys(name for name in settings.target_columns if name != joined_label),
            **dict.fromkeys(settings.categorical, CATEGORY_CODE_TYPE),
            **(column_types or {}),
        }
        tables = open_window(table, settings, run_date, column_types)
        tables, population = bind_population(tables, settings.where)
        name = f"{table.name} where {settings.where}" if population else table.name
        return cls(tables, settings.label, settings.weight, name, population=population)

    @property
    def sources(self) -> Sources:
        return self.tables.sources

    @property
    def days(self) -> list[date]:
        """The days that have files, oldest first. Empty for undated data."""
        return [day for day in self.sources if day]

    @property
    def newest_source(self) -> Source:
        return list(self.sources.values())[-1]

    @property
    def is_sparse(self) -> bool:
        """Whether the files omit zeros, so that a column can be absent from a whole day."""
        return isinstance(self.newest_source.format.base_format, LibsvmFormat)

    def filter_days(self, predicate: Callable[[date | None], bool]) -> Self:
        """Return the dataset of the days that satisfy `predicate`. It may have no sources."""
        sources = {day: source for day, source in self.sources.items() if predicate(day)}
        return replace(self, tables=replace(self.tables, sources=sources))

    def with_vector_column(self, settings: TrainingSettings) -> Self:
        """Read a wide LIBSVM file as one vector column, unless `settings` names its columns."""
        source = self.newest_source
        file_format = source.format.base_format
        if not isinstance(file_format, LibsvmFormat):
            return self
        if settings.features != [ALL_FEATURES]:
            if settings.features or settings.exclude or settings.missing:
                return self
            path = source.listing.largest.path
            with translate_read_errors(path), prefix_errors(path):
                if not file_format.is_wide(source.listing.filesystem, path):
                    return self
        return replace(self, tables=self.tables.with_column_types({ALL_FEATURES: VECTOR}))

    def get_schema(self) -> pa.Schema:
        """Return the newest day's columns, with the types that all days are read with."""
        schema = get_window_schema(self.sources)
        if self.labels is None:
            return schema
        fields = [column for column in schema if column.name.casefold() != self.label.casefold()]
        return pa.schema([*fields, self.labels.field])

    def find_added_columns(self, columns: Sequence[str]) -> list[str]:
        """Return those of `columns` that the window's first day lacks."""
        if len(self.sources) == 1 or self.is_sparse:
            return []
        oldest_schema = next(iter_schemas(self.sources.values()))
        oldest_names = {name.casefold() for name in oldest_schema.names}
        return [name for name in columns if name.casefold() not in oldest_names]

    def estimate_row_count(self) -> int:
        """Estimate the number of rows, reading at most a part of the newest day."""
        fraction = self.sample.fraction * self._estimate_population_fraction()
        return round(fraction * self.tables.estimate_row_count())

    def describe(self) -> list[dict[str, Any]]:
        """Return the date, location and fingerprint of each day, for a run's lineage."""
        return [
            {"date": day and str(day), **source.listing.describe()}
            for day, source in self.sources.items()
        ]

    def plan_splits(self, columns: Sequence[str]) -> list[DatasetSplit]:
        """Divide the files into splits that read `columns`, independently of the worker count."""
        return self._plan_splits(
            columns, lambda day_bytes: max(_MIN_SPLIT_BYTES, day_bytes // _MAX_SPLITS_PER_DAY)
        )

    def read_all(
        self,
        columns: Sequence[str],
        transform: Callable[[LabeledBatch], LabeledBatch] = lambda batch: batch,
    ) -> LabeledBatch:
        """Read `columns`, the label and the weight into memory, in order of day.

        `transform` can drop rows or columns from each non-empty batch before it is stored.
        """
        batches = (
            replace(transform(batch), unlabeled_count=batch.unlabeled_count) if batch else batch
            for split in self._plan_splits(columns, lambda day_bytes: day_bytes)
            for batch in split.iter_batches(columns, _IN_MEMORY_BATCH_ROWS)
        )
        return concat_labeled_batches(batches, self.label, self.weight, self.name)

    def sample_rows(
        self,
        columns: Sequence[str],
        *,
        max_rows: int | None = None,
        max_bytes_read: float = np.inf,
        get_mask: Callable[[LabeledBatch], np.ndarray] | None = None,
        seed: int = 0,
    ) -> LabeledBatch | None:
        """Return a uniform sample of up to `max_rows` rows of `columns`, or None if there are none.

        Only the rows that `get_mask` selects are eligible. A dataset larger than `max_bytes_read`
        is sampled from evenly spaced splits. `seed` determines the sample.
        """
        splits = self.plan_splits(columns)
        total_bytes = sum(split.file_split.size for split in splits)
        stride = int(total_bytes / max_bytes_read) + 1

        def iter_tables() -> Iterator[pa.Table]:
            for split in splits[::stride]:
                for batch in split.iter_batches(columns):
                    table = batch.table
                    if batch.days is not None:
                        table = table.append_column(DAY_COLUMN, pa.array(batch.days))
                    mask = get_mask(batch) if get_mask else None
                    yield table if mask is None or mask.all() else table.filter(mask)

        table = sample_tables(iter_tables(), max_rows or MAX_SAMPLE_ROWS, self.name, seed)
        return LabeledBatch.from_table(table, self.label, self.weight) if len(table) else None

    def _estimate_population_fraction(self) -> float:
        if self.population is None:
            return 1.0
        source = self.tables.select_day(self.days[-1]) if self.days else self.newest_source
        splits = list(source.iter_splits(_MIN_SPLIT_BYTES))
        masks = (
            self.population.compute_mask(batch)
            for split in splits[:: len(splits) // _POPULATION_SAMPLE_SPLITS + 1]
            for batch in source.reader.iter_batches(split, self.population.columns, MAX_BATCH_ROWS)
        )
        counts = np.array([(0, 0), *((mask.sum(), len(mask)) for mask in masks)]).sum(axis=0)
        return float((counts[0] + 1) / (counts[1] + 1))

    def _plan_splits(
        self, columns: Sequence[str], get_split_bytes: Callable[[int], int]
    ) -> list[DatasetSplit]:
        columns = _add_target_columns(columns, self.label, self.weight)
        splits: list[DatasetSplit] = []
        has_day_column = self.tables.date_column is not None
        if self.labels:
            columns = [name for name in columns if name.casefold() != self.label.casefold()]
        for day, source in unify_types(self.tables.merge_days(), columns).items():
            file_format = source.format
            if self.population:
                file_format = PopulationFormat(file_format, self.population)
            if self.labels:
                file_format = LabeledFormat(
                    file_format, self.labels, self.sample, day, has_day_column
                )
            reader = replace(source, format=file_format).reader
            for file_split in source.iter_splits(get_split_bytes(source.listing.size)):
                split = DatasetSplit(
                    len(splits), day, reader, file_split, self.label, self.weight, has_day_column
                )
                splits.append(split)
        return splits


def assign_splits(splits: Sequence[DatasetSplit], partition_count: int) -> list[list[DatasetSplit]]:
    """Assign `splits` round-robin, ordered by day and descending size, to balance each day."""
    ordered = sorted(splits, key=lambda split: (str(split.day), -split.file_split.size))
    return [ordered[index::partition_count] for index in range(partition_count)]


def _add_target_columns(columns: Sequence[str], label: str, weight: str | None) -> list[str]:
    target_columns = [label, weight] if weight else [label]
    return list(dict.fromkeys([*columns, *target_columns]))
