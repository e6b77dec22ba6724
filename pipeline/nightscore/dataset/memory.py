"""Rejects training data that will not fit in memory, before it is read."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from nightscore.errors import DataError
from nightscore.model.features import is_number
from nightscore.tables.files import get_codec, translate_read_errors
from nightscore.tables.formats.text import TextFormat
from nightscore.tables.source import Source

_PROCESS_BYTES = 500e6
_TEXT_VALUE_BYTES = 16
_ROW_OVERHEAD_BYTES = 60
_TYPICAL_COMPRESSION_RATIO = 3
_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def get_available_bytes() -> int:
    """Return the physical memory, or the container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMIT_PATHS:
        with suppress(OSError, ValueError):  # not in a container, or the limit is "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def estimate_row_count(source: Source) -> int:
    """Extrapolate from the largest file of `source`, since opening thousands would be slow."""
    listing = source.listing
    file = listing.largest
    file_format = source.format.base_format
    with translate_read_errors(file.path):
        if not isinstance(file_format, TextFormat):
            row_count = pq.read_metadata(file.path, filesystem=listing.filesystem).num_rows
            return row_count * listing.size // file.size
        head = file_format.head(listing.filesystem, file.path)
    text_bytes = listing.size * (_TYPICAL_COMPRESSION_RATIO if get_codec(file.path) else 1)
    return len(head.splitlines()) * text_bytes // max(1, len(head))


def check_memory(row_count: int, column_types: Iterable[pa.DataType], bytes_per_value: int) -> None:
    """Raise if `row_count` rows of `column_types` will not fit in memory.

    `bytes_per_value` is the algorithm's working memory for each value.
    """
    widths = [
        data_type.bit_width / 8 if is_number(data_type) else _TEXT_VALUE_BYTES
        for data_type in column_types
    ]
    row_bytes = _ROW_OVERHEAD_BYTES + sum(widths) + len(widths) * bytes_per_value
    required_bytes = _PROCESS_BYTES + row_count * row_bytes
    available_bytes = get_available_bytes()
    if required_bytes > available_bytes:
        raise DataError(
            f"Training on about {row_count:,} rows of {len(widths):,} columns needs about "
            f"{required_bytes / 1e9:.1f} GB of memory, and this machine has "
            f"{available_bytes / 1e9:.1f} GB. Limit the training rows with "
            "`sample: {max_rows: N}` or `sample: {negatives: 0.1}`, shorten window or holdout, "
            "list fewer features, or set `engine: spark`."
        )
