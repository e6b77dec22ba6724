"""Runs Python functions on Spark's executors, in a classic session or over Spark Connect."""

import gc
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from nightscore import __version__
from nightscore.execution.base import ExecutorName, ProgressCallback
from nightscore.execution.spark.errors import translate_spark_errors
from nightscore.execution.spark.parallelism import count_cores
from nightscore.execution.spark.progress import report_progress
from nightscore.execution.spark.session import get_spark, is_remote

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

    from nightscore.config.job import SparkSettings

# Takes an iterator over the items of one partition.
type PartitionFunction = Callable[[Any], Iterator[Any]]

_frozen_module_count = 0


@dataclass(frozen=True)
class SparkExecutor:
    """Uses the running session, or starts one with `spark_settings`. Spark retries failed tasks."""

    spark_settings: SparkSettings | None = None

    @property
    def name(self) -> ExecutorName:
        return "spark"

    @property
    def parallelism(self) -> int:
        with translate_spark_errors():
            return count_cores(self.get_spark())

    def run_tasks[T, R](
        self,
        function: Callable[[T], R],
        inputs: Sequence[T],
        *,
        on_progress: ProgressCallback | None = None,
    ) -> list[R]:
        """See `Executor.run_tasks`."""
        if not inputs:
            return []

        def run_by_index(batches: Iterator[Any]) -> Iterator[R]:
            for batch in batches:
                yield from (function(inputs[index]) for index in batch["id"].to_pylist())

        spark = self.get_spark()
        with translate_spark_errors(), report_progress(spark, on_progress):
            if is_remote(spark):
                return collect_reports(spark.range(0, len(inputs), 1, len(inputs)), run_by_index)
            # A DataFrame would add seconds of start-up time to a classic session.
            rdd = spark.sparkContext.parallelize(inputs, len(inputs))
            return rdd.mapPartitions(
                add_version_check(lambda items: map(function, items))
            ).collect()

    def get_spark(self) -> SparkSession:
        return get_spark(self.spark_settings)


def add_version_check(function: PartitionFunction) -> PartitionFunction:
    """Wrap `function` so that a worker unpickles it only if it has the driver's release."""
    from pyspark import cloudpickle

    payload = cloudpickle.dumps(partial(_run_in_worker, function))
    driver_version = __version__

    def run_partition(items: Iterator[Any]) -> Iterator[Any]:
        import nightscore.errors

        if nightscore.__version__ != driver_version:
            raise nightscore.errors.ServiceError(
                f"An executor has nightscore {nightscore.__version__}, and the driver has "
                f"{driver_version}. Install the same release on both."
            )
        return pickle.loads(payload)(items)

    return run_partition


def _run_in_worker(function: PartitionFunction, items: Iterator[Any]) -> Iterator[Any]:
    """Exempt newly imported modules from garbage collection, and call `function`.

    Spark runs a full collection after every task, and the worker's next task waits for it.
    """
    global _frozen_module_count
    if len(sys.modules) > _frozen_module_count:
        _frozen_module_count = len(sys.modules)
        gc.freeze()
    return function(items)


def get_partition_index() -> int:
    """Return the index of the partition that the current Spark task processes."""
    from pyspark import TaskContext

    task_context = TaskContext.get()
    return task_context.partitionId() if task_context else 0


def collect_reports(frame: DataFrame, function: PartitionFunction) -> list[Any]:
    """Return the small results that `function` yields from each partition of `frame`.

    `function` receives an iterator over the partition's Arrow record batches.
    """

    def serialize_results(batches: Iterator[Any]) -> Iterator[Any]:
        import pyarrow as pa

        for result in function(batches):
            yield pa.record_batch({"report": [pickle.dumps(result)]})

    with translate_spark_errors():
        rows = frame.mapInArrow(add_version_check(serialize_results), "report binary").collect()
    return [pickle.loads(row.report) for row in rows]
