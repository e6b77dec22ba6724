"""The interface between `Model` and the arithmetic of one kind of model."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Protocol, Self

import numpy as np

from nightscore.model.features import Feature

type Link = Literal[
    "identity", "sigmoid", "softmax", "exp", "step", "probability", "softplus", "signed_square"
]
type EvaluatorKey = Literal["forest", "xgboost", "linear"]


class Predictor(Protocol):
    """Maps encoded features, by position, to margins. `storage.PREDICTORS` lists every kind."""

    storage_key: ClassVar[str]  # the predictor's key in a stored model

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self:
        """Validate `document`, the result of `to_document`, and build the predictor."""
        ...

    def to_document(self) -> dict[str, Any]:
        """Return the predictor as JSON types."""
        ...

    @property
    def display_name(self) -> str:
        """The kind of model, as messages name it."""
        ...

    @property
    def format_version(self) -> int:
        """The lowest version of the model format whose readers score the predictor correctly."""
        ...

    @property
    def n_features(self) -> int: ...

    @property
    def n_outputs(self) -> int:
        """The number of margins for each row: 1, except for a multiclass model."""
        ...

    @property
    def link(self) -> Link:
        """The function that converts margins to scores."""
        ...

    @property
    def link_scale(self) -> float:
        """The factor by which margins are multiplied before the link function."""
        ...

    @property
    def evaluator_key(self) -> EvaluatorKey:
        """The entry of `evaluators.EVALUATORS` that computes the margins."""
        ...

    def check_features(self, features: Sequence[Feature]) -> None:
        """Raise ModelError unless the predictor can take `features` as its input."""
        ...

    def shift_intercept(self, offset: float) -> Self:
        """Return a copy of a binary classifier with `offset` added to every margin."""
        ...

    def get_used_features(self, features: Sequence[Feature]) -> np.ndarray:
        """Return a Boolean mask of the `features` that can change a margin."""
        ...

    def get_requirements(self) -> list[str]:
        """Return the pip requirements that scoring needs besides NumPy, Arrow and Numba."""
        ...
