"""Lists the files of Spark's `FileSourceScanExec`: Parquet directories, Hive and Delta tables."""

import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from nightscore.tables.delta import parse_add_action
from nightscore.tables.files import DataFile
from nightscore.tables.formats.parquet_columns import FIELD_ID_KEY, FILE_COLUMN_KEY
from nightscore.tables.plans.base import Storage, UnsupportedPlanError, get_class_name, iter_scala
from nightscore.tables.snapshots import SnapshotFile, open_snapshot
from nightscore.tables.source import Source

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# These options affect only the listing, the schema or writes. Spark has already applied them.
_SUPPORTED_OPTIONS = {
    "basepath",
    "compression",
    "mergeschema",
    "modifiedafter",
    "modifiedbefore",
    "parquet.compression",
    "partitionoverwritemode",
    "path",
    "pathglobfilter",
    "paths",
    "recursivefilelookup",
    "serialization.format",
    "timestampasof",
    "versionasof",
}
_REQUIRED_SETTINGS = {
    "spark.sql.caseSensitive": "false",
    "spark.sql.files.ignoreCorruptFiles": "false",
    "spark.sql.files.ignoreMissingFiles": "false",
    "spark.sql.legacy.parquet.nanosAsLong": "false",
    "spark.sql.parquet.datetimeRebaseModeInRead": "corrected",
}
_UNSUPPORTED_FIELD_METADATA = {"EXISTS_DEFAULT", "parquet.field.id"}
_DELTA_INDEXES = ("PreparedDeltaFileIndex", "TahoeLogFileIndex")


def open_file_scan(
    spark: SparkSession, name: str, scan: Any, schema: pa.Schema, scan_names: Mapping[str, str]
) -> Source:
    """Return the files that `scan` would read in `spark`, as a table called `name`.

    `schema` has the requested columns, and `scan_names` the name of each in the scan's output.
    """
    relation = scan.relation()
    format_name = get_class_name(relation.fileFormat())
    if format_name not in ("ParquetFileFormat", "DeltaParquetFileFormat"):
        raise UnsupportedPlanError(f"its files need Spark's {format_name}")
    _check_settings(spark, relation)
    partition_names = list(relation.partitionSchema().fieldNames())
    partition_indices = {
        column: partition_names.index(scan_name)
        for column, scan_name in scan_names.items()
        if scan_name in partition_names
    }
    if len(partition_indices) == len(schema):
        raise UnsupportedPlanError("it reads only partition columns")
    storage = Storage()
    if format_name == "ParquetFileFormat":
        stored_fields = _read_parquet_fields(relation)
        partitions = _iter_parquet_partitions(scan, storage)
    else:
        stored_fields = _read_delta_fields(relation)
        partitions = _iter_delta_partitions(scan, storage)
    fields = [
        field
        if field.name in partition_indices
        else _identify_field(field, stored_fields.get(scan_names[field.name]))
        for field in schema
    ]
    partition_types = [field.dataType() for field in relation.partitionSchema().fields()]
    files = []
    for row, partition_files in partitions:
        values = {
            column: _to_python(row.get(index, partition_types[index]), schema.field(column).type)
            for column, index in partition_indices.items()
        }
        files += [file._replace(partition_values=values) for file in partition_files]
    return open_snapshot(name, storage.filesystem, files, pa.schema(fields), partition_indices)


def _check_settings(spark: SparkSession, relation: Any) -> None:
    for option in iter_scala(relation.options().keys()):
        if option.lower() not in _SUPPORTED_OPTIONS:
            raise UnsupportedPlanError(f"it is read with the option {option}")
    for key, required_value in _REQUIRED_SETTINGS.items():
        if (value := str(spark.conf.get(key))).lower() != required_value:
            raise UnsupportedPlanError(f"{key} is {value}")


def _identify_field(field: pa.Field, metadata: Mapping[bytes, str] | None) -> pa.Field:
    if metadata is None:
        raise UnsupportedPlanError(f"{field.name!r} is computed, or has a default value or an ID")
    if pa.types.is_timestamp(field.type) and field.type.tz:
        # Only Spark rebases the legacy calendar's timestamps in a time zone other than UTC.
        raise UnsupportedPlanError(f"{field.name!r} is a timestamp with a time zone")
    return field.with_metadata(metadata)


def _read_parquet_fields(relation: Any) -> dict[str, dict[bytes, str]]:
    """Return the metadata that identifies each stored column, by the column's name."""
    return {
        field["name"]: {FILE_COLUMN_KEY: field["name"]}
        for field in json.loads(relation.dataSchema().json())["fields"]
        if not field["metadata"].keys() & _UNSUPPORTED_FIELD_METADATA
    }


def _read_delta_fields(relation: Any) -> dict[str, dict[bytes, str]]:
    """Like `_read_parquet_fields`, and with Delta's column mapping."""
    table_metadata = relation.fileFormat().metadata()
    mode = table_metadata.columnMappingMode().name()
    stored_fields = {}
    for field in json.loads(table_metadata.schemaString())["fields"]:
        if mode == "id":
            metadata = {FIELD_ID_KEY: str(field["metadata"]["delta.columnMapping.id"])}
        elif mode == "name":
            metadata = {FILE_COLUMN_KEY: field["metadata"]["delta.columnMapping.physicalName"]}
        else:
            metadata = {FILE_COLUMN_KEY: field["name"]}
        stored_fields[field["name"]] = metadata
    return stored_fields


def _iter_parquet_partitions(
    scan: Any, storage: Storage
) -> Iterator[tuple[Any, list[SnapshotFile]]]:
    index = scan.relation().location()
    for partition in iter_scala(index.listFiles(scan.partitionFilters(), scan.dataFilters())):
        files = [
            DataFile(
                storage.get_path(status.getPath().toString()),
                status.getLen(),
                status.getModificationTime() * 1_000_000,
            )
            for status in iter_scala(partition.files())
        ]
        yield partition.values(), [SnapshotFile(file, {}) for file in files]


def _iter_delta_partitions(scan: Any, storage: Storage) -> Iterator[tuple[Any, list[SnapshotFile]]]:
    relation = scan.relation()
    index = relation.location()
    if get_class_name(index) not in _DELTA_INDEXES or relation.fileFormat().isCDCRead():
        raise UnsupportedPlanError("it is not a snapshot of the Delta table")
    root = storage.get_path(index.path().toString())
    partitions = index.listPartitionsAsAddFiles(scan.partitionFilters(), scan.dataFilters())._1()
    for partition in iter_scala(partitions):
        files = []
        for add_file in iter_scala(partition._2()):
            file = parse_add_action(json.loads(add_file.json())["add"], root)
            if file is None:
                raise UnsupportedPlanError("it is a shallow clone")
            files.append(file)
        yield partition._1(), files


def _to_python(value: Any, data_type: pa.DataType) -> Any:
    """Convert a `value` of Spark's internal row to one that Arrow can cast to `data_type`."""
    if value is None or isinstance(value, bytes | float | int):
        return pa.scalar(value, data_type).as_py()  # a date is a number of days
    return value.toString()  # a string or a decimal
