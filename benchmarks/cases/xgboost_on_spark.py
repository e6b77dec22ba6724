"""XGBoost with `engine: spark` beside `engine: local`: the same cores, files and held-out rows."""

import time
from collections.abc import Iterator

import commands
from cases._engines import get_dense_table, train_model
from harness import Measurement

_SETTINGS = {
    "algorithm": "xgboost",
    "holdout": 0.2,
    "refit": False,
    "params": {"num_boost_round": 40, "eta": 0.3},
}


def run() -> Iterator[Measurement]:
    commands.start_spark()
    for engine in ("local", "spark"):  # so that neither pays for its imports
        train_model(
            get_dense_table(10_000), engine=engine, **_SETTINGS | {"params": {"num_boost_round": 1}}
        )
    for rows in (10_000, 100_000, 4_000_000):
        table = get_dense_table(rows)
        for engine in ("local", "spark"):
            start_time = time.perf_counter()
            auc = train_model(table, engine=engine, **_SETTINGS).evaluation.metrics["auc"]
            name = f"{rows:,} rows, {engine}, AUC {auc:.4f}"
            yield Measurement(name, time.perf_counter() - start_time, "s")
