"""Joins published scores to their labels, and reduces the result to sums over bins of scores."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial

import numpy as np
import pyarrow as pa

from nightscore.dataset.batches import drop_unlabeled, read_weights
from nightscore.dataset.label_join import Labels
from nightscore.dataset.labels import encode_labels
from nightscore.errors import DataError, format_values
from nightscore.execution.base import Executor
from nightscore.metrics.binned import ScoreBins, Target, bin_scores
from nightscore.monitoring.queries import QueryInput, run_query
from nightscore.scoring.batch import get_proba_column
from nightscore.tables.keys import KeyNormalizer
from nightscore.tables.splits import RowSource, get_schema

# Spark underestimates the size of both sides, so the hint prevents a broadcast.
_JOIN_QUERY = """
    SELECT /*+ MERGE(s) */ {day} AS day, score, target, {weight} AS weight
    FROM {{scores}} AS s
    JOIN (
        SELECT {columns}, min(target) AS target, max(target) AS max_target, avg(weight) AS weight
        FROM {{labels}}
        GROUP BY {columns}
    ) AS l USING ({columns})
    WHERE target = max_target
"""


@dataclass(frozen=True)
class LabelJoin:
    """Joins the scores of `model` to the columns `label` and `weight`, on `key_names`."""

    model: str
    target: Target
    key_names: Sequence[str]
    label: str
    weight: str | None
    is_exact: bool  # whether the days are small enough for each distinct score to have its own bin
    derived_labels: Labels | None = None  # gives `label`, if the tables lack that column

    def compute_bins(
        self, executor: Executor, tables: Mapping[date, tuple[RowSource, RowSource]]
    ) -> dict[date, ScoreBins]:
        """Return the bins of each day, given its scores and its labels in `tables`.

        A key that has two different labels is dropped.
        """
        keys = KeyNormalizer.from_schemas(
            *(
                get_schema(executor, rows, self.key_names)
                for pair in tables.values()
                for rows in pair
            )
        )
        join_fields = [pa.field("day", pa.int32()), *keys.schema]
        scores = QueryInput(
            [(rows, partial(self._convert_scores, keys, day)) for day, (rows, _) in tables.items()],
            [*self.key_names, self._score_column],
            pa.schema([*join_fields, ("score", self._score_type)]),
        )
        label_columns = [None if self.derived_labels else self.label, self.weight]
        labels = QueryInput(
            [(rows, partial(self._convert_labels, keys, day)) for day, (_, rows) in tables.items()],
            list(dict.fromkeys([*self.key_names, *filter(None, label_columns)])),
            pa.schema([*join_fields, ("target", pa.float64()), ("weight", pa.float64())]),
        )
        # A constant day or weight stays out of the hash tables, which makes a large join faster.
        query = _JOIN_QUERY.format(
            day="day" if len(tables) > 1 else min(tables).toordinal(),
            weight="weight" if self.weight else "CAST(1 AS double)",
            columns=", ".join(["day", *keys.columns] if len(tables) > 1 else keys.columns),
        )
        inputs = {"scores": scores, "labels": labels}
        bins_by_day: dict[date, ScoreBins] = defaultdict(ScoreBins)
        for day, bins in run_query(executor, query, inputs, self._bin_batches):
            bins_by_day[day] += bins
        return dict(bins_by_day)

    @property
    def _score_column(self) -> str:
        return get_proba_column(self.model) if self.target.task == "multiclass" else self.model

    @property
    def _score_type(self) -> pa.DataType:
        return pa.list_(pa.float64()) if self.target.task == "multiclass" else pa.float64()

    def _convert_scores(
        self, keys: KeyNormalizer, day: date, batch: pa.RecordBatch
    ) -> pa.RecordBatch:
        if batch[self._score_column].null_count:  # rows outside the model's population
            batch = batch.filter(batch[self._score_column].is_valid())
        scores = batch[self._score_column].cast(self._score_type)
        return _add_join_columns(keys, day, pa.table(batch), score=scores)

    def _convert_labels(
        self, keys: KeyNormalizer, day: date, batch: pa.RecordBatch
    ) -> pa.RecordBatch:
        if self.derived_labels:
            batch = self.derived_labels.join(batch, day)
        table = drop_unlabeled(pa.table(batch), self.label)
        if not len(table):  # an all-null label column can have any type
            return _add_join_columns(keys, day, table, target=np.empty(0), weight=np.empty(0))
        targets = encode_labels(table, self.label, self.target.classes).astype(float)
        if self.target.classes and 2 * np.count_nonzero(targets < 0) > len(targets):
            values = format_values(table[self.label].unique().to_pylist(), 3)
            raise DataError(
                f"The label {self.label!r} contains {values}, but the classes are "
                f"{format_values(self.target.classes, 3)}. Correct the labels, or import the model "
                "with --classes."
            )
        weights = read_weights(table, self.weight)
        if weights is None:
            weights = np.ones(len(table))
        return _add_join_columns(keys, day, table, target=targets, weight=weights)

    def _bin_batches(self, batches: Iterator[pa.RecordBatch]) -> Iterator[tuple[date, ScoreBins]]:
        bins_by_ordinal: dict[int, ScoreBins] = defaultdict(ScoreBins)
        for batch in batches:
            ordinals = batch["day"].to_numpy()
            weights = batch["weight"].to_numpy()
            targets = batch["target"].to_numpy().astype(int if self.target.classes else float)
            if self.target.task == "multiclass":
                scores = batch["score"].flatten().to_numpy().reshape(len(batch), -1)
            else:
                scores = batch["score"].to_numpy()
            has_score = ~np.isnan(scores.reshape(len(batch), -1)[:, 0])
            for ordinal in batch["day"].unique().to_pylist():
                mask = has_score & (ordinals == ordinal)
                rows = slice(None) if mask.all() else mask
                bins_by_ordinal[ordinal] += bin_scores(
                    self.target, scores[rows], targets[rows], weights[rows], self.is_exact
                )
        return ((date.fromordinal(ordinal), bins) for ordinal, bins in bins_by_ordinal.items())


def _add_join_columns(
    keys: KeyNormalizer, day: date, table: pa.Table, **columns: object
) -> pa.RecordBatch:
    ordinals = np.full(len(table), day.toordinal(), np.int32)
    return pa.record_batch({"day": ordinals, **keys.read(table), **columns})
