"""Reads and normalizes the trees in XGBoost's JSON document, as saved by any release from 1.0."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nightscore.errors import ModelError
from nightscore.model.xgboost_forest import get_leaf_size

MAX_TREES = 1_000_000
ROOT_PARENT = 2**31 - 1  # the root's entry in a tree's `parents`
_FLOAT_ARRAYS = ("split_conditions", "base_weights", "loss_changes", "sum_hessian")


def normalize_learner(learner: dict[str, Any]) -> None:
    """Rewrite `learner` in place, so that the margin is the plain sum of all its trees.

    Dropout weights are multiplied into the leaves, and trees after `best_iteration` are removed.
    """
    outer_booster = learner["gradient_booster"]
    attributes = learner.get("attributes", {})
    learner["attributes"] = {}
    if outer_booster["name"] == "gblinear":
        return
    # Releases store dropout weights beside `gbtree`, beside `model` or inside `model`.
    learner["gradient_booster"] = outer_booster.get("gbtree", outer_booster)
    model = learner["gradient_booster"]["model"]
    if len(model["trees"]) > MAX_TREES:
        raise ModelError(
            f"The model has {len(model['trees']):,} trees, and the limit is {MAX_TREES:,}."
        )
    weights = outer_booster.pop("weight_drop", None) or model.pop("weight_drop", None)
    for tree in model["trees"]:
        # A JSON formatter may print 45.0 as 45, which XGBoost rejects.
        tree |= {key: list(map(float, tree[key])) for key in _FLOAT_ARRAYS if key in tree}
    if any(_has_legacy_vector_leaves(tree) for tree in model["trees"]):
        _split_vector_leaves(model)
    if weights:
        for tree, weight in zip(model["trees"], weights, strict=True):
            _scale_leaves(tree, weight)
    if "best_iteration" in attributes:
        _truncate_at_best_iteration(model, attributes, learner["learner_model_param"])


def iter_scalar_trees(model: dict[str, Any]) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield each tree of `model` with its output index. Vector leaves give one tree per output."""
    for tree, output_index in zip(model["trees"], model["tree_info"], strict=True):
        output_count = get_leaf_size(tree)
        if output_count <= 1:
            yield tree, output_index
            continue
        is_leaf = get_leaf_mask(tree)
        right_children = np.array(tree["right_children"])
        node_count = len(right_children)
        if "leaf_weights" in tree:
            leaves = np.reshape(tree["leaf_weights"], (-1, output_count))[right_children[is_leaf]]
        else:  # before XGBoost 3.2
            leaves = np.reshape(tree["base_weights"], (-1, output_count))[is_leaf]
        structure = {key: value for key, value in tree.items() if key != "leaf_weights"} | {
            "tree_param": tree["tree_param"] | {"size_leaf_vector": "1", "num_deleted": "0"},
            "right_children": np.where(is_leaf, -1, right_children).tolist(),
            "parents": [ROOT_PARENT, *tree["parents"][1:]],
            "base_weights": [0.0] * node_count,
            "loss_changes": tree.get("loss_changes", [0.0] * node_count),
            "sum_hessian": tree.get("sum_hessian", [1.0] * node_count),
        }
        for column_index in range(output_count):
            values = np.array(tree["split_conditions"], np.float32)
            values[is_leaf] = leaves[:, column_index]
            yield structure | {"split_conditions": values.tolist()}, column_index


def get_leaf_mask(tree: dict[str, Any]) -> np.ndarray:
    """Return a Boolean mask of the nodes of `tree` that are leaves."""
    return np.array(tree["left_children"]) == -1


def get_category_sets(tree: dict[str, Any]) -> dict[int, list[int]]:
    """Return the category codes that go right at each categorical node of `tree`."""
    keys = ("categories_nodes", "categories_segments", "categories_sizes")
    return {
        node: tree["categories"][start : start + size]
        for node, start, size in zip(*(tree.get(key, ()) for key in keys), strict=True)
    }


def set_category_sets(tree: dict[str, Any], category_sets: dict[int, list[int]]) -> None:
    """Make the nodes in `category_sets` the only categorical splits of `tree`."""
    nodes = sorted(category_sets)
    sizes = [len(category_sets[node]) for node in nodes]
    tree |= {
        "split_type": [int(node in category_sets) for node in range(len(tree["left_children"]))],
        "categories": [code for node in nodes for code in category_sets[node]],
        "categories_nodes": nodes,
        "categories_segments": np.cumsum([0, *sizes])[:-1].tolist(),
        "categories_sizes": sizes,
    }


def _has_legacy_vector_leaves(tree: dict[str, Any]) -> bool:
    return get_leaf_size(tree) > 1 and "leaf_weights" not in tree


def _split_vector_leaves(model: dict[str, Any]) -> None:
    scalar_trees = list(iter_scalar_trees(model))
    output_count = len(scalar_trees) // len(model["trees"])
    model["trees"] = [tree | {"id": index} for index, (tree, _) in enumerate(scalar_trees)]
    model["tree_info"] = [output_index for _, output_index in scalar_trees]
    model["iteration_indptr"] = [start * output_count for start in model["iteration_indptr"]]
    model["gbtree_model_param"]["num_trees"] = str(len(scalar_trees))


def _scale_leaves(tree: dict[str, Any], weight: float) -> None:
    if get_leaf_size(tree) > 1:
        raise ModelError(
            "booster='dart' with multi_strategy='multi_output_tree' is not supported. "
            "Train the model without one of them."
        )
    values = np.array(tree["split_conditions"], np.float32)
    values[get_leaf_mask(tree)] *= np.float32(weight)
    tree["split_conditions"] = values.tolist()


def _truncate_at_best_iteration(
    model: dict[str, Any], attributes: dict[str, str], parameters: dict[str, str]
) -> None:
    round_count = int(attributes["best_iteration"]) + 1
    if round_count < 1:
        raise ValueError(f"best_iteration is {attributes['best_iteration']}")
    if "iteration_indptr" in model:
        model["iteration_indptr"] = model["iteration_indptr"][: round_count + 1]
        tree_count = model["iteration_indptr"][-1]
    else:
        # Releases before 1.6 did not save num_parallel_tree, which shows only in the tree limit.
        parallel_tree_count = model["gbtree_model_param"].get("num_parallel_tree")
        if parallel_tree_count:
            trees_per_class = round_count * int(parallel_tree_count)
        else:
            trees_per_class = int(attributes.get("best_ntree_limit", round_count))
        tree_count = trees_per_class * max(1, int(parameters["num_class"]))
        # Releases up to 1.3 saved neither. Only a short model must have one tree for each round.
        is_recorded = parallel_tree_count or "best_ntree_limit" in attributes
        if not is_recorded and len(model["trees"]) >= 2 * tree_count:
            raise ModelError(
                f"The model's best_iteration keeps {round_count} rounds, but the file does not "
                'record how many trees a round has. Add "best_ntree_limit": '
                f'"{round_count}" to its "attributes", with that number multiplied by '
                "num_parallel_tree if training set one."
            )
    model["trees"] = model["trees"][:tree_count]
    model["tree_info"] = model["tree_info"][:tree_count]
    model["gbtree_model_param"]["num_trees"] = str(len(model["trees"]))
