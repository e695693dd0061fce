"""The ε-insensitive loss in time linear in the rows, as passes that keep no state on them.

Smoothed Newton steps are cheap and come close while many rows lie near the kinks of the loss. The
interior point method then finishes exactly on a working set, which for a small problem is every
row.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.linalg import cho_solve

from zsr_dask.kernels.features import Scaling, strips
from zsr_dask.solvers.blocks import (
    Arrays,
    Moments,
    Pass,
    Program,
    RowBlock,
    all_rows,
    apply_lines,
    join,
    outer_sums,
    sum_by_target,
    weighted_sums,
)
from zsr_dask.solvers.interior import Certificate, solve_interior
from zsr_dask.solvers.least_squares import Design, Ridge, Settings, Solution, factorise, penalised

_FEW_ROWS = 5000
_NEWTON_STEPS, _ROUNDS = 25, 40
# Every so many rows make a sample. A prime falls in with no daily or weekly cycle.
_STRIDE = 17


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
            return (yield Pass(partial(all_rows, self._scaling), self._interior()))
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
        scan = partial(reduced_rows, self._scaling, tube, share)
        rounds: list[Round] = [(lines(best), None)]
        last_step = self._steps + _ROUNDS
        while self._may_step(last_step):
            self._steps += 1
            trial = yield Pass(partial(scan, rounds), self._interior())
            certificate.bound = max(certificate.bound, trial.objective - trial.gap)
            losses = partial(total_loss, self._scaling, lines(trial.coef), self._settings.epsilon)
            certificate.record_primal(trial.coef, (yield Pass(losses))[0].sum())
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
        scan = partial(derivatives, self._scaling, design.lines(coef), epsilon, mu)
        sums, outer, totals = yield Pass(scan)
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
        (slopes,) = yield Pass(partial(slopes_along, self._scaling, lines, d_lines, epsilon, mu))
        slope = self._settings.C * slopes.sum(axis=0) + np.vdot(penalised(coef), step)
        slope += LENGTHS * np.sum(penalised(step) ** 2)
        return float(np.interp(0, np.maximum.accumulate(slope), LENGTHS))


LENGTHS = np.concatenate([[0], np.geomspace(1e-12, 1, 511)])


def derivatives(
    scaling: Scaling, lines: np.ndarray, epsilon: float, mu: float, blocks: Sequence[RowBlock]
) -> Arrays:
    """Per target Σ α x̃ and Σ D x̃x̃ᵀ of the smoothed loss, without C; then the batch's totals.

    With z = |r| − ε that loss is 0 up to z = 0, z²/2μ in the zone 0 < z < μ, and z − μ/2 beyond.
    The totals are the loss, Σ |α| z, the smoothed loss, and the number of rows in the zone.
    """
    by_cell, totals = [], np.zeros((1, 4))
    for block in blocks:
        to_x = block.to_scaled(scaling)
        residual = block.residuals(to_x, lines)
        excess = _excess(residual, epsilon)
        clipped = np.minimum(excess, mu)
        zone = np.flatnonzero((excess > 0) & (excess < mu))
        if block.weight is None:
            loss, size, curvature = excess.sum(), clipped, None
        else:
            loss, size, curvature = (
                excess @ block.weight,
                clipped * block.weight,
                block.weight[zone],
            )
        gain = size @ excess / mu
        totals += loss, gain, gain - size @ clipped / (2 * mu), len(zone)

        alpha = np.copysign(size, residual, out=residual)
        inside, bounds = block.values.take(zone, axis=1), np.searchsorted(zone, block.bounds)
        by_cell.append(
            (
                weighted_sums(block.values, alpha, block.bounds) @ to_x.T,
                to_x @ outer_sums(inside, curvature, bounds) @ to_x.T,
            )
        )
    return (*(sums / mu for sums in sum_by_target(blocks, by_cell)), totals)


def total_loss(
    scaling: Scaling, lines: np.ndarray, epsilon: float, blocks: Sequence[RowBlock]
) -> Arrays:
    """Each block's Σ L(r)."""
    losses = []
    for block in blocks:
        excess = _excess(block.residuals(block.to_scaled(scaling), lines), epsilon)
        losses.append(excess.sum() if block.weight is None else excess @ block.weight)
    return (np.array(losses),)


def _excess(residual: np.ndarray, epsilon: float) -> np.ndarray:
    excess = np.abs(residual)
    excess -= epsilon
    return np.maximum(excess, 0, out=excess)


def slopes_along(
    scaling: Scaling,
    lines: np.ndarray,
    d_lines: np.ndarray,
    epsilon: float,
    mu: float,
    blocks: Sequence[RowBlock],
) -> Arrays:
    """The slope of the smoothed loss along a step, at each of `LENGTHS`.

    The slope is piecewise linear in the length. It bends where a row crosses an edge of the zone,
    so sorting those crossings into bins gives it at every length for the cost of one.
    """
    first = 0.0
    rate, offset = np.zeros(len(LENGTHS) + 1), np.zeros(len(LENGTHS) + 1)
    for block in blocks:
        to_x, weight = block.to_scaled(scaling), block.weights()
        rise = apply_lines(d_lines[block.targets] @ to_x, block.values, block.bounds)
        # Turned so that every residual falls as the step grows.
        residual = block.residuals(to_x, lines) * np.sign(rise)
        rise = np.abs(rise)
        first -= (weight * rise) @ np.copysign(np.clip(abs(residual) - epsilon, 0, mu), residual)
        curvature, last = weight * rise**2, residual - rise
        for edge, bend in (epsilon + mu, 1), (epsilon, -1), (-epsilon, 1), (-epsilon - mu, -1):
            rate[0] += bend * (curvature @ (residual <= edge))
            crossing = np.flatnonzero((residual > edge) & (last < edge))
            when = (residual[crossing] - edge) / rise[crossing]
            bins = np.searchsorted(LENGTHS, when)
            rate += bend * np.bincount(bins, curvature[crossing], len(rate))
            offset += bend * np.bincount(bins, curvature[crossing] * when, len(rate))
    slope = first + rate.cumsum()[:-1] * LENGTHS - offset.cumsum()[:-1]
    return (slope[None] / mu,)


