"""The scan's magnitudes and key sample, against NumPy on the same rows."""

import uuid
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from nightscore.scoring.sketches import MAX_SAMPLED_KEYS, KeySample, MagnitudeAccumulator
from nightscore.tables.keys import KeyNormalizer


def compute_magnitude(values, task_count=1):
    total = MagnitudeAccumulator()
    for part in np.array_split(values, task_count):
        accumulator = MagnitudeAccumulator()
        accumulator.update(part)
        total.merge(accumulator)
    return total.to_entry()


def sample_keys(*columns, task_count=1, batch_rows=30_000):
    total = KeySample()
    batches = pa.table(list(columns), list("ab")[: len(columns)]).to_batches(batch_rows)
    for task_index in range(task_count):
        sample = KeySample()
        for batch in batches[task_index::task_count]:
            sample.update(batch.columns)
        total.merge(sample)
    return total.to_entry()


@pytest.mark.parametrize("scale", [1e-20, 1, 1e30])
def test_magnitude_matches_the_geometric_mean_in_any_order(scale):
    rng = np.random.default_rng(0)
    values = scale * rng.normal(size=200_000)
    padded = np.r_[values, np.tile([0, -0.0, np.nan, np.inf], 1000)]
    entry = compute_magnitude(padded)
    assert entry["mean"] == pytest.approx(np.exp(np.log(abs(values)).mean()), rel=0.065)
    assert entry["count"] == len(values)
    assert compute_magnitude(rng.permutation(padded).astype(np.float32), 7) == entry
    padded[0] *= -1
    assert compute_magnitude(padded)["checksum"] != entry["checksum"]


@pytest.mark.parametrize(
    ("values", "expected"), [([1, -2, 0.5], 1), ([5, 6], 3), ([4, 255], 8), ([3, 0.1], 24)]
)
def test_precision_counts_the_significant_bits_of_finite_values(values, expected):
    padded = np.array([*values, 0, np.nan, -np.inf])
    assert compute_magnitude(padded, 3)["precision"] == expected


@pytest.mark.parametrize(
    ("make_key", "data_type"),
    [
        (lambda index: 2**62 + index, pa.int64()),
        (lambda index: 2**64 - 1 - index, pa.uint64()),
        (lambda index: index, pa.int16()),
        (lambda index: index / 4, pa.float32()),
        (lambda index: "x" * index, pa.string()),
        (lambda index: f"{index}-of-a-long-common-suffix", pa.string_view()),
        (str, pa.dictionary(pa.int32(), pa.string())),
        (Decimal, pa.decimal128(38, 0)),
        (lambda index: date.fromordinal(index + 1), pa.date32()),
        (lambda index: datetime(2000 + index, 1, 1), pa.timestamp("us")),
        (lambda index: uuid.UUID(int=index).bytes, pa.uuid()),
        (lambda index: [index], pa.list_(pa.int32())),
    ],
    ids=lambda value: str(value) if isinstance(value, pa.DataType) else "",
)
def test_key_sample_is_exact_for_few_keys_of_any_type(make_key, data_type):
    column = pa.array([make_key(index % 40) for index in range(50)], data_type)
    assert sample_keys(column, task_count=2, batch_rows=7) == {"keys": 40, "rows_per_key": 1.25}


def test_key_sample_combines_columns_and_skips_null_keys():
    entry = sample_keys(pa.array([1, 2, 1, 1, None, None]), pa.array([2, 1, 1, 2, 5, 5]))
    assert entry == {"keys": 3, "rows_per_key": pytest.approx(4 / 3, abs=1e-6)}
    assert sample_keys(pa.array([None, None])) == {"keys": 0, "rows_per_key": 1}


@pytest.mark.parametrize("data_type", [pa.int64(), pa.string()], ids=str)
def test_key_sample_estimates_the_rows_per_key_of_many_keys(data_type):
    rng = np.random.default_rng(0)
    keys = np.arange(200_000) * 1000 + 10**9
    for repeated, tolerance in [(keys[:0], 0), (keys[:10_000], 0.01), (keys[[5] * 100_000], 0.07)]:
        column = pa.array(rng.permutation(np.r_[keys, repeated])).cast(data_type)
        entry = sample_keys(column)
        assert entry["keys"] == MAX_SAMPLED_KEYS
        assert entry["rows_per_key"] == pytest.approx(len(column) / len(keys), abs=tolerance)
        assert sample_keys(column, task_count=3) == entry


def test_key_normalizer_ignores_leading_zeros_only_beside_numeric_keys():
    texts = pa.table({"id": ["007", " 7 ", "7.0", "A07"]})
    numbers = pa.table({"id": [7]})
    keys = KeyNormalizer.from_schemas(numbers.schema, texts.schema)
    assert keys.read(numbers)["k0"].to_pylist() == ["7"]
    assert keys.read(texts)["k0"].to_pylist() == ["7", "7", "7", "A07"]
    assert KeyNormalizer.from_schemas(texts.schema).read(texts)["k0"] == texts["id"].chunk(0)
