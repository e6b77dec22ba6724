"""Checks a day's statistics before the day is published or trained on.

docs/monitoring.md has the table of rules.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import date
from itertools import dropwhile
from statistics import median, pstdev

from nightscore.config.monitoring import CheckSettings
from nightscore.model.baseline import Baseline
from nightscore.model.features import Feature
from nightscore.monitoring.column_checks import MIN_VALUE_COUNT, MonitoredColumn
from nightscore.monitoring.findings import CheckFinding
from nightscore.monitoring.recent_days import (
    DayStatistics,
    drop_ended_faults,
    list_column_entries,
    list_known_entries,
)
from nightscore.monitoring.swaps import find_swaps
from nightscore.scoring.batch import NamedModel, format_nan_score_error

_MIN_ROWS_TO_COMPARE = 100
_COUNT_STANDARD_ERRORS = 3
_MIN_IMPORTANCE = 0.01
_DUPLICATE_TOLERANCE = 0.005  # additional rows for each key
_DUPLICATE_FACTOR = 1.5


def run_checks(
    day: DayStatistics,
    models: Sequence[NamedModel],
    recent_days: Sequence[DayStatistics],
    settings: CheckSettings,
    *,
    is_dated: bool = True,
) -> list[CheckFinding]:
    """Return the findings on `day` and its `models`, at the levels in `settings`, blocking first.

    `recent_days` are the accepted days before it, oldest first. `is_dated` tells whether each
    day has its own input.
    """
    findings = list(check_rows(day, recent_days, settings))
    if is_dated and recent_days:
        findings += _check_repeated_input(day, recent_days[-1])
    for named in models:
        features = list_used_features(named)
        model_day, model_days = _select_population(day, named, recent_days)
        if named.model.population:
            findings += _check_population(model_day, named, model_days, settings)
        score_findings = apply_levels(_check_scores(day, named, model_days, settings), settings)
        findings += check_features(
            model_day,
            named.name,
            features,
            named.baseline,
            model_days,
            settings,
            has_score_drift=any(finding.check == "score_drift" for finding in score_findings),
        )
        findings += score_findings
    return apply_levels(findings, settings)


def apply_levels(findings: Iterable[CheckFinding], settings: CheckSettings) -> list[CheckFinding]:
    """Drop or lower the `findings` whose check is "off" or "warn" in `settings`. Sort by level."""
    results = []
    for finding in findings:
        level = getattr(settings, finding.check)
        if level != "off":
            results.append(replace(finding, level="warn") if level == "warn" else finding)
    return sorted(results, key=lambda finding: finding.level)


def list_used_features(named: NamedModel) -> list[Feature]:
    """Return the features that can change a score of the model `named`."""
    model = named.model
    pairs = zip(model.features, model.get_used_features(), strict=True)
    return [feature for feature, is_used in pairs if is_used]


def check_rows(
    day: DayStatistics, recent_days: Sequence[DayStatistics], settings: CheckSettings
) -> Iterator[CheckFinding]:
    """Check the keys and the row count of `day` against `recent_days`."""
    row_count = day["rows"]
    for key, count in day.get("null_keys", {}).items():
        message = f"the key {key!r} is null in {count:,} of {row_count:,} rows"
        yield CheckFinding("null_keys", message, column=key)
    usual_count = _get_usual_row_count(day, recent_days)
    if row_count < _compute_min_row_count(usual_count, recent_days, settings):
        message = (
            f"there are {row_count:,} rows, {row_count / usual_count:.0%} of the "
            f"{usual_count:,.0f} of recent days"
        )
        yield CheckFinding("row_count", message)
    yield from check_duplicate_rate(day, recent_days)


def check_duplicate_rate(
    day: DayStatistics, recent_days: Sequence[DayStatistics]
) -> Iterator[CheckFinding]:
    """Check the rows for each key on `day`. If no day of `recent_days` has a rate, only warn."""
    if not (sample := day.get("key_sample")) or not sample["keys"]:
        return
    usual_rates = [
        recent["key_sample"]["rows_per_key"] - 1
        for recent in drop_ended_faults(recent_days, (None, None))
        if "key_sample" in recent
    ]
    usual_rate = max(usual_rates, default=0.0)
    sampling_noise = (2 + 5 * (usual_rate * sample["keys"]) ** 0.5) / sample["keys"]
    limit = _DUPLICATE_FACTOR * usual_rate + _DUPLICATE_TOLERANCE + sampling_noise
    if sample["rows_per_key"] - 1 <= limit:
        return
    message = f"{1 - 1 / sample['rows_per_key']:.1%} of the {day['rows']:,} rows repeat a key"
    if usual_rates:
        message += f", against at most {usual_rate / (1 + usual_rate):.1%} on recent days"
    yield CheckFinding("duplicate_rate", message, level="block" if usual_rates else "warn")


def check_features(
    day: DayStatistics,
    model_name: str,
    features: Sequence[Feature],
    baseline: Baseline | None,
    recent_days: Sequence[DayStatistics],
    settings: CheckSettings,
    *,
    has_score_drift: bool = False,
) -> Iterator[CheckFinding]:
    """Yield at most one finding for each of the `features` of `model_name` on `day`.

    With `has_score_drift`, drift that `recent_days` had is reported too, as a possible cause.
    """
    ignored_names = {name.casefold() for name in settings.ignore}
    known_days = [] if has_score_drift else recent_days
    columns = {
        feature.name: MonitoredColumn(
            day["statistics"][model_name]["features"][feature.name],
            list_column_entries(recent_days, (model_name, feature.name)),
            baseline.features.get(feature.name) if baseline else None,
            baseline.daily_ranges.get(feature.name) if baseline else None,
            feature.levels,
            list_known_entries(known_days, (model_name, feature.name), settings.max_psi),
        )
        for feature in features
        if feature.name.casefold() not in ignored_names
    }
    if any(column.histogram.rows < MIN_VALUE_COUNT for column in columns.values()):
        return
    swaps = find_swaps(columns)
    # Half of an equal share is enough, so that a model with very many features has main ones.
    min_importance = min(_MIN_IMPORTANCE, 0.5 / max(1, len(features)))
    for name, column in columns.items():
        is_main = column.baseline is None or column.baseline.importance >= min_importance
        findings = [
            CheckFinding(
                check, f"{name!r} {text}", model_name, name, "block" if is_main else "warn"
            )
            for check, text in _test_feature(column, swaps.get(name), settings).items()
            if text and (is_main or check != "feature_drift")
        ]
        yield from apply_levels(findings, settings)[:1]


def _select_population(
    day: DayStatistics, named: NamedModel, recent_days: Sequence[DayStatistics]
) -> tuple[DayStatistics, list[DayStatistics]]:
    """Return `day`, and the `recent_days` with the same `where`, with the members' row counts."""
    predicate = named.model.population and named.model.population.predicate

    def get_predicate(item: DayStatistics) -> str | None:
        entry = item.get("models", {}).get(named.name)
        return entry.get("where") if entry else None

    def count_members(item: DayStatistics) -> DayStatistics:
        if not predicate:
            return item
        score = item["statistics"][named.name]["score"]
        return {**item, "rows": sum(score["counts"]) + score["missing"]}

    comparable_days = [item for item in recent_days if get_predicate(item) == predicate]
    return count_members(day), list(map(count_members, comparable_days))


