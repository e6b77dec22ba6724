"""Times `model.predict` on an Arrow table against XGBoost and oneDAL, on one thread."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa

import nightscore
import peers
from harness import Comparison, assert_close
from workloads import to_matrix

ROW_COUNT = 100_000
_ROUND_COUNT = 3
_MIN_TURN_SECONDS = 0.15


def measure_in_turns(functions: Sequence[Callable[[], object]]) -> list[float]:
    """Return each function's shortest thread CPU time. Taking turns spreads noise over all."""
    best_seconds = [math.inf] * len(functions)
    for _ in range(_ROUND_COUNT):
        for index, function in enumerate(functions):
            turn_start = time.thread_time()
            while (start := time.thread_time()) < turn_start + _MIN_TURN_SECONDS:
                function()
                best_seconds[index] = min(best_seconds[index], time.thread_time() - start)
    return best_seconds


def compare_with_peers(
    work: str,
    path: Path,
    table: pa.Table,
    *,
    inplace_target: float | None = None,
    onedal_target: float | None = None,
) -> Iterator[Comparison]:
    """Compare on the XGBoost model at `path`. Each peer gets `table` in its fastest form."""
    model = nightscore.load(path)
    has_text = any(feature.levels for feature in model.features)
    # XGBoost takes text only as pandas categories. Creating those, or a matrix, is not timed.
    peer_input = table.to_pandas(strings_to_categorical=True) if has_text else to_matrix(table)
    cases = [(peers.load_inplace_predictor, inplace_target, 1e-6)]
    if peers.has_onedal() and not has_text:  # oneDAL has no categorical splits
        cases.append((peers.load_onedal_predictor, onedal_target, 1e-5))
    predict = partial(model.predict, table, threads=1)
    scores = predict()
    peer_functions = [partial(load(path), peer_input) for load, _, _ in cases]
    for function, (_, _, tolerance) in zip(peer_functions, cases, strict=True):
        assert_close(scores, function(), tolerance)
    seconds, *peer_times = measure_in_turns([predict, *peer_functions])
    for peer_seconds, (load, target, _) in zip(peer_times, cases, strict=True):
        yield Comparison(work, seconds, peers.PREDICTOR_NAMES[load], peer_seconds, target)
