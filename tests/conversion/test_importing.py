"""Imported files, MLflow directories and estimators score as their own library does."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

import nightscore
from conversion import model_fixtures
from nightscore.conversion.importers import ubjson
from nightscore.errors import ModelError
from support import train_booster


def get_document(name):
    return json.loads(
        model_fixtures.make_xgboost_case(name).original.get_booster().save_raw("json")
    )


def load_document(document, directory, **options):
    (directory / "model.json").write_text(json.dumps(document))
    return nightscore.load(directory / "model.json", **options)


def encode_ubjson(value):
    """Containers get end markers and no counts, which XGBoost's own files do not exercise."""
    if isinstance(value, dict):
        return b"{%b}" % b"".join(
            encode_ubjson(key)[1:] + encode_ubjson(item) for key, item in value.items()
        )
    if isinstance(value, list):
        return b"[%b]" % b"".join(map(encode_ubjson, value))
    if isinstance(value, str):
        return b"S" + encode_ubjson(len(value.encode())) + value.encode()
    marker, dtype = (b"L", ">i8") if isinstance(value, int) else (b"D", ">f8")
    return marker + np.array(value, dtype).tobytes()


@pytest.mark.parametrize("name", model_fixtures.XGBOOST_CASES)
def test_load_matches_xgboost_from_estimator_json_and_ubjson(name, tmp_path):
    case = model_fixtures.make_xgboost_case(name)
    model_fixtures.assert_close(case.model.predict(case.table), case.expected)
    for file in (tmp_path / "model.json", tmp_path / "model.ubj"):
        case.original.save_model(file)
        model = nightscore.load(file, missing=case.original.missing)
        np.testing.assert_array_equal(model.margins(case.table), case.model.margins(case.table))


def test_load_truncates_an_early_stopped_model_at_its_best_iteration():
    case = model_fixtures.make_xgboost_case("early stopped")
    round_count = case.model.predictor.to_xgboost().num_boosted_rounds()
    assert round_count == case.original.best_iteration + 1 < 50


@pytest.mark.parametrize("location", ["beside gbtree", "beside model", "inside model"])
def test_load_applies_dropout_weights_from_every_location(location, tmp_path):
    document = get_document("dart")
    outer = document["learner"]["gradient_booster"]
    model = outer.get("gbtree", outer)["model"]
    weights = {"weight_drop": outer.get("weight_drop") or model.pop("weight_drop")}
    assert min(weights["weight_drop"]) < 1
    plain = {"name": "gbtree", "model": model}
    document["learner"]["gradient_booster"] = {
        "beside gbtree": {"name": "dart", "gbtree": plain} | weights,
        "beside model": plain | weights,
        "inside model": plain | {"model": model | weights},
    }[location]
    (tmp_path / "dart.ubj").write_bytes(encode_ubjson(document))

    case = model_fixtures.make_xgboost_case("dart")
    model_fixtures.assert_close(
        nightscore.load(tmp_path / "dart.ubj").predict(case.table), case.expected
    )


def test_load_keeps_the_trees_labels_and_sentinel_of_a_1x_forest(tmp_path):
    document = get_document("forest")
    case = model_fixtures.make_xgboost_case("forest")
    model = document["learner"]["gradient_booster"]["model"]
    del model["iteration_indptr"], model["gbtree_model_param"]["num_parallel_tree"], model["cats"]
    for tree in model["trees"]:
        tree["default_left"] = list(map(bool, tree["default_left"]))
        tree["sum_hessian"] = list(map(round, tree["sum_hessian"]))  # as a JSON formatter leaves it
    wrapper = json.dumps({"classes_": ["no", "yes"], "missing": -999})
    limits = {"best_iteration": "7", "best_ntree_limit": "24"}
    document["learner"]["attributes"] = limits | {"scikit_learn": wrapper}

    loaded = load_document(document, tmp_path)

    model_fixtures.assert_close(loaded.predict(case.table.to_pandas().fillna(-999)), case.expected)
    assert loaded.classes == ("no", "yes")
    assert len(loaded.predictor.to_xgboost().get_dump()) == 24
    document["learner"]["attributes"] = {"best_iteration": "7"}  # all that 1.3 saved
    with pytest.raises(ModelError, match="how many trees a round has"):
        load_document(document, tmp_path)


def test_load_reads_vector_leaves_from_before_3_2(tmp_path):
    document = get_document("vector leaves")
    case = model_fixtures.make_xgboost_case("vector leaves")
    for tree in document["learner"]["gradient_booster"]["model"]["trees"]:
        is_leaf = np.equal(tree["left_children"], -1)
        right = np.array(tree["right_children"])
        weights = np.zeros((len(right), 3))
        weights[is_leaf] = np.reshape(tree.pop("leaf_weights"), (-1, 3))[right[is_leaf]]
        tree["base_weights"] = weights.ravel().tolist()
        tree["right_children"] = np.where(is_leaf, -1, right).tolist()
    model_fixtures.assert_close(
        load_document(document, tmp_path).predict(case.table), case.expected
    )


def test_stored_categories_are_matched_by_name():
    case = model_fixtures.make_xgboost_case("categorical")
    frame = case.table.to_pandas().astype({"plan": object, "tier": int})
    assert case.model.features[-1].levels == (-5, 10, 30)
    is_pro = (frame.plan == "pro").to_numpy()
    model_fixtures.assert_close(case.model.predict(frame[is_pro]), case.expected[is_pro])


