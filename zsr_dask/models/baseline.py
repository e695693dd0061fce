"""The paper's baselines, which treat side information as more features."""

from collections.abc import Sequence
from typing import Self

from zsr_dask._checks import check_choice, check_number
from zsr_dask.kernels.quadratic import pair_count
from zsr_dask.models.fits import Fit, Outcome
from zsr_dask.models.learner import Route
from zsr_dask.models.polynomial import MANY_PRODUCTS, Polynomial, sums_bytes
from zsr_dask.models.subset import Subset
from zsr_dask.models.svr import (
    FEW_COEFFICIENTS,
    SOLVERS,
    SupportVectorEstimator,
    choose_solver,
    gram_bytes,
)
from zsr_dask.solvers.blocks import Program


class Baseline(SupportVectorEstimator):
    """One SVR on the concatenation a = (x, s): the paper's BL_L and BL_Q.

    Parameters
    ----------
    kernel : {"linear", "quadratic"}
        a·b, or (a·b + coef0)².
    coef0 : float
        The constant of the quadratic kernel.
    C, epsilon, loss, standardize, n_side, solver, tol, max_iter : as for `DSIL`

    Examples
    --------
    It fits y = (s + 1)(x + 1) at four points, and misses the 12 that `DSIL` finds at a fifth.

    >>> from zsr_dask import Problem
    >>> problem = Problem.from_arrays([[0], [2]], [[0], [2]], [[1, 3], [3, 9]])
    >>> model = Baseline("quadratic", C=1e6, loss="squared", standardize=False).fit(problem)
    >>> round(model.predict(Problem.from_arrays([[3]], [[2]])).item(), 3)
    13.2
    """

    def __init__(
        self,
        kernel: str = "linear",
        *,
        C: float = 1.0,
        epsilon: float = 0.1,
        loss: str = "epsilon_insensitive",
        standardize: bool = True,
        coef0: float = 0.5,
        n_side: int | None = None,
        solver: str = "auto",
        tol: float = 1e-6,
        max_iter: int | None = None,
    ) -> None:
        self.kernel = kernel
        self.C = C
        self.epsilon = epsilon
        self.loss = loss
        self.standardize = standardize
        self.coef0 = coef0
        self.n_side = n_side
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter

    def _check_params(self) -> None:
        super()._check_params()
        check_choice("kernel", self.kernel, ["linear", "quadratic"])
        check_choice("solver", self.solver, SOLVERS)
        check_number("coef0", self.coef0, zero=True)

    def _expects_passes(self) -> bool:
        return not self._squared or self.kernel == "quadratic" or self.solver == "gram"

    def _complexity(self) -> tuple[float, ...]:
        return self.kernel == "quadratic", *super()._complexity()

    def _route(self, train: Subset, room: int) -> Route:
        (m, a_s), a_x = train.side.shape, train.n_features
        size, beside = 1 + a_x + min(m, a_s), 0
        if self.kernel == "quadratic":
            products = pair_count(a_x)
            size = 1 + a_x + products + min(m, a_s + pair_count(a_s)) + a_x * min(m, a_s)
            # Many products may shrink to their span, which only a pass can tell.
            beside = sums_bytes(m, a_x + min(products, MANY_PRODUCTS)) + 24 * m * pair_count(a_s)
        structured = 3 * 8 * size**2 + beside
        needs = {"gram": gram_bytes(train.rows, self._squared), "structured": structured}
        # LIBSVM crawls at a large C, so the ε-insensitive loss turns to it later.
        few = FEW_COEFFICIENTS * (1 if self._squared else 3)
        wide = size > max(train.rows, few)
        solver, why = choose_solver(self.solver, train.rows, size, needs, room, wide)
        family = (self.kernel, self.coef0, self.loss, self.standardize)
        return Route(solver, why, family, True, solver == "gram" or self._expects_passes(), room)

    def _solve(
        self, train: Subset, route: Route, path: Sequence[Self], start: Fit | None
    ) -> Program[list[Outcome]]:
        coef0 = self.coef0 if self.kernel == "quadratic" else None
        polynomial = Polynomial(train, self.standardize, self._squared, coef0)
        settings = [one._settings for one in path]
        if route.solver == "gram":
            return (yield from polynomial.by_gram(settings, route.room))
        return (yield from polynomial.by_structure(settings, route.room))
