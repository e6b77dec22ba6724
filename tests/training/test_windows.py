"""Irregular labeled data: incomplete days, new columns, partitions and repeated keys."""

import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import nightscore
from nightscore.config.project import load_project
from nightscore.context import Context
from nightscore.errors import DataError, SettingsError
from nightscore.scaffold.project import create_project
from nightscore.steps.check import check_project
from nightscore.steps.training_data import open_dataset
from nightscore.tables.readers import get_column_types, open_source
from nightscore.training.preparation import load_problem
from operations.fixtures import offset_day
from support import CHURN, DAY, LINEAR, make_customers, write_days, write_parquet

FEATURES = ["spend", "visits", "active", "plan"]


def load_only_problem(project):
    [name] = project.models
    dataset = open_dataset(Context(project), name, DAY)
    return load_problem(dataset, project.get_model(name), project.get_model_keys(name))


def make_text_label_rows(seed=0):
    rows = make_customers(seed=seed)
    return rows.assign(churned=rows.churned.map({0: "no", 1: "yes"}))


@pytest.mark.parametrize(
    "newest",
    [
        make_text_label_rows().assign(churned=None).to_csv(index=False),
        make_text_label_rows().assign(plan=None).to_csv(index=False),
        make_text_label_rows()[:0].to_csv(index=False),
        "",
    ],
    ids=["no labels yet", "an empty column", "only a header", "no bytes"],
)
def test_incomplete_newest_day_does_not_determine_types(make_project, tmp_path, newest):
    for days_ago in (1, 2, 3):
        make_text_label_rows(days_ago).to_csv(
            tmp_path / f"{offset_day(-days_ago)}.csv", index=False
        )
    (tmp_path / f"{DAY}.csv").write_text(newest)
    problem = load_only_problem(make_project({"churn": CHURN | {"data": "{date}.csv"}}))
    assert [feature.name for feature in problem.features] == FEATURES
    assert (problem.features[-1].levels, problem.classes) == (
        ("basic", "plus", "pro"),
        ("no", "yes"),
    )


def test_new_column_is_excluded_until_first_day_has_it(make_project, tmp_path):
    write_days(tmp_path, 3)
    write_parquet(tmp_path / f"labelled/date={DAY}", make_customers().assign(extra=1.0, plan=None))
    problem = load_only_problem(make_project({"churn": CHURN}))
    assert [feature.name for feature in problem.features] == FEATURES
    assert problem.notes == ["Left out 'extra': the window's first day lacks it."]


def test_integer_code_is_one_level_with_or_without_nulls(make_project, tmp_path):
    rows = make_customers().assign(region=np.arange(400) % 3)
    rows.to_csv(tmp_path / f"{offset_day(-1)}.csv", index=False)
    rows.assign(region=rows.region.mask(rows.id == 5)).to_csv(tmp_path / f"{DAY}.csv", index=False)
    model = CHURN | {"data": "{date}.csv", "categorical": ["region"], "holdout": 0}
    region = load_only_problem(make_project({"churn": model})).features[-1]
    assert region.levels == ("0", "1", "2")
    scored = open_source(str(tmp_path / f"{DAY}.csv"), None, get_column_types([region])).read(
        ["region"]
    )
    assert scored["region"][:3].to_pylist() == ["0", "1", "2"]


def test_init_reads_partitioned_csv_whose_label_equals_column_name(tmp_path):
    for days_ago in (0, 1):
        (directory := tmp_path / f"data/date={offset_day(-days_ago)}").mkdir(parents=True)
        rows = make_customers(seed=days_ago).drop(columns="id")
        rows.assign(spam=rows.pop("churned").map({0: "ham", 1: "spam"})).to_csv(directory / "a.csv")
    created = create_project(tmp_path / "new", str(tmp_path / "data"), "spam")
    assert any("date={date}" in note for note in created.notes)
    problem = load_only_problem(load_project(created.directory))
    assert [feature.name for feature in problem.features][:4] == FEATURES
    assert len(problem.data) == 800


