"""The DataFrame route: Spark reads the rows, and passes them to Python as Arrow batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from nightscore.execution.spark.executor import (
    PartitionFunction,
    SparkExecutor,
    add_version_check,
    collect_reports,
    get_partition_index,
)
from nightscore.execution.spark.session import is_remote, quote_identifier
from nightscore.model.columns import find_columns
from nightscore.model.features import is_number
from nightscore.model.unseen_levels import UnseenLevelCounter
from nightscore.model.vectors import to_arrow_array
from nightscore.scoring.batch import BatchScorer
from nightscore.scoring.task import ScoringTask, TaskResult
from nightscore.tables.files import SparkRequiredError
from nightscore.tables.plans.planner import open_planned_files
from nightscore.tables.splits import iter_split_batches, plan_splits, to_arrow_field

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


@dataclass(frozen=True)
class ColumnPacking:
    """The layout in which columns reach Python: numbers of one type share one array column.

    Spark's cost for each row depends far more on the count of Arrow columns than on their values.
    Packed columns are named by position, because mapInArrow misparses dots and backticks in names.
    """

    schema: pa.Schema  # of the unpacked columns
    groups: list[list[int]]  # for each packed column, the indices in `schema` that it contains

    @classmethod
    def from_schema(cls, schema: pa.Schema, key_count: int) -> Self:
        """Pack the numeric columns of `schema`, except for its first `key_count` columns."""
        groups: dict[object, list[int]] = {}
        for index, data_type in enumerate(schema.types):
            is_packed = index >= key_count and is_number(data_type)
            groups.setdefault(data_type if is_packed else index, []).append(index)
        return cls(schema, list(groups.values()))

    def unpack_batch(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return the packed `batch` with the columns of `self.schema`."""
        columns = {}
        for group, packed in zip(self.groups, batch.columns, strict=True):
            if len(group) == 1:
                columns[group[0]] = packed
                continue
            values = packed.flatten()
            row_offsets = to_arrow_array(np.arange(len(batch)) * len(group))
            for offset, index in enumerate(group):
                columns[index] = values[offset:].take(row_offsets)
        arrays = [columns[index] for index in sorted(columns)]
        return pa.record_batch(arrays, names=self.schema.names)


def select_inputs(frame: DataFrame, scorer: BatchScorer) -> tuple[DataFrame, ColumnPacking]:
    """Validate and pack the columns of `frame` that `scorer` reads, and drop the others.

    mapInArrow would otherwise send every column to Python.
    """
    from pyspark.sql.functions import array, col

    all_fields = frame.schema.fields
    indices = find_columns(scorer.columns, [field.name for field in all_fields])
    fields = [all_fields[index] for index in indices]
    schema = pa.schema(map(to_arrow_field, scorer.columns, fields, strict=True))
    scorer.check_schema(schema)
    packing = ColumnPacking.from_schema(schema, len(scorer.keys))
    packed_columns = []
    for position, group in enumerate(packing.groups):
        columns = [col(quote_identifier(fields[index].name)) for index in group]
        packed = columns[0] if len(columns) == 1 else array(*columns)
        packed_columns.append(packed.alias(f"c{position}"))
    return frame.select(*packed_columns), packing


def score_dataframe(frame: DataFrame, scorer: BatchScorer) -> DataFrame:
    """Return a lazy DataFrame of the keys and scores that `scorer` computes for `frame`.

    If `frame` only selects columns and partitions of Parquet files, tasks read those directly.
    """
    from pyspark.sql.pandas.types import from_arrow_schema
    from pyspark.sql.types import StructField, StructType

    key_indices = find_columns(scorer.keys, frame.columns)
    key_fields = [
        StructField(key, frame.schema[index].dataType)
        for key, index in zip(scorer.keys, key_indices, strict=True)
    ]
    score_fields = from_arrow_schema(pa.schema(scorer.score_fields)).fields
    try:
        inputs, read_batches = _plan_file_tasks(frame, scorer)
    except SparkRequiredError:
        inputs, packing = select_inputs(frame, scorer)
        read_batches = partial(map, packing.unpack_batch)
    report_counts = _create_unseen_level_reporter(frame, scorer)

    def score_partition(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in read_batches(batches):
            schema = scorer.get_output_schema(batch.schema)
            if report_counts is None:
                yield scorer.score(batch, schema)
                continue
            counter = UnseenLevelCounter(scorer.features, scorer.populations)
            scores = scorer.score(batch, schema, on_feature=counter.update)
            report_counts(counter)
            yield scores

    output_schema = StructType([*key_fields, *score_fields])
    return inputs.mapInArrow(add_version_check(score_partition), output_schema)


def _plan_file_tasks(frame: DataFrame, scorer: BatchScorer) -> tuple[DataFrame, PartitionFunction]:
    """Return a DataFrame of task indices, and the function that reads their rows of `frame`."""
    from pyspark.sql import DataFrame

    executor = SparkExecutor()
    source = open_planned_files(executor, frame, scorer.columns, "the DataFrame")
    scorer.check_schema(source.schema())
    reader = source.reader
    tasks = plan_splits(source, executor.parallelism)

    def read_batches(index_batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for index_batch in index_batches:
            for index in index_batch["id"].to_pylist():
                yield from iter_split_batches(
                    reader, tasks[index], scorer.columns, scorer.batch_rows
                )

    # Spark would estimate the scores' size from the few indices, and broadcast them in a join.
    # It makes no estimate for an RDD.
    spark: Any = frame.sparkSession
    indices = spark.range(0, len(tasks), 1, len(tasks))._jdf.toDF()
    java_frame = spark._jsparkSession.createDataFrame(indices.rdd(), indices.schema())
    return DataFrame(java_frame, spark), read_batches


class _UnseenLevelAccumulation:
    """Spark's `AccumulatorParam`. Workers call it for a batch, and the driver for a task."""

    def zero(self, counter: UnseenLevelCounter) -> UnseenLevelCounter:
        return UnseenLevelCounter(counter.features, counter.populations)

    def addInPlace(
        self, total: UnseenLevelCounter, counter: UnseenLevelCounter
    ) -> UnseenLevelCounter:
        total.merge(counter)
        total.warn()
        return total


def _create_unseen_level_reporter(
    frame: DataFrame, scorer: BatchScorer
) -> Callable[[UnseenLevelCounter], object] | None:
    """Return what a task calls with a batch's counts, or None if no feature has levels."""
    if not any(feature.levels for feature in scorer.features):
        return None
    total = UnseenLevelCounter(scorer.features, scorer.populations)
    accumulation: Any = _UnseenLevelAccumulation()
    # Spark Connect has no accumulators, so its warnings are only in the executors' logs.
    if is_remote(frame.sparkSession):
        return partial(accumulation.addInPlace, total)
    return frame.sparkSession.sparkContext.accumulator(total, accumulation).add


def write_dataframe_scores(
    inputs: DataFrame, packing: ColumnPacking, location: str, task: ScoringTask
) -> list[TaskResult]:
    """Run `task` on each partition of `inputs`, which `select_inputs` returned with `packing`.

    Errors name `location`.
    """

    def write_partition(batches: Iterator[pa.RecordBatch]) -> Iterator[TaskResult]:
        located_batches = ((location, packing.unpack_batch(batch)) for batch in batches)
        yield task.score_batches(located_batches, get_partition_index())

    return collect_reports(inputs, write_partition)
