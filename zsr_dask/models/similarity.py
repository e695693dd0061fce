"""The paper's similarity relationship method."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from zsr_dask._archive import archived
from zsr_dask._checks import check_choice
from zsr_dask.models.fits import Fit, LinearFit
from zsr_dask.models.per_target import PerTargetEstimator
from zsr_dask.models.subset import Subset
from zsr_dask.models.svr import check_finite

_METRICS = {"euclidean": "euclidean", "manhattan": "cityblock"}
# Distances held at one time.
_PAIRS = 2**20


@archived("SimilarityFit")
@dataclass(frozen=True)
class SimilarityFit(LinearFit):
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

    Examples
    --------
    >>> from zsr_dask import Problem
    >>> problem = Problem.from_arrays([[0], [2]], [[0], [2]], [[1, 3], [3, 9]])
    >>> model = SimilarityRegressor(C=1000, epsilon=0).fit(problem)
    >>> model.predict(Problem.from_arrays([[3]], [[1], [2]])).values.round(6)
    array([[ 8.],
           [12.]])
    """

    def __init__(
        self,
        metric: str = "euclidean",
        *,
        C: float = 1.0,
        epsilon: float = 0.1,
        loss: str = "epsilon_insensitive",
        standardize: bool = True,
        n_side: int | None = None,
        tol: float = 1e-6,
        max_iter: int | None = None,
    ) -> None:
        self.metric = metric
        self.C = C
        self.epsilon = epsilon
        self.loss = loss
        self.standardize = standardize
        self.n_side = n_side
        self.tol = tol
        self.max_iter = max_iter

    def _check_params(self) -> None:
        super()._check_params()
        check_choice("metric", self.metric, _METRICS)

    def _combine(self, train: Subset, lines: np.ndarray, steps: int, converged: bool) -> Fit:
        lines = check_finite(train.x_scaling(self.standardize).unscale(lines))
        scale = train.side_scaling(self.standardize).scale
        if self.standardize:  # A constant column has no scale, so its units would set the weights.
            scale = np.where(np.ptp(train.side, axis=0) > 0, scale, np.inf)
        return SimilarityFit(lines, train.side, scale, self.metric, steps, converged)
