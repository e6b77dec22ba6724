"""Finds pairs of numeric features whose values have been exchanged.

A feature's profile has statistics that do not depend on its bins, so any two are comparable. A swap
negates the difference of two profiles. That difference also cancels the variation that the two
features share from day to day, so it exposes a swap of features whose own ranges overlap. If the
two features had one order in every training row, the reversal of that order is evidence enough.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from nightscore.monitoring.column_checks import MonitoredColumn, get_magnitude, parse_histogram
from nightscore.tables.manifest import HistogramEntry

# Under the model, the chance of a likelihood ratio over `pair_count / p` in any pair is at most p.
_SIGNIFICANCE_LEVEL = 1e-3
_MAX_STANDARD_ERRORS = 6
_SUM_STANDARD_ERRORS = 3
_DISPERSION_QUANTILE = 0.75
_MAX_CANDIDATES = 64  # the most unusual features; this bounds the cost for a wide table
_MIN_VARIANCE = 1e-4
_PRIOR_DAY_COUNT = 2  # the weight of the sampling variance, against the variance between days


class _Forecast(NamedTuple):
    """Student's t distribution of each statistic on the next day."""

    mean: np.ndarray
    variance: np.ndarray
    degrees_of_freedom: np.ndarray

    @classmethod
    def from_days(cls, days: np.ndarray, prior_variance: np.ndarray) -> Self:
        """`days` has one row for each reference day, with NaN for an unknown statistic."""
        day_count = np.isfinite(days).sum(axis=0)
        mean = np.nansum(days, axis=0) / day_count
        degrees_of_freedom = day_count - 1 + _PRIOR_DAY_COUNT
        squares = np.nansum((days - mean) ** 2, axis=0) + _PRIOR_DAY_COUNT * prior_variance
        return cls(mean, squares / degrees_of_freedom * (1 + 1 / day_count), degrees_of_freedom)

    def standardize(self, values: np.ndarray) -> np.ndarray:
        """Return the distances of `values` in standard errors, and 0 for an unknown statistic."""
        return np.nan_to_num(abs(values - self.mean) / np.sqrt(self.variance))

    def compute_log_density(self, values: np.ndarray) -> np.ndarray:
        """Return the log density of `values`, up to a constant."""
        squares = self.standardize(values) ** 2
        return -(self.degrees_of_freedom + 1) / 2 * np.log1p(squares / self.degrees_of_freedom)


@np.errstate(divide="ignore", invalid="ignore")  # a statistic can be unknown on every day
def find_swaps(columns: Mapping[str, MonitoredColumn]) -> dict[str, str]:
    """Return the partner of each of `columns` that appears to be swapped, by name."""
    names = [
        name
        for name, column in columns.items()
        if column.magnitude and column.magnitude_range and not column.is_often_constant
    ]
    if len(names) < 2:
        return {}
    current, days, variances = _stack_profiles([columns[name] for name in names])
    deviations = _Forecast.from_days(days, variances).standardize(current)
    candidates = np.argsort(-deviations.max(axis=1), kind="stable")[:_MAX_CANDIDATES]
    forecast = _Forecast.from_days(days[:, candidates], variances[candidates])
    fits_other = forecast.standardize(current[candidates, None]).max(axis=2) < _MAX_STANDARD_ERRORS
    pairs = candidates[np.argwhere(np.triu(fits_other & fits_other.T, 1))]
    dispersion = _estimate_dispersion(deviations)
    log_ratios = _compute_log_ratios(current[pairs], days[:, pairs], variances[pairs], dispersion)
    is_swapped = log_ratios > math.log(math.comb(len(names), 2) / _SIGNIFICANCE_LEVEL)
    reversals = {(name, other) for name in names for other in _list_reversals(columns[name])}
    for index, (first, second) in enumerate(pairs):
        pair = (names[first], names[second])
        is_swapped[index] |= pair in reversals or pair[::-1] in reversals
    partners = {}
    for first, second in pairs[is_swapped][np.argsort(log_ratios[is_swapped])]:
        partners[names[first]] = names[second]
        partners[names[second]] = names[first]
    return partners


