"""The registered model, as MLflow's own loaders see it."""

import subprocess
import sys

import mlflow
import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F
from sklearn.metrics import roc_auc_score

from nightscore.context import Context
from nightscore.model_refs import load_version
from nightscore.registry.flavor import save_pyfunc
from nightscore.registry.store import Registry
from nightscore.steps.train import train_model
from support import CHURN, DAY, LINEAR, convert_booster, make_customers, train_booster, write_days

_WITHOUT_NIGHTSCORE = """
import importlib.util, pathlib, sys
sys.path[:] = [path for path in sys.path if not pathlib.Path(path, "nightscore/model").exists()]
assert not getattr(importlib.util.find_spec("nightscore"), "origin", None)
sys.modules["xgboost"] = None
import mlflow, numpy, pandas
numpy.save("scores.npy", mlflow.pyfunc.load_model(sys.argv[1]).predict(pandas.read_parquet("rows")))
"""


@pytest.fixture
def register_trained(make_project, tmp_path):
    def register_model(settings):
        write_days(tmp_path)
        project = make_project({"churn": settings})
        registry = Registry(project)
        version = registry.get_version("churn", train_model(Context(project), "churn", DAY).version)
        uri = registry.client.get_model_version_download_uri("churn", "1")
        return uri, load_version(registry, version).model

    return register_model


@pytest.fixture
def rows():
    """Training saw no null among the integers. Here the last row has one."""
    frame = make_customers(300, seed=1).astype({"visits": "Int64"})
    frame.loc[299, "visits"] = None
    return frame.assign(id=2**63 - 300 + np.arange(300))


@pytest.mark.parametrize("settings", [CHURN, LINEAR], ids=["xgboost", "linear"])
def test_load_model_matches_model_predict(register_trained, rows, settings):
    uri, model = register_trained(settings)
    loaded = mlflow.pyfunc.load_model(uri)
    for frame in (rows, rows.astype({"visits": float}), rows[rows.columns[::-1]]):
        np.testing.assert_array_equal(loaded.predict(frame), model.predict(rows))
    assert roc_auc_score(rows.churned, loaded.predict(rows)) > 0.8


@pytest.mark.parametrize(
    "settings",
    [CHURN, LINEAR | {"task": "multiclass", "label": "plan"}],
    ids=["binary", "multiclass"],
)
def test_spark_udf_matches_model_predict(register_trained, rows, spark, tmp_path, settings):
    uri, model = register_trained(settings)
    rows.to_parquet(tmp_path / "rows")
    score = mlflow.pyfunc.spark_udf(spark, uri)(F.struct(*model.feature_names))
    frame = spark.read.parquet(str(tmp_path / "rows")).repartitionByRange(2, "id")
    scored = pd.DataFrame(frame.select("id", score).sort("id").collect(), columns=["id", "score"])
    assert scored.id.tolist() == rows.id.tolist()
    np.testing.assert_array_equal(scored.score.tolist(), model.predict(rows))


@pytest.mark.parametrize("booster", ["gbtree", "gblinear"])
def test_pyfunc_requires_xgboost_only_if_xgboost_scores_it(tmp_path, booster):
    model = convert_booster(train_booster(np.eye(2), [0, 1], booster=booster))
    save_pyfunc(model, tmp_path / "model")
    requires_xgboost = "xgboost==" in (tmp_path / "model/requirements.txt").read_text()
    assert requires_xgboost == (booster == "gblinear")


def test_pyfunc_loads_without_nightscore_and_xgboost(register_trained, rows, tmp_path):
    uri, model = register_trained(CHURN)
    rows.to_parquet(tmp_path / "rows")
    subprocess.run([sys.executable, "-c", _WITHOUT_NIGHTSCORE, uri], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "scores.npy"), model.predict(rows))
