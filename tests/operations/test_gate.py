import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from nightscore.context import Context
from nightscore.errors import SettingsError
from nightscore.metrics.bootstrap import PairedBootstrap, compute_confidence_bounds
from nightscore.registry.records import GATE_TAG
from nightscore.registry.store import Registry
from nightscore.steps.promote import promote_version
from nightscore.steps.train import train_model
from operations.fixtures import (
    get_champion_number,
    make_linear_model,
    offset_day,
    promote_new_version,
    register_version,
)
from support import DAY, LINEAR, make_customers, write_days, write_parquet


@pytest.fixture
def make_gated_project(make_project, tmp_path):
    write_days(tmp_path)
    return lambda **gate: make_project({"churn": LINEAR | {"gate": gate}})


def promote_challenger(project, strength):
    return promote_version(
        Context(project),
        "churn",
        version_number=register_version(project, make_linear_model(strength)),
        day=DAY,
    )


def test_gate_promotes_better_and_rejects_worse_challenger(make_gated_project):
    project = make_gated_project()
    assert promote_challenger(project, 0.3).promoted
    assert promote_challenger(project, 1).promoted
    decision = promote_challenger(project, 0.4)
    assert (decision.outcome, decision.champion, get_champion_number(project)) == ("rejected", 2, 2)
    assert "it is worse" in decision.reason
    recorded = json.loads(Registry(project).get_version("churn", 3).tags[GATE_TAG])
    assert recorded["figures"] == decision.metrics
    assert recorded["figures"]["gain"]["greatest"] < 0


def test_gate_compares_on_same_unseen_rows(make_gated_project, make_project, tmp_path):
    project = make_gated_project()
    before = train_model(Context(project), "churn", DAY)
    assert promote_version(Context(project), "churn").promoted
    easy = make_customers(1000, seed=7)
    easy["churned"] = (make_linear_model(1).predict(easy) > 0.5).astype(int)
    write_parquet(tmp_path / f"labelled/date={offset_day(1)}", easy)
    project = make_project({"churn": LINEAR | {"params": {"reg_param": 0.1}, "holdout": "1d"}})
    after = train_model(Context(project), "churn", offset_day(1))
    assert after.metrics["log_loss"] < before.metrics["log_loss"]

    decision = promote_version(Context(project), "churn")
    assert (decision.promoted, decision.row_count) == (False, 1000)
    assert decision.metrics["challenger"]["log_loss"] == pytest.approx(after.metrics["log_loss"])


def test_first_model_must_beat_constant_significantly(make_gated_project, tmp_path):
    project = make_gated_project(margin=-1)
    for offset in range(5):
        rows = make_customers(20, seed=offset)
        # Balanced labels, of which the rule explains only a little more than half.
        is_explained = np.arange(20) < 11
        rows["churned"] = ((make_linear_model(1).predict(rows) > 0.5) == is_explained).astype(int)
        write_parquet(tmp_path / f"labelled/date={offset_day(-offset)}", rows)
    decision = promote_challenger(project, 0.08)
    assert decision.metrics["gain"]["log_loss"] > 0
    assert "is not statistically significant" in decision.reason
    assert "There is no champion to score with" in decision.reason
    assert "their 100 keys are too few to show that. Widen holdout" in decision.reason
    assert "Add features or labeled rows" in promote_challenger(project, -1).reason
    assert get_champion_number(project) is None


@pytest.mark.parametrize(
    ("gate", "expected_reason"),
    [
        ({"margin": 0.5}, "not over the margin of 0.5"),
        ({"floor": 0.1}, "misses the floor of 0.1"),
        ({"metric": "auc"}, "auc"),  # Strength changes no ranking.
        ({"min_rows": 5000}, "only 2,000 labeled rows"),
    ],
)
def test_each_gate_setting_can_reject_challenger(make_gated_project, gate, expected_reason):
    promote_new_version(make_gated_project(), 0.3, offset_day(-1))
    decision = promote_challenger(make_gated_project(**gate), 1)
    assert not decision.promoted
    assert expected_reason in decision.reason
    assert promote_version(Context(make_gated_project()), "churn", day=DAY).promoted


