"""Reads the records that `monitor`, `status` and `report` derive their alerts from."""

from datetime import date

from nightscore.context import Context
from nightscore.monitoring.alerts import Alert, JobState, ModelState, build_alerts
from nightscore.monitoring.validation import list_active_blocks
from nightscore.registry.accuracy_log import AccuracyLog, AccuracyRecord
from nightscore.registry.history import read_history


def collect_alerts(
    context: Context, job: str, day: date, scored_day: date | None = None
) -> list[Alert]:
    """Return the alerts of `job` on `day`, with the warnings of `scored_day` (default: `day`)."""
    state = read_job_state(context, job, day, scored_day or day)
    return build_alerts(context.project, state, day)


def read_job_state(context: Context, job: str, day: date, scored_day: date | None) -> JobState:
    """Read the blocks of `job`, its manifest of `scored_day`, and its accuracy up to `day`."""
    models = {
        name: ModelState(
            read_history(context.registry, name), read_accuracy(context, job, name, day)
        )
        for name in context.project.settings.jobs[job].models
    }
    manifest = context.open_sink(job).read_manifest(scored_day) if scored_day else None
    return JobState(job, scored_day, manifest, list_active_blocks(context, job), models)


def read_accuracy(context: Context, job: str, name: str, day: date) -> list[AccuracyRecord]:
    """Return the accuracy records of the model `name` in `job` up to `day`, oldest first."""
    log = AccuracyLog(context.registry, context.project.settings.schedule.name, job, name)
    return [record for record in log.read_records() if record.date <= day]
