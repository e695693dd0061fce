"""The squared loss with too many coefficients to factorise: conjugate gradients on moments.

The Hessian is Σₜ s̃ₜs̃ₜᵀ ⊗ Gₜ. Were every target's Gₜ a multiple of one matrix, it would be a
Kronecker product, which two small eigendecompositions invert. Stations have similar weather, so
that inverse is a good preconditioner.
"""

from collections.abc import Sequence

import numpy as np

from zsr_dask.solvers.design import Design, Scaling
from zsr_dask.solvers.moments import Moments
from zsr_dask.solvers.objective import Settings, Solution

_MOST_STEPS = 2000
# Steps are cheap, and stopping well inside the tolerance keeps rounding out of the result.
_MARGIN = 1e-8


class KroneckerRidge:
    """One training set, under any side information. Arrays are (side column, C, feature)."""

    def __init__(self, scaling: Scaling, moments: Moments) -> None:
        self._mean = np.average(moments.mean[:, -1], weights=moments.weight)
        center, scale = np.append(scaling.center, self._mean), np.append(scaling.scale, 1)
        products = moments.products(center, scale)
        self._outer, self._with_y = products[:, :-1, :-1], products[:, :-1, -1]
        self._weight, self._squares = moments.weight, products[:, -1, -1].sum()
        values, self._x_axes = np.linalg.eigh(self._outer.sum(axis=0) / self._weight.sum())
        self._x_values = np.maximum(values, 0)

    def solve(self, design: Design, path: Sequence[Settings]) -> list[Solution]:
        """All values of C in step, so that each step reads the moments once."""
        side, C = design.side, np.array([settings.C for settings in path])
        tol = np.array([settings.tol for settings in path])
        most = np.array([settings.max_iter or _MOST_STEPS for settings in path])
        values, axes = np.linalg.eigh((side.T * self._weight) @ side)
        penalty = 1 / (2 * C[:, None])
        spectrum = np.maximum(values, 0)[:, None, None] * self._x_values + penalty
        wanted = design.gradient(self._with_y)[:, None]
        column_means = design.gradient(self._outer[:, 0])[:, None] / self._weight.sum()

        residual = np.repeat(wanted, len(C), axis=1)
        coef, direction = np.zeros_like(residual), np.zeros_like(residual)
        steps, before = np.zeros(len(C), int), np.ones(len(C))
        while True:
            objective = C * np.maximum(self._squares - _dot(coef, wanted + residual), 0)
            # The duality gap, after the constant has been moved to its best value.
            level = residual[0, :, 0]
            centred = residual - level[:, None] * column_means
            gap = 2 * C**2 * _dot(centred, centred) + C * level**2 / self._weight.sum()
            allowed = tol * objective + 1e-14 * C * self._squares
            if not len(live := np.flatnonzero((gap > _MARGIN * allowed) & (steps < most))):
                break
            left = residual[:, live]
            turned = _mix(axes.T, _times(left, self._x_axes)) / spectrum[:, live]
            guess = _mix(axes, _times(turned, self._x_axes.T))
            size = _dot(left, guess)
            step = guess + (size / before[live])[:, None] * direction[:, live]
            shrink = penalty[live] * step
            shrink[0, :, 0] = 0
            change = _mix(side.T, _mix(side, step) @ self._outer) + shrink
            length = (size / _dot(step, change))[:, None]
            coef[:, live] += length * step
            residual[:, live] -= length * change
            direction[:, live], before[live] = step, size
            steps[live] += 1
        coef[0, :, 0] += self._mean
        return [
            Solution(
                coef[:, n], float(objective[n]), float(gap[n]), int(steps[n]), gap[n] <= allowed[n]
            )
            for n in range(len(C))
        ]


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("scx,scx->c", a, b)


def _mix(matrix: np.ndarray, array: np.ndarray) -> np.ndarray:
    return np.tensordot(matrix, array, 1)


def _times(array: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return np.tensordot(array, matrix, 1)
