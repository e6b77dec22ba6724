"""Logistic regression on raw columns, with scaling already folded into the coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Self

import numpy as np

from nightscore.errors import ModelError
from nightscore.model.features import Feature
from nightscore.model.predictor import EvaluatorKey, Link


@dataclass(frozen=True, eq=False)
class LinearPredictor:
    """margin = intercepts + coefficients @ x, in float64. Implements `Predictor`.

    A numeric feature has one entry in `x`, which is `fills[feature]` where the value is missing or
    infinite. A categorical feature has one entry for each level, and all are zero where the value
    is missing. A vector feature contributes its own entries.
    """

    storage_key: ClassVar[str] = "linear"
    format_version: ClassVar[int] = 1
    link_scale: ClassVar[float] = 1.0
    display_name: ClassVar[str] = "logistic regression"
    evaluator_key: ClassVar[EvaluatorKey] = "linear"

    coefficients: np.ndarray  # (outputs, entries of x); two classes have one output
    intercepts: np.ndarray  # (outputs,)
    fills: np.ndarray  # (features,): imputed values. With NaN, a missing number scores NaN

    def __post_init__(self) -> None:
        dimensions = (self.coefficients.ndim, self.intercepts.ndim, self.fills.ndim)
        if dimensions != (2, 1, 1):
            raise ModelError(
                f"`coefficients`, `intercepts` and `fills` have {dimensions} dimensions, "
                "but must have (2, 1, 1)."
            )
        is_finite = np.isfinite(self.coefficients).all() and np.isfinite(self.intercepts).all()
        if not is_finite or np.isinf(self.fills).any():
            raise ModelError("A value in `coefficients`, `intercepts` or `fills` is not finite.")

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self:
        return cls(**{key: np.array(values, float) for key, values in document.items()})

    def to_document(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name).tolist() for field in fields(self)}

    @property
    def n_features(self) -> int:
        return len(self.fills)

    @property
    def n_outputs(self) -> int:
        return len(self.intercepts)

    @property
    def link(self) -> Link:
        return "sigmoid" if self.n_outputs == 1 else "softmax"

    def check_features(self, features: Sequence[Feature]) -> None:
        expected_shape = (self.n_outputs, get_coefficient_slices(features)[-1].stop)
        if self.coefficients.shape != expected_shape:
            raise ModelError(
                f"`coefficients` has the shape {self.coefficients.shape}, "
                f"but the features need {expected_shape}."
            )

    def shift_intercept(self, offset: float) -> Self:
        return replace(self, intercepts=self.intercepts + offset)

    def get_used_features(self, features: Sequence[Feature]) -> np.ndarray:
        slices = get_coefficient_slices(features)
        return np.array([self.coefficients[:, entries].any() for entries in slices])

    def get_requirements(self) -> list[str]:
        return []


def get_coefficient_slices(features: Sequence[Feature]) -> list[slice]:
    """Return the entries of `x`, and so the coefficient columns, of each of `features`."""
    offsets = accumulate(map(_count_entries, features), initial=0)
    return [slice(start, stop) for start, stop in pairwise(offsets)]


def _count_entries(feature: Feature) -> int:
    if feature.levels is not None:
        return len(feature.levels) + len(feature.steps)  # null may have a code of its own
    return feature.size or 1
