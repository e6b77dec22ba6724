"""Partitioned directories, Delta tables, catalog tables and queries as input."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from nightscore.context import Context
from nightscore.errors import DataError, SettingsError
from nightscore.execution.local import LocalExecutor
from nightscore.tables.readers import open_source
from storage_fixtures import assert_complete, create_project, read_day, score_version
from support import DAY, make_customers, write_parquet

ROWS = make_customers().drop(columns="churned")
PREVIOUS_DAY = DAY - timedelta(1)
NEXT_DAY = DAY + timedelta(1)


def test_partition_columns_are_equal_on_both_routes(spark, tmp_path):
    rows = ROWS.assign(shop=np.resize(["007", "a b/é", None], len(ROWS)), visits=ROWS.visits % 2)
    directory = tmp_path / f"features/date={DAY}"
    writer = spark.createDataFrame(pa.table(rows)).coalesce(1).write
    writer.partitionBy("shop", "plan", "visits").parquet(str(directory))
    spark.conf.set("fs.viewfs.mounttable.nested.link./features", directory.parent.as_uri())
    scores_by_route = {}
    for location in ("features/date={date}", "viewfs://nested/features/date={date}"):
        project = create_project(tmp_path, input=location, passthrough=["shop"])
        route = score_version(project)["route"]
        scores_by_route[route] = read_day(project).sort_values("id", ignore_index=True)
    assert_complete(scores_by_route["files"], rows)
    assert scores_by_route["files"].shop.equals(rows.shop)
    pd.testing.assert_frame_equal(scores_by_route["files"], scores_by_route["dataframe"])


def test_open_source_reads_only_partition_values_below_its_path(tmp_path):
    for partition in ("code=007/size=1", "code=8/size=-2"):
        write_parquet(tmp_path / "date=2024-01-01" / partition, ROWS[["id"]][:1])
    source = open_source(str(tmp_path / "date=2024-01-01"))
    rows = source.read(source.schema().names).to_pylist()
    assert rows == [{"id": 0, "code": "007", "size": 1}, {"id": 0, "code": "8", "size": -2}]


def test_delta_input_scores_only_live_rows(tmp_path):
    table = tmp_path / "features"
    old_rows = ROWS[:100].drop(columns="spend")
    for frame in (make_customers(seed=5)[list(old_rows)], old_rows):
        write_deltalake(
            table, frame.assign(date=DAY), mode="overwrite", partition_by=["date", "plan"]
        )
    write_deltalake(table, ROWS[100:].assign(date=DAY), mode="append", schema_mode="merge")
    write_deltalake(table, ROWS.assign(date=PREVIOUS_DAY), mode="append")
    DeltaTable(table).delete("id = 150")
    project = create_project(tmp_path, executor="local")
    assert score_version(project)["route"] == "files"
    assert_complete(read_day(project), pd.concat([old_rows, ROWS[100:]]).query("id != 150"))
    job_input = Context(project).open_input("customers")
    assert job_input.get_not_ready_reason(DAY) is None
    assert not job_input.has_data(NEXT_DAY)
    with pytest.raises(DataError, match="There is no data at"):
        score_version(project, day=NEXT_DAY)


@pytest.mark.parametrize("log", ["t/_delta_log/0.json", "metadata/v1.metadata.json", ".hoodie/x"])
def test_open_source_rejects_directory_with_transaction_log(tmp_path, log):
    write_parquet(tmp_path / "data", ROWS)
    (tmp_path / log).parent.mkdir(parents=True)
    (tmp_path / log).touch()
    with pytest.raises(DataError, match="transaction log"):
        open_source(str(tmp_path))


@pytest.mark.parametrize(
    "setting",
    [
        {"table": "daily-features", "date_column": "day"},
        {"table": "daily-features", "date_column": "day number"},
        {"sql": "SELECT * FROM `daily-features` WHERE day = :date"},
    ],
    ids=str,
)
def test_catalog_table_and_query_select_one_day(spark, tmp_path, setting):
    rows_by_day = {DAY: ROWS, PREVIOUS_DAY: make_customers(seed=3)}
    all_rows = pd.concat(
        rows.assign(day=day, **{"day number": int(f"{day:%Y%m%d}")})
        for day, rows in rows_by_day.items()
    )
    spark.createDataFrame(pa.table(all_rows)).createOrReplaceTempView("`daily-features`")
    project = create_project(tmp_path, input=setting)
    assert score_version(project)["route"] == "dataframe"
    assert_complete(read_day(project), ROWS)
    assert "no data" in Context(project).open_input("customers").get_not_ready_reason(NEXT_DAY)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"input": {"table": "t"}}, "input: date_column is missing"),
        ({"input": {"tabel": "t"}}, "Did you mean 'table'"),
        ({"input": {"table": "t; DROP", "date_column": "d"}}, "input.table"),
        ({"input": {"sql": "SELECT * FROM t WHERE d = '{date}'"}}, "write the day as :date"),
        ({"output": {"delta": "a", "table": "b"}}, "output: give a path, or delta"),
    ],
)
def test_invalid_table_settings_give_one_line_error(tmp_path, job, message):
    with pytest.raises(SettingsError, match=message) as raised:
        create_project(tmp_path, **job)
    assert "\n" not in str(raised.value)


def test_input_that_changes_during_run_is_not_published(tmp_path, monkeypatch):
    directory = write_parquet(tmp_path / f"features/date={DAY}", ROWS)
    project = create_project(tmp_path, executor="local")
    score_version(project, 1)
    run_tasks = LocalExecutor.run_tasks

    def add_file_and_run_tasks(*arguments, **options):
        write_parquet(directory, make_customers(seed=9), "late.parquet")
        return run_tasks(*arguments, **options)

    monkeypatch.setattr(LocalExecutor, "run_tasks", add_file_and_run_tasks)
    with pytest.raises(DataError, match="changed while it was scored"):
        score_version(project, 2)
    assert_complete(read_day(project), ROWS, 1)
