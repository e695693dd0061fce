"""The values of a grid, such as a reanalysis or a raster, at sites."""

import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import dask.array as da
import numpy as np
import xarray as xr
from scipy.sparse import csr_array

from zsr_dask._checks import check_choice, listing, unknown_name
from zsr_dask.data.compass import IS_DIRECTION, is_direction, to_bearing, to_vectors
from zsr_dask.data.plausible import find_codes
from zsr_dask.data.units import is_unit
from zsr_dask.io.cells import site_positions
from zsr_dask.io.ingest.netcdf import (
    is_instant,
    starts_by_bounds,
    times_in,
    valid_range,
    with_valid_time,
)
from zsr_dask.io.ingest.sheet import fold
from zsr_dask.io.rasters import ENDINGS, open_raster, project, projection_of, unpacked
from zsr_dask.io.sites import DEGREES, as_categories, read_sites
from zsr_dask.io.store.schema import (
    CLOCK,
    UNKNOWN,
    hour_start,
    onto_hours,
    unknown_zone,
)
from zsr_dask.io.totals import to_period_starts

_DEGREES = {"lon": [*DEGREES[0], "x"], "lat": [*DEGREES[1], "y"]}
_PROJECTED = {"lon": ["x", "easting", "rlon", "xc"], "lat": ["y", "northing", "rlat", "yc"]}

# The grid points on either side of each site, and the weight of the second.
Neighbours = tuple[np.ndarray, np.ndarray, np.ndarray]

_CHUNK_VALUES = 2**19

# What climate models, GRIB and NASA fill gaps with. NetCDF and GDAL use values beyond `_HUGE`.
_FILLS, _HUGE = np.array([1e15, 1e20, 9.999e20, 2**31 - 1, 2**32 - 1]), 1e30
# Legends such as CORINE's have a few dozen classes. A percentage has 101 values.
_MOST_CLASSES = 64
_WINDOW = 128
MAX_ZIP_BYTES = 2**30


def sample_grid(
    grid: xr.Dataset | xr.DataArray | str | os.PathLike[str],
    sites: Any,
    *,
    site_column: str = "station",
    coordinates: Sequence[str] | None = None,
    crs: Any = None,
    encoding: str | None = None,
    method: Literal["linear", "nearest"] = "linear",
    classes: bool | None = None,
    accumulated: str | Mapping[str, str] | None = None,
) -> xr.Dataset:
    """The variables of a grid or a raster at some sites.

    Parameters
    ----------
    grid
        A Dataset over longitude and latitude, and perhaps time, or the path of a NetCDF file, a zip
        of them or a GeoTIFF. With the `maps` extra it may be in any projection that it declares. A
        GeoTIFF's one band is named after the file, and several by their descriptions.
    sites, site_column
        A site table (a file or a DataFrame) and its column of names, or a Dataset such as a store.
        If the store's hours begin at another minute than UTC's, the result is on those hours.
    coordinates
        The sites' columns of longitude and latitude, if they are not called that, or lon and lat.
        A Dataset over longitude and latitude, and perhaps time, or the path of a NetCDF file or a
        GeoTIFF. With the `maps` extra it may be in any projection that it declares. A GeoTIFF's
        one band is named after the file, and several by their descriptions.
    sites, site_column, coordinates, crs, encoding
        The sites, as a table, a GIS layer or a Dataset, and how `read_sites` is to read them. If a
        store's hours begin at another minute than UTC's, the result is on those hours.
    method
        "linear" interpolates between the four points around a site, leaving out any that is NaN,
        and takes directions round the circle. "nearest" takes the nearest point.
    classes
        Whether the variables without time hold classes, such as land cover. A site gets its nearest
        point's class as text, which a model takes as a category. By default, classes are what has
        a colour table or CF's `flag_values` or, with "nearest", a few whole numbers with no units.
    accumulated
        What totals such as rain are totals over, if the grid does not settle it: the "hour" or the
        "step" before the stamp, the "day" since 00 UTC, the "forecast" since it began, or "none" to
        leave them as they are. A word is for all ECMWF's totals. A mapping names variables.

    Returns
    -------
    xarray.Dataset
        (target, time) features from the variables with time, and (target,) side information from
        the others. A forecast is stamped with the time that it is for, and a total or mean with
        the start of its period. It is lazy, unless it is from the path of a GeoTIFF.

    Examples
    --------
    >>> import pandas as pd
    >>> heights = {"height": (("lat", "lon"), [[0, 100], [0, 100]])}
    >>> grid = xr.Dataset(heights, {"lat": [51, 52], "lon": [4, 5]})
    >>> sites = pd.DataFrame({"station": ["Alder"], "lon": [4.25], "lat": [51.5]})
    >>> sample_grid(grid, sites).height.values
    array([25.])
    """
    check_choice("method", method, ["linear", "nearest"])
    if classes is not None:
        check_choice("classes", classes, [True, False])
    table = read_sites(
        sites, site_column=site_column, coordinates=coordinates, crs=crs, encoding=encoding, side=[]
    )
    targets = np.array([str(label) for label in table["target"].values], object)
    raster = isinstance(grid, str | os.PathLike) and Path(grid).suffix.lower() in ENDINGS
    grid = _as_dataset(grid, method if classes is None else "nearest")
    around = _around(grid, table.assign_coords(target=targets))
    grid = with_valid_time(grid)
    time = next((key for key in times_in(grid) if grid[key].dims), None)
    time = "time" if time is None and "time" in grid.dims else time
    along = grid[time].dims if time else ()
    # A level, or an ensemble of one member.
    grid = grid.squeeze([d for d, n in grid.sizes.items() if n == 1 and d not in (*around, *along)])
    fields = {name: a.variable for name, a in grid.data_vars.items() if set(around) <= set(a.dims)}
    sampled = xr.Dataset(coords={"target": targets})
    series = {}
    for name, field in fields.items():
        if set(along) & set(field.dims):
            series[name] = _sample(name, field, around, along, method)
        elif _holds_classes(field, method) if classes is None else classes:
            sampled[name] = _as_categories(name, _sample(name, field, around, along, "nearest"))
        else:
            sampled[name] = _sample(name, field, around, along, method)
    if unknown := set(accumulated if isinstance(accumulated, Mapping) else ()) - set(series):
        raise unknown_name("variable", min(unknown), series)
    if series:
        sampled = sampled.assign(_on_one_axis(series, grid, time, accumulated, around))
    sampled = sampled[list(fields)].assign_coords(target=targets)
    # A file that only this machine has must not be left for a cluster's workers to read.
    return (
        sampled.load(scheduler="sync") if raster else _on_the_stores_hours(sampled, table, method)
    )


