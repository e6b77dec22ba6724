"""Collects a project's JSON documents, and describes their structure without their values."""

import json

from mlflow.artifacts import load_dict

from compatibility.scenario import RELEASED_DATE, create_mlflow_client


def list_key_paths(document, prefix=""):
    """Return the set of dotted key paths in `document`, where `[]` stands for any list item."""
    if isinstance(document, list):
        return {path for item in document for path in list_key_paths(item, f"{prefix}[]")}
    if not isinstance(document, dict):
        return set()
    paths = set()
    for key, value in document.items():
        path = f"{prefix}.{key}".removeprefix(".")
        paths |= {path} | list_key_paths(value, path)
    return paths


def search_runs(client, experiment_name, tag=None):
    """Return the MLflow runs of `experiment_name`, or with `tag` only those that have it."""
    experiment = client.get_experiment_by_name(experiment_name)
    runs = client.search_runs([experiment.experiment_id])
    return [run for run in runs if tag is None or tag in run.data.tags]


def collect_documents(root, results):
    """Return, by name, the --json `results` and each kind of JSON that `root` stores."""
    documents = dict(results)
    for step in documents.pop("run"):
        documents.setdefault(f"run {step['step']}", []).append(step)

    client = create_mlflow_client(root)
    churn = client.get_model_version("churn", "1")
    linear = client.get_model_version("linear", "1")
    history = client.get_run(client.get_registered_model("churn").tags["nightscore.history"])
    blocks = search_runs(client, "nightscore/jobs/nightscore.customers", "nightscore.block")
    parquet_manifest = root / f"scores/date={RELEASED_DATE}/_manifest.json"
    [delta_manifest] = root.glob(f"delta_scores/_nightscore/date={RELEASED_DATE}/*.json")
    return documents | {
        "stored parquet manifest": json.loads(parquet_manifest.read_text()),
        "stored delta manifest": json.loads(delta_manifest.read_text()),
        "stored training tag": json.loads(churn.tags["nightscore.training"]),
        "stored gate tag": json.loads(churn.tags["nightscore.gate"]),
        "stored history entry": json.loads(history.data.params["000000"]),
        "stored block": json.loads(blocks[0].data.tags["nightscore.block"]),
        "stored xgboost model": load_dict(f"{churn.source}/data/model.json"),
        "stored linear model": load_dict(f"{linear.source}/data/model.json"),
        "stored baseline": load_dict(f"{churn.source}/baseline.json"),
    }
