"""Scores Parquet files with a saved Spark model, through the loader that its users will call.

It also runs as a script, in an interpreter that has PySpark and no nightscore and may be old. The
argument is a JSON file with Spark's `conf` and a list of `requests` for `score_tables`.
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

ROW_NUMBER_COLUMN = "row number of nightscore"
FAILURE_PREFIX = "The loader failed: "
SCORES_FILE = "scores.json"  # written beside the argument


def load_transform(spark: Any, class_name: str, path: str, in_jvm: bool) -> Any:
    """Load the model of `class_name` at `path` into `spark`, and return its `transform` function.

    `in_jvm` calls the JVM class directly, because PySpark has no wrapper for XGBoost4J's stages.
    """
    from pyspark.sql import DataFrame

    if in_jvm:
        model = getattr(spark._jvm, class_name).load(path)
        return lambda frame: DataFrame(model.transform(frame._jdf), spark)
    module, _, name = class_name.replace("org.apache.spark", "pyspark").rpartition(".")
    return getattr(import_module(module), name).load(path).transform


def read_parquet(spark: Any, path: str) -> Any:
    """Read `path` with `spark`, and type as vectors the structs that Spark did not write itself."""
    from pyspark.ml.linalg import VectorUDT

    schema = spark.read.parquet(path).schema
    for field in schema:
        if getattr(field.dataType, "names", None) == VectorUDT.sqlType().names:
            field.dataType = VectorUDT()
    return spark.read.schema(schema).parquet(path)


def score_tables(spark: Any, request: dict[str, Any]) -> list[list[Any]]:
    """Return the scores of each of the `tables` in `request`, in row number order."""
    from pyspark.ml.functions import array_to_vector, vector_to_array

    transform = load_transform(spark, request["class_name"], request["path"], request["in_jvm"])
    features_column = request["features_column"]
    results = []
    for path in request["tables"]:
        frame = read_parquet(spark, path)
        if features_column and dict(frame.dtypes)[features_column] != "vector":
            frame = frame.withColumn(features_column, array_to_vector(frame[features_column]))
        scored = transform(frame)
        scores = scored[request["score_column"]]
        if dict(scored.dtypes)[request["score_column"]] == "vector":
            scores = vector_to_array(scores)
        rows = sorted(scored.select(ROW_NUMBER_COLUMN, scores).collect())
        results.append([score for _, score in rows])
    return results


def main(job_path: Path) -> None:
    """Run the job in the JSON file `job_path` on a new local Spark session."""
    from pyspark.sql import SparkSession

    job = json.loads(job_path.read_bytes())
    builder = SparkSession.Builder().master("local[1]")
    for key, value in job["conf"].items():
        builder = builder.config(key, value)
    try:
        spark = builder.getOrCreate()
        results = [score_tables(spark, request) for request in job["requests"]]
    except Exception as error:
        lines = str(getattr(error, "java_exception", None) or error).strip().splitlines()
        print(f"\n{FAILURE_PREFIX}{lines[0] if lines else type(error).__name__}", file=sys.stderr)
        raise
    job_path.with_name(SCORES_FILE).write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
