"""test_catalog.py runs this in its own process, with Iceberg and Spark 4.1."""

from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from sklearn.metrics import roc_auc_score

from nightscore.config.model import ModelSettings
from nightscore.context import Context
from nightscore.errors import NightscoreError
from nightscore.execution.spark.session import get_spark
from nightscore.steps.monitor import measure_accuracy
from nightscore.steps.prune import execute_pruning, plan_pruning
from nightscore.steps.top import write_top_rows
from nightscore.tables.sinks.catalog import CatalogSink
from storage.plan_checks import assert_falls_back, assert_reads_files
from storage_fixtures import assert_complete, create_project, open_output, score_version
from support import DAY, LINEAR, make_customers, write_parquet
from table_formats import get_iceberg_conf

PREVIOUS_DAY = DAY - timedelta(1)
root = Path.cwd()
rows = make_customers()
spark_settings = {"master": "local[2]", "conf": get_iceberg_conf(root / "warehouse")}
output = {"table": "lake.db.scores"}
write_parquet(root / "features", rows.assign(day=DAY))
files_project = create_project(root, spark_settings, input="features", output=output)
spark = get_spark(files_project.settings.spark)
assert spark.version.startswith("4.1.")
spark.read.parquet("features").writeTo("lake.db.features").partitionedBy("day").create()
table_project = create_project(
    root, spark_settings, input={"table": "lake.db.features", "date_column": "day"}, output=output
)
context = Context(table_project)
sink = open_output(table_project)


def get_error_message(*arguments):
    try:
        score_version(*arguments)
    except NightscoreError as error:
        return str(error)


assert score_version(files_project, 1, PREVIOUS_DAY, ["churn", "dropped"])["route"] == "files"
manifest = score_version(table_project, 1)
assert manifest["route"] == "files", manifest["route_reason"]
manifest = score_version(table_project, 2, DAY, ["churn", "added"])
assert "has no rows" in get_error_message(table_project, 2, PREVIOUS_DAY)
foreign_project = create_project(
    root, spark_settings, input="features", output={"table": "lake.db.features"}
)
assert "did not create" in get_error_message(foreign_project)

# A copy that fails leaves the day's rows, and therefore must leave its manifest.
align_columns = CatalogSink._align_columns
CatalogSink._align_columns = lambda *arguments: align_columns(*arguments).where(
    "raise_error('disk full') IS NULL"
)
assert "disk full" in get_error_message(table_project, 1)
CatalogSink._align_columns = align_columns

scores = spark.table("lake.db.scores").toPandas()
assert_complete(scores[scores.date == PREVIOUS_DAY], rows, 1)
assert_complete(scores[scores.date == DAY], rows, 2)
assert scores[["added", "dropped"]].count().tolist() == [400, 400]
assert sink.read_manifest(DAY) == manifest
assert sink.list_days() == [PREVIOUS_DAY, DAY]

lowest_score = write_top_rows(context, "churn", root / "top.parquet", count=3).lowest_score
assert lowest_score == scores[scores.date == DAY].churn.nlargest(3).min()

write_parquet(root / f"labelled/date={DAY}", rows)
labeled_project = replace(table_project, models={"churn": ModelSettings(**LINEAR)})
[record] = measure_accuracy(Context(labeled_project), "customers", DAY)
labeled_rows = scores[scores.date == DAY].merge(rows, on="id")
assert abs(record.metrics["auc"] - roc_auc_score(labeled_rows.churned, labeled_rows.churn)) < 1e-9

execute_pruning(context, plan_pruning(context, "customers", 1))
assert sink.list_days() == [DAY]
assert spark.table("lake.db.scores").count() == 400
assert not list(root.glob(".nightscore/*.staging/*/"))

# Version 2 deletes rows with Parquet files of positions, and version 3 with deletion vectors.
for version in (2, 3):
    name = f"lake.db.version_{version}"
    spark.sql(f"""
        CREATE TABLE {name} USING iceberg PARTITIONED BY (days(seen), shard) TBLPROPERTIES (
            'format-version' = '{version}', 'write.delete.mode' = 'merge-on-read',
            'write.parquet.row-group-size-bytes' = '1000', 'read.split.target-size' = '1000')
        AS SELECT id, CAST(id AS INT) AS small, CAST(id AS STRING) AS code, id * 0.5D AS dropped,
            TIMESTAMP '2024-03-10 12:00:00' + make_interval(0, 0, 0, CAST(id % 2 AS INT)) AS seen,
            NULLIF(id % 3, 0) AS shard
        FROM range(0, 3000, 1, 1)
    """)
    for change in (
        f"DELETE FROM {name} WHERE id % 7 = 0",
        f"DELETE FROM {name} WHERE id BETWEEN 1000 AND 2000",
        f"ALTER TABLE {name} ALTER COLUMN small TYPE BIGINT",
        f"ALTER TABLE {name} RENAME COLUMN code TO renamed",
        f"ALTER TABLE {name} DROP COLUMN dropped",
        f"ALTER TABLE {name} ADD COLUMN dropped DOUBLE",
    ):
        spark.sql(change)
    assert spark.table(f"{name}.delete_files").count()
    table = spark.table(name)
    assert_reads_files(table)
    assert_reads_files(table.where("CAST(seen AS DATE) = DATE '2024-03-10' AND shard = 1"))
    assert_falls_back(table.where("id > 5"), "selects rows")
    assert_falls_back(table.select("id", "_pos"), "Iceberg computes '_pos'")

assert_falls_back(spark.table(f"{name}.files").select("record_count"), "metadata table")
spark.sql("""
    CREATE TABLE lake.db.orc USING iceberg TBLPROPERTIES ('write.format.default' = 'orc')
    AS SELECT 1 AS id
""")
assert_falls_back(spark.table("lake.db.orc"), "ORC files")
