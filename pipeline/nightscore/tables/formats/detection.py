"""Chooses the file format of a table from its settings, file names and first bytes."""

import re
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from nightscore.errors import DataError, redact_secrets
from nightscore.tables.files import CODECS, FileListing, get_codec
from nightscore.tables.formats.parquet import ParquetFormat
from nightscore.tables.source import ColumnTypes, FileFormat

if TYPE_CHECKING:
    from nightscore.config.formats import ReadSettings

_FORMATS_BY_SUFFIX = {
    **dict.fromkeys([".parquet", ".parq", ".pq"], "parquet"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "csv"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".libsvm", ".svm"], "libsvm"),
}
_ARCHIVE_SUFFIXES = (".zip", ".xz", ".7z", ".tar")
_UNSUPPORTED_SUFFIXES = (*_ARCHIVE_SUFFIXES, ".xlsx", ".xls", ".ods", ".orc", ".avro", ".feather")
# For names without a known suffix, such as Hive's `000000_0` or LIBSVM's `a9a.t`.
_SIGNATURES = {
    "parquet": rb"PAR1|\Z",
    "jsonl": rb"(\xef\xbb\xbf)?\s*\{",
    "libsvm": rb"(\xef\xbb\xbf)?\s*((#.*|[-+.\d]+ *)[\r\n]+)*[-+.\d]+\s+(qid|\d+):",
}
_SIGNATURE_BYTES = 4096


def get_declared_format(location: str, settings: ReadSettings | None) -> str | None:
    """Return the name of the format in `settings`, or else that of the suffix of `location`."""
    return (settings and settings.format) or _FORMATS_BY_SUFFIX.get(_get_suffix(location))


def choose_format(
    listing: FileListing, settings: dict[str, Any], column_types: ColumnTypes
) -> FileFormat:
    """Return the reader of `column_types` from the files of `listing`.

    `settings` contains the keys that the user set under `read`. The largest file gives the rest.
    """
    format_name = settings.get("format") or _detect_format(listing)
    if format_name == "parquet":
        return ParquetFormat()
    from nightscore.tables.formats.csv import CsvFormat
    from nightscore.tables.formats.json_lines import JsonLinesFormat
    from nightscore.tables.formats.libsvm import LibsvmFormat
    from nightscore.tables.formats.values import ValueParser

    encoding = settings.get("encoding", "utf-8")
    null_values = tuple(settings.get("blank", ()))
    if format_name == "libsvm":
        return LibsvmFormat(encoding, column_types, zero_based=settings.get("zero_based", False))
    if format_name == "jsonl":
        value_parser = ValueParser(".", null_values=null_values)
        return JsonLinesFormat(encoding, column_types, value_parser=value_parser)
    csv_format = CsvFormat(
        encoding,
        column_types,
        value_parser=ValueParser(settings.get("decimal"), null_values=null_values),
        delimiter=settings.get("delimiter", ""),
        escape=settings.get("escape"),
        column_names=tuple(settings.get("columns", ())),
    )
    return csv_format.detect_dialect(listing.filesystem, listing.largest.path)


def _get_suffix(location: str) -> str:
    """Return the lowercase suffix before any compression suffix."""
    path = PurePosixPath(redact_secrets(location).lower())
    return (path.with_suffix("") if path.suffix in CODECS else path).suffix


def _detect_format(listing: FileListing) -> str:
    path = listing.largest.path
    suffix = _get_suffix(path)
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise DataError(
            f"{suffix} files cannot be read. Save the table as Parquet, CSV, JSON Lines or LIBSVM. "
            f"Text may be compressed as {', '.join(CODECS)}."
        )
    if suffix in _FORMATS_BY_SUFFIX:
        return _FORMATS_BY_SUFFIX[suffix]
    with listing.filesystem.open_input_stream(path, get_codec(path)) as stream:
        head = stream.read(_SIGNATURE_BYTES)
    return next((name for name, pattern in _SIGNATURES.items() if re.match(pattern, head)), "csv")
