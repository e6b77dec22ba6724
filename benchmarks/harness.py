"""Timing, checking and reporting for the benchmark cases."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

CACHE_DIRECTORY = Path(
    os.environ.get("NIGHTSCORE_BENCH_DIR") or Path(tempfile.gettempdir(), "nightscore-bench")
)


@dataclass(frozen=True)
class Comparison:
    """Seconds for the same work. `target` is the target ratio of the peer's time to ours."""

    work: str
    seconds: float
    peer: str
    peer_seconds: float
    target: float | None = None

    def __str__(self) -> str:
        ratio = self.peer_seconds / self.seconds
        text = (
            f"{self.work}: {_format_seconds(self.seconds)}; "
            f"{self.peer}: {_format_seconds(self.peer_seconds)}; {ratio:.2f}x"
        )
        if self.target is None:
            return text
        return f"{text} (target {self.target:.3g}x{'' if ratio >= self.target else ', MISSED'})"


@dataclass(frozen=True)
class Measurement:
    name: str
    value: float
    unit: str

    def __str__(self) -> str:
        return f"{self.name}: {self.value:,.2f} {self.unit}"


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.1 else f"{seconds * 1000:.3g} ms"


def measure_seconds(function: Callable[[], object], repeats: int = 1) -> float:
    """Return the shortest of `repeats` runs of `function`."""
    times = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return min(times)


def measure_command(*command: object, repeats: int = 3) -> float:
    """Return the shortest wall time of `command` in a new process, with bytecode caching on."""
    arguments = list(map(str, command))
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    return measure_seconds(
        lambda: subprocess.run(arguments, check=True, capture_output=True, env=environment), repeats
    )


def assert_close(actual: np.ndarray, expected: np.ndarray, tolerance: float = 1e-6) -> None:
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def assert_same_scores(
    actual: Path, expected: Path, columns: Sequence[str], tolerance: float = 1e-6
) -> None:
    """Check that two Parquet directories have the same keys, with the same scores in `columns`."""
    first, second = (
        pq.read_table(directory, columns=["key", *columns]).sort_by("key")
        for directory in (actual, expected)
    )
    np.testing.assert_array_equal(first["key"], second["key"])
    for name in columns:
        assert_close(first[name].to_numpy(), second[name].to_numpy(), tolerance)
