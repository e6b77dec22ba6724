"""The engines as several processes: MPI ranks, and executors that die."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import nightscore
from distributed.engine_support import make_mixed_table, train_with_engine, write_parts
from nightscore.registry.store import Registry
from support import LINEAR

pytestmark = pytest.mark.integration
TABLE = make_mixed_table()
SETTINGS = {"exclude": ["tier", "amount"], "weight": "w"}
TEST_DIRECTORY = Path(__file__).parent
# Ranks talk through shared memory, and the launcher through loopback.
MPIEXEC = [Path(sys.executable).with_name("mpiexec"), "-launcher", "fork", "-iface", "lo"]
MPI_ENVIRONMENT = {
    "FI_PROVIDER": "shm",
    "UCX_TLS": "self,sm",
    "PYTHONPATH": str(TEST_DIRECTORY.parent),
}


def run_mpiexec(rank_count, *arguments, cwd=None):
    return subprocess.run(
        [*MPIEXEC, "-n", str(rank_count), sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | MPI_ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=200,
    )


def test_two_ranks_register_one_version_equal_to_local(make_project, tmp_path, monkeypatch):
    directory = write_parts(tmp_path / "rows", TABLE)
    project = make_project({"churn": LINEAR | SETTINGS | {"data": "rows", "engine": "mpi"}})
    process = run_mpiexec(2, "-m", "nightscore", "train", "churn", "--json", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["version"] == 1
    registry = Registry(project)
    [version] = registry.client.search_model_versions("name = 'churn'")
    logged = registry.client.get_run(version.run_id).data.params
    assert logged["stopped_because"] == "the gradient is within tol"
    history = registry.client.get_metric_history(version.run_id, "objective")
    assert len(history) == int(logged["iterations"]) + 1
    monkeypatch.chdir(tmp_path)
    actual = nightscore.load("churn@challenger")
    np.testing.assert_allclose(
        actual.predict(TABLE), train_with_engine(directory, **SETTINGS).model.predict(TABLE)
    )


def test_invalid_data_on_one_rank_gives_one_message(make_project, tmp_path):
    weights = pa.array([-1.0] + [1.0] * 1499)
    write_parts(tmp_path / "rows", TABLE.drop("w").append_column("w", weights), [0, 100, None])
    make_project({"churn": LINEAR | SETTINGS | {"data": "rows", "engine": "mpi"}})
    process = run_mpiexec(2, "-m", "nightscore", "train", "churn", cwd=tmp_path)
    assert process.returncode != 0
    assert process.stderr.count("negative or infinite") == 1
    assert "Traceback" not in process.stderr


def test_ranks_give_serial_sums_and_crash_aborts_all():
    process = run_mpiexec(3, TEST_DIRECTORY / "on_ranks.py")
    assert "the sums agree" in process.stdout, process.stderr
    assert "ZeroDivisionError" in process.stderr
    assert "survived" not in process.stdout
    assert process.returncode != 0


def test_executor_loss_does_not_change_model(tmp_path):
    directory = write_parts(tmp_path / "rows", TABLE)
    environment = {key: value for key, value in os.environ.items() if "PYSPARK_" not in key}
    process = subprocess.run(
        [sys.executable, TEST_DIRECTORY / "on_executors.py", directory, tmp_path],
        env=environment | {"PYTHONPATH": str(TEST_DIRECTORY.parent)},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert process.returncode == 0, process.stderr[-3000:]
    # The first fit reads before and after the loss, and the refit once.
    assert json.loads(process.stdout.splitlines()[-1])["reads"] == 3
    expected = train_with_engine(directory, **SETTINGS).model.predict(TABLE)
    np.testing.assert_allclose(nightscore.load(tmp_path / "model.json").predict(TABLE), expected)
