"""Release 0.1.0 creates a project, and the current code then runs every command on it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import xgboost
from deltalake import DeltaTable

import nightscore
from compatibility.airflow_process import run_in_airflow_process
from compatibility.key_paths import search_runs
from compatibility.scenario import (
    BLOCKED_DATE,
    LINEAR_SETTINGS,
    NUMERIC_FEATURES,
    RELEASED_DATE,
    ROW_COUNT,
    RUN_DATE,
    create_mlflow_client,
    run_command,
    run_json,
    run_other_commands,
    run_program,
    write_json,
)

RELEASED_COMMIT = "16a2903"
TESTS_DIRECTORY = Path(__file__).parent.parent
PUBLISHED_DATES = ["2024-03-05", "2024-03-06", RELEASED_DATE, RUN_DATE]


def create_released_project(directory):
    """Create `directory`/project with the released code, and return that code's --json results."""
    checkout = directory / "release"
    checkout.mkdir()
    archive = subprocess.check_output(
        ["git", "archive", RELEASED_COMMIT, "pipeline", "dags", "jobs"], cwd=TESTS_DIRECTORY.parent
    )
    subprocess.run(["tar", "-x"], input=archive, cwd=checkout, check=True)
    python_path = os.pathsep.join([str(checkout / "pipeline"), str(TESTS_DIRECTORY)])
    subprocess.run(
        [sys.executable, "-m", "compatibility.scenario", directory],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": python_path},
        timeout=900,
        check=True,
    )
    results = json.loads((directory / "results.json").read_text())
    assert Path(results["package"]).is_relative_to(checkout)
    return results


def read_features(root, date):
    return pd.read_parquet(root.parent / f"features/date={date}")


def read_scores(root, job, date):
    """Return the published rows of `job` on `date`, in a fixed order."""
    if job == "customers":
        frame = pd.read_parquet(root / f"scores/date={date}")
    else:
        frame = DeltaTable(root / "delta_scores").to_pandas()
        frame = frame[frame.pop("date").astype(str) == date]
    return frame.sort_values(list(frame.columns), ignore_index=True)


