"""Runs benchmark cases: `python benchmarks/run.py [CASE ...]`, or `all`. Default: reference.

A case is a module in cases/ whose `run()` yields `Comparison` and `Measurement` objects.
"""

import importlib
import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import nightscore  # noqa: F401  (turns MLflow's telemetry off)
from harness import CACHE_DIRECTORY

CASES = sorted(path.stem for path in Path(__file__).with_name("cases").glob("[!_]*.py"))


def run_case(name: str) -> None:
    from nightscore import logs
    from nightscore.cli.common import tune_garbage_collector

    tune_garbage_collector()  # as every command does; cases call commands in this process
    logs.log_to_file(CACHE_DIRECTORY / "logs" / f"{name}.log")
    print(f"\n{name}", flush=True)
    results = []
    for result in importlib.import_module(f"cases.{name}").run():
        print(f"  {result}", flush=True)
        results.append(asdict(result))
    (CACHE_DIRECTORY / f"{name}.json").write_text(json.dumps(results, indent=2))


def main(names: list[str]) -> None:
    names = CASES if names == ["all"] else names or ["reference"]
    if unknown := set(names) - set(CASES):
        sys.exit(f"There is no case {unknown.pop()}. The cases are: {', '.join(CASES)}.")
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    if len(names) == 1:
        run_case(names[0])
        return
    # A process for each case, so that none inherits another's Spark session or warm caches.
    for name in names:
        subprocess.run([sys.executable, __file__, name], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
