"""Projects, servers and readers for the tests of storage, clusters and faults."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from itertools import count, islice
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder

from nightscore.config.project import load_project
from nightscore.context import Context
from nightscore.scoring.batch import NamedModel
from nightscore.steps.publish import publish_day
from operations.fixtures import make_linear_model
from support import DAY, write_project

SPARK_CLASS = Path(find_spec("pyspark").origin).with_name("bin") / "spark-class"
VERSIONS = {1: make_linear_model(1.0), 2: make_linear_model(0.5)}
# Below the ephemeral range, because a server may bind its port long after it was chosen.
_CANDIDATE_PORTS = count(20_000 + os.getpid() % 100 * 100)


def create_project(root, spark=None, executor="auto", **job):
    """Write and load a project whose one job, `customers`, has the settings `job`."""
    job = {"input": "features/date={date}", "keys": ["id"], "output": "scores"} | job
    jobs = {"customers": job | {"models": ["churn"]}}
    return load_project(write_project(root, {}, jobs=jobs, spark=spark or {}, executor=executor))


def open_output(project):
    return Context(project).open_sink("customers")


def score_version(project, version=1, day=DAY, names=("churn",)):
    """Publish `day` with `VERSIONS[version]` under each of `names`, and return the manifest."""
    models = [NamedModel(name, VERSIONS[version], "test", version) for name in names]
    return publish_day(Context(project), "customers", day, models).manifest


def assert_complete(scores, rows, version=None):
    """Assert that `scores` has each of `rows` once, scored by one version. Returns that version."""
    [actual_version] = set(scores.churn_version)
    assert version in (None, actual_version)
    scores = scores.sort_values("id")
    rows = rows.sort_values("id")
    np.testing.assert_array_equal(scores.id, rows.id)
    np.testing.assert_allclose(scores.churn, VERSIONS[actual_version].predict(rows), atol=1e-12)
    return actual_version


def read_delta(location, day=None):
    query = QueryBuilder().register("scores", DeltaTable(str(location)))
    rows = pa.table(query.execute("SELECT * FROM scores").read_all()).to_pandas()
    return rows if day is None else rows[rows.date == day]


def read_day(project, day=DAY):
    if (project.root / "scores/_delta_log").exists():
        return read_delta(project.root / "scores", day)
    return pd.read_parquet(project.root / f"scores/date={day}")


def find_free_ports(port_count):
    return list(islice(filter(_is_port_free, _CANDIDATE_PORTS), port_count))


def _is_port_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True


def list_running_processes(processes, timeout_seconds):
    """Wait for `processes` to exit, and return those that still run after the timeout."""

    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    _, remaining = psutil.wait_procs(processes, timeout_seconds)
    return list(filter(is_running, remaining))


def wait_until(description, condition, timeout_seconds=600, poll_seconds=0.2, ignore=OSError):
    """Return the first true result of `condition`, retrying after the exceptions in `ignore`."""
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        with suppress(ignore):
            if result := condition():
                return result
        time.sleep(poll_seconds)
    raise TimeoutError(f"Timed out after {timeout_seconds} s waiting for {description}.")


def kill_process_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


@contextmanager
def run_server(command, port, log_path, **environment):
    """Start `command`, and yield its process when it listens on the loopback `port`."""
    with log_path.open("ab") as log:
        process = psutil.Popen(
            [*map(str, command)],
            cwd=log_path.parent,
            env=os.environ | environment,
            stdout=log,
            stderr=subprocess.STDOUT,
        )

    def is_listening():
        assert process.poll() is None, log_path.read_text()
        with socket.create_connection(("127.0.0.1", port), timeout=1):
            return True

    try:
        wait_until(command[0], is_listening)
        yield process
    finally:
        kill_process_tree(process)
