"""The `Algorithm` implementation for `algorithm: logistic_regression`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nightscore.config.training import LogisticParams, TrainingSettings
from nightscore.model.features import Feature
from nightscore.training.problem import (
    FitResult,
    IterationCallback,
    PartitionedProblem,
    TrainingProblem,
)

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution


class LogisticAlgorithm:
    """Logistic regression with Spark ML's objective. See `Algorithm` for the methods."""

    accepts_vectors = True
    accepts_missing = False
    uses_validation_rows = False
    bytes_per_value = 16

    def normalize_params(self, params: dict[str, Any]) -> dict[str, Any]:
        return dict(params)

    def validate_params(
        self, settings: TrainingSettings, features: Sequence[Feature], class_count: int
    ) -> dict[str, Any]:
        return LogisticParams.model_validate(settings.params).model_dump()

    def get_search_space(self, params: dict[str, Any]) -> dict[str, BaseDistribution]:
        from optuna.distributions import FloatDistribution

        return {
            "reg_param": FloatDistribution(1e-5, 1, log=True),
            "elastic_net_param": FloatDistribution(0, 1, step=0.25),
        }

    def get_refit_params(self, params: dict[str, Any], fit_result: FitResult) -> dict[str, Any]:
        return params

    def fit(
        self, problem: TrainingProblem, on_iteration: IterationCallback | None = None
    ) -> FitResult:
        from nightscore.training.algorithms.logistic.fit import partition_problem

        return self.fit_partitioned(partition_problem(problem))

    def fit_partitioned(self, problem: PartitionedProblem) -> FitResult:
        from nightscore.training.algorithms.logistic.fit import fit_logistic

        return fit_logistic(problem)
