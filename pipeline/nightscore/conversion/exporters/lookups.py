"""Rewrites categorical splits as numeric splits, for XGBoost4J 1.7.

That generation sends a booster to its tasks in a format that has no categorical splits. Stock
stages therefore look up each such split's direction in a table, which the tree reads as a feature.
"""

from copy import deepcopy
from typing import Any

import numpy as np

from nightscore.conversion.exporters import sql, stages
from nightscore.conversion.exporters.stages import Stage
from nightscore.errors import ModelError
from nightscore.model.booster import XGBoostPredictor
from nightscore.model.xgboost_document import get_category_sets, set_category_sets

_MAX_TABLE_ENTRIES = 20_000_000

# By feature index. A table has one column for each distinct split, which is 1 where a value goes
# right. It has one row for each code, then one for any other code, then one for a missing value.
type LookupTables = dict[int, np.ndarray]
# The (tree, node) pairs of each distinct split, by (codes that go right, default_left).
type _Splits = dict[tuple[tuple[int, ...], int], list[tuple[dict[str, Any], int]]]


def replace_categorical_splits(
    predictor: XGBoostPredictor,
) -> tuple[XGBoostPredictor, LookupTables]:
    """Return the trees of `predictor` with numeric splits only, and the tables that they read.

    The tables' columns are new features, which follow the original ones.
    """
    if predictor.is_linear:
        return predictor, {}
    document = deepcopy(predictor.document)
    trees = document["learner"]["gradient_booster"]["model"]["trees"]
    feature_count = predictor.n_features
    tables = {}
    for feature_index, splits in _remove_categorical_splits(trees, feature_count).items():
        tables[feature_index] = _build_table(splits)
        for nodes in splits.values():
            for tree, node in nodes:
                tree["split_indices"][node] = feature_count
                tree["split_conditions"][node] = 0.5
            feature_count += 1
    document["learner"]["learner_model_param"]["num_feature"] = str(feature_count)
    for tree in trees:
        tree["tree_param"]["num_feature"] = str(feature_count)
    return XGBoostPredictor(document), tables


def build_lookup_stages(tables: LookupTables, columns: list[str]) -> tuple[list[Stage], list[str]]:
    """Return the stages that look up `tables`, and the names of their output vector columns.

    `columns` has the name of each feature's encoded column.
    """
    if not tables:
        return [], []
    index_columns = [f"{columns[index]}_row" for index in tables]
    one_hot_columns = [f"{columns[index]}_hot" for index in tables]
    output_columns = [f"{columns[index]}_answers" for index in tables]
    expressions = [
        sql.build_lookup_index(columns[index], len(table) - 2) for index, table in tables.items()
    ]
    return [
        stages.build_sql_stage(dict(zip(index_columns, expressions, strict=True))),
        stages.build_one_hot_encoder(index_columns, one_hot_columns, [*map(len, tables.values())]),
        *map(
            stages.build_matrix_product,
            one_hot_columns,
            output_columns,
            tables.values(),
            strict=True,
        ),
    ], output_columns


def _remove_categorical_splits(
    trees: list[dict[str, Any]], feature_count: int
) -> dict[int, _Splits]:
    """Mark every split of `trees` as numeric, and return the categorical ones by feature index."""
    feature_splits: dict[int, _Splits] = {}
    for tree in trees:
        for node, codes in get_category_sets(tree).items():
            feature_index = tree["split_indices"][node]
            if tree["left_children"][node] != -1 and feature_index < feature_count:
                splits = feature_splits.setdefault(feature_index, {})
                key = (tuple(codes), tree["default_left"][node])
                splits.setdefault(key, []).append((tree, node))
        set_category_sets(tree, {})
    return feature_splits


def _build_table(splits: _Splits) -> np.ndarray:
    row_count = 3 + max(max(codes, default=0) for codes, _ in splits)
    if row_count * len(splits) > _MAX_TABLE_ENTRIES:
        raise ModelError(
            f"xgboost4j-1.7 needs a lookup table for categorical splits, and {row_count:,} codes "
            f"by {len(splits):,} splits exceed the limit of {_MAX_TABLE_ENTRIES:,} entries. "
            "Use generation 2.1."
        )
    table = np.zeros((row_count, len(splits)))
    for column, (right_codes, default_left) in zip(table.T, splits, strict=True):
        column[list(right_codes)] = 1
        column[-1] = not default_left
    return table
