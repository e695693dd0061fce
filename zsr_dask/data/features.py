"""Features derived from raw variables and from the clock."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from zsr_dask.archive import archived
from zsr_dask.data.compass import to_degrees

Columns = Mapping[str, np.ndarray]


class Feature(ABC):
    """Makes feature columns from raw ones. A model keeps these, so it predicts from raw data."""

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
    def names(self) -> tuple[str, ...]:
        return self.speed, f"{self.speed}_u", f"{self.speed}_v"

    def derive(self, columns: Columns, time: pd.Index) -> list[np.ndarray]:
        speed, degrees = columns[self.speed], to_degrees(columns[self.direction])
        if (wild := np.abs(degrees) > 360).any():
            raise ValueError(
                f"{self.direction!r} holds {degrees[wild][0]:g}, which is no direction. "
                "If it marks a gap or a variable wind, make it NaN."
            )
        # Single precision is ample for an angle, and its sine is several times faster.
        angle = np.where(speed == 0, 0, degrees).astype(np.float32) * np.float32(np.pi / 180)
        return [speed, -speed * np.sin(angle), -speed * np.cos(angle)]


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
        local = (time.tz_convert(self.timezone) if self.timezone else time).tz_localize(None)
        days, seconds = np.divmod(local.as_unit("s").asi8, 86400)
        # Both cycles take few distinct values, so each is worked out once.
        (hour_codes, hours), (day_codes, dates) = pd.factorize(seconds), pd.factorize(days)
        dates = pd.DatetimeIndex(dates.astype("M8[D]"))
        hour, day = 2 * np.pi * hours / 86400, 2 * np.pi * dates.day_of_year.to_numpy() / 365.25
        by_day = [np.sin(day), np.cos(day), (dates.day_of_week >= 5).astype(float)]
        return [np.sin(hour)[hour_codes], np.cos(hour)[hour_codes], *(v[day_codes] for v in by_day)]


def check_timezone(name: str) -> None:
    try:
        pd.Timestamp(0, tz=name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone. Give one like 'Europe/Madrid'.") from None
