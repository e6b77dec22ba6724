"""A table whose Parquet files, partition values and types come from its log or its catalog."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import fs

from nightscore.tables.files import DataFile, FileListing
from nightscore.tables.formats.deletes import ParquetWithDeletesFormat, RowDeletes
from nightscore.tables.formats.parquet import ParquetFormat
from nightscore.tables.partitions import PartitionedFormat
from nightscore.tables.source import FileFormat, Source


class SnapshotFile(NamedTuple):
    """A live file, the values of its partition columns, and the rows that were deleted from it."""

    file: DataFile
    partition_values: Mapping[str, Any]
    deletes: Sequence[RowDeletes] = ()


def open_snapshot(
    location: str,
    filesystem: fs.FileSystem,
    files: Sequence[SnapshotFile],
    schema: pa.Schema,
    partition_columns: Collection[str] = (),
) -> Source:
    """Return the table of `files` in `filesystem`, which is shown as `location`.

    `schema` declares all columns, including the `partition_columns`, which are not in the files.
    """
    deletes_by_path = {entry.file.path: entry.deletes for entry in files if entry.deletes}
    listing = FileListing(
        location,
        filesystem,
        sorted(entry.file for entry in files),
        is_snapshot=True,
        revision=repr(sorted(deletes_by_path.items())) if deletes_by_path else "",
    )
    file_schema = pa.schema(field for field in schema if field.name not in partition_columns)
    partition_schema = pa.schema(field for field in schema if field.name in partition_columns)
    file_format: FileFormat = ParquetFormat(file_schema)
    if deletes_by_path:
        file_format = ParquetWithDeletesFormat(file_schema, deletes_by_path=deletes_by_path)
    if partition_schema:
        values_by_path = {entry.file.path: entry.partition_values for entry in files}
        file_format = PartitionedFormat(
            file_format, partition_schema, values_by_path, has_declared_types=True
        )
    return Source(listing, file_format)
