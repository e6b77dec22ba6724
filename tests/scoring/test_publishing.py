"""A published day is complete, and files that nightscore did not write are never replaced."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nightscore.errors import DataError, SettingsError
from nightscore.tables.sinks import parquet
from nightscore.tables.sinks.base import OutputFile
from nightscore.tables.sinks.parquet import ParquetSink, read_manifest

DAYS = [date(2024, 3, day) for day in (1, 2, 3)]


def publish_run(table, day, run_name, file_count=3):
    """Publish `file_count` files that contain `run_name`, and write one unreported file."""
    rows = pa.table({"run": [run_name]})
    with ParquetSink(table).begin_write(day, rows.schema) as transaction:
        for index in range(file_count + 1):
            pq.write_table(rows, f"{transaction.directory}/{index}")
        files = [OutputFile(str(index), 1, 0) for index in range(file_count)]
        transaction.publish(files, {"run": run_name})


def read_run_name(path):
    return pq.read_table(pa.BufferReader(path.read_bytes()))["run"][0].as_py()


def read_run_names(directory):
    return [read_run_name(path) for path in directory.glob("*.parquet")]


@pytest.mark.parametrize("can_exchange", [True, False], ids=["atomic swap", "two renames"])
def test_rerun_replaces_only_its_day_with_reported_files(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(parquet, "_exchange_directories", lambda *_: False)
    table = tmp_path / "scores"
    for day in DAYS:
        publish_run(table, day, "old")
    other_days = {path: path.read_bytes() for path in table.glob("date=*[13]/*")}
    publish_run(table, DAYS[1], "new", file_count=2)
    assert read_run_names(table / "date=2024-03-02") == ["new", "new"]
    assert {path: path.read_bytes() for path in table.glob("date=*[13]/*")} == other_days
    assert ParquetSink(table).list_days() == DAYS
    assert len(list(tmp_path.rglob("*.parquet"))) == 8


@pytest.mark.parametrize("day", [DAYS[0], None])
def test_failure_between_two_renames_restores_previous_run(tmp_path, monkeypatch, day):
    table = tmp_path / "scores"
    publish_run(table, day, "old")
    rename = type(table).rename

    def rename_unless_ready(source, target):
        if source.name == "ready":
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(parquet, "_exchange_directories", lambda *_: False)
    monkeypatch.setattr(type(table), "rename", rename_unless_ready)
    with pytest.raises(KeyboardInterrupt):
        publish_run(table, day, "new")
    assert read_run_names(ParquetSink(table).get_location(day)) == ["old"] * 3


def test_reader_sees_one_complete_run_during_concurrent_writes(tmp_path):
    table = tmp_path / "scores"
    directory = table / "date=2024-03-01"
    publish_run(table, DAYS[0], "first")
    finished = threading.Event()
    observed_runs = []

    def read_until_finished():
        while not finished.is_set():
            manifest = read_manifest(directory)
            if not manifest:  # on a file system that cannot swap directories
                continue
            try:
                run_names = [read_run_name(directory / name) for name in manifest["files"]]
            except FileNotFoundError:  # the run was replaced after its manifest was read
                continue
            observed_runs.append({manifest["run"], *run_names})

    with ThreadPoolExecutor(4) as pool:
        reader = pool.submit(read_until_finished)
        try:
            list(pool.map(lambda index: publish_run(table, DAYS[0], str(index)), range(30)))
        finally:
            finished.set()
        reader.result()
    assert observed_runs
    assert all(len(run_names) == 1 for run_names in observed_runs)
    assert read_run_names(directory) == [read_manifest(directory)["run"]] * 3


@pytest.mark.parametrize("is_published", [False, True])
def test_publish_rejects_day_with_foreign_files(tmp_path, is_published):
    directory = tmp_path / "scores/date=2024-03-01"
    if is_published:
        publish_run(directory.parent, DAYS[0], "old")
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "notes.txt").write_text("foreign")
    with pytest.raises(SettingsError, match=r"did not write \('notes.txt'\)"):
        publish_run(directory.parent, DAYS[0], "new")
    assert (directory / "notes.txt").read_text() == "foreign"


@pytest.mark.parametrize("output", ["data", "data/input", "data/input/scores"])
def test_validate_output_rejects_overlap_with_input(tmp_path, output):
    sink = ParquetSink.from_location(str(tmp_path / output))
    with pytest.raises(SettingsError, match="overlaps the input"):
        sink.validate_output(str(tmp_path / "data/input"))


def test_read_manifest_rejects_newer_format_version(tmp_path):
    (tmp_path / "_manifest.json").write_text('{"nightscore_manifest": 99}')
    with pytest.raises(DataError, match="newer nightscore"):
        read_manifest(tmp_path)
