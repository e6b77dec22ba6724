"""Estimates how many tasks a Spark application can run concurrently."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from nightscore.execution.spark.session import is_remote

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# Assumed for dynamic allocation without a limit. Spark's default shuffle has as many partitions.
_UNLIMITED_CORE_COUNT = 200
_MAX_JAVA_INTEGER = 2**31 - 1
_PROBE_ROW_COUNT = 1 << 16


def count_cores(spark: SparkSession) -> int:
    """Return the cores to plan tasks for, including those of executors that have yet to start.

    Dynamic allocation requests executors only for pending tasks. A plan for the cores that `spark`
    has now would therefore never get more.
    """
    if is_remote(spark):
        registered_count = _probe_default_parallelism(spark)
        configured_count = count_configured_cores(lambda key: spark.conf.get(key, None))
    else:
        registered_count = spark.sparkContext.defaultParallelism
        # Reading `spark.conf` would initialize Spark SQL, which takes seconds.
        configured_count = count_configured_cores(spark.sparkContext.getConf().get)
    return max(registered_count, configured_count)


def count_configured_cores(get_setting: Callable[[str], str | None]) -> int:
    """Return the cores that the Spark settings request, or 0 if they name no cluster size.

    `get_setting` returns the value of a Spark property, or None if it is not set.
    """

    def get_integer(key: str) -> int:
        return int(get_setting(key) or 0)

    master = get_setting("spark.master") or "local"
    if master.partition("[")[0] == "local" or get_setting("spark.default.parallelism"):
        return 0
    executor_cores = get_integer("spark.executor.cores") or 1
    is_dynamic = (get_setting("spark.dynamicAllocation.enabled") or "").lower() == "true"
    executor_count = get_integer(
        "spark.dynamicAllocation.maxExecutors" if is_dynamic else "spark.executor.instances"
    )
    limits = [get_integer("spark.cores.max"), executor_count * executor_cores]
    finite_limits = [limit for limit in limits if 0 < limit < _MAX_JAVA_INTEGER]
    return min(finite_limits, default=_UNLIMITED_CORE_COUNT if is_dynamic else 0)


def _probe_default_parallelism(spark: SparkSession) -> int:
    """Spark Connect does not expose the default parallelism, but a range has that many splits."""
    rows = spark.range(_PROBE_ROW_COUNT).selectExpr("id", "spark_partition_id() AS partition_id")
    return rows.where(f"id = {_PROBE_ROW_COUNT - 1}").collect()[0].partition_id + 1
