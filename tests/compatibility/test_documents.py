"""Results and stored records keep the names of release 0.1.0. They may gain others.

`released_keys.json` is frozen. For each document, it maps a key path to the keys below it.
"""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from compatibility.key_paths import collect_documents, list_key_paths, search_runs
from compatibility.scenario import RELEASED_DATE, create_mlflow_client

RELEASED_KEYS = json.loads(Path(__file__).with_name("released_keys.json").read_text())


@pytest.fixture(scope="module")
def documents(shared_project):
    return collect_documents(shared_project.root, shared_project.results)


@pytest.fixture(scope="module")
def client(shared_project):
    return create_mlflow_client(shared_project.root)


def list_metric_names(runs):
    return {name for run in runs for name in run.data.metrics}


@pytest.mark.parametrize("name", RELEASED_KEYS)
def test_document_has_released_keys(documents, name):
    expected = {
        f"{parent}.{key}".removeprefix(".")
        for parent, keys in RELEASED_KEYS[name].items()
        for key in keys.split()
    }

    assert expected - list_key_paths(documents[name]) == set()


def test_results_keep_enumerated_values(documents):
    actions = [entry["action"] for entry in documents["history"]]
    findings = {
        (finding["check"], finding["level"])
        for finding in documents["stored parquet manifest"]["checks"]
    }

    assert actions == ["promoted", "promoted", "rolled back"]
    assert documents["promote"]["outcome"] == "promoted"
    assert documents["promote rejected"]["outcome"] == "rejected"
    assert {day["state"] for day in documents["backfill"]} == {"to score", "up to date"}
    assert {alert["kind"] for alert in documents["status"]["alerts"]} >= {"blocked", "stale"}
    assert findings >= {("null_keys", "released"), ("constant_feature", "released")}


def test_registry_keeps_aliases_and_tags(client):
    model = client.get_registered_model("churn")
    versions = [client.get_model_version("churn", number) for number in "123"]
    history = client.get_run(model.tags["nightscore.history"]).data
    decisions = [version.tags["nightscore.decision"] for version in versions]

    assert int(model.aliases["champion"]) == 1
    assert int(model.aliases["challenger"]) == 3
    assert decisions == ["promoted", "withdrawn", "rejected"]
    assert "nightscore.digest" in versions[0].tags
    assert "nightscore.imported" in client.get_model_version("imported", "1").tags
    assert sorted(history.params) == ["000000", "000001", "000002"]
    assert history.tags["nightscore.applied"] == "3"


def test_runs_keep_parameter_and_metric_names(client):
    training = client.get_run(client.get_model_version("churn", "1").run_id)
    accuracy_runs = search_runs(client, "nightscore/churn", "nightscore.accuracy")
    [accuracy] = accuracy_runs

    assert client.get_experiment(training.info.experiment_id).name == "nightscore/churn"
    assert training.data.params["label"] == "churned"
    assert {"auc", "log_loss", "holdout_rows"} <= set(training.data.metrics)
    assert {"daily_auc", "tuning_auc", "tuning_log_loss"} <= list_metric_names(
        search_runs(client, "nightscore/linear")
    )
    assert accuracy.data.tags["nightscore.accuracy"] == "nightscore.customers"
    assert "nightscore.format" in accuracy.data.tags
    assert {"auc", "holdout_auc", "version", "rows", "source"} <= list_metric_names(accuracy_runs)


def test_outputs_keep_file_and_column_names(shared_project):
    partition = shared_project.root / f"scores/date={RELEASED_DATE}"
    delta_table = DeltaTable(shared_project.root / "delta_scores")
    delta_columns = [field.name for field in delta_table.schema().fields]
    top_columns = pq.read_schema(shared_project.root.parent / "top.parquet").names

    assert (partition / "_SUCCESS").is_file()
    assert pq.read_table(partition, partitioning=None).column_names == [
        "id",
        "churn",
        "churn_version",
    ]
    assert sorted(delta_columns) == ["date", "id", "imported", "imported_version"]
    assert "nightscore.format" in delta_table.metadata().configuration
    assert delta_table.transaction_version(f"nightscore/{RELEASED_DATE}") is not None
    assert {"rank", "id", "churn", "reason_1", "reason_1_effect"} <= set(top_columns)
