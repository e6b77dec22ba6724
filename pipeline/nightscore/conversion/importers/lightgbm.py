"""Imports LightGBM's text format, without LightGBM."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from nightscore.conversion.importers.levels import (
    assign_levels,
    find_max_codes,
    normalize_levels,
    parse_level_options,
    unpack_bitset,
)
from nightscore.conversion.importers.options import ImportOptions, check_known_names
from nightscore.errors import ModelError, format_values
from nightscore.model.features import Feature, Levels
from nightscore.model.forest import CATEGORY_CODE_LIMIT, Tree
from nightscore.model.model import Model
from nightscore.model.predictor import Link
from nightscore.model.trees import TreePredictor

_HEADER_FIELDS = """
    tree version num_class num_tree_per_iteration label_index max_feature_idx objective
    average_output feature_names monotone_constraints feature_infos tree_sizes
"""
_TREE_FIELDS = """
    num_leaves num_cat split_feature split_gain threshold decision_type left_child right_child
    leaf_value leaf_weight leaf_count internal_value internal_weight internal_count cat_boundaries
    cat_threshold is_linear shrinkage
"""
_OBJECTIVES: dict[Link, str] = {
    "sigmoid": "binary multiclassova cross_entropy xentropy",
    "softmax": "multiclass",
    "softplus": "cross_entropy_lambda xentlambda",
    "exp": "poisson gamma tweedie",
    "identity": "regression regression_l1 huber fair quantile mape lambdarank rank_xendcg custom",
}
_LINKS = {name: link for link, names in _OBJECTIVES.items() for name in names.split()}
_CLASSIFIERS = ("binary", "multiclass", "multiclassova")
_ZERO_TOLERANCE = float(np.float32(1e-35))  # LightGBM reads smaller magnitudes as zero
# The bits of `decision_type`, and the missing types in the two bits above them.
_CATEGORICAL_BIT = 1
_DEFAULT_LEFT_BIT = 2
_MISSING_NONE = 0
_MISSING_ZERO = 1
_MISSING_NAN = 2


def import_lightgbm(
    text: str,
    options: ImportOptions,
    container_names: Sequence[str] | None = None,
    best_iteration: int = 0,
) -> Model:
    """Build a model from `text`, the result of LightGBM's `model_to_string`, and from `options`.

    `container_names` apply if the text has no feature names. A positive `best_iteration` is the
    number of rounds that LightGBM's `predict` would use.
    """
    body, end_marker, trailer = text.replace("\r\n", "\n").partition("\nend of trees")
    if not end_marker:
        raise ValueError("the line 'end of trees' is missing")
    header_text, *tree_texts = re.split(r"\nTree=\d+\n", body)
    header = _parse_fields(header_text)
    check_known_names(header, _HEADER_FIELDS, "The LightGBM model")
    if header["version"] not in ("v2", "v3", "v4"):
        raise ModelError(
            f"The LightGBM model has version={header['version']}, but only v2 to v4 are supported."
        )
    if len(header.get("tree_sizes", "").split()) not in (0, len(tree_texts)):
        raise ValueError("a tree is missing")
    output_count = int(header["num_tree_per_iteration"])
    if best_iteration > 0 and options.rounds != "all":
        options.report_dropped_trees(best_iteration * output_count, len(tree_texts))
        tree_texts = tree_texts[: best_iteration * output_count]
    objective, link, link_scale = _parse_objective(header.get("objective", "custom"))
    if output_count > 1 and objective not in _CLASSIFIERS:
        raise ModelError(
            f"The model has {output_count} outputs and the objective {objective!r}, so its link "
            "function is unknown. Train it with multiclass or multiclassova."
        )
    if "average_output" in header and tree_texts:
        link_scale /= len(tree_texts) // output_count
    predictor = TreePredictor(
        display_name="LightGBM",
        trees=[_parse_tree(text, index % output_count) for index, text in enumerate(tree_texts)],
        n_features=int(header["max_feature_idx"]) + 1,
        base_margin=[0.0] * output_count,
        link=link,
        link_scale=link_scale,
        category_rounding="truncate",
        zero_tolerance=_ZERO_TOLERANCE,
    )
    names = _get_feature_names(header, options, container_names, predictor.n_features)
    levels = _match_pandas_levels(names, header["feature_infos"].split(" "), trailer, options)
    features = [Feature(name, levels.get(name)) for name in names]
    return Model(
        assign_levels(features, options.levels, find_max_codes(predictor.forest)),
        predictor,
        tuple(range(max(2, output_count))) if objective in _CLASSIFIERS else (),
    )


def _parse_fields(text: str) -> dict[str, str]:
    return {line.partition("=")[0]: line.partition("=")[2] for line in text.split("\n") if line}


def _parse_objective(text: str) -> tuple[str, Link, float]:
    """Return the objective's name, its link function, and the factor that precedes the link."""
    name, *words = text.split()
    if name not in _LINKS:
        raise ModelError(
            f"The LightGBM objective {name!r} is not supported. Train with one of: "
            f"{', '.join(_LINKS)}."
        )
    params = dict(word.partition(":")[::2] for word in words)
    check_known_names(params, "sigmoid num_class sqrt", f"The LightGBM objective {name!r}")
    link = "signed_square" if "sqrt" in params and _LINKS[name] == "identity" else _LINKS[name]
    return name, link, float(params.get("sigmoid", 1))


