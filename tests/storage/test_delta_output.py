"""A Delta output that another engine also changes. test_connect.py does so with Delta Spark."""

import json
import uuid
from datetime import datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, TableFeatures, write_deltalake
from deltalake.exceptions import CommitFailedError

from nightscore.context import Context
from nightscore.errors import DataError, ServiceError, SettingsError
from nightscore.steps.backfill import plan_backfill
from nightscore.steps.score import execute_plan, score_day
from nightscore.tables.sinks.base import OutputFile
from nightscore.tables.sinks.delta import DeltaSink
from operations.fixtures import promote_new_version
from storage_fixtures import read_delta
from support import DAY, write_days

NEXT_DAY = DAY + timedelta(1)
EXPIRE_FILES = {"delta.deletedFileRetentionDuration": "interval 0 seconds"}


@pytest.fixture
def sink(tmp_path):
    return DeltaSink(str(tmp_path / "scores"))


def publish_scores(sink, score, day=DAY, **extra_columns):
    """Publish two files of two rows, whose manifest has `score` as its `run`."""
    tables = [
        pa.table({"id": ids, "churn": [score] * 2, **extra_columns}) for ids in ([0, 1], [2, 3])
    ]
    with sink.begin_write(day, tables[0].schema) as transaction:
        files = []
        for table in tables:
            name = transaction.file_name_pattern.format(uuid.uuid4().hex)
            with pa.OSFile(f"{transaction.directory}/{name}", "wb") as stream:
                pq.write_table(table.cast(transaction.schema), stream)
                files.append(OutputFile(name, len(table), stream.tell()))
        transaction.publish(files, {"run": score, "rows": 4})


def get_described_score(sink, day=DAY):
    manifest = sink.read_manifest(day)
    return manifest and manifest["run"]


def append_commit(tmp_path, **actions):
    version = DeltaTable(tmp_path / "scores").version() + 1
    lines = [json.dumps({name: action}) for name, action in actions.items()]
    (tmp_path / f"scores/_delta_log/{version:020}.json").write_text("\n".join(lines))


def read_metadata_action(tmp_path):
    lines = (tmp_path / f"scores/_delta_log/{0:020}.json").read_text().splitlines()
    return next(action["metaData"] for action in map(json.loads, lines) if "metaData" in action)


def edit_score_field(tmp_path, **changes):
    metadata = read_metadata_action(tmp_path)
    schema = json.loads(metadata["schemaString"])
    schema["fields"][1] |= changes
    append_commit(tmp_path, metaData=metadata | {"schemaString": json.dumps(schema)})


def expire_commits(tmp_path):
    table = DeltaTable(tmp_path / "scores")
    table.create_checkpoint()
    for path in sorted(tmp_path.glob("scores/_delta_log/*.json"))[:-1]:
        path.unlink()


CHANGES = {
    "delete day": lambda table: table.delete(f"date = '{DAY}'"),
    "delete file": lambda table: table.delete(f"date = '{DAY}' AND id < 2"),
    "delete row": lambda table: table.delete(f"date = '{DAY}' AND id = 0"),
    "update": lambda table: table.update({"churn": "0.0"}, predicate=f"date = '{DAY}' AND id = 0"),
    "append": lambda table: write_deltalake(
        table, pa.table({"id": [9], "churn": [0.0], "date": [DAY]}), mode="append"
    ),
}


@pytest.mark.parametrize("compaction", ["none", "before", "after"])
@pytest.mark.parametrize("change", CHANGES)
def test_changed_rows_have_no_manifest_until_rescored(sink, change, compaction):
    publish_scores(sink, 0.1)
    publish_scores(sink, 0.2, NEXT_DAY)
    if compaction == "before":
        DeltaTable(sink.location).optimize.compact()
    CHANGES[change](DeltaTable(sink.location))
    if compaction == "after":
        DeltaTable(sink.location).optimize.compact()
    assert list(sink.read_manifests([DAY, NEXT_DAY])) == [NEXT_DAY]
    publish_scores(sink, 0.3)
    assert get_described_score(sink) == 0.3
    assert read_delta(sink.location, DAY).churn.tolist() == [0.3] * 4


@pytest.mark.parametrize("restored_version", [1, 2], ids=["original", "compacted"])
def test_restore_brings_back_manifest_and_prune_keeps_it(sink, restored_version):
    publish_scores(sink, 0.1)
    assert DeltaTable(sink.location).optimize.compact()["numFilesRemoved"] == 2
    publish_scores(sink, 0.9)
    DeltaTable(sink.location).restore(restored_version)
    assert get_described_score(sink) == 0.1
    DeltaTable(sink.location).alter.set_table_properties(EXPIRE_FILES)
    sink.delete_orphans()
    assert get_described_score(sink) == 0.1
    assert read_delta(sink.location).churn.tolist() == [0.1] * 4


@pytest.mark.parametrize(("predicate", "expected"), [("id = 99", 0.1), ("id = 0", None)])
def test_row_count_decides_after_compaction_commit_expires(sink, tmp_path, predicate, expected):
    publish_scores(sink, 0.1)
    DeltaTable(sink.location).optimize.compact()
    DeltaTable(sink.location).delete(predicate)
    publish_scores(sink, 0.2, NEXT_DAY)
    expire_commits(tmp_path)
    assert get_described_score(sink) == expected


