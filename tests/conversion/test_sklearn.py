"""scikit-learn's estimators and pipelines, with their own predictions as the oracle."""

import pickle

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import skops.io
import xgboost
from hypothesis import given
from scipy.special import softmax
from sklearn import ensemble, preprocessing
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import ColumnTransformer, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import nightscore
from conversion.library_fixtures import (
    FRAME,
    NUMERIC_COLUMNS,
    SEEDS,
    TARGETS,
    make_boundary_rows,
    predict_scores,
    quick,
    save_and_load,
)
from nightscore.errors import ModelError
from nightscore.model.scorer import Scorer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CATEGORICAL = {"categorical_features": ["plan", "tier"]}
HISTOGRAM = {"max_iter": 4, "min_samples_leaf": 5}
FOREST = {"n_estimators": 3, "random_state": 0}
ESTIMATORS = {
    "histogram binary": (
        ensemble.HistGradientBoostingClassifier(**HISTOGRAM, **CATEGORICAL),
        "binary",
    ),
    "histogram multiclass": (ensemble.HistGradientBoostingClassifier(**HISTOGRAM), "multiclass"),
    "histogram poisson": (
        ensemble.HistGradientBoostingRegressor(loss="poisson", **HISTOGRAM),
        "regression",
    ),
    "boosting binary": (ensemble.GradientBoostingClassifier(**FOREST), "binary"),
    "boosting exponential": (
        ensemble.GradientBoostingClassifier(loss="exponential", **FOREST),
        "binary",
    ),
    "boosting multiclass": (ensemble.GradientBoostingClassifier(**FOREST), "multiclass"),
    "boosting huber": (ensemble.GradientBoostingRegressor(loss="huber", **FOREST), "regression"),
    "boosting from zero": (ensemble.GradientBoostingRegressor(init="zero", **FOREST), "regression"),
    "forest binary": (ensemble.RandomForestClassifier(**FOREST, **CATEGORICAL), "binary"),
    "forest multiclass": (
        ensemble.RandomForestClassifier(class_weight="balanced", **FOREST),
        "multiclass",
    ),
    "forest regression": (ensemble.RandomForestRegressor(**FOREST), "regression"),
    "extra trees": (ensemble.ExtraTreesClassifier(**FOREST, **CATEGORICAL), "multiclass"),
    "decision tree": (DecisionTreeClassifier(random_state=0), "binary"),
}
TRANSFORMERS = {
    "dense": make_column_transformer(
        (
            preprocessing.OneHotEncoder(handle_unknown="ignore", drop="first", sparse_output=False),
            ["tier", "plan"],
        ),
        (
            make_pipeline(SimpleImputer(add_indicator=True), preprocessing.StandardScaler()),
            NUMERIC_COLUMNS,
        ),
    ),
    "sparse": make_column_transformer(
        (
            make_pipeline(SimpleImputer(strategy="median"), preprocessing.RobustScaler()),
            NUMERIC_COLUMNS,
        ),
        (
            make_pipeline(
                SimpleImputer(strategy="most_frequent"),
                preprocessing.OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=20),
            ),
            ["plan"],
        ),
        sparse_threshold=1,
    ),
    "ordinal": make_pipeline(
        ColumnTransformer(
            [
                (
                    "codes",
                    preprocessing.OrdinalEncoder(
                        handle_unknown="use_encoded_value",
                        unknown_value=-1,
                        encoded_missing_value=-2,
                        max_categories=3,
                    ),
                    ["plan", "tier"],
                ),
                ("imputed", SimpleImputer(strategy="constant", fill_value=5), [0, 5]),
                ("dropped", "drop", ["close"]),
            ],
            remainder="passthrough",
            transformer_weights={"imputed": 3},
        ),
        "passthrough",
        preprocessing.MinMaxScaler(clip=True),
        preprocessing.MaxAbsScaler(),
    ),
}
FINAL_STEPS = {
    "logistic": (LogisticRegression(max_iter=30), "multiclass"),
    "forest": ESTIMATORS["forest regression"],
    "xgboost": (xgboost.XGBClassifier(n_estimators=6, n_jobs=1), "binary"),
    "lightgbm": (lightgbm.LGBMRegressor(n_estimators=4, n_jobs=1, verbose=-1), "regression"),
}


