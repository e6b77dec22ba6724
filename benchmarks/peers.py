"""The other ways to score Parquet files on Spark, each at its best settings."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xgboost
from pyspark.ml.functions import vector_to_array
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from workloads import get_cached_path, to_matrix

BATCH_ROWS = 65_536
COLUMNS = ["key", *(f"f{index}" for index in range(50))]
Predictor = Callable[[np.ndarray], np.ndarray]


@cache
def load_inplace_predictor(path: Path) -> Predictor:
    booster = xgboost.Booster(model_file=path)
    booster.set_param("nthread", 1)
    return lambda matrix: booster.inplace_predict(matrix, validate_features=False)


@cache
def load_onedal_predictor(path: Path) -> Predictor:
    import daal4py

    daal4py.daalinit(1)
    model = daal4py.mb.convert_model(xgboost.Booster(model_file=path))
    if model.n_classes_ > 2:
        return model.predict_proba
    return lambda matrix: model.predict_proba(matrix)[:, 1]


PREDICTOR_NAMES = {load_inplace_predictor: "inplace_predict", load_onedal_predictor: "oneDAL"}


def has_onedal() -> bool:
    from importlib.util import find_spec

    return find_spec("daal4py") is not None


def score_with_spark_udf(frame: DataFrame, models: Sequence[Path]) -> DataFrame:
    import mlflow

    def build_score_column(path: Path) -> Any:
        directory = get_cached_path(
            f"pyfunc/{path.stem}",
            lambda output: mlflow.xgboost.save_model(
                xgboost.Booster(model_file=path), output, pip_requirements=[]
            ),
        )
        udf = mlflow.pyfunc.spark_udf(frame.sparkSession, str(directory), "float", "local")
        return udf(sql.struct(*frame.columns[1:])).alias(path.stem)

    return frame.select("key", *map(build_score_column, models))


def _transform_with_xgboost_spark(frame: DataFrame, path: Path, **params: Any) -> DataFrame:
    from xgboost.spark import SparkXGBClassifier, SparkXGBClassifierModel

    classifier = xgboost.XGBClassifier()
    classifier.load_model(path)
    # Of its two input forms, a list of columns is faster than a vector.
    estimator = SparkXGBClassifier(features_col=classifier.get_booster().feature_names, **params)
    return estimator._copyValues(SparkXGBClassifierModel(classifier)).transform(frame)


def score_with_xgboost_spark(frame: DataFrame, models: Sequence[Path]) -> DataFrame:
    for path in models:
        scored = _transform_with_xgboost_spark(frame, path)
        frame = scored.select(*frame.columns, vector_to_array("probability")[1].alias(path.stem))
    return frame.select("key", *(path.stem for path in models))


def explain_with_xgboost_spark(frame: DataFrame, path: Path) -> DataFrame:
    scored = _transform_with_xgboost_spark(frame, path, pred_contrib_col="contributions")
    return scored.select("key", sql.col("contributions")[0].alias("contributions"))


def _score(batch: pa.RecordBatch, load_predictor: Any, models: Sequence[Path]) -> pa.RecordBatch:
    matrix = to_matrix(batch.drop_columns("key"))
    scores = {path.stem: np.asarray(load_predictor(path)(matrix), np.float32) for path in models}
    return pa.record_batch({"key": batch["key"], **scores})


def score_with_map_in_arrow(
    frame: DataFrame, models: Sequence[Path], load_predictor: Any
) -> DataFrame:
    def score(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        return (_score(batch, load_predictor, models) for batch in batches)

    return frame.mapInArrow(score, ", ".join(["key long", *(f"{p.stem} float" for p in models)]))


def score_with_arrow_tasks(
    spark: SparkSession, directory: Path, models: Sequence[Path], load_predictor: Any, output: Path
) -> None:
    """The best hand-built job: each task reads its files with Arrow, and writes its own."""

    def score(files: Iterator[Path]) -> None:
        for file in files:
            batches = pq.ParquetFile(file).iter_batches(BATCH_ROWS, None, COLUMNS, False)
            table = pa.Table.from_batches(
                _score(batch, load_predictor, models) for batch in batches
            )
            pq.write_table(table, output / f"{uuid.uuid4().hex}.parquet", use_dictionary=False)

    output.mkdir()
    context = spark.sparkContext
    files = sorted(directory.glob("*.parquet"))
    context.parallelize(files, context.defaultParallelism).foreachPartition(score)
