"""Spark ML's tightly converged fits, and MLlib's saved models, are the oracles."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.functions import vector_to_array
from pyspark.mllib.classification import LogisticRegressionWithLBFGS
from pyspark.mllib.regression import LabeledPoint

import nightscore
from distributed.engine_support import SAMPLES, make_sparse_matrix, train_with_engine
from nightscore.model.vectors import VECTOR
from nightscore.tables.readers import open_source

pytestmark = pytest.mark.integration
NAMES = ["a", "b", "c", "d"]


def write_libsvm(path, matrix, labels):
    with path.open("w") as file:
        for label, row in zip(labels, matrix.toarray(), strict=True):
            print(label, *(f"{index + 1}:{row[index]}" for index in np.flatnonzero(row)), file=file)
    return path


@pytest.mark.parametrize(
    ("sample", "task", "reg_param", "elastic_net_param"),
    [
        ("sample_libsvm_data.txt", "binary", 0.3, 0.0),
        ("sample_multiclass_classification_data.txt", "multiclass", 0.05, 0.8),
        ("generated", "binary", 0.02, 0.5),
    ],
)
def test_both_engines_match_spark_ml(spark, tmp_path, sample, task, reg_param, elastic_net_param):
    path = SAMPLES / sample
    if sample == "generated":
        matrix = make_sparse_matrix(600, 2000, 8)
        rng = np.random.default_rng(0)
        labels = matrix @ rng.normal(size=2000) + rng.logistic(size=600) > 0
        path = write_libsvm(tmp_path / "wide.libsvm", matrix, labels.astype(int))
    frame = spark.read.format("libsvm").load(str(path)).coalesce(1)
    estimator = LogisticRegression(
        regParam=reg_param, elasticNetParam=elastic_net_param, tol=1e-12, maxIter=150
    )
    scored = estimator.fit(frame).transform(frame).select(vector_to_array("probability"))
    expected = np.array([row[0] for row in scored.collect()])
    params = {"reg_param": reg_param, "elastic_net_param": elastic_net_param}
    for engine in ("local", "spark"):
        model = train_with_engine(
            path, label="label", task=task, holdout=0, params=params, engine=engine
        ).model
        scores = model.predict(open_source(str(path)).read(model.feature_names))
        np.testing.assert_allclose(
            scores, expected[:, 1] if task == "binary" else expected, atol=1e-4
        )


def make_labeled_points(spark, class_count):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(1000, 4))
    margins = matrix @ rng.normal(size=(4, class_count)) + rng.gumbel(size=(1000, class_count))
    frame = pd.DataFrame(matrix, columns=NAMES).assign(label=margins.argmax(axis=1))
    points = list(map(LabeledPoint, frame.label, matrix, strict=True))
    return frame, spark.sparkContext.parallelize(points, 1).cache()


@pytest.mark.parametrize(("class_count", "intercept"), [(10, True), (2, True)])
def test_mllib_model_is_imported_and_reproduced(spark, tmp_path, class_count, intercept):
    frame, points = make_labeled_points(spark, class_count)
    mllib_model = LogisticRegressionWithLBFGS.train(
        points, numClasses=class_count, intercept=intercept, tolerance=1e-14
    )
    mllib_model.save(spark.sparkContext, str(tmp_path / "saved"))
    expected = [mllib_model.predict(row) for row in frame[NAMES].to_numpy()]
    imported = nightscore.load(tmp_path / "saved", features=NAMES)
    trained = nightscore.train(
        frame,
        "label",
        algorithm="logistic_regression",
        task="multiclass" if class_count > 2 else "binary",
        holdout=0,
        params={"fit_intercept": intercept, "tol": 1e-10},
    )
    for model in (imported, trained):
        scores = model.predict(frame)
        assert list(scores.argmax(axis=1) if class_count > 2 else scores > 0.5) == expected
    np.testing.assert_allclose(trained.predict(frame), imported.predict(frame), atol=1e-4)

    vectors = [
        {"type": 1, "size": 4, "indices": [], "values": row} for row in frame[NAMES].to_numpy()
    ]
    on_vectors = nightscore.load(tmp_path / "saved", features=["x"])
    np.testing.assert_allclose(
        on_vectors.predict(pa.table({"x": pa.array(vectors, VECTOR)})), imported.predict(frame)
    )


def test_mllib_ten_class_example_is_reproduced(spark, tmp_path):
    """The example requests ten classes on data that has two, and predicts a held-out 40%."""
    from pyspark.mllib.util import MLUtils

    points = MLUtils.loadLibSVMFile(
        spark.sparkContext, str(SAMPLES / "sample_libsvm_data.txt"), minPartitions=1
    )
    training, test = points.randomSplit([0.6, 0.4], seed=11)
    mllib_model = LogisticRegressionWithLBFGS.train(training.cache(), numClasses=10)
    mllib_model.save(spark.sparkContext, str(tmp_path / "saved"))
    names = [f"f{index}" for index in range(mllib_model.numFeatures)]
    training_rows, test_rows = (
        pd.DataFrame(
            [[point.label, *point.features.toArray()] for point in rows.collect()],
            columns=["y", *names],
        )
        for rows in (training, test)
    )
    expected = [mllib_model.predict(row) for row in test_rows[names].to_numpy()]
    imported = nightscore.load(tmp_path / "saved", features=names)
    assert list(imported.predict(test_rows).argmax(axis=1)) == expected
    params = {"fit_intercept": False}
    trained = nightscore.train(
        training_rows, "y", algorithm="logistic_regression", holdout=0, params=params
    )
    assert list(trained.predict(test_rows) > 0.5) == expected
