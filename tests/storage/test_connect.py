"""A Spark Connect server with Delta's jars: the client, stock Delta, and killed drivers."""

import multiprocessing
import sys
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from deltalake import DeltaTable
from sklearn.metrics import roc_auc_score

import fault_injection
import nightscore
from nightscore.config.job import SparkSettings
from nightscore.context import Context
from nightscore.errors import DataError, SettingsError
from nightscore.execution.spark.session import get_spark, is_remote
from nightscore.steps.monitor import measure_accuracy
from nightscore.steps.score import score_day
from nightscore.steps.top import write_top_rows
from operations.fixtures import assert_scored_by, promote_new_version
from storage_fixtures import (
    SPARK_CLASS,
    VERSIONS,
    assert_complete,
    create_project,
    find_free_ports,
    open_output,
    read_day,
    run_server,
    score_version,
)
from support import DAY, LINEAR, make_customers, run_cli, write_days, write_parquet
from table_formats import get_delta_conf

pytestmark = [pytest.mark.integration, pytest.mark.connect]
ROWS = make_customers()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    [port] = find_free_ports(1)
    settings = get_delta_conf() | {
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
        "spark.ui.enabled": "false",
    }
    command = [SPARK_CLASS, "org.apache.spark.deploy.SparkSubmit", "--master=local[2]"]
    command += [f"--conf={key}={value}" for key, value in settings.items()]
    command += ["--class=org.apache.spark.sql.connect.service.SparkConnectServer", "spark-internal"]
    log_path = tmp_path_factory.mktemp("connect") / "log"
    spark_home = str(SPARK_CLASS.parents[1])
    with run_server(command, port, log_path, SPARK_HOME=spark_home, PYSPARK_PYTHON=sys.executable):
        yield f"sc://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def remote(url):
    session = get_spark(SparkSettings(master=url))
    assert is_remote(session), "Run these with `-m connect`, apart from the other tests."
    yield session
    session.stop()


def test_score_function_accepts_remote_dataframe(remote):
    frame = remote.createDataFrame(pa.table(ROWS)).repartition(3)
    scores = nightscore.score(frame, {"churn": VERSIONS[1]}, keys=["id"]).toPandas()
    assert_complete(scores.assign(churn_version=1), ROWS)


