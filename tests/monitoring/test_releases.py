"""A release applies to the data that was blocked, whatever the text of the findings."""

import json
from dataclasses import replace

import numpy as np
import pytest

from nightscore.context import Context
from nightscore.errors import DataError, PublishBlockedError
from nightscore.monitoring.validation import list_active_blocks
from nightscore.registry.blocked_days import write_blocked_day
from nightscore.steps.backfill import plan_backfill
from nightscore.steps.promote import promote_version
from nightscore.steps.prune import execute_pruning, plan_pruning
from nightscore.steps.score import execute_plan, release_day, score_day
from nightscore.steps.status import get_status
from nightscore.steps.train import train_model
from operations.fixtures import offset_day, promote_new_version
from storage_fixtures import read_day
from support import CHURN, DAY, make_customers, run_command, write_days, write_parquet

ROWS = make_customers()
BROKEN_ROWS = ROWS.assign(spend=np.nan)
TEXT_DIGEST = "0123456789abcdef"  # the form that format 1 first had: a hash of message text


@pytest.fixture
def context(make_project, tmp_path):
    """A project in which DAY is blocked because `spend` is null."""
    write_days(tmp_path, 2)
    write_parquet(tmp_path / f"features/date={DAY}", BROKEN_ROWS)
    context = Context(make_project({}))
    promote_new_version(context.project, 1, offset_day(-1))
    score_day(context, "customers", offset_day(-1))
    with pytest.raises(PublishBlockedError):
        score_day(context, "customers", DAY)
    return context


def test_release_day_accepts_a_text_digest_only_for_the_same_rows_and_columns(context, tmp_path):
    [block] = list_active_blocks(context, "customers")
    old_block = replace(block, findings_digest=TEXT_DIGEST, reasons=["churn: 'spend' is null"])

    def release_rows(rows):
        write_blocked_day(context.registry, "jobs/nightscore.customers", old_block)
        assert list_active_blocks(context, "customers") == [old_block]
        write_parquet(tmp_path / f"features/date={DAY}", rows)
        return release_day(context, "customers", DAY)

    for rows in (BROKEN_ROWS[1:], BROKEN_ROWS.assign(visits=np.nan)):
        with pytest.raises(PublishBlockedError, match="has changed since the block"):
            release_rows(rows)
    assert "released" in release_rows(BROKEN_ROWS).manifest


def test_score_day_keeps_a_release_with_other_message_text_unless_data_changes(context, tmp_path):
    manifest = release_day(context, "customers", DAY).manifest
    manifest["released"]["digest"] = TEXT_DIGEST
    for finding in manifest["checks"]:
        finding["message"] = "an earlier wording"
    (tmp_path / f"scores/date={DAY}/_manifest.json").write_text(json.dumps(manifest))

    assert score_day(context, "customers", DAY).manifest["released"] == manifest["released"]

    write_parquet(tmp_path / f"features/date={DAY}", BROKEN_ROWS.assign(visits=np.nan))
    with pytest.raises(PublishBlockedError, match="'visits'"):
        score_day(context, "customers", DAY)


def test_release_day_accepts_only_the_blocked_statistics(make_project, tmp_path):
    project = make_project({})
    context = Context(project)
    promote_new_version(project, 1, DAY)
    for count in (3, 400):
        keys = ROWS.id.astype("Int64").mask(ROWS.id < count)
        write_parquet(tmp_path / f"features/date={DAY}", ROWS.assign(id=keys))
        with pytest.raises(PublishBlockedError, match=f"null in {count} of"):
            score_day(context, "customers", DAY)
        assert release_day(context, "customers", DAY).manifest["null_keys"] == {"id": count}


@pytest.mark.parametrize("output", ["scores", {"delta": "scores"}], ids=["parquet", "delta"])
def test_release_publishes_only_what_was_blocked(make_project, tmp_path, output):
    write_days(tmp_path, 3)
    job = {"input": "features/date={date}", "keys": ["id"], "models": ["churn"], "output": output}
    project = make_project({"churn": CHURN}, jobs={"customers": job})
    context = Context(project)
    promote_version(
        context,
        "churn",
        version_number=train_model(context, "churn", offset_day(-1)).version,
        force=True,
    )
    score_day(context, "customers", offset_day(-1))
    broken = ROWS.assign(spend=np.nan)
    write_parquet(tmp_path / f"features/date={DAY}", broken)

    with pytest.raises(PublishBlockedError, match="Nothing was published"):
        run_command(project, "score", "--date", DAY)
    assert context.open_sink("customers").read_manifest(DAY) is None
    assert f"customers {DAY}: churn: 'spend' is null" in run_command(project, "status")

    write_parquet(tmp_path / f"features/date={DAY}", broken.assign(visits=1))
    with pytest.raises(PublishBlockedError, match=r"input has changed since the block.*'visits'"):
        release_day(context, "customers", DAY)
    promote_new_version(project, 1, DAY)
    assert "Warning: released by" in run_command(project, "release", "--date", DAY)
    assert set(read_day(project).churn_version) == {1}
    assert {alert.kind for alert in get_status(context).alerts} == {
        "released",
        "warning",
        "stale",
    }
    assert release_day(context, "customers", DAY) is None

    # A rerun of the day stays released, and the fault only warns while it lasts.
    write_parquet(
        tmp_path / f"features/date={offset_day(1)}", make_customers(seed=1).assign(spend=np.nan)
    )
    plan = plan_backfill(context, None, DAY, offset_day(1), use=["churn=1"], overwrite=True)
    assert [item.state for item in execute_plan(context, plan)] == ["scored", "scored"]
    assert "released" in context.open_sink("customers").read_manifest(DAY)
    assert "released" not in context.open_sink("customers").read_manifest(offset_day(1))
    execute_pruning(context, plan_pruning(context, "customers", 1))
    assert "blocked" not in {alert.kind for alert in get_status(context).alerts}


def test_backfill_continues_after_a_blocked_day(make_project, tmp_path):
    write_days(tmp_path, 3)
    write_parquet(tmp_path / f"features/date={offset_day(-1)}", ROWS[:50])
    project = make_project({})
    context = Context(project)
    promote_new_version(project, 1, offset_day(-2))
    with pytest.raises(PublishBlockedError, match="listed above"):
        run_command(project, "backfill", "--from", offset_day(-2), "--to", DAY)
    assert "50 rows" in get_status(context).alerts[0].message
    assert [item.date for item in get_status(context).jobs[0].last_days] == [
        offset_day(-2),
        DAY,
    ]
    [released] = json.loads(run_command(project, "release", "--date", offset_day(-1), "--json"))
    assert released["manifest"]["backfill"] == ["as-of"]


def test_train_model_skips_a_day_that_is_being_written(make_project, tmp_path):
    write_days(tmp_path, 2)
    project = make_project({"churn": CHURN | {"holdout": 0}})
    write_parquet(tmp_path / f"labelled/date={DAY}/_temporary/0", ROWS)
    assert train_model(Context(project), "churn", DAY).row_counts["training"] == 400
    write_parquet(tmp_path / f"labelled/date={offset_day(-1)}/_temporary/0", ROWS)
    with pytest.raises(DataError, match="no labeled day"):
        train_model(Context(project), "churn", DAY)
