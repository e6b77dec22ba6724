"""Profiles, the limits on settings files, and `nightscore.Project`."""

import json
from datetime import datetime

import pandas as pd
import pytest

import nightscore
from nightscore.config.project import load_project
from nightscore.errors import PublishBlockedError, SettingsError
from operations.fixtures import offset_day, promote_new_version
from support import DAY, LINEAR, make_customers, run_command, write_days, write_project

PROFILES = {
    "prod": {
        "jobs": {"customers": {"output": "production"}},
        "models": {"churn": {"params": {"reg_param": 0.5}}},
    }
}


@pytest.fixture(autouse=True)
def no_profile(monkeypatch):
    monkeypatch.setenv("NIGHTSCORE_PROFILE", "")  # also undoes what --profile sets


def test_profile_merges_into_project_and_model_settings(tmp_path, monkeypatch):
    write_project(tmp_path, {"churn": LINEAR | {"params": {"tol": 0.1}}}, profiles=PROFILES)
    assert load_project(tmp_path).settings.jobs["customers"].output == "scores"
    monkeypatch.setenv("NIGHTSCORE_PROFILE", "prod")
    project = load_project(tmp_path)
    job = project.settings.jobs["customers"]
    assert (job.output, job.keys) == ("production", ["id"])
    assert project.models["churn"].params == {"tol": 0.1, "reg_param": 0.5}


def test_profile_replaces_output_of_another_form(tmp_path):
    job = {"input": "in", "keys": "id", "models": "churn", "output": {"delta": "scores"}}
    profiles = {"prod": {"jobs": {"daily": {"output": {"table": "lake.scores"}}}}}
    write_project(tmp_path, {}, jobs={"daily": job}, profiles=profiles)
    assert load_project(tmp_path, "prod").settings.jobs["daily"].output_name == "table lake.scores"


@pytest.mark.parametrize(
    ("profiles", "message"),
    [
        ({"prd": {}}, "no profile 'prod'. Did you mean 'prd'"),
        ({"prod": {"trackng": "x"}}, r"\(profile prod\): unknown key 'trackng'"),
        ({"prod": {"models": {"chrun": {}}}}, "no models/chrun.yaml. Did you mean 'churn'"),
        (["prod"], "profiles must map each name"),
    ],
)
def test_invalid_profile_raises(tmp_path, profiles, message):
    write_project(tmp_path, {"churn": LINEAR}, profiles=profiles)
    with pytest.raises(SettingsError, match=message):
        load_project(tmp_path, "prod")


@pytest.mark.parametrize("arguments", ["--profile prod score", "score --profile prod"])
def test_manifest_records_profile(make_project, tmp_path, arguments):
    write_days(tmp_path, 1)
    project = make_project({"churn": LINEAR}, profiles=PROFILES)
    promote_new_version(project, 1, DAY)
    run_command(project, *arguments.split(), "--date", DAY)
    manifest = json.loads((tmp_path / f"production/date={DAY}/_manifest.json").read_text())
    assert manifest["profile"] == "prod"


def test_check_validates_every_profile(make_project, tmp_path):
    write_days(tmp_path)
    make_project({"churn": LINEAR}, profiles=PROFILES | {"test": {"executor": "gpu"}})
    levels = {
        item["subject"]: item["level"] for item in nightscore.Project(tmp_path).check(date=DAY)
    }
    assert (levels["profile prod"], levels["profile test"]) == ("ok", "error")


@pytest.mark.parametrize("template", ["[{}]", "{{<<: [{}]}}"], ids=["lists", "merge keys"])
def test_nested_yaml_aliases_are_rejected(tmp_path, template):
    write_project(tmp_path, {})
    lines = ["a0: &a0 {x: 1}"]
    for level in range(1, 12):
        lines.append(f"a{level}: &a{level} " + template.format(", ".join([f"*a{level - 1}"] * 9)))
    (tmp_path / "models/churn.yaml").write_text("\n".join(lines))
    with pytest.raises(SettingsError, match="aliases"):
        load_project(tmp_path)


def test_top_level_parameter_points_to_params(tmp_path):
    write_project(tmp_path, {"churn": LINEAR | {"max_depth": 3}})
    with pytest.raises(SettingsError, match=r"params: \{max_depth"):
        load_project(tmp_path)


def test_project_methods_return_what_json_prints(make_project, tmp_path):
    write_days(tmp_path)
    settings = make_project({"churn": LINEAR | {"exports": []}}, profiles=PROFILES)
    project = nightscore.Project(tmp_path)
    steps = [result["step"] for result in project.run(date=offset_day(-1))]
    assert steps[:4] == ["trained", "exported", "decision", "scored"]
    assert project.train("churn", date=str(DAY), set={"params.reg_param": 9})["version"] == 2
    assert project.promote("churn")["outcome"] == "rejected"
    assert project.promote("churn", force=True)["champion"] == 2
    assert project.rollback("churn", reason="test")["champion"] == 1
    assert project.tune("churn", trials=2, date=DAY)["trials"] == 2
    assert project.score(date=datetime(2024, 3, 10, 12))[0]["manifest"]["rows"] == 400
    assert project.monitor(date=DAY)["measured"][0]["date"] == str(DAY)
    assert project.top("churn", n=5, out=tmp_path / "top.csv")["rows"] == 5
    assert project.report(date=DAY)["file"] == str(tmp_path / "report.html")
    converted = project.convert("churn", to="spark-ml", out=tmp_path / "export")
    assert project.import_model("copy", converted["folder"])["version"] == 1
    rows = tmp_path / f"features/date={DAY}"
    project.predict("copy@challenger", input=rows, key="id", output=tmp_path / "predicted")
    assert len(pd.read_parquet(tmp_path / "predicted")) == 400

    for result, arguments in [
        (project.status(), "status"),
        (project.history("churn"), "history churn"),
        (project.compare("churn", 1, 2, date=DAY), f"compare churn 1 2 --date {DAY}"),
        (project.prune(keep="1d"), "prune --keep 1d"),
        (project.backfill(DAY, DAY, dry_run=True), f"backfill --from {DAY} --to {DAY} --dry-run"),
    ]:
        assert result == json.loads(run_command(settings, *arguments.split(), "--json"))

    write_days(
        tmp_path, 1, offset_day(1), lambda seed: make_customers(seed=seed).assign(spend=None)
    )
    with pytest.raises(PublishBlockedError, match="'spend'"):
        project.score(date=offset_day(1))
    assert "released" in project.release(date=offset_day(1))[0]["manifest"]
    production = nightscore.Project(tmp_path, profile="prod")
    assert "production" in production.score(date=DAY)[0]["folder"]
    with pytest.raises(SettingsError, match="not a date"):
        project.score(date="10/03/2024")


def test_project_init_creates_project(tmp_path):
    make_customers().to_csv(tmp_path / "rows.csv", index=False)
    project = nightscore.Project.init(tmp_path / "new", data=tmp_path / "rows.csv", label="churned")
    assert {item["level"] for item in project.check()} <= {"ok", "warning"}
    assert (project.path / "models/churned.yaml").exists()
