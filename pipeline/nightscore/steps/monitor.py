"""The `monitor` command: measures published scores against their matured labels."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cache
from itertools import batched, groupby

from nightscore.context import Context
from nightscore.dataset.label_sources import select_join_keys
from nightscore.errors import DataError, ModelError
from nightscore.metrics.binned import MAX_EXACT_ROWS, ScoreBins, Target
from nightscore.metrics.definitions import PRIMARY_METRIC
from nightscore.metrics.evaluation import evaluate_bins
from nightscore.monitoring.accuracy import LabelJoin
from nightscore.monitoring.matured_labels import MaturedLabels
from nightscore.registry.accuracy_log import LABEL_COVERAGE, AccuracyLog, AccuracyRecord
from nightscore.registry.records import Provenance
from nightscore.steps.training_data import open_data_table, open_label_source
from nightscore.tables.manifest import Manifest, hash_manifest
from nightscore.tables.row_numbers import ROW_NUMBER
from nightscore.tables.splits import get_schema

LOOKBACK_DAY_COUNT = 30
_MAX_ROWS_PER_QUERY = 2_000_000  # small days share one query


@dataclass(frozen=True)
class UnmeasuredResult:
    """Why a model's accuracy was not measured."""

    job: str
    model: str
    reason: str
    day: date | None = None  # the day with unusable labels; None if no day can ever be measured

    def __str__(self) -> str:
        subject = f"{self.model} on {self.day}" if self.day else self.model
        return f"{subject}: not measured: {self.reason}"


type AccuracyResult = AccuracyRecord | UnmeasuredResult


@dataclass(frozen=True)
class _PendingDay:
    day: date
    manifest: Manifest
    version_number: int
    holdout_metrics: dict[str, float]
    source_digest: int


def measure_accuracy(
    context: Context, job: str, day: date, since: date | None = None
) -> Iterator[AccuracyResult]:
    """Measure and record each day of `job` from `since` whose labels have matured by `day`.

    `since` defaults to the start of the last `LOOKBACK_DAY_COUNT` matured days. A day is skipped
    if neither its scores nor its labels have changed since it was measured.
    """
    project = context.project
    job_settings = project.settings.jobs[job]
    for name in job_settings.models:
        settings = project.models.get(name)
        if settings is None or not settings.is_dated:
            yield UnmeasuredResult(job, name, "the model has no dated labels")
        elif ROW_NUMBER in job_settings.keys:
            yield UnmeasuredResult(job, name, "row numbers cannot match scores to labels")
        else:
            yield from _AccuracyMonitor(context, job, name).measure_days(day, since)


