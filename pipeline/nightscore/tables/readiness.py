"""Inspects one day of an input for the files that show whether its writer has finished."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pyarrow import fs

from nightscore.errors import redact_secrets
from nightscore.execution.spark.errors import translate_spark_errors
from nightscore.tables.delta import find_delta, open_delta
from nightscore.tables.files import (
    SUCCESS_FILE,
    HadoopRequiredError,
    SparkRequiredError,
    TableNotFoundError,
    open_filesystem,
    translate_read_errors,
)
from nightscore.tables.hadoop import list_hadoop_files
from nightscore.tables.layout import is_temporary_file
from nightscore.tables.spark_source import SparkSource, open_with_spark

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@dataclass(frozen=True)
class PartitionState:
    """The files of one day, hidden ones included."""

    modified_times: dict[str, float]  # by relative path, in seconds since the epoch
    is_file: bool = False

    @property
    def exists(self) -> bool:
        return bool(self.modified_times)

    @property
    def has_marker(self) -> bool:
        return SUCCESS_FILE in self.modified_times

    @property
    def is_being_written(self) -> bool:
        return any(map(is_temporary_file, self.modified_times))


# A table's commit is atomic, so a day that has rows is equivalent to one with a marker.
_COMMITTED = PartitionState({SUCCESS_FILE: 0.0})
_ABSENT = PartitionState({})


def inspect_partition(
    rows: str | SparkSource, get_spark: Callable[[], SparkSession]
) -> PartitionState:
    """Return the state of `rows`. Calls `get_spark` only if Arrow cannot read them."""
    if isinstance(rows, SparkSource):
        return _inspect_with_spark(get_spark(), rows)
    try:
        if delta_slice := find_delta(rows):
            open_delta(delta_slice)
            return _COMMITTED
    except TableNotFoundError:
        return _ABSENT
    except HadoopRequiredError:
        return _inspect_with_hadoop(get_spark(), rows)
    except SparkRequiredError as error:
        return _inspect_with_spark(get_spark(), open_with_spark(rows, error, {}))
    return _inspect_with_arrow(rows)


def _inspect_with_arrow(location: str) -> PartitionState:
    filesystem, root = open_filesystem(location)
    with translate_read_errors(redact_secrets(location)):
        root_info = filesystem.get_file_info(root)
        entries = [root_info]
        if root_info.type == fs.FileType.Directory:
            entries = filesystem.get_file_info(fs.FileSelector(root, recursive=True))
    modified_times = {
        entry.path[len(root) :].lstrip("/"): (entry.mtime_ns or 0) / 1e9
        for entry in entries
        if entry.is_file
    }
    return PartitionState(modified_times, root_info.is_file)


def _inspect_with_spark(spark: SparkSession, source: SparkSource) -> PartitionState:
    with translate_spark_errors():
        return _ABSENT if source.load(spark).isEmpty() else _COMMITTED


def _inspect_with_hadoop(spark: SparkSession, location: str) -> PartitionState:
    with translate_spark_errors():
        files = list_hadoop_files(spark, location)
    modified_times = {path: file.modified_ns / 1e9 for path, file in files.items()}
    return PartitionState(modified_times, is_file="" in files)
