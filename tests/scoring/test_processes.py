"""Behavior that needs its own process: task retries, imports and installation."""

import subprocess
import sys

import pandas as pd
import pytest

from support import REPOSITORY, get_clean_environment, run_cli, write_parquet

RETRY_SCRIPT = """
import sys
from pyspark import TaskContext
from nightscore.config.job import SparkSettings
from nightscore.execution.factory import create_executor
from nightscore.scoring import job
from nightscore.steps.predict import predict_to_directory

class FailingTask(job.ScoringTask):
    def score_splits(self, *arguments):
        result = super().score_splits(*arguments)
        if TaskContext.get().attemptNumber() == 0:
            raise RuntimeError("lost")
        heavy_modules = {"mlflow", "airflow", "xgboost", "sklearn", "pandas"} & set(sys.modules)
        assert not heavy_modules, heavy_modules
        return result

job.ScoringTask = FailingTask
executor = create_executor("spark", SparkSettings(master="local[2,2]"))
predict_to_directory(sys.argv[1:], "input", ["key"], "out", executor=executor)
"""


def run_process(*command, cwd, env=None):
    command = list(map(str, command))
    process = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def list_imports(*arguments, cwd):
    environment = get_clean_environment() | {"PYTHONPROFILEIMPORTTIME": "1"}
    process = run_cli(*arguments, cwd=cwd, env=environment)
    assert process.returncode == 0, process.stderr
    return {line.split("|")[-1].strip() for line in process.stderr.splitlines()}


def test_retried_spark_task_writes_each_key_once(rows, model_files, assert_scores_match, tmp_path):
    write_parquet(tmp_path / "input", rows)
    process = run_process(sys.executable, "-c", RETRY_SCRIPT, *model_files, cwd=tmp_path)
    assert "RuntimeError: lost" in process.stderr
    assert_scores_match(pd.read_parquet(tmp_path / "out"))


def test_help_imports_no_heavy_module(tmp_path):
    modules = list_imports("--help", cwd=tmp_path)
    assert "typer" in modules
    assert not modules & {"numpy", "pyarrow", "pydantic", "mlflow", "pyspark"}


def test_predict_command_does_not_import_spark(rows, model_files, assert_scores_match, tmp_path):
    write_parquet(tmp_path / "input", rows)
    models = [f"--model={path}" for path in model_files]
    arguments = ["predict", *models, "--input=input", "--key=key", "--output=out"]
    modules = list_imports(*arguments, cwd=tmp_path)
    assert not modules & {"pyspark", "py4j", "mlflow", "pandas", "xgboost"}
    assert not modules & {"polars", "duckdb", "ruamel.yaml", "scipy.linalg"}
    assert_scores_match(pd.read_parquet(tmp_path / "out"))


@pytest.mark.integration
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install_works_outside_checkout(rows, model_files, assert_scores_match, tmp_path, source):
    uv = [sys.executable, "-m", "uv", "--quiet"]
    package = f"git+{REPOSITORY.as_uri()}"
    if source == "wheel":
        run_process(*uv, "build", "--wheel", "--out-dir", tmp_path, cwd=REPOSITORY)
        package = next(tmp_path.glob("*.whl"))
    run_process(*uv, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    pins = ["--constraint", REPOSITORY / "requirements.lock"]
    run_process(*uv, "pip", "install", "--python", "env/bin/python", *pins, package, cwd=tmp_path)
    write_parquet(tmp_path / "input", rows)
    models = [f"--model={path}" for path in model_files]
    command = ["env/bin/nightscore", "predict", *models, "--input=input", "--key=key"]
    for output, variables in {"local": {}, "spark": {"MASTER": "local[2]"}}.items():
        environment = get_clean_environment() | variables
        process = run_process(*command, f"--output={output}", cwd=tmp_path, env=environment)
        assert "Scored 6,000 rows" in process.stdout
        assert "WARN" not in process.stderr
        assert_scores_match(pd.read_parquet(tmp_path / output))
    run_process("env/bin/nightscore", "init", "new", cwd=tmp_path)
    expected_job = (REPOSITORY / "jobs/score.py").read_text()
    assert (tmp_path / "new/jobs/score.py").read_text() == expected_job
