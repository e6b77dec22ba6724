"""Minimizes f(x) + sum(l1 * |x|) for a smooth convex f, in as few evaluations as possible.

The solvers differ only in their search direction. They share the line search and stopping criteria.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import daxpy

_LBFGS_HISTORY_SIZE = 10
_IMPROVEMENT_WINDOW = 10
_SUFFICIENT_DECREASE = 1e-4
_MAX_LINE_SEARCH_STEPS = 40
_ROUNDING_ERROR = 4 * np.finfo(float).eps
# Hessians are singular: one-hot entries sum to the intercept's, and softmax is shift-invariant.
_DAMPING = 1e-10
_MAX_INNER_ITERATIONS = 500
_INNER_RELATIVE_TOLERANCE = 1e-4


class ObjectiveValue(NamedTuple):
    """The smooth part of the objective at one point."""

    value: float
    gradient: np.ndarray
    hessian: np.ndarray | None = None


@dataclass(frozen=True)
class Solution:
    """The last point, and the `reason` why the solver stopped there."""

    x: np.ndarray
    history: list[float]  # the objective at the start, and after each iteration
    converged: bool
    reason: str


class _Point:
    def __init__(self, x: np.ndarray, smooth: ObjectiveValue, l1: np.ndarray | None) -> None:
        self.x = x
        self.smooth = smooth
        self.penalty = 0.0 if l1 is None else float(l1 @ np.abs(x))
        self.objective = smooth.value + self.penalty
        # The gradient of the whole objective. Where x is 0, it is the smallest subgradient.
        self.pseudo_gradient = smooth.gradient
        if l1 is not None:
            l1_gradient = np.where(x == 0, np.clip(-smooth.gradient, -l1, l1), l1 * np.sign(x))
            self.pseudo_gradient = smooth.gradient + l1_gradient


class _GradientDescent:
    stays_in_orthant = True

    def __init__(self, l1: np.ndarray | None) -> None:
        self.l1 = l1
        self.scale = 0.0

    def compute_direction(self, point: _Point) -> np.ndarray:
        self.scale = self.scale or 1 / max(float(np.linalg.norm(point.pseudo_gradient)), 0.25)
        return -self.scale * point.pseudo_gradient

    def update_state(self, previous: _Point, current: _Point, step_size: float) -> None:
        self.scale *= 1.5 if step_size == 1 else step_size


class _Lbfgs(_GradientDescent):
    """With L1 this is OWL-QN (Andrew and Gao, 2007), with curvature from the entries that moved."""

    def __init__(self, l1: np.ndarray | None) -> None:
        super().__init__(l1)
        self.pairs: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_LBFGS_HISTORY_SIZE)

    def compute_direction(self, point: _Point) -> np.ndarray:
        if not self.pairs:
            return super().compute_direction(point)
        direction = -point.pseudo_gradient
        alphas = []
        for step, gradient_change, curvature in reversed(self.pairs):
            alphas.append(step @ direction / curvature)
            direction = daxpy(gradient_change, direction, a=-alphas[-1])
        direction *= self.scale
        for step, gradient_change, curvature in self.pairs:
            beta = gradient_change @ direction / curvature
            direction = daxpy(step, direction, a=alphas.pop() - beta)
        return direction

    def update_state(self, previous: _Point, current: _Point, step_size: float) -> None:
        step = current.x - previous.x
        gradient_change = current.smooth.gradient - previous.smooth.gradient
        if self.l1 is not None:
            gradient_change *= step != 0
        curvature = float(step @ gradient_change)
        squared_norm = float(gradient_change @ gradient_change)
        if curvature > 0 and squared_norm > 0:
            self.pairs.append((step, gradient_change, curvature))
            self.scale = curvature / squared_norm


class _Newton(_GradientDescent):
    """With L1, the step goes to the minimum of the quadratic approximation plus the penalty."""

    stays_in_orthant = False

    def compute_direction(self, point: _Point) -> np.ndarray:
        _, gradient, undamped = point.smooth
        assert undamped is not None
        damping = _DAMPING * max(undamped.diagonal().max(), _DAMPING)
        hessian = undamped + damping * np.eye(len(gradient))
        if self.l1 is None:
            return -np.linalg.solve(hessian, gradient)

        def evaluate_quadratic(x: np.ndarray) -> ObjectiveValue:
            step = x - point.x
            hessian_product = hessian @ step
            value = float(step @ (gradient + hessian_product / 2))
            return ObjectiveValue(value, gradient + hessian_product)

        tolerance = _INNER_RELATIVE_TOLERANCE * np.abs(point.pseudo_gradient).max()
        solution = minimize(
            evaluate_quadratic,
            point.x,
            self.l1,
            "lbfgs",
            _MAX_INNER_ITERATIONS,
            tolerance,
            min_improvement=0,
        )
        return solution.x - point.x


_SOLVERS = {"lbfgs": _Lbfgs, "newton": _Newton, "gradient_descent": _GradientDescent}


def minimize(
    function: Callable[[np.ndarray], ObjectiveValue],
    initial_x: np.ndarray,
    l1: np.ndarray | None,
    solver_name: str,
    max_iterations: int,
    tolerance: float,
    *,
    min_improvement: float,
) -> Solution:
    """Minimize `function` plus the `l1` penalty from `initial_x`, with the solver `solver_name`.

    The search ends after `max_iterations`, when no entry of the gradient exceeds `tolerance`, or
    when ten iterations lower the objective by a fraction under `min_improvement`.
    """
    solver = _SOLVERS[solver_name](l1)
    point = _Point(initial_x, function(initial_x), l1)
    history = [point.objective]
    while True:
        if np.abs(point.pseudo_gradient).max(initial=0) <= tolerance:
            return Solution(point.x, history, True, "the gradient is within tol")
        if len(history) > _IMPROVEMENT_WINDOW:
            improvement = history[-1 - _IMPROVEMENT_WINDOW] - history[-1]
            if improvement < min_improvement * history[-1]:
                return Solution(point.x, history, True, "the objective stopped decreasing")
        if len(history) > max_iterations:
            return Solution(point.x, history, False, "it reached max_iter")
        direction = solver.compute_direction(point)
        expected_decrease = abs(point.pseudo_gradient @ direction)
        rounding_error = _ROUNDING_ERROR * abs(point.objective)
        if expected_decrease <= rounding_error:
            return Solution(point.x, history, True, "the remaining gain is below rounding error")
        accepted_step = _search_line(function, point, direction, solver)
        if accepted_step is None:
            is_flat = expected_decrease <= 1e4 * rounding_error
            return Solution(point.x, history, is_flat, "no step lowers the objective")
        next_point, step_size = accepted_step
        solver.update_state(point, next_point, step_size)
        point = next_point
        history.append(point.objective)


def _search_line(
    function: Callable[[np.ndarray], ObjectiveValue],
    point: _Point,
    direction: np.ndarray,
    solver: _GradientDescent,
) -> tuple[_Point, float] | None:
    """Backtrack from a step size of 1 until the decrease satisfies the Armijo condition."""
    step_size = 1.0
    l1 = solver.l1
    for _ in range(_MAX_LINE_SEARCH_STEPS):
        x = point.x + step_size * direction
        if l1 is not None and solver.stays_in_orthant:
            # An entry that would change sign stops at 0, which makes the solution sparse.
            orthant = np.where(point.x == 0, -point.pseudo_gradient, point.x)
            x[(x * orthant <= 0) & (l1 > 0)] = 0
        candidate = _Point(x, function(x), l1)
        expected_change = point.smooth.gradient @ (x - point.x) + candidate.penalty - point.penalty
        change = candidate.objective - point.objective
        if expected_change < 0 and change <= _SUFFICIENT_DECREASE * expected_change:
            return candidate, step_size
        if abs(expected_change) <= _ROUNDING_ERROR * abs(point.objective):
            break
        # Quadratic interpolation, limited to between a tenth and a half of the step.
        fraction = 0.5
        if change > expected_change:
            fraction = expected_change / (2 * (expected_change - change))
        step_size *= min(0.5, max(0.1, fraction))
    return None
