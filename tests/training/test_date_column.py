"""One table with a date column, and tables that need Spark, in training and scoring."""

import gc
from datetime import date, datetime, timedelta

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nightscore.config.project import load_project
from nightscore.context import Context
from nightscore.errors import DataError
from nightscore.scaffold.project import create_project
from nightscore.steps.training_data import get_default_run_date, load_check_problem
from nightscore.tables.dates import DateColumn
from nightscore.tables.formats.dated import select_days
from nightscore.tables.formats.parquet import ParquetFormat
from nightscore.tables.readers import open_source
from nightscore.tables.spark_source import SparkSource, filter_days
from snapshots import (
    EVENTS,
    MODEL,
    compute_expected_labels,
    make_orders,
    make_snapshots,
    read_labels,
)
from support import DAY, run_command

DAY_COLUMN = DateColumn("day", "Europe/Berlin")


def make_history():
    frame = make_snapshots(customer_count=100)
    return frame.assign(ordered=((frame.id * 7 + frame.index) % 10 < frame.spend * 20).astype(int))


def create_history_project(make_project, table):
    model = {key: MODEL[key] for key in ("algorithm", "label", "params")} | {"data": table}
    job = {"input": table, "keys": ["id"], "models": ["churn"], "output": "scores"}
    return make_project({"churn": model | {"window": 8}}, jobs={"customers": job})


@pytest.mark.parametrize(
    "values",
    [
        pa.array([DAY]),
        pa.array([datetime(2024, 3, 10, 23, 59)], pa.timestamp("ns")),
        pa.array([datetime(2024, 3, 9, 23, 30)], pa.timestamp("ms", "UTC")),
        pa.array([20240310]),
        pa.array([20240310.0]),
        pa.array(["2024-03-10"]).dictionary_encode(),
        pa.array([b"2024-03-10"]),
        pa.array(["2024-03-10 23:59:59.5", "2024-03-10T00:00:00"]),
        pa.array(["2024-03-09T23:30:00Z", "2024-03-10T23:30:00+01:00"]),
        pa.array(["20240310", "2024/3/10", " 2024-03-10 ", "2024-03-09 23:30:00 UTC"]),
    ],
)
def test_dates_parse_as_people_save_them(values):
    with_null = pa.concat_arrays([values, pa.nulls(1, values.type)])

    assert DAY_COLUMN.parse(with_null).to_pylist() == [DAY] * len(values) + [None]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("03/10/2024", "ambiguous"),
        ("10.03.24 12:00", "ambiguous"),
        ("2024-13-01", "not a date"),
        (1710028800, "not a date"),
        (45361, "not a date"),
    ],
)
def test_ambiguous_or_invalid_dates_raise(value, message):
    with pytest.raises(DataError, match=f"'day' contains '{value}', which .*{message}"):
        DAY_COLUMN.parse(pa.array([value]))


def test_null_date_raises(tmp_path):
    (tmp_path / "h.csv").write_text("id,day\n1,2024-03-10\n2,\n")

    with pytest.raises(DataError, match="date_column 'day' is null"):
        select_days(open_source(str(tmp_path / "h.csv")), DAY_COLUMN, [DAY]).read(["id"])


@pytest.mark.parametrize("partition_columns", [None, ["day"]])
def test_other_days_are_not_read(tmp_path, monkeypatch, partition_columns):
    table = pa.Table.from_pandas(make_history().sort_values("day"), preserve_index=False)
    pq.write_to_dataset(table, tmp_path, partition_columns, row_group_size=100, use_threads=False)
    row_counts = []
    iter_batches = ParquetFormat.iter_batches

    def count_batches(*arguments):
        for batch in iter_batches(*arguments):
            row_counts.append(len(batch))
            yield batch

    monkeypatch.setattr(ParquetFormat, "iter_batches", count_batches)
    days = [DAY, DAY - timedelta(1), DAY - timedelta(5)]

    assert len(select_days(open_source(str(tmp_path)), DAY_COLUMN, days).read(["id"])) == 300
    assert sum(row_counts) == 300


