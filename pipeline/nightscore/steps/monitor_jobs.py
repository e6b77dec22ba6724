"""The `monitor` command: realized accuracy and alerts for several jobs."""

from dataclasses import dataclass
from datetime import date

from nightscore.context import Context
from nightscore.monitoring.alerts import Alert
from nightscore.registry.accuracy_log import AccuracyRecord
from nightscore.steps.alerts import collect_alerts
from nightscore.steps.monitor import UnmeasuredResult, measure_accuracy


@dataclass(frozen=True)
class MonitorResult:
    measured: list[AccuracyRecord]
    unmeasured: list[UnmeasuredResult]
    alerts: list[Alert]


def monitor_jobs(
    context: Context, job: str | None = None, day: date | None = None, since: date | None = None
) -> MonitorResult:
    """Measure `job`, or every job, on the days from `since` whose labels have matured by `day`."""
    day = day or context.project.settings.schedule.get_last_complete_day()
    jobs = context.project.get_job_names(job)
    results = [result for name in jobs for result in measure_accuracy(context, name, day, since)]
    return MonitorResult(
        measured=[result for result in results if isinstance(result, AccuracyRecord)],
        unmeasured=[result for result in results if isinstance(result, UnmeasuredResult)],
        alerts=[alert for name in jobs for alert in collect_alerts(context, name, day)],
    )
