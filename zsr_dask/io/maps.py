"""Predictions as arrays that a GIS opens: GeoTIFF and NetCDF.

Each writer takes a Dataset over (target, time) or over target alone, with times in UTC.
"""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np
import xarray as xr
from distributed import Client

from zsr_dask._checks import listing
from zsr_dask.data.periods import step_of
from zsr_dask.data.sites import usual_coordinates
from zsr_dask.io.cells import Cells
from zsr_dask.io.gis import WGS84, read_crs
from zsr_dask.io.parts import in_parts, is_chance, local_draft, plain_attrs
from zsr_dask.io.rasters import maps_library

# The values that are written together, and the side of a tile in cells.
_WRITTEN, _TILE = 2**20, 256
_GDAL_CACHE_BYTES = 2**25
_FIRST_BANDS = ["prediction", "lower", "upper"]
_DEGREES = {
    "lon": {"standard_name": "longitude", "units": "degrees_east"},
    "lat": {"standard_name": "latitude", "units": "degrees_north"},
}
# CF's description of WGS 84, so that a map in degrees needs no `maps` extra.
_CF_WGS84 = {
    "grid_mapping_name": "latitude_longitude",
    "semi_major_axis": 6378137.0,
    "inverse_flattening": 298.257223563,
    "longitude_of_prime_meridian": 0.0,
}
_LENGTHS = {"day": "D", "max8h": "D", "month": "M", "year": "Y"}
# A variable's name, and the number of one of its times, or None if it has none.
Band = tuple[Any, int | None]


def bands_of(data: xr.Dataset) -> list[Band]:
    """A GeoTIFF's bands: one for each variable and time, and then one for `applicable`."""
    others = (*usual_coordinates(data)[0], *_FIRST_BANDS, "applicable")
    names: list[Any] = [name for name in _FIRST_BANDS if name in data.data_vars]
    names += [name for name in data.data_vars if name not in others]
    names += ["applicable"] if "applicable" in data.variables else []
    if unfit := [name for name in names if not _is_numeric(data.variables[name])]:
        raise ValueError(f"A GeoTIFF holds numbers for each site. Leave out {listing(unfit)}.")
    if not names:
        raise ValueError("There are no values to write, only the sites' positions.")
    return _bands(data, names)


def _is_numeric(variable: xr.Variable) -> bool:
    return variable.dtype.kind in "biuf" and "target" in variable.dims


def _bands(data: xr.Dataset, names: Sequence[Any]) -> list[Band]:
    return [
        (name, step)
        for name in names
        for step in (range(data.sizes["time"]) if "time" in data[name].dims else [None])
    ]


