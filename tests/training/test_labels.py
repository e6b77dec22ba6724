"""Labels from an events table, and from a separate table."""

import pickle
from datetime import timedelta

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from nightscore.context import Context
from nightscore.errors import DataError, SettingsError
from nightscore.steps.monitor import measure_accuracy
from nightscore.steps.train import train_without_registering
from nightscore.steps.training_data import load_check_problem, open_dataset
from snapshots import (
    EVENTS,
    HORIZON,
    MODEL,
    compute_expected_labels,
    make_orders,
    make_snapshots,
    read_labels,
    write_partitions,
)
from support import DAY, run_command, write_parquet

# The orders end on DAY, which may be incomplete, so the last complete horizon ends a day earlier.
LAST_LABELED_DAY = DAY - timedelta(HORIZON + 1)
TABLE_MODEL = MODEL | {"labels": {"data": "labels/date={date}"}, "label_delay": HORIZON}


@pytest.fixture
def snapshots(tmp_path):
    frame = make_snapshots()
    write_partitions(tmp_path / "features", frame)
    return frame


@pytest.fixture
def orders(tmp_path, snapshots):
    frame = make_orders(snapshots)
    write_parquet(tmp_path / "orders", frame)
    return frame


def get_notes(project):
    return " ".join(load_check_problem(Context(project), "churn", DAY).notes)


@pytest.mark.parametrize("data", [MODEL["data"], {"path": "all", "date_column": "day"}])
def test_event_labels_equal_the_definition(make_project, tmp_path, snapshots, orders, data):
    write_parquet(tmp_path / "all", snapshots.sample(frac=1, random_state=0))
    project = make_project({"churn": MODEL | {"data": data}})

    assert project.models["churn"].label_delay == HORIZON
    assert read_labels(project) == compute_expected_labels(snapshots, orders, LAST_LABELED_DAY)


def test_where_selects_events_and_negate_inverts_labels(make_project, snapshots, orders):
    labels = EVENTS | {"where": "amount >= 50", "negate": True}
    expected = compute_expected_labels(snapshots, orders[orders.amount >= 50], LAST_LABELED_DAY)

    actual = read_labels(make_project({"churn": MODEL | {"labels": labels}}))

    assert actual == {row: 1 - label for row, label in expected.items()}


@pytest.mark.parametrize(("timezone", "day_offset"), [("UTC", 0), ("America/New_York", -1)])
def test_an_instant_has_its_day_in_the_schedule_time_zone(
    make_project, tmp_path, snapshots, timezone, day_offset
):
    times = ["2024-01-01T12:00:00Z", "2024-03-05T01:00:00Z", "2024-03-20T12:00:00Z"]
    write_parquet(
        tmp_path / "orders", pd.DataFrame({"id": [1, 7, 1], "ordered_at": pd.to_datetime(times)})
    )
    event_day = DAY.replace(day=5) + timedelta(day_offset)

    labels = read_labels(make_project({"churn": MODEL}, schedule={"timezone": timezone}))

    positive_rows = {row for row, label in labels.items() if label}
    assert positive_rows == {(7, event_day - timedelta(n + 1)) for n in range(HORIZON)}


def test_csv_events_with_padded_keys_match_integer_keys(make_project, tmp_path, snapshots, orders):
    orders.assign(id=orders.id.map("{:05}".format)).to_csv(tmp_path / "orders.csv", index=False)
    project = make_project({"churn": MODEL | {"labels": EVENTS | {"events": "orders.csv"}}})

    assert read_labels(project) == compute_expected_labels(snapshots, orders, LAST_LABELED_DAY)


def test_days_outside_the_range_of_the_events_have_no_labels(
    make_project, tmp_path, snapshots, orders
):
    order_days = orders.ordered_at.dt.date
    arrived = orders[order_days.between(DAY - timedelta(8), DAY - timedelta(2))]
    future = pd.DataFrame({"id": [1], "ordered_at": [pd.Timestamp("2200-01-01")], "amount": [1]})
    write_parquet(tmp_path / "orders", pd.concat([arrived, future]))
    project = make_project({"churn": MODEL})

    days = {day for _, day in read_labels(project)}

    assert days == {DAY - timedelta(offset) for offset in (9, 8, 7, 6)}
    assert "Left out 5 of 9 days" in get_notes(project)


def test_a_missing_event_partition_removes_the_days_that_need_it(make_project, tmp_path, snapshots):
    orders = make_orders(snapshots)
    partitioned = orders.assign(day=orders.ordered_at.dt.date)
    missing_day = DAY - timedelta(5)
    write_partitions(tmp_path / "orders", partitioned[partitioned.day != missing_day])
    labels = EVENTS | {"events": "orders/date={date}"}
    expected = compute_expected_labels(snapshots, orders, DAY - timedelta(HORIZON))

    actual = read_labels(make_project({"churn": MODEL | {"labels": labels}}))

    assert actual == {
        (key, day): label
        for (key, day), label in expected.items()
        if not 0 < (missing_day - day).days <= HORIZON
    }


def test_stale_events_raise(make_project, tmp_path, orders):
    write_parquet(tmp_path / "orders", orders.assign(ordered_at=pd.Timestamp("2023-01-01")))

    with pytest.raises(DataError, match=r"No day from .* has complete labels in orders"):
        read_labels(make_project({"churn": MODEL}))


