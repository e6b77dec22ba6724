"""Sends alerts about failures, late days and faulty scores through any Airflow notifier."""

import logging
import sys
from datetime import datetime
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

from airflow.sdk import DeadlineAlert, DeadlineReference, SyncCallback

from nightscore.airflow.runs import get_run_date, is_backfill
from nightscore.config.project import SETTINGS_FILE, Project, load_project
from nightscore.errors import SettingsError, redact_secrets, summarize_error


def create_notifier(project: Project) -> Any:
    """Return the Airflow notifier that `schedule.notify` names, or None."""
    notify = project.settings.schedule.notify
    if notify is None:
        return None
    try:
        return resolve_name(notify.notifier)(**notify.arguments)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise SettingsError(
            f"{project.root / SETTINGS_FILE}: schedule.notify: {summarize_error(error)}. Check the "
            "notifier's path and arguments, and that its provider is installed."
        ) from error


def send_alert(project: Project, message: str, airflow_context: dict[str, Any]) -> None:
    """Log `message`, and pass it to the project's notifier as the template variable `message`."""
    message = redact_secrets(message)
    logging.getLogger(__name__).error(message)
    if notifier := create_notifier(project):
        notifier({**airflow_context, "message": message})


def get_task_defaults(project: Project) -> dict[str, Any]:
    """Return the `default_args` of the project's DAGs."""
    schedule = project.settings.schedule
    return {
        "owner": "nightscore",
        "retries": schedule.retries,
        "retry_delay": schedule.retry_delay,
        "on_failure_callback": partial(_report_task_failure, project),
    }


def create_deadline(project: Project) -> DeadlineAlert:
    """Return the daily DAG's deadline. It counts from queueing, since a run may have no date."""
    arguments = {"root": str(project.root), "profile": project.profile}
    return DeadlineAlert(
        DeadlineReference.DAGRUN_QUEUED_AT,
        project.settings.schedule.deadline,
        SyncCallback(deadline_passed, arguments),
    )


def deadline_passed(root: str, context: dict[str, Any], profile: str | None = None) -> None:
    """Alert about the jobs that have not published the run's day. Airflow stores this import path.

    `root` is where the DAG processor saw the project. A run that only awaits approval is not late.
    """
    from nightscore.context import Context

    project = load_project(_find_worker_root(Path(root)), profile)
    run = SimpleNamespace(**context["dag_run"])
    if is_backfill(run):
        return
    run.logical_date = datetime.fromisoformat(run.logical_date or run.run_after)
    day = get_run_date(project, run)
    open_sink = Context(project).open_sink
    late_jobs = [job for job in project.get_job_names() if not open_sink(job).read_manifest(day)]
    if late_jobs:
        send_alert(project, f"The scores of {', '.join(late_jobs)} for {day} are late.", context)


def _find_worker_root(parsed_root: Path) -> Path:
    """A worker may have the DAG bundle at another path, which Airflow appends to `sys.path`.

    The bundle is the project's `dags/`, the project itself, or a repository that contains it.
    """
    suffixes = [parsed_root.parts[start:] for start in range(1, len(parsed_root.parts) + 1)]
    candidates = [parsed_root]
    for bundle in map(Path, reversed(sys.path)):
        candidates += [*(bundle.joinpath(*parts) for parts in suffixes), bundle.parent]
    return next((path for path in candidates if (path / SETTINGS_FILE).is_file()), parsed_root)


def _report_task_failure(project: Project, airflow_context: dict[str, Any]) -> None:
    task = airflow_context["ti"]
    error = airflow_context.get("exception")
    cause = f": {summarize_error(error)}." if error else "."
    message = f"{task.dag_id}: {task.task_id} failed in run {task.run_id}{cause}"
    send_alert(project, message, airflow_context)
