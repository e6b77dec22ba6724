"""The sums and the solvers, against a serial program, finite differences and other libraries."""

from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special
from sklearn.linear_model import LogisticRegression

import nightscore
from distributed.engine_support import UNEVEN_EDGES, make_mixed_table
from nightscore.config.training import LogisticParams
from nightscore.dataset.labels import encode_labels
from nightscore.errors import SettingsError
from nightscore.execution.partitioned.base import LocalPartitionedData
from nightscore.execution.partitioned.spark import distribute_to_executors
from nightscore.model.features import Feature
from nightscore.model.model import Model
from nightscore.training.algorithms.logistic.blocks import encode_blocks
from nightscore.training.algorithms.logistic.objective import Objective
from nightscore.training.algorithms.logistic.solvers import minimize
from nightscore.training.blocks import build_row_block

TABLE = make_mixed_table()
FEATURES = (
    Feature("plan", ("basic", "plus", "pro")),
    Feature("spend"),
    Feature("words", size=12),
    Feature("constant"),
    Feature("visits"),
)
CLASSES = {"churned": (0, 1), "tier": ("low", "mid", "top")}
SOLVERS = ["lbfgs", "newton", "gradient_descent"]


def make_partitions(label, edges, table=TABLE):
    parts = [table[start:stop] for start, stop in pairwise(edges)]
    return [
        [build_row_block(part, part["w"].to_numpy(), FEATURES, label, absent_is_zero=False)]
        if len(part)
        else []
        for part in parts
    ]


def build_objective(data, label, **params):
    encoded = data.extend(partial(encode_blocks, FEATURES, label, CLASSES[label]))
    return Objective(encoded, FEATURES, 1 if label == "churned" else 3, LogisticParams(**params))


def make_objective(label, edges=(0, None), **params):
    return build_objective(
        LocalPartitionedData([(blocks,) for blocks in make_partitions(label, edges)]),
        label,
        **params,
    )


def compute_reference_loss(predictor, label, reg_param=0.0, standardization=True):
    """Compute the L2 objective from its definition, on one dense matrix."""
    frame = TABLE.to_pandas()
    weights = TABLE["w"].to_numpy()
    words = np.zeros((len(frame), 12))
    for row, vector in zip(words, frame.words, strict=True):
        row[vector["indices"]] = vector["values"]
    is_present = frame.spend.notna()
    spend = frame.spend.fillna(np.average(frame.spend[is_present], weights=weights[is_present]))
    x = np.column_stack([pd.get_dummies(frame.plan), spend, words, frame.constant, frame.visits])
    margins = x @ predictor.coefficients.T + predictor.intercepts
    if label == "churned":
        margins = np.hstack([np.zeros_like(margins), margins])
    y_true = encode_labels(TABLE, label, CLASSES[label])
    losses = special.logsumexp(margins, axis=1) - margins[np.arange(len(x)), y_true]
    variances = np.cov(x.T, aweights=weights).diagonal() if standardization else 1
    penalty = reg_param / 2 * (variances * predictor.coefficients**2).sum()
    return np.average(losses, weights=weights) + penalty


def assert_same_sums(serial, others, solver, iterations):
    """Run `solver` on `serial`, and compare the sums of `others` at every point it visits."""
    visited = []

    def evaluate_and_compare(x):
        expected = serial(x, with_hessian=solver == "newton")
        for other in others:
            # Only the order of additions differs.
            for actual_sum, expected_sum in zip(
                other(x, with_hessian=solver == "newton"), expected, strict=True
            ):
                if expected_sum is not None:
                    np.testing.assert_allclose(actual_sum, expected_sum, rtol=0, atol=1e-12)
        visited.append(x)
        return expected

    start = np.zeros(len(serial.l2))
    history = minimize(
        evaluate_and_compare, start, serial.l1, solver, iterations, 0, min_improvement=0
    ).history
    assert len(visited) > 3
    assert (np.diff(history) <= 0).all()


@pytest.mark.parametrize("label", CLASSES)
@pytest.mark.parametrize("solver", SOLVERS)
def test_any_partitioning_gives_serial_sums_at_every_iteration(label, solver):
    params = {"reg_param": 0.02, "elastic_net_param": 0.5}
    others = [make_objective(label, edges, **params) for edges in ([0, 7, None], UNEVEN_EDGES)]
    assert_same_sums(make_objective(label, **params), others, solver, 15)


@pytest.mark.parametrize(
    ("edges", "iterations"),
    [
        pytest.param([0, None], 4, marks=pytest.mark.integration),
        ([0, 7, None], 4),
        pytest.param(UNEVEN_EDGES, 3, marks=pytest.mark.integration),
    ],
)
def test_spark_gives_serial_sums_at_every_iteration(spark, edges, iterations):
    with distribute_to_executors(
        spark, make_partitions("tier", edges), aggregation_depth=2
    ) as data:
        other = build_objective(data, "tier", reg_param=0.02)
        assert_same_sums(make_objective("tier", reg_param=0.02), [other], "lbfgs", iterations)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.sampled_from(list(CLASSES)), st.booleans(), st.booleans(), st.integers(0, 99))