def test_backfill_rebuilds_deleted_day(make_project, tmp_path):
    write_days(tmp_path, 1)
    job = {"input": "features/date={date}", "keys": ["id"], "models": ["churn"]}
    project = make_project({}, jobs={"customers": job | {"output": {"delta": "scores"}}})
    promote_new_version(project, 1.0, DAY)
    context = Context(project)
    score_day(context, "customers", DAY)
    assert plan_backfill(context, None, DAY, DAY).days[0].state == "up to date"
    DeltaTable(tmp_path / "scores").delete()
    [day] = execute_plan(context, plan_backfill(context, None, DAY, DAY))
    assert day.state == "scored"
    assert len(read_delta(tmp_path / "scores", DAY)) == 400


def require_writer_feature(tmp_path):
    protocol = {"minReaderVersion": 1, "minWriterVersion": 7, "writerFeatures": ["clustering"]}
    append_commit(tmp_path, protocol=protocol)


OBSTACLES = {
    "CHECK constraint": lambda tmp_path: DeltaTable(tmp_path / "scores").alter.add_constraint(
        {"probability": "churn <= 1"}
    ),
    "append-only": lambda tmp_path: DeltaTable(tmp_path / "scores").alter.set_table_properties(
        {"delta.appendOnly": "true"}
    ),
    "NOT NULL": lambda tmp_path: edit_score_field(tmp_path, nullable=False),
    "an invariant": lambda tmp_path: edit_score_field(
        tmp_path, metadata={"delta.invariants": '{"expression": {"expression": "churn < 1"}}'}
    ),
    "writer feature clustering": require_writer_feature,
    "writer feature identityColumns": lambda tmp_path: append_commit(
        tmp_path, protocol={"minReaderVersion": 1, "minWriterVersion": 6}
    ),
}


@pytest.mark.parametrize("message", OBSTACLES)
def test_unsupported_table_is_rejected_before_any_write(sink, tmp_path, message):
    publish_scores(sink, 0.1)
    OBSTACLES[message](tmp_path)
    original_paths = sorted(tmp_path.rglob("*"))
    with pytest.raises(SettingsError, match=message):
        publish_scores(sink, 7.0)
    assert sorted(tmp_path.rglob("*")) == original_paths


def test_constraint_added_during_run_prevents_commit(sink, tmp_path):
    publish_scores(sink, 0.1)
    with sink.begin_write(NEXT_DAY, pa.schema({"id": pa.int64()})) as transaction:
        OBSTACLES["CHECK constraint"](tmp_path)
        with pytest.raises(SettingsError, match="CHECK constraint"):
            transaction.publish([], {})


def test_append_only_table_accepts_new_day(sink, tmp_path):
    publish_scores(sink, 0.1)
    OBSTACLES["append-only"](tmp_path)
    publish_scores(sink, 0.2, NEXT_DAY)
    assert sink.list_days() == [DAY, NEXT_DAY]


def test_permanent_commit_error_is_reported_without_retry(sink, monkeypatch):
    attempts = []

    def fail_commit(*_, **__):
        attempts.append(None)
        raise CommitFailedError("Quota exceeded")

    monkeypatch.setattr(DeltaTable, "create_write_transaction", fail_commit)
    with pytest.raises(ServiceError, match="Quota exceeded"):
        publish_scores(sink, 0.1)
    assert len(attempts) == 1


@pytest.mark.parametrize("value", [datetime(2024, 1, 1), [datetime(2024, 1, 1)]], ids=str)
def test_new_local_timestamp_upgrades_protocol_and_keeps_features(sink, value):
    publish_scores(sink, 0.1)
    DeltaTable(sink.location).alter.set_table_properties({"delta.enableChangeDataFeed": "true"})
    publish_scores(sink, 0.2, NEXT_DAY, signed_up=[value] * 2)
    table = DeltaTable(sink.location)
    assert {"timestampNtz", "changeDataFeed"} <= set(table.protocol().writer_features)
    assert sink.open_day(NEXT_DAY).read(["signed_up"])[0].to_pylist() == [value] * 4


def test_new_column_keeps_field_metadata(sink, tmp_path):
    publish_scores(sink, 0.1)
    metadata = {"comment": "a probability", "revision": 3, "tags": ["a"]}
    edit_score_field(tmp_path, metadata=metadata)
    DeltaTable(sink.location).alter.add_feature(
        TableFeatures.DeletionVectors, allow_protocol_versions_increase=True
    )
    publish_scores(sink, 0.2, region=["eu", "us"])
    fields = json.loads(DeltaTable(sink.location).schema().to_json())["fields"]
    assert fields[1]["metadata"] == metadata
    assert [field["name"] for field in fields] == ["id", "churn", "date", "region"]


@pytest.mark.parametrize(
    ("value", "data_type"),
    [
        ([255], pa.list_(pa.uint8())),
        ({"a": 2**32 - 1}, pa.struct({"a": pa.uint32()})),
        ([datetime(2024, 1, 1)], pa.large_list(pa.timestamp("ms"))),
        (1.5, pa.float16()),
        (Decimal("1.25"), pa.decimal32(5, 2)),
        (b"abc", pa.binary(3)),
    ],
    ids=str,
)
def test_passthrough_types_are_stored_without_loss(sink, value, data_type):
    for day in (DAY, NEXT_DAY):
        publish_scores(sink, 0.1, day, extra=pa.array([value] * 2, data_type))
    assert pa.table(DeltaTable(sink.location).scan())["extra"].to_pylist() == [value] * 8


@pytest.mark.parametrize("data_type", [pa.time64("us"), pa.duration("s"), pa.null()], ids=str)
def test_type_that_delta_lacks_is_rejected_before_any_write(sink, tmp_path, data_type):
    with pytest.raises(DataError, match=r"'extra' has the type .* Delta table cannot store"):
        publish_scores(sink, 0.1, extra=pa.nulls(2, data_type))
    assert not list(tmp_path.iterdir())
