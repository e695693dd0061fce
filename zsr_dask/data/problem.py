"""A Dataset together with the roles of its variables."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from zsr_dask._checks import check_timezone
from zsr_dask.cluster.runner import Runner
from zsr_dask.data.features import Feature, Variable
from zsr_dask.data.globe import positions
from zsr_dask.data.inputs import DIMS, Inputs, as_grid
from zsr_dask.data.learned import LearnedFeature, LearnedSide, in_fold
from zsr_dask.data.network import NetworkReadings
from zsr_dask.data.side import read_side, side_table
from zsr_dask.data.units import check_units


class Problem:
    """What to predict, and from what. Making one reads the side information and no rows.

    Parameters
    ----------
    data : xarray.Dataset
        Over `target` and `time`, lazy or in memory.
    y : str, list of names, or None
        The output. Several each keep their own gaps, and get their own model and scores. None
        gives a problem to predict on.
    features : list of names, `Wind`, `Calendar`, `Lags`, `NetworkReadings` and `DICA`
        What varies by hour. A row with a missing output or feature is left out and counted.
    side : list of names, `MeanEmbedder` and `BAHSIC`
        What describes a target. Text is one-hot encoded, ignoring letter case.
    new_sites : xarray.Dataset or None
        The features of the sites to be predicted, at which a final model's `KMM` weights aim.
    """

    def __init__(
        self,
        data: xr.Dataset,
        y: str | Sequence[str] | None = None,
        features: Sequence[str | Feature | BaseEstimator] = (),
        side: Sequence[str | LearnedSide | BaseEstimator] = (),
        *,
        new_sites: xr.Dataset | None = None,
    ) -> None:
        self.data = as_grid(data)
        self._several = isinstance(y, list | tuple)
        self._outputs: tuple[str, ...] = _listed("y", () if y is None else y, str)
        if self._several and not self._outputs:
            raise ValueError("y must name at least one output.")
        listed = _listed("features", features, str, Feature)
        derived = tuple(Variable(f) if isinstance(f, str) else f for f in listed)
        described = _listed("side", side, str, LearnedSide)
        names = tuple(one for one in described if isinstance(one, str))
        learned = tuple(one for one in described if not isinstance(one, str))
        sources = [name for feature in derived for name in feature.sources]
        for output in set(self._outputs) & set(sources):
            raise ValueError(
                f"The output {output!r} cannot be a feature too: a site without a monitor lacks it."
            )
        _check_distinct(derived)
        if len(set(map(type, learned))) < len(learned):
            raise ValueError(f"side takes one of each kind, not {list(learned)}. Leave one out.")
        if timezone := self.data.attrs.get("timezone"):
            check_timezone(timezone)
        units = {
            name: str(variable.attrs["units"])
            for name in [*self._outputs, *sources, *names]
            if (variable := self.data.variables.get(name)) is not None
            if "units" in variable.attrs
        }
        first = next(iter(self._outputs), None)
        self._inputs = Inputs(first, derived, names, units, timezone, learned)
        self._inputs.check(self.data)
        for output in self._outputs[1:]:
            replace(self._inputs, y=output).check(self.data)
        self._side = read_side(self.data, names)
        for one in self._learned:
            one.check(self)
            read_side(self.data, one.site_sources)
            if isinstance(one, NetworkReadings):
                positions(self.data, one.coordinates, one.geographic)
        # The times that count, if not all. The others stay in the data, for features to look back.
        self._times: np.ndarray | None = None
        self._new_sites = None if new_sites is None else self._at(new_sites)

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

    @property
    def uses_network_readings(self) -> bool:
        """Whether other targets' outputs of the same hour are features: an easier setting."""
        return any(isinstance(feature, NetworkReadings) for feature in self._inputs.features)

    @property
    def _learned(self) -> list[LearnedFeature | LearnedSide]:
        """What has yet to be fitted inside each fold."""
        parts = *self._inputs.features, *self._inputs.learned_side
        return [one for one in parts if isinstance(one, LearnedFeature | LearnedSide)]

    def _changed(self, **inputs: Any) -> "Problem":
        problem = copy(self)
        problem._inputs = replace(self._inputs, **inputs)
        return problem

    def _for(self, output: str) -> "Problem":
        """The problem of one of the outputs."""
        problem = self._changed(y=output)
        problem._outputs, problem._several = (output,), False
        return problem

    def _with(self, features: Sequence[Feature]) -> "Problem":
        """The problem with these features too."""
        if not (new := [one for one in features if one not in self._inputs.features]):
            return self
        y = self._outputs if self._several else self._inputs.y
        inputs = self._inputs
        side: list[Any] = [*inputs.side, *inputs.learned_side]
        sites = None if self._new_sites is None else self._new_sites.data
        return Problem(self.data, y, [*inputs.features, *new], side, new_sites=sites)

    def _at(self, sites: xr.Dataset) -> "Problem":
        """The plain features at other sites, with no output."""
        inputs, sites = self._plain()._inputs, as_grid(sites)
        sites = sites.assign_attrs(timezone=sites.attrs.get("timezone") or inputs.timezone)
        try:
            other = Problem(sites, None, inputs.features)
        except ValueError as error:
            raise ValueError(f"At the new sites: {error}") from None
        for name, units in other._inputs.units.items():
            check_units(name, inputs.units.get(name), units, "the problem")
        return other

    def _plain(self) -> "Problem":
        """The problem without what is fitted inside folds."""
        kept = tuple(f for f in self._inputs.features if not isinstance(f, LearnedFeature))
        return self._changed(features=kept, learned_side=()) if self._learned else self

    def _predictive(self) -> "Problem":
        """The problem without the columns that a model added for its own bookkeeping."""
        return self._changed(features=tuple(f for f in self._inputs.features if f.predictive))

    def _within(self, targets: np.ndarray, times: np.ndarray) -> "Problem":
        """One block of the problem."""
        problem = copy(self)
        problem.data, problem._times = self.data.isel(target=targets), times
        problem._side = {name: values[targets] for name, values in self._side.items()}
        return problem

    def _learn(self, targets: np.ndarray, times: np.ndarray, runner: Runner) -> "Problem":
        """The whole problem, with what is learned fitted to this training block."""
        training = self._plain()._predictive()._within(targets, times)

        def fitted(parts: Sequence[Any]) -> tuple[Any, ...]:
            learned = LearnedFeature | LearnedSide
            return tuple(p.learn(training, runner) if isinstance(p, learned) else p for p in parts)

        features, side = fitted(self._inputs.features), fitted(self._inputs.learned_side)
        replaced = [one for feature in features for one in feature.replaces]
        features = tuple(feature for feature in features if feature not in replaced)
        return self._as(replace(self._inputs, features=features, learned_side=side), runner)

    def _as(self, inputs: Inputs, runner: Runner) -> "Problem":
        """The problem as a model with these fitted inputs sees it."""
        problem = self._for(str(inputs.y))
        problem._inputs, problem.data = inputs, inputs.attach(self.data)
        problem._side = side_table(self.data, inputs, runner)
        return problem

    def __repr__(self) -> str:
        y = list(self._outputs) if self._several else self._inputs.y
        side = [*self._inputs.side, *self._inputs.learned_side]
        return (
            f"<Problem: {y!r} at {len(self.targets):,} targets × {len(self.time):,} "
            f"times, from {self.feature_names} and side information {side}>"
        )


def _listed(argument: str, given: Any, *kinds: type) -> tuple[Any, ...]:
    """One item or several, without repeats."""
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    items = list(map(in_fold, items))
    for item in items:
        if not isinstance(item, kinds):
            also = ", Wind(...), Calendar() and the like" if Feature in kinds else ""
            also += ", MeanEmbedder() and BAHSIC()" if LearnedSide in kinds else ""
            raise TypeError(f"{argument} takes names of variables{also}, not {item!r}.")
    return tuple(item for place, item in enumerate(items) if item not in items[:place])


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
