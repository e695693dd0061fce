"""The objective ½‖w‖² + C Σ L(r), its design matrix Φ, and its solution for the squared loss.

L is the loss of a row's residual r. With x̃ = (1, scaled features) and s̃ = (1, scaled side
information), the rows of Φ are s̃ ⊗ x̃. Side information is constant within a target, so products
with Φ come from each target's sums, and Φ itself is never formed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve

from zsr_dask.kernels.features import Scaling, with_constant
from zsr_dask.solvers.blocks import Moments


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


_JITTERS = (0, 1e-15, 1e-13, 1e-11, 1e-9, 1e-7, 1e-5, 1e-3)


class Design:
    """The side of Φ that belongs to the targets. Coefficients W have a row per column of s̃."""

    def __init__(self, side: np.ndarray) -> None:
        # Only inner products of s matter, so W needs no more rows than the targets span.
        left, singular, right = np.linalg.svd(side, full_matrices=False)
        spanned = singular > singular.max(initial=0) * max(side.shape) * np.finfo(float).eps
        self._basis = right[spanned]
        self.side = with_constant(left[:, spanned] * singular[spanned])

    def lift(self, coef: np.ndarray) -> np.ndarray:
        """Coefficients on the given side information, from those on its span."""
        return np.vstack([coef[:1], self._basis.T @ coef[1:]])

    def project(self, coef: np.ndarray) -> np.ndarray:
        """The inverse of `lift`."""
        return np.vstack([coef[:1], self._basis @ coef[1:]])

    def lines(self, coef: np.ndarray) -> np.ndarray:
        """Each target's coefficients on x̃."""
        return self.side @ coef

    def gradient(self, sums: np.ndarray) -> np.ndarray:
        """Φᵀα, from each target's Σ α x̃."""
        return self.side.T @ sums

    def hessian(self, outer: np.ndarray) -> np.ndarray:
        """ΦᵀDΦ, from each target's Σ D x̃ x̃ᵀ. Only its upper triangle of blocks is filled."""
        (m, q), d = self.side.shape, outer.shape[1]
        hessian = np.zeros((q, d, q, d))
        flat = outer.reshape(m, d * d)
        for row in range(q):
            blocks = (self.side[:, row:] * self.side[:, row, None]).T @ flat
            hessian[row, :, row:, :] = blocks.reshape(q - row, d, d).swapaxes(0, 1)
        return hessian.reshape(q * d, q * d)


def penalised(coef: np.ndarray) -> np.ndarray:
    """The coefficients that the norm counts: all but the constant."""
    counted = coef.copy()
    counted[0, 0] = 0
    return counted


def factorise(hessian: np.ndarray, penalty: float = 1.0) -> tuple[np.ndarray, bool]:
    """The Cholesky factor of a Hessian plus that of the norm, for `cho_solve`."""
    diagonal = hessian.diagonal() + penalty * (np.arange(len(hessian)) > 0)
    # Rounding can make a nearly singular matrix indefinite; a slightly larger diagonal cures it.
    for jitter in _JITTERS if np.isfinite(diagonal).all() else ():
        matrix = hessian.copy()
        np.fill_diagonal(matrix, diagonal * (1 + jitter))
        try:
            return cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)
        except LinAlgError:
            continue
    raise ValueError(
        "The problem is too badly scaled. Use standardize=True, and a smaller C or side_scale."
    )


class GroupedDesign(Design):
    """The rows of Φ are (u₁ ⊗ x̃₁, u₂ ⊗ x̃₂, …), where x̃ is cut into consecutive groups.

    `sides` holds each group's u as (target, column), and `widths` its number of columns of x̃.
    The first entry of Φ must be the constant. Coefficients are one row, in the order of Φ.
    """

    def __init__(self, sides: Sequence[np.ndarray], widths: Sequence[int]) -> None:
        self._sides, self._widths = sides, widths
        self._columns = _consecutive(widths)
        self._terms = _consecutive([u.shape[1] * d for u, d in zip(sides, widths, strict=True)])

    def split(self, coef: np.ndarray) -> list[np.ndarray]:
        """Each group's coefficients, with a row per column of its u."""
        groups = zip(self._terms, self._sides, self._widths, strict=True)
        return [coef[0, terms].reshape(u.shape[1], width) for terms, u, width in groups]

    def lines(self, coef: np.ndarray) -> np.ndarray:
        return np.hstack([u @ own for u, own in zip(self._sides, self.split(coef), strict=True)])

    def gradient(self, sums: np.ndarray) -> np.ndarray:
        groups = zip(self._sides, self._columns, strict=True)
        return np.concatenate([(u.T @ sums[:, columns]).ravel() for u, columns in groups])[None]

    def hessian(self, outer: np.ndarray) -> np.ndarray:
        hessian = np.zeros((self._terms[-1].stop,) * 2)
        groups = list(zip(self._sides, self._columns, self._terms, strict=True))
        for number, (u, columns, terms) in enumerate(groups):
            for v, other_columns, other_terms in groups[number:]:
                m, d, e = (part := outer[:, columns, other_columns]).shape
                flat, block = part.reshape(m, d * e), hessian[terms, other_terms]
                for row in range(u.shape[1]):
                    first = row if other_terms is terms else 0
                    rest = v.shape[1] - first
                    sums = ((v[:, first:] * u[:, row, None]).T @ flat).reshape(rest, d, e)
                    block[row * d : (row + 1) * d, first * e :] = sums.swapaxes(0, 1).reshape(
                        d, rest * e
                    )
        return hessian


def _consecutive(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


class Ridge:
    """The normal equations of one training set, which serve any C."""

    def __init__(self, design: Design, scaling: Scaling, moments: Moments) -> None:
        self._design = design
        self._mean = np.average(moments.mean[:, -1], weights=moments.weight)
        center, scale = np.append(scaling.center, self._mean), np.append(scaling.scale, 1)
        self._products = moments.products(center, scale)
        self._hessian = design.hessian(self._products[:, :-1, :-1])

    def solve(self, C: float) -> Solution:
        """The solution for one C, by a Cholesky factorisation."""
        penalty = 1 / (2 * C)
        factor = factorise(self._hessian, penalty)
        coef = np.zeros_like(self._design.gradient(self._products[:, 0, :-1]))
        # The first step solves the equations; the second mends its rounding and measures the gap.
        for _ in range(2):
            weights = np.column_stack([-self._design.lines(coef), np.ones(len(self._products))])
            residual_sums = np.einsum("tij,tj->ti", self._products, weights)
            descent = self._design.gradient(residual_sums[:, :-1]) - penalty * penalised(coef)
            step = cho_solve(factor, descent.ravel(), check_finite=False).reshape(coef.shape)
            objective = 0.5 * np.sum(penalised(coef) ** 2)
            objective += C * max(np.vdot(weights, residual_sums), 0)
            coef += step
        coef[0, 0] += self._mean
        return Solution(coef, float(objective), C * abs(float(np.vdot(descent, step))), 1, True)


_MOST_STEPS = 2000
# Steps are cheap, and stopping well inside the tolerance keeps rounding out of the result.
_MARGIN = 1e-8


class KroneckerRidge:
    """The squared loss with too many coefficients to factorise: conjugate gradients on moments.

    The Hessian is Σₜ s̃ₜs̃ₜᵀ ⊗ Gₜ. Were every target's Gₜ a multiple of one matrix, it would be a
    Kronecker product, which two small eigendecompositions invert. Stations have similar weather,
    so that inverse is a good preconditioner. Arrays are (side column, C, feature).
    """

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
