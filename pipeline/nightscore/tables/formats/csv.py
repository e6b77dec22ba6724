"""CSV and TSV. DuckDB detects the dialect on the driver, and Arrow parses the rows."""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv
from pyarrow import fs

from nightscore.errors import DataError, format_values, suggest_name
from nightscore.model.columns import find_columns
from nightscore.tables.formats.text import SchemalessFormat, find_line_start
from nightscore.tables.source import FileSplit

if TYPE_CHECKING:
    from _csv import Reader

_MAX_DIALECT_LINES = 200
_MAX_HEADER_ROWS = 50
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*")
_TOTAL_LABEL = re.compile(r"(?i)\W*((grand )?totals?|sum|summe|gesamt)\b")


class _Header(NamedTuple):
    names: list[str]
    data_offset: int


@dataclass(frozen=True)
class CsvFormat(SchemalessFormat):
    """Delimited text. Each file has its own header, unless `column_names` is given."""

    delimiter: str = ""
    escape: str | None = None
    column_names: tuple[str, ...] = ()
    title_row_count: int = 0  # the non-empty rows above the header, according to DuckDB

    def detect_dialect(self, filesystem: fs.FileSystem, path: str) -> Self:
        """Return this format with its unset options detected from the file at `path`."""
        head = self.head(filesystem, path)
        delimiter, escape, title_row_count = _sniff_dialect(head, self.delimiter)
        detected = replace(
            self, delimiter=delimiter, escape=self.escape or escape, title_row_count=title_row_count
        )
        detected._check_header(detected._find_header(head, ()).names)
        tables = detected._iter_tables(filesystem, FileSplit(path, 0), None)
        parser = replace(self.value_parser, is_point_ambiguous=delimiter != ",")
        return replace(detected, value_parser=parser.detect_decimal(next(tables, pa.table({}))))

    def iter_text_tables(
        self, filesystem: fs.FileSystem, file_split: FileSplit, columns: Sequence[str] | None
    ) -> Iterator[pa.Table]:
        return self._iter_tables(filesystem, file_split, columns, check_total=True)

    def find_row_boundary(self, data: bytes) -> int:
        last_line_start = find_line_start(data, len(data))
        boundary = last_line_start
        quote_count = self._count_quotes(data[:boundary]) if b'"' in data else 0
        while quote_count % 2 and boundary:
            line_start = find_line_start(data, boundary - 1)
            quote_count -= self._count_quotes(data[line_start:boundary])
            boundary = line_start
        # A single quote within a field, as in `5" disk`, must not defer the rest of the file.
        return boundary or last_line_start

    def _count_quotes(self, data: bytes) -> int:
        if self.escape:
            data = re.sub(re.escape(self.escape).encode() + b".", b"", data)
        return data.count(b'"')

    def _iter_tables(
        self,
        filesystem: fs.FileSystem,
        file_split: FileSplit,
        columns: Sequence[str] | None,
        *,
        check_total: bool = False,
    ) -> Iterator[pa.Table]:
        names, data_offset = self._find_header(
            self.head(filesystem, file_split.path), columns or ()
        )
        if not names:
            return
        indices = range(len(names)) if columns is None else find_columns(columns, names)
        block = b""
        for block in self.iter_blocks(filesystem, file_split):
            if file_split.start == 0:
                block = block[data_offset:]
                data_offset = 0
            table = self._parse_block(block, len(names), sorted(set(indices)))
            yield table.select([str(index) for index in indices]).rename_columns(columns or names)
        if check_total and file_split.stop is None:
            self._check_total_row(filesystem, file_split.path, block)

    def _read_rows(self, lines: Iterable[bytes], *, strict: bool = False) -> Reader:
        return csv.reader(
            map(bytes.decode, lines),
            delimiter=self.delimiter,
            escapechar=self.escape,
            skipinitialspace=True,
            strict=strict,
        )

    def _find_header(self, head: bytes, columns: Sequence[str]) -> _Header:
        """Return the first row of `head` that is not a title.

        A later row replaces it if that names more of the requested columns and contains no number,
        which is the case below export details or a row of group names.
        """
        if self.column_names:
            return _Header(list(self.column_names), 0)
        lines = head.splitlines(keepends=True)
        reader = self._read_rows(lines)
        rows = []
        with suppress(csv.Error):  # a field over the size limit, which is below the header
            for fields in islice(reader, _MAX_HEADER_ROWS):
                if "".join(fields).strip():
                    data_offset = sum(map(len, lines[: reader.line_num]))
                    rows.append(_Header([field.strip() for field in fields], data_offset))
        if not rows:
            return _Header([], 0)
        requested_names = {name.casefold() for name in (*columns, *self.column_types)}

        def count_matches(row: _Header) -> int:
            return len(requested_names.intersection(map(str.casefold, row.names)))

        # A spreadsheet pads a title with empty fields, so only the count of values identifies it.
        value_counts = [sum(map(bool, row.names)) for row in rows]
        is_full = [2 * count >= max(value_counts) for count in value_counts]
        candidates = [
            row
            for index, row in enumerate(rows)
            if is_full[index] and (index >= self.title_row_count or count_matches(row))
        ]
        first_row, *later_rows = candidates or rows
        text_rows = [row for row in later_rows if not any(map(_NUMBER.fullmatch, row.names))]
        header = max([first_row, *text_rows], key=count_matches)
        # pandas gives unnamed columns the same names.
        names = [name or f"Unnamed: {index}" for index, name in enumerate(header.names)]
        return header._replace(names=names)

    def _check_header(self, names: Sequence[str]) -> None:
        """Raise if `names` has none of the requested columns."""
        requested_names = {name.casefold() for name in self.column_types}
        if not (names and requested_names) or requested_names & set(map(str.casefold, names)):
            return
        if requested_names.intersection(re.split(r"[,;|\t]", ",".join(names).casefold())):
            raise DataError(
                f"With the delimiter {self.delimiter!r}, the columns are "
                f'{format_values(names, 3)}. Set the delimiter, as in `read: {{delimiter: ";"}}`.'
            )
        name = next(iter(self.column_types))
        raise DataError(
            f"Column {name!r} is missing. {suggest_name(name, names)} If the file has no header "
            "row, name its columns in `read.columns`, as in `read: {columns: [id, age, y]}`."
        )

    def _parse_block(self, block: bytes, column_count: int, indices: Sequence[int]) -> pa.Table:
        """Return the columns at `indices` as strings, without the empty rows."""
        delimiter = re.escape(self.delimiter).encode()
        has_quotes = b'"' in block
        if has_quotes and f'{self.delimiter} "'.encode() in block:
            # Arrow recognizes a quote only as the first character of a field.
            block = re.sub(rb'(?<=%b) +("[^"]*")|("[^"]*")' % delimiter, rb"\1\2", block)
        if self.escape == "\\" and rb"\N" in block:  # MySQL's null, which Arrow would read as N
            block = re.sub(rb"(?<![^%b\r\n])\\N(?![^%b\r\n])" % (delimiter, delimiter), b"", block)
        table = self._read_columns(block, column_count, indices)
        if has_quotes and len(table) < _count_lines(block):
            self._check_multiline_rows(block, column_count)
        if _find_empty_rows(table.select([0])).true_count and _find_empty_rows(table).true_count:
            all_columns = self._read_columns(block, column_count, range(column_count))
            table = table.filter(pc.invert(_find_empty_rows(all_columns)))
        return table

    def _read_columns(self, block: bytes, column_count: int, indices: Sequence[int]) -> pa.Table:
        invalid_rows = []

        def handle_invalid_row(row: arrow_csv.InvalidRow) -> str:
            if not row.text.replace(self.delimiter, "").strip():
                return "skip"
            invalid_rows.append(row)
            return "error"

        types = {str(index): pa.string() for index in indices}
        try:
            return arrow_csv.read_csv(
                pa.BufferReader(block or b"\n"),
                arrow_csv.ReadOptions(
                    use_threads=False,
                    block_size=len(block) + 1,
                    column_names=[str(index) for index in range(column_count)],
                ),
                arrow_csv.ParseOptions(
                    delimiter=self.delimiter,
                    escape_char=self.escape or False,
                    newlines_in_values=True,
                    invalid_row_handler=handle_invalid_row,
                ),
                arrow_csv.ConvertOptions(
                    check_utf8=False, column_types=types, include_columns=list(types)
                ),
            )
        except pa.ArrowInvalid as error:
            if not invalid_rows:
                raise
            row = invalid_rows[0]
            raise DataError(
                f"The row {row.text[:80]!r} has {row.actual_columns} fields, but the header has "
                f"{column_count}. Correct the row or, if {self.delimiter!r} is not the delimiter, "
                'set it, as in `read: {delimiter: ";"}`.'
            ) from error

    def _check_multiline_rows(self, block: bytes, column_count: int) -> None:
        """Raise if a stray quote joins rows into one field, which Arrow accepts silently.

        Python's strict reader rejects a quote that is not closed at the end of a field. Two stray
        quotes are valid CSV, but enclose exactly the delimiters of the rows between them.
        """
        csv.field_size_limit(max(csv.field_size_limit(), len(block)))
        lines = block.splitlines(keepends=True)
        reader = self._read_rows(lines, strict=True)
        suspect_error = None
        has_multiline_text = False
        while (start := reader.line_num) < len(lines):
            try:
                fields = next(reader)
            except csv.Error:
                fields = []
            row_lines = lines[start : reader.line_num]
            if len(row_lines) == 1:
                continue
            if not fields:
                raise _create_quote_error(row_lines)
            if has_multiline_text or not self._encloses_rows(fields, row_lines, column_count):
                has_multiline_text = True
            else:
                suspect_error = suspect_error or _create_quote_error(row_lines)
        if suspect_error and not has_multiline_text:
            raise suspect_error

    def _encloses_rows(self, fields: list[str], lines: list[bytes], column_count: int) -> bool:
        """Return whether the `fields` that span `lines` contain the delimiters of as many rows."""
        if lines[0].startswith(f'"{fields[0]}"'.encode()):  # the writer quotes its fields
            return False
        text = "".join(field for field in fields if "\n" in field or "\r" in field)
        # In prose, a space follows each comma.
        delimiter_count = text.count(self.delimiter) - text.count(f"{self.delimiter} ")
        return 1 < delimiter_count == (len(lines) - 1) * (column_count - 1)

    def _check_total_row(self, filesystem: fs.FileSystem, path: str, last_block: bytes) -> None:
        """Raise if the last row is labeled as a total, and each number is its column's sum."""
        data = last_block.rstrip(b" \r\n" + self.delimiter.encode())
        last_line = data[find_line_start(data, len(data)) :].decode()
        if not _TOTAL_LABEL.match(last_line):
            return
        sums: dict[int, float] = {}
        last_values: dict[int, float] = {}
        row_count = 0
        for table in filter(len, self._iter_tables(filesystem, FileSplit(path, 0), None)):
            row_count += len(table)
            last_values = {}
            for index, column in enumerate(table.columns):
                with suppress(DataError):  # a text column
                    numbers = self.value_parser.parse("", column.combine_chunks(), pa.float64())
                    sums[index] = sums.get(index, 0) + pc.sum(numbers, min_count=0).as_py()
                    if last_value := numbers[-1].as_py():
                        last_values[index] = last_value
        is_sum = [
            math.isclose(sums[index] - value, value, rel_tol=1e-4)  # a total may be rounded
            for index, value in last_values.items()
        ]
        if row_count > 2 and is_sum and all(is_sum):
            raise DataError(
                f"The last row, {last_line[:80]!r}, is the total of the other rows. "
                "Remove it or, if it is data, move it up."
            )


