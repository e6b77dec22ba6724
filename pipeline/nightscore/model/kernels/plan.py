"""Scores several forests on the same columns, with the faster tree kernel for each batch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from nightscore.model.forest import Forest
from nightscore.model.kernels import bit_sliced, traversal
from nightscore.model.kernels.bit_planes import BLOCK_ROWS
from nightscore.model.kernels.memory import allocate_aligned, get_scratch
from nightscore.model.kernels.simd import LANES
from nightscore.model.kernels.split_encoder import SplitEncoder, find_columns, narrow_values
from nightscore.model.kernels.split_layout import CategoryTables, SplitLayout
from nightscore.model.kernels.tree_layout import build_bit_sliced_trees, build_traversal_trees
from nightscore.model.vectors import compute_offsets, make_read_only

# Measured relative costs: of one level for one row in the traversal kernel, and of one node, tree
# and column for one block in the bit-sliced kernel.
_TRAVERSAL_LEVEL_COST = 1.0
_BIT_SLICED_NODE_COST = 2.0
_BIT_SLICED_TREE_COST = 50.0
_BIT_SLICED_COLUMN_COST = 150.0


class KernelPlan:
    """The kernels' arrays for `forests`. It can be pickled, and shared among threads.

    `columns[m][f]` is the index of the input column that contains feature f of forest m. Forests
    with the same arithmetic are merged, so that they rank each column once.

    Attributes:
        input_dtype: float64 if any forest compares in float64, and otherwise float32.
        used_columns: The sorted indices of the columns that any split tests.
        bytes_per_row: The scratch memory that `compute_margins` needs for each row of a batch.
    """

    def __init__(self, forests: Sequence[Forest], columns: Sequence[np.ndarray]) -> None:
        members: dict[tuple[Any, ...], list[int]] = {}
        for index, forest in enumerate(forests):
            members.setdefault(_get_merge_key(forest), []).append(index)
        self._groups = [
            _ForestGroup([_map_features(forests[index], columns[index]) for index in group])
            for group in members.values()
        ]
        self._result_order = np.argsort(np.concatenate(list(members.values()))).tolist()
        self.input_dtype = np.result_type(*(forest.input_dtype for forest in forests))
        self.used_columns = np.unique(np.concatenate([g.used_columns for g in self._groups]))
        self.bytes_per_row = sum(group.bytes_per_row for group in self._groups)

    def compute_margins(
        self,
        values: np.ndarray | Iterable[tuple[int, np.ndarray]],
        row_count: int,
        offsets: Mapping[int, np.ndarray] | None = None,
    ) -> list[np.ndarray]:
        """Return each forest's margins for a batch, as (outputs, row_count) in its margin dtype.

        `values` is a C-contiguous (columns, `row_count` or more rows) array, with NaN for missing
        values. It may be float32, which is faster, unless that would round an input of a float64
        forest. It may also be an iterable of (first column, such an array for consecutive columns)
        that covers `used_columns`. Each array is consumed before the next is requested, so they
        can share one buffer that stays in the cache. `offsets` has, by forest index, a value for
        each row that is added to the base margin before any leaf.
        """
        kernels = [group.select_kernel(row_count) for group in self._groups]
        inputs = [kernel.get_input(index, row_count) for index, kernel in enumerate(kernels)]
        padded_count = pad_row_count(row_count)
        for first_column, part in [(0, values)] if isinstance(values, np.ndarray) else values:
            if part.shape[1] < row_count or not part.flags.c_contiguous:
                raise ValueError(
                    f"values has shape {part.shape} and strides {part.strides}, "
                    f"expected a C-contiguous array of at least {row_count} rows per column"
                )
            for kernel, kernel_input in zip(kernels, inputs, strict=True):
                kernel.read_columns(make_read_only(part), first_column, kernel_input)
        results = []
        for group, kernel, kernel_input in zip(self._groups, kernels, inputs, strict=True):
            margins = allocate_aligned((len(group.base_margin), padded_count), group.margin_dtype)
            margins[:] = group.base_margin
            for start, stop in group.output_ranges:
                results.append(margins[start:stop, :row_count])
                if offsets and (index := self._result_order.index(len(results) - 1)) in offsets:
                    with np.errstate(over="ignore"):
                        results[-1] += offsets[index].astype(group.margin_dtype)
            kernel.add_margins(kernel_input, margins)
        return [results[index] for index in self._result_order]


def pad_row_count(row_count: int) -> int:
    """Round `row_count` up to whole blocks."""
    return -(-row_count // BLOCK_ROWS) * BLOCK_ROWS


def is_traversal_faster(forest_costs: tuple[float, float], row_count: int) -> bool:
    """Compare the kernels for `row_count` rows. `forest_costs` is from `_estimate_costs`."""
    row_cost, block_cost = forest_costs
    return row_count * row_cost < pad_row_count(row_count) // BLOCK_ROWS * block_cost


def _estimate_costs(forest: Forest) -> tuple[float, float]:
    """Return the traversal kernel's cost per row, and the bit-sliced kernel's cost per block."""
    leaf_counts = forest.leaf_counts
    is_split = forest.left >= 0
    row_cost = _TRAVERSAL_LEVEL_COST * (1.2 * np.log2(leaf_counts) + 3).sum()
    block_cost = (
        _BIT_SLICED_NODE_COST * np.count_nonzero(is_split)
        + _BIT_SLICED_TREE_COST * len(leaf_counts)
        + _BIT_SLICED_COLUMN_COST * np.count_nonzero(forest.count_feature_splits())
    )
    return float(row_cost), float(block_cost)


def _needs_traversal(forest: Forest) -> bool:
    if forest.leaf_counts.max(initial=1) > bit_sliced.MAX_LEAF_COUNT:
        return True
    return is_traversal_faster(_estimate_costs(forest), BLOCK_ROWS)


def _get_merge_key(forest: Forest) -> tuple[Any, ...]:
    return (
        forest.input_dtype,
        forest.leaf_value.dtype,
        forest.leaf_value.shape[1],
        forest.category_rounding,
        forest.zero_tolerance,
        _needs_traversal(forest),
    )


def _map_features(forest: Forest, columns: np.ndarray) -> Forest:
    return replace(forest, feature=columns[forest.feature])


def _merge_forests(forests: Sequence[Forest]) -> Forest:
    if len(forests) == 1:
        return forests[0]
    node_offsets = compute_offsets([len(forest.left) for forest in forests])
    output_offsets = compute_offsets([len(forest.base_margin) for forest in forests])
    by_node_offset = list(zip(node_offsets.tolist(), forests, strict=False))
    names = ("base_margin", "feature", "threshold", "default_left", "zero_is_missing", "leaf_value")
    concatenated: dict[str, Any] = {
        name: np.concatenate([getattr(forest, name) for forest in forests])
        for name in (*names, "depth")
    }
    return replace(
        forests[0],
        **concatenated,
        roots=np.concatenate([*(f.roots[:-1] + n for n, f in by_node_offset), node_offsets[-1:]]),
        outputs=np.concatenate([f.outputs + output_offsets[i] for i, f in enumerate(forests)]),
        left=np.concatenate([np.where(f.left < 0, -1, f.left + n) for n, f in by_node_offset]),
        cover=None,
        categories={
            node + offset: codes
            for offset, forest in by_node_offset
            for node, codes in forest.categories.items()
        },
    )


class _Kernel(Protocol):
    bytes_per_row: int

    def get_input(self, group_index: int, row_count: int) -> np.ndarray:
        """Return the scratch array that `read_columns` fills and `add_margins` reads."""

    def read_columns(self, values: np.ndarray, first_column: int, output: np.ndarray) -> None: ...

    def add_margins(self, kernel_input: np.ndarray, margins: np.ndarray) -> None: ...


class _ForestGroup:
    """Forests with the same `_get_merge_key`, whose features are column indices."""

    def __init__(self, forests: Sequence[Forest]) -> None:
        forest = _merge_forests(forests)
        self.base_margin = forest.base_margin[:, None]
        self.margin_dtype = forest.base_margin.dtype
        output_offsets = compute_offsets([len(member.base_margin) for member in forests])
        self.output_ranges = list(pairwise(output_offsets.tolist()))
        self.used_columns = np.flatnonzero(forest.count_feature_splits())
        self._costs = _estimate_costs(forest)
        category_tables = CategoryTables(forest)
        # The kernel for full blocks comes first.
        self._kernels: list[_Kernel] = [_Traversal(forest, self.used_columns, category_tables)]
        if not _needs_traversal(forest):
            self._kernels.insert(0, _BitSliced(forest, category_tables))
        self.bytes_per_row = self._kernels[0].bytes_per_row + forest.base_margin.nbytes

    def select_kernel(self, row_count: int) -> _Kernel:
        return self._kernels[-1 if is_traversal_faster(self._costs, row_count) else 0]

    def __getstate__(self) -> dict[str, Any]:
        # The traversal arrays would be most of the bytes sent to Spark's workers, where small
        # batches are rare.
        return vars(self) | {"_kernels": self._kernels[:1]}


class _Traversal:
    def __init__(
        self, forest: Forest, used_columns: np.ndarray, category_tables: CategoryTables
    ) -> None:
        self._trees = build_traversal_trees(forest, used_columns, category_tables)
        self._dtype = forest.input_dtype
        self._columns = used_columns
        self._column_list = used_columns.tolist()
        self.bytes_per_row = len(used_columns) * self._dtype.itemsize

    def get_input(self, group_index: int, row_count: int) -> np.ndarray:
        return get_scratch(f"input{group_index}", (row_count, len(self._columns)), self._dtype)

    def read_columns(self, values: np.ndarray, first_column: int, output: np.ndarray) -> None:
        selected = find_columns(self._column_list, first_column, len(values))
        used_values = values[self._columns[selected] - first_column, : len(output)]
        output[:, selected] = narrow_values(used_values, self._dtype).T

    def add_margins(self, kernel_input: np.ndarray, margins: np.ndarray) -> None:
        scratch = np.empty((4, traversal.GROUP_ROWS), np.uint32)
        traversal.add_margins(kernel_input, self._trees, scratch, margins)


class _BitSliced(SplitEncoder):
    def __init__(self, forest: Forest, category_tables: CategoryTables) -> None:
        layout = SplitLayout(forest, category_tables)
        super().__init__(forest, layout)
        self._trees = build_bit_sliced_trees(forest, layout.node_planes)
        masks_size = (int(self._trees.headers["table_size"].max(initial=1)) + 1) * LANES
        sizes = [layout.planes_size, masks_size, BLOCK_ROWS, BLOCK_ROWS]
        self._scratch_offsets = compute_offsets(sizes).tolist()

    def add_margins(self, kernel_input: np.ndarray, margins: np.ndarray) -> None:
        words = get_scratch("planes", (self._scratch_offsets[-1],), np.uint32)
        parts = (words[start:stop] for start, stop in pairwise(self._scratch_offsets))
        scratch = bit_sliced.Scratch(*parts)
        bit_sliced.add_margins(kernel_input, self.splits, self._trees, scratch, margins)
