"""Converts Spark ML's saved decision trees, random forests and gradient-boosted trees."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nightscore.conversion.importers.options import check_known_names
from nightscore.conversion.importers.saved_stage import SavedStage
from nightscore.errors import ModelError
from nightscore.model.forest import Tree
from nightscore.model.predictor import Link
from nightscore.model.trees import TreePredictor

_DISPLAY_NAMES = {
    "GBT": "gradient boosting",
    "RandomForest": "random forest",
    "DecisionTree": "decision tree",
}
# The display name of each supported class.
TREE_MODELS = {
    f"{family}{task}Model": name
    for family, name in _DISPLAY_NAMES.items()
    for task in ("Classification", "Regression")
}
_NODE_FIELDS = """
    treeID id prediction impurity impurityStats rawCount gain leftChild rightChild
    split.featureIndex split.leftCategoriesOrThreshold split.numCategories
"""
_CONTINUOUS = -1  # the `numCategories` of a numeric split


def convert_spark_trees(stage: SavedStage) -> tuple[TreePredictor, int]:
    """Return the predictor in `stage`, one of `TREE_MODELS`, and its class count or 0."""
    is_boosted = stage.class_name.startswith("GBT")
    class_count = 0
    link: Link = "identity"
    if "Classification" in stage.class_name:
        class_count = 2 if is_boosted else stage.metadata["numClasses"]
        link = "sigmoid" if is_boosted else "probability"
    if link == "sigmoid" and stage.params.get("lossType", "logistic").lower() != "logistic":
        raise ModelError(
            f"The lossType {stage.params['lossType']!r} is not supported. Use logistic."
        )
    tables = _read_node_tables(stage)
    weights = _read_tree_weights(stage) if is_boosted else [1 / len(tables)] * len(tables)
    predictor = TreePredictor(
        display_name=TREE_MODELS[stage.class_name],
        trees=[
            _convert_tree(nodes, weight, has_class_counts=link == "probability")
            for nodes, weight in zip(tables, weights, strict=True)
        ],
        n_features=stage.metadata["numFeatures"],
        base_margin=[0.0] * (class_count if class_count > 2 else 1),
        link=link,
        link_scale=2.0 if link == "sigmoid" else 1.0,
    )
    return predictor, class_count


def _read_node_tables(stage: SavedStage) -> list[pa.Table]:
    """Return one table for each tree, sorted by node index."""
    nodes = pq.read_table(stage.directory / "data").flatten().flatten()
    nodes = nodes.rename_columns([name.removeprefix("nodeData.") for name in nodes.column_names])
    check_known_names(nodes.column_names, _NODE_FIELDS, "A Spark ML tree")
    if "treeID" not in nodes.column_names:
        return [nodes.sort_by("id")]
    nodes = nodes.sort_by([("treeID", "ascending"), ("id", "ascending")])
    _, starts, sizes = np.unique(nodes["treeID"].to_numpy(), return_index=True, return_counts=True)
    if len(starts) != stage.metadata.get("numTrees", len(starts)):
        raise ValueError("a tree is missing")
    return list(map(nodes.slice, starts, sizes, strict=True))


def _read_tree_weights(stage: SavedStage) -> list[float]:
    table = pq.read_table(stage.directory / "treesMetadata")
    table = table.rename_columns(["treeID", "metadata", "weights"])  # Spark 4.3 does not name them
    return table.sort_by("treeID")["weights"].to_pylist()


def _convert_tree(nodes: pa.Table, weight: float, *, has_class_counts: bool) -> Tree:
    if not np.array_equal(nodes["id"], np.arange(len(nodes))):
        raise ValueError("a node is missing")
    statistics = np.array(nodes["impurityStats"].to_pylist())
    cover = statistics[:, 0]
    values = nodes["prediction"].to_numpy()
    if has_class_counts:
        cover = statistics.sum(axis=1)
        values = statistics / np.where(cover, cover, 1)[:, None]
        values = values[:, 1] if values.shape[1] == 2 else values
    left_children = nodes["leftChild"].to_numpy()
    split_values = nodes["split.leftCategoriesOrThreshold"].to_pylist()
    category_counts = nodes["split.numCategories"].to_pylist()
    thresholds = np.zeros(len(nodes))
    default_left = np.zeros(len(nodes), bool)
    left_categories: dict[int, Any] = {}
    right_categories: dict[int, Any] = {}
    for node in np.flatnonzero(left_children >= 0).tolist():
        if category_counts[node] == _CONTINUOUS:
            [thresholds[node]] = split_values[node]
        # Spark tests the smaller side's set, so every other value, and NaN, takes the other side.
        elif len(split_values[node]) <= category_counts[node] // 2:
            left_categories[node] = split_values[node]
        else:
            right_categories[node] = np.setdiff1d(range(category_counts[node]), split_values[node])
            default_left[node] = True
    return Tree(
        left_children=left_children,
        right_children=nodes["rightChild"].to_numpy(),
        features=nodes["split.featureIndex"].to_numpy(),
        thresholds=thresholds,
        default_left=default_left,
        leaf_values=values * weight,
        cover=cover,
        left_categories=left_categories,
        right_categories=right_categories,
    )
