"""A million sparse columns train, score and export as one vector column."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml import PipelineModel
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import Vectors
from scipy.special import expit

import nightscore
from distributed.engine_support import make_mixed_table, make_sparse_matrix, train_with_engine
from nightscore.context import Context
from nightscore.conversion.exporters.pipeline import get_default_export, write_export
from nightscore.conversion.parity.test_inputs import generate_test_rows
from nightscore.conversion.parity.verification import ParityCase, compute_max_errors
from nightscore.errors import DataError, SettingsError
from nightscore.model.features import Feature
from nightscore.model.linear import LinearPredictor
from nightscore.model.model import Model
from nightscore.model.scorer import Scorer
from nightscore.model.storage import save_model
from nightscore.model.vectors import VECTOR, convert_scipy_matrix
from nightscore.registry.store import Registry
from nightscore.steps.export import export_version
from nightscore.steps.gate import run_gate
from nightscore.steps.promote import promote_version
from nightscore.steps.score import score_day
from nightscore.steps.train import train_model
from nightscore.tables.readers import open_source
from nightscore.tables.row_numbers import ROW_NUMBER
from support import DAY, LINEAR

SIZE = 1_000_000
SMALL = Model(
    (Feature("x", size=3),), LinearPredictor(np.array([[1.0, 10, 100]]), *np.zeros((2, 1))), (0, 1)
)


def make_vector_table(*rows):
    return pa.table({"x": pa.array(rows, VECTOR)})


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A LIBSVM file, its matrix, the model, and training's peak memory."""
    matrix = make_sparse_matrix(3000, SIZE, 10)
    rng = np.random.default_rng(0)
    matrix = (matrix + type(matrix)(([1.0], ([0], [SIZE - 1])), matrix.shape)).tocsr()
    labels = matrix @ rng.normal(size=SIZE) > 0
    path = tmp_path_factory.mktemp("wide") / "rows.libsvm"
    with path.open("w") as file:
        for label, row in zip(labels, matrix, strict=True):
            print(
                int(label), *map("{}:{}".format, row.indices + 1, row.data, strict=True), file=file
            )
    tracemalloc.start()
    model = train_with_engine(path, label="label", params={"reg_param": 0.1}).model
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return path, matrix, model, peak


def test_million_columns_train_and_score_without_densifying(wide, tmp_path):
    path, matrix, model, peak = wide
    assert model.features == (Feature("features", size=SIZE),)
    assert peak < 500e6  # dense, they would take 24 GB
    expected = expit(matrix @ model.predictor.coefficients[0] + model.predictor.intercepts)
    save_model(model, tmp_path / "model.json")
    for rows in (matrix, open_source(str(path)).read(["features"])):
        np.testing.assert_allclose(nightscore.load(tmp_path / "model.json").predict(rows), expected)


def test_spark_scores_export_from_its_own_libsvm_reader(spark, wide, tmp_path):
    path, matrix, model, _ = wide
    write_export(model, get_default_export(model), tmp_path / "export")
    frame = spark.read.format("libsvm").option("numFeatures", SIZE).load(str(path))
    scored = PipelineModel.load(str(tmp_path / "export")).transform(frame)
    expected = [row[0] for row in scored.select(vector_to_array("probability")[1]).collect()]
    np.testing.assert_allclose(expected, model.predict(matrix), atol=1e-12)


@pytest.mark.parametrize("bare", [False, pytest.param(True, marks=pytest.mark.integration)])
def test_parity_holds_for_vector_beside_other_features(spark, tmp_path, bare):
    table = make_mixed_table(300).select(["plan", "words", "spend", "churned"])
    model = nightscore.train(table, "churned", algorithm="logistic_regression")
    export = get_default_export(model)
    layout = write_export(model, export, tmp_path / "export", bare=bare)
    parity_case = ParityCase(model, tmp_path / "export", layout, [generate_test_rows(model), table])
    assert compute_max_errors([parity_case], export, spark)[0] < 1e-12


