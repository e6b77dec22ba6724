"""Audiences compared with a full sort in pandas, and their reasons with XGBoost's SHAP values."""

import csv
import json
from datetime import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st

from nightscore.context import Context
from nightscore.errors import DataError, SettingsError
from nightscore.model_refs import resolve_models
from nightscore.scoring import top_k
from nightscore.steps.monitor import measure_accuracy
from nightscore.steps.promote import promote_version
from nightscore.steps.score import score_day
from nightscore.steps.top import write_top_rows
from nightscore.steps.train import train_model
from nightscore.tables import splits
from nightscore.tables.csv_export import write_csv
from operations.fixtures import (
    make_linear_model,
    offset_day,
    promote_new_version,
    read_scores,
    register_version,
)
from support import (
    CHURN,
    DAY,
    convert_booster,
    make_customers,
    run_command,
    train_booster,
    write_parquet,
)


@pytest.fixture(params=["local", "spark"])
def executor_name(request):
    if request.param == "spark":
        request.getfixturevalue("spark")
    return request.param


def create_context(make_project, rows, models=None, executor="local", **job):
    """Write a project whose job reads `rows` from four files."""
    job = {"input": "features", "keys": ["id"], "models": ["churn"], "output": "scores"} | job
    project = make_project(models or {}, jobs={"customers": job}, executor=executor)
    for index in range(4):
        write_parquet(project.root / "features", rows[index::4], f"{index}.parquet")
    return Context(project)


def read_top_rows(context, **options):
    output_path = context.project.root / "a.parquet"
    return pd.read_parquet(write_top_rows(context, "churn", output_path, **options).output_path)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(allow_nan=False), min_size=2, max_size=30))
def test_bins_are_monotonic_in_scores(values):
    assert (np.diff(top_k._compute_bins(np.sort(values)).astype(int)) >= 0).all()


def test_top_equals_prefix_of_full_sort(make_project, tmp_path, executor_name, monkeypatch):
    monkeypatch.setattr(splits, "_MIN_TASK_BYTES", 1000)
    monkeypatch.setattr(top_k, "_MAX_ROWS_PER_ROUND", 1000)
    rows = make_customers(3000).sample(frac=1, random_state=0)
    rows["spend"] = rows.spend.round()  # produces many ties
    context = create_context(
        make_project, rows, {"churn": CHURN}, executor_name, passthrough=["plan"]
    )
    project = context.project
    promote_new_version(project, 1, DAY)
    score_day(context, "customers", DAY)
    ordered = read_scores(project, DAY).sort_values(["churn", "id"], ascending=[False, True])
    for option, count in [("--n=1", 1), ("--n=37", 37), ("--percent=7", 210), ("--n=9999", 3000)]:
        result = json.loads(run_command(project, "top", "churn", option, "--json"))
        actual = pd.read_parquet(tmp_path / result["file"])
        expected = ordered[["id", "plan", "churn"]][:count].assign(rank=np.arange(count) + 1)
        pd.testing.assert_frame_equal(actual, expected.reset_index(drop=True))


def test_top_rejects_invalid_options(make_project, tmp_path):
    rows = make_customers()
    context = create_context(make_project, rows, {"churn": CHURN})
    promote_new_version(context.project, 1, DAY)
    score_day(context, "customers", DAY)
    label_path = tmp_path / f"labelled/date={offset_day(1)}/a.csv"
    for options, message in [
        ({"count": 1, "percent": 1}, "either --n or --percent"),
        ({"percent": float("nan")}, "above 0"),
        ({"count": 1, "day": offset_day(1)}, f"The newest is {DAY}"),
        ({"count": 1, "label": "a"}, "needs a multiclass"),
        ({"count": 1, "output_path": tmp_path / "a.xlsx"}, ".parquet or .csv"),
        ({"count": 1, "output_path": tmp_path / "features/0.parquet"}, "within the table"),
        ({"count": 1, "output_path": label_path}, "within the table"),
        ({"count": 1, "output_path": tmp_path / "scores/a.csv"}, "within the table"),
    ]:
        with pytest.raises((SettingsError, DataError), match=message):
            write_top_rows(context, "churn", **options)
    context = create_context(make_project, rows, {"churn": CHURN | {"data": "stage1/{date}"}})
    output_path = tmp_path / f"stage2/{DAY}/a.csv"
    assert write_top_rows(context, "churn", output_path, count=1).row_count == 1


def assert_reasons_match(actual, feature_names, contributions):
    for rank in (1, 2):
        indices = np.argsort(-contributions, axis=1, kind="stable")[:, rank - 1]
        effects = contributions[np.arange(len(indices)), indices]
        expected_names = np.where(effects > 0, np.array(feature_names)[indices], "")
        assert actual[f"reason_{rank}"].fillna("").tolist() == expected_names.tolist()
        expected_effects = np.where(effects > 0, effects, np.nan)
        np.testing.assert_allclose(actual[f"reason_{rank}_effect"], expected_effects, atol=1e-6)


