"""Imports Python estimators of XGBoost, LightGBM and scikit-learn, alone or in a pipeline."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nightscore.conversion.importers.components import Component
from nightscore.conversion.importers.folding import fold_components
from nightscore.conversion.importers.lightgbm import import_lightgbm
from nightscore.conversion.importers.options import (
    SUPPORTED_MODELS,
    ImportOptions,
    add_sentinel,
    normalize_labels,
)
from nightscore.conversion.importers.saved_objects import SavedObject, inspect_object
from nightscore.conversion.importers.sklearn_estimators import (
    convert_estimator,
    is_supported_estimator,
)
from nightscore.conversion.importers.sklearn_transformers import (
    Matrix,
    check_transformer,
    trace_category_preprocessor,
    trace_transformer,
)
from nightscore.conversion.importers.xgboost import import_xgboost, parse_document
from nightscore.errors import ModelError
from nightscore.model.features import Feature
from nightscore.model.model import Model
from nightscore.model.preprocessing import Step

_SEARCHES = ("GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV")
_NOT_FITTED = "The estimator is not fitted. Call its fit method first."


def import_estimator(
    value: Any, options: ImportOptions, container_names: Sequence[str] | None = None
) -> Model:
    """Build a model from `value`, a fitted estimator or its `SavedObject`, and from `options`.

    `container_names` apply if the estimator has no feature names.
    """
    transformers, estimator = _unwrap(value)
    is_booster = estimator.library in ("xgboost", "lightgbm")
    if not (is_booster or is_supported_estimator(estimator)):
        raise ModelError(
            f"{estimator.class_name} is not supported. Pass a reference, a path or a fitted "
            f"estimator; for a Spark model, save it and pass its directory. {SUPPORTED_MODELS}"
        )
    if is_booster and not transformers:
        return _import_booster(estimator, options, container_names)
    first_step = _find_first_step(transformers[0]) if transformers else estimator
    if transformers:
        check_transformer(first_step)
    if "n_features_in_" not in first_step.state:
        raise ModelError(_NOT_FITTED)
    stored_names = [str(name) for name in first_step.get("feature_names_in_", ())]
    names = options.get_feature_names(stored_names or container_names, first_step["n_features_in_"])
    matrix = Matrix.from_frame([Component.from_column(name) for name in names])
    for transformer in transformers:
        matrix = trace_transformer(transformer, matrix)
    components = matrix.components
    input_names = [f"x{index}" for index in range(len(components))]
    if is_booster:
        model = _import_booster(estimator, replace(options, features=input_names))
        if estimator.library == "xgboost":
            components = [component.round_levels_up() for component in components]
        if matrix.is_sparse and estimator.library == "xgboost":  # absent entries are missing to it
            components = [component.add_steps(Step("mask", 0.0)) for component in components]
    else:
        predictor = convert_estimator(estimator)
        classes = normalize_labels(estimator.get("classes_", ()))
        model = Model(tuple(map(Feature, input_names)), predictor, classes)
        components = trace_category_preprocessor(estimator, components)
    return fold_components(model, components, names)


def _unwrap(value: Any) -> tuple[list[Any], SavedObject]:
    """Return the transformers and the final estimator inside searches and pipelines."""
    saved = inspect_object(value)
    if saved.library == "sklearn" and saved.class_name in _SEARCHES:
        if "best_estimator_" not in saved.state:
            raise ModelError(f"The {saved.class_name} has no best_estimator_. Fit it with refit.")
        return _unwrap(saved["best_estimator_"])
    if saved.library == "sklearn" and saved.class_name == "Pipeline":
        check_transformer(saved)
        *transformers, last_step = _list_steps(saved)
        inner_transformers, estimator = _unwrap(last_step)
        return transformers + inner_transformers, estimator
    return [], saved


def _list_steps(pipeline: SavedObject) -> list[Any]:
    return [step for _, step in pipeline["steps"] if step is not None and step != "passthrough"]


def _find_first_step(transformer: Any) -> SavedObject:
    saved = inspect_object(transformer)
    is_pipeline = saved.library == "sklearn" and saved.class_name == "Pipeline"
    return _find_first_step(_list_steps(saved)[0]) if is_pipeline else saved


def _import_booster(
    saved: SavedObject, options: ImportOptions, container_names: Sequence[str] | None = None
) -> Model:
    """Import a Booster, or one of its library's scikit-learn wrappers."""
    if saved.class_name == "Booster" and saved.library == "xgboost":
        document = parse_document(bytes(saved["handle"]))["Model"]
        return import_xgboost(document, options, container_names)
    if saved.class_name == "Booster":
        text = saved.get("_handle") or saved["handle"]
        return import_lightgbm(text, options, container_names, int(saved["best_iteration"]))
    if not saved.class_name.startswith(("XGB", "LGBM")):
        raise ModelError(f"{saved.class_name} is not supported. {SUPPORTED_MODELS}")
    if saved.get("_Booster") is None:
        raise ModelError(_NOT_FITTED)
    if not isinstance(saved["objective"], str | None):
        raise ModelError(
            "The estimator's `objective` is a function, so the link function is unknown. "
            "Train it with a built-in objective."
        )
    # LightGBM's wrappers pass their parameters to `Booster.predict`.
    if str(saved.get("_other_params", {}).get("pred_early_stop")).lower() in ("true", "+"):
        raise ModelError(
            "The estimator has pred_early_stop, so its predictions skip some trees. Call "
            "set_params(pred_early_stop=False) to score with all of them."
        )
    model = _import_booster(inspect_object(saved["_Booster"]), options, container_names)
    if saved.class_name == "LGBMClassifier":
        model = replace(model, classes=normalize_labels(saved["_classes"]))
    return add_sentinel(model, saved["missing"]) if saved.library == "xgboost" else model
