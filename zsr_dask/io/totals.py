"""A grid's totals, such as rain: what each is a total over, and when that period began."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from zsr_dask._checks import check_choice
from zsr_dask.data.units import normal_form
from zsr_dask.io.store.schema import DAY, HOUR, usual_step

# ERA5 stamps a total with the end of its hour. ERA5-Land's totals run on from 00 UTC, and the one
# stamped 00:00 is for the whole day before. A forecast's run on from its start.
# These are ECMWF's names, for files that have lost the attribute GRIB_stepType.
_NEVER_FALLING = {"tp", "cp", "lsp", "sf", "csf", "lsf", "ro", "sro", "ssro", "smlt", "ssr", "ssrd"}
_NEVER_FALLING |= {"ssrc", "ssrdc", "strd", "strdc", "fdir", "cdir", "tisr", "tsr", "uvb"}
_NEVER_FALLING |= {"total_precipitation", "surface_solar_radiation_downwards", "snowfall"}
_NEVER_FALLING |= {"surface_thermal_radiation_downwards"}
_SIGNED = {
    "e",
    "es",
    "pev",
    "str",
    "strc",
    "ttr",
    "sshf",
    "slhf",
    "evabs",
    "evaow",
    "evatc",
    "evavt",
}
_TOTAL_UNITS = {"m", "mofwaterequivalent", "jm-2"}
_OVER_THE_HOUR = {"mtpr", "msdwswrf", "msdwlwrf", "avg_tprate", "mx2t", "mn2t", "fg10", "mxtpr"}
_KINDS = ["hour", "step", "day", "forecast", "none"]
_STAMPS_READ, _SITES_READ = 24 * 14, 20
# A total that restarts on this many days, and falls at no other time, surely runs on.
_SURE = 3


def to_period_starts(
    series: Mapping[Any, xr.DataArray],
    grid: xr.Dataset,
    spacing: float,
    one_run: bool,
    accumulated: str | Mapping[str, str] | None,
) -> dict[Any, xr.DataArray]:
    """The series with each total for one period, and stamped with its start.

    Parameters
    ----------
    series : variables of `grid` over (target, time), with its stamps
    spacing : the degrees between the grid's points
    one_run : whether the times are the steps of a single forecast
    accumulated : what the user says, as for `sample_grid`
    """
    if not series:
        return {}
    stamps = next(iter(series.values()))["time"].values.astype("M8[s]").astype(np.int64)
    step = usual_step(stamps) or HOUR
    short = {
        name: str(grid[name].attrs.get("GRIB_shortName", grid[name].attrs.get("short_name", name)))
        for name in series
    }
    totals = [name for name in series if _is_total(short[name], grid[name].attrs)]
    if isinstance(accumulated, Mapping):
        kinds = dict(accumulated)
    else:
        kinds = dict.fromkeys(totals, accumulated) if accumulated else {}
    if unsettled := [name for name in totals if name not in kinds]:
        texts = [text for name in unsettled for text in grid[name].attrs.values()]
        named = "era5land" in str([*texts, *grid.attrs.values()]).lower().replace("-", "")
        land = named or abs(spacing - 0.1) < 1e-3
        evidence = [(series[name], short[name] not in _SIGNED) for name in unsettled]
        kind = _kind_of_totals(unsettled[0], evidence, stamps, land, one_run)
        kinds |= dict.fromkeys(unsettled, kind)
    moved = {}
    for name, values in series.items():
        statistic = grid[name].attrs.get("GRIB_stepType") in ("avg", "max", "min")
        hourly = (statistic or short[name] in _OVER_THE_HOUR) and accumulated != "none"
        check_choice("kind of total", kind := kinds.get(name, "hour" if hourly else "none"), _KINDS)
        if kind in ("day", "forecast"):
            values = _for_each_step(name, values, stamps, kind)
            # Packing rounds each total, so that a dry hour can come out a little below zero.
            values = values.clip(min=0) if short[name] in _NEVER_FALLING else values
        # One hour's total in every few stays beside the other variables, at the hour's end.
        if kind != "none" and (kind != "hour" or step <= HOUR):
            values = values.assign_coords(time=values["time"].values - np.timedelta64(step, "s"))
        moved[name] = values
    return moved


def _is_total(short_name: str, attrs: Mapping[Any, Any]) -> bool:
    units = normal_form(str(attrs.get("units", "")))
    listed = short_name == "tp" or (
        short_name in _NEVER_FALLING | _SIGNED and units in _TOTAL_UNITS
    )
    return bool(attrs.get("GRIB_stepType", "accum" if listed else "") == "accum")


def _for_each_step(name: Any, running: xr.DataArray, stamps: np.ndarray, kind: str) -> xr.DataArray:
    """What each step added to a total that runs on through the "day" or the "forecast"."""
    step = usual_step(stamps) or HOUR
    first = (stamps - step) % DAY == 0 if kind == "day" else np.zeros(len(stamps), bool)
    follows = np.diff(stamps, prepend=stamps[0]) == step
    if kind == "day":  # No difference may reach back over the midnight at which totals restart.
        follows &= (stamps - 1) // DAY == (stamps - step - 1) // DAY
    if len(stamps) > 1 and not (first | follows).any():
        raise ValueError(
            f"{name!r} runs on through each day, and these times give no whole step of it. "
            "Download every hour, or the totals at 00:00, which are those of the day before."
        )
    added = running.where(xr.DataArray(first, dims="time"), running - running.shift(time=1))
    return added.isel(time=first | follows).assign_attrs(running.attrs)


def _kind_of_totals(
    name: Any,
    totals: list[tuple[xr.DataArray, bool]],
    stamps: np.ndarray,
    land: bool,
    one_run: bool,
) -> str:
    """Which of `_KINDS` a file's totals are. Each comes with whether it can only grow.

    ERA5 and ERA5-Land label theirs alike, so the values decide, and one variable's do for all.
    `land` says that the grid looks like ERA5-Land's, and `name` is for the message.
    """
    step = usual_step(stamps) or HOUR
    if step > 27 * DAY:  # Monthly means are stamped with their month.
        return "none"
    sites = slice(None, None, -(-totals[0][0].sizes["target"] // _SITES_READ))

    def read(count: int) -> list[tuple[np.ndarray, bool]]:
        return [(total[sites, :count].values.astype(float), rising) for total, rising in totals]

    if one_run and not any(rising and _falls(v).any() for v, rising in read(_STAMPS_READ)):
        return "forecast"
    if step >= DAY or (one_run and step > HOUR):
        raise ValueError(
            f"{name!r} is a total, and the grid does not say over what. Say so with accumulated=: "
            "'none' for daily totals stamped with their day, 'day' for ERA5-Land's totals since "
            "00 UTC, 'hour' for ERA5's, or 'step' for totals since the time before."
        )
    count = _STAMPS_READ
    # A dry fortnight shows nothing, so read on until something does.
    while True:
        shown = [_evidence(values, stamps[:count], rising) for values, rising in read(count)]
        restarts, hourly = (max(each) for each in zip(*shown, strict=True))
        # One shower that ends at midnight looks like a restart, and noise looks like a fall.
        if restarts >= _SURE or hourly:
            return "day" if restarts >= _SURE else "hour"
        if restarts or count >= len(stamps):
            return "day" if restarts or land else "hour"
        count *= 4


def _falls(values: np.ndarray) -> np.ndarray:
    """Which steps go down by more than packing's rounding."""
    return np.diff(values) < -max(0.01 * np.nanmax(np.abs(values), initial=0), 1e-6)


def _evidence(values: np.ndarray, stamps: np.ndarray, rising: bool) -> tuple[int, bool]:
    """On how many days values over (site, time) restart, and whether they show they do not."""
    restart = np.diff((stamps - 1) // DAY) > 0
    if rising:
        falls = _falls(values)
        if falls[:, ~restart].any():
            return 0, True
        # A total that has stood or grown for hours, and drops just as a day begins, is running.
        held = (values[:, :-3] > 0) & (values[:, 1:-2] > 0)
        return int((falls[:, 2:] & held & restart[2:]).any(axis=0).sum()), False
    # A flux of either sign may fall at any time. Only a running one leaps back to 0 each day.
    at = np.flatnonzero(restart[1:-1] & (stamps[3:] - stamps[:-3] == 3 * HOUR)) + 1
    before, leap, after = (np.nansum(np.abs(np.diff(values)[:, at + lag])) for lag in (-1, 0, 1))
    if leap < np.nansum(np.abs(values[:, at])) / 4:
        return 0, True
    return len(at) if leap > 2 * (before + after) else 0, False
