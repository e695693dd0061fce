"""The paper's model parameter learning correspondence method."""

from dataclasses import dataclass

import numpy as np

from zsr_dask._archive import archived
from zsr_dask.data.blocking import plain_blocks
from zsr_dask.kernels.formulas import with_constant
from zsr_dask.models.fits import Fit, LinearFit
from zsr_dask.models.per_target import PerTargetEstimator, linear_svr
from zsr_dask.models.subset import Subset
from zsr_dask.models.svr import Loss, check_finite
from zsr_dask.solvers.design import Design, Scaling


@archived("CorrespondenceFit")
@dataclass(frozen=True)
class CorrespondenceFit(LinearFit):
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

    Examples
    --------
    >>> from zsr_dask import Problem
    >>> problem = Problem.from_arrays([[0], [2]], [[0], [2]], [[1, 3], [3, 9]])
    >>> model = MPLC(C=1000, epsilon=0).fit(problem)
    >>> round(model.predict(Problem.from_arrays([[3]], [[4]])).item(), 6)
    20.0
    """

    def __init__(
        self,
        *,
        C: float = 1.0,
        epsilon: float = 0.1,
        loss: str = "epsilon_insensitive",
        standardize: bool = True,
        n_side: int | None = None,
        tol: float = 1e-6,
        max_iter: int | None = None,
    ) -> None:
        self.C = C
        self.epsilon = epsilon
        self.loss = loss
        self.standardize = standardize
        self.n_side = n_side
        self.tol = tol
        self.max_iter = max_iter

    def _combine(self, train: Subset, lines: np.ndarray, steps: int, converged: bool) -> Fit:
        side = train.side_scaling(self.standardize)
        span = Design((train.side - side.center) / side.scale)
        rows = span.side[:, 1:]
        unscaled = Scaling(np.zeros(rows.shape[1]), np.ones(rows.shape[1]))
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
