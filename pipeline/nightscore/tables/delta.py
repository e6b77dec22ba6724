"""Delta tables as input. The transaction log, not the directory listing, selects the files."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import fs

from nightscore.errors import DataError, is_uri, redact_secrets, summarize_error
from nightscore.model.columns import find_columns
from nightscore.tables.files import (
    DataFile,
    SparkRequiredError,
    TableNotFoundError,
    create_not_found_error,
    open_filesystem,
    translate_read_errors,
)
from nightscore.tables.formats.deletes import DeletionVector
from nightscore.tables.layout import DELTA_LOG
from nightscore.tables.partitions import parse_partition_values
from nightscore.tables.snapshots import SnapshotFile, open_snapshot
from nightscore.tables.source import Source

if TYPE_CHECKING:
    from deltalake import DeltaTable

_SUPPORTED_READER_FEATURES = {
    "deletionVectors",
    # These do not change the meaning of a live file's rows and columns.
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
}
# The log's name for each column of deltalake's `get_add_actions` that is needed.
_ACTION_KEYS = {
    "path": "path",
    "size_bytes": "size",
    "modification_time": "modificationTime",
    "partition": "partitionValues",
    "deletion_vector": "deletionVector",
}


@dataclass(frozen=True)
class DeltaSlice:
    """A `location` that consists of a table's path followed by `column=value` conditions."""

    location: str
    table: str
    conditions: Mapping[str, str | None]


class DeltaSparkRequiredError(SparkRequiredError):
    """Only Spark can read `delta_slice`, for the given `reason`."""

    def __init__(self, delta_slice: DeltaSlice, reason: str) -> None:
        table_name = redact_secrets(delta_slice.table)
        super().__init__(f"Only Spark reads the Delta table {table_name}: {reason}.")
        self.delta_slice = delta_slice


def find_delta(location: str) -> DeltaSlice | None:
    """Return the Delta table that `location` is, or is a partition of. None if there is none."""
    with translate_read_errors(redact_secrets(location)):
        candidates = iter_table_candidates(location)
        return next((candidate for candidate in candidates if _has_log(candidate.table)), None)


def iter_table_candidates(location: str) -> Iterator[DeltaSlice]:
    """Yield each way to parse `location` as a table's path followed by conditions."""
    table = location.rstrip("/")
    yield DeltaSlice(location, table, {})
    while last_condition := re.search(r"/[^/]*=[^/]*$", table):
        table = table[: last_condition.start()]
        yield DeltaSlice(location, table, parse_partition_values(location[len(table) :]))


def _has_log(location: str) -> bool:
    filesystem, root = open_filesystem(location)
    return filesystem.get_file_info(f"{root.rstrip('/')}/{DELTA_LOG}").type != fs.FileType.NotFound


def open_table(location: str) -> DeltaTable | None:
    """Return the latest version of the Delta table at `location`, or None if it has no version."""
    from deltalake import DeltaTable, exceptions

    try:
        return DeltaTable(location) if _has_log(location) else None
    except exceptions.TableNotFoundError:
        return None


def open_delta(delta_slice: DeltaSlice) -> Source:
    """Return the live files of `delta_slice` in the table's latest version.

    Raises `DeltaSparkRequiredError` unless the rows of those files are provably the slice's rows.
    """
    from deltalake.exceptions import DeltaError

    display_name = redact_secrets(delta_slice.location)
    try:
        with translate_read_errors(display_name):
            table = open_table(delta_slice.table)
        if table is None:
            raise TableNotFoundError(f"The Delta table at {display_name} has no version yet.")
        _check_reader_features(table, delta_slice)
        schema = pa.schema(
            field.remove_metadata() for field in pa.schema(table.schema().to_arrow())
        )
        actions = pa.table(table.get_add_actions())
    except DeltaError as error:
        raise DeltaSparkRequiredError(delta_slice, summarize_error(error)) from error
    partition_columns = table.metadata().partition_columns
    for name, text in delta_slice.conditions.items():
        [index] = find_columns([name], schema.names)
        column_name = schema.names[index]
        if column_name not in partition_columns:
            raise DeltaSparkRequiredError(delta_slice, f"it is not partitioned by {name}")
        if len(actions):
            values = pc.struct_field(actions["partition"], [column_name])
            actions = actions.filter(_match_partition_value(values, column_name, text))
        schema = schema.remove(index)
    if not len(actions):
        raise create_not_found_error(display_name)
    filesystem, root = open_filesystem(delta_slice.table)
    names = [name for name in _ACTION_KEYS if name in actions.column_names]
    actions = actions.select(names).rename_columns([_ACTION_KEYS[name] for name in names])
    files = []
    for action in actions.to_pylist():
        file = parse_add_action(action, root)
        if file is None:
            raise DeltaSparkRequiredError(delta_slice, "it is a shallow clone")
        files.append(file)
    return open_snapshot(delta_slice.location, filesystem, files, schema, partition_columns)


def parse_add_action(action: Mapping[str, Any], root: str) -> SnapshotFile | None:
    """Return the file that `action` adds to the table at `root`, or None if it is outside it."""
    if is_uri(action["path"]) or action["path"].startswith("/"):
        return None
    deletes = []
    if descriptor := action.get("deletionVector"):
        deletion_vector = DeletionVector.from_delta(descriptor, root)
        if deletion_vector is None:
            return None
        deletes.append(deletion_vector)
    path = f"{root}/{unquote(action['path'])}"
    file = DataFile(path, action["size"], action["modificationTime"] * 1_000_000)
    return SnapshotFile(file, action.get("partitionValues") or {}, deletes)


def _check_reader_features(table: DeltaTable, delta_slice: DeltaSlice) -> None:
    features = set(table.protocol().reader_features or ()) - {"columnMapping"}
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        features.add("columnMapping")
    if unsupported := sorted(features - _SUPPORTED_READER_FEATURES):
        raise DeltaSparkRequiredError(delta_slice, f"it uses {', '.join(unsupported)}")


def _match_partition_value(
    values: pa.ChunkedArray, column_name: str, text: str | None
) -> pa.ChunkedArray:
    """Return a mask of the `values` that equal `text`, parsed as their type."""
    if text is None:
        return values.is_null()
    try:
        return pc.equal(values, pa.scalar(text).cast(values.type))
    except pa.ArrowInvalid as error:
        raise DataError(
            f"The Delta table's partition column {column_name!r} has the type {values.type}, but "
            f"the path gives {text!r}. Correct the date format in the path."
        ) from error
