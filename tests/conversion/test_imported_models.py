"""Behavior in which imported models differ from models that nightscore trained."""

import lightgbm
import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import nightscore
from conversion.library_fixtures import FRAME, NUMERIC_COLUMNS, TARGETS, predict_scores
from nightscore.context import Context
from nightscore.conversion.importers.components import Component
from nightscore.conversion.importers.folding import fold_components
from nightscore.errors import ModelError, PublishBlockedError, SettingsError
from nightscore.model.vectors import convert_scipy_matrix
from nightscore.monitoring.baselines import build_baseline
from nightscore.registry.flavor import save_pyfunc
from nightscore.steps.compare import compare_versions
from nightscore.steps.promote import promote_version
from operations.fixtures import make_linear_model, register_version
from support import DAY, LINEAR, make_customers, write_parquet


def test_evaluating_an_imported_model_names_the_fix_when_it_fails(make_project, tmp_path):
    write_parquet(
        tmp_path / "rows", make_customers().replace({"churned": {0: "stayed", 1: "left"}})
    )
    project = make_project({"churn": LINEAR | {"data": "rows", "positive": "left"}})
    for name in ("churn", "elsewhere"):
        register_version(project, make_linear_model(1), name)
    with pytest.raises(ModelError, match="Import it with --classes"):
        compare_versions(Context(project), ["churn", "1"])
    with pytest.raises(SettingsError, match="skip the gate with --force"):
        promote_version(Context(project), "elsewhere")


def test_load_accepts_a_logistic_regression_without_an_intercept():
    rows = make_customers().dropna(subset="spend")
    fitted = LogisticRegression(solver="liblinear", fit_intercept=False)
    fitted.fit(rows[["spend", "visits"]], rows.churned)
    expected = fitted.predict_proba(rows[["spend", "visits"]])[:, 1]
    np.testing.assert_allclose(nightscore.load(fitted).predict(rows), expected)


def make_vector_trees():
    """Return trees on a vector column, as Spark ML's are imported, with rows and scores."""
    matrix = FRAME[NUMERIC_COLUMNS].fillna(0).to_numpy()
    original = DecisionTreeClassifier(random_state=0).fit(matrix, TARGETS["binary"])
    model = nightscore.load(original, features=NUMERIC_COLUMNS)
    model = fold_components(model, Component.from_vector("features", len(NUMERIC_COLUMNS)))
    assert len(model.features) > 1
    vectors = convert_scipy_matrix(sparse.csr_array(matrix))
    table = pa.table({"id": np.arange(len(matrix)), "features": vectors})
    return model, table, predict_scores(original, matrix)


def make_lightgbm_trees():
    frame = FRAME.astype({"plan": "category"})
    original = lightgbm.LGBMClassifier(n_estimators=3, n_jobs=1, verbose=-1)
    original.fit(frame, TARGETS["multiclass"])
    model = nightscore.load(original, features=list(frame))  # which restores a name's space
    return model, pa.table(FRAME), predict_scores(original, frame)


def make_pipeline_trees():
    frame = FRAME[NUMERIC_COLUMNS]
    forest = RandomForestClassifier(3, random_state=0)
    original = make_pipeline(SimpleImputer(), StandardScaler(), forest)
    original.fit(frame, TARGETS["binary"])
    return nightscore.load(original), pa.table(frame), predict_scores(original, frame)


@pytest.mark.parametrize("make", [make_lightgbm_trees, make_pipeline_trees, make_vector_trees])
def test_pyfunc_of_imported_trees_matches_their_library(make, tmp_path):
    model, table, expected = make()
    save_pyfunc(model, tmp_path / "model")
    actual = mlflow.pyfunc.load_model(str(tmp_path / "model")).predict(table.to_pandas())
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_checks_report_a_vector_column_once(make_project, tmp_path):
    model, table, _ = make_vector_trees()
    registry = Context(make_project({})).registry
    with registry.start_run("churn", "test") as run_id:
        registry.register_model("churn", model, run_id, {}, build_baseline(model, table))
    project = nightscore.Project(tmp_path)
    project.promote("churn", force=True, date=DAY)
    directory = write_parquet(tmp_path / f"features/date={DAY}", pd.DataFrame({"id": [1]}))
    errors = [item["message"] for item in project.check(date=DAY) if item["level"] == "error"]
    assert ["'features'" in message for message in errors] == [True]

    null_vectors = pa.nulls(len(table), table["features"].type)
    pq.write_table(table.set_column(1, "features", null_vectors), directory / "part-0.parquet")
    with pytest.raises(PublishBlockedError) as error:
        project.score(date=DAY, use="current")
    assert str(error.value).count("'features' is null") == 1
