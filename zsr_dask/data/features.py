"""Features: the columns that are made from raw variables, from their past, and from the clock."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from functools import lru_cache, partial
from numbers import Real
from typing import Any, cast

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask._archive import archived
from zsr_dask._checks import check_timezone, listed
from zsr_dask.data.compass import is_direction, to_bearing, to_degrees, to_vectors

Columns = Mapping[str, np.ndarray]


class Feature(ABC):
    """Makes feature columns from raw ones. A model keeps these, so it predicts from raw data."""

    # Whether its columns are weather as measured, which a model checks against training's range.
    is_measured = True
    # Whether it is made from other targets' outputs.
    uses_readings = False

    @property
    @abstractmethod
    def sources(self) -> tuple[str, ...]:
        """The variables that it reads."""

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """The columns that it makes."""

    @property
    def extra_names(self) -> tuple[str, ...]:
        """Further columns that it makes, which travel with the rows but are no features."""
        return ()

    @abstractmethod
    def derive(self, columns: Columns, time: pd.Index) -> list[np.ndarray]:
        """Its columns and then its extra ones, from the variables and the local time.

        All of these arrays broadcast to (target, time).
        """

    def for_data(self, data: xr.Dataset) -> "Feature":
        """The feature, with whatever it takes from the variables' attributes."""
        return self

    @property
    def label(self) -> str:
        """What a table or a plot calls it."""
        read = f"({', '.join(self.sources)})" if self.sources else ""
        return self.names[0] if len(self.names) == 1 else type(self).__name__ + read

    @property
    def identity(self) -> str:
        """The feature as a checkpoint knows it. Ours write it out, to outlast any renaming."""
        return repr(self)

    @property
    def directions(self) -> tuple[str, ...]:
        """The sources that may hold compass points rather than numbers."""
        return ()

    @property
    def replaces(self) -> tuple["Feature", ...]:
        """The problem's features that a model with this one does without."""
        return ()

    def attach(self, data: xr.Dataset, readings: xr.Dataset | None) -> dict[str, xr.Variable]:
        """Sources that a Dataset lacks, because they draw on other targets' `readings`."""
        return {}


@archived("Variable")
@dataclass(frozen=True)
class Variable(Feature):
    """A variable as it is: what a plain name in `features` stands for."""

    name: str

    @property
    def identity(self) -> str:
        return f"Variable(name={self.name!r})"

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,)

    def derive(self, columns: Columns, time: pd.Index) -> list[np.ndarray]:
        return [columns[self.name]]


@archived("Wind")
@dataclass(frozen=True)
class Wind(Feature):
    """Wind as its speed and the components that blow towards the east (u) and the north (v).

    Parameters
    ----------
    speed : the variable that holds the speed
    direction : the variable that says where the wind comes from, in degrees clockwise from north
        or as compass points. A calm needs no direction.

    Examples
    --------
    >>> Wind("WSPM", "wd").names
    ('WSPM', 'WSPM_u', 'WSPM_v')
    """

    speed: str
    direction: str

    @property
    def identity(self) -> str:
        return f"Wind(speed={self.speed!r}, direction={self.direction!r})"

    @property
    def sources(self) -> tuple[str, ...]:
        return self.speed, self.direction

    @property
    def directions(self) -> tuple[str, ...]:
        return (self.direction,)

    @property
    def names(self) -> tuple[str, ...]:
        return self.speed, f"{self.speed}_u", f"{self.speed}_v"

    def derive(self, columns: Columns, time: pd.Index) -> list[np.ndarray]:
        speed, degrees = np.asarray(columns[self.speed], float), to_degrees(columns[self.direction])
        if (wild := np.abs(degrees) > 360).any():
            raise ValueError(
                f"{self.direction!r} holds {degrees[wild][0]:g}, which is no direction. "
                "If it marks a gap or a variable wind, make it NaN."
            )
        # Single precision is ample for an angle, and its sine is several times faster. Rounding
        # makes sin 180° zero, or standardising could blow its error up into a feature.
        angle = np.where(speed == 0, 0, degrees).astype(np.float32) * np.float32(np.pi / 180)
        return [speed, -speed * np.sin(angle).round(6), -speed * np.cos(angle).round(6)]


