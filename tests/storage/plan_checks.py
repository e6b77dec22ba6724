"""Compares the files that a DataFrame's plan gives with the rows that Spark returns for it."""

import re

from nightscore.execution.spark.executor import SparkExecutor
from nightscore.tables.files import SparkRequiredError
from nightscore.tables.plans.planner import open_planned_files


def assert_reads_files(frame):
    """Assert that `frame` is read directly, with Spark's rows and types. It needs a unique `id`."""
    source = open_planned_files(SparkExecutor(), frame, frame.columns, "the test frame")
    actual = source.read(frame.columns).sort_by("id")
    expected = frame.toArrow().sort_by("id")
    assert len(expected)
    assert actual.to_pylist() == expected.to_pylist()
    assert actual.schema.types == expected.schema.types


def assert_falls_back(frame, reason_pattern):
    try:
        open_planned_files(SparkExecutor(), frame, frame.columns, "the test frame")
    except SparkRequiredError as error:
        assert re.search(reason_pattern, str(error)), error
    else:
        raise AssertionError(f"Expected a fallback that matches {reason_pattern!r}.")
