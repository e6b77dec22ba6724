"""Selects what a job's recent days say about one column: its entries and its earlier findings."""

from collections.abc import Sequence
from typing import NotRequired, ReadOnly, TypedDict

from nightscore.tables.manifest import (
    CheckEntry,
    HistogramEntry,
    KeySampleEntry,
    ModelEntry,
    ReleaseEntry,
    StatisticsEntry,
)

# A finding's model and column. A score has no column, and a finding on the rows has neither.
type Subject = tuple[str | None, str | None]

RECENT_DAY_COUNT = 14
_REMINDER_DAY_COUNT = 7
_DRIFT_CHECKS = frozenset({"feature_drift", "score_drift"})
_FAULT_CHECKS = frozenset(
    {"empty_feature", "constant_feature", "feature_shift", "constant_scores", "duplicate_rate"}
)


class DayStatistics(TypedDict):
    """The keys of a manifest that the checks read."""

    rows: int
    date: NotRequired[str]
    null_keys: NotRequired[dict[str, int]]
    key_sample: NotRequired[KeySampleEntry]
    statistics: NotRequired[dict[str, StatisticsEntry]]
    models: ReadOnly[NotRequired[dict[str, ModelEntry]]]
    checks: NotRequired[list[CheckEntry]]
    released: NotRequired[ReleaseEntry]


def list_column_entries(
    recent_days: Sequence[DayStatistics], subject: Subject
) -> list[HistogramEntry]:
    """Return the entries of the feature or score `subject` on the `recent_days` that count."""
    entries = (_get_entry(day, subject) for day in drop_ended_faults(recent_days, subject))
    return [entry for entry in entries if entry and _has_rows(entry)]


def drop_ended_faults(
    recent_days: Sequence[DayStatistics], subject: Subject
) -> list[DayStatistics]:
    """Drop the `recent_days` with a fault of `subject`, unless it has lasted until the latest one.

    An accepted change is then ordinary for as long as it lasts, and a fault again if it returns.
    A fault lasts while the following days have a fault or drift of the same subject.
    """
    ordinary_days: list[DayStatistics] = []
    faulty_days: list[DayStatistics] = []
    for day in recent_days:
        checks = _get_checks(day, subject)
        if checks & _FAULT_CHECKS or (faulty_days and checks & _DRIFT_CHECKS):
            faulty_days.append(day)
        else:
            ordinary_days.append(day)
            faulty_days = []
    return ordinary_days + faulty_days


def list_known_entries(
    recent_days: Sequence[DayStatistics], subject: Subject, max_psi: float
) -> list[HistogramEntry]:
    """Return the entries of `subject` on those `recent_days` whose drift is not reported again.

    A score whose PSI has stayed over `max_psi` is reported again after a week. After a fault, drift
    is reported every day.
    """
    if any(_get_checks(day, subject) & _FAULT_CHECKS for day in recent_days):
        return []
    _, feature_name = subject
    last_week = recent_days[-_REMINDER_DAY_COUNT:]
    psis = [entry["psi"] or 0.0 for entry in list_column_entries(last_week, subject)]
    if feature_name is None and min(psis, default=0.0) > max_psi:
        recent_days = [day for day in last_week if _get_checks(day, subject)]
    return list_column_entries(recent_days, subject)


def _has_rows(entry: HistogramEntry) -> bool:
    """A model's population can be empty on a day."""
    return any([*entry["counts"], entry["missing"], entry["unseen"]])


def _get_checks(day: DayStatistics, subject: Subject) -> set[str]:
    entries = day.get("checks", ())
    return {entry["check"] for entry in entries if (entry["model"], entry["column"]) == subject}


def _get_entry(day: DayStatistics, subject: Subject) -> HistogramEntry | None:
    model_name, feature_name = subject
    statistics = day.get("statistics", {}).get(model_name or "")
    if statistics is None:
        return None
    return statistics["features"].get(feature_name) if feature_name else statistics["score"]
