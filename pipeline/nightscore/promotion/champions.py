"""Determines a model's champion, now or on a date, including after a manual change of the alias."""

from collections.abc import Mapping
from datetime import date, timedelta

from nightscore.context import Context
from nightscore.errors import ModelError
from nightscore.model_refs import load_version
from nightscore.registry.history import (
    History,
    HistoryEntry,
    append_entry,
    recover_pending_promotion,
)
from nightscore.registry.records import has_failed_parity
from nightscore.registry.store import CHALLENGER, CHAMPION, Registry, Version


def sync_history(
    context: Context, name: str, run_date: date | None, *, validate: bool = True
) -> History:
    """Record any manual change of the `champion` alias, and return the promotion history.

    `run_date` is the calling run's date, and determines the entry's effective date. `validate` is
    passed to `get_champion`.
    """
    registry = context.registry
    while (history := recover_pending_promotion(registry, name)).is_alias_set_manually:
        version = get_champion(registry, history, validate=validate)
        effective_date = get_effective_date(context, history, run_date)
        reason = "the alias was moved in MLflow"
        entry = HistoryEntry.from_version(
            "moved by hand", version, effective_date, reason, "unknown"
        )
        append_entry(registry, history, entry)
    return history


def get_champion(registry: Registry, history: History, *, validate: bool = True) -> Version:
    """Return the champion of `history`, or raise ModelError if there is none.

    A version that was set manually has passed no gate, so `validate` checks that it can score.
    """
    champion = history.champion or registry.get_version_by_alias(history.name, CHAMPION)
    if validate and history.is_alias_set_manually:
        try:
            if has_failed_parity(champion):
                raise ModelError("The Spark export does not reproduce the model's scores.")
            load_version(registry, champion)
        except ModelError as error:
            raise ModelError(
                f"The champion of {history.name} was set manually to version {champion.number}, "
                f"which cannot be used. {error} Run `nightscore rollback {history.name}`."
            ) from error
    return champion


def get_effective_date(context: Context, history: History, run_date: date | None = None) -> date:
    """Return the first day for a change made now, by the run of `run_date` if there is one.

    Days that are already scored keep their champion.
    """
    project = context.project
    latest_days = [
        context.open_sink(job).get_latest_day() for job in project.get_model_jobs(history.name)
    ]
    last_scored_day = max(filter(None, latest_days), default=None)
    day = run_date
    if last_scored_day and (day is None or day < last_scored_day):
        day = last_scored_day + timedelta(1)
    if day is None and not history.entries:
        day = project.settings.schedule.get_last_complete_day()
    return max(day or date.min, history.last_effective_date)


def pin_versions(
    context: Context, job: str, day: date, published: Mapping[str, int]
) -> dict[str, int]:
    """Return the version of each model that scores `day` of `job` in a daily run.

    That is the current champion, unless it took effect after `day`. Then it is the champion of
    `day` or, before the first champion, the version that `published` names for that day.
    """
    versions = {}
    for name in context.project.settings.jobs[job].models:
        history = sync_history(context, name, day)
        champion = get_champion(context.registry, history).number
        if (history.get_first_effective_date(champion) or day) <= day:
            versions[name] = champion
        elif history.get_version_on(day):
            versions[name] = get_version_for_date(context.registry, history, day, published)
        else:
            versions[name] = published.get(name, champion)
    return versions


def get_version_for_date(
    registry: Registry, history: History, day: date, published: Mapping[str, int]
) -> int:
    """Return the champion of `day`, which must have had one.

    If that champion was withdrawn and the day was rescored, the day keeps its `published` version.
    The exception is a later version that replaced the champion only by a manual alias change.
    """
    champion = history.get_version_on(day)
    assert champion is not None
    published_version = published.get(history.name, champion)
    if published_version == champion:
        return champion
    withdrawal = history.find_withdrawal(registry.get_version(history.name, champion))
    if withdrawal is None:
        return champion
    is_earlier = (history.get_first_effective_date(published_version) or day) <= day
    return published_version if withdrawal.action == "rolled back" or is_earlier else champion


def pin_shadows(context: Context, job: str, versions: Mapping[str, int]) -> dict[str, int]:
    """Return the challengers of the job's `shadow` models that are newer than `versions`."""
    shadows = {}
    for name in context.project.settings.jobs[job].shadow:
        challenger = context.registry.find_version_by_alias(name, CHALLENGER)
        if challenger and challenger.number > versions.get(name, challenger.number):
            shadows[name] = challenger.number
    return shadows
