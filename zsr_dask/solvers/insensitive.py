"""The ε-insensitive loss in time linear in the rows, as passes that keep no state on them.

Smoothed Newton steps are cheap and come close while many rows lie near the kinks of the loss. The
interior point method then finishes exactly on a working set, which for a small problem is every
row.
"""

from copy import copy
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.linalg import cho_solve

from zsr_dask.solvers import smoothed, working_set
from zsr_dask.solvers.blocks import Program, Query
from zsr_dask.solvers.design import Design, Scaling, factorise, penalised
from zsr_dask.solvers.interior import solve_interior
from zsr_dask.solvers.moments import Moments
from zsr_dask.solvers.objective import Certificate, Settings, Solution
from zsr_dask.solvers.ridge import Ridge

_FEW_ROWS = 5000
_NEWTON_STEPS, _ROUNDS = 25, 40


@dataclass(frozen=True)
class _Point:
    """The smoothed objective and its derivatives at some coefficients and zone width μ."""

    coef: np.ndarray
    mu: float
    value: float
    descent: np.ndarray
    zone_outer: np.ndarray
    zone_rows: int
    smoothing_gap: float


class InsensitiveSolver:
    """One fit. `solve` is a program: see `blocks.Program`."""

    def __init__(
        self, design: Design, scaling: Scaling, moments: Moments, settings: Settings
    ) -> None:
        self._design, self._scaling, self._settings = design, scaling, settings
        self._moments, self._rows = moments, int(moments.rows.sum())
        self._blank = Certificate(design, scaling, moments, settings)
        self._certificate = copy(self._blank)
        self._size = self._blank.coef.size
        self._steps = 0
        # A zone this narrow is as good as no smoothing.
        self._sharp = 1e-7 * self._blank.spread
        # Solving on this many rows costs about one pass, unless there are many coefficients.
        self._working_rows = max(20 * self._size, min(self._rows // 300, 100_000))

    def solve(self, start: np.ndarray | None = None) -> Program[Solution]:
        """Solve from `start`, the solution at a nearby C, or else from a ridge fit."""
        if self._rows <= max(3 * self._working_rows, 4 * len(self._moments.rows), _FEW_ROWS):
            return (yield Query(partial(working_set.all_rows, self._scaling), self._interior()))
        if (near := (yield from self._approach(start))) is not None:
            yield from self._finish(near)
        return self._certificate.solution(self._steps)

    def _interior(self) -> partial[Solution]:
        return partial(solve_interior, self._design, copy(self._blank))

    def _may_step(self, most: int) -> bool:
        return self._steps < min(most, self._settings.max_iter or most)

    def _approach(self, start: np.ndarray | None) -> Program[np.ndarray | None]:
        """Newton steps while the zone narrows to a working set. None if nothing is left to do."""
        spread = self._blank.spread
        point = yield from self._evaluate(*self._first_point(start))
        while point.zone_rows < self._working_rows / 4 and point.mu < spread:
            point = yield from self._evaluate(point.coef, min(8 * point.mu, spread))

        while self._may_step(_NEWTON_STEPS):
            # A nearly empty zone may hide an interval of equally good constants.
            if self._certificate.met() and point.zone_rows > self._size:
                return None
            self._steps += 1
            step, mu = self._newton_step(point), point.mu
            decrement = np.vdot(point.descent, step)
            if decrement <= 3 * point.smoothing_gap + 1e-9 * point.value:
                close = point.smoothing_gap <= 1e-3 * point.value
                few = 1.5 * self._working_rows if close else 2 * self._size
                if point.zone_rows <= few or mu < self._sharp:
                    return point.coef + step
                mu *= np.clip(0.8 * self._working_rows / point.zone_rows, 0.1, 0.4)
            trial = yield from self._evaluate(point.coef + step, mu)
            if mu == point.mu and trial.value > point.value - 0.05 * decrement:
                length = yield from self._line_search(point.coef, step, mu)
                trial = yield from self._evaluate(point.coef + length * step, mu)
            point = trial
        return point.coef

    def _finish(self, best: np.ndarray) -> Program[None]:
        """Solve on a working set, adding the rows that its solution wrongly carried over a kink."""
        certificate, lines = self._certificate, self._design.lines
        share = self._working_rows / self._rows
        # A solution puts rows exactly on kinks. In a tube a hair wider, rounding cannot sort them.
        tube = self._settings.epsilon + self._sharp / 100
        scan = partial(working_set.reduced_rows, self._scaling, tube, share)
        rounds: list[working_set.Round] = [(lines(best), None)]
        last_step = self._steps + _ROUNDS
        while self._may_step(last_step):
            self._steps += 1
            trial = yield Query(partial(scan, rounds), self._interior())
            certificate.bound = max(certificate.bound, trial.objective - trial.gap)
            yield from self._evaluate(trial.coef, self._sharp)
            # If the working set's own gap is what remains, more rows cannot help.
            if certificate.met() or (not trial.converged and trial.gap > certificate.gap / 2):
                return
            step = trial.coef - best
            best = best + step * (yield from self._line_search(best, step, self._sharp))
            rounds = [*rounds, (lines(best), lines(trial.coef))]

    def _first_point(self, start: np.ndarray | None) -> tuple[np.ndarray, float]:
        spread = self._certificate.spread
        coef = start
        if coef is None:
            ridge = Ridge(self._design, self._scaling, self._moments)
            coef = ridge.solve(self._settings.C / (2 * spread)).coef
        errors = self._moments.squared_errors(self._scaling.unscale(self._design.lines(coef)))
        error = np.sqrt(errors.sum() / self._moments.weight.sum())
        share = np.clip(10 * self._working_rows / self._rows, 0.02, 0.5)
        return coef, share * max(error, 1e-3 * spread)

    def _evaluate(self, coef: np.ndarray, mu: float) -> Program[_Point]:
        C, epsilon, design = self._settings.C, self._settings.epsilon, self._design
        scan = partial(smoothed.derivatives, self._scaling, design.lines(coef), epsilon, mu)
        sums, outer, totals = yield Query(scan)
        loss, gain, value, zone_rows = totals.sum(axis=0)
        pull = C * design.gradient(sums)
        self._certificate.record_primal(coef, loss)
        self._certificate.record_dual(coef, pull, C * gain)
        return _Point(
            coef=coef,
            mu=mu,
            value=0.5 * np.sum(penalised(coef) ** 2) + C * value,
            descent=pull - penalised(coef),
            zone_outer=C * outer,
            zone_rows=int(zone_rows),
            smoothing_gap=C * (loss - gain),
        )

    def _newton_step(self, point: _Point) -> np.ndarray:
        hessian = self._design.hessian(point.zone_outer)
        # An empty zone leaves the constant without curvature; this holds its step to y's spread.
        hessian[0, 0] += abs(point.descent[0, 0]) / self._blank.spread + 1e-12
        factor = factorise(hessian)
        step = cho_solve(factor, point.descent.ravel(), check_finite=False)
        return step.reshape(point.descent.shape)

    def _line_search(self, coef: np.ndarray, step: np.ndarray, mu: float) -> Program[float]:
        """The length of step at which the smoothed objective stops falling."""
        lines, d_lines = self._design.lines(coef), self._design.lines(step)
        epsilon = self._settings.epsilon
        (slopes,) = yield Query(
            partial(smoothed.slopes, self._scaling, lines, d_lines, epsilon, mu)
        )
        slope = self._settings.C * slopes.sum(axis=0) + np.vdot(penalised(coef), step)
        slope += smoothed.LENGTHS * np.sum(penalised(step) ** 2)
        return float(np.interp(0, np.maximum.accumulate(slope), smoothed.LENGTHS))
