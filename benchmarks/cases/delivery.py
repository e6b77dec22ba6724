"""`deliver` to a Postgres server on loopback, against a bare binary COPY of the same day."""

import json
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq
from adbc_driver_postgresql import dbapi

import commands
from harness import Comparison, measure_seconds
from workloads import get_reference_models, get_reference_table

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from postgres_server import run_postgres

_ROUND_COUNT = 3
_PEER_BATCH_ROWS = 4096  # faster than large batches, as in `deliver`


def run() -> Iterator[Comparison]:
    with TemporaryDirectory() as directory, run_postgres("benchmark", options=()) as uri:
        root = Path(directory)
        commands.create_project(root, get_reference_models(), {"day": get_reference_table()})
        scores = pq.read_table(commands.score(root, "day"))
        scores = scores.append_column("date", pa.repeat(pa.scalar(commands.DAY), len(scores)))
        settings = json.loads((root / "nightscore.yaml").read_text())
        settings["jobs"]["day"]["deliver"] = {"postgres": {"uri_env": "URI", "table": "scores"}}
        (root / "nightscore.yaml").write_text(json.dumps(settings))
        os.environ["URI"] = uri

        def deliver() -> None:
            commands.run_command("--project", root, "deliver", "day", "--from", commands.DAY)

        times, peer_times = [], []
        with dbapi.connect(uri, autocommit=True) as connection, connection.cursor() as cursor:
            for _ in range(_ROUND_COUNT):
                cursor.execute("CHECKPOINT")
                times.append(measure_seconds(deliver))
                cursor.execute("SELECT count(*) FROM scores")
                if cursor.fetchall() != [(len(scores),)]:
                    raise AssertionError(f"The table does not have {len(scores):,} rows.")
                cursor.execute("DROP TABLE scores")
                cursor.execute("CHECKPOINT")
                batches = scores.to_reader(_PEER_BATCH_ROWS)
                peer_times.append(measure_seconds(partial(cursor.adbc_ingest, "bare", batches)))
                cursor.execute("DROP TABLE bare")
        yield Comparison("4 million rows", min(times), "binary COPY", min(peer_times), 0.8)