def test_score_command_uses_file_route(url, make_project, tmp_path):
    write_days(tmp_path, 1)
    project = make_project({}, spark={"master": url})
    promote_new_version(project, 1.0, DAY)
    result = run_cli("score", "--date", DAY, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert_scored_by(project, DAY, 1, 1.0)
    assert open_output(project).read_manifest(DAY)["route"] == "files"


def test_accuracy_top_rows_and_duplicate_check_run_remotely(remote, make_project, tmp_path):
    write_days(tmp_path, 1)
    job = {"input": "features/date={date}", "keys": ["id"], "models": ["churn"], "output": "scores"}
    job["checks"] = {"duplicate_keys": "block"}
    project = make_project({"churn": LINEAR}, jobs={"customers": job})
    promote_new_version(project, 1.0, DAY)
    context = Context(project)
    score_day(context, "customers", DAY)
    rows = read_day(project).merge(pd.read_parquet(tmp_path / f"labelled/date={DAY}"))
    [record] = measure_accuracy(context, "customers", DAY)
    assert record.metrics["auc"] == pytest.approx(roc_auc_score(rows.churned, rows.churn))
    top = write_top_rows(context, "churn", tmp_path / "top.parquet", count=5, reason_count=1)
    assert pd.read_parquet(top.output_path).churn.tolist() == rows.churn.nlargest(5).tolist()


def test_task_error_is_one_line(remote, tmp_path):
    write_parquet(tmp_path / "features", ROWS)
    write_parquet(tmp_path / "features", ROWS[:5].drop(columns="plan"), "b.parquet")
    with pytest.raises(DataError, match=r"b\.parquet: Column 'plan' is missing[^\n]*$"):
        score_version(create_project(tmp_path, input="features"))


def test_hadoop_directory_follows_layout_rules(remote, tmp_path):
    directory = tmp_path / "features/part=1"
    write_parquet(directory / "shop=a%2Fb c", ROWS[:100])
    write_parquet(directory / "shop=007", ROWS[100:])
    (directory / "shop=007_$folder$").touch()
    remote.conf.set("fs.viewfs.mounttable.connect.link./features", directory.parent.as_uri())
    project = create_project(
        tmp_path, input="viewfs://connect/features/part=1", passthrough=["shop"]
    )
    assert score_version(project)["route"] == "dataframe"
    assert_complete(read_day(project), ROWS)
    assert set(read_day(project).shop) == {"a/b c", "007"}
    write_parquet(directory / "backup", ROWS)
    with pytest.raises(DataError, match="different directory levels"):
        score_version(project)
    write_parquet(tmp_path / "features/_spark_metadata", ROWS, "0")
    with pytest.raises(DataError, match="transaction log"):
        score_version(project)


def test_delta_spark_reads_output(remote, tmp_path):
    write_parquet(tmp_path / "features", ROWS)
    project = create_project(tmp_path, input="features", output={"delta": "scores"})
    score_version(project, 1, DAY - timedelta(1))
    score_version(project, 1)
    score_version(project, 2, names=["churn", "added"])
    rows = remote.read.format("delta").load(str(tmp_path / "scores")).toPandas()
    assert_complete(rows[rows.date == DAY], ROWS, 2)
    assert_complete(rows[rows.date != DAY], ROWS, 1)
    assert rows.added.count() == len(ROWS)


def test_manifest_follows_delta_spark_maintenance(remote, tmp_path):
    write_parquet(tmp_path / "features", ROWS)
    project = create_project(
        tmp_path, executor="local", input="features", output={"delta": "scores"}
    )
    sink = open_output(project)
    table = f"delta.`{tmp_path / 'scores'}`"

    def run_sql(statement):
        return remote.sql(statement).collect()

    first_manifest = score_version(project, 1)
    run_sql(f"OPTIMIZE {table} ZORDER BY (id)")
    assert not set(first_manifest["files"]) & {
        Path(uri).name for uri in DeltaTable(tmp_path / "scores").file_uris()
    }
    assert sink.read_manifest(DAY) == first_manifest
    score_version(project, 2)
    run_sql(f"RESTORE {table} TO VERSION AS OF 2")
    assert sink.read_manifest(DAY) == first_manifest

    # From here on, every commit by Spark writes a checkpoint, which drops all transaction IDs.
    properties = {
        "delta.enableDeletionVectors": "true",
        "delta.enableChangeDataFeed": "true",
        "delta.checkpointInterval": "1",
        "delta.setTransactionRetentionDuration": "interval 0 seconds",
        "delta.deletedFileRetentionDuration": "interval 0 seconds",
    }
    second_manifest = score_version(project, 2)
    assignments = ", ".join(f"'{key}' = '{value}'" for key, value in properties.items())
    run_sql(f"ALTER TABLE {table} SET TBLPROPERTIES ({assignments})")
    assert DeltaTable(tmp_path / "scores").transaction_version(f"nightscore/{DAY}") is None
    assert sink.read_manifest(DAY) == second_manifest
    sink.delete_orphans()
    assert sink.read_manifest(DAY) == second_manifest

    run_sql(f"DELETE FROM {table} WHERE id < 7")
    assert sink.read_manifest(DAY) is None
    sink.delete_orphans()
    assert run_sql(f"SELECT count(DISTINCT id) FROM {table}")[0][0] == len(ROWS) - 7
    assert score_version(project, 1) == sink.read_manifest(DAY)
    assert_complete(remote.sql(f"SELECT * FROM {table}").toPandas(), ROWS, 1)


def test_delta_spark_reads_output_after_local_timestamp_is_added(remote, tmp_path):
    signed_up = datetime(2024, 1, 2, 3, 4)
    write_parquet(tmp_path / "features", ROWS.assign(signed_up=signed_up))
    job = {"executor": "local", "input": "features", "output": {"delta": "scores"}}
    score_version(create_project(tmp_path, **job), 1, DAY - timedelta(1))
    score_version(create_project(tmp_path, passthrough=["signed_up"], **job))
    rows = remote.read.format("delta").load(str(tmp_path / "scores"))
    assert {row.signed_up for row in rows.collect()} == {None, signed_up}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("SET TBLPROPERTIES ('delta.columnMapping.mode' = 'name')", "column mapping"),
        ("SET TBLPROPERTIES ('delta.enableRowTracking' = 'true')", "feature rowTracking"),
        ("ADD CONSTRAINT probability CHECK (churn <= 1)", "CHECK constraint"),
    ],
)
def test_unsupported_delta_spark_change_leaves_table_intact(remote, tmp_path, change, message):
    write_parquet(tmp_path / "features", ROWS)
    project = create_project(
        tmp_path, executor="local", input="features", output={"delta": "scores"}
    )
    manifest = score_version(project, 1)
    remote.sql(f"ALTER TABLE delta.`{tmp_path / 'scores'}` {change}").collect()
    with pytest.raises(SettingsError, match=message):
        score_version(project, 2)
    assert open_output(project).read_manifest(DAY) == manifest
    assert_complete(remote.read.format("delta").load(str(tmp_path / "scores")).toPandas(), ROWS, 1)


