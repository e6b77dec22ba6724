"""Removes old days, and the orphaned files of failed runs. Model versions are never removed."""

from dataclasses import dataclass
from datetime import date, timedelta

from nightscore.context import Context
from nightscore.monitoring.validation import delete_blocks
from nightscore.serialization import stored_as


@dataclass(frozen=True)
class PruningPlan:
    job: str
    days: list[date]
    orphans: list[str] = stored_as("debris")


def plan_pruning(context: Context, job: str, keep_days: int | None) -> PruningPlan:
    """List the orphaned files of `job`, and its days before the last `keep_days`.

    The days are counted back from the latest published one, so a stalled job is not emptied.
    """
    sink = context.open_sink(job)
    old_days = []
    if keep_days:
        latest_day = sink.get_latest_day() or date.today()
        old_days = [day for day in sink.list_days() if latest_day - day >= timedelta(keep_days)]
    return PruningPlan(job, old_days, sink.list_orphans())


def execute_pruning(context: Context, plan: PruningPlan) -> None:
    """Delete what `plan` lists."""
    sink = context.open_sink(plan.job)
    sink.delete_orphans()
    for day in plan.days:
        sink.delete_day(day)
    if plan.days:
        delete_blocks(context, plan.job, plan.days[-1])
