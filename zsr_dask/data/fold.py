"""One training block and one test block of a problem."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Fold:
    """Positions along `problem.targets` and `problem.time`.

    Training is (train_targets × train_times), the test is (test_targets × test_times), and the two
    mixed blocks are discarded.
    """

    train_targets: np.ndarray
    train_times: np.ndarray
    test_targets: np.ndarray
    test_times: np.ndarray

    @classmethod
    def training(cls, targets: np.ndarray, times: np.ndarray) -> "Fold":
        """The fold of a final model, which has nothing to test on."""
        return cls(targets, times, targets[:0], times[:0])
