"""The alert rules: conditions that need an operator's attention."""

import datetime
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Literal

import numpy as np

from nightscore.config.monitoring import AlertSettings
from nightscore.config.project import Project
from nightscore.monitoring.findings import describe_release, read_findings
from nightscore.monitoring.recent_days import RECENT_DAY_COUNT
from nightscore.monitoring.validation import format_release_hint
from nightscore.registry.accuracy_log import AccuracyRecord
from nightscore.registry.blocked_days import BlockedDay
from nightscore.registry.history import History
from nightscore.registry.records import Provenance
from nightscore.tables.manifest import Manifest

type Verdict = Literal["fine", "needs a look", "not fine"]

_DECAY_WINDOW_DAY_COUNT = 7
_MIN_DECAY_ROW_COUNT = 300
_MIN_TREND_DAY_COUNT = 3


@dataclass(frozen=True)
class Alert:
    """A message about `subject`, which is a job or a model."""

    kind: Literal["blocked", "missing", "released", "warning", "decay", "coverage", "stale"]
    subject: str
    message: str
    date: datetime.date | None = None  # the scored day; None for an alert about a model

    @property
    def title(self) -> str:
        """The subject, and the date if there is one."""
        return f"{self.subject} {self.date}" if self.date else self.subject

    def __str__(self) -> str:
        return f"{self.title}: {self.message}"


@dataclass(frozen=True)
class ModelState:
    """A model's promotion history, and its accuracy records in one job, oldest first."""

    history: History
    accuracy_records: list[AccuracyRecord]


@dataclass(frozen=True)
class JobState:
    """The stored records from which a job's alerts follow."""

    name: str
    scored_day: date | None  # the day whose warnings are reported; None if nothing is published
    manifest: Manifest | None  # of `scored_day`
    blocks: list[BlockedDay]  # the active ones, oldest first
    models: dict[str, ModelState]


def build_alerts(project: Project, job: JobState, day: date) -> list[Alert]:
    """Return the alerts of `job` in `project`. Ages are counted up to `day`."""
    alerts = [*_build_block_alerts(job), *_build_warning_alerts(job)]
    for name, model in job.models.items():
        alerts += _build_model_alerts(project, job.name, name, model, day)
    return alerts


def build_missing_day_alerts(job: JobState, day: date) -> list[Alert]:
    """Return an alert if `day` of `job` is neither published nor blocked."""
    if day == job.scored_day or any(block.date == day for block in job.blocks):
        return []
    latest = f" The latest earlier scores are of {job.scored_day}." if job.scored_day else ""
    message = f"no scores are published.{latest} To score it, run `nightscore run --date {day}`."
    return [Alert("missing", job.name, message, day)]


def build_future_day_alerts(job: str, future_days: Sequence[date]) -> list[Alert]:
    """Return an alert for each of the `future_days` under which `job` has published scores."""
    message = "scores are published under this future date. If it was mistyped, delete that day."
    return [Alert("warning", job, message, day) for day in future_days]


def get_day_verdict(day: date, alerts: Sequence[Alert]) -> Verdict:
    """Return the report's verdict on `day`, given all `alerts`."""
    if any(alert.kind in ("blocked", "missing") and alert.date == day for alert in alerts):
        return "not fine"
    return "needs a look" if alerts else "fine"