def assert_contains(actual, expected):
    """Assert that two JSON values are equal, except that objects in `actual` may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def list_alerts(result, kind):
    return {
        (alert["subject"], alert["date"]) for alert in result["alerts"] if alert["kind"] == kind
    }


def verify_records_are_shown(root, released_results):
    assert_contains(run_json(root, "history churn"), released_results["history"])

    status = run_json(root, "status")
    released_status = released_results["status"]
    for actual, expected in zip(status["models"], released_status["models"], strict=True):
        assert_contains(actual, {key: expected[key] for key in expected.keys() - {"age_days"}})
    for actual, expected in zip(status["jobs"], released_status["jobs"], strict=True):
        assert_contains(actual, {key: expected[key] for key in expected.keys() - {"days_behind"}})
    assert list_alerts(status, "blocked") == {("customers", BLOCKED_DATE), ("lake", BLOCKED_DATE)}

    report = run_json(root, f"report --date {BLOCKED_DATE} --out upgraded.html")
    page = (root / "upgraded.html").read_text()
    assert report["verdict"] == released_results["report"]["verdict"]
    assert list_alerts(report, "blocked") == list_alerts(status, "blocked")
    assert list_alerts(report, "released") == {
        ("customers", RELEASED_DATE),
        ("lake", RELEASED_DATE),
    }
    assert "drop_in_sales" in page  # The rollback's reason.


def verify_accuracy_log_continues(root, released_results):
    """Measured days are not measured again, and their metrics stay in the same MLflow run."""
    result = run_json(root, f"monitor customers --date {RUN_DATE}")

    assert result["measured"] == []
    client = create_mlflow_client(root)
    [accuracy_run] = search_runs(client, "nightscore/churn", "nightscore.accuracy")
    stored = {point.value for point in client.get_metric_history(accuracy_run.info.run_id, "auc")}
    assert stored >= {day["figures"]["auc"] for day in released_results["monitor"]["measured"]}


def verify_versions_load(root):
    """As a pyfunc and through `nightscore.load`, each version gives the scores it published."""
    client = create_mlflow_client(root)
    for job, name, version, date in [
        ("customers", "churn", "2", "2024-03-05"),
        ("customers", "churn", "1", "2024-03-06"),
        ("lake", "imported", "1", "2024-03-06"),
    ]:
        source = client.get_model_version(name, version).source
        features = read_features(root, date)
        expected = read_scores(root, job, date)[name]
        for model in (
            mlflow.pyfunc.load_model(source),
            nightscore.load(f"models:/{name}/{version}"),
        ):
            scores = model.predict(features)
            np.testing.assert_array_equal(np.asarray(scores, expected.dtype), expected)

    booster = xgboost.Booster(model_file=root.parent / "booster.json")
    matrix = xgboost.DMatrix(read_features(root, "2024-03-06")[NUMERIC_FEATURES])
    published = read_scores(root, "lake", "2024-03-06")["imported"]
    np.testing.assert_allclose(published, booster.predict(matrix), atol=1e-6)


def verify_other_commands(root):
    results = run_other_commands(root)
    published = read_scores(root, "customers", "2024-03-06")

    assert "error" not in {finding["level"] for finding in results["check"]}
    assert results["train unregistered"]["metrics"]["auc"] > 0.8
    assert results["tune"]["trials"] == 2
    assert {contender["version"] for contender in results["compare"]["contenders"]} == {1, 2}
    assert (root.parent / "converted/metadata").is_dir()
    predicted = pd.read_parquet(root.parent / "predicted").sort_values("id")
    np.testing.assert_array_equal(predicted["churn"], published["churn"])
    top_rows = pd.read_parquet(root.parent / "top.parquet")
    np.testing.assert_array_equal(top_rows["churn"], published["churn"].nlargest(5))
    assert {
        (day["job"], day["date"]) for day in results["backfill"] if day["state"] == "up to date"
    } == {(job, date) for job in ("customers", "lake") for date in PUBLISHED_DATES}
    assert [plan["debris"] for plan in results["prune"]] == [[], []]
    assert run_program(root, ["up", "--help"]).exit_code == 0


def verify_rescoring_is_identical(root):
    """This includes the released day, which must not be blocked again."""
    keys = [(job, date) for job in ("customers", "lake") for date in PUBLISHED_DATES[:3]]
    expected = {key: read_scores(root, *key) for key in keys}

    days = run_json(root, f"backfill --from 2024-03-05 --to {RELEASED_DATE} --overwrite")
    rescored = run_json(root, f"score --date {RELEASED_DATE}")

    assert {(day["job"], day["date"]): day["state"] for day in days} == dict.fromkeys(
        keys, "scored"
    )
    assert ["released" in job["manifest"] for job in rescored] == [True, True]
    for key in keys:
        assert len(expected[key]) == ROW_COUNT
        pd.testing.assert_frame_equal(read_scores(root, *key), expected[key], check_exact=True)


def verify_first_release_succeeds(root):
    released = run_json(root, f"release --date {BLOCKED_DATE}")

    assert [job["manifest"]["job"] for job in released] == ["customers", "lake"]
    assert len(read_scores(root, "customers", BLOCKED_DATE)) == ROW_COUNT
    assert len(read_scores(root, "lake", BLOCKED_DATE)) == ROW_COUNT
    assert list_alerts(run_json(root, "status"), "blocked") == set()


def verify_copied_jobs_run(root):
    write_json(root / "models/linear.yaml", LINEAR_SETTINGS | {"retrain": "never"})
    project = ["--project", root]

    scored = run_program(root, [*project, "--date", "2024-03-10"], "jobs/score.py")
    converted = run_program(
        root, [*project, "--model", "linear", "--version", 1], "jobs/convert.py"
    )

    assert scored.exit_code == 0, scored.stderr
    assert converted.exit_code == 0, converted.stderr
    assert set(read_scores(root, "customers", "2024-03-10")["churn_version"]) == {1}
    client = create_mlflow_client(root)
    version = client.get_model_version("linear", "1")
    assert version.tags["nightscore.parity"] == "passed"
    assert client.get_run(version.run_id).data.metrics["parity_gap_spark-ml"] < 1e-6


def verify_copied_dag_runs(root):
    date = "2024-03-11"

    dag_run = run_in_airflow_process(root, date)

    assert dag_run["state"] == "success", dag_run["tasks"]
    event = {"date": date, "rows": ROW_COUNT, "backfill": False}
    assert_contains(dag_run["events"]["nightscore.customers"], event | {"versions": {"churn": 1}})
    assert_contains(dag_run["events"]["nightscore.lake"], event | {"versions": {"imported": 1}})
    assert len(read_scores(root, "lake", date)) == ROW_COUNT


def verify_daily_run_continues(root):
    steps = run_json(root, "run --date 2024-03-12")

    scored_jobs = [step["manifest"]["job"] for step in steps if step["step"] == "scored"]
    assert scored_jobs == ["customers", "lake"]
    assert "2024-03-12" in [step["date"] for step in steps if step["step"] == "measured"]


def verify_versions_compete_in_gate(root, released_results):
    """Version 3 uses one weak feature, so it loses to version 1 and to a new version."""
    rejected = run_json(root, "promote churn --version 3 --date 2024-03-13", exit_code=3)
    assert rejected["figures"]["champion"]["auc"] > rejected["figures"]["challenger"]["auc"]

    run_json(root, "promote churn --version 3 --date 2024-03-13 --force")
    assert run_json(root, "train churn --date 2024-03-14")["version"] == 4
    promoted = run_json(root, "promote churn --date 2024-03-14")
    assert (promoted["outcome"], promoted["champion"]) == ("promoted", 4)
    assert promoted["figures"]["challenger"]["auc"] > promoted["figures"]["champion"]["auc"]

    assert run_json(root, "rollback churn")["champion"] == 3
    assert run_json(root, "rollback churn")["champion"] == 1
    history = run_json(root, "history churn")
    assert [entry["version"] for entry in history] == [1, 2, 1, 3, 4, 3, 1]
    assert_contains(history[:3], released_results["history"])
    assert run_json(root, "import imported ../booster.json")["version"] == 2


def verify_init_keeps_project(root):
    settings = (root / "nightscore.yaml").read_text()

    result = run_command(root, "init . --data ../labels/date={date} --label churned")

    assert result.exit_code == 1
    assert (root / "nightscore.yaml").read_text() == settings


def verify_prune_removes_old_days(root):
    run_json(root, "prune --keep 3d --yes")

    for job in run_json(root, "status")["jobs"]:
        assert job["last_days"][-1]["date"] == "2024-03-12"
        assert not set(PUBLISHED_DATES[:3]) & {day["date"] for day in job["last_days"]}
    assert not (root / "scores/date=2024-03-05").exists()
    assert read_scores(root, "lake", "2024-03-05").empty


@pytest.mark.integration
def test_every_command_works_on_released_project(tmp_path, spark, monkeypatch):
    released_results = create_released_project(tmp_path)
    root = tmp_path / "project"
    monkeypatch.chdir(root)

    # The order matters: each step continues from the state that the previous one leaves.
    verify_records_are_shown(root, released_results)
    verify_accuracy_log_continues(root, released_results)
    verify_versions_load(root)
    verify_other_commands(root)
    verify_rescoring_is_identical(root)
    verify_first_release_succeeds(root)
    verify_copied_jobs_run(root)
    verify_copied_dag_runs(root)
    verify_daily_run_continues(root)
    verify_versions_compete_in_gate(root, released_results)
    verify_init_keeps_project(root)
    verify_prune_removes_old_days(root)
