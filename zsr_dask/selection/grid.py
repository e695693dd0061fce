"""A grid of parameters: its candidates, the choice among them, and its edges."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid

from zsr_dask.errors import unknown_name
from zsr_dask.models.estimator import Estimator
from zsr_dask.models.learner import attempt
from zsr_dask.models.wrapper import as_estimator, parameter_names

GridSpec = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None

# Scores closer than this share of the best are a tie. The solvers are no more exact.
_TIE = 1e-7


class Grid:
    """`errors` holds, by position, why a point cannot be used. The other points carry on."""

    def __init__(self, model: Any, spec: GridSpec) -> None:
        model = as_estimator(model)
        parts = [spec or {}] if spec is None or isinstance(spec, Mapping) else spec or [{}]
        known = parameter_names(model)
        self._parts = [{name: _values(name, part[name], known) for name in part} for part in parts]
        self.points: list[dict[str, Any]] = list(ParameterGrid(self._parts))
        self.models: list[Estimator] = [
            clone(model).set_params(**{known[n]: clone(v, safe=False) for n, v in point.items()})
            for point in self.points
        ]
        self.errors: dict[int, Exception] = {}
        for position, candidate in enumerate(self.models):
            if error := attempt(candidate._check_params):
                self.fail(position, error)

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
