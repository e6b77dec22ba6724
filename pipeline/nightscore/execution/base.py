"""The interface for running independent tasks in parallel."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# Receives the completed count and the total count. Called periodically while work remains.
type ProgressCallback = Callable[[int, int], None]
type ExecutorName = Literal["local", "spark"]

PROGRESS_INTERVAL_SECONDS = 0.5


class Executor(Protocol):
    """Runs tasks in local threads or on Spark. Creating an executor starts nothing."""

    @property
    def name(self) -> ExecutorName: ...

    @property
    def parallelism(self) -> int:
        """The number of tasks that can run concurrently."""

    def run_tasks[T, R](
        self,
        function: Callable[[T], R],
        inputs: Sequence[T],
        *,
        on_progress: ProgressCallback | None = None,
    ) -> list[R]:
        """Call `function` on each of `inputs` in its own task, and return the results in order.

        `function`, `inputs` and the results must be picklable. A task may run more than once, and
        concurrently with others in one process. The error of a failed task is raised here.
        `on_progress` receives task counts.
        """

    def get_spark(self) -> SparkSession:
        """Return the session for work that only Spark can do, starting it on first use."""
