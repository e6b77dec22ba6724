"""Formats that filter the rows of another format, or add columns to them, as they are read."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa
from pyarrow import fs

from nightscore.model.population import Population
from nightscore.tables.files import DataFile
from nightscore.tables.formats.wrapper import WrapperFormat
from nightscore.tables.source import ColumnTypes, FileSplit


@dataclass(frozen=True)
class DerivedFormat(WrapperFormat):
    """Passes each batch of `file_format` through `transform`."""

    @property
    @abstractmethod
    def input_columns(self) -> Sequence[str]:
        """The columns that `transform` reads, whether or not the caller requests them."""

    @property
    def added_fields(self) -> Sequence[pa.Field]:
        """The columns that `transform` adds. They replace file columns of the same name."""
        return ()

    @abstractmethod
    def transform(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return the selected rows of `batch`, with `added_fields` appended."""

    def with_column_types(self, column_types: ColumnTypes) -> Self:
        file_types = {name: column_types[name] for name in self._drop_added(list(column_types))}
        return replace(self, file_format=self.file_format.with_column_types(file_types))

    def schema(self, filesystem: fs.FileSystem, file: DataFile) -> pa.Schema:
        schema = self.file_format.schema(filesystem, file)
        file_names = set(self._drop_added(schema.names))
        file_fields = [field for field in schema if field.name in file_names]
        return pa.schema([*file_fields, *self.added_fields])

    def iter_batches(
        self,
        filesystem: fs.FileSystem,
        file_split: FileSplit,
        columns: Sequence[str],
        batch_rows: int,
    ) -> Iterator[pa.RecordBatch]:
        file_columns = list(dict.fromkeys([*self._drop_added(columns), *self.input_columns]))
        added_names = {field.name.casefold(): field.name for field in self.added_fields}
        names = [added_names.get(name.casefold(), name) for name in columns]
        batches = self.file_format.iter_batches(filesystem, file_split, file_columns, batch_rows)
        for batch in map(self.transform, batches):
            if len(batch):
                yield batch.select(names).rename_columns(list(columns))

    def _drop_added(self, names: Sequence[str]) -> list[str]:
        added_names = {field.name.casefold() for field in self.added_fields}
        return [name for name in names if name.casefold() not in added_names]


@dataclass(frozen=True)
class PopulationFormat(DerivedFormat):
    """Selects the members of `population`."""

    population: Population

    @property
    def input_columns(self) -> Sequence[str]:
        return self.population.columns

    def transform(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return batch.filter(self.population.compute_mask(batch))
