"""A real S3 server for input, output and MLflow artifacts, with outages during a run."""

import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from nightscore.config.project import load_project
from nightscore.registry.store import Registry
from operations.fixtures import promote_new_version
from s3_server import S3Server
from storage_fixtures import (
    assert_complete,
    create_project,
    find_free_ports,
    kill_process_tree,
    read_delta,
    run_server,
)
from support import DAY, make_customers, run_cli

pytestmark = pytest.mark.integration
ROWS = make_customers()
# Runs the command, and waits for a line of input before and after its tasks.
PAUSING_SCRIPT = """
from nightscore.cli import main
from nightscore.execution.local import LocalExecutor

run_tasks = LocalExecutor.run_tasks

def run_tasks_with_pauses(*arguments, **options):
    LocalExecutor.run_tasks = run_tasks
    input("before\\n")
    results = run_tasks(*arguments, **options)
    input("after\\n")
    return results

LocalExecutor.run_tasks = run_tasks_with_pauses
main()
"""


def score_with_fault(root, pause_name, inject_fault):
    """Run `score`, and call `inject_fault` at `pause_name`. Returns the exit code and stderr."""
    command = [sys.executable, "-c", PAUSING_SCRIPT, "score", f"--date={DAY}"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=root, text=True, **pipes) as process:
        for line in process.stdout:
            if line.strip() == pause_name:
                inject_fault()
            if line.strip() in ("before", "after"):
                print(file=process.stdin, flush=True)
        message = process.stderr.read()
    return process.returncode, message


def test_scoring_on_s3_survives_outages_and_leaks_no_secret(tmp_path, monkeypatch, empty_store):
    store = S3Server(tmp_path / "s3")
    [port] = find_free_ports(1)
    for name, value in store.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", store.environment["AWS_ENDPOINT_URL"])
    root = tmp_path / "project"
    create_project(
        root, executor="local", input="s3://lake/features/date={date}", output="s3://lake/scores"
    )
    settings = json.loads((root / "nightscore.yaml").read_text())
    (root / "nightscore.yaml").write_text(
        json.dumps(settings | {"tracking": f"http://127.0.0.1:{port}"})
    )
    project = load_project(root)
    (tmp_path / "mlflow.db").write_bytes(empty_store.read_bytes())
    mlflow = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    mlflow += ["--workers=1", "--backend-store-uri=sqlite:///mlflow.db", "--no-serve-artifacts"]
    mlflow += ["--default-artifact-root=s3://lake/artifacts"]

    def run_tracking_server():
        return run_server(
            mlflow, port, tmp_path / "log", MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"
        )

    def list_objects(prefix):
        entries = store.filesystem.get_file_info(fs.FileSelector(f"lake/{prefix}", recursive=True))
        return [entry.path for entry in entries if entry.is_file]

    with store.run() as s3:
        pq.write_table(
            pa.table(ROWS), f"lake/features/date={DAY}/a.parquet", filesystem=store.filesystem
        )
        with run_tracking_server() as server:
            promote_new_version(project, 1.0, DAY)
            assert any(path.endswith("model.json") for path in list_objects("artifacts"))
            assert score_with_fault(root, "before", lambda: kill_process_tree(server)) == (0, "")
        assert_complete(read_delta("s3://lake/scores", DAY), ROWS, 1)
        with run_tracking_server():
            promote_new_version(project, 0.5, DAY)
            exit_code, error_message = score_with_fault(
                root, "after", lambda: kill_process_tree(s3)
            )
            assert exit_code == 1
            assert len(error_message.splitlines()) == 1, error_message
            with store.run():
                assert_complete(read_delta("s3://lake/scores", DAY), ROWS, 1)
                assert len(list_objects(f"scores/date={DAY}")) == 2
                result = run_cli("score", "--date", DAY, "--json", cwd=root)
                assert result.returncode == 0, result.stderr
                assert json.loads(result.stdout)[0]["manifest"]["route"] == "files"
                assert_complete(read_delta("s3://lake/scores", DAY), ROWS, 2)
                # Both committed files remain, and the failed run's file is deleted.
                assert len(list_objects(f"scores/date={DAY}")) == 2
                assert not [path for path in list_objects("scores") if path.endswith(".open")]

                stored_paths = list_objects("scores") + list_objects("artifacts")
                contents = [
                    store.filesystem.open_input_stream(path).read() for path in stored_paths
                ]
                contents += [path.read_bytes() for path in root.rglob("*.log")]
                printed = [
                    error_message,
                    result.stdout,
                    Registry(project).get_version("churn", 2).tags,
                ]
                assert store.secret_key.encode() not in b"".join([*contents, str(printed).encode()])
