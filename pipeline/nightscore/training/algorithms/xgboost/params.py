"""Validates XGBoost's parameters, adds defaults, and replaces feature names with indices."""

from collections.abc import Sequence
from typing import Any

from nightscore.config.training import TrainingSettings
from nightscore.errors import DataError, SettingsError, suggest_name
from nightscore.model.booster import LINKS
from nightscore.model.columns import find_columns
from nightscore.model.features import Feature

_DEFAULT_OBJECTIVES = {
    "binary": "binary:logistic",
    "multiclass": "multi:softprob",
    "regression": "reg:squarederror",
}
_VALID_LINKS = {
    "binary": {"sigmoid"},
    "multiclass": {"softmax"},
    "regression": {"identity", "exp", "sigmoid"},
}
_ALIASES = {
    "learning_rate": "eta",
    "n_estimators": "num_boost_round",
    "random_state": "seed",
    "n_jobs": "nthread",
    "reg_lambda": "lambda",
    "reg_alpha": "alpha",
    "min_split_loss": "gamma",
}
# Parameters of xgboost.train that the scikit-learn wrapper does not list, and the reverse.
_NATIVE_PARAMS = """
    num_boost_round eta alpha lambda seed nthread num_class updater rate_drop skip_drop one_drop
    sample_type normalize_type tweedie_variance_power huber_slope quantile_alpha expectile_alpha
    feature_selector top_k seed_per_iteration max_cached_hist_node boost_from_average
"""
_WRAPPER_PARAMS = {"missing", "enable_categorical", "feature_types", "callbacks"}
_DIRECTIONS = {"1": 1, "increasing": 1, "-1": -1, "decreasing": -1, "0": 0}


def normalize_param_names(params: dict[str, Any]) -> dict[str, Any]:
    """Return `params` under XGBoost's native names, without null values."""
    return {_ALIASES.get(name, name): value for name, value in params.items() if value is not None}


def resolve_params(
    settings: TrainingSettings, features: Sequence[Feature], class_count: int
) -> dict[str, Any]:
    """Return validated `settings.params` for a model of `features` and `class_count` classes."""
    task = settings.task
    user_params = normalize_param_names(settings.params)
    valid_names = _list_valid_names()
    for name in user_params:
        if name not in valid_names:
            raise SettingsError(
                f"XGBoost has no parameter {name!r}. {suggest_name(name, sorted(valid_names))}"
            )
    for name in ("num_boost_round", "early_stopping_rounds"):
        round_count = user_params.get(name, 0)
        if not isinstance(round_count, int) or round_count < 0:
            raise SettingsError(f"params.{name} is {round_count!r}. Give a non-negative integer.")
    params = {"objective": _DEFAULT_OBJECTIVES[task], "eta": 0.1, "seed": settings.seed}
    params |= user_params
    if LINKS.get(str(params["objective"])) not in _VALID_LINKS[task]:
        objectives = ", ".join(name for name, link in LINKS.items() if link in _VALID_LINKS[task])
        raise SettingsError(
            f"The objective {params['objective']!r} does not suit task: {task}. Use: {objectives}."
        )
    if task == "multiclass":  # multi:softmax trains the same trees, but gives no probabilities
        params |= {"objective": _DEFAULT_OBJECTIVES[task], "num_class": class_count}
    if params.get("booster") == "gblinear" and any(feature.levels for feature in features):
        raise SettingsError("gblinear takes no text features. Use algorithm: logistic_regression.")
    for name, format_constraints in (
        ("monotone_constraints", _format_monotone_constraints),
        ("interaction_constraints", _format_interaction_constraints),
    ):
        if name in params:
            params[name] = format_constraints(params[name], features)
    return params


def get_feature_types(features: Sequence[Feature]) -> list[str]:
    """Return XGBoost's type code for each of `features`: categorical or quantitative."""
    return ["c" if feature.levels else "q" for feature in features]


def _format_monotone_constraints(constraints: Any, features: Sequence[Feature]) -> str:
    if not isinstance(constraints, dict) or set(map(str, constraints.values())) - set(_DIRECTIONS):
        raise SettingsError(
            "Write params.monotone_constraints by name: {income: increasing, debt: decreasing}."
        )
    directions = [0] * len(features)
    indices = _find_feature_indices(list(constraints), features)
    for index, direction in zip(indices, constraints.values(), strict=True):
        if features[index].levels is not None:
            raise SettingsError(
                f"{features[index].name!r} is a category, which has no order. "
                "Remove it from params.monotone_constraints."
            )
        directions[index] = _DIRECTIONS[str(direction)]
    return f"({','.join(map(str, directions))})"


def _format_interaction_constraints(groups: Any, features: Sequence[Feature]) -> str:
    if not isinstance(groups, list) or not all(isinstance(group, list) for group in groups):
        raise SettingsError("Write params.interaction_constraints by name: [[a, b], [c]].")
    return str([_find_feature_indices(group, features) for group in groups])


def _find_feature_indices(names: list[Any], features: Sequence[Feature]) -> list[int]:
    try:
        return find_columns(list(map(str, names)), [feature.name for feature in features])
    except DataError as error:
        raise SettingsError(f"A constraint in params names no feature: {error}") from None


def _list_valid_names() -> set[str]:
    from xgboost import XGBModel

    return (set(XGBModel().get_params()) - _WRAPPER_PARAMS) | set(_NATIVE_PARAMS.split())
