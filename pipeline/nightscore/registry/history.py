"""A model's champion, and the promotion history that MLflow's aliases lack.

Each entry is a parameter of one run, keyed by its index. MLflow lets a parameter be written only
once, so the history is append-only, and of two writers that read the same history one fails. The
other then moves the alias, and marks its entry as applied. An alias that differs from an applied
last entry was therefore set manually.
"""

import getpass
import json
import time
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Literal, NamedTuple, Self

from mlflow.exceptions import MlflowException
from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH
from pydantic_core import from_json

from nightscore.errors import ModelError, SettingsError
from nightscore.registry.store import CHAMPION, DIGEST_TAG, HISTORY_TAG, Registry, Version
from nightscore.serialization import from_document, stored_as, to_document

FORMAT_VERSION = 1
_APPLIED_TAG = "nightscore.applied"  # on the run: the number of entries that reached the alias
_LEASE_SECONDS = 30  # after which a writer that has not moved the alias counts as dead
_POLL_SECONDS = 0.1

type Action = Literal["promoted", "rolled back", "moved by hand"]


@dataclass(frozen=True)
class HistoryEntry:
    """One change of the champion. `effective_date` is the first day that the version scores."""

    action: Action
    version: int
    digest: str | None
    effective_date: date = stored_as("holds_from")
    reason: str = ""
    user: str = stored_as("by", default="unknown")
    timestamp: str = stored_as("at", default="1970-01-01T00:00:00+00:00")

    @classmethod
    def from_version(
        cls,
        action: Action,
        version: Version,
        effective_date: date,
        reason: str,
        user: str | None = None,
    ) -> Self:
        """Return an entry made now. `user` defaults to the user of this process."""
        digest = version.tags.get(DIGEST_TAG)
        now = datetime.now(UTC).isoformat(timespec="seconds")
        user = user or getpass.getuser()
        return cls(action, version.number, digest, effective_date, reason, user, now)


@dataclass(frozen=True)
class History:
    """A consistent snapshot of the entries and the champion of the model `name`.

    With `is_pending`, the alias has not yet followed the last entry, whose version is `champion`.
    """

    name: str
    entries: list[HistoryEntry]
    champion: Version | None
    is_pending: bool = False

    @property
    def is_alias_set_manually(self) -> bool:
        """Whether the alias names a version other than that of the last entry."""
        recorded = self.entries[-1].version if self.entries else None
        return self.champion is not None and self.champion.number != recorded

    @property
    def last_effective_date(self) -> date:
        return self.entries[-1].effective_date if self.entries else date.min

    def get_version_on(self, day: date) -> int | None:
        """Return the champion of `day`. A later entry overrides earlier ones from its own date."""
        effective = [entry for entry in self.entries if entry.effective_date <= day]
        return effective[-1].version if effective else None

    def get_first_effective_date(self, version_number: int | None = None) -> date | None:
        """Return the first day on which `version_number`, or any version, was the champion."""
        entries = [entry for entry in self.entries if version_number in (None, entry.version)]
        return min((entry.effective_date for entry in entries), default=None)

    def list_predecessors(self) -> list[int]:
        """Return the versions that successive rollbacks restore, nearest first."""
        stack: list[int] = []
        for entry in self.entries:
            if entry.action == "rolled back":
                while stack and stack.pop() != entry.version:
                    pass
            stack.append(entry.version)
        return [number for number in reversed(stack) if number != stack[-1]]

    def find_withdrawal(self, version: Version) -> HistoryEntry | None:
        """Return the entry by which an operator replaced `version`, or an identical model.

        Returns None if that model has been the champion again since.
        """
        digest = version.tags.get(DIGEST_TAG)
        withdrawal = None
        was_champion = False
        for entry in self.entries:
            is_champion = entry.version == version.number or bool(digest and entry.digest == digest)
            if is_champion:
                withdrawal = None
            elif was_champion and entry.action != "promoted":
                withdrawal = entry
            was_champion = is_champion
        return withdrawal


class _StoredHistory(NamedTuple):
    run_id: str | None
    entries: list[HistoryEntry]
    applied_count: int


