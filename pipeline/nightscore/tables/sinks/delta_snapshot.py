"""Finds the run whose scores are a day's live rows, in a Delta table that other engines also write.

The log's live files decide, because they are what readers see. The application transaction does
not: it survives another engine's RESTORE and DELETE, and a checkpoint can drop it.

| The day's live files | Run |
|---|---|
| exactly the files of one run | that run |
| written by OPTIMIZE, which changes no row | that of the files that it compacted |
| changed in any other way | none, so a backfill rebuilds the day |
"""

import json
import re
from collections.abc import Iterator, Mapping
from datetime import date
from functools import cached_property, lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable

from nightscore.tables.layout import DELTA_LOG
from nightscore.tables.manifest import Manifest
from nightscore.tables.sinks.base import DATE_COLUMN
from nightscore.tables.sinks.delta_runs import DATA_FILE_PATTERN, RunStore

NO_RUN = 0  # the transaction version of a day that was never published, or was pruned
_COMMIT_FILE_PATTERN = re.compile(r"\d{20}\.json")
_MAX_CACHED_COMMITS = 4096


class _LogicalFile(NamedTuple):
    path: str
    deleted_row_count: int  # by its deletion vector


class _Commit(NamedTuple):
    """One commit's file actions, by partition value."""

    added_files: Mapping[str, set[_LogicalFile]]
    removed_files: Mapping[str, set[_LogicalFile]]
    changes_data: bool
    is_restore: bool


def get_application_id(day: date) -> str:
    """Return the ID under which a commit records the run that wrote `day`."""
    return f"nightscore/{day}"


class DeltaSnapshot:
    """The days in the loaded version of `table`, whose runs' files are in `runs`."""

    def __init__(self, table: DeltaTable, runs: RunStore) -> None:
        self.table = table
        self._runs = runs

    def list_days(self) -> list[date]:
        """Return the days that have live files, oldest first."""
        return sorted(self._actions["day"].unique().drop_null().to_pylist())

    def list_paths(self, day: date) -> set[str]:
        """Return the paths of the live files of `day`, relative to the table."""
        return {file.path for file in self._get_row_counts(day)}

    def get_last_run_id(self, day: date) -> int:
        """Return the ID of the last run that committed `day`, whether or not its rows are live."""
        return self.table.transaction_version(get_application_id(day)) or NO_RUN

    def has_committed(self, day: date, run_id: int) -> bool:
        """Return whether the table records a commit of `day` by the run `run_id`."""
        return (
            run_id == self.get_last_run_id(day)
            or run_id in map(_get_run_id, self.list_paths(day))
            or run_id == self._find_run(day)[0]
        )

    def read_manifest(self, day: date) -> Manifest | None:
        """Return the manifest that describes the live rows of `day`, or None if none does."""
        return self._find_run(day)[1]

    @cached_property
    def _actions(self) -> pa.Table:
        actions = pa.table(self.table.get_add_actions())
        if not len(actions) or self.table.metadata().partition_columns != [DATE_COLUMN]:
            return pa.table({"day": pa.array([], pa.date32())})
        names = [
            name
            for name in ("path", "num_records", "deletion_vector")
            if name in actions.schema.names
        ]
        days = pc.struct_field(actions["partition"], [0])
        return actions.select(names).append_column("day", days)

    def _get_row_counts(self, day: date) -> dict[_LogicalFile, int]:
        """Return the live files of `day`, each with its live row count, or 0 without statistics."""
        row_counts = {}
        for action in self._actions.filter(pc.equal(self._actions["day"], day)).to_pylist():
            file = _to_logical_file(action["path"], action.get("deletion_vector"))
            row_counts[file] = (action["num_records"] or 0) - file.deleted_row_count
        return row_counts

    def _find_run(self, day: date) -> tuple[int, Manifest | None]:
        row_counts = self._get_row_counts(day)
        files = self._undo_compactions(day, set(row_counts))
        if not files:
            return NO_RUN, None
        if all(map(_is_run_file, files)):
            run_id = _get_run_id(min(files).path)
            manifest = self._runs.find_manifest(day, run_id)
            names = {file.path.rpartition("/")[2] for file in files}
            is_match = manifest is not None and names == set(manifest["files"])
        else:
            # The commits that wrote these files have expired, so only the row count can be checked.
            run_id = self.get_last_run_id(day)
            manifest = self._runs.find_manifest(day, run_id)
            is_match = manifest is not None and sum(row_counts.values()) == manifest["rows"]
        return (run_id, manifest) if is_match else (NO_RUN, None)

    def _undo_compactions(self, day: date, files: set[_LogicalFile]) -> set[_LogicalFile]:
        """Return the oldest files in the log that have the same rows as `files`.

        The result is empty if another engine changed the rows of `day`.
        """
        commits = self._iter_commits()
        is_restored = False
        while foreign_files := {file for file in files if not _is_run_file(file)}:
            commit = next(commits, None)
            if commit is None:
                return set() if is_restored else files
            added_files = commit.added_files.get(str(day), set())
            removed_files = commit.removed_files.get(str(day), set())
            if not added_files & foreign_files:
                continue
            if commit.is_restore:  # an earlier commit wrote the files
                is_restored = True
            elif commit.changes_data or (removed_files and not added_files <= files):
                return set()
            elif removed_files:  # otherwise the commit only updated the files' statistics
                files = (files - added_files) | removed_files
        return files

    def _iter_commits(self) -> Iterator[_Commit]:
        """Yield the commits that the log still has, from the loaded version backward."""
        names = filter(_COMMIT_FILE_PATTERN.fullmatch, self._runs.list_names(DELTA_LOG))
        table_id = self.table.metadata().id
        for name in sorted(names, reverse=True):
            if int(name.removesuffix(".json")) <= self.table.version():
                yield _read_commit(self._runs, table_id, name)


@lru_cache(_MAX_CACHED_COMMITS)  # a commit is immutable, and a backfill asks about every day
def _read_commit(runs: RunStore, _table_id: object, file_name: str) -> _Commit:
    files: dict[str, dict[str, set[_LogicalFile]]] = {"add": {}, "remove": {}}
    changes_data = False
    is_restore = False
    for line in runs.read_file(f"{DELTA_LOG}/{file_name}").splitlines():
        for action_type, action in json.loads(line).items():
            if action_type == "commitInfo":
                is_restore = action.get("operation") == "RESTORE"
            elif action_type in files:
                changes_data |= action["dataChange"]
                file = _to_logical_file(action["path"], action.get("deletionVector"))
                day_text = next(iter((action.get("partitionValues") or {}).values()), "")
                files[action_type].setdefault(day_text, set()).add(file)
    return _Commit(files["add"], files["remove"], changes_data, is_restore)


def _to_logical_file(path: str, deletion_vector: Mapping[str, Any] | None) -> _LogicalFile:
    return _LogicalFile(unquote(path), deletion_vector["cardinality"] if deletion_vector else 0)


def _is_run_file(file: _LogicalFile) -> bool:
    return not file.deleted_row_count and _get_run_id(file.path) != NO_RUN


def _get_run_id(path: str) -> int:
    match = DATA_FILE_PATTERN.fullmatch(path)
    return int(match["run_id"]) if match else NO_RUN
