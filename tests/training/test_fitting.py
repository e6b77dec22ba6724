from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

from nightscore.dataset.batches import LabeledBatch
from nightscore.dataset.scope import TrainingScope
from nightscore.errors import NightscoreError
from support import make_customers
from training.fitting_support import ALGORITHMS, fit_table


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_train_with_default_settings_reaches_high_auc(algorithm):
    model = fit_table(make_customers(3000), algorithm=algorithm)
    test_rows = make_customers(3000, seed=1)
    assert model.feature_names == ["spend", "visits", "active", "plan"]
    # The true log-odds reach about 0.89.
    assert roc_auc_score(test_rows.churned, model.predict(test_rows)) > 0.86
    assert next(iter(model.metrics)) == "log_loss"
    assert model.tables["classes"].rows.sum() == pytest.approx(600, abs=70)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_multiclass_probabilities_follow_class_order(algorithm):
    frame = make_customers(1500).dropna()
    frame["churned"] = np.select([frame.spend < -0.5, frame.spend > 0.5], ["low", "high"], "mid")
    model = fit_table(frame, algorithm=algorithm, task="multiclass")
    scores = model.predict(frame)
    np.testing.assert_allclose(scores.sum(axis=1), 1)
    assert (np.array(model.classes)[scores.argmax(axis=1)] == frame.churned).mean() > 0.98


def test_regression_reaches_low_rmse():
    frame = make_customers(1500)
    frame["churned"] = 100 + 10 * frame.visits + 5 * frame.active
    assert fit_table(frame, task="regression").metrics["rmse"] < 1


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_decimal_columns_and_special_names_train_like_plain_columns(algorithm):
    plain = make_customers().round(2)
    cents = [None if np.isnan(value) else Decimal(f"{value:.2f}") for value in plain.spend]
    unusual = pa.table(
        {
            "id": plain.id,
            "x[0]": pa.array(cents, pa.decimal128(18, 4)),
            "age<30": pa.array(plain.visits, pa.int8()),
            "a.b `c`": plain.active,
            "prediction": pa.array(plain.plan).dictionary_encode(),
            "churned": plain.churned,
        }
    )
    expected = fit_table(plain, algorithm=algorithm).predict(plain)
    np.testing.assert_allclose(fit_table(unusual, algorithm=algorithm).predict(unusual), expected)


@pytest.mark.parametrize(
    ("no", "yes", "settings"),
    [
        ([False], [True], {}),
        ([0.0], [1.0], {}),
        ([-1], [1], {}),
        (["No", "no ", "NO"], ["Yes", "YES", "yes"], {}),
        (["stayed"], ["left"], {"positive": "Left"}),
        ([1], [0], {"positive": 0}),
    ],
)
def test_label_spellings_give_same_model(no, yes, settings):
    frame = make_customers()
    expected = fit_table(frame).predict(frame)
    labels = np.where(frame.churned, np.resize(yes, len(frame)), np.resize(no, len(frame)))
    model = fit_table(frame.assign(churned=labels), **settings)
    np.testing.assert_array_equal(model.predict(frame), expected)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_weights_change_probabilities(algorithm):
    frame = pd.DataFrame({"id": range(4000), "x": [0, 0, 1, 1] * 1000, "churned": [0, 1] * 2000})
    frame["w"] = 1 + 3.0 * frame.churned * frame.x
    model = fit_table(frame, algorithm=algorithm, weight="w")
    assert model.feature_names == ["x"]
    np.testing.assert_allclose(model.predict(pd.DataFrame({"x": [0, 1]})), [0.5, 0.8], atol=0.04)


def test_zero_is_not_missing():
    frame = pd.DataFrame({"id": range(600), "x": [0, None, 1] * 200, "churned": [0, 1, 0] * 200})
    zero, null, _ = fit_table(frame).predict(frame[:3])
    assert zero < 0.05 < 0.95 < null


def test_early_stopping_truncates_model_at_best_round():
    model = fit_table(make_customers(), params={"eta": 0.9, "early_stopping_rounds": 50})
    round_count = model.predictor.to_xgboost().num_boosted_rounds()
    assert round_count < 20


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_holdout_labels_do_not_affect_validation_model(algorithm):
    frame = make_customers()
    model = fit_table(frame, algorithm=algorithm, refit=False)
    holdout_mask = TrainingScope(None, ("id",), 0.2, is_keyed=True).get_unseen_mask(
        LabeledBatch(pa.table(frame), None, None)
    )
    flipped = fit_table(
        frame.assign(churned=frame.churned ^ holdout_mask), algorithm=algorithm, refit=False
    )
    np.testing.assert_array_equal(flipped.predict(frame), model.predict(frame))
    assert flipped.metrics["auc"] == pytest.approx(1 - model.metrics["auc"])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_train_accepts_degenerate_columns_without_holdout(algorithm):
    frame = make_customers(60).assign(
        constant=1, empty=np.nan, name=[f"n{index}" for index in range(60)]
    )
    frame.loc[0, "spend"] = np.inf
    model = fit_table(frame, algorithm=algorithm, holdout=0)
    assert model.metrics == {}
    assert np.isfinite(model.predict(frame)).all()


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"churned": 1}, {}, "is 1 in every training row"),
        ({"churned": 2.5}, {"task": "regression"}, "is 2.5 in every training row"),
        ({"churned": [0, 1, 2, 3] * 100}, {}, "has 4 values .* Set task: multiclass"),
        ({"churned": ["a", "b"] * 200}, {}, "Name the positive one"),
        ({"churned": ["a", "b"] * 200}, {"positive": "c"}, "positive is 'c'"),
        ({"churned": ["a", "b"] * 200}, {"task": "regression"}, "Store it as numbers"),
        ({}, {"task": "multiclass"}, "Set task: binary"),
        ({}, {"label": "churn"}, "'churn' is missing. Did you mean 'churned'"),
        ({}, {"exclude": ["spent"]}, "'spent' is missing. Did you mean 'spend'"),
        ({}, {"features": ["spend", "churned"]}, "'churned' is the label"),
        ({}, {"params": {"max_dept": 3}}, "Did you mean 'max_depth'"),
        ({}, {"params": {"max_depth": "deep"}}, "max_depth"),
        ({}, {"params": {"num_boost_round": "many"}}, "num_boost_round"),
        ({}, {"params": {"objective": "reg:squarederror"}}, "does not suit task: binary"),
    ],
)
def test_train_rejects_invalid_input(change, settings, message):
    with pytest.raises(NightscoreError, match=message):
        fit_table(make_customers().assign(**change), **settings)
