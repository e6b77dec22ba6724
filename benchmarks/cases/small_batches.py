"""`model.predict` on a few rows, warm, with both sides free to use every core."""

from collections.abc import Iterator
from functools import partial

import xgboost

import nightscore
from harness import Comparison, assert_close, measure_seconds
from workloads import generate_features, get_booster_file, to_matrix


def run() -> Iterator[Comparison]:
    for depth in (6, 12):
        path = get_booster_file("m0" if depth == 6 else f"depth{depth}", max_depth=depth)
        model, booster = nightscore.load(path), xgboost.Booster(model_file=path)
        for row_count in (1, 100, 10_000):
            table = generate_features(row_count, seed=78)
            for form, rows in {"NumPy": to_matrix(table), "pandas": table.to_pandas()}.items():
                calls = [partial(model.predict, rows), partial(booster.inplace_predict, rows)]
                assert_close(*(call() for call in calls))
                seconds, peer_seconds = (measure_seconds(call, 20) for call in calls)
                work = f"depth {depth}, {row_count:,} rows, {form}"
                yield Comparison(work, seconds, "inplace_predict", peer_seconds, 1)
