import json
import shutil
from datetime import timedelta

import mlflow
import numpy as np
import pytest

from nightscore.context import Context
from nightscore.errors import DataError, SettingsError
from nightscore.model_refs import load_version
from nightscore.registry.records import Provenance
from nightscore.registry.store import Registry
from nightscore.steps.train import train_model
from nightscore.steps.training_data import read_unseen_rows
from support import CHURN, DAY, make_customers, write_days, write_parquet


def read_holdout(project, trained):
    registry = Registry(project)
    version = registry.get_version("churn", trained.version)
    model = load_version(registry, version).model
    return read_unseen_rows(Context(project), "churn", trained.date, [(version, model)])


def test_train_reads_matured_days_and_holds_out_latest(make_project):
    project = make_project({"churn": CHURN | {"window": "5d", "label_delay": 2, "holdout": "2d"}})
    write_days(project.root, 9)
    for days_ago in (0, 1, 7):  # immature or outside the window, so never opened
        (project.root / f"labelled/date={DAY - timedelta(days_ago)}/part-0.parquet").write_text("x")
    shutil.rmtree(project.root / f"labelled/date={DAY - timedelta(5)}")

    trained = train_model(Context(project), "churn", DAY)

    assert (trained.row_counts["training"], trained.row_counts["holdout"]) == (800, 800)
    registry = Registry(project)
    version = registry.get_version_by_alias("churn", "challenger")
    assert Provenance.from_version(version).scope.through == "2024-03-06"
    assert set(read_holdout(project, trained).days.astype(str)) == {"2024-03-07", "2024-03-08"}

    run = registry.client.get_run(trained.run_id)
    assert run.data.params["max_depth"] == "3"
    assert run.data.metrics["auc"] == trained.metrics["auc"] > 0.8
    lineage = registry.client.download_artifacts(trained.run_id, "lineage.json")
    with open(lineage) as file:  # noqa: PTH123
        assert [day["date"][-2:] for day in json.load(file)["inputs"]] == ["04", "06", "07", "08"]
    with registry.download_version(version) as directory:
        frame = make_customers().drop(columns=["id", "churned"])
        served = mlflow.pyfunc.load_model(str(directory)).predict(frame)
    np.testing.assert_array_equal(served, load_version(registry, version).model.predict(frame))


@pytest.mark.parametrize("dropped", [[], ["id"]])
def test_undated_holdout_is_stable_when_table_grows(make_project, dropped):
    project = make_project({"churn": CHURN | {"data": "labelled"}})
    frame = make_customers().dropna().drop(columns=dropped)
    write_parquet(project.root / "labelled", frame)
    trained = train_model(Context(project), "churn")
    before = set(read_holdout(project, trained).table["spend"].to_pylist())
    assert len(before) == trained.row_counts["holdout"]

    write_parquet(project.root / "labelled", frame[::-1])
    write_parquet(project.root / "labelled", make_customers(seed=1).drop(columns=dropped), "more")
    assert set(read_holdout(project, trained).table["spend"].to_pylist()) & {*frame.spend} == before


def test_train_defaults_to_newest_day_and_counts_unlabeled_rows(make_project):
    project = make_project({"churn": CHURN})
    write_days(project.root, 3)
    frame = make_customers()
    write_parquet(project.root / f"labelled/date={DAY}", frame.assign(churned=frame.churned[10:]))
    trained = train_model(Context(project), "churn")
    assert trained.date == DAY
    assert trained.notes == ["Dropped 10 rows with no label."]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda day: shutil.rmtree(day.parent), "no labeled day from .* to 2024-03-10"),
        (
            lambda day: [
                write_parquet(path, make_customers()[:0]) for path in day.parent.iterdir()
            ],
            "no rows",
        ),
        (
            lambda day: write_parquet(day, make_customers().assign(spend="a")),
            "changes its type.*spend",
        ),
        (
            lambda day: write_parquet(day, make_customers().drop(columns="plan")),
            "09.*'plan' is missing",
        ),
        (lambda day: (day / "part-0.parquet").write_text("PAR1 cut"), "Cannot read .*09/part-0"),
        (lambda day: (day / "part-0.parquet").write_text(""), "Cannot read .*09/part-0"),
    ],
)
def test_train_registers_nothing_on_invalid_input(make_project, corrupt, message):
    project = make_project({"churn": CHURN})
    write_days(project.root, 3)
    corrupt(project.root / "labelled/date=2024-03-09")
    with pytest.raises(DataError, match=message):
        train_model(Context(project), "churn", DAY)
    assert Registry(project).find_version_by_alias("churn", "challenger") is None


@pytest.mark.parametrize("weight", [-1, np.nan, 0])
def test_train_rejects_invalid_weights(make_project, weight):
    project = make_project({"churn": CHURN | {"data": "labelled", "weight": "w"}})
    write_parquet(project.root / "labelled", make_customers().assign(w=weight))
    with pytest.raises(DataError, match="The weight 'w' is"):
        train_model(Context(project), "churn")


def test_train_suggests_name_for_unknown_model(make_project):
    with pytest.raises(SettingsError, match="Did you mean 'churn'"):
        train_model(Context(make_project({"churn": CHURN})), "chrun")
