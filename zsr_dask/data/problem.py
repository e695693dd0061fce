"""A problem: a Dataset with the roles of its variables."""

import os
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias, cast

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

import zsr_dask
from zsr_dask._archive import archived
from zsr_dask._checks import check_timezone, listed, listing
from zsr_dask.cluster.checkpoint import Text
from zsr_dask.cluster.executor import Executor
from zsr_dask.data.features import Calendar, Columns, Feature, Variable
from zsr_dask.data.learned import LearnedFeature, LearnedSide, SideMap, in_fold
from zsr_dask.data.omitting import without_faults
from zsr_dask.data.periods import resolution
from zsr_dask.data.quantities import quantity_kind
from zsr_dask.data.sites import (
    DIMS,
    SideTable,
    Sites,
    find_places,
    find_variable,
    from_table,
    locate,
    positions,
    read_side,
    usual_coordinates,
)
from zsr_dask.data.units import check_units


def with_targets(data: xr.Dataset) -> xr.Dataset:
    """Give back the dimension that selecting a single target takes away."""
    single = "target" in data.coords and data["target"].ndim == 0
    return data.expand_dims("target") if single else data


def as_grid(data: xr.Dataset) -> xr.Dataset:
    """The Dataset with labelled dimensions `target` and `time`, the latter in naive UTC."""
    if not isinstance(data, xr.Dataset):
        raise TypeError(
            f"Expected an xarray.Dataset, not {type(data).__name__}. Open a store with "
            "open_store, or use Problem.from_arrays."
        )
    data = with_targets(data)
    for dim in DIMS:
        if dim not in data.dims:
            raise ValueError(
                f"The data needs dimensions 'target' and 'time', but has {listing(data.dims)}. "
                "Rename them, as in data.rename(station='target'); pick one hour as time=[stamp]."
            )
        index = data.get_index(dim)
        if len(index) == 0:
            raise ValueError(f"The data is empty: its {dim!r} dimension has length 0.")
        if index.hasnans:
            raise ValueError(f"The data has a missing {dim!r} label.")
        if not index.is_unique:
            raise ValueError(f"The data repeats the {dim} {listing(index[index.duplicated()], 3)}.")
        if getattr(index, "tz", None) is not None:
            data = data.assign_attrs({"timezone": str(index.tz)} | data.attrs)
            data = data.assign_coords({dim: index.tz_convert(None)})
        elif dim not in data.coords:
            data = data.assign_coords({dim: np.arange(len(index))})
    if data["time"].dtype.kind not in "Miuf":
        raise ValueError("'time' must hold dates or numbers. Convert it with pandas.to_datetime.")
    return data


def without_time(data: xr.Dataset, outputs: Sequence[str] = ()) -> xr.Dataset:
    """What a Dataset has over `target` alone, on an axis of one step that stands for no time."""
    data = with_targets(data)
    data = data.isel(time=0, drop=True) if is_timeless(data) else data
    data = data.drop_dims("time", errors="ignore").drop_vars("time", errors="ignore")
    data = data.assign_coords(time=("time", [0], {"timeless": 1}))
    return data.assign({y: find_variable(data, y).set_dims(DIMS) for y in outputs})


def is_timeless(data: xr.Dataset) -> bool:
    """Whether a Dataset came from `without_time`."""
    return "time" in data.dims and "timeless" in data["time"].attrs


def over_grid(variable: xr.Variable) -> xr.Variable:
    """The variable over (target, time), with length 1 along a dimension that it lacks."""
    if set(variable.dims) == set(DIMS):
        return variable if variable.dims == DIMS else variable.transpose(*DIMS)
    return variable.set_dims(DIMS)