def test_reasons_match_xgboost_contributions(make_project, tmp_path, executor_name):
    rows = make_customers(2000)
    names = ["spend", "visits", "active"]
    rows["id"] = rows.id.mask(rows.spend > 1, rows.id - 1).where(rows.spend.shift(1) < 0, rows.id)
    assert rows.id.duplicated().sum() > 50  # keys with one high score and one low score
    booster = train_booster(rows[names].to_numpy(float), rows.churned, names=names, max_depth=3)
    context = create_context(
        make_project,
        rows.assign(row=range(2000)),
        executor=executor_name,
        passthrough=["row"],
        output={"delta": "scores"},
        checks={"duplicate_keys": "off"},
    )
    version_number = register_version(context.project, convert_booster(booster))
    promote_version(context, "churn", version_number=version_number, day=DAY, force=True)
    score_day(context, "customers", DAY)

    actual = read_top_rows(context, count=900, reason_count=2)

    matrix = xgboost.DMatrix(rows[names].iloc[actual.row].astype(float))
    assert_reasons_match(actual, names, booster.predict(matrix, pred_contribs=True)[:, :-1])
    write_parquet(tmp_path / "features", rows[::4].assign(row=0, visits=9), "0.parquet")
    with pytest.raises(DataError, match="no longer gives the published score"):
        read_top_rows(context, count=900, reason_count=2)


@pytest.mark.usefixtures("spark")
def test_reasons_match_linear_terms_on_sql_input(make_project, tmp_path):
    timestamps = pd.date_range(datetime(2024, 1, 1), periods=400, tz="UTC", unit="us")
    rows = make_customers(400).assign(id=timestamps)
    query = f"SELECT * FROM parquet.`{tmp_path}/features`"
    context = create_context(make_project, rows, input={"sql": query})
    promote_new_version(context.project, 1, DAY)
    score_day(context, "customers", DAY)
    actual = read_top_rows(context, count=99, reason_count=2)
    top = actual[["id"]].merge(rows)
    terms = [2 * (top.spend.fillna(1) - 1), -top.visits, top.active * 1, 2 * (top.plan == "pro")]
    assert_reasons_match(actual, ["spend", "visits", "active", "plan"], np.column_stack(terms))


def test_top_ranks_by_class_of_multiclass_model(make_project, tmp_path):
    rows = make_customers(1000)
    rows["tier"] = np.where(rows.plan == "pro", "gold", np.where(rows.churned, "gone", "plain"))
    model = CHURN | {
        "data": "features",
        "label": "tier",
        "task": "multiclass",
        "exclude": ["churned"],
    }
    context = create_context(make_project, rows, {"churn": model})
    version_number = train_model(context, "churn", DAY).version
    promote_version(context, "churn", version_number=version_number, day=DAY, force=True)
    score_day(context, "customers", DAY)
    with pytest.raises(SettingsError, match="'gold', 'gone', 'plain'"):
        write_top_rows(context, "churn", count=50)
    options = ["--n=50", "--class=gold", "--reasons=9", "--out=out/a.csv"]
    run_command(context.project, "top", "churn", *options)
    actual = pd.read_csv(tmp_path / "out/a.csv")
    [named] = resolve_models(["churn"], context.project)
    expected = np.sort(named.model.predict(rows)[:, 0])[:-51:-1]
    np.testing.assert_allclose(actual.churn_proba, expected)
    assert set(actual.reason_1) == {"plan"}


@pytest.mark.parametrize(
    "keys",
    [
        pa.array([bytes([200, index]) * 8 for index in range(200)], pa.uuid()),
        pa.array([bytes([200, index]) for index in range(200)], pa.large_binary()),
        pa.array([f"{index:05}" for index in range(200)], pa.string_view()),
        pa.array([Decimal(index) for index in range(200)], pa.decimal128(38, 10)),
    ],
    ids=lambda keys: str(keys.type),
)
def test_top_and_monitor_accept_any_key_type(make_project, tmp_path, executor_name, keys):
    rows = pa.table(make_customers(200)).append_column("key", keys)
    pq.write_table(rows, tmp_path / f"{DAY}.parquet")
    job = {
        "input": "{date}.parquet",
        "keys": ["key", "visits"],
        "models": ["churn"],
        "output": "out",
    }
    models = {"churn": CHURN | {"data": "{date}.parquet"}}
    context = Context(make_project(models, jobs={"customers": job}, executor=executor_name))
    promote_new_version(context.project, 1, DAY)
    score_day(context, "customers", DAY)
    result = write_top_rows(context, "churn", tmp_path / "a.parquet", count=1, reason_count=1)
    expected_key = keys[make_linear_model(1).predict(rows).argmax()]
    assert pq.read_table(result.output_path)["key"][0].as_py() == expected_key.as_py()
    assert [record.row_count for record in measure_accuracy(context, "customers", DAY)] == [200]


def test_write_csv_keeps_keys_exact_and_escapes_formulas(tmp_path):
    literals = ["00123", "-5", "+4479", str(2**70), 'a,"b"\nc', "it's", "a=b"]
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "'=1"]
    table = pa.table({"=key": literals + formulas, "n": [2**63 - 1, -1] * 7, "x": [0.1 + 0.2] * 14})
    assert write_csv(table, tmp_path / "a.csv") == {"=key": 7}
    with (tmp_path / "a.csv").open(newline="") as file:
        header, *records = csv.reader(file)
    assert header == ["'=key", "n", "x"]
    assert [record[0] for record in records] == literals + [f"'{value}" for value in formulas]
    assert [(int(n), float(x)) for _, n, x in records[:2]] == [
        (2**63 - 1, 0.1 + 0.2),
        (-1, 0.1 + 0.2),
    ]