def test_one_csv_file_trains_by_day_and_scores_one_day(make_project, tmp_path):
    history = make_history()
    saved = history.assign(day=history.day.map("{:%Y%m%d}".format))
    saved.to_csv(tmp_path / "history.csv", index=False)
    project = create_history_project(make_project, {"path": "history.csv", "date_column": "day"})
    job_input = Context(project).open_input("customers")

    problem = load_check_problem(Context(project), "churn", DAY)
    run_command(project, "check")
    run_command(project, "train", "churn", "--date", DAY - timedelta(1))
    run_command(project, "promote", "churn", "--date", DAY, "--force")
    run_command(project, "score", "--date", DAY)

    assert get_default_run_date(project, "churn") == DAY
    assert [feature.name for feature in problem.features] == ["spend", "plan"]
    assert len(problem.data) == 800
    assert set(problem.data.days[problem.split.holdout_mask].tolist()) == {DAY, DAY - timedelta(1)}
    assert sorted(pd.read_parquet(tmp_path / f"scores/date={DAY}").id.astype(int)) == [*range(100)]
    assert "auc" in run_command(project, "monitor", "--date", DAY).lower()
    assert job_input.has_data(DAY)
    assert "no data at" in job_input.get_not_ready_reason(DAY + timedelta(1))
    with pytest.raises(DataError, match="has no rows for 2024-03-11"):
        run_command(project, "score", "--date", date(2024, 3, 11))


def test_init_sets_the_date_column_of_snapshots_and_only_proposes_others(tmp_path):
    history = make_history()
    history.to_csv(tmp_path / "history.csv", index=False)
    history.assign(id=history.index).to_csv(tmp_path / "customers.csv", index=False)

    create_project(tmp_path / "a", str(tmp_path / "history.csv"), "ordered")
    result = create_project(tmp_path / "b", str(tmp_path / "customers.csv"), "ordered")

    project = load_project(tmp_path / "a")
    job = project.settings.jobs["daily"]
    assert (job.keys, job.input.date_column) == (["id"], "day")
    assert project.models["ordered"].data == job.input
    assert not load_project(tmp_path / "b").models["ordered"].is_dated
    assert any('date_column: "day"' in note for note in result.notes)


@pytest.mark.integration
@pytest.mark.parametrize(
    "data",
    [
        {"table": "label_snapshots", "date_column": "day"},
        {"sql": "SELECT id, spend FROM label_snapshots WHERE day = :date"},
    ],
)
def test_training_reads_catalog_tables_and_queries(make_project, tmp_path, spark, data):
    snapshots = make_snapshots()
    orders = make_orders(snapshots)
    for name, frame in (("label_snapshots", snapshots), ("label_orders", orders)):
        frame.to_parquet(tmp_path / f"{name}.parquet", index=False, coerce_timestamps="us")
        spark.read.parquet(str(tmp_path / f"{name}.parquet")).createOrReplaceTempView(name)
    labels = EVENTS | {"events": {"table": "label_orders"}}
    project = make_project({"churn": MODEL | {"data": data, "labels": labels, "window": 9}})

    assert read_labels(project) == compute_expected_labels(snapshots, orders, DAY - timedelta(4))
    gc.collect()
    assert list((tmp_path / ".nightscore/_training").iterdir()) == []


@pytest.mark.integration
def test_spark_selects_the_same_day_of_an_instant(tmp_path, spark):
    times = pd.date_range("2024-03-09", periods=72, freq="h", tz="UTC", unit="us")
    pd.DataFrame({"id": range(72), "day": times}).to_parquet(tmp_path / "h.parquet")
    path = str(tmp_path / "h.parquet")
    rows = SparkSource(path, "", lambda session: session.read.parquet(path))

    selected = filter_days(rows, "day", [DAY], DAY_COLUMN.timezone).load(spark).toArrow()

    expected = select_days(open_source(path), DAY_COLUMN, [DAY]).read(["id"])
    assert selected["id"].to_pylist() == expected["id"].to_pylist() == [*range(23, 47)]
