"""Uniform row samples in bounded memory: each row gets a random priority, and the lowest stay."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from nightscore.tables.source import Source, concat_tables

MAX_SAMPLE_ROWS = 1_000_000
_MAX_SAMPLE_BYTES = 500e6
_COMPACTION_FACTOR = 1.5


def sample_rows(source: Source, columns: Sequence[str], max_rows: int) -> pa.Table:
    """Return `columns` for a uniform sample of up to `max_rows` rows of `source`."""
    return sample_tables(map(pa.table, source.iter_batches(columns)), max_rows, source.name)


def sample_tables(tables: Iterable[pa.Table], max_rows: int, name: str, seed: int = 0) -> pa.Table:
    """Return up to `max_rows` rows and 500 MB of `tables`, in their original order.

    An empty result has no columns.
    `name` identifies the tables in error messages, and `seed` determines the sample.
    """
    rng = np.random.default_rng(seed)
    candidates: list[pa.Table] = []
    priorities = np.empty(0)
    max_priority = 1.0
    for table in tables:
        table_priorities = rng.random(len(table))
        mask = table_priorities < max_priority
        if mask.any():
            max_rows = min(max_rows, int(_MAX_SAMPLE_BYTES * len(table) / max(1, table.nbytes)))
            candidates.append(table.filter(mask))
            priorities = np.concatenate([priorities, table_priorities[mask]])
        if len(priorities) > _COMPACTION_FACTOR * max_rows:
            mask = select_lowest(priorities, max_rows)
            candidates = [concat_tables(candidates, name).filter(mask)]
            priorities = priorities[mask]
            max_priority = priorities.max()
    table = concat_tables(candidates, name)
    return table.filter(select_lowest(priorities, max_rows)) if candidates else table


def select_lowest(priorities: np.ndarray, count: int) -> np.ndarray:
    """Return a mask of the `count` lowest `priorities`."""
    if len(priorities) <= count:
        return np.ones(len(priorities), bool)
    mask = np.zeros(len(priorities), bool)
    mask[np.argpartition(priorities, count)[:count]] = True
    return mask
