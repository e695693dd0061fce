"""What an estimator must do to be trained on folds and on a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any, Self

import numpy as np

from zsr_dask.data.features import Feature
from zsr_dask.data.problem import Problem
from zsr_dask.embeddings.aiming import Matching
from zsr_dask.models.fits import Fit, Outcome
from zsr_dask.models.subset import Subset
from zsr_dask.solvers.blocks import Program


@dataclass(frozen=True)
class Route:
    """How an estimator will be trained on one training set.

    Estimators with equal routes form a path, ordered from simple to complex. If `together`, one
    job solves the whole path and shares its costly part; if not, each starts from the one before.
    """

    solver: str
    why: str
    family: Hashable
    together: bool
    reads_rows: bool
    room: int


class Learner(ABC):
    """The private half of an estimator."""

    get_params: Callable[..., dict[str, Any]]

    def _identity(self) -> str:
        """Text that is equal for estimators that train alike, in this and later releases."""
        defaults = signature(type(self)).parameters
        # Leaving defaults out lets a later release add a parameter and still resume a checkpoint.
        changed = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in sorted(self.get_params().items())
            if name not in defaults or not np.array_equal(value, defaults[name].default)
        }
        return f"{type(self).__name__}{changed}"

    def _needs(self, problem: Problem) -> list[Feature]:
        """Features that the estimator wants, whether or not the problem lists them."""
        return []

    def _matching(self) -> Matching | None:
        """The weights that the estimator wants among its training set's `aims`."""
        return None

    @abstractmethod
    def _check_params(self) -> None:
        """Raise a ValueError for a parameter that no data could make right."""

    @abstractmethod
    def _expects_passes(self) -> bool:
        """Whether rows are likely to be read again after the first pass, and so worth keeping."""

    @abstractmethod
    def _complexity(self) -> tuple[float, ...]:
        """Lower is simpler. It orders a path and breaks ties in a search."""

    @abstractmethod
    def _route(self, train: Subset, room: int) -> Route:
        """Choose a route for a task with `room` bytes, or raise a ValueError if there is none."""

    @abstractmethod
    def _solve(
        self, train: Subset, route: Route, path: Sequence[Self], start: Fit | None
    ) -> Program[list[Outcome]]:
        """Train each estimator of a path that begins with this one."""


def attempt(function: Callable[..., Any], *args: Any) -> Any:
    """The function's result, or the error that it raised."""
    try:
        return function(*args)
    except Exception as error:
        return error
