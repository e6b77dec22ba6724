"""Fits XGBoost through `xgboost.spark`, with the same feature encoding as a local fit."""

from typing import Any

from xgboost.spark import SparkXGBRegressor

from nightscore.errors import SettingsError
from nightscore.execution.partitioned.spark import SparkPartitionedData
from nightscore.training.algorithms.xgboost.local import (
    TRAINING_CURVE,
    VALIDATION_CURVE,
    build_fit_result,
    can_stop_early,
    pop_round_counts,
)
from nightscore.training.algorithms.xgboost.params import get_feature_types, resolve_params
from nightscore.training.algorithms.xgboost.spark_batches import (
    SCHEMA,
    BatchEncoder,
    merge_extremes,
)
from nightscore.training.missing_values import find_complete_features
from nightscore.training.problem import FitResult, PartitionedProblem

# A worker with no validation rows would leave the others waiting for it.
_MIN_ROWS_PER_WORKER = 1000


def fit_on_spark(problem: PartitionedProblem) -> FitResult:
    """Fit `problem`, whose data must be on Spark's executors."""
    settings = problem.settings
    data = problem.data
    assert isinstance(data, SparkPartitionedData)
    params = resolve_params(settings, problem.features, len(problem.classes))
    if "nthread" in params:
        raise SettingsError("On Spark, spark.task.cpus sets the threads. Remove params.nthread.")
    if params.get("booster") == "gblinear" or params.get("tree_method") == "exact":
        raise SettingsError("gblinear and tree_method: exact need engine: local. Change either.")
    encoder = BatchEncoder(
        problem.features, settings.label, problem.classes, settings.seed, problem.validates_by_key
    )
    validation_targets = data.reduce(encoder.find_extreme_validation_targets, merge_extremes)
    max_rounds, early_stopping_rounds = pop_round_counts(params, can_stop_early(validation_targets))
    early_stopping_options: dict[str, Any] = {}
    if early_stopping_rounds:
        early_stopping_options["validation_indicator_col"] = "is_validation"
        early_stopping_options["early_stopping_rounds"] = early_stopping_rounds
    max_workers = problem.training_row_count // _MIN_ROWS_PER_WORKER
    # The regressor accepts any objective. The classifier would count the labels in an extra pass.
    estimator = SparkXGBRegressor(
        num_workers=max(1, min(problem.worker_count, max_workers)),
        force_repartition=True,  # a partition can be empty, or contain only holdout days
        n_estimators=max_rounds,
        weight_col="weight" if settings.weight else "",
        base_margin_col="" if settings.offset is None else "offset",
        feature_types=get_feature_types(problem.features),
        verbose=False,
        **early_stopping_options,
        **params,
    )
    spark_model = estimator.fit(data.to_dataframe(encoder.encode_batches, SCHEMA))
    history = {
        TRAINING_CURVE: spark_model.training_summary.train_objective_history,
        VALIDATION_CURVE: spark_model.training_summary.validation_objective_history,
    }
    missing_counts = data.reduce(encoder.count_missing_values)
    is_complete = find_complete_features(missing_counts, problem.training_row_count)
    booster = spark_model.get_booster()
    return build_fit_result(
        booster,
        params,
        bool(early_stopping_rounds),
        history,
        is_complete,
        has_offset=settings.offset is not None,
    )
