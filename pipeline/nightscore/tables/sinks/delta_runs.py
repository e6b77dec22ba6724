"""The files that runs write into a Delta table's directory, outside its transaction log.

Each run has a random ID, which is in the names of all its files:

| File | Content |
|---|---|
| `date=D/part-<run>-<attempt>.parquet` | scores |
| `_nightscore/date=D/<run>.json` | the manifest |
| `_nightscore/date=D/<run>.open` | empty; exists while the run writes |
"""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property
from pathlib import Path, PurePosixPath

from pyarrow import fs

from nightscore.errors import redact_secrets
from nightscore.tables.files import get_local_path, open_filesystem, sync_to_disk
from nightscore.tables.manifest import Manifest, parse_manifest, serialize_manifest
from nightscore.tables.sinks.base import DATE_COLUMN

DATA_FILE_PATTERN = re.compile(
    rf"{DATE_COLUMN}=(?P<day>[\d-]+)/part-(?P<run_id>\d+)-[0-9a-f]{{32}}\.parquet$"
)
_METADATA_DIRECTORY = "_nightscore"
# An object store cannot show whether a run is alive, so only an old run counts as abandoned.
_MAX_RUN_DURATION = timedelta(days=2)


def get_partition_directory(day: date) -> str:
    """Return the directory of the data files of `day`, relative to the table."""
    return f"{DATE_COLUMN}={day}"


def format_day_location(location: str, day: date | None) -> str:
    """Return a name without credentials for `day` of the Delta table at `location`."""
    return f"the Delta table {redact_secrets(location)}, {DATE_COLUMN}={day}"


@dataclass(frozen=True)
class RunStore:
    """Reads and writes the files of runs in the table at `location`. Paths are relative to it."""

    location: str

    def open_run(self, day: date, run_id: int) -> None:
        """Record that the run `run_id` is writing `day`."""
        self._write_file(_get_marker_path(day, run_id), b"")

    def close_run(self, day: date, run_id: int, *, is_committed: bool) -> None:
        """End the run `run_id` of `day`, and delete its files except those that it committed."""
        manifest = self.find_manifest(day, run_id) if is_committed else None
        committed_names = set(manifest["files"]) if manifest else set()
        directory = get_partition_directory(day)
        for name in self.list_names(directory):
            # Without the manifest of a committed run, its unused files cannot be identified.
            is_unused = name not in committed_names if manifest else not is_committed
            if is_unused and name.startswith(f"part-{run_id}-"):
                self.delete_file(f"{directory}/{name}")
        if not is_committed:
            self.delete_manifest(day, run_id)
        self.delete_file(_get_marker_path(day, run_id))

    def list_open_runs(self, day: date) -> list[int]:
        """Return the IDs of the runs of `day` that are writing, or crashed while they were."""
        paths = map(PurePosixPath, self.list_names(_get_metadata_directory(day)))
        return [int(path.stem) for path in paths if path.suffix == ".open"]

    def list_abandoned_runs(self) -> list[tuple[date, int]]:
        """Return the day and ID of each run that has been open for too long to be alive."""
        oldest_live_time = time.time() - _MAX_RUN_DURATION.total_seconds()
        marker_paths = [
            PurePosixPath(entry.path)
            for entry in self._list_entries(_METADATA_DIRECTORY, recursive=True)
            if entry.extension == "open" and entry.mtime_ns / 1e9 < oldest_live_time
        ]
        return [
            (date.fromisoformat(path.parent.name.partition("=")[2]), int(path.stem))
            for path in marker_paths
        ]

    def find_manifest(self, day: date, run_id: int) -> Manifest | None:
        """Return the manifest that the run `run_id` wrote for `day`, or None if it is missing."""
        try:
            text = self.read_file(_get_manifest_path(day, run_id))
        except FileNotFoundError:
            return None
        return parse_manifest(text, format_day_location(self.location, day))

    def write_manifest(self, day: date, run_id: int, manifest: Manifest) -> None:
        """Store `manifest` for the run `run_id` of `day`."""
        self._write_file(_get_manifest_path(day, run_id), serialize_manifest(manifest))

    def delete_manifest(self, day: date, run_id: int) -> None:
        """Delete the manifest of the run `run_id` of `day`, if it has one."""
        self.delete_file(_get_manifest_path(day, run_id))

    def list_names(self, directory: str) -> list[str]:
        """Return the names in `directory`, or none if it does not exist."""
        return [entry.base_name for entry in self._list_entries(directory)]

    def create_directory(self, directory: str) -> None:
        """Create `directory` on a local file system. An object store has no directories."""
        if self._local_root:
            (self._local_root / directory).mkdir(parents=True, exist_ok=True)

    def read_file(self, path: str) -> bytes:
        """Return the content of the file at `path`."""
        with self._filesystem.open_input_stream(f"{self._root}/{path}") as stream:
            return stream.read()

    def delete_file(self, path: str) -> None:
        """Delete the file at `path`, if it exists."""
        with suppress(FileNotFoundError):
            self._filesystem.delete_file(f"{self._root}/{path}")

    @cached_property
    def _storage(self) -> tuple[fs.FileSystem, str]:
        return open_filesystem(self.location)

    @property
    def _filesystem(self) -> fs.FileSystem:
        return self._storage[0]

    @property
    def _root(self) -> str:
        return self._storage[1].rstrip("/")

    @cached_property
    def _local_root(self) -> Path | None:
        return get_local_path(self.location)

    def _list_entries(self, directory: str, *, recursive: bool = False) -> list[fs.FileInfo]:
        path = f"{self._root}/{directory}"
        selector = fs.FileSelector(path, allow_not_found=True, recursive=recursive)
        return self._filesystem.get_file_info(selector)

    def _write_file(self, path: str, content: bytes) -> None:
        self.create_directory(str(PurePosixPath(path).parent))
        with self._filesystem.open_output_stream(f"{self._root}/{path}") as stream:
            stream.write(content)
        if self._local_root:
            sync_to_disk(self._local_root / path)


def _get_metadata_directory(day: date) -> str:
    return f"{_METADATA_DIRECTORY}/{get_partition_directory(day)}"


def _get_manifest_path(day: date, run_id: int) -> str:
    return f"{_get_metadata_directory(day)}/{run_id}.json"


def _get_marker_path(day: date, run_id: int) -> str:
    return f"{_get_metadata_directory(day)}/{run_id}.open"
