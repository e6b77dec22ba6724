"""test_cluster.py runs this with spark-submit. The argument is the executors' `__init__.py`."""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

from pyspark import TaskContext

from nightscore.errors import ServiceError
from nightscore.execution.partitioned.spark import distribute_to_executors
from nightscore.execution.spark.executor import SparkExecutor
from nightscore.execution.spark.session import get_spark
from nightscore.tables import splits
from storage_fixtures import (
    assert_complete,
    create_project,
    open_output,
    read_day,
    score_version,
    wait_until,
)
from support import make_customers, write_parquet

root = Path.cwd()
rows = make_customers(2000)
for file_index in range(4):
    write_parquet(root / "features", rows[file_index::4], f"{file_index}.parquet")
project = create_project(root, input="features")
spark_context = get_spark().sparkContext
splits._MIN_TASK_BYTES = 1000
executor_python = spark_context.pythonExec


def try_delete_orphans():
    open_output(project).delete_orphans()
    return not list(root.glob(".scores.staging/*/"))


def start_training():
    with distribute_to_executors(get_spark(), [[], []], 2):
        pass


def get_error_message(function=lambda: score_version(project, 2)):
    try:
        function()
    except ServiceError as error:
        return str(error)


# Spark reuses Python workers, so each of these cases needs an interpreter with a different name.
spark_context.pythonExec = str(root / "bare/bin/python")
assert "executors cannot import nightscore" in get_error_message()
spark_context.pythonExec = executor_python + "3"
init_path = Path(sys.argv[1])
init_source = init_path.read_text()
init_path.write_text(init_source + '\n__version__ = "0.0.1"\n')
assert "An executor has nightscore 0.0.1" in get_error_message()
assert "An executor has nightscore 0.0.1" in get_error_message(start_training)
init_path.write_text(init_source)
spark_context.pythonExec = executor_python

assert len(score_version(project, 1)["files"]) == 2
assert_complete(read_day(project), rows, 1)
original_run_tasks = SparkExecutor.run_tasks


def run_task_with_fault(fault, function, task_input):
    """Inject `fault` into the first attempt of the first task, after it has written its file."""
    result = function(task_input)
    task = TaskContext.get()
    if task.partitionId() == 0:
        (root / f"{fault}-attempt-{task.attemptNumber()}").touch()
        if task.attemptNumber() == 0:
            if fault == "straggler":
                time.sleep(120)
            executor_pid = int(Path(f"/proc/{os.getppid()}/stat").read_text().split()[3])
            os.kill(executor_pid if fault == "executor" else os.getpid(), signal.SIGKILL)
    return result


def inject_fault(fault):
    def run_tasks(executor, function, inputs, **options):
        function = partial(run_task_with_fault, fault, function)
        return original_run_tasks(executor, function, inputs, **options)

    SparkExecutor.run_tasks = run_tasks


for fault, version in [("straggler", 2), ("worker", 1), ("executor", 2)]:
    inject_fault(fault)
    score_version(project, version)
    assert list(root.glob(f"{fault}-attempt-[1-9]"))
    assert_complete(read_day(project), rows, version)
    # A losing speculative attempt can still be writing when the run cleans up.
    wait_until("the orphaned files to be deleted", try_delete_orphans, 60)
