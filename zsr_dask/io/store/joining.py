"""How new readings meet stored ones in time: days against hours, and hours that start elsewhere."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import xarray as xr

from zsr_dask._checks import listing
from zsr_dask.data.compass import is_direction, to_bearing, to_vectors
from zsr_dask.io.store.chunks import SHARED
from zsr_dask.io.store.snapshot import Snapshot
from zsr_dask.io.store.stamps import DAY, HOUR

# The attribute of a variable that was interpolated from whole hours of UTC to the stations' hours.
INTERPOLATED = "interpolated_in_time"
_SHORTEST_DAY = DAY - HOUR


def is_daily(stamps: np.ndarray) -> bool | None:
    """Whether sorted stamps are whole days apart (True) or closer (False). None if it is unclear.

    >>> is_daily(np.array([0, 3, 6]) * DAY), is_daily(np.array([0, HOUR])), is_daily(np.array([0]))
    (True, False, None)
    """
    gaps = np.diff(stamps)
    if len(gaps) and gaps.min() < _SHORTEST_DAY:
        return False
    # A local day is an hour short or long when the clocks change.
    whole_days = np.isin(gaps % DAY, [0, HOUR, _SHORTEST_DAY]).all()
    return True if len(gaps) > 1 and whole_days else None


def stored_daily(base: Snapshot | None, names: Collection[str]) -> dict[str, bool | None]:
    """`is_daily` for each of these variables that the store has, by its fullest stretch."""
    found = {}
    for name in set(names) & set(base.series) if base and base.dated else ():
        assert base is not None
        counts = base.counts[name]
        row, number = map(int, np.unravel_index(counts.argmax(), counts.shape))
        start = number * base.length
        stop = min(start + base.length, len(base.time))
        values = base.read_span(name, SHARED if base.series[name].shared else row, start, stop)
        found[name] = is_daily(base.time[start:stop][~np.isnan(values)])
    return found


def mixed_steps(name: str, daily: str, finer: str) -> ValueError:
    """The error for a variable that is daily in one place and finer in another."""
    return ValueError(
        f"{name!r} has one value a day in {daily}, and several a day in {finer}. A day's mean "
        "would pass for the reading at one hour. Store the daily values under another name (in "
        "ingest, with variables=), or average the others to days (step='1D'). If they are readings "
        "at that hour, write its time of day in their stamps, or add them with the other hours."
    )


def hour_start(stamps: np.ndarray) -> int | None:
    """For sorted hourly stamps, how many seconds past each hour of UTC they fall. Else None."""
    gaps = np.diff(stamps)
    hourly = len(gaps) > 1 and gaps.min() < _SHORTEST_DAY and not (gaps % HOUR).any()
    return int(stamps[0] % HOUR) if hourly else None


def check_movable(names: Collection[str], start: int, base: Snapshot | None) -> None:
    """Refuse hourly variables that miss a store's hours, unless they can be interpolated to them.

    Weather on whole hours of UTC can. More of a variable that is stored as measured cannot.
    """
    stored = base.series if base else {}
    measured = [name for name in names if name in stored and INTERPOLATED not in stored[name].attrs]
    if start or measured:
        raise ValueError(
            f"The hours of {listing(measured or names)} begin {start / 60:g} minutes past the hour "
            "in UTC, and the other hours do not, so no row would have both. If the other hours are "
            "weather, make a store from the readings first, and append the weather to it. "
            "Otherwise check timezone= and clock=, or ingest every file with step='1h'."
        )


def between_hours(
    before: Any, after: Any, start: int, name: str, attrs: Mapping[Any, Any], nearest: bool = False
) -> Any:
    """The values `start` seconds after the hour, from arrays of those at the hours either side."""
    share = start / HOUR
    if nearest or before.dtype.kind not in "fiu" or "flag_values" in attrs:  # Categories.
        return before if share <= 0.5 else after
    if is_direction(name, attrs):
        return to_bearing((1 - share) * to_vectors(before) + share * to_vectors(after))
    return (1 - share) * before + share * after


def onto_hours(dataset: xr.Dataset, start: int, nearest: bool = False) -> xr.Dataset:
    """A Dataset on whole hours of UTC, interpolated lazily to `start` seconds past each hour.

    A time with no hour on one side of it is left out.
    """
    time = dataset["time"].values
    pairs = np.flatnonzero(np.diff(time) == np.timedelta64(HOUR, "s"))
    if not len(pairs):
        raise ValueError(
            f"The stations' hours begin {start / 60:g} minutes past the hour in UTC, and these "
            "times are over an hour apart. Interpolate them to the stations' times with "
            "dataset.interp(time=open_store(store).time)."
        )
    moved = {}
    for name, array in dataset.data_vars.items():
        if "time" in array.dims:
            sides = (array.variable.isel(time=pairs + ahead) for ahead in (0, 1))
            how: dict[str, Any] = {
                "start": start,
                "name": name,
                "attrs": array.attrs,
                "nearest": nearest,
            }
            kind = between_hours(*np.zeros((2, 1), array.dtype), **how).dtype
            moved[name] = xr.apply_ufunc(
                between_hours, *sides, kwargs=how, dask="parallelized", output_dtypes=[kind]
            )
            moved[name].attrs = array.attrs | {INTERPOLATED: 1}
    stamps = time[pairs] + np.timedelta64(start, "s")
    return dataset.drop_dims("time").assign_coords(time=stamps).assign(moved)
