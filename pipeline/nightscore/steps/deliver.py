"""Copies published days to a job's `deliver` target. A failure leaves the publication intact."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import date

import pyarrow as pa

from nightscore.context import Context
from nightscore.errors import DataError, NightscoreError, ServiceError, SettingsError
from nightscore.execution.spark.errors import translate_spark_errors
from nightscore.serialization import stored_as
from nightscore.steps.failures import StepFailure
from nightscore.tables.manifest import hash_manifest
from nightscore.tables.postgres import connect_postgres
from nightscore.tables.sinks.base import DATE_COLUMN
from nightscore.tables.source import Source
from nightscore.tables.splits import RowSource

# A batch fits in the socket's buffer, so the next one is encoded while Postgres loads it.
_BATCH_ROWS = 4096
_RETRY_DELAYS_SECONDS = (1, 5)


@dataclass(frozen=True)
class DeliveryResult:
    job: str
    date: date
    table: str
    row_count: int = stored_as("rows")

    def __str__(self) -> str:
        return f"{self.job} {self.date}: delivered {self.row_count:,} rows to {self.table}"


def deliver_day(context: Context, job: str, day: date) -> DeliveryResult:
    """Replace `day` in the Postgres table of `job` with the rows that are published now."""
    settings = context.project.settings.jobs[job].deliver
    assert settings is not None
    sink = context.open_sink(job)
    with connect_postgres(settings.postgres) as table:
        table.lock_day(day)  # first, so that the last delivery to finish has the latest rows
        manifest = sink.read_manifest(day)
        if manifest is None:
            raise DataError(f"{job} has published no scores for {day}. Run `nightscore score`.")
        with table.replace_day(day, _iter_batches(context, sink.open_day(day))) as row_count:
            is_republished = hash_manifest(sink.read_manifest(day)) != hash_manifest(manifest)
            if is_republished or row_count != manifest["rows"]:
                raise ServiceError(f"{job} {day} changed while it was being delivered.")
    return DeliveryResult(job, day, settings.postgres.table, row_count)


def deliver_days(
    context: Context, days: Iterable[tuple[str, date]]
) -> Iterator[DeliveryResult | StepFailure]:
    """Deliver each (job, day) of `days` whose job has a target, with retries.

    After a failure, the job's remaining days are left to the command that the message gives.
    """
    days = [(job, day) for job, day in days if context.project.settings.jobs[job].deliver]
    failed_jobs = set()
    for job, day in days:
        if job in failed_jobs:
            continue
        try:
            yield _deliver_with_retries(context, job, day)
        except NightscoreError as error:
            failed_jobs.add(job)
            failure = StepFailure.from_error(f"delivery of {job} {day}", error)
            last_day = max(other_day for other_job, other_day in days if other_job == job)
            command = f"nightscore deliver {job} --from {day} --to {last_day}"
            yield replace(failure, error=f"{failure.error} To retry, run `{command}`.")


def deliver_range(
    context: Context,
    job: str | None,
    first_day: date | None,
    last_day: date | None,
    *,
    day: date | None = None,
) -> list[DeliveryResult | StepFailure]:
    """Deliver the published days from `first_day` to `last_day` of `job`, or of every job.

    `last_day` defaults to the latest published day, and `first_day` to `last_day`. `day` is a
    range of one day.
    """
    if day and (first_day or last_day):
        raise SettingsError("Give either --date, or --from and --to.")
    settings = context.project.settings
    jobs = [name for name in context.project.get_job_names(job) if settings.jobs[name].deliver]
    if not jobs:
        raise SettingsError(f"There is no deliver setting in {job or 'any job'}. Add one.")
    days = []
    for name in jobs:
        sink = context.open_sink(name)
        end = day or last_day or sink.get_latest_day() or date.min
        start = first_day or end
        days += [(name, published) for published in sink.list_days() if start <= published <= end]
    if not days:
        raise DataError(
            "No day in that range is published. `nightscore status` lists those that are."
        )
    return list(deliver_days(context, days))


def _deliver_with_retries(context: Context, job: str, day: date) -> DeliveryResult:
    for delay in _RETRY_DELAYS_SECONDS:
        try:
            return deliver_day(context, job, day)
        except ServiceError:
            time.sleep(delay)
    return deliver_day(context, job, day)


def _iter_batches(context: Context, rows: RowSource) -> Iterator[pa.RecordBatch]:
    """Stream a day through this process, without its date column."""
    if isinstance(rows, Source):
        columns = [name for name in rows.schema().names if name != DATE_COLUMN]
        yield from rows.iter_batches(columns, _BATCH_ROWS)
        return

    def serialize_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            parts = [batch.schema.serialize().to_pybytes(), batch.serialize().to_pybytes()]
            yield pa.record_batch({"stream": [b"".join(parts)]})

    with translate_spark_errors():
        frame = rows.load(context.executor.get_spark()).drop(DATE_COLUMN)
        # mapInArrow misparses dots and backticks in names.
        numbered = frame.toDF(*(f"c{index}" for index in range(len(frame.columns))))
        for row in numbered.mapInArrow(serialize_batches, "stream binary").toLocalIterator():
            for batch in pa.ipc.open_stream(row.stream):
                yield batch.rename_columns(frame.columns)
