"""init, check, --set, tune and compare, and training and scoring on text files."""

import json
import socket
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from nightscore.cli import app
from nightscore.config.overrides import apply_overrides
from nightscore.config.project import load_project
from nightscore.context import Context
from nightscore.dataset import memory
from nightscore.errors import DataError, SettingsError
from nightscore.model.storage import save_model
from nightscore.registry.store import Registry
from nightscore.scaffold.project import create_project
from nightscore.steps.check import check_project
from nightscore.steps.compare import compare_versions
from nightscore.steps.predict import predict_to_directory
from nightscore.steps.train import train_model, train_without_registering
from nightscore.steps.training_data import open_dataset
from nightscore.tables.formats import text
from nightscore.training.fit import fit_and_evaluate
from nightscore.training.preparation import load_problem
from nightscore.training.tuning import search_params
from support import CHURN, DAY, LINEAR, REPOSITORY, make_customers, write_days, write_parquet

UNDATED = CHURN | {"data": "labelled"}


def load_model_problem(project, name="churn"):
    dataset = open_dataset(Context(project), name, DAY)
    return load_problem(dataset, project.get_model(name), project.get_model_keys(name))


def get_check_messages(project, level):
    return "\n".join(
        f"{item.subject}: {item.message}"
        for item in check_project(Context(project), DAY)
        if item.level == level
    )


@pytest.mark.parametrize(
    ("label", "task", "positive"),
    [
        (["Yes", "no", "YES", ""], "binary", None),
        (["stayed", "left: 'early'", "stayed", "stayed"], "binary", "left: 'early'"),
        ([3, 1, 2, 2], "multiclass", None),
        ([0.5, 1.5, 2.5, 9], "regression", None),
    ],
)
def test_init_creates_trainable_project(tmp_path, label, task, positive):
    frame = make_customers().drop(columns="churned")
    frame = frame.assign(email=frame.id.map("u{}@x".format), age=["30", "41"] * 199 + ["7", "old"])
    frame["a: #b"] = label * 100
    frame.to_csv(tmp_path / "my data.csv")
    created = create_project(tmp_path / "new", str(tmp_path / "my data.csv"), "A: #B")

    project = load_project(created.directory)
    settings = project.get_model("a_b")
    assert (settings.task, settings.positive, created.key) == (task, positive, "id")
    assert settings.exclude == ["email", "age"]
    assert "'age' contains 'old'" in created.notes[2]
    model = fit_and_evaluate(load_model_problem(project, "a_b")).model
    assert model.feature_names == ["spend", "visits", "active", "plan"]
    for template in [*REPOSITORY.glob("dags/*.py"), *REPOSITORY.glob("jobs/*.py")]:
        assert (
            created.directory / template.relative_to(REPOSITORY)
        ).read_text() == template.read_text()


def test_init_never_overwrites_and_writes_nothing_on_error(tmp_path):
    make_customers().to_parquet(tmp_path / "rows.parquet")
    with pytest.raises(DataError, match="Did you mean 'churned'"):
        create_project(tmp_path / "new", str(tmp_path / "rows.parquet"), "churn")
    assert not (tmp_path / "new").exists()
    assert list(load_project(create_project(tmp_path / "new").directory).models) == ["model"]
    with pytest.raises(SettingsError, match="exists already"):
        create_project(tmp_path / "new", str(tmp_path / "rows.parquet"), "churned")


def test_check_reports_leakage_and_schema_differences(make_project):
    project = make_project({"churn": CHURN, "typo": CHURN | {"params": {"depth": 1}}})
    write_days(
        project.root, 2, make=lambda seed: make_customers(seed=seed).eval("fee = churned * 25")
    )
    today = make_customers().drop(columns="visits").assign(spend="much", fee=0)
    write_parquet(project.root / f"features/date={DAY}", today)
    assert "churn: 'fee' alone predicts 'churned' with an AUC of 1.00" in get_check_messages(
        project, "warning"
    )
    typo, retyped, absent = get_check_messages(project, "error").splitlines()
    assert "model typo: XGBoost has no parameter 'depth'" in typo
    assert "differs from churn's training data: Column 'spend' has the type" in retyped
    assert "'visits' is missing" in absent


