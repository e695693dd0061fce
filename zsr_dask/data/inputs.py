"""What a model reads from a Dataset, and how it turns that into feature columns."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask._archive import archived
from zsr_dask._checks import listing, unknown_name
from zsr_dask.data.features import Calendar, Columns, Feature
from zsr_dask.data.learned import LearnedSide, SideMap

DIMS = ("target", "time")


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


def find_variable(data: xr.Dataset, name: str) -> xr.Variable:
    if name not in data.variables:
        raise unknown_name(
            "variable", name, [known for known in data.variables if known not in DIMS]
        )
    return data.variables[name]


def over_grid(variable: xr.Variable) -> xr.Variable:
    """The variable over (target, time), with length 1 along a dimension that it lacks."""
    if set(variable.dims) == set(DIMS):
        return variable if variable.dims == DIMS else variable.transpose(*DIMS)
    return variable.set_dims(DIMS)


@archived("Inputs")
@dataclass(frozen=True)
class Inputs:
    """The names, units and time zone of a problem, with none of its values."""

    y: str | None
    features: tuple[Feature, ...]
    side: tuple[str, ...]
    units: dict[str, str]
    timezone: str | None
    # Out of the repr, which names checkpoints: `fingerprint` covers it.
    learned_side: tuple[LearnedSide | SideMap, ...] = field(default=(), repr=False)

    @property
    def feature_names(self) -> list[str]:
        """The feature columns. One that two features make counts once."""
        return list(dict.fromkeys(name for feature in self.features for name in feature.names))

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
        """The feature columns, each broadcastable to (target, time)."""
        index = pd.Index(time)
        if isinstance(index, pd.DatetimeIndex):
            index = index.tz_localize("UTC").tz_convert(self.timezone or "UTC")
        derived: dict[str, np.ndarray] = {}
        for feature in self.features:
            derived.update(zip(feature.names, feature.derive(columns, index), strict=True))
        return list(derived.values())


def refuse_infinities(columns: Columns, targets: Sequence[object], time: np.ndarray) -> None:
    """Name the first infinite reading, if there is one."""
    for name, values in columns.items():
        if values.dtype.kind == "f" and np.isinf(values).any():
            target, step = np.argwhere(np.isinf(values))[0]
            raise ValueError(
                f"{name!r} is infinite at target {str(targets[target])!r}, time {time[step]}. "
                "Correct it, or make it NaN to leave the row out."
            )
