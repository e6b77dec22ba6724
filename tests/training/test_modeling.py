"""Sampling, feature settings, and the metrics that a run reports."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xgboost
from scipy.special import expit
from scipy.stats import ks_2samp
from sklearn import metrics

import nightscore
from nightscore.errors import NightscoreError
from nightscore.metrics.evaluation import evaluate_scores
from nightscore.model.features import Feature
from nightscore.scoring.batch import BatchScorer, NamedModel
from support import make_customers
from training.fitting_support import ALGORITHMS, fit_table


def make_rare_positives(row_count=60_000, seed=0):
    """Return a table with about 1% positives, and its true probabilities."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 4)), columns=list("abcd"))
    probabilities = expit(frame.a + 0.5 * frame.b - 5.2)
    return frame.assign(
        id=range(row_count), churned=rng.random(row_count) < probabilities
    ), probabilities


@pytest.mark.parametrize(
    "settings",
    [
        {"sample": {"negatives": 0.1}},
        {"params": {"scale_pos_weight": 99}},
        {
            "params": {"scale_pos_weight": 10, "early_stopping_rounds": 0},
            "sample": {"negatives": 0.3},
        },
        {"sample": {"negatives": 0.1}, "algorithm": "logistic_regression"},
    ],
)
def test_calibration_restores_true_positive_rate(settings):
    model = fit_table(make_rare_positives()[0], **settings)
    test_rows, probabilities = make_rare_positives(seed=1)
    assert model.predict(test_rows).mean() == pytest.approx(probabilities.mean(), rel=0.1)
    assert model.tables["classes"].rows.sum() == pytest.approx(12_000, rel=0.03)  # not sampled
    if "algorithm" not in settings:
        expected = model.predictor.to_xgboost().predict(
            xgboost.DMatrix(test_rows[list("abcd")].values)
        )
        np.testing.assert_allclose(expected, model.predict(test_rows), atol=1e-6)


def test_seed_determines_sample_but_not_holdout():
    frame = make_customers(2000)
    first, repeated, other = (
        fit_table(frame, sample={"max_rows": 500}, params={"subsample": 0.7}, seed=seed)
        for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first.predict(frame), repeated.predict(frame))
    assert (first.predict(frame) != other.predict(frame)).any()
    assert first.metrics["positive_rate"] == other.metrics["positive_rate"]
    assert first.notes[0].startswith("Sampled 500 of 1,")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_sentinels_are_missing_in_training_and_scoring(algorithm, tmp_path):
    frame = make_customers()
    with_sentinels = frame.fillna({"spend": -999, "plan": "?"})
    model = fit_table(with_sentinels, algorithm=algorithm, missing={"SPEND": -999, "plan": ["?"]})
    model.save(tmp_path / "model.json")
    expected = fit_table(frame, algorithm=algorithm).predict(frame)
    np.testing.assert_array_equal(
        nightscore.load(tmp_path / "model.json").predict(with_sentinels), expected
    )


def test_categorical_and_max_levels_define_vocabulary():
    codes = [30.0] * 5 + [10.0] * 4 + [20.0] * 3 + [40.0, None]
    frame = pd.DataFrame({"shop": codes * 50, "name": map(str, range(700)), "id": range(700)})
    frame["churned"] = frame.shop == 20
    model = fit_table(frame, algorithm="logistic_regression", categorical="shop", max_levels=3)
    assert model.features == (Feature("shop", (10, 20, 30)),)
    assert "Left out 'name'" in model.notes[0]
    scores = model.predict(pd.DataFrame({"shop": [10, 20, 30]}))
    np.testing.assert_allclose(scores, [0, 1, 0], atol=0.01)


def test_monotone_constraints_use_feature_names():
    frame = make_customers(2000)
    grid = frame[:1].loc[[0] * 200].assign(spend=np.linspace(-3, 3, 200))
    params = {"monotone_constraints": {"visits": -1, "spend": "increasing"}}
    differences = np.diff(fit_table(frame[frame.columns[::-1]], params=params).predict(grid))
    assert differences.min() == 0 < differences.max()
    assert np.diff(fit_table(frame).predict(grid)).min() < 0


