"""Memory does not grow with the row count, and a cancelled run leaves no process running."""

import signal
import subprocess
import sys

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nightscore.scoring.batch import BatchScorer, NamedModel
from nightscore.scoring.output import OutputWriter
from nightscore.scoring.statistics import ScanStatistics
from nightscore.scoring.task import ScoringTask
from nightscore.tables.formats import parquet_polars
from nightscore.tables.readers import open_source
from storage_fixtures import kill_process_tree, list_running_processes, wait_until
from support import convert_booster, get_clean_environment, train_booster, write_parquet

ENDLESS_TASK_SCRIPT = """
import pathlib
from nightscore.cli import main
from nightscore.scoring import job

class EndlessTask(job.ScoringTask):
    def score_splits(self, *arguments):
        while True:
            super().score_splits(*arguments)
            pathlib.Path("scoring").touch()

job.ScoringTask = EndlessTask
main()
"""


def test_wide_table_is_read_in_bounded_batches_without_unused_text(tmp_path, monkeypatch):
    # Row groups too large for Polars, whose slices are bounded in storage/test_decoders.py.
    monkeypatch.setattr(parquet_polars, "_MAX_SLICE_BYTES", 1 << 20)
    rng = np.random.default_rng(0)
    model = convert_booster(train_booster(rng.random((50, 2000)), np.arange(50) % 2, 2))
    models = [NamedModel("wide", model, "test")]
    scorer = BatchScorer(models, ["key"])

    def measure_peak_bytes(row_count):
        numbers = dict.fromkeys(model.feature_names, np.zeros(row_count, np.float32))
        text = pa.DictionaryArray.from_arrays(np.zeros(row_count, np.int32), ["x" * 20_000])
        rows = pa.table({"key": np.arange(row_count), "notes": text, **numbers})
        pq.write_table(rows, tmp_path / "rows.parquet", store_schema=False)
        source = open_source(str(tmp_path / "rows.parquet"))
        allocated_bytes = []

        def iter_batches():
            for batch in source.iter_batches(scorer.columns, scorer.batch_rows):
                allocated_bytes.append(pa.total_allocated_bytes() - initial_bytes)
                yield "rows", batch

        initial_bytes = pa.total_allocated_bytes()
        statistics = ScanStatistics(models, scorer.features, scorer.keys)
        output_schema = scorer.get_output_schema(source.schema())
        task = ScoringTask(scorer, OutputWriter(str(tmp_path), "{}", output_schema, 1), statistics)
        assert task.score_batches(iter_batches(), 0).output_file.row_count == row_count
        return max(allocated_bytes)

    small_peak, large_peak = (measure_peak_bytes(count * scorer.batch_rows + 1) for count in (4, 9))
    assert large_peak < 1.1 * small_peak
    assert large_peak < 300 << 20


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param({}, id="local"),
        pytest.param({"MASTER": "local[2]"}, id="spark", marks=pytest.mark.integration),
    ],
)
def test_interrupt_leaves_no_process_and_no_output(rows, model_files, tmp_path, variables):
    write_parquet(tmp_path / "input", rows)
    command = [sys.executable, "-c", ENDLESS_TASK_SCRIPT, "predict", "--input=input", "--key=key"]
    command += ["--output=out", *(f"--model={path}" for path in model_files)]
    process = psutil.Popen(
        command,
        cwd=tmp_path,
        env=get_clean_environment() | variables,
        stderr=subprocess.PIPE,
        text=True,
        # A test run in the background ignores SIGINT, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        wait_until("the tasks", (tmp_path / "scoring").exists)
        children = process.children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) != 0
    finally:
        kill_process_tree(process)
    assert list_running_processes(children, 15) == []
    assert "Traceback" not in process.stderr.read()
    assert not (tmp_path / "out").exists()