def test_spark_vectors_score_from_dataframes_and_files(spark, tmp_path):
    rows = [(0, Vectors.sparse(3, {1: 0.1})), (1, Vectors.dense(1, 0, -0.02)), (2, None)]
    frame = spark.createDataFrame(rows, ["id", "x"]).coalesce(1)
    save_model(SMALL, tmp_path / "small.json")
    scored = nightscore.score(frame, [tmp_path / "small.json"], keys=["id"])
    np.testing.assert_allclose([row.small for row in scored.collect()], expit([1, -1, 0]))
    frame.write.parquet(str(tmp_path / "rows"))
    np.testing.assert_allclose(SMALL.margins(pq.read_table(tmp_path / "rows")), [1, -1, 0])


def test_missing_entries_are_zero_and_out_of_range_indices_are_counted():
    table = make_vector_table(
        {"type": 1, "values": [1, 1, 1]}, {"type": 1, "values": [np.nan, 2, None]}, None
    )
    np.testing.assert_array_equal(SMALL.margins(table[1:]), [20, 0])
    beyond = make_vector_table({"indices": [0, 7], "values": [3, 1]})
    unseen = []
    [margins] = Scorer([SMALL]).margins(beyond, lambda _, __, count: unseen.append(count))
    assert (margins.item(), unseen) == (3, [1])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            make_vector_table({"type": 0, "size": 4, "indices": [1], "values": [1]}),
            "vector of size 4",
        ),
        (make_vector_table({"type": 0, "size": 3, "indices": [-1], "values": [1]}), "do not fit"),
        (make_vector_table({"type": 0, "size": 3, "indices": [0, 1], "values": [1]}), "do not fit"),
        (make_vector_table({"type": 0, "size": 3, "indices": [3], "values": [1]}), "do not fit"),
        (pa.table({"x": [1.0]}), "trained on vectors"),
    ],
)
def test_predict_rejects_invalid_vectors(table, message):
    with pytest.raises(DataError, match=message):
        SMALL.predict(table)


def test_zero_based_file_requires_setting(tmp_path):
    (path := tmp_path / "rows.libsvm").write_text("1 0:1 5000:1\n0 1:1\n")
    with pytest.raises(DataError, match="zero_based"):
        train_with_engine(path, label="label", holdout=0)
    model = train_with_engine(path, label="label", holdout=0, read={"zero_based": True}).model
    assert np.flatnonzero(model.predictor.coefficients).tolist() == [0, 1, 5000]


def test_xgboost_rejects_vector_feature():
    table = pa.table({"x": convert_scipy_matrix(make_sparse_matrix(4, 9, 2)), "y": [0, 1, 0, 1]})
    with pytest.raises(SettingsError, match="only logistic_regression"):
        nightscore.train(table, "y", features=["x"])


@pytest.mark.integration
def test_wide_file_trains_promotes_and_publishes(spark, wide, make_project, tmp_path):
    path, matrix, model, _ = wide
    settings = LINEAR | {"data": str(path), "label": "label", "params": {"reg_param": 0.1}}
    job = {"input": str(path), "keys": [ROW_NUMBER], "models": ["churn"], "output": "scores"}
    project = make_project({"churn": settings | {"engine": "spark"}}, jobs={"all": job})
    trained = train_model(Context(project), "churn", DAY)
    assert export_version(Context(project), "churn", trained.version).max_errors["spark-ml"] < 1e-12
    gate_result = run_gate(Context(project), Registry(project).get_version("churn", 1), None, DAY)
    assert gate_result.metrics["challenger"]["log_loss"] == pytest.approx(
        trained.metrics["log_loss"]
    )
    promote_version(Context(project), "churn", day=DAY, force=True)
    scores = pq.read_table(score_day(Context(project), "all", DAY).location).sort_by(ROW_NUMBER)
    np.testing.assert_allclose(scores["churn"], model.predict(matrix), atol=1e-6)
