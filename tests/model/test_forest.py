"""A forest from plain arrays is validated, and both kernels score it like a plain traversal."""

import pickle
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from forests import compute_reference_margins, make_edge_case_rows, make_random_tree
from nightscore.model.forest import CATEGORY_CODE_LIMIT, Forest, Tree
from nightscore.model.kernels import plan as plan_module
from nightscore.model.kernels.bit_planes import BLOCK_ROWS
from nightscore.model.kernels.plan import KernelPlan

LIGHTGBM_ZERO = float(np.float32(1e-35))
SETTING_NAMES = ("input_dtype", "margin_dtype", "comparison", "category_rounding", "zero_tolerance")
LIBRARIES = {
    "xgboost": (np.float32, np.float32, "<", "floor", 0.0),
    "lightgbm": (np.float64, np.float64, "<=", "truncate", LIGHTGBM_ZERO),
    "scikit-learn": (np.float32, np.float64, "<=", "floor", 0.0),
    "spark": (np.float64, np.float64, "<=", "exact", 0.0),
    "float64 inputs only": (np.float64, np.float32, "<", "floor", 0.0),
}
EDGE_THRESHOLDS = [0.0, np.inf, -np.inf, LIGHTGBM_ZERO, -LIGHTGBM_ZERO, 1e-40, 1e300, 2**24 + 1]


def get_settings(library, feature_count, output_count=1):
    return dict(
        zip(SETTING_NAMES, LIBRARIES[library], strict=True),
        feature_count=feature_count,
        base_margin=np.linspace(0.1, 0.7, output_count),
    )


