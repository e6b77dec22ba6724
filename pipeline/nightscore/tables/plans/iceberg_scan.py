"""Lists the files and deletes of Spark's `BatchScanExec` on an Iceberg table."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from nightscore.tables.files import DataFile
from nightscore.tables.formats.deletes import DeletionVector, PositionDeleteFile, RowDeletes
from nightscore.tables.formats.parquet_columns import FIELD_ID_KEY
from nightscore.tables.plans.base import Storage, UnsupportedPlanError, get_class_name, iter_scala
from nightscore.tables.snapshots import SnapshotFile, open_snapshot
from nightscore.tables.source import Source

_SCAN_CLASS = "org.apache.iceberg.spark.source.SparkBatchQueryScan"
# Any other class reads a metadata table, such as `files`.
_TASK_CLASSES = ("BaseFileScanTask", "SplitScanTask")
_MIN_METADATA_FIELD_ID = 2_147_483_447
# Spark converts these types while it reads.
_CONVERTED_TYPES = ("uuid", "time", "timestamp_ns", "timestamptz_ns", "geometry", "geography")


def open_iceberg_scan(
    spark: Any, name: str, scan: Any, schema: pa.Schema, scan_names: Mapping[str, str]
) -> Source:
    """Return the files that `scan` would read in `spark`, as a table called `name`.

    `schema` has the requested columns, and `scan_names` the name of each in the scan's output.
    """
    if scan.scan().getClass().getName() != _SCAN_CLASS:
        raise UnsupportedPlanError(f"its connector's {get_class_name(scan.scan())} reads them")
    partitions = list(iter_scala(scan.inputPartitions()))
    if not partitions:
        raise UnsupportedPlanError("it has no files")
    table = partitions[0].table()
    if table.properties().containsKey("schema.name-mapping.default"):
        raise UnsupportedPlanError("the Iceberg table has imported files without field IDs")
    projection = _to_document(spark, "SchemaParser", "Schema", partitions[0].projection())
    iceberg_fields = {field["name"]: field for field in projection["fields"]}
    identity_ids = {
        field["source-id"]
        for spec in table.specs().values()
        for field in _to_document(spark, "PartitionSpecParser", "PartitionSpec", spec)["fields"]
        if field["transform"] == "identity"
    }
    fields = [
        _identify_field(field, iceberg_fields[scan_names[field.name]], identity_ids)
        for field in schema
    ]
    storage = Storage()
    files = list(_iter_files(partitions, storage))
    return open_snapshot(name, storage.filesystem, files, pa.schema(fields))


def _to_document(spark: Any, parser_name: str, class_name: str, value: Any) -> Any:
    """Serialize `value` with Iceberg's parser, which py4j cannot find if `spark.jars` has it."""
    loader = value.getClass().getClassLoader()
    gateway = spark.sparkContext._gateway
    parameter_types = gateway.new_array(gateway.jvm.java.lang.Class, 1)
    parameter_types[0] = loader.loadClass(f"org.apache.iceberg.{class_name}")
    arguments = gateway.new_array(gateway.jvm.java.lang.Object, 1)
    arguments[0] = value
    method = loader.loadClass(f"org.apache.iceberg.{parser_name}").getMethod(
        "toJson", parameter_types
    )
    return json.loads(method.invoke(None, arguments))


def _identify_field(
    field: pa.Field, iceberg_field: Mapping[str, Any], identity_ids: set[int]
) -> pa.Field:
    field_id = iceberg_field["id"]
    if field_id >= _MIN_METADATA_FIELD_ID or "initial-default" in iceberg_field:
        raise UnsupportedPlanError(f"Iceberg computes {field.name!r} or its default value")
    if iceberg_field["type"].partition("(")[0] in _CONVERTED_TYPES:
        raise UnsupportedPlanError(f"{field.name!r} has the type {iceberg_field['type']}")
    # If a file lacks an identity partition column, its value is in the manifest and is not null.
    is_nullable = not iceberg_field["required"] and field_id not in identity_ids
    return field.with_nullable(is_nullable).with_metadata({FIELD_ID_KEY: str(field_id)})


def _iter_files(partitions: list[Any], storage: Storage) -> Iterator[SnapshotFile]:
    locations = set()
    for partition in partitions:
        for task in partition.taskGroup().tasks().toArray():
            if get_class_name(task) not in _TASK_CLASSES:
                raise UnsupportedPlanError("it is an Iceberg metadata table")
            file = task.file()
            location = file.location()
            if location in locations:  # Iceberg divides a large file into several tasks
                continue
            _check_format(file, "PARQUET")
            size = file.fileSizeInBytes()
            locations.add(location)
            deletes = [
                _to_deletes(delete_file, location, storage)
                for delete_file in task.deletes().toArray()
            ]
            yield SnapshotFile(DataFile(storage.get_path(location), size, 0), {}, deletes)


def _to_deletes(delete_file: Any, data_file_location: str, storage: Storage) -> RowDeletes:
    if delete_file.content().name() != "POSITION_DELETES":
        raise UnsupportedPlanError("the Iceberg table has equality deletes")
    path = storage.get_path(delete_file.location())
    if delete_file.format().name() == "PUFFIN":
        return DeletionVector(delete_file.recordCount(), path, delete_file.contentOffset())
    _check_format(delete_file, "PARQUET")
    return PositionDeleteFile(path, data_file_location)


def _check_format(file: Any, expected: str) -> None:
    if (actual := file.format().name()) != expected:
        raise UnsupportedPlanError(f"the Iceberg table has {actual} files")
