"""Key-based operations on an audience: suppression lists and control groups."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nightscore.dataset.hashing import hash_rows, map_to_unit_interval
from nightscore.errors import DataError, format_values, summarize_error
from nightscore.model.features import is_number, is_text
from nightscore.tables.keys import KeyNormalizer, normalize_key_for_hashing, to_storage_type
from nightscore.tables.readers import open_source
from nightscore.tables.source import concat_tables, decode_dictionary, prefix_errors

MAX_SUPPRESSED_ROWS = 50_000_000


@dataclass(frozen=True)
class SuppressionList:
    """The keys to leave out of an audience. `table` has some or all of the job's key columns."""

    name: str
    table: pa.Table

    @classmethod
    def from_location(cls, location: str, keys: Sequence[str]) -> Self:
        """Read the columns of the table at `location` that are among the job's `keys`."""
        source = open_source(location)
        names = source.schema().names
        columns = [key for key in keys if key.lower() in map(str.lower, names)]
        if not columns:
            raise DataError(
                f"--exclude {source.name} has the columns {format_values(names)}, and none of the "
                f"job's keys {format_values(keys)}. Name its columns after the keys, in a header."
            )
        source = source.with_column_types(dict.fromkeys(columns, pa.string()))
        tables = []
        row_count = 0
        for batch in source.iter_batches(columns):
            tables.append(pa.table(batch))
            row_count += len(batch)
            if row_count > MAX_SUPPRESSED_ROWS:
                raise DataError(
                    f"--exclude {source.name} has more than {MAX_SUPPRESSED_ROWS:,} rows. "
                    "Remove those keys from the job's input instead."
                )
        return cls(source.name, concat_tables(tables, source.name))

    def find_matches(self, audience: pa.Table) -> np.ndarray:
        """Return a mask of the rows of `audience` whose keys are listed."""
        mask = np.zeros(len(audience), bool)
        if not len(self.table):
            return mask
        audience_columns = {}
        listed_columns = {}
        with prefix_errors(f"--exclude {self.name}"):
            for key in self.table.column_names:
                audience_columns[key], listed_columns[key] = _align_types(
                    key, audience[key], decode_dictionary(self.table[key])
                )
            tables = [pa.table(audience_columns), pa.table(listed_columns)]
            normalizer = KeyNormalizer.from_schemas(*(table.schema for table in tables))
            audience_keys, listed_keys = (pa.table(normalizer.read(table)) for table in tables)
        mask[join_keys(audience_keys, listed_keys.drop_null())[0]] = True
        return mask


def _align_types(
    key: str, published: pa.ChunkedArray, listed: pa.ChunkedArray
) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
    """Convert a text column that is compared with a typed one, so that no listed key is missed."""
    if is_text(published.type) and is_number(listed.type):
        return normalize_key_for_hashing(published), listed  # 00123 matches the number 123
    if is_text(published.type) or not is_text(listed.type):
        return published, listed
    listed = listed.cast(pa.string())
    if "binary" in str(to_storage_type(published).type):  # normalized as lowercase hexadecimal
        return published, pc.replace_substring(pc.ascii_lower(listed), "-", "")
    if pa.types.is_integer(published.type):
        listed = normalize_key_for_hashing(listed)  # 00123 and 123.0 match the number 123
    try:
        wide_type = pa.int64() if pa.types.is_signed_integer(published.type) else published.type
        return published, listed.cast(wide_type)
    except pa.ArrowException as error:
        raise DataError(
            f"Key {key!r} has type {published.type} in the scores, and the list has another value "
            f"({summarize_error(error)}). Correct or remove that row."
        ) from error


def assign_control_group(
    audience: pa.Table, keys: Sequence[str], model_name: str, fraction: float
) -> np.ndarray:
    """Return a mask of the rows of `audience` that are in the control group of `model_name`.

    Membership depends only on the values of `keys`, the model's name and `fraction`. The name
    makes it independent of other models' groups, and of training's holdout. Experiments span
    releases, so this assignment must never change.
    """
    digest = hashlib.sha256(f"control/{model_name}".encode()).digest()
    salt = np.uint64(int.from_bytes(digest[:8]))
    hashes = hash_rows(audience.select(keys), keys, is_keyed=True)
    return map_to_unit_interval(hashes ^ salt, is_keyed=True) < fraction


def join_keys(left: pa.Table, right: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices in `left` and in `right` of all pairs of equal rows. Null equals null."""
    combined = pa.concat_tables([left, right])
    codes = {
        name: pc.dictionary_encode(combined[name].combine_chunks(), null_encoding="encode").indices
        for name in combined.column_names
    }
    rows = pa.table(codes | {"index": np.arange(len(combined))})
    pairs = rows[: len(left)].join(
        rows[len(left) :], list(codes), join_type="inner", right_suffix="_right"
    )
    return pairs["index"].to_numpy(), pairs["index_right"].to_numpy() - len(left)