def make_thresholds(rng, count):
    """Return float64 thresholds, half of which float32 cannot distinguish."""
    values = [rng.normal(size=count // 2), 1 + 1e-9 * rng.normal(size=count - count // 2)]
    return np.concatenate([*values, rng.choice(EDGE_THRESHOLDS, 3)])


def add_random_options(rng, tree, leaf_size, output_count):
    node_count = len(tree.left_children)
    categories = list(tree.right_categories.items())
    return replace(
        tree,
        leaf_values=rng.normal(size=(node_count, leaf_size)),
        output=int(rng.integers(output_count - leaf_size + 1)),
        zero_is_missing=rng.random(node_count) < rng.choice([0, 0.5]),
        left_categories=dict(categories[::2]),
        right_categories=dict(categories[1::2]),
    )


def make_plan(forests):
    return KernelPlan(forests, [np.arange(4)] * len(forests))


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(actual), np.signbit(expected))


@pytest.fixture(params=["bit_sliced", "traversal"])
def kernel(request, monkeypatch):
    monkeypatch.setattr(plan_module, "is_traversal_faster", lambda *_: request.param == "traversal")


@settings(max_examples=80, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    seed=st.integers(0, 2**32),
    libraries=st.lists(st.sampled_from(list(LIBRARIES)), min_size=1, max_size=3),
    leaf_counts=st.lists(
        st.sampled_from([1, 2, 5, 16, 17, 31, 33, 64, 65, 129, 256, 300]), max_size=3
    ),
    shape=st.sampled_from(["complete", "irregular", "chain"]),
    threshold_counts=st.lists(st.sampled_from([0, 12, 25, 50, 100, 3000]), min_size=1, max_size=4),
    level_counts=st.dictionaries(st.integers(0, 3), st.sampled_from([1, 10, 100]), max_size=1),
    leaf_size=st.sampled_from([1, 1, 3]),
    row_count=st.sampled_from([0, 1, 129, BLOCK_ROWS, 2 * BLOCK_ROWS + 7]),
    value_dtype=st.sampled_from([np.float64, np.float32]),
)
def test_generated_forests_match_reference_traversal(
    kernel,
    seed,
    libraries,
    leaf_counts,
    shape,
    threshold_counts,
    level_counts,
    leaf_size,
    row_count,
    value_dtype,
):
    rng = np.random.default_rng(seed)
    thresholds = [make_thresholds(rng, count) for count in threshold_counts]
    with np.errstate(over="ignore"):
        rows = make_edge_case_rows(rng, row_count, thresholds, level_counts).astype(value_dtype)
    forests, expected = [], []
    for library in libraries:
        options = get_settings(library, len(thresholds), output_count=leaf_size + 1)
        trees = [make_random_tree(rng, n, shape, thresholds, level_counts) for n in leaf_counts]
        trees = [add_random_options(rng, tree, leaf_size, leaf_size + 1) for tree in trees]
        forests.append(Forest.from_trees(trees, **options))
        expected.append(compute_reference_margins(trees, rows, options))

    plan = make_plan(forests)
    values = np.ascontiguousarray(rows.T)
    boundaries = [0, *sorted(rng.integers(len(values) + 1, size=2)), len(values)]
    parts = ((start, values[start:stop]) for start, stop in pairwise(boundaries))
    for actual in (
        plan.compute_margins(values, row_count),
        pickle.loads(pickle.dumps(plan)).compute_margins(parts, row_count),
    ):
        for actual_margins, expected_margins in zip(actual, expected, strict=True):
            assert_same_bits(actual_margins, expected_margins)


@pytest.mark.parametrize("count", [15, 16, 63, 64, 127, 128, 255, 256, 1023, 1024, 2048])
def test_every_rank_among_float64_thresholds_is_found(kernel, count):
    thresholds = 2.0**40 + np.arange(count)
    trees = [make_stump(thresholds=[t, 0, 0], leaf_values=[0, 0, 1]) for t in thresholds]
    forest = Forest.from_trees(trees, **get_settings("spark", 1) | {"base_margin": [0]})
    rows = 2.0**40 + np.arange(count + 1)[:, None]
    [margins] = make_plan([forest]).compute_margins(np.ascontiguousarray(rows.T), len(rows))
    np.testing.assert_array_equal(margins[0], np.arange(count + 1))


def make_stump(**changes):
    stump = Tree(
        left_children=[1, -1, -1],
        right_children=[2, -1, -1],
        features=[0, 0, 0],
        thresholds=[0.5, 0, 0],
        default_left=[True, False, False],
        leaf_values=[0, 1, 2],
    )
    return replace(stump, **changes)


def test_cover_follows_nodes_when_children_are_reordered():
    tree = make_stump(left_categories={0: [1]}, cover=[10, 3, 7])
    forest = Forest.from_trees([tree], **get_settings("lightgbm", 1))
    assert forest.leaf_value[:, 0].tolist() == [0, 2, 1]
    assert forest.cover.tolist() == [10, 7, 3]
    assert Forest.from_trees([tree, make_stump()], **get_settings("lightgbm", 1)).cover is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"left_children": []}, "tree 1 has no nodes"),
        ({"left_children": [3, -1, -1]}, "node 0 of tree 1 has a child outside its tree"),
        ({"right_children": [-1, -1, -1], "left_categories": {0: [1]}}, "outside its tree"),
        ({"right_children": [1, -1, -1]}, "node 1 of tree 1 has two parents"),
        ({"left_children": [1, 1, -1], "right_children": [2, 2, -1]}, "cycle"),
        ({"features": [1, 0, 0]}, "node 0 of tree 1 splits on an unknown feature: 1"),
        ({"thresholds": [np.nan, 0, 0]}, "node 0 of tree 1 has the threshold: nan"),
        ({"default_left": [True]}, r"default_left of tree 1 has shape \(1,\), expected \(3,\)"),
        ({"leaf_values": np.ones((3, 2))}, r"leaf_values of tree 0 has shape \(3, 1\)"),
        ({"output": 1}, "adds to an unknown output: 1"),
        ({"left_categories": {3: [0]}}, "node 3 of tree 1 has categories, but is outside"),
        ({"left_categories": {0: [-1]}}, "out of range"),
        ({"right_categories": {0: [CATEGORY_CODE_LIMIT]}}, "out of range"),
        ({"left_categories": {0: [0]}, "right_categories": {0: [1]}}, "both"),
    ],
)
def test_invalid_tree_raises_error_with_location(changes, message):
    with pytest.raises(ValueError, match=message):
        Forest.from_trees([make_stump(), make_stump(**changes)], **get_settings("lightgbm", 1))


@pytest.mark.parametrize("values", [np.zeros((1, 2)), np.zeros((1, 6))[:, ::2]])
def test_short_or_strided_values_are_rejected(values):
    plan = make_plan([Forest.from_trees([make_stump()], **get_settings("xgboost", 1))])
    with pytest.raises(ValueError, match="C-contiguous array of at least 3 rows"):
        plan.compute_margins(values, 3)
