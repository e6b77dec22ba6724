"""Converts dates that Spark stored in its legacy calendar to the proleptic Gregorian calendar.

Spark 2, and later releases in LEGACY rebase mode, count days before 1582-10-15 in the Julian
calendar. A reader must keep the year, month and day, and change the stored number.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nightscore.errors import DataError

_FIRST_GREGORIAN_DAY = -141_427  # 1582-10-15, in days since the epoch
_JULIAN_MARCH_1_OF_YEAR_0 = -719_470
# Before 1900, the legacy calendar also has different time zone offsets.
_FIRST_DAY_WITH_EQUAL_OFFSETS = -25_567
_UNITS_PER_DAY = {"ms": 86_400_000, "us": 86_400_000_000, "ns": 86_400_000_000_000}
_UTC_NAMES = {"UTC", "Etc/UTC", "GMT", "Etc/GMT", "Z", "+00:00"}
_REMEDY = (
    "Rewrite the file with spark.sql.parquet.datetimeRebaseModeInWrite and int96RebaseModeInWrite "
    "set to CORRECTED."
)


@dataclass(frozen=True)
class LegacyCalendar:
    """The calendar of a Parquet column. `time_zone` is the writer's, if the file records it."""

    time_zone: str | None

    @classmethod
    def from_footer(cls, metadata: Mapping[bytes, bytes], *, is_int96: bool) -> Self | None:
        """Return the calendar that the footer's `metadata` gives, or None if it is Gregorian.

        `is_int96` selects the rule for INT96 timestamps, which Spark changed one release later.
        """
        version = metadata.get(b"org.apache.spark.version")
        if version is None:
            return None
        if is_int96:
            is_legacy = version < b"3.1.0" or b"org.apache.spark.legacyINT96" in metadata
        else:
            is_legacy = version < b"3.0.0" or b"org.apache.spark.legacyDateTime" in metadata
        time_zone = metadata.get(b"org.apache.spark.timeZone", b"").decode()
        return cls(time_zone or None) if is_legacy else None

    def rebase_column(self, name: str, column: pa.Array) -> pa.Array:
        """Return `column` with its dates and instants rebased. Errors call it `name`."""
        if not is_calendar_dependent(column.type):
            return column
        if column.type.num_fields:
            self._check_nested_values(name, column)
            return column
        is_date = pa.types.is_date32(column.type)
        units_per_day = 1 if is_date else _UNITS_PER_DAY[column.type.unit]
        numbers = column.view(pa.int32() if is_date else pa.int64())
        first_day = (pc.min(numbers).as_py() or 0) // units_per_day
        if first_day >= _FIRST_DAY_WITH_EQUAL_OFFSETS:
            return column
        if not is_date and self.time_zone not in _UTC_NAMES:
            raise DataError(
                f"Column {name!r} has a timestamp before 1900 in Spark's legacy calendar, whose "
                f"value depends on the writer's time zone ({self.time_zone or 'unknown'}). "
                f"{_REMEDY}"
            )
        days = numbers.fill_null(0).to_numpy().astype(np.int64) // units_per_day
        corrections = (_rebase_days(days) - days) * units_per_day
        return pc.add(numbers, pa.array(corrections, numbers.type)).view(column.type)

    def _check_nested_values(self, name: str, column: pa.Array) -> None:
        children = column.flatten() if pa.types.is_struct(column.type) else [column.values]
        if any(not self.rebase_column(name, child).equals(child) for child in children):
            raise DataError(
                f"Column {name!r} has a nested date before 1582-10-15 in Spark's legacy calendar. "
                f"{_REMEDY}"
            )


def is_calendar_dependent(data_type: pa.DataType) -> bool:
    """Return whether Spark rebases values of `data_type`. It does not rebase local timestamps."""
    if data_type.num_fields:
        child_types = (data_type.field(index).type for index in range(data_type.num_fields))
        return any(map(is_calendar_dependent, child_types))
    return pa.types.is_date32(data_type) or (
        pa.types.is_timestamp(data_type) and data_type.tz is not None
    )


def _rebase_days(days: np.ndarray) -> np.ndarray:
    # Years that start in March end with their leap day, and five months always have 153 days.
    elapsed_days = days - _JULIAN_MARCH_1_OF_YEAR_0
    years = (4 * elapsed_days + 3) // 1461
    day_of_year = elapsed_days - 1461 * years // 4
    month_of_year = (5 * day_of_year + 2) // 153
    day_of_month = day_of_year - (153 * month_of_year + 2) // 5
    months = ((years - 1970) * 12 + month_of_year + 2).astype("datetime64[M]")
    # A February 29 that only the Julian calendar has becomes March 1, as in Spark.
    gregorian_days = months.astype("datetime64[D]").astype(np.int64) + day_of_month
    return np.where(days < _FIRST_GREGORIAN_DAY, gregorian_days, days)
