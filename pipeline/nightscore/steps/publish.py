"""Scores one day of a job with loaded models, checks the result, and publishes it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

from nightscore.context import Context
from nightscore.errors import DataError, IncompleteInputError, ModelError
from nightscore.execution.base import ProgressCallback
from nightscore.model_refs import load_version
from nightscore.monitoring.findings import CheckFinding
from nightscore.monitoring.validation import PublishValidator
from nightscore.registry.blocked_days import BlockedDay
from nightscore.scoring.batch import NamedModel
from nightscore.scoring.job import ScoreResult, run_scan
from nightscore.tables.sinks.base import Precondition


def publish_day(
    context: Context,
    job: str,
    day: date,
    models: Sequence[NamedModel],
    *,
    shadows: Mapping[str, int] | None = None,
    metadata: Mapping[str, Any] | None = None,
    precondition: Precondition | None = None,
    released_block: BlockedDay | None = None,
    on_progress: ProgressCallback | None = None,
) -> ScoreResult:
    """Score `day` of `job` with `models`. Every published day goes through this function.

    `shadows` names challenger versions to score in the same scan, and `metadata` goes into the
    manifest. `precondition` may raise to keep the day's present result. The findings of
    `released_block` do not block the day.
    """
    settings = context.project.settings.jobs[job]
    job_input = context.open_input(job)
    metadata = dict(metadata or {})
    if context.project.profile:
        metadata["profile"] = context.project.profile
    published_models = [
        replace(named, reason_count=settings.reasons.get(named.name, 0)) for named in models
    ]

    def scan_day(shadow_models: list[NamedModel], notes: list[CheckFinding]) -> ScoreResult:
        job_input.check_complete(day)
        return run_scan(
            context.executor,
            job_input.resolve(day),
            [*published_models, *shadow_models],
            settings.keys,
            context.open_sink(job),
            day=day,
            passthrough=settings.passthrough,
            percentiles=settings.percentiles,
            read=settings.read,
            metadata={"job": job, "date": str(day), **metadata},
            validator=PublishValidator(context, job, day, models, metadata, released_block, notes),
            precondition=precondition,
            on_progress=on_progress,
        )

    if not shadows:
        return scan_day([], [])
    try:
        return scan_day(_load_shadows(context, shadows, models), [])
    except IncompleteInputError:
        raise
    except (DataError, ModelError) as error:
        # A challenger must never prevent publishing. If it is not the cause, this fails again.
        message = f"scored without shadows: {str(error).rstrip('.')}"
        return scan_day([], [CheckFinding("shadow", message, level="warn")])


def _load_shadows(
    context: Context, versions: Mapping[str, int], champions: Sequence[NamedModel]
) -> list[NamedModel]:
    registry = context.registry
    shadows = []
    for champion in champions:
        if champion.name not in versions:
            continue
        shadow = load_version(
            registry, registry.get_version(champion.name, versions[champion.name])
        )
        has_other_classes = (
            shadow.model.n_classes and shadow.model.classes != champion.model.classes
        )
        if shadow.model.task != champion.model.task or has_other_classes:
            raise ModelError(f"{shadow.source} has another task or classes than its champion.")
        shadows.append(replace(shadow, is_shadow=True))
    return shadows
