"""The rules, apart from the gate, for replacing a champion."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta

from nightscore.context import Context
from nightscore.errors import ModelError
from nightscore.promotion.champions import get_effective_date
from nightscore.registry.history import History
from nightscore.registry.records import Provenance
from nightscore.registry.store import Registry, Version


@dataclass(frozen=True)
class PromotionRequest:
    """A request to make `version` the champion, evaluated as of `day`."""

    version: Version
    day: date
    is_day_explicit: bool
    is_unattended: bool  # made by the daily run
    approver: str | None  # who answered a daily run's request for approval

    def choose_effective_date(self, context: Context, history: History) -> date:
        """Return the first day that the version would score."""
        if history.champion and self.approver:  # the run's own day stays with the old champion
            return max(self.day + timedelta(1), get_effective_date(context, history))
        if history.champion and self.is_unattended:  # the run may be filling a gap
            return get_effective_date(context, history, self.day)
        if self.is_day_explicit:
            return self.day
        if history.champion:
            return max(self.day, get_effective_date(context, history))
        return max(self.day, history.last_effective_date)

    def find_objection(self, history: History) -> str | None:
        """Return the reason why `history` rules out this promotion, or None."""
        if withdrawal := history.find_withdrawal(self.version):
            return (
                f"this model was withdrawn ({withdrawal.action} to version {withdrawal.version}). "
                "To restore it, use --force"
            )
        if not history.champion:
            return None
        if self.is_unattended or (self.is_day_explicit and self.day < history.last_effective_date):
            return get_promotion_blocker(history, self.day)
        provenance = Provenance.from_version(history.champion)
        if not self.is_day_explicit and provenance and self.day < provenance.day:
            return (
                f"it was trained for {self.day}, and the champion for {provenance.day}. "
                "To compare them on a later day, give --date"
            )
        return None


def get_promotion_blocker(history: History, day: date) -> str | None:
    """Return the reason why the daily run of `day` may not replace the champion, or None."""
    if not history.champion or not history.entries:
        return None
    entry = history.entries[-1]
    if day < entry.effective_date:
        return f"version {entry.version} is effective from {entry.effective_date}, after {day}"
    if entry.action == "moved by hand" and day == entry.effective_date:
        return f"version {entry.version} was set manually for {day}"
    return None


def get_previous_champion(registry: Registry, history: History) -> Version:
    """Return the version that a rollback restores."""
    for number in history.list_predecessors():
        with suppress(ModelError):  # the version was deleted
            return registry.get_version(history.name, number)
    raise ModelError(
        f"{history.name} has no earlier champion. To choose a version, run "
        f"`nightscore promote {history.name} --version N --force`."
    )
