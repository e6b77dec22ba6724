"""Finds the key columns that identify an entity, such as a customer, across days."""

import re
from collections.abc import Sequence

import pyarrow as pa

from nightscore.dataset.labeled import LabeledDataset


def select_entity_keys(dataset: LabeledDataset, keys: Sequence[str]) -> Sequence[str]:
    """Return `keys` without the columns that contain a row's date or time, if others remain.

    With such a column no key would recur, and overlapping label windows would go undetected.
    """
    if len(keys) < 2:
        return keys
    batches = (batch for split in dataset.plan_splits(keys) for batch in split.iter_batches(keys))
    batch = next(filter(len, batches), None)
    if batch is None or batch.days is None:
        return keys
    day_digits = batch.days[0].item().strftime("%Y%m%d")

    def is_date(name: str) -> bool:
        column = batch.table[name]
        # Text files have no types, and some tables store a date as the integer 20240310.
        first_value = re.sub("[-/]", "", str(column[0].as_py()))
        spells_day = re.fullmatch(rf"{day_digits}([ T].*)?", first_value)
        return pa.types.is_temporal(column.type) or bool(spells_day)

    return [key for key in keys if not is_date(key)] or keys
