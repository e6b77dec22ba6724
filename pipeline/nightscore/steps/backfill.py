"""Plans the scoring of past days. A backfill reads the registry and never changes it."""

from collections.abc import Sequence
from datetime import date, timedelta

from nightscore.context import Context
from nightscore.errors import DataError, SettingsError
from nightscore.promotion.selection import VersionSelector
from nightscore.steps.plan import PlannedDay, ScoringPlan
from nightscore.tables.files import TableNotFoundError
from nightscore.tables.manifest import get_model_versions, hash_manifest

MAX_DAY_COUNT = 3660


def plan_backfill(
    context: Context,
    job: str | None,
    first_day: date,
    last_day: date,
    *,
    use: Sequence[str] = (),
    overwrite: bool = False,
) -> ScoringPlan:
    """Plan `first_day` to `last_day`, inclusive, for `job` or for every job.

    `use` selects the versions, by default each day's champion. `overwrite` also scores days that
    are up to date. The whole range is rejected if a day with input has no version.
    """
    day_count = (last_day - first_day).days + 1
    if day_count < 1:
        raise SettingsError(
            f"The range ends ({last_day}) before it starts ({first_day}). Swap the dates."
        )
    if day_count > MAX_DAY_COUNT:
        raise SettingsError(
            f"The range has {day_count:,} days, and the limit is {MAX_DAY_COUNT:,}. Shorten it."
        )
    project = context.project
    use = list(use) or ["as-of"]
    jobs = project.get_job_names(job)
    selector = VersionSelector(context, jobs, use)
    jobs = [name for name in jobs if selector.applies_to(project.settings.jobs[name].models)]
    for name in jobs:
        if not context.open_input(name).is_dated:
            raise SettingsError(
                f"The input of {name} has no {{date}} or date_column, so it has no past days. "
                "Name another job, or use `nightscore score`."
            )
    days = [
        _plan_past_day(context, name, first_day + timedelta(offset), selector, overwrite)
        for name in jobs
        for offset in range(day_count)
    ]
    if all(day.state == "missing" for day in days):
        location = context.open_input(jobs[0]).get_name(first_day)
        raise DataError(
            f"No day from {first_day} to {last_day} has input; the first would be at {location}. "
            "Check the dates."
        )
    return ScoringPlan(backfill=use, days=days)


def _plan_past_day(
    context: Context, job: str, day: date, selector: VersionSelector, overwrite: bool
) -> PlannedDay:
    settings = context.project.settings.jobs[job]
    job_input = context.open_input(job)
    try:
        job_input.check_complete(day, compare_neighbors=True)
        input_description = job_input.describe(day)
        manifest = context.open_sink(job).read_manifest(day)
    except TableNotFoundError:
        return PlannedDay(job=job, date=day, state="missing")
    except DataError as error:
        return PlannedDay(job=job, date=day, state="failed", error=str(error))
    published = get_model_versions(manifest) if manifest else None
    versions = selector.select_versions(settings.models, day, published or {})
    is_up_to_date = (
        manifest is not None
        and manifest["input"] == input_description
        and manifest["keys"] == settings.keys
        and manifest["passthrough"] == settings.passthrough
        and published == versions
    )
    if is_up_to_date and not overwrite:
        return PlannedDay(job=job, date=day, state="up to date", versions=versions)
    selector.check_versions_exist(versions, settings.models)
    digest = hash_manifest(manifest)
    return PlannedDay(
        job=job, date=day, versions=versions, replaces=published, manifest_digest=digest
    )
