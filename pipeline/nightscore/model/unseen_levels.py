"""Warns a Python caller when most values of a column are levels that a model does not have."""

import warnings
from collections.abc import Sequence

import numpy as np

from nightscore.model.features import Feature
from nightscore.model.population import Population


class UnseenLevelWarning(UserWarning):
    """Most values of a categorical column were scored as missing."""


# The pipeline's own steps report unseen levels through their checks.
warnings.filterwarnings(
    "ignore",
    category=UnseenLevelWarning,
    module=r"nightscore\.(monitoring|promotion|scoring|steps|training)\.",
)


class UnseenLevelCounter:
    """Counts the values of `features`, which are those of a `Scorer`.

    A column that one of `populations` reads is never reported: training did not see its other
    levels, and rows with those get no score.
    """

    def __init__(
        self, features: Sequence[Feature], populations: Sequence[Population | None]
    ) -> None:
        self.features = features
        self.populations = populations
        self._counts: list[tuple[int, int, int]] = []  # only appended to, so threads can share it
        self._silenced_names = {
            name.casefold()
            for population in filter(None, populations)
            for name in population.columns
        }

    def update(self, feature_index: int, values: np.ndarray, unseen_count: int) -> None:
        """Count the encoded `values` of a feature. This is a `FeatureCallback`."""
        if self.features[feature_index].levels is not None:
            known_count = len(values) - int(np.count_nonzero(np.isnan(values)))
            self._counts.append((feature_index, unseen_count, known_count))

    def merge(self, other: UnseenLevelCounter) -> None:
        """Add the counts of `other`."""
        self._counts += other._counts

    def warn(self, stacklevel: int = 1) -> None:
        """Warn once about each column with more unseen values than known ones.

        `stacklevel` is as in `warnings.warn`.
        """
        totals: dict[int, tuple[int, int]] = {}
        for index, unseen_count, known_count in self._counts:
            unseen_total, known_total = totals.get(index, (0, 0))
            totals[index] = (unseen_total + unseen_count, known_total + known_count)
        self._counts = [(index, *counts) for index, counts in totals.items()]
        for index, unseen_count, known_count in self._counts:
            feature = self.features[index]
            if unseen_count > known_count and feature.name.casefold() not in self._silenced_names:
                self._silenced_names.add(feature.name.casefold())
                message = (
                    f"Most values of column {feature.name!r} are not levels of the model, and are "
                    f"scored as missing. Its levels include {list(feature.levels or ())[:3]}. "
                    "Restore the column's spelling, or retrain the model."
                )
                warnings.warn(message, UnseenLevelWarning, stacklevel=stacklevel + 1)
