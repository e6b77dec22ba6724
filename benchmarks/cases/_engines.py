"""Labeled tables for the engines' cases, and training from files to a fitted model."""

from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nightscore.config.locations import Location
from nightscore.config.training import TrainingSettings
from nightscore.dataset.days import InputTable
from nightscore.model.vectors import SparseRows
from nightscore.training.distributed.fit import fit_distributed
from nightscore.training.fit import TrainingResult, fit_and_evaluate
from nightscore.training.preparation import load_problem, open_training_dataset
from workloads import generate_features, generate_margins, get_cached_path, to_matrix

_FILE_COUNT = 8


def get_dense_table(row_count: int, classes: int = 2) -> Path:
    """The reference features, with 0 for null since Spark ML takes none, a key and a label."""

    def write(directory: Path) -> None:
        directory.mkdir(exist_ok=True)
        for part in range(_FILE_COUNT):
            table = generate_features(count := row_count // _FILE_COUNT, part)
            matrix = to_matrix(table)
            signals = [
                generate_margins(matrix, seed) for seed in range(1 if classes == 2 else classes)
            ]
            label = signals[0] > 0 if classes == 2 else np.argmax(signals, axis=0)
            columns = {name: table[name].fill_null(0) for name in table.column_names}
            columns |= {"key": np.arange(count) + part * count, "label": label.astype(np.int32)}
            pq.write_table(pa.table(columns), directory / f"part-{part}.parquet")

    return get_cached_path(f"tables/labelled-{row_count}-{classes}", write)


def get_sparse_table(row_count: int, size: int = 1_000_000, per_row: int = 30) -> Path:
    """Spark ML vectors of ones. A few positions are common and most are rare, as words are."""

    def write(directory: Path) -> None:
        directory.mkdir(exist_ok=True)
        rng, count = np.random.default_rng(0), row_count // _FILE_COUNT
        effects = rng.normal(size=size) * 0.4
        for part in range(_FILE_COUNT):
            # Each of a row's positions is in a range of its own, so they are distinct and sorted.
            band = size // per_row
            indices = (band * rng.random((count, per_row)) ** 4).astype(int)
            indices += band * np.arange(per_row)
            label = effects[indices].sum(axis=1) + rng.logistic(size=count) > 0
            rows = SparseRows.from_arrays(
                np.arange(count + 1) * per_row, indices.ravel(), np.ones(indices.size)
            )
            table = pa.table({"features": rows.to_arrow(size), "label": label.astype(np.int32)})
            pq.write_table(table, directory / f"part-{part}.parquet")

    return get_cached_path(f"tables/sparse-{row_count}", write)


def train_model(table: Path, **overrides: Any) -> TrainingResult:
    defaults = {"algorithm": "logistic_regression", "label": "label", "holdout": 0}
    settings = TrainingSettings.model_validate(defaults | {"data": str(table)} | overrides)
    dataset = open_training_dataset(
        InputTable(Location(settings.data, table), settings.read), settings, date.today()
    )
    if settings.engine == "local":
        return fit_and_evaluate(load_problem(dataset, settings, ["key"]))
    return fit_distributed(dataset, settings, ["key"])
