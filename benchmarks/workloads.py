"""Generated tables and models for the benchmarks. They are cached outside the project."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xgboost

from harness import CACHE_DIRECTORY

TRAINING_ROW_COUNT = 300_000


def generate_features(row_count: int, seed: int, column_count: int = 50) -> pa.Table:
    """Float32 columns of five distributions in rotation. Every third column is 10% null."""
    rng = np.random.default_rng(seed)
    distributions = [
        lambda: rng.normal(size=row_count),
        lambda: rng.lognormal(3, 1, row_count).round(2),
        lambda: rng.poisson(4, row_count),
        lambda: rng.integers(0, 12, row_count),
        lambda: rng.random(row_count).round(3),
    ]
    return pa.table(
        {
            f"f{index}": pa.array(
                distributions[index % 5]().astype(np.float32),
                mask=rng.random(row_count) < 0.1 if index % 3 == 0 else None,
            )
            for index in range(column_count)
        }
    )


def to_matrix(table: pa.Table | pa.RecordBatch) -> np.ndarray:
    """Row-major float32 with NaN for null, by Arrow's own conversion: the peers' fastest way."""
    batch = table.combine_chunks().to_batches()[0] if isinstance(table, pa.Table) else table
    if pa.types.is_decimal(batch.schema.types[0]):
        batch = batch.cast(pa.schema([(name, pa.float64()) for name in batch.schema.names]))
    return np.asarray(batch.to_tensor(null_to_nan=True), np.float32)


def generate_margins(matrix: np.ndarray, seed: int) -> np.ndarray:
    """Noisy log-odds that depend on every column, and on pairs of them."""
    rng = np.random.default_rng(seed)
    scaled = np.nan_to_num((matrix - np.nanmean(matrix, 0)) / np.nanstd(matrix, 0)).clip(-3, 3)
    column_count = matrix.shape[1]
    total = scaled @ rng.normal(size=column_count)
    for first, second in rng.integers(0, column_count, (column_count // 2, 2)):
        total += rng.normal() * scaled[:, first] * scaled[:, second]
    return 2 * total / total.std() + rng.logistic(size=len(matrix))


def get_cached_path(name: str, create: Callable[[Path], object]) -> Path:
    path = CACHE_DIRECTORY / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_name(f"partial-{path.name}")
        create(temporary_path)
        temporary_path.rename(path)
    return path


def get_booster_file(
    name: str,
    seed: int = 0,
    *,
    rounds: int = 200,
    column_count: int = 50,
    row_count: int = TRAINING_ROW_COUNT,
    classes: int = 2,
    **params: Any,
) -> Path:
    def train(path: Path) -> None:
        # Each model sees its own rows, so that models do not share their thresholds.
        table = generate_features(row_count, 1000 + seed, column_count)
        matrix = to_matrix(table)
        settings = {"objective": "binary:logistic", "max_depth": 6, "eta": 0.1} | params
        if classes == 2:
            labels = generate_margins(matrix, seed) > 0
        else:
            labels = np.argmax([generate_margins(matrix, seed + k) for k in range(classes)], axis=0)
            settings |= {"objective": "multi:softprob", "num_class": classes}
        data = xgboost.QuantileDMatrix(
            matrix, labels, feature_names=table.column_names, max_bin=params.get("max_bin")
        )
        xgboost.train(settings, data, rounds).save_model(path)

    return get_cached_path(f"models/{name}.json", train)


def get_reference_models(count: int = 3) -> list[Path]:
    return [get_booster_file(f"m{seed}", seed) for seed in range(count)]


def get_table(
    name: str,
    row_count: int,
    file_count: int,
    reshape: Callable[[pa.Table], pa.Table] = lambda table: table,
    **options: bool,
) -> Path:
    """Parquet files, by default with PyArrow's settings: an int64 `key` and 50 features."""

    def write(directory: Path) -> None:
        directory.mkdir(exist_ok=True)
        per_file = row_count // file_count
        for part in range(file_count):
            keys = pa.array(np.arange(part * per_file, (part + 1) * per_file))
            table = reshape(generate_features(per_file, part)).add_column(0, "key", keys)
            pq.write_table(table, directory / f"part-{part:05}.parquet", **options)

    return get_cached_path(f"tables/{name}", write)


def get_reference_table() -> Path:
    return get_table("reference", 4_000_000, 8)
