"""The objective ½‖w‖² + C Σ L(r), and how near to its minimum a solver has come."""

from dataclasses import dataclass

import numpy as np

from zsr_dask.solvers.design import Design, Scaling, penalised
from zsr_dask.solvers.moments import Moments


@dataclass(frozen=True)
class Settings:
    """C and ε in the units of the output, and when to stop."""

    C: float
    epsilon: float
    tol: float
    max_iter: int | None


@dataclass(frozen=True)
class Solution:
    """Coefficients W, their objective, and a bound on its distance above the minimum."""

    coef: np.ndarray
    objective: float
    gap: float
    steps: int
    converged: bool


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
