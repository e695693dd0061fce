"""Observed and predicted values side by side, reduced where they are."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from distributed import Client

from zsr_dask._checks import listing
from zsr_dask.cluster.executor import open_executor
from zsr_dask.cluster.passes import Consumer, submit_batches
from zsr_dask.data.problem import as_grid
from zsr_dask.data.sites import DIMS
from zsr_dask.data.units import check_units


def pair(observed: xr.DataArray, predicted: xr.DataArray) -> xr.Dataset:
    """The two over the targets and times that they share, matched by label."""
    parts = [_on_grid("observed", observed), _on_grid("predicted", predicted)]
    expected, found = (str(array.attrs.get("units", "")) for array in (observed, predicted))
    check_units("predicted", expected, found, "observed")
    if len({part["time"].dtype.kind == "M" for part in parts}) > 1:
        raise ValueError("One of observed and predicted has dates, and the other a plain index.")
    pairs = xr.merge(parts, join="inner", combine_attrs="drop_conflicts")
    for dim in DIMS:
        if pairs.sizes[dim] == 0:
            ours, theirs = (listing(part.get_index(dim)[:2]) for part in parts)
            raise ValueError(
                f"observed and predicted share no {dim}: one begins {ours}, the other {theirs}. "
                "Give them the same labels."
            )
    return pairs


def _on_grid(name: str, array: xr.DataArray) -> xr.Dataset:
    if not isinstance(array, xr.DataArray):
        raise TypeError(f"{name} must be an xarray.DataArray, not a {type(array).__name__}.")
    if not set(array.dims) <= set(DIMS):
        raise ValueError(
            f"{name} is over {array.dims}. Rename or reduce its dimensions to 'target' and 'time'."
        )
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} does not hold numbers.")
    whole = array.expand_dims([dim for dim in DIMS if dim not in array.dims]).transpose(*DIMS)
    zone = {key: value for key, value in array.attrs.items() if key == "timezone"}
    return as_grid(whole.reset_coords(drop=True).to_dataset(name=name).assign_attrs(zone))


def scan(pairs: xr.Dataset, reduce: Consumer, client: Client | None) -> list[Any]:
    """What `reduce` makes of each batch of whole targets, in order.

    It gets floats, with NaN in every variable wherever one of them is missing.
    """
    variables = {str(name): array.variable for name, array in pairs.data_vars.items()}
    with open_executor(client) as executor:
        executor, tasks = submit_batches(executor, variables, partial(_complete, reduce))
        return executor.gather(tasks)


def _complete(reduce: Consumer, start: int, columns: Mapping[str, np.ndarray]) -> Any:
    for name in "observed", "predicted":
        if np.isinf(columns[name]).any():
            raise ValueError(f"Some {name} values are infinite. Make them NaN to leave them out.")
    missing = np.logical_or.reduce([np.isnan(values) for values in columns.values()])
    blank = np.where(missing, np.nan, 0.0)
    return reduce(start, {name: values + blank for name, values in columns.items()})
