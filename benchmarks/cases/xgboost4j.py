"""The reference workload against XGBoost4J-Spark 3.4.0, on the Spark 3.5 that its jar needs."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import commands
from harness import CACHE_DIRECTORY, Comparison, assert_same_scores, measure_seconds
from workloads import get_reference_models, get_reference_table, get_table

REPOSITORY = Path(__file__).parents[2]
TEST_CACHE = Path(os.environ.get("NIGHTSCORE_TEST_CACHE") or "/tmp/nightscore-test-cache")


def run() -> Iterator[Comparison]:
    subprocess.run(["bash", REPOSITORY / ".ci/install/spark-loaders.sh"], check=True)
    # Copied before our own Spark adds to it.
    environment = os.environ | {"JAVA_HOME": str(TEST_CACHE / "spark35/lib/jvm")}
    models, table = get_reference_models(), get_reference_table()
    warm_up = get_table("warm-up", 200_000, 2)
    commands.start_spark()
    with TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        commands.create_project(root, models, {"warm-up": warm_up, "reference": table})
        commands.score(root, "warm-up")
        seconds = measure_seconds(lambda: commands.score(root, "reference"), 2)

        for path in models:
            commands.run_command(
                "convert", path, "--to", "xgboost4j", "--out", root / "jvm" / path.stem
            )
        peer = [TEST_CACHE / "spark35/bin/python", Path(__file__).with_name("_xgboost4j_peer.py")]
        peer += [TEST_CACHE / "xgboost4j-3.4.0", root / "jvm", root / "output", warm_up, table]
        with (CACHE_DIRECTORY / "logs/xgboost4j-peer.log").open("w") as log:
            peer_seconds = float(
                subprocess.check_output(peer, env=environment, stderr=log).split()[-1]
            )
        published = root / "scores/reference" / f"date={commands.DAY}"
        assert_same_scores(published, root / "output", [path.stem for path in models])
    yield Comparison("nightscore score", seconds, "XGBoost4J-Spark", peer_seconds, 5)
