"""Days that fail the checks stay out of training, baselines and the gate, until a release."""

import numpy as np
import pandas as pd
import pytest

from nightscore.context import Context
from nightscore.errors import DataError, PublishBlockedError
from nightscore.model_refs import resolve_models
from nightscore.monitoring import screening
from nightscore.steps.promote import promote_version
from nightscore.steps.score import release_day, score_day
from nightscore.steps.train import train_model
from nightscore.steps.training_data import open_dataset
from operations.fixtures import offset_day
from support import DAY, LINEAR, make_customers, write_parquet

FAULTS = {
    "null": lambda rows: rows.assign(spend=np.nan),
    "mostly null text": lambda rows: rows.assign(plan=rows.plan.where(rows.index % 10 == 0)),
    "scaled": lambda rows: rows.assign(spend=rows.spend * 100),
    "swapped": lambda rows: rows.assign(spend=rows.visits * 1.0, visits=rows.spend),
    "doubled": lambda rows: pd.concat([rows, rows]),
    "truncated": lambda rows: rows[:100],
}


def make_day(offset, fault=None):
    rows = make_customers(600, seed=100 + offset).fillna({"plan": "basic"})
    rows["spend"] += 6
    return FAULTS[fault](rows) if fault else rows


def write_day(root, offset, fault=None, tables=("labelled", "features")):
    for table in tables:
        write_parquet(root / f"{table}/date={offset_day(offset)}", make_day(offset, fault))


def list_offsets(context, run_offset):
    return [(day - DAY).days for day in open_dataset(context, "churn", offset_day(run_offset)).days]


def train_champion(context, offset):
    result = train_model(context, "churn", offset_day(offset))
    promote_version(context, "churn", version_number=result.version, force=True)
    return result


@pytest.mark.parametrize("layout", ["partitions", "date column"])
def test_first_training_excludes_unscored_broken_days(make_project, tmp_path, layout):
    faults = dict(zip(range(4, 16, 2), FAULTS, strict=True))
    settings = LINEAR
    if layout == "partitions":
        for offset in range(16):
            write_day(tmp_path, offset, faults.get(offset), ["labelled"])
    else:
        days = [make_day(n, faults.get(n)).assign(day=offset_day(n)) for n in range(16)]
        write_parquet(tmp_path / "history", pd.concat(days))
        settings = LINEAR | {"data": {"path": "history", "date_column": "day"}}
    context = Context(make_project({"churn": settings}))
    assert list_offsets(context, 15) == [offset for offset in range(16) if offset not in faults]


def test_retraining_does_not_lift_a_block_until_the_change_is_released(make_project, tmp_path):
    for offset in range(8):
        write_day(tmp_path, offset, "scaled" if offset > 3 else None)
    context = Context(make_project({"churn": LINEAR | {"window": 7, "holdout": 0}}))
    train_champion(context, 3)
    score_day(context, "customers", offset_day(3))
    with pytest.raises(PublishBlockedError):
        score_day(context, "customers", offset_day(4))

    result = train_champion(context, 6)  # day 4 is blocked, and nobody has scored days 5 and 6

    assert "Left out 3 of 7 days, which fail the checks" in result.notes[0]
    [champion] = resolve_models(["churn"], context.project)
    assert champion.baseline.features["spend"].histogram.rows == 4 * 600
    with pytest.raises(PublishBlockedError, match="'spend' has changed scale"):
        score_day(context, "customers", offset_day(6))

    release_day(context, "customers", offset_day(6))
    assert list_offsets(context, 7) == [1, 2, 3, 5, 6, 7]
    score_day(context, "customers", offset_day(7))
    for offset in range(8, 16):  # the release leaves the window
        write_day(tmp_path, offset, "scaled")
    assert list_offsets(context, 15) == list(range(9, 16))
    train_champion(context, 15)
    assert score_day(context, "customers", offset_day(15)).manifest["checks"] == []


def test_broken_labeled_rows_of_a_published_day_are_excluded(make_project, tmp_path, monkeypatch):
    for offset in range(12):
        write_day(tmp_path, offset)
    context = Context(make_project({"churn": LINEAR}))
    train_champion(context, 10)
    score_day(context, "customers", offset_day(11))
    scanned_days = []
    scan_days = screening.scan_days

    def record_scan(executor, dataset, *arguments):
        scanned_days.append(dataset.days)
        return scan_days(executor, dataset, *arguments)

    monkeypatch.setattr(screening, "scan_days", record_scan)
    assert list_offsets(context, 10) == list(range(11))
    assert scanned_days == []  # the champion has trained on these very files
    for fault in ("null", "scaled", "swapped", "doubled"):
        write_day(tmp_path, 11, fault, ["labelled"])
        assert list_offsets(context, 11) == list(range(11))
    assert scanned_days[0] == [offset_day(offset) for offset in range(4, 12)]

    write_day(tmp_path, 11, "null", ["labelled"])
    job = context.project.settings.jobs["customers"].model_dump(exclude_unset=True)
    for model, checks in [({"exclude": ["spend"]}, {}), ({}, {"ignore": ["spend"]})]:
        project = make_project(
            {"churn": LINEAR | model}, jobs={"customers": job | {"checks": checks}}
        )
        assert list_offsets(Context(project), 11) == list(range(12))
    with pytest.raises(DataError, match=r"no labeled day to use.*'spend' is null in all"):
        list_offsets(Context(make_project({"churn": LINEAR | {"window": 1}})), 11)


def test_first_training_keeps_a_recurring_pattern(make_project, tmp_path):
    for offset in range(21):
        write_day(tmp_path, offset, "truncated" if offset % 7 > 4 else None, ["labelled"])
    assert list_offsets(Context(make_project({"churn": LINEAR})), 20) == list(range(21))
