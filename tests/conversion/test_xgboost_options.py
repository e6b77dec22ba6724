"""Category levels, offsets and rounds of imported XGBoost models, with XGBoost as the oracle."""

import json
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xgboost
from scipy.special import expit

import nightscore
from conversion import model_fixtures
from nightscore.cli import app
from nightscore.config.exports import Export
from nightscore.conversion.exporters.pipeline import write_export
from nightscore.errors import DataError, ModelError, NightscoreWarning
from nightscore.model.scorer import Scorer
from nightscore.model.storage import load_model, parse_model, save_model

RNG = np.random.default_rng(0)
CODES = RNG.integers(0, 4, 300)
SPEND = RNG.normal(size=300)
TARGETS = np.array([0.0, 9, 2, 7])[CODES] + SPEND


def fit_regressor(frame, targets=TARGETS, base_margin=None, **params):
    regressor = xgboost.XGBRegressor(n_estimators=4, enable_categorical=True, n_jobs=1, **params)
    return regressor.fit(frame, targets, base_margin=base_margin)


def save_without_levels(levels, path):
    """Save a model as R and XGBoost before 3.1 do. Return its rows and their scores."""
    frame = pd.DataFrame({"tier": pd.Categorical.from_codes(CODES, levels), "spend": SPEND})
    frame["unused"] = pd.Categorical([7] * len(frame))
    regressor = fit_regressor(frame)
    document = json.loads(regressor.get_booster().save_raw("json"))
    del document["learner"]["gradient_booster"]["model"]["cats"]
    path.write_text(json.dumps(document))
    return frame, regressor.predict(frame)


@pytest.mark.parametrize("levels", [[1, 2, 3, 4], [407, 101, 310, 205], list("dbac")], ids=str)
def test_model_without_levels_needs_a_pandas_category_or_levels(levels, tmp_path):
    path = tmp_path / "model.json"
    frame, expected = save_without_levels(levels, path)
    values = frame.assign(tier=np.array(levels)[CODES], unused="anything")
    model = nightscore.load(path)
    np.testing.assert_array_equal(model.predict(frame), expected)
    for rows in (values, pa.table(frame), np.column_stack([CODES, SPEND, CODES])):
        with pytest.raises(DataError, match=r"no levels for 'tier'.*--levels"):
            model.predict(rows)
    with pytest.raises(ModelError, match="no levels for 'tier'"):
        save_model(model, tmp_path / "saved.json")

    with_levels = nightscore.load(path, levels={"tier": frame.tier.cat.categories})
    np.testing.assert_array_equal(with_levels.predict(values), expected)
    with_codes = nightscore.load(path, levels={"tier": "codes"})
    np.testing.assert_array_equal(with_codes.predict(frame.assign(tier=CODES)), expected)


def test_float_levels_are_stored_in_format_version_2(tmp_path):
    frame, expected = save_without_levels([1, 2, 3, 4], tmp_path / "model.json")
    levels = [0.1, 2, 0.3, -4.5]
    save_model(
        nightscore.load(tmp_path / "model.json", levels={"tier": levels}), tmp_path / "saved"
    )
    assert json.loads((tmp_path / "saved").read_text())["nightscore_model"] == 2
    actual = load_model(tmp_path / "saved").predict(frame.assign(tier=np.array(levels)[CODES]))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        ({"tier": ["a", "b"]}, "has 2 levels for 'tier', but the model splits on code"),
        ({"tier": list("abca")}, "duplicates"),
        ({"tier": ["a", 1, 2, 3]}, "all text or all finite numbers"),
        ({"tier": "abcd"}, "Give a list in training order"),
        ({"teir": "codes"}, "Did you mean 'tier'"),
        (["a"], "must map column names"),
    ],
)
def test_load_rejects_invalid_levels(levels, message, tmp_path):
    save_without_levels([1, 2, 3, 4], tmp_path / "model.json")
    with pytest.raises(ModelError, match=message):
        nightscore.load(tmp_path / "model.json", levels=levels)


def test_levels_cannot_replace_stored_levels():
    original = model_fixtures.make_xgboost_case("categorical").original
    with pytest.raises(ModelError, match="records its own encoding of 'tier'"):
        nightscore.load(original, levels={"tier": "codes"})


def test_predict_command_takes_levels_from_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame, expected = save_without_levels(["no", "yes", "1", "x"], tmp_path / "m.json")
    frame.reset_index().to_parquet("rows.parquet")
    (tmp_path / "levels.yaml").write_text("tier: [no, yes, '1', x]")
    command = "predict --model m.json --input rows.parquet --key index --output out --verbose"
    arguments = [*command.split(), "--executor", "local"]
    with pytest.raises(DataError, match="no levels for 'tier'"):
        app(arguments, standalone_mode=False)
    app([*arguments, "--levels", "levels.yaml"], standalone_mode=False)
    np.testing.assert_array_equal(pd.read_parquet("out").sort_values("index").m, expected)


