"""The paper's rivals that fit a linear SVR to each training target: SR and MPLC."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

import numpy as np
from scipy.spatial.distance import cdist

from zsr_dask._archive import archived
from zsr_dask._checks import attempt, check_choice
from zsr_dask.data.loading import plain_blocks
from zsr_dask.data.rows import TrainingSet
from zsr_dask.kernels.features import Scaling, varies, with_constant
from zsr_dask.models.svr import Loss, SupportVectorEstimator, check_finite
from zsr_dask.solvers.blocks import (
    Arrays,
    Moments,
    Pass,
    Program,
    RowBlock,
    by_target,
    join,
    measure,
    run_program,
)
from zsr_dask.solvers.least_squares import Design, Settings
from zsr_dask.training.fitting import FitTask
from zsr_dask.training.predictor import LinearPredictor, Outcome, Predictor

_NO_SIDE = Design(np.empty((1, 0)))


class PerTargetEstimator(SupportVectorEstimator):
    """All targets are scaled alike, over the whole training set, so that their lines compare."""

    _: KW_ONLY
    C: float = 1.0
    epsilon: float = 0.1
    loss: str = "epsilon_insensitive"
    standardize: bool = True
    n_side: int | None = None
    kriged_offset: bool = False

    @abstractmethod
    def _combine(
        self, train: TrainingSet, lines: np.ndarray, steps: int, converged: bool
    ) -> Predictor:
        """The second stage, given each target's coefficients on x̃."""

    def _rereads_rows(self) -> bool:
        return not self._squared

    def _task(self, train: TrainingSet, memory_limit: int) -> FitTask:
        family = (self.loss, self.standardize)
        why = "one fit for each target"
        return FitTask(train, (self,), memory_limit, "structured", why, family, not self._squared)

    def _solve(self, task: FitTask, start: Predictor | None) -> Program[list[Outcome]]:
        train, path = task.train, task.candidates
        # Points that differ only in the second stage share the first.
        settings = list(dict.fromkeys(one._settings for one in path))
        loss = Loss(self._squared, train.y_scale(self.standardize))
        scaling, finish = train.x_scaling(self.standardize), partial(_finish, train, path, settings)
        if not self._squared:
            return (yield Pass(partial(_scan, loss, scaling, settings), finish))
        each = (
            Moments(*(field[t : t + 1] for field in train.moments)) for t in range(len(train.side))
        )
        return finish(*join(_solve(loss, scaling, settings, moments, []) for moments in each))


def linear_svr(
    loss: Loss, scaling: Scaling, path: Sequence[Settings], blocks: Sequence[RowBlock]
) -> Arrays:
    """For the rows of one target: its lines, steps and convergence, each as (1, point, …)."""
    blocks = [replace(block, targets=np.zeros_like(block.targets)) for block in blocks]
    return _solve(loss, scaling, path, Moments(*measure(blocks)).total(), blocks)


def _solve(
    loss: Loss,
    scaling: Scaling,
    path: Sequence[Settings],
    moments: Moments,
    blocks: Sequence[RowBlock],
) -> Arrays:
    solutions = run_program(loss.solve_path(_NO_SIDE, scaling, moments, path), [blocks])
    lines = np.stack([solution.coef for solution in solutions], axis=1)
    steps = np.array([[max(solution.steps, 1) for solution in solutions]])
    return lines, steps, np.array([[solution.converged for solution in solutions]])


def _scan(
    loss: Loss, scaling: Scaling, path: Sequence[Settings], blocks: Sequence[RowBlock]
) -> Arrays:
    return join(linear_svr(loss, scaling, path, own) for own in by_target(blocks))


def _finish(
    train: TrainingSet,
    path: Sequence[PerTargetEstimator],
    settings: list[Settings],
    lines: np.ndarray,
    steps: np.ndarray,
    converged: np.ndarray,
) -> list[Outcome]:
    most, failed = steps.max(axis=0), (~converged).sum(axis=0)
    points = [settings.index(one._settings) for one in path]
    return [
        attempt(one._combine, train, lines[:, point], int(most[point]), not failed[point])
        for one, point in zip(path, points, strict=True)
    ]


_METRICS = {"euclidean": "euclidean", "manhattan": "cityblock"}
# Distances held at one time.
_PAIRS = 2**20


