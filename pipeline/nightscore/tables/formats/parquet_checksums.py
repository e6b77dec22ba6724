"""Verifies Parquet page checksums, which Arrow's decoder does and Polars' decoder does not.

A page starts with a `PageHeader` of parquet.thrift, in Thrift's compact protocol.
"""

import re
import zlib

FILE_PREFIX_BYTES = 32
# The magic number, then a header whose three required integers are not followed by `crc`.
_NO_CHECKSUM_PATTERN = re.compile(rb"PAR1(?:\x15[\x80-\xff]*[\x00-\x7f]){3}[^\x15]")
_COMPRESSED_SIZE_FIELD = 3
_CRC_FIELD = 4
_BOOLEAN_TYPES = (1, 2)
_INTEGER_TYPES = (4, 5, 6)
_BINARY_TYPE = 8
_STRUCT_TYPE = 12


def has_checksums(file_prefix: bytes) -> bool:
    """Return whether the file that starts with `file_prefix` may have page checksums."""
    return not _NO_CHECKSUM_PATTERN.match(file_prefix)


def verify_checksums(column_chunk: bytes) -> None:
    """Raise ValueError unless each page of `column_chunk` that has a checksum matches it."""
    view = memoryview(column_chunk)
    offset = 0
    while offset < len(column_chunk):
        try:
            header, page_start = _read_struct(column_chunk, offset)
            offset = page_start + abs(header[_COMPRESSED_SIZE_FIELD])
        except (LookupError, RecursionError) as error:
            raise ValueError(f"Invalid page header at offset {offset}.") from error
        expected = header.get(_CRC_FIELD)
        if expected is not None and zlib.crc32(view[page_start:offset]) != expected % 2**32:
            raise ValueError(f"Wrong checksum for the page at offset {page_start}.")


def _read_struct(data: bytes, offset: int) -> tuple[dict[int, int], int]:
    """Return the integer fields of the struct at `offset`, by field ID, and the struct's end."""
    integers = {}
    field_id = 0
    while field_header := data[offset]:
        id_delta, field_type = divmod(field_header, 16)
        field_id += id_delta
        offset += 1
        if id_delta and field_type in _INTEGER_TYPES:
            zigzag, offset = _read_varint(data, offset)
            integers[field_id] = (zigzag >> 1) ^ -(zigzag & 1)
        elif id_delta and field_type == _BINARY_TYPE:
            length, offset = _read_varint(data, offset)
            offset += length
        elif id_delta and field_type == _STRUCT_TYPE:
            _, offset = _read_struct(data, offset)
        elif not id_delta or field_type not in _BOOLEAN_TYPES:
            raise ValueError(f"Unexpected field header {field_header} at offset {offset}.")
    return integers, offset + 1


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[offset]
        offset += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, offset
    raise ValueError(f"The integer before offset {offset} has more than 64 bits.")
