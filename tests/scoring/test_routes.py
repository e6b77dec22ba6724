"""The file route on both executors, and the DataFrame route, compared with XGBoost."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import nightscore
from nightscore.errors import DataError, SettingsError
from nightscore.execution.spark.session import quote_identifier
from nightscore.steps.predict import predict_to_directory
from nightscore.tables import splits
from nightscore.tables.readers import open_source
from support import write_parquet


@pytest.fixture
def uneven_table(tmp_path, rows, monkeypatch):
    """Files with many row groups, one row, no rows, and other column orders and widths."""
    monkeypatch.setattr(splits, "_MIN_TASK_BYTES", 1000)
    directory = tmp_path / "input"
    write_parquet(directory, rows[:1].assign(unused="x").iloc[:, ::-1], "a.parquet")
    write_parquet(directory, rows[:0], "empty.parquet")
    write_parquet(directory, rows[1:50].astype({"f1": np.float32}), "b.parquet")
    rows[50:].to_parquet(directory / "c.parquet", row_group_size=700)
    return directory


def test_file_route_scores_uneven_files(
    executor, uneven_table, model_files, assert_scores_match, tmp_path
):
    output = predict_to_directory(
        model_files, str(uneven_table), ["key"], str(tmp_path / "out"), executor=executor
    ).location
    manifest = json.loads((output / "_manifest.json").read_text())
    assert (manifest["route"], manifest["rows"], len(manifest["files"])) == ("files", 6000, 2)
    assert manifest["executor"] == executor.name
    assert manifest["input"]["files"] == 4
    assert (output / "_SUCCESS").exists()
    assert_scores_match(pd.read_parquet(output))
    assert_scores_match(duckdb.read_parquet(f"{output}/*.parquet").df())
    if executor.name == "spark":
        assert_scores_match(executor.get_spark().read.parquet(str(output)).toPandas())


def test_hadoop_filesystem_takes_dataframe_route(
    spark, executor, rows, model_files, assert_scores_match, tmp_path
):
    directory = write_parquet(tmp_path / "input", rows)
    mount_table = f"lake-{executor.name}"  # Hadoop caches a mount table by name
    spark.conf.set(f"fs.viewfs.mounttable.{mount_table}.link./rows", directory.as_uri())
    location = f"viewfs://{mount_table}/rows"
    result = predict_to_directory(
        model_files, location, ["key"], str(tmp_path / "out"), executor=executor
    )
    assert (result.manifest["route"], result.manifest["executor"]) == ("dataframe", "spark")
    assert_scores_match(pd.read_parquet(result.location))


def test_score_matches_xgboost_on_shuffled_dataframe(spark, rows, model_files, assert_scores_match):
    frame = spark.createDataFrame(pa.table(rows)).repartition(5)
    frame = frame.select(*map(quote_identifier, reversed(frame.columns)))
    scores = nightscore.score(frame, model_files, keys=["key"])
    assert_scores_match(scores.toPandas())
    assert scores._jdf.queryExecution().optimizedPlan().toString().count("MapInArrow") == 1


def test_score_is_lazy_and_reads_only_required_columns(spark, rows, model_files):
    from pyspark.sql.functions import raise_error

    frame = spark.createDataFrame(rows[:5]).repartition(1)
    frame = frame.withColumn("unused", raise_error("was read").cast("int"))
    assert len(nightscore.score(frame, model_files[0], keys="key").collect()) == 5
    nightscore.score(frame, model_files[0], keys="unused")
    with pytest.raises(DataError, match="'f3' is missing"):
        nightscore.score(frame.drop("f3"), model_files, keys=["key"])
    with pytest.raises(SettingsError, match="Two output columns"):
        nightscore.score(frame.withColumnRenamed("key", "churn"), model_files, keys=["churn"])


@pytest.mark.parametrize("time_zone", ["UTC", "Asia/Tokyo"])
def test_routes_agree_on_key_and_feature_types(
    spark, executor, rows, boosters, model_files, tmp_path, time_zone
):
    timestamp = datetime(2024, 3, 10, 2, 30, 0, 123456, UTC)
    frame = rows[:3].assign(f1=[1.25, 0, np.nan], f2=[1.0, 0, 1], f3=[7, np.nan, 0])
    expected = boosters["churn"].inplace_predict(frame.drop(columns="key"))
    table = pa.table(
        frame.assign(
            f1=[Decimal("1.2500"), Decimal(0), None],
            f2=[True, False, True],
            f3=pd.array([7, None, 0], "Int64"),
            code=["00123", "é", ""],
            at=pd.Series([timestamp] * 3, dtype="datetime64[ns, UTC]"),
        )
    )
    pq.write_table(table, tmp_path / "nanos.parquet")
    pq.write_table(table, tmp_path / "int96.parquet", use_deprecated_int96_timestamps=True)
    keys = ["key", "code", "at"]
    spark.conf.set("spark.sql.session.timeZone", time_zone)
    try:
        input_frame = spark.read.parquet(f"{tmp_path}/int96.parquet")
        results = [nightscore.score(input_frame, model_files, keys=keys)]
        for name in ("nanos", "int96"):
            output = f"{tmp_path}/{name}"
            predict_to_directory(model_files, f"{output}.parquet", keys, output, executor=executor)
            results.append(spark.read.parquet(output))
        for result in results:
            actual = result.toArrow()
            assert actual.select(keys).to_pylist() == table.select(keys).to_pylist()
            np.testing.assert_allclose(actual["churn"], expected, atol=1e-6)
    finally:
        spark.conf.unset("spark.sql.session.timeZone")


def test_spark_task_uses_one_thread(spark):
    def read_thread_count(_):
        from nightscore.model.scorer import get_thread_count

        return get_thread_count()

    assert spark.sparkContext.parallelize(range(2), 2).map(read_thread_count).collect() == [1, 1]


@pytest.mark.parametrize(
    ("file_sizes", "row_group_count"), [([1] * 200, 1), ([4000], 40), ([3000, 10, 10], 30)]
)
def test_plan_splits_balances_tasks_and_covers_each_row_once(
    tmp_path, monkeypatch, file_sizes, row_group_count
):
    monkeypatch.setattr(splits, "_MIN_TASK_BYTES", 1000)
    monkeypatch.setattr(splits, "_FILE_COST_BYTES", 0)
    offsets = np.cumsum([0, *file_sizes]) * 10
    for index, size in enumerate(file_sizes):
        table = pa.table({"key": np.arange(offsets[index], offsets[index + 1])})
        row_group_size = max(10, size * 10 // row_group_count)
        pq.write_table(table, tmp_path / f"{index}.parquet", row_group_size=row_group_size)
    source = open_source(str(tmp_path))
    task_keys = [
        pa.Table.from_batches(splits.iter_split_batches(source.reader, task, ["key"], 999))["key"]
        for task in splits.plan_splits(source, core_count=4)
    ]
    assert sorted(np.concatenate(task_keys)) == list(range(offsets[-1]))
    assert len(task_keys) == 4
    assert max(map(len, task_keys)) < 1.15 * offsets[-1] / 4


def test_tiny_files_of_mixed_types_score_as_one_table(
    executor, rows, model_files, assert_scores_match, tmp_path
):
    for start in range(0, len(rows), 40):
        part = rows[start : start + 40]
        part = part.astype({"f1": "float32"}) if start % 3000 == 80 else part
        write_parquet(tmp_path / "tiny", part, f"{start:05}.parquet")
    predict_to_directory(
        model_files, str(tmp_path / "tiny"), ["key"], str(tmp_path / "out"), executor=executor
    )
    assert_scores_match(pd.read_parquet(tmp_path / "out"))
