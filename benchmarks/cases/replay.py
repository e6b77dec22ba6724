"""The default checks on real dated tables: ordinary days, and days with injected faults.

The rules were tuned on the flights and the CDNOW tables, and not on the aircraft. The weather
records of the flights end on 30 December, so 31 December is left out.
"""

import json
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import aircraft
import cdnow
from check_replay import Replay, inject_faults, is_blocked, rank_features
from harness import CACHE_DIRECTORY, Measurement
from nightscore.config.project import load_project
from nightscore.context import Context
from nightscore.model_refs import resolve_models
from nightscore.scoring.batch import NamedModel
from nightscore.steps.promote import promote_version
from nightscore.steps.train import train_model

REPOSITORY = Path(__file__).parents[2]
sys.path.append(str(REPOSITORY / "demo"))
from flights import write_partitions  # noqa: E402

type Champions = Mapping[date, Sequence[NamedModel]]

RETRAINING_DAY_COUNT = 56
FAULT_DAY_STRIDE = 4
FIRST_FLIGHTS_TRAINING = date(2013, 1, 22)  # the first day with a week to train on, and a holdout
FIRST_CDNOW_TRAINING = date(1997, 6, 1)
FIRST_AIRCRAFT_TRAINING = date(2013, 3, 4)  # the first day with a full window


def run() -> Iterator[Measurement]:
    root = CACHE_DIRECTORY / "replay"
    shutil.rmtree(root, ignore_errors=True)
    yield from _replay_flights(root / "flights")
    yield from _replay_cdnow(root)
    yield from _replay_aircraft(root)


def _replay_flights(root: Path) -> Iterator[Measurement]:
    shutil.copytree(REPOSITORY / "models", root / "models")
    shutil.copy(REPOSITORY / "nightscore.yaml", root)
    write_partitions(root / "data/flights")
    tables = {
        day: pq.ParquetFile(root / f"data/flights/features/date={day}/part-0.parquet").read()
        for day in (date(2013, 1, 1) + timedelta(offset) for offset in range(364))
    }
    champions = _train_champions(root, FIRST_FLIGHTS_TRAINING, max(tables))
    first = champions[FIRST_FLIGHTS_TRAINING]
    without_baselines = [replace(named, baseline=None) for named in first]
    for title, models, has_faults in (
        ("flights", champions, True),
        ("flights, never retrained", {date.min: first}, False),
        ("flights, no baseline", {date.min: without_baselines}, True),
    ):
        yield from _replay(title, tables, "flight_id", models, champions if has_faults else None)


def _replay_cdnow(root: Path) -> Iterator[Measurement]:
    days, snapshots, orders = zip(*cdnow.iter_days(), strict=True)
    for name, tables, window in (("customers", snapshots, 14), ("orders", orders, 120)):
        settings = {"label": "buys", "label_delay": cdnow.LABEL_DAY_COUNT, "window": window}
        tables_by_day = dict(zip(days, tables, strict=True))
        yield from _replay_tables(
            f"CDNOW {name}", root / name, tables_by_day, settings, FIRST_CDNOW_TRAINING
        )


def _replay_aircraft(root: Path) -> Iterator[Measurement]:
    settings = {"label": "is_late", "label_delay": aircraft.LABEL_DAY_COUNT, "window": 28}
    tables = dict(aircraft.iter_days())
    yield from _replay_tables(
        "aircraft", root / "aircraft", tables, settings, FIRST_AIRCRAFT_TRAINING
    )


def _replay_tables(
    title: str,
    root: Path,
    tables: Mapping[date, pa.Table],
    model_settings: Mapping[str, object],
    first_day: date,
) -> Iterator[Measurement]:
    """Create a project in `root` that trains on `tables`, and replay the days from `first_day`."""
    (root / "models").mkdir(parents=True)
    for day, table in tables.items():
        pq.write_table(table, root / f"{day}.parquet")
    job = {"input": "{date}.parquet", "keys": ["id"], "models": ["model"], "output": "scores"}
    (root / "nightscore.yaml").write_text(json.dumps({"jobs": {"daily": job}}))
    model = {
        "algorithm": "xgboost",
        "data": "{date}.parquet",
        "params": {"num_boost_round": 50, "max_depth": 4},
        **model_settings,
    }
    (root / "models/model.yaml").write_text(json.dumps(model))
    champions = _train_champions(root, first_day, max(tables))
    scored_tables = {day: table for day, table in tables.items() if day >= first_day}
    yield from _replay(title, scored_tables, "id", champions, champions)


def _train_champions(root: Path, first_day: date, last_day: date) -> Champions:
    context = Context(load_project(root))
    champions = {}
    for offset in range(0, (last_day - first_day).days, RETRAINING_DAY_COUNT):
        day = first_day + timedelta(offset)
        for name in context.project.models:
            result = train_model(context, name, day)
            for note in result.notes:
                if "fail the checks" in note:
                    print(f"    {name} {day}: {note}", flush=True)
            promote_version(context, name, version_number=result.version, day=day, force=True)
        champions[day] = resolve_models(list(context.project.models), context.project)
    return champions


def _get_champions(champions: Champions, day: date) -> Sequence[NamedModel]:
    """The first champions also score the days before their training."""
    return champions[max((start for start in champions if start <= day), default=min(champions))]


def _replay(
    title: str,
    tables: Mapping[date, pa.Table],
    key: str,
    champions: Champions,
    fault_targets: Champions | None,
) -> Iterator[Measurement]:
    """Check every day. Faults hit the features that `fault_targets` rely on, if it is given."""
    replay = Replay([key])
    rng = np.random.default_rng(0)
    blocked_count = 0
    warned_count = 0
    injected: Counter[str] = Counter()
    detected: Counter[str] = Counter()
    for index, (day, table) in enumerate(tables.items(), 1):
        models = _get_champions(champions, day)
        if fault_targets and index % FAULT_DAY_STRIDE == 0:
            features = rank_features(_get_champions(fault_targets, day))
            for kind, subject, damaged in inject_faults(table, features, rng):
                injected[kind] += 1
                if is_blocked(replay.check_day(day, damaged, models)[1]):
                    detected[kind] += 1
                else:
                    print(f"    not blocked: {day}, {kind}: {subject}", flush=True)
        findings = replay.publish_day(day, table, models)
        if is_blocked(findings):
            print(f"    blocked: {day}, {findings[0]}", flush=True)
            blocked_count += 1
        elif findings:
            warned_count += 1
    for outcome, count, target in (("blocked", blocked_count, 0.5), ("warned", warned_count, 10)):
        unit = f"% ({count} of {len(tables)}; target under {target}%)"
        yield Measurement(f"{title}: ordinary days {outcome}", 100 * count / len(tables), unit)
    for kind, count in injected.items():
        yield Measurement(f"{title}: blocked with {kind}", detected[kind], f"of {count}")
    if injected:
        percentage = 100 * detected.total() / injected.total()
        yield Measurement(f"{title}: faults blocked", percentage, "% (target at least 99%)")
