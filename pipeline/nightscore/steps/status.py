"""The `status` and `history` commands: champions, published days and alerts. Both only read."""

import datetime
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import pairwise

from nightscore.context import Context
from nightscore.monitoring.alerts import (
    Alert,
    build_alerts,
    build_future_day_alerts,
    get_champion_age,
)
from nightscore.registry.history import HistoryEntry, read_history
from nightscore.registry.records import DECISION_TAG, Provenance
from nightscore.registry.store import CHALLENGER, Registry
from nightscore.serialization import stored_as
from nightscore.steps.alerts import read_job_state
from nightscore.tables.manifest import get_model_versions
from nightscore.tables.sinks.base import get_latest_day

_ONE_DAY = timedelta(days=1)


@dataclass(frozen=True, kw_only=True)
class ModelStatus:
    """A model's champion and challenger, by version number."""

    name: str
    champion: int | None
    # None if the alias was set manually and no run has recorded that yet.
    effective_date: date | None = stored_as("holds_from")
    training_date: date | None = stored_as("trained_for")
    age_days: int | None  # since the training date, or else since the effective date
    challenger: int | None
    decision: str | None  # on the challenger


@dataclass(frozen=True, kw_only=True)
class PublishedDay:
    """A summary of one day's manifest."""

    date: datetime.date
    row_count: int = stored_as("rows")
    versions: dict[str, int]
    published_at: str


@dataclass(frozen=True, kw_only=True)
class JobStatus:
    """A job's published days. Days with a future date count only in `published_day_count`."""

    name: str
    published_day_count: int = stored_as("published")
    last_days: list[PublishedDay]
    gaps: list[tuple[date, date]]  # unpublished ranges, both ends included
    days_behind: int | None


@dataclass(frozen=True, kw_only=True)
class Status:
    """The result of `status`. `due_date` is the last complete day."""

    due_date: date = stored_as("due")
    models: list[ModelStatus]
    jobs: list[JobStatus]
    alerts: list[Alert]


def get_status(context: Context, day_count: int = 7) -> Status:
    """Return the status of every model and job, with each job's last `day_count` days."""
    project = context.project
    due_date = project.settings.schedule.get_last_complete_day()
    jobs = []
    alerts = []
    for job in project.get_job_names():
        days = context.open_sink(job).list_days()
        latest_day = get_latest_day(days)
        future_days = [day for day in days if latest_day is None or day > latest_day]
        jobs.append(_get_job_status(context, job, days, latest_day, due_date, day_count))
        state = read_job_state(context, job, due_date, latest_day)
        alerts += build_alerts(project, state, due_date)
        alerts += build_future_day_alerts(job, future_days)
    scored_models = [name for job in project.settings.jobs.values() for name in job.models]
    models = [
        _get_model_status(context.registry, name, due_date)
        for name in dict.fromkeys([*scored_models, *project.models])
    ]
    return Status(due_date=due_date, models=models, jobs=jobs, alerts=alerts)


def list_promotions(context: Context, name: str) -> list[HistoryEntry]:
    """Return the promotion history of the model `name`, oldest entry first."""
    context.registry.check_model_exists(name)
    return read_history(context.registry, name).entries


def _get_model_status(registry: Registry, name: str, due_date: date) -> ModelStatus:
    history = read_history(registry, name)
    champion = history.champion
    challenger = registry.find_version_by_alias(name, CHALLENGER)
    provenance = Provenance.from_version(champion) if champion else None
    is_recorded = champion is not None and not history.is_alias_set_manually
    return ModelStatus(
        name=name,
        champion=champion.number if champion else None,
        effective_date=history.last_effective_date if is_recorded else None,
        training_date=provenance.day if provenance else None,
        age_days=get_champion_age(history, due_date),
        challenger=challenger.number if challenger else None,
        decision=challenger.tags.get(DECISION_TAG) if challenger else None,
    )


def _get_job_status(
    context: Context,
    job: str,
    days: list[date],
    latest_day: date | None,
    due_date: date,
    day_count: int,
) -> JobStatus:
    past_days = [day for day in days if latest_day and day <= latest_day]
    manifests = context.open_sink(job).read_manifests(past_days[-day_count:])
    last_days = [
        PublishedDay(
            date=day,
            row_count=manifest["rows"],
            versions=get_model_versions(manifest),
            published_at=manifest["published_at"],
        )
        for day, manifest in manifests.items()
    ]
    gaps = [
        (previous_day + _ONE_DAY, next_day - _ONE_DAY)
        for previous_day, next_day in pairwise(past_days)
        if next_day - previous_day > _ONE_DAY
    ]
    return JobStatus(
        name=job,
        published_day_count=len(days),
        last_days=last_days,
        gaps=gaps,
        days_behind=max(0, (due_date - latest_day).days) if latest_day else None,
    )
