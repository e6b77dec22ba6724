import os
import shutil
import socket
import time

import pytest

from nightscore.context import Context
from nightscore.errors import DataError, ServiceError
from nightscore.registry import connection
from nightscore.registry.store import Registry
from nightscore.steps.daily import STEP_NAMES, run_daily_pipeline
from nightscore.steps.failures import StepFailure
from nightscore.steps.score import score_day
from operations.fixtures import (
    assert_scored_by,
    get_champion_number,
    offset_day,
    promote_new_version,
    read_scores,
)
from support import DAY, LINEAR, write_days

NO_EXPORTS = LINEAR | {"exports": []}


def get_step_names(results):
    return [STEP_NAMES[type(result)] for result in results]


def get_not_ready_reason(project, day):
    return Context(project).open_input("customers").get_not_ready_reason(day)


def test_run_scores_with_champion_when_training_fails(make_project, tmp_path):
    write_days(tmp_path)
    churn = NO_EXPORTS | {"refit": False}  # so that DAY is not a training day, and is measured
    project = make_project({"broken": NO_EXPORTS | {"label": "absent"}, "churn": churn})
    promote_new_version(project, 0.5, offset_day(-1), "broken")
    results = list(run_daily_pipeline(Context(project), DAY))
    assert (
        " ".join(get_step_names(results))
        == "failed trained exported decision scored unmeasured measured"
    )
    assert "absent" in results[0].error
    assert_scored_by(project, DAY, 1, 0.5, "broken")
    assert set(read_scores(project, DAY).churn_version) == {1}


def test_run_trains_each_model_on_its_cadence(make_project, tmp_path):
    write_days(tmp_path, 12, offset_day(7))
    project = make_project({name: NO_EXPORTS | {"retrain": name} for name in ("never", "weekly")})
    promote_new_version(project, 0.5, offset_day(-1), "never")
    for offset, trained in [(0, 1), (6, 0), (7, 1)]:
        results = get_step_names(run_daily_pipeline(Context(project), offset_day(offset)))
        assert (results.count("trained"), results.count("skipped")) == (trained, 2 - trained)
        assert "scored" in results


def test_run_for_past_date_skips_training_and_uses_champion_of_that_date(make_project, tmp_path):
    write_days(tmp_path)
    project = make_project({"churn": NO_EXPORTS})
    promote_new_version(project, 0.2, offset_day(-3))
    promote_new_version(project, 0.3, DAY)
    assert get_step_names(run_daily_pipeline(Context(project), offset_day(-1))) == [
        "skipped",
        "scored",
        "measured",
    ]
    assert_scored_by(project, offset_day(-1), 1, 0.2)
    assert get_champion_number(project) == 2


def test_incomplete_input_is_not_ready(make_project, tmp_path):
    write_days(tmp_path)
    project = make_project({"churn": NO_EXPORTS | {"retrain": "never"}})
    promote_new_version(project, 1, DAY)
    directory = tmp_path / f"features/date={DAY}"
    assert get_not_ready_reason(project, DAY) is None
    assert "no data" in get_not_ready_reason(project, offset_day(1))

    os.utime(directory / "_SUCCESS", (0, 0))
    (directory / "part-0.parquet").touch()
    assert "changed only" in get_not_ready_reason(project, DAY)

    (directory / "_SUCCESS").unlink()
    assert "has no _SUCCESS" in get_not_ready_reason(project, DAY)
    failed = list(run_daily_pipeline(Context(project), DAY))[-1]
    assert isinstance(failed, StepFailure)
    assert "may be incomplete" in failed.error

    project = make_project({}, schedule={"input_quiet": "10m"})
    assert "changed only" in get_not_ready_reason(project, DAY)
    os.utime(directory / "part-0.parquet", (0, time.time() - 601))
    assert get_not_ready_reason(project, DAY) is None

    shutil.copytree(tmp_path / f"features/date={offset_day(-1)}", directory / "_temporary/0")
    assert "still being written" in get_not_ready_reason(project, DAY)
    with pytest.raises(DataError, match="still being written"):
        score_day(Context(project), "customers", DAY)


def test_readiness_of_hadoop_only_input(make_project, tmp_path, spark):
    write_days(tmp_path, 2)
    (tmp_path / f"features/date={DAY}/_SUCCESS").unlink()
    hadoop = spark._jsc.hadoopConfiguration()
    hadoop.set("fs.viewfs.mounttable.waiting.link./data", (tmp_path / "features").as_uri())
    job = {"input": "viewfs://waiting/data/date={date}", "keys": "id", "models": "a", "output": "o"}
    project = make_project({}, jobs={"customers": job})
    assert get_not_ready_reason(project, offset_day(-1)) is None
    assert "has no _SUCCESS" in get_not_ready_reason(project, DAY)
    assert "no data" in get_not_ready_reason(project, offset_day(1))


@pytest.mark.parametrize("scheme", ["http", "postgresql"])
@pytest.mark.parametrize("listens", [False, True], ids=["refuses", "never answers"])
def test_unreachable_mlflow_raises_service_error_without_password(
    make_project, monkeypatch, scheme, listens
):
    monkeypatch.setattr(connection, "TIMEOUT_SECONDS", 0.5)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        uri = f"{scheme}://someone:hunter2@127.0.0.1:{server.getsockname()[1]}/mlflow"
        with pytest.raises(ServiceError, match=r"MLflow at .* Check the tracking") as raised:
            Registry(make_project({}, tracking=uri))
    assert "hunter2" not in str(raised.value)
