"""Tree ensembles of any library as flat arrays, validated so that no kernel reads out of bounds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

# The kernels allocate a table entry for every category code up to the largest.
CATEGORY_CODE_LIMIT = 1 << 17

type FloatType = type[np.float32] | type[np.float64]
type CategoryRounding = Literal["floor", "truncate", "exact"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Tree:
    """One tree for `Forest.from_trees`. Each array has one entry per node, and node 0 is the root.

    Nodes may be in any order. Unreachable nodes and entries that do not apply are ignored.

    Attributes:
        left_children: Index of the left child, or -1 at a leaf.
        right_children: Index of the right child.
        features: Index of the feature that a split tests.
        thresholds: Threshold of a numeric split. It may be infinite, but not NaN.
        default_left: Whether NaN goes left, at numeric and categorical splits alike.
        leaf_values: Shape (nodes,), or (nodes, leaf_size) for vector leaves. The values are added
            as they are, so they must include any learning rate or tree weight.
        output: Index of the output that the tree adds to. A vector leaf adds to `leaf_size`
            consecutive outputs, starting at this one.
        cover: Weight of the training rows that reached each node, for SHAP values.
        zero_is_missing: Whether a numeric split treats zero like NaN.
        left_categories: For a categorical split, by node index: the codes that go left. Every other
            value except NaN goes right, including negative and unknown codes.
        right_categories: Likewise, the codes that go right. Every other value goes left.
    """

    left_children: ArrayLike
    right_children: ArrayLike
    features: ArrayLike
    thresholds: ArrayLike
    default_left: ArrayLike
    leaf_values: ArrayLike
    output: int = 0
    cover: ArrayLike | None = None
    zero_is_missing: ArrayLike | None = None
    left_categories: Mapping[int, ArrayLike] = field(default_factory=dict)
    right_categories: Mapping[int, ArrayLike] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Forest:
    """The reachable nodes of all trees, tree by tree, each breadth first. See `from_trees`.

    An input `x` is first converted to `input_dtype`. If it is missing, it goes left if
    `default_left`. Otherwise it goes right if `x >= threshold` at a numeric split, or if its code
    is in the node's `categories`. Leaves are added to `base_margin` in tree order, in its dtype.
    """

    base_margin: np.ndarray  # (outputs,) float32 or float64
    roots: np.ndarray  # (trees + 1,) int64: each tree's first node, then the node count
    outputs: np.ndarray  # (trees,) int64: the first output that each tree adds to
    left: np.ndarray  # (nodes,) int64: the left child, or -1 at a leaf. The right child is left + 1
    feature: np.ndarray  # (nodes,) int64, 0 at a leaf
    threshold: np.ndarray  # (nodes,) input_dtype, NaN where no number goes right
    default_left: np.ndarray  # (nodes,) bool
    zero_is_missing: np.ndarray  # (nodes,) bool: whether |x| <= zero_tolerance is missing
    leaf_value: np.ndarray  # (nodes, leaf_size) in the dtype of base_margin, 0 at a split
    depth: np.ndarray  # (nodes,) int64
    cover: np.ndarray | None  # (nodes,) float64
    categories: dict[int, np.ndarray]  # sorted int64 codes, by the node of a categorical split
    category_rounding: CategoryRounding
    zero_tolerance: float

    @classmethod
    def from_trees(
        cls,
        trees: Sequence[Tree],
        *,
        feature_count: int,
        base_margin: ArrayLike,
        input_dtype: FloatType,
        margin_dtype: FloatType,
        comparison: Literal["<", "<="],
        category_rounding: CategoryRounding = "floor",
        zero_tolerance: float = 0.0,
        category_code_limit: int = CATEGORY_CODE_LIMIT,
    ) -> Self:
        """Validate `trees` and flatten them. Raise ValueError, naming the tree, if one is invalid.

        Args:
            trees: The trees, in the order in which their leaves are added.
            feature_count: Every split's feature index must be below this.
            base_margin: Shape (outputs,): the initial value of each output's sum.
            input_dtype: Inputs are rounded to this type before any test. Thresholds are not: they
                are compared exactly, so pass them in the precision that the library uses.
            margin_dtype: The type in which leaves are stored and added.
            comparison: A number `x` goes left if `x < threshold`, or if `x <= threshold`.
            category_rounding: How a value becomes a code. -0.5 is code 0 only with "truncate".
                With "exact", a value that is not an integer is in no set.
            zero_tolerance: An input with `|x| <= zero_tolerance` is read as 0 by numeric splits.
            category_code_limit: Every code must be below this. The kernels need the default.

        | Library              | input   | margin  | comparison | category_rounding |
        |----------------------|---------|---------|------------|-------------------|
        | XGBoost              | float32 | float32 | <          | floor             |
        | LightGBM             | float64 | float64 | <=         | truncate          |
        | HistGradientBoosting | float64 | float64 | <=         | (integer codes)   |
        | scikit-learn's trees | float32 | float64 | <=         | (integer codes)   |
        | Spark ML             | float64 | float64 | <=         | exact             |

        LightGBM needs `zero_tolerance=float(np.float32(1e-35))`. Its missing type None is
        `default_left = 0 <= threshold`, and type Zero is `zero_is_missing`. Its categorical splits
        are `left_categories` with `default_left` false. Where a library sends unknown codes left,
        list the known codes that go right in `right_categories`. Margins are sums: divide them
        afterwards for a forest that averages its trees.
        """
        margins = np.array(base_margin, margin_dtype)
        if margins.ndim != 1 or not len(margins):
            raise ValueError(f"base_margin has shape {margins.shape}, expected (outputs,)")
        nodes = _NodeTable(trees)
        leaf_value = nodes.read_leaf_values(margin_dtype)
        outputs = np.array([tree.output for tree in trees], np.int64)
        is_known = (outputs >= 0) & (outputs <= len(margins) - leaf_value.shape[1])
        nodes.require(is_known, nodes.starts, "adds to an unknown output", outputs)

        children = np.stack(
            [nodes.read(name, np.int64) for name in ("left_children", "right_children")], axis=1
        )
        default_left = nodes.read("default_left", np.bool_)
        categories, inverted = nodes.read_categories(children[:, 0] != -1, category_code_limit)
        nodes.require_children_in_tree(children, inverted)
        children[inverted] = children[inverted, ::-1]
        default_left[inverted] = ~default_left[inverted]

        order, depth = nodes.sort_breadth_first(children)
        new_index = np.full(len(children), -1)
        new_index[order] = np.arange(len(order))
        is_split = children[order, 0] != -1
        left = np.full(len(order), -1)
        splits = order[is_split]
        left[is_split] = new_index[children[splits, 0] + nodes.starts[nodes.tree_index[splits]]]
        feature = np.where(is_split, nodes.read("features", np.int64)[order], 0)
        is_known = (feature >= 0) & (feature < feature_count)
        nodes.require(is_known, order, "splits on an unknown feature", feature)

        is_numeric = is_split & ~np.isin(order, list(categories))
        threshold = np.where(is_numeric, nodes.read("thresholds", np.float64)[order], np.nan)
        nodes.require(~(is_numeric & np.isnan(threshold)), order, "has the threshold", threshold)
        has_cover = all(tree.cover is not None for tree in trees)
        return cls(
            base_margin=margins,
            roots=np.append(new_index[nodes.starts], len(order)),
            outputs=outputs,
            left=left,
            feature=feature,
            threshold=round_up(_normalize(threshold, comparison, zero_tolerance), input_dtype),
            default_left=default_left[order],
            zero_is_missing=nodes.read("zero_is_missing", np.bool_, False)[order] & is_numeric,
            leaf_value=np.where(is_split[:, None], 0, leaf_value[order]),
            depth=depth,
            cover=nodes.read("cover", np.float64)[order] if has_cover else None,
            categories={
                int(new_index[node]): codes
                for node, codes in categories.items()
                if new_index[node] >= 0
            },
            category_rounding=category_rounding,
            zero_tolerance=zero_tolerance,
        )

    @property
    def input_dtype(self) -> np.dtype:
        return self.threshold.dtype

    @property
    def tree_depths(self) -> np.ndarray:
        return self.depth[self.roots[1:] - 1]

    @property
    def leaf_counts(self) -> np.ndarray:
        return (np.diff(self.roots) + 1) // 2

    @property
    def numeric_splits(self) -> np.ndarray:
        """The node indices of all numeric splits."""
        is_numeric = self.left >= 0
        is_numeric[list(self.categories)] = False
        return np.flatnonzero(is_numeric)

    def count_feature_splits(self, feature_count: int = 0) -> np.ndarray:
        """Return the number of splits on each feature, for at least `feature_count` features."""
        return np.bincount(self.feature[self.left >= 0], minlength=feature_count)


def round_up(thresholds: np.ndarray, dtype: FloatType) -> np.ndarray:
    """Round `thresholds` up to `dtype`, which preserves `x >= threshold` for every `x` of it."""
    with np.errstate(over="ignore"):
        rounded = thresholds.astype(dtype)
        return np.nextafter(rounded, dtype(np.inf), out=rounded, where=rounded < thresholds)


def _normalize(thresholds: np.ndarray, comparison: str, zero_tolerance: float) -> np.ndarray:
    """Return the smallest float64 that goes right at each threshold, or NaN if none does."""
    if comparison == "<=":
        with np.errstate(over="ignore"):
            thresholds = np.where(thresholds == np.inf, np.nan, np.nextafter(thresholds, np.inf))
    elif comparison != "<":
        raise ValueError(f"comparison is {comparison!r}, expected '<' or '<='")
    zero_boundary = np.where(thresholds > 0, np.nextafter(zero_tolerance, np.inf), -zero_tolerance)
    return np.where(np.abs(thresholds) <= zero_tolerance, zero_boundary, thresholds)


class _NodeTable:
    """Concatenates and validates the node arrays of `trees`. Nodes are numbered across trees."""

    def __init__(self, trees: Sequence[Tree]) -> None:
        self.trees = trees
        self.sizes = np.array([np.size(tree.left_children) for tree in trees], np.int64)
        if not self.sizes.all():
            raise ValueError(f"tree {self.sizes.argmin()} has no nodes")
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.tree_index = np.repeat(np.arange(len(trees)), self.sizes)

    def require(
        self, is_valid: np.ndarray, nodes: np.ndarray, message: str, values: np.ndarray
    ) -> None:
        """Raise ValueError for the first of `nodes` that is not valid, with its `values` entry."""
        if not is_valid.all():
            index = is_valid.argmin()
            tree = self.tree_index[nodes[index]]
            node = nodes[index] - self.starts[tree]
            raise ValueError(f"node {node} of tree {tree} {message}: {values[index]}")

    def read(self, name: str, dtype: type, default: bool | None = None) -> np.ndarray:
        """Concatenate the attribute `name` of all trees. `default` replaces one that is None."""
        arrays: list[np.ndarray] = [np.empty(0, dtype)]
        for index, (tree, size) in enumerate(zip(self.trees, self.sizes.tolist(), strict=True)):
            values = getattr(tree, name)
            if values is None and default is not None:
                values = np.full(size, default)
            arrays.append(_check_shape(np.asarray(values, dtype), (size,), name, index))
        return np.concatenate(arrays)

    def read_leaf_values(self, dtype: FloatType) -> np.ndarray:
        arrays = [np.asarray(tree.leaf_values, dtype) for tree in self.trees]
        arrays = [array[:, None] if array.ndim == 1 else array for array in arrays]
        leaf_size = max([1, *(array.shape[1] for array in arrays if array.ndim == 2)])
        for index, size in enumerate(self.sizes.tolist()):
            _check_shape(arrays[index], (size, leaf_size), "leaf_values", index)
        return np.concatenate([np.empty((0, leaf_size), dtype), *arrays])

    def read_categories(
        self, is_split: np.ndarray, code_limit: int
    ) -> tuple[dict[int, np.ndarray], list[int]]:
        """Return each categorical split's codes, and the nodes whose codes go left."""
        categories: dict[int, np.ndarray] = {}
        inverted = []
        for index, tree in enumerate(self.trees):
            for node, raw_codes in (*tree.left_categories.items(), *tree.right_categories.items()):
                location = f"node {node} of tree {index}"
                if not 0 <= node < self.sizes[index]:
                    raise ValueError(f"{location} has categories, but is outside its tree")
                codes = np.sort(np.asarray(raw_codes, np.int64), axis=None)
                if len(codes) and not (codes[0] >= 0 and codes[-1] < code_limit):
                    raise ValueError(
                        f"{location} has category codes from {codes[0]} to {codes[-1]}, which is "
                        f"out of range: expected 0 to {code_limit - 1}"
                    )
                global_node = int(self.starts[index] + node)
                if global_node in categories:
                    raise ValueError(f"{location} has both left_categories and right_categories")
                if is_split[global_node]:
                    # `np.unique` hashes, which takes ten times as long.
                    categories[global_node] = codes[np.diff(codes, prepend=-1) > 0]
                    if node in tree.left_categories:
                        inverted.append(global_node)
        return categories, inverted

    def require_children_in_tree(self, children: np.ndarray, nodes: ArrayLike) -> None:
        nodes = np.asarray(nodes, np.int64)
        pairs = children[nodes]
        is_inside = (pairs > 0) & (pairs < self.sizes[self.tree_index[nodes], None])
        self.require(is_inside.all(axis=1), nodes, "has a child outside its tree", pairs)

    def sort_breadth_first(self, children: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the reachable nodes, tree by tree and breadth first, and their depths."""
        levels = [self.starts]
        visit_count = len(self.starts)
        # A cycle ends the loop by the count, and is reported as a node with two parents.
        while len(levels[-1]) and visit_count <= len(children):
            splits = levels[-1][children[levels[-1], 0] != -1]
            self.require_children_in_tree(children, splits)
            levels.append((children[splits] + self.starts[self.tree_index[splits], None]).ravel())
            visit_count += len(levels[-1])
        nodes = np.concatenate(levels)
        visits = np.bincount(nodes)[nodes]
        self.require(visits == 1, nodes, "has two parents or is in a cycle; visit count", visits)
        depth = np.repeat(np.arange(len(levels)), [len(level) for level in levels])
        order = np.argsort(self.tree_index[nodes], kind="stable")
        return nodes[order], depth[order]


def _check_shape(array: np.ndarray, shape: tuple[int, ...], name: str, tree: int) -> np.ndarray:
    if array.shape != shape:
        raise ValueError(f"{name} of tree {tree} has shape {array.shape}, expected {shape}")
    return array
