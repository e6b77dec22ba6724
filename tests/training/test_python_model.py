"""The methods of the model that `nightscore.train` and `nightscore.load` return."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xgboost
from sklearn.metrics import log_loss, roc_auc_score

import nightscore
from nightscore.errors import DataError, ModelError


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    plan = rng.choice(["basic", "pro", "élite"], 600)
    store = rng.choice([3, 10, 200], 600)
    spend = rng.normal(size=600)
    is_churned = spend + (plan == "pro") - (store == 10) + rng.normal(size=600) > 0
    churned = np.where(is_churned, "Yes", "No")
    return pd.DataFrame({"plan": plan, "store": store, "spend": spend, "churned": churned})


@pytest.fixture(scope="module")
def model(rows):
    return nightscore.train(rows, "churned", categorical=["store"])


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table])
def test_evaluate_matches_scikit_learn_on_labeled_rows(model, rows, convert):
    table = rows.assign(w=rows.index % 3, churned=rows.churned.where(rows.index >= 50))
    metrics = model.evaluate(convert(table), "Churned", weight="w")

    labeled = table[50:]
    arguments = (labeled.churned == "Yes", model.predict(labeled))
    assert metrics["auc"] == pytest.approx(roc_auc_score(*arguments, sample_weight=labeled.w))
    assert metrics["log_loss"] == pytest.approx(log_loss(*arguments, sample_weight=labeled.w))
    assert metrics.keys() == model.metrics.keys()


@pytest.mark.parametrize(("label", "message"), [("Maybe", "'Maybe'.*classes"), (None, "is empty")])
def test_evaluate_raises_for_unusable_label(model, rows, label, message):
    with pytest.raises(DataError, match=message):
        model.evaluate(rows.assign(churned=label), "churned")


def test_to_xgboost_matches_levels_by_name(model, rows):
    frame = rows[rows.plan != "basic"][model.feature_names]
    frame = frame.astype({"plan": pd.CategoricalDtype(["élite", "pro"]), "store": "category"})
    booster = model.to_xgboost()

    margins = booster.predict(xgboost.DMatrix(frame, enable_categorical=True), output_margin=True)
    np.testing.assert_array_equal(margins, model.margins(frame))
    np.testing.assert_array_equal(nightscore.load(booster).predict(rows), model.predict(rows))


def test_to_xgboost_raises_for_linear_model(rows):
    with pytest.raises(ModelError, match="needs an XGBoost model"):
        nightscore.train(rows, "churned", algorithm="logistic_regression").to_xgboost()


def test_saved_model_keeps_metrics_and_tables(model, rows, tmp_path):
    model.save(tmp_path / "model.json")
    loaded = nightscore.load(tmp_path / "model.json")

    assert loaded.metrics == model.metrics
    assert loaded.metrics["auc"] > 0.7
    pd.testing.assert_frame_equal(loaded.tables["importances"], model.tables["importances"])
    assert loaded.evaluate(rows, "churned") == model.evaluate(rows, "churned")