def _as_dataset(grid: Any, method: str) -> xr.Dataset:
    if isinstance(grid, str | os.PathLike):
        if not (path := Path(grid).expanduser()).is_file():
            raise FileNotFoundError(f"There is no file {grid} on this machine.")
        return open_raster(path, method) if path.suffix.lower() in ENDINGS else open_netcdf(path)
    if isinstance(grid, xr.DataArray):
        grid = grid.to_dataset(name=grid.name or "value")
    return unpacked(grid)


def open_netcdf(path: Path) -> xr.Dataset:
    """A NetCDF file, lazily, or the NetCDF files in a zip as one Dataset in memory.

    The Climate Data Store zips totals and other variables as two files, whatever the name.
    """
    with path.open("rb") as file:
        if file.read(4) != b"PK\x03\x04":
            return xr.open_dataset(path.resolve(), chunks={})
    advice = "Unzip it, and sample each file."
    too_large = ValueError(f"{path} holds over {MAX_ZIP_BYTES >> 20} MB of values. {advice}")
    try:
        with zipfile.ZipFile(path) as archive:
            members = [
                member
                for member in archive.infolist()
                if re.fullmatch(r"[^.].*\.nc4?", Path(member.filename).name, re.IGNORECASE)
            ]
            if sum(member.file_size for member in members) > MAX_ZIP_BYTES:
                raise too_large
            parts = [xr.open_dataset(io.BytesIO(archive.read(member))) for member in members]
    except (zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"Cannot read {path}: {error}. Is the download complete?") from None
    if not parts:
        raise ValueError(f"{path} is a zip with no NetCDF file in it. Ask for NetCDF, not GRIB.")
    if sum(part.nbytes for part in parts) > MAX_ZIP_BYTES:
        raise too_large
    # The mark of provisional hours may differ between the files.
    parts = [
        p.load() if "expver" in p.dims else p.load().drop_vars("expver", errors="ignore")
        for p in parts
    ]
    try:
        return xr.merge(parts, "no_conflicts", "exact", combine_attrs="drop_conflicts")
    except ValueError:
        raise ValueError(
            f"The files in {path} differ in their points, times or values. {advice}"
        ) from None


