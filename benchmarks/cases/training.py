"""`nightscore train` on Parquet with 50 features, beside bare XGBoost: 200 rounds of depth 6."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq
import xgboost

from harness import Comparison, Measurement, measure_seconds
from nightscore.config.overrides import apply_overrides
from nightscore.config.project import load_project
from nightscore.context import Context
from nightscore.steps.train import train_model
from workloads import generate_margins, get_table, to_matrix

ROW_COUNT, FEATURES, ROUND_COUNT = 1_000_000, 50, 200
PARAMS = {"max_depth": 6, "eta": 0.1}
TARGET = 1 / 1.25
# A small process in between, since a child's peak memory starts at its parent's.
_WITH_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def run() -> Iterator[Comparison | Measurement]:
    large = get_table("labelled", ROW_COUNT, 1, _add_label)
    small = get_table("labelled-small", 10_000, 1, _add_label)
    with TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        _write_project(root, {"large": large, "small": small})
        for when in ("a new project", "again"):
            yield Measurement(
                f"the whole command on 10,000 rows, {when}", _measure_command(root, "small")[0], "s"
            )
        command_seconds, peak = _measure_command(root, "large")
        allowed = 3 * 4 * ROW_COUNT * FEATURES / 1e6 + 600
        yield Measurement(f"peak memory on {ROW_COUNT:,} rows (target {allowed:,.0f})", peak, "MB")

        all_rows = ["holdout=0", "params.early_stopping_rounds=0"]
        context = Context(apply_overrides(load_project(root), "large", all_rows))
        train_model(context, "small")  # so that imports are not timed, as they are not for the peer
        step_seconds = measure_seconds(lambda: train_model(context, "large"))

    table = pq.read_table(large)
    matrix, labels = to_matrix(table.drop(["key", "label"])), table["label"].to_numpy()
    params = PARAMS | {"objective": "binary:logistic"}
    bare = measure_seconds(
        lambda: xgboost.train(params, xgboost.QuantileDMatrix(matrix, labels), ROUND_COUNT)
    )
    peer = "xgboost.train on all rows, already in memory"
    yield Comparison("the step on all rows, file to registry", step_seconds, peer, bare, TARGET)
    yield Comparison("the whole command, with its usual split", command_seconds, peer, bare, TARGET)


def _add_label(table: pa.Table) -> pa.Table:
    return table.append_column("label", pa.array(generate_margins(to_matrix(table), 0) > 0))


def _write_project(root: Path, tables: dict[str, Path]) -> None:
    job = {"input": "unused", "keys": ["key"], "models": list(tables), "output": "scores"}
    (root / "nightscore.yaml").write_text(json.dumps({"jobs": {"bench": job}}))
    (root / "models").mkdir()
    for name, directory in tables.items():
        model = {"algorithm": "xgboost", "data": str(directory), "label": "label"}
        model["params"] = PARAMS | {"num_boost_round": ROUND_COUNT}
        (root / f"models/{name}.yaml").write_text(json.dumps(model))


def _measure_command(root: Path, model: str) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    command = [sys.executable, "-c", _WITH_PEAK, sys.executable, "-m", "nightscore", "train", model]
    output: list[bytes] = []
    seconds = measure_seconds(
        lambda: output.extend(subprocess.check_output(command, cwd=root).split())
    )
    return seconds, int(output[-1]) * (1 if sys.platform == "darwin" else 1024) / 1e6
