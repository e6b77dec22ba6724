"""Traces the lines that a run executes to write and publish a day, and kills a run at any one.

A fault point is a file name, a line number, and the number of times that line has been reached.
"""

import json
import os
import signal
import sys
from collections import Counter

import pyspark.sql.connect.session  # noqa: F401  (imported once, before the forks)

import nightscore.tables.sinks.delta  # noqa: F401
from nightscore.config.project import load_project
from nightscore.scoring import output
from storage_fixtures import score_version

_TRACED_PATHS = (
    "nightscore/scoring/job.py",
    "nightscore/scoring/routes.py",
    "nightscore/tables/sinks/",
)


def _score_with_tracing(project, on_point):
    """Score version 2, and call `on_point` with the fault point before each traced line."""
    visit_counts = Counter()

    def trace_line(frame, event, _):
        if event == "line":
            line = (frame.f_code.co_filename, frame.f_lineno)
            visit_counts[line] += 1
            on_point((*line, visit_counts[line]))
        return trace_line

    def trace_call(frame, *_):
        is_traced = any(path in frame.f_code.co_filename for path in _TRACED_PATHS)
        return trace_line if is_traced else None

    sys.settrace(trace_call)
    try:
        score_version(project, 2)
    finally:
        sys.settrace(None)


def trace_fault_points(project):
    """Return a run's fault points in order, and the set of those that follow a change on disk.

    A point that follows no change is included only for the first visit of its line.
    """
    points = []
    points_after_change = set()
    previous_paths = None

    def record_point(point):
        nonlocal previous_paths
        paths = sorted(project.root.rglob("*"))
        *_, visit_count = point
        if paths != previous_paths:
            points_after_change.add(point)
        if paths != previous_paths or visit_count == 1:
            points.append(point)
        previous_paths = paths

    _score_with_tracing(project, record_point)
    return points, points_after_change


def kill_at_point(root, fault_point):
    """Score the project at `root`, and kill this process when it reaches `fault_point`."""

    def kill_if_reached(point):
        if point == fault_point:
            os.kill(os.getpid(), signal.SIGKILL)

    _score_with_tracing(load_project(root), kill_if_reached)


def kill_while_task_writes(root):
    """Score the project at `root` locally, and kill this process before a file gets its footer."""
    iter_row_groups = output._iter_row_groups

    def kill_before_footer(batches):
        yield from iter_row_groups(batches)
        os.kill(os.getpid(), signal.SIGKILL)

    output._iter_row_groups = kill_before_footer
    score_version(load_project(root), 2)


def list_orphans(project):
    """Return the files that no reader, and no earlier version of a Delta table, uses."""
    orphans = [*project.root.glob(".scores.staging/*/"), *project.root.rglob("*.open")]
    if logs := list(project.root.glob("scores/_delta_log/*.json")):
        actions = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
        added = {action["add"]["path"].rpartition("/")[2] for action in actions if "add" in action}
        orphans += [path for path in project.root.glob("scores/date=*/*") if path.name not in added]
    return orphans
