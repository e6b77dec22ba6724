"""Counts repeated keys in a table: exactly, or from a sample of the keys."""

from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow as pa

from nightscore.execution.base import Executor
from nightscore.monitoring.queries import QueryInput, run_query
from nightscore.scoring.sketches import KeySample
from nightscore.tables.keys import KeyNormalizer
from nightscore.tables.manifest import KeySampleEntry
from nightscore.tables.splits import RowSource, get_schema, map_batches


def find_duplicates(executor: Executor, rows: RowSource, key_names: Sequence[str]) -> str | None:
    """Return a message with the number of `key_names` values that repeat in `rows`, or None.

    The message contains no key, because a key may be personal data.
    """
    keys = KeyNormalizer.from_schemas(get_schema(executor, rows, key_names))
    query = f"""
        SELECT count(*) AS key_count, CAST(sum(row_count) AS bigint) AS row_count
        FROM (SELECT count(*) AS row_count FROM {{scores}} GROUP BY {", ".join(keys.columns)})
        WHERE row_count > 1
    """
    scores = QueryInput([(rows, partial(_read_keys, keys))], key_names, keys.schema)
    [counts] = run_query(executor, query, {"scores": scores}, _iter_rows)
    if not counts["key_count"]:
        return None
    return (
        f"{counts['key_count']:,} values of {', '.join(map(repr, key_names))} are repeated, "
        f"in {counts['row_count']:,} rows"
    )


def sample_keys(executor: Executor, rows: RowSource, key_names: Sequence[str]) -> KeySampleEntry:
    """Return the key sample that a scan of `rows` by `key_names` would put in its manifest."""
    total = KeySample()
    for sample in map_batches(executor, rows, key_names, _sample_batches):
        total.merge(sample)
    return total.to_entry()


def _sample_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[KeySample]:
    sample = KeySample()
    for batch in batches:
        sample.update(batch.columns)
    yield sample


def _read_keys(keys: KeyNormalizer, batch: pa.RecordBatch) -> pa.RecordBatch:
    return pa.record_batch(keys.read(batch))


def _iter_rows(batches: Iterator[pa.RecordBatch]) -> Iterator[dict[str, int]]:
    for batch in batches:
        yield from batch.to_pylist()