def test_check_reports_invalid_exports_and_segments(make_project):
    segmented = CHURN | {"gate": {"segments": {"plans": 0.1}}}
    project = make_project({"churn": CHURN | {"exports": ["spark-ml"]}, "other": segmented})
    write_days(project.root, 2)
    export, segment = get_check_messages(project, "error").splitlines()
    assert "spark-ml does not support xgboost" in export
    assert "gate.segments: Column 'plans' is missing" in segment


def test_check_reports_unavailable_services(make_project, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as listener:  # bound but not listening, so connections are refused
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        down = {"tracking": f"http://{address}", "spark": {"master": f"spark://{address}"}}
        errors = get_check_messages(make_project({"churn": CHURN}, **down), "error")
    assert f"MLflow at http://{address}" in errors
    assert f"spark://{address} does not answer" in errors


def test_check_writes_no_files(tmp_path):
    frame = make_customers().assign(spend=0)
    frame.to_csv(tmp_path / "rows.csv", index=False)
    project = load_project(
        create_project(tmp_path, str(tmp_path / "rows.csv"), "churned").directory
    )
    before = set(tmp_path.rglob("*"))
    assert {finding.level for finding in check_project(Context(project))} == {"ok"}
    assert set(tmp_path.rglob("*")) == before


def test_apply_overrides_changes_settings(make_project):
    project = make_project({"churn": CHURN})
    changes = ["params.max_depth=8", "params.eta=null", "exclude=[a, b]", "read.delimiter=|"]
    changed = apply_overrides(project, "churn", [*changes, "data={date}/x"]).get_model("churn")
    assert changed.params == {"num_boost_round": 25, "max_depth": 8}
    assert (changed.exclude, changed.read.delimiter, changed.data) == (["a", "b"], "|", "{date}/x")
    for override, message in (("holdot=0", "Did you mean 'holdout'"), ("seed", "not KEY=VALUE")):
        with pytest.raises(SettingsError, match=message):
            apply_overrides(project, "churn", [override])


def test_train_without_registering_logs_artifacts(make_project):
    project = make_project({"churn": UNDATED})
    write_parquet(project.root / "labelled", make_customers().rename(columns={"spend": r"$\bad{$"}))
    run_id = train_without_registering(Context(project), "churn").run_id
    registry = Registry(project)
    assert registry.find_version_by_alias("churn", "challenger") is None
    logged = {
        artifact.path
        for directory in ("plots", "tables")
        for artifact in registry.client.list_artifacts(run_id, directory)
    }
    plots = ["calibration", "confusion", "importances", "learning_curves", "lift", "roc"]
    assert {"tables/deciles.json", *(f"plots/{name}.png" for name in plots)} <= logged
    assert len(registry.client.get_metric_history(run_id, "stopping_logloss")) == 25


def test_compare_evaluates_rows_unseen_by_all_versions(make_project):
    project = make_project({"churn": CHURN | {"holdout": "2d"}})
    write_days(project.root, 5)
    train_model(Context(project), "churn", DAY)
    changed = apply_overrides(project, "churn", ["features=[active]", "holdout=1d"])
    train_model(Context(changed), "churn", DAY)
    comparison = compare_versions(Context(project), ["churn"])
    better, worse = comparison.candidates
    assert (comparison.row_count, better.version, worse.aliases) == (400, 1, ["challenger"])
    assert better.metrics["positive_rate"] == worse.metrics["positive_rate"]
    assert compare_versions(Context(project), ["churn", "2", "1"]) == comparison
    assert compare_versions(Context(project), ["churn@challenger", "models:/churn/1"]) == comparison


def test_tune_prints_yaml_and_logs_child_runs(make_project, monkeypatch):
    project = make_project({"churn": UNDATED | {"params": {"max_depth": 10, "eta": 0.05}}})
    write_parquet(project.root / "labelled", make_customers(1000))
    monkeypatch.chdir(project.root)
    output = CliRunner().invoke(app, ["tune", "churn", "--trials", "12", "--verbose"]).stdout
    file = project.root / "models/churn.yaml"
    file.write_text(f"algorithm: xgboost\ndata: labelled\nlabel: churned\n{output}")

    registry = Registry(project)
    *trials, parent = registry.client.search_runs([registry.get_experiment_id("churn")])
    assert [run.data.tags["mlflow.parentRunId"] for run in trials] == [parent.info.run_id] * 12
    assert {run.data.tags["pruned"] for run in trials} == {"true", "false"}
    assert parent.data.metrics["tuning_log_loss"] < trials[-1].data.metrics["tuning_log_loss"]
    saved_params = load_project().get_model("churn").params
    assert {
        name: str(value) for name, value in saved_params.items()
    }.items() <= parent.data.params.items()
    assert saved_params["eta"] == 0.05 and "subsample" in saved_params


@pytest.mark.parametrize("model", [CHURN, LINEAR])
def test_tune_ignores_holdout_labels(make_project, model):
    project = make_project({"churn": model})
    write_days(project.root, 5)
    problem = load_model_problem(project)
    flipped = replace(problem, targets=problem.targets ^ problem.split.holdout_mask)
    assert list(search_params(problem, 3)) == list(search_params(flipped, 3))


def test_load_problem_rejects_data_exceeding_memory_unless_sampled(make_project, monkeypatch):
    project = make_project({"churn": UNDATED | {"holdout": 0.05}})
    write_parquet(project.root / "labelled", make_customers(20_000).drop(columns="id"))
    uncapped = load_model_problem(project)
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 501e6)
    with pytest.raises(DataError, match=r"about 20,000 rows .*sample: {max_rows"):
        load_model_problem(project)
    capped = load_model_problem(apply_overrides(project, "churn", ["sample.max_rows=2000"]))
    assert (~capped.split.holdout_mask).sum() == 2000
    assert (
        capped.data.filter(capped.split.holdout_mask)
        .table["visits"]
        .equals(uncapped.data.filter(uncapped.split.holdout_mask).table["visits"])
    )
    assert capped.data.table["churned"].to_pylist() == capped.targets.tolist()


