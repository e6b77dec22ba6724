"""A real scheduler, MLflow server, Postgres and Spark cluster."""

import json
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

import httpx
import psutil
import pytest

from nightscore.config.project import load_project
from nightscore.registry import connection
from nightscore.registry.history import read_history
from nightscore.registry.records import DECISION_TAG
from nightscore.registry.store import Registry
from operations.fixtures import (
    assert_scored_by,
    copy_dags,
    get_champion_number,
    get_history,
    get_notify_settings,
    promote_new_version,
    set_champion_alias,
)
from operations.live import SECRETS, AirflowClient, read_compose_config, run_topology, wait_until
from storage_fixtures import find_free_ports, list_running_processes
from support import LINEAR, make_customers, run_cli, write_days, write_project

pytestmark = pytest.mark.integration
DAILY, BACKFILL = "nightscore_daily", "nightscore_backfill"


def test_compose_file_has_no_default_secret_and_only_loopback_ports():
    secrets = dict.fromkeys(SECRETS, "secret")
    for name in SECRETS:
        assert f"Set {name}" in read_compose_config(**secrets | {name: ""}).stderr
    services = json.loads(read_compose_config(**secrets).stdout)["services"].values()
    assert {port["host_ip"] for s in services for port in s.get("ports", ())} == {"127.0.0.1"}


def get_latest_tick():
    """Half a day ago, so that no other falls within a test."""
    return (datetime.now(UTC) - timedelta(hours=12)).replace(minute=0, second=0, microsecond=0)


def write_same_days(root, count, last):
    """The rows, and so the gate's verdict on them, do not depend on today's date."""
    seeds = iter(range(count))
    write_days(root, count, last, lambda seed: make_customers(seed=next(seeds)))


def test_schedule_approval_rollback_and_backfills_on_live_services(tmp_path, monkeypatch):
    # MLflow's first answer comes while five other services start.
    monkeypatch.setattr(connection, "TIMEOUT_SECONDS", 120)
    tick = get_latest_tick()

    def get_day(offset):
        return tick.date() + timedelta(offset - 1)

    root, alerts = tmp_path / "project", tmp_path / "alerts"
    notify = get_notify_settings(alerts)
    schedule = {"cron": f"0 {tick.hour} * * *", "input_poll": "10s", "deadline": "5s"}
    schedule |= {"retry_delay": "5s", "notify": notify}
    models = {
        "churn": LINEAR | {"approval": "manual", "exports": []},
        "broken": LINEAR | {"label": "absent"},
    }
    copy_dags(load_project(write_project(root, models, executor="auto", schedule=schedule)))
    write_same_days(root, 7, get_day(0))
    marker = root / f"features/date={get_day(0)}/_SUCCESS"
    marker.unlink()

    with run_topology(root, tmp_path / "state") as live:
        project = load_project(
            write_project(root, models, executor="auto", schedule=schedule, tracking=live.mlflow)
        )
        promote_new_version(project, 1, get_day(-5), "broken")
        promote_new_version(project, 0.1, get_day(-5))
        promote_new_version(project, 0.2, get_day(-3))
        airflow = AirflowClient(
            f"http://127.0.0.1:{live.ports[8080]}", live.secrets["AIRFLOW_PASSWORD"]
        )

        # A scheduled run waits for complete input without a worker, and its deadline passes.
        airflow.send_request("PATCH", f"/{DAILY}", is_paused=False)
        [run] = wait_until("the scheduled run", lambda: airflow.list_runs(DAILY))
        assert airflow.send_request("GET", run)["run_type"] == "scheduled"
        airflow.wait_for_task(run, "job_customers.wait_for_input", "up_for_reschedule")
        late = f"The scores of customers for {get_day(0)} are late."
        wait_until("the deadline alert", lambda: alerts.exists() and late in alerts.read_text())
        marker.touch()

        # Neither the failed training nor the open approval holds the scores back.
        airflow.wait_for_task(run, "job_customers.score", "success")
        airflow.wait_for_task(run, "model_churn.approve", "awaiting_input")
        assert_scored_by(project, get_day(0), 2, 0.2)
        assert_scored_by(project, get_day(0), 1, 1, "broken")
        assert "model_broken.train failed" in alerts.read_text()
        links = airflow.send_request("GET", f"{run}/taskInstances/model_churn.train/links")
        assert links["extra_links"]["MLflow run"].startswith(f"{live.mlflow}/#/experiments/")

        approval = f"{run}/taskInstances/model_churn.approve/-1/hitlDetails"
        airflow.send_request("PATCH", approval, chosen_options=["Approve"])
        assert airflow.wait_for_run(run) == "failed"
        approved = read_history(Registry(project), "churn").entries[-1]
        assert (approved.version, approved.effective_date, approved.user) == (
            3,
            get_day(1),
            "admin",
        )

        assert run_cli("rollback", "churn", cwd=root).returncode == 0
        assert get_history(project)[-1] == ("rolled back", 2, get_day(1))

        # The next run honours a manual alias change. Both kinds of backfill run beside it.
        set_champion_alias(project, 1)
        write_days(root, 1, get_day(1))
        run = airflow.trigger_run(DAILY, date=str(get_day(1)))
        form = airflow.trigger_run(BACKFILL, **{"from": str(get_day(-4)), "to": str(get_day(-3))})
        fired = (tick - timedelta(2)).isoformat()
        live.run_airflow_command(
            "backfill", "create", f"--dag-id={DAILY}", f"--from-date={fired}", f"--to-date={fired}"
        )
        [native] = set(airflow.list_runs(DAILY)[1:]) - {run}
        assert [*map(airflow.wait_for_run, (run, form, native))] == ["failed", "success", "success"]

        assert get_history(project)[-1] == ("moved by hand", 1, get_day(1))
        assert airflow.get_task_states(native)["model_churn.train"] == "skipped"
        assert Registry(project).get_version_by_alias("churn", "challenger").number == 3
        expected = {get_day(-4): 1, get_day(-3): 2, get_day(-2): 2, get_day(0): 2, get_day(1): 1}
        for item, number in expected.items():
            assert_scored_by(project, item, number, number / 10)
        announced = sorted((e["date"], e["versions"]["churn"]) for e in airflow.list_events())
        assert announced == [(str(item), number) for item, number in expected.items()]
        cluster = httpx.get(f"http://127.0.0.1:{live.ports[8081]}/json/", trust_env=False).json()
        assert sum(app["name"].endswith("score") for app in cluster["completedapps"]) >= 4


