"""The whole daily pipeline in one process."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Any

from nightscore.context import Context
from nightscore.execution.base import ProgressCallback
from nightscore.monitoring.alerts import Alert
from nightscore.promotion.champions import sync_history
from nightscore.promotion.transitions import get_promotion_blocker
from nightscore.registry.accuracy_log import AccuracyRecord
from nightscore.registry.records import GATE_TAG, Provenance
from nightscore.scoring.job import ScoreResult
from nightscore.serialization import to_document
from nightscore.steps.alerts import collect_alerts
from nightscore.steps.deliver import DeliveryResult, deliver_days
from nightscore.steps.export import ExportResult, export_version
from nightscore.steps.failures import StepFailure
from nightscore.steps.monitor import UnmeasuredResult, measure_accuracy
from nightscore.steps.promote import PromotionDecision, promote_version
from nightscore.steps.score import score_day
from nightscore.steps.train import TrainResult, train_model

_MAX_VERSIONS_IN_A_WEEK = 50


@dataclass(frozen=True)
class SkippedTraining:
    model: str
    reason: str


type StepResult = (
    TrainResult
    | SkippedTraining
    | ExportResult
    | PromotionDecision
    | ScoreResult
    | DeliveryResult
    | AccuracyRecord
    | UnmeasuredResult
    | Alert
    | StepFailure
)

# The values of "step" in the output of `run --json`.
STEP_NAMES: dict[type, str] = {
    TrainResult: "trained",
    SkippedTraining: "skipped",
    ExportResult: "exported",
    PromotionDecision: "decision",
    ScoreResult: "scored",
    DeliveryResult: "delivered",
    AccuracyRecord: "measured",
    UnmeasuredResult: "unmeasured",
    Alert: "alert",
    StepFailure: "failed",
}


def run_daily_pipeline(
    context: Context, day: date | None = None, on_progress: ProgressCallback | None = None
) -> Iterator[StepResult]:
    """Train, export, promote, score and monitor `day`, by default the last complete day.

    Yields each step's result. The failure of one model or job stops no other.
    """
    project = context.project
    day = day or project.settings.schedule.get_last_complete_day()
    context.registry  # noqa: B018  (an unreachable MLflow is one error, not one for each step)
    for name in project.models:
        yield from _catch_failure(name, _update_model(context, name, day))
    for job in project.get_job_names():
        yield from _catch_failure(job, _score_job(context, job, day, on_progress))
    for job in project.get_job_names():
        yield from _catch_failure(f"accuracy of {job}", _monitor_job(context, job, day))


def to_step_document(result: StepResult) -> dict[str, Any]:
    """Return `result` as `run --json` prints it."""
    return {"step": STEP_NAMES[type(result)], **to_document(result)}


def get_skip_reason(context: Context, name: str, day: date) -> str | None:
    """Return why the daily run of `day` does not train the model `name`, or None if it does."""
    cadence = context.project.get_model(name).retrain
    if cadence == "never":
        return "retrain is never"
    history = sync_history(context, name, day)
    if blocker := get_promotion_blocker(history, day):
        return blocker
    if cadence == "weekly" and history.champion:
        for version in context.registry.list_latest_versions(name, _MAX_VERSIONS_IN_A_WEEK):
            provenance = Provenance.from_version(version)
            # A version that never reached the gate does not count, so a failed run is repeated.
            if provenance and GATE_TAG in version.tags and 0 <= (day - provenance.day).days < 7:
                return f"retrain is weekly, and version {version.number} is from {provenance.day}"
    return None


def _catch_failure(subject: str, results: Iterator[StepResult]) -> Iterator[StepResult]:
    try:
        yield from results
    except Exception as error:
        yield StepFailure.from_error(subject, error)


def _update_model(context: Context, name: str, day: date) -> Iterator[StepResult]:
    if reason := get_skip_reason(context, name, day):
        yield SkippedTraining(name, reason)
        return
    trained = train_model(context, name, day)
    yield trained
    yield export_version(context, name, trained.version)
    yield promote_version(context, name, version_number=trained.version, day=day, unattended=True)


def _score_job(
    context: Context, job: str, day: date, on_progress: ProgressCallback | None
) -> Iterator[StepResult]:
    context.open_input(job).check_complete(day, compare_neighbors=True)
    yield score_day(context, job, day, on_progress=on_progress)
    yield from deliver_days(context, [(job, day)])


def _monitor_job(context: Context, job: str, day: date) -> Iterator[StepResult]:
    for result in measure_accuracy(context, job, day):
        if isinstance(result, AccuracyRecord) or result.day:
            yield result
    # The scoring step has already reported the alerts that are about a day.
    yield from (alert for alert in collect_alerts(context, job, day) if alert.date is None)
