"""What training returns: small, immutable, and able to predict and to score itself."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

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

    def squared_errors(self, test: Subset) -> Program[np.ndarray]:
        """Each test target's sum of squared errors."""
        (errors,) = yield Query(partial(_squared_errors, self, test.side))
        return errors


def _squared_errors(fit: Fit, side: np.ndarray, blocks: Sequence[Block]) -> Answer:
    by_cell = []
    for block in blocks:
        errors = (block.y - fit.predict(block.features(), side, block.row_targets())) ** 2
        by_cell.append((np.add.reduceat(errors * block.weights(), block.bounds[:-1]),))
    return sum_by_target(blocks, by_cell)


class LinearFit(Fit):
    """A fit that is linear in the features at each target, so moments are enough to score it."""

    @abstractmethod
    def lines(self, side: np.ndarray) -> np.ndarray:
        """For each row of side information, the coefficients on (1, x) in the data's units."""

    def predict(self, x: np.ndarray, side: np.ndarray, targets: np.ndarray) -> np.ndarray:
        lines = self.lines(side)[targets]
        return lines[:, 0] + np.einsum("ij,ij->i", lines[:, 1:], x)

    def squared_errors(self, test: Subset) -> Program[np.ndarray]:
        yield from ()
        return test.moments.squared_errors(self.lines(test.side))


# A grid point that fails leaves its error in place of a fit.
Outcome = Fit | Exception
