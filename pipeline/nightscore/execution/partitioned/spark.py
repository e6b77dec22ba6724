"""Partitions on Spark's executors.

A partition is defined by its lineage: its input list, and the transforms applied to it. A task
recomputes only the results that its executor has not spilled, so a lost executor costs only time.
"""

import gc
import logging
import operator
import os
import pickle
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nightscore.execution.partitioned import spill
from nightscore.execution.partitioned.base import PartitionedData, Transform
from nightscore.execution.spark.errors import translate_spark_errors
from nightscore.execution.spark.executor import add_version_check

if TYPE_CHECKING:
    from pyspark import RDD, Broadcast
    from pyspark.sql import DataFrame, SparkSession

type _IndexedInput = tuple[int, list[Any]]  # a partition's index and its input list


@dataclass(frozen=True)
class _Step:
    transform: Broadcast[Transform]  # broadcast once, since vocabularies can be large
    inputs: tuple[_Step | None, ...]  # None is the partition's input list
    name: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True)
class _Lineage:
    directory_name: str
    steps: tuple[_Step | None, ...] = (None,)

    @property
    def spill_directory(self) -> Path:
        # Spark gives each Python worker its executor's directories, and deletes them at the end.
        return Path(os.environ["SPARK_LOCAL_DIRS"].split(",")[0], self.directory_name)

    def load_partition(self, partition_index: int, input_list: list[Any]) -> list[list[Any]]:
        def load_step(step: _Step | None) -> list[Any]:
            if step is None:
                return input_list
            path = self.spill_directory / f"{step.name}-{partition_index}"
            if not path.exists():
                spill.write_spill_file(step.transform.value(*map(load_step, step.inputs)), path)
            return spill.read_spill_file(path)

        return list(map(load_step, self.steps))


def _run_task[T](
    function: Broadcast[Callable[..., T]], lineage: _Lineage, indexed_input: _IndexedInput
) -> T:
    result = function.value(*lineage.load_partition(*indexed_input))
    _freeze_imported_objects(len(sys.modules))
    return result


@cache
def _freeze_imported_objects(_module_count: int) -> None:
    """Exempt imported modules from the garbage collection that Spark runs after each task."""
    gc.collect()
    gc.freeze()


@dataclass(frozen=True)
class SparkPartitionedData(PartitionedData):
    """One partition for each element of `inputs`."""

    spark: SparkSession
    inputs: RDD[_IndexedInput]
    lineage: _Lineage
    aggregation_depth: int

    def map(self, transform: Transform) -> SparkPartitionedData:
        return self._with_steps(self._create_step(transform))

    def extend(self, transform: Transform) -> SparkPartitionedData:
        return self._with_steps(*self.lineage.steps, self._create_step(transform))

    def reduce[T](self, function: Callable[..., T], merge: Callable[[T, T], T] = operator.add) -> T:
        broadcast = self.spark.sparkContext.broadcast(function)
        try:
            results = self.inputs.map(partial(_run_task, broadcast, self.lineage))
            return results.treeReduce(merge, self.aggregation_depth)
        finally:
            broadcast.destroy()

    def to_dataframe(self, transform: Transform, schema: str) -> DataFrame:
        """Return the Arrow batches that `transform` yields from each partition, in DDL `schema`."""
        lineage = self.lineage

        def iter_batches(input_batches: Iterator[Any]) -> Iterator[Any]:
            for batch in input_batches:
                for pickled_input in batch.column(0).to_pylist():
                    yield from transform(*lineage.load_partition(*pickle.loads(pickled_input)))

        rows = self.inputs.map(lambda indexed_input: (pickle.dumps(indexed_input),))
        return self.spark.createDataFrame(rows, "input binary").mapInArrow(iter_batches, schema)

    def _create_step(self, transform: Transform) -> _Step:
        return _Step(self.spark.sparkContext.broadcast(transform), self.lineage.steps)

    def _with_steps(self, *steps: _Step | None) -> SparkPartitionedData:
        return replace(self, lineage=replace(self.lineage, steps=steps))


@contextmanager
def distribute_to_executors(
    spark: SparkSession, partitions: Sequence[list[Any]], aggregation_depth: int
) -> Iterator[SparkPartitionedData]:
    """Send `partitions` to executors, and delete their spill files when the block exits.

    `aggregation_depth` is the depth of the tree in which `reduce` merges results.
    """
    lineage = _Lineage(f"nightscore-{uuid.uuid4().hex}")
    with translate_spark_errors():
        inputs = spark.sparkContext.parallelize(list(enumerate(partitions)), len(partitions))
        # Spark schedules a task where its partition is cached, which is where its spill files are.
        inputs.cache()
        try:
            inputs.mapPartitions(add_version_check(iter)).count()
            yield SparkPartitionedData(spark, inputs, lineage, aggregation_depth)
        finally:
            try:
                inputs.foreach(lambda _: shutil.rmtree(lineage.spill_directory, ignore_errors=True))
                inputs.unpersist()
            except Exception:
                logging.getLogger(__name__).exception("Spill files remain until Spark stops")
