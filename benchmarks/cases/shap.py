"""SHAP values: `model.explain` on one thread, and three reasons for each row of a Spark job."""

import shutil
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import lightgbm
import numpy as np
import pyarrow.parquet as pq
import xgboost

import commands
import nightscore
import peers
from cases._kernel import measure_in_turns
from harness import Comparison, assert_close, measure_seconds
from workloads import (
    TRAINING_ROW_COUNT,
    generate_features,
    generate_margins,
    get_booster_file,
    get_cached_path,
    get_reference_table,
    get_table,
    to_matrix,
)

_ROW_COUNT = 20_000
_PEER_ROW_COUNT = 100  # the libraries' time per row does not fall with more rows
_WOODELF_ROW_COUNT = 500_000  # its time per row does fall
_JOB_ROW_COUNT = 4_000_000
_PEER_JOB_ROW_COUNT = 40_000
_TOLERANCE = 1e-5


def run() -> Iterator[Comparison]:
    path = get_booster_file("m0")
    yield _compare_with_library("depth 6", path, _ROW_COUNT, 100)
    yield _compare_with_library("depth 10", get_booster_file("depth10", max_depth=10), 4096, 25)
    lightgbm_path = get_cached_path("models/shap-lightgbm.txt", _train_lightgbm)
    yield _compare_with_library("LightGBM, 255 leaves", lightgbm_path, 4096, 25)
    yield _compare_with_library("1 row", path, 1, 1)
    yield _compare_with_library("100 rows", path, 100, 1)
    if find_spec("woodelf"):
        yield _compare_with_woodelf(path)
    yield _compare_jobs(path)


def _train_lightgbm(path: Path) -> None:
    table = generate_features(TRAINING_ROW_COUNT, 1000)
    matrix = to_matrix(table)
    labels = generate_margins(matrix, 0) > 0
    data = lightgbm.Dataset(matrix, labels, feature_name=table.column_names)
    params = {"objective": "binary", "num_leaves": 255, "verbose": -1}
    lightgbm.train(params, data, 200).save_model(path)


def _compare_with_library(work: str, path: Path, row_count: int, target: float) -> Comparison:
    """The peer explains the first rows only, and its time is scaled to `row_count`."""
    matrix = to_matrix(generate_features(row_count, seed=77))
    peer_rows = matrix[:_PEER_ROW_COUNT]
    if path.suffix == ".txt":
        name = "pred_contrib"
        predict = lightgbm.Booster(model_file=path).predict
        call_peer = partial(predict, peer_rows, pred_contrib=True, num_threads=1)
    else:
        name = "pred_contribs"
        booster = xgboost.Booster({"nthread": 1}, model_file=path)

        def call_peer() -> np.ndarray:
            data = xgboost.DMatrix(peer_rows, nthread=1)
            return booster.predict(data, pred_contribs=True, validate_features=False)

    explain = partial(nightscore.load(path).explain, matrix, threads=1)
    _assert_same_values(explain()[:_PEER_ROW_COUNT], call_peer())
    seconds, peer_seconds = measure_in_turns([explain, call_peer])
    return Comparison(work, seconds, name, peer_seconds * row_count / len(peer_rows), target)


def _compare_with_woodelf(path: Path) -> Comparison:
    from woodelf import WoodelfExplainer

    frame = generate_features(_WOODELF_ROW_COUNT, seed=77).to_pandas()
    explain = partial(nightscore.load(path).explain, frame, threads=1)
    booster = xgboost.Booster(model_file=path)
    explainer = WoodelfExplainer(booster)
    results = []
    peer_seconds = measure_seconds(
        lambda: results.append(explainer.shap_values(frame, verbose=False))
    )
    seconds = measure_seconds(lambda: results.append(explain()))
    # Woodelf differs in a few rows, for which XGBoost is the reference.
    differs = np.abs(results[1][:, :-1] - results[0]).max(axis=1) > _TOLERANCE
    assert differs.mean() < 1e-3, f"{differs.sum():,} rows differ from Woodelf's"
    if differs.any():
        expected = booster.predict(xgboost.DMatrix(frame[differs]), pred_contribs=True)
        _assert_same_values(results[1][differs], expected)
    return Comparison(f"{len(frame):,} rows", seconds, "Woodelf", peer_seconds, 4)


def _compare_jobs(path: Path) -> Comparison:
    """Parquet to Parquet on Spark. The peer has fewer rows, and its time is scaled."""
    spark = commands.start_spark()
    peer_table = get_table("shap-peer", _PEER_JOB_ROW_COUNT, 2)
    with TemporaryDirectory() as directory:
        output, peer_output = Path(directory, "output"), Path(directory, "peer")

        def run_job(table: Path) -> None:
            options = ["--key=key", "--reasons=3", "--executor=spark", f"--output={output}"]
            commands.run_command("predict", f"--model={path}", f"--input={table}", *options)

        def run_peer_job(table: Path) -> None:
            shutil.rmtree(peer_output, ignore_errors=True)
            frame = peers.explain_with_xgboost_spark(spark.read.parquet(str(table)), path)
            frame.write.parquet(str(peer_output))

        run_peer_job(get_table("shap-warm-up", 200, 2))
        peer_seconds = measure_seconds(partial(run_peer_job, peer_table))
        run_job(peer_table)
        effects = pq.read_table(output).sort_by("key")[f"{path.stem}_reason_1_effect"]
        contributions = pq.read_table(peer_output).sort_by("key")["contributions"].to_pylist()
        expected = np.array(contributions)[:, :-1].max(axis=1).clip(min=0)
        assert_close(effects.fill_null(0).to_numpy(), expected, 10 * _TOLERANCE)
        seconds = measure_seconds(partial(run_job, get_reference_table()))
    peer_seconds *= _JOB_ROW_COUNT / _PEER_JOB_ROW_COUNT
    return Comparison("4 million rows, 3 reasons", seconds, "xgboost.spark", peer_seconds, 80)


def _assert_same_values(actual: np.ndarray, expected: np.ndarray) -> None:
    assert_close(actual, expected, _TOLERANCE * max(1, np.abs(expected.sum(axis=1)).max()))
