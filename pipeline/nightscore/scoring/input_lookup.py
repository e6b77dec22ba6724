"""Finds the input rows that published scores were computed from."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nightscore.errors import DataError
from nightscore.execution.base import Executor
from nightscore.model.inputs import take_values
from nightscore.model.model import Model
from nightscore.scoring.audience import join_keys
from nightscore.tables.keys import KeyNormalizer
from nightscore.tables.source import concat_tables
from nightscore.tables.splits import RowSource, map_batches

_SCORE_TOLERANCE = 1e-9  # processors differ in the last digits of an exponential


def find_input_rows(
    executor: Executor,
    rows: RowSource,
    keys: KeyNormalizer,
    model: Model,
    audience: pa.Table,
    published_scores: np.ndarray,
    class_index: int | None,
) -> pa.Table:
    """Return `model`'s features for each row of `audience`, looked up in `rows` by `keys`.

    Raises unless the features reproduce `published_scores`, which for a multiclass model are the
    probabilities of `class_index`.
    """
    audience_keys = pa.table(keys.read(audience))
    columns = list(dict.fromkeys([*keys.is_integer, *model.input_names]))
    tables = map_batches(executor, rows, columns, partial(_filter_by_keys, keys, audience_keys))
    matches = concat_tables(list(tables), "input")
    best_matches = np.zeros(len(audience), np.int64)
    min_errors = np.full(len(audience), np.inf)
    if len(matches):
        scores = model.predict(matches)
        if class_index is not None:
            scores = scores[:, class_index]
        audience_indices, match_indices = join_keys(audience_keys, pa.table(keys.read(matches)))
        differences = scores[match_indices] - published_scores[audience_indices]
        errors = np.nan_to_num(np.abs(differences), nan=np.inf)
        # Assign in order of descending error, so that a duplicated key keeps its closest match.
        order = np.argsort(-errors, kind="stable")
        best_matches[audience_indices[order]] = match_indices[order]
        min_errors[audience_indices[order]] = errors[order]
    tolerances = _SCORE_TOLERANCE * np.maximum(1, np.abs(published_scores))
    if changed_count := np.count_nonzero(min_errors > tolerances):
        raise DataError(
            f"The input no longer gives the published score of {changed_count:,} of these rows. "
            "Score the day again, or omit --reasons."
        )
    return matches.select(model.feature_names).take(best_matches)


def _filter_by_keys(
    keys: KeyNormalizer, selected_keys: pa.Table, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.Table]:
    first_key = keys.columns[0]
    first_values = selected_keys[first_key].unique()
    for batch in batches:
        batch_keys = pa.table(keys.read(batch))
        is_candidate = pc.is_in(batch_keys[first_key], value_set=first_values)
        indices = pc.indices_nonzero(is_candidate).to_numpy()
        if len(indices) and len(keys.columns) > 1:
            _, matched_indices = join_keys(selected_keys, batch_keys.take(indices))
            indices = indices[np.unique(matched_indices)]
        if len(indices):
            columns = [take_values(column, indices) for column in batch.columns]
            yield pa.table(columns, batch.schema.names)
