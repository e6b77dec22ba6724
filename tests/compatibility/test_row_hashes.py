"""A stored version's holdout still selects the rows that it selected in release 0.1.0.

The tag `nightscore.training` defines a holdout by a hash of its `identity` columns. If the hash
changes, the gate evaluates old versions on their training rows. Here the model predicts 0 and the
label is the row index, so `compare` gives the holdout's row count and the sum of its indices.
"""

import json
from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xgboost

from compatibility.scenario import create_mlflow_client, run_json, write_json

INDICES = range(300)
TIMESTAMPS = [datetime(2024, 1, 1) + timedelta(minutes=index) for index in INDICES]
SPARK_VECTOR_TYPE = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)
COLUMNS = {
    "integer": pa.array([index - 20 for index in INDICES], pa.int32()),
    "padded": [f"{index - 20:05}" for index in INDICES],
    "whole_float": [float(index - 20) for index in INDICES],
    "float": [index / 7 if index % 10 else None for index in INDICES],
    "text": [f"clienté-{index}" if index % 10 else None for index in INDICES],
    "repeated": [index % 50 for index in INDICES],
    "boolean": [index % 3 == 0 for index in INDICES],
    "decimal": [Decimal(index) / 4 for index in INDICES],
    "day": [date(2024, 1, 1) + timedelta(index) for index in INDICES],
    "timestamp": pa.array(TIMESTAMPS, pa.timestamp("ns")),
    "binary": [index.to_bytes(2) for index in INDICES],
    "vector": pa.array(
        [{"type": 1, "values": [index / 2, 0.0, 1.0]} for index in INDICES], SPARK_VECTOR_TYPE
    ),
}
# (identity, is_keyed): (row count, sum of row indices)
RELEASED_HOLDOUTS = {
    ("integer", True): (95, 13362),
    ("padded", True): (95, 13362),
    ("whole_float", True): (95, 13362),
    ("float", True): (121, 16854),
    ("text", True): (104, 14835),
    ("repeated", True): (96, 14292),
    ("day", True): (85, 12664),
    ("timestamp", True): (90, 12774),
    ("binary", True): (91, 13408),
    ("text integer", True): (104, 15464),
    ("integer", False): (95, 14706),
    ("repeated", False): (89, 11695),
    ("vector", False): (89, 13744),
    ("text float boolean decimal", False): (81, 12256),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A project with undated labels, and one version that predicts 0 for every row."""
    root = tmp_path_factory.mktemp("row_hashes")
    zeros = np.zeros(len(INDICES))
    table = pa.table(COLUMNS | {"feature": zeros, "target": list(map(float, INDICES))})
    pq.write_table(table, root / "labels.parquet")
    job = {"input": "labels.parquet", "keys": ["integer"], "models": ["zero"], "output": "scores"}
    write_json(root / "nightscore.yaml", {"jobs": {"customers": job}})
    write_json(
        root / "models/zero.yaml",
        {"algorithm": "xgboost", "task": "regression", "data": "labels.parquet", "label": "target"},
    )
    matrix = xgboost.DMatrix(zeros[:, None], zeros, feature_names=["feature"])
    xgboost.train({"base_score": 0, "nthread": 1}, matrix, 1).save_model(root / "booster.json")
    run_json(root, "import zero booster.json")
    return root


@pytest.mark.parametrize(("identity", "is_keyed"), RELEASED_HOLDOUTS)
def test_stored_holdout_selects_released_rows(root, identity, is_keyed):
    exposure = {
        "through": None,
        "identity": identity.split(),
        "held_fraction": 0.3,
        "is_keyed": is_keyed,
    }
    tag = {"format": 1, "day": "2024-03-04", "exposure": exposure, "constant": [0.0]}
    client = create_mlflow_client(root)
    client.set_model_version_tag("zero", "1", "nightscore.training", json.dumps(tag))

    result = run_json(root, "compare zero 1")

    index_sum = round(result["contenders"][0]["metrics"]["mae"] * result["rows"])
    assert (result["rows"], index_sum) == RELEASED_HOLDOUTS[identity, is_keyed]
