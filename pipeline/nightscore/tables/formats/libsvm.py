"""LIBSVM: `label index:value ...`. Index 7 is the column `f7`, and an absent entry is null.

The column `features` is the complete row as a sparse vector. As in Spark, index 1 is its first.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import fs

from nightscore.errors import DataError, summarize_error
from nightscore.model.columns import find_columns
from nightscore.model.vectors import MAX_VECTOR_SIZE, VECTOR, SparseRows
from nightscore.tables.files import DataFile
from nightscore.tables.formats.text import TextFormat
from nightscore.tables.source import FileSplit

LABEL = "label"
ALL_FEATURES = "features"
_LABEL_INDEX = -1
_FEATURE_NAME = re.compile(r"f(0|[1-9]\d{0,9})", re.IGNORECASE)
_MAX_SEPARATE_COLUMNS = 1000
_MAX_BATCH_VALUES = 1 << 23
_WIDTH_SAMPLE_BYTES = 1 << 20


class _Entries(NamedTuple):
    """The values of a block in row order. The label has the index `_LABEL_INDEX`."""

    row_count: int
    rows: np.ndarray
    indices: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class LibsvmFormat(TextFormat):
    """`zero_based` makes index 0 the first component of the `features` vector."""

    zero_based: bool = False

    def schema(self, filesystem: fs.FileSystem, file: DataFile) -> pa.Schema:
        indices = {int(name[1:]) for name in self.column_types if _FEATURE_NAME.fullmatch(name)}
        has_vector = ALL_FEATURES in self.column_types
        is_fully_typed = self.column_types and all(self.column_types.values())
        if not has_vector and not is_fully_typed:
            for entries in self._iter_entries(filesystem, FileSplit(file.path, file.size)):
                indices.update(np.unique(entries.indices).tolist())
        names = [LABEL, *(f"f{index}" for index in sorted(indices - {_LABEL_INDEX}))]
        schema = pa.schema((name, pa.float64()) for name in names)
        return schema.append(pa.field(ALL_FEATURES, VECTOR)) if has_vector else schema

    def is_wide(self, filesystem: fs.FileSystem, path: str) -> bool:
        """Return whether `path` starts with a high index, and no single feature is requested."""
        if any(map(_FEATURE_NAME.fullmatch, self.column_types)):
            return False
        indices = re.findall(rb"\s(\d+):", self.head(filesystem, path)[:_WIDTH_SAMPLE_BYTES])
        return max(map(int, indices), default=0) > _MAX_SEPARATE_COLUMNS

    def iter_batches(
        self,
        filesystem: fs.FileSystem,
        file_split: FileSplit,
        columns: Sequence[str],
        batch_rows: int,
    ) -> Iterator[pa.RecordBatch]:
        # A slot is a position in the sorted, distinct `indices`.
        indices, column_slots = np.unique(list(map(_get_index, columns)), return_inverse=True)
        batch_rows = max(1, min(batch_rows, _MAX_BATCH_VALUES // len(indices)))
        for entries in self._iter_entries(filesystem, file_split):
            vectors = self._build_vectors(entries) if ALL_FEATURES in columns else None
            slots = np.searchsorted(indices, entries.indices).clip(max=len(indices) - 1)
            is_requested = indices[slots] == entries.indices
            slots = slots[is_requested]
            rows = entries.rows[is_requested]
            values = entries.values[is_requested]
            for start in range(0, entries.row_count, batch_rows):
                stop = min(start + batch_rows, entries.row_count)
                in_batch = slice(*np.searchsorted(rows, [start, stop]))
                dense = np.full((len(indices), stop - start), np.nan)
                dense[slots[in_batch], rows[in_batch] - start] = values[in_batch]
                arrays = [pa.array(dense[slot], from_pandas=True) for slot in column_slots]
                if vectors is not None:
                    arrays[columns.index(ALL_FEATURES)] = vectors[start:stop]
                yield pa.record_batch(arrays, names=columns)

    def _iter_entries(self, filesystem: fs.FileSystem, file_split: FileSplit) -> Iterator[_Entries]:
        return map(_parse_block, self.iter_blocks(filesystem, file_split))

    def _build_vectors(self, entries: _Entries) -> pa.Array:
        """The vectors have no size, because a file does not declare its highest possible index."""
        is_feature = entries.indices != _LABEL_INDEX
        positions = entries.indices[is_feature] - (0 if self.zero_based else 1)
        if (positions < 0).any():
            raise DataError(
                "The file has an index 0, but indices start at 1. Set `read: {zero_based: true}`."
            )
        if (positions >= MAX_VECTOR_SIZE).any():
            raise DataError(
                f"The file has an index over {MAX_VECTOR_SIZE:,}. Hash the indices into that range."
            )
        offsets = np.searchsorted(entries.rows[is_feature], np.arange(entries.row_count + 1))
        return SparseRows.from_arrays(offsets, positions, entries.values[is_feature]).to_arrow(None)


def _get_index(name: str) -> int:
    if _FEATURE_NAME.fullmatch(name):
        return int(name[1:])
    find_columns([name], [LABEL, ALL_FEATURES])  # raises for any other name
    return _LABEL_INDEX


def _parse_block(block: bytes) -> _Entries:
    if b"#" in block or b"qid:" in block:
        block = re.sub(rb"#[^\r\n]*|qid:\S+", b"", block)
    lines = pa.array([line for line in map(bytes.strip, block.splitlines()) if line], pa.string())
    tokens_by_row = pc.ascii_split_whitespace(lines)
    rows = pc.list_parent_indices(tokens_by_row).to_numpy()
    tokens = tokens_by_row.flatten()
    is_first = pa.array(np.diff(rows, prepend=-1) > 0)
    is_label = pc.and_not(is_first, pc.match_substring(tokens, ":"))
    is_entry = pc.match_substring_regex(tokens, r"^\d{1,10}:[^:]+$")
    invalid_tokens = tokens.filter(pc.invert(pc.or_(is_label, is_entry)))
    if len(invalid_tokens):
        raise DataError(
            f"{invalid_tokens[0].as_py()[:60]!r} is not a LIBSVM entry. Write it as index:value."
        )
    label_entries = pc.binary_join_element_wise(str(_LABEL_INDEX), tokens, ":")
    pairs = pc.split_pattern(pc.if_else(is_label, label_entries, tokens), ":")
    try:
        values = pc.list_element(pairs, 1).cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid as error:
        raise DataError(
            f"{summarize_error(error)}. LIBSVM labels and values are numbers. Correct the value."
        ) from error
    indices = pc.list_element(pairs, 0).cast(pa.int64()).to_numpy()
    return _Entries(len(lines), rows, indices, values)
