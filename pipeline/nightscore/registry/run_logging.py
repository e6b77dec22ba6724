"""Logs a training run's learning curves, tables and lineage to MLflow."""

import hashlib
import json
import math
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric

from nightscore.registry.store import Registry

_MAX_CURVE_STEPS = 100


def log_curves(registry: Registry, run_id: str, curves: Mapping[str, Sequence[float]]) -> None:
    """Log up to 100 evenly spaced steps of each of `curves` as metrics of the run `run_id`."""
    timestamp = int(time.time() * 1000)
    metrics = [
        Metric(re.sub(r"[^\w.-]", "_", name), curve[index], timestamp, index + 1)
        for name, curve in curves.items()
        for index in range(0, len(curve), math.ceil(len(curve) / _MAX_CURVE_STEPS))
    ]
    registry.client.log_batch(run_id, metrics=metrics)


def log_tables(registry: Registry, run_id: str, tables: Mapping[str, list[dict[str, Any]]]) -> None:
    """Log each non-empty one of `tables` as the artifact tables/NAME.json of the run `run_id`."""
    for name, table in tables.items():
        if table:
            registry.client.log_table(run_id, pd.DataFrame(table), f"tables/{name}.json")


def log_lineage(registry: Registry, run_id: str, name: str, inputs: list[dict[str, Any]]) -> None:
    """Log `inputs`, from `LabeledDataset.describe`, as the dataset `name` of the run `run_id`."""
    registry.client.log_dict(run_id, {"inputs": inputs}, "lineage.json")
    digest = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]
    dataset = Dataset(name, digest, "local", json.dumps({"uri": inputs[-1]["location"]}))
    context_tag = InputTag("mlflow.data.context", "training")
    registry.client.log_inputs(run_id, [DatasetInput(dataset, [context_tag])])
