"""Folds a pipeline's preprocessing into its estimator, so that the model takes the raw columns.

Encoders become categorical splits or coefficients. So do imputers, and a linear model's scalers.
What cannot be folded exactly stays in `Feature.steps`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nightscore.conversion.importers.components import Component
from nightscore.errors import ModelError
from nightscore.model.booster import XGBoostPredictor
from nightscore.model.features import Feature
from nightscore.model.forest import Tree
from nightscore.model.linear import LinearPredictor, get_coefficient_slices
from nightscore.model.model import Model
from nightscore.model.predictor import Predictor
from nightscore.model.preprocessing import Step
from nightscore.model.trees import TreePredictor
from nightscore.model.xgboost_document import get_category_sets, set_category_sets

# Folding a larger shift into an intercept would lose more than 1e-11 to cancellation.
_MAX_FOLDED_SHIFT = 1e5


@dataclass(frozen=True)
class _Input:
    """An input of the estimator, as `feature` followed by a lookup in `values`.

    For a category, `values` is indexed by code, and ends with the value for NaN. For a number it
    has only the value for NaN, or is None.
    """

    feature: Feature
    values: np.ndarray | None = None

    @property
    def is_categorical(self) -> bool:
        return self.values is not None and self.feature.levels is not None


type _Order = Callable[[Sequence[Feature]], list[Feature]]
type _Folded = tuple[list[Feature], Predictor]


def fold_components(
    model: Model, components: Sequence[Component], column_order: Sequence[str] = ()
) -> Model:
    """Return a model of raw columns that equals `model` applied to `components`.

    Its features are in `column_order`, or else in the order of `components`.
    """
    if len(components) != len(model.features):
        raise ModelError(
            f"The pipeline gives {len(components)} inputs, but its estimator takes "
            f"{len(model.features)}. Fit the whole pipeline again."
        )
    positions = {name: position for position, name in enumerate(column_order)}

    def sort_features(features: Sequence[Feature]) -> list[Feature]:
        return sorted(dict.fromkeys(features), key=lambda feature: positions.get(feature.name, 0))

    encoded = list(map(_apply_encoding, components, model.features, strict=True))
    inputs = _resolve_nulls(_share_levels(encoded))
    features, predictor = _FOLDS[type(model.predictor)](model.predictor, inputs, sort_features)
    return replace(model, features=tuple(features), predictor=predictor)


def _apply_encoding(component: Component, feature: Feature) -> Component:
    """Apply the levels and sentinels that the estimator itself has for `feature`."""
    if component.is_raw:
        return Component(replace(feature, name=component.feature.name))
    if feature.levels:
        component = component.find_categories(feature.levels)
    return component.add_steps(*(Step("mask", sentinel) for sentinel in feature.sentinels))


def _share_levels(components: Sequence[Component]) -> list[Component]:
    """Give a category that only tests for null the levels with which its column is encoded.

    With levels of its own, it would count the column's other levels as unseen.
    """
    categories = (component.feature for component in components if component.feature.levels)
    by_level_count = sorted(categories, key=lambda feature: feature.n_levels or 0)
    widest_features = {feature.name: feature for feature in by_level_count}
    results = []
    for component in components:
        values = component.level_values
        feature = widest_features.get(component.feature.name)
        if feature and values is not None and (values[:-1] == values[0]).all():
            level_values = np.append(np.full((feature.n_levels or 0) + 1, values[0]), values[-1])
            component = Component(feature, level_values)
        results.append(component)
    return results


def _resolve_nulls(components: Sequence[Component]) -> list[_Input]:
    """Give null its own code in the categories where it differs from an unseen level."""
    distinct_null_features = {
        component.feature
        for component in components
        if (values := component.level_values) is not None
        and not np.array_equal(values[-2], values[-1], equal_nan=True)
    }
    inputs = []
    for component in components:
        feature = component.feature
        values = component.level_values
        if values is None:
            inputs.append(_Input(feature))
        elif feature in distinct_null_features:
            steps = (Step("encode_null", len(values) - 2),)
            inputs.append(_Input(replace(feature, steps=steps), np.r_[values[:-2], values[:-3:-1]]))
        else:
            inputs.append(_Input(feature, values[:-1]))
    return inputs


def _fold_linear(predictor: LinearPredictor, inputs: list[_Input], sort: _Order) -> _Folded:
    intercepts = predictor.intercepts.copy()
    terms: dict[Feature, np.ndarray] = {}
    imputed_values: dict[Feature, float] = {}
    for item, weights in zip(inputs, predictor.coefficients.T, strict=True):
        entries: slice | int = slice(None)
        if item.values is not None:
            # A missing level adds nothing in a LinearPredictor, so its term joins the intercept.
            feature = item.feature
            shift = np.nan_to_num(item.values[-1])
            term = np.outer(weights, np.nan_to_num(item.values[:-1]) - shift)
        else:
            feature, scale, shift, imputed_value = _fold_affine_steps(item.feature)
            earlier_value = imputed_values.setdefault(feature, imputed_value)
            if not np.array_equal(earlier_value, imputed_value, equal_nan=True):
                feature, scale, shift = item.feature, 1.0, 0.0
                imputed_values[feature] = np.nan
            is_element = feature.size and not feature.steps
            entries = int(item.feature.steps[0].operand) if is_element else 0
            term = weights * scale
        if feature not in terms:
            terms[feature] = np.zeros((len(weights), get_coefficient_slices([feature])[0].stop))
        terms[feature][:, entries] += term
        intercepts += weights * shift
    features = sort(list(terms))
    # Without an imputer, the library has no result for a missing number, so such a row scores NaN.
    fills = [imputed_values[feature] if feature.is_number else 0.0 for feature in features]
    coefficients = np.hstack([terms[feature] for feature in features])
    return features, LinearPredictor(coefficients, intercepts, np.array(fills))


def _fold_affine_steps(feature: Feature) -> tuple[Feature, float, float, float]:
    """Return a feature, and the scale, shift and imputed value with which it equals `feature`."""
    scale = 1.0
    shift = 0.0
    imputed_value = np.nan
    for operation, operand, *_ in feature.steps:
        if operation == "add":
            shift += operand
        elif operation in ("multiply", "divide"):
            factor = operand if operation == "multiply" else 1 / operand
            scale *= factor
            shift *= factor
        elif operation == "impute" and scale:
            imputed_value = (operand - shift) / scale if np.isnan(imputed_value) else imputed_value
        elif operation != "element":
            return feature, 1.0, 0.0, np.nan
    if abs(shift) > _MAX_FOLDED_SHIFT and not feature.size:
        return feature, 1.0, 0.0, np.nan
    return replace(feature, steps=()), scale, shift, imputed_value


def _index_tree_inputs(
    inputs: list[_Input], is_used: np.ndarray, sort: _Order
) -> tuple[list[_Input], list[Feature], np.ndarray]:
    """Return `inputs` with lone imputers folded, the distinct features, and each one's index."""
    inputs = [
        _Input(replace(item.feature, steps=()), np.array([item.feature.steps[0].operand]))
        if [step.operation for step in item.feature.steps] == ["impute"]
        else item
        for item in inputs
    ]
    # A vector may have a million entries, of which the trees read a few.
    needed = [
        item.feature
        for item, used in zip(inputs, is_used, strict=True)
        if used or not item.feature.size
    ]
    features = sort(needed or [inputs[0].feature])
    indices = {feature: index for index, feature in enumerate(features)}
    return inputs, features, np.array([indices.get(item.feature, 0) for item in inputs])


