"""A Dataset together with the roles of its variables."""

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from zsr_dask.data.features import Feature, Variable, check_timezone
from zsr_dask.data.inputs import DIMS, Inputs, as_grid
from zsr_dask.data.side import read_side


class Problem:
    """What to predict, and from what. Making one reads the side information and no rows.

    Parameters
    ----------
    data : xarray.Dataset
        Over `target` and `time`, lazy or in memory.
    y : str or None
        The output. None gives a problem to predict on.
    features : list of names, `Wind` and `Calendar`
        What varies by hour. A row with a missing output or feature is left out and counted.
    side : list of names
        What describes a target. Text is one-hot encoded, ignoring letter case.
    """

    def __init__(
        self,
        data: xr.Dataset,
        y: str | None = None,
        features: Sequence[str | Feature] = (),
        side: Sequence[str] = (),
    ) -> None:
        self.data = as_grid(data)
        if not (y is None or isinstance(y, str)):
            raise TypeError(f"y must be the name of one variable, not {y!r}.")
        listed = [features] if isinstance(features, str | Feature) else list(features)
        for feature in listed:
            if not isinstance(feature, str | Feature):
                raise TypeError(f"A feature is a name, Wind(...) or Calendar(), not {feature!r}.")
        derived = tuple(Variable(f) if isinstance(f, str) else f for f in listed)
        side = tuple(dict.fromkeys([side] if isinstance(side, str) else side))
        sources = [name for feature in derived for name in feature.sources]
        if y in sources:
            raise ValueError(
                f"The output {y!r} cannot be a feature too: a site without a monitor lacks it."
            )
        _check_distinct(derived)
        if timezone := self.data.attrs.get("timezone"):
            check_timezone(timezone)
        units = {
            name: str(variable.attrs["units"])
            for name in [y, *sources, *side]
            if name and (variable := self.data.variables.get(name)) is not None
            if "units" in variable.attrs
        }
        self._inputs = Inputs(y, derived, side, units, timezone)
        self._inputs.check(self.data)
        self._side = read_side(self.data, side)

    @classmethod
    def from_arrays(cls, X: ArrayLike, S: ArrayLike, Y: ArrayLike | None = None) -> "Problem":
        """A problem from NumPy or dask arrays, with variables x0, x1, …, s0, s1, … and y.

        `X` is (n, a_x) if all targets share their instances, or (m, n, a_x). `S` is (m, a_s) and
        `Y` is (m, n).

        >>> Problem.from_arrays([[0], [2]], [[0], [2]], [[1, 3], [3, 9]])
        <Problem: 'y' at 2 targets × 2 times, from ['x0'] and side information ['s0']>
        """
        x, s = _numbers(X), _numbers(S)
        if x.ndim not in (2, 3) or s.ndim != 2 or (x.ndim == 3 and len(x) != len(s)):
            raise ValueError(
                f"X must be (n, a_x) or (m, n, a_x) and S (m, a_s), not {x.shape} and {s.shape}."
            )
        shape = (len(s), x.shape[-2])
        features, side = column_names("x", x.shape[-1]), column_names("s", s.shape[1])
        variables = {name: (DIMS[3 - x.ndim :], x[..., i]) for i, name in enumerate(features)}
        variables |= {name: (DIMS[:1], s[:, i]) for i, name in enumerate(side)}
        if Y is not None:
            y = _numbers(Y)
            if y.shape != shape:
                raise ValueError(f"Y must be (targets, instances) = {shape}, not {y.shape}.")
            variables["y"] = (DIMS, y)
        labels = np.array([str(number) for number in range(len(s))], object)
        data = xr.Dataset(variables, {"target": labels, "time": np.arange(shape[1])})
        return cls(data, None if Y is None else "y", features, side)

    @property
    def targets(self) -> pd.Index:
        """The targets' labels."""
        return self.data.get_index("target")

    @property
    def time(self) -> pd.Index:
        """The times, in UTC, or a plain index."""
        return self.data.get_index("time")

    @property
    def feature_names(self) -> list[str]:
        """The feature columns, derived ones included."""
        return self._inputs.feature_names

    def __repr__(self) -> str:
        return (
            f"<Problem: {self._inputs.y!r} at {len(self.targets):,} targets × {len(self.time):,} "
            f"times, from {self.feature_names} and side information {list(self._inputs.side)}>"
        )


def _check_distinct(features: Sequence[Feature]) -> None:
    """Two features may share a column's name only if it is a variable that both read."""
    makers: dict[str, Feature] = {}
    for feature in features:
        for name in feature.names:
            first = makers.setdefault(name, feature)
            if first != feature and not (name in first.sources and name in feature.sources):
                raise ValueError(
                    f"{first} and {feature} both make a column {name!r}. Leave one out, or rename "
                    "the variable."
                )


def column_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{number}" for number in range(count)]


def _numbers(values: Any) -> Any:
    return values if isinstance(values, da.Array) else np.asarray(values, float)
