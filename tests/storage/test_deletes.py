"""Deletion vectors, written by the Java Roaring library and checked against deltalake's reader."""

import base64
import json
import struct
import uuid
import zlib
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, TableFeatures, WriterProperties, write_deltalake
from pyarrow import fs

from nightscore.errors import DataError
from nightscore.tables.formats.deletes import ParquetWithDeletesFormat, PositionDeleteFile
from nightscore.tables.formats.roaring import decode_bitmap
from nightscore.tables.readers import open_source
from nightscore.tables.source import FileSplit

ROW_COUNT = 200_000


@pytest.fixture
def serialize_ranges(spark):
    """A function that returns the portable bitmap of (start, stop) ranges."""
    jvm = spark._jvm

    def serialize(ranges, has_runs=True):
        bitmap = jvm.org.roaringbitmap.longlong.Roaring64NavigableMap()
        for start, stop in ranges:
            bitmap.addRange(int(start), int(stop))
        if has_runs:
            bitmap.runOptimize()
        stream = jvm.java.io.ByteArrayOutputStream()
        bitmap.serializePortable(jvm.java.io.DataOutputStream(stream))
        return bytes(stream.toByteArray())

    return serialize


def expand_ranges(ranges):
    return np.unique(np.concatenate([np.arange(start, stop) for start, stop in ranges]))


@pytest.mark.parametrize("seed", range(8))
def test_decode_bitmap_matches_java_library(serialize_ranges, seed):
    rng = np.random.default_rng(seed)
    starts = rng.integers(rng.choice([2**16, 2**18, 2**34]), size=rng.integers(1, 60))
    lengths = rng.choice([1, 2, 100, 4096, 70_000][: 1 + seed % 5], len(starts))
    ranges = list(zip(starts, starts + lengths, strict=True))
    data = serialize_ranges(ranges, has_runs=seed % 2)
    np.testing.assert_array_equal(decode_bitmap(data), expand_ranges(ranges))
    with pytest.raises(ValueError, match="buffer"):
        decode_bitmap(data[:-1])


@pytest.mark.parametrize("cardinality", [4096, 4097])
def test_decode_bitmap_at_boundary_of_array_and_bitset(cardinality):
    members = np.arange(cardinality) * 3
    bits = np.zeros(1 << 16, bool)
    bits[members] = True
    container = (
        members.astype("<u2") if cardinality <= 4096 else np.packbits(bits, bitorder="little")
    )
    header = struct.pack("<QIIIHHI", 1, 0, 12346, 1, 0, cardinality - 1, 16)
    np.testing.assert_array_equal(decode_bitmap(header + container.tobytes()), members)


@pytest.mark.parametrize("deleted_count", [1, 30, 5000])
def test_position_deletes_apply_to_every_column_type(tmp_path, deleted_count):
    rng = np.random.default_rng(deleted_count)
    values = {
        "number": [1.5, 2.5],
        "flag": [True, False],
        "text": ["a", "é"],
        "category": ["a", "b"],
        "price": [Decimal("1.5"), Decimal("2.5")],
        "vector": [{"values": [1.0]}, {"values": []}],
        "untyped": [None, None],
    }
    rows = pa.table(
        {
            name: pa.array([*pair, None]).take(rng.integers(3, size=10_000))
            for name, pair in values.items()
        }
    )
    positions = rng.choice(len(rows), deleted_count, replace=False)
    deletes = pa.table({"file_path": ["other"] + ["rows"] * deleted_count, "pos": [7, *positions]})
    pq.write_table(rows, tmp_path / "rows")
    pq.write_table(deletes, tmp_path / "deletes")
    path = str(tmp_path / "rows")
    deletes_by_path = {path: [PositionDeleteFile(str(tmp_path / "deletes"), "rows")]}
    file_format = ParquetWithDeletesFormat(deletes_by_path=deletes_by_path).with_dictionary_columns(
        ["category"]
    )
    batches = file_format.iter_batches(fs.LocalFileSystem(), FileSplit(path, 0), list(values), 3001)
    expected = rows.take(np.delete(np.arange(len(rows)), positions))
    assert pa.Table.from_batches(batches).to_pylist() == expected.to_pylist()


