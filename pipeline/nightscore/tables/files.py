"""Lists the data files at a path or URI, and translates storage errors."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pyarrow as pa
from pyarrow import fs

from nightscore.errors import (
    DataError,
    IncompleteInputError,
    ServiceError,
    is_uri,
    redact_secrets,
    summarize_error,
)
from nightscore.tables.layout import check_no_enclosing_table, is_temporary_file, select_data_files
from nightscore.tables.manifest import InputEntry

CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
SUCCESS_FILE = "_SUCCESS"


class TableNotFoundError(DataError):
    """The location does not exist, or has no data file yet."""


class SparkRequiredError(DataError):
    """Only Spark can read this table."""


class HadoopRequiredError(SparkRequiredError):
    """Only Spark's Hadoop connectors can reach the location."""


class DataFile(NamedTuple):
    """A file's path within its file system, its size in bytes, and its modification time."""

    path: str
    size: int
    modified_ns: int


@dataclass(frozen=True)
class FileListing:
    """The data files of the table at `location`, sorted by path."""

    location: str
    filesystem: fs.FileSystem
    files: list[DataFile]
    is_snapshot: bool = False  # a version of a table whose files are immutable
    is_being_written: bool = False
    revision: str = ""  # identifies whatever else determines the rows, such as deletion vectors

    @property
    def size(self) -> int:
        """The total size in bytes."""
        return sum(file.size for file in self.files)

    @property
    def largest(self) -> DataFile:
        """The file with the most bytes."""
        return max(self.files, key=lambda file: file.size)

    def has_changed(self) -> bool:
        """List the location again, and return whether a file was added, removed or modified."""
        return not self.is_snapshot and list_files(self.location).files != self.files

    def describe(self) -> InputEntry:
        """Return a summary for manifests and lineage, whose fingerprint changes with any file."""
        description = repr([tuple(file) for file in self.files]) + self.revision
        digest = hashlib.sha256(description.encode())
        return {
            "location": redact_secrets(self.location),
            "files": len(self.files),
            "bytes": self.size,
            "fingerprint": digest.hexdigest()[:16],
        }


def get_codec(path: str) -> str | None:
    """Return the compression codec that the suffix of `path` indicates, or None."""
    return CODECS.get(PurePosixPath(path).suffix.lower())


def open_filesystem(location: str) -> tuple[fs.FileSystem, str]:
    """Return the file system of the path or URI `location`, and the path within it."""
    if not is_uri(location):
        # The path is absolute because Spark's workers have a different working directory.
        return fs.LocalFileSystem(), os.path.abspath(location)  # noqa: PTH100
    try:
        if location.startswith("s3://") and (endpoint := os.environ.get("AWS_ENDPOINT_URL")):
            # With an explicit region, Arrow does not ask Amazon for the bucket's region.
            region = os.environ.get("AWS_REGION") or "us-east-1"
            filesystem = fs.S3FileSystem(endpoint_override=endpoint, region=region)
            return filesystem, location.removeprefix("s3://").rstrip("/")
        return fs.FileSystem.from_uri(location)
    except (pa.ArrowException, OSError) as error:
        raise HadoopRequiredError(
            redact_secrets(f"Arrow cannot reach {location} ({summarize_error(error)}).")
        ) from error


def get_local_path(location: str) -> Path | None:
    """Return the resolved path of `location`, or None if it is not on the local file system."""
    if is_uri(location) and not location.startswith("file:"):
        return None
    return Path(open_filesystem(location)[1]).resolve()


def sync_to_disk(path: Path) -> None:
    """Flush the file or directory at `path`, so that it survives a power failure."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def start_writeback(path: Path, offset: int) -> None:
    """Start flushing the file `path` from `offset` on, so that `sync_to_disk` waits for less.

    Linux starts to write the dirty pages that this advice names, and keeps them in its cache.
    """
    if sys.platform == "linux":
        with suppress(OSError), path.open("rb", buffering=0) as stream:  # advice is optional
            os.posix_fadvise(stream.fileno(), offset, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=path.parent) as directory:
        temporary_path = Path(directory, path.name)
        yield temporary_path
        temporary_path.replace(path)


def list_files(location: str) -> FileListing:
    """List the file at `location`, or the data files below that directory (see `layout`)."""
    filesystem, root = open_filesystem(location)
    display_name = redact_secrets(location)
    with translate_read_errors(display_name):
        root_info = filesystem.get_file_info(root)
        if root_info.type == fs.FileType.NotFound:
            raise create_not_found_error(display_name)
        if root_info.type != fs.FileType.Directory:
            return FileListing(location, filesystem, [_to_data_file(root_info)])
        root = root.rstrip("/")
        check_no_enclosing_table(display_name, root, partial(_contains_file, filesystem))
        entries = {
            entry.path[len(root) + 1 :]: entry
            for entry in filesystem.get_file_info(fs.FileSelector(root, recursive=True))
            if entry.is_file
        }

        def read_file(relative_path: str) -> bytes:
            with filesystem.open_input_stream(f"{root}/{relative_path}") as stream:
                return stream.read()

        sizes = {path: entry.size for path, entry in entries.items()}
        data_paths = select_data_files(display_name, sizes, read_file)
    if not data_paths:
        raise create_no_data_file_error(display_name)
    data_files = sorted(_to_data_file(entries[path]) for path in data_paths)
    is_being_written = any(map(is_temporary_file, entries))
    return FileListing(location, filesystem, data_files, is_being_written=is_being_written)


def _to_data_file(info: fs.FileInfo) -> DataFile:
    return DataFile(info.path, info.size, info.mtime_ns or 0)


def _contains_file(filesystem: fs.FileSystem, directory: str, suffix: str) -> bool:
    if filesystem.get_file_info(directory).type != fs.FileType.Directory:
        return False
    entries = filesystem.get_file_info(fs.FileSelector(directory))
    return any(entry.path.endswith(suffix) for entry in entries)


def create_no_data_file_error(location: str) -> TableNotFoundError:
    """Return the error for a directory `location` that has only hidden or empty files."""
    return TableNotFoundError(f"{location} contains no data file. Check the job that writes it.")


def create_not_found_error(location: str) -> TableNotFoundError:
    """Return the error for a `location` that has no data."""
    return TableNotFoundError(f"There is no data at {location}. Check the date and the path.")


def create_incomplete_error(location: str) -> IncompleteInputError:
    """Return the error for a `location` whose writer has not finished."""
    return IncompleteInputError(
        f"{location} is still being written. Try again when its writer has finished."
    )


@contextmanager
def translate_read_errors(location: str) -> Iterator[None]:
    """Convert Arrow and operating system errors to a `DataError` that names `location`."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if "AWS Error" in str(error) or isinstance(error, PermissionError):
            remedy = "Check the storage and your permissions"
        else:
            remedy = "Write it again, or move it out of the input"
        raise DataError(
            redact_secrets(f"Cannot read {location}: {summarize_error(error)}. {remedy}.")
        ) from error


@contextmanager
def translate_write_errors(location: object, *error_types: type[Exception]) -> Iterator[None]:
    """Convert `OSError` and `error_types` to a `ServiceError` that names `location`."""
    translated_types: tuple[type[Exception], ...] = (OSError, *error_types)
    try:
        yield
    except translated_types as error:
        raise ServiceError(
            redact_secrets(f"Cannot write {location}: {summarize_error(error)}. ")
            + "Check that it is reachable, its permissions and the free space."
        ) from error