def _fold_trees(predictor: TreePredictor, inputs: list[_Input], sort: _Order) -> _Folded:
    inputs, features, indices = _index_tree_inputs(inputs, predictor.get_used_features(()), sort)
    has_values = np.array([item.values is not None for item in inputs])
    # Splits on one-hot inputs repeat, so each distinct numeric split is routed once.
    routes: dict[tuple[Any, ...], tuple[bool, np.ndarray]] = {}

    def fold_tree(tree: Tree) -> Tree:
        is_split = np.asarray(tree.left_children) >= 0
        input_indices = np.where(is_split, tree.features, 0)
        thresholds = np.asarray(tree.thresholds)
        default_left = np.array(tree.default_left, bool)
        zero_is_missing = np.broadcast_to(
            False if tree.zero_is_missing is None else tree.zero_is_missing, is_split.shape
        ).copy()
        left_categories = dict(tree.left_categories)
        right_categories = dict(tree.right_categories)
        for node in np.flatnonzero(is_split & has_values[input_indices]).tolist():
            item = inputs[input_indices[node]]
            key = (input_indices[node], thresholds[node], default_left[node], zero_is_missing[node])
            if node in left_categories or node in right_categories or key not in routes:
                goes_right = _route_values(predictor, tree, node, item.values)
                route = (not goes_right[-1], np.flatnonzero(goes_right[:-1]))
                if node not in left_categories and node not in right_categories:
                    routes[key] = route
            else:
                route = routes[key]
            if zero_is_missing[node] and not item.is_categorical and default_left[node] != route[0]:
                raise ModelError(
                    f"The model has zero_as_missing, and the pipeline imputes "
                    f"{item.feature.name!r}. Fit it without one of them."
                )
            default_left[node] = route[0]
            if item.is_categorical:
                left_categories.pop(node, None)
                right_categories[node] = route[1]
        return replace(
            tree,
            features=indices[input_indices],
            default_left=default_left,
            left_categories=left_categories,
            right_categories=right_categories,
        )

    trees = [fold_tree(tree) for tree in predictor.trees]
    return features, replace(predictor, trees=trees, n_features=len(features))


