"""Features that look back in time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any, cast

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask._archive import archived
from zsr_dask.data.compass import is_direction, to_bearing, to_degrees, to_vectors
from zsr_dask.data.features import Columns, Feature, Variable, Wind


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
        variables = _listed(self.variables)
        if not variables or not all(isinstance(one, str | Wind) for one in variables):
            raise ValueError(f"Lags takes names of variables or Wind(...), not {self.variables!r}.")
        object.__setattr__(self, "variables", variables)
        for name in "lags", "windows":
            hours = dict.fromkeys(_hours(name, one) for one in _listed(getattr(self, name)))
            object.__setattr__(self, name, tuple(hours))
        if not self.lags and not self.windows:
            object.__setattr__(self, "lags", (1,))
            object.__setattr__(self, "windows", (24,))
        if self.circular is not None:
            object.__setattr__(self, "circular", _listed(self.circular))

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
    def _features(self) -> list[Feature]:
        return [Variable(one) if isinstance(one, str) else one for one in self.variables]

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(name for feature in self._features for name in feature.sources)

    @property
    def directions(self) -> tuple[str, ...]:
        return *self._circular(), *(name for one in self._features for name in one.directions)

    @property
    def names(self) -> tuple[str, ...]:
        endings = [f"lag_{lag:g}" for lag in self.lags] + [f"mean_{w:g}" for w in self.windows]
        return tuple(f"{n}_{end}" for one in self._features for n in one.names for end in endings)

    def derive(self, columns: Columns, time: pd.Index) -> list[np.ndarray]:
        dated = isinstance(time, pd.DatetimeIndex)
        clock, hour = (time.as_unit("s").asi8, 3600) if dated else (time.to_numpy(), 1)
        order = np.argsort(clock)
        ticks, back = clock[order], np.argsort(order)
        step = np.median(np.diff(ticks)) if len(ticks) > 1 else hour
        derived, directions = [], self._circular()
        for variable, feature in zip(self.variables, self._features, strict=True):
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


def _listed(value: object) -> tuple:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple | range | np.ndarray) else (value,)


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
