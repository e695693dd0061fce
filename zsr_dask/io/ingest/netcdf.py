"""NetCDF and the CF conventions: which time a value is for, and station series as tables."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from zsr_dask._checks import unknown_name
from zsr_dask.data.compass import IS_DIRECTION
from zsr_dask.io.ingest.sheet import BLOCK_CELLS, Block, Opener, Sheet, fold


def read_netcdf(
    label: str, opener: Opener, time_name: str | None, target_name: str | None
) -> Iterator[Sheet]:
    """The tables in a file of station series, in any of CF's array and ragged forms."""
    with opener() as raw:
        try:
            dataset = xr.open_dataset(raw, cache=False, decode_timedelta=False)
        except ValueError as error:
            raise ValueError(f"Cannot read {label} as NetCDF: {str(error)[:200]}") from None
        with dataset:
            dataset = with_valid_time(dataset)
            time = _time(label, dataset, time_name)
            starts = starts_by_bounds(dataset, time)
            # With time bounds, a mean is for its period, and a value at a point for its stamp.
            points = [key for key, array in dataset.data_vars.items() if is_instant(array.attrs)]
            others = [key for key in dataset.data_vars if key not in points]
            others = [key for key in others if dataset[key].dtype.kind in "fiu"]
            others = [key for key in others if set(dataset[time].dims) <= set(dataset[key].dims)]
            if starts is None or points:
                instants = dataset if starts is None else dataset.drop_vars(others)
                sheet = _sheet(label, instants, time, None, time_name or "time", target_name)
                sheet.stamps_are_starts = starts is not None
                yield sheet
            if starts is not None and others:
                means = dataset.drop_vars(points)
                yield _sheet(label, means, time, starts, time_name or "time", target_name)


def with_valid_time(dataset: xr.Dataset) -> xr.Dataset:
    """Add `valid_time` to a forecast that gives only its start and how far ahead it looks."""

    def playing(role: str, *names: str) -> list[xr.Variable]:
        return [
            variable
            for key, variable in dataset.variables.items()
            if role in (key, variable.attrs.get("standard_name")) or key in names
        ]

    made = playing("forecast_reference_time", "time", "reftime", "init_time")
    made = [variable for variable in made if variable.dtype.kind == "M"]
    leads = playing("forecast_period", "step", "lead_time", "leadtime", "prediction_timedelta")
    reference = playing("forecast_reference_time")
    if "valid_time" in dataset.variables or len(made) != 1 or not leads:
        return dataset
    if made[0].attrs.get("standard_name") == "time":
        return dataset
    lead = leads[0].to_base_variable()
    if lead.dtype.kind != "m":
        units = str(lead.attrs.get("units"))
        if units not in ("seconds", "minutes", "hours", "days"):
            return dataset
        lead = lead.copy(
            data=pd.to_timedelta(lead.values.ravel(), units).values.reshape(lead.shape)
        )
    if not reference and not lead.dims:  # Then "time" may be the time that it is for already.
        return dataset
    return dataset.assign_coords(valid_time=made[0].to_base_variable() + lead)


def times_in(dataset: xr.Dataset) -> list[Any]:
    """The variables of dates, likeliest first to be the time that the values are for."""
    bounds = {_bounds_of(variable) for variable in dataset.variables.values()}

    def rank(key: Any) -> tuple[bool, ...]:
        variable = dataset.variables[key]
        role = variable.attrs.get("standard_name")
        made = "forecast_reference_time" in (key, role)
        return not variable.dims, made, key != "valid_time", role != "time", fold(key) != "time"

    dates = [key for key, variable in dataset.variables.items() if variable.dtype.kind == "M"]
    dates = [key for key in dates if key not in bounds]
    return sorted(dates, key=lambda key: (*rank(key), dataset.variables[key].ndim))


def _bounds_of(time: xr.Variable) -> Any:
    return time.attrs.get("bounds") or time.encoding.get("bounds")


