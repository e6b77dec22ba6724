"""Applies a model's `sample` setting to its training rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nightscore.dataset.batches import LabeledBatch
from nightscore.dataset.labeled import LabeledDataset
from nightscore.dataset.sampling import select_lowest
from nightscore.dataset.split import RowSplit
from nightscore.errors import DataError
from nightscore.training.problem import TrainingProblem


def sample_problems(
    problem: TrainingProblem,
    refit_problem: TrainingProblem | None,
    read_rows: Callable[[np.ndarray], LabeledBatch],
    rng: np.random.Generator,
) -> tuple[TrainingProblem, TrainingProblem | None]:
    """Apply the `sample` setting to both problems, with random numbers from `rng`.

    `read_rows` receives the mask of the rows that `problem` or `refit_problem` needs.
    """
    sample = problem.settings.sample
    row_count = len(problem.data)
    is_eligible = np.ones(row_count, bool)
    if sample.negatives < 1:
        is_eligible = (problem.targets == 1) | (rng.random(row_count) < sample.negatives)
    priorities = rng.random(row_count)  # shared, so that the two samples overlap as far as they can

    def sample_split(unsampled: TrainingProblem) -> RowSplit:
        split = unsampled.split
        mask = split.scope_mask & is_eligible
        mask[np.flatnonzero(mask)] = select_lowest(priorities[mask], sample.max_rows or row_count)
        if len(np.unique(unsampled.targets[mask])) < len(unsampled.classes):
            raise DataError("The sample has no row of some label value. Let `sample` keep more.")
        return replace(
            split, train_mask=split.train_mask & mask, validation_mask=split.validation_mask & mask
        )

    split = sample_split(problem)
    refit_split = sample_split(refit_problem) if refit_problem else split
    needed_mask = split.scope_mask | split.holdout_mask | refit_split.scope_mask
    data = read_rows(needed_mask)

    def select_rows(unsampled: TrainingProblem, split: RowSplit) -> TrainingProblem:
        targets = unsampled.targets[needed_mask]
        return replace(unsampled, data=data, split=split.filter(needed_mask), targets=targets)

    return select_rows(problem, split), refit_problem and select_rows(refit_problem, refit_split)


def read_masked_rows(
    dataset: LabeledDataset, columns: Sequence[str], mask: np.ndarray
) -> LabeledBatch:
    """Read `columns` of the rows in `mask`, which is from an earlier pass over `dataset`."""
    changed_error = DataError("The data changed while it was being read. Train again.")
    offset = 0

    def filter_batch(batch: LabeledBatch) -> LabeledBatch:
        nonlocal offset
        offset += len(batch)
        if offset > len(mask):
            raise changed_error
        return batch.filter(mask[offset - len(batch) : offset])

    data = dataset.read_all(columns, filter_batch)
    if offset != len(mask):
        raise changed_error
    return data
