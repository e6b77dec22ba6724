"""The reference workload with other column types, files and models, at 2 million rows."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pyarrow as pa
import pyarrow.compute as pc

import commands
import peers
from harness import Comparison, Measurement, assert_same_scores, measure_seconds
from workloads import get_reference_models, get_table

ROW_COUNT = 2_000_000
TARGETS = {"5,000 tiny files": 5, "decimals stored as bytes": 6}


def convert_columns(
    convert: Callable[[pa.ChunkedArray], pa.ChunkedArray],
) -> Callable[[pa.Table], pa.Table]:
    return lambda table: pa.table([*map(convert, table.columns)], names=table.column_names)


def add_unused_columns(table: pa.Table) -> pa.Table:
    for index in range(450):
        table = table.append_column(f"unused{index}", table.column(index % 50))
    return table


def run() -> Iterator[Comparison | Measurement]:
    three_models = get_reference_models()
    double = convert_columns(lambda column: column.cast(pa.float64()))
    integer = convert_columns(lambda column: pc.round(column).cast(pa.int64()))
    decimal = convert_columns(lambda column: column.cast(pa.decimal128(18, 4)))
    layouts = {
        "ten models": (get_table("plain", ROW_COUNT, 4), get_reference_models(10)),
        "double columns": (get_table("double", ROW_COUNT, 4, double), three_models),
        "integer columns": (get_table("integer", ROW_COUNT, 4, integer), three_models),
        "decimals stored as bytes": (get_table("decimal", ROW_COUNT, 4, decimal), three_models),
        "decimals stored as integers": (
            get_table("spark-decimal", ROW_COUNT, 4, decimal, store_decimal_as_integer=True),
            three_models,
        ),
        "5,000 tiny files": (get_table("tiny-files", ROW_COUNT, 5000), three_models),
        "one file": (get_table("one-file", ROW_COUNT, 1), three_models),
        "50 columns of 500": (get_table("wide", ROW_COUNT, 8, add_unused_columns), three_models),
    }
    spark = commands.start_spark()
    load = peers.load_onedal_predictor if peers.has_onedal() else peers.load_inplace_predictor
    with TemporaryDirectory() as temporary_directory:
        published, peer_output = (
            Path(temporary_directory, "nightscore"),
            Path(temporary_directory, "peer"),
        )

        def time_both(table: Path, models: list[Path]) -> tuple[float, float, float]:
            shutil.rmtree(peer_output, ignore_errors=True)
            psutil.cpu_percent()
            seconds = measure_seconds(lambda: commands.predict(models, table, published), 3)
            busy = psutil.cpu_percent()
            peer = measure_seconds(
                lambda: peers.score_with_arrow_tasks(spark, table, models, load, peer_output)
            )
            assert_same_scores(published, peer_output, [path.stem for path in models])
            return seconds, peer, busy

        time_both(get_table("warm-up", 200_000, 2), get_reference_models(10))
        for name, (table, models) in layouts.items():
            seconds, peer, busy = time_both(table, models)
            peer_name = f"Arrow tasks, {peers.PREDICTOR_NAMES[load]}"
            yield Comparison(name, seconds, peer_name, peer, TARGETS.get(name))
            yield Measurement(f"{name}, cores busy", busy, "%")
