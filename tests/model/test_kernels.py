"""Both tree kernels return XGBoost's margins bit for bit."""

import json

import numpy as np
import pyarrow as pa
import pytest
import xgboost
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.special import expit

from forests import make_edge_case_rows, make_random_booster, make_random_thresholds
from nightscore.model.kernels import plan
from nightscore.model.kernels.bit_planes import BLOCK_ROWS
from nightscore.model.kernels.columns import copy_with_nulls
from nightscore.model.scorer import Scorer
from support import convert_booster, train_booster

quick_settings = settings(
    max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)


@pytest.fixture(params=["bit_sliced", "traversal"])
def kernel(request, monkeypatch):
    monkeypatch.setattr(plan, "is_traversal_faster", lambda *_: request.param == "traversal")


def assert_same_bits(actual, expected):
    assert actual.dtype == np.float32
    np.testing.assert_array_equal(
        actual.view(np.uint32), expected.reshape(actual.shape).view(np.uint32)
    )


def predict_with_xgboost(booster, rows):
    return booster.inplace_predict(rows, predict_type="margin", validate_features=False)


def make_chunked_table(rng, rows):
    """Return `rows` as chunked columns with nonzero offsets, and with most NaN as null."""
    columns = {}
    for index, values in enumerate(rows.T):
        offset = rng.integers(10)
        padded = np.concatenate([np.ones(offset), values])
        array = pa.array(padded, mask=np.isnan(padded) & (rng.random(len(padded)) < 0.7))[offset:]
        low, high = sorted(rng.integers(len(values) + 1, size=2))
        columns[f"f{index}"] = pa.chunked_array([array[:low], array[low:high], array[high:]])
    return pa.table(columns)


@quick_settings
@given(
    seed=st.integers(0, 2**32),
    leaf_counts=st.lists(
        st.sampled_from([1, 2, 3, 8, 9, 16, 17, 33, 64, 65, 129, 256, 257, 600]),
        min_size=1,
        max_size=4,
    ),
    shape=st.sampled_from(["complete", "irregular", "chain"]),
    threshold_counts=st.lists(st.sampled_from([0, 1, 6, 7, 40, 3000]), min_size=1, max_size=4),
    level_counts=st.dictionaries(
        st.integers(0, 3), st.sampled_from([1, 10, 100, 5000]), max_size=2
    ),
    output_count=st.sampled_from([1, 1, 3]),
    row_count=st.sampled_from(
        [0, 1, 63, 65, BLOCK_ROWS - 1, BLOCK_ROWS, BLOCK_ROWS + 1, 3 * BLOCK_ROWS + 7]
    ),
)
def test_generated_forests_match_xgboost(
    kernel, seed, leaf_counts, shape, threshold_counts, level_counts, output_count, row_count
):
    rng = np.random.default_rng(seed)
    thresholds = make_random_thresholds(rng, threshold_counts)
    booster = make_random_booster(rng, leaf_counts, shape, thresholds, level_counts, output_count)
    rows = make_edge_case_rows(rng, row_count, thresholds, level_counts)
    model = convert_booster(booster)
    for table in (rows, make_chunked_table(rng, rows)):
        margins = model.margins(table)
        assert margins.shape == ((row_count,) if output_count == 1 else (row_count, output_count))
        assert_same_bits(margins, predict_with_xgboost(booster, rows))


