"""Parquet directories and Delta tables as output."""

import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import duckdb
import pandas as pd
import pytest
from deltalake import DeltaTable, write_deltalake

from nightscore.context import Context
from nightscore.errors import NightscoreError, ServiceError, SettingsError
from nightscore.steps.prune import execute_pruning, plan_pruning
from storage_fixtures import (
    assert_complete,
    create_project,
    open_output,
    read_day,
    read_delta,
    score_version,
)
from support import DAY, make_customers, run_cli, write_parquet

ROWS = make_customers()
DAYS = [DAY - timedelta(offset) for offset in (2, 1, 0)]
OUTPUTS = {"parquet": "scores", "delta": {"delta": "scores"}}


def create_output_project(root, output_name, rows=ROWS, executor="local"):
    write_parquet(root / "features", rows)
    return create_project(root, executor=executor, input="features", output=OUTPUTS[output_name])


@pytest.fixture(params=OUTPUTS)
def project(request, tmp_path):
    return create_output_project(tmp_path, request.param)


def is_delta(project):
    return not isinstance(project.settings.jobs["customers"].output, str)


def prune_output(project, keep_days=None):
    context = Context(project)
    execute_pruning(context, plan_pruning(context, "customers", keep_days))


@pytest.mark.parametrize("executor", ["local", "spark"])
@pytest.mark.parametrize("output_name", OUTPUTS)
def test_rerun_replaces_only_its_day(request, tmp_path, output_name, executor):
    if executor == "spark":
        request.getfixturevalue("spark")
    project = create_output_project(tmp_path, output_name, executor=executor)
    for day in DAYS:
        score_version(project, 1, day)
    manifest = score_version(project, 2, DAYS[1])
    assert [assert_complete(read_day(project, day), ROWS) for day in DAYS] == [1, 2, 1]
    sink = open_output(project)
    assert sink.read_manifest(DAYS[1]) == manifest
    assert sink.list_days() == DAYS
    manifests = sink.read_manifests([DAY + timedelta(1), *DAYS])
    assert list(manifests) == DAYS
    assert manifests[DAYS[1]] == manifest


def test_readers_see_columns_of_added_and_dropped_models(spark, project):
    for day, names in zip(DAYS, [["churn", "old"], ["churn"], ["churn", "new"]], strict=True):
        score_version(project, 1, day, names)
    table = project.root / "scores"
    if is_delta(project):
        frames = [read_delta(table)]
    else:
        by_name = duckdb.read_parquet(f"{table}/*/*.parquet", union_by_name=True)
        frames = [pd.read_parquet(table), spark.read.parquet(str(table)).toPandas(), by_name.df()]
        with pytest.raises(duckdb.Error, match="union_by_name"):
            duckdb.read_parquet(f"{table}/*/*.parquet").df()
    for rows in frames:
        assert rows[["churn", "old", "new"]].count().tolist() == [1200, 400, 400]
    assert open_output(project).list_days() == DAYS


def test_publish_rejects_changed_key_type(project):
    score_version(project, 1, DAYS[0])
    write_parquet(project.root / "features", ROWS.astype({"id": str}))
    with pytest.raises(SettingsError, match="stores 'id' as int64"):
        score_version(project, 1, DAYS[1])
    assert open_output(project).list_days() == DAYS[:1]


@pytest.mark.parametrize("write_table", [write_parquet, write_deltalake])
def test_publish_rejects_foreign_table(project, write_table):
    table = project.root / "scores"
    write_table(table, ROWS)
    original_paths = sorted(table.rglob("*"))
    with pytest.raises(SettingsError, match="did not write"):
        score_version(project)
    assert sorted(table.rglob("*")) == original_paths


def test_delta_keeps_unsigned_keys_exact(tmp_path):
    rows = ROWS.assign(id=2**64 - 1 - ROWS.id.astype("uint64"))
    score_version(create_output_project(tmp_path, "delta", rows))
    assert sorted(read_delta(tmp_path / "scores").id) == list(range(2**64 - 400, 2**64))