# The lines of the best coefficients at one round, and of the trial that the round before gave.
Round = tuple[np.ndarray, np.ndarray | None]


def reduced_rows(
    scaling: Scaling,
    epsilon: float,
    share: float,
    rounds: Sequence[Round],
    blocks: Sequence[RowBlock],
) -> Arrays:
    """As `all_rows`, keeping about `share` of the rows for each round and merging the rest.

    The rows that may end near a kink of the loss are kept. A target's other rows are merged into
    mean rows, by whether they lie above, inside or below the ε-tube. The loss is convex, so merging
    can only lower it, and it is linear in each of those parts, so merging loses nothing once no
    merged row changes its part. The idea is Portnoy and Koenker's, for quantile regression.
    """
    return join(
        _reduce(block.to_scaled(scaling), epsilon, share, rounds, block) for block in blocks
    )


def _reduce(
    to_x: np.ndarray, epsilon: float, share: float, rounds: Sequence[Round], block: RowBlock
) -> Arrays:
    quota = int(share * len(block)) + 2 * len(to_x)
    kept, parts = np.zeros(len(block), bool), np.zeros(len(block), np.int16)
    # Choosing each earlier round's rows again is what spares the blocks any state.
    for number, (best, trial) in enumerate(rounds):
        residual = block.residuals(to_x, best)
        if trial is None:
            # An unusual row, such as an hour of heavy rain, moves furthest when W changes.
            distance = np.square(np.abs(residual) - epsilon) / _squared_norms(to_x, block.values)
            for side in map(np.flatnonzero, (residual >= 0, residual < 0)):
                kept[side[_smallest(distance[side], quota // 2)]] = True
        else:
            at_trial = block.residuals(to_x, trial)
            before, beyond = _kink_ahead(residual, at_trial, epsilon)
            count = quota * (1 + number // 10) // 3
            # The rows that cross a kink first on the way to the trial, and those that go furthest.
            for score in before / np.maximum(before + beyond, 1e-100), -beyond:
                kept[_smallest(np.where(kept | (before < 0), np.inf, score), count)] = True
            # Merging only rows that agreed at the last few trials keeps those from coming back.
            parts = (3 * parts + _part(at_trial, epsilon)) % 3**4
    parts, chosen = 3 * parts + _part(residual, epsilon), np.flatnonzero(kept)
    parts[chosen] = -1

    targets = block.targets[np.searchsorted(block.bounds, chosen, side="right") - 1]
    weights = np.ones(len(chosen)) if block.weight is None else block.weight[chosen]
    rows = [(targets, block.values.take(chosen, axis=1).T, weights)]
    for part in range(3) if len(rounds) == 1 else np.flatnonzero(np.bincount(parts + 1)[1:]):
        member = (parts == part).astype(float)
        weights = member if block.weight is None else member * block.weight
        sums = weighted_sums(block.values, weights, block.bounds)
        filled = sums[:, 0] > 0
        rows.append((block.targets[filled], sums[filled] / sums[filled, :1], sums[filled, 0]))
    targets, values, weights = join(rows)
    order = np.argsort(targets, kind="stable")
    return targets[order], values[order] @ to_x.T, values[order, -1], weights[order]


def _squared_norms(to_x: np.ndarray, values: np.ndarray) -> np.ndarray:
    """‖x̃‖² of each row. `to_x` only shifts and scales, so x̃ need not be formed."""
    shift, factor = to_x[1:, 0], to_x.diagonal()[1:]
    x = values[1:-1]
    norms = (2 * shift * factor) @ x + (1 + shift @ shift)
    for strip in strips(len(norms), 4 * len(x)):
        norms[strip] += factor**2 @ np.square(x[:, strip])
    return np.maximum(norms, 1, out=norms)


def _part(residual: np.ndarray, epsilon: float) -> np.ndarray:
    """0 below the tube, 1 inside it and 2 above."""
    return np.add(residual >= -epsilon, residual > epsilon, dtype=np.int8)


def _kink_ahead(start: np.ndarray, end: np.ndarray, epsilon: float) -> tuple[np.ndarray, ...]:
    """How far each residual moves before it meets a kink (negative if never), and beyond it."""
    turned = np.where(start < end, -start, start)
    before = np.where(turned >= epsilon, turned - epsilon, turned + epsilon)
    return before, np.abs(start - end) - before


def _smallest(scores: np.ndarray, count: int) -> np.ndarray | slice:
    if count >= len(scores):
        return slice(None)
    # A sample gives a score that about twice `count` are under, and the rest need no ranking.
    sample, rank = scores[::_STRIDE], 2 * count // _STRIDE + 4
    if rank < len(sample):
        few = np.flatnonzero(scores <= np.partition(sample, rank)[rank])
        if len(few) > count:
            return few[np.argpartition(scores[few], count)[:count]]
    return np.argpartition(scores, count)[:count]
