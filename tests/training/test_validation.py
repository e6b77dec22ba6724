"""Purging, refitting and the gate, on daily snapshots whose label windows overlap."""

import json
from contextlib import contextmanager
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distributed.engine_support import make_settings, open_data, train_with_engine
from nightscore.config.overrides import apply_overrides
from nightscore.context import Context
from nightscore.dataset.key_sample import KeyDaySample
from nightscore.dataset.labeled import assign_splits
from nightscore.dataset.scope import TrainingScope
from nightscore.execution.partitioned.base import LocalPartitionedData
from nightscore.metrics.bootstrap import PairedBootstrap, compute_confidence_bounds
from nightscore.model_refs import load_version
from nightscore.registry.records import TRAINING_TAG, Provenance
from nightscore.steps.compare import compare_versions
from nightscore.steps.promote import promote_version
from nightscore.steps.train import train_model
from nightscore.steps.training_data import load_check_problem
from nightscore.training import tuning
from nightscore.training.distributed import fit
from nightscore.training.preparation import load_problem
from operations.fixtures import make_linear_model, register_version
from support import CHURN, DAY, LINEAR, make_customers, write_days, write_parquet
from training.fitting_support import ALGORITHMS, fit_table

HORIZON = 5
LAST_DAY = DAY - timedelta(HORIZON)
SNAPSHOTS = {"data": "snapshots/{date}.parquet", "label_delay": HORIZON}


def write_snapshots(root, day_count=15, key_count=300, *, recurring=True):
    """Write the same customers every day, labeled by an event in the next HORIZON days."""
    rng = np.random.default_rng(0)
    customers = make_customers(key_count).fillna({"spend": 0})
    events = rng.random((day_count + HORIZON, key_count)) < 0.07 * np.exp(
        0.5 * customers.spend.values
    )
    (root / "snapshots").mkdir()
    for index in range(day_count):
        rows = customers.assign(churned=events[index + 1 : index + 1 + HORIZON].any(axis=0) * 1)
        if not recurring:
            rows["id"] += index * key_count
        rows.to_parquet(root / f"snapshots/{LAST_DAY - timedelta(day_count - 1 - index)}.parquet")
    return root / SNAPSHOTS["data"]


def load_snapshots(data, keys=("id",), **options):
    training_settings = make_settings(data, label_delay=HORIZON, **options)
    return load_problem(open_data(training_settings), training_settings, keys)


def count_overlapping_pairs(data, first_mask, second_mask):
    rows = pd.DataFrame({"id": data.table["id"], "day": data.days})
    pairs = rows[first_mask].merge(rows[second_mask], on="id")
    return ((pairs.day_x - pairs.day_y).dt.days.abs() < HORIZON).sum()


@pytest.mark.parametrize(
    ("day_count", "key_count", "holdout"),
    [(15, 300, 0.2), (15, 300, "4d"), (4, 300, 0.2), (20, 40, 0.2), (5, 60, 0.2)],
)
def test_no_split_shares_label_window_with_training_rows(tmp_path, day_count, key_count, holdout):
    problem = load_snapshots(write_snapshots(tmp_path, day_count, key_count), holdout=holdout)
    data = problem.data.filter(problem.split.scope_mask)
    tuning_split = tuning._split_training_rows(
        data, problem.split.filter(problem.split.scope_mask), seed=0
    )
    for rows, split in ((problem.data, problem.split), (data, tuning_split)):
        assert split.holdout_mask.any() and split.validation_mask.any()
        assert count_overlapping_pairs(rows, split.scope_mask, split.holdout_mask) == 0
        assert count_overlapping_pairs(rows, split.train_mask, split.validation_mask) == 0


def test_purge_drops_only_overlapping_days_of_holdout_keys(tmp_path):
    problem = load_snapshots(write_snapshots(tmp_path))
    split = problem.split
    holdout_key_count = len(problem.data.filter(split.holdout_mask).table["id"].unique())
    assert 40 < holdout_key_count < 80
    assert split.holdout_mask.sum() == 3 * holdout_key_count
    assert (~split.holdout_mask & ~split.scope_mask).sum() == (HORIZON - 1) * holdout_key_count


