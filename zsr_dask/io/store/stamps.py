"""Times as whole seconds since 1970: on a local clock or in UTC, packed, and in messages."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from zsr_dask.data.periods import time_step

HOUR, DAY = 3600, 86400
NEVER = np.iinfo(np.int64).min  # NaT


@dataclass(frozen=True)
class Stamps:
    """Stamps as runs of equal steps: a regular axis of any length is four numbers.

    >>> Stamps.pack(np.array([5, 7, 9, 20])).unpack().tolist()
    [5, 7, 9, 20]
    """

    steps: np.ndarray
    repeats: np.ndarray

    @classmethod
    def pack(cls, stamps: np.ndarray) -> "Stamps":
        steps = np.diff(stamps, prepend=0)
        starts = np.flatnonzero(np.diff(steps, prepend=steps[:1] - 1))
        return cls(steps[starts], np.diff(starts, append=len(steps)))

    def unpack(self) -> np.ndarray:
        return np.repeat(self.steps, self.repeats).cumsum()


def to_utc(
    wall: np.ndarray, zone: str, summer: np.ndarray | bool = True, skipped: str = "NaT"
) -> np.ndarray:
    """Stamps on a zone's clock, in UTC.

    `summer` picks the first of the two meanings of autumn's repeated hour. A stamp in the hour that
    spring skips gives `NEVER`, or with `skipped="shift_forward"` the next time that exists.
    """
    index = pd.DatetimeIndex(wall.astype("M8[s]"))
    local = index.tz_localize(zone, ambiguous=np.full(len(wall), summer), nonexistent=skipped)
    return local.tz_convert(None).to_numpy("M8[s]").astype(np.int64)


def to_wall(utc: np.ndarray, zone: str) -> np.ndarray:
    """Stamps in UTC, as a zone's clock shows them."""
    local = pd.DatetimeIndex(utc.astype("M8[s]"), tz="UTC").tz_convert(zone)
    return local.tz_localize(None).to_numpy("M8[s]").astype(np.int64)


def usual_step(stamps: np.ndarray) -> int | None:
    """The commonest interval between different stamps, in seconds. None if there are not two."""
    times = pd.DatetimeIndex(stamps.astype("M8[s]")).unique()
    return int(time_step(times).total_seconds()) if len(times) > 1 else None


def spell(stamp: int, dated: bool = True) -> str:
    """A stamp for a message: seconds since 1970, or a position on a plain index."""
    if not dated:
        return f"time {stamp}"
    return f"{np.datetime64(int(stamp), 's')} UTC".replace("T", " ", 1).replace(":00 UTC", " UTC")
