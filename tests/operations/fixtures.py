"""Versions of known quality, and readers for published scores."""

import json
import os
import shutil
import subprocess
import sys
from datetime import timedelta

import numpy as np
import pandas as pd

from nightscore.context import Context
from nightscore.model.features import Feature
from nightscore.model.linear import LinearPredictor
from nightscore.model.model import Model
from nightscore.registry.history import read_history
from nightscore.registry.store import CHAMPION, Registry
from nightscore.steps.promote import promote_version
from support import DAY, REPOSITORY


def offset_day(offset):
    return DAY + timedelta(offset)


def make_linear_model(strength, classes=(0, 1)):
    """The true model of `make_customers` at strength 1. Lower is worse; 0 ignores the features."""
    features = (Feature("spend"), Feature("visits"), Feature("active"), Feature("plan", ("pro",)))
    coefficients = strength * np.array([[2.0, -1.0, 1.0, 2.0]])
    return Model(
        features, LinearPredictor(coefficients, np.zeros(1), np.array([1.0, 0, 0, 0])), classes
    )


def register_version(project, model, name="churn", tags=None):
    registry = Registry(project)
    with registry.start_run(name, "test") as run_id:
        return registry.register_model(name, model, run_id, tags or {}).number


def promote_new_version(project, strength, day, name="churn"):
    number = register_version(project, make_linear_model(strength), name)
    promote_version(Context(project), name, version_number=number, day=day, force=True)
    return number


def set_champion_alias(project, number, name="churn"):
    Registry(project).client.set_registered_model_alias(name, CHAMPION, str(number))


def get_champion_number(project, name="churn"):
    version = Registry(project).find_version_by_alias(name, CHAMPION)
    return version and version.number


def get_history(project, name="churn"):
    entries = read_history(Registry(project), name).entries
    return [(entry.action, entry.version, entry.effective_date) for entry in entries]


def read_scores(project, day):
    return pd.read_parquet(project.root / f"scores/date={day}").sort_values("id", ignore_index=True)


def assert_scored_by(project, day, number, strength, name="churn"):
    """Check the version column and the scores."""
    published = read_scores(project, day)
    rows = pd.read_parquet(project.root / f"features/date={day}").sort_values("id")
    assert set(published[f"{name}_version"]) == {number}
    np.testing.assert_allclose(
        published[name], make_linear_model(strength).predict(rows), atol=1e-12
    )


def copy_dags(project):
    for directory in ("dags", "jobs"):
        shutil.copytree(REPOSITORY / directory, project.root / directory)


def get_airflow_environment(project):
    """Return Airflow's variables, with no connection and without nightscore on PATH."""
    return os.environ | {
        "AIRFLOW_HOME": str(project.state_directory / "airflow"),
        "AIRFLOW__CORE__DAGS_FOLDER": str(project.root / "dags"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "PATH": os.pathsep.join(
            path for path in os.get_exec_path() if not shutil.which("nightscore", path=path)
        ),
    }


def get_notify_settings(path):
    """Return a `schedule.notify` setting that appends each alert to the file `path`."""
    arguments = {"path": str(path), "text": "{{ message }}"}
    return {"notifier": "operations.airflow_runner.FileNotifier", "arguments": arguments}


def run_in_airflow(command, project, **variables):
    """Run the function `command` of airflow_runner.py on `project`, and return its result."""
    copy_dags(project)
    process = subprocess.run(
        [sys.executable, "-m", "operations.airflow_runner", command, project.root],
        cwd=REPOSITORY / "tests",
        env=get_airflow_environment(project) | variables,
        timeout=600,
    )
    assert process.returncode == 0
    return json.loads((project.root / "result.json").read_text())
