"""The squared loss, solved from moments without reading a row."""

import numpy as np
from scipy.linalg import cho_solve

from zsr_dask.solvers.design import Design, Scaling, factorise, penalised
from zsr_dask.solvers.moments import Moments
from zsr_dask.solvers.objective import Solution


class Ridge:
    """The normal equations of one training set, which serve any C."""

    def __init__(self, design: Design, scaling: Scaling, moments: Moments) -> None:
        self._design = design
        self._mean = np.average(moments.mean[:, -1], weights=moments.weight)
        center, scale = np.append(scaling.center, self._mean), np.append(scaling.scale, 1)
        self._products = moments.products(center, scale)
        self._hessian = design.hessian(self._products[:, :-1, :-1])

    def solve(self, C: float) -> Solution:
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