@archived("Inputs")
@dataclass(frozen=True)
class Inputs:
    """The names, units and time zone of a problem, with none of its values.

    `resolution` is what a time stands for, as `periods.resolution` says, if that is known.
    `timeless` marks a problem with one value for each site. `shifting` names the outputs that are
    no amounts, as a temperature is not. `layers` has `describe_sites`' record of each descriptor
    that came from a GIS layer.
    """

    y: str | None
    features: tuple[Feature, ...]
    side: tuple[str, ...]
    units: dict[str, str]
    timezone: str | None
    learned_side: tuple[LearnedSide | SideMap, ...] = ()
    resolution: str | None = None
    timeless: bool = False
    shifting: tuple[str, ...] = ()
    layers: dict[str, str] = field(default_factory=dict)

    @property
    def feature_names(self) -> list[str]:
        """The feature columns. One that two features make counts once."""
        return list(dict.fromkeys(name for feature in self.features for name in feature.names))

    @property
    def extra_names(self) -> list[str]:
        """The columns that travel with the rows, but are no features."""
        return [name for feature in self.features for name in feature.extra_names]

    @property
    def network(self) -> Any:
        """The feature that is made from other targets' readings, if there is one."""
        return next((feature for feature in self.features if feature.uses_readings), None)

    def identity(self, *more: str) -> Text:
        """The inputs as a checkpoint knows them. This text is part of its format, so it stays."""
        features = [*(feature.identity for feature in self.features), *more]
        return Text(
            f"Inputs(y={self.y!r}, features=({', '.join(features)}{',' * (len(features) == 1)}), "
            f"side={self.side!r}, units={self.units!r}, timezone={self.timezone!r})"
        )

    def marks(self, wanted: Callable[[Feature], bool]) -> np.ndarray:
        """Which feature columns are made by a feature for which `wanted` is true."""
        names = {name for feature in self.features if wanted(feature) for name in feature.names}
        return np.array([name in names for name in self.feature_names], bool)

    def side_table(self, data: xr.Dataset, executor: Executor) -> SideTable:
        """The side information that a fitted model has: what it reads, and what it derives."""
        maps = cast(Sequence[SideMap], self.learned_side)
        dropped = {name for fitted in maps for name in fitted.dropped}
        table = read_side(data, [name for name in self.side if name not in dropped])
        for fitted in maps:
            table |= fitted.describe(data, executor)
        return table

    def positions(self, data: xr.Dataset) -> np.ndarray:
        """Each target's position if the network's readings are used, and else no columns."""
        if self.network is None:
            return np.empty((data.sizes["target"], 0))
        return positions(data, self.network.coordinates, self.network.geographic)

    def coordinates(self, data: xr.Dataset) -> tuple[Sequence[str], bool]:
        """The variables that say where the targets are, if any do, and whether they are degrees."""
        if self.network is None:
            return usual_coordinates(data)
        return self.network.coordinates, self.network.geographic

    def sites(self, data: xr.Dataset, side: np.ndarray) -> Sites:
        """A Dataset's targets as a predictor sees them, given their encoded side information."""
        labels = data.get_index("target").astype(str).to_numpy(str)
        borrowed = any("borrowed" in data[name].attrs for name in self.sources if name in data)
        where = self.positions(data), locate(data, *self.coordinates(data))
        return Sites(labels, side, *where, np.full(len(labels), borrowed))

    @property
    def sources(self) -> list[str]:
        """The variables that the features read."""
        return list(dict.fromkeys(name for feature in self.features for name in feature.sources))

    @property
    def local_zone(self) -> str | None:
        """The data's zone, or else the one that a feature was given."""
        zones = [getattr(own, "timezone", None) for own in (self, *self.features)]
        return next(filter(None, zones), None)

    def attach(self, data: xr.Dataset, readings: xr.Dataset | None = None) -> xr.Dataset:
        """The Dataset with every source that the features make from other targets' readings."""
        made = {k: v for one in self.features for k, v in one.attach(data, readings).items()}
        return data.assign(made) if made else data

    def check(self, data: xr.Dataset) -> None:
        """Refuse a Dataset that the output or features cannot be read from."""
        directions = {name for feature in self.features for name in feature.directions}
        for name in [*filter(None, [self.y]), *self.sources]:
            variable = find_variable(data, name)
            if not set(variable.dims) <= set(DIMS):
                raise ValueError(f"{name!r} is over {variable.dims}. Reduce it to (target, time).")
            if variable.dtype.kind not in "biuf" and name not in directions:
                raise ValueError(
                    f"{name!r} does not hold numbers. Convert it; or list it under side if it "
                    "describes a target; or use Wind if it is a compass point."
                )
        if self.y is not None and data.variables[self.y].ndim != 2:
            raise ValueError(f"The output {self.y!r} must vary over both target and time.")
        if data["time"].dtype.kind != "M" and any(isinstance(f, Calendar) for f in self.features):
            raise ValueError("Calendar needs dates, but 'time' is a plain index.")

    def derive(self, columns: Columns, time: np.ndarray) -> list[np.ndarray]:
        """The feature columns and then the extra ones, each broadcastable to (target, time)."""
        index = pd.Index(time)
        if isinstance(index, pd.DatetimeIndex):
            index = index.tz_localize("UTC").tz_convert(self.timezone or "UTC")
        derived: dict[str, np.ndarray] = {}
        for feature in self.features:
            names = feature.names + feature.extra_names
            derived.update(zip(names, feature.derive(columns, index), strict=True))
        return [derived[name] for name in self.feature_names + self.extra_names]


