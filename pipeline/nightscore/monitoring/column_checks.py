"""The rules that compare one column of a day with its reference days.

The reference days are the model's training days and the job's recent days. Each rule fires only
outside the range that those days span, and widens its limit by how much they vary.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from nightscore.model.baseline import ColumnBaseline, DailyRange
from nightscore.model.histograms import Histogram
from nightscore.tables.manifest import HistogramEntry

MIN_VALUE_COUNT = 20
PSI_LIMIT_FACTOR = 2  # an ordinary day sometimes exceeds the highest PSI of the reference days
_SHIFT_PSI_FACTOR = 10
_MIN_SHIFTED_FRACTION = 0.5
_MIN_NULL_FACTOR = 1.5
_MAX_NULL_EXPONENT = 2
_NULL_EXPONENT_DAY_COUNT = 28  # with this many reference days, the exponent is 1
_SCALE_FACTOR = 10
_SIGNIFICANCE_LEVEL = 1e-6
# Without a baseline, a few recent days are the only evidence of what is ordinary.
_MIN_DAYS_WITHOUT_BASELINE = 3
_MIN_VALUES_WITHOUT_BASELINE = 100
_MIN_FILL_WITHOUT_BASELINE = 0.8
_MIN_NULL_FACTOR_WITHOUT_BASELINE = 2


def parse_histogram(entry: HistogramEntry) -> Histogram:
    """Return the histogram in a manifest's `entry`."""
    return Histogram(list(entry["counts"]), entry["missing"], entry["unseen"], entry["only"])


def get_magnitude(entry: HistogramEntry) -> float | None:
    """Return the typical absolute value in `entry`, or None if it has too few nonzero values."""
    magnitude = entry.get("magnitude")
    return magnitude["mean"] if magnitude and magnitude["count"] >= MIN_VALUE_COUNT else None


