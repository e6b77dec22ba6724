"""Which rows a model trains on, and which rows it can be evaluated on without leakage.

A row's label window is the `label_delay` days after its date. Two rows of one key that are fewer
days apart than that can have the same event as their label, so one must not evaluate a model that
trained on the other.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import TYPE_CHECKING

import numpy as np

from nightscore.dataset.batches import LabeledBatch
from nightscore.dataset.hashing import HASH_COLUMN, hash_rows, map_to_unit_interval
from nightscore.dataset.key_sample import KeyDaySample
from nightscore.errors import DataError
from nightscore.serialization import stored_as

if TYPE_CHECKING:
    from nightscore.config.training import Holdout

MIN_KEY_COUNT = 100  # with fewer keys, a split by key would be far from its fraction of the rows
_HOLDOUT_KEY_FRACTION = 0.2
_ONE_DAY = np.timedelta64(1, "D")


@dataclass(frozen=True)
class TrainingScope:
    """The rows that a model trained on, including those for early stopping.

    A row is reserved if its `identity` columns hash to less than `holdout_fraction`, which stays
    the same when the table grows or is reordered. The model trained on reserved rows up to the day
    `reserved_through`, and on the others up to the day `through`. A row is unseen if it is at least
    `label_window` days later than that. The rows in between are purged.

    Undated data has no days: its reserved rows are unseen, and the model trained on the others.
    """

    through: str | None = None
    identity: tuple[str, ...] = ()
    holdout_fraction: float = stored_as("held_fraction", default=0.0)
    is_keyed: bool = False  # whether `identity` is a key, whose rows are then all reserved or not
    reserved_through: str | None = None  # None means the day before `through`
    label_window: int = 1  # 1 if label windows cannot overlap

    def may_exclude_rows(self, day: date | None) -> bool:
        """Return whether any row of `day` can be unseen."""
        if day is None or self.through is None:
            return bool(self.holdout_fraction)
        last_day = self._get_last_day(is_reserved=bool(self.holdout_fraction))
        return bool(np.datetime64(day) >= last_day + self.label_window * _ONE_DAY)

    def get_unseen_mask(self, batch: LabeledBatch) -> np.ndarray:
        """Return a mask of the rows of `batch` that can evaluate the model."""
        return self.get_masks(batch)[1]

    def get_masks(self, batch: LabeledBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the training rows and of the unseen rows of `batch`."""
        is_reserved = np.zeros(len(batch), bool)
        columns = set(batch.table.column_names)
        if self.holdout_fraction and (HASH_COLUMN in columns or columns >= set(self.identity)):
            hashes = hash_rows(batch.table, self.identity, self.is_keyed)
            is_reserved = map_to_unit_interval(hashes, self.is_keyed) < self.holdout_fraction
        if self.through is None or batch.days is None:
            return ~is_reserved, is_reserved
        last_days = np.where(
            is_reserved, self._get_last_day(is_reserved=True), self._get_last_day(is_reserved=False)
        )
        return batch.days <= last_days, batch.days >= last_days + self.label_window * _ONE_DAY

    def with_label_window(self, label_window: int) -> TrainingScope:
        """Purge `label_window` days after a split by day alone, if this scope purges fewer."""
        if self.holdout_fraction or label_window <= self.label_window:
            return self
        return replace(self, label_window=label_window)

    def _get_last_day(self, *, is_reserved: bool) -> np.datetime64:
        through = np.datetime64(self.through, "D")
        if not is_reserved:
            return through
        if self.reserved_through:
            return np.datetime64(self.reserved_through, "D")
        return through - _ONE_DAY


@dataclass(frozen=True)
class HoldoutRule:
    """Chooses the holdout, for every engine and for tuning. See docs/training.md."""

    holdout: Holdout
    label_delay: int
    identity: tuple[str, ...]
    is_keyed: bool
    previous_key_fraction: float = 0.0  # of the keys, those that an outer holdout has reserved

    def needs_key_sample(self, days: Sequence[date]) -> bool:
        """Return whether the scope for `days` depends on whether keys recur."""
        return self.is_keyed and self.label_delay > 1 and len(days) > 1

    def choose_scope(self, days: Sequence[date], key_sample: KeyDaySample) -> TrainingScope:
        """Return the scope for the labeled `days`, oldest first, whose keys are in `key_sample`."""
        can_overlap = self.label_delay > 1 and (key_sample.has_recurring_keys or not self.is_keyed)
        label_window = self.label_delay if can_overlap and len(days) > 1 else 1
        last_day = str(days[-1]) if days else None
        if not (self.holdout.days or (len(days) > 1 and self.holdout.fraction)):
            return TrainingScope(
                last_day, self.identity, self.holdout.fraction, self.is_keyed, None, label_window
            )
        holdout_days = self._select_holdout_days(days)
        earlier_days = days[: -len(holdout_days)]
        purge_boundary = holdout_days[0] - timedelta(label_window)
        unpurged_days = [day for day in earlier_days if day <= purge_boundary]
        if len(unpurged_days) == len(earlier_days):
            return TrainingScope(str(earlier_days[-1]), label_window=label_window)
        # Reserving only some keys lets the model train on the other keys' newest days. With all
        # keys purged, the gate would notice a change in the data a whole label window later.
        has_many_keys = self.is_keyed and key_sample.key_count >= MIN_KEY_COUNT
        if not has_many_keys and len(unpurged_days) >= len(holdout_days):
            return TrainingScope(str(purge_boundary), label_window=label_window)
        if not self.is_keyed:
            return TrainingScope(str(earlier_days[-1]))
        # A reserved key is purged even if it has no holdout row. Keeping the keys that left the
        # table, such as churned customers, would raise the positive rate of the training rows.
        key_fraction = self.holdout.fraction or _HOLDOUT_KEY_FRACTION
        key_fraction = 1 - (1 - key_fraction) * (1 - self.previous_key_fraction)
        return TrainingScope(
            last_day, self.identity, round(key_fraction, 9), True, str(purge_boundary), label_window
        )

    def _select_holdout_days(self, days: Sequence[date]) -> Sequence[date]:
        if self.holdout.fraction:
            day_count = max(1, round(len(days) * self.holdout.fraction))
            return days[-min(day_count, len(days) - 1) :]
        holdout_days = [day for day in days if (days[-1] - day).days < self.holdout.days]
        if len(holdout_days) == len(days):
            raise DataError(
                f"Labels run only from {days[0]} to {days[-1]}, so a holdout of "
                f"{self.holdout.days}d leaves no day to train on. Shorten holdout, or use a later "
                "date."
            )
        return holdout_days
