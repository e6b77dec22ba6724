"""A project with every kind of stored record, created through the command line alone.

This module also runs under release 0.1.0, so it may use only names that the release has.
`python -m compatibility.scenario DIRECTORY` creates the project and writes `results.json`.
"""

import io
import json
import os
import runpy
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import xgboost

ROW_COUNT = 400
RELEASED_DATE = "2024-03-07"
BLOCKED_DATE = "2024-03-08"
RUN_DATE = "2024-03-09"
NUMERIC_FEATURES = ["spend", "visits"]
JOB_SETTINGS = {"input": "../features/date={date}", "keys": ["id"]}
PROJECT_SETTINGS = {
    "jobs": {
        "customers": JOB_SETTINGS | {"models": ["churn"], "output": "scores", "shadow": ["churn"]},
        "lake": JOB_SETTINGS | {"models": ["imported"], "output": {"delta": "delta_scores"}},
    },
    "spark": {"master": "local[2]", "conf": {"spark.sql.shuffle.partitions": "4"}},
    "schedule": {"retries": 0},
}
LINEAR_SETTINGS = {
    "algorithm": "logistic_regression",
    "data": "../labels/date={date}",
    "label": "churned",
}
CHURN_SETTINGS = LINEAR_SETTINGS | {
    "algorithm": "xgboost",
    "params": {"num_boost_round": 10, "max_depth": 3, "eta": 0.3},
    "retrain": "never",
    "alerts": {"stale": "1d"},
}


@dataclass(frozen=True)
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str


def run_program(directory, arguments, script=None):
    """Run `script`, or else `python -m nightscore`, in this process and in `directory`."""
    exit_code = 0
    with (
        chdir(directory),
        patch.dict(os.environ),
        patch.object(sys, "argv", ["nightscore", *map(str, arguments)]),
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
    ):
        try:
            if script:
                runpy.run_path(script, run_name="__main__")
            else:
                runpy.run_module("nightscore", run_name="__main__")
        except SystemExit as error:
            exit_code = error.code or 0
    return CommandResult(exit_code, stdout.getvalue(), stderr.getvalue())


def run_command(directory, command):
    """Run `command` with --verbose, which leaves this process's logging unchanged."""
    arguments = command.split()
    return run_program(
        directory, arguments if arguments[0] == "init" else [*arguments, "--verbose"]
    )


def run_json(directory, command, exit_code=0):
    """Run `command` with --json, assert its `exit_code`, and return the parsed result."""
    result = run_command(directory, f"{command} --json")
    assert result.exit_code == exit_code, f"{command}: {result}"
    return json.loads(result.stdout)


