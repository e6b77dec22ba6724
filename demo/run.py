"""Runs the daily pipeline on two days of real flights, and backfills the next twelve."""

import time
from pathlib import Path

from flights import write_partitions

from nightscore.cli import app

ROOT = Path(__file__).parent.parent
DATA = ROOT / "data/flights"
RUN_DAYS = ["2013-07-15", "2013-07-16"]
FIRST_BACKFILL_DAY = "2013-07-17"
LAST_DAY = "2013-07-28"


def run_command(*arguments: str) -> None:
    """Run the CLI with `arguments` in this process, so that commands share one Spark session."""
    print(f"\n$ nightscore {' '.join(arguments)}", flush=True)
    app(["--project", str(ROOT), *arguments], standalone_mode=False)


def main() -> None:
    start_time = time.perf_counter()
    if not (DATA / "labelled/date=2013-12-31/_SUCCESS").exists():
        print("Writing the New York flights of 2013 as daily partitions in data/flights")
        write_partitions(DATA)
    for day in RUN_DAYS:
        run_command("run", "--date", day)
    run_command("backfill", "--from", FIRST_BACKFILL_DAY, "--to", LAST_DAY)
    run_command("monitor", "--date", LAST_DAY)
    run_command("report", "--date", LAST_DAY)
    print(
        f"\nDone in {time.perf_counter() - start_time:.0f} s. Where to look next:\n"
        "  report.html                whether the last day is fine; open it in a browser\n"
        "  scores/flights/            the scores, one directory of Parquet for each day\n"
        "  models/, nightscore.yaml   the settings behind them\n"
        "  . .venv/bin/activate && nightscore --help"
    )


if __name__ == "__main__":
    main()