def test_threshold_adds_label_column(tmp_path):
    frame = make_customers().replace({"churned": {0: "no", 1: "yes"}})
    first_score = float(fit_table(frame).predict(frame)[0])
    fit_table(frame, threshold=first_score).save(tmp_path / "m.json")
    scorer = BatchScorer([NamedModel("m", nightscore.load(tmp_path / "m.json"), "", 1)], ["id"])
    batch = pa.RecordBatch.from_pandas(frame[scorer.columns])
    scored = scorer.score(batch, scorer.get_output_schema(batch.schema)).to_pandas()
    assert list(scored) == ["id", "m", "m_label", "m_version"]
    assert list(scored.m_label) == list(np.where(scored.m >= first_score, "yes", "no"))
    assert scored.m_label[0] == "yes"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"params": {"monotone_constraints": {"spent": 1}}}, "Did you mean 'spend'"),
        ({"params": {"monotone_constraints": {"plan": 1}}}, "'plan' is a category"),
        ({"params": {"monotone_constraints": "(1,0)"}}, "by name"),
        ({"params": {"scale_pos_weight": 0}}, "Give a number above 0"),
        ({"categorical": ["spend"]}, "not all its values are integers"),
        ({"missing": {"spend": ["?"]}}, "must list numbers"),
        ({"missing": {"spent": [1]}}, "'spent' is missing"),
        ({"sample": {"negatives": 1e-9}}, "no row of some label value"),
        ({"threshold": 0.5, "task": "regression"}, "threshold has no meaning"),
        ({"window": "3d"}, "only to data in files"),
        ({"keys": "key"}, "'key' is missing"),
    ],
)
def test_train_rejects_invalid_settings(settings, message):
    with pytest.raises(NightscoreError, match=message):
        fit_table(make_customers(), **settings)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_metrics_match_scikit_learn_and_scipy(algorithm):
    model = fit_table(make_customers(1000), algorithm=algorithm)
    frame = make_customers(1000, seed=1)
    scores = model.predict(frame)
    y_true = frame.churned.to_numpy()
    weights = np.random.default_rng(0).integers(0, 4, len(frame))
    evaluation = evaluate_scores(model, scores, y_true, weights.astype(float))
    scores, y_true = np.repeat(scores, weights), np.repeat(y_true, weights)
    expected = {
        "log_loss": metrics.log_loss(y_true, scores),
        "auc": metrics.roc_auc_score(y_true, scores),
        "pr_auc": metrics.average_precision_score(y_true, scores),
        "ks": ks_2samp(scores[y_true == 0], scores[y_true == 1]).statistic,
    }
    assert {name: evaluation.metrics[name] for name in expected} == pytest.approx(expected)
    np.testing.assert_array_equal(
        evaluation.confusion_matrix, metrics.confusion_matrix(y_true, scores >= 0.5)
    )
    assert evaluation.tables["classes"][1]["precision"] == metrics.precision_score(
        y_true, scores >= 0.5
    )
    top = y_true[scores >= np.quantile(scores, 0.9, method="inverted_cdf")]
    assert evaluation.metrics["top_decile_lift"] == pytest.approx(
        top.mean() / y_true.mean(), rel=0.01
    )
    assert model.tables["importances"].column[0] == "spend"
    assert ("coefficients" in model.tables) == (algorithm == "logistic_regression")


def test_early_stopping_does_not_reward_memorized_keys():
    once = make_customers(1500).assign(joined=np.random.default_rng(1).normal(size=1500))
    single, repeated = fit_table(once), fit_table(pd.concat([once] * 6))
    assert repeated.metrics["log_loss"] < single.metrics["log_loss"] + 0.03


def test_train_rejects_numbers_stored_as_text():
    frame = make_customers().dropna()
    text = frame.assign(spend=frame.spend.round(2).astype(str).where(frame.id % 50 > 0, "?"))
    with pytest.raises(NightscoreError, match=r"'spend' is text, but contains numbers.*'\?'"):
        fit_table(text)
    codes = frame.assign(
        zip=(10_000 + frame.id % 60).astype(str), tier=pd.Categorical(frame.visits)
    )
    model = fit_table(codes, params={"early_stopping_rounds": 0})
    assert all(feature.levels for feature in model.features[-2:])
    np.testing.assert_array_equal(model.predict(codes.astype({"zip": int})), model.predict(codes))


@pytest.mark.parametrize(
    ("pattern", "unknown", "level_count"), [("1{:04}", "", 60), ("1.5.{}", "unknown", 61)]
)
def test_text_codes_remain_categories(pattern, unknown, level_count):
    frame = make_customers(1500)
    codes = (frame.id % 60).map(pattern.format).where(frame.id % 7 > 0, unknown)
    assert len(fit_table(frame.assign(code=codes)).features[-1].levels) == level_count


def test_train_rejects_na_beside_boolean_labels():
    frame = make_customers()
    labels = frame.churned.map({0: "No", 1: "Yes"}).where(frame.id % 50 > 0, "NA")
    with pytest.raises(NightscoreError, match=r"also contains 'NA'.*blank"):
        fit_table(frame.assign(churned=labels))
