"""Catalog tables: their manifests, and Iceberg, Delta and Hive with their own jars."""

import random
import subprocess
import sys
from datetime import timedelta

import pytest

from nightscore.errors import DataError
from nightscore.tables.sinks.catalog import CatalogSink, _encode_manifest
from support import DAY, REPOSITORY, get_clean_environment
from table_formats import create_iceberg_interpreter


@pytest.fixture
def create_sink(spark, tmp_path):
    """A function that creates a table with the given manifest property for each day."""

    def create_table(texts_by_day):
        properties = ", ".join(
            f"'nightscore.day.{day}' = '{text}'" for day, text in texts_by_day.items()
        )
        definition = f"(id INT) USING parquet LOCATION '{tmp_path}' TBLPROPERTIES ({properties})"
        spark.sql(f"CREATE TABLE days {definition}")
        return CatalogSink("days", "parquet", tmp_path, lambda: spark)

    yield create_table
    spark.sql("DROP TABLE IF EXISTS days")


def test_spark_does_not_redact_encoded_manifests(create_sink):
    rng = random.Random(0)
    manifests = {
        DAY - timedelta(offset): {"nightscore_manifest": 1, "url_token": rng.randbytes(2000).hex()}
        for offset in range(100)
    }
    sink = create_sink({day: _encode_manifest(manifest) for day, manifest in manifests.items()})
    assert sink.read_manifests(list(manifests)) == manifests


def test_redacted_manifest_error_names_setting(create_sink):
    with pytest.raises(DataError, match=r"redacted.*spark\.redaction\.regex"):
        create_sink({DAY: "a secret"}).read_manifest(DAY)


def test_manifest_of_first_release_is_decoded(create_sink):
    stored = "789cab56cacb4ccf28294ece2f4a8dcf4dcccb4c4b2d2e51b25230ac0500898b09b4"
    assert create_sink({DAY: stored}).read_manifest(DAY) == {"nightscore_manifest": 1}


def run_script(python, script_name, directory, environment):
    result = subprocess.run(
        [python, REPOSITORY / "tests/storage" / script_name],
        cwd=directory,
        env=environment,
        capture_output=True,
        text=True,
    )
    lines = [line for line in result.stderr.splitlines() if not line.startswith("\tat ")]
    assert result.returncode == 0, "\n".join(lines)[-5000:]


@pytest.mark.integration
def test_delta_and_hive_tables_take_file_route(tmp_path):
    environment = get_clean_environment() | {"PYTHONPATH": str(REPOSITORY / "tests")}
    run_script(sys.executable, "with_delta.py", tmp_path, environment)


@pytest.mark.integration
def test_iceberg_as_input_and_output(tmp_path):
    python, environment = create_iceberg_interpreter(tmp_path / "environment")
    run_script(python, "with_iceberg.py", tmp_path, environment)