def create_table(directory):
    rows = pa.table({"id": np.arange(ROW_COUNT), "region": ["eu"] * ROW_COUNT})
    properties = WriterProperties(max_row_group_size=30_000)
    write_deltalake(directory, rows, partition_by="region", writer_properties=properties)
    DeltaTable(directory).alter.add_feature(
        TableFeatures.DeletionVectors, allow_protocol_versions_increase=True
    )


def commit_deletion_vector(directory, bitmap, cardinality, storage_type):
    data = struct.pack("<I", 1681511377) + bitmap
    descriptor = {"storageType": storage_type, "sizeInBytes": len(data), "cardinality": cardinality}
    if storage_type == "i":
        descriptor["pathOrInlineDv"] = base64.z85encode(data + bytes(-len(data) % 4)).decode()
    else:
        file_id = uuid.UUID(int=7)
        descriptor |= {
            "pathOrInlineDv": f"ab{base64.z85encode(file_id.bytes).decode()}",
            "offset": 1,
        }
        (directory / "ab").mkdir()
        (directory / f"ab/deletion_vector_{file_id}.bin").write_bytes(
            struct.pack(">BI", 1, len(data)) + data + struct.pack(">I", zlib.crc32(data))
        )
    lines = (directory / f"_delta_log/{0:020}.json").read_text().splitlines()
    [add] = [action["add"] for action in map(json.loads, lines) if "add" in action]
    actions = [
        {"remove": {"path": add["path"], "dataChange": True, "deletionTimestamp": 0}},
        {"add": add | {"deletionVector": descriptor}},
    ]
    (directory / f"_delta_log/{2:020}.json").write_text("\n".join(map(json.dumps, actions)))


@pytest.mark.parametrize("storage_type", ["u", "i"])
def test_deleted_rows_are_omitted_from_every_split(serialize_ranges, tmp_path, storage_type):
    create_table(tmp_path)
    original_fingerprint = open_source(str(tmp_path)).listing.describe()["fingerprint"]
    ranges = [(0, 1), (29_999, 60_001), (123_456, 123_457), (ROW_COUNT - 1, ROW_COUNT)]
    commit_deletion_vector(tmp_path, serialize_ranges(ranges), 30_005, storage_type)
    expected = np.sort(pa.table(DeltaTable(tmp_path).scan(["id"]))["id"])
    assert len(expected) == ROW_COUNT - 30_005
    source = open_source(str(tmp_path))
    for split_count in (1, 5):
        batches = [
            batch
            for split in source.iter_splits(source.listing.size // split_count)
            for batch in source.reader.iter_batches(split, ["region", "id"], 7000)
        ]
        np.testing.assert_array_equal(pa.Table.from_batches(batches)["id"], expected)
    assert len(source.read(["region"])) == len(expected)
    assert source.listing.describe()["fingerprint"] != original_fingerprint


@pytest.mark.parametrize(
    ("corrupt", "cardinality", "message"),
    [
        (lambda content: content[:-5] + b"\xff" + content[-4:], 3, "wrong checksum"),
        (lambda content: content[:3], 3, "corrupt"),
        (lambda content: content, 4, "3 rows instead of 4"),
    ],
)
def test_corrupt_deletion_vector_is_rejected(
    serialize_ranges, tmp_path, corrupt, cardinality, message
):
    create_table(tmp_path)
    commit_deletion_vector(tmp_path, serialize_ranges([(5, 8)]), cardinality, "u")
    [path] = tmp_path.glob("ab/*.bin")
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(DataError, match=message):
        open_source(str(tmp_path)).read(["id"])
