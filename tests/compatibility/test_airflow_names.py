"""Airflow's run history and users' own DAGs refer to the names of release 0.1.0."""

import pytest

from compatibility.airflow_process import run_in_airflow_process
from compatibility.scenario import LINEAR_SETTINGS, PROJECT_SETTINGS, write_json

RELEASED_DAG_FILE = """
from pathlib import Path

from nightscore.airflow import build_dags

daily, backfill = build_dags(Path(__file__).parent.parent)
"""
MODEL_TASKS = ["train", "convert", "gate", "ask", "approve", "promote"]
JOB_TASKS = ["wait_for_input", "models_done", "pin_versions", "score", "monitor"]


@pytest.mark.integration
def test_dags_keep_released_ids_parameters_and_assets(tmp_path):
    write_json(tmp_path / "nightscore.yaml", PROJECT_SETTINGS | {"schedule": {"name": "crm"}})
    write_json(tmp_path / "models/churn.yaml", LINEAR_SETTINGS | {"approval": "manual"})
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags/nightscore_dags.py").write_text(RELEASED_DAG_FILE)

    description = run_in_airflow_process(tmp_path)

    daily = description["dags"]["crm_daily"]
    assert set(daily["tasks"]) >= {f"model_churn.{task}" for task in MODEL_TASKS}
    assert set(daily["tasks"]) >= {f"job_customers.{task}" for task in JOB_TASKS}
    assert "nothing_failed" in daily["tasks"]
    assert set(daily["parameters"]) >= {"date", "use", "overwrite"}
    assert set(daily["outlets"]) >= {"crm.customers", "crm.lake"}
    backfill = description["dags"]["crm_backfill"]
    assert set(backfill["tasks"]) >= {"plan", "score", "announce", "nothing_failed"}
    assert set(backfill["parameters"]) >= {"from", "to", "job", "use", "overwrite", "dry_run"}
    assert "crm_backfill" in backfill["outlets"]
    # Airflow stores the callback's import path and keyword arguments with each DAG run.
    assert set(description["deadline_parameters"]) >= {"root", "context"}
