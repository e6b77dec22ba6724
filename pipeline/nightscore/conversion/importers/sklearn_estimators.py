"""Converts scikit-learn's fitted estimators to predictors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nightscore.conversion.importers.levels import unpack_bitset
from nightscore.conversion.importers.options import check_known_names
from nightscore.conversion.importers.saved_objects import SavedObject, inspect_object
from nightscore.errors import ModelError
from nightscore.model.forest import Tree
from nightscore.model.linear import LinearPredictor
from nightscore.model.predictor import Link, Predictor
from nightscore.model.trees import TreePredictor

_TREE_FIELDS = """
    left_child right_child feature threshold left_cat_bitset impurity n_node_samples
    weighted_n_node_samples missing_go_to_left split_kind
"""
_HISTOGRAM_TREE_FIELDS = """
    value count feature_idx num_threshold missing_go_to_left left right gain depth is_leaf
    bin_threshold is_categorical bitset_idx
"""
# The parameters that only affect fitting, or that the converters read, in scikit-learn 1.x.
_LOGISTIC_PARAMS = """
    C Cs alpha alphas class_weight cv dual fit_intercept intercept_scaling l1_ratio l1_ratios
    max_iter multi_class n_jobs penalty random_state refit scoring solver tol use_legacy_attributes
    verbose warm_start
"""
_TREE_PARAMS = """
    alpha base_estimator bootstrap categorical_features ccp_alpha class_weight criterion
    early_stopping estimator estimator_params init interaction_cst l2_regularization learning_rate
    loss max_bins max_depth max_features max_iter max_leaf_nodes max_samples min_impurity_decrease
    min_samples_leaf min_samples_split min_weight_fraction_leaf monotonic_cst n_estimators
    n_iter_no_change n_jobs oob_score quantile random_state scoring splitter subsample tol
    validation_fraction verbose warm_start
"""
_LINKS: dict[str, Link] = {
    **dict.fromkeys(["squared_error", "absolute_error", "huber", "quantile"], "identity"),
    **dict.fromkeys(["poisson", "gamma"], "exp"),
    **dict.fromkeys(["log_loss", "exponential"], "sigmoid"),
}
# The values of a node's `split_kind`.
_NUMERIC_SPLIT = 0
_BITSET_SPLIT = 1
_HASH_SPLIT = 2


def is_supported_estimator(estimator: SavedObject) -> bool:
    """Return whether `convert_estimator` takes the class of `estimator`."""
    return estimator.library == "sklearn" and estimator.class_name in _CONVERTERS


def convert_estimator(estimator: SavedObject) -> Predictor:
    """Return the predictor of the fitted `estimator`. An unknown parameter raises ModelError."""
    convert = _CONVERTERS[estimator.class_name]
    is_linear = convert is _convert_logistic_regression
    estimator.check_params(_LOGISTIC_PARAMS if is_linear else _TREE_PARAMS)
    return convert(estimator)


def _convert_logistic_regression(estimator: SavedObject) -> Predictor:
    coefficients = estimator["coef_"]
    if hasattr(coefficients, "toarray"):
        coefficients = coefficients.toarray()
    if not isinstance(coefficients, np.ndarray):
        raise ModelError("The coefficients were saved sparse. Call densify, and save it again.")
    is_one_vs_rest = estimator.get("multi_class") == "ovr" or estimator["solver"] == "liblinear"
    if len(coefficients) > 1 and is_one_vs_rest:
        raise ModelError(
            "One-vs-rest logistic regression is not supported. Fit it with a multinomial solver."
        )
    intercepts = np.zeros(len(coefficients)) + estimator["intercept_"]
    # Before 1.8, this option made two classes a softmax over the margin and its negation.
    if len(coefficients) == 1 and estimator.get("multi_class") == "multinomial":
        coefficients = 2 * coefficients
        intercepts = 2 * intercepts
    # scikit-learn rejects a row with a missing value, so such a row scores NaN.
    imputed_values = np.full(coefficients.shape[1], np.nan)
    return LinearPredictor(np.array(coefficients, float), intercepts, imputed_values)


def _convert_histogram_boosting(estimator: SavedObject) -> Predictor:
    # The trees number the categorical columns first.
    columns = np.arange(estimator["n_features_in_"])
    if estimator["_preprocessor"] is not None:
        columns = np.argsort(~estimator["is_categorical_"], kind="stable")
    trees = [
        _convert_histogram_tree(inspect_object(tree), columns, output_index)
        for round_trees in estimator["_predictors"]
        for output_index, tree in enumerate(round_trees)
    ]
    base_margin = np.ravel(estimator["_baseline_prediction"]).tolist()
    return TreePredictor(
        display_name="histogram gradient boosting",
        trees=trees,
        n_features=len(columns),
        base_margin=base_margin,
        link=_get_link(estimator, len(base_margin)),
    )


def _convert_histogram_tree(tree: SavedObject, columns: np.ndarray, output_index: int) -> Tree:
    nodes = tree["nodes"]
    check_known_names(nodes.dtype.names, _HISTOGRAM_TREE_FIELDS, "A scikit-learn tree")
    is_leaf = nodes["is_leaf"] > 0
    return Tree(
        left_children=np.where(is_leaf, -1, nodes["left"].astype(np.int64)),
        right_children=nodes["right"].copy(),
        features=columns[nodes["feature_idx"]],
        thresholds=nodes["num_threshold"].copy(),
        default_left=nodes["missing_go_to_left"].copy(),
        leaf_values=nodes["value"].copy(),
        output=output_index,
        cover=nodes["count"].copy(),
        left_categories={
            node: unpack_bitset(tree["raw_left_cat_bitsets"][nodes["bitset_idx"][node]])
            for node in np.flatnonzero((nodes["is_categorical"] > 0) & ~is_leaf).tolist()
        },
    )


def _convert_gradient_boosting(estimator: SavedObject) -> Predictor:
    learning_rate = float(estimator["learning_rate"])
    trees = [
        _convert_tree(tree, lambda values: learning_rate * values[:, 0], output_index)
        for round_trees in estimator["estimators_"]
        for output_index, tree in enumerate(round_trees)
    ]
    output_count = len(estimator["estimators_"][0])
    link_scale = 2.0 if estimator["loss"] == "exponential" else 1.0
    return TreePredictor(
        display_name="gradient boosting",
        trees=trees,
        n_features=int(estimator["n_features_in_"]),
        base_margin=(_compute_initial_margins(estimator, output_count) / link_scale).tolist(),
        link=_get_link(estimator, output_count),
        link_scale=link_scale,
        input_type="float32",
    )


def _compute_initial_margins(estimator: SavedObject, output_count: int) -> np.ndarray:
    if estimator["init_"] == "zero":
        return np.zeros(output_count)
    initial = inspect_object(estimator["init_"])
    if initial.class_name == "DummyRegressor":
        return np.ravel(initial["constant_"]).astype(float)
    if initial.class_name != "DummyClassifier" or initial["strategy"] != "prior":
        raise ModelError(
            f"The estimator has init={initial.class_name}, but only the default and 'zero' are "
            "supported. Fit it without `init`."
        )
    epsilon = np.finfo(np.float64).eps
    log_priors = np.log(np.clip(initial["class_prior_"], epsilon, 1 - epsilon))
    return np.diff(log_priors) if output_count == 1 else log_priors - log_priors.mean()


def _convert_forest(estimator: SavedObject) -> Predictor:
    if estimator["n_outputs_"] > 1:
        raise ModelError("The model predicts several targets. Train one model for each.")
    members = estimator.get("estimators_", [estimator])
    class_count = len(estimator.get("classes_", ()))

    def get_leaf_values(values: np.ndarray) -> np.ndarray:
        if class_count:
            values = values / values.sum(axis=1, keepdims=True)
        return (values[:, 1] if class_count == 2 else values) / len(members)

    return TreePredictor(
        display_name="random forest" if len(members) > 1 else "decision tree",
        trees=[_convert_tree(member, get_leaf_values) for member in members],
        n_features=int(estimator["n_features_in_"]),
        base_margin=[0.0] * (class_count if class_count > 2 else 1),
        link="probability" if class_count else "identity",
        input_type="float32",
    )


def _convert_tree(
    estimator: Any, get_leaf_values: Callable[[np.ndarray], np.ndarray], output_index: int = 0
) -> Tree:
    """`get_leaf_values` converts the tree's values, of shape (nodes, classes or 1)."""
    saved = inspect_object(estimator)
    tree = inspect_object(saved["tree_"])
    nodes = tree["nodes"]
    check_known_names(nodes.dtype.names, _TREE_FIELDS, "A scikit-learn tree")
    left_categories = {}
    if "split_kind" in nodes.dtype.names:  # since scikit-learn 1.10
        is_categorical = (nodes["left_child"] >= 0) & (nodes["split_kind"] != _NUMERIC_SPLIT)
        for index in np.flatnonzero(is_categorical).tolist():
            level_count = saved["_categorical_counts"][nodes["feature"][index]]
            left_categories[index] = _get_left_codes(nodes[index], level_count)
    return Tree(
        left_children=nodes["left_child"].copy(),
        right_children=nodes["right_child"].copy(),
        features=nodes["feature"].copy(),
        thresholds=nodes["threshold"].copy(),
        default_left=nodes["missing_go_to_left"].copy(),
        leaf_values=get_leaf_values(tree["values"][:, 0]),
        output=output_index,
        cover=nodes["weighted_n_node_samples"].copy(),
        left_categories=left_categories,
    )


