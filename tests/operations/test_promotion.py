from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from nightscore.context import Context
from nightscore.errors import ModelError
from nightscore.promotion.champions import pin_versions
from nightscore.registry.history import HistoryEntry, append_entry, read_history
from nightscore.registry.records import DECISION_TAG
from nightscore.registry.store import HISTORY_TAG, Registry
from nightscore.steps.plan import PlannedDay, ScoringPlan
from nightscore.steps.promote import decline_version, promote_version, roll_back_champion
from nightscore.steps.score import execute_plan, score_day
from nightscore.steps.status import get_status
from nightscore.steps.train import train_model
from operations.fixtures import (
    assert_scored_by,
    get_champion_number,
    get_history,
    make_linear_model,
    offset_day,
    promote_new_version,
    register_version,
    set_champion_alias,
)
from support import DAY, LINEAR, run_command, write_days


@pytest.fixture
def project(make_project, tmp_path):
    write_days(tmp_path)
    return make_project({"churn": LINEAR})


def test_plan_scores_with_pinned_version_after_alias_moves(project):
    promote_new_version(project, 0.5, offset_day(-1))
    pins = pin_versions(Context(project), "customers", DAY, {})
    promote_new_version(project, 1, DAY)
    list(
        execute_plan(
            Context(project),
            ScoringPlan(days=[PlannedDay(job="customers", date=DAY, versions=pins)]),
        )
    )
    assert_scored_by(project, DAY, 1, 0.5)


def test_concurrent_promotions_end_with_best_version_and_consistent_history(project):
    numbers = [
        register_version(project, make_linear_model(strength)) for strength in (0.2, 1, 0.5, 0.1)
    ]
    with ThreadPoolExecutor(4) as pool:
        decisions = list(
            pool.map(
                lambda n: promote_version(Context(project), "churn", version_number=n, day=DAY),
                numbers,
            )
        )
    history = get_history(project)
    assert get_champion_number(project) == history[-1][1] == 2
    assert {action for action, _, _ in history} == {"promoted"}
    assert sorted(n for _, n, _ in history) == [d.version for d in decisions if d.promoted]


def test_append_entry_with_stale_history_changes_nothing(project):
    promote_new_version(project, 0.2, offset_day(-2))
    registry = Registry(project)
    stale = read_history(registry, "churn")
    promote_new_version(project, 0.5, offset_day(-1))
    roll_back_champion(
        Context(project), "churn"
    )  # The alias is again where the stale writer saw it.
    assert not append_entry(
        registry,
        stale,
        HistoryEntry.from_version("promoted", registry.get_version("churn", 2), DAY, "late"),
    )
    assert (get_champion_number(project), len(get_history(project))) == (1, 3)


def test_interrupted_promotion_is_read_without_writing_and_finished_by_next_writer(
    project, monkeypatch
):
    promote_new_version(project, 0.2, offset_day(-1))
    registry = Registry(project)
    version = registry.get_version("churn", register_version(project, make_linear_model(1)))
    entry = HistoryEntry.from_version("promoted", version, DAY, "good")
    entry = replace(entry, timestamp="2024-03-11T02:00:00+00:00")
    with monkeypatch.context() as patch:
        patch.setattr("nightscore.registry.history._move_alias", lambda *_: None)
        append_entry(registry, read_history(registry, "churn"), entry)

    assert get_status(Context(project)).models[0].champion == 2
    assert get_champion_number(project) == 1
    assert pin_versions(Context(project), "customers", DAY, {}) == {"churn": 2}
    assert get_champion_number(project) == 2
    assert get_history(project) == [("promoted", 1, offset_day(-1)), ("promoted", 2, DAY)]


def test_score_with_date_uses_champion_of_that_date_unless_overridden(project):
    promote_new_version(project, 0.2, offset_day(-2))
    for day in (offset_day(-3), offset_day(-1)):
        run_command(project, "score", "--date", day)
    promote_new_version(project, 1, DAY)
    for day in (offset_day(-3), offset_day(-1)):  # before the first champion, and during it
        run_command(project, "score", "--date", day)
        assert_scored_by(project, day, 1, 0.2)
    run_command(project, "score", "--date", offset_day(-1), "--use", "current")
    assert_scored_by(project, offset_day(-1), 2, 1)


def test_promote_for_past_date_keeps_newer_champion(project):
    promote_new_version(project, 0.2, DAY)
    decision = promote_version(
        Context(project),
        "churn",
        version_number=register_version(project, make_linear_model(1)),
        day=offset_day(-1),
    )
    assert f"effective from {DAY}" in decision.reason
    assert get_champion_number(project) == 1


