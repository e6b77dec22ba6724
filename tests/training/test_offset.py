"""The `offset` setting, with XGBoost and a direct minimization as the oracles."""

import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy.optimize import minimize
from scipy.special import expit

import nightscore
from nightscore.context import Context
from nightscore.errors import DataError, SettingsError
from nightscore.model_refs import resolve_models
from nightscore.steps.train import train_model
from support import DAY, write_parquet

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"id": range(600), "age": RNG.normal(size=600), "shift": RNG.normal(size=600)})
ROWS["claims"] = RNG.poisson(np.exp(ROWS["shift"] + ROWS.age / 2 - 1))
ROWS["claimed"] = (ROWS.claims > 0).astype(int)
POISSON_PARAMS = {"objective": "count:poisson", "max_depth": 2, "eta": 0.3}
POISSON = {
    "algorithm": "xgboost",
    "label": "claims",
    "task": "regression",
    "params": POISSON_PARAMS | {"num_boost_round": 8, "early_stopping_rounds": 0},
}
LOGISTIC = {"algorithm": "logistic_regression", "label": "claimed", "params": {"tol": 1e-10}}
COMMON = {"features": ["age"], "offset": "shift", "holdout": 0}


def compute_expected_scores(settings):
    if settings is POISSON:
        matrix = xgboost.DMatrix(ROWS[["age"]], ROWS.claims, base_margin=ROWS["shift"])
        return xgboost.train(POISSON_PARAMS | {"nthread": 1}, matrix, 8).predict(matrix)

    def compute_margins(point):
        return (ROWS["shift"] + point[0] + point[1] * ROWS.age).to_numpy()

    def compute_loss(point):
        margins = compute_margins(point)
        return np.mean(np.logaddexp(0, margins) - ROWS.claimed * margins)

    return expit(compute_margins(minimize(compute_loss, [0, 0], tol=1e-9).x))


@pytest.mark.parametrize("settings", [POISSON, LOGISTIC], ids=["poisson", "logistic"])
def test_train_adds_the_offset_to_the_margin(settings):
    model = nightscore.train(ROWS, keys="id", **settings, **COMMON)
    assert model.feature_names == ["age", "shift"]
    np.testing.assert_allclose(model.predict(ROWS), compute_expected_scores(settings), rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "engine"),
    [
        (POISSON, "local"),
        pytest.param(POISSON, "spark", marks=pytest.mark.integration),
        pytest.param(LOGISTIC, "spark", marks=pytest.mark.integration),
    ],
)
def test_registered_model_keeps_the_offset(make_project, tmp_path, request, settings, engine):
    if engine == "spark":
        request.getfixturevalue("spark")
    write_parquet(tmp_path / "rows", ROWS)
    project = make_project({"claims": settings | COMMON | {"data": "rows", "engine": engine}})
    train_model(Context(project), "claims", DAY)
    [named] = resolve_models(["claims@challenger"], project)
    # Spark shuffles the rows, which changes the quantile sketch.
    tolerance = 1e-5 if engine == "local" or settings is LOGISTIC else 0.02
    errors = named.model.predict(ROWS) / compute_expected_scores(settings) - 1
    assert np.abs(errors).mean() < tolerance


def test_offset_is_not_a_feature_by_default():
    model = nightscore.train(ROWS[["age", "shift", "claimed"]], **LOGISTIC, offset="shift")
    assert model.predictor.n_features == 1


@pytest.mark.parametrize(
    ("rows", "settings", "error", "message"),
    [
        (ROWS.assign(shift=np.log(ROWS.id + 1).shift()), {}, DataError, "null or infinite in 1 of"),
        (ROWS.assign(shift="a"), {}, DataError, "offset 'shift' has the type"),
        (ROWS.drop(columns="shift"), {}, DataError, "'shift' is missing"),
        (ROWS, {"task": "multiclass"}, SettingsError, "no meaning for task: multiclass"),
        (ROWS, {"offset": "claimed"}, SettingsError, "offset and label are both"),
    ],
)
def test_train_rejects_an_invalid_offset(rows, settings, error, message):
    with pytest.raises(error, match=message):
        nightscore.train(rows, **LOGISTIC | COMMON | settings)
