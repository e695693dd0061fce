"""Times that every fold treats alike, described in a few numbers rather than an index array."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from zsr_dask.solvers.segments import bounds_of_runs


@dataclass(frozen=True)
class Runs:
    """An array as its runs of equal values."""

    values: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray) -> "Runs":
        bounds = bounds_of_runs(array)
        return cls(array[bounds[:-1]], np.diff(bounds).astype(np.int32))

    @classmethod
    def marking(cls, positions: np.ndarray | None, count: int) -> "Runs":
        """The mask of these positions, or of all."""
        mask = np.zeros(count, bool)
        mask[slice(None) if positions is None else positions] = True
        return cls.of(mask)

    def expand(self) -> np.ndarray:
        return np.repeat(self.values, self.lengths)


class TimeGroups:
    """The coarsest grouping of `count` times in which each given set is some whole groups."""

    def __init__(self, count: int, sets: Sequence[np.ndarray] = ()) -> None:
        labels = np.zeros(count, np.int64)
        for start in range(0, len(sets), 30):
            for times in sets[start : start + 30]:
                labels *= 2
                labels[times] += 1
            labels = pd.factorize(labels)[0]
        self.labels = labels.astype(np.int32)
        self._sizes = np.bincount(labels)

    def mask(self, times: np.ndarray) -> np.ndarray | None:
        """The groups that make up these times, or None if the times cut through a group."""
        counts = np.bincount(self.labels[times], minlength=len(self._sizes))
        mask = counts > 0
        return mask if (counts[mask] == self._sizes[mask]).all() else None