def describe_decay(records: Sequence[AccuracyRecord], max_decay: float) -> str | None:
    """Return a message if the latest `records` are worse than expected by over `max_decay`.

    `max_decay` is a fraction of the expected value. That value is the holdout metric of each day's
    version or, for an imported version, the mean over its first measured days.
    """
    metric = next(filter(None, (record.primary_metric for record in reversed(records))), None)
    if metric is None:
        return None
    records = [record for record in records if metric in record.metrics]
    earlier_records = records[:-_DECAY_WINDOW_DAY_COUNT]
    row_counts = []
    value_pairs = []
    for record in records[-_DECAY_WINDOW_DAY_COUNT:]:
        expected_value = _get_expected_value(record, metric, earlier_records)
        if expected_value is not None:
            row_counts.append(record.row_count)
            value_pairs.append((record.metrics[metric], expected_value))
    if sum(row_counts) < _MIN_DECAY_ROW_COUNT:
        return None
    actual, expected = np.average(np.array(value_pairs), axis=0, weights=row_counts)
    if len(value_pairs) < _MIN_TREND_DAY_COUNT:  # the mean of one or two days varies more
        max_decay *= 2
    decay = actual - expected if metric == "rmse" else expected - actual
    if decay <= max_decay * expected:
        return None
    return (
        f"accuracy has decayed: {metric} is {actual:.4f} over the {len(value_pairs)} measured days "
        f"to {records[-1].date}, against an expected {expected:.4f}"
    )


def get_champion_age(history: History, day: date) -> int | None:
    """Return the age on `day` of the champion in `history`, in days, or None if it is unknown.

    The age counts from the training date or, for an imported version, from its effective date.
    """
    if history.champion is None:
        return None
    if provenance := Provenance.from_version(history.champion):
        return max(0, (day - provenance.day).days)
    if history.is_alias_set_manually:
        return None
    return max(0, (day - history.last_effective_date).days)


def _get_expected_value(
    record: AccuracyRecord, metric: str, earlier_records: Sequence[AccuracyRecord]
) -> float | None:
    if f"holdout_{metric}" in record.metrics:
        return record.metrics[f"holdout_{metric}"]
    values = [item.metrics[metric] for item in earlier_records if item.version == record.version]
    return float(np.mean(values[:_DECAY_WINDOW_DAY_COUNT])) if values else None


def _describe_low_coverage(
    records: Sequence[AccuracyRecord], min_coverage: float | None
) -> str | None:
    coverage = records[-1].label_coverage if records else None
    if coverage is None or min_coverage is None or coverage >= min_coverage:
        return None
    return (
        f"only {coverage:.1%} of the scores of {records[-1].date} found a label, and "
        f"alerts.label_coverage is {min_coverage:g}. Check that the labels are complete, and that "
        "their keys match those of the scores"
    )


def _build_block_alerts(job: JobState) -> Iterator[Alert]:
    """Yield the newest block first. An old block is not reported, and its day remains a gap."""
    for block in reversed(job.blocks):
        if job.scored_day is None or (job.scored_day - block.date).days <= RECENT_DAY_COUNT:
            hint = format_release_hint(job.name, block.date)
            message = f"{'; '.join(block.reasons)}. The day is blocked. {hint}"
            yield Alert("blocked", job.name, message, block.date)


def _build_warning_alerts(job: JobState) -> Iterator[Alert]:
    if job.manifest is None:
        return
    if "released" in job.manifest:
        yield Alert("released", job.name, describe_release(job.manifest), job.scored_day)
    for message in read_findings(job.manifest, "warn"):
        yield Alert("warning", job.name, message, job.scored_day)


def _build_model_alerts(
    project: Project, job: str, name: str, model: ModelState, day: date
) -> Iterator[Alert]:
    settings = project.models.get(name)
    limits = settings.alerts if settings else AlertSettings()
    if limits.decay and (message := describe_decay(model.accuracy_records, limits.decay)):
        yield Alert("decay", f"{name} in {job}", message)
    if message := _describe_low_coverage(model.accuracy_records, limits.label_coverage):
        yield Alert("coverage", f"{name} in {job}", message)
    champion = model.history.champion
    if settings is None or champion is None or limits.stale is None:
        return
    if settings.retrain == "never" and "stale" not in limits.model_fields_set:
        return  # a model that is never retrained is expected to be old
    if job != project.get_model_jobs(name)[0]:
        return  # a model in several jobs is reported once
    age_days = get_champion_age(model.history, day)
    if age_days and age_days > limits.stale:
        message = (
            f"the champion, version {champion.number}, is {age_days:,} days old: it dates "
            f"from {day - timedelta(age_days)}, and alerts.stale is {limits.stale}d"
        )
        yield Alert("stale", name, message)
