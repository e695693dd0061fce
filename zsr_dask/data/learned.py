"""Features and side information that are fitted inside each fold.

`learn` is given the training block as a problem of its own, so it cannot see a test output. What
it returns is kept in the model: an `@archived` dataclass of plain values and arrays.
"""

from abc import ABC, abstractmethod
from functools import singledispatch
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask.cluster.runner import Runner
from zsr_dask.data.features import Columns, Feature

if TYPE_CHECKING:
    from zsr_dask.data.problem import Problem


@singledispatch
def in_fold(given: Any) -> Any:
    """What an item of `features` or `side` stands for. Later folders register their estimators."""
    return given


class _Learned:
    @property
    def site_sources(self) -> tuple[str, ...]:
        """The variables over `target` that it reads."""
        return ()

    def check(self, problem: "Problem") -> None:
        """Refuse a problem that no fold of it could be fitted on."""


class LearnedFeature(_Learned, Feature):
    """A feature that stands for another, which each training block makes for itself."""

    @abstractmethod
    def learn(self, training: "Problem", runner: Runner) -> Feature:
        """The fitted feature. `training` has the problem's other features, but no learned one."""

    def derive(self, columns: Columns, time: pd.Index) -> list[np.ndarray]:
        raise ValueError(f"{self} is fitted along with a model, so it has no values of its own.")


class SideMap(ABC):
    """Fitted side information, for any target."""

    @property
    def dropped(self) -> tuple[str, ...]:
        """The problem's side information that the model does without."""
        return ()

    @abstractmethod
    def describe(self, data: xr.Dataset, runner: Runner) -> dict[str, np.ndarray]:
        """Columns of side information, as `read_side` gives them. No output may be read."""


class LearnedSide(_Learned, ABC):
    """Side information that each training block makes for itself."""

    @abstractmethod
    def learn(self, training: "Problem", runner: Runner) -> SideMap:
        """As `LearnedFeature.learn`."""
