"""What DSIL and its rivals share: the parameters of an SVR, and the ways to solve one."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from dask.utils import format_bytes

from zsr_dask._checks import check_choice, check_count, check_number, too_large
from zsr_dask.kernels.features import Scaling
from zsr_dask.solvers.blocks import Moments, Program
from zsr_dask.solvers.dual import solve_kernel_ridge, solve_svr
from zsr_dask.solvers.insensitive import InsensitiveSolver
from zsr_dask.solvers.least_squares import Design, Ridge, Settings, Solution, penalised
from zsr_dask.training.estimator import Estimator

LOSSES = ["epsilon_insensitive", "squared"]
SOLVERS = ["auto", "structured", "gram"]
# Up to this many coefficients the structured solver is quick however few the rows.
FEW_COEFFICIENTS = 1000


class SupportVectorEstimator(Estimator):
    """A model made of fits that each minimise ½‖w‖² + C Σ L(r)."""

    _: KW_ONLY
    tol: float = 1e-6
    max_iter: int | None = None

    # Each subclass lists these among its own parameters, in its own order.
    C, epsilon, loss = 1.0, 0.1, "epsilon_insensitive"

    @property
    def n_iter_(self) -> int:
        """The solver's steps, or the most that it took for any one of several fits."""
        return self._solution.steps

    @property
    def _squared(self) -> bool:
        return self.loss == "squared"

    @property
    def _settings(self) -> Settings:
        return Settings(self.C, self.epsilon, self.tol, self.max_iter)

    def _check_params(self) -> None:
        super()._check_params()
        check_number("C", self.C)
        check_number("epsilon", self.epsilon, zero=True)
        check_choice("loss", self.loss, LOSSES)
        check_choice("value of standardize", self.standardize, [True, False])
        check_number("tol", self.tol)
        if self.max_iter is not None:
            check_count("max_iter", self.max_iter, least=1)

    def _complexity(self) -> tuple[float, ...]:
        return self.C, -self.epsilon

    @property
    def _solution(self) -> Any:
        """The solver's own predictor, without what the options put around it."""
        return self._state.fit.innermost


@dataclass(frozen=True)
class Loss:
    """A loss on outputs whose standard deviation is `unit`.

    `Settings` given to it are in standardised units, and coefficients come in the output's.
    """

    squared: bool
    unit: float

    def in_output_units(self, settings: Settings) -> Settings:
        return replace(settings, C=settings.C * self.unit, epsilon=settings.epsilon * self.unit)

    def solve_path(
        self, design: Design, scaling: Scaling, moments: Moments, path: Sequence[Settings]
    ) -> Program[list[Solution]]:
        """The structured solver at each point, which starts from the point before."""
        if self.squared:
            ridge = Ridge(design, scaling, moments)
            return [ridge.solve(settings.C) for settings in path]
        solutions: list[Solution] = []
        for before, settings in pairwise([path[0], *path]):
            if solutions and (same := _still_optimal(solutions[-1], before, settings)):
                solutions.append(same)
                continue
            solver = InsensitiveSolver(design, scaling, moments, self.in_output_units(settings))
            solutions.append((yield from solver.solve(solutions[-1].coef if solutions else None)))
        return solutions

    def solve_dual(
        self, kernel: np.ndarray, y: np.ndarray, weight: np.ndarray, settings: Settings
    ) -> Solution:
        """The Gram solver. The coefficients are the constant and then each row's α."""
        mean = np.average(y, weights=weight)
        # LIBSVM's tolerance is absolute, so it gets the standardised output.
        method = solve_kernel_ridge if self.squared else solve_svr
        solution = method(kernel, (y - mean) / self.unit, weight, settings)
        coef = self.unit * solution.coef
        coef[0] += mean
        objective, gap = solution.objective * self.unit**2, solution.gap * self.unit**2
        return replace(solution, coef=coef, objective=objective, gap=gap)


def _still_optimal(solution: Solution, before: Settings, now: Settings) -> Solution | None:
    """The same coefficients at a larger C, which changes nothing once every row is in the tube."""
    if now.C < before.C or now.epsilon != before.epsilon:
        return None
    loss = max(solution.objective - 0.5 * float(np.sum(penalised(solution.coef) ** 2)), 0)
    # The dual bound holds for any larger C, so only the objective moves.
    rise = loss * (now.C / before.C - 1)
    if solution.gap + rise > now.tol * (solution.objective - solution.gap):
        return None
    return replace(solution, objective=solution.objective + rise, gap=solution.gap + rise)


def check_finite(coef: np.ndarray) -> np.ndarray:
    if not np.isfinite(coef).all():
        raise ValueError("The solver overflowed. Use standardize=True and a smaller C.")
    return coef


def gram_bytes(rows: int, squared: bool) -> int:
    """The memory of the Gram solver: the matrix, and for the squared loss its factor."""
    return 8 * rows**2 * (2 if squared else 1)


def choose_solver(
    asked: str, rows: int, size: int, needs: dict[str, int], memory_limit: int, wide: bool
) -> tuple[str, str]:
    """The solver for `size` coefficients and the reason for it, given the bytes that each needs."""
    solver, why = asked, "as asked"
    if solver == "auto":
        solver, why = "structured", "its time is linear in the rows"
        if wide:
            solver, why = "gram", "there are more coefficients than rows"
        elif needs["gram"] <= memory_limit < needs["structured"]:
            solver, why = "gram", "the structured solver's Hessian would not fit a worker"
    if needs[solver] > memory_limit:
        raise ValueError(_too_large(solver, rows, size, needs, memory_limit))
    return solver, why


def _too_large(solver: str, rows: int, size: int, needs: dict[str, int], memory_limit: int) -> str:
    other = "structured" if solver == "gram" else "gram"
    what = (
        f"The Gram matrix of {rows:,} rows" if solver == "gram" else f"Solving for {size:,} terms"
    )
    advice = (
        f'Use solver="{other}", which solves the same problem in {format_bytes(needs[other])}.'
        if needs[other] <= memory_limit
        else f'solver="{other}" would not fit either: use fewer features or landmarks.'
    )
    return f"{too_large(what, needs[solver], memory_limit)} {advice}"
