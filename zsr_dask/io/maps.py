"""Predictions in the formats that a GIS opens: GeoTIFF, NetCDF, GeoJSON and Parquet.

Each writer takes a Dataset over (target, time) or over target alone, with times in UTC.
"""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import h5netcdf
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import xarray as xr
from distributed import Client

from zsr_dask._checks import listing
from zsr_dask._files import filesystem, remove_files, replacing
from zsr_dask.data.sites import positions, usual_coordinates
from zsr_dask.io.rasters import MAX_BANDS, Cells, maps_library, write_raster

# The values of one variable that are computed together, and the rows of a table made together.
_COMPUTED, _ROWS = 2**23, 2**20
MAX_FEATURES = 10**6
# What a GIS keeps beside a file, and would show in place of the new one's contents: pyramids,
# statistics, masks, and SQLite's journals.
_SIDECARS = [".ovr", ".aux.xml", ".aux", ".ovr.aux.xml", ".msk", ".msk.ovr"]
_SIDECARS += ["-wal", "-shm", "-journal"]
_DEGREES = {
    "lon": {"standard_name": "longitude", "units": "degrees_east"},
    "lat": {"standard_name": "latitude", "units": "degrees_north"},
}


def in_parts(data: xr.Dataset, rows: int, client: Client | None) -> Iterator[xr.Dataset]:
    """The Dataset in memory, as many targets at a time as make a table of about so many rows."""
    steps = max(data.sizes.get("time", 1), 1)
    size = max(1, rows // steps)
    # Each computation repeats the work that all sites share, such as reading the weather.
    computed = size * max(1, _COMPUTED // (size * steps))
    for start in range(0, data.sizes["target"], computed):
        loaded = data.isel(target=slice(start, start + computed))
        loaded = loaded.compute(scheduler=client or "sync")
        for first in range(0, loaded.sizes["target"], size):
            yield loaded.isel(target=slice(first, first + size))


def column_names(data: xr.Dataset) -> list[Any]:
    """The columns of a table of predictions: the labels, the values, then other coordinates."""
    labels = [name for name in ("target", "time", "date") if name in {*data.dims, *data.variables}]
    others = [name for name, coordinate in data.coords.items() if coordinate.dims]
    return list(dict.fromkeys([*labels, *data.data_vars, *others]))


def check_sites(data: xr.Dataset, ending: str, bands: int = 1) -> None:
    """Refuse sites that a file with this ending cannot hold, before any value is computed."""
    if ending in (".tif", ".tiff"):
        maps_library("rasterio")
        Cells.find(*_degrees(data))
        if bands > MAX_BANDS:
            raise ValueError(
                f"A GeoTIFF holds at most {MAX_BANDS:,} bands, and these values need {bands:,}. "
                "Write means over a period, fewer times, or a .nc file."
            )
    elif ending == ".geojson":
        _degrees(data)
        if (count := data.sizes["target"] * data.sizes.get("time", 1)) > MAX_FEATURES:
            raise ValueError(
                f"GeoJSON would have {count:,} points, one for each site and time, and the limit "
                f"is {MAX_FEATURES:,}. Write means over a period, fewer times, or a .parquet file."
            )


def _degrees(data: xr.Dataset) -> tuple[np.ndarray, np.ndarray]:
    names, geographic = usual_coordinates(data)
    if not geographic:
        raise ValueError(
            "A map needs each site's `lon` and `lat`, in degrees. Predictions have them if the "
            "sites did. Add them with assign_coords(lon=sites.lon, lat=sites.lat)."
        )
    positions(data, names)  # Refuses one that is missing.
    return data[names[0]].values.astype(float), data[names[1]].values.astype(float)


@contextmanager
def _local_draft(location: str) -> Iterator[Path]:
    """A path for a library that must seek in its file. The file then replaces `location`."""
    with TemporaryDirectory() as folder:
        yield (draft := Path(folder, "draft"))
        with draft.open("rb") as written, replacing(location) as file:
            shutil.copyfileobj(written, file, 2**22)
            files, path = filesystem(location)
            remove_files(files, filter(files.isfile, (path + ending for ending in _SIDECARS)))


def _described(attrs: dict[Any, Any]) -> dict[str, Any]:
    """The attributes that every format can hold: text and single numbers."""
    plain = {str(k): v.item() if isinstance(v, np.generic) else v for k, v in attrs.items()}
    return {key: value for key, value in plain.items() if type(value) in (str, int, float)}


def _table(part: xr.Dataset) -> pa.Table:
    """A row for each site and time."""
    columns, sizes = {}, {dim: part.sizes[dim] for dim in ("target", "time") if dim in part.dims}
    for name in column_names(part):
        variable = part[name].variable
        values = variable.values.ravel()
        if values.dtype.kind in "OUST":
            words = [None if pd.isna(word) else _text(word) for word in values]
            column = pa.array(words, pa.string())
        elif values.dtype.kind == "M" and name == "date":
            column = pa.array(values.astype("M8[D]"))
        elif values.dtype.kind == "M":
            column = pa.array(values.astype("M8[ms]"), pa.timestamp("ms", "UTC"))
        else:
            column = pa.array(values, from_pandas=True)
        if variable.dims != tuple(sizes):
            numbers = xr.Variable(variable.dims, np.arange(len(values)).reshape(variable.shape))
            column = column.take(numbers.set_dims(sizes).values.ravel())
        columns[str(name)] = column
    return pa.table(columns)


def _text(word: object) -> str:
    return word.decode() if isinstance(word, bytes) else str(word)


def _facts(data: xr.Dataset) -> dict[str, Any]:
    """What a table's rows do not say: the units, the period, the level and the time zone."""
    units = {
        str(name): str(one.attrs["units"]) for name, one in data.items() if "units" in one.attrs
    }
    return _described(data.attrs) | {"units": units}


def write_parquet(data: xr.Dataset, location: str, client: Client | None) -> None:
    """Write a table with a row for each site and time."""
    tables = map(_table, in_parts(data, _ROWS, client))
    first = next(tables)
    schema = first.schema.with_metadata({"zsr": json.dumps(_facts(data))})
    with replacing(location) as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def write_geojson(data: xr.Dataset, location: str, client: Client | None) -> None:
    """Write a point for each site and time, as in RFC 7946."""
    check_sites(data, ".geojson")
    data = data.compute(scheduler=client or "sync")
    lon, lat = _degrees(data)
    places = np.column_stack([np.where(lon > 180, lon - 360, lon), lat]).tolist()
    steps = data.sizes.get("time", 1)
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Point", "coordinates": places[number // steps]},
            "properties": row,
        }
        for number, row in enumerate(_table(data).to_pylist())
    ]
    collection = {"type": "FeatureCollection", "zsr": _facts(data), "features": features}
    text = json.dumps(collection, ensure_ascii=False, allow_nan=False, default=_iso)
    with replacing(location) as file:
        file.write(text.encode())