def write_json(path, document):
    """Write `document` as JSON, which is also valid YAML."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))


def generate_customers(seed):
    random = np.random.default_rng(seed)
    spend = random.normal(size=ROW_COUNT)
    visits = random.poisson(1, ROW_COUNT)
    plan = random.choice(["basic", "plus", "pro"], ROW_COUNT)
    margin = 2 * spend - 2 * visits + 2 * (plan == "pro") + 1
    return pd.DataFrame(
        {
            "id": pd.array(np.arange(ROW_COUNT), "Int64"),
            "spend": spend,
            "visits": visits,
            "plan": plan,
            "churned": (margin + random.logistic(size=ROW_COUNT) > 0).astype(int),
        }
    )


def write_partition(directory, frame):
    directory.mkdir(parents=True)
    frame.to_parquet(directory / "part-0.parquet", index=False)
    (directory / "_SUCCESS").touch()


def write_inputs(directory):
    """Write features and labels for 1 to 14 March 2024, and an XGBoost model file."""
    for day in range(1, 15):
        date = f"2024-03-{day:02}"
        labels = generate_customers(day)
        features = labels.drop(columns="churned")
        if date == RELEASED_DATE:
            features["visits"] = 0
            features.loc[:9, "id"] = None
        if date == BLOCKED_DATE:
            features["spend"] = np.nan
        if date == RUN_DATE:  # No key matches a score, so this date cannot be measured.
            labels["id"] += ROW_COUNT
        write_partition(directory / f"labels/date={date}", labels)
        write_partition(directory / f"features/date={date}", features)
    frame = generate_customers(0)
    matrix = xgboost.DMatrix(frame[NUMERIC_FEATURES], frame["churned"])
    booster = xgboost.train({"objective": "binary:logistic", "nthread": 1}, matrix, 5)
    booster.save_model(directory / "booster.json")


def create_project(directory):
    """Create `directory`/project, and return the --json results by name.

    Of `churn`, version 1 is the champion, 2 was rolled back and 3 was rejected.
    """
    write_inputs(directory)
    root = directory / "project"
    init = "init project --data labels/date={date} --label churned --name churn --key id"
    results = {"init": run_json(directory, init)}
    write_json(root / "nightscore.yaml", PROJECT_SETTINGS)
    write_json(root / "models/churn.yaml", CHURN_SETTINGS)

    def record_result(name, command, exit_code=0):
        results[name] = run_json(root, command, exit_code)

    record_result("import", "import imported ../booster.json --sample ../features/date=2024-03-01")
    run_json(root, "promote imported --force --date 2024-03-04")
    record_result("train", "train churn --date 2024-03-04")
    record_result("promote", "promote churn --date 2024-03-04")
    run_json(root, "train churn --date 2024-03-05")
    run_json(root, "promote churn --force --date 2024-03-05")
    run_json(root, "score --date 2024-03-05")
    record_result("rollback", "rollback churn --date 2024-03-06 --reason drop_in_sales")
    run_json(root, "train churn --date 2024-03-06 --set features=[plan]")
    record_result("promote rejected", "promote churn --date 2024-03-06", exit_code=3)
    record_result("score", "score customers --date 2024-03-06")
    record_result("score delta", "score lake --date 2024-03-06")
    record_result("monitor", "monitor --date 2024-03-06")
    run_json(root, f"score --date {RELEASED_DATE}", exit_code=4)
    record_result("release", f"release --date {RELEASED_DATE}")
    run_json(root, f"score --date {BLOCKED_DATE}", exit_code=4)

    write_json(root / "models/linear.yaml", LINEAR_SETTINGS | {"exports": []})
    write_json(root / "models/invalid.yaml", LINEAR_SETTINGS | {"label": "absent"})
    record_result("run", f"run --date {RUN_DATE}", exit_code=1)
    (root / "models/invalid.yaml").unlink()

    record_result("history", "history churn")
    record_result("status", "status")
    record_result("report", f"report --date {BLOCKED_DATE}")
    return results


def run_other_commands(root):
    """Run the commands that change no champion and no published day. Return their results."""
    commands = {
        "check": "check --date 2024-03-12",
        "train unregistered": "train linear --no-register --date 2024-03-12",
        "tune": "tune linear --trials 2 --date 2024-03-12",
        "compare": "compare churn 1 2 --date 2024-03-12",
        "convert": "convert linear --to spark-ml --out ../converted",
        "predict": "predict --model churn --input ../features/date=2024-03-06 --key id "
        "--output ../predicted",
        "backfill": "backfill --from 2024-03-05 --to 2024-03-10 --dry-run",
        "top": "top churn --date 2024-03-06 --n 5 --reasons 1 --out ../top.parquet",
        "prune": "prune --keep 1d",
    }
    return {name: run_json(root, command) for name, command in commands.items()}


def create_mlflow_client(root):
    from mlflow import MlflowClient

    return MlflowClient(get_tracking_uri(root), get_tracking_uri(root))


def get_tracking_uri(root):
    return f"sqlite:///{root}/.nightscore/mlflow.db"


if __name__ == "__main__":
    import nightscore

    output_directory = Path(sys.argv[1])
    document = create_project(output_directory) | {"package": nightscore.__file__}
    write_json(output_directory / "results.json", document)
