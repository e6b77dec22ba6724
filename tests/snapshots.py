"""Daily snapshots of the same customers, and their orders."""

from datetime import timedelta

import numpy as np
import pandas as pd

from nightscore.context import Context
from nightscore.steps.training_data import open_dataset
from support import DAY, write_parquet

HORIZON = 3
EVENTS = {"events": "orders", "time_column": "ordered_at", "horizon": f"{HORIZON}d"}
MODEL = {
    "algorithm": "xgboost",
    "data": "features/date={date}",
    "label": "ordered",
    "labels": EVENTS,
    "params": {"num_boost_round": 5, "max_depth": 2},
}


def list_days(count, last=DAY):
    return [last - timedelta(offset) for offset in reversed(range(count))]


def make_snapshots(day_count=12, customer_count=60):
    """A customer's `spend` is its daily probability of an order."""
    customers = pd.DataFrame({"id": np.arange(customer_count)})
    customers["spend"] = (customers.id % 10) / 20
    customers["plan"] = np.array(["free", "pro", "team"])[customers.id % 3]
    return customers.merge(pd.DataFrame({"day": list_days(day_count)}), how="cross")


def make_orders(snapshots, seed=0):
    rng = np.random.default_rng(seed)
    rows = snapshots[rng.random(len(snapshots)) < snapshots.spend]
    seconds = pd.to_timedelta(rng.integers(0, 86_400, len(rows)), "s")
    return pd.DataFrame(
        {
            "id": rows.id,
            "ordered_at": pd.to_datetime(rows.day) + seconds,
            "amount": rng.integers(1, 100, len(rows)),
        }
    )


def write_partitions(directory, frame):
    for day, rows in frame.groupby("day"):
        write_parquet(directory / f"date={day}", rows.drop(columns="day"))


def read_labels(project, day=DAY, name="churn"):
    """Return the label of each (id, day) that model `name` would train on."""
    label = project.models[name].label
    batch = open_dataset(Context(project), name, day).read_all(["id"])
    keys = zip(map(int, batch.table["id"].to_pylist()), batch.days.tolist(), strict=True)
    labels = dict(zip(keys, batch.table[label].to_pylist(), strict=True))
    assert len(labels) == len(batch)
    return labels


def compute_expected_labels(snapshots, orders, last_day):
    """The definition, row by row."""
    order_days = set(zip(orders.id, orders.ordered_at.dt.date, strict=True))
    return {
        (key, day): int(any((key, day + timedelta(n + 1)) in order_days for n in range(HORIZON)))
        for key, day in zip(snapshots.id, snapshots.day, strict=True)
        if day <= last_day
    }
