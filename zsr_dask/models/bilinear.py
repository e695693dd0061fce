"""Training f(x, s) = s̃ᵀ W x̃ by either solver, and the fit that results."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from zsr_dask._archive import archived
from zsr_dask.cluster.memory import reserve
from zsr_dask.kernels.formulas import with_constant
from zsr_dask.kernels.gram import assemble, gram
from zsr_dask.models.fits import Fit, LinearFit, Outcome
from zsr_dask.models.learner import attempt
from zsr_dask.models.subset import Subset
from zsr_dask.models.svr import Loss, check_finite, gram_bytes
from zsr_dask.solvers.blocks import Program, Query
from zsr_dask.solvers.design import Design, Scaling
from zsr_dask.solvers.insensitive import InsensitiveSolver
from zsr_dask.solvers.objective import Settings, Solution
from zsr_dask.solvers.ridge import Ridge
from zsr_dask.solvers.working_set import all_rows


@archived("BilinearFit")
@dataclass(frozen=True)
class BilinearFit(LinearFit):
    """W in the output's units, on x̃ and on s̃ = (1, (s − side_center) · side_factor)."""

    coef: np.ndarray
    x_center: np.ndarray
    x_scale: np.ndarray
    side_center: np.ndarray
    side_factor: np.ndarray
    solver: str
    objective: float
    gap: float
    steps: int
    converged: bool

    def lines(self, side: np.ndarray) -> np.ndarray:
        scaled = with_constant((side - self.side_center) * self.side_factor)
        return Scaling(self.x_center, self.x_scale).unscale(scaled @ self.coef)

    def raw_coef(self) -> np.ndarray:
        """W on (1, s) and (1, x) in the data's units."""
        coef = Scaling(self.x_center, self.x_scale).unscale(self.coef)
        slopes = coef[1:] * self.side_factor[:, None]
        return np.vstack([coef[0] - self.side_center @ slopes, slopes])


class Bilinear:
    """One training set under one scaling. `Settings` given to it are in standardised units."""

    def __init__(self, train: Subset, standardize: bool, side_scale: float, squared: bool) -> None:
        self._train, self._scaling = train, train.x_scaling(standardize)
        self._loss = Loss(squared, train.y_scale(standardize))
        side = train.side_scaling(standardize)
        self._side_center, self._side_factor = side.center, side_scale / side.scale
        self._side = (train.side - self._side_center) * self._side_factor

    def by_moments(self, path: Sequence[Settings]) -> list[Outcome]:
        """The squared loss on the structured solver."""
        design = Design(self._side)
        ridge = Ridge(design, self._scaling, self._train.moments)

        def solve(settings: Settings) -> Fit:
            solution = ridge.solve(settings.C)
            return self._fit("structured", design.lift(solution.coef), solution)

        return [attempt(solve, settings) for settings in path]

    def by_passes(self, settings: Settings, start: Fit | None) -> Program[Fit]:
        """The ε-insensitive loss on the structured solver."""
        design = Design(self._side)
        solver = InsensitiveSolver(
            design, self._scaling, self._train.moments, self._loss.in_output_units(settings)
        )
        warm = design.project(start.coef) if isinstance(start, BilinearFit) else None
        solution = yield from solver.solve(warm)
        return self._fit("structured", design.lift(solution.coef), solution)

    def by_gram(self, path: Sequence[Settings], room: int) -> Program[list[Outcome]]:
        """Either loss on one Gram matrix, built and used inside one task."""
        return (yield Query(partial(all_rows, self._scaling), partial(self._on_gram, path, room)))

    def _on_gram(
        self,
        path: Sequence[Settings],
        room: int,
        targets: np.ndarray,
        x: np.ndarray,
        y: np.ndarray,
        weight: np.ndarray,
    ) -> list[Outcome]:
        side = self._side[targets]

        def solve(settings: Settings) -> Fit:
            solution = self._loss.solve_dual(kernel, y, weight, settings)
            # The kernel is linear in φ, so the support vectors collapse into W.
            coef = (with_constant(side).T * solution.coef[1:]) @ x
            coef[0, 0] += solution.coef[0]
            return self._fit("gram", coef, solution)

        with reserve(gram_bytes(len(y), self._loss.squared), room):
            kernel = assemble(gram(x[:, 1:], side))
            return [attempt(solve, settings) for settings in path]

    def _fit(self, solver: str, coef: np.ndarray, solution: Solution) -> BilinearFit:
        return BilinearFit(
            coef=check_finite(coef),
            x_center=self._scaling.center,
            x_scale=self._scaling.scale,
            side_center=self._side_center,
            side_factor=self._side_factor,
            solver=solver,
            objective=solution.objective / self._loss.unit**2,
            gap=solution.gap / self._loss.unit**2,
            steps=max(solution.steps, 1),
            converged=bool(solution.converged),
        )