class _AccuracyMonitor:
    """Measures the model `name` in `job`."""

    def __init__(self, context: Context, job: str, name: str) -> None:
        project = context.project
        self._context = context
        self._job = job
        self._name = name
        self._settings = project.get_model(name)
        self._sink = context.open_sink(job)
        self._log = AccuracyLog(context.registry, project.settings.schedule.name, job, name)

    def measure_days(self, day: date, since: date | None) -> Iterator[AccuracyResult]:
        last_day = day - timedelta(self._settings.label_delay)
        first_day = since or last_day - timedelta(LOOKBACK_DAY_COUNT - 1)
        days = [
            published for published in self._sink.list_days() if first_day <= published <= last_day
        ]
        try:
            labels = self._open_labels(days, day) if days else None
            pending_days = list(self._iter_pending_days(days, labels)) if labels else []
        except DataError as error:
            yield UnmeasuredResult(self._job, self._name, str(error).rstrip("."), days[-1])
            return
        if labels is None:
            return
        for (target, key_names), group in groupby(pending_days, self._get_target_and_keys):
            group_days = list(group)
            max_row_count = max(pending.manifest["rows"] for pending in group_days)
            join = LabelJoin(
                self._name,
                target,
                key_names,
                self._settings.label,
                self._settings.weight,
                is_exact=max_row_count <= MAX_EXACT_ROWS,
                derived_labels=labels.derived,
            )
            days_per_query = max(1, _MAX_ROWS_PER_QUERY // max_row_count)
            for batch in batched(group_days, days_per_query, strict=False):
                yield from self._measure_batch(join, labels, batch)

    def _open_labels(self, days: Sequence[date], run_date: date) -> MaturedLabels | None:
        context = self._context
        settings = self._settings
        data = open_data_table(context, settings)
        if settings.labels is None:
            return MaturedLabels(data, settings.target_columns)
        keys = select_join_keys(context.project.settings.jobs[self._job].keys, settings)
        key_schema = get_schema(context.executor, self._sink.open_day(days[-1]), keys)
        source = open_label_source(context, settings, run_date)
        return MaturedLabels.from_label_source(data, source, key_schema, days)

    def _iter_pending_days(
        self, days: Sequence[date], labels: MaturedLabels
    ) -> Iterator[_PendingDay]:
        measured_digests = {
            record.date: record.source_digest for record in self._log.read_records()
        }
        read_training_run = cache(self._read_training_run)
        for day, manifest in self._sink.read_manifests(days).items():
            if self._name not in manifest["models"]:
                continue
            description = labels.describe_day(day)
            source_digest = self._hash_sources(manifest, description)
            if description is None or source_digest == measured_digests.get(day):
                continue
            version_number = manifest["models"][self._name]["version"]
            last_training_day, holdout_metrics = read_training_run(version_number)
            # A backfill may use a version that trained on these labels, which inflates its metrics.
            if str(day) > last_training_day:
                yield _PendingDay(day, manifest, version_number, holdout_metrics, source_digest)

    def _hash_sources(self, manifest: Manifest, label_description: object) -> int:
        """Return a 48-bit digest, which an MLflow metric stores exactly."""
        sources = (hash_manifest(manifest), label_description, self._settings.target_columns)
        return int(hashlib.sha256(repr(sources).encode()).hexdigest()[:12], 16)

    def _read_training_run(self, version_number: int) -> tuple[str, dict[str, float]]:
        """Return the version's last training day (empty if unknown) and its holdout metrics."""
        registry = self._context.registry
        try:
            version = registry.get_version(self._name, version_number)
            provenance = Provenance.from_version(version)
        except ModelError:  # the version was deleted
            return "", {}
        if not version.run_id or provenance is None:
            return "", {}
        return provenance.last_training_day or "", registry.get_run_metrics(version.run_id)

    def _get_target_and_keys(self, pending: _PendingDay) -> tuple[Target, list[str]]:
        entry = pending.manifest["models"][self._name]
        keys = select_join_keys(pending.manifest["keys"], self._settings)
        return Target(entry["task"], tuple(entry["classes"])), keys

    def _measure_batch(
        self, join: LabelJoin, labels: MaturedLabels, days: Sequence[_PendingDay]
    ) -> Iterator[AccuracyResult]:
        try:
            tables = {}
            for day in (pending.day for pending in days):
                scores = self._sink.open_day(day)
                if rows := labels.open_day(day, join.key_names) if labels.table else scores:
                    tables[day] = (scores, rows)
            bins_by_day = join.compute_bins(self._context.executor, tables) if tables else {}
        except DataError as error:
            if len(days) == 1:
                yield UnmeasuredResult(self._job, self._name, str(error).rstrip("."), days[0].day)
            else:  # bisect to find the day that fails
                yield from self._measure_batch(join, labels, days[: len(days) // 2])
                yield from self._measure_batch(join, labels, days[len(days) // 2 :])
            return
        records = []
        for pending in days:
            bins = bins_by_day.get(pending.day, ScoreBins())
            if bins.rows:
                records.append(self._build_record(join.target, pending, bins))
            elif pending.day in tables:
                reason = "no scored key has a label"
                yield UnmeasuredResult(self._job, self._name, reason, pending.day)
        if records:
            self._log.write_records(records)
        yield from records

    def _build_record(
        self, target: Target, pending: _PendingDay, bins: ScoreBins
    ) -> AccuracyRecord:
        metrics = evaluate_bins(target, bins).metrics
        name = PRIMARY_METRIC[target.task]
        holdout = pending.holdout_metrics
        if expected := holdout.get(f"daily_{name}", holdout.get(name)):
            metrics[f"holdout_{name}"] = expected
        statistics = pending.manifest.get("statistics", {}).get(self._name)
        score_count = sum(statistics["score"]["counts"]) if statistics else pending.manifest["rows"]
        metrics[LABEL_COVERAGE] = bins.rows / score_count
        return AccuracyRecord(
            job=self._job,
            model=self._name,
            date=pending.day,
            version=pending.version_number,
            row_count=bins.rows,
            metrics=metrics,
            source_digest=pending.source_digest,
        )
