"""The reference workload against `xgboost.spark`, which is too slow for the default case."""

from collections.abc import Iterator

import commands
import peers
from cases.reference import Peer, compare_with_peers, create_dataframe_job
from harness import Comparison, Measurement


def run() -> Iterator[Comparison | Measurement]:
    job = create_dataframe_job(commands.start_spark(), peers.score_with_xgboost_spark)
    yield from compare_with_peers([Peer("xgboost.spark", job)])
