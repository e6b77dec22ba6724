"""Features are matched by name, null is missing, zero is zero, and no code depends on the batch."""

from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax

from nightscore.errors import DataError
from nightscore.model.features import Feature
from nightscore.model.linear import LinearPredictor
from nightscore.model.model import Model
from nightscore.model.scorer import Scorer, get_thread_count
from support import convert_booster, train_booster

NAN = np.nan


def encode_column(feature, column, dtype=np.float64):
    out = np.full(len(column), 123, dtype)
    return out, feature.encode(column, out)


@pytest.mark.parametrize(
    "column_type",
    [
        *(pa.int8(), pa.uint16(), pa.int32(), pa.int64(), pa.uint64()),
        *(pa.float16(), pa.float32(), pa.float64(), pa.bool_()),
        *(pa.decimal64(10, 2), pa.decimal128(18, 4), pa.decimal128(38, 18), pa.decimal256(50, 2)),
    ],
    ids=str,
)
def test_encode_converts_every_numeric_type(column_type):
    column = pa.array([1, 0, None, 1] * 30, pa.int8()).cast(pa.float32()).cast(column_type)
    values, _ = encode_column(Feature("x"), column[3:])
    np.testing.assert_array_equal(values, ([1, 0, NAN, 1] * 30)[3:])


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.none() | st.decimals(-(10**11), 10**11, places=4), max_size=80),
    st.sampled_from([pa.decimal128(18, 4), pa.decimal128(38, 4)]),
)
def test_encode_rounds_decimals_as_python_does(numbers, column_type):
    values, _ = encode_column(Feature("x"), pa.array(numbers, column_type))
    np.testing.assert_array_equal(values, [NAN if n is None else float(n) for n in numbers])


def test_encode_converts_decimals_beyond_64_bits():
    numbers = [Decimal("123456.789"), Decimal("-10.5"), Decimal("-9.2233720368547758"), Decimal(0)]
    values, _ = encode_column(Feature("x"), pa.array(numbers, pa.decimal128(38, 18)))
    np.testing.assert_allclose(values, [*map(float, numbers)], rtol=5e-16)


def test_encode_rounds_large_integers_to_the_nearest_float32():
    numbers = [2**24 + 1, 2**24 + 3, 2**63 - 1]
    values, _ = encode_column(Feature("x"), pa.array(numbers), np.float32)
    np.testing.assert_array_equal(values, np.array(numbers).astype(np.float32))


def test_encode_treats_sentinels_as_missing_and_keeps_zero():
    values, _ = encode_column(Feature("x", sentinels=(-999.0,)), pa.array([-999, 0, None, 5]))
    np.testing.assert_array_equal(values, [NAN, 0, NAN, 5])


@pytest.mark.parametrize("layout", ["plain", "view", "dictionary", "chunked"])
def test_encode_keeps_level_codes_and_counts_unseen_levels(layout):
    column = pa.array(["é", "new", None, "", "b", "B"])
    layouts = {
        "plain": column,
        "view": column.cast(pa.string_view()),
        "dictionary": column.dictionary_encode(),
        "chunked": pa.chunked_array(
            [column[index : index + 1].dictionary_encode() for index in range(6)]
        ),
    }
    values, unseen_count = encode_column(Feature("x", ("", "a", "b", "é")), layouts[layout])
    np.testing.assert_array_equal(values, [3, NAN, NAN, 0, 2, NAN])
    assert unseen_count == 2


def test_encode_matches_integer_levels_in_a_float_column():
    values, unseen_count = encode_column(Feature("x", (10, 0)), pa.array([10.0, -0.0, NAN, 10.5]))
    np.testing.assert_array_equal(values, [0, 1, NAN, NAN])
    assert unseen_count == 1


@pytest.fixture(scope="module")
def fitted_case():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(500, 12)), columns=[f"f{n}" for n in range(1, 13)])
    booster = train_booster(frame.to_numpy(), frame.sum(axis=1) > 0, names=list(frame))
    return convert_booster(booster), frame, booster.inplace_predict(frame)


