"""Scores as a Delta table: tasks write the files, and one transaction replaces the day."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable
from deltalake.exceptions import DeltaError

from nightscore.errors import SettingsError, format_values, redact_secrets
from nightscore.tables.delta import DeltaSlice, DeltaSparkRequiredError, open_delta, open_table
from nightscore.tables.files import translate_write_errors
from nightscore.tables.layout import DELTA_LOG
from nightscore.tables.manifest import Manifest
from nightscore.tables.sinks.base import (
    DATE_COLUMN,
    TABLE_KEY,
    TABLE_VERSION,
    Precondition,
    Sink,
    WriteTransaction,
    check_no_date_column,
    check_no_overlap,
    is_scores_table,
)
from nightscore.tables.sinks.delta_commit import DeltaRun, commit_day
from nightscore.tables.sinks.delta_protocol import check_writable, to_delta_schema
from nightscore.tables.sinks.delta_runs import (
    DATA_FILE_PATTERN,
    RunStore,
    format_day_location,
    get_partition_directory,
)
from nightscore.tables.sinks.delta_snapshot import NO_RUN, DeltaSnapshot
from nightscore.tables.source import Source
from nightscore.tables.spark_source import SparkSource, open_with_spark


@dataclass(frozen=True)
class DeltaSink(Sink):
    """Writes to the Delta table at `location`, which is created if it does not exist."""

    location: str

    def get_location(self, day: date | None) -> str:
        return format_day_location(self.location, day)

    def list_days(self) -> list[date]:
        with translate_write_errors(self._name, DeltaError):
            table = open_table(self.location)
            if table is None or not _is_own_table(table):
                return []
            return DeltaSnapshot(table, self._runs).list_days()

    def read_manifests(self, days: Sequence[date]) -> dict[date, Manifest]:
        with translate_write_errors(self._name, DeltaError):
            table = open_table(self.location)
            if table is None:
                return {}
            snapshot = DeltaSnapshot(table, self._runs)
            return {day: manifest for day in days if (manifest := snapshot.read_manifest(day))}

    def open_day(self, day: date) -> Source | SparkSource:
        name = self.get_location(day)
        try:
            return open_delta(DeltaSlice(name, self.location, {DATE_COLUMN: str(day)}))
        except DeltaSparkRequiredError as error:
            return open_with_spark(name, error, {})

    def validate_output(self, input_location: str, day: date | None = None) -> None:
        check_no_overlap(self.location, input_location)
        with translate_write_errors(self._name, DeltaError):
            # List first, because a concurrent run creates the table before any other file.
            names = [name for name in self._runs.list_names("") if name != DELTA_LOG]
            table = open_table(self.location)
        is_foreign = not _is_own_table(table) if table else bool(names)
        if is_foreign:
            raise SettingsError(
                f"{redact_secrets(self.location)} contains files that nightscore did not write as "
                f"a Delta table ({format_values(names or [DELTA_LOG], 3)}). Choose another output."
            )

    @contextmanager
    def begin_write(
        self, day: date | None, schema: pa.Schema, *, precondition: Precondition | None = None
    ) -> Iterator[WriteTransaction]:
        assert day is not None
        check_no_date_column(schema.names)
        schema = to_delta_schema(schema)
        with translate_write_errors(self.get_location(day), DeltaError):
            table = open_table(self.location) or self._create_table(schema)
            run = DeltaRun(self._runs, table, day, schema, precondition)
            with run.open_transaction() as transaction:
                yield transaction

    def delete_day(self, day: date) -> None:
        with translate_write_errors(self.get_location(day), DeltaError):
            if table := open_table(self.location):
                check_writable(table, self.get_location(day), removes_rows=True)
                commit_day(table, day, NO_RUN, table.schema(), [])

    def list_orphans(self) -> list[str]:
        root = redact_secrets(self.location).rstrip("/")
        with translate_write_errors(self._name):
            return [
                f"{root}/{get_partition_directory(day)}/part-{run_id}-*"
                for day, run_id in self._runs.list_abandoned_runs()
            ]

    def delete_orphans(self) -> None:
        with translate_write_errors(self._name, DeltaError):
            table = open_table(self.location)
            if table and _is_own_table(table):
                check_writable(table, self._name, removes_rows=False)
                snapshot = DeltaSnapshot(table, self._runs)
                for day, run_id in self._runs.list_abandoned_runs():
                    is_committed = snapshot.has_committed(day, run_id)
                    self._runs.close_run(day, run_id, is_committed=is_committed)
                self._vacuum_table(table)

    @property
    def _name(self) -> str:
        return f"the Delta table {redact_secrets(self.location)}"

    @cached_property
    def _runs(self) -> RunStore:
        return RunStore(self.location)

    def _create_table(self, schema: pa.Schema) -> DeltaTable:
        with suppress(DeltaError):  # a concurrent run can create it first
            DeltaTable.create(
                self.location,
                schema.append(pa.field(DATE_COLUMN, pa.date32())),
                partition_by=DATE_COLUMN,
                configuration={TABLE_KEY: TABLE_VERSION},
                commit_properties=CommitProperties(max_commit_retries=0),
                raise_if_key_not_exists=False,
            )
        return DeltaTable(self.location)

    def _vacuum_table(self, table: DeltaTable) -> None:
        """Delete the files that commits replaced, after the table's retention period.

        A plain vacuum misses files whose tombstones a checkpoint has dropped, and a full vacuum
        would also delete files that we did not write.
        """
        expired_paths = defaultdict(list)
        for path in table.vacuum(dry_run=True, full=True):
            if match := DATA_FILE_PATTERN.fullmatch(path):
                expired_paths[date.fromisoformat(match["day"]), int(match["run_id"])].append(path)
        closed_runs = [
            (day, run_id)
            for day, run_id in expired_paths
            if run_id not in self._runs.list_open_runs(day)
        ]
        table.update_incremental()  # one of those runs may have just committed and closed
        snapshot = DeltaSnapshot(table, self._runs)
        for day, run_id in closed_runs:
            for path in set(expired_paths[day, run_id]) - snapshot.list_paths(day):
                self._runs.delete_file(path)
            if not snapshot.has_committed(day, run_id):
                self._runs.delete_manifest(day, run_id)
        table.vacuum(dry_run=False)


def _is_own_table(table: DeltaTable) -> bool:
    return is_scores_table(table.metadata().configuration, redact_secrets(table.table_uri))
