"""The input and the output of a training algorithm."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nightscore.config.training import TrainingSettings
from nightscore.dataset.batches import LabeledBatch
from nightscore.dataset.split import RowSplit
from nightscore.execution.partitioned.base import PartitionedData
from nightscore.metrics.evaluation import Table
from nightscore.model.features import Feature
from nightscore.model.model import Label
from nightscore.model.predictor import Predictor

# Receives each iteration's index and validation loss. It may raise to end the fit.
type IterationCallback = Callable[[int, float], None]


@dataclass(frozen=True)
class TrainingProblem:
    """Rows in memory, with their split, features and encoded labels."""

    settings: TrainingSettings
    data: LabeledBatch
    split: RowSplit
    features: tuple[Feature, ...]
    classes: tuple[Label, ...]
    targets: np.ndarray
    constant_score: list[float]  # of the training rows, before any sampling
    notes: list[str] = field(default_factory=list)
    absent_is_zero: bool = False  # whether a missing number is 0 instead of imputed
    refit_problem: TrainingProblem | None = None  # the same `data`, with no holdout

    @property
    def training_row_count(self) -> int:
        """The number of rows for fitting and early stopping."""
        return int(self.split.scope_mask.sum())

    @property
    def odds_factor(self) -> float:
        """The factor by which sampling and class weights inflate the odds during a fit."""
        if self.settings.task != "binary":
            return 1.0
        return self.settings.positive_weight / self.settings.sample.negatives


@dataclass(frozen=True)
class PartitionedProblem:
    """A problem whose rows stay on workers, as lists of `RowBlock` in `data`."""

    settings: TrainingSettings
    data: PartitionedData
    features: tuple[Feature, ...]
    classes: tuple[Label, ...]
    constant_score: list[float]
    absent_is_zero: bool
    training_row_count: int
    worker_count: int
    validates_by_key: bool  # whether early stopping's rows are drawn by key


@dataclass(frozen=True)
class FitResult:
    """A fitted predictor, and what its algorithm reports about the fit."""

    predictor: Predictor
    params: dict[str, Any]  # as used, including defaults
    importances: np.ndarray  # one for each feature, on any scale
    curves: dict[str, list[float]] = field(default_factory=dict)  # one value for each iteration
    notes: list[str] = field(default_factory=list)
    tables: dict[str, Table] = field(default_factory=dict)
    skipped_validation_rows: bool = False  # whether the validation rows were left unfitted