@pytest.mark.parametrize("convert", [lambda day: day, str, lambda day: int(f"{day:%Y%m%d}")])
def test_date_among_keys_does_not_hide_recurring_keys(tmp_path, convert):
    data = write_snapshots(tmp_path, day_count=3)
    for path in data.parent.iterdir():
        pd.read_parquet(path).assign(day=convert(date.fromisoformat(path.stem))).to_parquet(path)
    assert load_snapshots(data, keys=("day", "id")).split.scope == load_snapshots(data).split.scope


def test_keys_that_never_recur_lose_no_rows(tmp_path):
    split = load_snapshots(write_snapshots(tmp_path, recurring=False)).split
    assert (split.scope_mask.sum(), split.holdout_mask.sum()) == (12 * 300, 3 * 300)


def test_data_without_keys_is_purged_by_day(tmp_path):
    problem = load_snapshots(write_snapshots(tmp_path), keys=())
    split = problem.split
    assert (split.scope_mask.sum(), split.holdout_mask.sum()) == (8 * 300, 3 * 300)
    assert "no key columns" in problem.notes[0]


def test_distributed_engine_purges_and_refits_like_local(tmp_path, monkeypatch):
    @contextmanager
    def distribute_splits(splits, *_):
        yield LocalPartitionedData([(partition,) for partition in assign_splits(splits, 3)]), 3

    monkeypatch.setattr(fit, "_distribute_splits", distribute_splits)
    data = write_snapshots(tmp_path)
    local, distributed = (
        train_with_engine(data, engine=engine, label_delay=HORIZON) for engine in ("local", "mpi")
    )
    assert (distributed.scope, distributed.row_counts) == (local.scope, local.row_counts)
    assert (local.scope.label_window, local.row_counts["refit"]) == (HORIZON, 15 * 300)
    rows = make_customers()
    for role in ("model", "validation_model"):
        np.testing.assert_allclose(
            getattr(distributed, role).predict(rows), getattr(local, role).predict(rows), atol=1e-8
        )


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(1, 20_000))
def test_key_sample_does_not_depend_on_batches(seed, key_count):
    rng = np.random.default_rng(seed)
    hashes = rng.integers(0, key_count, 10_000).astype(np.uint64)
    days = np.datetime64(DAY) + rng.integers(0, 30, 10_000)
    cut = rng.integers(10_000)
    merged = KeyDaySample.from_rows(hashes[cut:], days[cut:]) + KeyDaySample.from_rows(
        hashes[:cut], days[:cut]
    )
    expected = pd.Series(days).groupby(hashes).agg(["min", "max"])[:4096]
    np.testing.assert_array_equal(merged.hashes, expected.index)
    np.testing.assert_array_equal([merged.first_days, merged.last_days], expected.T)


def test_bootstrap_by_key_passes_few_equivalent_challengers():
    rng = np.random.default_rng(0)
    keys = np.repeat(np.arange(100), 14)
    by_key = PairedBootstrap(np.ones(len(keys)), cluster_ids=keys)
    by_row = PairedBootstrap(np.ones(len(keys)))
    pass_counts = {by_key: 0, by_row: 0}
    for _ in range(100):
        y_true, *scores = rng.normal(size=(3, 100))[:, keys]
        for bootstrap in pass_counts:
            first, second = (
                bootstrap.compute_metric("mae", "regression", s, y_true) for s in scores
            )
            pass_counts[bootstrap] += compute_confidence_bounds(first - second, 0.95)[0] > 0
    assert pass_counts[by_key] <= 10 < 20 <= pass_counts[by_row]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("sample", [{}, {"negatives": 0.5, "max_rows": 1000}])