@archived("Calendar")
@dataclass(frozen=True)
class Calendar(Feature):
    """The hour of the day and the day of the year, each as a sine and a cosine, and the weekend.

    A model ignores the day of the year unless it trains on about nine months of the year or more.

    Parameters
    ----------
    timezone : the zone of the local time. By default the Dataset's `timezone` attribute, or UTC.

    Examples
    --------
    >>> Calendar("Asia/Taipei").names
    ('hour_sin', 'hour_cos', 'day_sin', 'day_cos', 'weekend')
    """

    timezone: str | None = None
    is_measured = False

    def __post_init__(self) -> None:
        if self.timezone is not None:
            check_timezone(self.timezone)

    @property
    def identity(self) -> str:
        return f"Calendar(timezone={self.timezone!r})"

    @property
    def sources(self) -> tuple[str, ...]:
        return ()

    @property
    def names(self) -> tuple[str, ...]:
        return "hour_sin", "hour_cos", "day_sin", "day_cos", "weekend"

    def derive(self, columns: Columns, time: pd.Index) -> list[np.ndarray]:
        return list(_calendar(time.as_unit("s").asi8.tobytes(), self.timezone or time.tz))


# Every batch of a problem has the same times.
@lru_cache(maxsize=2)
def _calendar(utc_seconds: bytes, zone: str | tzinfo) -> np.ndarray:
    local = pd.DatetimeIndex(np.frombuffer(utc_seconds, "M8[s]"), tz="UTC").tz_convert(zone)
    hour = 2 * np.pi * (local.hour + local.minute / 60) / 24
    day = 2 * np.pi * local.day_of_year / 365.25
    columns = [np.sin(hour), np.cos(hour), np.sin(day), np.cos(day), local.day_of_week >= 5]
    return np.round(columns, 13)


@archived("Lags2")
@dataclass(frozen=True)
class Lags(Feature):
    """Earlier values of some variables, and their rolling means.

    Lengths are hours, or durations such as "2D", and go by the clock: a hole in the time axis is a
    gap. On a plain index they are differences of the index. With neither `lags` nor `windows`, it
    takes the hour before and the mean of 24 hours.

    Parameters
    ----------
    variables : names or `Wind`, one or a list
    lags : how long before each time to take the value
    windows : the spans to average over, ending with each time. A mean needs half of its readings.
    circular : the variables that are directions, whose means go round the circle: 350° and 10°
        give 0°. By default, those that their attributes or their names show to be directions.

    Examples
    --------
    >>> Lags("TEMP", lags=[1, 3], windows=["1D"]).names
    ('TEMP_lag_1', 'TEMP_lag_3', 'TEMP_mean_24')
    """

    variables: Sequence[str | Wind]
    lags: Sequence[float | str] = ()
    windows: Sequence[float | str] = ()
    circular: Sequence[str] | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "variables", _names_or_wind("Lags", self.variables))
        for name in "lags", "windows":
            hours = dict.fromkeys(_hours(name, one) for one in listed(getattr(self, name)))
            object.__setattr__(self, name, tuple(hours))
        if not self.lags and not self.windows:
            object.__setattr__(self, "lags", (1,))
            object.__setattr__(self, "windows", (24,))
        if self.circular is not None:
            object.__setattr__(self, "circular", tuple(listed(self.circular)))

    def for_data(self, data: xr.Dataset) -> "Lags":
        """A copy that remembers which of its variables are directions in this Dataset."""
        return replace(self, circular=self._circular(data))

    def _circular(self, data: xr.Dataset | None = None) -> tuple[str, ...]:
        if self.circular is not None:
            return tuple(self.circular)
        attrs = {} if data is None else {name: v.attrs for name, v in data.variables.items()}
        names = [one for one in self.variables if isinstance(one, str)]
        return tuple(name for name in names if is_direction(name, attrs.get(name)))

    @property
    def identity(self) -> str:
        each = [repr(one) if isinstance(one, str) else one.identity for one in self.variables]
        variables = f"variables=({', '.join(each)}{',' * (len(each) == 1)})"
        circular = f", circular={self.circular!r}" if self.circular else ""
        return f"Lags({variables}, lags={self.lags!r}, windows={self.windows!r}{circular})"

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(name for feature in _features(self.variables) for name in feature.sources)

    @property
    def directions(self) -> tuple[str, ...]:
        return *self._circular(), *(
            name for one in _features(self.variables) for name in one.directions
        )

    @property
    def names(self) -> tuple[str, ...]:
        endings = [f"lag_{lag:g}" for lag in self.lags] + [f"mean_{w:g}" for w in self.windows]
        return tuple(
            f"{n}_{end}" for one in _features(self.variables) for n in one.names for end in endings
        )

    def derive(self, columns: Columns, time: pd.Index) -> list[np.ndarray]:
        dated = isinstance(time, pd.DatetimeIndex)
        clock, hour = (time.as_unit("s").asi8, 3600) if dated else (time.to_numpy(), 1)
        order = np.argsort(clock)
        ticks, back = clock[order], np.argsort(order)
        step = np.median(np.diff(ticks)) if len(ticks) > 1 else hour
        derived: list[np.ndarray] = []
        directions = self._circular()
        for variable, feature in zip(self.variables, _features(self.variables), strict=True):
            circular = variable in directions
            for column in feature.derive(columns, time):
                values = np.broadcast_to(column, (len(column), len(ticks)))[:, order]
                values = to_vectors(to_degrees(values)) if circular else values.astype(float)
                made = [_lagged(values, ticks, float(lag) * hour) for lag in self.lags]
                made += [_mean(values, ticks, float(w) * hour, step) for w in self.windows]
                derived += map(to_bearing, made) if circular else made
        return [column[:, back] for column in derived]


