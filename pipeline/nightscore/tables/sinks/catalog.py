"""Scores as a table in Spark's catalog, such as an Iceberg table. One commit replaces a day.

Tasks write files to a staging directory, and Spark copies them into the table. Each day's manifest
is a table property, which cannot be part of that commit. It is unset before the commit and set
after it, so a crash leaves a complete day with no manifest, never one with another run's manifest.
"""

import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from nightscore.errors import DataError, SettingsError
from nightscore.execution.spark.errors import translate_spark_errors
from nightscore.execution.spark.session import quote_identifier
from nightscore.tables.files import translate_write_errors
from nightscore.tables.manifest import Manifest, add_format_version, parse_manifest
from nightscore.tables.sinks.base import (
    DATE_COLUMN,
    TABLE_KEY,
    TABLE_VERSION,
    OutputFile,
    Precondition,
    Sink,
    WriteTransaction,
    check_no_date_column,
    is_scores_table,
)
from nightscore.tables.sinks.staging import StagingArea
from nightscore.tables.spark_source import SparkSource, open_catalog_table

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_DAY_PROPERTY_PREFIX = "nightscore.day."


@dataclass(frozen=True)
class CatalogSink(Sink):
    """Writes to `table`, which is created with the data source `provider` if it does not exist."""

    table: str
    provider: str
    staging_directory: Path
    get_spark: Callable[[], SparkSession]

    def get_location(self, day: date | None) -> str:
        return f"the table {self.table}, {DATE_COLUMN}={day}"

    def list_days(self) -> list[date]:
        return sorted(
            date.fromisoformat(key.removeprefix(_DAY_PROPERTY_PREFIX))
            for key in self._read_properties() or {}
            if key.startswith(_DAY_PROPERTY_PREFIX)
        )

    def read_manifests(self, days: Sequence[date]) -> dict[date, Manifest]:
        properties = self._read_properties() or {}
        return {
            day: _decode_manifest(text, self.table)
            for day in days
            if (text := properties.get(_get_day_property(day)))
        }

    def open_day(self, day: date) -> SparkSource:
        return open_catalog_table(self.table, DATE_COLUMN, day)

    def validate_output(self, input_location: str, day: date | None = None) -> None:
        self._check_own_table()

    @contextmanager
    def begin_write(
        self, day: date | None, schema: pa.Schema, *, precondition: Precondition | None = None
    ) -> Iterator[WriteTransaction]:
        assert day is not None
        check_no_date_column(schema.names)
        if precondition:
            precondition(self.read_manifest(day))
        with (
            translate_write_errors(self.staging_directory),
            self._staging_area.create_run_directory() as run_directory,
        ):

            def publish(files: Sequence[OutputFile], manifest: Manifest) -> Manifest:
                manifest = add_format_version(manifest, [])
                with translate_spark_errors():
                    self._publish_day(
                        day, [run_directory / file.name for file in files], manifest, precondition
                    )
                return manifest

            yield WriteTransaction(str(run_directory), "{}.parquet", schema, publish)

    def delete_day(self, day: date) -> None:
        with translate_spark_errors():
            self._replace_day(day, self._load_table().limit(0))

    def list_orphans(self) -> list[str]:
        return self._staging_area.list_orphans()

    def delete_orphans(self) -> None:
        self._staging_area.delete_orphans()

    @property
    def _quoted_name(self) -> str:
        return quote_identifier(*self.table.split("."))

    @property
    def _staging_area(self) -> StagingArea:
        return StagingArea(self.staging_directory / f".{self.table}.staging")

    def _check_own_table(self) -> None:
        properties = self._read_properties()
        if properties is not None and not is_scores_table(properties, self.table):
            raise SettingsError(
                f"nightscore did not create the table {self.table}. Set output.table to a new name."
            )

    def _publish_day(
        self, day: date, paths: list[Path], manifest: Manifest, precondition: Precondition | None
    ) -> None:
        from pyspark.sql.functions import lit

        rows = self.get_spark().read.parquet(*(f"file:{path}" for path in paths))
        rows = rows.withColumn(DATE_COLUMN, lit(day))
        with self._staging_area.get_lock():
            self._check_own_table()
            if precondition:
                precondition(self.read_manifest(day))
            self._replace_day(day, self._align_columns(rows))
            self._write_manifest(day, manifest)

    def _align_columns(self, rows: DataFrame) -> DataFrame:
        """Add the new columns of `rows` to the table, and return `rows` with all its columns."""
        from pyspark.sql.functions import col

        if self._read_properties() is None:
            writer = rows.limit(0).writeTo(self._quoted_name).using(self.provider)
            writer.partitionedBy(col(DATE_COLUMN)).tableProperty(TABLE_KEY, TABLE_VERSION).create()
        table_types = {
            field.name.lower(): field.dataType.simpleString() for field in self._load_table().schema
        }
        for field in rows.schema:
            type_name = field.dataType.simpleString()
            table_type_name = table_types.get(field.name.lower())
            if table_type_name is None:
                self._alter_table(f"ADD COLUMNS ({quote_identifier(field.name)} {type_name})")
            elif table_type_name != type_name:
                raise SettingsError(
                    f"{self.table} stores {field.name!r} as {table_type_name}, but this run would "
                    f"write {type_name}. Give the model or the table a new name."
                )
        return self._load_table().limit(0).unionByName(rows, allowMissingColumns=True)

    def _replace_day(self, day: date, rows: DataFrame) -> None:
        from pyspark.sql.functions import col, lit

        snapshot_id = self._read_snapshot_id()
        previous_manifest = self.read_manifest(day)
        self._alter_table(f"UNSET TBLPROPERTIES IF EXISTS ('{_get_day_property(day)}')")
        try:
            rows.writeTo(self._quoted_name).overwrite(col(DATE_COLUMN) == lit(day))
        except Exception:
            with suppress(Exception):  # the first error is the one to report
                if previous_manifest and snapshot_id and self._read_snapshot_id() == snapshot_id:
                    self._write_manifest(day, previous_manifest)
            raise

    def _read_snapshot_id(self) -> str | None:
        """Return an ID that changes with every commit of rows, if the table's format has one."""
        return (self._read_properties() or {}).get("current-snapshot-id")

    def _write_manifest(self, day: date, manifest: Manifest) -> None:
        value = _encode_manifest(manifest)
        self._alter_table(f"SET TBLPROPERTIES ('{_get_day_property(day)}' = '{value}')")

    def _alter_table(self, clause: str) -> None:
        self.get_spark().sql(f"ALTER TABLE {self._quoted_name} {clause}")

    def _load_table(self) -> DataFrame:
        return self.get_spark().table(self._quoted_name)

    def _read_properties(self) -> dict[str, str] | None:
        """Return the table's current properties, or None if the table does not exist."""
        spark = self.get_spark()
        with translate_spark_errors():
            if not spark.catalog.tableExists(self._quoted_name):
                return None
            spark.catalog.refreshTable(self._quoted_name)
            rows = spark.sql(f"SHOW TBLPROPERTIES {self._quoted_name}").collect()
        return {row.key: row.value for row in rows}


def _get_day_property(day: date) -> str:
    return f"{_DAY_PROPERTY_PREFIX}{day}"


def _encode_manifest(manifest: Manifest) -> str:
    """Compress `manifest`, because every reader loads all manifests with the table's metadata.

    The result is hexadecimal, because Spark redacts a value that contains "url" or "token", which
    Base64 can by chance.
    """
    return zlib.compress(json.dumps(manifest).encode()).hex()


def _decode_manifest(text: str, table: str) -> Manifest:
    try:
        return parse_manifest(zlib.decompress(bytes.fromhex(text)), table)
    except (ValueError, zlib.error) as error:
        raise DataError(
            f"A property {_DAY_PROPERTY_PREFIX}* of {table} has the value {text[:24]!r}. Narrow "
            "spark.redaction.regex if it hides the value. If the value was edited, unset it and "
            "score that day again."
        ) from error
