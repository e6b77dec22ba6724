"""A directory of Parquet files gives the rows that Spark reads, or an error with the cause."""

import json
import random
from datetime import UTC, date, datetime
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

from nightscore.errors import DataError, IncompleteInputError
from nightscore.tables.files import TableNotFoundError
from nightscore.tables.readers import open_input, open_source

DAY_DIRECTORY = "date=2024-03-10"
SPARK_SCHEMA_KEY = "org.apache.spark.sql.parquet.row.metadata"
MOUNT_IDS = count()


def write_table(path, metadata=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table(columns)
    with pq.ParquetWriter(path, table.schema, store_schema=False) as writer:
        writer.write_table(table, row_group_size=2)
        writer.add_key_value_metadata(metadata or {})


def write_text(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def read_with_arrow(directory, columns):
    return open_source(str(directory)).read(columns).to_pylist()


def read_with_hadoop(spark, root, directory, columns):
    mount = f"layout{next(MOUNT_IDS)}"
    spark.conf.set(f"fs.viewfs.mounttable.{mount}.link./root", root.as_uri())
    rows = open_input(f"viewfs://{mount}/root/{directory.relative_to(root)}", {}, None)
    return rows.load(spark).select(*columns).toArrow().to_pylist()


@pytest.fixture(params=["files", "dataframe"])
def read_ids(request, tmp_path):
    """A function that reads a directory's sorted `id` column on one of the routes."""
    spark = request.getfixturevalue("spark") if request.param == "dataframe" else None

    def read_directory(directory):
        if spark:
            rows = read_with_hadoop(spark, tmp_path, directory, ["id"])
        else:
            rows = read_with_arrow(directory, ["id"])
        return sorted(row["id"] for row in rows)

    return read_directory


@pytest.mark.parametrize(
    ("marker", "partition"),
    [
        (".hoodie/hoodie.properties", DAY_DIRECTORY),
        ("2024/03/10/.hoodie_partition_metadata", "2024/03/10"),
        ("metadata/00002-a.metadata.json", f"data/region=eu/{DAY_DIRECTORY}"),
        ("_spark_metadata/0", DAY_DIRECTORY),
        (f"{DAY_DIRECTORY}/delta_0000001_0000001_0000/000000_0", DAY_DIRECTORY),
    ],
)
def test_partition_of_table_with_log_is_rejected(tmp_path, read_ids, marker, partition):
    write_text(tmp_path / "table" / marker, "{}")
    write_table(tmp_path / "table" / partition / "a.parquet", id=[1])
    with pytest.raises(DataError, match="transaction log"):
        read_ids(tmp_path / "table" / partition)


def test_only_committed_databricks_files_are_read(tmp_path, read_ids):
    directory = tmp_path / "table/region=eu"
    transaction_ids = {"replaced": 1, "failed": 2, "live": 3, "speculative": 3, "vacuumed": 4}
    names = {
        role: f"part-0-tid-{number}-{role}.parquet" for role, number in transaction_ids.items()
    }
    for index, name in enumerate(names.values()):
        write_table(directory / name, id=[index])
    for number in (1, 2, 3):
        write_text(directory / f"_started_{number}")
    commits = {
        1: {"added": [names["replaced"]], "removed": []},
        3: {"added": [names["live"]], "removed": [names["replaced"]]},
    }
    for number, commit in commits.items():
        write_text(directory / f"_committed_{number}", json.dumps(commit))
    assert read_ids(directory.parent) == [2, 4]
    write_text(directory / "_committed_2", '{"added": [')
    with pytest.raises(IncompleteInputError, match="_committed_2"):
        read_ids(directory.parent)


@pytest.mark.parametrize(
    "paths", [("a", "backup/a"), ("a", "k=1/a"), ("k=1/a", "old/k=1/a"), ("k=1/a", "k=2/j=1/a")]
)
def test_files_at_different_levels_are_rejected(tmp_path, read_ids, paths):
    for path in paths:
        write_table(tmp_path / "table" / path, id=[1])
    with pytest.raises(DataError, match=f"different directory levels, such as {paths[0]} and"):
        read_ids(tmp_path / "table")


def test_plain_subdirectories_and_empty_files(tmp_path, read_ids):
    write_table(tmp_path / "table/01/a[1].parquet", id=[1])
    write_table(tmp_path / "table/02/03/a.parquet", id=[2])
    write_text(tmp_path / "table/01_$folder$")
    assert read_ids(tmp_path / "table") == [1, 2]


def test_directory_with_only_empty_files_is_corrupt_and_not_missing(tmp_path):
    write_text(tmp_path / "eu_$folder$")
    with pytest.raises(TableNotFoundError):
        open_source(str(tmp_path))
    write_text(tmp_path / "a.parquet")
    with pytest.raises(DataError, match=r"a\.parquet: the file is empty"):
        open_source(str(tmp_path))


def test_footer_row_count_of_zero_is_ignored(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"id": range(6)}), path)
    # In Thrift's compact encoding: `num_rows` as 6, followed by the list of one row group.
    content = path.read_bytes()
    assert content.count(b"\x16\x0c\x19\x1c") == 1
    path.write_bytes(content.replace(b"\x16\x0c\x19\x1c", b"\x16\x00\x19\x1c"))
    assert pq.read_metadata(path).num_rows == 0
    assert len(read_with_arrow(tmp_path, ["id"])) == 6


