"""Each engine gives what `engine: local` gives."""

import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pytest
from pydantic import ValidationError
from xgboost.spark import SparkXGBRegressor

from distributed.engine_support import (
    make_mixed_table,
    make_settings,
    open_data,
    train_with_engine,
    write_parts,
)
from nightscore.context import Context
from nightscore.dataset import labeled
from nightscore.dataset.labeled import assign_splits
from nightscore.dataset.scope import TrainingScope
from nightscore.errors import DataError, SettingsError
from nightscore.execution.partitioned.base import LocalPartitionedData
from nightscore.steps.check import check_project
from nightscore.steps.promote import promote_version
from nightscore.steps.train import train_model
from nightscore.steps.tune import tune_model
from nightscore.training.distributed import fit
from support import DAY, LINEAR, make_customers, write_days, write_parquet

TABLE = make_mixed_table()
BINARY = {"exclude": ["tier", "amount"], "weight": "w"}
MULTICLASS = {"task": "multiclass", "label": "tier", "exclude": ["churned", "w"]}


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return write_parts(tmp_path_factory.mktemp("mixed") / "parts", TABLE)


@pytest.fixture
def in_process(monkeypatch):
    """Run distributed training on three partitions in this process, without Spark's latency."""

    @contextmanager
    def distribute_splits(splits, *_):
        yield LocalPartitionedData([(partition,) for partition in assign_splits(splits, 3)]), 3

    monkeypatch.setattr(fit, "_distribute_splits", distribute_splits)


def assert_same_result(actual, local, table=TABLE):
    assert actual.model.features == local.model.features
    assert actual.model.classes == local.model.classes
    assert (actual.row_counts, actual.scope, actual.notes) == (
        local.row_counts,
        local.scope,
        local.notes,
    )
    np.testing.assert_allclose(actual.constant_score, local.constant_score)
    np.testing.assert_allclose(actual.model.predict(table), local.model.predict(table), atol=1e-8)
    assert list(actual.evaluation.metrics) == list(local.evaluation.metrics)
    for name, value in local.evaluation.metrics.items():
        # Scores that share a bin tie, which can move a row across a decile's edge.
        tolerance = {"log_loss": 1e-8, "accuracy": 1e-8, "auc": 1e-4}.get(name, 0.02)
        assert actual.evaluation.metrics[name] == pytest.approx(value, abs=tolerance), name
    for name in ("classes", "confusion"):
        for row, expected in zip(
            *(result.evaluation.tables[name] for result in (actual, local)), strict=True
        ):
            assert row == pytest.approx(expected)


def test_spark_matches_local_model_and_metrics(spark, parts):
    assert_same_result(
        train_with_engine(parts, engine="spark", **BINARY), train_with_engine(parts, **BINARY)
    )


@pytest.mark.parametrize(
    "settings",
    [
        MULTICLASS,
        BINARY | {"keys": (), "threshold": 0.3},
        BINARY | {"categorical": ["visits"], "max_levels": 2, "missing": {"plan": ["pro"]}},
        BINARY | {"params": {"reg_param": 0.02, "elastic_net_param": 1, "solver": "lbfgs"}},
    ],
)
def test_settings_have_same_effect_on_partitions(in_process, parts, settings):
    assert_same_result(
        train_with_engine(parts, engine="mpi", **settings), train_with_engine(parts, **settings)
    )


def test_unlabeled_last_day_moves_holdout(in_process, tmp_path):
    write_days(tmp_path, 4)
    write_parquet(tmp_path / f"labelled/date={DAY}", make_customers().assign(churned=np.nan))
    data = tmp_path / "labelled/date={date}"
    actual = train_with_engine(data, engine="mpi", holdout="1d")
    assert actual.row_counts == {"training": 800, "holdout": 400, "refit": 1200}
    assert_same_result(actual, train_with_engine(data, holdout="1d"), make_customers())


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("churned", [1] * 1500, "is 1 in every training row"),
        ("churned", [0, 1, 2] * 500, "has 3 values"),
        ("churned", pa.nulls(1500, pa.int64()), "is empty in all of"),
        ("w", [0.0] * 1500, "is 0 in every row"),
        ("w", [1.0] * 1499 + [-1.0], "missing, negative or infinite in at least 1 rows"),
    ],
)
def test_engines_reject_same_invalid_data(in_process, tmp_path, column, values, message):
    directory = write_parts(tmp_path / "bad", TABLE.drop(column).append_column(column, [values]))
    for engine in ("local", "mpi"):
        with pytest.raises(DataError, match=message):
            train_with_engine(directory, engine=engine, **BINARY)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine": "mpi", "algorithm": "xgboost"}, "trains only logistic_regression"),
        ({"engine": "spark", "sample": {"negatives": 0.1}}, "trains on every row"),
        ({"engine": "mpi", "workers": 2}, "workers needs engine: spark"),
        ({"aggregation_depth": 3}, "aggregation_depth needs engine: spark"),
    ],
)
def test_settings_unsupported_by_engine_are_rejected(settings, message):
    with pytest.raises(ValidationError, match=message):
        make_settings("rows", **settings)


