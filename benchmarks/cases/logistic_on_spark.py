"""Logistic regression beside Spark ML's, files to fitted model, to an objective at least as low."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyspark.ml.classification import LogisticRegression
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import SparkSession

import commands
from cases._engines import get_dense_table, get_sparse_table, train_model
from harness import Comparison
from nightscore.conversion.parity.reference_loader import read_parquet

_SPARK_NAMES = {
    "reg_param": "regParam",
    "elastic_net_param": "elasticNetParam",
    "max_iter": "maxIter",
}


def _fit_with_spark_ml(spark: SparkSession, table: Path, params: dict[str, Any]) -> float:
    frame = read_parquet(spark, str(table)).drop("key")
    if "features" not in frame.columns:
        frame = VectorAssembler(inputCols=frame.columns[:-1], outputCol="features").transform(frame)
    estimator = LogisticRegression(**{_SPARK_NAMES[name]: value for name, value in params.items()})
    return estimator.fit(frame).summary.objectiveHistory[-1]


def run() -> Iterator[Comparison]:
    spark = commands.start_spark()
    lasso = {"reg_param": 0.005, "elastic_net_param": 1.0}
    problems = {
        "4 million rows by 50": (get_dense_table(4_000_000), "binary", {}, 3),
        "L1, 1 million by 50": (get_dense_table(1_000_000), "binary", lasso, 2),
        "ten classes, 1 million by 50": (get_dense_table(1_000_000, 10), "multiclass", {}, 2),
        "sparse, 1 million by 1 million": (
            get_sparse_table(1_000_000),
            "binary",
            {"reg_param": 0.1},
            2,
        ),
    }
    for warm_up in (get_dense_table(100_000), get_sparse_table(80_000, 30_000)):
        _fit_with_spark_ml(spark, warm_up, {"max_iter": 5})
        train_model(warm_up, engine="spark", params={"max_iter": 5})
    for name, (table, task, params, target) in problems.items():
        start_time = time.perf_counter()
        peer_objective = _fit_with_spark_ml(spark, table, params)
        peer_seconds = time.perf_counter() - start_time
        # The two stop by different rules, so ours is tightened until it gets at least as low.
        for tol in (1e-6, 1e-8, 1e-10):
            start_time = time.perf_counter()
            result = train_model(table, engine="spark", task=task, params=params | {"tol": tol})
            seconds, objectives = (
                time.perf_counter() - start_time,
                result.learning_curves["objective"],
            )
            if objectives[-1] <= peer_objective * (
                1 + 1e-11
            ):  # they add a million terms in different orders
                break
        else:
            raise AssertionError(
                f"{name}: the objective is {objectives[-1]}, and Spark ML's {peer_objective}"
            )
        steps = f"{len(objectives) - 1} {result.params['solver']} steps, tol {tol:g}"
        yield Comparison(f"{name} ({steps})", seconds, "Spark ML", peer_seconds, target)
