"""30 and 300 million rows by the reference models, on both executors. Needs 45 GB of disk."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.csv import CSVWriter

import peers
from harness import CACHE_DIRECTORY, Measurement, assert_close
from workloads import generate_features, get_reference_models, to_matrix

FILE_ROWS = 1_000_000
DISTINCT_FILES = 10
LARGE_FILE_COUNT = 300
SMALL_FILE_COUNT = 30
RUNS = [
    (executor, file_count, cores)
    for executor in ("spark", "local")
    for file_count, cores in ((LARGE_FILE_COUNT, 2), (SMALL_FILE_COUNT, 2), (SMALL_FILE_COUNT, 1))
]


def write_table(directory: Path, file_count: int) -> None:
    """Ten files of distinct rows, then real copies: generating is far slower than scoring."""
    directory.mkdir()
    for part in range(file_count):
        path = directory / f"part-{part:05}.parquet"
        if part < DISTINCT_FILES:
            keys = pa.array(np.arange(part * FILE_ROWS, (part + 1) * FILE_ROWS))
            pq.write_table(
                generate_features(FILE_ROWS, 500 + part).add_column(0, "key", keys), path
            )
        else:
            shutil.copyfile(directory / f"part-{part % DISTINCT_FILES:05}.parquet", path)
    os.sync()


def link_files(source: Path, directory: Path, file_count: int) -> Path:
    directory.mkdir()
    for path in sorted(source.iterdir())[:file_count]:
        os.link(path, directory / path.name)
    return directory


def measure_predict(
    table: Path, output: Path, executor: str, cores: int
) -> tuple[float, Counter[str]]:
    """Rows a second after Spark's start, and the peak resident megabytes by kind of process."""
    command = [sys.executable, "-m", "nightscore", "predict", "--key=key", "--json"]
    command += [f"--input={table}", f"--output={output}", f"--executor={executor}"]
    command += [f"--model={path}" for path in get_reference_models()]
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    driver = psutil.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
    )
    peaks: Counter[str] = Counter()
    while driver.poll() is None:
        with suppress(psutil.Error):
            for process in (driver, *driver.children(recursive=True)):
                kind = "JVM" if process.name() == "java" else "Python worker"
                kind = "Python driver" if process is driver else kind
                peaks[kind] = max(peaks[kind], process.memory_info().rss >> 20)
        time.sleep(0.25)
    manifest = json.load(driver.stdout)["manifest"]
    assert manifest["executor"] == executor
    return manifest["rows"] / manifest["seconds"]["score"], peaks


def check_output(table: Path, output: Path, file_count: int) -> None:
    """Every input row is there, and a sample from each output file has XGBoost's scores."""
    inputs = pq.read_table(sorted(table.iterdir())[:DISTINCT_FILES])
    counts = np.zeros(len(inputs), np.int64)
    rng = np.random.default_rng(0)
    for path in output.glob("*.parquet"):
        scores = pq.read_table(path)
        counts += np.bincount(scores["key"].to_numpy(), minlength=len(counts))
        sample = scores.take(rng.integers(len(scores), size=2000))
        matrix = to_matrix(inputs.take(sample["key"]).drop_columns("key"))
        for model in get_reference_models():
            assert_close(sample[model.stem].to_numpy(), peers.load_inplace_predictor(model)(matrix))
    np.testing.assert_array_equal(counts, file_count // DISTINCT_FILES)


def run() -> Iterator[Measurement]:
    with TemporaryDirectory(dir=CACHE_DIRECTORY) as temporary_directory:
        root = Path(temporary_directory)
        write_table(root / str(LARGE_FILE_COUNT), LARGE_FILE_COUNT)
        output = root / "scores"
        speeds = {}
        for executor, file_count, cores in RUNS:
            table = root / str(file_count)
            if not table.exists():
                link_files(root / str(LARGE_FILE_COUNT), table, file_count)
            speed, peaks = measure_predict(table, output, executor, cores)
            speeds[executor, file_count, cores] = speed
            name = f"{executor}, {file_count} million rows, {cores} cores"
            yield Measurement(name, speed / 1e6, "million rows/s")
            for process_type, megabytes in peaks.items():
                yield Measurement(f"{name}, peak of the {process_type}", megabytes, "MB")
            check_output(table, output, file_count)
            shutil.rmtree(output)
        csv_path = root / "rows.csv"
        paths = sorted(table.iterdir())[:DISTINCT_FILES]
        with CSVWriter(csv_path, pq.read_schema(paths[0])) as writer:
            for path in paths:
                writer.write_table(pq.read_table(path))
        speed, peaks = measure_predict(csv_path, output, "local", 2)
        name = f"local, 10 million rows in one CSV file of {csv_path.stat().st_size / 1e9:.1f} GB"
        yield Measurement(name, speed / 1e6, "million rows/s")
        yield Measurement(f"{name}, peak of the Python driver", peaks["Python driver"], "MB")
    for executor in ("spark", "local"):
        speed_up = speeds[executor, SMALL_FILE_COUNT, 2] / speeds[executor, SMALL_FILE_COUNT, 1]
        yield Measurement(f"{executor}, speed-up from one core to two", speed_up, "x")
