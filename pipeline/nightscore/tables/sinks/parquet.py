"""Scores as Parquet directories. Each is replaced atomically, so readers never mix two runs."""

import ctypes
import errno
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

from nightscore.errors import ServiceError, SettingsError, format_values, redact_secrets
from nightscore.tables.files import (
    SUCCESS_FILE,
    get_local_path,
    list_files,
    sync_to_disk,
    translate_write_errors,
)
from nightscore.tables.formats.parquet import ParquetFormat
from nightscore.tables.layout import DELTA_LOG
from nightscore.tables.manifest import (
    Manifest,
    add_format_version,
    parse_manifest,
    serialize_manifest,
)
from nightscore.tables.sinks.base import (
    DATE_COLUMN,
    OutputFile,
    Precondition,
    Sink,
    WriteTransaction,
    check_no_date_column,
    check_no_overlap,
    merge_schemas,
)
from nightscore.tables.sinks.staging import StagingArea
from nightscore.tables.source import Source

MANIFEST_FILE = "_manifest.json"
# Readers take a table's columns from its first file. When days have different columns, this empty
# file has all of them.
SCHEMA_FILE = f"{DATE_COLUMN}=0001-01-01/columns.parquet"
# Subdirectories of a run's staging directory.
_ATTEMPTS_DIRECTORY = "attempts"
_PREVIOUS_DIRECTORY = "previous"
_RENAME_EXCHANGE = 2  # RENAME_SWAP on macOS
_AT_FDCWD = -100


def read_manifest(directory: Path) -> Manifest | None:
    """Return the manifest in `directory`, or None if nothing is published there."""
    try:
        return parse_manifest((directory / MANIFEST_FILE).read_bytes(), directory)
    except FileNotFoundError, NotADirectoryError:
        return None


@dataclass(frozen=True)
class ParquetSink(Sink):
    """Writes each day to `root/date=YYYY-MM-DD`, and a day of None to `root` itself."""

    root: Path

    @classmethod
    def from_location(cls, output: str) -> Self:
        """Return the sink at `output`, which must be a local or shared path."""
        root = get_local_path(output)
        if root is None:
            raise SettingsError(
                f"{redact_secrets(output)} cannot be replaced atomically. Use a local or shared "
                "directory, or a project's job, which can write a Delta table there."
            )
        return cls(root)

    def get_location(self, day: date | None) -> Path:
        return self.root / f"{DATE_COLUMN}={day}" if day else self.root

    def list_days(self) -> list[date]:
        paths = self.root.glob(f"{DATE_COLUMN}=????-??-??/{MANIFEST_FILE}")
        return sorted(date.fromisoformat(path.parent.name.partition("=")[2]) for path in paths)

    def read_manifest(self, day: date | None) -> Manifest | None:
        return read_manifest(self.get_location(day))

    def read_manifests(self, days: Sequence[date]) -> dict[date, Manifest]:
        return {day: manifest for day in days if (manifest := self.read_manifest(day))}

    def open_day(self, day: date) -> Source:
        return Source(list_files(str(self.get_location(day))), ParquetFormat())

    def validate_output(self, input_location: str, day: date | None = None) -> None:
        check_no_overlap(str(self.root), input_location)
        if day:
            names = (path.name for path in self.root.glob("*"))
            _check_no_foreign_files(self.root, [name for name in names if _is_foreign(name)])
        # Without a staging directory no run is active, and validation must not create one.
        staging = self._get_staging_area(is_partitioned=day is not None)
        with (
            translate_write_errors(self.get_location(day)),
            staging.get_lock() if staging.root.exists() else nullcontext(),
        ):
            self._check_replaceable(day)

    @contextmanager
    def begin_write(
        self, day: date | None, schema: pa.Schema, *, precondition: Precondition | None = None
    ) -> Iterator[WriteTransaction]:
        staging = self._get_staging_area(is_partitioned=day is not None)
        with (
            translate_write_errors(self.get_location(day)),
            staging.create_run_directory() as run_directory,
        ):
            with staging.get_lock():
                self._check_replaceable(day, precondition)
                if day:
                    check_no_date_column(schema.names)
                    self._get_merged_schema(day, schema)

            def publish(files: Sequence[OutputFile], manifest: Manifest) -> Manifest:
                ready_directory = run_directory / "ready"
                manifest = _assemble_directory(run_directory, ready_directory, files, manifest)
                self.get_location(day).parent.mkdir(parents=True, exist_ok=True)
                with staging.get_lock():
                    self._check_replaceable(day, precondition)
                    if day:
                        self._update_schema_file(day, schema, run_directory)
                    _replace_directory(self.get_location(day), ready_directory, run_directory)
                return manifest

            attempts_directory = run_directory / _ATTEMPTS_DIRECTORY
            attempts_directory.mkdir()
            yield WriteTransaction(str(attempts_directory), "{}", schema, publish)

    def delete_day(self, day: date) -> None:
        staging = self._get_staging_area()
        with (
            translate_write_errors(self.get_location(day)),
            staging.create_run_directory() as run_directory,
            staging.get_lock(),
        ):
            self._check_replaceable(day)
            self.get_location(day).rename(run_directory / "removed")

    def list_orphans(self) -> list[str]:
        return self._get_staging_area().list_orphans()

    def delete_orphans(self) -> None:
        self._get_staging_area().delete_orphans()

    def _get_staging_area(self, *, is_partitioned: bool = True) -> StagingArea:
        # It is next to the table, out of reach of readers' wildcards, unless a rename from there
        # is impossible.
        parent = self.root.parent
        is_parent_read_only = parent.exists() and not os.access(parent, os.W_OK)
        is_inside_table = is_partitioned and (self.root.is_mount() or is_parent_read_only)
        base_directory = self.root if is_inside_table else parent
        restore = partial(_restore_previous, self.root if is_partitioned else parent)
        return StagingArea(base_directory / f".{self.root.name}.staging", restore)

    def _check_replaceable(
        self, day: date | None, precondition: Precondition | None = None
    ) -> None:
        directory = self.get_location(day)
        if not directory.exists():
            return
        manifest = read_manifest(directory)
        if precondition:
            precondition(manifest)
        own_names = {MANIFEST_FILE, SUCCESS_FILE, *manifest["files"]} if manifest else set()
        names = (path.name for path in directory.iterdir())
        _check_no_foreign_files(directory, [name for name in names if name not in own_names])

    def _get_merged_schema(self, day: date, schema: pa.Schema) -> pa.Schema | None:
        """Return the table's columns once `day` has `schema`, or None if all days have the same."""
        other_directories = sorted(
            set(self.root.glob(f"{DATE_COLUMN}=*")) - {self.get_location(day)}
        )
        paths = (path for directory in other_directories for path in directory.glob("*.parquet"))
        first_path = next(paths, None)
        if first_path is None:
            return None
        table_schema = pq.read_schema(first_path).remove_metadata()
        merged_schema = merge_schemas(table_schema, schema, self.root)
        return None if set(table_schema.names) == set(schema.names) else merged_schema

    def _update_schema_file(self, day: date, schema: pa.Schema, run_directory: Path) -> None:
        if merged_schema := self._get_merged_schema(day, schema):
            temporary_path = run_directory / "columns"
            pq.write_table(merged_schema.empty_table(), temporary_path)
            sync_to_disk(temporary_path)
            (self.root / SCHEMA_FILE).parent.mkdir(exist_ok=True)
            temporary_path.replace(self.root / SCHEMA_FILE)


