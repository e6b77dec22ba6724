"""LightGBM models, with LightGBM as the oracle."""

import subprocess
import sys

import lightgbm
import numpy as np
import pandas as pd
import pytest
from hypothesis import given

import nightscore
from conversion.library_fixtures import (
    FRAME,
    SEEDS,
    SIGNAL,
    TARGETS,
    make_boundary_rows,
    predict_scores,
    quick,
    save_and_load,
)
from nightscore.config.exports import Export
from nightscore.conversion.exporters.pipeline import write_export
from nightscore.errors import ModelError, NightscoreWarning

CATEGORIES = FRAME.astype({"plan": "category", "tier": "category"})
BASE_PARAMS = {"verbose": -1, "n_jobs": 1, "min_child_samples": 5, "min_data_per_group": 2}
IS_HIGH = np.median(SIGNAL) < SIGNAL
POSITIVE = TARGETS["regression"]
CLASSES = TARGETS["multiclass"] // 5
CASES = {
    "binary": (IS_HIGH, {"objective": "binary", "sigmoid": 0.7}),
    "zero as missing": (SIGNAL, {"zero_as_missing": True}),
    "no missing type": (SIGNAL, {"use_missing": False}),
    "many-vs-many splits": (SIGNAL, {"max_cat_to_onehot": 1, "cat_smooth": 1, "cat_l2": 0}),
    "multiclass": (CLASSES, {"objective": "multiclass", "num_class": 3}),
    "one-vs-all": (CLASSES, {"objective": "multiclassova", "num_class": 3, "sigmoid": 2}),
    "dart": (IS_HIGH, {"objective": "binary", "boosting": "dart", "skip_drop": 0}),
    "random forest": (
        CLASSES,
        {
            "objective": "multiclass",
            "num_class": 3,
            "boosting": "rf",
            "subsample": 0.6,
            "subsample_freq": 1,
        },
    ),
    "square root": (SIGNAL, {"reg_sqrt": True}),
    "constant trees": (SIGNAL, {"min_gain_to_split": 1e9}),
    "cross_entropy": (POSITIVE / POSITIVE.max(), {"objective": "cross_entropy"}),
    "cross_entropy_lambda": (POSITIVE / POSITIVE.max(), {"objective": "cross_entropy_lambda"}),
    **{
        objective: (POSITIVE, {"objective": objective})
        for objective in ["poisson", "gamma", "tweedie", "l1", "huber", "fair", "quantile", "mape"]
    },
}


def train_booster(frame=CATEGORIES, targets=SIGNAL, categorical_feature="auto", **params):
    dataset = lightgbm.Dataset(frame, targets, categorical_feature=categorical_feature)
    return lightgbm.train(BASE_PARAMS | params, dataset, 6)


@pytest.mark.parametrize("name", CASES)
def test_margins_equal_lightgbm_bit_for_bit(name, tmp_path):
    targets, params = CASES[name]
    booster = train_booster(CATEGORIES, targets, **params)
    booster.save_model(tmp_path / "model.txt")
    model = save_and_load(nightscore.load(tmp_path / "model.txt"), tmp_path)

    @quick
    @given(SEEDS)
    def check_rows(seed):
        rows = make_boundary_rows(model, CATEGORIES, seed)
        rows.loc[::50, "sparse"] = np.inf
        rows.loc[1::50, "total spend"] = -np.inf
        expected = booster.predict(rows, raw_score=True, num_threads=1)
        values = rows.astype({"plan": str, "tier": int})
        np.testing.assert_array_equal(model.margins(values), expected)
        np.testing.assert_array_equal(model.margins(values[:3]), expected[:3])
        np.testing.assert_allclose(model.predict(rows), booster.predict(rows, num_threads=1), 1e-12)

    check_rows()


@pytest.mark.parametrize("name", ["zero as missing", "multiclass"])
def test_shap_values_equal_those_of_lightgbm(name):
    targets, params = CASES[name]
    booster = train_booster(CATEGORIES, targets, **params)
    actual = nightscore.load(booster).explain(FRAME)
    expected = booster.predict(CATEGORIES, pred_contrib=True).reshape(actual.shape)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_integer_categories_are_truncated_as_in_lightgbm():
    matrix = np.column_stack([FRAME.tier.abs(), FRAME["sparse"]])
    booster = train_booster(matrix, categorical_feature=[0], max_cat_to_onehot=1)
    with pytest.raises(ModelError, match="no feature names"):
        nightscore.load(booster)
    codes = [5, 7, 10, 30, 10.9, -0.5, -1, 0, 31, 32, 64, 1e6, np.nan]
    rows = np.column_stack([codes, np.zeros(len(codes))])
    actual = nightscore.load(booster, features=["tier", "sparse"]).margins(rows)
    np.testing.assert_array_equal(actual, booster.predict(rows))


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_classifier_keeps_its_labels_in_memory_and_in_mlflow(task, tmp_path):
    import skops.io

    original = lightgbm.LGBMClassifier(n_estimators=4, **BASE_PARAMS).fit(CATEGORIES, TARGETS[task])
    skops.io.dump(original, tmp_path / "model.skops")
    (tmp_path / "MLmodel").write_text("flavors: {lightgbm: {data: model.skops}}")
    for model in (nightscore.load(original), nightscore.load(tmp_path)):
        assert list(model.classes) == original.classes_.tolist()
        np.testing.assert_allclose(
            model.predict(FRAME), predict_scores(original, CATEGORIES), 1e-12
        )