def test_delta_file_columns_match_by_any_case_and_take_declared_types(tmp_path):
    write_deltalake(tmp_path, pa.table({"amount": [5.0], "plan": ["é"]}))
    [path] = tmp_path.glob("*.parquet")
    write_table(path, AMOUNT=[5.0], Plan=["é".encode()])
    assert read_with_arrow(tmp_path, ["amount", "plan"]) == [{"amount": 5.0, "plan": "é"}]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (datetime(1899, 1, 1, tzinfo=UTC), "depends on the writer's time zone"),
        ([date(1500, 1, 1)], "nested date"),
    ],
    ids=["timestamp", "list"],
)
def test_legacy_value_that_cannot_be_rebased_is_rejected(tmp_path, value, message):
    metadata = {"org.apache.spark.version": "2.4.8", "org.apache.spark.timeZone": "Europe/Paris"}
    write_table(tmp_path / "a.parquet", metadata, id=[1], since=[value])
    assert read_with_arrow(tmp_path, ["id"]) == [{"id": 1}]
    with pytest.raises(DataError, match=message):
        read_with_arrow(tmp_path, ["since"])


FOOTERS = [
    {},
    {"org.apache.spark.version": "2.4.8"},
    {"org.apache.spark.version": "3.0.3"},
    {"org.apache.spark.version": "3.5.0"},
    {"org.apache.spark.version": "3.5.0", "org.apache.spark.legacyDateTime": ""},
    {"org.apache.spark.version": "4.0.0", "org.apache.spark.legacyINT96": ""},
]
COLUMN_TYPES = {"id": "long", "since": "date", "seen": "timestamp", "plan": "string"}
# The first day of year 1, leap days that only the Julian calendar has, and the calendar reform.
EDGE_DAYS = [-719_162, -682_946, -682_945, -171_596, -171_595, -141_428, -141_427, 0, 19_000]


def write_random_file(rng, path, ids):
    """Write a file whose text is unannotated binary, with a random calendar and column order."""
    days = [rng.choice([None, rng.choice(EDGE_DAYS), rng.randint(-719_000, 0)]) for _ in ids]
    instants = [day and day * 86_400_000_000 + rng.randrange(86_400_000_000) for day in days]
    columns = {
        "id": pa.array(ids, pa.int64()),
        "since": pa.array(days, pa.date32()),
        "seen": pa.array(instants, pa.timestamp("us", "UTC")),
        "plan": pa.array([rng.choice([None, b"pro", "é".encode()]) for _ in ids], pa.binary()),
    }
    spellings = {name: rng.choice([name, name.upper()]) for name in rng.sample(list(columns), 4)}
    fields = [
        {"name": spelling, "type": COLUMN_TYPES[name], "nullable": True, "metadata": {}}
        for name, spelling in spellings.items()
    ]
    metadata = rng.choice(FOOTERS) | {
        "org.apache.spark.timeZone": "UTC",
        SPARK_SCHEMA_KEY: json.dumps({"type": "struct", "fields": fields}),
    }
    table = pa.table({spelling: columns[name] for name, spelling in spellings.items()})
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"store_schema": False, "use_deprecated_int96_timestamps": rng.random() < 0.5}
    with pq.ParquetWriter(path, table.schema, **options) as writer:
        writer.write_table(table, row_group_size=8)
        writer.add_key_value_metadata(metadata)


def write_random_layout(rng, root):
    """Write a table with files that Spark skips. Returns its partition columns."""
    partition_columns = rng.choice([[], ["shop"], ["shop", "_tier"]])
    values = ["eu", "a%2Fb", "a b+c", "é", "x=y", "__HIVE_DEFAULT_PARTITION__"]
    for index in range(rng.randint(2, 5)):
        directory = root.joinpath(
            *(
                f"{rng.choice([name, name.upper()])}={rng.choice(values)}"
                for name in partition_columns
            )
        )
        if partition_columns and rng.random() < 0.2:
            directory /= "HIVE_UNION_SUBDIR_1"
        row_count = rng.choice([0, 20]) if index else 20
        name = rng.choice([f"part-{index}.parquet", f"00000{index}_0"])
        write_random_file(rng, directory / name, range(100 * index, 100 * index + row_count))
        hidden_path = rng.choice(["_a.parquet", ".a.parquet", "_old/a.parquet", ".old/k=1/a"])
        write_random_file(rng, directory / hidden_path, [-1])
        write_text(directory / rng.choice(["_SUCCESS", "zero.parquet", "zone_$folder$"]))
    return partition_columns


@pytest.mark.parametrize("seed", range(12))
def test_file_route_reads_same_rows_as_spark(spark, tmp_path, seed):
    columns = [*COLUMN_TYPES, *write_random_layout(random.Random(seed), tmp_path)]
    expected = spark.read.parquet(str(tmp_path)).select(*columns).toArrow().rename_columns(columns)
    actual = open_source(str(tmp_path)).read(columns)
    assert actual["plan"].type == pa.string()
    actual = actual.sort_by("id")
    expected = expected.sort_by("id")
    for name in columns:
        expected_column = expected[name]
        if expected_column.null_count == len(expected):
            assert actual[name].null_count == len(actual)
        else:
            assert actual[name].equals(expected_column.cast(actual[name].type)), name
