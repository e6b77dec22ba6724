"""Times the jobs of the `storage` case that need a table format's jars, in their own session.

The arguments are `delta` or `iceberg`, the project's directory, and the Parquet table. The times
go to `seconds.json` in that directory.
"""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

from deltalake import convert_to_deltalake
from pyspark.sql import SparkSession

import commands
from harness import CACHE_DIRECTORY, measure_seconds
from table_formats import get_delta_conf, get_iceberg_conf
from workloads import get_cached_path


def create_delta_and_hive_tables(table: Path, root: Path) -> list[str]:
    spark = commands.start_spark(
        conf=get_delta_conf() | {"spark.sql.catalogImplementation": "hive"}
    )
    directory = get_cached_path(
        f"tables/{table.name}-deletion-vectors", partial(write_deletion_vectors, spark, table)
    )
    (root / "deletion-vectors").symlink_to(directory)
    columns = spark.read.parquet(str(table)).schema.toDDL()
    spark.sql(f"CREATE EXTERNAL TABLE features ({columns}) STORED AS PARQUET LOCATION '{table}'")
    return ["deletion-vectors", "hive"]


def write_deletion_vectors(spark: SparkSession, table: Path, directory: Path) -> None:
    """Copy the files of `table`, and delete 1% of the rows, scattered through every file."""
    shutil.copytree(table, directory)
    convert_to_deltalake(directory)
    name = f"delta.`{directory}`"
    spark.sql(f"ALTER TABLE {name} SET TBLPROPERTIES ('delta.enableDeletionVectors' = 'true')")
    spark.sql(f"DELETE FROM {name} WHERE pmod(hash(key), 100) = 0")
    assert list(directory.rglob("deletion_vector_*.bin"))


def create_iceberg_table(table: Path, root: Path) -> list[str]:
    spark = commands.start_spark(
        conf=get_iceberg_conf(CACHE_DIRECTORY / f"tables/{table.name}-iceberg")
    )
    spark.sql(f"""
        CREATE TABLE IF NOT EXISTS lake.db.features USING iceberg
        TBLPROPERTIES ('write.parquet.compression-codec' = 'snappy')
        AS SELECT * FROM parquet.`{table}`
    """)
    return ["iceberg"]


def main(table_format: str, root: Path, table: Path) -> None:
    create_tables = (
        create_iceberg_table if table_format == "iceberg" else create_delta_and_hive_tables
    )
    seconds = {}
    for job in ["parquet", *create_tables(table, root)]:
        manifest = json.loads((commands.score(root, job) / "_manifest.json").read_text())
        assert manifest["route"] == "files", manifest["route_reason"]
        seconds[job] = measure_seconds(partial(commands.score, root, job), 3)
    (root / "seconds.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
