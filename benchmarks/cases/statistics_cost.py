"""The reference workload with its statistics and default checks, and with them patched out."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np

import commands
from harness import Comparison, measure_seconds
from nightscore.scoring.statistics import ScanStatistics
from workloads import get_reference_models, get_reference_table

ROUND_COUNT = 7


class RowCountOnly(ScanStatistics):
    """Counts no feature, key or score."""

    def update_feature(self, *_: object) -> None:
        """Count no values."""

    def prepare_attribution(self, *_: object) -> list[Any]:
        return []

    def begin_batch(self, *_: object) -> None:
        """Sample no rows."""

    def update_rows(self, columns: object, scores: Sequence[np.ndarray], *_: object) -> None:
        self.row_count += len(scores[0])


def run() -> Iterator[Comparison]:
    commands.start_spark()
    with TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        commands.create_project(root, get_reference_models(), {"reference": get_reference_table()})

        def score() -> None:
            commands.score(root, "reference")

        def score_unchecked() -> None:
            with (
                patch("nightscore.scoring.job.ScanStatistics", RowCountOnly),
                patch("nightscore.steps.publish.PublishValidator", lambda *_: _skip_checks),
            ):
                score()

        # Each function follows itself as often as the other. The first round only warms up.
        functions = (score, score_unchecked, score_unchecked, score)
        times = np.array([[*map(measure_seconds, functions)] for _ in range(ROUND_COUNT + 1)])[1:]
    seconds = float(np.median(times[:, [0, 3]]))
    unchecked_seconds = float(np.median(times[:, [1, 2]]))
    yield Comparison("score", seconds, "without statistics and checks", unchecked_seconds, 0.9)


def _skip_checks(manifest: object, scores: object) -> object:
    return manifest
