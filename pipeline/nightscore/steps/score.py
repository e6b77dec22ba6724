"""Executes scoring plans. `score`, `run`, `backfill`, `release` and the DAGs all score this way."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date
from functools import cache, partial
from typing import Any

from nightscore.context import Context
from nightscore.errors import NightscoreError, PublishBlockedError, SettingsError
from nightscore.execution.base import ProgressCallback
from nightscore.model_refs import load_version
from nightscore.monitoring.findings import format_manifest_warnings
from nightscore.monitoring.validation import list_active_blocks
from nightscore.registry.blocked_days import BlockedDay
from nightscore.scoring.batch import NamedModel
from nightscore.scoring.job import ScoreResult
from nightscore.steps.deliver import DeliveryResult, deliver_days
from nightscore.steps.failures import StepFailure, raise_failures
from nightscore.steps.plan import PlannedDay, ScoringPlan, plan_day, read_plan_manifest
from nightscore.steps.publish import publish_day
from nightscore.tables.manifest import Manifest, hash_manifest

type JobResult = ScoreResult | DeliveryResult | StepFailure


class _SupersededError(Exception):
    """Another run has published the day since it was planned."""


class _PlanRunner:
    """Scores planned days, and loads each version once."""

    def __init__(self, context: Context, on_progress: ProgressCallback | None) -> None:
        self._context = context
        self._on_progress = on_progress
        self._load_model = cache(self._read_model)

    def load_models(self, day: PlannedDay) -> list[NamedModel]:
        return [self._load_model(name, number) for name, number in day.versions.items()]

    def score_day(
        self, day: PlannedDay, metadata: Mapping[str, Any], released_block: BlockedDay | None = None
    ) -> ScoreResult:
        # A backfill yields to a concurrent run. A release is an operator's explicit choice.
        is_backfill = "backfill" in metadata and released_block is None
        return publish_day(
            self._context,
            day.job,
            day.date,
            self.load_models(day),
            shadows=day.shadows,
            metadata=metadata,
            precondition=partial(_check_not_superseded, day) if is_backfill else None,
            released_block=released_block,
            on_progress=self._on_progress,
        )

    def _read_model(self, name: str, version_number: int) -> NamedModel:
        registry = self._context.registry
        return load_version(registry, registry.get_version(name, version_number))


def score_day(
    context: Context,
    job: str,
    day: date,
    *,
    use: Sequence[str] = (),
    on_progress: ProgressCallback | None = None,
) -> ScoreResult:
    """Score `day` of `job` with that day's champions, or with the versions that `use` selects."""
    plan = plan_day(context, job, day, use)
    return _PlanRunner(context, on_progress).score_day(plan.days[0], {"run": plan.run})


def score_jobs(
    context: Context,
    job: str | None = None,
    day: date | None = None,
    *,
    use: Sequence[str] = (),
    on_progress: ProgressCallback | None = None,
) -> list[JobResult]:
    """Call `score_day` for `job`, or for every job, and deliver the day.

    With no `day`, this scores the last complete day with the current champions.
    """
    if day is None:
        day = context.project.settings.schedule.get_last_complete_day()
        use = use or ["current"]
    score = partial(score_day, context, day=day, use=use, on_progress=on_progress)
    return _publish_jobs(context, job, day, score)


def release_day(
    context: Context, job: str, day: date, on_progress: ProgressCallback | None = None
) -> ScoreResult | None:
    """Score the blocked `day` again with the same versions, accepting the block's findings.

    Returns None if that day of `job` is not blocked.
    """
    for block in list_active_blocks(context, job):
        if block.date == day:
            planned = PlannedDay(job=job, date=day, versions=block.versions, shadows=block.shadows)
            return _PlanRunner(context, on_progress).score_day(planned, block.metadata, block)
    return None


def release_jobs(
    context: Context, job: str | None, day: date, on_progress: ProgressCallback | None = None
) -> list[JobResult]:
    """Call `release_day` for `job`, or for every job, and deliver the day."""
    release = partial(release_day, context, day=day, on_progress=on_progress)
    results = _publish_jobs(context, job, day, release)
    if not results:
        raise SettingsError(f"Nothing is blocked on {day}. `nightscore status` lists what is.")
    return results


def execute_plan(
    context: Context, plan: ScoringPlan, on_progress: ProgressCallback | None = None
) -> Iterator[PlannedDay]:
    """Yield each day of `plan` with its outcome. One day's failure does not stop the next."""
    runner = _PlanRunner(context, on_progress)
    metadata = {"run": plan.run} | ({"backfill": plan.backfill} if plan.backfill else {})
    for day in plan.days:
        if day.state != "to score":
            yield day
            continue
        # Outside the try: a registry that is down would fail every day, each after a timeout.
        runner.load_models(day)
        outcome: dict[str, Any]
        try:
            manifest = read_plan_manifest(context, plan, day) if plan.backfill else None
            manifest = manifest or runner.score_day(day, metadata).manifest
            warnings = format_manifest_warnings(manifest)
            outcome = {"state": "scored", "row_count": manifest["rows"], "warnings": warnings}
        except _SupersededError:
            outcome = {"state": "superseded"}
        except Exception as error:
            failure = StepFailure.from_error(f"{day.job} {day.date}", error)
            outcome = {
                "state": "blocked" if failure.is_blocked else "failed",
                "error": failure.error,
            }
        yield day.model_copy(update=outcome)


def deliver_scored_days(context: Context, days: Sequence[PlannedDay]) -> list[JobResult]:
    """Deliver those of `days` that `execute_plan` has scored."""
    return list(
        deliver_days(context, [(day.job, day.date) for day in days if day.state == "scored"])
    )


def raise_failed_days(days: Sequence[PlannedDay], deliveries: Sequence[JobResult] = ()) -> None:
    """Raise for the first of `days` that failed, a failed delivery, or the first blocked day."""
    if failed := [day for day in days if day.state == "failed"]:
        others = f" {len(failed) - 1} more failed." if failed[1:] else ""
        raise NightscoreError(f"{failed[0].job} {failed[0].date}: {failed[0].error}{others}")
    raise_failures(deliveries)
    if blocked := [day for day in days if day.state == "blocked"]:
        others = f" {len(blocked) - 1} more are blocked." if blocked[1:] else ""
        raise PublishBlockedError(f"{blocked[0].error}{others}")


def _publish_jobs(
    context: Context, job_name: str | None, day: date, step: Callable[[str], ScoreResult | None]
) -> list[JobResult]:
    jobs = context.project.get_job_names(job_name)
    results: list[JobResult] = []
    for job in jobs:
        try:
            if result := step(job):
                results += [result, *deliver_days(context, [(job, day)])]
        except NightscoreError as error:
            if len(jobs) == 1 and not isinstance(error, PublishBlockedError):
                raise
            results.append(StepFailure.from_error(job, error))
    return results


def _check_not_superseded(day: PlannedDay, manifest: Manifest | None) -> None:
    if manifest and hash_manifest(manifest) != day.manifest_digest:
        raise _SupersededError