# Files with this name were saved by models that averaged every variable as a plain number.
archived("Lags")(cast(Any, partial(Lags, circular=())))


def _lagged(values: np.ndarray, ticks: np.ndarray, lag: float) -> np.ndarray:
    earlier = np.searchsorted(ticks, ticks - lag)
    return np.where(ticks[earlier] == ticks - lag, values[:, earlier], np.nan)


def _mean(values: np.ndarray, ticks: np.ndarray, window: float, step: float) -> np.ndarray:
    start, present = np.searchsorted(ticks, ticks - window, side="right"), ~np.isnan(values)

    def sums(terms: np.ndarray) -> np.ndarray:
        running = np.pad(terms.cumsum(axis=1), [(0, 0), (1, 0)])
        return running[:, 1:] - running[:, start]

    count = sums(present)
    enough = (count > 0) & (2 * count * step >= window)
    return np.where(enough, sums(np.where(present, values, 0)) / np.maximum(count, 1), np.nan)


def _hours(name: str, length: object) -> float:
    try:
        # Pandas would take a bare number for nanoseconds.
        bare = isinstance(length, Real) or str(length).isdigit()
        hours = float(str(length)) if bare else pd.Timedelta(length) / pd.Timedelta(hours=1)
    except ValueError:
        hours = np.nan
    if not 0 < hours < np.inf:
        raise ValueError(f"{name} must be hours above 0, or durations like '2D', not {length!r}.")
    return int(hours) if hours % 1 == 0 else hours


