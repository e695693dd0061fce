"""CF time-series NetCDF, in any of its array and ragged forms, as a tidy table."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import xarray as xr

from zsr_dask._checks import unknown_name
from zsr_dask.io.ingest.delimited import Opener
from zsr_dask.io.ingest.sheet import BLOCK_CELLS, Block, Sheet, fold


def read_netcdf(
    label: str, opener: Opener, time_name: str, target_name: str | None
) -> Iterator[Sheet]:
    with opener() as raw:
        try:
            dataset = xr.open_dataset(raw, cache=False, decode_timedelta=False)
        except ValueError as error:
            raise ValueError(f"Cannot read {label} as NetCDF: {str(error)[:200]}") from None
        with dataset:
            yield _sheet(label, dataset, time_name, target_name)


def _find(label: str, dataset: xr.Dataset, name: str, role: str, marked: list[Any]) -> Any:
    """The variable that CF marks for a role, or else the one that the user named."""
    named = [key for key in dataset.variables if fold(key) == fold(name)]
    found = [key for key in named if key not in dataset.dims] + marked + named
    if not found:
        error = unknown_name("variable", name, dataset.variables)
        raise ValueError(f"{label}: {error} Say which holds the {role} with {role}=.")
    return found[0]


def _sheet(label: str, dataset: xr.Dataset, time_name: str, target_name: str | None) -> Sheet:
    variables = dataset.variables
    dates = [key for key, variable in variables.items() if variable.dtype.kind == "M"]
    dates.sort(key=lambda key: (fold(key) != fold(time_name), variables[key].ndim))
    keys = {time_name: _find(label, dataset, time_name, "time", dates)}
    if (time := variables[keys[time_name]]).dtype.kind != "M":
        raise ValueError(f"{label}: its times need CF units and the standard calendar.")
    station_dims: Any = ()
    if target_name:
        ids = [key for key, v in variables.items() if v.attrs.get("cf_role") == "timeseries_id"]
        ids += [key for key in variables if key == "target"]
        keys[target_name] = key = _find(label, dataset, target_name, "target", ids)
        station_dims = variables[key].dims
    owner, bookkeeping = _ragged(dataset)
    dims = list(dict.fromkeys([*(() if owner else station_dims), *time.dims]))
    dataset = dataset.squeeze(
        [d for d, n in dataset.sizes.items() if n == 1 and d not in (*dims, *station_dims)]
    )
    taken = {*keys.values(), *bookkeeping, *dates, *dataset.dims}
    for key, variable in dataset.variables.items():
        fits = set(variable.dims) <= {*dims, *station_dims}
        if fits and key not in taken and "grid_mapping_name" not in variable.attrs:
            keys[str(key)] = key
    chosen = [dataset.variables[key] for key in keys.values()]
    if not dims or not any(set(time.dims) <= set(v.dims) for v in chosen[1:]):
        raise ValueError(f"{label} holds no station time series. For a grid, use sample_grid.")

    def blocks() -> Iterator[Block]:
        per_step = int(np.prod([dataset.sizes[dim] for dim in dims[1:]]))
        size = max(1, BLOCK_CELLS // max(1, per_step * len(chosen)))
        for start in range(0, dataset.sizes[dims[0]], size):
            stop = min(start + size, dataset.sizes[dims[0]])
            sizes = {dim: dataset.sizes[dim] for dim in dims} | {dims[0]: stop - start}
            picked = {dims[0]: slice(start, stop)}
            owners = {dim: index.isel(picked) for dim, index in owner.items()}
            parts = [v.isel(picked, missing_dims="ignore").compute() for v in chosen]
            parts = [part.isel(owners, missing_dims="ignore").set_dims(sizes) for part in parts]
            columns = [_arrow(part.transpose(*dims).values.ravel()) for part in parts]
            yield Block(columns, np.arange(start * per_step, stop * per_step))

    first = 1 + bool(target_name)
    rest = list(enumerate(chosen))[first:]
    units = {at: str(variable.attrs["units"]) for at, variable in rest if "units" in variable.attrs}
    side = [at for at, variable in rest if set(variable.dims) <= set(station_dims)]
    return Sheet(label, list(keys), blocks, line_word="record", units=units, side=side)


def _ragged(dataset: xr.Dataset) -> tuple[dict[Any, xr.Variable], list[Any]]:
    """For a ragged file: the station of each sample, and the variable that says so."""
    for key, variable in dataset.variables.items():
        if samples := variable.attrs.get("sample_dimension"):
            index = np.repeat(np.arange(variable.size), variable.values.astype(int))
            return {variable.dims[0]: xr.Variable(samples, index)}, [key]
        if stations := variable.attrs.get("instance_dimension"):
            return {stations: xr.Variable(variable.dims, variable.values.astype(int))}, [key]
    return {}, []


def _arrow(values: np.ndarray) -> pa.Array:
    array = pa.array(values, from_pandas=True)
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    if values.dtype.kind == "M":  # CF times are UTC, whatever the stations' zone.
        return array.cast(pa.timestamp(array.type.unit, "UTC"))
    return array if values.dtype.kind in "biuf" else array.cast(pa.string())