def starts_by_bounds(dataset: xr.Dataset, time: Any) -> xr.Variable | None:
    """When the period of each stamp in the variable `time` began, if the file has time bounds."""
    stamps = dataset.variables[time]
    bounds = dataset.variables.get(_bounds_of(stamps))
    if bounds is None or bounds.dtype.kind != "M":
        return None
    ends = [dim for dim in bounds.dims if dim not in stamps.dims]
    return bounds.compute().min(ends).transpose(*stamps.dims)


def is_instant(attrs: Mapping[Any, Any]) -> bool:
    """Whether a variable says that its values are at their stamps, and not over a period."""
    point = re.search(r"\b(valid_)?time: *point", str(attrs.get("cell_methods", "")))
    return bool(point) or attrs.get("GRIB_stepType") == "instant"


def valid_range(variable: xr.Variable) -> tuple[float, float] | None:
    """The lowest and highest values that a variable's attributes allow, once it is unpacked."""
    attrs, encoding = variable.attrs, variable.encoding
    ends = attrs.get("valid_range", [attrs.get("valid_min"), attrs.get("valid_max")])
    if np.size(ends) != 2 or variable.dtype.kind not in "fiu":
        return None
    scale, offset = float(encoding.get("scale_factor", 1)), float(encoding.get("add_offset", 0))
    found = []
    for end, outwards in zip(ends, (-1, 1), strict=True):
        if end is None or np.asarray(end).dtype.kind not in "fiu":
            found.append(outwards * np.inf)
        elif np.asarray(end).dtype.kind != "f" and (scale, offset) != (1, 0):
            # CF gives the range of packed values packed. Some files give it unpacked, as floats.
            found.append((float(end) + outwards / 2) * scale + offset)
        else:  # A value at the very end may have been rounded to single precision.
            found.append(float(end) + outwards * abs(float(end)) * 1.2e-7)
    return None if np.isinf(found).all() else (min(found), max(found))


def _time(label: str, dataset: xr.Dataset, name: str | None) -> Any:
    dates = times_in(dataset)
    key = _find(label, dataset, name or "time", "time", dates) if name or not dates else dates[0]
    named = [other for other in dates if name and fold(other) == fold(name)]
    if dataset.variables[key := (named or [key])[0]].dtype.kind != "M":
        raise ValueError(f"{label}: its times need CF units and the standard calendar.")
    return key


def _find(label: str, dataset: xr.Dataset, name: str, role: str, marked: list[Any]) -> Any:
    """The variable that CF marks for a role, or else the one that the user named."""
    named = [key for key in dataset.variables if fold(key) == fold(name)]
    found = [key for key in named if key not in dataset.dims] + marked + named
    if not found:
        error = unknown_name("variable", name, dataset.variables)
        raise ValueError(f"{label}: {error} Say which holds the {role} with {role}=.")
    return found[0]


def _sheet(
    label: str,
    dataset: xr.Dataset,
    time_key: Any,
    starts: xr.Variable | None,
    time_name: str,
    target_name: str | None,
) -> Sheet:
    variables, keys = dataset.variables, {time_name: time_key}
    dates = [key for key, variable in variables.items() if variable.dtype.kind in "Mm"]
    dates += [k for k, v in variables.items() if v.attrs.get("standard_name") == "forecast_period"]
    time = variables[time_key] if starts is None else starts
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
    chosen = [time, *(dataset.variables[key] for key in list(keys.values())[1:])]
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
    attrs = {
        at: {key: str(one.attrs[key]) for key in ("standard_name", "long_name") if key in one.attrs}
        | {key: one.attrs[key] for key in (IS_DIRECTION, "GRIB_stepType") if key in one.attrs}
        | {"valid_range": valid_range(one)}
        for at, one in rest
    }
    described = {
        "units": units,
        "side": side,
        "attrs": attrs,
        "stamps_are_starts": starts is not None,
    }
    return Sheet(label, list(keys), blocks, line_word="record", **cast(Any, described))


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
