"""Putting the results for several outputs together."""

from functools import reduce
from operator import and_

import xarray as xr


def together(outputs: dict[str, xr.DataArray]) -> xr.Dataset:
    """One Dataset of several outputs, in which a flag is true only if it is for all of them."""
    arrays, names = list(outputs.values()), ["applicable", "in_range"]
    shared = [name for name in names if all(name in array.coords for array in arrays)]
    flags = {name: reduce(and_, (array[name].variable for array in arrays)) for name in shared}
    zone = {k: v for array in arrays for k, v in array.attrs.items() if k == "timezone"}
    bare = {y: own.drop_vars(names, errors="ignore") for y, own in outputs.items()}
    return xr.Dataset(bare, flags, zone)


def intervals_together(outputs: dict[str, xr.Dataset]) -> xr.Dataset:
    """One Dataset of `NO2`, `NO2_lower`, `NO2_upper` and so on."""
    parts: dict[str, xr.DataArray] = {}
    for y, own in outputs.items():
        parts |= {y: own["prediction"], f"{y}_lower": own.lower, f"{y}_upper": own.upper}
        if "probability" in own:
            parts |= named_by_limit(y, own["probability"])
    shared = {key: own.attrs[key] for key in ("level", "period") if key in own.attrs}
    return together(parts).assign_attrs(shared)


def named_by_limit(y: str, values: xr.DataArray) -> dict[str, xr.DataArray]:
    """An array for each `threshold`, with a name such as NO2_above_40."""
    limits = values["threshold"].values.tolist()
    return {f"{y}_above_{limit:.15g}": values.sel(threshold=limit, drop=True) for limit in limits}
