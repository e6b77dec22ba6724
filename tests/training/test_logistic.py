"""Spark ML's own estimator is the oracle."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.linalg import Vectors

from distributed.engine_support import train_with_engine
from training.fitting_support import fit_table


@pytest.mark.parametrize(
    ("class_count", "params"),
    [
        (2, {}),
        (2, {"reg_param": 0.05, "standardization": False, "fit_intercept": False}),
        (2, {"reg_param": 0.03, "elastic_net_param": 0.7}),
        (3, {"reg_param": 0.05}),
    ],
)
def test_fit_matches_spark_ml(spark, class_count, params):
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(300, 3)) * [1, 5, 0.3] + [0, 2, 0]
    plan = rng.choice(["a", "b", "c"], 300)
    odds = numbers[:, 0] + 0.2 * numbers[:, 1] + (plan == "a") + rng.logistic(size=300)
    frame = pd.DataFrame(numbers, columns=["x", "y", "z"]).assign(
        constant=3.0, plan=plan, w=rng.uniform(0.5, 2, 300), id=range(300)
    )
    frame["churned"] = np.digitize(odds, [0, 2][: class_count - 1])
    model = fit_table(
        frame,
        algorithm="logistic_regression",
        task="binary" if class_count == 2 else "multiclass",
        weight="w",
        holdout=0,
        params=params | {"tol": 1e-9},
    )

    matrix = np.column_stack([numbers, frame.constant, pd.get_dummies(plan)])
    rows = zip(map(Vectors.dense, matrix), frame.churned.tolist(), frame.w.tolist(), strict=True)
    spark_model = LogisticRegression(
        regParam=params.get("reg_param", 0),
        elasticNetParam=params.get("elastic_net_param", 0),
        standardization=params.get("standardization", True),
        fitIntercept=params.get("fit_intercept", True),
        weightCol="w",
        tol=1e-10,
    ).fit(spark.createDataFrame(list(rows), ["features", "label", "w"]).coalesce(1))
    expected = np.array([spark_model.predictProbability(Vectors.dense(row)) for row in matrix[:40]])
    # Both solvers stop a little short of the optimum.
    np.testing.assert_allclose(
        model.predict(frame[:40]), expected[:, 1] if class_count == 2 else expected, atol=1e-4
    )
    if "elastic_net_param" in params:
        zeros = spark_model.coefficientMatrix.toArray() == 0
        np.testing.assert_array_equal(model.predictor.coefficients == 0, zeros)


def test_absent_libsvm_entry_scores_as_zero(tmp_path):
    (path := tmp_path / "rows.libsvm").write_text("1 1:5\n0 1:4\n0\n0 1:1\n1 1:3\n1\n")
    model = train_with_engine(path, label="label", holdout=0).model
    absent, zero = model.predict(pd.DataFrame({"f1": [np.nan, 0]}))
    assert absent == zero


def test_fit_is_accurate_with_large_mean_small_variance_and_nulls():
    rng = np.random.default_rng(1)
    noise = rng.normal(size=2000)
    frame = pd.DataFrame({"id": range(2000), "x": np.where(noise > 2, np.nan, noise)})
    frame["churned"] = noise + rng.logistic(size=2000) > 0
    shifted = frame.assign(x=1e6 + 0.03 * frame.x)
    scores, shifted_scores = (
        fit_table(rows, algorithm="logistic_regression").predict(rows) for rows in (frame, shifted)
    )
    np.testing.assert_allclose(shifted_scores, scores, atol=1e-6)
