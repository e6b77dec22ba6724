"""Inputs that need Spark: catalog tables, queries, and files behind Hadoop connectors."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import TYPE_CHECKING

from nightscore.errors import redact_secrets
from nightscore.execution.spark.session import quote_identifier
from nightscore.tables.delta import DeltaSlice, DeltaSparkRequiredError, iter_table_candidates
from nightscore.tables.files import SparkRequiredError
from nightscore.tables.hadoop import has_matching_file, read_hadoop_parquet
from nightscore.tables.layout import DELTA_LOG
from nightscore.tables.source import ColumnTypes

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_DAY_MICROSECONDS = 86_400_000_000


@dataclass(frozen=True)
class SparkSource:
    """A table that `load` returns as a DataFrame."""

    name: str  # contains no credentials
    reason: str  # why it needs Spark
    load: Callable[[SparkSession], DataFrame]


def open_catalog_table(table: str, date_column: str | None, day: date) -> SparkSource:
    """Return the rows of the catalog `table` whose `date_column` is `day`, or all for None."""

    def load(spark: SparkSession) -> DataFrame:
        return spark.table(quote_identifier(*table.split(".")))

    rows = SparkSource(f"the table {table}", "The input is a catalog table.", load)
    if date_column is None:
        return rows
    return replace(filter_days(rows, date_column, [day]), name=f"{rows.name}, {date_column}={day}")


def filter_days(
    source: SparkSource, date_column: str, days: Sequence[date], timezone: str | None = None
) -> SparkSource:
    """Return the rows of `source` whose `date_column` is one of `days`.

    An instant has its day in `timezone`, by default the session's.
    """

    def load(spark: SparkSession) -> DataFrame:
        from pyspark.sql.functions import col, from_utc_timestamp, lit, unix_micros

        rows = source.load(spark)
        column = col(quote_identifier(date_column))
        type_name = rows.select(column).schema[0].dataType.simpleString()
        if type_name == "timestamp" and timezone:
            local_microseconds = unix_micros(from_utc_timestamp(column, timezone))
            day_numbers = (local_microseconds / lit(_DAY_MICROSECONDS)).cast("long")
            return rows.where(day_numbers.isin([(day - date(1970, 1, 1)).days for day in days]))
        if type_name.startswith("timestamp"):
            return rows.where(column.cast("date").isin(list(days)))
        # Literals of the column's own type let the catalog skip the files of other days.
        values: list[date | str | int] = [int(f"{day:%Y%m%d}") for day in days]
        if type_name == "date":
            values = list(days)
        elif type_name == "string":
            values = [*map(str, days), *map(str, values)]
        return rows.where(column.isin(values))

    return replace(source, load=load)


def open_query(sql: str, day: date) -> SparkSource:
    """Return the result of `sql`, with `day` bound to the parameter `:date`."""
    # The query can contain credentials, so only its digest is shown.
    name = f"the query {hashlib.sha256(sql.encode()).hexdigest()[:8]} for {day}"
    return SparkSource(
        name, "The input is a query.", lambda spark: spark.sql(sql, args={"date": day})
    )


def open_with_spark(
    location: str, error: SparkRequiredError, column_types: ColumnTypes
) -> SparkSource:
    """Return the Delta or Parquet table at `location`, for which Arrow raised `error`.

    `column_types` gives the types of partition columns.
    """

    def load(spark: SparkSession) -> DataFrame:
        if isinstance(error, DeltaSparkRequiredError):
            return _read_delta(spark, error.delta_slice)
        for candidate in iter_table_candidates(location):
            if has_matching_file(spark, f"{candidate.table}/{DELTA_LOG}/*.json"):
                return _read_delta(spark, candidate)
        return read_hadoop_parquet(spark, location, column_types)

    return SparkSource(redact_secrets(location), str(error), load)


def _read_delta(spark: SparkSession, delta_slice: DeltaSlice) -> DataFrame:
    from pyspark.sql.functions import col, lit

    rows = spark.read.format("delta").load(delta_slice.table)
    for name, text in delta_slice.conditions.items():
        column = col(quote_identifier(name))
        data_type = rows.select(column).schema[0].dataType
        rows = rows.where(column.eqNullSafe(lit(text).cast(data_type)))
    return rows