@pytest.mark.integration
def test_xgboost_on_spark_rejects_nthread(spark, parts):
    with pytest.raises(SettingsError, match=r"spark\.task\.cpus"):
        train_with_engine(
            parts, engine="spark", algorithm="xgboost", params={"n_jobs": 2}, **BINARY
        )


@pytest.mark.integration
@pytest.mark.parametrize(
    ("settings", "loss"),
    [
        (BINARY, "log_loss"),
        (MULTICLASS, "log_loss"),
        ({"task": "regression", "label": "amount", "features": ["visits", "plan"]}, "rmse"),
    ],
)
def test_xgboost_on_spark_matches_local_accuracy(spark, tmp_path, settings, loss):
    # With the training seed, the same random numbers would select the nulls and validation rows.
    table = make_mixed_table(6000, seed=1)
    directory = write_parts(tmp_path / "rows", table)
    params = {"max_depth": 3, "eta": 0.3, "early_stopping_rounds": 5}
    actual, local = (
        train_with_engine(directory, engine=engine, algorithm="xgboost", params=params, **settings)
        for engine in ("spark", "local")
    )
    assert (actual.model.features, actual.row_counts) == (local.model.features, local.row_counts)
    assert actual.params["num_boost_round"] < 100
    # The engines stop early on different rows, which changes the loss by a few percent.
    assert actual.evaluation.metrics[loss] == pytest.approx(
        local.evaluation.metrics[loss], rel=0.06
    )


@pytest.mark.integration
@pytest.mark.parametrize("key_count", [5, 150])
def test_xgboost_on_spark_validates_by_key_only_with_many_keys(
    spark, tmp_path, monkeypatch, key_count
):
    table = make_mixed_table(3000).append_column("shop", pa.array(np.arange(3000) % key_count))
    original_fit = SparkXGBRegressor.fit
    frames = []

    def record_frame(estimator, frame):
        frames.append(frame.toPandas())
        return original_fit(estimator, frame)

    monkeypatch.setattr(SparkXGBRegressor, "fit", record_frame)
    settings = {"features": ["id"], "holdout": 0, "refit": False, "params": {"num_boost_round": 1}}
    train_with_engine(
        write_parts(tmp_path / "rows", table),
        ["shop"],
        engine="spark",
        algorithm="xgboost",
        **settings,
    )
    [rows] = frames
    fractions = rows.is_validation.groupby(rows.features.str[0] % key_count).mean()
    assert set(fractions) == {0, 1} if key_count == 150 else fractions.between(0.1, 0.2).all()


def test_sample_of_unseen_rows_is_bounded_and_uniform(parts):
    dataset = open_data(make_settings(parts, engine="spark"))
    scope = TrainingScope(None, ("id",), 0.5, is_keyed=True)
    everything = dataset.sample_rows(["id"], get_mask=scope.get_unseen_mask)
    sample = dataset.sample_rows(["id"], max_rows=100, get_mask=scope.get_unseen_mask)
    assert len(everything) == train_with_engine(parts, holdout=0.5, **BINARY).row_counts["holdout"]
    assert len(sample) == 100
    assert set(sample.table["id"].to_pylist()) < set(everything.table["id"].to_pylist())
    assert 600 < np.mean(sample.table["id"]) < 900


def test_spark_trained_version_passes_gate(spark, make_project, tmp_path):
    write_days(tmp_path)
    project = make_project({"churn": LINEAR | {"engine": "spark", "holdout": "2d"}})
    trained = train_model(Context(project), "churn", DAY)
    decision = promote_version(Context(project), "churn", day=DAY)
    assert decision.outcome == "promoted"
    assert f"log_loss {trained.metrics['log_loss']:.4f}" in decision.reason
    assert "on 800 rows" in decision.reason


def test_workers_import_no_driver_library():
    modules = [
        "execution.partitioned.spark",
        "training.algorithms.logistic.sums",
        "training.algorithms.xgboost.spark_batches",
        "training.distributed.holdout",
    ]
    imports = "".join(f"import nightscore.{name}; " for name in modules)
    code = f"{imports}import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pandas", "pydantic", "mlflow", "sklearn", "xgboost", "scipy.sparse"} & {*loaded}


def test_check_uses_sample_and_tune_rejects_distributed_engine(make_project, tmp_path, monkeypatch):
    write_days(tmp_path)
    project = make_project({"churn": LINEAR | {"engine": "spark", "holdout": 0}})
    monkeypatch.setattr(labeled, "MAX_SAMPLE_ROWS", 300)
    messages = [
        item.message
        for item in check_project(Context(project), DAY)
        if item.subject == "model churn"
    ]
    assert messages[0].startswith("300 training rows of 4 features")
    with pytest.raises(SettingsError, match="--set engine=local"):
        tune_model(Context(project), "churn", 1, DAY)