def test_all_file_formats_train_same_model(make_project):
    def train_and_predict(write, suffix):
        project = make_project({"churn": CHURN | {"data": f"d/{{date}}.{suffix}"}})
        (project.root / "d").mkdir(exist_ok=True)
        for day in (8, 9, 10):
            frame = make_customers(seed=day).round(4)
            write(
                frame.assign(plan=None) if day == 8 else frame,
                project.root / f"d/2024-03-{day:02}.{suffix}",
            )
        return fit_and_evaluate(load_model_problem(project)).model.predict(make_customers())

    expected = train_and_predict(pd.DataFrame.to_parquet, "parquet")
    as_csv = train_and_predict(
        lambda f, path: f.to_csv(path, sep=";", decimal=",", na_rep=" "), "csv.gz"
    )
    as_json = train_and_predict(
        lambda f, path: f.to_json(path, orient="records", lines=True), "jsonl"
    )
    np.testing.assert_array_equal([as_csv, as_json], [expected, expected])


def test_text_files_score_on_spark_as_in_training(spark, make_project, monkeypatch):
    project = make_project({"churn": LINEAR | {"data": "rows.svm", "label": "label"}})
    root = project.root
    (root / "rows.svm").write_text("1 2:1\n1 2:1 5:1\n0 5:1\n0\n" * 50)
    sparse = fit_and_evaluate(load_model_problem(project)).model
    save_model(sparse, root / "sparse.json")
    (root / "new.svm").write_text("0 2:0 9:4\n0\n0 2:1\n")
    predict_to_directory(
        [str(root / "sparse.json")], str(root / "new.svm"), ["row_number"], str(root / "a")
    )
    zero, absent, one = pd.read_parquet(root / "a").sort_values("row_number")["sparse"]
    assert zero == absent < 0.01 < 0.99 < one

    project = make_project({"churn": UNDATED})
    write_parquet(root / "labelled", make_customers())
    model = fit_and_evaluate(load_model_problem(project)).model
    frame = make_customers(100_000, seed=1)
    save_model(model, root / "churn.json")
    frame["id"] = frame.id.map("{:025}".format)
    frame.rename(columns=str.upper).to_csv(root / "large.csv", index=False)
    monkeypatch.setattr(text, "BLOCK_BYTES", 1 << 19)
    predict_to_directory(
        [str(root / "churn.json")], str(root / "large.csv"), ["id"], str(root / "b")
    )
    scores = pd.read_parquet(root / "b").sort_values("ID")
    assert len(list((root / "b").glob("*.parquet"))) == 2
    assert list(scores.ID) == list(frame.id)
    np.testing.assert_array_equal(scores.churn, model.predict(frame))
    assert json.loads((root / "b/_manifest.json").read_text())["route"] == "files"
