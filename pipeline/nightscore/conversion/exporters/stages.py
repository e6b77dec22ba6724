"""Writes Spark ML's stock stages without a JVM, in a form that Spark 3.5 and 4 both read."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

PIPELINE_CLASS = "org.apache.spark.ml.PipelineModel"
_FEATURE_PACKAGE = "org.apache.spark.ml.feature."
_LOGISTIC_CLASS = "org.apache.spark.ml.classification.LogisticRegressionModel"
_SPARK_VERSION = "3.5.0"  # readers select the file layout by this version


@dataclass(frozen=True)
class Stage:
    """A Spark ML stage. `files` maps paths in its directory to their contents."""

    class_name: str
    params: dict[str, Any]
    files: dict[str, bytes] = field(default_factory=dict)
    extra_metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def short_class_name(self) -> str:
        return self.class_name.rpartition(".")[2]

    def write(self, directory: Path, uid: str) -> None:
        """Save the stage in `directory`, with the identifier `uid`."""
        metadata = {
            "class": self.class_name,
            "timestamp": int(time.time() * 1000),
            "sparkVersion": _SPARK_VERSION,
            "uid": uid,
            "paramMap": self.params,
            "defaultParamMap": {},
        }
        line = json.dumps(metadata | self.extra_metadata) + "\n"
        for name, content in {"metadata/part-00000": line.encode(), **self.files}.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)


def write_pipeline(stages: Sequence[Stage], directory: Path) -> None:
    """Save `stages` in `directory` as a PipelineModel."""
    # SQLTransformer names a view after its uid, so a uid must be a plain identifier.
    uids = [f"{stage.short_class_name}_{index}" for index, stage in enumerate(stages)]
    if any(stage.class_name.startswith("xgboost.") for stage in stages):
        # With `language`, PySpark loads each stage by its Python class. Scala ignores the key.
        params = {"stageUids": uids, "language": "Python"}
        pipeline = Stage("pyspark.ml.pipeline.PipelineModel", params)
    else:
        pipeline = Stage(PIPELINE_CLASS, {"stageUids": uids})
    pipeline.write(directory, "PipelineModel_nightscore")
    digit_count = len(str(len(stages)))
    for index, (stage, uid) in enumerate(zip(stages, uids, strict=True)):
        stage.write(directory / "stages" / f"{index:0{digit_count}}_{uid}", uid)


def build_sql_stage(expressions: dict[str, str], source: str = "__THIS__") -> Stage:
    """Return a stage that selects all of `source` and adds `expressions`, keyed by column name."""
    columns = ",\n".join(f"{expression} AS {name}" for name, expression in expressions.items())
    params = {"statement": f"SELECT *,\n{columns}\nFROM {source}"}
    return Stage(_FEATURE_PACKAGE + "SQLTransformer", params)


def build_assembler(input_columns: list[str], output_column: str) -> Stage:
    """Return a stage that concatenates `input_columns` into the vector `output_column`."""
    params = {"inputCols": input_columns, "outputCol": output_column, "handleInvalid": "keep"}
    return Stage(_FEATURE_PACKAGE + "VectorAssembler", params)


def build_size_hint(column: str, size: int) -> Stage:
    """Return a stage that declares the `size` of the vector `column`, and rejects other sizes."""
    params = {"inputCol": column, "size": size, "handleInvalid": "error"}
    return Stage(_FEATURE_PACKAGE + "VectorSizeHint", params)


def build_one_hot_encoder(
    input_columns: list[str], output_columns: list[str], sizes: list[int]
) -> Stage:
    """Return a stage that encodes `input_columns` as `output_columns`, vectors of `sizes`.

    A code equal to the size gives a vector of zeros.
    """
    params = {"inputCols": input_columns, "outputCols": output_columns, "dropLast": True}
    files = _serialize_data(categorySizes=[size + 1 for size in sizes])
    return Stage(_FEATURE_PACKAGE + "OneHotEncoderModel", params, files)


def build_densifier(input_column: str, output_column: str, size: int) -> Stage:
    """Return a stage that copies `input_column`, a vector of `size`, to a dense `output_column`.

    Subtracting a mean of zero changes no value, and is the only stock way to densify every vector.
    """
    params = {
        "inputCol": input_column,
        "outputCol": output_column,
        "withMean": True,
        "withStd": False,
    }
    files = _serialize_data(std=np.ones(size), mean=np.zeros(size))
    return Stage(_FEATURE_PACKAGE + "StandardScalerModel", params, files)


def build_matrix_product(input_column: str, output_column: str, matrix: np.ndarray) -> Stage:
    """Return a PCA stage that computes `output_column = input_column @ matrix`."""
    params = {"inputCol": input_column, "outputCol": output_column, "k": matrix.shape[1]}
    files = _serialize_data(pc=matrix, explainedVariance=np.zeros(matrix.shape[1]))
    return Stage(_FEATURE_PACKAGE + "PCAModel", params, files)


def build_logistic_stage(
    coefficients: np.ndarray, intercepts: np.ndarray, params: dict[str, Any]
) -> Stage:
    """Return a LogisticRegressionModel with `coefficients`, `intercepts` and Spark's `params`."""
    files = _serialize_data(
        numClasses=max(2, len(intercepts)),
        numFeatures=coefficients.shape[1],
        interceptVector=intercepts,
        coefficientMatrix=coefficients,
        isMultinomial=len(intercepts) > 1,
    )
    return Stage(_LOGISTIC_CLASS, params, files)


def _serialize_data(**values: Any) -> dict[str, bytes]:
    """Return a stage's one-row Parquet file. Only Spark's schema in the footer marks a vector."""
    from pyspark.ml.linalg import DenseMatrix, DenseVector
    from pyspark.sql import types
    from pyspark.sql.pandas.types import to_arrow_type

    spark_types = {
        bool: types.BooleanType(),
        int: types.IntegerType(),
        list: types.ArrayType(types.IntegerType()),
    }
    schema = types.StructType()
    columns = {}
    for name, value in values.items():
        if isinstance(value, np.ndarray):
            dense: Any = (
                DenseVector(value)
                if value.ndim == 1
                else DenseMatrix(len(value), value.shape[1], value.ravel(), isTransposed=True)
            )
            data_type = dense.__UDT__
            arrow_type = to_arrow_type(data_type.sqlType())
            columns[name] = pa.array([data_type.serialize(dense)], arrow_type)
        else:
            data_type = spark_types[type(value)]
            columns[name] = pa.array([value], to_arrow_type(data_type))
        schema.add(name, data_type)
    metadata = {"org.apache.spark.sql.parquet.row.metadata": schema.json()}
    stream = pa.BufferOutputStream()
    pq.write_table(pa.table(columns, metadata=metadata), stream)
    return {"data/part-00000.parquet": stream.getvalue().to_pybytes()}