class _Staged:
    """Values that come by site and must go by row of the grid. They wait on disk in between.

    `known` marks the bands that have any value.
    """

    def __init__(
        self, data: xr.Dataset, bands: list[Band], path: Path, dtype: str, client: Client | None
    ) -> None:
        self._path, self._dtype, self._shape = path, dtype, (len(bands), data.sizes["target"])
        self.known = np.zeros(len(bands), bool)
        wanted = xr.Dataset({name: data.variables[name] for name in dict(bands)})
        start = 0
        for part in in_parts(wanted, _WRITTEN, client):
            block = np.column_stack([part[name].values for name in wanted]).T
            self._map("r+" if start else "w+")[:, start : (start := start + block.shape[1])] = block
            self.known |= ~np.isnan(block).all(axis=1)

    def _map(self, mode: Any) -> np.ndarray:
        # Mapped anew for each use, since a map holds on to every page that it has touched.
        return np.memmap(self._path, self._dtype, mode, shape=self._shape)

    def tiles(
        self, cells: Cells, bands: Sequence[int]
    ) -> Iterator[tuple[slice, slice, slice, np.ndarray]]:
        """Some bands in blocks: which of them, the rows, the columns, and the values."""
        height, width = cells.shape
        across = -(-width // _TILE)
        tile = cells.rows // _TILE * across + cells.columns // _TILE
        order = np.argsort(tile, kind="stable")
        starts = np.append(0, np.bincount(tile, minlength=across * -(-height // _TILE)).cumsum())
        together = max(1, _WRITTEN // (min(height, _TILE) * min(width, _TILE)))
        for first in range(0, len(bands), together):
            some = slice(first, min(first + together, len(bands)))
            # Both formats read a tile that was never written as empty.
            for number in np.flatnonzero(np.diff(starts)).tolist():
                sites = order[starts[number] : starts[number + 1]]
                top, left = (_TILE * index for index in divmod(number, across))
                bottom, right = min(top + _TILE, height), min(left + _TILE, width)
                shape = some.stop - first, bottom - top, right - left
                block = np.full(shape, np.nan, self._dtype)
                values = self._map("r")[np.ix_(np.array(bands[some]), sites)]
                block[:, cells.rows[sites] - top, cells.columns[sites] - left] = values
                yield some, slice(top, bottom), slice(left, right), block


def write_geotiff(data: xr.Dataset, location: str, client: Client | None) -> None:
    """Write a tiled, compressed GeoTIFF with overviews, in the grid's projection."""
    rasterio, cells, bands = maps_library("rasterio"), Cells.find(data), bands_of(data)
    height, width = cells.shape
    with local_draft(location) as draft:
        staged = _Staged(data, bands, draft.with_name("values"), "f4", client)
        steps = _steps_to_keep(data, bands, staged.known)
        kept = [number for number, (_, step) in enumerate(bands) if step is None or step in steps]
        profile = {
            "driver": "GTiff",
            "width": width,
            "height": height,
            "count": len(kept),
            "dtype": "float32",
            "nodata": np.nan,
            "crs": cells.crs,
            "transform": rasterio.Affine(cells.width, 0, cells.west, 0, -cells.height, cells.north),
            "interleave": "band",
            "tiled": True,
            # The format wants multiples of 16.
            "blockxsize": min(_TILE, -(-width // 16) * 16),
            "blockysize": min(_TILE, -(-height // 16) * 16),
            "compress": "deflate",
            "predictor": 3,
            "bigtiff": "if_safer",
        }
        settings = rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES, TIFF_USE_OVR=False)
        with settings, rasterio.open(draft, "w", **profile) as file:
            _describe_bands(file, data, [bands[number] for number in kept])
            for some, rows, columns, block in staged.tiles(cells, kept):
                window = rasterio.windows.Window.from_slices(rows, columns)
                file.write(block, range(some.start + 1, some.stop + 1), window=window)
            # Each is half the size of the last, down to one that fits a tile.
            if halvings := ((max(height, width) - 1) // _TILE).bit_length():
                factors = [2 ** (number + 1) for number in range(halvings)]
                file.build_overviews(factors, rasterio.enums.Resampling.average)


def _describe_bands(file: Any, data: xr.Dataset, bands: list[Band]) -> None:
    labels, descriptions = time_labels(data), []
    for number, (name, step) in enumerate(bands, 1):
        attrs, title = data.variables[name].attrs, str(name)
        limit = attrs.get("threshold", data.attrs.get("threshold"))
        if name in ("exceedance", "probability") and limit is not None:
            title += f"_{limit:.15g}"
        descriptions.append(title if step is None else title + labels[step])
        if "long_name" in attrs:
            file.update_tags(number, long_name=str(attrs["long_name"]))
    file.descriptions = descriptions
    file.units = [str(data.variables[name].attrs.get("units", "")) for name, _ in bands]
    file.update_tags(**{key: str(value) for key, value in plain_attrs(data.attrs).items()})


def _steps_to_keep(data: xr.Dataset, bands: list[Band], known: np.ndarray) -> range:
    """All the times, less the empty months or years at either end.

    A year of weather in UTC holds a few hours of another local year, which must not be the map.
    """
    filled = [step for (_, step), has in zip(bands, known, strict=True) if has and step is not None]
    if filled and data.attrs.get("period") in ("month", "year"):
        return range(min(filled), max(filled) + 1)
    return range(data.sizes.get("time", 0))


def time_labels(data: xr.Dataset) -> list[str]:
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


def write_netcdf(data: xr.Dataset, location: str, client: Client | None) -> None:
    """Write CF's grid for a map's cells, its time series for other sites, or its points."""
    data = _with_cf_attributes(data)
    with local_draft(location) as draft:
        if cells := Cells.named(data):
            _write_grid(data, cells, draft, client)
        else:
            _write_series(data, draft, client)


def _with_cf_attributes(data: xr.Dataset) -> xr.Dataset:
    """The Dataset with plain attributes, and with the period that each value is of."""
    data = data.copy()
    for name, variable in data.variables.items():
        variable.attrs = plain_attrs(variable.attrs) | _DEGREES.get(str(name), {})
    data.attrs = plain_attrs(data.attrs) | {"Conventions": "CF-1.10"}
    if "time" not in data.coords or data["time"].dtype.kind != "M":
        return data
    data["time"].attrs |= {"standard_name": "time", "axis": "T"}
    period, starts = data.attrs.get("period", ""), data["time"].values
    if period in _LENGTHS and "date" in data.coords:
        dates = data["date"].values.astype(f"M8[{_LENGTHS[period]}]")
        ends = starts + ((dates + 1).astype("M8[s]") - dates.astype("M8[s]"))
    elif period == "hour" and step_of(data.get_index("time")) == np.timedelta64(1, "h"):
        ends = starts + np.timedelta64(1, "h")
    else:
        return data
    method = "maximum (of 8-hour running means)" if period == "max8h" else "mean"
    for name, array in data.data_vars.items():
        if "time" in array.dims and array.dtype.kind == "f" and not is_chance(name):
            data.variables[name].attrs.setdefault("cell_methods", f"time: {method}")
    data = data.assign_coords(time_bounds=(("time", "bounds"), np.column_stack([starts, ends])))
    data["time"].attrs["bounds"] = "time_bounds"
    for name in "time", "time_bounds":
        data[name].encoding = {
            "units": "seconds since 1970-01-01",
            "dtype": "f8",
            "_FillValue": None,
        }
    return data


def _write_series(data: xr.Dataset, path: Path, client: Client | None) -> None:
    timed = "time" in data.dims
    data.attrs["featureType"] = "timeSeries" if timed else "point"
    data["target"].attrs |= {"cf_role": "timeseries_id"} if timed else {}
    streamed = [
        name
        for name, variable in data.variables.items()
        if variable.dims == ("target", "time") or (variable.chunks and _is_numeric(variable))
    ]
    others = " ".join(str(name) for name in data.coords if name not in (*data.dims, "time_bounds"))
    with _begun(data, streamed, path, client) as file:
        for name in streamed:
            variable = data.variables[name]
            # By the attribute `dtype` xarray knows bytes that stand for truth values.
            attrs = {"dtype": "bool"} if variable.dtype == bool else {}
            attrs |= {"coordinates": others} if others and name in data.data_vars else {}
            gap = np.nan if variable.dtype.kind == "f" else None
            _add_variable(file, name, variable, variable.dims, attrs, fillvalue=gap)
        start = 0
        for part in in_parts(data[streamed], _WRITTEN, client) if streamed else ():
            rows = slice(start, start := start + part.sizes["target"])
            for name in streamed:
                file[name][rows] = part[name].values.astype(file[name].dtype, copy=False)


def _write_grid(data: xr.Dataset, cells: Cells, path: Path, client: Client | None) -> None:
    data = data.drop_vars(["target", *usual_coordinates(data)[0]])
    by_site = [name for name, variable in data.variables.items() if "target" in variable.dims]
    numeric = [name for name in by_site if _is_numeric(data.variables[name])]
    axes, mapping = _cf_grid(cells)
    data = data.assign_coords(axes).assign(crs=((), np.int32(0), mapping))
    tile = tuple(min(size, _TILE) for size in cells.shape)
    scalars = [str(name) for name, coordinate in data.coords.items() if not coordinate.dims]
    attrs = {"grid_mapping": "crs"} | ({"coordinates": " ".join(scalars)} if scalars else {})
    with _begun(data, by_site, path, client) as file:
        for name in by_site:
            variable = data.variables[name]
            dims = (*variable.dims[1:], *axes)
            if name in numeric:
                # Cells outside the map are gaps, so whole numbers and flags become floats too.
                variable = variable.astype(np.result_type(variable.dtype, "f4"), copy=False)
                chunks = (1,) * (variable.ndim - 1) + tile
                options = {"fillvalue": np.nan, "chunks": chunks, "compression": "gzip"}
                _add_variable(file, name, variable, dims, attrs, **options)
            else:
                words = np.full((*cells.shape, *variable.shape[1:]), "", object)
                words[cells.rows, cells.columns] = variable.fillna("").values.astype(str)
                _add_variable(file, name, variable.astype(object), dims, attrs)
                file[name][...] = np.moveaxis(words, [0, 1], [-2, -1])
        if not (bands := _bands(data, numeric)):
            return
        staged = _Staged(data, bands, path.with_name("values"), "f8", client)
        for name in numeric:
            numbers = [number for number, band in enumerate(bands) if band[0] == name]
            for steps, rows, columns, block in staged.tiles(cells, numbers):
                if "time" in data[name].dims:
                    file[name][steps, rows, columns] = block
                else:
                    file[name][rows, columns] = block[0]


def _cf_grid(cells: Cells) -> tuple[dict[str, xr.Variable], dict[str, Any]]:
    """A grid's two coordinates, north and then east, and the attributes of its projection."""
    x, y = cells.centres
    # GDAL needs this to place a grid that has one row or one column.
    corner = cells.west, cells.width, 0, cells.north, 0, -cells.height
    mapping: dict[str, Any] = {"GeoTransform": " ".join(map(str, corner))}
    if cells.crs == WGS84:
        axes = {"lat": (y, _DEGREES["lat"]), "lon": (x, _DEGREES["lon"])}
        mapping |= read_crs(WGS84).to_cf() if find_spec("pyproj") else _CF_WGS84
    else:
        crs = read_crs(cells.crs)
        units = crs.axis_info[0].unit_name.replace("metre", "m").replace(" ", "_")
        axes = {
            name: (values, {"standard_name": f"projection_{name}_coordinate", "units": units})
            for name, values in (("y", y), ("x", x))
        }
        mapping |= crs.to_cf()
    return {
        name: xr.Variable(name, values, attrs | {"axis": axis}, {"_FillValue": None})
        for axis, (name, (values, attrs)) in zip("YX", axes.items(), strict=True)
    }, mapping


def _begun(data: xr.Dataset, later: list[Any], path: Path, client: Client | None) -> h5netcdf.File:
    """A NetCDF file of all but some variables, open for those to be added."""
    data.drop_vars(later).compute(scheduler=client or "sync").to_netcdf(path, engine="h5netcdf")
    file = h5netcdf.File(path, "a")
    if "time" in data.dims and "time" not in file.dimensions:
        file.dimensions["time"] = data.sizes["time"]
    return file


def _add_variable(
    file: h5netcdf.File, name: Any, like: xr.Variable, dims: Any, attrs: Any, **options: Any
) -> None:
    if "/" in str(name):
        raise ValueError(f"NetCDF allows no slash in a name. Rename {name!r}.")
    kind = like.dtype.kind
    dtype = np.int8 if kind == "b" else h5py.string_dtype() if kind in "OUT" else like.dtype
    file.create_variable(str(name), dims, dtype, **options).attrs.update(like.attrs | attrs)