def test_loss_matches_definition_and_derivatives_match_finite_differences(
    label, standardization, fit_intercept, seed
):
    params = {"reg_param": 0.1, "standardization": standardization}
    function = make_objective(label, fit_intercept=fit_intercept, **params)
    x, direction = np.random.default_rng(seed).normal(size=(2, len(function.l2)))
    value, gradient, hessian = function(x, with_hessian=True)
    assert value == pytest.approx(
        compute_reference_loss(function.build_predictor(x), label, **params), rel=1e-11
    )
    ahead, behind = function(x + 1e-5 * direction), function(x - 1e-5 * direction)
    assert (ahead.value - behind.value) / 2e-5 == pytest.approx(gradient @ direction, abs=1e-7)
    np.testing.assert_allclose(
        (ahead.gradient - behind.gradient) / 2e-5, hessian @ direction, atol=1e-7
    )


@pytest.mark.parametrize("label", CLASSES)
def test_loss_is_finite_and_accurate_for_large_margins(label):
    function = make_objective(label)
    x = 2000 * np.random.default_rng(0).normal(size=len(function.l2))
    assert (
        np.abs(Model(FEATURES, function.build_predictor(x), CLASSES[label]).margins(TABLE)).max()
        > 5000
    )
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        value, gradient, hessian = function(x, with_hessian=True)
    assert value == pytest.approx(
        compute_reference_loss(function.build_predictor(x), label), rel=1e-11
    )
    assert np.isfinite(gradient).all() and np.isfinite(hessian).all()


@pytest.mark.parametrize("label", CLASSES)
@pytest.mark.parametrize("solver", SOLVERS)
def test_solver_reaches_scipy_minimum_with_same_zeros(label, solver):
    function = make_objective(label, reg_param=0.02, elastic_net_param=0.8)
    l1 = function.l1
    count = len(l1)

    def evaluate_split(parts):  # x = plus - minus, which makes L1 smooth within bounds
        value, gradient, _ = function(parts[:count] - parts[count:])
        return value + np.tile(l1, 2) @ parts, np.concatenate([l1 + gradient, l1 - gradient])

    options = {"ftol": 0, "gtol": 1e-10}
    bounds = optimize.Bounds(0, np.inf)
    best = optimize.minimize(
        evaluate_split, np.zeros(2 * count), jac=True, bounds=bounds, options=options
    )
    evaluate = partial(function, with_hessian=solver == "newton")
    solution = minimize(evaluate, np.zeros(count), l1, solver, 2000, 1e-8, min_improvement=0)
    assert solution.converged
    assert solution.history[-1] == pytest.approx(best.fun, abs=1e-11)
    zeros = (best.x[:count] == best.x[count:]) & (l1 > 0)
    assert zeros.any()
    np.testing.assert_array_equal((solution.x == 0) & (l1 > 0), zeros)


@pytest.mark.parametrize("solver", ["auto", "lbfgs"])
@pytest.mark.parametrize("label", CLASSES)
def test_default_fit_matches_scikit_learn(label, solver):
    table = TABLE.select(["visits", "amount", "active", label])
    model = nightscore.train(
        table,
        label,
        algorithm="logistic_regression",
        task="binary" if label == "churned" else "multiclass",
        holdout=0,
        params={"solver": solver},
    )
    matrix = table.drop(label).to_pandas().astype(float)
    no_penalty = {"alpha": 0} if "alpha" in LogisticRegression().get_params() else {"C": 1e12}
    estimator = LogisticRegression(solver="newton-cholesky", tol=1e-12, **no_penalty)
    expected = estimator.fit(matrix - matrix.mean(), table[label]).predict_proba(
        matrix - matrix.mean()
    )
    expected = expected[:, 1] if label == "churned" else expected
    np.testing.assert_allclose(model.predict(table), expected, atol=2e-5)
    assert not model.notes


def test_non_convergence_adds_note():
    params = {"solver": "gradient_descent", "max_iter": 2}
    table = TABLE.select(["spend", "plan", "churned"])
    [note] = nightscore.train(
        table, "churned", algorithm="logistic_regression", params=params
    ).notes
    assert "did not converge: it reached max_iter" in note


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_constant_columns_give_base_rate(fit_intercept):
    table = pa.table({"x": [0.1] * 40, "kind": ["a"] * 40, "y": [0, 0, 0, 1] * 10})
    params = {"fit_intercept": fit_intercept}
    model = nightscore.train(table, "y", algorithm="logistic_regression", holdout=0, params=params)
    assert not model.predictor.coefficients.any()
    np.testing.assert_allclose(model.predict(table), 0.25 if fit_intercept else 0.5)


def test_newton_rejects_too_many_coefficients():
    wide = pa.array(
        [{"type": 0, "size": 9000, "indices": [index], "values": [1.0]} for index in (0, 1)]
    )
    with pytest.raises(SettingsError, match="9,001 coefficients"):
        nightscore.train(
            pa.table({"x": wide, "y": [0, 1]}),
            "y",
            algorithm="logistic_regression",
            holdout=0,
            params={"solver": "newton"},
        )