def _create_quote_error(lines: list[bytes]) -> DataError:
    return DataError(
        f"A quote opens in the row {lines[0].decode().rstrip()[:80]!r}, and joins the next "
        f"{len(lines) - 1:,} line(s) into one field. Close the quote, or remove it."
    )


def _count_lines(block: bytes) -> int:
    break_count = max(block.count(b"\n"), block.count(b"\r"))
    return break_count if block.endswith((b"\n", b"\r")) else break_count + 1


def _find_empty_rows(table: pa.Table) -> pa.Array:
    masks = (pc.equal(pc.utf8_trim_whitespace(column), "") for column in table.columns)
    return reduce(pc.and_, masks).combine_chunks()


def _sniff_dialect(head: bytes, delimiter: str) -> tuple[str, str | None, int]:
    """Return the delimiter, the escape character and the count of rows above the header."""
    import duckdb

    lines = [line for line in head.splitlines()[:_MAX_DIALECT_LINES] if line.strip(b" \t,;|")]
    sample = b"\n".join(lines) + b"\n"
    query = (
        "SELECT Delimiter, Escape, SkipRows FROM sniff_csv($path, all_varchar = true, "
        "header = true, comment = '', strict_mode = $strict"
    )
    query += ", delim = $delimiter)" if delimiter else ")"
    with TemporaryDirectory() as directory, duckdb.connect() as connection:
        sample_path = Path(directory, "sample.csv")
        sample_path.write_bytes(sample)
        parameters = {"path": str(sample_path)} | ({"delimiter": delimiter} if delimiter else {})
        # Only strict mode detects backslash escapes, and only lenient mode accepts a ragged row.
        for strict in (True, False):
            with suppress(duckdb.InvalidInputException):
                rows = connection.execute(query, parameters | {"strict": strict}).fetchall()
                [(detected_delimiter, escape, title_row_count)] = rows
                if delimiter or detected_delimiter.encode() in sample:
                    return detected_delimiter, escape if escape == "\\" else None, title_row_count
    return delimiter or ",", None, 0
