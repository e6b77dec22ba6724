"""JSON Lines: one object on each line. A field that a row omits is null."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import pyarrow as pa
from pyarrow import fs

from nightscore.errors import DataError
from nightscore.tables.formats.text import SchemalessFormat
from nightscore.tables.source import FileSplit

# Numbers keep their text, so that a key of any length is exact. Arrow's reader would round a long
# key, and rejects a field that is a number in one row and a string in another.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


@dataclass(frozen=True)
class JsonLinesFormat(SchemalessFormat):
    """Field names that differ only in letter case are one column."""

    def iter_text_tables(
        self, filesystem: fs.FileSystem, file_split: FileSplit, columns: Sequence[str] | None
    ) -> Iterator[pa.Table]:
        for block in self.iter_blocks(filesystem, file_split):
            rows = [_parse_row(line.decode()) for line in block.splitlines() if line.strip()]
            spellings: dict[str, list[str]] = {}
            for name in dict.fromkeys(chain.from_iterable(rows)):
                spellings.setdefault(name.casefold(), []).append(name)
            names = columns or [first_spelling for first_spelling, *_ in spellings.values()]
            arrays = [
                _to_array(
                    _get_values(rows, name, spellings.get(name.casefold(), [])),
                    detect_nested=columns is None,
                )
                for name in names
            ]
            yield pa.table(arrays, names=names)


def _parse_row(line: str) -> dict[str, Any]:
    try:
        row = _DECODER.decode(line)
    except ValueError, RecursionError:
        row = None
    if not isinstance(row, dict):
        raise DataError(
            f"The line {line[:80]!r} is not one JSON object. Write one object on each line."
        )
    return row


def _get_values(rows: list[dict[str, Any]], name: str, spellings: list[str]) -> list[Any]:
    if spellings in ([], [name]):
        return [row.get(name) for row in rows]
    return [next((row[key] for key in (name, *spellings) if key in row), None) for row in rows]


def _to_array(values: list[Any], *, detect_nested: bool) -> pa.Array:
    """Return `values` as strings. With `detect_nested`, lists and objects give a struct column."""
    value_types = set(map(type, values)) - {type(None)}
    if detect_nested and value_types and value_types <= {list, dict}:
        return pa.nulls(len(values), pa.struct([]))
    if value_types - {str}:
        values = [
            value if value is None or isinstance(value, str) else json.dumps(value)
            for value in values
        ]
    return pa.array(values, pa.string())