@archived("RunningMeans")
@dataclass(frozen=True)
class RunningMeans(Feature):
    """Means of the recent weather, in which a value's weight halves with each half-life of age.

    Unlike `Lags`, they cost no rows at the start of a record or after a gap. `AutoDSIL` adds them
    by itself.

    Parameters
    ----------
    variables : names or `Wind`, one or a list
    half_lives : hours, or durations such as "2D". On a plain index they are differences of it.
    step : the hours that one value stands for; by default the data's usual time step

    Examples
    --------
    >>> RunningMeans("rain", half_lives=[3, "2D"]).names
    ('rain_running_3', 'rain_running_48')
    """

    variables: Sequence[str | Wind]
    half_lives: Sequence[float | str] = (3, 12, 48)
    step: float | None = field(default=None, repr=False, compare=False)
    is_measured = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "variables", _names_or_wind("RunningMeans", self.variables))
        hours = dict.fromkeys(_hours("half_lives", one) for one in listed(self.half_lives))
        if not hours:
            raise ValueError("RunningMeans needs a half-life, such as half_lives=[12].")
        object.__setattr__(self, "half_lives", tuple(hours))

    @property
    def identity(self) -> str:
        each = [repr(one) if isinstance(one, str) else one.identity for one in self.variables]
        return f"RunningMeans([{', '.join(each)}], {self.half_lives!r}, step={self.step!r})"

    def for_data(self, data: xr.Dataset) -> "RunningMeans":
        for name in self.variables:
            if isinstance(name, str) and name in data and is_direction(name, data[name].attrs):
                raise ValueError(f"{name!r} is a direction. Give RunningMeans its Wind instead.")
        gaps = np.diff(np.sort(hours_of(data.get_index("time"))))
        return replace(self, step=self.step or (float(np.median(gaps)) if len(gaps) else 1.0))

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(name for feature in _features(self.variables) for name in feature.sources)

    @property
    def directions(self) -> tuple[str, ...]:
        return tuple(name for feature in _features(self.variables) for name in feature.directions)

    @property
    def names(self) -> tuple[str, ...]:
        columns = (name for feature in _features(self.variables) for name in feature.names)
        return tuple(f"{name}_running_{half:g}" for name in columns for half in self.half_lives)

    @property
    def extra_names(self) -> tuple[str, ...]:
        """One column: the share of the means' weight that falls on hours with weather."""
        return (f"{self.names[0]}_history",)

    @property
    def label(self) -> str:
        return "RunningMeans"

    def derive(self, columns: Columns, time: pd.Index) -> list[np.ndarray]:
        clock = hours_of(time)
        order: Any = slice(None) if time.is_monotonic_increasing else np.argsort(clock)
        back: Any = order if isinstance(order, slice) else np.argsort(order)
        scales, means, history = np.array(self.half_lives) / np.log(2), [], []
        # Columns with the same gaps, such as the wind's, share their weights.
        by_gaps: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}
        for feature in _features(self.variables):
            for column in feature.derive(columns, time):
                values = np.broadcast_to(column, (len(column), len(clock)))[:, order].astype(float)
                gaps = np.isnan(values)
                values[gaps] = 0
                present = ~gaps if gaps.any() else ~gaps[:1]
                if (key := present.tobytes()) not in by_gaps:
                    weights = np.array([decayed_sums(present, clock[order], one) for one in scales])
                    share = np.tensordot(-np.expm1(-(self.step or 1) / scales), weights, 1)
                    weights[weights <= 1e-30] = np.nan
                    by_gaps[key] = weights, share / len(scales)
                weights, share = by_gaps[key]
                history.append(share)
                for scale, weight in zip(scales, weights, strict=True):
                    total = decayed_sums(values, clock[order], scale)
                    means.append(np.divide(total, weight, out=total))
        return [
            column[:, back] for column in (*means, sum(history, np.zeros((1, 1))) / len(history))
        ]


def decayed_sums(values: np.ndarray, clock: np.ndarray, scale: float) -> np.ndarray:
    """At each of some rising times, the sum of the values so far, each decayed by exp(−age/scale).

    >>> decayed_sums(np.array([4.0, 1.0]), np.array([0.0, 1.0]), 1 / np.log(2))
    array([4., 3.])
    """
    sums, start = np.empty(values.shape), 0
    while start < len(clock):
        # A stretch at a time, since the growing weights would overflow.
        stop = int(np.searchsorted(clock, clock[start] + 300 * scale, side="right"))
        growth, part = np.exp((clock[start:stop] - clock[start]) / scale), sums[..., start:stop]
        np.multiply(values[..., start:stop], growth, out=part)
        if start:
            part[..., 0] += sums[..., start - 1] * np.exp((clock[start - 1] - clock[start]) / scale)
        np.cumsum(part, axis=-1, out=part)
        part /= growth
        start = stop
    return sums


def hours_of(time: pd.Index) -> np.ndarray:
    """Dates as hours since 1970, or a plain index as it is."""
    return (
        time.as_unit("s").asi8 / 3600
        if isinstance(time, pd.DatetimeIndex)
        else time.to_numpy(float)
    )


def _names_or_wind(feature: str, variables: Any) -> tuple[str | Wind, ...]:
    if not (given := tuple(listed(variables))) or not all(isinstance(v, str | Wind) for v in given):
        raise ValueError(f"{feature} takes names of variables or Wind(...), not {variables!r}.")
    return given


def _features(variables: Sequence[str | Wind]) -> list[Feature]:
    return [Variable(one) if isinstance(one, str) else one for one in variables]
