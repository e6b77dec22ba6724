"""A model's `where`: the predicate, and its effect from training to monitoring."""

import json
from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import nightscore
from nightscore.context import Context
from nightscore.errors import DataError, PublishBlockedError, SettingsError
from nightscore.model.population import Population
from nightscore.model.storage import load_model, save_model
from nightscore.scoring.batch import BatchScorer, NamedModel
from nightscore.scoring.statistics import ScanStatistics
from nightscore.steps.monitor import measure_accuracy
from support import CHURN, DAY, make_customers, run_command, write_days, write_parquet

WHERE = "plan <> 'basic' AND spend > -0.5"


def is_member(frame):
    return (frame.plan.notna() & (frame.plan != "basic") & (frame.spend > -0.5)).to_numpy()


@pytest.fixture(scope="module")
def model():
    settings = {"exclude": ["plan"], "where": WHERE, "threshold": 0.5, "params": CHURN["params"]}
    return nightscore.train(make_customers(), "churned", keys="id", **settings)


@pytest.mark.parametrize(
    ("predicate", "message"),
    [
        ("x > 1; DROP TABLE t", "not one SQL expression"),
        ("x > 1) FROM t WHERE (x", "not one SQL expression"),
        ("x FROM 'other.csv'", "not one SQL expression"),
        ("x IN (SELECT * FROM 'other.csv')", "subquery"),
        ("x > avg(x)", "unsupported function avg"),
        ("x > random()", "unsupported function random"),
        ("row_number() OVER () > x", "window"),
        ("x < current_date", "a rerun would select other rows"),
        ("true", "reads no column"),
        ("x + " * 6000, "the limit is 20,000"),
    ],
    ids=lambda value: value[:20],
)
def test_predicate_must_be_a_row_wise_expression(predicate, message):
    stored = Population.from_document({"sql": predicate, "columns": {"x": "number"}})

    with pytest.raises(SettingsError, match=message):
        stored.compute_mask(pa.table({"x": [1]}))


@pytest.mark.parametrize(
    ("predicate", "message"),
    [('plan = "pro"', "single quotes"), ("plan > 1", r"cannot be evaluated on plan \(text\)")],
)
def test_predicate_must_suit_the_columns(predicate, message):
    with pytest.raises(DataError, match=message):
        Population.from_schema(predicate, pa.schema({"plan": pa.string()}))


@pytest.mark.parametrize(
    ("predicate", "columns"),
    [
        ("X * 100 > 100", [[2, 1, None], [2.0, 1.0, np.nan], ["2", "1", None], np.int8([2, 1, 0])]),
        ("x <= 0.1", [[0.1, 0.2, None], np.float32([0.1, 0.2, np.nan])]),
        ("x LIKE '7'", [["7", "17", None], [7, 17, None], [7.0, 17.0, np.nan], [b"7", b"", None]]),
        ("x", [[True, False, None], [1.0, 0.0, np.nan], ["true", "false", None]]),
        (
            "x >= '2024-03-10'",
            [
                [DAY, date(2024, 3, 9), None],
                ["2024-03-10", "2024-03-09 23:00:00", None],
                ["2024-03-09T23:00:00-02:00", "2024-03-10T01:00:00+02:00", None],
            ],
        ),
    ],
)
def test_members_do_not_depend_on_the_column_type(predicate, columns):
    population = Population.from_schema(predicate, pa.table({"x": columns[0]}).schema)

    for values in map(pa.array, columns):
        for column in (values, values.dictionary_encode()):
            assert population.compute_mask(pa.table({"x": column})).tolist() == [True, False, False]
    assert not population.compute_mask(pa.table({"x": pa.nulls(2)})).any()


def test_predict_gives_nan_outside_the_population_for_every_input(model, tmp_path):
    frame = make_customers(seed=1)
    expected = np.where(is_member(frame), replace(model, population=None).predict(frame), np.nan)
    save_model(model, tmp_path / "model.json")
    table = pa.Table.from_pandas(frame)

    assert json.loads((tmp_path / "model.json").read_text())["nightscore_model"] == 2
    for rows in (frame, table, table.to_reader()):
        np.testing.assert_array_equal(load_model(tmp_path / "model.json").predict(rows), expected)
    np.testing.assert_array_equal(np.isnan(model.margins(frame)), ~is_member(frame))


