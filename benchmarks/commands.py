"""nightscore's commands as users call them, in a Spark session that the peers share."""

import io
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from datetime import date
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from nightscore.cli import app
from nightscore.config.job import SparkSettings
from nightscore.execution.spark.session import get_spark
from workloads import TRAINING_ROW_COUNT, generate_features, get_cached_path

DAY = date(2024, 1, 1)


def start_spark(master: str = "local[*]", conf: Mapping[str, str] | None = None) -> SparkSession:
    """Large Arrow batches and Unix sockets, our defaults, are also the peers' best settings."""
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    )
    return get_spark(
        SparkSettings(master=master, conf={"spark.driver.memory": "4g", **(conf or {})})
    )


def run_command(*arguments: object) -> None:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        app([str(argument) for argument in arguments], standalone_mode=False)


def predict(models: Sequence[Path], table: Path, output: Path) -> None:
    options = [part for path in models for part in ("--model", path)]
    run_command("predict", *options, "--input", table, "--key", "key", "--output", output)


def create_project(
    root: Path,
    models: Sequence[Path],
    tables: Mapping[str, object],
    outputs: Mapping[str, object] | None = None,
) -> None:
    """A project with the models as champions, each with a baseline, and a job for each table."""
    names = [path.stem for path in models]
    jobs = {
        job: {
            "input": table if isinstance(table, dict) else str(table),
            "keys": ["key"],
            "models": names,
            "output": (outputs or {}).get(job, f"scores/{job}"),
        }
        for job, table in tables.items()
    }
    (root / "nightscore.yaml").write_text(json.dumps({"jobs": jobs}))
    for seed, path in enumerate(models):
        sample = get_cached_path(f"tables/sample-{seed}.parquet", partial(_write_sample, seed))
        run_command("--project", root, "import", path.stem, path, "--sample", sample)
        run_command("--project", root, "promote", path.stem, "--date", DAY, "--force")


def _write_sample(seed: int, path: Path) -> None:
    """Each model has its own rows, and so its own bins."""
    pq.write_table(generate_features(TRAINING_ROW_COUNT, 1000 + seed), path)


def score(root: Path, job: str) -> Path:
    run_command("--project", root, "score", job, "--date", DAY)
    return root / "scores" / job / f"date={DAY}"
