"""One side of a fold, as an estimator sees it: everything about its rows but the rows."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from zsr_dask.data.inputs import Inputs
from zsr_dask.data.side import SideEncoder
from zsr_dask.embeddings.aiming import Aim, Matching
from zsr_dask.solvers.blocks import Selection
from zsr_dask.solvers.design import Scaling
from zsr_dask.solvers.moments import Moments


@dataclass(frozen=True, eq=False)
class Subset:
    """`moments` and `side` have an entry for each of `targets`, which all have rows.

    `targets` are positions in the problem, and `selection` has the numbers of their series. A
    training set's `aims` weight its rows towards the sites to be predicted, if any are known.
    """

    selection: Selection
    moments: Moments
    side: np.ndarray
    encoder: SideEncoder
    targets: np.ndarray
    inputs: Inputs
    aims: dict[Matching, Aim] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return int(self.moments.rows.sum())

    @property
    def n_features(self) -> int:
        return self.moments.mean.shape[1] - 1

    @cached_property
    def _spread(self) -> Scaling:
        total = self.moments.total()
        return _standard(total.mean[0], total.scatter[0].diagonal() / total.weight[0])

    def x_scaling(self, standardize: bool) -> Scaling:
        """Features are standardised over the rows, with their weights."""
        if not standardize:
            return _identity(self.n_features)
        return Scaling(self._spread.center[:-1], self._spread.scale[:-1])

    def y_scale(self, standardize: bool) -> float:
        """The unit of C and ε. The output's mean needs no care: the constant term is free."""
        return float(self._spread.scale[-1]) if standardize else 1.0

    def side_scaling(self, standardize: bool) -> Scaling:
        """Side information is standardised over the targets."""
        if not standardize:
            return _identity(self.side.shape[1])
        return _standard(self.side.mean(axis=0), self.side.var(axis=0))


def _standard(mean: np.ndarray, variance: np.ndarray) -> Scaling:
    deviation = np.sqrt(np.maximum(variance, 0))
    # A column that varies only by rounding is constant, and scaling would blow that up.
    return Scaling(mean, np.where(deviation > 1e-12 * np.abs(mean) + 1e-15, deviation, 1.0))


def _identity(size: int) -> Scaling:
    return Scaling(np.zeros(size), np.ones(size))
