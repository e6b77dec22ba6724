"""Divides labeled rows in memory into training, validation and holdout rows."""

from dataclasses import dataclass

import numpy as np

from nightscore.dataset.batches import LabeledBatch
from nightscore.dataset.hashing import hash_rows, map_to_unit_interval
from nightscore.dataset.key_sample import KeyDaySample
from nightscore.dataset.scope import MIN_KEY_COUNT, HoldoutRule, TrainingScope
from nightscore.errors import DataError

_VALIDATION_FRACTION = 0.15


@dataclass(frozen=True)
class RowSplit:
    """Disjoint row masks. Early stopping uses `validation_mask`; metrics use `holdout_mask`.

    A row in none of them is purged, or was dropped by sampling.
    """

    train_mask: np.ndarray
    validation_mask: np.ndarray
    holdout_mask: np.ndarray
    scope: TrainingScope
    rule: HoldoutRule  # that chose `scope`
    key_hashes: np.ndarray | None  # one for each row, if the validation rows are drawn by key

    @property
    def scope_mask(self) -> np.ndarray:
        """The rows that the model learns from, by fitting or by early stopping."""
        return self.train_mask | self.validation_mask

    def filter(self, mask: np.ndarray) -> RowSplit:
        """Return the split of the rows for which `mask` is true."""
        return RowSplit(
            self.train_mask[mask],
            self.validation_mask[mask],
            self.holdout_mask[mask],
            self.scope,
            self.rule,
            None if self.key_hashes is None else self.key_hashes[mask],
        )


def split_rows(
    batch: LabeledBatch, rule: HoldoutRule, rng: np.random.Generator, seed: int
) -> RowSplit:
    """Split `batch` by `rule`. `rng` draws the validation rows, or `seed` if that is by key."""
    days = [] if batch.days is None else np.unique(batch.days).tolist()
    key_hashes = hash_rows(batch.table, rule.identity, is_keyed=True) if rule.is_keyed else None
    key_sample = KeyDaySample()
    if rule.needs_key_sample(days):
        assert key_hashes is not None and batch.days is not None
        key_sample = KeyDaySample.from_rows(key_hashes, batch.days)
    scope = rule.choose_scope(days, key_sample)
    scope_mask, holdout_mask = scope.get_masks(batch)
    check_has_training_rows(int(scope_mask.sum()), len(batch))
    if key_hashes is not None:
        key_count = len(np.unique(key_hashes))
        if key_count == len(batch) or not should_validate_by_key(scope, key_count):
            key_hashes = None
    is_drawn = draw_validation_mask(len(batch), key_hashes, rng, seed)
    train_mask = scope_mask & ~is_drawn
    return RowSplit(train_mask, scope_mask & is_drawn, holdout_mask, scope, rule, key_hashes)


def split_refit_rows(
    split: RowSplit, rng: np.random.Generator, seed: int, *, needs_validation_rows: bool
) -> RowSplit:
    """Return a split of the same rows as `split`, with no holdout and no purge.

    Unless it `needs_validation_rows`, which `rng` or `seed` draws, every row is a training row.
    """
    no_rows = np.zeros(len(split.train_mask), bool)
    is_drawn = no_rows
    if needs_validation_rows:
        is_drawn = draw_validation_mask(len(no_rows), split.key_hashes, rng, seed)
    return RowSplit(~is_drawn, is_drawn, no_rows, TrainingScope(), split.rule, split.key_hashes)


def should_validate_by_key(scope: TrainingScope, key_count: int) -> bool:
    """Return whether early stopping uses whole keys, of which the data has `key_count`."""
    return key_count >= MIN_KEY_COUNT or (key_count > 0 and scope.label_window > 1)


def check_has_training_rows(training_row_count: int, row_count: int) -> None:
    """Raise if `training_row_count` is 0 because none of `row_count` rows is left to train on."""
    if not training_row_count:
        raise DataError(f"The holdout takes all {row_count:,} rows. Add rows, or set holdout: 0.")


def draw_validation_mask(
    row_count: int, key_hashes: np.ndarray | None, rng: np.random.Generator, seed: int
) -> np.ndarray:
    """Select rows for early stopping: by `key_hashes` and `seed` if given, else with `rng`."""
    return draw_uniform(row_count, key_hashes, rng, [seed]) < _VALIDATION_FRACTION


def draw_uniform(
    row_count: int, key_hashes: np.ndarray | None, rng: np.random.Generator, salt: list[int]
) -> np.ndarray:
    """Draw `row_count` numbers in [0, 1), from `rng` unless `key_hashes` are given.

    All rows of a key get one number, in any batch with the same `salt`. Otherwise a model that
    memorizes keys would validate well.
    """
    if key_hashes is None:
        return rng.random(row_count)
    salt_bits = np.random.default_rng(salt).integers(1 << 63, dtype=np.uint64)
    return map_to_unit_interval(key_hashes ^ salt_bits, is_keyed=True)
