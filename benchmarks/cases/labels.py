"""Event labels for 50 million snapshot rows, and the cost of `where` on the reference workload."""

import json
import resource
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from datetime import date, timedelta
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from harness import Comparison, Measurement, measure_seconds

CUSTOMER_COUNT = 5_000_000
DAY_COUNT = 10
HORIZON = 30
DAILY_EVENT_RATE = 0.01
FIRST_DAY = date(2024, 1, 1)
PREDICATE = "f2 >= 2 AND f8 <> 0"  # selects 83% of the reference rows
ROUND_COUNT = 5

_SNAPSHOTS = "read_parquet('{root}/snapshots/*/*.parquet', hive_partitioning = true)"
_EVENTS = "(SELECT id, ordered_at::DATE AS day FROM '{root}/events.parquet')"
_DUCKDB_QUERIES = {
    "ASOF join": f"""
        SELECT s.id, s.date, coalesce(e.day <= s.date + {HORIZON}, false)::TINYINT AS ordered
        FROM {_SNAPSHOTS} AS s ASOF LEFT JOIN {_EVENTS} AS e ON s.id = e.id AND s.date < e.day
    """,
    "hash join": f"""
        SELECT s.id, s.date, (p.id IS NOT NULL)::TINYINT AS ordered
        FROM {_SNAPSHOTS} AS s LEFT JOIN (
            SELECT DISTINCT id, date FROM {_EVENTS} AS e
            JOIN (SELECT DATE '{FIRST_DAY}' + range::INT AS date FROM range({DAY_COUNT}))
            ON e.day BETWEEN date + 1 AND date + {HORIZON}
        ) AS p USING (id, date)
    """,
}


def run() -> Iterator[Comparison | Measurement]:
    yield from measure_labels(CUSTOMER_COUNT)
    yield from measure_where()


def measure_labels(customer_count: int) -> Iterator[Comparison | Measurement]:
    """Each side builds the key, day and label of every row in memory, in its own process."""
    from workloads import get_cached_path

    root = get_cached_path(f"labels-{customer_count}", partial(_write_project, customer_count))
    seconds, peak_bytes, checksum = _measure_in_process(_build_labels, root)
    peer_seconds = {}
    for name, query in _DUCKDB_QUERIES.items():
        peer_seconds[name], _, expected = _measure_in_process(partial(_run_query, query), root)
        assert checksum == expected, f"the labels differ from those of the {name}"
    fastest = min(peer_seconds, key=peer_seconds.__getitem__)
    work = f"labels for {customer_count * DAY_COUNT:,} rows"
    yield Comparison(work, seconds, f"DuckDB's {fastest}", peer_seconds[fastest], 1 / 1.5)
    yield Measurement("peak memory (target: under 4)", peak_bytes / 1e9, "GB")


def measure_where(table: Path | None = None) -> Iterator[Comparison]:
    """Score `table`, by default the reference table, with and without a population."""
    import commands
    import nightscore
    from nightscore.model.population import Population
    from nightscore.model.storage import save_model
    from workloads import get_reference_models, get_reference_table

    table = table or get_reference_table()
    population = Population.from_schema(PREDICATE, pq.ParquetDataset(table).schema)
    with TemporaryDirectory() as directory:
        plain_root = Path(directory, "plain")
        where_root = Path(directory, "where")
        for root, model_population in ((plain_root, None), (where_root, population)):
            root.mkdir()
            paths = [root / path.name for path in get_reference_models()]
            for source, path in zip(get_reference_models(), paths, strict=True):
                save_model(replace(nightscore.load(source), population=model_population), path)
            commands.create_project(root, paths, {"reference": table})
        # Each follows itself as often as the other, and the first round only warms up.
        order = (where_root, plain_root, plain_root, where_root)
        times = np.array(
            [
                [measure_seconds(partial(commands.score, root, "reference")) for root in order]
                for _ in range(ROUND_COUNT + 1)
            ]
        )[1:]
        plain, masked = (
            pq.read_table(commands.score(root, "reference")).sort_by("key")["m0"].to_numpy()
            for root in (plain_root, where_root)
        )
    rows = pq.read_table(table, columns=["key", "f2", "f8"]).sort_by("key")
    is_member = (rows["f2"].to_numpy() >= 2) & (rows["f8"].to_numpy() != 0)
    np.testing.assert_array_equal(masked, np.where(is_member, plain, np.nan))
    seconds, plain_seconds = (float(np.median(times[:, runs])) for runs in ([0, 3], [1, 2]))
    yield Comparison("score with where", seconds, "without", plain_seconds, 1 / 1.15)


