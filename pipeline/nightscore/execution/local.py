"""Runs tasks in a thread pool. Arrow and the scoring kernels release the GIL."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from contextvars import ContextVar
from dataclasses import dataclass
from threading import Event
from typing import TYPE_CHECKING

from nightscore.execution.base import PROGRESS_INTERVAL_SECONDS, ExecutorName, ProgressCallback
from nightscore.execution.spark.session import get_spark

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from nightscore.config.job import SparkSettings

_cancellation: ContextVar[Event | None] = ContextVar("cancellation", default=None)


@dataclass(frozen=True)
class LocalExecutor:
    """Starts no JVM unless `get_spark` is called, which uses `spark_settings`.

    `thread_count` defaults to OMP_NUM_THREADS, or else to the CPUs that the process may use.
    """

    spark_settings: SparkSettings | None = None
    thread_count: int | None = None

    @property
    def name(self) -> ExecutorName:
        return "local"

    @property
    def parallelism(self) -> int:
        from nightscore.model.scorer import get_thread_count

        return self.thread_count or get_thread_count()

    def run_tasks[T, R](
        self,
        function: Callable[[T], R],
        inputs: Sequence[T],
        *,
        on_progress: ProgressCallback | None = None,
    ) -> list[R]:
        """See `Executor.run_tasks`. No task is still running when this returns or raises."""
        cancellation = Event()
        pool = ThreadPoolExecutor(self.parallelism, "task", _cancellation.set, (cancellation,))
        try:
            futures = [pool.submit(function, task_input) for task_input in inputs]
            pending = set(futures)
            while pending:
                completed, pending = wait(pending, PROGRESS_INTERVAL_SECONDS, FIRST_EXCEPTION)
                for future in completed:
                    future.result()
                if on_progress and pending:
                    on_progress(len(futures) - len(pending), len(futures))
            return [future.result() for future in futures]
        finally:
            cancellation.set()
            pool.shutdown(cancel_futures=True)

    def get_spark(self) -> SparkSession:
        return get_spark(self.spark_settings)


def raise_if_cancelled() -> None:
    """End the current local task if another task failed or the caller was interrupted.

    A thread cannot be killed, so long tasks call this between batches. Elsewhere it does nothing.
    """
    cancellation = _cancellation.get()
    if cancellation and cancellation.is_set():
        raise CancelledError
