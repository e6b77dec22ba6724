"""The `Algorithm` implementation for `algorithm: xgboost`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nightscore.config.training import TrainingSettings
from nightscore.errors import SettingsError
from nightscore.model.features import Feature
from nightscore.training.algorithms.xgboost.params import normalize_param_names, resolve_params
from nightscore.training.problem import (
    FitResult,
    IterationCallback,
    PartitionedProblem,
    TrainingProblem,
)

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution


class XGBoostAlgorithm:
    """Gradient-boosted trees with early stopping. See `Algorithm` for the methods."""

    accepts_vectors = False
    accepts_missing = True
    uses_validation_rows = True
    bytes_per_value = 3

    def normalize_params(self, params: dict[str, Any]) -> dict[str, Any]:
        return normalize_param_names(params)

    def validate_params(
        self, settings: TrainingSettings, features: Sequence[Feature], class_count: int
    ) -> dict[str, Any]:
        return resolve_params(settings, features, class_count)

    def get_search_space(self, params: dict[str, Any]) -> dict[str, BaseDistribution]:
        from optuna.distributions import FloatDistribution, IntDistribution

        if params.get("booster") == "gblinear":
            raise SettingsError("gblinear cannot be tuned. Use algorithm: logistic_regression.")
        # eta is not searched: early stopping adapts the round count to it, and pruning compares
        # trials at equal rounds.
        return {
            "max_depth": IntDistribution(2, 10),
            "min_child_weight": FloatDistribution(0.5, 100, log=True),
            "subsample": FloatDistribution(0.5, 1),
            "colsample_bytree": FloatDistribution(0.4, 1),
            "lambda": FloatDistribution(0.1, 100, log=True),
        }

    def get_refit_params(self, params: dict[str, Any], fit_result: FitResult) -> dict[str, Any]:
        round_count = fit_result.params["num_boost_round"]
        fixed_rounds = {"num_boost_round": round_count, "early_stopping_rounds": 0}
        return normalize_param_names(params) | fixed_rounds

    def fit(
        self, problem: TrainingProblem, on_iteration: IterationCallback | None = None
    ) -> FitResult:
        from nightscore.training.algorithms.xgboost.local import fit_xgboost

        return fit_xgboost(problem, on_iteration)

    def fit_partitioned(self, problem: PartitionedProblem) -> FitResult:
        from nightscore.training.algorithms.xgboost.spark import fit_on_spark

        return fit_on_spark(problem)
