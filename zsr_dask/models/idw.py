"""Inverse-distance weighting: the plainest use of the network's readings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from zsr_dask._archive import archived
from zsr_dask._checks import check_number
from zsr_dask.data.features import Feature
from zsr_dask.data.network import InverseDistance, NetworkReadings
from zsr_dask.data.problem import Problem
from zsr_dask.models.estimator import Estimator
from zsr_dask.models.fits import Fit, LinearFit, Outcome
from zsr_dask.models.learner import Route
from zsr_dask.models.subset import Subset
from zsr_dask.solvers.blocks import Program


@archived("ColumnFit")
@dataclass(frozen=True)
class ColumnFit(LinearFit):
    """The prediction is one of the feature columns."""

    column: int
    columns: int
    converged = True

    def lines(self, side: np.ndarray) -> np.ndarray:
        return np.tile(np.eye(self.columns + 1)[self.column + 1], (len(side), 1))


class IDW(Estimator):
    """The training targets' readings of the same hour, weighted by 1/distance^`power`.

    Positions and the number of neighbours are those of the problem's `NetworkReadings`, or else its
    defaults. The problem's other features only decide which rows count, so that scores compare.
    """

    def __init__(self, power: float = 2.0) -> None:
        self.power = power

    def _fit_rows(self, X: Any, y: Any, sample_weight: Any) -> Self:
        raise TypeError("IDW needs stations and hours, which plain rows lack. Give it a Problem.")

    def _needs(self, problem: Problem) -> list[Feature]:
        listed = (f for f in problem._inputs.features if isinstance(f, NetworkReadings))
        like = next(listed, NetworkReadings())
        return [InverseDistance(like.coordinates, like.geographic, like.n_neighbors, self.power)]

    def _check_params(self) -> None:
        check_number("power", self.power, zero=True)

    def _expects_passes(self) -> bool:
        return False

    def _complexity(self) -> tuple[float, ...]:
        return (self.power,)

    def _route(self, train: Subset, room: int) -> Route:
        return Route("inverse-distance", "there is nothing to fit", None, True, False, room)

    def _solve(
        self, train: Subset, route: Route, path: Sequence[Self], start: Fit | None
    ) -> Program[list[Outcome]]:
        yield from ()
        names = train.inputs.feature_names
        columns = [names.index(InverseDistance(power=one.power).names[0]) for one in path]
        return [ColumnFit(column, len(names)) for column in columns]
