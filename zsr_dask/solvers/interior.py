"""The ε-insensitive loss by a primal-dual interior point method, for rows held in one place.

Each row has a loss ξ with three constraints, ξ ≥ r − ε, ξ ≥ −r − ε and ξ ≥ 0. Their multipliers
sum to C, and α is the first less the second. The steps are Mehrotra's predictor and corrector.
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import cho_solve

from zsr_dask.kernels.features import Scaling
from zsr_dask.solvers.blocks import Moments, apply_lines, bounds_of_runs, outer_sums, weighted_sums
from zsr_dask.solvers.least_squares import Design, Settings, Solution, factorise, penalised

# A row's curvature is capped at the inverse of this, or it would round the norm's out of the
# Hessian. The cap is a proximal term on α: it changes the path and not the solution.
_PROXIMAL = 1e-11
# The objective is flat at its minimum: one that is right to rounding leaves W wrong in its eighth
# digit. So the steps go on past `tol`, until one moves the predictions by this share of y's spread.
# By then each gains three digits or more, and it no longer matters which was the last.
_SETTLED = 1e-10

Step = tuple[np.ndarray, np.ndarray, np.ndarray]


class Certificate:
    """The lowest objective and the highest dual bound met so far, for the ε-insensitive loss."""

    def __init__(
        self, design: Design, scaling: Scaling, moments: Moments, settings: Settings
    ) -> None:
        self.settings = settings
        total = moments.total()
        self._weight = float(total.weight[0])
        self._mean = float(total.mean[0, -1])
        self.spread = float(np.sqrt(max(total.scatter[0, -1, -1], 0) / self._weight)) or 1.0
        x_mean = (moments.mean[:, :-1] - scaling.center) / scaling.scale
        sums = np.column_stack([moments.weight, moments.weight[:, None] * x_mean])
        self._column_sums = design.gradient(sums)
        # The loss is a sum of residuals that are each rounded, so it is known no better than this.
        self._floor = 4e-15 * settings.C * self._weight * (self.spread + abs(self._mean))
        self.coef = np.zeros_like(self._column_sums)
        self.objective, self.bound = np.inf, 0.0

    def record_primal(self, coef: np.ndarray, loss: float) -> None:
        """Record W with its Σ L(r)."""
        objective = 0.5 * np.sum(penalised(coef) ** 2) + self.settings.C * loss
        # Rounding must not choose between two W whose objectives tie: the later is the more exact.
        if objective <= self.objective + self.allowance(4e-15):
            self.coef, self.objective = coef, float(min(objective, self.objective))

    def record_dual(self, coef: np.ndarray, pull: np.ndarray, gain: float) -> None:
        """Record an α in the dual's box as Φᵀα and Σ (α r − ε |α|), with r the residuals of W."""
        C, epsilon = self.settings.C, self.settings.epsilon
        # The dual needs Σα = 0. Mixing α with a corner of the box gives that and stays inside.
        corner = -np.sign(pull[0, 0]) * C
        share = abs(pull[0, 0]) / (abs(pull[0, 0]) + C * self._weight)
        residual_sum = self._weight * self._mean - np.vdot(coef, self._column_sums)
        gain += share * (corner * residual_sum - epsilon * C * self._weight - gain)
        pull = penalised(pull + share * (corner * self._column_sums - pull))
        self.bound = max(self.bound, float(gain + np.vdot(coef - 0.5 * pull, pull)))

    @property
    def gap(self) -> float:
        return max(self.objective - self.bound, 0.0)

    def allowance(self, tol: float) -> float:
        """The gap that counts as a relative gap of `tol`."""
        return tol * self.bound + self._floor

    def met(self) -> bool:
        return self.gap <= self.allowance(self.settings.tol)

    def solution(self, steps: int) -> Solution:
        return Solution(self.coef, self.objective, self.gap, steps, self.met())


class _Rows:
    """Products with Φ."""

    def __init__(self, design: Design, targets: np.ndarray, x: np.ndarray) -> None:
        self._design, self._bounds = design, bounds_of_runs(targets)
        self._x = np.ascontiguousarray(x.T)

    def predict(self, coef: np.ndarray) -> np.ndarray:
        return apply_lines(self._design.lines(coef), self._x, self._bounds)

    def pull(self, alpha: np.ndarray) -> np.ndarray:
        return self._design.gradient(weighted_sums(self._x, alpha, self._bounds))

    def hessian(self, curvature: np.ndarray) -> np.ndarray:
        return self._design.hessian(outer_sums(self._x, curvature, self._bounds))


