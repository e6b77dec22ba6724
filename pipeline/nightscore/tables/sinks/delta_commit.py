"""The commit protocol of a run that replaces one day of a Delta table.

The commit records the run's ID as the version of the application `nightscore/<date>`.

A run commits only if no other run has committed its day since it began. Therefore a run that
commits can delete the files of every other open run of that day: none of them can commit.
"""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import date

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, Schema, Transaction
from deltalake.exceptions import CommitFailedError, DeltaError
from deltalake.transaction import AddAction

from nightscore.errors import NightscoreError, ServiceError
from nightscore.tables.manifest import Manifest, add_format_version
from nightscore.tables.sinks.base import DATE_COLUMN, OutputFile, Precondition, WriteTransaction
from nightscore.tables.sinks.delta_protocol import (
    add_required_features,
    check_writable,
    extend_table_schema,
)
from nightscore.tables.sinks.delta_runs import (
    RunStore,
    format_day_location,
    get_partition_directory,
)
from nightscore.tables.sinks.delta_snapshot import DeltaSnapshot, get_application_id

_MAX_COMMIT_ATTEMPTS = 50


class DeltaRun:
    """One attempt to replace `day` with rows of `schema`, from the loaded version of `table`."""

    def __init__(
        self,
        runs: RunStore,
        table: DeltaTable,
        day: date,
        schema: pa.Schema,
        precondition: Precondition | None,
    ) -> None:
        self._runs = runs
        self._day = day
        self._schema = schema
        self._precondition = precondition
        self._name = format_day_location(runs.location, day)
        self._id = secrets.randbits(60)
        self._initial_snapshot = DeltaSnapshot(table, runs)
        self._previous_id = self._initial_snapshot.get_last_run_id(day)
        self._is_committed = False

    @contextmanager
    def open_transaction(self) -> Iterator[WriteTransaction]:
        """Check that the table accepts the write, and yield it. Cleans up its files on exit."""
        self._check_day_unchanged(self._initial_snapshot)
        self._plan_schema(self._initial_snapshot)
        for run_id in self._runs.list_open_runs(self._day):
            if self._initial_snapshot.has_committed(self._day, run_id):  # and then crashed
                self._runs.close_run(self._day, run_id, is_committed=True)
        self._runs.open_run(self._day, self._id)
        try:
            partition = get_partition_directory(self._day)
            self._runs.create_directory(partition)
            directory = f"{self._runs.location.rstrip('/')}/{partition}"
            pattern = f"part-{self._id}-{{}}.parquet"
            yield WriteTransaction(directory, pattern, self._schema, self._publish_files)
        except Exception:
            # A run that commits first deletes this run's files, so tasks can fail in many ways.
            with suppress(OSError, DeltaError):
                if not self._has_committed():
                    self._check_day_unchanged(self._load_snapshot())
            raise
        finally:
            # If the storage is unreachable, the next run of this day cleans up.
            with suppress(OSError, DeltaError, NightscoreError):
                self._runs.close_run(self._day, self._id, is_committed=self._has_committed())

    def _load_snapshot(self) -> DeltaSnapshot:
        return DeltaSnapshot(DeltaTable(self._runs.location), self._runs)

    def _has_committed(self) -> bool:
        # A commit can succeed although its response is lost.
        return self._is_committed or self._load_snapshot().get_last_run_id(self._day) == self._id

    def _publish_files(self, files: Sequence[OutputFile], manifest: Manifest) -> Manifest:
        manifest = add_format_version(manifest, [file.name for file in files])
        self._runs.write_manifest(self._day, self._id, manifest)
        other_run_ids = set(self._runs.list_open_runs(self._day)) - {self._id}
        self._commit_files(files)
        self._is_committed = True
        with suppress(OSError):
            for run_id in other_run_ids:
                self._runs.close_run(self._day, run_id, is_committed=run_id == self._previous_id)
        return manifest

    def _commit_files(self, files: Sequence[OutputFile]) -> None:
        actions = [_build_add_action(self._day, file) for file in files]
        stored_names = set(self._runs.list_names(get_partition_directory(self._day)))
        snapshot = self._load_snapshot()
        for _ in range(_MAX_COMMIT_ATTEMPTS):
            self._check_day_unchanged(snapshot)
            if any(file.name not in stored_names for file in files):
                raise ServiceError(
                    f"A task's file is not in {self._name}. The output must be storage that the "
                    "driver and all executors share."
                )
            schema = self._plan_schema(snapshot)
            read_version = snapshot.table.version()
            try:
                if not add_required_features(snapshot.table, schema):
                    commit_day(snapshot.table, self._day, self._id, schema, actions)
                    return
            except CommitFailedError:
                snapshot = self._load_snapshot()
                if snapshot.get_last_run_id(self._day) == self._id:  # only the response was lost
                    return
                if snapshot.table.version() == read_version:  # no conflict, so a retry cannot help
                    raise
            else:
                snapshot = self._load_snapshot()
        raise ServiceError(
            f"The commit to {self._name} conflicted with other writers {_MAX_COMMIT_ATTEMPTS} "
            "times. Run again."
        )

    def _plan_schema(self, snapshot: DeltaSnapshot) -> Schema:
        """Return the table's schema after this run's commit, or raise if it would be invalid."""
        check_writable(
            snapshot.table, self._name, removes_rows=bool(snapshot.list_paths(self._day))
        )
        return extend_table_schema(snapshot.table, self._schema, self._name)

    def _check_day_unchanged(self, snapshot: DeltaSnapshot) -> None:
        if self._precondition:
            self._precondition(snapshot.read_manifest(self._day))
        if snapshot.get_last_run_id(self._day) != self._previous_id:
            raise ServiceError(
                f"Another run published {self._name} during this one, and its result was kept. "
                "To replace it, run again."
            )


def commit_day(
    table: DeltaTable, day: date, run_id: int, schema: Schema, actions: Sequence[AddAction]
) -> None:
    """Replace the files of `day` in `table` with `actions`, and record `run_id` and `schema`."""
    # The library must not retry, because it would not notice that the day has changed.
    properties = CommitProperties(
        max_commit_retries=0, app_transactions=[Transaction(get_application_id(day), run_id)]
    )
    table.create_write_transaction(
        list(actions),
        mode="overwrite",
        schema=schema,
        partition_by=[DATE_COLUMN],
        partition_filters=[(DATE_COLUMN, "=", str(day))],
        commit_properties=properties,
    )


def _build_add_action(day: date, file: OutputFile) -> AddAction:
    return AddAction(
        path=f"{get_partition_directory(day)}/{file.name}",
        size=file.size,
        partition_values={DATE_COLUMN: str(day)},
        modification_time=time.time_ns() // 1_000_000,
        data_change=True,
        stats=json.dumps({"numRecords": file.row_count}),
    )
