"""`model.predict` on one thread, by tree depth and feature count. The first run trains models."""

from collections.abc import Iterator
from functools import partial

import pyarrow as pa

import nightscore
from cases._kernel import ROW_COUNT, compare_with_peers, measure_in_turns
from harness import Comparison, Measurement
from workloads import generate_features, get_booster_file


def run() -> Iterator[Comparison | Measurement]:
    table = generate_features(ROW_COUNT, seed=77)
    yield from compare_with_peers("depth 4", get_booster_file("depth4", max_depth=4), table)
    yield from compare_with_peers("depth 6", get_booster_file("m0"), table, inplace_target=22)
    path = get_booster_file("depth8", max_depth=8)
    yield from compare_with_peers("depth 8", path, table, inplace_target=18)
    path = get_booster_file("depth12", max_depth=12)
    yield from compare_with_peers("depth 12", path, table[: ROW_COUNT // 4], onedal_target=4)

    path = get_booster_file("wide", column_count=500, row_count=ROW_COUNT // 2)
    table = generate_features(ROW_COUNT, 77, 500)
    yield from compare_with_peers("500 features", path, table, onedal_target=4)
    wider_path = get_booster_file("wider", column_count=5000, row_count=4000, colsample_bytree=0.1)
    tables = [table[: ROW_COUNT // 4], generate_features(ROW_COUNT // 4, 77, 5000)]
    yield _measure_growth([nightscore.load(path), nightscore.load(wider_path)], tables)


def _measure_growth(models: list[nightscore.Model], tables: list[pa.Table]) -> Measurement:
    narrow_seconds, wide_seconds = measure_in_turns(
        [partial(model.predict, t, threads=1) for model, t in zip(models, tables, strict=True)]
    )
    return Measurement("5,000 features", wide_seconds / narrow_seconds, "times the time of 500")