def _write_project(customer_count: int, root: Path) -> None:
    rng = np.random.default_rng(0)
    ids = rng.permutation(customer_count) * 7 + 10**9
    for offset in range(DAY_COUNT):
        directory = root / f"snapshots/date={FIRST_DAY + timedelta(offset)}"
        directory.mkdir(parents=True)
        snapshot = pa.table({"id": np.roll(ids, offset * 1000), "spend": np.ones(customer_count)})
        pq.write_table(snapshot, directory / "part-0.parquet")
    event_day_count = DAY_COUNT + HORIZON + 1
    event_count = round(customer_count * DAILY_EVENT_RATE * event_day_count)
    seconds = np.sort(rng.integers(0, event_day_count * 86_400, event_count))
    times = np.datetime64(FIRST_DAY, "us") + seconds.astype("timedelta64[s]")
    events = pa.table({"id": rng.choice(ids, event_count), "ordered_at": times})
    pq.write_table(events, root / "events.parquet")
    data = "snapshots/date={date}"
    job = {"input": data, "keys": ["id"], "models": ["orders"], "output": "scores"}
    labels = {"events": "events.parquet", "time_column": "ordered_at", "horizon": HORIZON}
    model = {"algorithm": "xgboost", "data": data, "label": "ordered", "labels": labels}
    (root / "models").mkdir()
    (root / "nightscore.yaml").write_text(json.dumps({"jobs": {"daily": job}}))
    (root / "models/orders.yaml").write_text(json.dumps(model))


def _build_labels(root: Path) -> pa.Table:
    from nightscore.config.project import load_project
    from nightscore.context import Context
    from nightscore.dataset.label_sources import attach_labels
    from nightscore.dataset.labeled import LabeledDataset
    from nightscore.steps.training_data import open_data_table, open_label_source

    context = Context(load_project(root))
    settings = context.project.get_model("orders")
    run_date = FIRST_DAY + timedelta(DAY_COUNT + HORIZON)
    dataset = LabeledDataset.from_table(open_data_table(context, settings), settings, run_date)
    source = open_label_source(context, settings, run_date)
    rows = attach_labels(dataset, source, ["id"]).read_all(["id"])
    return rows.table.append_column("date", pa.array(rows.days.view(np.int64)))


def _run_query(query: str, root: Path) -> pa.Table:
    import duckdb

    with duckdb.connect() as connection:
        connection.execute("SET enable_progress_bar = false; SET preserve_insertion_order = false")
        return connection.sql(query.format(root=root)).to_arrow_table()


def _measure_in_process(build: Callable[[Path], pa.Table], root: Path) -> tuple[float, int, object]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measure_build, build, root).result()


def _measure_build(build: Callable[[Path], pa.Table], root: Path) -> tuple[float, int, object]:
    """Return the seconds and the peak bytes of `build`, and a checksum of its positive rows."""
    table = build(root)  # also imports the libraries
    unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    positives = table.filter(table["ordered"].cast(pa.bool_()))
    days = positives["date"].to_numpy().astype(np.int64)
    checksum = (len(table), len(positives), int((positives["id"].to_numpy() * days).sum()))
    del table, positives
    return measure_seconds(partial(build, root)), peak_bytes, checksum
