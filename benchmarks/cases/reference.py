"""Parquet to Parquet: 4 million rows of 50 features, three models of 200 trees of depth 6."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from pyspark.sql import DataFrame, SparkSession

import commands
import peers
from harness import Comparison, Measurement, assert_same_scores, measure_seconds
from workloads import get_reference_models, get_reference_table, get_table

ROW_COUNT = 4_000_000
ROUNDS_PER_PEER = 3
ON_SPARK = "nightscore score on Spark"
IN_THREADS = "nightscore score in local threads"
WITH_PERCENTILES = "nightscore score on Spark with percentiles of one model"
# The executor and the `percentiles` of each of our variants.
VARIANTS = {ON_SPARK: ("spark", []), IN_THREADS: ("local", []), WITH_PERCENTILES: ("spark", ["m0"])}

type Job = Callable[[Path, Path], object]  # input directory, output directory


class Peer(NamedTuple):
    name: str
    job: Job
    repeats: int = 1
    target: float | None = None


def create_dataframe_job(
    spark: SparkSession, transform: Callable[[DataFrame, Sequence[Path]], DataFrame]
) -> Job:
    def run_job(directory: Path, output: Path) -> None:
        scores = transform(spark.read.parquet(str(directory)), get_reference_models())
        scores.write.parquet(str(output))

    return run_job


def create_arrow_job(spark: SparkSession, load_predictor: object) -> Job:
    return lambda directory, output: peers.score_with_arrow_tasks(
        spark, directory, get_reference_models(), load_predictor, output
    )


def update_project(root: Path, executor: str, percentiles: Sequence[str]) -> None:
    settings = json.loads((root / "nightscore.yaml").read_text())
    settings["executor"] = executor
    settings["jobs"]["reference"]["percentiles"] = percentiles
    (root / "nightscore.yaml").write_text(json.dumps(settings))


def compare_with_peers(peer_list: Sequence[Peer]) -> Iterator[Comparison | Measurement]:
    """Time each of our variants and each peer, after checking that their scores agree."""
    models = get_reference_models()
    table = get_reference_table()
    warm_up = get_table("warm-up", 200_000, 2)
    times: dict[str, list[float]] = {name: [] for name in VARIANTS}
    peer_seconds = {}
    with TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        commands.create_project(root, models, {"reference": table})
        published = root / "scores/reference" / f"date={commands.DAY}"
        output = root / "output"

        def time_variant(name: str) -> float:
            executor, percentiles = VARIANTS[name]
            update_project(root, executor, percentiles)
            shutil.rmtree(published, ignore_errors=True)
            return measure_seconds(lambda: commands.score(root, "reference"))

        def time_peer(peer: Peer, directory: Path) -> float:
            shutil.rmtree(output, ignore_errors=True)
            return measure_seconds(lambda: peer.job(directory, output))

        for name in VARIANTS:
            time_variant(name)
        # A peer's long run averages the machine's noise. Ours are short, so they are spread out.
        for peer in peer_list:
            time_peer(peer, warm_up)
            peer_seconds[peer] = min(time_peer(peer, table) for _ in range(peer.repeats))
            for round_index in range(ROUNDS_PER_PEER):
                for name in VARIANTS:
                    times[name].append(time_variant(name))
                    if round_index == ROUNDS_PER_PEER - 1:
                        assert_same_scores(published, output, [path.stem for path in models])
    seconds = {name: median(values) for name, values in times.items()}
    for name in (ON_SPARK, IN_THREADS):
        yield Measurement(name, ROW_COUNT / seconds[name] / 1e6, "million rows/s")
        for peer in peer_list:
            yield Comparison(name, seconds[name], peer.name, peer_seconds[peer], peer.target)
    increase = 100 * (seconds[WITH_PERCENTILES] / seconds[ON_SPARK] - 1)
    yield Measurement("time added by percentiles of one model (target: at most 15)", increase, "%")


def run() -> Iterator[Comparison | Measurement]:
    spark = commands.start_spark()
    udf_job = create_dataframe_job(spark, peers.score_with_spark_udf)
    peer_list = [
        Peer("mlflow.pyfunc.spark_udf", udf_job, target=50),
        Peer("Arrow tasks, inplace_predict", create_arrow_job(spark, peers.load_inplace_predictor)),
    ]
    if peers.has_onedal():
        onedal_job = create_arrow_job(spark, peers.load_onedal_predictor)
        peer_list.append(Peer("Arrow tasks, oneDAL", onedal_job, repeats=2, target=10))
    yield from compare_with_peers(peer_list)
