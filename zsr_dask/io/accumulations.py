"""A reanalysis's totals, such as rain, moved from their stamps to the start of their period.

ERA5 stamps a total with the end of its hour. ERA5-Land's totals run on from 00 UTC, and the one
stamped 00:00 is for the whole day before. A forecast's run on from its start.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from zsr_dask._checks import check_choice
from zsr_dask.data.units import normal_form
from zsr_dask.io.store.schema import DAY, HOUR, usual_step

# ECMWF's names, for files that have lost the attribute GRIB_stepType.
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


def to_period_starts(
    name: Any,
    series: xr.DataArray,
    attrs: Mapping[Any, Any],
    file_attrs: Mapping[Any, Any],
    spacing: float,
    one_run: bool,
    said: str | Mapping[str, str] | None,
) -> xr.DataArray:
    """A (target, time) series with each total for one period, and stamped with its start.

    Parameters
    ----------
    name, attrs, file_attrs : the variable's name, and its own and its grid's attributes
    spacing : the degrees between the grid's points
    one_run : whether the times are the steps of a single forecast
    said : what the user says, as in `sample_grid`'s `accumulated`
    """
    short = str(attrs.get("GRIB_shortName", attrs.get("short_name", name)))
    units = normal_form(str(attrs.get("units", "")))
    listed = short in _NEVER_FALLING | _SIGNED and (units in _TOTAL_UNITS or short == "tp")
    total = attrs.get("GRIB_stepType", "accum" if listed else "") == "accum"
    mean = attrs.get("GRIB_stepType") in ("avg", "max", "min") or short in _OVER_THE_HOUR
    stamps = series["time"].values.astype("M8[s]").astype(np.int64)
    step = usual_step(stamps) or HOUR
    kind = said.get(name) if isinstance(said, Mapping) else said if total else None
    if kind is None and total:
        named = "era5land" in str([*attrs.values(), *file_attrs.values()]).lower().replace("-", "")
        land = named or abs(spacing - 0.1) < 1e-3
        kind = _kind_of_total(name, series, stamps, short not in _SIGNED, land, one_run)
    elif kind is None:
        kind = "hour" if mean and step < DAY and said != "none" else "none"
    check_choice("kind of total", kind, _KINDS)
    if kind == "none":
        return series
    period = min(step, HOUR) if kind == "hour" else step
    if kind in ("day", "forecast"):
        first = (stamps - step) % DAY == 0 if kind == "day" else np.zeros(len(stamps), bool)
        follows = np.diff(stamps, prepend=stamps[0]) == step
        if kind == "day":  # No difference may reach back over the midnight at which totals restart.
            follows &= (stamps - 1) // DAY == (stamps - step - 1) // DAY
        added = series - series.shift(time=1)
        # Packing rounds each total, so that a dry hour can come out a little below zero.
        added = added.clip(min=0) if short in _NEVER_FALLING else added
        added = series.where(xr.DataArray(first, dims="time"), added)
        series = added.isel(time=first | follows).assign_attrs(series.attrs)
    return series.assign_coords(time=series["time"].values - np.timedelta64(period, "s"))


def _kind_of_total(
    name: Any, series: xr.DataArray, stamps: np.ndarray, rising: bool, land: bool, one_run: bool
) -> str:
    """Which of `_KINDS` a total is. ERA5 and ERA5-Land label theirs alike, so the values decide."""
    step = usual_step(stamps) or HOUR
    if step > 27 * DAY:  # Monthly means are stamped with their month.
        return "none"
    values, stamps = series[:_SITES_READ, :_STAMPS_READ].values.astype(float), stamps[:_STAMPS_READ]
    change = np.diff(values) / max(np.nanmax(np.abs(values), initial=0), 1e-30)
    restart = np.diff((stamps - 1) // DAY) > 0
    falls = change < -0.01
    if one_run and not (rising and falls.any()):
        return "forecast"
    if step >= DAY or (one_run and step > HOUR):
        raise ValueError(
            f"{name!r} is a total, and the grid does not say over what. Say so with accumulated=: "
            "'none' for daily totals stamped with their day, 'day' for ERA5-Land's totals since "
            "00 UTC, 'hour' for ERA5's, or 'step' for totals since the time before."
        )
    if rising and falls[:, ~restart].any():
        return "hour"
    # A total that has stood or grown for hours, and drops just as a day begins, is a running one.
    held = (values[:, :-3] > 0) & (values[:, 1:-2] > 0)
    running = rising and (falls[:, 2:] & held & restart[2:]).any()
    return "day" if land or running else "hour"
