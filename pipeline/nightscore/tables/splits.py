"""Distributes a table's rows among tasks, which read the files themselves."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched, groupby
from typing import TYPE_CHECKING

import pyarrow as pa

from nightscore.errors import DataError
from nightscore.execution.base import Executor
from nightscore.execution.local import raise_if_cancelled
from nightscore.execution.spark.errors import translate_spark_errors
from nightscore.execution.spark.executor import (
    PartitionFunction,
    add_version_check,
    collect_reports,
)
from nightscore.execution.spark.parallelism import count_cores
from nightscore.execution.spark.session import quote_identifier
from nightscore.model.columns import find_columns
from nightscore.tables.source import FileSplit, Reader, Source
from nightscore.tables.spark_source import SparkSource

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from pyspark.sql.types import StructField

type RowSource = Source | SparkSource
type LocatedBatch = tuple[str, pa.RecordBatch]  # the location that errors name, and the rows
type BatchConverter = Callable[[pa.RecordBatch], pa.RecordBatch]

_MAX_TASK_BYTES = 512 << 20
_MIN_TASK_BYTES = 2 << 20
# Opening a file takes about as long as scoring this many bytes.
_FILE_COST_BYTES = 256 << 10
# Splits must be much smaller than a task for the tasks to be balanced.
_SPLITS_PER_TASK = 8
_BATCH_ROWS = 1 << 17
_SMALL_FILE_GROUP_SIZE = 64


def plan_splits(source: Source, core_count: int) -> list[list[FileSplit]]:
    """Divide `source` into tasks of about equal cost, and return each task's splits.

    For a large input, the task count is a multiple of `core_count`, so no core idles at the end.
    """
    total_cost = source.listing.size + _FILE_COST_BYTES * len(source.listing.files)
    tasks_per_core = -(-total_cost // (core_count * _MAX_TASK_BYTES))
    task_count = max(1, min(tasks_per_core * core_count, total_cost // _MIN_TASK_BYTES))
    max_split_bytes = max(_MIN_TASK_BYTES, total_cost // (task_count * _SPLITS_PER_TASK))
    tasks: list[list[FileSplit]] = [[] for _ in range(task_count)]
    cost_heap = [(0, task_index) for task_index in range(task_count)]
    for split in sorted(source.iter_splits(max_split_bytes), key=lambda split: -split.size):
        cost, task_index = cost_heap[0]
        tasks[task_index].append(split)
        heapq.heapreplace(cost_heap, (cost + split.size + _FILE_COST_BYTES, task_index))
    return [sorted(splits) for splits in tasks if splits]


def iter_split_batches(
    reader: Reader,
    splits: Iterable[FileSplit],
    columns: Sequence[str],
    batch_rows: int = _BATCH_ROWS,
) -> Iterator[pa.RecordBatch]:
    """Read `columns` of `splits` within a task, in batches of at most `batch_rows` rows."""
    return (batch for _, batch in iter_located_batches(reader, splits, columns, batch_rows))


def iter_located_batches(
    reader: Reader, splits: Iterable[FileSplit], columns: Sequence[str], batch_rows: int
) -> Iterator[LocatedBatch]:
    """Yield the batches of `iter_split_batches`, each with the location that errors should name."""
    for is_small, run in groupby(splits, _is_small_file):
        for group in batched(run, _SMALL_FILE_GROUP_SIZE if is_small else 1, strict=False):
            combined = _read_small_files(reader, group, columns) if len(group) > 1 else None
            if combined is not None:
                raise_if_cancelled()
                location = f"{group[0].path} and {len(group) - 1} similar files"
                for offset in range(0, len(combined), batch_rows):
                    yield location, combined.slice(offset, batch_rows)
                continue
            for split in group:
                for batch in reader.iter_batches(split, columns, batch_rows):
                    raise_if_cancelled()
                    yield split.path, batch


def _is_small_file(split: FileSplit) -> bool:
    return split.size <= _FILE_COST_BYTES and not split.start and split.stop is None


def _read_small_files(
    reader: Reader, splits: Sequence[FileSplit], columns: Sequence[str]
) -> pa.RecordBatch | None:
    paths = [split.path for split in splits]
    # Reading the files one by one raises the same error, with the name of the file that caused it.
    with suppress(DataError, OSError, pa.ArrowException):
        return reader.format.read_small_files(reader.filesystem, paths, columns)
    return None


def to_arrow_field(name: str, field: StructField) -> pa.Field:
    """Return an Arrow field called `name` with the type of Spark's `field`."""
    from pyspark.sql.pandas.types import to_arrow_type
    from pyspark.sql.types import TimestampType

    if isinstance(field.dataType, TimestampType):  # the time zone parameter varies by release
        return pa.field(name, pa.timestamp("us", "UTC"))
    try:
        return pa.field(name, to_arrow_type(field.dataType))
    except (TypeError, AssertionError) as error:
        raise DataError(
            f"Column {name!r} has the unsupported type {field.dataType.simpleString()}. "
            "Cast it to a primitive type."
        ) from error


