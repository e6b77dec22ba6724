"""Polars' decoder, small-file groups and dictionary columns, compared with Arrow's own reader."""

from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nightscore.errors import DataError
from nightscore.tables.formats import parquet, parquet_polars
from nightscore.tables.readers import open_source
from nightscore.tables.source import Reader
from nightscore.tables.splits import iter_split_batches

ROW_COUNT = 3000


@pytest.fixture(autouse=True)
def polars_batches(monkeypatch):
    """Use Polars for files of any size. Returns the list of its results, None for a failure."""
    for name in ("_IMPORT_COST", "_SCAN_COST", "_FOOTER_CHUNK_COST"):
        monkeypatch.setattr(parquet_polars, name, 0)
    monkeypatch.setattr(parquet, "_MIN_LARGE_GROUP_VALUES", 0)
    results = []
    read_batch = parquet_polars._read_batch

    def record_batch(read_frame):
        results.append(read_batch(read_frame))
        return results[-1]

    monkeypatch.setattr(parquet_polars, "_read_batch", record_batch)
    return results


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    integers = rng.integers(0, 100, ROW_COUNT)
    is_null = rng.random(ROW_COUNT) < 0.1
    return pa.table(
        {
            "nested": pa.array([{"a": int(value), "b": "x"} for value in integers]),
            "*": pa.array(rng.normal(size=ROW_COUNT), pa.float32(), mask=is_null),
            "^a.*$": rng.choice([np.inf, -0.0, 5e-324], ROW_COUNT),
            "text": pa.array(integers.astype(str), mask=is_null),
            "a.b": np.uint64(2**64 - 1) - integers.astype(np.uint64),
            "narrow": pa.array(-integers, pa.int8(), mask=is_null),
            "money": pa.array([Decimal(int(v) - 50) / 8 for v in integers], pa.decimal128(9, 3)),
            "wide": pa.array([Decimal(-(10**30) * int(v)) for v in integers], pa.decimal128(38, 2)),
            "empty": pa.nulls(ROW_COUNT, pa.float64()),
            "day": [date(2024, 1, 1)] * ROW_COUNT,
        }
    )


def read_splits(path, columns, max_split_bytes=2**40, dictionary_columns=()):
    source = open_source(str(path))
    file_format = source.format.with_dictionary_columns(dictionary_columns)
    reader = Reader(source.listing.filesystem, file_format)
    batches = list(iter_split_batches(reader, source.iter_splits(max_split_bytes), columns, 256))
    assert max(map(len, batches)) <= 256
    return pa.Table.from_batches(batches)


def set_footer_row_count(path, actual, stated):
    """Both counts must be below 64, so that each is one byte of Thrift's compact protocol."""
    data = path.read_bytes()
    assert data.count(bytes([0x16, 2 * actual, 0x19])) == 1
    path.write_bytes(data.replace(bytes([0x16, 2 * actual, 0x19]), bytes([0x16, 2 * stated, 0x19])))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"write_page_checksum": True, "data_page_size": 500, "write_batch_size": 100},
        {"write_page_checksum": True, "data_page_version": "2.0", "compression": "zstd"},
        {"store_decimal_as_integer": True, "use_dictionary": False, "store_schema": False},
    ],
)
@pytest.mark.parametrize("slice_bytes", [2**28, 40_000])
def test_polars_decodes_like_arrow(
    table, tmp_path, monkeypatch, polars_batches, options, slice_bytes
):
    monkeypatch.setattr(parquet_polars, "_MAX_SLICE_BYTES", slice_bytes)
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=1300, **options)
    for columns in (table.column_names[::-1], ["money", "*"]):
        assert read_splits(tmp_path, columns, 20_000).equals(table.select(columns))
    assert len(polars_batches) >= 6
    assert all(batch is not None for batch in polars_batches)
    assert max(batch[256:].nbytes for batch in polars_batches) < slice_bytes


def test_arrow_resumes_where_polars_fails(table, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_polars, "_MAX_SLICE_BYTES", 70_000)
    readers = iter([parquet_polars._read_batch, lambda _: None])
    monkeypatch.setattr(parquet_polars, "_read_batch", lambda read_frame: next(readers)(read_frame))
    pq.write_table(table, tmp_path / "a.parquet")
    assert read_splits(tmp_path, table.column_names).equals(table)
    assert next(readers, None) is None


@pytest.mark.parametrize("file_count", [1, 3])
def test_page_with_wrong_checksum_is_rejected(tmp_path, file_count):
    values = np.random.default_rng(0).random(1000)
    for index in range(file_count):
        path = tmp_path / f"{index}.parquet"
        pq.write_table(pa.table({"x": values}), path, write_page_checksum=True, compression="none")
    path.write_bytes(path.read_bytes().replace(values[500].tobytes(), bytes(8)))
    with pytest.raises(DataError, match=rf"{path.name}.*checksum"):
        read_splits(tmp_path, ["x"])


@pytest.mark.parametrize("file_count", [1, 3])
@pytest.mark.parametrize("stated_count", [0, 5, 15, 30])
def test_wrong_footer_total_loses_no_row(tmp_path, file_count, stated_count):
    for index in range(file_count):
        path = tmp_path / f"{index}.parquet"
        pq.write_table(pa.table({"x": range(20)}), path, row_group_size=10)
    set_footer_row_count(path, 20, stated_count)
    assert read_splits(tmp_path, ["x"])["x"].to_pylist() == list(range(20)) * file_count


def test_replaced_file_is_read_in_one_version(table, tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(table, path, row_group_size=1000)
    pq.write_table(table[::-1], tmp_path / "new", row_group_size=1000)
    batches = open_source(str(path)).iter_batches(["narrow", "text"])
    first_batch = next(batches)
    (tmp_path / "new").replace(path)
    assert pa.Table.from_batches([first_batch, *batches]).equals(table.select(["narrow", "text"]))


def test_small_files_are_decoded_together(table, tmp_path, polars_batches):
    for start in range(0, ROW_COUNT, 500):
        pq.write_table(table[start : start + 500], tmp_path / f"{start:04}.parquet")
    columns = ["text", "money", "*", "a.b"]
    assert read_splits(tmp_path, columns).equals(table.select(columns))
    assert list(map(len, polars_batches)) == [ROW_COUNT]
    pq.write_table(table.drop_columns("money"), tmp_path / "0500.parquet")
    with pytest.raises(DataError, match=r"0500\.parquet: Column 'money' is missing"):
        read_splits(tmp_path, columns)


@pytest.mark.parametrize("text_type", [pa.string(), pa.large_string()])
def test_only_requested_repetitive_text_stays_encoded(tmp_path, monkeypatch, text_type):
    monkeypatch.setattr(parquet, "_MIN_DICTIONARY_ROWS", 1)
    plans = pa.array(["pro", None, "", "é"] * 500, text_type)
    names = pa.array(map(str, range(2000)), text_type)
    expected = pa.table({"plan": plans, "name": names, "key": plans, "x": range(2000)})
    pq.write_table(expected, tmp_path / "a.parquet", row_group_size=700)
    actual = read_splits(tmp_path, expected.column_names, dictionary_columns=["plan", "name", "x"])
    assert list(map(pa.types.is_dictionary, actual.schema.types)) == [True, False, False, False]
    assert actual.cast(expected.schema).equals(expected)
