"""Reports the progress of Spark jobs while the caller waits for them."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from nightscore.execution.base import PROGRESS_INTERVAL_SECONDS, ProgressCallback
from nightscore.execution.spark.session import is_remote

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def report_progress(
    spark: SparkSession, on_progress: ProgressCallback | None
) -> AbstractContextManager[None]:
    """Return a context that passes the task counts of `spark`'s active stages to `on_progress`."""
    if on_progress is None:
        return nullcontext()
    if is_remote(spark):
        return _subscribe_to_progress(spark, on_progress)
    return _poll_progress(spark, on_progress)


@contextmanager
def _subscribe_to_progress(spark: SparkSession, on_progress: ProgressCallback) -> Iterator[None]:
    def handle_progress(stages: Any, **_: Any) -> None:
        for stage in stages or ():
            if stage.num_completed_tasks < stage.num_tasks and not stage.done:
                on_progress(stage.num_completed_tasks, stage.num_tasks)

    handler: Any = handle_progress
    spark.registerProgressHandler(handler)
    try:
        yield
    finally:
        spark.removeProgressHandler(handler)


@contextmanager
def _poll_progress(spark: SparkSession, on_progress: ProgressCallback) -> Iterator[None]:
    tracker = spark.sparkContext.statusTracker()
    finished = threading.Event()

    def poll_stages() -> None:
        while not finished.wait(PROGRESS_INTERVAL_SECONDS):
            for stage in map(tracker.getStageInfo, tracker.getActiveStageIds()):
                if stage and stage.numCompletedTasks < stage.numTasks:
                    on_progress(stage.numCompletedTasks, stage.numTasks)

    thread = threading.Thread(target=poll_stages, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