def test_predict_ignores_column_order_extra_columns_and_letter_case(fitted_case):
    model, frame, expected = fitted_case
    shuffled = frame.assign(extra="text").iloc[:, ::-1].rename(columns={"f3": "F3"})
    table = pa.table(shuffled)
    for rows in (
        shuffled,
        table,
        table.to_batches()[0],
        frame.to_numpy(),
        frame.astype(object),
    ):
        np.testing.assert_allclose(model.predict(rows), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda frame: frame.rename(columns={"f10": "f_10"}),
            "'f10' is missing. Did you mean 'f_10'",
        ),
        (
            lambda frame: frame.astype({"f2": str}),
            "'f2' has the type .*string.* trained on numbers",
        ),
        (lambda frame: frame.assign(f2=[1, "x"] * 250), "'f2' mixes types"),
        (lambda frame: pd.concat([frame, frame.f1], axis=1), "2 columns are called 'f1'"),
        (lambda frame: frame.to_numpy()[:, :5], r"shape \(500, 5\).*\(rows, 12\)"),
        (lambda frame: frame.to_dict(), "Cannot score a dict"),
    ],
)
def test_predict_names_the_cause_of_invalid_input(fitted_case, change, message):
    model, frame, _ = fitted_case
    with pytest.raises(DataError, match=message):
        model.predict(change(frame))


def make_linear_model(n_outputs):
    rng = np.random.default_rng(n_outputs)
    features = (Feature("size"), Feature("plan", ("a", "b")), Feature("count"))
    predictor = LinearPredictor(
        rng.normal(size=(n_outputs, 4)), np.ones(n_outputs), np.array([7.0, 0, 9])
    )
    return Model(features, predictor, tuple(range(max(2, n_outputs))))


@pytest.mark.parametrize("n_outputs", [1, 3])
def test_linear_model_imputes_missing_values(n_outputs):
    frame = pd.DataFrame(
        {
            "size": [Decimal("1.25"), None, Decimal(5000)],
            "plan": pd.Categorical(["b", "new", None]),
            "count": pd.array([0, None, 2], "Int64"),
        }
    )
    model = make_linear_model(n_outputs)
    margins = np.array([[1.25, 0, 1, 0], [7, 0, 0, 9], [5000, 0, 0, 2]])
    margins = margins @ model.predictor.coefficients.T + 1
    expected = expit(margins[:, 0]) if n_outputs == 1 else softmax(margins, axis=1)
    np.testing.assert_allclose(model.predict(frame), expected, atol=1e-12)
    single_row_scores = [model.predict(frame.iloc[[row]])[0] for row in range(3)]
    np.testing.assert_array_equal(single_row_scores, model.predict(frame))


@pytest.mark.parametrize("n_outputs", [1, 3])
def test_linear_contributions_are_relative_to_an_all_missing_row(n_outputs):
    model = make_linear_model(n_outputs)
    table = pa.table({"COUNT": [2, None], "plan": ["b", None], "size": [1.5, None]})
    weights = model.predictor.coefficients[-1]
    expected = [[weights[0] * (1.5 - 7), weights[2], weights[3] * (2 - 9)], [0, 0, 0]]
    terms = model.explain(table).reshape(2, n_outputs, 4)[:, -1, :-1]
    np.testing.assert_allclose(terms, expected)


def test_shift_intercept_moves_every_margin(fitted_case):
    model, frame, _ = fitted_case
    table = pa.table({"size": [1.0], "plan": ["a"], "count": [2]})
    for original, rows in [(model, frame), (make_linear_model(1), table)]:
        shifted = replace(original, predictor=original.predictor.shift_intercept(-1.5))
        np.testing.assert_allclose(shifted.margins(rows), original.margins(rows) - 1.5, atol=1e-5)


def test_predict_accepts_an_all_null_text_column_of_any_type():
    model = make_linear_model(1)
    as_float = pd.DataFrame({"size": [1.0], "plan": [NAN], "count": [np.inf]})
    as_text = pa.table({"size": [1], "plan": pa.nulls(1, pa.string()), "count": pa.nulls(1)})
    assert model.predict(as_float) == model.predict(as_text)


def test_scorer_counts_unseen_levels_once_for_all_models():
    table = pa.table({"size": [1, 2], "plan": ["a", "new"], "count": [1, 2]})
    counts = []
    scorer = Scorer([make_linear_model(1), make_linear_model(3)])
    scorer.margins(table, lambda index, values, unseen_count: counts.append(unseen_count))
    assert sum(counts) == 1


def test_get_thread_count_follows_omp_num_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert get_thread_count() == 1
