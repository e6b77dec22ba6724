"""The reference workload with Delta, Hive, Iceberg, S3 and a cluster.

Needs .ci/install/storage.sh.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow.parquet as pq
from deltalake import convert_to_deltalake
from pyarrow import fs

import commands
from harness import Comparison, Measurement, assert_same_scores, measure_seconds
from nightscore.config.job import SparkSettings
from nightscore.execution.spark.session import get_spark
from workloads import get_reference_models, get_reference_table

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from cluster import run_standalone_cluster
from s3_server import S3Server
from support import REPOSITORY, get_clean_environment
from table_formats import create_iceberg_interpreter

ROW_COUNT = 4_000_000
CATALOG_JOBS = {
    "deletion-vectors": "Delta with deletion vectors",
    "hive": "Hive catalog table",
    "iceberg": "Iceberg catalog table",
}


def compare_catalogs(root: Path, table: Path, score_columns: list[str]) -> Iterator[Comparison]:
    """Compare each table format with plain Parquet in the same Spark session."""
    interpreters = {
        "delta": (sys.executable, get_clean_environment()),
        "iceberg": create_iceberg_interpreter(root / "environment"),
    }
    for table_format, (python, environment) in interpreters.items():
        paths = [environment.get("PYTHONPATH"), REPOSITORY / "benchmarks", REPOSITORY / "tests"]
        environment["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
        # -P keeps the names of the cases from shadowing modules.
        command = [
            python,
            "-P",
            Path(__file__).with_name("_catalogs.py"),
            table_format,
            root,
            table,
        ]
        result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-5000:]
        seconds = json.loads((root / "seconds.json").read_text())
        parquet_seconds = seconds.pop("parquet")
        for job, job_seconds in seconds.items():
            assert_scores_match_parquet(root, job, score_columns)
            yield Comparison(CATALOG_JOBS[job], job_seconds, "Parquet", parquet_seconds, 0.75)


def assert_scores_match_parquet(root: Path, job: str, score_columns: list[str]) -> None:
    columns = ["key", *score_columns]
    actual = pq.read_table(root / "scores" / job, columns=columns).sort_by("key")
    expected = pq.read_table(root / "scores/parquet", columns=columns).sort_by("key")
    live_fraction = 0.99 if job == "deletion-vectors" else 1
    assert round(len(actual) / len(expected), 2) == live_fraction
    assert actual.equals(expected.take(actual["key"]))  # a key is its row's index


def run() -> Iterator[Comparison | Measurement]:
    table, models = get_reference_table(), get_reference_models()
    with TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        store = S3Server(root / "s3")
        os.environ.update(store.environment)
        (root / "delta").mkdir()
        fs.copy_files(str(table), str(root / "delta"))
        convert_to_deltalake(root / "delta")
        tables = {
            "parquet": table,
            "delta": root / "delta",
            "s3": "s3://lake/reference",
            "deletion-vectors": root / "deletion-vectors",
            "hive": {"table": "features", "date_column": None},
            "iceberg": {"table": "lake.db.features", "date_column": None},
        }
        outputs = {"delta": {"delta": "scores/delta"}, "s3": "s3://lake/scores"}
        commands.create_project(root, models, tables, outputs)
        yield from compare_catalogs(root, table, [model.stem for model in models])

        def measure_job(job: str) -> float:
            return measure_seconds(lambda: commands.score(root, job), 3)

        spark = commands.start_spark()
        published = commands.score(root, "parquet")
        assert_same_scores(published, commands.score(root, "delta"), [m.stem for m in models], 0)
        os.sync()
        yield Comparison(
            "Delta to Delta", measure_job("delta"), "Parquet", measure_job("parquet"), 1 / 1.15
        )
        with store.run():
            fs.copy_files(str(table), "lake/reference", destination_filesystem=store.filesystem)
            yield Measurement(
                "S3 to Delta on S3", ROW_COUNT / measure_job("s3") / 1e6, "million rows/s"
            )
        spark.stop()

        with run_standalone_cluster(root) as url:
            conf = {"spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false"}
            spark = get_spark(SparkSettings(master=url, conf=conf))
            commands.score(root, "parquet")
            yield Measurement(
                "two workers", ROW_COUNT / measure_job("parquet") / 1e6, "million rows/s"
            )
            spark.stop()
