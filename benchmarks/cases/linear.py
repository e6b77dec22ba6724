"""Logistic regression, files to files, on the reference table."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.functions import vector_to_array
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

import commands
from harness import Comparison, assert_same_scores, measure_seconds
from nightscore.model.features import Feature
from nightscore.model.linear import LinearPredictor
from nightscore.model.model import Model
from nightscore.model.storage import save_model
from workloads import get_reference_table, get_table


def run() -> Iterator[Comparison]:
    spark = commands.start_spark()
    table, warm_up = get_reference_table(), get_table("warm-up", 200_000, 2)
    names = spark.read.parquet(str(table)).columns[1:]

    def assemble_features(directory: Path) -> DataFrame:
        frame = spark.read.parquet(str(directory)).fillna(0)
        return VectorAssembler(inputCols=names, outputCol="features").transform(frame)

    label = (sql.col("f0") + sql.randn(0) > 0).cast("double")
    fitted = LogisticRegression(maxIter=5).fit(
        assemble_features(warm_up).withColumn("label", label)
    )
    coefficients, intercepts = fitted.coefficientMatrix.toArray(), fitted.interceptVector.toArray()
    linear = LinearPredictor(coefficients, intercepts, np.zeros(len(names)))

    with TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        path = root / "linear.json"
        save_model(Model(tuple(map(Feature, names)), linear, (0, 1)), path)

        def transform(directory: Path) -> None:
            score = vector_to_array("probability")[1].alias("linear")
            scores = fitted.transform(assemble_features(directory)).select("key", score)
            scores.write.parquet(str(root / "peer"), mode="overwrite")

        commands.predict([path], warm_up, root / "nightscore")
        transform(warm_up)
        seconds = measure_seconds(lambda: commands.predict([path], table, root / "nightscore"), 3)
        peer_seconds = measure_seconds(lambda: transform(table), 3)
        assert_same_scores(root / "nightscore", root / "peer", ["linear"], 1e-9)
    yield Comparison("nightscore predict", seconds, "Spark ML transform", peer_seconds, 4)