class Problem:
    """What to predict, and from what. Making one reads the side information and no rows.

    Parameters
    ----------
    data : xarray.Dataset, pandas.DataFrame, or a GIS layer or a path that `read_sites` takes
        Over `target` and `time`, lazy or in memory. With one value for each site, it is a Dataset
        with no time, or a table whose sites are named by its index or by a column `site`.
    y : str, list of names, or None
        The output. Several each keep their own gaps, and get their own model and scores. None
        gives a problem to predict on.
    features : list of names, `Wind`, `Calendar`, `Lags`, `RunningMeans`, `NetworkReadings`, `DICA`
        What varies by hour. A row with a missing output or feature is left out and counted.
    side : list of names, `MeanEmbedder` and `BAHSIC`
        What describes a target. Text is one-hot encoded, ignoring letter case.
    new_sites : xarray.Dataset or None
        The features of the sites to be predicted, for a model with `weights=KMM()`.
    without : pandas.DataFrame or None
        The table of `check_stations`, or some of its rows. The periods that it names are left out.

    Examples
    --------
    >>> from zsr_dask import synthetic_network
    >>> Problem(synthetic_network(3, days=2), "NO2", ["rain"], ["traffic"])
    <Problem: 'NO2' at 3 targets × 48 times, from ['rain'] and side information ['traffic']>
    """

    def __init__(
        self,
        data: xr.Dataset | pd.DataFrame | str | os.PathLike[str],
        y: str | Sequence[str] | None = None,
        features: Sequence[Any] = (),
        side: Sequence[Any] = (),
        *,
        new_sites: xr.Dataset | None = None,
        without: pd.DataFrame | None = None,
    ) -> None:
        self._several = isinstance(y, list | tuple)
        self._outputs: tuple[str, ...] = _listed("y", y, str)
        if self._several and not self._outputs:
            raise ValueError("y must name at least one output.")
        given = _listed("features", features, str, Feature)
        data = as_dataset(data) if isinstance(data, pd.DataFrame | str | os.PathLike) else data
        if timeless := _has_one_value(data, self._outputs):
            for feature in (one for one in given if not isinstance(one, str)):
                raise ValueError(
                    f"The data has one value for each site, and {feature} needs times. Leave it "
                    "out. For the sites' positions to count, list 'lon' and 'lat' under side."
                )
            data, side, given = without_time(data, self._outputs), [*given, *listed(side)], ()
        self.data = as_grid(data)
        if without is not None:
            self.data = without_faults(self.data, without, self._outputs)
        derived = tuple(Variable(f) if isinstance(f, str) else f.for_data(self.data) for f in given)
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
        shifting = tuple(
            y
            for y in self._outputs
            if quantity_kind(y, find_variable(self.data, y).attrs) != "amount"
        )
        stamps = resolution(self.time, timezone)
        attrs = {name: find_variable(self.data, name).attrs for name in names}
        layers = {name: str(attrs[name]["layer"]) for name in names if "layer" in attrs[name]}
        self._inputs = Inputs(
            first, derived, names, units, timezone, learned, stamps, timeless, shifting, layers
        )
        self._inputs.check(self.data)
        for output in self._outputs[1:]:
            replace(self._inputs, y=output).check(self.data)
        self._side = read_side(self.data, names)
        for one in self._learned:
            one.check(self)
            read_side(self.data, one.site_sources)
        self._inputs.positions(self.data)
        # The times that count, if not all. The others stay in the data, for features to look back.
        self._times: np.ndarray | None = None
        self._new_sites = None if new_sites is None else at_sites(self, new_sites)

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
        return self._inputs.network is not None

    @property
    def _learned(self) -> list[LearnedFeature | LearnedSide]:
        """What has yet to be fitted inside each fold."""
        parts = *self._inputs.features, *self._inputs.learned_side
        return [one for one in parts if isinstance(one, LearnedFeature | LearnedSide)]

    @cached_property
    def _places(self) -> np.ndarray:
        """A number for each target, which instruments at one place share."""
        return find_places(self.data, self._side, *self._inputs.coordinates(self.data))

    @property
    def _plain(self) -> "Problem":
        """The problem without what is fitted inside folds."""
        kept = tuple(f for f in self._inputs.features if not isinstance(f, LearnedFeature))
        return self._with_inputs(features=kept, learned_side=()) if self._learned else self

    def _with_inputs(self, **changes: Any) -> "Problem":
        """A copy in which some fields of its `Inputs` are replaced."""
        problem = copy(self)
        problem._inputs = replace(self._inputs, **changes)
        return problem

    def _part(
        self,
        output: str | None = None,
        targets: np.ndarray | None = None,
        times: np.ndarray | None = None,
    ) -> "Problem":
        """A copy narrowed to one output, or to some targets and times by their positions."""
        problem = self._with_inputs(y=output or self._inputs.y)
        if output is not None:
            problem._outputs, problem._several = (output,), False
        if targets is not None:
            problem.data, problem._times = self.data.isel(target=targets), times
            problem._side = {name: values[targets] for name, values in self._side.items()}
            problem._places = self._places[targets]
        return problem

    def __repr__(self) -> str:
        y = list(self._outputs) if self._several else self._inputs.y
        side = [*self._inputs.side, *self._inputs.learned_side]
        if self._inputs.timeless:
            return f"<Problem: {y!r} at {len(self.targets):,} sites, from side information {side}>"
        return (
            f"<Problem: {y!r} at {len(self.targets):,} targets × {len(self.time):,} "
            f"times, from {self.feature_names} and side information {side}>"
        )