def test_promote_of_older_version_requires_date(project):
    train_model(Context(project), "churn", offset_day(-2))
    train_model(Context(project), "churn", DAY)
    promote_version(Context(project), "churn")
    assert "give --date" in promote_version(Context(project), "churn", version_number=1).reason


def test_rollbacks_restore_predecessors_from_first_unscored_day(project):
    for offset, strength in enumerate((0.2, 0.5, 1), -3):
        promote_new_version(project, strength, offset_day(offset))
    score_day(Context(project), "customers", offset_day(-1))
    assert roll_back_champion(Context(project), "churn", reason="complaints").effective_date == DAY
    assert (
        roll_back_champion(Context(project), "churn").champion == get_champion_number(project) == 1
    )
    history = read_history(Registry(project), "churn")
    assert [history.get_version_on(offset_day(offset)) for offset in range(-4, 1)] == [
        None,
        1,
        2,
        3,
        1,
    ]
    assert history.entries[3].reason == "complaints"
    with pytest.raises(ModelError, match="no earlier champion"):
        roll_back_champion(Context(project), "churn")


def test_withdrawn_model_is_rejected_under_new_version_number(project):
    promote_new_version(project, 0.2, offset_day(-2))
    train_model(Context(project), "churn", DAY)
    assert promote_version(Context(project), "churn").promoted
    roll_back_champion(Context(project), "churn")
    assert train_model(Context(project), "churn", DAY).version == 3
    for number in (2, 3):
        assert (
            "was withdrawn"
            in promote_version(Context(project), "churn", version_number=number).reason
        )
    assert promote_version(Context(project), "churn", version_number=2, force=True).promoted


def test_manual_alias_change_is_recorded_and_kept_for_that_run(project):
    promote_new_version(project, 0.5, offset_day(-1))
    set_champion_alias(project, register_version(project, make_linear_model(0.2)))
    better = register_version(project, make_linear_model(1))
    assert not promote_version(
        Context(project), "churn", version_number=better, day=DAY, unattended=True
    ).promoted
    score_day(Context(project), "customers", DAY)
    assert_scored_by(project, DAY, 2, 0.2)
    assert get_history(project) == [("promoted", 1, offset_day(-1)), ("moved by hand", 2, DAY)]
    assert promote_version(
        Context(project), "churn", version_number=better, day=offset_day(1), unattended=True
    ).promoted


@pytest.mark.parametrize("fault", ["parity", "foreign"])
def test_manual_alias_change_to_unusable_version_raises_and_can_be_rolled_back(project, fault):
    promote_new_version(project, 0.5, offset_day(-1))
    registry = Registry(project)
    if fault == "parity":
        register_version(project, make_linear_model(1), tags={"nightscore.parity": "failed"})
    else:
        registry.client.create_model_version("churn", (project.root / "models").as_uri())
    set_champion_alias(project, 2)
    with pytest.raises(ModelError, match=r"set manually to version 2.*nightscore rollback churn"):
        score_day(Context(project), "customers", DAY)
    assert roll_back_champion(Context(project), "churn").champion == 1


def test_approval_takes_effect_on_next_day(make_project, project):
    project = make_project({"churn": LINEAR | {"approval": "manual"}})
    promote_new_version(project, 0.2, offset_day(-1))
    for strength in (0.5, 1):
        register_version(project, make_linear_model(strength))
        waiting = promote_version(Context(project), "churn", day=DAY, unattended=True)
        assert (waiting.outcome, waiting.champion) == ("awaiting approval", 1)
    decline_version(Context(project), "churn", 2, "admin")
    promote_version(Context(project), "churn", version_number=3, day=DAY, approver="admin")
    registry = Registry(project)
    assert registry.get_version("churn", 2).tags[DECISION_TAG] == "declined by admin"
    last = read_history(registry, "churn").entries[-1]
    assert (last.version, last.effective_date, last.user) == (3, offset_day(1), "admin")
    assert pin_versions(Context(project), "customers", DAY, {}) == {"churn": 1}


def test_history_survives_run_deletion_and_is_not_inherited_by_new_model(project):
    promote_new_version(project, 0.2, offset_day(-2))
    registry = Registry(project)
    registry.client.delete_run(registry.find_model("churn").tags[HISTORY_TAG])
    promote_new_version(project, 0.5, offset_day(-1))
    assert len(get_history(project)) == 2
    registry.client.delete_registered_model("churn")
    registry.client.create_registered_model("churn")
    promote_new_version(project, 1, DAY)
    assert get_history(project) == [("promoted", 1, DAY)]