def check_against_library(original, frame, directory, *, has_nan=True, tolerance=1e-9):
    """Compare the model, loaded from memory and from skops, with `original` on boundary rows."""
    skops.io.dump(original, directory / "model.skops")
    models = [
        nightscore.load(original),
        save_and_load(nightscore.load(directory / "model.skops"), directory),
    ]

    @quick
    @given(SEEDS)
    def check_rows(seed):
        rows = make_boundary_rows(models[0], frame, seed, has_nan=has_nan)
        expected = predict_scores(original, rows)
        for model in models:
            np.testing.assert_allclose(
                model.predict(rows), expected, rtol=tolerance, atol=tolerance
            )

    check_rows()
    rows = frame[:20]
    totals = models[1].explain(rows).sum(axis=-1)
    np.testing.assert_allclose(totals, models[1].margins(rows), atol=1e-4)
    return models[0]


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimator_matches_scikit_learn(name, tmp_path):
    estimator, task = ESTIMATORS[name]
    has_categories = isinstance(getattr(estimator, "categorical_features", None), list)
    has_nan = not name.startswith("boosting")
    frame = FRAME if has_categories else FRAME[NUMERIC_COLUMNS]
    frame = frame if has_nan else frame.fillna(0)
    original = clone(estimator).fit(frame, TARGETS[task])
    model = check_against_library(original, frame, tmp_path, has_nan=has_nan)
    assert model.feature_names == list(frame)
    assert list(model.classes) == list(getattr(original, "classes_", []))
    if hasattr(original, "decision_function"):
        np.testing.assert_allclose(
            model.margins(frame), original.decision_function(frame), atol=1e-9
        )


@pytest.mark.parametrize("final_step", FINAL_STEPS)
@pytest.mark.parametrize("transformer", TRANSFORMERS)
def test_pipeline_matches_scikit_learn(transformer, final_step, tmp_path):
    estimator, task = FINAL_STEPS[final_step]
    targets = TARGETS[task] == "yes" if final_step == "xgboost" else TARGETS[task]
    original = make_pipeline(clone(TRANSFORMERS[transformer]), clone(estimator)).fit(FRAME, targets)
    model = check_against_library(
        original,
        FRAME,
        tmp_path,
        has_nan=transformer != "ordinal",  # which passes a numeric column through
        tolerance=1e-6 if final_step == "xgboost" else 1e-9,
    )
    assert model.feature_names == [name for name in FRAME if name in model.feature_names]


def test_float32_scalers_round_as_scikit_learn_does():
    frame = FRAME[["total spend", "sparse"]].astype(np.float32)
    steps = [SimpleImputer(), preprocessing.StandardScaler(), preprocessing.MinMaxScaler()]
    original = make_pipeline(*steps, xgboost.XGBRegressor(n_estimators=20, n_jobs=1))
    original.fit(frame, TARGETS["regression"])
    np.testing.assert_array_equal(nightscore.load(original).predict(frame), original.predict(frame))


@pytest.mark.parametrize("dtype", [np.int8, "float16", int])
def test_ordinal_codes_have_the_dtype_of_the_encoder(dtype, tmp_path):
    frame = pd.DataFrame({"shop": np.arange(2200)})  # too many codes for int8 and float16
    original = make_pipeline(preprocessing.OrdinalEncoder(dtype=dtype), LogisticRegression(tol=0.1))
    original.fit(frame, frame.shop % 256 < 200)
    original[-1].coef_ = np.array([[1e-3]])
    skops.io.dump(original, tmp_path / "model.skops")
    for source in (original, tmp_path / "model.skops"):
        actual = nightscore.load(source).predict(frame)
        np.testing.assert_allclose(actual, predict_scores(original, frame), atol=1e-9)


@pytest.mark.filterwarnings("error::nightscore.errors.NightscoreWarning")
def test_missing_indicator_of_a_text_column_sees_no_unseen_level():
    frame = FRAME[["plan"]]
    original = make_pipeline(
        SimpleImputer(strategy="constant", add_indicator=True),
        preprocessing.OneHotEncoder(),
        DecisionTreeClassifier(random_state=0),
    ).fit(frame, TARGETS["binary"])
    model = nightscore.load(original)
    np.testing.assert_allclose(model.predict(frame), predict_scores(original, frame), atol=1e-12)
    unseen_counts = []
    Scorer([model]).margins(frame, lambda _, __, count: unseen_counts.append(count))
    assert set(unseen_counts) == {0}


