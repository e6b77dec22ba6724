"""A standalone cluster whose executors have the wheel and its three libraries, and nothing else."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from cluster import run_standalone_cluster
from nightscore.model_refs import resolve_models
from operations.fixtures import copy_dags, get_airflow_environment, read_scores
from storage_fixtures import SPARK_CLASS
from support import DAY, LINEAR, REPOSITORY, write_days

pytestmark = pytest.mark.integration
LOOPBACK = {"spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false"}


def run_checked(*command, **options):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]


@pytest.fixture(scope="module")
def executor_python(tmp_path_factory):
    directory = tmp_path_factory.mktemp("executor")
    uv = [sys.executable, "-m", "uv"]
    run_checked(*uv, "build", "--wheel", "--out-dir", directory, cwd=REPOSITORY)
    run_checked(*uv, "venv", "--python", sys.executable, directory / "env")
    install = [*uv, "pip", "install", "--link-mode=copy", "--python", directory / "env/bin/python"]
    run_checked(*install, "-c", REPOSITORY / "requirements.lock", "numpy", "pyarrow", "numba")
    run_checked(*install, "--no-deps", next(directory.glob("*.whl")))
    return directory / "env/bin/python"


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    with run_standalone_cluster(tmp_path_factory.mktemp("cluster")) as url:
        yield url


def test_spark_submit_survives_executor_faults(master, executor_python, tmp_path):
    run_checked(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare")
    settings = LOOPBACK | {
        "spark.pyspark.python": executor_python,
        "spark.pyspark.driver.python": sys.executable,
        "spark.scheduler.minRegisteredResourcesRatio": 1,
        "spark.scheduler.maxRegisteredResourcesWaitingTime": "120s",
        "spark.cores.max": 2,
        "spark.speculation": "true",
        "spark.speculation.quantile": 0.5,
    }
    run_checked(
        *(SPARK_CLASS.with_name("spark-submit"), f"--master={master}"),
        *(f"--conf={key}={value}" for key, value in settings.items()),
        REPOSITORY / "tests/storage/on_a_cluster.py",
        next(executor_python.parents[1].glob("lib/*/site-packages/nightscore/__init__.py")),
        cwd=tmp_path,
        env=os.environ
        | {"PYTHONPATH": str(REPOSITORY / "tests"), "SPARK_HOME": str(SPARK_CLASS.parents[1])},
    )


def test_daily_dag_trains_and_scores_on_cluster(master, executor_python, make_project, tmp_path):
    write_days(tmp_path)
    conf = LOOPBACK | {"spark.pyspark.python": str(executor_python)}
    project = make_project(
        {"churn": LINEAR | {"engine": "spark", "exports": []}},
        spark={"master": master, "conf": conf},
    )
    copy_dags(project)
    script = (
        "import runpy; from airflow.utils import db; db.initdb()\n"
        "daily = runpy.run_path('dags/nightscore_dags.py')['daily']\n"
        f"assert daily.test(run_conf={{'date': '{DAY}'}}).state == 'success'"
    )
    run_checked(sys.executable, "-c", script, cwd=tmp_path, env=get_airflow_environment(project))
    rows = pd.read_parquet(tmp_path / f"features/date={DAY}")
    expected = resolve_models(["churn"], project)[0].model.predict(rows)
    np.testing.assert_array_equal(read_scores(project, DAY).churn, expected)
