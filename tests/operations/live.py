"""The services of docker/compose.yaml as plain processes on loopback, and a client for Airflow."""

import json
import os
import re
import secrets
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import psutil

import storage_fixtures
from postgres_server import PROGRAMS, run_postgres
from storage_fixtures import find_free_ports
from support import REPOSITORY

SECRETS = ("POSTGRES_PASSWORD", "AIRFLOW_PASSWORD", "AIRFLOW_SECRET")
wait_until = partial(storage_fixtures.wait_until, poll_seconds=2, ignore=httpx.TransportError)


def read_compose_config(**variables):
    command = [PROGRAMS / "docker-compose", "--env-file", os.devnull, "config", "--format", "json"]
    return subprocess.run(
        command, cwd=REPOSITORY / "docker", env=variables, capture_output=True, text=True
    )


class AirflowClient:
    def __init__(self, address, password):
        self.http = httpx.Client(base_url=address, timeout=120, trust_env=False)
        login = {"username": "admin", "password": password}
        token = wait_until("Airflow", lambda: self.http.post("/auth/token", json=login).json())
        self.http.headers["Authorization"] = f"Bearer {token['access_token']}"
        wait_until("the DAGs", lambda: self.send_request("GET", "")["total_entries"] == 2)

    def send_request(self, method, path, **body):
        response = self.http.request(method, f"/api/v2/dags{path}", json=body or None)
        assert response.is_success, response.text
        return response.json()

    def list_runs(self, dag):
        items = self.send_request("GET", f"/{dag}/dagRuns?order_by=id")["dag_runs"]
        return [f"/{dag}/dagRuns/{run['dag_run_id']}" for run in items]

    def trigger_run(self, dag, **conf):
        run = self.send_request("POST", f"/{dag}/dagRuns", logical_date=None, conf=conf)
        return f"/{dag}/dagRuns/{run['dag_run_id']}"

    def get_task_states(self, run):
        items = self.send_request("GET", f"{run}/taskInstances")["task_instances"]
        return {task["task_id"]: task["state"] for task in items}

    def wait_for_task(self, run, task, state):
        ends = (state, "success", "failed", "upstream_failed", "skipped")
        states = wait_until(
            f"{task} to be {state}", lambda: {self.get_task_states(run).get(task)} & {*ends}
        )
        assert states == {state}, self.get_task_states(run)

    def wait_for_run(self, run):
        wait_until(run, lambda: self.send_request("GET", run)["state"] in ("success", "failed"))
        return self.send_request("GET", run)["state"]

    def list_events(self):
        items = self.http.get("/api/v2/assets/events?order_by=timestamp").json()["asset_events"]
        return [event["extra"] for event in items]


class Topology:
    """Commands and settings are the compose file's. Only hosts, ports and paths are replaced."""

    def __init__(self, root, state):
        self.secrets = {name: secrets.token_hex(32) for name in SECRETS}
        self.ports = dict(
            zip((5000, 5432, 7077, 8080, 8081, 8082), find_free_ports(6), strict=True)
        )
        self.root, self.state, self.processes = root, state, []
        replacements = {"/project": root, "/var/lib/nightscore": state}
        replacements |= {str(old): new for old, new in self.ports.items()}
        services = json.loads(read_compose_config(**self.secrets).stdout)["services"]
        hosts = "|".join([*services, "localhost", r"0\.0\.0\.0"])

        def localize(text):
            text = re.sub(
                rf"(?:(?<=//)|(?<=@)|(?<=host=)|^(?=spark-))({hosts})(?=:|$)", "127.0.0.1", text
            )
            pattern = r"/project|/var/lib/nightscore|(?:^|(?<=[:=]))\d{4}\b"
            return re.sub(pattern, lambda match: str(replacements[match[0]]), text)

        path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        shared = os.environ | {"PATH": path, "PYTHONPATH": str(REPOSITORY / "tests")}
        self.services = {
            name: (
                [*map(localize, service["command"])],
                shared | {key: localize(value) for key, value in service["environment"].items()},
            )
            for name, service in services.items()
            if name != "postgres"
        }
        self.mlflow = f"http://127.0.0.1:{self.ports[5000]}"

    def start_service(self, name):
        command, environment = self.services[name]
        with (self.state / f"{name}.log").open("ab") as log:
            process = psutil.Popen(command, cwd="/", stdout=log, stderr=log, env=environment)
        self.processes.append(process)
        return process

    def run_airflow_command(self, *arguments):
        subprocess.run(["airflow", *arguments], env=self.services["airflow-dags"][1], check=True)

    def stop(self):
        descendants = []
        for process in reversed(self.processes):
            with suppress(psutil.NoSuchProcess):
                descendants += [process, *process.children(recursive=True)]
                process.terminate()
        for survivor in psutil.wait_procs(descendants, 10)[1]:
            with suppress(psutil.NoSuchProcess):
                survivor.kill()


@contextmanager
def run_topology(root, state):
    """Yields when MLflow answers. The other services are then still starting."""
    state.mkdir()
    topology = Topology(root, state)
    with run_postgres(topology.secrets["POSTGRES_PASSWORD"], topology.ports[5432]) as uri:
        try:
            script = REPOSITORY / "docker/databases.sql"
            subprocess.run([PROGRAMS / "psql", "-vON_ERROR_STOP=1", "-f", script, uri], check=True)
            topology.start_service("mlflow")
            assert topology.start_service("airflow-init").wait() == 0
            for name in [
                name for name in topology.services if name not in ("mlflow", "airflow-init")
            ]:
                topology.start_service(name)
            wait_until(
                "MLflow", lambda: httpx.get(f"{topology.mlflow}/health", trust_env=False).is_success
            )
            yield topology
        finally:
            topology.stop()
