"""The `report` command. It reads only manifests and MLflow, and no scores or input."""

import datetime
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from nightscore.context import Context
from nightscore.errors import ModelError, SettingsError
from nightscore.model.baseline import Baseline, load_baseline
from nightscore.monitoring.alerts import (
    Alert,
    JobState,
    Verdict,
    build_alerts,
    build_missing_day_alerts,
    get_day_verdict,
)
from nightscore.monitoring.report import JobView, ModelView, render_report
from nightscore.registry.store import Registry
from nightscore.serialization import stored_as
from nightscore.steps.alerts import read_job_state
from nightscore.tables.files import translate_write_errors, write_atomically
from nightscore.tables.manifest import Manifest
from nightscore.tables.sinks.base import Sink


@dataclass(frozen=True, kw_only=True)
class ReportResult:
    """The written page, and its verdict on `date`."""

    path: Path = stored_as("file")
    date: datetime.date
    verdict: Verdict
    alerts: list[Alert]


def write_report(
    context: Context, output_path: Path, day: date | None = None, day_count: int = 365
) -> ReportResult:
    """Write the HTML report on `day` (default: the last complete day) to `output_path`.

    Its charts span `day_count` days, up to the latest published day that is not after `day`.
    """
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise SettingsError(
            f"--out is {output_path}, but the report is an HTML page. End the name in .html."
        )
    project = context.project
    day = day or project.settings.schedule.get_last_complete_day()
    job_views = []
    alerts = []
    for job in project.get_job_names():
        manifests = _read_manifests(context.open_sink(job), day, day_count)
        state = read_job_state(context, job, day, max(manifests, default=None))
        state = replace(state, blocks=[block for block in state.blocks if block.date <= day])
        alerts += build_missing_day_alerts(state, day)
        alerts += build_alerts(project, state, day)
        job_views.append(_build_job_view(context.registry, state, manifests, day))
    verdict = get_day_verdict(day, alerts)
    page = render_report(project.root.name, day, verdict, alerts, job_views)
    with translate_write_errors(output_path), write_atomically(output_path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")
    return ReportResult(path=output_path, date=day, verdict=verdict, alerts=alerts)


def _read_manifests(sink: Sink, last_day: date, day_count: int) -> dict[date, Manifest]:
    days = [day for day in sink.list_days() if day <= last_day]
    return sink.read_manifests([day for day in days if (days[-1] - day).days < day_count])


def _build_job_view(
    registry: Registry, job: JobState, manifests: dict[date, Manifest], day: date
) -> JobView:
    first_day = min(manifests, default=day)
    model_views = [
        ModelView(
            name,
            _load_baseline(registry, name, job.manifest),
            [record for record in model.accuracy_records if record.date >= first_day],
            model.history.entries,
        )
        for name, model in job.models.items()
    ]
    blocks = [block for block in job.blocks if block.date >= first_day]
    return JobView(job.name, manifests, blocks, model_views)


def _load_baseline(registry: Registry, name: str, manifest: Manifest | None) -> Baseline | None:
    if manifest is None or name not in manifest.get("statistics", {}):
        return None
    try:
        version = registry.get_version(name, manifest["models"][name]["version"])
    except ModelError:  # the version was deleted
        return None
    with registry.download_version(version) as directory:
        return load_baseline(directory)