def test_reader_sees_complete_days_during_concurrent_runs(project):
    """Two concurrent runs for each of two dates, repeated once."""
    score_version(project, 1)
    finished = threading.Event()
    observed_versions = []

    def read_until_finished():
        while not finished.wait(0.05):
            try:
                rows = read_day(project)
            except FileNotFoundError:  # the run was replaced between listing and opening
                assert not is_delta(project)
                continue
            if len(rows) or is_delta(project):  # Arrow can report that race as an empty table
                observed_versions.append(assert_complete(rows, ROWS))

    def score_or_yield(index):
        try:
            return score_version(project, 1 + index % 2, DAYS[1 + index // 2 % 2])
        except ServiceError as error:
            assert is_delta(project)
            assert "Another run published" in str(error)

    with ThreadPoolExecutor(5) as pool:
        reader = pool.submit(read_until_finished)
        try:
            assert any(list(pool.map(score_or_yield, range(8))))
        finally:
            finished.set()
        reader.result()
    assert observed_versions
    for day in DAYS[1:]:
        version = open_output(project).read_manifest(day)["models"]["churn"]["version"]
        assert_complete(read_day(project, day), ROWS, version)


@pytest.mark.integration
def test_full_disk_keeps_previous_day(project):
    disk = project.root / "scores"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", disk]).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        score_version(project, 1)
        for remaining_pages in range(7):
            free_pages = os.statvfs(disk).f_bavail
            (disk / ".filler").write_bytes(bytes(4096 * max(0, free_pages - remaining_pages)))
            try:
                version = score_version(project, 2)["models"]["churn"]["version"]
            except NightscoreError as error:
                assert "No space left" in str(error)
                version = None
            assert remaining_pages or version is None
            (disk / ".filler").unlink()
            assert_complete(read_day(project), ROWS, version or 1)
            score_version(project, 1)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_prune_prints_plan_before_deleting_days_and_orphans(project):
    sink = open_output(project)
    for day in [*DAYS, DAY.replace(year=2999)]:
        score_version(project, 1, day)
    assert plan_pruning(Context(project), "customers", None).days == []
    # A crashed run: its lock is free, or in a Delta table, its marker is old.
    orphan = project.root / ".scores.staging/0123456789ab/part"
    if is_delta(project):
        orphan = project.root / f"scores/date={DAY}/part-7-x.parquet"
        marker = project.root / f"scores/_nightscore/date={DAY}/7.open"
        marker.touch()
        os.utime(marker, (0, 0))
    orphan.parent.mkdir(exist_ok=True)
    orphan.touch()

    output = run_cli("prune", "--keep", "2d", cwd=project.root).stdout
    assert f"remove {DAYS[0]}\n" in output
    assert orphan.exists()
    assert len(sink.list_days()) == 4

    prune_output(project, keep_days=2)
    assert not orphan.exists()
    assert sink.list_days()[:-1] == DAYS[1:]
    assert sink.read_manifest(DAYS[0]) is None
    assert_complete(read_day(project), ROWS, 1)


def test_prune_deletes_replaced_delta_files_after_retention_and_checkpoint(tmp_path):
    project = create_output_project(tmp_path, "delta")
    table = tmp_path / "scores"
    replaced_names = score_version(project, 1)["files"]
    score_version(project, 2)
    foreign_file = table / f"date={DAY}/foreign.parquet"
    foreign_file.touch()
    shutil.copytree(table / f"date={DAY}", table / f"backup/date={DAY}")
    for path in table.glob("**/date=*/*"):
        os.utime(path, (0, 0))
    prune_output(project)
    assert (table / f"date={DAY}" / replaced_names[0]).exists()

    DeltaTable(table).alter.set_table_properties(
        {"delta.deletedFileRetentionDuration": "interval 0 seconds"}
    )
    DeltaTable(table).create_checkpoint()
    prune_output(project)
    live_names = open_output(project).read_manifest(DAY)["files"]
    assert {path.name for path in table.glob("date=*/*")} == {*live_names, foreign_file.name}
    assert len(list(table.glob("_nightscore/*/*"))) == 1
    assert_complete(read_day(project), ROWS, 2)


def test_publish_rejects_delta_table_of_newer_format_version(tmp_path):
    project = create_output_project(tmp_path, "delta")
    score_version(project)
    DeltaTable(tmp_path / "scores").alter.set_table_properties(
        {"nightscore.format": "2"}, raise_if_not_exists=False
    )
    with pytest.raises(NightscoreError, match="newer nightscore"):
        score_version(project)
