"""The predictor for trees imported from LightGBM, scikit-learn and Spark ML."""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np

from nightscore.errors import ModelError
from nightscore.model.features import Feature, check_no_vectors
from nightscore.model.forest import CategoryRounding, FloatType, Forest, Tree
from nightscore.model.predictor import EvaluatorKey, Link

_INPUT_TYPES: dict[str, FloatType] = {"float32": np.float32, "float64": np.float64}
# A forest can have millions of nodes, so each array is stored as its bytes, in Base64.
_ARRAY_TYPES = {
    "left_children": "<i4",
    "right_children": "<i4",
    "features": "<i4",
    "thresholds": "<f8",
    "default_left": "u1",
    "leaf_values": "<f8",
    "cover": "<f8",
    "zero_is_missing": "u1",
}
_CATEGORY_KEYS = ("left_categories", "right_categories")


@dataclass(frozen=True, eq=False, kw_only=True)
class TreePredictor:
    """margin = base_margin + the leaves of `trees`, added in order in float64.

    Implements `Predictor`. A number goes left if it is at most the threshold, after rounding to
    `input_type`. `Forest.from_trees` describes `category_rounding` and `zero_tolerance`.
    """

    storage_key: ClassVar[str] = "trees"
    format_version: ClassVar[int] = 2
    evaluator_key: ClassVar[EvaluatorKey] = "forest"

    display_name: str
    trees: Sequence[Tree]
    n_features: int
    base_margin: Sequence[float]
    link: Link
    link_scale: float = 1.0
    input_type: Literal["float32", "float64"] = "float64"
    category_rounding: CategoryRounding = "exact"
    zero_tolerance: float = 0.0

    def __post_init__(self) -> None:
        for name, choices in (("link", Link), ("category_rounding", CategoryRounding)):
            if getattr(self, name) not in get_args(choices.__value__):
                raise ModelError(f"`{name}` has the unknown value {getattr(self, name)!r}.")
        numbers = np.array([self.link_scale, self.zero_tolerance, *self.base_margin])
        if not np.isfinite(numbers).all() or not isinstance(self.n_features, int):
            raise ModelError("`n_features`, `base_margin` or `link_scale` is not a finite number.")
        if not len(self.forest.outputs):  # reading `forest` validates the trees
            raise ModelError("The model has no trees. Train it for at least one round.")

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self:
        attributes = dict(document)
        attributes["trees"] = [_parse_tree(entry) for entry in document["trees"]]
        return cls(**attributes)

    def to_document(self) -> dict[str, Any]:
        document = {field.name: getattr(self, field.name) for field in fields(self)}
        return document | {"trees": [_serialize_tree(tree) for tree in self.trees]}

    @property
    def n_outputs(self) -> int:
        return len(self.base_margin)

    @cached_property
    def forest(self) -> Forest:
        return Forest.from_trees(
            self.trees,
            feature_count=self.n_features,
            base_margin=self.base_margin,
            input_dtype=_INPUT_TYPES[self.input_type],
            margin_dtype=np.float64,
            comparison="<=",
            category_rounding=self.category_rounding,
            zero_tolerance=self.zero_tolerance,
        )

    def check_features(self, features: Sequence[Feature]) -> None:
        check_no_vectors(features)

    def shift_intercept(self, offset: float) -> Self:
        shift = offset / self.link_scale
        return replace(self, base_margin=[margin + shift for margin in self.base_margin])

    def get_used_features(self, features: Sequence[Feature]) -> np.ndarray:
        return self.forest.count_feature_splits(self.n_features) > 0

    def get_requirements(self) -> list[str]:
        return []


def _serialize_tree(tree: Tree) -> dict[str, Any]:
    entry: dict[str, Any] = {"output": tree.output}
    for key, dtype in _ARRAY_TYPES.items():
        if (values := getattr(tree, key)) is not None:
            entry[key] = b64encode(np.asarray(values).astype(dtype).tobytes()).decode()
    for key in _CATEGORY_KEYS:
        if category_sets := getattr(tree, key):
            entry[key] = {int(node): [*map(int, codes)] for node, codes in category_sets.items()}
    return entry


def _parse_tree(entry: dict[str, Any]) -> Tree:
    attributes = dict(entry)
    for key in _ARRAY_TYPES.keys() & entry:
        attributes[key] = np.frombuffer(b64decode(entry[key]), _ARRAY_TYPES[key])
    for key in entry.keys() & _CATEGORY_KEYS:
        attributes[key] = {int(node): codes for node, codes in entry[key].items()}
    node_count = len(attributes["left_children"])
    attributes["leaf_values"] = attributes["leaf_values"].reshape(node_count, -1)
    return Tree(**attributes)
