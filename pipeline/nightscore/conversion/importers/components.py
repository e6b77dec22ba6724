"""Describes each input of an estimator as a function of one raw column, for any library."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nightscore.conversion.importers.levels import normalize_levels
from nightscore.errors import ModelError
from nightscore.model.dtype_rules import FLOAT64, DtypeResolver, DtypeRule
from nightscore.model.features import Feature
from nightscore.model.preprocessing import Step, apply_steps

_FLOAT64_RULE = DtypeRule.from_dtype(FLOAT64)


@dataclass(frozen=True, eq=False)
class Component:
    """One input of an estimator.

    For a numeric column, it is the result of `feature.steps`. For a category, `level_values` has
    its value for each level, then for an unseen level, and then for null.
    """

    feature: Feature
    level_values: np.ndarray | None = None
    imputed_text: str | None = None  # replaces null, in a text column that is not yet encoded
    dtype: DtypeRule = _FLOAT64_RULE  # as a column of a pandas DataFrame
    float32_level_values: np.ndarray | None = None  # after scaling in a table of float32 columns

    @classmethod
    def from_column(cls, name: str) -> Self:
        """Return the component that is the column `name` itself."""
        return cls(Feature(name), dtype=DtypeRule("column", name))

    @classmethod
    def from_vector(cls, name: str, size: int) -> list[Self]:
        """Return a component for each entry of the column `name`, which has vectors of `size`."""
        steps = (Step("element", index) for index in range(size))
        return [cls(Feature(name, size=size, steps=(step,))) for step in steps]

    @property
    def is_raw(self) -> bool:
        return self.level_values is None and not self.feature.steps and self.imputed_text is None

    def add_steps(self, *steps: Step) -> Self:
        """Return the component after `steps`."""
        if self.level_values is None:
            return replace(self, feature=replace(self.feature, steps=self.feature.steps + steps))
        level_values = self.level_values.copy()
        apply_steps(steps, level_values)
        float32_values = self.float32_level_values
        if float32_values is None and any(step.dtype for step in steps):
            float32_values = self.level_values
        if float32_values is not None:
            float32_values = float32_values.copy()
            apply_steps(steps, float32_values, DtypeResolver(default_dtype=np.float32))
        return replace(self, level_values=level_values, float32_level_values=float32_values)

    def round_levels_up(self) -> Self:
        """Give each level the larger of its values in a float32 table and in a float64 table.

        XGBoost's threshold for a level is the value that it had in training, and goes right. The
        larger value does so too, whichever type training used.
        """
        if self.level_values is None or self.float32_level_values is None:
            return self
        level_values = np.maximum(self.level_values, self.float32_level_values)
        return replace(self, level_values=level_values, float32_level_values=None)

    def find_categories(self, categories: Sequence[Any]) -> Component:
        """Return the component's index in `categories`, or NaN if it is none of them.

        None or NaN in `categories` is the category of a null.
        """
        name = self.feature.name
        null_indices = [index for index, value in enumerate(categories) if is_null(value)]
        if len(null_indices) > 1:
            raise ModelError(
                f"The encoder of {name!r} has both None and NaN as categories, and a table has "
                "only one null. Use one of them for missing values, and fit again."
            )
        null_index = null_indices[0] if null_indices else np.nan
        indices = {value: index for index, value in enumerate(categories) if not is_null(value)}
        if self.level_values is not None:
            codes = [
                null_index if is_null(x) else indices.get(x, np.nan) for x in self.level_values
            ]
            return Component(self.feature, np.array(codes, float))
        imputed_value = self._get_imputed_value()
        # An imputer replaces NaN and not None, so a null category is one that it left.
        if imputed_value is not None and not null_indices:
            null_index = indices.get(imputed_value, np.nan)
        feature = Feature(name, normalize_levels(name, indices))
        return Component(feature, np.array([*indices.values(), np.nan, null_index], float))

    def _get_imputed_value(self) -> str | float | None:
        steps = self.feature.steps
        if any(step.operation != "impute" for step in steps):
            raise ModelError(
                f"The pipeline encodes {self.feature.name!r} as a category after transforming its "
                "values. Only an imputer may precede an encoder."
            )
        return steps[0].operand if steps else self.imputed_text


def is_null(value: Any) -> bool:
    """Return whether `value` is None or NaN."""
    return value is None or (isinstance(value, float | np.floating) and bool(np.isnan(value)))
