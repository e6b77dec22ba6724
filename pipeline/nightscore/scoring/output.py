"""Writes the files of one task into a sink's transaction."""

import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

from nightscore.tables.files import (
    get_local_path,
    open_filesystem,
    start_writeback,
    sync_to_disk,
    translate_write_errors,
)
from nightscore.tables.sinks.base import OutputFile, WriteTransaction

_ROW_GROUP_BYTES = 8 << 20


@dataclass(frozen=True)
class OutputWriter:
    """Picklable. Each file gets a new name, so task attempts never overwrite each other."""

    directory: str
    file_name_pattern: str
    schema: pa.Schema
    key_count: int  # of the leading columns of `schema`, which are copied from the input

    @classmethod
    def from_transaction(
        cls, transaction: WriteTransaction, key_count: int, required_columns: Collection[str]
    ) -> Self:
        """Write into `transaction`, whose schema starts with `key_count` copied columns.

        `required_columns` are declared non-null in the files, which makes writing them three times
        as fast. They stay nullable in the table's schema.
        """
        schema = pa.schema(
            field.with_nullable(field.name not in required_columns) for field in transaction.schema
        )
        return cls(transaction.directory, transaction.file_name_pattern, schema, key_count)

    def write_parquet(self, batches: Iterable[pa.RecordBatch]) -> OutputFile:
        """Write `batches` to a durable file that can be published."""
        row_count = 0
        local_directory = get_local_path(self.directory)
        with self._create_file() as (file_name, stream):
            with self._open_parquet_writer(stream) as writer:
                for row_group in _iter_row_groups(batches):
                    start = stream.tell()
                    writer.write_table(row_group)
                    row_count += len(row_group)
                    if local_directory:
                        start_writeback(local_directory / file_name, start)
            size = stream.tell()
            stream.close()
            if local_directory:
                sync_to_disk(local_directory / file_name)
        return OutputFile(file_name, row_count, size)

    def write_spill_file(self, batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> OutputFile:
        """Write `batches` of `schema` as Arrow IPC, for a later task to read.

        The file is never published, so the transaction deletes it when it ends.
        """
        row_count = 0
        with self._create_file() as (file_name, stream):
            with pa.ipc.new_stream(stream, schema) as writer:
                for batch in batches:
                    writer.write_batch(batch)
                    row_count += len(batch)
            return OutputFile(file_name, row_count, stream.tell())

    def read_spill_file(self, file: OutputFile) -> Iterator[pa.RecordBatch]:
        """Return the batches of `file`, which `write_spill_file` returned."""
        filesystem, directory = open_filesystem(self.directory)
        with filesystem.open_input_stream(f"{directory}/{file.name}", None) as stream:
            yield from pa.ipc.open_stream(stream)

    @contextmanager
    def _create_file(self) -> Iterator[tuple[str, pa.NativeFile]]:
        file_name = self.file_name_pattern.format(uuid.uuid4().hex)
        filesystem, directory = open_filesystem(self.directory)
        with (
            translate_write_errors(f"{self.directory} from a task"),
            filesystem.open_output_stream(f"{directory}/{file_name}", None) as stream,
        ):
            yield file_name, stream

    def _open_parquet_writer(self, stream: pa.NativeFile) -> pq.ParquetWriter:
        # Scores and keys rarely repeat and scores do not compress, so trying would only cost time.
        # Every row group has the whole range of scores, so their statistics would skip no rows.
        computed_fields = list(self.schema)[self.key_count :]
        key_names = self.schema.names[: self.key_count]
        return pq.ParquetWriter(
            stream,
            self.schema,
            use_dictionary=[field.name for field in computed_fields if field.type != pa.float64()],
            compression=dict.fromkeys(key_names, "snappy"),
            write_statistics=key_names,
        )


def _iter_row_groups(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    pending: list[pa.RecordBatch] = []
    pending_bytes = 0
    for batch in batches:
        pending.append(batch)
        pending_bytes += batch.nbytes
        if pending_bytes >= _ROW_GROUP_BYTES:
            yield pa.Table.from_batches(pending)
            pending = []
            pending_bytes = 0
    if pending:
        yield pa.Table.from_batches(pending)