@contextmanager
def run_up_command(project):
    """Yields the process, its two ports, and a client that has logged in as it says."""
    ports = find_free_ports(2)
    options = [f"--airflow-port={ports[0]}", f"--mlflow-port={ports[1]}"]
    command = [sys.executable, "-m", "nightscore", "up", *options]
    up = psutil.Popen(command, cwd=project.root, stdout=subprocess.PIPE, text=True)
    try:
        printed = "".join(up.stdout.readline() for _ in range(4))
        pages = re.findall(r"http://\S+", printed)
        assert pages == [f"http://127.0.0.1:{port}" for port in ports]
        yield up, ports, AirflowClient(pages[0], re.search(r"password (\S+)", printed)[1])
    finally:
        up.send_signal(signal.SIGINT)
        assert up.wait(120) == 0


def test_up_serves_both_pages_on_loopback_and_stops_all_processes(make_project):
    project = make_project({"churn": LINEAR})
    copy_dags(project)
    promote_new_version(project, 1, datetime.now(UTC).date())
    with run_up_command(project) as (up, ports, _):
        airflow_page, mlflow_page = (f"http://127.0.0.1:{port}" for port in ports)
        assert httpx.get(f"{airflow_page}/api/v2/dags", trust_env=False).status_code == 401
        models = f"{mlflow_page}/api/2.0/mlflow/registered-models/search"
        assert httpx.get(models, trust_env=False).json()["registered_models"][0]["name"] == "churn"
        assert "already running" in run_cli("up", cwd=project.root).stderr

        descendants, listening = up.children(recursive=True), set()
        for member in descendants:
            with suppress(psutil.NoSuchProcess):
                listening |= {c.laddr for c in member.net_connections() if c.status == "LISTEN"}
        assert listening == {("127.0.0.1", port) for port in ports}
    assert list_running_processes(descendants, 10) == []


def test_rejected_or_unanswered_approval_keeps_champion(make_project):
    tick = get_latest_tick()
    day = tick.date() - timedelta(1)
    model = LINEAR | {"approval": "manual", "exports": []}
    schedule = {"cron": f"0 {tick.hour} * * *", "approval_timeout": "60s"}
    project = make_project({"refused": model, "ignored": model}, schedule=schedule)
    copy_dags(project)
    write_same_days(project.root, 5, day)
    for name in project.models:
        promote_new_version(project, 0.1, day - timedelta(5), name)

    with run_up_command(project) as (_, _, airflow):
        airflow.send_request("PATCH", f"/{DAILY}", is_paused=False)
        [run] = wait_until("the scheduled run", lambda: airflow.list_runs(DAILY))
        airflow.wait_for_task(run, "model_refused.approve", "awaiting_input")
        approval = f"{run}/taskInstances/model_refused.approve/-1/hitlDetails"
        airflow.send_request("PATCH", approval, chosen_options=["Reject"])
        assert airflow.wait_for_run(run) == "success"

    for name, decision in (("refused", "declined by admin"), ("ignored", "not approved")):
        assert Registry(project).get_version(name, 2).tags[DECISION_TAG] == decision
        assert get_champion_number(project, name) == 1
        assert_scored_by(project, day, 1, 0.1, name)
