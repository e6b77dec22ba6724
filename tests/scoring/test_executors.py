"""The `Executor` contract, the choice of `executor: auto`, and Spark's core count."""

import threading
import time

import pytest

from nightscore.config.job import SparkSettings
from nightscore.errors import DataError
from nightscore.execution import factory, local
from nightscore.execution.factory import create_executor
from nightscore.execution.local import LocalExecutor, raise_if_cancelled
from nightscore.execution.spark.parallelism import count_configured_cores

DYNAMIC = {"spark.master": "yarn", "spark.dynamicAllocation.enabled": "true"}


def test_run_tasks_returns_results_in_input_order(executor):
    assert executor.parallelism == 2
    assert executor.run_tasks(lambda value: value * 2, [3, 1, 2]) == [6, 2, 4]
    assert executor.run_tasks(str, []) == []


def test_run_tasks_raises_the_error_of_a_task(executor):
    def reject_value(value):
        raise DataError(f"Value {value} is wrong.")

    with pytest.raises(DataError, match=r"^Value 7 is wrong\.$"):
        executor.run_tasks(reject_value, [7])


def test_local_failure_ends_running_tasks_before_it_is_raised():
    started = threading.Event()
    ended = threading.Event()

    def run_task(should_fail):
        if should_fail:
            started.wait(10)
            raise DataError("failed")
        started.set()
        for _ in range(1000):
            try:
                raise_if_cancelled()
            except Exception:
                time.sleep(0.05)
                ended.set()
                raise
            time.sleep(0.01)

    with pytest.raises(DataError, match="failed"):
        LocalExecutor(thread_count=2).run_tasks(run_task, [False, True])
    assert ended.is_set()


def test_local_executor_reports_progress_while_tasks_remain(monkeypatch):
    monkeypatch.setattr(local, "PROGRESS_INTERVAL_SECONDS", 0.01)
    reported = threading.Event()

    def record_progress(completed_count, total_count):
        if (completed_count, total_count) == (1, 2):
            reported.set()

    results = LocalExecutor(thread_count=1).run_tasks(
        reported.wait, [0, 10], on_progress=record_progress
    )
    assert results == [False, True]


@pytest.fixture
def no_spark_configuration(monkeypatch, tmp_path):
    monkeypatch.setattr(factory, "find_running_session", lambda: None)
    for name in (*factory._SPARK_VARIABLES, "PYSPARK_SUBMIT_ARGS", "SPARK_CONF_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SPARK_HOME", str(tmp_path))
    (tmp_path / "conf").mkdir()


@pytest.mark.usefixtures("no_spark_configuration")
@pytest.mark.parametrize(
    ("mode", "settings", "expected"),
    [
        ("auto", {}, "local"),
        ("auto", {"conf": {"spark.sql.shuffle.partitions": "4"}}, "local"),
        ("auto", {"master": "yarn"}, "spark"),
        ("auto", {"conf": {"spark.master": "yarn"}}, "spark"),
        ("local", {"master": "yarn"}, "local"),
        ("spark", {}, "spark"),
    ],
)
def test_create_executor_follows_settings(mode, settings, expected):
    assert create_executor(mode, SparkSettings(**settings)).name == expected


@pytest.mark.usefixtures("no_spark_configuration")
@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("SPARK_REMOTE", "sc://127.0.0.1", "spark"),
        ("MASTER", "yarn", "spark"),
        ("PYSPARK_GATEWAY_PORT", "1", "spark"),
        ("PYSPARK_SUBMIT_ARGS", "--master yarn pyspark-shell", "spark"),
        ("PYSPARK_SUBMIT_ARGS", "--driver-memory 2g pyspark-shell", "local"),
    ],
)
def test_auto_follows_environment(monkeypatch, name, value, expected):
    monkeypatch.setenv(name, value)
    assert create_executor().name == expected


@pytest.mark.usefixtures("no_spark_configuration")
@pytest.mark.parametrize(
    ("file_name", "line", "expected"),
    [
        ("spark-defaults.conf", "spark.master   yarn", "spark"),
        ("spark-defaults.conf", "spark.remote=sc://127.0.0.1", "spark"),
        ("spark-defaults.conf", "# spark.master yarn", "local"),
        ("spark-defaults.conf", "spark.master.rest.enabled false", "local"),
        ("spark-env.sh", "export MASTER=yarn", "spark"),
    ],
)
def test_auto_follows_spark_config_files(tmp_path, file_name, line, expected):
    (tmp_path / "conf" / file_name).write_text(f"# Spark\n{line}\n")
    assert create_executor().name == expected


def test_auto_uses_running_session(spark):
    executor = create_executor()
    assert executor.name == "spark"
    assert executor.get_spark() is spark


@pytest.mark.parametrize(
    ("conf", "expected"),
    [
        (DYNAMIC | {"spark.dynamicAllocation.maxExecutors": "4", "spark.executor.cores": "4"}, 16),
        (DYNAMIC | {"spark.dynamicAllocation.maxExecutors": "40", "spark.cores.max": "24"}, 24),
        (DYNAMIC | {"spark.dynamicAllocation.maxExecutors": str(2**31 - 1)}, 200),
        (DYNAMIC | {"spark.executor.instances": "2"}, 200),
        (DYNAMIC | {"spark.default.parallelism": "8"}, 0),
        (DYNAMIC | {"spark.master": "local[2]"}, 0),
        ({"spark.master": "yarn", "spark.executor.instances": "8"}, 8),
        ({"spark.master": "spark://127.0.0.1:7077", "spark.cores.max": "12"}, 12),
        ({"spark.master": "spark://127.0.0.1:7077"}, 0),
    ],
)
def test_core_count_includes_executors_that_have_not_started(conf, expected):
    assert count_configured_cores(conf.get) == expected