def _iso(moment: Any) -> str:
    return moment.isoformat().replace("+00:00", "Z")


def write_netcdf(data: xr.Dataset, location: str, client: Client | None) -> None:
    """Write CF's time series at stations, or its points if there is no time."""
    large = [name for name, variable in data.variables.items() if variable.ndim == 2]
    frame = data.drop_vars(large).compute(scheduler=client or "sync").copy()
    for name, variable in frame.variables.items():
        variable.attrs = _described(variable.attrs) | _DEGREES.get(str(name), {})
    timed = "time" in data.dims
    frame.attrs = _described(data.attrs)
    frame.attrs |= {"Conventions": "CF-1.10", "featureType": "timeSeries" if timed else "point"}
    frame["target"].attrs |= {"cf_role": "timeseries_id"} if timed else {}
    others = " ".join(str(name) for name in data.coords if name not in data.dims)
    with _local_draft(location) as draft:
        frame.to_netcdf(draft, engine="h5netcdf")
        with h5netcdf.File(draft, "a") as file:
            if timed and "time" not in file.dimensions:
                file.dimensions["time"] = data.sizes["time"]
            for name in large:
                _add_variable(file, str(name), data.variables[name])
                if others and name in data.data_vars:
                    file[name].attrs["coordinates"] = others
            start = 0
            for part in in_parts(data[large], _COMPUTED, client) if large else ():
                rows = slice(start, start := start + part.sizes["target"])
                for name in large:
                    file[name][rows] = part[name].values.astype(file[name].dtype, copy=False)


