"""Stores lists on an executor's disk, in files whose arrays are memory-mapped and never copied.

Spark's own cache is in the JVM, and would send every value to Python again in each iteration.
A file contains the arrays' bytes, a pickled index, and the offset of that index.
"""

import mmap
import pickle
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nightscore.errors import ServiceError, summarize_error

_ALIGNMENT = 64
_OFFSET_BYTES = 8


def write_spill_file(items: Iterable[Any], path: Path) -> None:
    """Write `items` to `path` atomically, keeping one item's arrays in memory at a time."""
    temporary_path = path.with_name(uuid.uuid4().hex)
    index = []
    try:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with temporary_path.open("wb") as file:
            for item in items:
                buffers: list[pickle.PickleBuffer] = []
                pickled_item = pickle.dumps(item, protocol=5, buffer_callback=buffers.append)
                spans = []
                for buffer in buffers:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    offset = file.tell()
                    spans.append((offset, file.write(buffer.raw())))
                index.append((pickled_item, spans))
            index_offset = file.tell()
            file.write(pickle.dumps(index) + index_offset.to_bytes(_OFFSET_BYTES))
        temporary_path.replace(path)
    except OSError as error:
        raise ServiceError(
            f"An executor cannot store its rows in {path.parent}: {summarize_error(error)}. "
            "Give spark.local.dir more disk space, or use more executors."
        ) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def read_spill_file(path: Path) -> list[Any]:
    """Return the items in `path`. Their arrays are read-only views of the file."""
    with path.open("rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    index = pickle.loads(data[int.from_bytes(data[-_OFFSET_BYTES:]) :])
    return [
        pickle.loads(pickled_item, buffers=[data[offset : offset + size] for offset, size in spans])
        for pickled_item, spans in index
    ]
