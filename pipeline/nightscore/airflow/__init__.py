"""A project's DAGs. Tasks import their steps when they run, so that parsing stays fast."""

from pathlib import Path

from airflow.sdk import DAG

from nightscore.airflow.alerts import create_notifier
from nightscore.airflow.backfill import build_backfill_dag
from nightscore.airflow.daily import build_daily_dag
from nightscore.config.project import load_project

__all__ = ["build_dags"]


def build_dags(root: Path | str, profile: str | None = None) -> tuple[DAG, DAG]:
    """Return the daily DAG and the backfill DAG of the project in the directory `root`.

    `profile` defaults to NIGHTSCORE_PROFILE.
    """
    project = load_project(root, profile)
    create_notifier(project)  # an invalid notifier should fail now, not when an alert is due
    return build_daily_dag(project), build_backfill_dag(project)