def test_best_iteration_of_a_booster_in_memory_is_applied():
    booster = train_booster()
    booster.best_iteration = 2
    with pytest.warns(NightscoreWarning, match="keeps 2 of the model's 6 trees"):
        model = nightscore.load(booster)
    np.testing.assert_array_equal(model.predict(FRAME), booster.predict(CATEGORIES))
    complete = nightscore.load(booster, rounds="all").predict(FRAME)
    np.testing.assert_array_equal(complete, booster.predict(CATEGORIES, num_iteration=6))


def test_levels_that_the_file_cannot_place_must_be_named():
    frame = CATEGORIES.assign(tier=pd.Categorical(FRAME.tier, [7, 30, -5, 10], ordered=True))
    frame["code"] = FRAME["count"] % 4
    booster = train_booster(frame, categorical_feature=["plan", "code"])
    with pytest.raises(ModelError, match="without column names"):
        nightscore.load(booster)
    with pytest.raises(ModelError, match="none of the lists that the model stores"):
        nightscore.load(booster, levels={"tier": [-5, 7, 10, 30]})
    model = nightscore.load(booster, levels={"tier": [7, 30, -5, 10], "code": "codes"})
    np.testing.assert_array_equal(
        model.margins(frame.astype({"tier": int})), booster.predict(frame)
    )


@pytest.mark.parametrize("is_ordered", [True, False])
def test_two_numeric_levels_beside_a_binary_column_must_be_named(is_ordered):
    """The file is alike whether `size` or `flag` is the pandas category."""
    sizes = np.where(FRAME.tier > 7, 20, 10)
    frame = pd.DataFrame(
        {"size": pd.Categorical(sizes, ordered=is_ordered), "flag": FRAME["count"] % 2}
    )
    booster = train_booster(frame, categorical_feature=["flag"] if is_ordered else "auto")
    with pytest.raises(ModelError, match=r"levels \[10, 20\] without column names"):
        nightscore.load(booster)
    levels = {"size": [10, 20]} | ({"flag": "codes"} if is_ordered else {})
    actual = nightscore.load(booster, levels=levels).margins(frame.astype({"size": int}))
    np.testing.assert_array_equal(actual, booster.predict(frame))


def test_estimator_that_stops_predicting_early_is_rejected():
    original = lightgbm.LGBMClassifier(
        n_estimators=4, pred_early_stop_freq=1, pred_early_stop_margin=0.01, **BASE_PARAMS
    ).fit(CATEGORIES, IS_HIGH)
    expected = predict_scores(original, CATEGORIES)
    original.set_params(pred_early_stop=True)
    assert not np.allclose(predict_scores(original, CATEGORIES), expected)
    with pytest.raises(ModelError, match="pred_early_stop"):
        nightscore.load(original)
    original.set_params(pred_early_stop=False)
    np.testing.assert_allclose(nightscore.load(original).predict(FRAME), expected, 1e-12)


def test_offset_is_added_to_the_raw_score():
    booster = train_booster(targets=POSITIVE, objective="poisson")
    actual = nightscore.load(booster, offset="exposure").predict(FRAME.assign(exposure=SIGNAL))
    np.testing.assert_allclose(actual, booster.predict(CATEGORIES) * np.exp(SIGNAL), 1e-12)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("is_linear=0", "is_linear=1", "linear trees"),
        ("shrinkage=", "leaf_noise=1\nshrinkage=", "unknown field or option 'leaf_noise'"),
        ("label_index", "scale", "unknown field or option 'scale'"),
        ("objective=regression", "objective=regression cube", "unknown field or option 'cube'"),
        ("objective=regression", "objective=cox", "objective 'cox' is not supported"),
        ("version=v4", "version=v5", "only v2 to v4"),
        ("end of trees", "", "damaged"),
        ("left_child=", "left_child=900 ", "damaged"),
    ],
)
def test_load_rejects_what_it_does_not_know(old, new, message, tmp_path):
    (tmp_path / "model.txt").write_text(train_booster().model_to_string().replace(old, new))
    with pytest.raises(ModelError, match=message):
        nightscore.load(tmp_path / "model.txt")


def test_export_names_what_is_supported(tmp_path):
    with pytest.raises(ModelError, match=r"No Spark loader takes .*LightGBM.*only XGBoost"):
        write_export(nightscore.load(train_booster()), Export(target="xgboost-spark"), tmp_path)


def test_scoring_a_file_does_not_import_lightgbm(tmp_path):
    train_booster(FRAME[["sparse"]]).save_model(tmp_path / "model.txt")
    code = (
        "import sys, numpy, nightscore; nightscore.load('model.txt').predict(numpy.ones((1, 1)));"
        "print({'lightgbm', 'sklearn', 'xgboost'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).strip() == b"set()"
