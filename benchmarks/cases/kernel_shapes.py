"""`model.predict` on one thread, for leaf-wise, multiclass, large and categorical models."""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import xgboost

from cases._kernel import ROW_COUNT, compare_with_peers
from harness import Comparison
from workloads import (
    generate_features,
    generate_margins,
    get_booster_file,
    get_cached_path,
    to_matrix,
)

LEVEL_COUNTS = [10, 50, 200, 1000, 5000]


def get_model_file(name: str, table: pa.Table, labels: np.ndarray) -> Path:
    def train(path: Path) -> None:
        frame = table.to_pandas(strings_to_categorical=True)
        data = xgboost.QuantileDMatrix(frame, labels, enable_categorical=True)
        params = {"objective": "binary:logistic", "max_depth": 6, "eta": 0.1}
        xgboost.train(params, data, 200).save_model(path)

    return get_cached_path(f"models/{name}.json", train)


def get_text_workload() -> tuple[Path, pa.Table]:
    """Return a model and a table with ten text columns and ten numeric ones."""
    rng = np.random.default_rng(0)
    table = generate_features(3 * ROW_COUNT, 0, 10)
    margins = generate_margins(to_matrix(table), 0)
    for index, level_count in enumerate(2 * LEVEL_COUNTS):
        codes = rng.integers(level_count, size=len(table))
        margins += rng.normal(scale=0.5, size=level_count)[codes]
        levels = pa.array([f"level-{code}" for code in range(level_count)])
        table = table.append_column(f"text{index}", levels.take(codes))
    path = get_model_file("categorical", table[ROW_COUNT:], margins[ROW_COUNT:] > 0)
    return path, table[:ROW_COUNT]


def get_flights_workload() -> tuple[Path, pa.Table]:
    sys.path.append(str(Path(__file__).parents[2] / "demo"))
    from flights import OUTCOMES, build_flights_table

    frame = build_flights_table().dropna(subset="late").sample(frac=1, random_state=0)
    table = pa.table(frame.drop(columns=["date", "flight_id", *OUTCOMES]).reset_index(drop=True))
    # XGBoost rejects an unseen level, so the scored rows are among the training rows.
    return get_model_file("flights", table, frame.late.to_numpy(bool)), table[:ROW_COUNT]


def run() -> Iterator[Comparison]:
    table = generate_features(ROW_COUNT, seed=77)
    leaf_wise = {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 127}
    workloads = {
        "loss-guided, 127 leaves": lambda: (get_booster_file("leaves", **leaf_wise), table),
        "10 classes": lambda: (
            get_booster_file("classes", classes=10, rounds=50, row_count=ROW_COUNT),
            table,
        ),
        "2,000 trees": lambda: (get_booster_file("long", rounds=2000, row_count=ROW_COUNT), table),
        "text, 10 to 5,000 levels": get_text_workload,
        "flights": get_flights_workload,
    }
    for name, get_workload in workloads.items():
        yield from compare_with_peers(name, *get_workload(), inplace_target=2, onedal_target=2)
