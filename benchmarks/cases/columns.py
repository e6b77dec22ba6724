"""`predict` in local threads on very wide tables, and on text features."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import xgboost

import commands
from harness import Comparison, Measurement, assert_close, assert_same_scores, measure_seconds
from workloads import generate_features, get_booster_file, get_cached_path, to_matrix

WIDE_ROW_COUNT = 50_000
TEXT_ROW_COUNT = 2_000_000
LEVEL_COUNTS = [3, 5, 10, 20, 50, 100, 200, 500, 1000, 5000]


def write_halves(table: pa.Table, directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    table = table.add_column(0, "key", pa.array(np.arange(len(table))))
    pq.write_table(table[: len(table) // 2], directory / "a.parquet")
    pq.write_table(table[len(table) // 2 :], directory / "b.parquet")


def write_wide_table(column_count: int, directory: Path) -> None:
    write_halves(generate_features(WIDE_ROW_COUNT, 0, column_count), directory)


def generate_texts(row_count: int, seed: int) -> pa.Table:
    rng = np.random.default_rng(seed)
    columns = {}
    for level_count in LEVEL_COUNTS:
        levels = pa.array([f"level-{index:04}" for index in range(level_count)])
        columns[f"t{level_count}"] = levels.take(rng.integers(level_count, size=row_count))
    return pa.table(columns)


def train_text_model(path: Path) -> None:
    frame = generate_texts(100_000, 1).to_pandas().astype("category")
    labels = sum(frame[name].cat.codes % 2 for name in frame) > len(LEVEL_COUNTS) / 2
    matrix = xgboost.DMatrix(frame, labels, enable_categorical=True)
    xgboost.train({"objective": "binary:logistic", "eta": 0.1}, matrix, 200).save_model(path)


def score_texts_with_xgboost(model: Path, table: Path, output: Path) -> None:
    names = [f"t{level_count}" for level_count in LEVEL_COUNTS]
    frame = pq.read_table(table, read_dictionary=names).to_pandas()
    scores = xgboost.Booster(model_file=model).inplace_predict(frame[names])
    pd.DataFrame({"key": frame.key, model.stem: scores}).to_parquet(output)


def run() -> Iterator[Comparison | Measurement]:
    with TemporaryDirectory() as temporary_directory:
        output = Path(temporary_directory, "nightscore")
        seconds = {}
        for count in (500, 5000):
            model = get_booster_file(
                f"columns-{count}", column_count=count, row_count=2000, max_bin=32
            )
            table = get_cached_path(f"tables/columns-{count}", partial(write_wide_table, count))
            seconds[count] = measure_seconds(partial(commands.predict, [model], table, output), 4)
            sample = pq.read_table(table / "a.parquet")[:1000].drop_columns("key")
            booster = xgboost.Booster(model_file=model)
            expected = booster.inplace_predict(to_matrix(sample), validate_features=False)
            scores = pq.read_table(output).sort_by("key")[model.stem]
            assert_close(scores[:1000].to_numpy(), expected)
            yield Measurement(f"{count:,} features, {WIDE_ROW_COUNT:,} rows", seconds[count], "s")
        yield Measurement("time of 5,000 features over 500", seconds[5000] / seconds[500], "x")

        model = get_cached_path("models/texts.json", train_text_model)
        table = get_cached_path(
            "tables/texts", lambda path: write_halves(generate_texts(TEXT_ROW_COUNT, 0), path)
        )
        peer_output = Path(temporary_directory, "peer.parquet")
        text_seconds = measure_seconds(partial(commands.predict, [model], table, output), 3)
        peer_seconds = measure_seconds(partial(score_texts_with_xgboost, model, table, peer_output))
        assert_same_scores(output, peer_output, [model.stem])
        yield Comparison("ten text features", text_seconds, "pandas and XGBoost", peer_seconds)
