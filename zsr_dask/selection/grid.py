"""A grid of parameters: its candidates, the choice among them, and its edges."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid

from zsr_dask._checks import unknown_name
from zsr_dask.models.estimator import Estimator
from zsr_dask.models.learner import Route, attempt
from zsr_dask.models.subset import Subset
from zsr_dask.models.wrapper import as_estimator, parameter_names

GridSpec = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None

# Scores closer than this share of the best are a tie. The solvers are no more exact.
_TIE = 1e-7


class SelfTuning(Estimator):
    """A model that brings a grid of its own, which may grow as scores come in."""

    @abstractmethod
    def _grid(self, train: Subset) -> "Grid":
        """The candidates for one training set. The model itself is never trained."""

    def _expects_passes(self) -> bool:
        return True

    def _complexity(self) -> tuple[float, ...]:
        return ()

    def _route(self, train: Subset, room: int) -> Route:
        return self._grid(train).final(0)._route(train, room)

    def _solve(self, *_: Any) -> Any:
        raise TypeError(f"{type(self).__name__} trains through its grid.")


class Grid:
    """`errors` holds, by position, why a point cannot be used. The other points carry on."""

    def __init__(self, model: Any, spec: GridSpec) -> None:
        model = as_estimator(model)
        parts = [spec or {}] if spec is None or isinstance(spec, Mapping) else spec or [{}]
        known = parameter_names(model)
        self._parts = [{name: _values(name, part[name], known) for name in part} for part in parts]
        self._model, self._known = model, known
        self.points: list[dict[str, Any]] = []
        self.models: list[Estimator] = []
        self.errors: dict[int, Exception] = {}
        self.add(ParameterGrid(self._parts))
        if isinstance(model, SelfTuning) and self.points != [{}]:
            raise ValueError(f"{type(model).__name__} chooses its own parameters: give it no grid.")

    def add(self, points: Iterable[dict[str, Any]]) -> None:
        first = len(self.points)
        for point in points:
            values = {self._known[n]: clone(v, safe=False) for n, v in point.items()}
            self.points.append(point)
            self.models.append(clone(self._model).set_params(**values))
        for position in range(first, len(self.points)):
            if error := attempt(self.models[position]._check_params):
                self.fail(position, error)

    @property
    def needs_tuning(self) -> bool:
        return len(self.points) > 1 or isinstance(self._model, SelfTuning)

    @property
    def default_folds(self) -> int:
        """A wide search is easily misled by a few stations, so it keeps more in each fit."""
        return 4 if isinstance(self._model, SelfTuning) else 3

    def inside(self, train: Subset) -> "Grid":
        """The grid to tune on inside a training set."""
        return self._model._grid(train) if isinstance(self._model, SelfTuning) else self

    def grow(self, best: int) -> None:
        """Add points, if there are more to try around the best so far."""

    def final(self, position: int) -> Estimator:
        """The estimator to train on the whole training set, once this point is chosen."""
        return self.models[position]

    def adopt(self, position: int, model: Estimator) -> Estimator:
        """What the user gets for the trained `final` estimator."""
        return model

    @property
    def usable(self) -> list[int]:
        return [position for position in range(len(self.points)) if position not in self.errors]

    def fail(self, position: int, error: Exception) -> None:
        """Rule a point out, or raise if it was the last."""
        self.errors.setdefault(position, error)
        if not self.usable:
            raise next(iter(self.errors.values()))

    def best(self, mse: np.ndarray, baseline: float) -> int:
        """The point with the lowest error, and among ties the simplest. NaN marks a failure."""
        tied = np.flatnonzero(mse <= np.nanmin(mse) * (1 + _TIE) + 1e-14 * baseline)
        return int(min(tied, key=lambda position: self.models[position]._complexity()))

    def settle(self, best: int, mse: Mapping[int, np.ndarray]) -> int:
        """The point to refit, given the best and each scored point's error in each fold."""
        return best

    def edges(self, position: int) -> list[str]:
        """The parameters for which a better value may lie beyond the grid."""
        edges = []
        for name, value in self.points[position].items():
            values = [v for part in self._parts for v in part.get(name, ()) if _is_number(v)]
            # Nothing lies below 0.
            if len(set(values)) > 1 and value in (min(values), max(values)) and value != 0:
                edges.append(name)
        return edges


def _values(name: str, values: Any, known: Mapping[str, Any]) -> list[Any]:
    if name not in known:
        raise unknown_name("parameter", name, known)
    listed = (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )
    if not listed:
        raise ValueError(f"The grid has no values for {name!r}.")
    return [value.item() if isinstance(value, np.generic) else value for value in listed]


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def describe(point: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in point.items()) or "the model"