def _estimate_dispersion(deviations: np.ndarray) -> np.ndarray | float:
    """Return the factor on each statistic's variance, given every feature's `deviations`.

    On a day that moves many features, such as a holiday, two can reach each other's values by
    chance. A swap moves only two, so the two largest deviations do not count.
    """
    others = np.sort(deviations, axis=0)[:-2]
    if not len(others):
        return 1.0
    return np.maximum(1, np.quantile(others, _DISPERSION_QUANTILE, axis=0)) ** 2


def _list_reversals(column: MonitoredColumn) -> list[str]:
    """Return the features that `column` has begun to exceed, against their order in training."""
    previous_names = column.recent_entries[-1].get("exceeds", ()) if column.recent_entries else ()
    return [name for name in column.entry.get("exceeds", ()) if name not in previous_names]


def _compute_log_ratios(
    current: np.ndarray, days: np.ndarray, variances: np.ndarray, dispersion: np.ndarray | float
) -> np.ndarray:
    """Return each pair's log likelihood ratio of "swapped" to "unchanged".

    `current` and `variances` are (pairs, 2, statistics), and `days` has that for each day.
    `dispersion` is from `_estimate_dispersion`.
    """
    difference = current[:, 0] - current[:, 1]
    daily_differences = days[:, :, 0] - days[:, :, 1]
    forecast = _Forecast.from_days(daily_differences, variances.sum(axis=1))
    forecast = forecast._replace(variance=forecast.variance * dispersion)
    ratios = forecast.compute_log_density(-difference) - forecast.compute_log_density(difference)
    # An order that a reference day had, perhaps after a release, is no evidence of a swap.
    is_new_order = ~(daily_differences * difference > 0).any(axis=0)
    # Nor is one feature that passes the other, which changes their sum as much as their difference.
    sum_forecast = _Forecast.from_days(days.sum(axis=2), variances.sum(axis=1))
    sum_noise = _SUM_STANDARD_ERRORS * np.sqrt(sum_forecast.variance)
    max_sum_change = np.maximum(abs(difference - forecast.mean) / 2, sum_noise)
    is_mutual = abs(current.sum(axis=1) - sum_forecast.mean) < max_sum_change
    return np.where(is_new_order & is_mutual, ratios, np.minimum(ratios, 0)).sum(axis=1)


def _stack_profiles(columns: list[MonitoredColumn]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the profiles of `columns`, those of each reference day, and their sampling variances.

    The profiles and the variances are (columns, statistics).
    """
    current = np.array([_compute_profile(column.entry) for column in columns])
    variances = np.array([_estimate_variances(column) for column in columns]) + _MIN_VARIANCE
    day_count = max(1, *(len(column.recent_entries) for column in columns))
    days = np.full((day_count, *current.shape), np.nan)
    for index, column in enumerate(columns):
        for day_index, entry in enumerate(reversed(column.recent_entries)):
            days[day_index, index] = _compute_profile(entry)
        if np.isnan(days[:, index, 0]).all() and column.magnitude_range:  # of the training days
            lowest, highest = np.log(column.magnitude_range)
            days[0, index, 0] = (lowest + highest) / 2
            variances[index, 0] += ((highest - lowest) / 2) ** 2
    return current, days, variances


def _compute_profile(entry: HistogramEntry) -> list[Any]:
    """Return the log magnitude, the fraction of nonzero values, and the precision.

    The fraction is transformed so that its sampling variance depends only on the row count.
    """
    magnitude = get_magnitude(entry)
    if magnitude is None:
        return [math.nan] * 3
    nonzero_fraction = entry["magnitude"]["count"] / parse_histogram(entry).rows
    precision = entry["magnitude"].get("precision", math.nan)
    return [math.log(magnitude), math.asin(math.sqrt(nonzero_fraction)), precision]


def _estimate_variances(column: MonitoredColumn) -> list[float]:
    """Return a profile's sampling variances. Log values and precisions are assumed to vary by 1."""
    return [1 / column.entry["magnitude"]["count"], 0.25 / column.histogram.rows, 1.0]
