"""Direct Side Information Learning."""

from collections.abc import Sequence
from typing import Self, cast

import pandas as pd
import xarray as xr

from zsr_dask.data.problem import Problem
from zsr_dask.models.bilinear import Bilinear, BilinearFit
from zsr_dask.models.fits import Fit, Outcome
from zsr_dask.models.learner import Route
from zsr_dask.models.subset import Subset
from zsr_dask.models.svr import (
    FEW_COEFFICIENTS,
    SOLVERS,
    SupportVectorEstimator,
    choose_solver,
    gram_bytes,
)
from zsr_dask.parameters import check_choice, check_number
from zsr_dask.solvers.blocks import Program


class DSIL(SupportVectorEstimator):
    """A linear model for each target, whose coefficients are linear in its side information.

    It minimises ½‖w‖² + C Σ L(y − f(x, s)), where f(x, s) = (1, s)ᵀ W (1, x): an SVR with the
    kernel (1 + x·x′)(1 + s·s′).

    Parameters
    ----------
    C : float
        The weight of the loss. Smaller is smoother.
    epsilon : float
        Errors up to this size cost nothing under the ε-insensitive loss.
    loss : {"epsilon_insensitive", "squared"}
    solver : {"auto", "structured", "gram"}
        "structured" takes time linear in the rows. "gram" runs LIBSVM on the n × n kernel, which
        suits few rows with many features. Both solve the same problem.
    standardize : bool
        Centre and scale x and y over the training rows, and s over the training targets, so that
        `C` and `epsilon` have no units.
    side_scale : float
        Multiplies s: 0 ignores it, and large values trust it fully. With few targets, tune it.
    n_side : int or None
        For plain rows only: how many of the last columns are side information.
    tol : float
        The relative duality gap that the structured solver must reach, or LIBSVM's tolerance.
    max_iter : int or None
        A cap on the solver's steps. None leaves each solver its own.

    Examples
    --------
    >>> problem = Problem.from_arrays([[0], [2]], [[0], [2]], [[1, 3], [3, 9]])
    >>> model = DSIL(C=1000, epsilon=0).fit(problem)
    >>> round(model.predict(Problem.from_arrays([[3]], [[2]])).item(), 6)
    12.0
    >>> model.coef_.round(6)
              constant   x0
    constant       1.0  1.0
    s0             1.0  1.0
    """

    def __init__(
        self,
        C: float = 1.0,
        epsilon: float = 0.1,
        loss: str = "epsilon_insensitive",
        solver: str = "auto",
        standardize: bool = True,
        side_scale: float = 1.0,
        n_side: int | None = None,
        *,
        tol: float = 1e-6,
        max_iter: int | None = None,
    ) -> None:
        self.C = C
        self.epsilon = epsilon
        self.loss = loss
        self.solver = solver
        self.standardize = standardize
        self.side_scale = side_scale
        self.n_side = n_side
        self.tol = tol
        self.max_iter = max_iter

    @property
    def _bilinear(self) -> BilinearFit:
        return cast(BilinearFit, self._state.fit)

    @property
    def coef_(self) -> pd.DataFrame:
        """W in the data's units: a row for 1 and each side column, a column for 1 and each x."""
        rows = ["constant", *self._state.encoder.names]
        return pd.DataFrame(self._bilinear.raw_coef(), rows, self._line_names())

    def target_coefficients(self, sites: xr.Dataset | Problem | None = None) -> pd.DataFrame:
        """Each target's own linear model in the data's units, for training targets or `sites`."""
        labels, side = self._state.describe(sites.data if isinstance(sites, Problem) else sites)
        return pd.DataFrame(self._bilinear.lines(side), labels, self._line_names())

    def _line_names(self) -> list[str]:
        return ["constant", *self._state.inputs.feature_names]

    @property
    def solver_(self) -> str:
        """The solver that was used."""
        return self._bilinear.solver

    @property
    def objective_(self) -> float:
        """The objective at the solution, in standardised units if `standardize`."""
        return self._bilinear.objective

    @property
    def duality_gap_(self) -> float:
        """At most how far `objective_` is above the minimum."""
        return self._bilinear.gap

    def _check_params(self) -> None:
        super()._check_params()
        check_choice("solver", self.solver, SOLVERS)
        check_number("side_scale", self.side_scale, zero=True)

    def _expects_passes(self) -> bool:
        return not self._squared or self.solver == "gram"

    def _complexity(self) -> tuple[float, ...]:
        return self.C, self.side_scale, -self.epsilon

    def _route(self, train: Subset, room: int) -> Route:
        squared = self._squared
        size = (train.n_features + 1) * (min(train.side.shape) + 1)
        needs = {"gram": gram_bytes(train.rows, squared), "structured": 3 * 8 * size**2}
        wide = size > max(train.rows, FEW_COEFFICIENTS)
        solver, why = choose_solver(self.solver, train.rows, size, needs, room, wide)
        together = squared or solver == "gram"
        family = (self.loss, self.standardize, self.side_scale, None if together else self.epsilon)
        return Route(solver, why, family, together, solver == "gram" or not squared, room)

    def _solve(
        self, train: Subset, route: Route, path: Sequence[Self], start: Fit | None
    ) -> Program[list[Outcome]]:
        bilinear = Bilinear(train, self.standardize, self.side_scale, self._squared)
        settings = [one._settings for one in path]
        if route.solver == "gram":
            return (yield from bilinear.by_gram(settings, route.room))
        if self._squared:
            return bilinear.by_moments(settings)
        return [(yield from bilinear.by_passes(settings[0], start))]
