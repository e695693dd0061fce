"""The first stage of SR and MPLC: a linear SVR for each training target."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from zsr_dask.models.fits import Fit, Outcome
from zsr_dask.models.learner import Route, attempt
from zsr_dask.models.subset import Subset
from zsr_dask.models.svr import Loss, SupportVectorEstimator
from zsr_dask.solvers.blocks import Answer, Block, Program, Query, join, run_program
from zsr_dask.solvers.by_target import by_target
from zsr_dask.solvers.design import Design, Scaling
from zsr_dask.solvers.moments import Moments, measure
from zsr_dask.solvers.objective import Settings

_NO_SIDE = Design(np.empty((1, 0)))


class PerTargetEstimator(SupportVectorEstimator):
    """All targets are scaled alike, over the whole training set, so that their lines compare."""

    @abstractmethod
    def _combine(self, train: Subset, lines: np.ndarray, steps: int, converged: bool) -> Fit:
        """The second stage, given each target's coefficients on x̃."""

    def _expects_passes(self) -> bool:
        return not self._squared

    def _route(self, train: Subset, room: int) -> Route:
        family = (self.loss, self.standardize)
        return Route("structured", "one fit for each target", family, True, not self._squared, room)

    def _solve(
        self, train: Subset, route: Route, path: Sequence[Self], start: Fit | None
    ) -> Program[list[Outcome]]:
        # Points that differ only in the second stage share the first.
        settings = list(dict.fromkeys(one._settings for one in path))
        loss = Loss(self._squared, train.y_scale(self.standardize))
        scaling, finish = train.x_scaling(self.standardize), partial(_finish, train, path, settings)
        if not self._squared:
            return (yield Query(partial(_scan, loss, scaling, settings), finish))
        each = (
            Moments(*(field[t : t + 1] for field in train.moments)) for t in range(len(train.side))
        )
        return finish(*join(_solve(loss, scaling, settings, moments, []) for moments in each))


def linear_svr(
    loss: Loss, scaling: Scaling, path: Sequence[Settings], blocks: Sequence[Block]
) -> Answer:
    """For the rows of one target: its lines, steps and convergence, each as (1, point, …)."""
    blocks = [replace(block, targets=np.zeros_like(block.targets)) for block in blocks]
    return _solve(loss, scaling, path, Moments(*measure(blocks)).total(), blocks)


def _solve(
    loss: Loss,
    scaling: Scaling,
    path: Sequence[Settings],
    moments: Moments,
    blocks: Sequence[Block],
) -> Answer:
    solutions = run_program(loss.solve_path(_NO_SIDE, scaling, moments, path), [blocks])
    lines = np.stack([solution.coef for solution in solutions], axis=1)
    steps = np.array([[max(solution.steps, 1) for solution in solutions]])
    return lines, steps, np.array([[solution.converged for solution in solutions]])


def _scan(
    loss: Loss, scaling: Scaling, path: Sequence[Settings], blocks: Sequence[Block]
) -> Answer:
    return join(linear_svr(loss, scaling, path, own) for own in by_target(blocks))


def _finish(
    train: Subset,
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