def test_unmatched_and_incomplete_events_are_reported(make_project, tmp_path, orders):
    time = pd.Timestamp(DAY - timedelta(5))
    extra = pd.DataFrame({"id": [900, 901, None, 3], "ordered_at": [time, time, time, None]})
    write_parquet(tmp_path / "orders", pd.concat([orders, extra]))

    notes = get_notes(make_project({"churn": MODEL}))

    assert "Ignored 2 events with a null key or time" in notes
    assert f"2 match no row of {LAST_LABELED_DAY}" in notes


@pytest.mark.parametrize("data", [MODEL["data"], {"path": "all", "date_column": "day"}])
@pytest.mark.parametrize("table", ["labels/date={date}", {"path": "l.csv", "date_column": "day"}])
def test_label_table_is_joined_by_key_and_day(make_project, tmp_path, snapshots, data, table):
    write_parquet(tmp_path / "all", snapshots)
    labels = snapshots.assign(ordered=(snapshots.id + snapshots.index) % 3 == 0)
    labels = labels[["id", "day", "ordered"]].astype({"ordered": int})
    conflicting = labels[labels.id == 1].assign(ordered=lambda rows: 1 - rows.ordered)
    unknown = labels[labels.id == 2].assign(id=900)
    stored = pd.concat([labels[labels.id != 0], labels[labels.id == 2], conflicting, unknown])
    write_partitions(tmp_path / "labels", stored)
    stored.to_csv(tmp_path / "l.csv", index=False)
    project = make_project({"churn": TABLE_MODEL | {"data": data, "labels": {"data": table}}})
    expected = labels[(labels.id > 1) & (labels.day <= DAY - timedelta(HORIZON))]

    assert read_labels(project) == expected.set_index(["id", "day"]).ordered.to_dict()
    notes = get_notes(project)
    assert "Dropped 18 rows with no label" in notes
    assert "9 keys have conflicting labels" in notes
    assert "1 match no row" in notes


@pytest.mark.parametrize("model", [MODEL, TABLE_MODEL])
def test_sample_applies_before_the_join(make_project, tmp_path, snapshots, orders, model):
    expected = compute_expected_labels(snapshots, orders, LAST_LABELED_DAY)
    labels = pd.Series(expected, name="ordered").rename_axis(["id", "day"]).reset_index()
    write_partitions(tmp_path / "labels", labels)

    actual = read_labels(make_project({"churn": model | {"sample": {"max_rows": 40}}}))

    assert 90 < len(actual) < 150
    assert actual.items() <= expected.items()
    assert len({key for key, _ in actual}) > 40  # rows are sampled, not keys


def test_workers_receive_no_hash_table_and_build_the_same_labels(make_project, orders):
    dataset = open_dataset(Context(make_project({"churn": MODEL})), "churn", DAY)
    split = dataset.plan_splits(["id"])[0]
    [expected] = split.iter_batches(["id"])

    payload = pickle.dumps(split)
    [actual] = pickle.loads(payload).iter_batches(["id"])

    assert b"pandas" not in payload
    assert actual.table == expected.table


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label_delay": 2}, "shorter than labels.horizon"),
        ({"data": "all.csv"}, "labels.events needs dated data"),
        ({"task": "regression"}, "gives 0 or 1"),
        ({"labels": {"events": "orders"}}, "events needs time_column"),
        ({"labels": {"data": "labels.csv"}}, "only one of data and labels.data is dated"),
        ({"labels": {"data": "l/{date}", "negate": True}}, "negate goes with events"),
    ],
)
def test_invalid_label_settings_raise(make_project, settings, message):
    with pytest.raises(SettingsError, match=message):
        make_project({"churn": MODEL | settings})


@pytest.mark.parametrize("model", [MODEL, TABLE_MODEL, MODEL | {"weight": "spend"}])
def test_realized_accuracy_uses_the_training_labels(
    make_project, tmp_path, snapshots, orders, model
):
    expected = compute_expected_labels(snapshots, orders, LAST_LABELED_DAY)
    labels = pd.Series(expected, name="ordered").rename_axis(["id", "day"]).reset_index()
    write_partitions(tmp_path / "labels", labels)
    project = make_project({"churn": model})
    day = LAST_LABELED_DAY
    run_command(project, "train", "churn", "--date", day)
    run_command(project, "promote", "churn", "--date", day, "--force")
    for scored_day in (day, day + timedelta(1)):
        run_command(project, "score", "--date", scored_day)

    [record] = measure_accuracy(Context(project), "customers", DAY)

    rows = pd.read_parquet(tmp_path / f"scores/date={day}").merge(snapshots[snapshots.day == day])
    y_true = [expected[key, day] for key in rows.id]
    weights = rows.spend if "weight" in model else None
    assert record.date == day
    assert record.metrics["auc"] == pytest.approx(
        roc_auc_score(y_true, rows.churn, sample_weight=weights)
    )
    assert list(measure_accuracy(Context(project), "customers", DAY)) == []


@pytest.mark.integration
def test_spark_engine_fits_the_same_rows_and_labels(
    make_project, tmp_path, spark, snapshots, orders
):
    write_parquet(tmp_path / "all", snapshots)
    model = MODEL | {
        "algorithm": "logistic_regression",
        "params": {"reg_param": 0.1},
        "data": {"path": "all", "date_column": "day"},
        "where": "plan <> 'free'",
        "refit": False,
    }
    project = make_project({"local": model, "spark": model | {"engine": "spark"}})

    expected, actual = (
        train_without_registering(Context(project), name, DAY) for name in project.models
    )

    assert actual.row_counts == expected.row_counts
    assert actual.metrics["log_loss"] == pytest.approx(expected.metrics["log_loss"], abs=1e-4)
