"""Converts a column of dates, timestamps, ISO text or numbers such as 20240310 to days."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from nightscore.errors import DataError
from nightscore.model.features import is_number, is_text
from nightscore.tables.formats.values import NA_VALUES

_YEAR_FIRST = re.compile(
    r"(?P<year>\d{4})(?:[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)|(?P<digits>\d{4})(?:\.0+)?)"
    r"(?P<time>[T ].+)?"
)
_YEAR_LAST = re.compile(r"\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?\b")
_ISO_TYPES = (pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC"))


@dataclass(frozen=True)
class DateColumn:
    """The column `name`. An instant belongs to its day in `timezone`; other values are local."""

    name: str
    timezone: str

    def parse(self, values: pa.Array) -> pa.Array:
        """Return the day of each of `values` as date32. Null stays null."""
        data_type = values.type
        if pa.types.is_dictionary(data_type):
            values = values.dictionary_decode()
            data_type = values.type
        if getattr(data_type, "tz", None):
            values = pc.local_timestamp(values.cast(pa.timestamp(data_type.unit, self.timezone)))
        if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
            return values.cast(pa.date32(), safe=False)
        if values.null_count == len(values):
            return pa.nulls(len(values), pa.date32())
        if is_text(data_type) or "binary" in str(data_type):
            values = values.cast(pa.large_string())
            for iso_type in _ISO_TYPES:
                with suppress(pa.ArrowInvalid):
                    values[:1].cast(iso_type)  # Arrow is slow to fail on many values
                    return self.parse(values.cast(iso_type))
        elif not is_number(data_type):
            raise DataError(f"Column {self.name!r} has the type {data_type}. Store it as a date.")
        encoded = values.dictionary_encode()
        days = [self._parse_text(str(value).strip()) for value in encoded.dictionary.to_pylist()]
        return pa.array(days, pa.date32()).take(encoded.indices)

    def _parse_text(self, text: str) -> date | None:
        if text.lower() in (*NA_VALUES, "nat"):
            return None
        if match := _YEAR_FIRST.fullmatch(text):
            digits = match["digits"] or f"{match['month']:0>2}{match['day']:0>2}"
            time = (match["time"] or "").replace(" UTC", "Z")
            with suppress(ValueError, OverflowError):
                moment = datetime.fromisoformat(f"{match['year']}{digits}{time}")
                if moment.tzinfo:
                    moment = moment.astimezone(ZoneInfo(self.timezone))
                return moment.date()
        cause = "is not a date"
        if _YEAR_LAST.match(text):
            cause = "has an ambiguous format: the day or the month may be first"
        raise DataError(
            f"Column {self.name!r} contains {text[:60]!r}, which {cause}. Write dates as "
            "2024-03-10 or 20240310, and times as 2024-03-10 14:30:00."
        )
