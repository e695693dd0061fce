"""Direct Side Information Learning."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import clone

from zsr_dask._archive import archived
from zsr_dask._checks import attempt, check_choice, check_number
from zsr_dask.cluster.executor import reserve
from zsr_dask.data.problem import Problem, as_dataset
from zsr_dask.data.rows import TrainingSet
from zsr_dask.data.sites import Sites
from zsr_dask.kernels.features import Scaling, with_constant
from zsr_dask.kernels.functions import KERNELS
from zsr_dask.kernels.gram import assemble, gram
from zsr_dask.models.nonlinear import Nonlinear, factorises
from zsr_dask.models.station_effect import StationEffect
from zsr_dask.models.svr import (
    FEW_COEFFICIENTS,
    SOLVERS,
    Loss,
    SupportVectorEstimator,
    check_finite,
    choose_solver,
    gram_bytes,
)
from zsr_dask.solvers.blocks import Pass, Program, RowBlock, all_rows, on_changed, sums_bytes
from zsr_dask.solvers.insensitive import InsensitiveSolver
from zsr_dask.solvers.least_squares import Design, Ridge, Settings, Solution
from zsr_dask.stations.fitting import site_levels, with_effect
from zsr_dask.stations.shared import Undescribed, with_neutral
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.fitting import FitTask
from zsr_dask.training.kernels import FeatureKernel, SideKernel
from zsr_dask.training.options import WITH_STATION_EFFECT
from zsr_dask.training.predictor import LinearPredictor, Outcome, Predictor, Rows

# Past this many rows landmarks are quicker than the exact kernel, however many coefficients.
_QUICK_GRAM = 5000


class DSIL(SupportVectorEstimator):
    """A model for each site, whose coefficients depend on its side information.

    With a number for `side_scale` it is the paper's model, which minimises ½‖w‖² + C Σ L(y − f):
    an SVR with the kernel (1 + k_x(x, x′))(1 + k_s(s, s′)). With the default linear kernels,
    f(x, s) = (1, s)ᵀ W (1, x).

    By default that SVR fits only the response that all stations share, and each station has an
    effect of its own. Side information then counts as far as it explains those effects, and the
    model has intervals and exceedance chances without `calibrate`.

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
        `C` and `epsilon` have no units. False asks for the raw method: the paper's model, with no
        automatic floor, limit or refusal.
    side_scale : float or None
        None takes the weight of side information from the evidence. A number multiplies s, so k_s
        by its square: 0 ignores it, and large values trust it fully. For the raw method None is 1.
    n_side : int or None
        For plain rows only: how many of the last columns are side information.
    tol : float
        The relative duality gap that the structured solver must reach, or LIBSVM's tolerance.
    max_iter : int or None
        A cap on the solver's steps. None leaves each solver its own.
    kernel_s : {"linear", "rbf", "laplacian", "matern", "poly", "delta"}
        The kernel on side information. Without a `side_scale`, "linear" leaves it to the evidence,
        and any other leaves the station effect only its smooth term, which is a Matérn kernel.
    bandwidth_s : float or None
        Its width, in standard deviations. None is the median distance between training targets.
    kernel_x, output_transform, floor and the other options : as for `Estimator`

    Examples
    --------
    >>> problem = Problem.from_arrays([[0], [2]], [[0], [2]], [[1, 3], [3, 9]])
    >>> model = DSIL(C=1000, epsilon=0, standardize=False).fit(problem)
    >>> round(model.predict(Problem.from_arrays([[3]], [[2]])).item(), 6)
    12.0
    >>> model.coef_.round(6)
              constant   x0
    constant       1.0  1.0
    s0             1.0  1.0
    """

    C: float = 1.0
    epsilon: float = 0.1
    loss: str = "epsilon_insensitive"
    solver: str = "auto"
    standardize: bool = True
    side_scale: float | None = None
    n_side: int | None = None
    _: KW_ONLY
    kernel_s: str = "linear"
    bandwidth_s: float | None = None

    _has_own_kernel = True

    update = StationEffect.update
    fill = StationEffect.fill
    rank_sites = StationEffect.rank_sites
    redundancy = StationEffect.redundancy
    cross_validate_means = StationEffect.cross_validate_means
    summary = StationEffect.summary
    trend = StationEffect.trend
    draw = StationEffect.draw
    exposure = StationEffect.exposure
    compliance = StationEffect.compliance
    representativeness = StationEffect.representativeness

    @property
    def _bilinear(self) -> "BilinearFit":
        if not isinstance(self._solution, BilinearFit):
            raise AttributeError("Only linear kernels have coefficients. See result.importance().")
        return self._solution

    @property
    def coef_(self) -> pd.DataFrame:
        """W in the data's units: a row for 1 and each side column, a column for 1 and each x.

        With a station effect, it is the W that comes nearest to the stations' predicted lines. With
        a transform or network readings, it describes what was fitted rather than the output.
        """
        state, coef = self._state, self._bilinear.raw_coef()
        if self._has_linear_effect:
            scaling = Scaling.of(state.side)
            lines = self._lines(replace(self._stations, labels=np.full(len(state.side), "")))
            fitted = np.linalg.lstsq(with_constant(scaling.scaled(state.side)), lines)[0]
            coef = scaling.unscale(fitted.T).T
        return pd.DataFrame(coef, ["constant", *state.encoder.names], self._line_names())

    def target_coefficients(self, sites: xr.Dataset | Problem | None = None) -> pd.DataFrame:
        """Each site's own linear model in the data's units, as a row of coefficients on 1 and x.

        With a station effect, it is the line at the record's average level and season.

        Parameters
        ----------
        sites : a Dataset or a `Problem` with side information; by default the training stations
        """
        if sites is None:
            labels, described = pd.Index(self._state.targets, name="target"), self._stations
        else:
            data = as_dataset(sites)
            labels, described = data.get_index("target"), self._state.describe(data)
        return pd.DataFrame(self._lines(described), labels, self._line_names())

    @property
    def _has_linear_effect(self) -> bool:
        """Whether it has a station effect that no transform keeps from giving each site a line."""
        return not self.output_transform and self._state.unlimited.has_distribution("year")

    @property
    def _stations(self) -> Sites:
        state = self._state
        sites = replace(Sites.described(state.side), labels=np.array(state.targets))
        if network := state.inputs.network:
            places = network.places[pd.Index(network.targets).get_indexer(state.targets)]
            sites = replace(sites, positions=places)
        return sites

    def _lines(self, sites: Sites) -> np.ndarray:
        """Each site's coefficients on (1, x), from its values at 0 and at each unit vector."""
        if not self._has_linear_effect:
            return self._bilinear.lines(sites.side)
        count = len(self._bilinear.x_center)
        x = np.tile(np.eye(count + 1, count, -1), (len(sites), 1))
        effect: Any = replace(self._state.unlimited, floor=None, neutral=None)  # type: ignore[type-var]
        values = effect.mean(Rows(x, sites, np.arange(len(x)) // (count + 1))).reshape(
            len(sites), -1
        )
        return np.column_stack([values[:, 0], values[:, 1:] - values[:, :1]])

    def _line_names(self) -> list[str]:
        return ["constant", *self._state.inputs.feature_names]

    @property
    def solver_(self) -> str:
        """The solver that was used."""
        return self._solution.solver

    @property
    def objective_(self) -> float:
        """The objective at the solution, in standardised units if `standardize`."""
        return self._solution.objective

    @property
    def duality_gap_(self) -> float:
        """At most how far `objective_` is above the minimum."""
        return self._solution.gap

    @property
    def n_iter_(self) -> int:
        """The solver's steps."""
        return self._solution.steps

    def _check_params(self) -> None:
        super()._check_params()
        check_choice("solver", self.solver, SOLVERS)
        if self.side_scale is not None:
            check_number("side_scale", self.side_scale, zero=True)
        check_choice("kernel_s", self.kernel_s, KERNELS)
        if self.bandwidth_s is not None:
            check_number("bandwidth_s", self.bandwidth_s)

    @property
    def _is_linear(self) -> bool:
        return self.kernel_x == self.kernel_s == "linear"

    @property
    def _side_kernel(self) -> SideKernel:
        return SideKernel(self.kernel_s, self.bandwidth_s, self._side_scale, self.standardize)

    def _rereads_rows(self) -> bool:
        from_moments = self._squared and self.solver != "gram" and self._is_linear
        return not from_moments or (self.side_scale is None and self.standardize)

    @property
    def _side_scale(self) -> float:
        return 1.0 if self.side_scale is None else self.side_scale

    def _has_station_effect(self, train: TrainingSet) -> bool:
        return self.side_scale is None and not self._is_raw(train)

    def _shared(self) -> Self:
        """The model of the response that all stations share."""
        return clone(self).set_params(side_scale=0.0, kernel_s="linear")

    def _without_station_effect(self) -> Estimator:
        return self._shared() if self.side_scale is None else self

    def _identity(self) -> str:
        # The ending tells a side_scale of None from one of 1, so neither is named.
        effect = WITH_STATION_EFFECT * (self.side_scale is None and self.standardize)
        plain = clone(self).set_params(side_scale=None) if self.side_scale == 1 else self
        return Estimator._identity(plain) + effect

    def _train_clean(self, task: FitTask, start: Predictor | None) -> Program[list[Outcome]]:
        if not self._has_station_effect(task.train):
            return super()._train_clean(task, start)
        return with_neutral(
            task.train, lambda train: self._with_effects(replace(task, train=train), start)
        )

    def _with_effects(self, task: FitTask, start: Predictor | None) -> Program[list[Outcome]]:
        if task.train.inputs.timeless:
            return [site_levels(task.train, one._floor(task.train)) for one in task.candidates]
        # A floor holds for the sum of the shared response and the effect, not for its parts.
        free = replace(
            task, candidates=tuple(clone(c).set_params(floor=None) for c in task.candidates)
        )
        train, outcomes = task.train, (yield from Estimator._train_clean(self, free, start))
        rooted = self.output_transform is not None
        for number, (candidate, fit) in enumerate(zip(task.candidates, outcomes, strict=True)):
            if isinstance(fit, Predictor):
                shared = Undescribed(fit, train.side.mean(axis=0), fit.converged)
                floor = candidate._floor(train)
                bandwidth = None if candidate.kernel_s == "linear" else candidate.bandwidth_s or 0.0
                outcomes[number] = yield from with_effect(
                    train, shared, fit.mean, rooted, floor, True, bandwidth
                )
        return outcomes

    def _complexity(self) -> tuple[float, ...]:
        curved = (self.kernel_x != "linear") + (self.kernel_s != "linear")
        return curved, self.C, self._side_scale, -self.epsilon

    def _task(self, train: TrainingSet, memory_limit: int) -> FitTask:
        if self._has_station_effect(train):
            task = self._shared()._task(train, memory_limit)
            return replace(
                task, candidates=(self,), shared=(task.shared, "effect"), reads_rows=True
            )
        squared, change, m = self._squared, self._preparation(train), len(train.side)
        rows = round(change.share * train.rows)
        width = 1 + (
            train.n_features if self.kernel_x == "linear" else min(self.n_components, rows)
        )
        sides = min(train.side.shape) if self.kernel_s == "linear" else m
        size = width * (1 + sides * (self._side_scale > 0))
        needs = {"gram": gram_bytes(rows, squared), "structured": 3 * 8 * size**2}
        if not self._is_linear:
            direct = not squared or factorises(size, width, train)
            # The ε-insensitive loss maps one target's rows at a time, and copies them.
            mapped = 0 if squared else 2 * 8 * width * int(train.moments.rows.max())
            needs["structured"] = direct * needs["structured"] + sums_bytes(m, width) + mapped
        wide = size > max(rows, FEW_COEFFICIENTS) and (self._is_linear or rows <= _QUICK_GRAM)
        solver, why = choose_solver(self.solver, rows, size, needs, memory_limit, wide)

        # The linear ε-insensitive solver shares no matrix, but starts well from the C before.
        warm_start = not squared and solver != "gram" and self._is_linear
        side = None if squared and not self._is_linear else self._side_kernel
        shared = self.loss, self._is_linear, self.epsilon if warm_start else None, side
        reads = solver == "gram" or self._rereads_rows()
        return FitTask(train, (self,), memory_limit, solver, why, shared, reads, warm_start)

    def _solve(self, task: FitTask, start: Predictor | None) -> Program[list[Outcome]]:
        if self._has_station_effect(task.train):
            return (yield from self._solve_shared(task, start))
        train, settings = task.train, [one._settings for one in task.candidates]
        if not self._is_linear:
            kernel = self._feature_kernel or FeatureKernel("linear", None, 0, 0, self.standardize)
            nonlinear = Nonlinear(train, kernel, self._squared, task.memory_limit)
            solve = nonlinear.by_gram if task.solver == "gram" else nonlinear.by_landmarks
            return (
                yield from solve([(one._side_kernel, one._settings) for one in task.candidates])
            )
        bilinear = Bilinear(train, self.standardize, self._side_scale, self._squared)
        if task.solver == "gram":
            return (yield from bilinear.by_gram(settings, task.memory_limit))
        if self._squared:
            return bilinear.by_moments(settings)
        return [(yield from bilinear.by_passes(settings[0], start and start.innermost))]

    def _solve_shared(self, task: FitTask, start: Predictor | None) -> Program[list[Outcome]]:
        """Fit the response that stations share, to how each one's hours differ from its mean.

        Otherwise a high station that is both cold and clean would teach that cold air is clean.
        """
        shared, moments = tuple(one._shared() for one in task.candidates), task.train.moments
        shifts = moments.mean - task.train.total.mean[0]
        if self.kernel_x != "linear":
            # A curved response needs the features as they are.
            shifts[:, :-1] = 0
        train = replace(task.train, moments=moments._replace(mean=moments.mean - shifts))
        program = shared[0]._solve(replace(task, train=train, candidates=shared), start)
        return on_changed(partial(_shifted, shifts), program)


@archived("BilinearFit")
@dataclass(frozen=True)
class BilinearFit(LinearPredictor):
    """W in the output's units, on x̃ and on s̃ = (1, (s − side_center) · side_factor)."""

    coef: np.ndarray
    x_center: np.ndarray
    x_scale: np.ndarray
    side_center: np.ndarray
    side_factor: np.ndarray
    solver: str
    objective: float
    gap: float
    steps: int
    converged: bool

    def lines(self, side: np.ndarray) -> np.ndarray:
        scaled = with_constant((side - self.side_center) * self.side_factor)
        return Scaling(self.x_center, self.x_scale).unscale(scaled @ self.coef)

    def raw_coef(self) -> np.ndarray:
        """W on (1, s) and (1, x) in the data's units."""
        coef = Scaling(self.x_center, self.x_scale).unscale(self.coef)
        slopes = coef[1:] * self.side_factor[:, None]
        return np.vstack([coef[0] - self.side_center @ slopes, slopes])


class Bilinear:
    """One training set under one scaling. `Settings` given to it are in standardised units."""

    def __init__(
        self, train: TrainingSet, standardize: bool, side_scale: float, squared: bool
    ) -> None:
        self._train, self._scaling = train, train.x_scaling(standardize)
        self._loss = Loss(squared, train.y_scale(standardize))
        side = train.side_scaling(standardize)
        self._side_center, self._side_factor = side.center, side_scale / side.scale
        self._side = (train.side - self._side_center) * self._side_factor

    def by_moments(self, path: Sequence[Settings]) -> list[Outcome]:
        """The squared loss on the structured solver."""
        design = Design(self._side)
        ridge = Ridge(design, self._scaling, self._train.moments)

        def solve(settings: Settings) -> Predictor:
            solution = ridge.solve(settings.C)
            return self._fit("structured", design.lift(solution.coef), solution)

        return [attempt(solve, settings) for settings in path]

    def by_passes(self, settings: Settings, start: Predictor | None) -> Program[Predictor]:
        """The ε-insensitive loss on the structured solver."""
        design = Design(self._side)
        solver = InsensitiveSolver(
            design, self._scaling, self._train.moments, self._loss.in_output_units(settings)
        )
        warm = design.project(start.coef) if isinstance(start, BilinearFit) else None
        solution = yield from solver.solve(warm)
        return self._fit("structured", design.lift(solution.coef), solution)

    def by_gram(self, path: Sequence[Settings], memory_limit: int) -> Program[list[Outcome]]:
        """Either loss on one Gram matrix, built and used inside one task."""
        return (
            yield Pass(partial(all_rows, self._scaling), partial(self._on_gram, path, memory_limit))
        )

    def _on_gram(
        self,
        path: Sequence[Settings],
        memory_limit: int,
        targets: np.ndarray,
        x: np.ndarray,
        y: np.ndarray,
        weight: np.ndarray,
    ) -> list[Outcome]:
        side = self._side[targets]

        def solve(settings: Settings) -> Predictor:
            solution = self._loss.solve_dual(kernel, y, weight, settings)
            # The kernel is linear in φ, so the support vectors collapse into W.
            coef = (with_constant(side).T * solution.coef[1:]) @ x
            coef[0, 0] += solution.coef[0]
            return self._fit("gram", coef, solution)

        with reserve(gram_bytes(len(y), self._loss.squared), memory_limit):
            kernel = assemble(gram(x[:, 1:], side))
            return [attempt(solve, settings) for settings in path]

    def _fit(self, solver: str, coef: np.ndarray, solution: Solution) -> BilinearFit:
        return BilinearFit(
            coef=check_finite(coef),
            x_center=self._scaling.center,
            x_scale=self._scaling.scale,
            side_center=self._side_center,
            side_factor=self._side_factor,
            solver=solver,
            objective=solution.objective / self._loss.unit**2,
            gap=solution.gap / self._loss.unit**2,
            steps=max(solution.steps, 1),
            converged=bool(solution.converged),
        )


def _shifted(shifts: np.ndarray, block: RowBlock) -> RowBlock:
    values = block.values.copy()
    values[1:] -= np.repeat(shifts[block.targets].T, np.diff(block.bounds), axis=1)
    return replace(block, values=values)