def _is_foreign(name: str) -> bool:
    """Return whether an entry `name` in the table's root is neither hidden nor a day."""
    is_hidden = name.startswith((".", "_", "lost+found")) and name != DELTA_LOG
    return not is_hidden and not name.startswith(f"{DATE_COLUMN}=")


def _check_no_foreign_files(directory: Path, foreign_names: list[str]) -> None:
    if foreign_names:
        raise SettingsError(
            f"{directory} contains files that nightscore did not write "
            f"({format_values(sorted(foreign_names), 3)}). Move them, or choose another output."
        )


def _assemble_directory(
    run_directory: Path, ready_directory: Path, files: Sequence[OutputFile], manifest: Manifest
) -> Manifest:
    """Create `ready_directory` with `files`, `manifest` and a marker. Returns what is stored."""
    ready_directory.mkdir()
    # Names differ between runs, so a reader that listed one run cannot open another run's file.
    names = [f"part-{index:05}-{run_directory.name}.parquet" for index in range(len(files))]
    for file, name in zip(files, names, strict=True):
        attempt_path = run_directory / _ATTEMPTS_DIRECTORY / file.name
        if not attempt_path.exists():
            raise ServiceError(
                f"A task's file is not in {run_directory}. The output must be a directory that "
                "the driver and all executors share."
            )
        attempt_path.rename(ready_directory / name)
    manifest = add_format_version(manifest, names)
    (ready_directory / MANIFEST_FILE).write_bytes(serialize_manifest(manifest))
    (ready_directory / SUCCESS_FILE).touch()
    sync_to_disk(ready_directory / MANIFEST_FILE)
    sync_to_disk(ready_directory)
    return manifest


def _replace_directory(target: Path, ready_directory: Path, run_directory: Path) -> None:
    if not target.exists():
        ready_directory.rename(target)
    elif not _exchange_directories(ready_directory, target):
        # For example on NFS. The day is briefly absent, and is restored if the run crashes here.
        (run_directory / _PREVIOUS_DIRECTORY).mkdir()
        target.rename(run_directory / _PREVIOUS_DIRECTORY / target.name)
        ready_directory.rename(target)
    sync_to_disk(target.parent)


def _restore_previous(parent_directory: Path, run_directory: Path) -> None:
    """Move back into `parent_directory` a day that a crashed run removed and did not replace."""
    for previous_path in run_directory.glob(f"{_PREVIOUS_DIRECTORY}/*"):
        original_path = parent_directory / previous_path.name
        if not original_path.exists():
            previous_path.rename(original_path)


def _exchange_directories(first: Path, second: Path) -> bool:
    """Swap `first` and `second` atomically. Returns False if the file system cannot."""
    libc = ctypes.CDLL(None, use_errno=True)
    if sys.platform == "darwin":
        status = libc.renamex_np(bytes(first), bytes(second), _RENAME_EXCHANGE)
    else:
        status = libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
    if status == 0:
        return True
    error_code = ctypes.get_errno()
    if error_code not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        raise OSError(error_code, os.strerror(error_code))
    return False
