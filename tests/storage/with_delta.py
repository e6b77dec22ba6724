"""test_catalog.py runs this in its own process, for a session with Delta and Hive."""

from datetime import timedelta
from pathlib import Path

import pandas as pd
import pyarrow as pa

from nightscore.execution.spark.session import get_spark
from storage.plan_checks import assert_falls_back, assert_reads_files
from storage_fixtures import assert_complete, create_project, read_day, score_version
from support import DAY, make_customers
from table_formats import get_delta_conf

root = Path.cwd()
rows = make_customers()
hive_conf = {
    "spark.sql.catalogImplementation": "hive",
    "spark.hadoop.hive.exec.dynamic.partition.mode": "nonstrict",
}
spark_settings = {"master": "local[2]", "conf": get_delta_conf() | hive_conf}
spark = get_spark(create_project(root, spark_settings).settings.spark)
all_rows = pd.concat([rows.assign(day=DAY), make_customers(seed=1).assign(day=DAY - timedelta(1))])
frame = spark.createDataFrame(pa.table(all_rows.reset_index(drop=True))).coalesce(1)
frame.createOrReplaceTempView("all_rows")


def assert_job_reads_files(setting, expected_rows):
    project = create_project(root, spark_settings, input=setting)
    manifest = score_version(project)
    assert manifest["route"] == "files", manifest["route_reason"]
    assert_complete(read_day(project), expected_rows)


def create_table(name, clauses):
    spark.sql(f"CREATE TABLE {name} {clauses} AS SELECT * FROM all_rows")
    return {"table": name, "date_column": "day"}


assert_job_reads_files(create_table("hive_table", "STORED AS PARQUET PARTITIONED BY (day)"), rows)
assert_reads_files(spark.table("hive_table"))
create_table("hive_text", "STORED AS TEXTFILE")
assert_falls_back(spark.table("hive_text"), "HiveTableScan")

for mode in ("none", "name", "id"):
    name = f"delta_{mode}"
    properties = f"'delta.enableDeletionVectors' = 'true', 'delta.columnMapping.mode' = '{mode}'"
    setting = create_table(name, f"USING delta PARTITIONED BY (day) TBLPROPERTIES ({properties})")
    spark.sql(f"DELETE FROM {name} WHERE id < 7")
    assert list(root.glob(f"spark-warehouse/{name}/**/deletion_vector_*.bin"))
    assert_job_reads_files(setting, rows[7:])
    assert_job_reads_files(f"spark-warehouse/{name}/day={{date}}", rows[7:])

assert_reads_files(spark.sql("SELECT * FROM delta_none VERSION AS OF 0"))
assert_falls_back(spark.table("delta_none").where("id = 0"), "selects rows|no files")
spark.sql("CREATE TABLE cloned SHALLOW CLONE delta_none")
assert_falls_back(spark.table("cloned"), "shallow clone")

# The new `visits` must not get the values that the files still have for the dropped one.
for name in ("delta_name", "delta_id"):
    spark.sql(f"ALTER TABLE {name} DROP COLUMN visits")
    spark.sql(f"ALTER TABLE {name} ADD COLUMN visits BIGINT")
    spark.sql(f"ALTER TABLE {name} RENAME COLUMN plan TO tier")
    assert_reads_files(spark.table(name))