def read_history(registry: Registry, name: str) -> History:
    """Return the promotion history of the model `name`. Never writes, and never waits."""
    while True:
        _, entries, applied_count = _fetch_history(registry, name)
        if applied_count < len(entries):
            champion = registry.get_version(name, entries[-1].version)
            return History(name, entries, champion, is_pending=True)
        history = History(name, entries, registry.find_version_by_alias(name, CHAMPION))
        if not history.is_alias_set_manually or not _has_new_entries(registry, history):
            return history


def recover_pending_promotion(registry: Registry, name: str) -> History:
    """Return the history of `name` once the alias follows it, moving it if its writer died."""
    deadline = time.monotonic() + _LEASE_SECONDS
    while (history := read_history(registry, name)).is_pending:
        age = datetime.now(UTC) - datetime.fromisoformat(history.entries[-1].timestamp)
        if age.total_seconds() > _LEASE_SECONDS or time.monotonic() > deadline:
            _move_alias(registry, name)
        else:
            time.sleep(_POLL_SECONDS)
    return history


def append_entry(registry: Registry, history: History, entry: HistoryEntry) -> bool:
    """Record `entry`, and move the alias. Returns False if either changed since `history`."""
    text = _serialize_entry(entry)
    champion = registry.find_version_by_alias(history.name, CHAMPION)
    if (champion and champion.number) != (history.champion and history.champion.number):
        return False
    if _fetch_history(registry, history.name).run_id is None:  # another tool registered the model
        registry.set_model_tag(history.name, HISTORY_TAG, registry.create_history_run(history.name))
    run_id, entries, _ = _fetch_history(registry, history.name)
    if len(entries) != len(history.entries):
        return False
    assert run_id is not None
    with registry.translate_errors():
        if registry.client.get_run(run_id).info.lifecycle_stage == "deleted":
            registry.client.restore_run(run_id)
        try:
            registry.client.log_param(run_id, f"{len(entries):06}", text, synchronous=True)
        except MlflowException:
            if _has_new_entries(registry, history):
                return False
            raise
    _move_alias(registry, history.name)
    return True


def _move_alias(registry: Registry, name: str) -> None:
    """Repeat while the history grows, so that a slow writer does not undo a later entry."""
    applied_count = 0
    while True:
        run_id, entries, _ = _fetch_history(registry, name)
        if run_id is None or applied_count == len(entries):
            return
        applied_count = len(entries)
        registry.set_alias(registry.get_version(name, entries[-1].version), CHAMPION)
        with registry.translate_errors():
            registry.client.set_tag(run_id, _APPLIED_TAG, applied_count, synchronous=True)


def _has_new_entries(registry: Registry, history: History) -> bool:
    return len(_fetch_history(registry, history.name).entries) > len(history.entries)


def _fetch_history(registry: Registry, name: str) -> _StoredHistory:
    model = registry.find_model(name)
    run_id = model.tags.get(HISTORY_TAG) if model else None
    if not run_id:
        return _StoredHistory(None, [], 0)
    with registry.translate_errors():
        data = registry.client.get_run(run_id).data
    entries = [_parse_entry(data.params[key], name) for key in sorted(data.params)]
    return _StoredHistory(run_id, entries, int(data.tags.get(_APPLIED_TAG, 0)))


def _serialize_entry(entry: HistoryEntry) -> str:
    document = {"format": FORMAT_VERSION, **to_document(entry)}
    encoded = json.dumps(document, ensure_ascii=False).encode(errors="replace")
    if len(encoded) > MAX_PARAM_VAL_LENGTH:  # MLflow would truncate it, with only a warning
        raise SettingsError(
            f"The history entry has {len(encoded):,} bytes, and MLflow's limit is "
            f"{MAX_PARAM_VAL_LENGTH:,}. Shorten --reason."
        )
    return encoded.decode()


def _parse_entry(text: str, name: str) -> HistoryEntry:
    # A stored entry may be truncated within its reason, after which all fields have defaults.
    document = from_json(text, allow_partial=True)
    if document["format"] != FORMAT_VERSION:
        raise ModelError(f"The history of {name} is from a newer nightscore. Upgrade.")
    effective_date = date.fromisoformat(document["holds_from"])
    return from_document(HistoryEntry, document, effective_date=effective_date)