def _get_left_codes(node: np.void, level_count: int) -> np.ndarray:
    if node["split_kind"] == _BITSET_SPLIT:
        return unpack_bitset(node["left_cat_bitset"])
    if node["split_kind"] != _HASH_SPLIT:
        raise ModelError(f"A scikit-learn tree has the unknown split_kind {node['split_kind']}.")
    # A code goes left if the lowbias32 hash of the code XOR the seed is odd.
    hashes = np.arange(level_count, dtype=np.uint32) ^ np.uint32(node["left_cat_bitset"][0])
    hashes = (hashes ^ (hashes >> 16)) * np.uint32(0x7FEB352D)
    hashes = (hashes ^ (hashes >> 15)) * np.uint32(0x846CA68B)
    return np.flatnonzero((hashes ^ (hashes >> 16)) & 1)


def _get_link(estimator: SavedObject, output_count: int) -> Link:
    loss = estimator["loss"]
    if not isinstance(loss, str) or loss not in _LINKS:
        name = loss if isinstance(loss, str) else inspect_object(loss).class_name
        raise ModelError(f"The loss {name} is not supported. Use one of: {', '.join(_LINKS)}.")
    return "softmax" if output_count > 1 else _LINKS[loss]


_FAMILIES = {
    "HistGradientBoosting": _convert_histogram_boosting,
    "GradientBoosting": _convert_gradient_boosting,
    **dict.fromkeys(["RandomForest", "ExtraTrees", "DecisionTree", "ExtraTree"], _convert_forest),
}
# By class name.
_CONVERTERS: dict[str, Callable[[SavedObject], Predictor]] = {
    "LogisticRegression": _convert_logistic_regression,
    "LogisticRegressionCV": _convert_logistic_regression,
    **{
        family + task: convert
        for family, convert in _FAMILIES.items()
        for task in ("Classifier", "Regressor")
    },
}