def test_negative_margin_admits_equivalent_challenger(make_gated_project):
    promote_new_version(make_gated_project(), 1, offset_day(-1))
    assert not promote_challenger(make_gated_project(), 1.001).promoted
    assert promote_version(Context(make_gated_project(margin=-0.01)), "churn", day=DAY).promoted


def test_gate_rejects_loss_in_one_segment(make_gated_project):
    project = make_gated_project(segments={"plan": 0.05})
    promote_new_version(project, 0.15, offset_day(-1))
    model = make_linear_model(1)
    model.predictor.coefficients[0, 3] = -0.8
    decision = promote_version(
        Context(project), "churn", version_number=register_version(project, model), day=DAY
    )
    assert decision.metrics["gain"]["least"] > 0
    assert "for plan = 'pro' it loses" in decision.reason
    assert not decision.promoted


def test_gate_rejects_failed_parity(make_gated_project):
    project = make_gated_project()
    number = register_version(project, make_linear_model(1), tags={"nightscore.parity": "failed"})
    assert (
        "does not reproduce"
        in promote_version(Context(project), "churn", version_number=number, day=DAY).reason
    )
    assert get_champion_number(project) is None


@pytest.mark.parametrize(
    ("change", "expected_reason"),
    [
        ({"label": "active"}, "the champion predicts 'churned'"),
        ({"positive": "0"}, "the probability of 0 and the champion that of 1"),
        ({"algorithm": "xgboost", "task": "regression"}, "the champion is a binary model"),
    ],
)
def test_gate_rejects_models_with_different_targets(
    make_gated_project, make_project, change, expected_reason
):
    train_model(Context(make_gated_project()), "churn", DAY)
    promote_version(Context(make_gated_project()), "churn")
    project = make_project({"churn": LINEAR | change})
    train_model(Context(project), "churn", DAY)
    assert expected_reason in promote_version(Context(project), "churn").reason
    assert promote_version(Context(project), "churn", force=True).champion == 2


def test_gate_metric_must_match_task(make_gated_project):
    with pytest.raises(SettingsError, match="rmse does not measure task: binary"):
        make_gated_project(metric="rmse")


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(20, 3000))
def test_bootstrap_point_estimates_match_scikit_learn(seed, row_count):
    rng = np.random.default_rng(seed)
    y_true = np.arange(row_count) % 2
    weights = rng.exponential(size=row_count)
    scores = np.round(rng.uniform(0.1, 0.7, row_count) + 0.2 * y_true, 1)
    for metric, task, oracle in [
        ("auc", "binary", metrics.roc_auc_score),
        ("log_loss", "binary", metrics.log_loss),
        ("rmse", "regression", metrics.root_mean_squared_error),
        ("mae", "regression", metrics.mean_absolute_error),
    ]:
        actual = PairedBootstrap(weights).compute_metric(metric, task, scores, y_true)[0]
        assert actual == pytest.approx(oracle(y_true, scores, sample_weight=weights))


def test_auc_gain_interval_matches_plain_bootstrap():
    rng = np.random.default_rng(0)
    y_true = (rng.random(3000) < 0.2).astype(int)
    first = y_true + rng.normal(size=3000)
    second = first + rng.normal(size=3000) * 0.5
    plain = [
        metrics.roc_auc_score(y_true[rows], first[rows])
        - metrics.roc_auc_score(y_true[rows], second[rows])
        for rows in rng.integers(0, 3000, (300, 3000))
    ]
    compute_metric = PairedBootstrap(np.ones(3000)).compute_metric
    gains = compute_metric("auc", "binary", first, y_true) - compute_metric(
        "auc", "binary", second, y_true
    )
    # The interval is about 0.02 wide, and 300 resamples estimate its bounds to about 0.001.
    np.testing.assert_allclose(
        compute_confidence_bounds(gains, 0.95), np.quantile(plain, [0.05, 0.95]), atol=0.002
    )