# Sites, as a model's methods take them.
SiteInput: TypeAlias = xr.Dataset | Problem | pd.DataFrame | str | os.PathLike


def as_dataset(sites: Any) -> xr.Dataset:
    """The Dataset of a `SiteInput`."""
    if not isinstance(sites, SiteInput):
        raise TypeError(
            f"Expected a Dataset, a Problem, a table or a path, not a {type(sites).__name__}."
        )
    if isinstance(sites, str | os.PathLike) or hasattr(sites, "to_crs"):
        # By its public name, which is loaded on first use: the readers of files build on this one.
        return zsr_dask.read_sites(sites, need_positions=False)
    if isinstance(sites, pd.DataFrame):
        return from_table(sites)
    return with_targets(sites.data if isinstance(sites, Problem) else sites)


def _has_one_value(data: Any, outputs: Sequence[str]) -> bool:
    """Whether a Dataset is over sites, with outputs that have no time."""
    if not isinstance(data, xr.Dataset) or "target" not in data.dims:
        return False
    if outputs and outputs[0] in data.variables and not is_timeless(data):
        return data.variables[outputs[0]].dims == ("target",)
    return is_timeless(data) or set(data.dims) == {"target"}


def with_features(problem: Problem, features: Sequence[Feature]) -> Problem:
    """The problem with these features too."""
    inputs = problem._inputs
    if not (new := [one for one in features if one not in inputs.features]):
        return problem
    y = problem._outputs if problem._several else inputs.y
    sites = None if problem._new_sites is None else problem._new_sites.data
    side = [*inputs.side, *inputs.learned_side]
    return Problem(problem.data, y, [*inputs.features, *new], side, new_sites=sites)


def at_sites(problem: Problem, sites: xr.Dataset) -> Problem:
    """The problem's plain features at other sites, with no output."""
    inputs, sites = problem._plain._inputs, as_grid(sites)
    zone = inputs.timezone and (sites.attrs.get("timezone") or inputs.timezone)
    try:
        other = Problem(sites.assign_attrs(timezone=zone), None, inputs.features)
    except ValueError as error:
        raise ValueError(f"At the new sites: {error}") from None
    for name, units in other._inputs.units.items():
        check_units(name, inputs.units.get(name), units, "the problem")
    return other


def learn_inputs(
    problem: Problem, targets: np.ndarray, times: np.ndarray, executor: Executor
) -> Inputs:
    """The problem's inputs, with those that are learned fitted to these targets and times."""
    training = problem._plain._part(targets=targets, times=times)

    def fitted(parts: Sequence[Any]) -> tuple[Any, ...]:
        learned = LearnedFeature | LearnedSide
        return tuple(p.learn(training, executor) if isinstance(p, learned) else p for p in parts)

    features, side = fitted(problem._inputs.features), fitted(problem._inputs.learned_side)
    replaced = [one for feature in features for one in feature.replaces]
    features = tuple(feature for feature in features if feature not in replaced)
    return replace(problem._inputs, features=features, learned_side=side)


def as_seen_by(
    inputs: Inputs, problem: Problem, executor: Executor, targets: np.ndarray | None = None
) -> Problem:
    """The problem, or some of its targets, as a model with these fitted inputs sees it."""
    seen = problem._part(str(inputs.y), targets)
    seen._side, seen._places = inputs.side_table(seen.data, executor), seen._places
    seen._inputs, seen.data = inputs, inputs.attach(seen.data, problem.data)
    return seen


def _listed(argument: str, given: Any, *kinds: type) -> tuple[Any, ...]:
    """One item or several, without repeats."""
    items = list(map(in_fold, listed(given)))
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
    def everything(cls, problem: Problem) -> "Fold":
        """The fold that trains on a whole problem."""
        return cls.training(np.arange(len(problem.targets)), np.arange(len(problem.time)))

    @classmethod
    def training(cls, targets: np.ndarray, times: np.ndarray) -> "Fold":
        """The fold of a final model, which has nothing to test on."""
        return cls(targets, times, targets[:0], times[:0])
