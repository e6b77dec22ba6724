"""The SHAP kernel gives the Shapley values that enumerating every subset of features gives."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from forests import (
    compute_reference_margins,
    evaluate_split,
    make_edge_case_rows,
    make_random_thresholds,
    make_random_tree,
)
from nightscore.model.forest import Forest
from nightscore.model.kernels.plan import pad_row_count
from nightscore.model.kernels.shap import select_largest
from nightscore.model.kernels.shap_plan import ShapPlan

OPTIONS = {
    "input_dtype": np.float64,
    "margin_dtype": np.float64,
    "comparison": "<=",
    "category_rounding": "truncate",
    "zero_tolerance": 0.0,
}


def add_cover(rng, tree):
    """Give the leaves weights of very different sizes, and zero to some of them."""
    cover = np.exp(rng.normal(0, 3, len(tree.left_children)))
    cover[rng.random(len(cover)) < 0.1] = 0
    for node in np.flatnonzero(tree.left_children >= 0)[::-1]:
        cover[node] = cover[tree.left_children[node]] + cover[tree.right_children[node]]
    return replace(tree, cover=cover)


def compute_expected_leaf(tree, node, rows, known_features):
    """Return the mean leaf, (rows, leaf size), if only the bit set `known_features` is known."""
    children = tree.left_children[node], tree.right_children[node]
    if children[0] < 0:
        return np.tile(tree.leaf_values[node], (len(rows), 1))
    left, right = (compute_expected_leaf(tree, child, rows, known_features) for child in children)
    if known_features >> tree.features[node] & 1:
        fraction = evaluate_split(tree, node, rows[:, tree.features[node]], OPTIONS)[:, None]
    else:
        fraction = tree.cover[children[0]] / tree.cover[node] if tree.cover[node] else 0.5
    return fraction * left + (1 - fraction) * right


def enumerate_shapley_values(trees, rows, output_count):
    """Return (outputs, features, rows), and the value of the empty set."""
    feature_count = rows.shape[1]
    subset_values = np.zeros((1 << feature_count, output_count, len(rows)))
    for subset, values in enumerate(subset_values):
        for tree in trees:
            leaves = compute_expected_leaf(tree, 0, rows, subset).T
            values[tree.output : tree.output + len(leaves)] += leaves
    shapley_values = np.zeros((output_count, feature_count, len(rows)))
    for subset, values in enumerate(subset_values):
        for feature in range(feature_count):
            if not subset >> feature & 1:
                weight = 1 / (feature_count * math.comb(feature_count - 1, subset.bit_count()))
                gain = subset_values[subset | 1 << feature] - values
                shapley_values[:, feature] += weight * gain
    return shapley_values, subset_values[0, :, 0]


def run_kernel(trees, rows, output_count):
    options = {"feature_count": rows.shape[1], "base_margin": np.zeros(output_count)}
    forest = Forest.from_trees(trees, **options, **OPTIONS)
    plan = pickle.loads(pickle.dumps(ShapPlan(forest, forest.cover)))
    columns = np.zeros((len(plan.used_features), pad_row_count(len(rows))))
    columns[:, : len(rows)] = rows.T[plan.used_features]
    values = np.zeros((output_count, rows.shape[1], len(rows)))
    for output_index in range(output_count):
        values[output_index, plan.used_features] = plan.compute_values(
            columns, len(rows), output_index
        )
    return values, plan.biases


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    seed=st.integers(0, 2**32),
    feature_count=st.integers(1, 6),
    leaf_counts=st.lists(st.integers(1, 20), min_size=1, max_size=3),
    shape=st.sampled_from(["complete", "chain", "irregular"]),
    row_count=st.sampled_from([1, 2, 3, 5, 63, 65, 67, 130, 512, 515]),
    sizes=st.sampled_from([(1, 1), (1, 3), (2, 3), (3, 3)]),
)
def test_values_equal_enumerated_shapley_values(
    seed, feature_count, leaf_counts, shape, row_count, sizes
):
    rng = np.random.default_rng(seed)
    leaf_size, output_count = sizes
    thresholds = make_random_thresholds(rng, [5] * feature_count)
    level_counts = {1: 60}
    trees = []
    for leaf_count in leaf_counts:
        tree = add_cover(rng, make_random_tree(rng, leaf_count, shape, thresholds, level_counts))
        leaf_values = rng.normal(size=(len(tree.cover), leaf_size))
        output = int(rng.integers(output_count - leaf_size + 1))
        trees.append(replace(tree, leaf_values=leaf_values, output=output))
    rows = make_edge_case_rows(rng, row_count, thresholds, level_counts)

    values, biases = run_kernel(trees, rows, output_count)

    expected_values, expected_biases = enumerate_shapley_values(trees, rows, output_count)
    np.testing.assert_allclose(values, expected_values, rtol=0, atol=3e-6)
    np.testing.assert_allclose(biases, expected_biases, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("shape", "leaf_count"), [("chain", 400), ("irregular", 5000)])
def test_values_of_deep_trees_with_large_leaves_add_up_to_the_margin(shape, leaf_count):
    rng = np.random.default_rng(leaf_count)
    thresholds = make_random_thresholds(rng, [20] * 90)
    tree = add_cover(rng, make_random_tree(rng, leaf_count, shape, thresholds, {}))
    tree = replace(tree, leaf_values=tree.leaf_values + 1e6)
    rows = rng.normal(size=(100, 90))

    values, biases = run_kernel([tree], rows, 1)

    margins = compute_reference_margins([tree], rows, OPTIONS | {"base_margin": [0.0]})
    np.testing.assert_allclose(values.sum(axis=1) + biases, margins, rtol=0, atol=2e-5)


def test_select_largest_equals_a_stable_sort_of_the_positive_values():
    values = np.random.default_rng(0).integers(-6, 4, (9, 1100)).astype(np.float32)
    values[3, ::7] = np.nan
    indices, largest = np.full((1100, 4), -1, np.int32), np.zeros((1100, 4))

    select_largest(values, indices, largest)

    order = np.argsort(-values.T, axis=1, kind="stable")[:, :4]
    expected = np.take_along_axis(values.T, order, axis=1)
    np.testing.assert_array_equal(largest, np.where(expected > 0, expected, 0))
    np.testing.assert_array_equal(indices, np.where(expected > 0, order, -1))
