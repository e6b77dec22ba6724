"""A DataFrame takes the file route only if its plan selects nothing but columns and partitions.

with_delta.py and with_iceberg.py test the table formats that need their own jars.
"""

from datetime import timedelta

import pyarrow as pa
import pytest

import nightscore
from storage.plan_checks import assert_falls_back, assert_reads_files
from storage_fixtures import VERSIONS, assert_complete, create_project, read_day, score_version
from support import DAY, make_customers, write_parquet

ROWS = make_customers()
TABLE_QUERY = """
SELECT id, id * 0.5D AS `a.b c`, CAST(id AS DECIMAL(9, 2)) AS price, CAST(id AS STRING) AS code,
    DATE '2024-01-01' + CAST(id AS INT) AS since, TIMESTAMP_NTZ '2024-01-01 10:00:00' AS local_time,
    TIMESTAMP '2024-01-01 10:00:00' AS instant, array(id) AS ids,
    DATE '2024-03-09' + CAST(id % 2 AS INT) AS day, IF(id % 3 = 0, NULL, 'a b/é%20') AS shop,
    id % 2 = 0 AS is_even, CAST(id % 2 AS DECIMAL(3, 1)) AS tier, CAST(id % 2 AS INT) AS shard
FROM range(0, 12, 1, 1)
"""


@pytest.fixture(scope="module")
def table_directory(spark, tmp_path_factory):
    directory = tmp_path_factory.mktemp("planned") / "a b%41"
    writer = spark.sql(TABLE_QUERY).write.partitionBy("day", "shop", "is_even", "tier", "shard")
    writer.saveAsTable("planned", path=str(directory))
    spark.sql("ALTER TABLE planned ADD COLUMNS (added INT, defaulted INT DEFAULT 7)")
    yield directory
    spark.sql("DROP TABLE planned")


@pytest.mark.parametrize(
    "query",
    [
        "SELECT * EXCEPT (instant, ids, defaulted) FROM planned",
        "SELECT id, shop FROM planned WHERE day = '2024-03-10' AND shop IS NOT NULL",
        "SELECT id, code AS price, price AS code, shard FROM planned WHERE shard + 1 IN (1, 5)",
        "SELECT id, id AS copy FROM (SELECT *, rand() AS noise FROM planned) WHERE true",
    ],
)
def test_selection_of_columns_and_partitions_reads_files(spark, table_directory, query):
    assert_reads_files(spark.sql(query))


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        ("SELECT id FROM planned WHERE id > 3", "selects rows"),
        ("SELECT id FROM planned WHERE shard = 0 OR id = 1", "selects rows"),
        ("SELECT id FROM planned WHERE shard > rand()", "selects rows"),
        ("SELECT id FROM planned WHERE day = (SELECT max(day) FROM planned)", "subquery"),
        ("SELECT id + 1 AS id FROM planned", "an expression computes"),
        ("SELECT id, _metadata.row_index FROM planned", "compute"),
        ("SELECT id, defaulted FROM planned", "default value"),
        ("SELECT id, instant FROM planned", "timestamp with a time zone"),
        ("SELECT id, ids FROM planned", "has the type list"),
        ("SELECT shard FROM planned", "only partition columns"),
        ("SELECT id FROM planned WHERE shard = 9", "no files"),
        ("SELECT id FROM planned LIMIT 3", "operator GlobalLimit"),
        ("SELECT DISTINCT id FROM planned", "operator Distinct"),
        ("SELECT id FROM planned TABLESAMPLE (50 PERCENT)", "operator Sample"),
    ],
)
def test_other_plans_fall_back(spark, table_directory, query, reason):
    assert_falls_back(spark.sql(query), reason)


def test_reader_settings_that_change_rows_fall_back(spark, table_directory):
    path = str(table_directory)
    assert_reads_files(spark.read.option("mergeSchema", "true").parquet(path).select("id", "day"))
    frame = spark.read.option("ignoreCorruptFiles", "true").parquet(path).select("id")
    assert_falls_back(frame, "(?i)option ignoreCorruptFiles")
    assert_falls_back(spark.read.text(path).select("value"), "TextFileFormat")
    frame = spark.read.parquet(path).select("id")
    spark.conf.set("spark.sql.files.ignoreMissingFiles", "true")
    try:
        assert_falls_back(frame, "ignoreMissingFiles is true")
    finally:
        spark.conf.unset("spark.sql.files.ignoreMissingFiles")
    frame.cache()
    try:
        assert_falls_back(frame, "InMemoryTableScan")
    finally:
        frame.unpersist()


@pytest.mark.parametrize("executor", ["local", "spark"])
def test_job_reads_files_of_catalog_partition(spark, tmp_path, executor):
    spark.sql("DROP TABLE IF EXISTS features")
    for day, rows in {DAY: ROWS, DAY - timedelta(1): make_customers(seed=3)}.items():
        writer = spark.createDataFrame(pa.table(rows.assign(day=day))).coalesce(1).write
        writer.saveAsTable(
            "features", mode="append", partitionBy="day", path=str(tmp_path / "table")
        )
    # The catalog, not the directory, decides where a partition's files are.
    write_parquet(tmp_path / "moved", ROWS[:50])
    spark.sql(f"ALTER TABLE features PARTITION (day = '{DAY}') SET LOCATION '{tmp_path}/moved'")
    setting = {"table": "features", "date_column": "day"}
    project = create_project(tmp_path, executor=executor, input=setting)
    manifest = score_version(project)
    spark.sql("DROP TABLE features")
    assert (manifest["route"], manifest["executor"]) == ("files", executor)
    assert manifest["input"]["location"] == f"the table features, day={DAY}"
    assert_complete(read_day(project), ROWS[:50])


def test_score_reads_files_lazily_and_is_not_broadcast(spark, tmp_path):
    directory = write_parquet(tmp_path / "rows", ROWS)
    frame = spark.read.parquet(str(directory))
    scores = nightscore.score(frame, {"churn": VERSIONS[1]}, keys="id")
    plan = scores._jdf.queryExecution().optimizedPlan()
    assert "parquet" not in plan.toString()
    assert int(str(plan.stats().sizeInBytes())) > 1 << 40
    expected = nightscore.score(frame.where("id > -1"), {"churn": VERSIONS[1]}, keys="id")
    assert "parquet" in expected._jdf.queryExecution().optimizedPlan().toString()
    assert scores.schema == expected.schema
    assert sorted(scores.collect()) == sorted(expected.collect())
    assert_complete(scores.toPandas().assign(churn_version=1), ROWS)
