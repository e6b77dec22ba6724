"""Random trees in shapes that training rarely produces, and a plain traversal to compare with."""

import json

import numpy as np
import xgboost

from nightscore.model.forest import Tree
from support import train_booster

EDGE_VALUES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45, 3.4e38, 1e39, 2**24 + 1, -1, 0.5]


def make_children(rng, leaf_count, shape):
    """Return the left and right children of a tree. `shape` selects the leaf that splits next."""
    left, right, leaves = [-1], [-1], [0]
    while len(leaves) < leaf_count:
        index = {"complete": 0, "chain": -1, "irregular": rng.integers(len(leaves))}[shape]
        node = leaves.pop(index)
        left[node], right[node] = len(left), len(left) + 1
        leaves += rng.permutation([left[node], right[node]]).tolist()
        left += [-1, -1]
        right += [-1, -1]
    return np.array(left), np.array(right)


def make_random_tree(rng, leaf_count, shape, thresholds, level_counts):
    """`thresholds` has each feature's candidates. Features in `level_counts` are categorical."""
    left, right = make_children(rng, leaf_count, shape)
    features = np.where(left >= 0, rng.integers(len(thresholds), size=len(left)), 0)
    node_thresholds = np.zeros(len(left))
    categories = {}
    for node in np.flatnonzero(left >= 0).tolist():
        if features[node] in level_counts:
            codes = rng.integers(level_counts[features[node]], size=rng.integers(1, 40))
            categories[node] = np.unique(codes).tolist()
        else:
            node_thresholds[node] = rng.choice(thresholds[features[node]])
    return Tree(
        left_children=left,
        right_children=right,
        features=features,
        thresholds=node_thresholds,
        default_left=rng.integers(2, size=len(left)),
        leaf_values=rng.normal(size=len(left)),
        right_categories=categories,
    )


def convert_to_xgboost_tree(tree, feature_count):
    node_count = len(tree.left_children)
    splits = np.flatnonzero(tree.left_children >= 0)
    parents = np.full(node_count, 2**31 - 1)
    parents[tree.left_children[splits]] = parents[tree.right_children[splits]] = splits
    conditions = np.where(tree.left_children >= 0, tree.thresholds, tree.leaf_values)
    categories = tree.right_categories
    sizes = [len(codes) for codes in categories.values()]
    return {
        "left_children": tree.left_children.tolist(),
        "right_children": tree.right_children.tolist(),
        "parents": parents.tolist(),
        "split_indices": tree.features.tolist(),
        "split_conditions": conditions.astype(np.float32).tolist(),
        "split_type": [int(node in categories) for node in range(node_count)],
        "default_left": tree.default_left.tolist(),
        "categories_nodes": list(categories),
        "categories": [code for codes in categories.values() for code in codes],
        "categories_sizes": sizes,
        "categories_segments": np.cumsum([0, *sizes])[:-1].tolist(),
        **{key: [1.0] * node_count for key in ("base_weights", "loss_changes", "sum_hessian")},
        "tree_param": {
            "num_nodes": str(node_count),
            "num_feature": str(feature_count),
            "num_deleted": "0",
            "size_leaf_vector": "1",
        },
    }


def make_random_thresholds(rng, counts):
    edge_values = [0.0, -0.0, 1e-45, 3.4e38, 2**24]
    return [np.float32([*rng.normal(size=count), rng.choice(edge_values)]) for count in counts]


def make_random_booster(rng, leaf_counts, shape, thresholds, level_counts, output_count=1):
    params = {"objective": "multi:softprob", "num_class": output_count} if output_count > 1 else {}
    labels = np.arange(20) % 7 % max(2, output_count)
    template = train_booster(np.zeros((20, len(thresholds))), labels, 1, **params)
    document = json.loads(template.save_raw("json"))
    model = document["learner"]["gradient_booster"]["model"]
    trees = [
        make_random_tree(rng, leaf_count, shape, thresholds, level_counts)
        for leaf_count in np.repeat(leaf_counts, output_count)
    ]
    model["trees"] = [
        convert_to_xgboost_tree(tree, len(thresholds)) | {"id": index}
        for index, tree in enumerate(trees)
    ]
    model["tree_info"] = list(range(output_count)) * len(leaf_counts)
    model["iteration_indptr"] = list(range(0, len(trees) + 1, output_count))
    model["gbtree_model_param"]["num_trees"] = str(len(trees))
    return xgboost.Booster(model_file=bytearray(json.dumps(document), "utf-8"))


def make_edge_case_rows(rng, row_count, thresholds, level_counts):
    """Return float64 rows: on thresholds, one float32 or float64 step away, and `EDGE_VALUES`."""
    columns = []
    for feature, candidates in enumerate(thresholds):
        if feature in level_counts:
            codes = np.arange(level_counts[feature] + 2)
            pool = np.concatenate([codes, codes + 0.5, codes - 1e-9, [-0.5]])
        else:
            with np.errstate(over="ignore"):
                neighbors = [
                    np.nextafter(candidates.astype(dtype), dtype(direction))
                    for dtype in (np.float32, np.float64)
                    for direction in (-np.inf, np.inf)
                ]
            pool = np.concatenate([candidates, *neighbors])
        is_edge = rng.random(row_count) < 0.2
        edge_values = rng.choice(EDGE_VALUES, row_count)
        columns.append(np.where(is_edge, edge_values, rng.choice(pool, row_count)))
    return np.stack(columns, axis=1)


def compute_reference_margins(trees, rows, settings):
    """Traverse `trees` as documented, without `Forest`. `settings` is for `Forest.from_trees`."""
    with np.errstate(over="ignore"):
        rows = rows.astype(settings["input_dtype"]).astype(np.float64)
    margins = np.tile(np.array(settings["base_margin"], settings["margin_dtype"]), (len(rows), 1))
    for tree in trees:
        pending = [(0, np.arange(len(rows)))]
        while pending:
            node, indices = pending.pop()
            if tree.left_children[node] == -1:
                leaf = np.atleast_1d(tree.leaf_values[node]).astype(margins.dtype)
                margins[indices, tree.output : tree.output + len(leaf)] += leaf
            elif len(indices):
                goes_left = evaluate_split(tree, node, rows[indices, tree.features[node]], settings)
                pending.append((tree.left_children[node], indices[goes_left]))
                pending.append((tree.right_children[node], indices[~goes_left]))
    return margins.T


def evaluate_split(tree, node, values, settings):
    """Return whether each of `values` goes left at `node`."""
    is_missing = np.isnan(values)
    round_values = {"floor": np.floor, "truncate": np.trunc, "exact": np.array}
    codes = round_values[settings["category_rounding"]](values)
    if node in tree.left_categories:
        goes_left = np.isin(codes, tree.left_categories[node])
    elif node in tree.right_categories:
        goes_left = ~np.isin(codes, tree.right_categories[node])
    else:
        values = np.where(np.abs(values) <= settings["zero_tolerance"], 0, values)
        compare = np.less if settings["comparison"] == "<" else np.less_equal
        goes_left = compare(values, tree.thresholds[node])
        if tree.zero_is_missing is not None and tree.zero_is_missing[node]:
            is_missing |= values == 0
    return np.where(is_missing, bool(tree.default_left[node]), goes_left)
