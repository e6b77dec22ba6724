"""`nightscore backfill` over 30 small days against one, each as a whole command from its start."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import commands
from harness import Comparison, assert_same_scores, measure_seconds
from workloads import get_reference_models, get_table

DAY_COUNT, ROW_COUNT = 30, 10_000


def run() -> Iterator[Comparison]:
    models, table = get_reference_models(), get_table("small-day", ROW_COUNT, 1)
    days = [commands.DAY + timedelta(offset) for offset in range(DAY_COUNT)]
    with TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        for day in days:
            shutil.copytree(table, root / f"days/{day}")
        commands.create_project(root, models, {"small": root / "days/{date}"})

        def backfill(count: int) -> None:
            span = [f"--from={days[0]}", f"--to={days[count - 1]}", "--overwrite", "--json"]
            command = [sys.executable, "-m", "nightscore", "backfill", *span]
            output = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, check=True).stdout
            if [day["rows"] for day in json.loads(output)] != [ROW_COUNT] * count:
                raise AssertionError(f"Not every day was scored: {output.decode()}")

        one, all_days_seconds = (
            measure_seconds(lambda: backfill(1), 2),
            measure_seconds(lambda: backfill(DAY_COUNT)),
        )
        first, last = (root / f"scores/small/date={day}" for day in (days[0], days[-1]))
        assert_same_scores(first, last, [path.stem for path in models], 0)
    yield Comparison(f"backfill of {DAY_COUNT} days", all_days_seconds, "of one day", one, 1 / 3)
