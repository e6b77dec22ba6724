"""The two ways in which rows reach a `ScoringTask`.

On the file route, each task reads its own files, and the executor only schedules. On the DataFrame
route, Spark reads the rows. A table that needs Spark takes the file route if its plan allows it.
"""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Protocol

import pyarrow as pa

from nightscore.errors import IncompleteInputError
from nightscore.execution.base import Executor, ProgressCallback
from nightscore.execution.spark.errors import translate_spark_errors
from nightscore.execution.spark.executor import SparkExecutor
from nightscore.execution.spark.progress import report_progress
from nightscore.scoring.batch import BatchScorer
from nightscore.scoring.dataframe import ColumnPacking, select_inputs, write_dataframe_scores
from nightscore.scoring.task import ScoringTask, TaskResult
from nightscore.tables.files import SparkRequiredError, create_incomplete_error
from nightscore.tables.manifest import InputEntry
from nightscore.tables.plans.planner import open_planned_files
from nightscore.tables.source import Source, prefix_errors
from nightscore.tables.spark_source import SparkSource
from nightscore.tables.splits import RowSource, plan_splits

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class Route(Protocol):
    """A validated input. The manifest records `name`, `reason` and `describe_input()`."""

    name: ClassVar[str]

    @property
    def executor(self) -> Executor:
        """The executor that runs the tasks."""

    @property
    def reason(self) -> str: ...

    @property
    def schema(self) -> pa.Schema: ...

    def describe_input(self) -> InputEntry: ...

    def run_tasks(
        self, task: ScoringTask, core_count: int, on_progress: ProgressCallback | None
    ) -> list[TaskResult]:
        """Run `task` over all rows, with about `core_count` tasks at a time."""


def choose_route(executor: Executor, rows: RowSource, scorer: BatchScorer) -> Route:
    """Check that `rows` has the columns that `scorer` reads, and return its route on `executor`."""
    reason = "Tasks read these files directly."
    if isinstance(rows, SparkSource):
        with translate_spark_errors(), prefix_errors(rows.name):
            frame = rows.load(executor.get_spark())
            try:
                source = open_planned_files(executor, frame, scorer.columns, rows.name)
            except SparkRequiredError as error:
                inputs, packing = select_inputs(frame, scorer)
                reason = f"{rows.reason} {error}"
                return _DataFrameRoute(SparkExecutor(), rows, inputs, packing, reason)
        reason = f"Spark's plan lists the files. {reason}"
    else:
        source = rows
    if source.listing.is_being_written:
        raise create_incomplete_error(source.name)
    schema = source.schema()
    with prefix_errors(source.name):
        scorer.check_schema(schema)
    return _FileRoute(executor, source, schema, reason)


@dataclass(frozen=True)
class _FileRoute:
    name: ClassVar[str] = "files"
    executor: Executor
    source: Source
    schema: pa.Schema
    reason: str

    def describe_input(self) -> InputEntry:
        return self.source.listing.describe()

    def run_tasks(
        self, task: ScoringTask, core_count: int, on_progress: ProgressCallback | None
    ) -> list[TaskResult]:
        results = self.executor.run_tasks(
            partial(task.score_splits, self.source.reader),
            list(enumerate(plan_splits(self.source, core_count))),
            on_progress=on_progress,
        )
        if self.source.listing.has_changed():
            raise IncompleteInputError(
                f"{self.source.name} changed while it was scored, so nothing was published. "
                "Run again when its writer has finished."
            )
        return results


@dataclass(frozen=True)
class _DataFrameRoute:
    name: ClassVar[str] = "dataframe"
    executor: Executor
    source: SparkSource
    inputs: DataFrame
    packing: ColumnPacking
    reason: str

    @property
    def schema(self) -> pa.Schema:
        return self.packing.schema

    def describe_input(self) -> InputEntry:
        return {"location": self.source.name}

    def run_tasks(
        self, task: ScoringTask, core_count: int, on_progress: ProgressCallback | None
    ) -> list[TaskResult]:
        with report_progress(self.inputs.sparkSession, on_progress):
            return write_dataframe_scores(self.inputs, self.packing, self.source.name, task)
