"""Generates rows that expose a loader's errors. Random rows almost never lie on a threshold."""

from typing import Any

import numpy as np
import pyarrow as pa

from nightscore.conversion.exporters.base import Exporter
from nightscore.conversion.exporters.pipeline import create_exporter
from nightscore.model.features import Feature
from nightscore.model.forest import Forest
from nightscore.model.model import Model
from nightscore.model.vectors import SparseRows, compute_offsets

_MAX_TESTED_SPLITS = 400
_RANDOM_ROW_COUNT = 600
_SPARSE_ROW_COUNT = 100
# Rows are first built as a float matrix. There, this value stands for null, a category is its
# code, and the code after the last is an unseen level.
_NULL = -1.2345e300


def generate_test_rows(model: Model) -> pa.Table:
    """Return rows for `model` with values on and beside its thresholds, and with special values.

    The special values are null, NaN, zero, infinity, sentinels and unseen levels.
    """
    rng = np.random.default_rng(0)
    exporter = create_exporter(model)
    forest = exporter.read_splits()
    value_pools = _build_value_pools(exporter, forest, rng)
    rows = np.stack([rng.choice(pool, _RANDOM_ROW_COUNT) for pool in value_pools], axis=1)
    blocks = [rows, _insert_special_values(exporter, rows, rng), np.full_like(rows[:1], _NULL)]
    # VectorAssembler stores rows of mostly zeros as sparse vectors.
    dense_rows = rows[:_SPARSE_ROW_COUNT]
    blocks.append(np.where(rng.random(dense_rows.shape) < 0.9, 0, dense_rows))
    if forest is not None:
        blocks += _generate_split_rows(forest, rows, rng)
    matrix = np.concatenate(blocks)
    columns = {}
    for index, feature in enumerate(model.features):
        if feature.size:
            _, weights = exporter.get_sensitivity(index)
            columns[feature.name] = _generate_vectors(weights, len(matrix), rng)
        else:
            columns[feature.name] = _decode_column(feature, matrix[:, index])
    return pa.table(columns)


def _generate_vectors(weights: np.ndarray, row_count: int, rng: np.random.Generator) -> pa.Array:
    """Each row has a few entries with nonzero `weights`, too small to saturate the score."""
    counts = rng.integers(0, 8, row_count)
    indices = rng.choice(np.union1d(np.flatnonzero(weights), [0]), counts.sum())
    values = rng.normal(size=len(indices)) / 3 / np.where(weights, weights, 1)[indices]
    return SparseRows.from_arrays(compute_offsets(counts), indices, values).to_arrow(len(weights))


def _build_value_pools(
    exporter: Exporter[Any], forest: Forest | None, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return ordinary values to sample for each feature."""
    features = exporter.model.features
    splits = None if forest is None else forest.numeric_splits
    pools = []
    for index, feature in enumerate(features):
        noise = rng.normal(size=32)
        if feature.levels is not None:
            pools.append(np.arange(len(feature.levels) + 1.0))
        elif forest is not None and splits is not None:
            thresholds = np.unique(forest.threshold[splits[forest.feature[splits] == index]])
            pools.append(np.concatenate([*_get_neighbors(thresholds), np.arange(4.0)]))
        else:
            # Values stay near the typical one, because saturated probabilities would hide errors.
            center, weights = exporter.get_sensitivity(index)
            pools.append(center + noise / (weights.max() or 1) / np.sqrt(len(features)))
    return pools


def _get_neighbors(thresholds: np.ndarray) -> list[np.ndarray]:
    """Return `thresholds`, the float32 below and above, and a smaller double that rounds to it."""
    exact = thresholds.astype(np.float64)
    with np.errstate(over="ignore"):
        below = np.nextafter(thresholds, np.float32(-np.inf)).astype(np.float64)
        above = np.nextafter(thresholds, np.float32(np.inf)).astype(np.float64)
    return [exact, below, above, np.nextafter(exact, -np.inf)]


def _insert_special_values(
    exporter: Exporter[Any], rows: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    special_values = [_NULL, np.nan, 0.0, -0.0]
    if exporter.supports_infinity:
        special_values += [np.inf, -np.inf]
    pools = [
        [*special_values, *feature.sentinels] if feature.levels is None else [_NULL]
        for feature in exporter.model.features
    ]
    replacements = np.stack([rng.choice(pool, len(rows)) for pool in pools], axis=1)
    return np.where(rng.random(rows.shape) < rng.random((len(rows), 1)), replacements, rows)


def _generate_split_rows(
    forest: Forest, rows: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """For a sample of splits, return variants of `rows` that reach the split and go each way."""
    splits = np.flatnonzero(forest.left >= 0)
    parents = np.full(len(forest.left), -1)
    parents[forest.left[splits]] = splits
    parents[forest.left[splits] + 1] = splits
    blocks = []
    for node, row in zip(rng.permutation(splits)[:_MAX_TESTED_SPLITS], rows.copy(), strict=False):
        assigned_features = set()
        child = node
        while (parent := parents[child]) >= 0:
            # The nearest ancestor that splits on a feature sets the tightest bound.
            feature_index = forest.feature[parent]
            if feature_index not in assigned_features:
                assigned_features.add(feature_index)
                goes_left = child == forest.left[parent]
                row[feature_index] = _get_branch_values(forest, parent)[int(goes_left)]
            child = parent
        values = [*_get_branch_values(forest, node), _NULL]
        block = np.tile(row, (len(values), 1))
        block[:, forest.feature[node]] = values
        blocks.append(block)
    return blocks


def _get_branch_values(forest: Forest, node: int) -> list[float]:
    """Return a value that goes right at `node`, one that goes left, and other nearby values."""
    codes = forest.categories.get(node)
    if codes is None:
        return [float(values[0]) for values in _get_neighbors(forest.threshold[node : node + 1])]
    return [codes.max(initial=0), np.setdiff1d(np.arange(len(codes) + 1), codes)[0]]


def _decode_column(feature: Feature, values: np.ndarray) -> pa.Array:
    is_null = values == _NULL
    if feature.levels is None:
        return pa.array(values, mask=is_null)
    levels = set(feature.levels)
    numbers = range(len(levels) + 1)
    candidates = (f"unseen é{number}" if feature.is_text else number for number in numbers)
    unseen_level = next(candidate for candidate in candidates if candidate not in levels)
    codes = np.clip(values, 0, len(feature.levels)).astype(np.int64)
    choices = [*feature.levels, unseen_level]
    if feature.trims_text:  # every other row is padded
        codes[::2] += len(choices)
        choices += [f" \t{choice}\u00a0" for choice in choices]
    return pa.array(choices).take(pa.array(codes, mask=is_null))
