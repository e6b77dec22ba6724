"""Copies tables that need Spark to temporary Parquet files, which every training engine reads."""

import time
import uuid
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from nightscore.errors import redact_secrets
from nightscore.execution.base import Executor
from nightscore.execution.spark.errors import translate_spark_errors
from nightscore.tables.files import (
    DataFile,
    FileListing,
    open_filesystem,
    translate_write_errors,
)
from nightscore.tables.formats.parquet import ParquetFormat
from nightscore.tables.source import Source, prefix_errors
from nightscore.tables.spark_source import SparkSource
from nightscore.tables.splits import map_batches

_SUBDIRECTORY = "_training"
_ORPHAN_AGE_SECONDS = 7 * 24 * 3600
_ROW_GROUP_BYTES = 16 << 20


@dataclass(frozen=True)
class Staging:
    """Temporary storage below `location`, which the Spark workers of `executor` can write."""

    location: str
    executor: Executor

    def copy_rows(self, rows: SparkSource, columns: Sequence[str] | None = None) -> Source | None:
        """Return a copy of `columns` of `rows`, by default all, or None if there is no row.

        The files are deleted when the result's listing is garbage-collected, or at exit.
        """
        if columns is None:
            with translate_spark_errors():
                columns = rows.load(self.executor.get_spark()).columns
        filesystem, root = open_filesystem(self.location)
        parent = f"{root}/{_SUBDIRECTORY}"
        directory = f"{parent}/{int(time.time())}-{uuid.uuid4().hex}"
        with translate_write_errors(redact_secrets(self.location)):
            filesystem.create_dir(directory)
            _delete_orphans(filesystem, parent)
        files: list[DataFile] = []
        listing = FileListing(rows.name, filesystem, files, is_snapshot=True)
        weakref.finalize(listing, _delete_directory, filesystem, directory)
        write_file = partial(_write_file, filesystem, directory)
        with prefix_errors(rows.name):
            files += sorted(map_batches(self.executor, rows, columns, write_file))
        return Source(listing, ParquetFormat()) if files else None


def _write_file(
    filesystem: fs.FileSystem, directory: str, batches: Iterator[pa.RecordBatch]
) -> Iterator[DataFile]:
    from nightscore.execution.spark.executor import get_partition_index

    first_batch = next(filter(len, batches), None)
    if first_batch is None:
        return
    # The index keeps the row order, and so a seeded fit, the same in every run.
    path = f"{directory}/{get_partition_index():06}-{uuid.uuid4().hex}.parquet"
    with (
        translate_write_errors(f"the `staging` directory {directory} from a Spark task"),
        filesystem.open_output_stream(path) as stream,
    ):
        with pq.ParquetWriter(stream, first_batch.schema) as writer:
            pending = []
            for batch in chain([first_batch], batches):
                pending.append(batch)
                if len(pending) * batch.nbytes >= _ROW_GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(pending))
                    pending = []
            if pending:
                writer.write_table(pa.Table.from_batches(pending))
        size = stream.tell()
    yield DataFile(path, size, 0)


def _delete_orphans(filesystem: fs.FileSystem, parent: str) -> None:
    """Delete the copies that killed processes left in `parent`."""
    for entry in filesystem.get_file_info(fs.FileSelector(parent)):
        created = entry.base_name.partition("-")[0]
        if created.isdecimal() and int(created) < time.time() - _ORPHAN_AGE_SECONDS:
            _delete_directory(filesystem, entry.path)


def _delete_directory(filesystem: fs.FileSystem, directory: str) -> None:
    with suppress(OSError):  # a later run deletes it as an orphan
        filesystem.delete_dir(directory)
