"""Delivery to a real Postgres server."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pandas as pd
import psycopg
import pytest

import nightscore
from nightscore.context import Context
from nightscore.errors import NightscoreError, SettingsError
from nightscore.steps import deliver
from nightscore.tables.spark_source import SparkSource
from operations.fixtures import offset_day, promote_new_version, read_scores, run_in_airflow
from postgres_server import run_postgres
from storage_fixtures import find_free_ports, wait_until
from support import DAY, LINEAR, make_customers, run_command, write_days, write_parquet

pytestmark = pytest.mark.integration
PASSWORD = "hunter2"
TABLE = 'crm.Daily "scores"; --'
SQL_TABLE = 'crm."Daily ""scores""; --"'


@pytest.fixture(scope="module")
def uri():
    with run_postgres(PASSWORD) as uri:
        yield uri


@pytest.fixture
def database(uri, monkeypatch):
    monkeypatch.setenv("CRM_URI", uri)
    monkeypatch.setattr(deliver, "_RETRY_DELAYS_SECONDS", (0,))
    with psycopg.connect(uri, autocommit=True) as connection:
        connection.execute("DROP SCHEMA IF EXISTS crm CASCADE; CREATE SCHEMA crm")
        yield connection


@pytest.fixture
def configure(make_project, tmp_path):
    def configure_job(**settings):
        job = {"input": "features/date={date}", "keys": "id", "models": "churn", "output": "scores"}
        job["deliver"] = {"postgres": {"uri_env": "CRM_URI", "table": TABLE}}
        model = LINEAR | {"retrain": "never"}
        return make_project({"churn": model}, jobs={"customers": job | settings})

    write_days(tmp_path, 3)
    promote_new_version(configure_job(), 0.5, offset_day(-5))
    return configure_job


def read_table(database, day=DAY):
    cursor = database.execute(f"SELECT * FROM {SQL_TABLE} WHERE date = '{day}' ORDER BY id")
    return pd.DataFrame(cursor.fetchall(), columns=[column.name for column in cursor.description])


def assert_delivered(database, project, day=DAY):
    expected = read_scores(project, day)
    actual = read_table(database, day)[expected.columns]
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, check_exact=True)


def test_each_command_replaces_only_its_own_date(database, configure):
    project = configure()
    assert "delivered 400 rows" in run_command(project, "score", "--date", DAY)
    run_command(project, "backfill", "--from", offset_day(-2), "--to", offset_day(-1))
    promote_new_version(project, 1, DAY)
    steps = [item["step"] for item in nightscore.Project(project.root).run(date=DAY)]
    assert steps[:3] == ["skipped", "scored", "delivered"]
    assert json.loads(run_command(project, "deliver", "--json"))[0]["date"] == str(DAY)
    for offset in (-2, -1, 0):
        assert_delivered(database, project, offset_day(offset))
    assert set(read_table(database).churn_version) == {2}


def test_new_columns_are_added_and_existing_types_are_kept(database, configure, tmp_path):
    database.execute(f"CREATE TABLE {SQL_TABLE} (note text, churn real, date date, id numeric)")
    extra = {'a "b".c': Decimal("1.50"), "seen": pd.Timestamp("2024-03-10 01:02", tz="UTC")}
    write_parquet(tmp_path / f"features/date={DAY}", make_customers().assign(**extra))
    project = configure(passthrough=[*extra, "plan", "active"])
    run_command(project, "score", "--date", DAY)
    actual, expected = read_table(database), read_scores(project, DAY)
    assert actual.churn.tolist() == pytest.approx(expected.churn.tolist(), rel=1e-6)
    for name in ("id", "active", *extra):
        assert actual[name].tolist() == expected[name].tolist()


def test_binary_copy_matches_columns_by_name(database, configure):
    database.execute(f"CREATE TABLE {SQL_TABLE} (note text, churn float8, date date, id bigint)")
    project = configure()
    run_command(project, "score", "--date", DAY)
    assert_delivered(database, project)


def test_unrelated_table_is_not_changed(database, configure):
    database.execute(f"CREATE TABLE {SQL_TABLE} AS SELECT 1 AS id")
    with pytest.raises(NightscoreError, match="has no column 'date'"):
        run_command(configure(), "score", "--date", DAY)
    assert database.execute(f"SELECT * FROM {SQL_TABLE}").fetchall() == [(1,)]


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://me:{password}@127.0.0.1:{closed_port}/db",
        "postgresql://me:%{password}@127.0.0.1:{closed_port}/db",
        "{password}",
    ],
)
def test_failed_delivery_keeps_publication_and_hides_uri(
    database, configure, uri, monkeypatch, caplog, template
):
    project = configure()
    monkeypatch.setenv(
        "CRM_URI", template.format(password=PASSWORD, closed_port=find_free_ports(1)[0])
    )
    with pytest.raises(NightscoreError, match=f"deliver customers --from {DAY} --to") as raised:
        run_command(project, "score", "--date", DAY)
    assert nightscore.Project(project.root).check(date=DAY)[-1]["level"] == "error"
    assert PASSWORD not in str(raised.value) + caplog.text

    monkeypatch.setenv("CRM_URI", uri)
    assert nightscore.Project(project.root).check(date=DAY)[-1]["level"] == "ok"
    run_command(project, "deliver", "customers", "--from", DAY, "--to", DAY)
    assert_delivered(database, project)
    assert nightscore.Project(project.root).check(date=DAY)[-1]["level"] == "ok"


def test_uri_in_place_of_variable_name_is_rejected_without_quoting_it(configure):
    settings = {"postgres": {"uri_env": f"postgresql://me:{PASSWORD}@h/db", "table": "scores"}}
    with pytest.raises(SettingsError, match="name of an environment variable") as raised:
        configure(deliver=settings)
    assert PASSWORD not in str(raised.value)


def test_reader_sees_old_day_during_delivery_and_after_kill(database, configure):
    project = configure()
    run_command(project, "score", "--date", DAY)
    old_rows = read_table(database)
    promote_new_version(project, 1, DAY)
    run_command(configure(deliver=None), "score", "--date", DAY)
    configure()
    # The delivery stalls on its 200th row, after the DELETE and halfway through the COPY.
    database.execute(
        "CREATE FUNCTION crm.stall() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        "PERFORM pg_advisory_xact_lock(1); RETURN NEW; END $$; "
        f"CREATE TRIGGER stall BEFORE INSERT ON {SQL_TABLE} FOR EACH ROW "
        f"WHEN (NEW.id = {old_rows.id[200]}) EXECUTE FUNCTION crm.stall(); "
        "SELECT pg_advisory_lock(1)"
    )
    process = subprocess.Popen([sys.executable, "-m", "nightscore", "deliver"], cwd=project.root)
    try:
        waiting = "SELECT 1 FROM pg_locks WHERE NOT granted"
        wait_until("the stalled COPY", lambda: database.execute(waiting).fetchall(), 120)
        pd.testing.assert_frame_equal(read_table(database), old_rows)
    finally:
        process.kill()
        process.wait()
        database.execute("SELECT pg_advisory_unlock(1)")
    pd.testing.assert_frame_equal(read_table(database), old_rows)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: deliver.deliver_day(Context(project), "customers", DAY), range(3)))
    assert_delivered(database, project)
    assert set(read_table(database).churn_version) == {2}


def test_day_that_only_spark_reads_is_delivered(database, configure, spark, monkeypatch):
    project = configure()
    run_command(configure(deliver=None), "score", "--date", DAY)
    rows = SparkSource("scores", "", lambda _: spark.read.parquet(str(project.root / "scores")))
    monkeypatch.setattr(type(Context(project).open_sink("customers")), "open_day", lambda *_: rows)
    deliver.deliver_day(Context(project), "customers", DAY)
    assert_delivered(database, project)


def test_daily_dag_delivers_in_its_own_task(database, configure):
    project = configure()
    result = run_in_airflow("run_once", project)
    assert result["tasks"]["job_customers.deliver"] == ["success", 1]
    assert_delivered(database, project)