def test_holdout_keeps_all_rows_of_key_together(make_project, tmp_path):
    keys = [uuid.UUID(int=number // 10).bytes for number in range(1000)]
    table = pa.table(make_customers(1000).drop(columns="id")).append_column(
        "id", pa.array(keys, pa.uuid())
    )
    pq.write_table(table, tmp_path / "rows.parquet")
    holdout_mask = load_only_problem(
        make_project({"churn": CHURN | {"data": "rows.parquet"}})
    ).split.holdout_mask
    assert set(pd.Series(holdout_mask).groupby(keys).mean()) == {0, 1}


@pytest.mark.parametrize("first", [0, 2**62])
def test_holdout_is_same_in_every_file_format(make_project, tmp_path, first):
    rows = make_customers().eval(f"id = id + {first}")
    rows.to_parquet(tmp_path / "a.parquet")
    rows.to_csv(tmp_path / "b.csv", index=False)
    rows.assign(id=rows.id.map("{:025}".format)).to_csv(tmp_path / "c.csv", index=False)
    holdout_mask = [
        load_only_problem(
            make_project({"churn": CHURN | {"data": name}})
        ).split.holdout_mask.tolist()
        for name in ("a.parquet", "b.csv", "c.csv")
    ]
    assert holdout_mask[0] == holdout_mask[1] == holdout_mask[2]
    assert 60 < sum(holdout_mask[0]) < 100


def test_corrupt_newest_day_does_not_turn_numbers_into_levels(make_project, tmp_path):
    make_customers().to_csv(tmp_path / f"{offset_day(-1)}.csv", index=False)
    make_customers().assign(visits="#REF!").to_csv(tmp_path / f"{DAY}.csv", index=False)
    with pytest.raises(DataError, match="'visits' contains '#REF!'"):
        load_only_problem(make_project({"churn": CHURN | {"data": "{date}.csv"}}))


def test_date_partition_is_not_feature(make_project, tmp_path):
    write_days(tmp_path, 3)
    problem = load_only_problem(make_project({"churn": CHURN | {"data": "labelled"}}))
    assert [feature.name for feature in problem.features] == FEATURES
    assert "date={date}" in problem.notes[0]


def test_init_detects_ids_and_na_labels(tmp_path):
    rows = (
        make_text_label_rows()
        .rename(columns={"spend": "price_index"})
        .eval("customer_id = id // 4")
    )
    rows = rows.assign(churned=rows.churned.mask(rows.id < 9)).drop(columns="id")
    rows.to_csv(tmp_path / "from_r.csv", index=False, na_rep="NA")
    created = create_project(tmp_path / "new", str(tmp_path / "from_r.csv"), "churned")
    assert (created.task, created.key) == ("binary", "row_number")
    assert "'customer_id' repeats" in created.notes[1]
    problem = load_only_problem(load_project(created.directory))
    assert (len(problem.data), problem.features[0].name) == (391, "price_index")


def test_key_can_also_be_excluded():
    model = nightscore.train(make_customers(), "churned", keys="id", exclude=["id"])
    assert model.feature_names == FEATURES


def test_check_accepts_vector_only_model_and_reports_missing_passthrough(make_project, tmp_path):
    (tmp_path / "rows.svm").write_text(
        "".join(f"{n % 2} {1 + n % 4}:1 90000:1\n" for n in range(99))
    )
    write_days(tmp_path, 1)
    job = {"input": "features/date={date}", "keys": ["id"], "models": ["other"], "output": "out"}
    model = LINEAR | {"data": "rows.svm", "label": "label"}
    job |= {"models": ["wide"], "checks": {"ignore": ["featurs"]}}
    project = make_project({"wide": model}, jobs={"customers": job | {"passthrough": ["nope"]}})
    messages = {
        (item.subject, item.level): item.message for item in check_project(Context(project), DAY)
    }
    assert ("model wide", "ok") in messages
    assert "Did you mean 'features'" in messages["job customers", "warning"]
    assert "'nope' is missing" in messages["job customers", "error"]


def test_cron_rejects_invalid_hour(make_project):
    with pytest.raises(SettingsError, match="25 for its hour"):
        make_project({}, schedule={"cron": "0 25 * * *"})
    assert make_project({}, schedule={"cron": "*/90 0-23 31 12 5#3"})


def test_init_accepts_pandas_index_in_some_files(tmp_path):
    (directory := tmp_path / "rows").mkdir()
    make_customers(2000).dropna().to_parquet(directory / "a.parquet")
    make_customers(seed=1).to_parquet(directory / "b.parquet")
    created = create_project(tmp_path / "new", str(directory), "churned")
    assert [
        feature.name for feature in load_only_problem(load_project(created.directory)).features
    ] == FEATURES


def test_train_accepts_interval_and_sparse_columns_and_warns_of_unused():
    rows = make_customers()
    frame = rows.assign(spend=pd.cut(rows.spend, 4), seen=pd.Timestamp(DAY))
    frame = pd.get_dummies(frame, columns=["plan"], sparse=True)
    with pytest.warns(UserWarning, match="Left out 'seen'"):
        model = nightscore.train(frame, "churned", keys="id")
    assert len(model.features[0].levels) == 4
    plain = pd.get_dummies(rows.assign(spend=frame.spend.astype(str)), columns=["plan"])
    np.testing.assert_array_equal(model.predict(frame), model.predict(plain))
