"""Runs in a process of its own, since Airflow reads its settings once, on import.

`python -m operations.airflow_runner COMMAND ROOT` writes its result to ROOT/result.json.
"""

import json
import runpy
import sys
from pathlib import Path

from airflow.sdk import BaseNotifier

DAG_NAMES = ("daily", "backfill")


class FileNotifier(BaseNotifier):
    template_fields = ("text",)

    def __init__(self, path, text):
        super().__init__()
        self.path = path
        self.text = text

    def notify(self, context):
        with Path(self.path).open("a") as file:
            print(self.text, file=file)


def load_dags(root):
    return runpy.run_path(str(root / "dags/nightscore_dags.py"))


def run_with_retry(root):
    """One run with no logical date. The first try at scoring fails, and the alias moves."""
    from airflow.models.asset import AssetEvent
    from airflow.utils import db
    from airflow.utils.session import create_session

    from nightscore.config.project import load_project
    from operations.fixtures import set_champion_alias
    from support import DAY

    def fail_first_attempt(context):
        if context["ti"].try_number == 1:
            set_champion_alias(load_project(root), 1, "broken")
            raise RuntimeError("The first try fails.")

    db.initdb()
    daily = load_dags(root)["daily"]
    daily.get_task("job_customers.score")._pre_execute_hook = fail_first_attempt
    dag_run = daily.test(logical_date=None, run_conf={"date": str(DAY)})
    with create_session() as session:
        events = [(event.asset.name, event.extra) for event in session.query(AssetEvent)]
    tasks = {task.task_id: task.state for task in dag_run.get_task_instances()}
    return {"state": dag_run.state, "tasks": tasks, "events": events}


def run_once(root):
    from airflow.utils import db

    from support import DAY

    db.initdb()
    dag_run = load_dags(root)["daily"].test(logical_date=None, run_conf={"date": str(DAY)})
    tasks = {task.task_id: [task.state, task.try_number] for task in dag_run.get_task_instances()}
    return {"state": dag_run.state, "tasks": tasks}


def inspect_dags(root):
    """What parsing imports, and the days of scheduled runs in zones with clock changes."""
    dags = load_dags(root)
    heavy_imports = sorted({"mlflow", "pyspark", "xgboost", "sklearn", "numba"} & set(sys.modules))

    from types import SimpleNamespace

    import pendulum
    from airflow.serialization.serialized_objects import DagSerialization

    from nightscore.airflow.daily import build_daily_dag
    from nightscore.airflow.runs import get_run_date
    from nightscore.config.project import load_project
    from support import write_project

    days = {}
    for zone, cron in [
        ("Asia/Tokyo", "30 0 * * *"),
        ("America/Chicago", "30 2 * * *"),
        ("America/Chicago", "30 1 * * *"),
        ("America/Santiago", "0 0 * * *"),
        ("America/Los_Angeles", "30 23 * * *"),
    ]:
        schedule = {"cron": cron, "timezone": zone}
        project = load_project(write_project(root / "other", {}, schedule=schedule))
        dag = DagSerialization.from_dict(DagSerialization.to_dict(build_daily_dag(project)))
        year = [pendulum.datetime(y, 1, 1, tz=zone) for y in (2024, 2025)]
        days[f"{cron} {zone}"] = [
            [
                str(get_run_date(project, SimpleNamespace(conf=None, **run)))
                for run in (
                    {"logical_date": info.logical_date, "run_after": pendulum.now()},
                    {"logical_date": None, "run_after": info.run_after},
                )
            ]
            for info in dag.iter_dagrun_infos_between(year[0], year[1].subtract(seconds=1))
        ]
    score = dags["daily"].get_task("job_customers.score")
    launchers = {}
    for executor in ("auto", "local"):
        project = load_project(write_project(root, {}, executor=executor))
        task = build_daily_dag(project).get_task("job_customers.score")
        launchers[executor] = task.build_command(root)[0]
    sensor = dags["daily"].get_task("job_customers.wait_for_input")
    return {
        "launchers": launchers,
        "logged_callable": str(sensor.python_callable),
        "serialized": json.dumps([DagSerialization.to_dict(dags[name]) for name in DAG_NAMES]),
        "heavy_imports": heavy_imports,
        "days": days,
        "upstream": {
            t.task_id: sorted(t.get_flat_relative_ids(upstream=True)) for t in dags["daily"].tasks
        },
        "command": score.build_command(root),
    }


def pass_deadline_in_moved_bundle(root):
    """A Git bundle is parsed in one directory, and a worker checks it out in another."""
    from pkgutil import resolve_name

    import nightscore.airflow  # noqa: F401  (Airflow creates its home directory, inside `root`)

    parsed = root.with_name(f"{root.name}-parsed")
    root.rename(parsed)
    [deadline] = load_dags(parsed)["daily"].deadline
    parsed.rename(root)
    sys.path.append(str(root / "dags"))
    dag_run = {"run_type": "scheduled", "logical_date": "2024-03-02T02:00:00+00:00", "conf": {}}
    resolve_name(deadline.callback.path)(**deadline.callback.kwargs, context={"dag_run": dag_run})


if __name__ == "__main__":
    root = Path(sys.argv[2])
    result = globals()[sys.argv[1]](root)
    (root / "result.json").write_text(json.dumps(result))
