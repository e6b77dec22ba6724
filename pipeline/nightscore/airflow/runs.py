"""What both DAGs share about a run: its date, its parameters and its asset events."""

from datetime import date, datetime
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset, Param

from nightscore.config.project import Project

if TYPE_CHECKING:
    from nightscore.tables.manifest import Manifest

ALL_JOBS = "every job"  # no job has a space in its name


def get_run_date(project: Project, dag_run: Any) -> date:
    """Return the `date` parameter, or else the last complete local day before the run's time.

    It depends neither on the clock nor on the data interval, so all run types and retries agree.
    """
    parameter = (dag_run.conf or {}).get("date")
    if parameter and not is_backfill(dag_run):
        return date.fromisoformat(parameter)
    moment: datetime = dag_run.logical_date or dag_run.run_after
    return project.settings.schedule.get_last_complete_day(moment)


def is_backfill(dag_run: Any) -> bool:
    """Return whether Airflow's own backfill created `dag_run`."""
    return bool(dag_run.run_type == "backfill")


def create_backfill_params(section: str | None = None) -> dict[str, Param]:
    """Return the parameters `use` and `overwrite`, under the form's heading `section`."""
    options: dict[str, Any] = {"section": section} if section else {}
    return {
        "use": Param(
            "as-of",
            type="string",
            title="Versions",
            description="as-of (each day's champion), current, or MODEL=N. Separate several "
            "with spaces.",
            **options,
        ),
        "overwrite": Param(
            False,
            type="boolean",
            title="Overwrite",
            description="Also score days that already have the same input and versions.",
            **options,
        ),
    }


def get_scores_asset(project: Project, job: str) -> Asset:
    """Return the asset that stands for the published scores of `job`."""
    return Asset(f"{project.settings.schedule.name}.{job}")


def build_asset_event(manifest: Manifest) -> dict[str, Any]:
    """Return the `extra` of the asset event for the day that `manifest` describes."""
    from nightscore.tables.manifest import get_model_versions

    return {
        "date": manifest["date"],
        "rows": manifest["rows"],
        "versions": get_model_versions(manifest),
        "backfill": "backfill" in manifest,
    }