def _add_variable(file: h5netcdf.File, name: str, variable: xr.Variable) -> None:
    kind = variable.dtype.kind
    if "/" in name:
        raise ValueError(f"NetCDF allows no slash in a name. Rename {name!r}.")
    dtype = np.int8 if kind == "b" else h5py.string_dtype() if kind in "OUT" else variable.dtype
    gap = np.nan if kind == "f" else None
    added = file.create_variable(name, variable.dims, dtype, fillvalue=gap)
    # By this attribute xarray knows bytes that stand for truth values.
    added.attrs.update(_described(variable.attrs) | ({"dtype": "bool"} if kind == "b" else {}))


def write_geotiff(data: xr.Dataset, location: str, client: Client | None) -> None:
    """Write a band for each variable and time, and then one for `applicable`."""
    places = usual_coordinates(data)[0]
    names = [name for name in data.data_vars if name not in (*places, "applicable")]
    names = sorted(names, key=lambda name: name != "prediction")
    names += ["applicable"] if "applicable" in data.variables else []
    if unfit := [
        n for n in names if data[n].dtype.kind not in "biuf" or "target" not in data[n].dims
    ]:
        raise ValueError(f"A GeoTIFF holds numbers for each site. Leave out {listing(unfit)}.")
    bands = [
        (name, step)
        for name in names
        for step in (range(data.sizes["time"]) if "time" in data[name].dims else [None])
    ]
    check_sites(data, ".tif", len(bands))
    with _local_draft(location) as draft:
        # The values come by site, and go by row of the grid. They wait on disk in between.
        shape = data.sizes["target"], len(bands)
        values, start = np.memmap(draft.with_name("values"), np.float32, "w+", shape=shape), 0
        known = np.zeros(len(bands), bool)
        for part in in_parts(xr.Dataset({n: data.variables[n] for n in names}), _ROWS, client):
            block = np.column_stack([part[name].values for name in names])
            values[start : (start := start + len(block))] = block
            known |= ~np.isnan(block).all(axis=0)
        steps, labels = _steps_to_keep(data, bands, known), _time_labels(data)
        units = {name: str(data[name].attrs.get("units", "")) for name in names}
        kept = [
            (column, str(name) if step is None else f"{name}{labels[step]}", units[name])
            for column, (name, step) in enumerate(bands)
            if step is None or step in steps
        ]
        tags = {key: str(value) for key, value in _described(data.attrs).items()}
        write_raster(draft, Cells.find(*_degrees(data)), values, kept, tags)
        del values  # Windows cannot delete a file that is mapped.


def _steps_to_keep(data: xr.Dataset, bands: list[tuple[Any, Any]], known: np.ndarray) -> range:
    """All the times, less the empty months or years at either end.

    A year of weather in UTC holds a few hours of another local year, which must not be the map.
    """
    filled = [step for (_, step), own in zip(bands, known, strict=True) if own and step is not None]
    if filled and data.attrs.get("period") in ("month", "year"):
        return range(min(filled), max(filled) + 1)
    return range(data.sizes.get("time", 0))


def _time_labels(data: xr.Dataset) -> list[str]:
    """What follows a variable's name in each of its bands' descriptions."""
    if "time" not in data.dims:
        return []
    if "date" in data.variables and data["date"].dtype.kind == "M":
        unit: Any = {"year": "Y", "month": "M"}.get(data.attrs.get("period", ""), "D")
        labels = np.datetime_as_string(data["date"].values, unit)
    elif data["time"].dtype.kind == "M":
        labels = np.datetime_as_string(data["time"].values, "m", "UTC")
    else:
        labels = data["time"].values
    return [f" {label}" for label in labels]


WRITERS: dict[str, Callable[[xr.Dataset, str, Client | None], None]] = {
    ".parquet": write_parquet,
    ".nc": write_netcdf,
    ".geojson": write_geojson,
    ".tif": write_geotiff,
    ".tiff": write_geotiff,
}
