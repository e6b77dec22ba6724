"""The jars, Spark settings and interpreter that Delta and Iceberg need."""

import os
import sysconfig
import venv

from support import REPOSITORY, TEST_CACHE, get_clean_environment


def get_delta_conf():
    """Return the settings of a Spark session that has Delta."""
    jars = sorted(TEST_CACHE.glob("delta/*.jar"))
    assert jars, "Run .ci/install/storage.sh first."
    return {
        "spark.driver.extraClassPath": os.pathsep.join(map(str, jars)),
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.databricks.delta.snapshotPartitions": "1",
        "spark.sql.shuffle.partitions": "2",
    }


def get_iceberg_conf(warehouse):
    """Return the settings of a session with the Iceberg catalog `lake`, stored in `warehouse`."""
    return {
        "spark.jars": str(next(TEST_CACHE.glob("iceberg/*.jar"))),
        "spark.sql.catalog.lake": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.lake.type": "hadoop",
        "spark.sql.catalog.lake.warehouse": str(warehouse),
        "spark.sql.shuffle.partitions": "2",
    }


def create_iceberg_interpreter(directory):
    """Create an interpreter in `directory`. Returns it, and the environment for Iceberg's Spark."""
    spark_packages = TEST_CACHE / "iceberg/site-packages"
    assert spark_packages.exists(), "Run .ci/install/storage.sh first."
    # An empty environment, because a Java that setup put into ours would override JAVA_HOME.
    venv.create(directory, symlinks=True)
    our_packages = [REPOSITORY / "pipeline", REPOSITORY / "tests", sysconfig.get_path("purelib")]
    environment = get_clean_environment() | {
        "PYTHONPATH": os.pathsep.join(map(str, [spark_packages, *our_packages])),
        "JAVA_HOME": str(TEST_CACHE / "iceberg/lib/jvm"),
        "SPARK_HOME": str(spark_packages / "pyspark"),
    }
    return directory / "bin/python", environment
