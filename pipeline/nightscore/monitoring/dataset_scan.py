"""Collects the statistics of each day of a labeled dataset, as a scan does for a job's input."""

from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from datetime import date
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nightscore.dataset.labeled import MAX_BATCH_ROWS, LabeledDataset
from nightscore.dataset.schema import unify_types
from nightscore.errors import DataError
from nightscore.execution.base import Executor
from nightscore.execution.local import LocalExecutor
from nightscore.model.baseline import Baseline
from nightscore.model.features import Feature
from nightscore.model.population import Population
from nightscore.monitoring.recent_days import DayStatistics
from nightscore.scoring.sketches import KeySample
from nightscore.scoring.statistics import FeatureStatistics
from nightscore.tables.formats.dated import DAY_COLUMN
from nightscore.tables.manifest import HistogramEntry
from nightscore.tables.readers import get_column_types
from nightscore.tables.source import FileSplit, Reader
from nightscore.tables.splits import iter_split_batches, plan_splits

_MAX_LOCAL_BYTES = 1 << 30  # local threads read this much sooner than a Spark job starts
_MAX_BATCH_VALUES = 1 << 24
_NO_SCORES = HistogramEntry(counts=[], missing=0, unseen=0, only=None, psi=None)


class _DayAccumulator:
    """A category with no levels stands for one whose vocabulary is unknown: only nulls count."""

    def __init__(
        self,
        features: Sequence[Feature],
        baseline: Baseline | None,
        keys: Sequence[str],
        population: Population | None,
    ) -> None:
        names = [*keys, *(feature.name for feature in features)]
        self.columns = list(dict.fromkeys([*names, *(population.columns if population else ())]))
        self._population = population
        self._keys = keys
        self._row_count = 0
        self._key_sample = KeySample()
        self._baselines = baseline.features if baseline else {}
        self._features = {
            feature: FeatureStatistics(feature, [self._baselines.get(feature.name)])
            for feature in features
        }

    def update(self, batch: pa.RecordBatch) -> None:
        self._row_count += len(batch)
        if self._keys:
            self._key_sample.update([batch[key] for key in self._keys])
        if self._population:
            batch = batch.filter(self._population.compute_mask(batch))
        values = np.full(len(batch), np.nan, np.float32)
        for feature, statistics in self._features.items():
            column = batch[feature.name]
            if feature.levels == ():
                statistics.update(np.full_like(values, np.nan), len(column) - column.null_count)
            else:
                statistics.update(values, feature.encode(column, values))

    def merge(self, other: _DayAccumulator) -> None:
        self._row_count += other._row_count
        self._key_sample.merge(other._key_sample)
        for feature, statistics in self._features.items():
            statistics.merge(other._features[feature])

    def to_statistics(self, day: date, model_name: str) -> DayStatistics:
        entries: dict[str, HistogramEntry] = {}
        for feature, statistics in self._features.items():
            entry = statistics.to_entry(self._baselines.get(feature.name))
            if feature.levels == ():
                entry["counts"] = [entry["unseen"]]
                entry["unseen"] = 0
            entries[feature.name] = entry
        return {
            "date": str(day),
            "rows": self._row_count,
            "key_sample": self._key_sample.to_entry(),
            "statistics": {model_name: {"score": _NO_SCORES, "features": entries}},
        }


def scan_days(
    executor: Executor,
    dataset: LabeledDataset,
    model_name: str,
    features: Sequence[Feature],
    baseline: Baseline | None,
    keys: Sequence[str],
) -> dict[date, DayStatistics]:
    """Return the statistics of `keys` and `features`, on `baseline`'s bins, for each day.

    They are filed under `model_name`. A large `dataset` is read on `executor`. A day that cannot
    be read as `features` is omitted: training reports that error, or learns the new type.
    """
    empty = _DayAccumulator(features, baseline, keys, dataset.population)
    tables = dataset.tables.with_column_types(get_column_types(features, keys))
    sources = unify_types(tables.merge_days(), empty.columns)
    if sum(source.listing.size for source in sources.values()) <= _MAX_LOCAL_BYTES:
        executor = LocalExecutor()
    core_count = max(1, executor.parallelism // len(sources))
    tasks = [
        (day, source.reader, splits)
        for day, source in sources.items()
        for splits in plan_splits(source, core_count)
    ]
    totals: dict[date, _DayAccumulator] = {}
    unreadable_days = set()
    results = executor.run_tasks(partial(_scan_splits, empty), tasks)
    for (source_day, _, _), accumulators in zip(tasks, results, strict=True):
        if accumulators is None:
            unreadable_days.add(source_day)
        for day, accumulator in (accumulators or {}).items():
            if totals.setdefault(day, accumulator) is not accumulator:
                totals[day].merge(accumulator)
    return {
        day: total.to_statistics(day, model_name)
        for day, total in sorted(totals.items())
        if not unreadable_days & {day, None}
    }


def _scan_splits(
    empty: _DayAccumulator, task: tuple[date | None, Reader, list[FileSplit]]
) -> dict[date, _DayAccumulator] | None:
    """Return None if the splits are unreadable. Without a day, each row has one in `DAY_COLUMN`."""
    day, reader, splits = task
    accumulators: dict[date, _DayAccumulator] = defaultdict(partial(deepcopy, empty))
    columns = empty.columns if day else [*empty.columns, DAY_COLUMN]
    batch_rows = min(MAX_BATCH_ROWS, max(1, _MAX_BATCH_VALUES // len(columns)))
    try:
        for batch in iter_split_batches(reader, splits, columns, batch_rows):
            if day:
                accumulators[day].update(batch)
                continue
            row_days = batch[DAY_COLUMN]
            for row_day in row_days.unique():
                accumulators[row_day.as_py()].update(batch.filter(pc.equal(row_days, row_day)))
    except DataError:
        return None
    return dict(accumulators)
