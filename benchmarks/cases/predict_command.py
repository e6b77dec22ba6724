"""The whole `predict` command against plain scripts, each in a new process on all cores."""

import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import peers
from harness import Comparison, assert_same_scores, measure_command
from workloads import get_reference_models, get_table

XGBOOST_SCRIPT = Path(__file__).with_name("_xgboost_script.py")
ONEDAL_SCRIPT = Path(__file__).with_name("_onedal_script.py")
PEER_NAMES = {XGBOOST_SCRIPT: "PyArrow and XGBoost", ONEDAL_SCRIPT: "Polars and oneDAL"}
# By row count: the file count, the peers' repeats, and the target against each script.
SIZES = {
    10_000: (1, 5, {XGBOOST_SCRIPT: 1}),
    1_000_000: (2, 2, {XGBOOST_SCRIPT: 4}),
    10_000_000: (10, 1, {XGBOOST_SCRIPT: 12, ONEDAL_SCRIPT: 5}),
}


def run() -> Iterator[Comparison]:
    models = get_reference_models()
    with TemporaryDirectory() as temporary_directory:
        output = Path(temporary_directory, "nightscore")
        peer_output = Path(temporary_directory, "peer.parquet")
        command = [Path(sys.executable).with_name("nightscore"), "predict", "--key=key"]
        command += [f"--output={output}", *(f"--model={path}" for path in models)]
        for row_count, (file_count, repeats, targets) in SIZES.items():
            table = get_table(f"rows-{row_count}", row_count, file_count)
            seconds = measure_command(*command, f"--input={table}", repeats=max(3, repeats))
            for script, target in targets.items():
                if script == ONEDAL_SCRIPT and not peers.has_onedal():
                    continue
                peer_seconds = measure_command(
                    sys.executable, script, table, peer_output, *models, repeats=repeats
                )
                assert_same_scores(output, peer_output, [path.stem for path in models])
                work = f"nightscore predict, {row_count:,} rows"
                yield Comparison(work, seconds, PEER_NAMES[script], peer_seconds, target)
