"""Makes a missing value neutral in a feature that training never saw missing.

An unseen level is encoded as missing. Fitting gives such a value an arbitrary effect: XGBoost
sends it the same way at every split, and a linear model gives it no term. These functions change
only stored parameters, so every scoring route and every export reproduces the result. A row
without such a value keeps its score.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nightscore.model.features import Feature
from nightscore.model.linear import LinearPredictor, get_coefficient_slices

# Within both limits, missing values are too rare to reach most splits or to fit a term.
_MAX_IGNORED_MISSING_ROWS = 10
_MAX_IGNORED_MISSING_FRACTION = 0.001


def find_complete_features(missing_counts: np.ndarray, row_count: int) -> np.ndarray:
    """Return a mask of the features whose `missing_counts` in `row_count` rows are negligible."""
    limit = min(_MAX_IGNORED_MISSING_ROWS, _MAX_IGNORED_MISSING_FRACTION * row_count)
    return missing_counts <= limit


def center_level_coefficients(
    predictor: LinearPredictor,
    features: Sequence[Feature],
    entry_fractions: np.ndarray,
    row_count: int,
) -> LinearPredictor:
    """Move the mean term of each complete category of `features` into the intercepts.

    A missing level then has the mean term, as an imputed number does. `entry_fractions` is the
    weighted fraction of the `row_count` training rows that have each entry of `predictor`.
    """
    coefficients = predictor.coefficients.copy()
    intercepts = predictor.intercepts.copy()
    for feature, entries in zip(features, get_coefficient_slices(features), strict=True):
        fractions = entry_fractions[entries]
        missing_count = np.round((1 - fractions.sum()) * row_count)
        if feature.levels and find_complete_features(missing_count, row_count):
            mean_terms = coefficients[:, entries] @ fractions / fractions.sum()
            coefficients[:, entries] -= mean_terms[:, None]
            intercepts += mean_terms
    return replace(predictor, coefficients=coefficients, intercepts=intercepts)


def balance_default_directions(document: dict[str, Any], is_complete: np.ndarray) -> None:
    """Rewrite `default_left` in the XGBoost `document`, at splits on features in `is_complete`.

    Sending every missing value to the child with more cover would score it as the most common
    value, which can be far from the mean. Each split therefore takes the child that keeps the
    margin, summed over all trees so far, closest to its cover-weighted mean.
    """
    booster = document["learner"]["gradient_booster"]
    model = booster.get("gbtree", booster)["model"]
    feature_indices = set(np.flatnonzero(is_complete).tolist())
    shifts_by_output: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for tree, output_index in zip(model.get("trees", ()), model.get("tree_info", ()), strict=True):
        if "sum_hessian" in tree:
            _balance_tree(tree, feature_indices, shifts_by_output[output_index])


def _balance_tree(
    tree: dict[str, Any], feature_indices: set[int], shifts: dict[int, float]
) -> None:
    """`shifts` is the mean change of the margin when a feature is missing, and is updated."""
    left_children = tree["left_children"]
    right_children = tree["right_children"]
    covers = [max(cover, 1e-12) for cover in tree["sum_hessian"]]
    means = _compute_node_means(tree, covers)
    # With each node: by feature, the factor by which its being missing multiplies the node's cover.
    stack: list[tuple[int, dict[int, float]]] = [(0, {})]
    while stack:
        node, factors = stack.pop()
        if left_children[node] == -1:
            continue
        children = (left_children[node], right_children[node])
        feature_index = tree["split_indices"][node]
        if feature_index not in feature_indices:
            stack += [(child, factors) for child in children]
            continue
        target = means[node] - shifts[feature_index]
        default = min(children, key=lambda child: (abs(means[child] - target), -covers[child]))
        tree["default_left"][node] = int(default == children[0])
        factor = factors.get(feature_index, 1.0)
        shifts[feature_index] += factor * covers[node] / covers[0] * (means[default] - means[node])
        for child in children:
            child_factor = factor * covers[node] / covers[child] if child == default else 0.0
            stack.append((child, factors | {feature_index: child_factor}))


def _compute_node_means(tree: dict[str, Any], covers: list[float]) -> list[float]:
    """Return the cover-weighted mean leaf value below each node. With vector leaves, all are 0."""
    if int(tree["tree_param"]["size_leaf_vector"]) > 1:
        return [0.0] * len(covers)
    left_children = tree["left_children"]
    right_children = tree["right_children"]
    splits = [0] if left_children[0] != -1 else []
    for node in splits:  # grows to all splits, parents first
        children = (left_children[node], right_children[node])
        splits += [child for child in children if left_children[child] != -1]
    means = list(tree["split_conditions"])
    for node in reversed(splits):
        left = left_children[node]
        right = right_children[node]
        weighted_sum = means[left] * covers[left] + means[right] * covers[right]
        means[node] = weighted_sum / (covers[left] + covers[right])
    return means
