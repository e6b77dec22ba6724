"""Interactions in which one step could silently undo or change the result of another."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from nightscore.config.project import load_project
from nightscore.context import Context
from nightscore.conversion.importers.options import ImportOptions
from nightscore.errors import NightscoreError, redact_secrets
from nightscore.execution.local import LocalExecutor
from nightscore.execution.spark.session import get_launch_conf
from nightscore.model.features import Feature
from nightscore.model.storage import save_model
from nightscore.model_refs import resolve_models
from nightscore.promotion.champions import pin_versions
from nightscore.registry.store import Registry
from nightscore.steps.backfill import plan_backfill
from nightscore.steps.predict import predict_to_directory
from nightscore.steps.promote import promote_version, roll_back_champion
from nightscore.steps.score import score_day
from operations.fixtures import (
    assert_scored_by,
    get_history,
    make_linear_model,
    offset_day,
    promote_new_version,
    register_version,
    set_champion_alias,
)
from support import (
    DAY,
    LINEAR,
    make_customers,
    run_command,
    write_days,
    write_parquet,
    write_project,
)


@pytest.fixture
def project(make_project, tmp_path):
    write_days(tmp_path)
    project = make_project({"churn": LINEAR})
    promote_new_version(project, 0.2, offset_day(-4))
    return project


def test_backfill_keeps_day_rescored_after_rollback(project):
    promote_new_version(project, 0.5, offset_day(-1))
    score_day(Context(project), "customers", DAY)
    roll_back_champion(Context(project), "churn")
    score_day(Context(project), "customers", DAY)
    [planned] = plan_backfill(Context(project), None, DAY, DAY).days
    assert (planned.state, planned.versions) == ("up to date", {"churn": 1})
    promote_new_version(project, 0.7, offset_day(3))
    assert pin_versions(Context(project), "customers", DAY, {"churn": 1}) == {"churn": 1}


def test_backfill_replaces_later_version_that_was_set_manually(project):
    score_day(Context(project), "customers", DAY)
    set_champion_alias(project, register_version(project, make_linear_model(1.0)))
    score_day(Context(project), "customers", offset_day(-2), use=["current"])
    [planned] = plan_backfill(Context(project), None, offset_day(-2), offset_day(-2)).days
    assert (planned.replaces, planned.versions) == ({"churn": 2}, {"churn": 1})


def test_promotion_by_run_for_gap_takes_effect_after_last_scored_day(project):
    score_day(Context(project), "customers", DAY)
    promote_version(
        Context(project),
        "churn",
        version_number=register_version(project, make_linear_model(1.0)),
        day=offset_day(-1),
        unattended=True,
    )
    assert get_history(project)[-1] == ("promoted", 2, offset_day(1))


def test_future_day_does_not_delay_effective_date(project):
    write_days(project.root, 1, future := DAY.replace(year=2999))
    score_day(Context(project), "customers", DAY)
    score_day(Context(project), "customers", future)
    promote_new_version(project, 0.5, DAY)
    assert roll_back_champion(Context(project), "churn").effective_date == offset_day(1)


def test_backfill_keeps_published_models_when_job_models_change(project, make_project):
    promote_new_version(project, 0.5, offset_day(-4), "dropped")
    promote_new_version(project, 0.5, offset_day(1), "added")
    score_day(Context(make_project({"churn": LINEAR, "dropped": LINEAR})), "customers", DAY)
    project = make_project({"churn": LINEAR, "added": LINEAR})

    def plan_one_day(day=DAY, **options):
        [only] = plan_backfill(Context(project), None, day, day, **options).days
        return only.state, only.versions

    as_published = ("up to date", {"churn": 1, "dropped": 1})
    assert plan_one_day() == plan_one_day(use=["churn=1"]) == as_published
    assert plan_one_day(use=["current"]) == ("to score", {"churn": 1, "added": 1})
    with pytest.raises(NightscoreError, match="added had no champion"):
        plan_one_day(offset_day(-1))
    Registry(project).client.delete_registered_model("dropped")
    assert plan_one_day() == as_published
    with pytest.raises(NightscoreError, match=r"dropped v1.*--use current"):
        plan_one_day(overwrite=True)


def test_score_continues_after_job_without_input(project, make_project):
    job = project.settings.model_dump()["jobs"]["customers"]
    late = job | {"input": "late/date={date}", "output": "late_scores"}
    project = make_project({"churn": LINEAR}, jobs={"late": late, "customers": job})
    with pytest.raises(NightscoreError, match="late: There is no data"):
        run_command(project, "score", "--date", DAY)
    assert_scored_by(project, DAY, 1, 0.2)


def test_score_day_with_shadow_raises_when_input_changes(project, make_project, monkeypatch):
    job = project.settings.model_dump()["jobs"]["customers"] | {"shadow": ["churn"]}
    project = make_project({}, jobs={"customers": job}, executor="local")
    register_version(project, make_linear_model(1.0))
    run_tasks = LocalExecutor.run_tasks

    def add_file_and_run_tasks(*arguments, **options):
        monkeypatch.undo()
        write_parquet(project.root / f"features/date={DAY}", make_customers(seed=9), "late.parquet")
        return run_tasks(*arguments, **options)

    monkeypatch.setattr(LocalExecutor, "run_tasks", add_file_and_run_tasks)
    with pytest.raises(NightscoreError, match="changed while it was scored"):
        score_day(Context(project), "customers", DAY)


def test_copied_project_keeps_models_and_does_not_write_to_original(project, tmp_path_factory):
    copy = load_project(shutil.copytree(project.root, tmp_path_factory.mktemp("copy") / "50% off"))
    before = sorted(project.root.rglob("*"))
    promote_new_version(copy, 0.5, DAY)
    assert sorted(project.root.rglob("*")) == before
    shutil.rmtree(project.state_directory)
    for number, strength in [(1, 0.2), (2, 0.5)]:
        [named] = resolve_models([f"models:/churn/{number}"], copy)
        assert (
            named.model.predict(make_customers())
            == make_linear_model(strength).predict(make_customers())
        ).all()


def test_projects_can_share_sqlite_store(project, tmp_path_factory):
    store = f"sqlite:///{project.state_directory / 'mlflow.db'}"
    guest = load_project(write_project(tmp_path_factory.mktemp("guest"), {}, tracking=store))
    register_version(guest, make_linear_model(0.5), "other")
    [named] = resolve_models(["models:/other/1"], project)
    assert (
        named.model.predict(make_customers()) == make_linear_model(0.5).predict(make_customers())
    ).all()


def test_promote_without_date_takes_effect_after_last_scored_day(project):
    score_day(Context(project), "customers", DAY)
    promote_version(
        Context(project),
        "churn",
        version_number=register_version(project, make_linear_model(1.0)),
        force=True,
    )
    assert get_history(project)[-1] == ("promoted", 2, offset_day(1))


@pytest.mark.parametrize("order", [1, -1])
def test_predict_reads_csv_column_as_category_and_as_number(tmp_path, order):
    rows, plain = make_customers(), make_linear_model(1.0)
    rows.assign(visits=rows.visits.where(rows.id > 3)).to_csv(tmp_path / "rows.csv", index=False)

    def score_with(level):
        features = (plain.features[0], Feature("visits", (level,)), *plain.features[2:])
        models = {"levels": replace(plain, features=features), "numbers": plain}
        for name, model in models.items():
            save_model(model, tmp_path / f"{name}.json")
        refs = [str(tmp_path / f"{name}.json") for name in models][::order]
        predict_to_directory(refs, str(tmp_path / "rows.csv"), ["id"], str(tmp_path / "out"))
        return models

    models = score_with("1")
    scores = pd.read_parquet(tmp_path / "out").sort_values("id", key=pd.to_numeric)[4:]
    texts = rows.astype({"visits": str})
    np.testing.assert_allclose(scores.levels, models["levels"].predict(texts)[4:])
    np.testing.assert_allclose(scores.numbers, plain.predict(rows)[4:])
    with pytest.raises(NightscoreError, match=r"'visits' as text, and another.*categorical"):
        score_with("01")


def test_gate_rejects_versions_with_conflicting_feature_types(project):
    model = make_linear_model(1.0)
    features = (model.features[0], Feature("visits", ("1",)), *model.features[2:])
    number = register_version(project, replace(model, features=features))
    assert (
        "reads 'visits' as text"
        in promote_version(Context(project), "churn", version_number=number, day=DAY).reason
    )


@pytest.mark.parametrize(
    ("count", "key", "options", "message"),
    [
        (1, "id", ImportOptions(missing=0), "records its own missing values"),
        (2, "id", ImportOptions(missing=0), "would change all 2 models"),
        (1, "visits", ImportOptions(), "'visits' is a key, which is text in this input"),
    ],
)
def test_predict_rejects_options_that_change_model_or_key(tmp_path, count, key, options, message):
    save_model(make_linear_model(1.0), tmp_path / "churn.json")
    make_customers().to_csv(tmp_path / "rows.csv", index=False)
    models = [str(tmp_path / "churn.json")] * count
    with pytest.raises(NightscoreError, match=message):
        predict_to_directory(
            models, str(tmp_path / "rows.csv"), [key], str(tmp_path / "out"), options=options
        )


@pytest.mark.parametrize(
    "uri",
    [
        "sc://h:1/;token=SECRET",
        "postgresql://me:SECRET@h/db",
        "postgresql://me@h:SECRET@h/db",
        "s3://b/k?signature=SECRET",
        "https://SECRET@127.0.0.1/mlflow",
    ],
)
def test_redact_secrets_removes_credentials_from_uris(uri):
    assert "SECRET" not in redact_secrets(f"Cannot reach {uri} now.")


def test_launch_conf_has_no_password():
    settings = {"spark.driver.memory": "2g", "spark.hadoop.fs.s3a.secret.key": "SECRET"}
    assert get_launch_conf(settings) == {"spark.driver.memory": "2g"}
    jars = {"spark.jars": "hdfs://h:8020/a.jar,abfss://c@h/b.jar,ivy://g:a:1?transitive=false"}
    assert get_launch_conf(jars) == jars
    with pytest.raises(NightscoreError, match=r"spark-defaults\.conf") as raised:
        get_launch_conf({"spark.jars.repositories": "https://me:SECRET@127.0.0.1/jars"})
    assert "SECRET" not in str(raised.value)


def test_invalid_port_error_omits_uri(make_project):
    with pytest.raises(NightscoreError, match="no valid port") as raised:
        Registry(make_project({}, tracking="postgresql://127.0.0.1:SECRET/db"))
    assert "SECRET" not in str(raised.value)
