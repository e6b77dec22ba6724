"""Builds the arrays of the SHAP kernel for a forest, and runs it."""

from dataclasses import replace

import numpy as np
from numpy.polynomial.legendre import leggauss

from nightscore.model.forest import Forest
from nightscore.model.kernels import shap
from nightscore.model.kernels.bit_planes import BLOCK_ROWS
from nightscore.model.kernels.memory import get_scratch
from nightscore.model.kernels.split_encoder import SplitEncoder
from nightscore.model.kernels.split_layout import CategoryTables, SplitLayout, group_nodes
from nightscore.model.vectors import compute_offsets


class ShapPlan:
    """Computes the SHAP values of `forest`. It can be pickled, and shared among threads.

    Attributes:
        used_features: The sorted indices of the features that any split tests.
        biases: (outputs,) float64: the mean margins, with each leaf weighted by its cover.
    """

    def __init__(self, forest: Forest, cover: np.ndarray) -> None:
        """`cover` is that of `forest`."""
        is_split = forest.left >= 0
        self.used_features = np.unique(forest.feature[is_split])
        forest = replace(forest, feature=np.searchsorted(self.used_features, forest.feature))
        layout = SplitLayout(forest, CategoryTables(forest))
        self._encoder = SplitEncoder(forest, layout)
        paths = _Paths(forest, cover)
        self._nodes = paths.build_nodes(layout.node_planes)

        roots = forest.roots[:-1]
        tree_indices = np.repeat(np.arange(len(roots)), np.diff(forest.roots))
        means = np.zeros((len(roots), forest.leaf_value.shape[1]))
        np.add.at(means, tree_indices, forest.leaf_value * paths.probabilities[:, None])
        self.biases = forest.base_margin.astype(np.float64)
        np.add.at(self.biases, forest.outputs[:, None] + np.arange(means.shape[1]), means)
        # A constant does not change SHAP values, but a large one would cost precision.
        scales = np.where(is_split[:, None], 1, forest.leaf_value - means[tree_indices])
        self._scales = np.ascontiguousarray(scales.T, np.float32)

        point_counts = np.zeros(len(roots), np.int64)
        np.maximum.at(point_counts, tree_indices, (paths.feature_counts + 1) // 2)
        has_splits = point_counts > 0
        counts, count_indices = np.unique(point_counts[has_splits], return_inverse=True)
        self._points = np.concatenate([np.empty((0, 2), np.float32), *map(_get_points, counts)])
        first_points = compute_offsets(counts)[count_indices]
        self._headers = np.stack([roots[has_splits], first_points, counts[count_indices]], axis=1)
        self._outputs = forest.outputs[has_splits]
        self._max_point_count = int(counts.max(initial=1))
        self._level_count = int(forest.depth.max(initial=1))

    def compute_values(self, values: np.ndarray, row_count: int, output_index: int) -> np.ndarray:
        """Return the SHAP values of margin `output_index` as (used features, row_count) float32.

        `values` has a row for each of `used_features`, and is otherwise as for `KernelPlan`.
        """
        codes = self._encoder.get_input(0, row_count)
        self._encoder.read_columns(values, 0, codes)
        components = output_index - self._outputs  # of each tree's leaves
        adds_to_output = (components >= 0) & (components < len(self._scales))
        headers = np.column_stack([self._headers, components])[adds_to_output]
        trees = shap.Trees(headers, self._nodes, self._scales, self._points)
        result = np.empty((len(values), row_count), np.float32)
        shap.compute_shap_values(codes, self._encoder.splits, trees, self._get_scratch(), result)
        return result

    def _get_scratch(self) -> shap.Scratch:
        level_count, point_count = self._level_count, self._max_point_count
        return shap.Scratch(
            planes=get_scratch("planes", (self._encoder.planes_size,), np.uint32),
            block=get_scratch("ranks", (BLOCK_ROWS,), np.uint32),
            states=get_scratch("states", (level_count + 1, shap.STATE_WORDS), np.uint32),
            stack=get_scratch("stack", (level_count, 3), np.int64),
            tables=get_scratch("tables", (point_count, shap.TABLE_SIZE), np.float32),
            products=get_scratch(
                "products", (level_count + 1, point_count * BLOCK_ROWS), np.float32
            ),
            sums=get_scratch("sums", (len(self.used_features), BLOCK_ROWS), np.float32),
        )


def _get_points(count: int) -> np.ndarray:
    """Return the rows of `shap.Trees.points` for the Gauss-Legendre rule of `count` points."""
    positions, weights = leggauss(count)
    return np.stack([(1 + positions) / 2, weights / (1 - positions)], axis=1, dtype=np.float32)


class _Paths:
    """For each node of `forest`, properties of the path from the root to it."""

    def __init__(self, forest: Forest, cover: np.ndarray) -> None:
        self._forest = forest
        node_count = len(forest.left)
        splits = np.flatnonzero(forest.left >= 0)
        children = forest.left[splits, None] + np.arange(2)
        self._parents = np.full(node_count, -1)
        self._parents[children] = splits[:, None]
        totals = cover[children].sum(axis=1, keepdims=True)
        self._fractions = np.ones(node_count)  # of the parent's cover
        self._fractions[children] = np.divide(
            cover[children], totals, out=np.full(children.shape, 0.5), where=totals > 0
        )
        self._previous = self._find_previous_edges(splits)

        self.probabilities = self._fractions.copy()  # of reaching the node
        self.feature_counts = np.zeros(node_count, np.int64)  # distinct features
        # The product of the fractions of the splits on the parent's feature. Index -1 stays 1.
        self._feature_fractions = np.append(self._fractions, 1)
        for level in group_nodes(splits, forest.depth):
            previous = self._previous[level]
            for child in (forest.left[level], forest.left[level] + 1):
                self.probabilities[child] *= self.probabilities[level]
                self.feature_counts[child] = self.feature_counts[level] + (previous < 0)
                self._feature_fractions[child] *= self._feature_fractions[previous]

    def _find_previous_edges(self, splits: np.ndarray) -> np.ndarray:
        """Return each split's nearest node, up to the root, whose parent has the same feature."""
        feature = self._forest.feature
        previous = np.full(len(feature), -1)
        edges = splits
        while len(splits):
            parents = self._parents[edges]
            is_match = (parents >= 0) & (feature[parents] == feature[splits])
            previous[splits[is_match]] = edges[is_match]
            is_pending = (parents >= 0) & ~is_match
            splits, edges = splits[is_pending], parents[is_pending]
        return previous

    def build_nodes(self, node_planes: np.ndarray) -> np.ndarray:
        """Return `shap.Trees.nodes`. `node_planes` is that of the forest's `SplitLayout`."""
        forest, previous = self._forest, self._previous
        nodes = np.zeros(len(previous), shap.NODE)
        nodes["left"] = forest.left
        nodes["is_last"] = (forest.left[forest.left] < 0) & (forest.left[forest.left + 1] < 0)
        nodes["plane"] = node_planes
        nodes["column"] = forest.feature
        repeated = np.flatnonzero(previous >= 0)
        edges = previous[repeated]
        nodes["previous_level"][repeated] = forest.depth[edges]
        nodes["previous_side"][repeated] = edges - forest.left[self._parents[edges]]
        nodes["previous_fraction"] = self._feature_fractions[previous]
        nodes["left_fraction"] = self._fractions[forest.left]
        nodes["right_fraction"] = self._fractions[forest.left + 1]
        return nodes
