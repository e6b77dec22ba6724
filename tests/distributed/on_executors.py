"""Trains on a cluster of one executor process, which is killed, with its files, mid-fit."""

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pyspark

from distributed.engine_support import make_settings, open_data
from nightscore.config.job import SparkSettings
from nightscore.model.storage import save_model
from nightscore.training.algorithms.logistic.objective import Objective
from nightscore.training.distributed.fit import fit_distributed

data, directory = map(Path, sys.argv[1:])
spark_home = Path(pyspark.__file__).parent
scala = next(spark_home.glob("jars/scala-library-*")).name.removeprefix("scala-library-")[:4]
os.environ |= {"SPARK_SCALA_VERSION": scala, "SPARK_LOCAL_DIRS": str(directory)}
shutil.copytree(
    spark_home, directory / "home", copy_function=os.symlink
)  # a worker writes in its home
os.environ["SPARK_HOME"] = str(directory / "home")
evaluate = Objective.__call__
spill_directories = set()
calls = []


def is_executor(process):
    with suppress(psutil.Error):
        return any("CoarseGrainedExecutorBackend" in word for word in process.cmdline())


def evaluate_and_kill(self, *arguments, **options):
    calls.append(result := evaluate(self, *arguments, **options))
    spill_directories.update(directory.glob("**/blockmgr-*/nightscore-*"))
    if len(calls) == 2:
        shutil.rmtree(*spill_directories)
        next(filter(is_executor, psutil.Process().children(recursive=True))).kill()
    return result


Objective.__call__ = evaluate_and_kill
settings = make_settings(data, engine="spark", exclude=["tier", "amount"], weight="w")
spark = SparkSettings(master="local-cluster[1,1,1024]")
training_result = fit_distributed(open_data(settings), settings, ["id"], spark)
save_model(training_result.model, directory / "model.json")
assert not any(path.exists() for path in spill_directories)
print(json.dumps({"reads": len(spill_directories)}))
