"""Models that Spark fitted and saved, with its own `transform` as the oracle."""

import mlflow
import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel, classification, feature, regression, tuning
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from xgboost.collective import Config
from xgboost.spark import SparkXGBClassifier, SparkXGBRegressor

import nightscore
from conversion import model_fixtures
from conversion.library_fixtures import list_neighbors
from nightscore.errors import ModelError
from nightscore.registry.flavor import save_pyfunc
from support import make_customers

LOOPBACK = Config(tracker_host_ip="127.0.0.1")
NUMERIC_COLUMNS = ["spend", "visits", "active"]


@pytest.fixture(scope="module")
def training_frame(spark):
    return spark.createDataFrame(make_frame()).repartition(1).cache()


def make_frame():
    frame = make_customers(300).astype({"active": int})
    frame["outcome"] = np.where(frame.churned, "left", np.where(frame.visits > 1, "busy", "calm"))
    return frame


def build_feature_stages(*numeric_columns):
    return [
        feature.StringIndexer(inputCol="plan", outputCol="code", handleInvalid="keep"),
        feature.OneHotEncoder(inputCol="code", outputCol="plans", dropLast=False),
        feature.Imputer(inputCol="spend", outputCol="filled", strategy="median"),
        feature.VectorAssembler(
            inputCols=["plans", "filled", *numeric_columns],
            outputCol="assembled",
            handleInvalid="keep",
        ),
    ]


def load_and_compare(spark, fitted, directory, column="probability"):
    frame = make_frame()
    frame["plan"] = frame.plan.where(frame.id % 7 > 0, "unseen")
    fitted.save(str(directory))
    model = nightscore.load(directory)
    scored = sorted(fitted.transform(spark.createDataFrame(frame)).select("id", column).collect())
    expected = np.array([row[column] for row in scored])
    model_fixtures.assert_close(
        model.predict(frame), expected[:, 1] if model.task == "binary" else expected
    )
    return model


def test_load_folds_a_logistic_pipeline_into_one_model(spark, training_frame, tmp_path):
    stages = [
        *build_feature_stages("visits", "active"),
        feature.StandardScaler(inputCol="assembled", outputCol="features", withMean=True),
        feature.StringIndexer(inputCol="outcome", outputCol="label"),
        LogisticRegression(maxIter=3, regParam=0.05, elasticNetParam=1),
    ]
    fitted = Pipeline(stages=stages).fit(training_frame)

    model = load_and_compare(spark, fitted, tmp_path / "m")

    assert model.feature_names == ["plan", *NUMERIC_COLUMNS]
    assert list(model.classes) == fitted.stages[-2].labels
    assert nightscore.load(next(tmp_path.glob("m/stages/6_*"))).feature_names == ["features"]
    squared = feature.SQLTransformer(statement="SELECT spend * spend AS spend FROM __THIS__")
    PipelineModel([squared, fitted.stages[-1]]).save(str(tmp_path / "sql"))
    with pytest.raises(ModelError, match="SQLTransformer stage cannot be reproduced"):
        nightscore.load(tmp_path / "sql")


@pytest.mark.integration
def test_load_folds_one_hot_and_imputed_columns_into_xgboost_spark_trees(
    spark, training_frame, tmp_path
):
    classifier = SparkXGBClassifier(
        features_col="assembled", label_col="churned", n_estimators=20, coll_cfg=LOOPBACK
    )
    fitted = Pipeline(stages=[*build_feature_stages("spend", "code", "visits"), classifier]).fit(
        training_frame
    )
    model = load_and_compare(spark, fitted, tmp_path / "m")
    assert set(model.feature_names) == {"plan", "spend", "visits"}


@pytest.mark.integration
def test_load_keeps_the_columns_and_sentinel_of_xgboost_spark(spark, training_frame, tmp_path):
    regressor = SparkXGBRegressor(
        features_col=NUMERIC_COLUMNS,
        label_col="churned",
        n_estimators=10,
        missing=0.0,
        coll_cfg=LOOPBACK,
    )
    model = load_and_compare(spark, regressor.fit(training_frame), tmp_path / "m", "prediction")
    actual = [(item.name, item.sentinels) for item in model.features]
    assert actual == [(name, (0,)) for name in NUMERIC_COLUMNS]


def compare_with_transform(fitted, rows, directory, column="probability", tolerance=1e-9):
    """Compare the imported model with `fitted` on the Spark DataFrame `rows`."""
    fitted.write().overwrite().save(str(directory))
    model = nightscore.load(directory)
    rows = rows.cache()
    expected = np.array([row[column] for row in fitted.transform(rows).select(column).collect()])
    expected = expected[:, 1] if model.task == "binary" else expected
    np.testing.assert_allclose(model.predict(rows.toArrow()), expected, rtol=0, atol=tolerance)
    return model


