"""The library calls and import paths of release 0.1.0 remain valid."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xgboost

import nightscore
from compatibility.scenario import NUMERIC_FEATURES, generate_customers, write_json

# Every version that release 0.1.0 registered stores a copy of this module.
RELEASED_LOADER = Path(__file__).with_name("released_loader.txt")
RELEASED_MODEL = {
    "nightscore_model": 1,
    "features": [{"name": "spend", "levels": None, "sentinels": []}],
    "classes": [0, 1],
    "threshold": None,
    "linear": {"coefficients": [[2.0]], "intercepts": [-1.0], "fills": [0.5]},
}


@pytest.fixture(scope="module")
def trained_model():
    return nightscore.train(
        frame=generate_customers(1),
        label="churned",
        algorithm="logistic_regression",
        keys="id",
        threshold=0.4,
    )


def test_trained_model_keeps_attributes_and_parameter_names(trained_model, tmp_path):
    frame = generate_customers(2)
    trained_model.save(path=tmp_path / "model.json")
    model = nightscore.load(ref=tmp_path / "model.json")
    margins = model.margins(table=frame, threads=1).ravel()

    assert {"auc", "log_loss"} <= set(trained_model.metrics)
    assert {"classes", "deciles", "importances"} <= set(trained_model.tables)
    assert isinstance(trained_model.notes, list)
    assert isinstance(model, nightscore.Model)
    assert model.feature_names == ["spend", "visits", "plan"]
    assert [feature.name for feature in model.features] == model.feature_names
    assert (model.task, list(model.classes), model.threshold) == ("binary", [0, 1], 0.4)
    np.testing.assert_allclose(model.predict(table=frame, threads=1), 1 / (1 + np.exp(-margins)))


def test_load_keeps_parameter_names():
    frame = generate_customers(1)
    matrix = xgboost.DMatrix(frame[NUMERIC_FEATURES].to_numpy(), frame["churned"], missing=0)
    booster = xgboost.train({"objective": "binary:logistic", "nthread": 1}, matrix, 3)

    model = nightscore.load(ref=booster, features=NUMERIC_FEATURES, missing=0, classes=["n", "y"])

    assert list(model.classes) == ["n", "y"]
    np.testing.assert_allclose(model.predict(frame), booster.predict(matrix), atol=1e-6)


def test_score_keeps_parameter_and_column_names(trained_model, spark):
    frame = generate_customers(2)
    multiclass = nightscore.train(
        frame, "plan", algorithm="logistic_regression", keys="id", task="multiclass"
    )

    scores = nightscore.score(
        df=spark.createDataFrame(frame),
        refs={"churn": trained_model, "tier": multiclass},
        keys="id",
    )

    assert {"id", "churn", "churn_label", "tier", "tier_proba"} <= set(scores.columns)


def test_invalid_argument_raises_nightscore_error():
    with pytest.raises(nightscore.NightscoreError, match="absent"):
        nightscore.train(generate_customers(1), "absent")


def test_released_pyfunc_loader_loads_released_model(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # The loader appends to it.
    write_json(tmp_path / "model.json", RELEASED_MODEL)

    pyfunc = runpy.run_path(str(RELEASED_LOADER))["_load_pyfunc"](str(tmp_path / "model.json"))

    scores = pyfunc.predict(pd.DataFrame({"spend": [0.0, 1.0, None]}))
    np.testing.assert_allclose(scores, 1 / (1 + np.exp([1.0, -1.0, 0.0])))