@archived("SimilarityFit")
@dataclass(frozen=True)
class SimilarityFit(LinearPredictor):
    """Each training target's line and side information, in the data's units."""

    target_lines: np.ndarray
    side: np.ndarray
    side_scale: np.ndarray
    metric: str
    steps: int
    converged: bool

    def lines(self, side: np.ndarray) -> np.ndarray:
        parts = np.array_split(side, 1 + len(side) * len(self.side) // _PAIRS)
        return np.vstack([self._weights(part) @ self.target_lines for part in parts])

    def _weights(self, side: np.ndarray) -> np.ndarray:
        distance = cdist(side / self.side_scale, self.side / self.side_scale, _METRICS[self.metric])
        # Relative to the nearest target, so that at distance 0 the others get no weight.
        nearest = distance.min(axis=1, keepdims=True)
        weights = np.divide(nearest, distance, out=np.ones_like(distance), where=distance > 0)
        return weights / weights.sum(axis=1, keepdims=True)


class SimilarityRegressor(PerTargetEstimator):
    """A linear SVR for each training target, averaged by 1/distance in s: SR_E and SR_M.

    Training targets at distance 0 share all the weight.

    Parameters
    ----------
    metric : {"euclidean", "manhattan"}
        The distance, taken on standardised side information if `standardize`.
    C, epsilon, loss, standardize, n_side, tol, max_iter : as for `DSIL`
    kernel_x, output_transform, floor and the other options : as for `Estimator`

    Examples
    --------
    >>> from zsr_dask import Problem
    >>> problem = Problem.from_arrays([[0], [2]], [[0], [2]], [[1, 3], [3, 9]])
    >>> model = SimilarityRegressor(C=1000, epsilon=0).fit(problem)
    >>> model.predict(Problem.from_arrays([[3]], [[1], [2]])).values.round(6)
    array([[ 8.],
           [12.]])
    """

    metric: str = "euclidean"

    def _check_params(self) -> None:
        super()._check_params()
        check_choice("metric", self.metric, _METRICS)

    def _combine(
        self, train: TrainingSet, lines: np.ndarray, steps: int, converged: bool
    ) -> Predictor:
        lines = check_finite(train.x_scaling(self.standardize).unscale(lines))
        scale = train.side_scaling(self.standardize).scale
        if self.standardize:  # A constant column has no scale, so its units would set the weights.
            scale = np.where(varies(train.side.mean(axis=0), train.side.var(axis=0)), scale, np.inf)
        return SimilarityFit(lines, train.side, scale, self.metric, steps, converged)


@archived("CorrespondenceFit")
@dataclass(frozen=True)
class CorrespondenceFit(LinearPredictor):
    """W on (1, s − side_center) and (1, x), in the data's units."""

    coef: np.ndarray
    side_center: np.ndarray
    steps: int
    converged: bool

    def lines(self, side: np.ndarray) -> np.ndarray:
        return with_constant(side - self.side_center) @ self.coef


class MPLC(PerTargetEstimator):
    """A linear SVR for each training target, then one from s to each of their parameters.

    It has the form of `DSIL`, learned in two stages rather than one. Both stages take the same `C`
    and `epsilon`. With `standardize`, the second scales each parameter over the targets.

    Parameters
    ----------
    C, epsilon, loss, standardize, n_side, tol, max_iter : as for `DSIL`
    kernel_x, output_transform, floor and the other options : as for `Estimator`

    Examples
    --------
    >>> from zsr_dask import Problem
    >>> problem = Problem.from_arrays([[0], [2]], [[0], [2]], [[1, 3], [3, 9]])
    >>> model = MPLC(C=1000, epsilon=0).fit(problem)
    >>> round(model.predict(Problem.from_arrays([[3]], [[4]])).item(), 6)
    20.0
    """

    def _combine(
        self, train: TrainingSet, lines: np.ndarray, steps: int, converged: bool
    ) -> Predictor:
        side = train.side_scaling(self.standardize)
        span = Design(side.scaled(train.side))
        rows = span.side[:, 1:]
        unscaled = Scaling.none(rows.shape[1])
        columns = []
        for parameter in check_finite(lines).T:
            # A parameter on which all targets agree has no unit, and any will do.
            loss = Loss(self._squared, (self.standardize and float(parameter.std())) or 1.0)
            blocks = plain_blocks(rows, parameter, np.zeros(len(rows), int), None)
            line, taken, done = linear_svr(loss, unscaled, [self._settings], blocks)
            columns.append(line.ravel())
            steps, converged = max(steps, taken.item()), converged and done.item()
        coef = train.x_scaling(self.standardize).unscale(span.lift(np.column_stack(columns)))
        coef[1:] /= side.scale[:, None]
        return CorrespondenceFit(check_finite(coef), side.center, steps, converged)
