"""The interface of a training algorithm, and the implementation of each `algorithm` setting."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from nightscore.config.training import TrainingSettings
from nightscore.model.features import Feature
from nightscore.training.algorithms.logistic.algorithm import LogisticAlgorithm
from nightscore.training.algorithms.xgboost.algorithm import XGBoostAlgorithm
from nightscore.training.problem import (
    FitResult,
    IterationCallback,
    PartitionedProblem,
    TrainingProblem,
)

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution


class Algorithm(Protocol):
    """Fits one kind of predictor. An implementation imports its library on first use."""

    accepts_vectors: bool
    accepts_missing: bool  # if false, missing numbers are imputed
    uses_validation_rows: bool  # if true, the rows in `RowSplit.validation_mask` are not fitted
    bytes_per_value: int  # working memory, for the estimate that precedes reading

    def normalize_params(self, params: dict[str, Any]) -> dict[str, Any]:
        """Return `params` with aliases replaced by the names that `get_search_space` uses."""

    def validate_params(
        self, settings: TrainingSettings, features: Sequence[Feature], class_count: int
    ) -> dict[str, Any]:
        """Return `settings.params` with defaults. Raise if they do not suit `features`."""

    def get_search_space(self, params: dict[str, Any]) -> dict[str, BaseDistribution]:
        """Return the distributions that `tune` samples, given the model's fixed `params`."""

    def get_refit_params(self, params: dict[str, Any], fit_result: FitResult) -> dict[str, Any]:
        """Return the user's `params`, changed to repeat `fit_result` with no validation rows."""

    def fit(
        self, problem: TrainingProblem, on_iteration: IterationCallback | None = None
    ) -> FitResult:
        """Fit `problem` in this process, reporting any validation loss to `on_iteration`."""

    def fit_partitioned(self, problem: PartitionedProblem) -> FitResult:
        """Fit `problem` on its workers."""


ALGORITHMS: dict[str, Algorithm] = {
    "xgboost": XGBoostAlgorithm(),
    "logistic_regression": LogisticAlgorithm(),
}