def _route_values(predictor: TreePredictor, tree: Tree, node: int, raw_values: Any) -> np.ndarray:
    """Return which of `raw_values` go right at `node` of `tree`."""
    values = raw_values.astype(predictor.input_type).astype(np.float64)
    values[np.abs(values) <= predictor.zero_tolerance] = 0
    is_missing = np.isnan(values)
    codes = values if predictor.category_rounding == "exact" else np.trunc(values)
    if node in tree.left_categories:
        goes_right = ~np.isin(codes, tree.left_categories[node])
    elif node in tree.right_categories:
        goes_right = np.isin(codes, tree.right_categories[node])
    else:
        goes_right = values > np.asarray(tree.thresholds)[node]
        if tree.zero_is_missing is not None and np.asarray(tree.zero_is_missing)[node]:
            is_missing |= values == 0
    goes_right[is_missing] = not np.asarray(tree.default_left)[node]
    return goes_right


def _fold_xgboost(predictor: XGBoostPredictor, inputs: list[_Input], sort: _Order) -> _Folded:
    if predictor.is_linear:
        features = [item.feature for item in inputs]
        if any(item.is_categorical for item in inputs) or sort(features) != features:
            raise ModelError(
                "A gblinear model cannot follow an encoder or reordered columns. Compute its "
                "inputs upstream, and load the model without the pipeline."
            )
        return features, predictor
    inputs, features, indices = _index_tree_inputs(inputs, predictor.get_used_features(()), sort)
    learner = predictor.document["learner"]
    for tree in learner["gradient_booster"]["model"]["trees"]:
        if any(item.values is not None for item in inputs):
            _rewrite_xgboost_splits(tree, inputs)
        # A pruned node stays in the arrays, with an index that is out of range.
        tree["split_indices"] = [
            int(indices[index]) if 0 <= index < len(inputs) else index
            for index in tree["split_indices"]
        ]
        tree["tree_param"]["num_feature"] = str(len(features))
    learner["learner_model_param"]["num_feature"] = str(len(features))
    learner["feature_names"] = []
    learner["feature_types"] = []
    return features, XGBoostPredictor.from_document(predictor.document)


def _rewrite_xgboost_splits(tree: dict[str, Any], inputs: list[_Input]) -> None:
    category_sets = get_category_sets(tree)
    tree["default_left"] = list(map(int, tree["default_left"]))
    for node, index in enumerate(tree["split_indices"]):
        if tree["left_children"][node] == -1 or not 0 <= index < len(inputs):
            continue
        if (raw_values := inputs[index].values) is None:
            continue
        values = raw_values.astype(np.float32)
        if node in category_sets:
            goes_right = np.isin(np.floor(values), category_sets[node])
        else:
            goes_right = values >= np.float32(tree["split_conditions"][node])
        goes_right[np.isnan(values)] = not tree["default_left"][node]
        tree["default_left"][node] = int(not goes_right[-1])
        if inputs[index].is_categorical:
            # XGBoost rejects an empty set, so use the code after the last, which no level has.
            category_sets[node] = np.flatnonzero(goes_right[:-1]).tolist() or [len(values) - 1]
    set_category_sets(tree, category_sets)


_FOLDS: dict[type, Callable[[Any, list[_Input], _Order], _Folded]] = {
    LinearPredictor: _fold_linear,
    TreePredictor: _fold_trees,
    XGBoostPredictor: _fold_xgboost,
}