def _holds_classes(field: xr.Variable, method: str) -> bool:
    """Whether a field says that it holds classes, or is sampled as if it did and looks so."""
    if "flag_values" in field.attrs:
        return True
    whole = np.dtype(field.encoding.get("dtype", field.dtype)).kind in "iu"
    measured = field.encoding.get("scale_factor", 1) != 1 or is_unit(
        str(field.attrs.get("units", "")).strip("1")
    )
    if method != "nearest" or not whole or measured:
        return False
    # Windows across the whole grid, so that the answer does not depend on the sites.
    windows = {
        dim: np.unique((np.arange(1, 6, 2)[:, None] * size // 6 + np.arange(_WINDOW)) % size)
        for dim, size in field.sizes.items()
    }
    values = field.isel(windows).compute(scheduler="sync").values
    values = values[~np.isnan(values)]
    return len(np.unique(values)) <= min(_MOST_CLASSES, len(values) / 2)


def _as_categories(name: Any, sampled: xr.Variable) -> xr.Variable:
    """The numbers of classes as text, with NaN where there is none."""
    if sampled.dtype.kind not in "fiu":
        return sampled
    numbers, codes = np.unique(sampled.compute(scheduler="sync").values, return_inverse=True)
    if (numbers % 1 > 0).any():
        raise ValueError(
            f"{name!r} has values such as {numbers[numbers % 1 > 0][0]:g}, but classes are whole "
            "numbers. Sample it apart from the classes."
        )
    return xr.Variable("target", as_categories(numbers)[codes])


def _around(grid: xr.Dataset, sites: xr.Dataset) -> dict[Any, Neighbours]:
    """For each of the grid's two horizontal dimensions, the points on either side of the sites."""
    lon, lat, names = *site_positions(sites), sites["target"].values
    projection = projection_of(grid)
    if projection and set(map(fold, grid.indexes)) & set(_PROJECTED["lon"]):
        advice = "The grid needs coordinates x and y."
        x, y = (_named(_PROJECTED[axis], grid.indexes, advice) for axis in _PROJECTED)
        east, north, degrees = project(projection, str(grid[x].attrs.get("units", "")), lon, lat)
        return {
            x: _neighbours("lon" if degrees else "x", grid[x].values, east, names, cells=True),
            y: _neighbours("lat" if degrees else "y", grid[y].values, north, names, cells=True),
        }
    around = {}
    for axis, given in [("lon", lon), ("lat", lat)]:
        dim = _named(_DEGREES[axis], grid.indexes, "The grid needs a coordinate of degrees.")
        if np.abs(grid[dim].values).max() > 360:
            raise ValueError(
                "The grid's coordinates are not degrees, and it declares no projection. Declare "
                "one, as with rioxarray's grid.rio.write_crs('EPSG:3035'), or reproject it."
            )
        around[dim] = _neighbours(axis, grid[dim].values, given, names)
    return around


def _on_one_axis(
    sampled: Mapping[Any, xr.Variable],
    grid: xr.Dataset,
    time: Any,
    accumulated: str | Mapping[str, str] | None,
    horizontal: Iterable[Any],
) -> xr.Dataset:
    """Sampled variables over (target, time), stamped with the starts of their periods."""
    stamps, starts = grid[time].variable, starts_by_bounds(grid, time)
    series, unbounded = {}, {}
    for name, values in sampled.items():
        if starts is None or is_instant(grid[name].attrs):
            series[name] = unbounded[name] = _along_time(name, values, stamps)
        else:
            series[name] = _along_time(name, values, starts)
    if stamps.dtype.kind == "M":
        spacing = max(
            float(np.median(np.abs(np.diff(grid[d].values)) if grid.sizes[d] > 1 else [0]))
            for d in horizontal
        )
        one_run = any(grid[d].dtype.kind != "M" for d in stamps.dims) and stamps.squeeze().ndim == 1
        series |= to_period_starts(unbounded, grid, spacing, one_run, accumulated)
    first, *others = series
    for name in others if stamps.size > 2 else ():
        if not series[name].get_index("time").isin(series[first].get_index("time")).any():
            raise ValueError(
                f"{first!r} and {name!r} have no time in common, since a total or a mean is "
                "stamped with the start of its period. Sample them apart, and align their times."
            )
    return xr.Dataset(dict(zip(series, xr.align(*series.values(), join="outer"), strict=True)))


def _along_time(name: Any, values: xr.Variable, stamps: xr.Variable) -> xr.DataArray:
    """A sampled variable with its time dimensions laid end to end, in order."""
    sizes = {"target": values.shape[0], **stamps.sizes}
    flat = values.set_dims(sizes).transpose(*sizes).data.reshape(values.shape[0], -1)
    series = xr.DataArray(
        flat, {"time": stamps.values.ravel()}, ("target", "time"), attrs=values.attrs
    )
    index = series.get_index("time")
    if index.has_duplicates:
        raise ValueError(
            f"{name!r} has several values for {index[index.duplicated()][0]}, as forecasts that "
            "overlap do. Select one forecast, or the steps of each that come before the next."
        )
    return series if index.is_monotonic_increasing else series.sortby("time")


def _on_the_stores_hours(sampled: xr.Dataset, sites: xr.Dataset, method: str) -> xr.Dataset:
    """Mark the times as UTC and, if the sites are a store, move them onto its hours."""
    if "time" not in sampled.dims or sampled["time"].dtype.kind != "M":
        return sampled
    if sites.attrs.get(CLOCK) == UNKNOWN:
        raise unknown_zone()
    if "time" in sites.dims and sites["time"].dtype.kind == "M":
        stored, given = (
            d["time"].values.astype("M8[s]").astype(np.int64) for d in (sites, sampled)
        )
        if (start := hour_start(np.sort(stored))) and hour_start(given) == 0:
            sampled = onto_hours(sampled, start, nearest=method == "nearest")
    return sampled.assign_attrs({CLOCK: "UTC"})


def _named(aliases: Sequence[str], names: Iterable[Any], advice: str) -> Any:
    folded = {fold(name): name for name in names}
    for name in map(fold, aliases):
        if name in folded:
            return folded[name]
    raise ValueError(f"{unknown_name('coordinate', aliases[0], folded.values())} {advice}")


def _neighbours(
    axis: str, points: np.ndarray, given: np.ndarray, names: np.ndarray, cells: bool = False
) -> Neighbours:
    """`cells` says that the points are the centres of a raster's cells, which reach further."""
    # Single precision moves a point, and a site on the grid's edge must not fall off it.
    slack = 4e-5 if points.dtype == np.float32 else 1e-9
    reach = np.abs(np.diff(points)).min() / 2 if cells and len(points) > 1 else 0
    points, at = points.astype(float), given
    ordered, order = np.unique(points % 360 if axis == "lon" else points, return_index=True)
    if axis == "lon":
        # The grid starts after its widest gap, wherever its own numbering jumps.
        gaps = np.diff(ordered, append=ordered[0] + 360)
        start = (int(gaps.argmax()) + 1) % len(order)
        order, west = np.roll(order, -start), ordered[start]
        ordered = (np.roll(ordered, -start) - west) % 360
        if len(gaps) > 2 and gaps.max() < 1.5 * np.median(gaps):  # It goes round the world.
            order, ordered, reach = np.append(order, order[0]), np.append(ordered, 360), 0
        at = (given - west + slack + reach) % 360 - slack - reach
        at[np.abs(given) > 360] = np.inf
    slack += reach
    if (outside := ~((at >= ordered[0] - slack) & (at <= ordered[-1] + slack))).any():
        raise ValueError(
            f"Outside the grid: {listing(names[outside])}. The first has {axis} "
            f"{given[outside][0]:g}, and the grid runs from {points[order[0]]:g} to "
            f"{points[order[-1]]:g}. Use a larger grid, or check that lon and lat are not swapped."
        )
    position = np.interp(at, ordered, np.arange(len(ordered)))
    # Rounding must not lend a site on an empty point, such as sea, the value of the next one.
    position = np.where(np.abs(position - position.round()) < 1e-7, position.round(), position)
    before = position.astype(int)
    return order[before], order[np.minimum(before + 1, len(order) - 1)], position - before


def _sample(
    name: Any, field: xr.Variable, around: dict[Any, Neighbours], along: Sequence[Any], method: str
) -> xr.Variable:
    """A field at the sites, over `target` and whichever of the time dimensions `along` it has."""
    if extra := set(field.dims) - {*around, *along}:
        raise ValueError(
            f"{name!r} also has the dimension {listing(extra)}. Select one level first."
        )
    if field.chunks is None:  # It may be a large file that xarray has not read yet.
        field = field.chunk(
            {dim: "auto" if dim in along or field.ndim == 2 else -1 for dim in field.dims}
        )
    (x, (west, east, u)), (y, (south, north, v)) = around.items()
    columns, rows = np.stack([west, east, west, east]), np.stack([south, south, north, north])
    weights = np.stack([(1 - u) * (1 - v), u * (1 - v), (1 - u) * v, u * v])
    if field.dtype.kind in "iu" and field.dtype.itemsize > 1:  # A code for a gap becomes NaN.
        field = field.copy(data=field.data.astype(float))
    dtype = field.dtype
    if method == "nearest":
        nearest = weights.argmax(0)[None], np.arange(len(u))
        columns, rows, weights = columns[nearest], rows[nearest], weights[nearest]
    elif dtype.kind not in "fiub":
        raise ValueError(f"{name!r} is not numeric, so it needs method='nearest'.")
    elif dtype.kind != "f":
        dtype = np.dtype(float)
    # Sites on a map share grid points. Picking each only once keeps the tasks few.
    points, corners = np.unique(rows * field.sizes[x] + columns, return_inverse=True)
    row, column = (xr.Variable("point", part) for part in np.divmod(points, field.sizes[x]))
    picked = field.isel({x: column, y: row}).transpose("point", ...)
    if span := valid_range(field):
        picked = picked.where((picked >= span[0]) & (picked <= span[1]))
        dtype = dtype if dtype.kind == "f" else picked.dtype
    circular = field.dtype.kind in "fiu" and is_direction(str(name), field.attrs)
    dtype = np.dtype(float) if circular else dtype
    times = "tuv"[: picked.ndim - 1]
    series = picked.data.rechunk({0: -1, 1: "auto"} if times else -1)
    chunks = (-1, max(1, _CHUNK_VALUES // (series.chunksize[1] if times else 1)))
    values = da.blockwise(
        _round_the_circle if circular else _between_corners,
        "s" + times,
        *(series, "p" + times),
        *(da.from_array(corners.reshape(weights.shape), chunks), "cs"),
        *(da.from_array(weights, chunks), "cs"),
        concatenate=True,
        meta=np.empty((0,) * picked.ndim, dtype),
    )
    kept = {
        key: field.attrs[key]
        for key in ("units", "long_name", "standard_name", IS_DIRECTION)
        if key in field.attrs
    }
    return xr.Variable(("target", *picked.dims[1:]), values, kept)


def _round_the_circle(points: np.ndarray, corners: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return to_bearing(_between_corners(to_vectors(points), corners, weights))


def _without_codes(values: np.ndarray) -> np.ndarray:
    """NaN for a code such as -9999, 65535 or 1e20, which a grid may hold without declaring it."""
    if values.dtype.kind not in "fiu" or values.itemsize == 1:
        return values
    far = (values <= -999) | (values >= 9999)
    if not far.any():
        return values
    # Counts of molecules are as large as the fill values, so those must match exactly.
    fills = np.isin(values, [*_FILLS, *_FILLS.astype(np.float32)]) | (np.abs(values) >= _HUGE)
    values = np.where(fills, np.nan, values)
    codes = [code for code in find_codes(values) if code <= -999 or 9999 <= code < _FILLS[0]]
    return np.where(np.isin(values, codes), np.nan, values)


def _between_corners(points: np.ndarray, corners: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if len(corners) == 1:
        return _without_codes(points[corners[0]])
    used, columns = np.unique(corners, return_inverse=True)
    values = _without_codes(points[used].reshape(len(used), -1))
    mean = weighted_means(values, columns.reshape(corners.shape), weights)
    mean = mean.reshape(-1, *points.shape[1:])
    return mean.astype(points.dtype if points.dtype.kind in "fc" else float)


def weighted_means(values: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each column of `rows` and `weights`, the mean of those rows of `values`, without NaN."""
    places = np.indices(weights.shape)[1].ravel(), rows.ravel()
    shares = csr_array((weights.ravel(), places), (weights.shape[1], len(values)))
    present = ~np.isnan(values)
    total = shares @ present
    mean = shares @ np.where(present, values, 0) / np.where(total, total, 1)
    mean[total == 0] = np.nan
    return mean
