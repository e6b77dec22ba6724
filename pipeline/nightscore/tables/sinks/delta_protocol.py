"""What the Delta protocol requires of a writer, and which tables and types ours supports.

Tasks write plain Parquet files, and the commit only adds and removes files. A table feature that
constrains or transforms the rows therefore cannot be honored, and the table is rejected.
"""

import json
from collections.abc import Iterator

import pyarrow as pa
from deltalake import DeltaTable, Schema, TableFeatures

from nightscore.errors import DataError, SettingsError
from nightscore.tables.sinks.base import DATE_COLUMN, merge_schemas

# The features that each writer version below 7 adds. Version 7 lists its features by name.
_LEGACY_FEATURES = {
    2: {"appendOnly": TableFeatures.AppendOnly, "invariants": TableFeatures.Invariants},
    3: {"checkConstraints": TableFeatures.CheckConstraints},
    4: {
        "changeDataFeed": TableFeatures.ChangeDataFeed,
        "generatedColumns": TableFeatures.GeneratedColumns,
    },
    5: {"columnMapping": TableFeatures.ColumnMapping},
    6: {"identityColumns": TableFeatures.IdentityColumns},
}
_NAMED_FEATURES_VERSION = 7
_SUPPORTED_FEATURES = {
    # Supported while the table does not use them, which `_iter_obstacles` checks.
    "appendOnly",
    "checkConstraints",
    "columnMapping",
    "generatedColumns",
    "invariants",
    # These ask nothing of a commit that adds and removes files, or deltalake implements them.
    "changeDataFeed",
    "deletionVectors",
    "domainMetadata",
    "inCommitTimestamp",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
}
_COLUMN_RULES = {
    "delta.invariants": "an invariant",
    "delta.generationExpression": "a generation expression",
    "__CHAR_VARCHAR_TYPE_STRING": "a length limit",
}
_MAX_DECIMAL_PRECISION = 38
_NATIVE_TYPE_NAMES = "bool int8 int16 int32 int64 float double date32 string binary"
_DELTA_TYPES = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    pa.large_string(): pa.string(),
    pa.large_binary(): pa.binary(),
} | {data_type: data_type for data_type in map(pa.type_for_alias, _NATIVE_TYPE_NAMES.split())}


def check_writable(table: DeltaTable, name: str, *, removes_rows: bool) -> None:
    """Raise unless a commit of ours is valid for `table`, which errors call `name`.

    `removes_rows` is whether the commit replaces or deletes a day that has rows.
    """
    if obstacle := next(_iter_obstacles(table, removes_rows), None):
        raise SettingsError(
            f"nightscore cannot write {name}, because the table {obstacle}. Undo that change to "
            "the table, or choose another output."
        )


def _iter_obstacles(table: DeltaTable, removes_rows: bool) -> Iterator[str]:
    protocol = table.protocol()
    if protocol.min_writer_version > _NAMED_FEATURES_VERSION:
        yield f"requires Delta writer version {protocol.min_writer_version}"
    metadata = table.metadata()
    properties = metadata.configuration
    if properties.get("delta.columnMapping.mode", "none").lower() != "none":
        yield "uses column mapping (delta.columnMapping.mode)"
    features = {*(protocol.writer_features or ()), *_get_legacy_features(table)}
    for feature in sorted(features - _SUPPORTED_FEATURES):
        yield f"requires the writer feature {feature}"
    if metadata.partition_columns != [DATE_COLUMN]:
        yield f"is partitioned by {metadata.partition_columns}, not by {DATE_COLUMN!r} alone"
    if removes_rows and properties.get("delta.appendOnly", "").lower() == "true":
        yield "is append-only (delta.appendOnly) and already has that day"
    for key in properties:
        if key.lower().startswith("delta.constraints."):
            yield f"has a CHECK constraint ({key}), which nightscore cannot enforce"
    for field in table.schema().fields:
        if not field.nullable and field.name != DATE_COLUMN:
            yield f"declares {field.name!r} NOT NULL, which nightscore cannot enforce"
        for key, rule in _COLUMN_RULES.items():
            if key in field.metadata:
                yield f"has {rule} for {field.name!r}, which nightscore cannot enforce"


def _get_legacy_features(table: DeltaTable) -> dict[str, TableFeatures]:
    """Return the features that the table's writer version implies without listing them."""
    writer_version = table.protocol().min_writer_version
    return {
        name: feature
        for version, features in _LEGACY_FEATURES.items()
        if version <= writer_version < _NAMED_FEATURES_VERSION
        for name, feature in features.items()
    }


def add_required_features(table: DeltaTable, schema: Schema) -> bool:
    """Commit any protocol upgrade that `table` needs for `schema`. Returns whether it did."""
    is_required = any(map(_has_local_timestamp, pa.schema(schema.to_arrow()).types))
    if not is_required or "timestampNtz" in (table.protocol().writer_features or ()):
        return False
    # deltalake drops the features that the old version implied, unless they are named too.
    features = [*_get_legacy_features(table).values(), TableFeatures.TimestampWithoutTimezone]
    table.alter.add_feature(features, allow_protocol_versions_increase=True)
    return True


def _has_local_timestamp(data_type: pa.DataType) -> bool:
    if pa.types.is_timestamp(data_type):
        return data_type.tz is None
    child_types = (data_type.field(index).type for index in range(data_type.num_fields))
    return any(map(_has_local_timestamp, child_types))


def extend_table_schema(table: DeltaTable, schema: pa.Schema, name: str) -> Schema:
    """Return the schema of `table` with the new columns of `schema`. Errors call it `name`."""
    table_schema = table.schema()
    merged_schema = merge_schemas(pa.schema(table_schema.to_arrow()), schema, name)
    new_fields = list(merged_schema)[len(table_schema.fields) :]
    # A round trip through Arrow would turn the existing fields' metadata values into strings.
    document = json.loads(table_schema.to_json())
    document["fields"] += json.loads(Schema.from_arrow(pa.schema(new_fields)).to_json())["fields"]
    return Schema.from_json(json.dumps(document))


def to_delta_schema(schema: pa.Schema) -> pa.Schema:
    """Return the types in which a Delta table stores the columns of `schema` without loss."""
    return pa.schema((field.name, _to_delta_type(field.name, field.type)) for field in schema)


def _to_delta_type(name: str, data_type: pa.DataType) -> pa.DataType:
    types = pa.types
    if data_type in _DELTA_TYPES:
        return _DELTA_TYPES[data_type]
    if types.is_timestamp(data_type):
        return pa.timestamp("us", data_type.tz and "UTC")
    if types.is_decimal(data_type) and data_type.precision <= _MAX_DECIMAL_PRECISION:
        return pa.decimal128(data_type.precision, data_type.scale)
    if types.is_fixed_size_binary(data_type):
        return pa.binary()
    if types.is_dictionary(data_type):
        return _to_delta_type(name, data_type.value_type)
    if types.is_map(data_type):
        key_type = _to_delta_type(name, data_type.key_type)
        return pa.map_(key_type, _to_delta_type(name, data_type.item_type))
    if types.is_struct(data_type):
        return pa.struct((field.name, _to_delta_type(name, field.type)) for field in data_type)
    if (
        types.is_list(data_type)
        or types.is_large_list(data_type)
        or types.is_fixed_size_list(data_type)
    ):
        return pa.list_(pa.field("element", _to_delta_type(name, data_type.value_type)))
    raise DataError(
        f"Column {name!r} has the type {data_type}, which a Delta table cannot store. Cast it to "
        "a string or a number in the input, or remove it from `passthrough`."
    )
