"""The report's time series charts, as self-contained SVG images."""

import base64
import io
from collections.abc import Mapping, Sequence
from datetime import date, timedelta

import matplotlib
import numpy as np
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

type TimeSeries = Mapping[date, float]

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "nightscore",
    "font.family": "sans-serif",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3ad",
    "xtick.color": "#57606a",
    "ytick.color": "#57606a",
}
_VALUE_COLOR = "#1f6feb"
_EXPECTED_COLOR = "#6e7781"
_EVENT_COLOR = "#8250df"
_FAILURE_COLOR = "#cf222e"
_MAX_FULL_HEIGHT_EVENTS = 8
_MAX_UNSMOOTHED_POINTS = 45
_SMOOTHING_DAY_COUNT = 7


def draw_time_series(
    values: TimeSeries,
    *,
    expected: TimeSeries | None = None,
    events: Sequence[tuple[date, str]] = (),
    failures: TimeSeries | None = None,
    from_zero: bool = False,
) -> str:
    """Return a chart of `values` as a data URI.

    `expected` is drawn as a dashed line, `events` as labeled vertical lines, and `failures` as
    crosses. With `from_zero`, the y axis starts at 0.
    """
    failures = failures or {}
    first_day = min([*values, *failures])
    last_day = max([*values, *failures])
    days = [first_day + timedelta(offset) for offset in range((last_day - first_day).days + 1)]
    x = dates.date2num(days)
    y = np.array([values.get(day, np.nan) for day in days])
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((4.8, 2.3))
        # The margins are fixed, because Matplotlib's automatic layout draws the chart twice.
        axes = figure.add_axes((0.12, 0.13, 0.84, 0.78))
        if len(values) <= _MAX_UNSMOOTHED_POINTS:
            axes.plot(x, y, ".-", color=_VALUE_COLOR)
        else:
            axes.plot(x, y, ".", color=_VALUE_COLOR, alpha=0.3, markersize=3)
            axes.plot(x, _compute_moving_average(y), color=_VALUE_COLOR)
        if expected:
            expected_y = [expected.get(day, np.nan) for day in days]
            axes.plot(x, expected_y, "--", color=_EXPECTED_COLOR, drawstyle="steps-post")
        if failures:
            failure_x = dates.date2num(list(failures))
            axes.plot(failure_x, list(failures.values()), "x", color=_FAILURE_COLOR)
        visible_events = [(day, label) for day, label in events if first_day <= day <= last_day]
        _draw_events(axes, visible_events, len(days))
        if from_zero:
            axes.set_ylim(0, 1.1 * max([*values.values(), *failures.values()]) or 1)
        _format_axes(axes, days)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator"]))
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _draw_events(axes: Axes, events: Sequence[tuple[date, str]], day_count: int) -> None:
    transform = axes.get_xaxis_transform()
    positions = dates.date2num([day for day, _ in events])
    bottom = 0 if len(events) <= _MAX_FULL_HEIGHT_EVENTS else 0.92  # many lines would hide the data
    axes.vlines(
        positions, bottom, 1, transform=transform, color=_EVENT_COLOR, linewidth=0.8, alpha=0.6
    )
    min_label_distance = day_count / (2 * _MAX_FULL_HEIGHT_EVENTS)
    last_label_position = -np.inf
    for position, (_, label) in zip(positions, events, strict=True):
        if position - last_label_position >= min_label_distance:
            axes.text(position, 1.02, label, transform=transform, color=_EVENT_COLOR, ha="center")
            last_label_position = position


def _format_axes(axes: Axes, days: Sequence[date]) -> None:
    x = dates.date2num(days)
    margin = max(0.5, 0.02 * len(days))
    axes.set_xlim(x[0] - margin, x[-1] + margin)
    if axes.get_ylim()[1] >= 1e4:
        axes.yaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(4))
    indices = np.unique(np.linspace(0, len(days) - 1, 5).round().astype(int))
    axes.set_xticks(x[indices], [f"{days[index].day} {days[index]:%b}" for index in indices])


def _compute_moving_average(values: np.ndarray) -> np.ndarray:
    window = np.ones(_SMOOTHING_DAY_COUNT)
    is_present = ~np.isnan(values)
    totals = np.convolve(np.nan_to_num(values), window, "same")
    counts = np.convolve(is_present, window, "same")
    return np.where(is_present, totals / np.maximum(counts, 1), np.nan)
