"""Builds reason columns: the input columns that raise each row's margin most, and by how much."""

import numpy as np
import pyarrow as pa

from nightscore.model.inputs import ColumnBatch, read_columns
from nightscore.model.kernels.shap import select_largest
from nightscore.model.model import Model
from nightscore.model.vectors import build_arrow_array


class ReasonBuilder:
    """Selects `reason_count` reasons for each row that `model` scores. It can be pickled.

    Column names start with `prefix`. A row with fewer positive contributions gets nulls.
    """

    def __init__(self, model: Model, reason_count: int, prefix: str = "") -> None:
        self._explainer = explainer = model.explainer
        self._reason_count = reason_count
        # The last name keeps the array's type if the model uses no column.
        self._names = build_arrow_array([*explainer.used_names, ""])
        self.chunk_rows = explainer.chunk_rows
        self.fields = [
            pa.field(f"{prefix}reason_{rank}{suffix}", data_type)
            for rank in range(1, reason_count + 1)
            for suffix, data_type in (("", pa.string()), ("_effect", pa.float64()))
        ]

    def build_columns(
        self, table: pa.Table | pa.RecordBatch, output_indices: np.ndarray
    ) -> list[pa.Array]:
        """Return the columns of `fields` for the rows of `table`.

        `output_indices` has the index of the margin to explain for each row, or -1 for no reasons.
        """
        batch = read_columns(table, self._explainer.columns)
        indices = np.zeros((len(table), self._reason_count), np.int32)
        effects = np.zeros((len(table), self._reason_count))
        for output_index in np.flatnonzero(np.bincount(output_indices + 1)[1:]).tolist():
            rows = np.flatnonzero(output_indices == output_index)
            selected = batch if len(rows) == len(table) else batch.take(rows)
            indices[rows], effects[rows] = self._select_reasons(selected, output_index)
        columns = []
        for rank_indices, rank_effects in zip(indices.T.copy(), effects.T.copy(), strict=True):
            validity = pa.py_buffer(np.packbits(rank_effects > 0, bitorder="little"))
            names = self._names.take(_wrap_array(rank_indices, validity))
            columns += [names, _wrap_array(rank_effects, validity)]
        return columns

    def _select_reasons(
        self, batch: ColumnBatch, output_index: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the names and the effects, both (rows, reasons)."""
        indices = np.zeros((len(batch), self._reason_count), np.int32)
        effects = np.zeros((len(batch), self._reason_count))
        for start in range(0, len(batch), self.chunk_rows):
            stop = start + self.chunk_rows
            values = self._explainer.compute_contributions(batch.slice(start, stop), output_index)
            select_largest(values, indices[start:stop], effects[start:stop])
        return indices, effects


def _wrap_array(values: np.ndarray, validity: pa.Buffer) -> pa.Array:
    """`pa.array` would import pandas."""
    buffers = [validity, pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)
