"""Logistic regression from one worker to two on both engines, and the Spark driver's memory."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import commands
from cases._engines import get_dense_table, train_model
from harness import Measurement, measure_seconds
from nightscore.execution.partitioned.mpi import run_as_root


def _measure_training(engine: str, **settings: int) -> float:
    train_model(get_dense_table(100_000), engine=engine, **settings)
    return measure_seconds(
        lambda: train_model(get_dense_table(4_000_000), engine=engine, **settings)
    )


def _measure_on_ranks(ranks: int) -> float:
    launcher = Path(sys.executable).with_name("mpiexec")
    command = [launcher, "-iface", "lo", "-n", str(ranks), sys.executable, "-m", __name__]
    environment = os.environ | {"FI_PROVIDER": "shm", "UCX_TLS": "self,sm"}
    return float(subprocess.check_output(command, cwd=Path(__file__).parents[1], env=environment))


def _read_peak_megabytes() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000


def run() -> Iterator[Measurement]:
    commands.start_spark("local[2]")
    tables = {rows: get_dense_table(rows) for rows in (100_000, 1_000_000, 4_000_000)}
    for rows, table in tables.items():
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        train_model(table, engine="spark", holdout=0.2)
        yield Measurement(
            f"the driver's Python at {rows:,} rows, peak", _read_peak_megabytes(), "MB"
        )
    for engine in ("spark", "mpi"):
        one, two = (
            _measure_training(engine, workers=count)
            if engine == "spark"
            else _measure_on_ranks(count)
            for count in (1, 2)
        )
        yield Measurement(f"{engine}, 4 million rows by 50, one worker", one, "s")
        yield Measurement(f"{engine}, two workers", two, "s")
        yield Measurement(f"{engine}, speed-up", one / two, "x")
        yield Measurement(f"{engine}, efficiency", 50 * one / two, "%")


if __name__ == "__main__":
    with run_as_root() as is_root:
        if is_root:
            print(_measure_training("mpi"))