def get_schema(executor: Executor, rows: RowSource, columns: Sequence[str]) -> pa.Schema:
    """Return the schema of `columns` in `rows`. Only a `SparkSource` uses `executor`."""
    if isinstance(rows, SparkSource):
        with translate_spark_errors():
            fields = _load_columns(executor, rows, columns).schema
        return pa.schema(map(to_arrow_field, columns, fields, strict=True))
    schema = rows.schema()
    types = (schema.field(index).type for index in find_columns(columns, schema.names))
    return pa.schema(zip(columns, types, strict=True))


def map_batches[R](
    executor: Executor,
    rows: RowSource,
    columns: Sequence[str],
    function: Callable[[Iterator[pa.RecordBatch]], Iterator[R]],
    round_count: int = 1,
) -> Iterator[R]:
    """Call `function` on each task's batches of `columns`, and yield everything that it yields.

    The tasks run on `executor`, or on its Spark session if `rows` is a `SparkSource`. Files are
    processed in `round_count` rounds, which limits the results that are in transit together.
    """
    if isinstance(rows, SparkSource):
        with translate_spark_errors():
            frame = _load_columns(executor, rows, columns)
        yield from collect_reports(frame, _with_column_names(function, columns))
        return
    reader = rows.reader

    def run_task(splits: list[FileSplit]) -> list[R]:
        return list(function(iter_split_batches(reader, splits, columns)))

    tasks = plan_splits(rows, executor.parallelism * round_count)
    for round_index in range(round_count):
        for results in executor.run_tasks(run_task, tasks[round_index::round_count]):
            yield from results


def to_dataframe(
    executor: Executor,
    tables: Sequence[tuple[RowSource, BatchConverter]],
    columns: Sequence[str],
    schema: str,
) -> DataFrame:
    """Return the union of `tables` as a DataFrame of `executor`'s session, for a shuffle.

    Each table's `columns` pass through its converter, which must produce the DDL `schema`. Spark
    underestimates the result's size, so a join needs a hint that prevents a broadcast.
    """
    spark = executor.get_spark()
    core_count = count_cores(spark)
    tasks = [
        (rows.reader, convert, splits)
        for rows, convert in tables
        if isinstance(rows, Source)
        for splits in plan_splits(rows, core_count)
    ]

    def read_tasks(index_batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for index_batch in index_batches:
            for index in index_batch["id"].to_pylist():
                reader, convert, splits = tasks[index]
                yield from map(convert, iter_split_batches(reader, splits, columns))

    total_bytes = sum(split.size for *_, splits in tasks for split in splits)
    partition_count = max(1, min(len(tasks), max(core_count, total_bytes // _MIN_TASK_BYTES)))
    indices = spark.range(0, len(tasks), 1, partition_count)
    frame = indices.mapInArrow(add_version_check(read_tasks), schema)
    for rows, convert in tables:
        if isinstance(rows, SparkSource):
            function = add_version_check(_with_column_names(partial(map, convert), columns))
            frame = frame.union(_load_columns(executor, rows, columns).mapInArrow(function, schema))
    return frame


def _load_columns(executor: Executor, rows: SparkSource, columns: Sequence[str]) -> DataFrame:
    """Name the columns by position, because mapInArrow misparses dots and backticks in names."""
    frame = rows.load(executor.get_spark())
    names = [frame.columns[index] for index in find_columns(columns, frame.columns)]
    return frame.select(
        *(frame[quote_identifier(name)].alias(f"c{index}") for index, name in enumerate(names))
    )


def _with_column_names(function: PartitionFunction, columns: Sequence[str]) -> PartitionFunction:
    """Wrap `function` so that it receives batches with the names that `_load_columns` replaced."""
    return lambda batches: function(batch.rename_columns(list(columns)) for batch in batches)
