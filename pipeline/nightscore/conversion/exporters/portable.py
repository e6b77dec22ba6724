"""Serializes a booster as JSON that XGBoost 1.7 to 3.4 all read identically.

Old releases silently read a list of intercepts as 0.5. Each intercept is therefore added to the
leaves of its output's first tree, which does not change any float32 sum.
"""

import json
from typing import Any

import numpy as np

from nightscore.model.booster import XGBoostPredictor
from nightscore.model.xgboost_document import ROOT_PARENT, get_leaf_mask, iter_scalar_trees

_ZERO_MARGIN_SCORES = {"sigmoid": "5E-1", "exp": "1E0"}  # by link; "0E0" for the others
_LOSS_PARAMS = {"reg_loss_param": {"scale_pos_weight": "1"}}
_SQUARED_ERROR = {"name": "reg:squarederror", **_LOSS_PARAMS}


def build_portable_json(predictor: XGBoostPredictor, *, is_classifier: bool) -> bytes:
    """Serialize `predictor`. With `is_classifier` it gives probabilities, for any objective."""
    objective = predictor.document["learner"]["objective"]
    if predictor.link == "softmax":
        params = {"num_class": str(predictor.n_outputs)}
        objective = {"name": "multi:softprob", "softmax_multiclass_param": params}
    elif predictor.link == "sigmoid":
        objective = {"name": "binary:logistic" if is_classifier else "reg:logistic", **_LOSS_PARAMS}
    elif predictor.link == "identity":  # old releases lack the newer objectives
        objective = _SQUARED_ERROR
    base_score = _ZERO_MARGIN_SCORES.get(predictor.link, "0E0")
    return _serialize(predictor, list(range(predictor.n_outputs)), objective, base_score)


def build_margin_json(predictor: XGBoostPredictor, output_index: int) -> bytes:
    """Serialize a regression model that predicts margin `output_index` of `predictor`."""
    return _serialize(predictor, [output_index], _SQUARED_ERROR, "0E0")


def _serialize(
    predictor: XGBoostPredictor, output_indices: list[int], objective: Any, base_score: str
) -> bytes:
    model = predictor.document["learner"]["gradient_booster"]["model"]
    build_booster = _build_gblinear if predictor.is_linear else _build_gbtree
    learner = {
        "attributes": {},
        "feature_names": [],
        "feature_types": [],
        "gradient_booster": build_booster(predictor, model, output_indices),
        "learner_model_param": {
            "base_score": base_score,
            "boost_from_average": "0",
            "num_class": str(len(output_indices) if len(output_indices) > 1 else 0),
            "num_feature": str(predictor.n_features),
            "num_target": "1",
        },
        "objective": objective,
    }
    return json.dumps({"learner": learner, "version": [1, 7, 0]}, separators=(",", ":")).encode()


def _build_gblinear(
    predictor: XGBoostPredictor, model: dict[str, Any], output_indices: list[int]
) -> dict[str, Any]:
    weights = np.array(model["weights"], np.float32).reshape(-1, predictor.n_outputs)
    weights[-1] += predictor.base_margin
    model = {"boosted_rounds": 1, "weights": weights[:, output_indices].ravel().tolist()}
    return {"name": "gblinear", "model": model}


def _build_gbtree(
    predictor: XGBoostPredictor, model: dict[str, Any], output_indices: list[int]
) -> dict[str, Any]:
    output_trees: dict[int, list[dict[str, Any]]] = {index: [] for index in output_indices}
    for tree, output_index in iter_scalar_trees(model):
        if output_index in output_trees:
            output_trees[output_index].append(tree)
    # Readers derive the round count from the tree count, so every output needs as many trees.
    round_count = max(1, *map(len, output_trees.values()))
    for output_index, trees in output_trees.items():
        trees += [_build_empty_tree(predictor.n_features)] * (round_count - len(trees))
        values = np.array(trees[0]["split_conditions"], np.float32)
        values[get_leaf_mask(trees[0])] += predictor.base_margin[output_index]
        trees[0] = trees[0] | {"split_conditions": values.tolist()}
    all_trees = [trees[index] for index in range(round_count) for trees in output_trees.values()]
    params = {"num_parallel_tree": "1", "num_trees": str(len(all_trees)), "size_leaf_vector": "0"}
    model = {
        "gbtree_model_param": params,
        "tree_info": list(range(len(output_indices))) * round_count,
        "trees": [tree | {"id": index} for index, tree in enumerate(all_trees)],
    }
    return {"name": "gbtree", "model": model}


def _build_empty_tree(feature_count: int) -> dict[str, Any]:
    params = {"num_deleted": 0, "num_feature": feature_count, "num_nodes": 1, "size_leaf_vector": 1}
    return {
        "tree_param": {key: str(value) for key, value in params.items()},
        "left_children": [-1],
        "right_children": [-1],
        "parents": [ROOT_PARENT],
        "split_indices": [0],
        "default_left": [0],
        **{key: [0.0] for key in ("split_conditions", "base_weights", "loss_changes")},
        "sum_hessian": [1.0],
    }
