"""The rows of one batch that belong to each model's population."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from nightscore.model.features import Feature
from nightscore.model.inputs import read_columns
from nightscore.model.kernels.memory import get_scratch
from nightscore.model.population import Population, build_mask_factors
from nightscore.model.vectors import to_arrow_array


class BatchMembers:
    """Evaluates each distinct one of `populations` once on `batch`. None stands for all rows.

    All rows are scored, because the models share the work of encoding them, and the scores of
    non-members are then dropped.
    """

    def __init__(self, batch: pa.RecordBatch, populations: Iterable[Population | None]) -> None:
        self._batch = batch
        self.masks = {
            population: population.compute_mask(batch)
            for population in dict.fromkeys(populations)
            if population
        }
        self._indices = {
            population: np.flatnonzero(mask) for population, mask in self.masks.items()
        }
        self._factors = {
            population: build_mask_factors(mask) for population, mask in self.masks.items()
        }

    def select_values(self, values: np.ndarray, population: Population | None) -> np.ndarray:
        """Return those of `values`, one for each row, that belong to members of `population`."""
        if population is None:
            return values
        return values.take(self._indices[population], axis=0, mode="clip")  # no bounds checks

    def count_unseen(self, feature: Feature, population: Population | None, total: int) -> int:
        """Return how many of the `total` rows with an unseen level of `feature` are members."""
        if population is None or not total:
            return total
        [column] = read_columns(self._batch, [feature.name]).arrays
        members = column.take(to_arrow_array(self._indices[population]))
        if feature.size:
            return feature.read_vectors(members)[1]
        return feature.encode(members, np.empty(len(members), np.float32))

    def mask_scores(self, scores: np.ndarray, population: Population | None) -> np.ndarray:
        """Return `scores`, (rows,) or (rows, outputs), with NaN outside `population`."""
        return (scores.T * self._factors[population]).T if population else scores

    def mask_values(self, values: np.ndarray, population: Population | None) -> np.ndarray:
        """Return a feature's `values` with NaN outside `population`, valid until the next call.

        This is several times faster than `select_values`.
        """
        if population is None:
            return values
        dtype = np.result_type(values, np.float32).type
        masked = get_scratch("members", (len(values),), dtype)
        return np.multiply(values, self._factors[population], out=masked)

    def count_excluded(self, population: Population | None) -> int:
        """Return the number of rows outside `population`."""
        return len(self._batch) - len(self._indices[population]) if population else 0

    def locate_members(self, ranks: np.ndarray, population: Population | None) -> np.ndarray:
        """Return the row indices of the members at the positions `ranks` in `population`."""
        return self._indices[population][ranks] if population else ranks

    def get_validity(self, population: Population | None) -> pa.Buffer | None:
        """Return Arrow's validity bitmap of a column that is null outside `population`."""
        if population is None:
            return None
        return pa.py_buffer(np.packbits(self.masks[population], bitorder="little"))
