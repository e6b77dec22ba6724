"""Whole commands in new processes. The kernel cache is warm unless stated."""

import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import Measurement, measure_command
from workloads import get_reference_models, get_reference_table, get_table

BARE_SPARK = "from pyspark.sql import SparkSession; spark = SparkSession.builder.getOrCreate()"
COMMAND = Path(sys.executable).with_name("nightscore")
EXECUTORS = {"local": "in local threads", "spark": "on Spark"}


def run() -> Iterator[Measurement]:
    help_seconds = measure_command(COMMAND, "--help")
    yield Measurement("nightscore --help (target: under 0.4 s)", help_seconds, "s")
    yield Measurement("a bare Spark start", measure_command(sys.executable, "-c", BARE_SPARK), "s")
    tables = {"1,000": get_table("tiny", 1000, 1), "4 million": get_reference_table()}
    with TemporaryDirectory() as temporary_directory:
        predict = [COMMAND, "predict", "--key=key", f"--output={temporary_directory}/out"]
        predict += [f"--model={path}" for path in get_reference_models()]
        for executor, description in EXECUTORS.items():
            for size, table in tables.items():
                seconds = measure_command(*predict, f"--input={table}", f"--executor={executor}")
                yield Measurement(f"predict on {size} rows {description}", seconds, "s")
        empty_cache = f"NUMBA_CACHE_DIR={temporary_directory}/kernels"
        small_input = f"--input={tables['1,000']}"
        seconds = measure_command("env", empty_cache, *predict, small_input, repeats=1)
        yield Measurement("predict on 1,000 rows with an empty kernel cache", seconds, "s")
