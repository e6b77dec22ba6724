"""`monitor` and the exact `duplicate_keys` check on 10 million rows, against DuckDB queries.

Each query reads the same Parquet files with DuckDB's own reader, and gives the same result.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import commands
from harness import Comparison, assert_close, measure_seconds
from nightscore.config.project import load_project
from nightscore.context import Context
from nightscore.monitoring.duplicates import find_duplicates
from nightscore.registry.accuracy_log import AccuracyRecord
from nightscore.steps.monitor import measure_accuracy
from workloads import generate_features, get_booster_file

ROW_COUNT = 10_000_000
REPEATED_KEY_COUNT = 1000
COLUMN_COUNT = 10
ROUND_COUNT = 3
TARGET = 0.7

DUPLICATES_QUERY = """
    SELECT count(*), sum(row_count)
    FROM (SELECT count(*) AS row_count FROM read_parquet($scores) GROUP BY key)
    WHERE row_count > 1
"""
# Like `monitor`, this counts a repeated label once, drops conflicting ones, and bins the scores.
ACCURACY_QUERY = """
    WITH labels AS (
        SELECT key, min(y) AS y FROM read_parquet($labels) GROUP BY key HAVING min(y) = max(y)
    ), bins AS (
        SELECT floor(score * 100000) AS bin, sum(y) AS positives, sum(1 - y) AS negatives,
            sum(-ln(if(y = 1, score, 1 - score))) AS loss
        FROM (SELECT key, small AS score FROM read_parquet($scores)) JOIN labels USING (key)
        GROUP BY bin
    ), ranked AS (
        SELECT *, sum(negatives) OVER (ORDER BY bin) - negatives / 2 AS lower_negatives FROM bins
    )
    SELECT sum(positives * lower_negatives) / sum(positives) / sum(negatives),
        sum(loss) / sum(positives + negatives)
    FROM ranked
"""


def run() -> Iterator[Comparison]:
    with TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        context = _create_project(root)
        scores = str(root / f"scores/daily/date={commands.DAY}/*.parquet")
        labels = root / f"{commands.DAY}.parquet"
        results = {}

        def run_query(query: str, **paths: str) -> None:
            with duckdb.connect(config={"threads": context.executor.parallelism}) as connection:
                results[query] = connection.execute(query, paths).fetchone()

        def monitor() -> None:
            labels.touch()  # unchanged labels are not measured again
            [record] = measure_accuracy(context, "daily", commands.DAY)
            assert isinstance(record, AccuracyRecord)
            results["monitor"] = (record.metrics["auc"], record.metrics["log_loss"])

        def check_keys() -> None:
            rows = context.open_sink("daily").open_day(commands.DAY)
            results["duplicate_keys"] = find_duplicates(context.executor, rows, ["key"])

        functions = [
            monitor,
            lambda: run_query(ACCURACY_QUERY, scores=scores, labels=str(labels)),
            check_keys,
            lambda: run_query(DUPLICATES_QUERY, scores=scores),
        ]
        # The rounds alternate, so that a slow period of the machine affects all functions alike.
        rounds = [[*map(measure_seconds, functions)] for _ in range(ROUND_COUNT)]
    assert_close(np.array(results["monitor"]), np.array(results[ACCURACY_QUERY]), 1e-4)
    key_count, row_count = results[DUPLICATES_QUERY]
    assert results["duplicate_keys"].startswith(f"{key_count:,} values")
    assert results["duplicate_keys"].endswith(f"{row_count:,} rows")
    seconds = np.min(rounds, axis=0).tolist()
    yield Comparison("monitor", seconds[0], "a DuckDB query", seconds[1], TARGET)
    yield Comparison("duplicate_keys", seconds[2], "a DuckDB query", seconds[3], TARGET)


def _create_project(root: Path) -> Context:
    """Publish one day of scores, and write their labels in another order."""
    rng = np.random.default_rng(0)
    keys = rng.permutation(ROW_COUNT) * 7
    keys[:REPEATED_KEY_COUNT] = keys[-REPEATED_KEY_COUNT:]
    features = generate_features(ROW_COUNT // 10, 0, COLUMN_COUNT)
    (root / "input").mkdir()
    for index, part in enumerate(np.split(keys, 10)):
        table = features.append_column("key", pa.array(part))
        pq.write_table(table, root / f"input/{index}.parquet", use_dictionary=False)
    model = get_booster_file("small", rounds=50, column_count=COLUMN_COUNT, row_count=50_000)
    commands.create_project(root, [model], {"daily": root / "input"})
    scores = pq.read_table(commands.score(root, "daily"), columns=["key", "small"])
    labels = (rng.random(ROW_COUNT) < scores["small"].to_numpy()).astype(np.int32)
    table = pa.table({"key": scores["key"], "y": labels}).take(rng.permutation(ROW_COUNT))
    pq.write_table(table, root / f"{commands.DAY}.parquet")
    (root / "models").mkdir(exist_ok=True)
    settings = {"algorithm": "xgboost", "data": "{date}.parquet", "label": "y"}
    (root / "models/small.yaml").write_text(json.dumps(settings))
    return Context(load_project(root))
