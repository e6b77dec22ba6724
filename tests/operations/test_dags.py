import sys

import pandas as pd
import pytest

from nightscore.context import Context
from nightscore.registry.store import Registry
from nightscore.steps.promote import promote_version
from nightscore.steps.score import score_day
from nightscore.steps.train import train_model
from operations.fixtures import (
    assert_scored_by,
    get_notify_settings,
    offset_day,
    promote_new_version,
    read_scores,
    run_in_airflow,
)
from support import CHURN, DAY, LINEAR, make_customers, write_days


@pytest.mark.integration
def test_daily_dag_scores_despite_failed_training_and_retry(make_project, tmp_path):
    write_days(tmp_path)
    notify = get_notify_settings(tmp_path / "alerts")
    project = make_project(
        {"churn": LINEAR, "broken": CHURN | {"label": "absent"}},
        schedule={"retry_delay": "1s", "notify": notify},
        executor="spark",
    )
    promote_new_version(project, 0.2, offset_day(-2), "broken")
    promote_new_version(project, 0.5, offset_day(-1), "broken")

    observed = run_in_airflow("run_with_retry", project)

    assert observed["state"] == "failed"
    assert {task: state for task, state in observed["tasks"].items() if state != "success"} == {
        "model_broken.train": "failed",
        "model_broken.convert": "upstream_failed",
        "model_broken.gate": "upstream_failed",
        "nothing_failed": "upstream_failed",
    }
    assert (
        Registry(project).get_version_by_alias("churn", "champion").tags["nightscore.parity"]
        == "passed"
    )
    assert set(read_scores(project, DAY).churn_version) == {1}
    assert_scored_by(project, DAY, 2, 0.5, "broken")
    event = {"date": str(DAY), "rows": 400, "versions": {"churn": 1, "broken": 2}}
    assert observed["events"] == [["nightscore.customers", event | {"backfill": False}]]
    alert, *later = (tmp_path / "alerts").read_text().splitlines()
    assert "model_broken.train failed" in alert
    assert "absent" in alert
    assert later[-1].startswith(f"broken on {DAY}: not measured: ")


@pytest.mark.integration
def test_blocked_day_fails_task_and_other_alerts_are_sent(make_project, tmp_path):
    write_days(tmp_path)
    notify = get_notify_settings(tmp_path / "alerts")
    model = LINEAR | {"retrain": "never", "alerts": {"stale": "1d"}}
    project = make_project({"churn": model}, schedule={"retry_delay": "1s", "notify": notify})
    promote_version(
        Context(project),
        "churn",
        version_number=train_model(Context(project), "churn", offset_day(-2)).version,
    )
    write_days(
        tmp_path,
        1,
        offset_day(-1),
        lambda seed: make_customers(seed=seed).assign(churned=[0, 1] * 200),
    )
    score_day(Context(project), "customers", offset_day(-1))
    write_days(tmp_path, 1, make=lambda seed: make_customers(seed=seed).assign(visits=0))

    observed = run_in_airflow("run_once", project)

    assert observed["state"] == "failed"
    assert observed["tasks"]["job_customers.score"] == ["failed", 1]
    assert observed["tasks"]["job_customers.monitor"] == ["success", 1]
    assert not (tmp_path / f"scores/date={DAY}").exists()
    blocked, decay, stale = (tmp_path / "alerts").read_text().splitlines()
    assert "'visits' is 0 in all 400 rows" in blocked
    assert f"nightscore release customers --date {DAY}" in blocked
    assert "accuracy has decayed" in decay
    assert "is 2 days old" in stale


def test_deadline_alert_finds_project_at_another_bundle_path(make_project, tmp_path):
    notify = get_notify_settings(tmp_path / "alerts")
    run_in_airflow("pass_deadline_in_moved_bundle", make_project({}, schedule={"notify": notify}))
    assert (tmp_path / "alerts").read_text() == "The scores of customers for 2024-03-01 are late.\n"


def test_dag_structure_follows_settings(make_project):
    job = {"input": "features/date={date}", "keys": ["id"], "output": "scores"}
    project = make_project(
        {"a": CHURN, "b": CHURN | {"approval": "manual"}, "c": CHURN | {"retrain": "never"}},
        jobs={
            "customers": job | {"models": ["a", "b", "c"]},
            "others": job | {"models": ["a"], "output": "elsewhere"},
        },
        spark={"conf": {"spark.driver.memory": "2g", "spark.hadoop.fs.s3a.secret.key": "hunter2"}},
        executor="spark",
    )
    observed = run_in_airflow(
        "inspect_dags", project, AIRFLOW__SCHEDULER__CREATE_CRON_DATA_INTERVALS="true"
    )

    assert observed["heavy_imports"] == []
    upstream = observed["upstream"]
    assert sorted(task for task in upstream if "train" in task) == [
        f"model_{n}.train" for n in "ab"
    ]
    assert upstream["model_a.train"] == upstream["model_b.train"] == []
    assert "model_b.gate" in upstream["job_customers.score"]
    assert "model_b.approve" not in upstream["job_customers.score"]
    assert "model_b.gate" not in upstream["job_others.score"]
    assert len(upstream["nothing_failed"]) == len(upstream) - 1

    command = " ".join(observed["command"])
    assert "spark.driver.memory=2g" in command
    assert not any(word in command for word in ("yarn", "--master", "hunter2"))
    assert command.startswith("spark-submit ")
    assert observed["launchers"] == {"auto": sys.executable, "local": sys.executable}
    assert "is_input_ready" in observed["logged_callable"]
    assert "hunter2" not in observed["logged_callable"] + observed["serialized"]

    every_day = [[str(item.date())] * 2 for item in pd.date_range("2023-12-31", "2024-12-30")]
    assert observed["days"] == dict.fromkeys(observed["days"], every_day)