def test_matrix_has_the_other_where_columns_last(model):
    population = Population("age > 1 AND visits > 0", ("age", "visits"), ("number", "number"))
    matrix = np.array([[0.0, 1, 0, 2], [0, 1, 0, 1], [0, 0, 0, 2]])

    scores = replace(model, population=population).predict(matrix)

    assert np.isnan(scores).tolist() == [False, True, True]


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_statistics_equal_those_of_the_members_alone(task):
    frame = make_customers()
    frame["churned"] += frame.active * (task == "multiclass")
    everyone = nightscore.train(frame, "churned", keys="id", task=task, params=CHURN["params"])
    frame.loc[::7, "plan"] = "unseen"
    batch = pa.RecordBatch.from_pandas(frame)
    population = Population.from_schema(WHERE, batch.schema)

    def scan(rows, **models):
        named_models = [NamedModel(name, model, "") for name, model in models.items()]
        scorer = BatchScorer(named_models, ["id"])
        statistics = ScanStatistics(named_models, scorer.features, ["id"])
        schema = scorer.get_output_schema(rows.schema)
        scores = scorer.score(rows.select(scorer.columns), schema, statistics)
        return scores, statistics.to_manifest_entries(named_models, scorer.features)["statistics"]

    scores, statistics = scan(batch, some=replace(everyone, population=population), all=everyone)
    member_scores, member_statistics = scan(batch.filter(is_member(frame)), some=everyone)

    assert statistics["some"] == member_statistics["some"]
    assert statistics["some"]["features"]["plan"]["unseen"] > 0
    assert statistics["all"] == scan(batch, all=everyone)[1]["all"]
    for name in member_scores.schema.names[1:]:
        assert scores[name].drop_null() == member_scores[name]


def test_where_applies_from_training_to_accuracy(make_project, tmp_path):
    write_days(tmp_path)
    project = make_project({"churn": CHURN | {"where": WHERE, "exclude": ["plan"]}})
    day = DAY - timedelta(1)
    frame = pd.read_parquet(tmp_path / f"features/date={day}")
    run_command(project, "train", "churn", "--date", day - timedelta(1))
    run_command(project, "promote", "churn", "--date", day - timedelta(1))
    run_command(project, "score", "--date", day)
    run_command(project, "top", "churn", "--n", 400, "--reasons", 1, "--out", "top.csv")
    [record] = measure_accuracy(Context(project), "customers", day)

    scores = frame.merge(pd.read_parquet(tmp_path / f"scores/date={day}"))
    np.testing.assert_array_equal(scores.churn.notna(), is_member(frame))
    assert set(pd.read_csv(tmp_path / "top.csv").id) == set(frame.id[is_member(frame)])
    assert record.row_count == is_member(frame).sum()

    write_parquet(tmp_path / f"features/date={DAY}", make_customers().assign(plan=None))
    with pytest.raises(PublishBlockedError, match="`where` selects 0 rows"):
        run_command(project, "score", "--date", DAY)


def test_pyfunc_applies_where(model, tmp_path):
    import mlflow

    from nightscore.registry.flavor import save_pyfunc

    frame = make_customers(seed=1)
    save_pyfunc(model, tmp_path / "model")

    scores = mlflow.pyfunc.load_model(str(tmp_path / "model")).predict(frame)

    np.testing.assert_array_equal(scores, model.predict(frame))
    assert "duckdb==" in (tmp_path / "model/requirements.txt").read_text()


def test_convert_says_that_an_export_scores_every_row(model, tmp_path):
    from nightscore.conversion.exporters.pipeline import get_default_export, write_export

    with pytest.warns(UserWarning, match=f"An export scores every row.*{WHERE}"):
        write_export(model, get_default_export(model), tmp_path / "export")


def test_dataframe_route_gives_the_same_nulls(model, spark, tmp_path):
    frame = make_customers(seed=1)
    rows = spark.read.parquet(str(write_parquet(tmp_path / "rows", frame)))

    scores = nightscore.score(rows, model, keys="id").toArrow().sort_by("id")

    assert scores["score"].null_count == scores["score_label"].null_count == sum(~is_member(frame))
    np.testing.assert_array_equal(scores["score"].to_numpy(), model.predict(frame))


def test_import_stores_the_where_of_the_file_and_check_warns_of_an_edit(
    make_project, model, tmp_path
):
    write_days(tmp_path, count=2)
    save_model(replace(model, population=None), tmp_path / "model.json")
    project = make_project({"churn": CHURN | {"where": WHERE}})
    run_command(project, "import", "churn", "model.json", "--sample", f"features/date={DAY}")
    run_command(project, "promote", "churn", "--date", DAY, "--force")
    (tmp_path / "models/churn.yaml").write_text(json.dumps(CHURN | {"where": "visits > 0"}))

    assert f"churn's champion scores {WHERE}" in run_command(project, "check", "--date", DAY)
