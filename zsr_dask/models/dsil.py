"""Direct Side Information Learning."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Self, cast

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import clone

from zsr_dask._checks import check_choice, check_count, check_number
from zsr_dask.data.problem import Problem
from zsr_dask.embeddings.aiming import Matching
from zsr_dask.embeddings.matching import KMM
from zsr_dask.kernels.functions import KERNELS
from zsr_dask.models.bandwidths import FeatureKernel, SideKernel
from zsr_dask.models.bilinear import Bilinear, BilinearFit
from zsr_dask.models.fits import Fit, Outcome
from zsr_dask.models.kernel_fit import KernelFit
from zsr_dask.models.learner import Route
from zsr_dask.models.nonlinear import Nonlinear, factorises
from zsr_dask.models.response import TRANSFORMS, Response, ResponseFit, Rows, unwrapped
from zsr_dask.models.subset import Subset
from zsr_dask.models.svr import (
    FEW_COEFFICIENTS,
    SOLVERS,
    SupportVectorEstimator,
    choose_solver,
    gram_bytes,
    sums_bytes,
)
from zsr_dask.solvers.blocks import Program
from zsr_dask.solvers.by_target import on_changed
from zsr_dask.solvers.moments import measured

# Past this many rows landmarks are quicker than the exact kernel, however many coefficients.
_QUICK_GRAM = 5000


class DSIL(SupportVectorEstimator):
    """A model for each target, whose coefficients depend on its side information.

    It minimises ½‖w‖² + C Σ L(y − f(x, s)): an SVR with kernel (1 + k_x(x, x′))(1 + k_s(s, s′)).
    With the default linear kernels, f(x, s) = (1, s)ᵀ W (1, x). If the problem has
    `NetworkReadings`, f is a correction to their kriged value.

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
        Multiplies s, so k_s by its square: 0 ignores it, and large values trust it fully.
        With few targets, tune it.
    n_side : int or None
        For plain rows only: how many of the last columns are side information.
    tol : float
        The relative duality gap that the structured solver must reach, or LIBSVM's tolerance.
    max_iter : int or None
        A cap on the solver's steps. None leaves each solver its own.
    kernel_x, kernel_s : {"linear", "rbf", "laplacian", "matern", "poly", "delta"}
    bandwidth_x, bandwidth_s : float or None
        In standardised units. None is the median distance between training rows, or targets.
    relevance : float
        Stretches each feature by this power of its influence in a quick first fit, so that a
        non-linear `kernel_x` looks closely at what matters. 0 treats all alike; try 0.5 to 1.
    n_components : int
        The landmarks through which the structured solver takes a non-linear `kernel_x`.
    weights : None, "targets" or `KMM`
        "targets" counts each target equally, however many rows it has. `KMM` favours the rows whose
        features are like those of a fold's test block, or else of the problem's `new_sites`.
    output_transform : {None, "log", "sqrt"}
        Fit this function of the output. Predictions are in the output's units, without its bias.
    floor : float or None
        The least prediction, such as 0.
    max_rows : int or None
        Fit to about this many of the rows, weighted to stand for all.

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
        kernel_x: str = "linear",
        kernel_s: str = "linear",
        bandwidth_x: float | None = None,
        bandwidth_s: float | None = None,
        relevance: float = 0.0,
        n_components: int = 200,
        weights: str | KMM | None = None,
        output_transform: str | None = None,
        floor: float | None = None,
        max_rows: int | None = None,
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
        self.kernel_x = kernel_x
        self.kernel_s = kernel_s
        self.bandwidth_x = bandwidth_x
        self.bandwidth_s = bandwidth_s
        self.relevance = relevance
        self.n_components = n_components
        self.weights = weights
        self.output_transform = output_transform
        self.floor = floor
        self.max_rows = max_rows

    @property
    def _fit(self) -> BilinearFit | KernelFit:
        return cast(BilinearFit | KernelFit, unwrapped(self._state.fit))

    @property
    def _bilinear(self) -> BilinearFit:
        if not isinstance(self._fit, BilinearFit):
            raise AttributeError("Only linear kernels have coefficients. See result.importance().")
        return self._fit

    @property
    def coef_(self) -> pd.DataFrame:
        """W in the data's units: a row for 1 and each side column, a column for 1 and each x.

        With a transform or network readings, it describes what was fitted rather than the output.
        """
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
        return self._fit.solver

    @property
    def objective_(self) -> float:
        """The objective at the solution, in standardised units if `standardize`."""
        return self._fit.objective

    @property
    def duality_gap_(self) -> float:
        """At most how far `objective_` is above the minimum."""
        return self._fit.gap

    @property
    def n_iter_(self) -> int:
        """The solver's steps."""
        return self._fit.steps

    def _check_params(self) -> None:
        super()._check_params()
        check_choice("solver", self.solver, SOLVERS)
        check_number("side_scale", self.side_scale, zero=True)
        check_number("relevance", self.relevance, zero=True)
        check_count("n_components", self.n_components, least=1)
        for name in "x", "s":
            check_choice(f"kernel_{name}", getattr(self, f"kernel_{name}"), KERNELS)
            if (bandwidth := getattr(self, f"bandwidth_{name}")) is not None:
                check_number(f"bandwidth_{name}", bandwidth)
        if isinstance(self.weights, KMM):
            self.weights._check()
            Matching.of(self.weights)
        elif self.weights is not None and not (
            isinstance(self.weights, str) and self.weights == "targets"
        ):
            raise ValueError(
                f"weights must be 'targets', an embeddings.KMM() or None, not {self.weights!r}."
            )
        if self.output_transform is not None:
            check_choice("output_transform", self.output_transform, TRANSFORMS)
        if self.max_rows is not None:
            check_count("max_rows", self.max_rows, least=1)
        number = isinstance(self.floor, Real) and not isinstance(self.floor, bool)
        if self.floor is not None and not (number and np.isfinite(self.floor)):
            raise ValueError(f"floor must be a number such as 0, or None, not {self.floor!r}.")

    @property
    def _is_linear(self) -> bool:
        return self.kernel_x == self.kernel_s == "linear"

    @property
    def _feature_kernel(self) -> FeatureKernel:
        if self.kernel_x == "linear":
            return FeatureKernel("linear", None, 0, 0, self.standardize)
        return FeatureKernel(
            self.kernel_x, self.bandwidth_x, self.relevance, self.n_components, self.standardize
        )

    @property
    def _side_kernel(self) -> SideKernel:
        return SideKernel(self.kernel_s, self.bandwidth_s, self.side_scale, self.standardize)

    def _matching(self) -> Matching | None:
        return Matching.of(self.weights) if isinstance(self.weights, KMM) else None

    def _identity(self) -> str:
        if matching := self._matching():
            return clone(self).set_params(weights=repr(matching))._identity()
        return super()._identity()

    def _rows(self, train: Subset) -> Rows:
        if (matching := self._matching()) and matching not in train.aims:
            raise ValueError(
                "KMM weights need sites to aim at. Give their weather as Problem(..., "
                "new_sites=data), or as new_sites in the experiment. For plain rows, pass "
                "sample_weight=KMM().fit(X, X_test).weights_ instead."
            )
        response = Response.of(train, self.output_transform)
        rows = Rows.of(train, response, self.weights == "targets", self.max_rows)
        return replace(rows, aim=train.aims[matching]) if matching else rows

    def _expects_passes(self) -> bool:
        options = self.weights, self.output_transform, self.floor, self.max_rows
        plain = self._is_linear and all(option is None for option in options)
        return not self._squared or self.solver == "gram" or not plain

    def _complexity(self) -> tuple[float, ...]:
        curved = (self.kernel_x != "linear") + (self.kernel_s != "linear")
        return curved, self.C, self.side_scale, -self.epsilon

    def _route(self, train: Subset, room: int) -> Route:
        squared, change, m = self._squared, self._rows(train), len(train.side)
        rows = round(change.share * train.rows)
        width = 1 + (
            train.n_features if self.kernel_x == "linear" else min(self.n_components, rows)
        )
        size = width * (1 + (min(train.side.shape) if self.kernel_s == "linear" else m))
        needs = {"gram": gram_bytes(rows, squared), "structured": 3 * 8 * size**2}
        if not self._is_linear:
            direct = not squared or factorises(size, width, train)
            # The ε-insensitive loss maps one target's rows at a time, and copies them.
            mapped = 0 if squared else 2 * 8 * width * int(train.moments.rows.max())
            needs["structured"] = direct * needs["structured"] + sums_bytes(m, width) + mapped
        wide = size > max(rows, FEW_COEFFICIENTS) and (self._is_linear or rows <= _QUICK_GRAM)
        solver, why = choose_solver(self.solver, rows, size, needs, room, wide)

        together = squared or solver == "gram" or not self._is_linear
        shares_sides = squared and not self._is_linear
        family = (
            (self.loss, self._is_linear, self._feature_kernel, None if together else self.epsilon),
            (self._matching() or self.weights, self.output_transform, self.max_rows),
            None if shares_sides else self._side_kernel,
        )
        from_moments = squared and solver != "gram" and self._is_linear and change.are_unchanged
        return Route(solver, why, family, together, not from_moments, room)

    def _solve(
        self, train: Subset, route: Route, path: Sequence[Self], start: Fit | None
    ) -> Program[list[Outcome]]:
        change = self._rows(train)
        program = self._solve_response(train, change, route, path, start and unwrapped(start))
        return program if change.are_unchanged else on_changed(change, program)

    def _solve_response(
        self, train: Subset, change: Rows, route: Route, path: Sequence[Self], start: Fit | None
    ) -> Program[list[Outcome]]:
        if not change.are_unchanged:
            train = replace(train, moments=(yield from measured(len(train.side))))
        outcomes = yield from self._solve_svr(train, route, path, start)
        fits = {n: fit for n, fit in enumerate(outcomes) if isinstance(fit, Fit)}
        if not fits:
            return outcomes
        response = change.response
        corrections = yield from response.corrections(list(fits.values()), train.side)
        for (n, fit), (factor, term) in zip(fits.items(), corrections, strict=True):
            if (floor := path[n].floor) is not None or not response.is_output:
                outcomes[n] = ResponseFit(fit, response, factor, term, floor, fit.converged)
        return outcomes

    def _solve_svr(
        self, train: Subset, route: Route, path: Sequence[Self], start: Fit | None
    ) -> Program[list[Outcome]]:
        if not self._is_linear:
            nonlinear = Nonlinear(train, self._feature_kernel, self._squared, route.room)
            solve = nonlinear.by_gram if route.solver == "gram" else nonlinear.by_landmarks
            return (yield from solve([(one._side_kernel, one._settings) for one in path]))
        bilinear = Bilinear(train, self.standardize, self.side_scale, self._squared)
        settings = [one._settings for one in path]
        if route.solver == "gram":
            return (yield from bilinear.by_gram(settings, route.room))
        if self._squared:
            return bilinear.by_moments(settings)
        return [(yield from bilinear.by_passes(settings[0], start))]
