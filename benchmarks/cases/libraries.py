"""LightGBM and scikit-learn models of 300 trees: on one thread, and from Parquet to Parquet."""

import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lightgbm
import numpy as np
from pyspark.sql import SparkSession
from pyspark.sql import functions as sql
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from threadpoolctl import threadpool_limits

import commands
import nightscore
import peers
from cases._kernel import measure_in_turns
from harness import Comparison, assert_close, assert_same_scores, measure_seconds
from workloads import (
    generate_features,
    generate_margins,
    get_booster_file,
    get_cached_path,
    get_table,
    to_matrix,
)

TREE_COUNT = 300
LEAF_COUNTS = (31, 255)
TRAINING_ROW_COUNT = 30_000
PREDICT_ROW_COUNT = 30_000
SCAN_ROW_COUNT = 2_000_000
WARM_UP_ROW_COUNT = 20_000
LLEAVES_SCRIPT = Path(__file__).with_name("_lleaves_peer.py")

type Peer = tuple[str, Callable[[np.ndarray], np.ndarray], float, float]  # ..., tolerance, target


@cache
def generate_training_rows(seed: int) -> tuple[Any, np.ndarray]:
    table = generate_features(TRAINING_ROW_COUNT, 1000 + seed)
    return table.to_pandas(), generate_margins(to_matrix(table), seed) > 0


def get_lightgbm_file(leaf_count: int, seed: int = 0) -> Path:
    def train(path: Path) -> None:
        params = {"objective": "binary", "num_leaves": leaf_count, "verbose": -1}
        dataset = lightgbm.Dataset(*generate_training_rows(seed))
        lightgbm.train(params, dataset, TREE_COUNT).save_model(path)

    return get_cached_path(f"models/lightgbm{leaf_count}_{seed}.txt", train)


def fit_on_matrix(estimator: Any) -> tuple[Any, nightscore.Model]:
    frame, labels = generate_training_rows(0)
    estimator.fit(frame.to_numpy(), labels)
    return estimator, nightscore.load(estimator, features=frame.columns)


def compare_on_one_thread(
    work: str, model: nightscore.Model, peer_list: Sequence[Peer]
) -> Iterator[Comparison]:
    """Each peer gets a row-major matrix, whose creation is not timed."""
    table = generate_features(PREDICT_ROW_COUNT, seed=77)
    matrix = to_matrix(table)
    predict = partial(model.predict, table, threads=1)
    with threadpool_limits(1):
        for _, function, tolerance, _ in peer_list:
            assert_close(predict(), function(matrix), tolerance)
        functions = [partial(function, matrix) for _, function, _, _ in peer_list]
        seconds, *peer_times = measure_in_turns([predict, *functions])
    for (name, _, _, target), peer_seconds in zip(peer_list, peer_times, strict=True):
        yield Comparison(work, seconds, name, peer_seconds, target)


def select_positive(predict_proba: Callable[[np.ndarray], np.ndarray]) -> Any:
    return lambda matrix: predict_proba(matrix)[:, 1]


def compare_lightgbm(leaf_count: int) -> Iterator[Comparison]:
    path = get_lightgbm_file(leaf_count)
    booster = lightgbm.Booster(model_file=path)
    peer_list: list[Peer] = [("LightGBM", partial(booster.predict, num_threads=1), 1e-12, 20)]
    if peers.has_onedal():
        import daal4py

        daal4py.daalinit(1)
        predict = select_positive(daal4py.mb.convert_model(booster).predict_proba)
        # oneDAL rounds thresholds to float32, so a few rows take another branch.
        peer_list.append(("oneDAL", predict, 0.2, 4))
    work = f"LightGBM, {leaf_count} leaves"
    yield from compare_on_one_thread(work, nightscore.load(path), peer_list)
    if leaf_count == LEAF_COUNTS[0]:  # lleaves compiles the larger model for over five minutes
        yield from compare_with_lleaves(work, path)


