"""Histograms, PSI and shadow agreement, against NumPy, pandas and SciPy on the same rows."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import spearmanr

from nightscore.context import Context
from nightscore.model.features import Feature
from nightscore.model.histograms import Bins, HistogramAccumulator
from nightscore.model.storage import save_model
from nightscore.model_refs import resolve_models
from nightscore.monitoring import baselines
from nightscore.monitoring.baselines import build_baseline
from nightscore.registry.store import Registry
from nightscore.scoring import shadows
from nightscore.scoring.shadows import ScorePairSample
from nightscore.steps.promote import promote_version
from nightscore.steps.score import score_day
from nightscore.steps.train import train_model
from nightscore.tables import splits
from operations.fixtures import (
    make_linear_model,
    promote_new_version,
    read_scores,
    register_version,
)
from support import CHURN, DAY, LINEAR, make_customers, run_command, write_days, write_parquet

NUMBERS = st.floats(width=32) | st.sampled_from([0.0, -0.0, 1.0, np.nan])
EDGES = st.lists(st.floats(-3, 3, width=32), unique=True, max_size=12).map(sorted).map(tuple)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(NUMBERS, max_size=40), min_size=1, max_size=3), EDGES, EDGES)
def test_merged_histograms_match_numpy(parts, edges, others):
    total, *rest = (HistogramAccumulator(None, [Bins(edges), Bins(others)]) for _ in parts)
    for counts, part in zip([total, *rest], parts, strict=True):
        counts.count(np.array(part, np.float32))
    for counts in rest:
        total.add(counts)
    values = np.concatenate(parts)
    present = values[~np.isnan(values)]
    result = total.histogram(Bins(edges))
    expected = np.bincount(np.searchsorted(edges, present, "right"), minlength=len(edges) + 1)
    assert (result.counts, result.missing) == (expected.tolist(), len(values) - len(present))
    assert (result.only is not None) == (len(set(present)) == 1)
    json.dumps(vars(result), allow_nan=False)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.floats(), min_size=1, max_size=60))
def test_build_baseline_gives_increasing_edges_and_counts_every_row(values):
    table = pa.table(make_customers(len(values)).assign(spend=values))
    expected = build_baseline(make_linear_model(1), table).features["spend"]
    assert (np.diff(np.array(expected.bins.edges, np.float32).astype(float)) > 0).all()
    assert len(expected.names) == len(expected.histogram.counts)
    assert expected.histogram.rows == len(values)


def test_build_baseline_gives_a_frequent_value_its_own_bin():
    spend = np.r_[np.zeros(950), np.arange(1, 51)]
    expected = build_baseline(
        make_linear_model(1), pa.table(make_customers(1000).assign(spend=spend))
    )
    assert expected.features["spend"].histogram.counts == [950, 50]


def compute_psi(actual, reference):
    """Return the PSI of two series of bin names."""
    fractions = pd.concat(
        [values.value_counts(normalize=True) for values in (actual, reference)], axis=1
    )
    actual, reference = fractions.fillna(0).clip(lower=1e-4).to_numpy().T
    return ((actual - reference) * np.log(actual / reference)).sum()


def assign_bins(values, edges):
    cuts = np.array([-np.inf, *edges, np.inf], np.float32)
    return pd.cut(pd.Series(values).astype("float32"), cuts, right=False, labels=False).fillna(-1)


@pytest.mark.parametrize("source", ["files", "dataframe"])
def test_score_day_computes_psi_for_tree_and_linear_models_in_one_scan(
    make_project, tmp_path, spark, monkeypatch, source
):
    monkeypatch.setattr(splits, "_MIN_TASK_BYTES", 1000)
    write_days(tmp_path, 4)
    today = make_customers(9000, seed=1)
    today["spend"] = today.spend * 2 + 1
    today.loc[:899, "plan"] = "new"
    for part in range(3):
        write_parquet(tmp_path / "today", today[part::3], f"{part}.parquet")
    query = f"SELECT * FROM parquet.`{tmp_path}/today` WHERE id >= 0"  # only Spark filters rows
    rows = "today" if source == "files" else {"sql": query}
    job = {"input": rows, "keys": ["id"], "models": ["trees", "line"], "output": "scores"}
    models = {
        "trees": CHURN | {"holdout": 0, "refit": False},
        "line": LINEAR | {"holdout": 0, "window": 2},
    }
    project = make_project(models, jobs={"customers": job})
    for name in models:
        promote_version(
            Context(project),
            name,
            version_number=train_model(Context(project), name, DAY).version,
            force=True,
        )

    manifest = score_day(Context(project), "customers", DAY).manifest

    assert manifest["route"] == source
    assert manifest["unseen_categories"] == {"plan": 900}
    for name, days in (("trees", 4), ("line", 2)):
        [named] = resolve_models([name], project)
        statistics = manifest["statistics"][name]
        reference = pd.concat(map(pd.read_parquet, sorted(tmp_path.glob("labelled/*"))[-days:]))
        for column in ("spend", "visits", "active"):
            edges = named.baseline.features[column].bins.edges
            expected = compute_psi(
                assign_bins(today[column], edges), assign_bins(reference[column], edges)
            )
            assert statistics["features"][column]["psi"] == pytest.approx(expected, abs=1e-6)
            assert statistics["features"][column]["missing"] == today[column].isna().sum()
        expected = compute_psi(today.plan.fillna("null"), reference.plan.fillna("null"))
        assert statistics["features"]["plan"]["psi"] == pytest.approx(expected, abs=1e-6)
        edges = named.baseline.score.bins.edges
        published = read_scores(project, DAY)[name]
        trained = named.model.predict(reference)
        expected = compute_psi(assign_bins(published, edges), assign_bins(trained, edges))
        assert statistics["score"]["psi"] == pytest.approx(expected, abs=1e-6)
    drifted = {(f["model"], f["column"], f["level"]) for f in manifest["checks"] if f["column"]}
    assert drifted == {(name, column, "warn") for name in models for column in ("spend", "plan")}


def test_baseline_is_independent_of_negative_sampling(make_project, tmp_path):
    write_days(tmp_path, 3)
    project = make_project({"churn": LINEAR, "sampled": LINEAR | {"sample": {"negatives": 0.2}}})
    for name in project.models:
        train_model(Context(project), name, DAY)
    unsampled, sampled = resolve_models(["churn@challenger", "sampled@challenger"], project)
    assert (
        sampled.baseline.features["spend"].histogram
        == unsampled.baseline.features["spend"].histogram
    )


def get_top_decile(values):
    return set(np.argsort(-np.asarray(values))[: len(values) // 10])


def test_score_day_compares_a_shadow_without_publishing_it(make_project, tmp_path):
    rows = make_customers(2000).fillna({"spend": 0.0})
    rows["spend"] += np.linspace(0, 1e-3, 2000)  # no ties
    write_parquet(tmp_path / f"features/date={DAY}", rows)
    job = {"input": "features/date={date}", "keys": ["id"], "output": "scores"}
    project = make_project({}, jobs={"customers": job | {"models": ["churn"], "shadow": ["churn"]}})
    promote_new_version(project, 1, DAY)
    assert score_day(Context(project), "customers", DAY).manifest["shadows"] == {}
    scores_without_shadow = read_scores(project, DAY)
    challenger = make_linear_model(1)
    challenger.predictor.coefficients[0, 0] = 0.5
    register_version(project, challenger)

    manifest = score_day(Context(project), "customers", DAY).manifest

    pd.testing.assert_frame_equal(read_scores(project, DAY), scores_without_shadow)
    result = manifest["shadows"]["churn"]
    shadow_scores = challenger.predict(rows)
    assert (result["version"], result["rows"], manifest["models"]["churn"]["version"]) == (
        2,
        2000,
        1,
    )
    assert result["rank_correlation"] == pytest.approx(
        spearmanr(scores_without_shadow.churn, shadow_scores).statistic
    )
    assert (
        result["top_decile_overlap"]
        == len(get_top_decile(scores_without_shadow.churn) & get_top_decile(shadow_scores)) / 200
    )

    write_parquet(tmp_path / "wider", rows.assign(extra=rows.spend))
    wider = make_project(
        {"churn": LINEAR | {"data": "wider"}}, jobs=project.settings.model_dump()["jobs"]
    )
    train_model(Context(wider), "churn")
    assert Registry(project).get_version_by_alias("churn", "challenger").number == 3
    [note] = score_day(Context(project), "customers", DAY).manifest["checks"]
    assert "without shadows" in note["message"]
    assert "'extra' is missing" in note["message"]
    pd.testing.assert_frame_equal(read_scores(project, DAY), scores_without_shadow)


def test_shadow_does_not_change_the_type_of_a_published_column(make_project, tmp_path):
    make_customers().assign(zip="00123").to_csv(tmp_path / "rows.csv", index=False)
    job = {"input": "rows.csv", "keys": ["id"], "models": ["churn"], "output": "scores"}
    project = make_project(
        {}, jobs={"customers": job | {"shadow": ["churn"], "passthrough": ["zip"]}}
    )
    promote_new_version(project, 1, DAY)
    register_version(
        project,
        replace(
            make_linear_model(1), features=(Feature("zip"), *make_linear_model(1).features[1:])
        ),
    )
    score_day(Context(project), "customers", DAY)
    assert set(read_scores(project, DAY).zip) == {"00123"}


def test_import_builds_a_baseline_from_a_sample(make_project, tmp_path, monkeypatch):
    monkeypatch.setattr(baselines, "_MAX_SAMPLE_ROWS", 2000)
    rows = make_customers(30_000).sort_values("spend")
    for part in range(3):
        write_parquet(tmp_path / "sample", rows[part * 10_000 :][:10_000], f"{part}.parquet")
    save_model(make_linear_model(1), tmp_path / "model.json")
    project = make_project({})
    run_command(project, "import", "churn", "model.json", "--sample", "sample")
    spend = resolve_models(["churn@challenger"], project)[0].baseline.features["spend"]
    expected = (
        assign_bins(rows.spend, spend.bins.edges).replace(-1, 99).value_counts(normalize=True)
    )
    np.testing.assert_allclose(spend.histogram.shares[:-1], expected.sort_index(), atol=0.025)


def test_score_pair_sample_is_bounded_and_uniform_across_tasks(monkeypatch):
    monkeypatch.setattr(shadows, "MAX_PAIRS", 5000)
    rng = np.random.default_rng(0)
    champion_scores = rng.normal(size=205_000)
    # The small task disagrees entirely, and must count for only its fraction of the rows.
    shadow_scores = np.r_[
        champion_scores[:200_000] + rng.normal(size=200_000), -champion_scores[200_000:]
    ]
    large = ScorePairSample(0)
    small = ScorePairSample(0)
    for start in range(0, 200_000, 8000):
        large.update(champion_scores[start : start + 8000], shadow_scores[start : start + 8000])
    small.update(champion_scores[200_000:], shadow_scores[200_000:])
    large.merge(small)
    late = ScorePairSample(0)
    late.limit_capacity(999)
    late.update(champion_scores, shadow_scores)
    assert late.compute_agreement(by_class=False)["rows"] <= 500
    result = large.compute_agreement(by_class=False)
    assert 3500 < result["rows"] < 5300
    # Three standard errors.
    assert result["rank_correlation"] == pytest.approx(
        spearmanr(champion_scores, shadow_scores).statistic, abs=0.03
    )
    overlap = len(get_top_decile(champion_scores) & get_top_decile(shadow_scores)) / 20_500
    assert result["top_decile_overlap"] == pytest.approx(overlap, abs=0.07)
