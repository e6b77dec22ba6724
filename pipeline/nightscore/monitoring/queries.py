"""Runs a SQL query that needs a shuffle: in DuckDB on the local executor, or else on Spark."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

import pyarrow as pa

from nightscore.errors import ServiceError, summarize_error
from nightscore.execution.base import Executor
from nightscore.execution.local import raise_if_cancelled
from nightscore.execution.spark.errors import translate_spark_errors
from nightscore.execution.spark.executor import collect_reports
from nightscore.tables.source import Source
from nightscore.tables.splits import (
    BatchConverter,
    RowSource,
    iter_split_batches,
    plan_splits,
    to_dataframe,
)

type ResultFunction[R] = Callable[[Iterator[pa.RecordBatch]], Iterator[R]]

_RESULT_BATCH_ROWS = 1 << 17
_SPARK_TYPE_NAMES = {
    pa.int32(): "int",
    pa.int64(): "bigint",
    pa.float64(): "double",
    pa.string(): "string",
    pa.list_(pa.float64()): "array<double>",
}


@dataclass(frozen=True)
class QueryInput:
    """The union of `tables`. Each table's converter maps batches of `columns` to `schema`."""

    tables: Sequence[tuple[RowSource, BatchConverter]]
    columns: Sequence[str]
    schema: pa.Schema


def run_query[R](
    executor: Executor, query: str, inputs: Mapping[str, QueryInput], function: ResultFunction[R]
) -> list[R]:
    """Run `query` on `executor`, and return what `function` yields from each result partition.

    `query` must be valid in both dialects, and refers to each of `inputs` as `{name}`.
    """
    sources = [rows for query_input in inputs.values() for rows, _ in query_input.tables]
    if executor.name == "local" and all(isinstance(rows, Source) for rows in sources):
        return _run_in_duckdb(executor, query, inputs, function)
    with translate_spark_errors():
        frames = {
            name: to_dataframe(executor, item.tables, item.columns, _format_ddl(item.schema))
            for name, item in inputs.items()
        }
        return collect_reports(executor.get_spark().sql(query, None, **frames), function)


def _format_ddl(schema: pa.Schema) -> str:
    return ", ".join(f"{field.name} {_SPARK_TYPE_NAMES[field.type]}" for field in schema)


def _run_in_duckdb[R](
    executor: Executor, query: str, inputs: Mapping[str, QueryInput], function: ResultFunction[R]
) -> list[R]:
    import duckdb

    # DuckDB keeps only the text of an exception that is raised while it reads an input.
    read_errors: list[Exception] = []

    def iter_batches(query_input: QueryInput) -> Iterator[pa.RecordBatch]:
        try:
            for rows, convert in query_input.tables:
                assert isinstance(rows, Source)
                for splits in plan_splits(rows, 1):
                    yield from map(
                        convert, iter_split_batches(rows.reader, splits, query_input.columns)
                    )
        except Exception as error:
            read_errors.append(error)
            raise

    with TemporaryDirectory(prefix="nightscore-") as spill_directory:
        config: dict[str, Any] = {
            "threads": str(executor.parallelism),
            "temp_directory": spill_directory,
            "preserve_insertion_order": "false",
            "autoinstall_known_extensions": "false",
        }
        with duckdb.connect(config=config) as connection:
            connection.execute("SET enable_progress_bar = false")
            connection.execute("SET streaming_buffer_size = '64MB'")  # keeps its threads busy
            for name, item in inputs.items():
                reader = pa.RecordBatchReader.from_batches(item.schema, iter_batches(item))
                connection.register(name, reader)
            try:
                result = connection.sql(query.format(**{name: name for name in inputs}))
                return _consume_batches(
                    executor, result.to_arrow_reader(_RESULT_BATCH_ROWS), function
                )
            except (duckdb.Error, pa.ArrowException, OSError) as error:
                if read_errors:
                    raise read_errors[0] from None
                raise ServiceError(
                    f"DuckDB failed: {summarize_error(error)}. Check the free memory and the free "
                    "space in TMPDIR, or set `executor: spark`."
                ) from error


def _consume_batches[R](
    executor: Executor, reader: Iterator[pa.RecordBatch], function: ResultFunction[R]
) -> list[R]:
    """Call `function` in each thread of the local `executor`, on its share of `reader`."""
    lock = Lock()

    def iter_batches() -> Iterator[pa.RecordBatch]:
        while True:
            raise_if_cancelled()
            with lock:
                batch = next(reader, None)
            if batch is None:
                return
            yield batch

    results = executor.run_tasks(
        lambda _: list(function(iter_batches())), range(executor.parallelism)
    )
    return [item for thread_results in results for item in thread_results]