@pytest.mark.integration
@pytest.mark.parametrize(
    ("estimator_class", "params"),
    [
        (classification.GBTClassifier, {"maxIter": 3, "labelCol": "churned"}),
        (classification.RandomForestClassifier, {"numTrees": 4}),
        (classification.DecisionTreeClassifier, {"labelCol": "churned"}),
        (regression.GBTRegressor, {"maxIter": 2}),
        (regression.RandomForestRegressor, {"numTrees": 4}),
    ],
)
def test_trees_match_spark_on_their_thresholds(
    spark, training_frame, tmp_path, estimator_class, params
):
    stages = [
        *build_feature_stages("code", "visits", "active"),
        feature.StringIndexer(inputCol="outcome", outputCol="label"),
        estimator_class(featuresCol="assembled", maxDepth=4, seed=0, **params),
    ]
    fitted = Pipeline(stages=stages).fit(training_frame)
    fitted.save(str(tmp_path / "model"))
    forest = nightscore.load(tmp_path / "model").predictor.forest
    values = [*list_neighbors(forest.threshold[forest.numeric_splits]), np.nan, 0]
    rng = np.random.default_rng(0)
    frame = make_frame().sample(3000, replace=True, random_state=rng)
    frame["plan"] = frame.plan.where(frame.id % 7 > 0, "unseen")
    for name in ("spend", "visits"):
        frame[name] = rng.choice(values, len(frame))
    column = "prediction" if "Regressor" in estimator_class.__name__ else "probability"
    model = compare_with_transform(fitted, spark.createDataFrame(frame), tmp_path / "model", column)
    save_pyfunc(model, tmp_path / "pyfunc")
    pyfunc = mlflow.pyfunc.load_model(str(tmp_path / "pyfunc"))
    np.testing.assert_array_equal(pyfunc.predict(frame), model.predict(frame))


@pytest.mark.integration
def test_imported_threshold_gives_the_predictions_of_spark(training_frame, tmp_path):
    assembler = feature.VectorAssembler(inputCols=NUMERIC_COLUMNS, outputCol="features")
    rows = training_frame.fillna(0).withColumnRenamed("churned", "label")
    for classifier in (
        LogisticRegression(maxIter=2, threshold=0.3),
        classification.RandomForestClassifier(numTrees=3).setThresholds([1, 3]),
    ):
        fitted = Pipeline(stages=[assembler, classifier]).fit(rows)
        model = compare_with_transform(fitted, rows, tmp_path / "model")
        table = fitted.transform(rows).select(*NUMERIC_COLUMNS, "prediction").toArrow()
        np.testing.assert_array_equal(model.predict(table) >= model.threshold, table["prediction"])


@pytest.mark.integration
def test_models_on_a_ready_vector_column(spark, training_frame, tmp_path):
    assembler = feature.VectorAssembler(inputCols=NUMERIC_COLUMNS, outputCol="features")
    rows = assembler.transform(training_frame.fillna(0)).selectExpr("features", "churned AS label")
    scaler = feature.StandardScaler(inputCol="features", outputCol="scaled", withMean=True)
    logistic = LogisticRegression(maxIter=2)
    estimators = [
        tuning.CrossValidator(
            estimator=logistic,
            estimatorParamMaps=[{logistic.regParam: 0.1}],
            evaluator=BinaryClassificationEvaluator(),
            numFolds=2,
        ),
        Pipeline(stages=[scaler, LogisticRegression(featuresCol="scaled", maxIter=2)]),
        Pipeline(
            stages=[scaler, classification.RandomForestClassifier(featuresCol="scaled", numTrees=3)]
        ),
        SparkXGBClassifier(n_estimators=5, missing=0.0, coll_cfg=LOOPBACK),
    ]
    for estimator in estimators:
        tolerance = 1e-6 if estimator is estimators[-1] else 1e-9
        model = compare_with_transform(
            estimator.fit(rows), rows, tmp_path / "m", tolerance=tolerance
        )
        assert model.feature_names == ["features"]


@pytest.mark.integration
def test_string_indexer_on_numeric_columns(spark, training_frame, tmp_path):
    expressions = {
        "double": "visits * 1e7 + 0.1",
        "float": "CAST(visits / 10 AS FLOAT)",
        "decimal": "CAST(visits / 4 AS DECIMAL(38, 18))",
        "whole": "CAST(active AS DECIMAL(38, 0))",
    }
    columns = [f"{expression} AS `{name}`" for name, expression in expressions.items()]
    rows = training_frame.selectExpr(*columns, "churned AS label")
    codes = [f"{name}_code" for name in expressions]
    stages = [
        feature.StringIndexer(inputCols=list(expressions), outputCols=codes),
        feature.VectorAssembler(inputCols=codes, outputCol="features"),
        LogisticRegression(maxIter=2),
    ]
    compare_with_transform(Pipeline(stages=stages).fit(rows), rows, tmp_path / "model")
