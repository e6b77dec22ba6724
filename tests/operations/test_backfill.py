import json
import shutil
from itertools import islice

import pandas as pd
import pytest
from typer.testing import CliRunner

from nightscore.cli import app
from nightscore.context import Context
from nightscore.errors import NightscoreError
from nightscore.steps.backfill import plan_backfill
from nightscore.steps.promote import roll_back_champion
from nightscore.steps.score import execute_plan, score_day
from operations.fixtures import (
    assert_scored_by,
    get_history,
    offset_day,
    promote_new_version,
    read_scores,
)
from support import DAY, LINEAR, make_customers, write_days, write_parquet


@pytest.fixture
def project(make_project, tmp_path):
    """Five days up to DAY. Version 1 is effective from the second, version 2 from the fourth."""
    write_days(tmp_path)
    project = make_project({"churn": LINEAR})
    promote_new_version(project, 0.1, offset_day(-3))
    promote_new_version(project, 0.2, offset_day(-1))
    return project


@pytest.fixture
def invoke(project, monkeypatch):
    monkeypatch.chdir(project.root)

    def invoke_line(line):
        return CliRunner().invoke(app, [*line.split(), "--verbose"], catch_exceptions=False).stdout

    return invoke_line


def run_backfill(project, first, last, **options):
    plan = plan_backfill(Context(project), None, offset_day(first), offset_day(last), **options)
    return [item.state for item in execute_plan(Context(project), plan)]


def test_backfill_uses_champion_of_each_day_and_rejects_days_before_first(project):
    history = get_history(project)
    with pytest.raises(NightscoreError, match=rf"no champion on {offset_day(-4)}.*--use current"):
        run_backfill(project, -4, 0)
    assert not (project.root / "scores").exists()

    assert run_backfill(project, -2, -1) == ["scored"] * 2
    assert_scored_by(project, offset_day(-2), 1, 0.1)
    assert_scored_by(project, offset_day(-1), 2, 0.2)

    run_backfill(project, -4, -4, use=["current"])
    assert_scored_by(project, offset_day(-4), 2, 0.2)
    assert Context(project).open_sink("customers").read_manifest(offset_day(-4))["backfill"] == [
        "current"
    ]
    assert get_history(project) == history


def test_backfill_resumes_and_rescores_only_changed_days(project):
    interrupted = execute_plan(
        Context(project), plan_backfill(Context(project), None, offset_day(-3), offset_day(-1))
    )
    assert len(list(islice(interrupted, 2))) == 2
    write_parquet(project.root / f"features/date={offset_day(-2)}", make_customers(300))
    assert run_backfill(project, -3, -1) == ["up to date", "scored", "scored"]
    assert len(read_scores(project, offset_day(-2))) == 300
    assert run_backfill(project, -1, -1, overwrite=True) == ["scored"]
    roll_back_champion(Context(project), "churn", day=offset_day(-1))
    assert run_backfill(project, -3, -1) == ["up to date", "up to date", "scored"]


def test_backfill_reports_missing_and_corrupt_days_and_continues(project, invoke):
    shutil.rmtree(project.root / f"features/date={offset_day(-3)}")
    (project.root / f"features/date={offset_day(-2)}/part-0.parquet").write_text("not Parquet")
    (project.root / f"features/date={offset_day(-1)}/_SUCCESS").unlink()
    assert run_backfill(project, -3, 0) == ["missing", "failed", "failed", "scored"]
    with pytest.raises(
        NightscoreError, match=rf"customers {offset_day(-2)}: Cannot read.*1 more failed"
    ):
        invoke(f"backfill --from {offset_day(-3)} --to {DAY}")


def test_rescoring_one_model_keeps_the_other_columns(project, make_project):
    project = make_project({"churn": LINEAR, "upsell": LINEAR})
    for strength, since in [(0.5, -3), (0.6, 5)]:
        promote_new_version(project, strength, offset_day(since), "upsell")
    run_backfill(project, 0, 0, use=["current"])
    before = read_scores(project, DAY)
    promote_new_version(project, 0.7, offset_day(6), "upsell")

    run_backfill(project, 0, 0, use=["churn=1"])
    assert_scored_by(project, DAY, 1, 0.1)
    others = ["id", "upsell", "upsell_version"]
    pd.testing.assert_frame_equal(
        read_scores(project, DAY)[others], before[others], check_exact=True
    )


def test_backfill_keeps_day_published_concurrently(project):
    plan = plan_backfill(Context(project), None, offset_day(-1), DAY, use=["churn=1"])
    score_day(Context(project), "customers", DAY)
    first_try = list(execute_plan(Context(project), plan))
    assert [item.state for item in first_try] == ["scored", "superseded"]
    assert_scored_by(project, DAY, 2, 0.2)

    published = Context(project).open_sink("customers").read_manifest(offset_day(-1))
    assert list(execute_plan(Context(project), plan)) == first_try
    assert Context(project).open_sink("customers").read_manifest(offset_day(-1)) == published


@pytest.mark.parametrize(
    ("first", "last", "use", "message"),
    [
        (0, -1, [], "ends .* before it starts"),
        (-9999, 0, [], "the limit is 3,660"),
        (5, 9, [], "No day from .* has input"),
        (0, 0, ["latest"], "Cannot use 'latest'"),
        (0, 0, ["as-of", "current"], "either as-of or current"),
        (0, 0, ["chrun=1"], "Did you mean 'churn'"),
        (0, 0, ["churn=9"], "no version 9"),
        (0, 0, ["churn=0"], "no version 0"),
    ],
    ids=str,
)
def test_backfill_rejects_invalid_arguments(project, first, last, use, message):
    with pytest.raises(NightscoreError, match=message):
        run_backfill(project, first, last, use=use)


def test_dry_run_status_rollback_and_history_output(project, invoke):
    for day in (offset_day(-3), DAY):
        score_day(Context(project), "customers", day, use=["current"])
    assert invoke(
        f"backfill customers --from {offset_day(-3)} --to {offset_day(1)} --dry-run"
    ).splitlines() == [
        "customers 2024-03-07: to score with churn v1, replacing churn v2",
        "customers 2024-03-08: to score with churn v1",
        "customers 2024-03-09: to score with churn v2",
        "customers 2024-03-10: up to date with churn v2",
        "customers 2024-03-11: missing",
        "Days: 3 to score, 1 up to date, 1 missing. This was a dry run, so nothing changed.",
    ]
    output = invoke("status")
    assert "churn: champion v2 from 2024-03-09" in output
    assert "2024-03-07: 400 rows, churn v2" in output
    assert "Gaps: 2024-03-08 to 2024-03-09" in output
    assert "version 1 is the champion from 2024-03-11" in invoke("rollback churn --reason drift")
    assert invoke("history churn").endswith(": drift\n")
    [model] = json.loads(invoke("status --json"))["models"]
    assert (model["champion"], model["challenger"], model["decision"]) == (1, 2, "withdrawn")
