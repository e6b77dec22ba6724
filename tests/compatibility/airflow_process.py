"""Describes or runs a project's copied DAG file, and writes the outcome to `airflow.json`.

It needs a process of its own, because Airflow reads its configuration once, on import.
"""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path


def run_in_airflow_process(root, *arguments):
    """Describe the DAGs of the project `root`, or with a date in `arguments` run the daily one."""
    environment = os.environ | {
        "AIRFLOW_HOME": str(root / ".nightscore/airflow"),
        "AIRFLOW__CORE__DAGS_FOLDER": str(root / "dags"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
    }
    command = [sys.executable, "-P", __file__, *arguments]
    subprocess.run(command, cwd=root, env=environment, timeout=900, check=True)
    return json.loads((root / "airflow.json").read_text())


def describe_dags(dags):
    from inspect import signature

    from nightscore.airflow.alerts import deadline_passed

    descriptions = {
        dag.dag_id: {
            "tasks": dag.task_ids,
            "parameters": list(dag.params),
            "outlets": [outlet.name for task in dag.tasks for outlet in task.outlets],
        }
        for dag in dags
    }
    return {"dags": descriptions, "deadline_parameters": [*signature(deadline_passed).parameters]}


def run_dag(dag, date):
    from airflow.models.asset import AssetEvent
    from airflow.utils.db import initdb
    from airflow.utils.session import create_session

    initdb()
    dag_run = dag.test(logical_date=None, run_conf={"date": date})
    with create_session() as session:
        events = {event.asset.name: event.extra for event in session.query(AssetEvent)}
    states = {task.task_id: task.state for task in dag_run.get_task_instances()}
    return {"state": dag_run.state, "tasks": states, "events": events}


if __name__ == "__main__":
    namespace = runpy.run_path(str(Path("dags/nightscore_dags.py").resolve()))
    if sys.argv[1:]:
        outcome = run_dag(namespace["daily"], sys.argv[1])
    else:
        outcome = describe_dags([namespace["daily"], namespace["backfill"]])
    Path("airflow.json").write_text(json.dumps(outcome))
