"""Converts the trees of XGBoost's JSON document to a `Forest`."""

from typing import Any

import numpy as np

from nightscore.model.forest import CATEGORY_CODE_LIMIT, Forest, Tree

_XGBOOST_CODE_LIMIT = 1 << 24


def has_kernel_support(model: dict[str, Any]) -> bool:
    """Return whether the kernels score `model`, which is XGBoost's `gradient_booster.model`."""
    return all(
        get_leaf_size(tree) == 1
        and max(tree.get("categories", ()), default=0) < CATEGORY_CODE_LIMIT
        for tree in model["trees"]
    )


def read_forest(model: dict[str, Any], feature_count: int, base_margin: np.ndarray) -> Forest:
    """Convert `model`, which is XGBoost's `gradient_booster.model`.

    `base_margin` is (outputs,) float32. Of a tree with vector leaves, only the splits are read.
    Raises ValueError or LookupError if `model` is invalid for `feature_count` features.
    """
    trees = model["trees"]
    outputs = model["tree_info"]
    if len(outputs) != len(trees):
        raise ValueError(f"tree_info has {len(outputs)} entries for {len(trees)} trees")
    for tree in trees:
        _check_vector_leaves(tree, len(base_margin))
    return Forest.from_trees(
        [_read_tree(tree, output) for tree, output in zip(trees, outputs, strict=True)],
        feature_count=feature_count,
        base_margin=base_margin,
        input_dtype=np.float32,
        margin_dtype=np.float32,
        comparison="<",
        category_code_limit=_XGBOOST_CODE_LIMIT,
    )


def get_leaf_size(tree: dict[str, Any]) -> int:
    """Return the number of values in each leaf of `tree`."""
    return max(1, int(tree["tree_param"].get("size_leaf_vector", 1)))


def _read_tree(tree: dict[str, Any], output: int) -> Tree:
    # The JSON has the shortest decimals that round to each float32, not the exact values.
    values = np.array(tree["split_conditions"], np.float32)
    cover = np.array(tree.get("sum_hessian", ()), np.float32)
    return Tree(
        left_children=np.array(tree["left_children"], np.int64),
        right_children=tree["right_children"],
        features=tree["split_indices"],
        thresholds=values,
        default_left=tree["default_left"],
        leaf_values=values,
        output=int(output),
        cover=cover if cover.shape == values.shape else None,
        right_categories=_read_categories(tree),
    )


def _read_categories(tree: dict[str, Any]) -> dict[int, np.ndarray]:
    nodes = tree.get("categories_nodes", [])
    if not nodes and not any(tree.get("split_type", [])):
        return {}
    if np.flatnonzero(tree["split_type"]).tolist() != sorted(nodes):
        raise ValueError(
            "split_type and categories_nodes differ, so a categorical split has no categories"
        )
    codes = np.array(tree["categories"], np.int64)
    starts = np.array(tree["categories_segments"])
    stops = starts + np.array(tree["categories_sizes"])
    if not np.all((starts >= 0) & (starts <= stops) & (stops <= len(codes))):
        raise ValueError(f"a category set is cut off: categories has only {len(codes)} entries")
    return {
        int(node): codes[start:stop] for node, start, stop in zip(nodes, starts, stops, strict=True)
    }


def _check_vector_leaves(tree: dict[str, Any], output_count: int) -> None:
    """XGBoost itself scores vector leaves, and it does not validate these indices."""
    leaf_size = get_leaf_size(tree)
    if leaf_size == 1:
        return
    if leaf_size != output_count:
        raise ValueError(f"size_leaf_vector is {leaf_size}, expected {output_count}")
    rows = np.array(tree["right_children"])[np.array(tree["left_children"]) == -1]
    if not np.all((rows >= 0) & ((rows + 1) * leaf_size <= len(tree["leaf_weights"]))):
        raise ValueError("a leaf has no values in leaf_weights")
