"""Airflow and MLflow for one project, as local processes on loopback."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock, Timeout

from nightscore.config.project import Project
from nightscore.errors import ServiceError, SettingsError, redact_secrets
from nightscore.registry.connection import is_database_uri
from nightscore.registry.store import Registry

HOST = "127.0.0.1"
USER = "admin"
_START_TIMEOUT_SECONDS = 300
_STOP_TIMEOUT_SECONDS = 20


class _Supervisor:
    """Starts each service in its own process group, so that Ctrl-C reaches only this process."""

    def __init__(self, log_directory: Path, environment: dict[str, str]) -> None:
        self._log_directory = log_directory
        self._environment = environment
        self._running: dict[str, subprocess.Popen[bytes]] = {}

    def start_service(self, name: str, *command: str) -> None:
        with (self._log_directory / f"{name}.log").open("ab") as log:
            self._running[name] = subprocess.Popen(
                [sys.executable, "-m", *command],
                cwd=self._log_directory,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_for_exit(self, name: str) -> None:
        if self._running[name].wait() == 0:
            del self._running[name]
        self.check_running()

    def check_running(self) -> None:
        for name, process in self._running.items():
            if process.poll() is not None:
                raise ServiceError(f"{name} has stopped. See {self._log_directory / name}.log.")

    def stop_all(self) -> None:
        import psutil

        # Airflow's tasks start groups of their own.
        descendants = []
        for process in self._running.values():
            with suppress(psutil.NoSuchProcess, ProcessLookupError, PermissionError):
                if process.poll() is None:
                    leader = psutil.Process(process.pid)
                    descendants += [leader, *leader.children(recursive=True)]
                os.killpg(process.pid, signal.SIGTERM)
        try:
            psutil.wait_procs(descendants, _STOP_TIMEOUT_SECONDS)
        finally:
            for descendant in descendants:
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()


@dataclass(frozen=True)
class Services:
    airflow_url: str
    password: str
    mlflow_url: str
    processes: _Supervisor

    def supervise(self) -> None:
        """Block until an interrupt, or raise ServiceError when a service stops."""
        while True:
            self.processes.check_running()
            time.sleep(1)


@contextmanager
def run_services(project: Project, airflow_port: int, mlflow_port: int) -> Iterator[Services]:
    """Start Airflow on `airflow_port` and MLflow on `mlflow_port`, and yield once both answer.

    If the project names an MLflow server, no other is started.
    """
    if find_spec("airflow") is None:
        raise ServiceError("Airflow is not installed. Install nightscore with its airflow extra.")
    if not any((project.root / "dags").glob("*.py")):
        raise SettingsError(f"{project.root} has no dags/. Copy dags/ and jobs/ from nightscore.")
    home = project.state_directory / "airflow"
    log_directory = project.state_directory / "logs"
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    log_directory.mkdir(exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(home / "up.lock", blocking=False))
        except Timeout:
            raise ServiceError("`nightscore up` is already running for this project.") from None
        store = Registry(project).uri
        has_server = not is_database_uri(store)
        _check_port_free(airflow_port, "--airflow-port")
        if not has_server:
            _check_port_free(mlflow_port, "--mlflow-port")
        airflow = f"http://{HOST}:{airflow_port}"
        mlflow = redact_secrets(store) if has_server else f"http://{HOST}:{mlflow_port}"
        password = _ensure_password(home / "passwords.json")
        environment = _build_environment(project, home, airflow_port)
        if not has_server:
            environment |= {"NIGHTSCORE_MLFLOW_PAGE": mlflow, "MLFLOW_BACKEND_STORE_URI": store}
        processes = _Supervisor(log_directory, environment)
        stack.callback(processes.stop_all)

        if not has_server:
            options = f"--host {HOST} --port {mlflow_port} --workers 1 --no-serve-artifacts".split()
            artifacts = (
                f"--default-artifact-root={(project.state_directory / 'artifacts').as_uri()}"
            )
            processes.start_service("mlflow", "mlflow", "server", *options, artifacts)
        processes.start_service("airflow-migrate", "airflow", "db", "migrate")
        processes.wait_for_exit("airflow-migrate")
        processes.start_service("airflow-api", "airflow", "api-server")
        processes.start_service("airflow-dags", "airflow", "dag-processor")
        # The log server would listen on every interface. The logs are local files anyway.
        processes.start_service("airflow-scheduler", "airflow", "scheduler", "--skip-serve-logs")
        _wait_until_healthy(processes, airflow_port, "/api/v2/monitor/health", log_directory)
        if not has_server:
            _wait_until_healthy(processes, mlflow_port, "/health", log_directory)
        yield Services(airflow, password, mlflow, processes)


def _build_environment(project: Project, home: Path, port: int) -> dict[str, str]:
    # Settings meant for another Airflow could point this one at a production database.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("AIRFLOW__", "AIRFLOW_CONFIG", "MLFLOW_CONFIGURE_LOGGING"))
    }
    return inherited | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "AIRFLOW_HOME": str(home),
        "AIRFLOW__CORE__DAGS_FOLDER": str(project.root / "dags"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW__CORE__PARALLELISM": "4",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": f"{USER}:admin",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(home / "passwords.json"),
        # Several processes share the file, and SQLite's own wait for a lock is only 5 s.
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{home / 'airflow.db'}?timeout=60",
        "AIRFLOW__API__HOST": HOST,
        "AIRFLOW__API__PORT": str(port),
        "AIRFLOW__API__BASE_URL": f"http://{HOST}:{port}",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "DO_NOT_TRACK": "true",
    }


def _ensure_password(file: Path) -> str:
    """Generate the password here, since Airflow would log one that it generates."""
    if not file.exists():
        file.touch(0o600)
        file.write_text(json.dumps({USER: secrets.token_urlsafe(12)}), encoding="utf-8")
    return str(json.loads(file.read_bytes())[USER])


def _check_port_free(port: int, option: str) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise ServiceError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. "
            f"Choose another with {option}."
        ) from None


def _wait_until_healthy(processes: _Supervisor, port: int, path: str, log_directory: Path) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        processes.check_running()
        with suppress(OSError, HTTPException), closing(HTTPConnection(HOST, port, 5)) as server:
            server.request("GET", path)
            if server.getresponse().status == 200:
                return
        time.sleep(0.5)
    raise ServiceError(
        f"Nothing answered on port {port} in {_START_TIMEOUT_SECONDS} s. See {log_directory}."
    )
