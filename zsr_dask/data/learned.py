"""Features and side information that are fitted inside each fold.

`learn` is given the training block as a problem of its own, so it cannot see a test output. What
it returns is kept in the model: an `@archived` dataclass of plain values and arrays.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask.cluster.runner import Runner
from zsr_dask.data.features import Columns, Feature

if TYPE_CHECKING:
    from zsr_dask.data.problem import Problem


class LearnedFeature(Feature):
    """A feature that stands for another, which each training block makes for itself."""

    @property
    def site_sources(self) -> tuple[str, ...]:
        """The variables over `target` that it reads."""
        return ()

    @abstractmethod
    def learn(self, training: "Problem", runner: Runner) -> Feature:
        """The fitted feature. `training` has the problem's other features, but no learned one."""

    def derive(self, columns: Columns, time: pd.Index) -> list[np.ndarray]:
        raise ValueError(f"{self} is fitted along with a model, so it has no values of its own.")


class SideMap(ABC):
    """Fitted side information, for any target."""

    @abstractmethod
    def describe(self, data: xr.Dataset, runner: Runner) -> dict[str, np.ndarray]:
        """Columns of side information, as `read_side` gives them. No output may be read."""


class LearnedSide(ABC):
    """Side information that each training block makes for itself."""

    @property
    def site_sources(self) -> tuple[str, ...]:
        """The variables over `target` that it reads."""
        return ()

    @abstractmethod
    def learn(self, training: "Problem", runner: Runner) -> SideMap:
        """As `LearnedFeature.learn`."""
