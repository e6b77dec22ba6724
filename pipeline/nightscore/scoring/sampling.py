"""A uniform sample of rows that tasks collect separately and the driver merges."""

import numpy as np

# Shrinking a full sample below its capacity saves the next batches from shrinking it again.
_SHRINK_FACTOR = 0.8


class RowSample:
    """The rows whose random draw is below a limit. A sample that was never full has every row.

    Each row has `width` values. Merged samples take the lowest of their limits.
    """

    def __init__(self, width: int, capacity: int, min_task_capacity: int) -> None:
        self._sample = np.empty((width + 1, 0))  # the draws, then the values
        self._draw_limit = 1.0
        self._row_count = 0
        self._capacity = capacity
        self._min_task_capacity = min_task_capacity

    @property
    def values(self) -> np.ndarray:
        """The sampled rows, as (width, rows)."""
        return self._sample[1:]

    def limit_capacity(self, task_index: int) -> None:
        """Divide the capacity by `task_index + 1`, so that many tasks return few rows in total."""
        self._capacity = max(self._min_task_capacity, self._capacity // (task_index + 1))

    def add_batch(self, row_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Sample from `row_count` more rows. Return their indices, and the array for their values.

        The caller must fill the array, which is (width, indices), before any other call.
        """
        generator = np.random.default_rng(self._row_count)
        self._row_count += row_count
        self._shrink_to_capacity()
        count = generator.binomial(row_count, self._draw_limit)
        added = np.empty((len(self._sample), count))
        added[0] = generator.uniform(0, self._draw_limit, count)
        self._sample = np.hstack([self._sample, added])
        indices = np.sort(generator.choice(row_count, count, replace=False, shuffle=False))
        return indices, self.values[:, self._sample.shape[1] - count :]

    def merge(self, other: RowSample) -> None:
        """Add the sample `other`, which is of different rows."""
        self._sample = np.hstack([self._sample, other._sample])
        self._row_count += other._row_count
        self._set_draw_limit(min(self._draw_limit, other._draw_limit))
        self._shrink_to_capacity()

    def _shrink_to_capacity(self) -> None:
        if self._row_count * self._draw_limit > self._capacity:
            self._set_draw_limit(_SHRINK_FACTOR * self._capacity / self._row_count)

    def _set_draw_limit(self, limit: float) -> None:
        self._draw_limit = limit
        self._sample = self._sample[:, self._sample[0] < limit]
