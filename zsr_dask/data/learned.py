"""The interfaces of what each fold learns afresh: features, side information and weights."""

from abc import ABC, abstractmethod
from functools import singledispatch
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask.cluster.executor import Executor
from zsr_dask.data.features import Columns, Feature

# A `Problem`. It holds these parts, so naming its class here would make a circle of imports.
AnyProblem: TypeAlias = Any


@singledispatch
def in_fold(given: Any) -> Any:
    """What an item of `features`, `side` or `weights` stands for inside a fold.

    The embeddings register their estimators here.
    """
    return given


class _Learned:
    @property
    def site_sources(self) -> tuple[str, ...]:
        """The variables over `target` that it reads."""
        return ()

    def check(self, problem: AnyProblem) -> None:
        """Refuse a problem that no fold of it could be fitted on."""


class LearnedFeature(_Learned, Feature):
    """A feature that stands for another, which each training set makes for itself.

    `learn` is given the training set as a problem of its own, so it cannot see a test output. What
    it returns is kept in the model: an `@archived` dataclass of plain values and arrays.
    """

    @abstractmethod
    def learn(self, training: AnyProblem, executor: Executor) -> Feature:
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
    def describe(self, data: xr.Dataset, executor: Executor) -> dict[str, np.ndarray]:
        """Columns of side information, as `read_side` gives them. No output may be read."""


class LearnedSide(_Learned, ABC):
    """Side information that each training set makes for itself."""

    @abstractmethod
    def learn(self, training: AnyProblem, executor: Executor) -> SideMap:
        """As `LearnedFeature.learn`."""


class SampleWeights(ABC):
    """Weights that make each training set resemble the sites to be predicted."""

    @abstractmethod
    def learn(
        self,
        training: AnyProblem,
        rows: np.ndarray,
        sites: AnyProblem | None,
        names: list[str],
        executor: Executor,
    ) -> "Weigher":
        """The weights for a model whose feature columns are `names`.

        `rows` counts each training target's rows. Of `sites`, only the features may be read.
        """


class Weigher(ABC):
    """Fitted sample weights."""

    @abstractmethod
    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The weight of each row of features."""

    @property
    @abstractmethod
    def identity(self) -> np.ndarray:
        """Numbers that tell these weights from others in a checkpoint."""
