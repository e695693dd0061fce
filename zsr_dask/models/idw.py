"""Inverse-distance weighting: the plainest use of the network's readings."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from zsr_dask._archive import archived
from zsr_dask._checks import check_number
from zsr_dask.data.features import Feature
from zsr_dask.data.network import InverseDistance, NetworkReadings
from zsr_dask.data.problem import Problem
from zsr_dask.data.rows import TrainingSet
from zsr_dask.solvers.blocks import Program
from zsr_dask.training.estimator import Estimator
from zsr_dask.training.fitting import FitTask
from zsr_dask.training.predictor import LinearPredictor, Outcome, Predictor


@archived("ColumnFit")
@dataclass(frozen=True)
class ColumnFit(LinearPredictor):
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

    Parameters
    ----------
    power : how fast a station's weight falls with its distance
    floor : as for `Estimator`

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> data = zsr.synthetic_network(n_targets=6, days=2)
    >>> IDW().fit(zsr.Problem(data, "NO2")).predict(data).shape
    (6, 48)
    """

    kriged_offset = False

    def __init__(self, power: float = 2.0, *, floor: float | None = None) -> None:
        self.power = power
        self.floor = floor

    def _fit_rows(self, X: Any, y: Any, sample_weight: Any) -> Self:
        raise TypeError("IDW needs stations and hours, which plain rows lack. Give it a Problem.")

    def _needs(self, problem: Problem) -> list[Feature]:
        listed = (f for f in problem._inputs.features if isinstance(f, NetworkReadings))
        like = next(listed, NetworkReadings())
        return [InverseDistance(like.coordinates, like.geographic, like.n_neighbors, self.power)]

    def _check_params(self) -> None:
        super()._check_params()
        check_number("power", self.power, zero=True)

    def _rereads_rows(self) -> bool:
        return False

    def _complexity(self) -> tuple[float, ...]:
        return (self.power,)

    def _task(self, train: TrainingSet, memory_limit: int) -> FitTask:
        why = "there is nothing to fit"
        return FitTask(
            train, (self,), memory_limit, "inverse-distance", why, None, reads_rows=False
        )

    def _solve(self, task: FitTask, start: Predictor | None) -> Program[list[Outcome]]:
        train, path = task.train, task.candidates
        yield from ()
        names = train.inputs.feature_names
        columns = [names.index(InverseDistance(power=one.power).names[0]) for one in path]
        return [ColumnFit(column, len(names)) for column in columns]