def _check_population(
    day: DayStatistics,
    named: NamedModel,
    recent_days: Sequence[DayStatistics],
    settings: CheckSettings,
) -> Iterator[CheckFinding]:
    """A renamed or null value in a `where` column shrinks the population, and nothing else."""
    row_count = day["rows"]
    usual_count = _get_usual_row_count(day, recent_days)
    is_newly_empty = not row_count and all(item["rows"] for item in recent_days)
    if is_newly_empty or row_count < _compute_min_row_count(usual_count, recent_days, settings):
        usual_text = f", against {usual_count:,.0f} on recent days" if recent_days else ""
        yield CheckFinding(
            "row_count", f"`where` selects {row_count:,} rows{usual_text}", named.name
        )


def _test_feature(
    column: MonitoredColumn, swapped_name: str | None, settings: CheckSettings
) -> dict[str, str | None]:
    """Return the result of each check that applies to `column`, the most specific one first."""
    null_text = column.find_nulls()
    if null_text and column.histogram.is_empty:
        return {"empty_feature": null_text}
    if constant_text := column.find_constant():
        return {"empty_feature": null_text, "constant_feature": constant_text}
    shift_text = None
    if not null_text and not settings.allows_psi(column.entry["psi"]):
        swap_text = swapped_name and f"appears to be swapped with {swapped_name!r}"
        shift_text = swap_text or column.find_rescaling() or column.find_shift()
    return {
        "empty_feature": null_text,
        "feature_shift": shift_text,
        "feature_drift": column.find_drift(settings.max_psi),
    }


