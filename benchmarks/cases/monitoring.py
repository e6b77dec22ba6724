"""What a shadow model and `duplicate_keys` cost on Spark, and `top` against Spark's own sort."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

import commands
from harness import Comparison, Measurement, assert_close, measure_seconds
from workloads import get_reference_models, get_reference_table

TOP_ROW_COUNT = 100_000
ROUND_COUNT = 5
JOBS = ("shadow", "unique", "plain")


def run() -> Iterator[Comparison | Measurement]:
    *champions, challenger = get_reference_models(4)
    spark = commands.start_spark()
    with TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        commands.create_project(root, champions, dict.fromkeys(JOBS, get_reference_table()))
        commands.run_command("--project", root, "import", "m0", challenger)
        settings = json.loads((root / "nightscore.yaml").read_text())
        settings["jobs"]["shadow"]["shadow"] = ["m0"]
        settings["jobs"]["unique"]["checks"] = {"duplicate_keys": "block"}
        (root / "nightscore.yaml").write_text(json.dumps(settings))

        # The jobs alternate, so that a slow period of the machine affects all of them alike.
        functions = [partial(commands.score, root, job) for job in JOBS]
        times = [[*map(measure_seconds, functions)] for _ in range(ROUND_COUNT)]
        seconds = dict(zip(JOBS, np.median(times, axis=0).tolist(), strict=True))
        yield Comparison("score with a shadow", seconds["shadow"], "without", seconds["plain"])
        yield Comparison(
            "score with duplicate_keys", seconds["unique"], "without", seconds["plain"]
        )
        yield from _measure_top(spark, root)


def _measure_top(spark: SparkSession, root: Path) -> Iterator[Comparison | Measurement]:
    output_path = root / "top.parquet"
    run_top = partial(
        commands.run_command, "--project", root, "top", "m0", "--job=plain", f"--out={output_path}"
    )

    def sort_in_spark() -> None:
        rows = spark.read.parquet(str(root / f"scores/plain/date={commands.DAY}"))
        top_rows = rows.select("key", "m0").orderBy(rows.m0.desc(), rows.key).limit(TOP_ROW_COUNT)
        top_rows.write.mode("overwrite").parquet(str(root / "sorted"))

    seconds = measure_seconds(partial(run_top, f"--n={TOP_ROW_COUNT}"), 3)
    peer_seconds = measure_seconds(sort_in_spark, 3)
    assert_close(pq.read_table(output_path)["key"], pq.read_table(root / "sorted")["key"], 0)
    yield Comparison("top", seconds, "Spark's orderBy and limit", peer_seconds)
    seconds = measure_seconds(partial(run_top, "--n=10000", "--reasons=3"))
    yield Measurement("top 10,000 with reasons", seconds, "s")
