"""Percentiles compared with SciPy's exact ranks."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata

import nightscore
from nightscore.context import Context
from nightscore.errors import SettingsError
from nightscore.execution.local import LocalExecutor
from nightscore.model_refs import resolve_models
from nightscore.scoring import quantiles
from nightscore.scoring.job import run_scan
from nightscore.scoring.quantiles import PercentileTable, QuantileAccumulator
from nightscore.steps.score import score_day
from nightscore.tables import splits
from nightscore.tables.sinks.parquet import ParquetSink
from nightscore.tables.spark_source import SparkSource
from operations.fixtures import promote_new_version
from support import DAY, make_customers, write_parquet

DISTRIBUTIONS = {
    "uniform": lambda rng, size: rng.random(size),
    "sorted": lambda rng, size: np.sort(rng.normal(size=size)),
    "narrow": lambda rng, size: 1000 + 1e-9 * rng.random(size),
    "ties": lambda rng, size: np.where(rng.random(size) < 0.6, 0, rng.normal(size=size).round(2)),
    "constant": lambda rng, size: np.full(size, 0.5),
    "extreme": lambda rng, size: rng.choice([-np.inf, -0.0, 0.0, 5e-324, np.inf], size),
}


def compute_exact_percentiles(scores):
    return 100 * (rankdata(scores) - 0.5) / len(scores)


@pytest.mark.parametrize("row_count", [1, 700, 300_000])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_percentile_error_is_below_bound(monkeypatch, distribution, row_count):
    monkeypatch.setattr(quantiles, "_CHUNK_ROWS", 70_000)
    scores = DISTRIBUTIONS[distribution](np.random.default_rng(0), row_count)
    summaries = []
    for task_scores in np.split(scores, [0, row_count // 100, row_count // 4]):
        accumulator = QuantileAccumulator()
        for batch in np.array_split(task_scores, 5):
            accumulator.update(np.append(batch, np.nan))
        summaries.append(accumulator.build_summary())
    actual = PercentileTable.from_summaries(summaries).look_up(scores)
    np.testing.assert_allclose(actual, compute_exact_percentiles(scores), rtol=0, atol=0.006)
    assert (np.diff(actual[np.argsort(scores)]) >= 0).all()


def test_scan_adds_percentiles_on_each_executor(
    executor, rows, model_files, assert_scores_match, tmp_path, monkeypatch
):
    monkeypatch.setattr(splits, "_MIN_TASK_BYTES", 1000)
    rows.to_parquet(tmp_path / "rows.parquet", row_group_size=700)
    sink = ParquetSink.from_location(str(tmp_path / "out"))
    location = str(tmp_path / "rows.parquet")
    models = resolve_models(model_files)
    result = run_scan(executor, location, models, ["key"], sink, percentiles=["spend", "churn"])
    assert len(result.manifest["files"]) == len(list(result.location.glob("*.parquet"))) == 2
    scores = pd.read_parquet(result.location)
    for name in ("spend", "churn"):
        actual = scores.pop(f"{name}_percentile")
        np.testing.assert_allclose(actual, compute_exact_percentiles(scores[name]), atol=0.001)
        assert actual.groupby(scores[name]).nunique().max() == 1
    assert_scores_match(scores)


def test_dataframe_route_adds_percentiles(spark, rows, model_files, tmp_path):
    source = SparkSource("rows", "In memory.", lambda session: session.createDataFrame(rows[:500]))
    sink = ParquetSink.from_location(str(tmp_path / "out"))
    models = resolve_models(model_files[:1])
    result = run_scan(LocalExecutor(), source, models, ["key"], sink, percentiles=["churn"])
    assert (result.manifest["route"], result.manifest["rows"]) == ("dataframe", 500)
    scores = pd.read_parquet(result.location)
    expected = compute_exact_percentiles(scores.churn)
    np.testing.assert_allclose(scores.churn_percentile, expected, atol=0.001)


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [("key", "tier", "is multiclass"), ("churn_percentile", "churn", "Two output columns")],
)
def test_scan_rejects_invalid_percentiles(rows, model_files, tmp_path, key, name, message):
    location = str(write_parquet(tmp_path / "input", rows.rename(columns={"key": key})))
    sink = ParquetSink.from_location(str(tmp_path / "out"))
    models = resolve_models(model_files)
    with pytest.raises(SettingsError, match=message):
        run_scan(LocalExecutor(), location, models, [key], sink, percentiles=[name])


@pytest.mark.parametrize("where", ["visits > 0", "visits > 50"])
def test_rows_outside_population_have_no_percentile(tmp_path, where):
    rows = make_customers()
    training_rows = rows.assign(visits=rows.visits + 60)
    model = nightscore.train(
        training_rows, "churned", keys="id", where=where, algorithm="logistic_regression"
    )
    model.save(tmp_path / "churn.json")
    location = str(write_parquet(tmp_path / "input", rows))
    sink = ParquetSink.from_location(str(tmp_path / "out"))
    models = resolve_models([tmp_path / "churn.json"])
    result = run_scan(LocalExecutor(), location, models, ["id"], sink, percentiles=["churn"])
    scores = pd.read_parquet(result.location).sort_values("id")
    is_member = rows.eval(where).to_numpy()
    assert scores.churn_percentile.notna().tolist() == is_member.tolist()
    expected = compute_exact_percentiles(scores.churn[is_member])
    np.testing.assert_allclose(scores.churn_percentile[is_member], expected, atol=0.001)


def test_job_publishes_percentiles_to_delta_without_spill_files(make_project, tmp_path):
    from deltalake import DeltaTable

    job = {"input": "features", "keys": ["id"], "models": ["churn"], "output": {"delta": "scores"}}
    with pytest.raises(SettingsError, match="Did you mean 'churn'"):
        make_project({}, jobs={"customers": job | {"percentiles": ["churm"]}})
    project = make_project({}, jobs={"customers": job | {"percentiles": ["churn"]}})
    write_parquet(tmp_path / "features", make_customers())
    promote_new_version(project, 1, DAY)
    score_day(Context(project), "customers", DAY)
    scores = DeltaTable(tmp_path / "scores").to_pandas()
    expected = compute_exact_percentiles(scores.churn)
    np.testing.assert_allclose(scores.churn_percentile, expected, atol=0.001)
    assert len(list((tmp_path / f"scores/date={DAY}").iterdir())) == 1