def test_refit_learns_level_that_only_newest_day_has(tmp_path, algorithm, sample):
    write_days(tmp_path, 5)
    newest = make_customers().assign(plan="new", churned=1)
    write_parquet(tmp_path / f"labelled/date={DAY}", newest)
    data = tmp_path / "labelled/date={date}"
    result = train_with_engine(data, algorithm=algorithm, sample=sample)
    assert result.row_counts["refit"] == sample.get("max_rows", 2000)
    assert (
        result.validation_model.predict(newest).mean()
        < 0.6
        < 0.9
        < result.model.predict(newest).mean()
    )
    unrefitted = train_with_engine(data, algorithm=algorithm, sample=sample, refit=False)
    assert unrefitted.evaluation.metrics == result.evaluation.metrics
    np.testing.assert_array_equal(
        unrefitted.model.predict(newest), result.validation_model.predict(newest)
    )


def test_validation_rows_are_independent_of_data_generated_with_same_seed(tmp_path):
    rows = make_customers(2000, seed=0)
    training_settings = make_settings(write_parquet(tmp_path, rows), seed=0)
    problem = load_problem(open_data(training_settings), training_settings, ["id"])
    assert rows.spend.isna()[problem.split.train_mask].mean() == pytest.approx(0.1, abs=0.03)


def test_refit_uses_round_count_from_early_stopping():
    models = [fit_table(make_customers(), refit=refit) for refit in (True, False)]
    refitted, unrefitted = (model.predictor.to_xgboost().num_boosted_rounds() for model in models)
    assert refitted == unrefitted < 100


def test_gate_compares_validation_models_and_rejects_memorizer(make_project, tmp_path):
    write_snapshots(tmp_path, key_count=1000)
    params = {"max_depth": 2, "num_boost_round": 25}
    project = make_project({"churn": CHURN | SNAPSHOTS | {"params": params}})
    context = Context(project)
    first = train_model(context, "churn", DAY)
    assert promote_version(context, "churn", force=True).promoted
    overrides = ["params={max_depth: 12, eta: 0.5, num_boost_round: 25, early_stopping_rounds: 0}"]
    second = train_model(Context(apply_overrides(project, "churn", overrides)), "churn", DAY)

    decision = promote_version(context, "churn")

    assert "it is worse" in decision.reason
    assert decision.metrics["champion"]["log_loss"] == pytest.approx(first.metrics["log_loss"])
    assert decision.metrics["challenger"]["log_loss"] == pytest.approx(second.metrics["log_loss"])
    assert [entry.version for entry in compare_versions(context, ["churn"]).candidates] == [1, 2]
    version = context.registry.get_version("churn", 1)
    assert json.loads(version.tags[TRAINING_TAG])["format"] == 2
    assert Provenance.from_version(version).last_training_day == str(LAST_DAY)


@pytest.mark.parametrize(("days_ago", "expected_day_count"), [(6, 2), (3, 3)])
def test_format_1_champion_competes_on_purged_rows_if_any_exist(
    make_project, tmp_path, days_ago, expected_day_count
):
    write_snapshots(tmp_path)
    context = Context(make_project({"churn": LINEAR | SNAPSHOTS}))
    through = str(LAST_DAY - timedelta(days_ago))
    tags = Provenance(DAY, TrainingScope(through), [0.3]).to_tags()
    stored = json.loads(tags[TRAINING_TAG])
    assert stored["format"] == 1
    assert list(stored["exposure"]) == ["through", "identity", "held_fraction", "is_keyed"]
    register_version(context.project, make_linear_model(-1), tags=tags)
    promote_version(context, "churn", day=DAY, force=True)
    trained = train_model(context, "churn", DAY)

    decision = promote_version(context, "churn")

    assert decision.promoted
    assert decision.row_count == trained.row_counts["holdout"] // 3 * expected_day_count


def test_label_and_weight_of_other_model_are_not_default_features(make_project, tmp_path):
    write_days(tmp_path, 2)
    other = LINEAR | {"label": "ACTIVE", "weight": "visits", "features": ["spend", "churned"]}
    context = Context(make_project({"churn": LINEAR, "other": other}))
    trained = train_model(context, "churn", DAY)
    model = load_version(context.registry, context.registry.get_version("churn", 1)).model
    assert model.feature_names == ["spend", "plan"]
    assert "Left out 'active': it is the label of the model other." in trained.notes
    assert load_check_problem(context, "other", DAY).features[1].name == "churned"