def test_non_ascii_category_names_match_or_are_rejected(tmp_path):
    frame = pd.DataFrame({"city": pd.Categorical(["Köln", "Zürich", "Århus"] * 20)})
    original = xgboost.XGBRegressor(n_estimators=3, enable_categorical=True, n_jobs=1)
    original.fit(frame, [1, 5, 9] * 20)
    actual = nightscore.load(original).predict(frame.astype(object))
    model_fixtures.assert_close(actual, original.predict(frame))

    old_document = json.loads(original.get_booster().save_raw("json")) | {"version": [3, 2, 0]}
    (tmp_path / "old.json").write_text(json.dumps(old_document))
    with pytest.raises(ModelError, match=r"corrupts .* 'city'"):
        nightscore.load(tmp_path / "old.json")


@pytest.mark.parametrize("n_classes", [2, 3])
def test_load_matches_a_fitted_logistic_regression(n_classes):
    case = model_fixtures.make_logistic_case(n_classes)
    frame = case.table.to_pandas().iloc[:, ::-1]
    np.testing.assert_allclose(case.model.predict(frame), case.expected, rtol=0, atol=1e-12)
    assert case.model.classes == ("low", "mid", "top")[:n_classes]
    assert np.isnan(case.model.predict(frame.assign(f3=np.nan))).all()


def test_load_requires_features_for_a_model_without_names():
    frame, log_odds = model_fixtures.make_rows()
    booster = train_booster(frame.to_numpy(), log_odds > 0)
    expected = booster.inplace_predict(frame.to_numpy())
    booster.feature_names = None
    with pytest.raises(ModelError, match="Name its 12 features in training order"):
        nightscore.load(booster)
    with pytest.raises(ModelError, match="expects 12 features, but `features` has 2"):
        nightscore.load(booster, features=["a", "b"])
    with pytest.raises(ModelError, match="'a' is named twice"):
        nightscore.load(booster, features=["a"] * 12)
    model = nightscore.load(booster, features=frame.columns)
    model_fixtures.assert_close(model.predict(frame.iloc[:, ::-1]), expected)


def test_mlflow_xgboost_flavor_takes_names_from_the_signature(tmp_path):
    import mlflow.xgboost
    from mlflow.models import infer_signature

    frame, log_odds = model_fixtures.make_rows()
    original = xgboost.XGBClassifier(n_estimators=3, n_jobs=1).fit(frame.to_numpy(), log_odds > 0)
    mlflow.xgboost.save_model(
        original, tmp_path / "m", signature=infer_signature(frame), pip_requirements=[]
    )
    actual = nightscore.load(tmp_path / "m").predict(frame.iloc[:, ::-1])
    model_fixtures.assert_close(actual, original.predict_proba(frame.to_numpy())[:, 1])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("old.model", b"\0\0\0\x3f\x0c" + bytes(140), r"(?s)xgboost==3\.0\.5.*save_model"),
        ("old.bin", b"binf" + bytes(8), "binary format"),
        ("model.pkl", pickle.dumps({}), "is a pickle"),
        ("model.cbm", b"CBM1" + bytes(8), "CatBoost models are not supported.*LightGBM"),
        ("catboost.json", b'{"oblivious_trees": []}', "CatBoost models are not supported"),
        ("model.skops", b"PK\x03\x04", "damaged or incomplete"),
        ("empty.json", b"", "not a model of XGBoost"),
        ("dump.json", b'[{"nodeid": 0}]', "dump_model"),
        ("other.json", b'{"a": 1}', "not a model of XGBoost"),
        ("truncated.json", b'{"learner": {"attr', "damaged or incomplete"),
        ("no_trees.json", b'{"learner": {}}', "damaged"),
        ("m/MLmodel", b"flavors: {catboost: {}}", "only xgboost, lightgbm, sklearn and spark"),
        ("m/MLmodel", b"flavors: {xgboost: {data: model.ubj}}", "No such file"),
        ("m/notes.txt", b"", "neither an MLflow model"),
        ("m/metadata/part-00000", b'{"class": "KMeansModel", "paramMap": {}}', "'KMeansModel'"),
    ],
)
def test_load_names_the_cause_for_an_unreadable_file(name, content, message, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=message):
        nightscore.load(tmp_path / name.split("/")[0])


@pytest.mark.parametrize(
    ("make_estimator", "options", "message"),
    [
        (xgboost.XGBClassifier, {}, "not fitted"),
        (LogisticRegression, {}, "not fitted"),
        (dict, {}, "Pass a reference"),
        (
            lambda: model_fixtures.make_xgboost_case("binary").original,
            {"features": ["a"]},
            "names its own features",
        ),
        (
            lambda: model_fixtures.make_xgboost_case("binary").original,
            {"classes": "abc"},
            "one distinct label",
        ),
        (
            lambda: model_fixtures.make_xgboost_case("categorical").original,
            {"missing": 0},
            "one level of a category",
        ),
    ],
)
def test_load_rejects_unsupported_objects_and_options(make_estimator, options, message):
    with pytest.raises(ModelError, match=message):
        nightscore.load(make_estimator(), **options)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.recursive(
        st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | st.text(max_size=5),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=5), inner),
        max_leaves=8,
    ),
    st.floats(0, 1, exclude_max=True),
)
def test_parse_ubjson_round_trips_and_rejects_truncated_input(value, fraction):
    content = encode_ubjson(value)
    assert ubjson.parse_ubjson(content) == value
    with pytest.raises(ValueError, match="unexpected end of data"):
        ubjson.parse_ubjson(content[: int(fraction * len(content))])


def test_load_from_a_file_imports_no_heavy_library(tmp_path):
    for name in ("model.json", "model.ubj"):
        model_fixtures.make_xgboost_case("binary").original.save_model(tmp_path / name)
    code = (
        "import sys, nightscore; nightscore.load('model.json'); nightscore.load('model.ubj');"
        "print({'xgboost', 'mlflow', 'pandas', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).strip() == b"set()"