@dataclass(frozen=True)
class MonitoredColumn:
    """A feature or a score: its `entry` for the checked day, and what that is compared with.

    Each `find_*` method returns the end of a sentence about the column, or None if it passes.
    """

    entry: HistogramEntry
    recent_entries: Sequence[HistogramEntry]
    baseline: ColumnBaseline | None = None
    training_range: DailyRange | None = None
    levels: Sequence[object] | None = None
    known_entries: Sequence[HistogramEntry] = ()  # recent days whose drift is not reported again

    @cached_property
    def histogram(self) -> Histogram:
        return parse_histogram(self.entry)

    @cached_property
    def has_reference_days(self) -> bool:
        """Whether single days are known. An undated baseline shows only all rows together."""
        if self.baseline:
            return self.baseline.days > 1 or bool(self.recent_entries)
        return len(self.recent_entries) >= _MIN_DAYS_WITHOUT_BASELINE

    @cached_property
    def is_often_constant(self) -> bool:
        """Whether a reference day had one value, as the weekday or the month has."""
        if self.baseline and self.baseline.is_constant_on_some_days:
            return True
        return any(entry["only"] is not None for entry in self.recent_entries)

    @cached_property
    def magnitude(self) -> float | None:
        """The day's typical absolute value, or None if it has too few nonzero values."""
        return get_magnitude(self.entry)

    @cached_property
    def magnitude_range(self) -> tuple[float, float] | None:
        """The lowest and the highest magnitude of the reference days."""
        magnitudes = list(filter(None, map(get_magnitude, self.recent_entries)))
        magnitudes += self.training_range.magnitudes if self.training_range else ()
        return (min(magnitudes), max(magnitudes)) if magnitudes else None

    def find_nulls(self) -> str | None:
        """Check whether far fewer rows have a usable value than on any reference day."""
        fills = [self._get_fill(parse_histogram(entry)) for entry in self.recent_entries]
        if self.baseline:
            fills.append(self._get_fill(self.baseline.histogram))
            fills += [0.0] if self.baseline.is_empty_on_some_days else []
            fills += self.training_range.fills if self.training_range else ()
        elif not fills or median(fills) < _MIN_FILL_WITHOUT_BASELINE:
            return None
        histogram = self.histogram
        fill = self._get_fill(histogram)
        lowest = min(fills)
        if not lowest:
            return None
        # The more days a range spans, the less an ordinary day falls outside it.
        day_count = len(self.recent_entries) + (self.baseline.days if self.baseline else 0)
        exponent = min(_MAX_NULL_EXPONENT, _NULL_EXPONENT_DAY_COUNT / day_count)
        min_factor = _MIN_NULL_FACTOR if self.baseline else _MIN_NULL_FACTOR_WITHOUT_BASELINE
        if fill > lowest / max(min_factor, (max(fills) / lowest) ** exponent):
            return None
        if _bound_binomial_tail(fill, lowest, histogram.rows) > _SIGNIFICANCE_LEVEL:
            return None
        state = "null or an unseen category" if histogram.unseen else "null"
        extent = "all" if histogram.is_empty else f"{histogram.absent:.1%} of"
        usual = (
            self.baseline.histogram if self.baseline else parse_histogram(self.recent_entries[-1])
        )
        period = "in training" if self.baseline else "on the last reference day"
        return (
            f"is {state} in {extent} {histogram.rows:,} rows, against {usual.absent:.1%} {period}"
        )

    def find_constant(self) -> str | None:
        """Check whether the column has one value, although it varied on every reference day."""
        value_count = sum(self.histogram.counts)
        if self.histogram.only is None or self.is_often_constant or not self.has_reference_days:
            return None
        # A few values among nulls can share one cause, as the flights of one gusty hour do.
        is_sparse = self.histogram.absent > 0.5 or self.baseline is None
        if is_sparse and value_count < _MIN_VALUES_WITHOUT_BASELINE:
            return None
        if self.baseline and self.baseline.commonest ** (value_count - 1) > _SIGNIFICANCE_LEVEL:
            return None
        return f"{self.describe_constant()}, and varied on earlier days"

    def find_rescaling(self) -> str | None:
        """Check whether the values are far larger or smaller than on any reference day."""
        if self.magnitude is None or self.magnitude_range is None:
            return None
        lowest, highest = self.magnitude_range
        # A calendar column, such as the day of the year, starts again from 1.
        is_calendar = self.histogram.only is not None and self.is_often_constant
        min_magnitude = 0 if is_calendar else lowest / _SCALE_FACTOR
        if min_magnitude <= self.magnitude <= highest * _SCALE_FACTOR:
            return None
        return (
            f"has changed scale: its typical absolute value is {self.magnitude:.3g}, against "
            f"{lowest:.3g} to {highest:.3g} on earlier days"
        )

    def find_shift(self) -> str | None:
        """Check whether most rows have moved to other bins, in a column whose days are alike."""
        # Without a recent day, this could be drift that has accumulated since training.
        if self.baseline is None or self.is_often_constant or not self.recent_entries:
            return None
        moved_fraction = abs(self.histogram.shares - self.baseline.histogram.shares).sum() / 2
        if moved_fraction < _MIN_SHIFTED_FRACTION:
            return None
        usual_psi = max([self.baseline.daily_psi, *self._recent_psis])
        return self._describe_psi("has shifted abruptly", _SHIFT_PSI_FACTOR * usual_psi)

    def find_drift(self, max_psi: float) -> str | None:
        """Check whether the PSI against the baseline is over `max_psi`, and unusual for a day."""
        if self.baseline is None:
            return None
        usual_psi = self.baseline.daily_psi
        # The PSI of a column that changes from day to day, such as the weather, is always high.
        is_calendar = self.baseline.days == 1 and self.is_often_constant
        if self.baseline.daily_psi > max_psi or is_calendar:
            usual_psi = max([usual_psi, *self._recent_psis])
        limit = max(max_psi, PSI_LIMIT_FACTOR * usual_psi)
        known_psis = [
            psi
            for entry in self.known_entries
            if (psi := entry["psi"] or 0.0) > limit + self._get_psi_noise(parse_histogram(entry))
        ]
        limit = max(limit, PSI_LIMIT_FACTOR * max(known_psis, default=0.0))
        return self._describe_psi("has drifted", limit)

    def describe_constant(self) -> str:
        """Return the end of a sentence that states the column's one value."""
        only = self.histogram.only or 0
        value = f"{only:g}" if self.levels is None else repr(self.levels[int(only)])
        return f"is {value} in all {sum(self.histogram.counts):,} rows that have a value"

    @property
    def _recent_psis(self) -> list[float]:
        return [entry["psi"] or 0.0 for entry in self.recent_entries]

    def _get_fill(self, histogram: Histogram) -> float:
        """Return the fraction of rows with a usable value."""
        has_known_levels = not (self.baseline and self.baseline.histogram.unseen)
        if self.is_often_constant and has_known_levels and histogram.unseen == histogram.rows:
            return 1.0  # a calendar column, such as the month, has reached a new level
        return 1 - histogram.absent

    def _get_psi_noise(self, histogram: Histogram) -> float:
        """For equal distributions, the PSI is about (1/n + 1/m) times a chi-square on the bins."""
        assert self.baseline
        return 3 * len(histogram.shares) * (1 / histogram.rows + 1 / self.baseline.histogram.rows)

    def _describe_psi(self, predicate: str, max_psi: float) -> str | None:
        assert self.baseline
        actual = self.histogram
        expected = self.baseline.histogram
        limit = max_psi + self._get_psi_noise(actual)
        psi = actual.psi(expected)
        if psi <= limit:
            return None
        index = int(abs(actual.shares - expected.shares).argmax())
        bin_name = [*self.baseline.names, "null", "unseen"][index]
        return (
            f"{predicate}: PSI {psi:.2f}, over {limit:.2f}; {bin_name!r} has "
            f"{actual.shares[index]:.0%} of rows, against {expected.shares[index]:.0%} in training"
        )


def _bound_binomial_tail(fraction: float, probability: float, row_count: int) -> float:
    """Return Chernoff's bound on the chance of at most `fraction` successes in `row_count` rows."""
    probability = min(probability, 1 - 1 / (row_count + 1))
    divergence = (1 - fraction) * math.log((1 - fraction) / (1 - probability))
    if fraction:
        divergence += fraction * math.log(fraction / probability)
    return math.exp(-row_count * divergence)