def compare_with_lleaves(work: str, path: Path) -> Iterator[Comparison]:
    """Yield nothing on a machine that has no Python for lleaves."""
    uv = Path(sys.executable).with_name("uv")
    find_python = [uv, "python", "find", "--script", LLEAVES_SCRIPT]
    if subprocess.run(find_python, capture_output=True).returncode:
        return
    table = generate_features(PREDICT_ROW_COUNT, seed=77)
    predict = partial(nightscore.load(path).predict, table, threads=1)
    with TemporaryDirectory() as directory:
        matrix_path = Path(directory, "matrix.npy")
        scores_path = Path(directory, "scores.npy")
        np.save(matrix_path, to_matrix(table))
        command = [uv, "run", "--script", LLEAVES_SCRIPT, path, matrix_path, scores_path]
        peer_seconds = float(subprocess.check_output(command))
        assert_close(predict(), np.load(scores_path), 1e-9)
    yield Comparison(work, *measure_in_turns([predict]), "lleaves", peer_seconds, 4)


def compare_scikit_learn(directory: Path) -> Iterator[Comparison]:
    """Also saves the smaller boosting model in `directory`, as histogram.json."""
    for leaf_count in LEAF_COUNTS:
        estimator, model = fit_on_matrix(
            HistGradientBoostingClassifier(
                max_iter=TREE_COUNT, max_leaf_nodes=leaf_count, early_stopping=False
            )
        )
        if leaf_count == LEAF_COUNTS[0]:
            model.save(directory / "histogram.json")
        peer = ("scikit-learn", select_positive(estimator.predict_proba), 1e-9, 15)
        yield from compare_on_one_thread(f"histogram boosting, {leaf_count} leaves", model, [peer])
    estimator, model = fit_on_matrix(RandomForestClassifier(n_jobs=-1, random_state=0))
    peer = ("scikit-learn", select_positive(estimator.set_params(n_jobs=1).predict_proba), 1e-9, 3)
    yield from compare_on_one_thread("default random forest", model, [peer])


def score_with_spark_udf(
    spark: SparkSession, paths: Sequence[Path], table: Path, output: Path
) -> None:
    import mlflow

    def save_pyfunc(path: Path, directory: Path) -> None:
        mlflow.lightgbm.save_model(
            lightgbm.Booster(model_file=path), directory, pip_requirements=[]
        )

    frame = spark.read.parquet(str(table))
    columns = []
    for path in paths:
        directory = get_cached_path(f"pyfunc/{path.stem}", partial(save_pyfunc, path))
        udf = mlflow.pyfunc.spark_udf(spark, str(directory), "double", "local")
        columns.append(udf(sql.struct(*frame.columns[1:])).alias(path.stem))
    frame.select("key", *columns).write.mode("overwrite").parquet(str(output))


def compare_scans(directory: Path) -> Iterator[Comparison]:
    spark = commands.start_spark()
    table = get_table(f"libraries-{SCAN_ROW_COUNT}", SCAN_ROW_COUNT, 4)
    warm_up_table = get_table(f"libraries-{WARM_UP_ROW_COUNT}", WARM_UP_ROW_COUNT, 2)
    output = directory / "scores"
    peer_output = directory / "peer"

    def measure_scan(paths: Sequence[Path]) -> float:
        return measure_seconds(lambda: commands.predict(paths, table, output), repeats=3)

    for leaf_count in LEAF_COUNTS:
        paths = [get_lightgbm_file(leaf_count, seed) for seed in range(3)]
        score_with_spark_udf(spark, paths, warm_up_table, peer_output)
        peer_job = partial(score_with_spark_udf, spark, paths, table, peer_output)
        peer_seconds = measure_seconds(peer_job)
        seconds = measure_scan(paths)
        assert_same_scores(output, peer_output, [path.stem for path in paths], 1e-12)
        work = f"three LightGBM models of {leaf_count} leaves on Spark"
        yield Comparison(work, seconds, "mlflow.pyfunc.spark_udf", peer_seconds, 40)

    booster_path = get_booster_file(
        f"libraries-{TRAINING_ROW_COUNT}",
        rounds=TREE_COUNT,
        row_count=TRAINING_ROW_COUNT,
        max_depth=5,
    )
    paths = [booster_path, get_lightgbm_file(LEAF_COUNTS[0]), directory / "histogram.json"]
    separate_seconds = sum(measure_scan([path]) for path in paths)
    work = "XGBoost, LightGBM and scikit-learn in one scan"
    yield Comparison(work, measure_scan(paths), "three scans", separate_seconds, 1)


def run() -> Iterator[Comparison]:
    for leaf_count in LEAF_COUNTS:
        yield from compare_lightgbm(leaf_count)
    with TemporaryDirectory() as directory:
        yield from compare_scikit_learn(Path(directory))
        yield from compare_scans(Path(directory))