def solve_interior(
    design: Design,
    certificate: Certificate,
    targets: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
) -> Solution:
    """Solve for rows sorted by target, with x̃ as (row, column), filling a blank certificate."""
    rows, settings = _Rows(design, targets, x), certificate.settings
    epsilon, box = settings.epsilon, settings.C * weight
    coef = np.zeros_like(certificate.coef)
    coef[0, 0] = np.average(y, weights=weight)
    residual = y - coef[0, 0]
    loss = np.abs(residual) + certificate.spread
    slack = np.array([loss - residual + epsilon, loss + residual + epsilon, loss])
    dual = np.tile(box / 3, (3, 1))

    steps, stalled, moved = 0, 0, 0.0
    while True:
        alpha = np.clip(dual[0] - dual[1], -box, box)
        last_gap = certificate.gap
        certificate.record_primal(coef, weight @ np.maximum(np.abs(residual) - epsilon, 0))
        gain = alpha @ residual - epsilon * np.abs(alpha).sum()
        certificate.record_dual(coef, rows.pull(alpha), gain)
        stalled = stalled + 1 if certificate.gap >= 0.9 * last_gap else 0
        left = np.vdot(slack, dual) / certificate.allowance(1)
        if (
            (certificate.met() and (moved <= _SETTLED * certificate.spread or stalled >= 3))
            or left < 1e-25
            or steps >= (settings.max_iter or 300)
        ):
            break
        direction = _linearise(rows, coef, residual, slack, dual)
        d_coef, d_slack, d_dual = _predict_and_correct(direction, slack, dual)
        # Going ever nearer to the boundary makes the last steps converge faster than linearly.
        length = (1 - np.clip(np.sqrt(left), 1e-6, 0.005)) * _reach(slack, d_slack, dual, d_dual)
        coef = coef + length * d_coef
        slack += length * d_slack
        dual += length * d_dual
        last_residual, residual = residual, y - rows.predict(coef)
        # A move of the constant alone does not count, since it is set below.
        moved = np.ptp(residual - last_residual)
        steps += 1

    residual = y - rows.predict(certificate.coef)
    certificate.coef[0, 0] += _central_shift(residual, weight, epsilon)
    return certificate.solution(steps)


def _central_shift(residual: np.ndarray, weight: np.ndarray, epsilon: float) -> float:
    """The shift that puts the constant in the middle of its best interval, as LIBSVM does.

    L(r) = ½(|r − ε| + |r + ε|) − ε, so the best shifts are the weighted medians of r ± ε.
    """
    kinks = np.concatenate([residual - epsilon, residual + epsilon])
    order = np.argsort(kinks)
    below = np.cumsum(np.tile(weight, 2)[order])
    ends = np.searchsorted(below, below[-1] / 2 * np.array([1 - 1e-12, 1 + 1e-12]))
    return float(kinks[order[ends]].mean())


def _linearise(
    rows: _Rows, coef: np.ndarray, residual: np.ndarray, slack: np.ndarray, dual: np.ndarray
) -> Callable[[np.ndarray], Step]:
    """The Newton step as a function of the wanted change in slack × dual."""
    ratio = dual / slack
    total = ratio.sum(axis=0)
    # How each slack follows a rise in the prediction, written without differences of large terms.
    follow = np.array([2 * ratio[1] + ratio[2], -2 * ratio[0] - ratio[2], ratio[1] - ratio[0]])
    follow /= total
    curvature = ratio[0] * follow[0] - ratio[1] * follow[1]
    damping = 1 / (1 + _PROXIMAL * curvature)
    drift = (slack[1] - slack[0]) / 2 - residual
    factor = factorise(rows.hessian(curvature * damping))

    def direction(change: np.ndarray) -> Step:
        push = change / slack
        free = np.einsum("kn,kn->n", push, follow)
        alpha = dual[0] - dual[1] + damping * (free - curvature * drift)
        descent = rows.pull(alpha) - penalised(coef)
        d_coef = cho_solve(factor, descent.ravel(), check_finite=False).reshape(coef.shape)
        rise = damping * (rows.predict(d_coef) + drift + _PROXIMAL * free)
        d_slack = push.sum(axis=0) / total + follow * rise
        return d_coef, d_slack, push - ratio * d_slack

    return direction


def _predict_and_correct(
    direction: Callable[[np.ndarray], Step], slack: np.ndarray, dual: np.ndarray
) -> Step:
    products = slack * dual
    _, d_slack, d_dual = direction(-products)
    length = _reach(slack, d_slack, dual, d_dual)
    left = np.vdot(slack + length * d_slack, dual + length * d_dual) / products.sum()
    aim = left**3 * products.mean()
    return direction(aim - products - length * d_slack * d_dual)


def _reach(slack: np.ndarray, d_slack: np.ndarray, dual: np.ndarray, d_dual: np.ndarray) -> float:
    """The longest step, up to 1, that keeps every slack and multiplier positive."""
    return 1 / max(1.0, -(d_slack / slack).min(), -(d_dual / dual).min())
