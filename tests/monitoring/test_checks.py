"""Which days the checks block, which they warn about, and which they pass."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from nightscore.context import Context
from nightscore.errors import PublishBlockedError
from nightscore.model.linear import LinearPredictor
from nightscore.monitoring.baselines import build_baseline
from nightscore.scoring.batch import NamedModel
from nightscore.steps.publish import publish_day
from operations.fixtures import make_linear_model, offset_day
from support import DAY, make_customers, write_parquet

ROWS = make_customers()
SCALED_ROWS = ROWS.assign(spend=ROWS.spend * 100)
CHAMPION = NamedModel(
    "churn",
    make_linear_model(1),
    "test",
    1,
    build_baseline(make_linear_model(1), pa.table(make_customers(4000))),
)


def make_champion(rows, day_count=30, importances=None):
    days = np.arange(len(rows)) * day_count // len(rows)
    baseline = build_baseline(make_linear_model(1), pa.table(rows), days, None, importances)
    return replace(CHAMPION, baseline=baseline)


@pytest.fixture
def check_day(make_project, tmp_path):
    """Score rows as a day. Return the block's message, or else each finding's level."""

    def check_day(rows, day=DAY, model=CHAMPION, location="features/date={date}", **checks):
        job = {"input": location, "keys": ["id"], "models": ["churn"], "output": "scores"}
        project = make_project({}, jobs={"customers": job | {"checks": checks}})
        write_parquet(tmp_path / location.format(date=day), rows)
        try:
            manifest = publish_day(Context(project), "customers", day, [model]).manifest
        except PublishBlockedError as error:
            return str(error)
        return {(item["check"], item["column"]): item["level"] for item in manifest["checks"]}

    return check_day


def test_broken_input_is_blocked_with_its_statistics(check_day, tmp_path):
    assert check_day(make_customers(seed=1), offset_day(-1)) == check_day(ROWS) == {}
    before = {path: path.read_bytes() for path in tmp_path.glob("scores/*/*")}
    without_imputation = replace(
        make_linear_model(1),
        predictor=LinearPredictor(np.ones((1, 4)), np.zeros(1), np.full(4, np.nan)),
    )
    for rows, model, expected_text in [
        (ROWS.assign(spend=np.nan), CHAMPION, "'spend' is null in all 400 rows, against 1"),
        (ROWS.assign(visits=0), CHAMPION, "'visits' is 0 in all 400 rows"),
        (ROWS.assign(plan="new"), CHAMPION, "'plan' is null or an unseen category in all 400"),
        (
            ROWS.assign(spend=np.nan),
            replace(CHAMPION, baseline=None),
            "% on the last reference day",
        ),
        (ROWS[:150], CHAMPION, "150 rows, 38% of the 400 of recent days"),
        (ROWS.assign(id=ROWS.id.astype("Int64").mask(ROWS.id < 3)), CHAMPION, "'id' is null in 3"),
        (
            ROWS,
            replace(CHAMPION, model=without_imputation),
            f"NaN in {ROWS.spend.isna().sum()} of 400 rows",
        ),
        (
            ROWS,
            NamedModel("churn", make_linear_model(0), "test", 1),
            "the score is 0.5 in all 400 rows",
        ),
    ]:
        message = check_day(rows, model=model)
        assert expected_text in message
        assert "The earlier result is unchanged" in message
        assert f"nightscore release customers --date {DAY}" in message
    assert {path: path.read_bytes() for path in tmp_path.glob("scores/*/*")} == before
    assert not list(tmp_path.glob(".scores.staging/*/"))


@pytest.mark.parametrize("reference", ["dated", "undated", "no baseline"])
def test_rescaled_swapped_and_mostly_null_features_are_blocked(check_day, reference):
    def make_rows(row_count, seed):
        rows = make_customers(row_count, seed)
        return rows.assign(spend=rows.spend + 5)

    model = make_champion(make_rows(12_000, 0), 10 if reference == "dated" else 1)
    if reference != "dated":
        model = replace(model, baseline=None) if reference == "no baseline" else model
        for offset in (3, 2, 1):
            assert check_day(make_rows(1200, offset), offset_day(-offset), model) == {}
    rows = make_rows(1200, 9)
    for changes, expected_text in [
        ({"spend": rows.spend * 100}, "'spend' has changed scale"),
        ({"spend": rows.spend / 100}, "'spend' has changed scale"),
        (
            {"spend": rows.visits, "visits": rows.spend},
            "'spend' appears to be swapped with 'visits'",
        ),
        ({"spend": rows.spend.where(rows.id % 5 < 2)}, "'spend' is null in 6"),
        ({"visits": rows.visits.where(rows.index < 1)}, "'visits' is null in 99.9%"),
    ]:
        assert expected_text in check_day(rows.assign(**changes), model=model)
    assert check_day(rows, model=model) == {}


def test_shift_is_blocked_when_abrupt_and_reported_weekly_when_gradual(check_day):
    model = make_champion(make_customers(12_000), 10)

    def check_shift(shift, offset):
        rows = make_customers(1200, seed=offset)
        return check_day(rows.assign(spend=rows.spend + shift), offset_day(offset), model)

    assert check_shift(2, 20)["feature_drift", "spend"] == "warn"  # there is no earlier day yet
    assert check_shift(0, 0) == {}
    assert "'spend' has shifted abruptly" in check_shift(2, 1)
    warned = [
        offset
        for offset, shift in enumerate([0.1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2])
        if check_shift(shift, offset).get(("feature_drift", "spend")) == "warn"
    ]
    assert warned == [1, 2, 10]


def test_each_check_has_its_own_level(check_day):
    model = make_champion(make_customers(6000))
    broken = SCALED_ROWS.assign(visits=0)

    def check_broken(**checks):
        return check_day(broken, model=model, score_drift="off", **checks)

    assert "'spend' has drifted: PSI" in check_broken(
        ignore=["visits"], feature_drift="block", feature_shift="off"
    )
    assert "changed scale" in check_broken(
        ignore=["visits"], feature_drift="off", feature_shift="block"
    )
    assert check_broken(constant_feature="warn", feature_drift="warn") == {
        ("constant_feature", "visits"): "warn",
        ("feature_shift", "spend"): "warn",
    }
    assert check_broken(ignore=["Visits"], max_psi=99) == {}
    assert check_broken(constant_feature="off", feature_drift=False) == {}


def test_duplicate_keys_are_counted_exactly_when_enabled(check_day):
    repeated = pd.concat([ROWS, ROWS[:7], ROWS[:2]])
    assert (
        check_day(repeated, duplicate_keys="off") == check_day(ROWS, duplicate_keys="block") == {}
    )
    assert "7 values of 'id' are repeated, in 16 rows" in check_day(
        repeated, duplicate_keys="block"
    )


@pytest.mark.parametrize("reference", ["manifest", "scores", "input"])
@pytest.mark.parametrize("rows_per_key", [1, 2])
def test_duplicate_rate_is_compared_with_the_usual_rate(
    check_day, tmp_path, rows_per_key, reference
):
    def make_rows(seed):
        return make_customers(seed=seed).assign(id=np.arange(400) // rows_per_key)

    if reference == "input":
        write_parquet(tmp_path / f"features/date={offset_day(-1)}", make_rows(1))
    else:
        first_findings = {("duplicate_rate", None): "warn"} if rows_per_key > 1 else {}
        assert check_day(make_rows(1), offset_day(-1)) == first_findings
    if reference == "scores":  # an earlier release wrote no key sample
        path = tmp_path / f"scores/date={offset_day(-1)}/_manifest.json"
        manifest = json.loads(path.read_text())
        del manifest["key_sample"]
        path.write_text(json.dumps(manifest))
    rows = make_rows(2)
    fraction = 1 - 1 / (2 * rows_per_key)
    assert f"{fraction:.1%} of the 800 rows repeat a key" in check_day(pd.concat([rows, rows]))
    if rows_per_key == 1:
        assert "2.0% of the 408 rows repeat a key" in check_day(pd.concat([rows, rows[:8]]))
    assert check_day(rows) == {}


def test_dated_input_equal_to_the_previous_day_is_reported(check_day):
    assert check_day(ROWS, offset_day(-2)) == {}
    other_version = make_champion(make_customers(6000))
    shuffled = ROWS.sample(frac=1, random_state=0)
    assert check_day(shuffled, offset_day(-1), other_version) == {("repeated_input", None): "warn"}
    assert check_day(ROWS, location="undated") == {}
    assert check_day(ROWS.assign(visits=ROWS.visits + (ROWS.id == 0))) == {}


def test_states_of_training_days_and_minor_features_do_not_block(check_day):
    rows = make_customers(4000)
    days = np.arange(4000) // 400
    rows = rows.assign(visits=days % 7, spend=rows.spend.mask(days % 4 == 3))
    model = make_champion(rows, 10, importances=np.array([1, 1, 0.001, 1]))
    assert check_day(ROWS.assign(visits=2, spend=np.nan), model=model, score_drift="off") == {}
    findings = check_day(
        ROWS.assign(active=True), model=model, feature_drift="off", score_drift="off"
    )
    assert findings == {("constant_feature", "active"): "warn"}
    assert check_day(ROWS[:3].assign(visits=0), offset_day(-9)) == {}


def test_a_few_equal_values_among_nulls_are_not_a_constant_feature(check_day):
    model = make_champion(make_customers(6000))
    rows = ROWS.assign(spend=np.where(ROWS.id < 20, 1.5, np.nan))
    findings = check_day(rows, model=model, score_drift="off", empty_feature="off")
    assert findings == {("feature_drift", "spend"): "warn"}


def test_one_outlier_day_or_sampling_noise_in_training_allows_no_fault(check_day):
    rows = make_customers(6000)
    rows.loc[:199, "spend"] = np.nan
    rows["active"] = np.random.default_rng(0).random(6000) < 0.01
    assert not rows.active.groupby(rows.index // 200).any().all()
    model = make_champion(rows)
    today = make_customers(3000).assign(active=np.arange(3000) % 100 == 0)
    assert check_day(today, model=model) == {}
    assert "'spend' is null" in check_day(today.assign(spend=np.nan), model=model)
    assert "'active' is 0" in check_day(today.assign(active=False), model=model)


def test_an_accepted_fault_warns_while_it_lasts_and_blocks_if_it_returns(check_day):
    model = make_champion(make_customers(6000))
    check_day(ROWS.assign(visits=0), offset_day(-4), model, constant_feature="warn")
    for offset in (3, 2):
        findings = check_day(
            make_customers(seed=offset).assign(visits=0), offset_day(-offset), model
        )
        assert findings["feature_drift", "visits"] == "warn"
    assert check_day(ROWS, offset_day(-1), model) == {}
    assert "'visits' is 0" in check_day(ROWS.assign(visits=0), DAY, model)


def test_calendar_columns_do_not_block(check_day):
    by_month = make_champion(make_customers(6000).assign(plan=np.repeat(["basic", "pro"], 3000)))
    assert "block" not in check_day(ROWS.assign(plan="next month"), model=by_month).values()
    by_day_of_year = make_champion(make_customers(6000).assign(visits=336 + np.arange(6000) // 200))
    assert "block" not in check_day(ROWS.assign(visits=1), model=by_day_of_year).values()
    # An undated baseline cannot show that a weekday is constant within a day.
    findings = check_day(ROWS.assign(visits=1), offset_day(-9))
    assert findings["feature_drift", "visits"] == "warn"
    assert (
        check_day(make_customers(seed=1).assign(visits=2), offset_day(-8), score_drift="off") == {}
    )


def test_row_with_a_nan_score_has_a_null_label(check_day, tmp_path):
    linear = LinearPredictor(np.ones((1, 4)), np.zeros(1), np.full(4, np.nan))
    model = NamedModel(
        "churn", replace(make_linear_model(1), predictor=linear, threshold=0.5), "test", 1
    )
    assert check_day(ROWS, model=model, nan_scores="warn") == {("nan_scores", None): "warn"}
    published = pd.read_parquet(tmp_path / f"scores/date={DAY}")
    assert published.churn_label.isna().tolist() == ROWS.spend.isna().tolist()