@pytest.mark.parametrize("count", [7, 8, 15, 16, 255, 256, 257, 511, 512, 1025])
def test_count_of_thresholds_near_power_of_two_matches_xgboost(kernel, count):
    rng = np.random.default_rng(count)
    thresholds = [np.arange(count, dtype=np.float32)]
    booster = make_random_booster(rng, [256] * (count // 20 + 1), "complete", thresholds, {})
    model = convert_booster(booster)
    forest = model.predictor.forest
    assert len(np.unique(forest.threshold[forest.numeric_splits])) == count
    rows = make_edge_case_rows(rng, 4000, thresholds, {})
    assert_same_bits(model.margins(rows), predict_with_xgboost(booster, rows))


@pytest.mark.parametrize(
    ("leaf_count", "shape"),
    [(4095, "complete"), (4095, "irregular"), (4097, "complete"), (32769, "complete")],
)
def test_tree_with_thousands_of_leaves_matches_xgboost(leaf_count, shape):
    rng = np.random.default_rng(0)
    thresholds = make_random_thresholds(rng, [50] * 30)
    booster = make_random_booster(rng, [leaf_count], shape, thresholds, {})
    rows = make_edge_case_rows(rng, 2000, thresholds, {})
    model = convert_booster(booster)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "_TRAVERSAL_LEVEL_COST", np.inf)
        assert_same_bits(model.margins(rows), predict_with_xgboost(booster, rows))


def test_merged_models_match_xgboost(kernel):
    rng = np.random.default_rng(1)
    thresholds = make_random_thresholds(rng, [400, 400, 5, 1])
    boosters = [
        make_random_booster(rng, [64] * 20, "complete", thresholds, {3: 20}),
        make_random_booster(rng, [90, 1, 300], "irregular", thresholds[:2], {}, output_count=4),
        make_random_booster(rng, [20] * 5, "chain", thresholds, {2: 7, 3: 50}),
    ]
    rows = make_edge_case_rows(rng, 40_000, thresholds, {3: 50})
    results = Scorer([*map(convert_booster, boosters)]).predict(
        make_chunked_table(rng, rows), margins=True
    )
    for margins, booster in zip(results, boosters, strict=True):
        assert_same_bits(
            margins, predict_with_xgboost(booster, rows[:, : booster.num_features()].copy())
        )


def make_training_data(labels="binary"):
    rng = np.random.default_rng(2)
    matrix = rng.normal(size=(3000, 6)).astype(np.float32)
    matrix[:, 5] = rng.integers(30, size=3000)
    signal = matrix[:, 0] * matrix[:, 1] + matrix[:, 5] % 3 + rng.normal(size=3000)
    matrix[rng.random(matrix.shape) < 0.1] = np.nan
    targets = {"binary": signal > 2.5, "classes": np.digitize(signal, [0, 2]), "size": abs(signal)}
    return matrix, targets[labels]


TRAINING_CASES = {
    "deep": ("binary", {"max_depth": 14, "min_child_weight": 0}),
    "loss guided": ("binary", {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 100}),
    "many bins": ("size", {"objective": "reg:squarederror", "max_bin": 2048, "max_depth": 9}),
    "one-hot splits": ("binary", {"max_cat_to_onehot": 100}),
    "dart": ("binary", {"booster": "dart", "rate_drop": 0.3}),
    "parallel trees": ("binary", {"num_parallel_tree": 3, "subsample": 0.6}),
    "softprob": ("classes", {"objective": "multi:softprob", "num_class": 3}),
    "softmax": ("classes", {"objective": "multi:softmax", "num_class": 3}),
    "extreme intercept": ("binary", {"base_score": 1e-7}),
    **{
        objective: (labels, {"objective": objective})
        for labels, objectives in {
            "binary": "reg:logistic binary:logitraw binary:hinge rank:pairwise",
            "size": "count:poisson reg:gamma reg:tweedie reg:absoluteerror reg:pseudohubererror "
            "reg:squaredlogerror survival:cox",
        }.items()
        for objective in objectives.split()
    },
    "quantile": ("size", {"objective": "reg:quantileerror", "quantile_alpha": 0.9}),
}


def assert_scores_match(booster, matrix, types=None, **options):
    model = convert_booster(booster)
    data = xgboost.DMatrix(
        matrix, feature_names=booster.feature_names, feature_types=types, enable_categorical=True
    )
    assert_same_bits(model.margins(matrix), booster.predict(data, output_margin=True, **options))
    scores, expected = model.predict(matrix), booster.predict(data, **options)
    if model.predictor.objective == "multi:softmax":
        scores = scores.argmax(axis=1)
    if model.predictor.objective == "binary:logitraw":
        expected = expit(expected)
    np.testing.assert_allclose(scores, expected, rtol=5e-7, atol=2e-7)
    return model


@pytest.mark.parametrize("name", TRAINING_CASES)
def test_trained_model_matches_xgboost(kernel, name):
    labels, params = TRAINING_CASES[name]
    matrix, targets = make_training_data(labels)
    types = [*"qqqqq", "c"]
    booster = train_booster(matrix, targets, types=types, **params)
    assert assert_scores_match(booster, matrix, types).predictor.forest is not None


def test_pruned_nodes_are_ignored(kernel):
    matrix, labels = make_training_data()
    booster = train_booster(matrix, labels, tree_method="exact", gamma=3)
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    assert any(int(tree["tree_param"]["num_deleted"]) for tree in trees)
    assert_scores_match(booster, matrix)


@pytest.mark.parametrize("name", ["deep", "softprob", "parallel trees"])
def test_trees_past_the_best_iteration_are_dropped(name):
    labels, params = TRAINING_CASES[name]
    matrix, targets = make_training_data(labels)
    booster = train_booster(matrix, targets, **params)
    booster.best_iteration = 3
    model = assert_scores_match(booster, matrix, iteration_range=(0, 4))
    assert model.predictor.to_xgboost().num_boosted_rounds() == 4


@pytest.mark.parametrize(
    ("labels", "params"),
    [
        ("binary", {"booster": "gblinear"}),
        ("classes", TRAINING_CASES["softprob"][1] | {"multi_strategy": "multi_output_tree"}),
    ],
)
def test_unsupported_model_falls_back_to_xgboost(labels, params):
    matrix, targets = make_training_data(labels)
    model = assert_scores_match(train_booster(matrix, targets, **params), matrix)
    assert model.predictor.forest is None
    assert len(model.predict(matrix[:0])) == 0


def test_model_without_trees_returns_intercept():
    matrix, labels = make_training_data()
    assert_scores_match(train_booster(matrix, labels, rounds=0, base_score=0.2), matrix)


def test_threads_do_not_change_the_result():
    matrix, labels = make_training_data()
    booster = train_booster(matrix, labels)
    rows = np.tile(matrix, (50, 1))
    for threads in (1, 2, 5):
        assert_same_bits(
            convert_booster(booster).margins(rows, threads=threads),
            predict_with_xgboost(booster, rows),
        )


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_copy_with_nulls_writes_only_its_output(dtype, step):
    is_valid = np.random.default_rng(0).random(105) < 0.5
    values = np.arange(100)
    buffer = np.full(100 * step + 20, -1, dtype)
    expected = buffer.copy()
    expected[: 100 * step : step] = np.where(is_valid[5:], values, np.nan)
    validity = np.packbits(is_valid, bitorder="little")
    copy_with_nulls(values, validity, 5, buffer[: 100 * step : step])
    np.testing.assert_array_equal(buffer, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_long_sliced_columns_match_xgboost(dtype):
    rng = np.random.default_rng(3)
    thresholds = make_random_thresholds(rng, [300, 40, 5, 1])
    booster = make_random_booster(rng, [64] * 10, "complete", thresholds, {3: 20})
    with np.errstate(over="ignore"):
        rows = make_edge_case_rows(rng, 20_010, thresholds, {3: 20}).astype(dtype)
    columns = {f"f{i}": pa.array(values, from_pandas=i == 1) for i, values in enumerate(rows.T)}
    margins = convert_booster(booster).margins(pa.table(columns)[7:], threads=1)
    assert_same_bits(margins, predict_with_xgboost(booster, rows[7:]))
