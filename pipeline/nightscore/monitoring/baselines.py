"""Builds a model's baseline from rows like those that it was trained on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from nightscore.dataset.batches import LabeledBatch
from nightscore.dataset.labels import encode_labels
from nightscore.metrics.definitions import compute_metrics
from nightscore.model.baseline import Baseline, ColumnBaseline, DailyRange
from nightscore.model.features import Feature
from nightscore.model.histograms import Bins, Histogram, HistogramAccumulator, get_histogram_values
from nightscore.model.model import Model
from nightscore.model.scorer import Scorer
from nightscore.scoring.attribution import TRAINING_SAMPLE_ROWS, compute_training_means
from nightscore.scoring.ordered_pairs import MAX_ORDERED_FEATURES, find_ordered_pairs
from nightscore.scoring.sketches import MagnitudeAccumulator

_MAX_SAMPLE_ROWS = 100_000
_MAX_SAMPLE_VALUES = 20_000_000
_MIN_ROWS_PER_DAY = 20
_MIN_HOLDOUT_ROWS = 500
_MIN_DAYS_TO_DROP_OUTLIER = 20
_QUANTILE_COUNT = 10
_MAX_NAMED_LEVELS = 15


@dataclass(frozen=True)
class _EncodedColumn:
    values: np.ndarray  # numbers or level codes, with NaN for null and unseen values
    unseen_mask: np.ndarray
    levels: Sequence[object] | None

    def compute_histogram(self, bins: Bins, row_indices: np.ndarray) -> Histogram:
        accumulator = HistogramAccumulator(
            None if self.levels is None else len(self.levels), [bins]
        )
        accumulator.count(self.values[row_indices], int(self.unseen_mask[row_indices].sum()))
        return accumulator.histogram(bins)


def get_baseline_sample_size(model: Model) -> int:
    """Return the maximum number of rows that the baseline of `model` is built from."""
    return min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // len(model.features))


def build_baseline(
    model: Model,
    table: pa.Table,
    days: np.ndarray | None = None,
    holdout_mask: np.ndarray | None = None,
    importances: np.ndarray | None = None,
) -> Baseline:
    """Return the distributions of the features and the score of `model` in a sample of `table`.

    `days` has each row's date. Scores come from the rows in `holdout_mask` if there are enough,
    because a model is overconfident on its training rows. `importances` has a weight for each
    feature, and defaults to equal weights for the features that the model uses.
    """
    sample_size = min(len(table), get_baseline_sample_size(model))
    indices = np.sort(np.random.default_rng(0).choice(len(table), sample_size, replace=False))
    sample = _take_rows(table.select(model.feature_names), indices)
    days = np.zeros(sample_size) if days is None else days[indices]
    weights = model.get_used_features() if importances is None else importances
    rows_by_day = _group_rows_by_day(days, np.arange(sample_size))
    features = {}
    daily_ranges = {}
    column_importances: Counter[Feature] = Counter()
    for feature, importance in zip(model.features, weights / (weights.sum() or 1), strict=True):
        column_importances[replace(feature, steps=())] += importance  # as for a vector's entries
    for feature, importance in column_importances.items():
        column = _encode_column(feature, sample[feature.name])
        features[feature.name] = _build_column_baseline(column, rows_by_day, float(importance))
        daily_ranges[feature.name] = _compute_daily_range(feature, column, rows_by_day)
    if holdout_mask is not None and holdout_mask[indices].sum() >= _MIN_HOLDOUT_ROWS:
        rows_by_day = _group_rows_by_day(days, np.flatnonzero(holdout_mask[indices]))
    scores = _EncodedColumn(
        get_histogram_values(Scorer([model]).predict(sample)[0]),
        np.zeros(sample_size, bool),
        model.classes if model.n_classes else None,
    )
    score = _build_column_baseline(scores, rows_by_day, 1.0)
    subsample_rows = np.random.default_rng(0).permutation(sample_size)[:TRAINING_SAMPLE_ROWS]
    subsample = _take_rows(sample, subsample_rows)
    means = compute_training_means(model, subsample)
    # A feature with `steps` is not listed: a scan does not sample its column's own values.
    features_without_steps = {feature for feature in model.features if not feature.steps}
    numeric_features = [
        feature
        for feature, _ in column_importances.most_common()
        if feature.is_number and feature in features_without_steps
    ]
    numeric_columns = {
        feature.name: _encode_column(feature, subsample[feature.name]).values
        for feature in numeric_features[:MAX_ORDERED_FEATURES]
    }
    return Baseline(features, score, daily_ranges, means, find_ordered_pairs(numeric_columns))


def format_bin_ranges(edges: Sequence[float]) -> list[str]:
    """Return a name for each of the bins that `edges` delimit."""
    texts = [f"{edge:.7g}" for edge in edges]
    if not texts:
        return ["any value"]
    ranges = [f"{low} to {high}" for low, high in pairwise(texts)]
    return [f"under {texts[0]}", *ranges, f"from {texts[-1]}"]


def compute_daily_metrics(
    model: Model, data: LabeledBatch, holdout_mask: np.ndarray, label: str
) -> dict[str, float]:
    """Return the mean AUC of `model` within single days of the rows of `data` in `holdout_mask`.

    A scored day's AUC is compared with this. The AUC over several days can be much higher,
    because it also rewards ranking whole days by their rate of the positive `label`.
    """
    if model.task != "binary" or data.days is None:
        return {}
    aucs = []
    row_counts = []
    for day in np.unique(data.days[holdout_mask]):
        rows = data.filter(holdout_mask & (data.days == day))
        targets = encode_labels(rows.table, label, model.classes)
        metrics = compute_metrics("binary", model.predict(rows.table), targets, rows.weights)
        if "auc" in metrics:
            aucs.append(metrics["auc"])
            row_counts.append(len(rows))
    return {"daily_auc": float(np.average(aucs, weights=row_counts))} if aucs else {}


def _take_rows(table: pa.Table, indices: np.ndarray) -> pa.Table:
    # Table.take would first concatenate all the chunks of each column.
    mask = np.zeros(len(table), bool)
    mask[indices] = True
    return table.filter(mask)


def _group_rows_by_day(days: np.ndarray, indices: np.ndarray) -> list[np.ndarray]:
    return [indices[days[indices] == day] for day in np.unique(days[indices])]


def _encode_column(feature: Feature, column: pa.ChunkedArray) -> _EncodedColumn:
    unseen_mask = np.zeros(len(column), bool)
    if feature.size:
        return _EncodedColumn(feature.read_vectors(column)[0].lengths, unseen_mask, None)
    values = np.empty(len(column), np.float32)
    if feature.encode(column, values):
        unseen_mask = np.isnan(values) & ~column.is_null(nan_is_null=True).to_numpy()
    return _EncodedColumn(values, unseen_mask, feature.levels)


def _build_column_baseline(
    column: _EncodedColumn, rows_by_day: list[np.ndarray], importance: float
) -> ColumnBaseline:
    row_indices = np.concatenate(rows_by_day)
    with np.errstate(over="ignore"):
        values = column.values[row_indices].astype(np.float32)
    distinct_values, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if column.levels is None:
        bins = Bins(edges=_choose_edges(distinct_values, counts))
        bin_names = format_bin_ranges(bins.edges)
    else:
        frequent_codes = distinct_values[np.argsort(-counts, kind="stable")][:_MAX_NAMED_LEVELS]
        bins = Bins(codes=tuple(int(code) for code in frequent_codes))
        bin_names = [*(str(column.levels[code]) for code in bins.codes), "other levels"]
    histogram = column.compute_histogram(bins, row_indices)
    daily_histograms = [
        column.compute_histogram(bins, rows)
        for rows in rows_by_day
        if len(rows) >= _MIN_ROWS_PER_DAY
    ] or [histogram]
    mode_fraction = float(counts.max(initial=1) / (counts.sum() or 1))
    outlier_count = _count_outlier_days(len(daily_histograms))

    def is_recurring(occurrences: list[bool], probabilities: list[float]) -> bool:
        """Return whether a state occurs on more days than sampling explains, or on most days."""
        count = sum(occurrences)
        return count > outlier_count + 3 * sum(probabilities) or 2 * count > len(occurrences)

    return ColumnBaseline(
        bins,
        bin_names,
        histogram,
        mode_fraction,
        importance,
        daily_psi=sorted(day.psi(histogram) for day in daily_histograms)[-1 - outlier_count],
        days=len(daily_histograms),
        is_empty_on_some_days=is_recurring(
            [day.is_empty for day in daily_histograms],
            [histogram.absent**day.rows for day in daily_histograms],
        ),
        is_constant_on_some_days=is_recurring(
            [day.only is not None for day in daily_histograms],
            [
                mode_fraction ** (sum(day.counts) - 1)
                for day in daily_histograms
                if not day.is_empty
            ],
        ),
    )


def _compute_daily_range(
    feature: Feature, column: _EncodedColumn, rows_by_day: list[np.ndarray]
) -> DailyRange:
    fills = []
    magnitudes = []
    for rows in rows_by_day:
        if len(rows) < _MIN_ROWS_PER_DAY:
            continue
        values = column.values[rows]
        fills.append(float(np.mean(~np.isnan(values))))
        if feature.is_number:
            accumulator = MagnitudeAccumulator()
            accumulator.update(values)
            entry = accumulator.to_entry()
            if entry["count"] >= _MIN_ROWS_PER_DAY:
                magnitudes.append(entry["mean"])
    return DailyRange(_get_trimmed_range(fills), _get_trimmed_range(magnitudes))


def _get_trimmed_range(daily_values: list[float]) -> list[float]:
    if not daily_values:
        return []
    outlier_count = _count_outlier_days(len(daily_values))
    ordered = sorted(daily_values)
    return [ordered[outlier_count], ordered[-1 - outlier_count]]


def _count_outlier_days(day_count: int) -> int:
    """One extreme day among many may be a released fault, and must not widen a limit."""
    return int(day_count >= _MIN_DAYS_TO_DROP_OUTLIER)


def _choose_edges(values: np.ndarray, counts: np.ndarray) -> tuple[float, ...]:
    """Return edges near the deciles of the sorted distinct `values`, which occur `counts` times.

    A value that fills a decile gets its own bin. The other edges are rounded, which makes them
    readable and lets the models of one scan share most of them.
    """
    exact_indices = set(range(1, len(values)))
    rounded_edges = set()
    if len(values) > _QUANTILE_COUNT:
        rows_per_bin = counts.sum() / _QUANTILE_COUNT
        frequent_indices = np.flatnonzero(counts >= rows_per_bin)
        exact_indices = {*frequent_indices, *(frequent_indices + 1)} - {0, len(values)}
        ranks = rows_per_bin * np.arange(1, _QUANTILE_COUNT)
        quantile_indices = np.unique(np.searchsorted(counts.cumsum(), ranks, "right"))
        widths = np.diff(values[[0, *quantile_indices, -1]].astype(float))
        min_widths = np.minimum(widths[:-1], widths[1:])
        rounded_edges = {
            round(float(values[index]), -int(np.floor(np.log10(width))))
            for index, width in zip(quantile_indices, min_widths, strict=True)
            if width and index not in exact_indices
        }
    edges = np.unique(np.array([*rounded_edges, *values[list(exact_indices)]], np.float32))
    return tuple(float(str(edge)) + 0.0 for edge in edges)  # adding 0.0 turns -0.0 into 0.0
