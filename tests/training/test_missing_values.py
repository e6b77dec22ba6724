"""Unseen levels, and nulls in a feature that had none in training."""

import warnings

import numpy as np
import pandas as pd
import pytest

import nightscore
from nightscore.training import missing_values

ALGORITHMS = ["xgboost", "logistic_regression"]


def make_rows(seed, row_count=3000):
    rng = np.random.default_rng(seed)
    status = rng.choice(["married", "single", "widowed"], row_count, p=[0.3, 0.6, 0.1])
    age = rng.normal(size=row_count)
    noise = rng.normal(size=row_count)
    margins = -1.5 + 2 * (status == "married") - (status == "widowed") + age + noise
    y = rng.random(row_count) < 1 / (1 + np.exp(-margins))
    return pd.DataFrame({"status": status, "age": age, "noise": noise, "y": y})


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.filterwarnings("ignore:Most values")
def test_unseen_value_keeps_mean_score(algorithm, seed):
    rows = make_rows(seed)
    model = nightscore.train(rows, "y", algorithm=algorithm)

    for change in ({"status": "other"}, {"status": None}, {"age": np.nan}):
        mean_score = model.predict(rows.assign(**change)).mean()
        assert mean_score == pytest.approx(model.predict(rows).mean(), abs=0.05), change


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_adjustment_keeps_scores_of_values_that_training_saw(algorithm, monkeypatch):
    rows = make_rows(0)
    rows.loc[rows.y & (rows.index % 3 == 0), "status"] = None
    rows["plan"] = np.where(rows.noise > 1, "pro", "basic")
    model = nightscore.train(rows, "y", algorithm=algorithm)
    monkeypatch.setattr(missing_values, "_MAX_IGNORED_MISSING_ROWS", -1)
    unadjusted = nightscore.train(rows, "y", algorithm=algorithm)

    np.testing.assert_allclose(model.margins(rows), unadjusted.margins(rows), atol=1e-12)
    incomplete_rows = rows.assign(plan=None, age=np.nan)
    assert not np.allclose(model.margins(incomplete_rows), unadjusted.margins(incomplete_rows))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_predict_warns_only_when_most_values_are_unseen(algorithm):
    rows = make_rows(0, 400)
    model = nightscore.train(rows, "y", algorithm=algorithm)

    with pytest.warns(UserWarning, match="Most values of column 'status'.*'married'") as caught:
        model.predict(rows.assign(status=rows.status.str.upper()))
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        model.predict(rows.assign(status=rows.status.replace("married", "other")))
        model.predict(rows.assign(status=None))


def test_predict_does_not_warn_of_levels_outside_population():
    rows = make_rows(0, 400)
    model = nightscore.train(rows, "y", where="status <> 'single'")

    with warnings.catch_warnings(action="error"):
        assert np.isnan(model.predict(rows)).mean() > 0.5
    members = rows[rows.status != "single"]
    assert model.evaluate(rows, "y") == model.evaluate(members, "y")
