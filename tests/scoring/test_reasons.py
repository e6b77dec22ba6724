"""Reasons published with the scores, and the change in the mean margin, against XGBoost."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xgboost

from nightscore.context import Context
from nightscore.errors import SettingsError
from nightscore.model_refs import resolve_models
from nightscore.scoring.sampling import RowSample
from nightscore.steps.promote import promote_version
from nightscore.steps.score import score_day
from operations.fixtures import read_scores, register_version
from support import (
    CHURN,
    DAY,
    convert_booster,
    make_customers,
    run_command,
    train_booster,
    write_days,
    write_parquet,
)

NAMES = ["spend", "visits", "active"]
JOB = {"input": "features", "keys": ["id"], "models": ["churn"], "output": "scores"}


def assert_reasons_match(scores, names, contributions, reason_count):
    padded = np.hstack([contributions, np.zeros((len(scores), reason_count))])
    for rank, indices in enumerate(np.argsort(-padded, kind="stable").T[:reason_count], 1):
        effects = padded[np.arange(len(scores)), indices]
        expected_names = np.where(effects > 0, np.take(names, indices, mode="clip"), "")
        assert scores[f"churn_reason_{rank}"].fillna("").tolist() == expected_names.tolist()
        expected_effects = np.where(effects > 0, effects, np.nan)
        actual_effects = scores[f"churn_reason_{rank}_effect"]
        np.testing.assert_allclose(actual_effects, expected_effects, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("executor_name", "job"),
    [
        ("local", {"percentiles": ["churn"]}),
        ("spark", {"output": {"delta": "scores"}}),
        ("spark", {"input": {"sql": "SELECT * FROM parquet.`FEATURES` WHERE id >= 0"}}),
    ],
)
def test_job_publishes_reasons(make_project, tmp_path, request, executor_name, job):
    if executor_name == "spark":
        request.getfixturevalue("spark")
    rows = make_customers(1500)
    booster = train_booster(rows[NAMES].to_numpy(float), rows.churned, names=NAMES)
    directory = write_parquet(tmp_path / "features", rows)
    job = json.loads(json.dumps(JOB | job).replace("FEATURES", str(directory)))
    jobs = {"customers": job | {"reasons": {"churn": 4}}}
    context = Context(make_project({}, jobs=jobs, executor=executor_name))
    version_number = register_version(context.project, convert_booster(booster))
    promote_version(context, "churn", version_number=version_number, day=DAY, force=True)

    score_day(context, "customers", DAY)

    expected = booster.predict(xgboost.DMatrix(rows[NAMES].astype(float)), pred_contribs=True)
    assert_reasons_match(read_scores(context.project, DAY), NAMES, expected[:, :-1], 4)


def test_predict_explains_the_predicted_class(make_project, tmp_path):
    rows = make_customers(1500).astype({"plan": "category"})
    names = [*NAMES, "plan"]
    labels = rows.churned + (rows.visits > 1)
    data = xgboost.DMatrix(rows[names], labels, enable_categorical=True)
    booster = xgboost.train({"objective": "multi:softprob", "num_class": 3}, data, 4)
    booster.save_model(tmp_path / "churn.json")
    table = pa.Table.from_pandas(rows)
    plans = table["plan"].cast(pa.string()).cast(pa.string_view())
    pq.write_table(table.drop_columns("plan").append_column("plan", plans), tmp_path / "in.parquet")
    options = ["--model=churn.json", "--input=in.parquet", "--key=id", "--executor=local"]

    run_command(make_project({}), "predict", *options, "--output=out", "--reasons=2")

    scores = pd.read_parquet(tmp_path / "out").sort_values("id")
    assert scores.churn.nunique() == 3
    expected = booster.predict(data, pred_contribs=True)[np.arange(len(rows)), scores.churn, :-1]
    assert_reasons_match(scores, names, expected, 2)


@pytest.mark.parametrize(
    ("reasons", "message"), [({"chrun": 3}, "not in models"), ({"churn": 51}, "50")]
)
def test_invalid_reasons_are_refused(make_project, reasons, message):
    with pytest.raises(SettingsError, match=message):
        make_project({}, jobs={"customers": JOB | {"reasons": reasons}})


def test_report_names_the_column_that_moved_the_margin(make_project, tmp_path):
    write_days(tmp_path)
    project = make_project({"churn": CHURN})
    run_command(project, "train", "churn", "--date", DAY)
    run_command(project, "promote", "churn", "--date", DAY, "--force")
    rows = make_customers(5000, seed=7)
    shifted = rows.assign(visits=rows.visits + 1)
    write_parquet(tmp_path / f"features/date={DAY}", shifted)
    model = resolve_models(["churn"], project)[0].model

    manifest = score_day(Context(project), "customers", DAY).manifest
    run_command(project, "report", "--date", DAY, "--out=report.html")

    change = manifest["statistics"]["churn"]["margin_change"]
    expected = model.margins(shifted).mean() - model.margins(rows).mean()
    assert expected < -0.5
    assert next(iter(change["features"])) == "visits"
    assert "spend" not in change["features"]
    assert change["features"]["visits"] == pytest.approx(expected, abs=0.1)
    assert change["total"] == pytest.approx(expected, abs=0.2)
    assert f"{change['total']:+.3g} since training" in (tmp_path / "report.html").read_text()


def test_merged_samples_weight_tasks_by_their_rows():
    merged = RowSample(1, 4000, 16)
    for task_index, row_count in enumerate([10, 300_000, 100_000, 0]):
        sample = RowSample(1, 4000, 16)
        sample.limit_capacity(task_index)
        for _ in range(4):
            indices, values = sample.add_batch(row_count // 4)
            assert len(np.unique(indices)) == len(indices)
            values[:] = task_index
        merged.merge(sample)

    assert 1500 < merged.values.size <= 4000
    assert np.mean(merged.values == 1) == pytest.approx(0.75, abs=0.03)