@pytest.mark.parametrize(
    ("option", "route", "reason_pattern"),
    [
        (("delta.enableDeletionVectors", "false"), "files", "directly"),
        (("delta.enableDeletionVectors", "true"), "files", "directly"),
        (("delta.columnMapping.mode", "name"), "dataframe", "olumn ?[mM]apping"),
    ],
)
def test_delta_spark_input_selects_route_by_table_features(
    remote, tmp_path, option, route, reason_pattern
):
    table = tmp_path / "features"
    all_rows = pd.concat(
        [ROWS.assign(date=DAY), make_customers(seed=1).assign(date=DAY - timedelta(1))]
    )
    frame = remote.createDataFrame(pa.table(all_rows.reset_index(drop=True))).coalesce(1)
    frame.write.format("delta").option(*option).partitionBy("date").save(str(table))
    remote.sql(f"DELETE FROM delta.`{table}` WHERE id < 7").collect()
    project = create_project(tmp_path)
    manifest = score_version(project)
    assert manifest["route"] == route
    assert pd.Series([manifest["route_reason"]]).str.contains(reason_pattern).all()
    assert_complete(read_day(project), ROWS[7:], 1)


@pytest.mark.parametrize("output", ["scores", {"delta": "scores"}], ids=["parquet", "delta"])
def test_driver_killed_at_any_point_leaves_complete_day(url, remote, tmp_path, output):
    write_parquet(tmp_path / "features", ROWS)
    # The drivers share one session on the server, since each new one starts its own workers.
    master = f"{url}/;session_id={remote.session_id}"
    project = create_project(tmp_path, {"master": master}, input="features", output=output)
    score_version(project, 1)
    all_points, points_after_change = fault_injection.trace_fault_points(project)
    indices = np.linspace(0, len(all_points) - 1, 25).astype(int)
    selected_points = points_after_change | {all_points[index] for index in indices}
    points = [point for point in all_points if point in selected_points]
    assert len(points) >= 25

    # Forked from a process that has imported everything, so that a driver starts quickly.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["fault_injection"])
    published_versions = []
    for point in points:
        score_version(project, 1)
        assert not fault_injection.list_orphans(project), point
        driver = processes.Process(target=fault_injection.kill_at_point, args=(project.root, point))
        driver.start()
        driver.join(120)
        assert driver.exitcode == -9, point
        published_versions.append(assert_complete(read_day(project), ROWS))
        manifest = open_output(project).read_manifest(DAY)
        assert manifest["models"]["churn"]["version"] == published_versions[-1]
    score_version(project, 1)
    assert not fault_injection.list_orphans(project)
    assert published_versions == sorted(published_versions)
    assert set(published_versions) == {1, 2}
    print(f"{len(points)} kills, of which {published_versions.count(1)} left the old day")