def _check_scores(
    day: DayStatistics,
    named: NamedModel,
    recent_days: Sequence[DayStatistics],
    settings: CheckSettings,
) -> Iterator[CheckFinding]:
    model = named.model
    score = MonitoredColumn(
        day["statistics"][named.name]["score"],
        list_column_entries(recent_days, (named.name, None)),
        named.baseline.score if named.baseline else None,
        levels=model.classes if model.n_classes else None,
        known_entries=list_known_entries(recent_days, (named.name, None), settings.max_psi),
    )
    histogram = score.histogram
    if histogram.missing:
        message = (
            f"the score is NaN in {histogram.missing:,} of {histogram.rows:,} rows. "
            + format_nan_score_error("The model").rstrip(".")
        )
        yield CheckFinding("nan_scores", message, named.name)
    if histogram.rows < MIN_VALUE_COUNT:
        return
    # One winning class can be ordinary, but one probability for many rows needs no reference day.
    is_unexplained = not (model.n_classes or (score.baseline and score.is_often_constant))
    is_constant = histogram.only is not None and histogram.rows >= _MIN_ROWS_TO_COMPARE
    if score.find_constant() or (is_constant and is_unexplained):
        yield CheckFinding("constant_scores", f"the score {score.describe_constant()}", named.name)
    elif text := score.find_drift(settings.max_psi):
        yield CheckFinding("score_drift", f"the score {text}", named.name)


def _check_repeated_input(day: DayStatistics, previous: DayStatistics) -> Iterator[CheckFinding]:
    if previous["date"] == day["date"] or not MIN_VALUE_COUNT <= day["rows"] == previous["rows"]:
        return
    summaries = _summarize_features(day)
    previous_summaries = _summarize_features(previous)
    names = summaries.keys() & previous_summaries.keys()
    if names and all(summaries[name] == previous_summaries[name] for name in names):
        message = (
            f"the input has the same {day['rows']:,} rows of feature values as that of "
            f"{previous['date']}, so it may be a stale copy"
        )
        yield CheckFinding("repeated_input", message)


def _summarize_features(day: DayStatistics) -> dict[str, object]:
    """Return values that change with a feature's data, and not with a model version's bins."""
    return {
        name: entry.get("magnitude") or (entry["missing"], max(entry["counts"][:-1], default=0))
        for statistics in day.get("statistics", {}).values()
        for name, entry in statistics["features"].items()
    }


def _compute_min_row_count(
    usual_count: float, recent_days: Sequence[DayStatistics], settings: CheckSettings
) -> float:
    """Return `min_row_ratio` times `usual_count`, less Poisson noise unless the ratio is explicit.

    A snapshot of the same keys has no such noise, so it is capped at that of `recent_days`.
    """
    if usual_count < _MIN_ROWS_TO_COMPARE:
        return 0
    limit = settings.min_row_ratio * usual_count
    if "min_row_ratio" in settings.model_fields_set:
        return limit
    noise = min(limit**0.5, pstdev(day["rows"] for day in recent_days))
    return limit - _COUNT_STANDARD_ERRORS * noise


def _get_usual_row_count(day: DayStatistics, recent_days: Sequence[DayStatistics]) -> float:
    """Return the lowest of three medians: every weekend may be small, and a released drop last."""
    weekday = date.fromisoformat(day["date"]).weekday()
    groups = (
        recent_days,
        [item for item in recent_days if date.fromisoformat(item["date"]).weekday() == weekday],
        list(dropwhile(lambda item: "released" not in item, recent_days)),
    )
    return min((median(item["rows"] for item in group) for group in groups if group), default=0)
