"""A Universal Binary JSON parser.

XGBoost has one, but it is slow to import and silently drops fields that a newer release added.
"""

from typing import Any

import numpy as np

_NUMBER_TYPES = {
    marker.encode(): np.dtype(dtype)
    for marker, dtype in {
        "i": "i1", "U": "u1", "I": ">i2", "l": ">i4", "L": ">i8", "d": ">f4", "D": ">f8",
    }.items()
}  # fmt: skip
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


def parse_ubjson(content: bytes) -> Any:
    """Return the value that `content` encodes. Raises ValueError if it is damaged."""
    return _Parser(content).read_value()


class _Parser:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self._offset = 0

    def read_value(self) -> Any:
        marker = self._read_bytes(1)
        if marker in _NUMBER_TYPES:
            return self._read_numbers(marker, 1)[0]
        if marker in _CONSTANTS:
            return _CONSTANTS[marker]
        if marker == b"S":
            return self._read_string()
        if marker == b"[":
            return self._read_array()
        if marker != b"{":
            raise ValueError(f"unknown marker {marker!r} at byte {self._offset - 1}")
        members = {}
        while not self._skip_marker(b"}"):
            key = self._read_string()
            members[key] = self.read_value()
        return members

    def _read_array(self) -> list[Any]:
        if self._skip_marker(b"$"):
            marker = self._read_bytes(1)
            self._skip_marker(b"#")
            return self._read_numbers(marker, self._read_length())
        if self._skip_marker(b"#"):
            return [self.read_value() for _ in range(self._read_length())]
        items = []
        while not self._skip_marker(b"]"):
            items.append(self.read_value())
        return items

    def _read_string(self) -> str:
        return self._read_bytes(self._read_length()).decode()

    def _read_length(self) -> int:
        [length] = self._read_numbers(self._read_bytes(1), 1)
        if not isinstance(length, int) or length < 0:
            raise ValueError(f"invalid length {length} before byte {self._offset}")
        return length

    def _read_numbers(self, marker: bytes, count: int) -> list[Any]:
        if marker not in _NUMBER_TYPES:
            raise ValueError(f"expected a number before byte {self._offset}")
        dtype = _NUMBER_TYPES[marker]
        return np.frombuffer(self._read_bytes(count * dtype.itemsize), dtype).tolist()

    def _skip_marker(self, marker: bytes) -> bool:
        """Advance past `marker` if it is next, and return whether it was."""
        is_next = self._content.startswith(marker, self._offset)
        self._offset += is_next
        return is_next

    def _read_bytes(self, size: int) -> bytes:
        if self._offset + size > len(self._content):
            raise ValueError("unexpected end of data")
        self._offset += size
        return self._content[self._offset - size : self._offset]
