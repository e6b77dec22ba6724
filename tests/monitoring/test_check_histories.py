"""The rules that depend on a history of days: swaps, count noise, nulls and repeated warnings."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pytest

from nightscore.config.monitoring import CheckSettings
from nightscore.model.baseline import load_baseline
from nightscore.model.features import Feature
from nightscore.model.linear import LinearPredictor
from nightscore.monitoring.baselines import build_baseline
from nightscore.monitoring.checks import check_rows, run_checks
from nightscore.monitoring.column_checks import MonitoredColumn
from nightscore.monitoring.swaps import find_swaps
from nightscore.scoring.batch import BatchScorer, NamedModel
from nightscore.scoring.statistics import ScanStatistics
from operations.fixtures import make_linear_model
from support import DAY

ROW_COUNT = 400
SWAPPED = {("feature_shift", "a"), ("feature_shift", "b")}


class History:
    """A model of the columns `a` and `b`, trained on `training_days`, and its published days."""

    def __init__(self, training_days=(), coefficients=(0.01, 0.01)):
        predictor = LinearPredictor(np.array([coefficients]), np.zeros(1), np.zeros(2))
        features = (Feature("a"), Feature("b"))
        model = replace(make_linear_model(1), features=features, predictor=predictor)
        self.baseline = None
        if training_days:
            table = pa.concat_tables(pa.table(list(day), ["a", "b"]) for day in training_days)
            days = np.arange(len(table)) // ROW_COUNT
            self.baseline = build_baseline(model, table, days, None, np.ones(2))
        self.models = [NamedModel("model", model, "test", 1, self.baseline)]
        self.scorer = BatchScorer(self.models, [])
        self.published = []

    def check_day(self, a, b, *, publish=False):
        """Return the check and the column of each finding. `publish` releases any block."""
        batch = pa.record_batch([a, b], ["a", "b"])
        statistics = ScanStatistics(self.models, self.scorer.features, [])
        self.scorer.score(batch, self.scorer.get_output_schema(batch.schema), statistics)
        day = {"date": str(DAY + timedelta(len(self.published))), "rows": len(batch)}
        day |= statistics.to_manifest_entries(self.models, self.scorer.features)
        findings = run_checks(day, self.models, self.published[-14:], CheckSettings())
        if publish:
            self.published.append(day | {"checks": [item.to_entry() for item in findings]})
        return {(finding.check, finding.column) for finding in findings}


def make_correlated_columns(rng):
    values = rng.lognormal(rng.uniform(0, 1), 0.5, (2, ROW_COUNT))
    return values[0], 1.6 * values[1]


def make_columns_with_different_zeros(rng):
    values = rng.lognormal(size=(2, ROW_COUNT))
    return values[0], values[1] * (rng.random(ROW_COUNT) < 0.6)


def make_counts_and_amounts(rng):
    values = 1 + rng.lognormal(3, size=(2, ROW_COUNT))
    return values[0].round(), values[1]


@pytest.mark.parametrize(
    "make_columns",
    [make_correlated_columns, make_columns_with_different_zeros, make_counts_and_amounts],
)
def test_swap_of_overlapping_columns_is_blocked_until_it_is_released(make_columns):
    rng = np.random.default_rng(0)
    history = History()
    for _ in range(30):
        assert history.check_day(*make_columns(rng), publish=True) == set()
    assert history.check_day(*make_columns(rng)[::-1], publish=True) == SWAPPED
    for _ in range(3):
        assert history.check_day(*make_columns(rng)[::-1], publish=True) == set()


def test_columns_that_cross_without_exchanging_values_are_not_swapped():
    rng = np.random.default_rng(0)
    history = History()

    def check_scales(*scales, publish=False):
        columns = (scale * rng.lognormal(0, 0.1, ROW_COUNT) for scale in scales)
        return history.check_day(*columns, publish=publish)

    for _ in range(14):
        check_scales(1, 2, publish=True)
    assert check_scales(2, 1) == SWAPPED
    assert check_scales(4, 2) == check_scales(4, 0.5) == set()


def test_day_that_moves_every_column_of_a_wide_table_has_no_swap():
    rng = np.random.default_rng(0)
    magnitudes = rng.lognormal(size=80)

    def make_entry(magnitude):
        summary = {"mean": magnitude * rng.lognormal(0, 0.005), "count": 10**6}
        return {"counts": [10**6], "missing": 0, "unseen": 0, "only": None, "magnitude": summary}

    def find_partners(current_magnitudes):
        columns = {
            str(index): MonitoredColumn(make_entry(current), [make_entry(usual) for _ in range(14)])
            for index, (current, usual) in enumerate(
                zip(current_magnitudes, magnitudes, strict=True)
            )
        }
        return find_swaps(columns)

    for _ in range(5):
        assert find_partners(magnitudes * rng.lognormal(0, 0.1, 80)) == {}
    assert find_partners(magnitudes[[2, 1, 0, *range(3, 80)]]) == {"0": "2", "2": "0"}


def test_swap_of_columns_with_one_order_in_every_row_is_blocked(tmp_path):
    rng = np.random.default_rng(0)

    def make_interval():
        start = rng.uniform(100, 200, ROW_COUNT)
        return start, start + rng.uniform(0, 1, ROW_COUNT)

    history = History([make_interval() for _ in range(5)])
    history.baseline.save(tmp_path)
    assert load_baseline(tmp_path).ordered_pairs == [["a", "b"]]
    assert history.check_day(*make_interval()) == set()
    start, end = make_interval()
    assert ("feature_shift", "b") not in history.check_day(100 * start, end)
    assert history.check_day(end, start, publish=True) == SWAPPED
    assert history.check_day(*make_interval()[::-1]) == set()
    assert History([(start, end + 100)]).baseline.ordered_pairs == []  # the ranges are disjoint


@pytest.mark.parametrize(
    ("recent_counts", "settings", "min_passing_count"),
    [
        ([80, 128, 200, 128, 90], {}, 40),  # half of 128, less 3 * sqrt(64)
        ([128] * 5, {}, 64),
        ([80, 128, 200, 128, 90], {"min_row_ratio": 0.5}, 64),
    ],
)
def test_row_count_allows_for_count_noise(recent_counts, settings, min_passing_count):
    recent_days = [{"date": str(DAY - timedelta(1)), "rows": count} for count in recent_counts]

    def list_checks(row_count):
        day = {"date": str(DAY), "rows": row_count}
        return [item.check for item in check_rows(day, recent_days, CheckSettings(**settings))]

    assert list_checks(min_passing_count) == []
    assert list_checks(min_passing_count - 1) == ["row_count"]


def test_null_limit_of_a_variable_column_tightens_with_more_reference_days():
    rng = np.random.default_rng(0)

    def make_columns(fill):
        a, b = rng.normal(size=(2, ROW_COUNT))
        return np.where(np.arange(ROW_COUNT) < fill * ROW_COUNT, a, np.nan), b

    nulls = ("empty_feature", "a")
    fills = [1, 1, 0.9, 0.5]
    short_history = History()
    for fill in fills:
        short_history.check_day(*make_columns(fill), publish=True)
    long_history = History([make_columns(fill) for fill in fills * 15])
    assert nulls not in short_history.check_day(*make_columns(0.3))
    assert nulls in short_history.check_day(*make_columns(0.1))
    assert nulls in long_history.check_day(*make_columns(0.3))
    assert nulls not in long_history.check_day(*make_columns(0.4))


@pytest.mark.parametrize(
    ("coefficient", "shifts", "expected_days"),
    [
        (0, [1] * 18, [0]),  # the drift does not reach the scores
        (0, [1] * 16 + [2] * 2, [0, 16]),  # its PSI doubles
        (1, [1] * 18, [0, 8, 16]),
        (1, [1] + [0] * 9 + [1] + [0] * 14 + [1], [0, 25]),
    ],
)
def test_drift_is_reported_when_new_and_while_it_lasts_in_the_scores(
    coefficient, shifts, expected_days
):
    rng = np.random.default_rng(0)
    history = History(list(rng.normal(size=(10, 2, ROW_COUNT))), (coefficient + 0.001, 0.1))
    findings = [
        history.check_day(*rng.normal([[shift], [0]], size=(2, 2000)), publish=True)
        for shift in shifts
    ]
    assert [index for index, checks in enumerate(findings) if checks] == expected_days
    assert all(("feature_drift", "a") in checks for checks in findings if checks)
