"""The reference workload through `nightscore.score(df)`, Parquet to Parquet.

A filter on rows, which keeps them all here, forces the DataFrame route.
"""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import commands
import nightscore
import peers
from harness import Comparison, assert_same_scores, measure_seconds
from workloads import get_reference_models, get_reference_table, get_table


def run() -> Iterator[Comparison]:
    spark, models = commands.start_spark(), get_reference_models()
    load = peers.load_onedal_predictor if peers.has_onedal() else peers.load_inplace_predictor
    scorers = {
        "nightscore": lambda frame: nightscore.score(frame, models, keys=["key"]),
        "filtered": lambda frame: nightscore.score(frame.where("key >= 0"), models, keys=["key"]),
        "peer": lambda frame: peers.score_with_map_in_arrow(frame, models, load),
    }
    with TemporaryDirectory() as temporary_directory:

        def write(name: str, table: Path) -> None:
            scores = scorers[name](spark.read.parquet(str(table)))
            scores.write.parquet(f"{temporary_directory}/{name}", mode="overwrite")

        for name in scorers:
            write(name, get_table("warm-up", 200_000, 2))
        seconds = {
            name: measure_seconds(lambda name=name: write(name, get_reference_table()), 2)
            for name in scorers
        }
        score_columns = [model.stem for model in models]
        for name in ("nightscore", "filtered"):
            assert_same_scores(
                Path(temporary_directory, name), Path(temporary_directory, "peer"), score_columns
            )
    peer_name = f"mapInArrow, {peers.PREDICTOR_NAMES[load]}"
    yield Comparison("nightscore.score(df)", seconds["nightscore"], peer_name, seconds["peer"], 2)
    yield Comparison(
        "the same with a row filter", seconds["filtered"], peer_name, seconds["peer"], 2
    )
