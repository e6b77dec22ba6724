"""`model.explain` equals each library's own contributions, and adds up to the margin."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost

import nightscore
from nightscore.errors import ModelError
from nightscore.model.booster import XGBoostPredictor
from nightscore.model.model import Model
from operations.fixtures import make_linear_model
from support import make_customers


def make_rows(row_count, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(row_count, 8))
    values[rng.random(values.shape) < 0.1] = np.nan
    values[rng.random(values.shape) < 0.1] = 0
    frame = pd.DataFrame(values, columns=list("abcdefgh")).assign(constant=1.0)
    frame["city"] = pd.Categorical(rng.choice([*"ABCDEFGHIJKL", None], row_count))
    signal = np.nan_to_num(values) @ np.arange(8) / 8 + frame.city.cat.codes % 3
    return frame, (signal + np.sin(5 * frame.a.fillna(0)) + rng.normal(size=row_count)).to_numpy()


def get_labels(signal, class_count):
    if not class_count:
        return 1000 + 50 * signal
    return np.digitize(signal, np.quantile(signal, np.arange(1, class_count) / class_count))


def assert_explains(model, rows, expected):
    actual = model.explain(rows)
    margins = model.margins(rows)
    tolerance = 1e-5 * max(1, np.abs(margins).max())
    np.testing.assert_allclose(actual, expected.reshape(actual.shape), rtol=0, atol=tolerance)
    np.testing.assert_allclose(actual.sum(axis=-1), margins, rtol=0, atol=tolerance)
    np.testing.assert_array_equal(model.explain(rows, threads=1), actual)
    np.testing.assert_array_equal(model.explain(rows[700:703]), actual[700:703])
    assert model.explain(rows[:0]).shape == (0, *actual.shape[1:])


@pytest.mark.parametrize(
    ("class_count", "params"),
    [
        (2, {"objective": "binary:logistic"}),
        (2, {"objective": "binary:logistic", "max_depth": 12, "min_child_weight": 0}),
        (2, {"objective": "binary:logistic", "booster": "dart", "rate_drop": 0.3}),
        (0, {"objective": "reg:squarederror", "num_parallel_tree": 2, "subsample": 0.5}),
        (0, {"objective": "reg:gamma", "max_depth": 1}),
        (3, {"objective": "multi:softprob", "num_class": 3}),
        (3, {"objective": "multi:softprob", "num_class": 3, "multi_strategy": "multi_output_tree"}),
    ],
)
def test_values_equal_xgboost_pred_contribs(class_count, params):
    frame, signal = make_rows(2000, 0)
    data = xgboost.DMatrix(frame, get_labels(signal, class_count), enable_categorical=True)
    booster = xgboost.train({"nthread": 1} | params, data, 8)
    rows, _ = make_rows(1100, 1)

    expected = booster.predict(xgboost.DMatrix(rows, enable_categorical=True), pred_contribs=True)

    assert_explains(nightscore.load(booster), rows, expected)


@pytest.mark.parametrize(
    ("class_count", "params"),
    [
        (2, {"objective": "binary", "num_leaves": 255, "min_data_in_leaf": 2}),
        (0, {"objective": "regression", "zero_as_missing": True}),
        (3, {"objective": "multiclass", "num_class": 3, "min_data_per_group": 5}),
    ],
)
def test_values_equal_lightgbm_pred_contrib(class_count, params):
    frame, signal = make_rows(2000, 0)
    data = lightgbm.Dataset(frame, get_labels(signal, class_count))
    booster = lightgbm.train({"num_threads": 1, "verbose": -1} | params, data, 6)
    rows, _ = make_rows(1100, 1)

    expected = booster.predict(rows, pred_contrib=True, num_threads=1)

    assert_explains(nightscore.load(booster), rows, expected)


def test_offset_is_its_own_contribution():
    frame, signal = make_rows(500, 0)
    data = xgboost.DMatrix(frame, signal, enable_categorical=True)
    model = nightscore.load(xgboost.train({"nthread": 1}, data, 3))
    rows = frame.assign(exposure=np.linspace(-1, 1, 500))

    actual = model.with_offset("exposure").explain(rows)

    np.testing.assert_array_equal(actual[:, -2], rows.exposure)
    np.testing.assert_array_equal(np.delete(actual, -2, axis=1), model.explain(rows))


def test_linear_terms_add_up_to_the_margin():
    model, rows = make_linear_model(0.5), make_customers()
    np.testing.assert_allclose(model.explain(rows).sum(axis=1), model.margins(rows), atol=1e-12)


def test_trees_without_cover_are_refused():
    frame, signal = make_rows(100, 0)
    model = nightscore.load(xgboost.train({}, xgboost.DMatrix(frame[["a"]], signal), 1))
    document = model.predictor.to_document()
    document["learner"]["gradient_booster"]["model"]["trees"][0]["sum_hessian"] = []
    with pytest.raises(ModelError, match="without the weights of its nodes"):
        Model(model.features, XGBoostPredictor.from_document(document)).explain(frame)
