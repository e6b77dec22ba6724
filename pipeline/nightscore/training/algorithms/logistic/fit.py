"""Fits logistic regression in the same way on every engine. objective.py defines the objective."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from nightscore.config.training import LogisticParams
from nightscore.dataset.labeled import MAX_BATCH_ROWS
from nightscore.errors import SettingsError
from nightscore.execution.partitioned.base import LocalPartitionedData
from nightscore.metrics.evaluation import Table
from nightscore.model.features import Feature
from nightscore.model.linear import LinearPredictor, get_coefficient_slices
from nightscore.model.scorer import get_thread_count
from nightscore.training.algorithms.logistic.blocks import encode_blocks
from nightscore.training.algorithms.logistic.objective import Objective
from nightscore.training.algorithms.logistic.solvers import minimize
from nightscore.training.blocks import RowBlock, build_row_block
from nightscore.training.missing_values import center_level_coefficients
from nightscore.training.problem import FitResult, PartitionedProblem, TrainingProblem

# Newton's method needs a tenth of the passes and tolerates correlated columns, but a pass is
# quadratic in a row's terms, and a step is cubic in the coefficients.
_MAX_AUTO_NEWTON_COEFFICIENTS = 1500
_MAX_NEWTON_COEFFICIENTS = 5000
_MAX_AUTO_NEWTON_TERMS = 200
_MAX_AUTO_NEWTON_OPERATIONS = 2e10
_MAX_LISTED_VECTOR_TERMS = 1000


def partition_problem(problem: TrainingProblem) -> PartitionedProblem:
    """Divide the training rows of `problem` among this process's threads."""
    data = problem.data
    scope_mask = problem.split.scope_mask
    columns = [
        *(feature.name for feature in problem.features),
        problem.settings.label,
        *problem.settings.offset_columns,
    ]

    def iter_blocks(offsets: Iterable[int]) -> Iterator[RowBlock]:
        for offset in offsets:
            rows = slice(offset, offset + MAX_BATCH_ROWS)
            mask = scope_mask[rows]
            if mask.any():
                table = data.table[rows].select(columns)
                yield build_row_block(
                    table if mask.all() else table.filter(mask),
                    None if data.weights is None else data.weights[rows][mask],
                    problem.features,
                    problem.settings.label,
                    offset=problem.settings.offset,
                    absent_is_zero=problem.absent_is_zero,
                )

    offsets = list(range(0, len(data), MAX_BATCH_ROWS))
    thread_count = min(get_thread_count(), len(offsets))
    partitions = [(offsets[index::thread_count],) for index in range(thread_count)]
    return PartitionedProblem(
        problem.settings,
        LocalPartitionedData(partitions).map(iter_blocks),
        problem.features,
        problem.classes,
        problem.constant_score,
        problem.absent_is_zero,
        problem.training_row_count,
        thread_count,
        validates_by_key=False,
    )


def fit_logistic(problem: PartitionedProblem) -> FitResult:
    """Minimize the objective over the blocks of `problem`."""
    features = problem.features
    classes = problem.classes
    params = LogisticParams.model_validate(problem.settings.params)
    data = problem.data.extend(partial(encode_blocks, features, problem.settings.label, classes))
    is_binary = len(classes) == 2
    priors = problem.constant_score
    if is_binary:
        priors = [1 - priors[0], priors[0]]
    with threadpool_limits(1, "blas"):  # the partitions already run in parallel
        objective = Objective(data, features, 1 if is_binary else len(classes), params)
        solver = _choose_solver(params, objective)
        solution = minimize(
            partial(objective, with_hessian=solver == "newton"),
            objective.get_initial_point(np.array(priors)),
            objective.l1,
            solver,
            params.max_iter,
            params.tol,
            min_improvement=params.tol / 100,  # the objective converges long before the scores do
        )
    predictor = objective.build_predictor(solution.x)
    if problem.absent_is_zero:  # the blocks already have zeros for missing numbers
        predictor.fills[:] = 0
    # A feature's importance approximates the standard deviation of its term in the margin.
    deviations = objective.to_model_order(objective.standard_deviations)
    variances = ((predictor.coefficients * deviations) ** 2).sum(axis=0)
    importances = np.sqrt(
        [variances[entries].sum() for entries in get_coefficient_slices(features)]
    )
    # Centering would move the coefficients that an L1 penalty has set to zero.
    if params.fit_intercept and not params.reg_param * params.elastic_net_param:
        moments = objective.moments
        entry_fractions = objective.to_model_order(moments.entries[0]) / moments.weight
        predictor = center_level_coefficients(
            predictor, features, entry_fractions, moments.row_count
        )
    solver_report = {
        "solver": solver,
        "iterations": len(solution.history) - 1,
        "converged": solution.converged,
        "stopped_because": solution.reason,
    }
    notes = []
    if not solution.converged:
        notes.append(
            f"The fit did not converge: {solution.reason}. "
            "Raise params.max_iter or params.reg_param."
        )
    return FitResult(
        predictor,
        params.model_dump() | solver_report,
        importances,
        curves={"objective": solution.history},
        notes=notes,
        tables={"coefficients": _build_coefficient_table(predictor, problem)},
    )


def _choose_solver(params: LogisticParams, objective: Objective) -> str:
    coefficient_count = objective.output_count * objective.entry_count
    if params.solver == "newton" and coefficient_count > _MAX_NEWTON_COEFFICIENTS:
        raise SettingsError(
            f"The model has {coefficient_count:,} coefficients, and newton takes up to "
            f"{_MAX_NEWTON_COEFFICIENTS:,}. Set params.solver to lbfgs."
        )
    if params.solver != "auto":
        return params.solver
    moments = objective.moments
    terms_per_row = objective.output_count * (1 + moments.value_count / moments.row_count)
    is_cheap = (
        terms_per_row <= _MAX_AUTO_NEWTON_TERMS
        or moments.row_count * terms_per_row**2 <= _MAX_AUTO_NEWTON_OPERATIONS
    )
    return "newton" if coefficient_count <= _MAX_AUTO_NEWTON_COEFFICIENTS and is_cheap else "lbfgs"


def _build_coefficient_table(predictor: LinearPredictor, problem: PartitionedProblem) -> Table:
    output_classes = problem.classes[-len(predictor.coefficients) :]
    slices = get_coefficient_slices(problem.features)
    return [
        {"class": str(label), "column": feature.name, "level": str(level), "coefficient": value}
        for label, coefficients in zip(output_classes, predictor.coefficients, strict=True)
        for feature, entries in zip(problem.features, slices, strict=True)
        for level, value in _list_terms(feature, coefficients[entries])
    ]


def _list_terms(feature: Feature, coefficients: np.ndarray) -> Iterable[tuple[object, float]]:
    """Pair `coefficients` with levels. For a vector, list only the indices of the largest."""
    if not feature.size:
        return zip(feature.levels or [""], coefficients.tolist(), strict=True)
    indices = np.argsort(-np.abs(coefficients))[:_MAX_LISTED_VECTOR_TERMS]
    return zip(indices.tolist(), coefficients[indices].tolist(), strict=True)
