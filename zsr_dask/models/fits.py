"""What training returns: small, immutable, and able to predict and to score itself."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from zsr_dask.models.subset import Subset
from zsr_dask.solvers.blocks import Answer, Block, Program, Query, sum_by_target


class Fit(ABC):
    """A trained function of features and encoded side information."""

    converged: bool
    # False for a fit that holds code, which no file may.
    storable = True

    @abstractmethod
    def predict(self, x: np.ndarray, side: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The output for each row of `x`, whose side information is `side[targets]`."""

    @property
    def family(self) -> Hashable:
        """Equal for fits that share the costly part of predicting."""
        return id(self)

    def predict_family(
        self, fits: Sequence[Any], x: np.ndarray, side: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        """As `predict`, with a column for each of some fits of this one's family."""
        return np.column_stack([fit.predict(x, side, targets) for fit in fits])

    def squared_errors(self, test: Subset, fits: Sequence[Any]) -> Program[np.ndarray]:
        """Each test target's sum of squared errors, with a column for each fit of the family."""
        (errors,) = yield Query(partial(_squared_errors, fits, test.side))
        return errors


def _squared_errors(fits: Sequence[Fit], side: np.ndarray, blocks: Sequence[Block]) -> Answer:
    by_cell = []
    for block in blocks:
        predicted = fits[0].predict_family(fits, block.features(), side, block.row_targets())
        errors = (block.y[:, None] - predicted) ** 2 * block.weights()[:, None]
        by_cell.append((np.add.reduceat(errors, block.bounds[:-1]),))
    return sum_by_target(blocks, by_cell)


class LinearFit(Fit):
    """A fit that is linear in the features at each target, so moments are enough to score it."""

    @abstractmethod
    def lines(self, side: np.ndarray) -> np.ndarray:
        """For each row of side information, the coefficients on (1, x) in the data's units."""

    def predict(self, x: np.ndarray, side: np.ndarray, targets: np.ndarray) -> np.ndarray:
        lines = self.lines(side)[targets]
        return lines[:, 0] + np.einsum("ij,ij->i", lines[:, 1:], x)

    def squared_errors(self, test: Subset, fits: Sequence[Any]) -> Program[np.ndarray]:
        yield from ()
        return np.column_stack([test.moments.squared_errors(fit.lines(test.side)) for fit in fits])


# A grid point that fails leaves its error in place of a fit.
Outcome = Fit | Exception
