"""Encodes a block's categories, vectors and labels, once the vocabularies are known.

A row's entries are ordered as follows: the numeric features, a 1 for the intercept, and then the
sparse entries, which are the categories' levels and the vectors' elements.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from nightscore.dataset.labels import encode_labels
from nightscore.model.features import Feature
from nightscore.model.linear import get_coefficient_slices
from nightscore.model.model import Label
from nightscore.model.vectors import SparseRows, compute_offsets
from nightscore.training.blocks import RowBlock


@dataclass(frozen=True)
class EncodedBlock:
    """The encoded form of `RowBlock.raw_columns`."""

    sparse: SparseRows
    targets: np.ndarray


def get_coefficient_order(features: Sequence[Feature]) -> np.ndarray:
    """Return the index in a predictor's coefficients of each entry, except the intercept's."""
    indices = [np.arange(span.start, span.stop) for span in get_coefficient_slices(features)]
    numeric_first = np.argsort([not feature.is_number for feature in features], kind="stable")
    return np.concatenate([indices[feature_index] for feature_index in numeric_first])


def encode_blocks(
    features: Sequence[Feature], label: str, classes: Sequence[Label], blocks: Iterable[RowBlock]
) -> Iterator[EncodedBlock]:
    """Encode the non-numeric `features` of `blocks`, and their `label` as indices in `classes`."""
    sparse_features = [feature for feature in features if not feature.is_number]
    slices = get_coefficient_slices(sparse_features)
    for block in blocks:
        dense_count = len(block.numbers) + 1
        matrices = [
            _encode_feature(feature, block.raw_columns[feature.name], dense_count + span.start)
            for feature, span in zip(sparse_features, slices, strict=True)
        ]
        targets = encode_labels(block.raw_columns, label, classes)
        yield EncodedBlock(_stack_horizontally(matrices, len(block)), targets)


def _encode_feature(feature: Feature, column: pa.ChunkedArray, first_entry: int) -> SparseRows:
    if feature.size:
        rows, _ = feature.read_vectors(column)
        return SparseRows.from_arrays(rows.offsets, rows.indices + first_entry, rows.values)
    codes = np.empty(len(column))
    feature.encode(column, codes)
    has_level = codes >= 0
    return SparseRows.from_arrays(
        compute_offsets(has_level), codes[has_level] + first_entry, np.ones(has_level.sum())
    )


def _stack_horizontally(matrices: list[SparseRows], row_count: int) -> SparseRows:
    if len(matrices) == 1:
        return matrices[0]
    offsets = sum((matrix.offsets for matrix in matrices), np.zeros(row_count + 1, np.int64))
    indices = np.empty(offsets[-1], np.int32)
    values = np.empty(offsets[-1])
    write_offsets = offsets[:-1].copy()
    for matrix in matrices:
        lengths = np.diff(matrix.offsets)
        shifts = np.repeat(write_offsets - matrix.offsets[:-1], lengths)
        positions = np.arange(len(matrix.values)) + shifts
        indices[positions] = matrix.indices
        values[positions] = matrix.values
        write_offsets += lengths
    return SparseRows.from_arrays(offsets, indices, values)