def test_two_class_multinomial_regression_of_an_old_release_is_a_softmax():
    frame = FRAME[["sparse"]]
    original = LogisticRegression().fit(frame, TARGETS["binary"])
    margins = original.decision_function(frame)
    original.multi_class = "multinomial"  # which scikit-learn 1.8 removed
    expected = softmax(np.column_stack([-margins, margins]), axis=1)[:, 1]
    np.testing.assert_allclose(nightscore.load(original).predict(frame), expected, atol=1e-12)


def test_search_in_mlflow_takes_names_from_the_signature(tmp_path):
    import mlflow.sklearn
    from mlflow.models import infer_signature

    frame = FRAME[["sparse", "tier"]].astype(float)
    pipeline = make_pipeline(preprocessing.StandardScaler(), LogisticRegression())
    search = GridSearchCV(pipeline, {"logisticregression__max_iter": [5, 50]}, cv=2)
    search.fit(frame.to_numpy(), TARGETS["binary"])
    mlflow.sklearn.save_model(
        search,
        tmp_path / "model",
        signature=infer_signature(frame),
        pip_requirements=[],
        skops_trusted_types=skops.io.get_untrusted_types(data=skops.io.dumps(search)),
    )
    actual = nightscore.load(tmp_path / "model").predict(FRAME)
    np.testing.assert_allclose(actual, predict_scores(search, frame.to_numpy()), atol=1e-12)


def test_monitoring_sees_values_before_the_pipeline_transforms_them():
    original = make_pipeline(
        SimpleImputer(), preprocessing.StandardScaler(), DecisionTreeClassifier()
    )
    original.fit(FRAME[["total spend"]], TARGETS["binary"])
    reported = []
    Scorer([nightscore.load(original)]).margins(
        FRAME, lambda _, values, __: reported.append(values)
    )
    np.testing.assert_array_equal(reported, [FRAME["total spend"]])


@pytest.mark.parametrize("writer", ["pickle", "compressed joblib"])
def test_lines_in_the_pickle_message_convert_it(writer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original = ensemble.RandomForestClassifier(**FOREST).fit(
        FRAME[NUMERIC_COLUMNS], TARGETS["binary"]
    )
    path = tmp_path / "it's a model.pkl"
    if writer == "pickle":
        path.write_bytes(pickle.dumps(original))
    else:
        joblib.dump(original, path, compress=3)
    with pytest.raises(ModelError, match="is a pickle") as error:
        nightscore.load(path)
    exec("\n".join(line.strip() for line in str(error.value).splitlines()[-2:]))
    expected = predict_scores(original, FRAME[NUMERIC_COLUMNS])
    np.testing.assert_allclose(nightscore.load("./model.json").predict(FRAME), expected, atol=1e-12)


class Doubler(TransformerMixin, BaseEstimator):
    def fit(self, rows, targets=None):
        self.is_fitted_ = True
        return self

    def transform(self, rows):
        return 2 * rows


def add_unknown_option(estimator):
    estimator.whiten = True
    return estimator


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([LinearSVC()], "LinearSVC is not supported.*The supported models are"),
        (
            [PCA(), LogisticRegression()],
            "PCA is not supported. Use only Pipeline, ColumnTransformer",
        ),
        ([Doubler(), LogisticRegression()], "Doubler is not supported"),
        ([preprocessing.FunctionTransformer(np.abs), LogisticRegression()], "FunctionTransformer"),
        (
            [add_unknown_option(preprocessing.StandardScaler()), LogisticRegression()],
            "unknown field or option 'whiten'",
        ),
        ([add_unknown_option(LogisticRegression())], "unknown field or option 'whiten'"),
        ([add_unknown_option(DecisionTreeClassifier())], "unknown field or option 'whiten'"),
        (
            [add_unknown_option(make_pipeline(LogisticRegression()))],
            "Pipeline has the unknown field or option 'whiten'",
        ),
        ([SimpleImputer(missing_values=0), LogisticRegression()], "missing_values=0"),
        (
            [preprocessing.MaxAbsScaler(), preprocessing.OrdinalEncoder(), LogisticRegression()],
            "Only an imputer may precede",
        ),
        (
            [ensemble.GradientBoostingRegressor(init=LinearRegression(), **FOREST)],
            "init=LinearRegression",
        ),
    ],
)
def test_load_names_the_unsupported_part(steps, message, tmp_path):
    original = make_pipeline(*steps).fit(FRAME[["sparse", "tier"]], TARGETS["multiclass"])
    skops.io.dump(original, tmp_path / "model.skops")
    for source in (original, tmp_path / "model.skops"):
        with pytest.raises(ModelError, match=message):
            nightscore.load(source)
