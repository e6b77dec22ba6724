"""Scalers compute in the dtype that scikit-learn derives from the columns that it is given."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xgboost
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from sklearn import preprocessing
from sklearn.base import clone
from sklearn.compose import ColumnTransformer, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor

import nightscore
from conversion.library_fixtures import save_and_load
from nightscore.conversion.importers.saved_objects import inspect_object
from nightscore.model.inputs import read_columns

NAMES = ["a", "b", "c"]
DTYPES = ["float32"] * 6 + ["float64", "float16", "int8", "int16", "int32", "bool", "Float32"]
COLUMN_DTYPES = st.tuples(*[st.sampled_from(DTYPES)] * len(NAMES))
SCALERS = st.sampled_from(
    [
        preprocessing.StandardScaler(),
        preprocessing.StandardScaler(with_mean=False),
        preprocessing.MinMaxScaler((0.1, 0.7), clip=True),
        preprocessing.MaxAbsScaler(),
        preprocessing.RobustScaler(unit_variance=True),
    ]
)
IMPUTERS = st.sampled_from([SimpleImputer(), SimpleImputer(strategy="most_frequent")])


@st.composite
def draw_transformer(draw):
    """Return a scaler, alone or after the steps that can change its input's dtype."""
    first_steps = [
        "passthrough",
        draw(SCALERS),
        make_pipeline(draw(IMPUTERS), draw(SCALERS)),
        ColumnTransformer(
            [("first", draw(SCALERS), ["a"])],
            remainder=draw(st.one_of(st.just("passthrough"), SCALERS)),
            transformer_weights=draw(st.sampled_from([None, {"first": 0.3}])),
        ),
    ]
    last_steps = [
        draw(SCALERS),
        make_column_transformer((draw(SCALERS), [0, 1]), remainder=draw(SCALERS)),
    ]
    steps = [draw(st.sampled_from(first_steps)), draw(st.sampled_from(last_steps))]
    output = draw(st.sampled_from(["default", "pandas"]))
    return clone(make_pipeline(*steps)).set_output(transform=output)


def make_frame(dtypes, seed=0):
    rng = np.random.default_rng(seed)
    columns = {}
    for name, dtype in zip(NAMES, dtypes, strict=True):
        values = rng.normal(20, 30, 60).clip(-100, 100)
        columns[name] = pd.Series(values > 20 if dtype == "bool" else values).astype(dtype)
    return pd.DataFrame(columns)


def compute_inputs(pipeline, rows):
    """Return the values that the trees of the imported `pipeline` receive for `rows`."""
    inputs = [(feature, index) for index, feature in enumerate(nightscore.load(pipeline).features)]
    values = np.empty((len(NAMES), len(rows)))
    read_columns(rows, NAMES).encode(inputs, values)
    return values.T


@settings(max_examples=50, derandomize=True, deadline=None)
@given(draw_transformer(), COLUMN_DTYPES, st.one_of(st.none(), COLUMN_DTYPES))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_scaled_values_equal_those_of_scikit_learn(transformer, training_dtypes, scoring_dtypes):
    frame = make_frame(training_dtypes)
    rows = make_frame(scoring_dtypes or training_dtypes, seed=1)
    assume(not (rows.dtypes.eq(bool).all() or frame.dtypes.eq(bool).all()))  # for the imputer
    original = make_pipeline(transformer, DecisionTreeRegressor(max_depth=1))
    actual = compute_inputs(original.fit(frame, np.arange(len(frame))), rows)
    np.testing.assert_array_equal(actual, np.asarray(transformer.transform(rows), float))


@pytest.mark.parametrize("other_dtype", ["float32", "int64"])
@pytest.mark.parametrize("layout", ["alone", "dense", "sparse"])
def test_training_rows_take_the_branches_of_xgboost(layout, other_dtype, tmp_path):
    """Each of XGBoost's thresholds is a training value, so one rounding error changes a branch."""
    frame = make_frame(["float32", "float32", other_dtype])
    steps = [preprocessing.StandardScaler(with_mean=layout != "sparse")]
    if layout != "alone":
        frame["shop"] = [f"shop {index % 13 % 9}" for index in range(len(frame))]
        encoder = make_column_transformer(
            (preprocessing.OneHotEncoder(dtype=np.float32), ["shop"]),
            remainder="passthrough",
            sparse_threshold=int(layout == "sparse"),
        )
        steps.insert(0, encoder)
    original = make_pipeline(*steps, xgboost.XGBRegressor(n_estimators=20, n_jobs=1))
    original.fit(frame, np.random.default_rng(2).normal(size=len(frame)))
    model = save_and_load(nightscore.load(original), tmp_path)
    for rows in (frame, pa.table(frame)):
        np.testing.assert_array_equal(model.predict(rows), original.predict(frame))


def test_standard_scaler_of_an_old_release_keeps_its_attributes_in_float64():
    frame = make_frame(["float32"] * len(NAMES))
    original = make_pipeline(preprocessing.StandardScaler(), DecisionTreeRegressor(max_depth=1))
    scaler = inspect_object(original.fit(frame, np.arange(len(frame)))[0])
    scaler.state["_sklearn_version"] = "1.7.2"
    original.steps[0] = ("scaler", scaler)
    expected = frame.to_numpy(copy=True)
    expected -= scaler["mean_"]
    expected /= scaler["scale_"]
    np.testing.assert_array_equal(compute_inputs(original, frame), expected)