def _parse_tree(text: str, output_index: int) -> Tree:
    fields = _parse_fields(text)
    if fields.get("is_linear", "0") != "0":
        raise ModelError(
            "The LightGBM model has linear trees, and only constant leaves are supported. "
            "Train it with linear_tree=False."
        )
    check_known_names(fields, _TREE_FIELDS, "A LightGBM tree")
    leaf_count = int(fields["num_leaves"])
    split_count = leaf_count - 1

    def read_array(key: str, dtype: type, length: int) -> np.ndarray:
        values: np.ndarray = np.array(fields[key].split() if length else [], dtype)
        if len(values) != length:
            raise ValueError(f"{key} has {len(values)} values, expected {length}")
        return values

    # The splits come first, and the leaves after them.
    def read_splits(key: str, dtype: type) -> np.ndarray:
        return np.pad(read_array(key, dtype, split_count), (0, leaf_count))

    def read_children(key: str) -> np.ndarray:
        children = read_array(key, np.int64, split_count)
        children = np.where(children < 0, split_count + ~children, children)
        return np.pad(children, (0, leaf_count), constant_values=-1)

    leaf_values = read_array("leaf_value", np.float64, leaf_count)
    thresholds = read_splits("threshold", np.float64)
    decisions = read_splits("decision_type", np.int64)
    missing_types = decisions >> 2
    if ((missing_types < 0) | (missing_types > _MISSING_NAN)).any():
        raise ModelError(f"A LightGBM tree has the unknown decision_type {decisions.max()}.")
    is_categorical = (decisions & _CATEGORICAL_BIT) > 0
    # Without a missing type, NaN is compared as zero. At a categorical split it goes right.
    default_left = np.where(
        missing_types == _MISSING_NONE, thresholds >= 0, (decisions & _DEFAULT_LEFT_BIT) > 0
    )
    cover = np.ones(1)
    if split_count:
        leaf_cover = read_array("leaf_count", np.float64, leaf_count)
        cover = np.append(read_array("internal_count", np.float64, split_count), leaf_cover)
    return Tree(
        left_children=read_children("left_child"),
        right_children=read_children("right_child"),
        features=read_splits("split_feature", np.int64),
        thresholds=thresholds,
        default_left=default_left & ~is_categorical,
        leaf_values=np.pad(leaf_values, (split_count, 0)),
        output=output_index,
        cover=cover,
        zero_is_missing=missing_types == _MISSING_ZERO,
        left_categories=_read_category_sets(fields, np.flatnonzero(is_categorical), thresholds),
    )


