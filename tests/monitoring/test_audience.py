"""Suppression lists, duplicate removal and control groups of `top`."""

import json
import uuid
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import nightscore
from nightscore.context import Context
from nightscore.errors import DataError, SettingsError
from nightscore.execution.local import LocalExecutor
from nightscore.scoring import top_k
from nightscore.scoring.audience import SuppressionList, assign_control_group
from nightscore.steps.score import score_day
from nightscore.tables.readers import open_source
from operations.fixtures import promote_new_version, read_scores
from support import CHURN, DAY, make_customers, run_command, write_days, write_parquet

UUID = uuid.UUID(int=2**127 + 10)


def select_rows(tmp_path, table, count, exclude=None):
    pq.write_table(table, tmp_path / "scores.parquet")
    rows = open_source(str(tmp_path / "scores.parquet"))
    selector = top_k.TopKSelector(["id"], table.column_names[1:-1], "score", None)
    histogram = selector.build_histogram(LocalExecutor(), rows)
    return selector.select_rows(LocalExecutor(), rows, histogram, count, exclude)


@pytest.mark.parametrize("count", [1, 50, 5000])
def test_selection_equals_filtered_and_deduplicated_sort(tmp_path, count):
    rng = np.random.default_rng(count)
    ids = rng.integers(0, 2000, 6000)
    frame = pd.DataFrame({"id": ids, "plan": rng.choice(["a", None], 6000), "score": ids // 7 / 9})
    frame.loc[ids % 11 == 0, "score"] = np.nan
    selection = select_rows(
        tmp_path, pa.table(frame), count, lambda table: table["id"].to_numpy() > 900
    )
    expected = frame.dropna(subset="score").query("id <= 900").drop_duplicates()
    expected = expected.sort_values(["score", "id", "plan"], ascending=[False, True, True])[:count]
    pd.testing.assert_frame_equal(selection.table.to_pandas(), expected.reset_index(drop=True))
    distinct = frame.dropna(subset="score").drop_duplicates()
    excluded = distinct.query(f"id > 900 and score > {expected.score.min()}")
    assert selection.excluded_count == len(excluded)


def test_rows_that_differ_only_in_nested_column_are_distinct(tmp_path):
    table = pa.table({"id": [1] * 4, "tags": [[1], [2], [1], None], "score": [0.5] * 4})
    selection = select_rows(tmp_path, table, 4)
    assert selection.table["tags"].to_pylist() == [[1], [2], None]
    assert selection.duplicate_count == 1


def test_selection_raises_when_search_limit_is_reached(tmp_path, monkeypatch):
    monkeypatch.setattr(top_k, "MAX_CANDIDATE_ROWS", 10)
    table = pa.table({"id": [1] * 20 + [2], "score": [0.5] * 21})
    with pytest.raises(DataError, match="Only 1 of the 10 highest-scoring rows"):
        select_rows(tmp_path, table, 2)


@pytest.mark.parametrize(
    ("keys", "listed"),
    [
        (pa.array([123, 12], pa.int32()), "00123"),
        (pa.array([123, None]), " 123.0"),
        (pa.array([2**63 - 1, 2**63 - 2]), str(2**63 - 1)),
        (pa.array(["00123", "123"]), "00123"),
        (pa.array(["00123", "00124"]), [123]),
        (pa.array([123, 12]), [123.0, None]),
        (pa.array([date(2024, 3, 1), date(2024, 3, 2)]), "2024-03-01"),
        (pa.array([UUID.bytes, bytes(16)], pa.uuid()), str(UUID).upper()),
    ],
)
def test_suppression_list_matches_key_of_other_type(tmp_path, keys, listed):
    if isinstance(listed, str):
        path = tmp_path / "list.csv"
        path.write_text(f"ID,note\n{listed},opted out\n,no key\n")
    else:
        path = tmp_path / "list.parquet"
        pq.write_table(pa.table({"id": listed}), path)
    suppressed = SuppressionList.from_location(str(path), ["id", "product"])
    audience = pa.table({"id": keys, "product": ["a", "b"]})
    assert suppressed.find_matches(audience).tolist() == [True, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [("customer\n1\n", "none of the job's keys 'id'"), ("id\n1.2E+15\n", r"1\.2E\+15")],
)
def test_suppression_list_rejects_unusable_keys(tmp_path, text, message):
    path = tmp_path / "list.csv"
    path.write_text(text)
    with pytest.raises(DataError, match=message):
        SuppressionList.from_location(str(path), ["id"]).find_matches(pa.table({"id": [1]}))


def test_control_group_depends_only_on_key_and_model():
    ids = np.arange(20_000)

    def assign(values, name="churn", fraction=0.1):
        return assign_control_group(pa.table({"id": values}), ["id"], name, fraction)

    is_control = assign(ids)
    assert np.flatnonzero(is_control)[:5].tolist() == [2, 7, 49, 64, 66]  # must never change
    assert is_control.mean() == pytest.approx(0.1, abs=0.01)
    assert (assign(ids[::-3].astype(str)) == is_control[::-3]).all()
    assert assign(ids, fraction=0.2)[is_control].all()
    assert assign(ids, "upsell")[is_control].mean() == pytest.approx(0.1, abs=0.03)


def test_top_command_applies_exclusions_and_control(make_project, tmp_path):
    project = make_project({"churn": CHURN})
    write_days(tmp_path, 1)
    write_parquet(tmp_path / f"features/date={DAY}", make_customers())
    promote_new_version(project, 1, DAY)
    score_day(Context(project), "customers", DAY)
    ordered = read_scores(project, DAY).sort_values(["churn", "id"], ascending=[False, True])
    ordered[["id"]][:60:2].to_csv(tmp_path / "list.csv", index=False)
    options = ["--percent=25", "--exclude=list.csv", "--control=0.3", "--json"]
    result = json.loads(run_command(project, "top", "churn", *options))
    actual = pd.read_parquet(tmp_path / result["file"])
    assert actual.id.tolist() == [*ordered.id[1:60:2], *ordered.id[60:130]]
    assert actual["rank"].tolist() == list(range(1, 101))
    assert (result["excluded"], result["control"]) == (30, actual.is_control.sum())

    api = nightscore.Project(tmp_path)
    output_path = tmp_path / "all.parquet"
    api.top("churn", n=400, out=output_path, control=0.3)
    assert len(actual.merge(pd.read_parquet(output_path), on=["id", "is_control"])) == 100
    with pytest.raises(SettingsError, match="between 0 and 1"):
        api.top("churn", n=1, control=10)
    with pytest.raises(DataError, match="audience is empty"):
        api.top("churn", n=1, exclude=output_path)
