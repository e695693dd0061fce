"""Features derived from raw variables and from the clock."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import tzinfo
from functools import lru_cache

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask._archive import archived
from zsr_dask._checks import check_timezone
from zsr_dask.data.compass import to_degrees

Columns = Mapping[str, np.ndarray]


class Feature(ABC):
    """Makes feature columns from raw ones. A model keeps these, so it predicts from raw data."""

    # False for a column that a model keeps for its own bookkeeping, and nothing should learn from.
    predictive = True

    @property
    @abstractmethod
    def sources(self) -> tuple[str, ...]:
        """The variables that it reads."""

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """The columns that it makes."""

    @abstractmethod
    def derive(self, columns: Columns, time: pd.Index) -> list[np.ndarray]:
        """Arrays that broadcast to (target, time), from such arrays and the local time."""

    @property
    def label(self) -> str:
        """What a table or a plot calls it."""
        read = f"({', '.join(self.sources)})" if self.sources else ""
        return self.names[0] if len(self.names) == 1 else type(self).__name__ + read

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

    `direction` is where the wind comes from, in degrees clockwise from north or as compass points.
    A calm needs no direction.

    >>> Wind("WSPM", "wd").names
    ('WSPM', 'WSPM_u', 'WSPM_v')
    """

    speed: str
    direction: str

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

    These are in local time: `timezone`, or else the Dataset's `timezone` attribute, or else UTC.
    """

    timezone: str | None = None

    def __post_init__(self) -> None:
        if self.timezone is not None:
            check_timezone(self.timezone)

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
