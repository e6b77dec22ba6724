"""Keeps the days that fail the checks out of a model's labeled data, scored or not.

A day is excluded if a job has blocked it, or if its labeled rows fail the checks and no operator
has released it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import pairwise

from nightscore.config.monitoring import CheckSettings
from nightscore.config.training import TrainingSettings
from nightscore.context import Context
from nightscore.dataset.labeled import LabeledDataset
from nightscore.errors import DataError
from nightscore.model.baseline import Baseline
from nightscore.model.features import Feature
from nightscore.model_refs import load_version
from nightscore.monitoring.checks import (
    apply_levels,
    check_features,
    check_rows,
    list_used_features,
)
from nightscore.monitoring.dataset_scan import scan_days
from nightscore.monitoring.findings import CheckFinding
from nightscore.monitoring.recent_days import RECENT_DAY_COUNT, DayStatistics
from nightscore.monitoring.validation import list_active_blocks
from nightscore.registry.lineage import read_lineage
from nightscore.registry.store import CHAMPION
from nightscore.scoring.batch import NamedModel
from nightscore.tables.manifest import Manifest
from nightscore.training.features import infer_feature_types
from nightscore.training.preparation import TrainingInputs, select_inputs

_REFERENCE_DAY_COUNT = 7  # one of each weekday
_MIN_RECURRENCES = 3
_MAX_LISTED_DAYS = 3


@dataclass(frozen=True)
class _DayChecker:
    """The checks that apply to labeled rows: all but those of the scores and of null keys."""

    model_name: str
    features: Sequence[Feature]
    baseline: Baseline | None
    settings: CheckSettings

    def check_day(
        self, day: DayStatistics, recent_days: Sequence[DayStatistics]
    ) -> list[CheckFinding]:
        findings = [
            *check_rows(day, recent_days, self.settings),
            *check_features(
                day, self.model_name, self.features, self.baseline, recent_days, self.settings
            ),
        ]
        return apply_levels(findings, self.settings)


def exclude_failed_days(
    context: Context, name: str, dataset: LabeledDataset, run_date: date
) -> LabeledDataset:
    """Return the `dataset` of the model `name` without the days that fail the checks.

    The result has a note on those days. Scores that are published after `run_date` are ignored.
    """
    if not dataset.days:
        return dataset
    reasons = {
        block.date: f"{job} is blocked: {block.reasons[0]}"
        for job in context.project.get_model_jobs(name)
        for block in list_active_blocks(context, job)
        if block.date in dataset.days
    }
    unblocked = dataset.filter_days(lambda day: day not in reasons)
    if unblocked.sources:
        reasons |= _find_failed_days(context, name, unblocked, run_date)
    if not reasons:
        return dataset
    examples = [f"{day} ({reasons[day]})" for day in sorted(reasons)[-_MAX_LISTED_DAYS:]]
    note = (
        f"Left out {len(reasons):,} of {len(dataset.days):,} days, which fail the checks, such as "
        f"{'; '.join(examples)}. Fix the data. If it is correct, score such a day and release it, "
        "or add the column to checks.ignore."
    )
    if len(reasons) == len(dataset.days):
        raise DataError(f"{name} has no labeled day to use. {note}")
    return replace(
        dataset.filter_days(lambda day: day not in reasons), notes=(*dataset.notes, note)
    )


def _find_failed_days(
    context: Context, name: str, dataset: LabeledDataset, run_date: date
) -> dict[date, str]:
    """Return the first blocking finding of each day that fails."""
    project = context.project
    model_settings = project.get_model(name)
    jobs = project.get_model_jobs(name)
    settings = project.settings.jobs[jobs[0]].checks if jobs else CheckSettings()
    inputs = select_inputs(dataset, model_settings, project.get_model_keys(name))
    version = context.registry.find_version_by_alias(name, CHAMPION)
    champion = load_version(context.registry, version) if version else None
    if champion and champion.model.population != dataset.population:
        champion = None  # its baseline describes other rows
    baseline = champion.baseline if champion else None
    features = _select_features(inputs, model_settings, champion)
    passed_days: set[date] = set()
    # A baseline without daily ranges is from a release that did not check its training days.
    if version and version.run_id and baseline and baseline.daily_ranges:
        lineage = read_lineage(context.registry, version.run_id)
        pairs = zip(dataset.days, dataset.describe(), strict=False)
        passed_days = {day for day, entry in pairs if entry in lineage}
    days = dataset.days
    scanned_days = {
        scanned_day
        for index, day in enumerate(days)
        if day not in passed_days
        for scanned_day in days[max(0, index - _REFERENCE_DAY_COUNT) : index + 1]
    }
    if not features or not scanned_days or (len(days) == 1 and baseline is None):
        return {}
    scanned = dataset.filter_days(scanned_days.__contains__)
    statistics = scan_days(context.executor, scanned, name, features, baseline, inputs.keys)
    manifests = _read_manifests(context, jobs, list(statistics), run_date)
    checker = _DayChecker(name, features, baseline, settings)
    failures = _check_days(checker, statistics, manifests, passed_days)
    if baseline is None:
        failures = _drop_recurring(failures, list(statistics))
    return {day: findings[0].message for day, findings in failures.items() if findings}


def _select_features(
    inputs: TrainingInputs, settings: TrainingSettings, champion: NamedModel | None
) -> list[Feature]:
    """Return the scalar features of `inputs` that `champion` uses, or without one all of them."""
    if champion:
        names = {column.casefold() for column in inputs.feature_columns}
        features = list_used_features(champion)
        return [item for item in features if item.name.casefold() in names and not item.size]
    features = infer_feature_types(inputs.schema, inputs.feature_columns, settings)
    return [
        item if item.is_number else Feature(item.name, ()) for item in features if not item.size
    ]


def _read_manifests(
    context: Context, jobs: Sequence[str], days: Sequence[date], run_date: date
) -> dict[date, Manifest]:
    """Return the manifests of `days`, and of the latest published day up to `run_date`."""
    manifests: dict[date, Manifest] = {}
    for job in jobs:
        sink = context.open_sink(job)
        published_days = [day for day in sink.list_days() if day <= run_date]
        requested_days = [day for day in published_days if day in days or day == published_days[-1]]
        for day, manifest in sink.read_manifests(requested_days).items():
            if day not in manifests or "released" in manifest:
                manifests[day] = manifest
    return manifests


def _check_days(
    checker: _DayChecker,
    statistics: Mapping[date, DayStatistics],
    manifests: Mapping[date, Manifest],
    passed_days: set[date],
) -> dict[date, list[CheckFinding]]:
    """Check each day against the accepted days before it, and return its blocking findings."""
    accepted: list[DayStatistics] = []
    failures = {}
    for day, day_statistics in statistics.items():
        recent_days = accepted[-RECENT_DAY_COUNT:]
        findings = checker.check_day(day_statistics, recent_days)
        blocking = [finding for finding in findings if finding.level == "block"]
        if manifest := manifests.get(day):
            blocking = [finding for finding in blocking if finding.check != "row_count"]
        # Rows that resemble published ones are not broken. A lasting change stays learnable that
        # way when its release is outside the window.
        for published in filter(None, [manifest, manifests.get(max(manifests, default=day))]):
            if blocking:
                remaining = checker.check_day(day_statistics, [*recent_days, published])
                subjects = {item.column for item in remaining if item.level == "block"}
                blocking = [finding for finding in blocking if finding.column in subjects]
        if manifest and "released" in manifest:
            day_statistics["released"] = manifest["released"]
        elif blocking and day not in passed_days:
            failures[day] = blocking
            continue
        day_statistics["checks"] = [finding.to_entry() for finding in findings]
        accepted.append(day_statistics)
    return failures


def _drop_recurring(
    failures: Mapping[date, list[CheckFinding]], days: Sequence[date]
) -> dict[date, list[CheckFinding]]:
    """Drop the findings that begin repeatedly on one weekday, as a small weekend does.

    Without a baseline, the window's first days are too few to show everything that is ordinary. A
    column that is often constant, such as rainfall, may be so on any weekday.
    """
    subjects = [{(item.check, item.column) for item in failures.get(day, ())} for day in days]
    onset_counts = Counter(
        (check, column, None if check == "constant_feature" else day.weekday())
        for day, (earlier, later) in zip(days, pairwise([set(), *subjects]), strict=True)
        for check, column in later - earlier
    )
    recurring = {onset[:2] for onset, count in onset_counts.items() if count >= _MIN_RECURRENCES}
    return {
        day: [item for item in findings if (item.check, item.column) not in recurring]
        for day, findings in failures.items()
    }
