"""A run in local threads that is killed leaves a complete day, and the next run cleans up."""

import multiprocessing
import signal

import pytest

import fault_injection
from storage_fixtures import assert_complete, create_project, read_day, score_version
from support import make_customers, write_parquet

pytestmark = pytest.mark.integration
ROWS = make_customers()


@pytest.mark.parametrize("location", ["scores", {"delta": "scores"}], ids=["parquet", "delta"])
def test_local_run_killed_at_any_point_leaves_complete_day(tmp_path, location):
    write_parquet(tmp_path / "features", ROWS)
    project = create_project(
        tmp_path, executor="local", input="features", output=location, percentiles=["churn"]
    )
    score_version(project, 1)
    _, points_after_change = fault_injection.trace_fault_points(project)
    faults = [(fault_injection.kill_at_point, (tmp_path, point)) for point in points_after_change]
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["fault_injection"])
    published_versions = set()
    for target, arguments in [(fault_injection.kill_while_task_writes, (tmp_path,)), *faults]:
        score_version(project, 1)
        assert not fault_injection.list_orphans(project), arguments
        process = processes.Process(target=target, args=arguments)
        process.start()
        process.join(120)
        assert process.exitcode == -signal.SIGKILL, arguments
        scores = read_day(project)
        assert scores.churn_percentile.notna().all()
        published_versions.add(assert_complete(scores, ROWS))
    score_version(project, 1)
    assert not fault_injection.list_orphans(project)
    assert published_versions == {1, 2}