def test_numeric_matrix_is_rejected_only_if_levels_differ_from_codes():
    matrix = np.column_stack([CODES, SPEND])
    frame = pd.DataFrame({"tier": pd.Categorical(CODES), "spend": SPEND})
    regressor = fit_regressor(frame)
    np.testing.assert_array_equal(
        nightscore.load(regressor).predict(matrix), regressor.predict(frame)
    )
    frame["tier"] = pd.Categorical(CODES + 1)
    with pytest.raises(DataError, match=r"levels of 'tier'.*or their codes"):
        nightscore.load(fit_regressor(frame)).predict(matrix)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "int16"])
def test_ubjson_levels_keep_their_sign(dtype, tmp_path):
    levels = np.array([3, 7, np.iinfo(dtype).max, np.iinfo(dtype).min], dtype)
    frame = pd.DataFrame({"postcode": pd.Series(levels[CODES]).astype("category")})
    regressor = fit_regressor(frame)
    regressor.save_model(tmp_path / "model.ubj")
    actual = nightscore.load(tmp_path / "model.ubj").predict(frame)
    np.testing.assert_array_equal(actual, regressor.predict(frame))


@pytest.mark.parametrize(
    "columns",
    [
        {("a", "b"): SPEND, ("a", 1): CODES},
        {3: SPEND, 1.5: CODES},
        {"a": SPEND, "A": CODES},
        {"a": SPEND, "b": pd.Categorical.from_codes(CODES, [b"a", b"b", b"c", b"d"])},
    ],
    ids=["multi-index", "numbers", "letter case", "bytes"],
)
def test_model_accepts_the_frame_that_xgboost_trained_it_on(columns):
    frame = pd.DataFrame(columns)
    regressor = fit_regressor(frame)
    np.testing.assert_array_equal(
        nightscore.load(regressor).predict(frame), regressor.predict(frame)
    )


def test_logitraw_gives_probabilities_and_version_1_regression_keeps_margins(tmp_path):
    frame = pd.DataFrame({"spend": SPEND})
    original = fit_regressor(frame, TARGETS > 6, objective="binary:logitraw")
    margins = original.predict(frame, output_margin=True)
    model = nightscore.load(original)
    np.testing.assert_array_equal(model.margins(frame), margins)
    model_fixtures.assert_close(model.predict(frame), expit(margins))

    save_model(model, tmp_path / "model.json")
    document = json.loads((tmp_path / "model.json").read_text())
    assert document["nightscore_model"] == 2
    regression = parse_model(document | {"nightscore_model": 1, "classes": []})
    np.testing.assert_array_equal(regression.predict(frame), margins)


@pytest.mark.parametrize("is_also_a_feature", [False, True])
@pytest.mark.parametrize("objective", ["count:poisson", "binary:logistic", "reg:squarederror"])
def test_offset_replaces_base_score_bit_for_bit(objective, is_also_a_feature, tmp_path):
    frame = pd.DataFrame({"spend": SPEND, "log_exposure": np.log(CODES + 0.3)})
    features = frame if is_also_a_feature else frame[["spend"]]
    original = fit_regressor(features, TARGETS > 6, frame.log_exposure, objective=objective)
    expected = original.predict(features, base_margin=frame.log_exposure, output_margin=True)

    save_model(nightscore.load(original, offset="log_exposure"), tmp_path / "model.json")
    model = load_model(tmp_path / "model.json")

    assert json.loads((tmp_path / "model.json").read_text())["nightscore_model"] == 2
    assert model.feature_names == ["spend", "log_exposure"]
    for rows in (frame, frame.to_numpy(), frame[:1]):
        np.testing.assert_array_equal(model.margins(rows), expected[: len(rows)])
    together = Scorer([nightscore.load(original), model]).margins(frame)
    np.testing.assert_array_equal(together[0][0], original.predict(features, output_margin=True))
    np.testing.assert_array_equal(together[1][0], expected)
    assert np.isnan(model.predict(frame.assign(log_exposure=None))).all()
    assert np.abs(expected - model.explain(frame).sum(axis=1)).max() < 1e-5


def test_offset_is_rejected_where_it_cannot_apply(tmp_path):
    with pytest.raises(ModelError, match="cannot shift the margins of 3 classes"):
        nightscore.load(model_fixtures.make_xgboost_case("multiclass").original, offset="f0")
    model = nightscore.load(model_fixtures.make_xgboost_case("poisson").original, offset="f0")
    with pytest.raises(ModelError, match="only when a model is first imported"):
        nightscore.load(model, offset="f1")
    with pytest.raises(ModelError, match="Export the whole pipeline for xgboost-spark"):
        write_export(model, Export(target="xgboost4j"), tmp_path)


def test_load_reports_dropped_rounds_and_can_keep_them():
    case = model_fixtures.make_xgboost_case("early stopped")
    booster = case.original.get_booster()
    message = (
        f"keeps {booster.best_iteration + 1} of the model's {booster.num_boosted_rounds()} trees"
    )
    with pytest.warns(NightscoreWarning, match=message):
        nightscore.load(booster)
    with warnings.catch_warnings(action="error"):
        best = nightscore.load(booster, rounds="best")
        complete = nightscore.load(booster, rounds="all")
    model_fixtures.assert_close(best.predict(case.table), case.expected)
    expected = booster.inplace_predict(case.table.to_pandas())
    model_fixtures.assert_close(complete.predict(case.table), expected)
