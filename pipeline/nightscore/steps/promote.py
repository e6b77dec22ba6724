"""Moves the `champion` alias: forward through the gate, or back."""

import json
from dataclasses import dataclass, replace
from datetime import date
from typing import Literal

from nightscore.context import Context
from nightscore.errors import ModelError
from nightscore.model_refs import load_version
from nightscore.promotion.champions import get_champion, get_effective_date, sync_history
from nightscore.promotion.gate import GateResult
from nightscore.promotion.transitions import PromotionRequest, get_previous_champion
from nightscore.registry.history import HistoryEntry, append_entry
from nightscore.registry.records import DECISION_TAG, GATE_TAG, Provenance
from nightscore.registry.store import CHALLENGER, Version
from nightscore.serialization import stored_as, to_document
from nightscore.steps.gate import run_gate
from nightscore.steps.training_data import get_default_run_date

FORMAT_VERSION = 1

type Outcome = Literal["promoted", "rejected", "awaiting approval"]


@dataclass(frozen=True)
class PromotionDecision:
    model: str
    version: int
    outcome: Outcome
    promoted: bool
    champion: int | None  # after the decision
    reason: str
    row_count: int = stored_as("rows")
    metrics: dict[str, dict[str, float]] = stored_as("figures")


@dataclass(frozen=True)
class RollbackResult:
    model: str
    withdrawn: int
    champion: int
    effective_date: date = stored_as("holds_from")


def promote_version(
    context: Context,
    name: str,
    *,
    version_number: int | None = None,
    day: date | None = None,
    force: bool = False,
    unattended: bool = False,
    approver: str | None = None,
) -> PromotionDecision:
    """Run the gate on a version of the model `name`, and promote the version if it passes.

    `version_number` defaults to the challenger, and `day` to the date that it was trained for.
    `force` skips the gate. The daily run is `unattended`: it waits for a manual approval, and keeps
    a champion that an operator has just chosen. `approver` is the user who gives that approval.
    """
    registry = context.registry
    if version_number:
        version = registry.get_version(name, version_number)
    else:
        version = registry.get_version_by_alias(name, CHALLENGER)
    request = PromotionRequest(
        version, day or _get_default_date(context, version), day is not None, unattended, approver
    )
    while True:  # until no concurrent promotion intervenes
        history = sync_history(context, name, request.day, validate=not force)
        champion = history.champion
        if champion and champion.number == version.number:
            result = GateResult(True, "already the champion")
            return _build_decision(version, "promoted", champion, result)
        if force:
            load_version(registry, version)
            result = GateResult(True, "forced")
        elif objection := request.find_objection(history):
            result = GateResult(False, objection)
        else:
            result = run_gate(context, version, champion, request.day)

        if not result.passed:
            decision = _build_decision(version, "rejected", champion, result)
        elif unattended and context.project.get_model(name).approval == "manual":
            decision = _build_decision(version, "awaiting approval", champion, result)
        else:
            if approver:
                result = replace(result, reason=f"approved; {result.reason}")
            effective_date = request.choose_effective_date(context, history)
            entry = HistoryEntry.from_version(
                "promoted", version, effective_date, result.reason, approver
            )
            if not append_entry(registry, history, entry):
                continue
            decision = _build_decision(version, "promoted", version, result)
        record = {"format": FORMAT_VERSION, "date": str(request.day), **to_document(decision)}
        registry.set_tag(version, GATE_TAG, json.dumps(record))
        registry.set_tag(version, DECISION_TAG, decision.outcome)
        return decision


def decline_version(context: Context, name: str, version_number: int, user: str | None) -> None:
    """Record that `user` declined the version's approval or, with None, that nobody answered."""
    version = context.registry.get_version(name, version_number)
    if version.tags.get(DECISION_TAG) == "awaiting approval":
        decision = f"declined by {user}" if user else "not approved"
        context.registry.set_tag(version, DECISION_TAG, decision)


def roll_back_champion(
    context: Context, name: str, *, day: date | None = None, reason: str | None = None
) -> RollbackResult:
    """Restore the previous champion of `name` from `day`, by default the first unscored day."""
    registry = context.registry
    history = sync_history(context, name, None, validate=False)
    withdrawn = get_champion(registry, history)
    previous = get_previous_champion(registry, history)
    effective_date = day or get_effective_date(context, history)
    reason = reason or "no reason given"
    entry = HistoryEntry.from_version("rolled back", previous, effective_date, reason)
    if not append_entry(registry, history, entry):
        raise ModelError(
            f"The champion of {name} changed concurrently, so nothing was rolled back. "
            f"See `nightscore history {name}`."
        )
    registry.set_tag(withdrawn, DECISION_TAG, "withdrawn")
    registry.set_tag(previous, DECISION_TAG, "promoted")
    return RollbackResult(name, withdrawn.number, previous.number, effective_date)


def _get_default_date(context: Context, version: Version) -> date:
    if provenance := Provenance.from_version(version):
        return provenance.day
    if version.name in context.project.models:
        return get_default_run_date(context.project, version.name)
    return context.project.settings.schedule.get_last_complete_day()


def _build_decision(
    version: Version, outcome: Outcome, champion: Version | None, result: GateResult
) -> PromotionDecision:
    return PromotionDecision(
        model=version.name,
        version=version.number,
        outcome=outcome,
        promoted=outcome == "promoted",
        champion=champion.number if champion else None,
        reason=result.reason,
        row_count=result.row_count,
        metrics=result.metrics,
    )
