"""Exports, read by the loaders that need no jar."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from pyspark.errors import AnalysisException
from pyspark.ml import PipelineModel

import nightscore
from conversion import model_fixtures
from nightscore.config.exports import Export
from nightscore.conversion.exporters.pipeline import get_default_export, write_export
from nightscore.conversion.parity.test_inputs import generate_test_rows
from nightscore.conversion.parity.verification import TOLERANCE, ParityCase, compute_max_errors


def to_spark_frame(spark, table, directory):
    pq.write_table(table.append_column("id", [np.arange(len(table))]), directory / "rows.parquet")
    return spark.read.parquet(str(directory / "rows.parquet"))


@pytest.mark.parametrize("algorithm", ["xgboost", "logistic"])
def test_export_scores_mixed_type_columns_after_spark_saves_it_again(spark, tmp_path, algorithm):
    case = model_fixtures.make_mixed_type_case(algorithm)
    layout = write_export(case.model, get_default_export(case.model), tmp_path / "export")
    PipelineModel.load(str(tmp_path / "export")).save(str(tmp_path / "again"))
    frame = to_spark_frame(spark, case.table, tmp_path).repartition(2)

    scored = PipelineModel.load(str(tmp_path / "again")).transform(frame).collect()

    scored.sort(key=lambda row: row.id)
    assert layout.score_column == "model_probability"
    model_fixtures.assert_close([row.model_probability[1] for row in scored], case.expected)
    labels = np.where(case.expected >= 0.4, "it's a yes", "no").tolist()
    assert [row.model_predictedLabel for row in scored] == labels
    assert [row.prediction for row in scored] == case.table["prediction"].to_pylist()


@pytest.mark.parametrize(
    ("make_case", "bare"),
    [
        (lambda: model_fixtures.make_xgboost_case("softmax"), False),
        (lambda: model_fixtures.make_xgboost_case("poisson"), True),
        (lambda: model_fixtures.make_logistic_case(3), False),
        (lambda: model_fixtures.make_mixed_type_case("logistic"), True),
    ],
    ids=["softmax", "bare poisson", "multinomial", "bare logistic"],
)
def test_export_matches_the_model_on_real_and_generated_rows(spark, tmp_path, make_case, bare):
    case = make_case()
    export = get_default_export(case.model)
    assert (
        compute_max_errors([case.export_for_parity(export, tmp_path, bare)], export, spark)[0]
        < TOLERANCE
    )
    model_fixtures.assert_close(nightscore.load(tmp_path).predict(case.table), case.expected)


@pytest.mark.parametrize("algorithm", ["xgboost", "logistic"])
def test_export_adds_the_offset(spark, tmp_path, algorithm):
    if algorithm == "xgboost":
        case = model_fixtures.make_xgboost_case("poisson")
    else:
        case = model_fixtures.make_logistic_case(2)
    model = nightscore.load(case.original, offset="exposure")
    export = get_default_export(model)
    layout = write_export(model, export, tmp_path)
    parity_case = ParityCase(model, tmp_path, layout, [generate_test_rows(model)])
    assert compute_max_errors([parity_case], export, spark)[0] < TOLERANCE


def test_export_never_overwrites_an_input_column(spark, tmp_path):
    case = model_fixtures.make_xgboost_case("binary")
    frame = to_spark_frame(spark, case.table, tmp_path).withColumnRenamed("id", "prediction")
    for prefix in ("", "churn_"):
        write_export(
            case.model, Export(target="xgboost-spark", prefix=prefix), tmp_path / f"x{prefix}"
        )

    with pytest.raises(AnalysisException, match="`prediction` is ambiguous"):
        PipelineModel.load(str(tmp_path / "x")).transform(frame)
    scored = PipelineModel.load(str(tmp_path / "xchurn_")).transform(frame)
    assert {("prediction", "bigint"), ("churn_prediction", "double")} <= set(scored.dtypes)


def test_score_accepts_fitted_estimators(spark, tmp_path):
    binary_case = model_fixtures.make_xgboost_case("binary")
    poisson_case = model_fixtures.make_xgboost_case("poisson")
    frame = to_spark_frame(spark, binary_case.table, tmp_path)
    models = {"churn": binary_case.original, "visits": poisson_case.original.get_booster()}

    scored = nightscore.score(frame, models, keys="id").toArrow().sort_by("id")

    model_fixtures.assert_close(scored["churn"], binary_case.expected)
    model_fixtures.assert_close(scored["visits"], poisson_case.expected)
    assert nightscore.score(frame, binary_case.original, keys="id").columns == ["id", "score"]
