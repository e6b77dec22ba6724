"""Small tables, models and projects for tests."""

import io
import json
import os
import subprocess
import sys
from contextlib import chdir, redirect_stdout
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import xgboost

from nightscore.model.booster import XGBoostPredictor
from nightscore.model.features import Feature
from nightscore.model.model import Model

REPOSITORY = Path(__file__).parent.parent
# The scripts in .ci/install put servers, jars and other environments here.
TEST_CACHE = Path(os.environ.get("NIGHTSCORE_TEST_CACHE") or "/tmp/nightscore-test-cache")
DAY = date(2024, 3, 10)
CHURN = {
    "algorithm": "xgboost",
    "data": "labelled/date={date}",
    "label": "churned",
    "params": {"num_boost_round": 25, "max_depth": 3, "eta": 0.3},
}
LINEAR = CHURN | {"algorithm": "logistic_regression", "params": {}}


def make_customers(n_rows=400, seed=0):
    """A key, features of each kind with nulls and zeros, and a label that depends on them."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "id": np.arange(n_rows) + seed * 1_000_000,
            "spend": np.where(rng.random(n_rows) < 0.1, np.nan, rng.normal(size=n_rows)),
            "visits": rng.poisson(1, n_rows),
            "active": rng.random(n_rows) < 0.5,
            "plan": rng.choice(["basic", "plus", "pro", None], n_rows),
        }
    )
    margin = 2 * frame.spend.fillna(1) - frame.visits + frame.active + 2 * (frame.plan == "pro")
    return frame.assign(churned=(margin + rng.logistic(size=n_rows) > 0).astype(int))


def write_parquet(directory, frame, name="part-0.parquet"):
    directory.mkdir(parents=True, exist_ok=True)
    frame.to_parquet(directory / name, index=False)
    (directory / "_SUCCESS").touch()
    return directory


def write_days(root, count=5, last=DAY, make=make_customers):
    """`count` days up to `last`, under labelled/ and, without the label, under features/."""
    for day in (last - timedelta(back) for back in range(count)):
        frame = make(seed=day.toordinal() % 1000)
        write_parquet(root / f"labelled/date={day}", frame)
        write_parquet(root / f"features/date={day}", frame.drop(columns="churned"))


def write_project(root, models, **settings):
    job = {
        "input": "features/date={date}",
        "keys": ["id"],
        "models": list(models) or ["churn"],
        "output": "scores",
    }
    (root / "models").mkdir(parents=True, exist_ok=True)
    # With `auto`, the executor would depend on whether an earlier test has started Spark.
    defaults = {"jobs": {"customers": job}, "executor": "local"}
    (root / "nightscore.yaml").write_text(json.dumps(defaults | settings))
    for name, model in models.items():
        (root / f"models/{name}.yaml").write_text(json.dumps(model))
    return root


def train_booster(matrix, labels, rounds=10, names=None, types=None, **params):
    names = names or [f"f{index}" for index in range(matrix.shape[1])]
    data = xgboost.DMatrix(
        matrix, labels, feature_names=names, feature_types=types, enable_categorical=True
    )
    return xgboost.train({"objective": "binary:logistic", "nthread": 1} | params, data, rounds)


def convert_booster(booster):
    """Return the Model for a live booster whose categories, if any, come as numeric codes."""
    predictor = XGBoostPredictor.from_document(json.loads(booster.save_raw("json")))
    is_classifier = predictor.objective.startswith(("binary:", "multi:"))
    classes = tuple(range(max(2, predictor.n_outputs))) if is_classifier else ()
    return Model(tuple(map(Feature, booster.feature_names)), predictor, classes)


def get_clean_environment():
    """Return the environment without the variables that this process's Spark has set."""
    return {
        name: value
        for name, value in os.environ.items()
        if "PYSPARK" not in name and name != "SPARK_HOME"
    }


def run_command(project, *arguments):
    """Runs the command in this process, on its Spark session. Returns what it printed."""
    from nightscore.cli import app

    with chdir(project.root), redirect_stdout(io.StringIO()) as printed:
        app([*map(str, arguments), "--verbose"], standalone_mode=False)
    return printed.getvalue()


def run_cli(*arguments, cwd=None, env=None):
    """Runs the command in its own process, as a user does."""
    command = [sys.executable, "-m", "nightscore", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