def _read_category_sets(
    fields: dict[str, str], nodes: np.ndarray, thresholds: np.ndarray
) -> dict[int, np.ndarray]:
    if not len(nodes):
        return {}
    boundaries = np.array(fields["cat_boundaries"].split(), np.int64)
    words = np.array(fields["cat_threshold"].split(), np.uint32)
    if 32 * np.diff(boundaries).max() > CATEGORY_CODE_LIMIT:
        raise ModelError(
            f"A categorical split has a code of {CATEGORY_CODE_LIMIT:,} or more, which is the "
            "limit. Convert the column to a pandas category, and retrain the model."
        )
    set_indices = thresholds[nodes].astype(np.int64)  # a categorical split's threshold is an index
    return {
        int(node): unpack_bitset(words[boundaries[index] : boundaries[index + 1]])
        for node, index in zip(nodes, set_indices, strict=True)
    }


def _get_feature_names(
    header: dict[str, str],
    options: ImportOptions,
    container_names: Sequence[str] | None,
    feature_count: int,
) -> list[str]:
    stored_names: Sequence[str] | None = header["feature_names"].split(" ")
    if stored_names == [f"Column_{index}" for index in range(feature_count)]:
        stored_names = container_names
    # LightGBM replaces the spaces in a name with underscores.
    for names in filter(None, (options.features, container_names)):
        if [name.replace(" ", "_") for name in names] == stored_names:
            stored_names = names
    return options.get_feature_names(stored_names, feature_count)


def _match_pandas_levels(
    names: list[str], feature_infos: list[str], trailer: str, options: ImportOptions
) -> dict[str, Levels]:
    """Return the levels by column. The file lists those of each pandas category, without names."""
    match = re.search(r"^pandas_categorical:(.*)$", trailer, re.MULTILINE)
    level_lists: list[Any] = (json.loads(match[1]) if match else None) or []
    user_levels = parse_level_options(options.levels)
    unmatched = [normalize_levels("a pandas category", levels) for levels in level_lists]
    for name, levels in user_levels.items():
        if levels in unmatched:
            unmatched.remove(levels)
        elif levels is not None and unmatched:
            raise ModelError(
                f"`levels` for {name!r} is none of the lists that the model stores: "
                f"{format_values(map(list, unmatched))}. Give one of them, in its order."
            )
    if not unmatched:
        return {}
    infos = {
        name: info
        for name, info in zip(names, feature_infos, strict=True)
        if name not in user_levels
    }
    # A numeric feature's info is its range, a category's its codes, and a constant's is "none".
    declared = re.search(r"^\[categorical_feature: ([\d,]+)\]$", trailer, re.MULTILINE)
    declared_names = {names[int(index)] for index in declared[1].split(",")} if declared else set()
    categorical_names = [
        name
        for name, info in infos.items()
        if name in declared_names or not (info.startswith("[") or info == "none")
    ]
    levels_by_name = dict(zip(categorical_names, unmatched, strict=False))
    if len(categorical_names) != len(unmatched) or any(
        _may_belong_elsewhere(levels, infos[name], infos) for name, levels in levels_by_name.items()
    ):
        raise ModelError(
            f"The model stores the levels {format_values(map(list, unmatched))} without column "
            f"names, and its categorical features are [{format_values(categorical_names)}]. "
            "An ordered category has levels but is not categorical, and an integer column in "
            "categorical_feature is the reverse. With --levels FILE or levels=..., give each list "
            "to its column, and each such integer column the value 'codes'."
        )
    return levels_by_name


def _may_belong_elsewhere(levels: Levels, info: str, infos: dict[str, str]) -> bool:
    """Return whether `levels` could be those of an ordered category, and not of `info`'s column."""
    if info != "none" and max(map(int, info.split(":"))) >= len(levels):
        return True
    # Text levels on the wrong column fail its type check, and 0, 1, ... change no value.
    if levels == tuple(range(len(levels))) or isinstance(levels[0], str):
        return False
    return f"[0:{len(levels) - 1}]" in infos.values()
