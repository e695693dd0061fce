"""Sites on a grid, and the values of a grid, such as a reanalysis or a raster, at sites."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import dask.array as da
import numpy as np
import xarray as xr
from scipy.sparse import csr_array

from zsr_dask._checks import check_choice, check_number, listed, listing, unknown_name, warn
from zsr_dask.data.compass import IS_DIRECTION, is_direction, to_bearing, to_vectors
from zsr_dask.data.plausible import find_codes
from zsr_dask.data.problem import with_targets
from zsr_dask.data.sites import check_coordinates
from zsr_dask.data.units import normal_form
from zsr_dask.io.ingest.netcdf import (
    is_instant,
    starts_by_bounds,
    times_in,
    valid_range,
    with_valid_time,
)
from zsr_dask.io.ingest.options import Options
from zsr_dask.io.ingest.sheet import Spellings, fold
from zsr_dask.io.ingest.sites import read_site_table, side_information
from zsr_dask.io.ingest.summary import IngestWarning, Tally
from zsr_dask.io.rasters import ENDINGS, open_raster, project, projection_of, unpacked
from zsr_dask.io.store.schema import (
    CLOCK,
    DAY,
    HOUR,
    UNKNOWN,
    hour_start,
    onto_hours,
    unknown_zone,
    usual_step,
)

ALIASES = {
    "lon": ["lon", "longitude", "long", "lng", "site_longitude", "x"],
    "lat": ["lat", "latitude", "site_latitude", "y"],
}
_PROJECTED = {"lon": ["x", "easting", "rlon", "xc"], "lat": ["y", "northing", "rlat", "yc"]}
MAX_CELLS = 4_000_000

# The grid points on either side of each site, and the weight of the second.
Neighbours = tuple[np.ndarray, np.ndarray, np.ndarray]

_CHUNK_VALUES = 2**19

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


def grid_sites(bounds: Sequence[float], resolution: float | Sequence[float] = 0.05) -> xr.Dataset:
    """The cells of a map, as sites.

    Parameters
    ----------
    bounds
        (west, south, east, north), in degrees. The cells start at the south-west corner, and the
        last ones reach past the east and the north if they must. To cross 180°, give an east
        beyond it, such as 182.
    resolution
        A cell's side in degrees, or its width and height.

    Returns
    -------
    xarray.Dataset
        Over `target`, with each cell's centre as `lon` and `lat`. The cells run in rows from the
        north-west, and are named by row and column.

    Examples
    --------
    >>> cells = grid_sites((4, 51, 5, 52), resolution=0.5)
    >>> cells.target.values.tolist(), cells.lon.values.tolist()
    (['r0c0', 'r0c1', 'r1c0', 'r1c1'], [4.25, 4.75, 4.25, 4.75])
    """
    edges, sides = np.asarray(bounds), listed(resolution)
    if edges.shape != (4,) or edges.dtype.kind not in "fiu":
        raise ValueError(
            f"bounds must be four numbers, (west, south, east, north), not {bounds!r}."
        )
    west, south, east, north = edges.astype(float)
    if not (-180 <= west < east <= min(west + 360, 360) and -90 <= south < north <= 90):
        raise ValueError(
            f"{tuple(edges.tolist())} is not (west, south, east, north) in degrees. West must be "
            "less than east, and south less than north."
        )
    for side in sides if len(sides) in (1, 2) else [resolution]:
        check_number("resolution", side)
    width, height = sides[0], sides[-1]
    columns, rows = np.ceil(np.round([(east - west) / width, (north - south) / height], 6)).clip(1)
    if rows * columns > MAX_CELLS or width > 2 * (east - west) or height > 2 * (north - south):
        raise ValueError(
            f"A resolution of {resolution}° gives {columns:,.0f} × {rows:,.0f} cells. It is in "
            f"degrees, of which 0.01 is about a kilometre, and the limit is {MAX_CELLS:,} cells."
        )
    lon, lat = np.meshgrid(
        west + width * np.arange(0.5, columns), south + height * np.arange(0.5, rows)[::-1]
    )
    # With leading zeros the names sort in the cells' order.
    down, across = ([f"{n:0{len(str(size - 1))}}" for n in range(size)] for size in lon.shape)
    return xr.Dataset(
        {"lon": ("target", lon.ravel().round(10)), "lat": ("target", lat.ravel().round(10))},
        {"target": np.array([f"r{row}c{column}" for row in down for column in across], object)},
    )


def sample_grid(
    grid: xr.Dataset | xr.DataArray | str | os.PathLike[str],
    sites: Any,
    *,
    site_column: str = "station",
    coordinates: Sequence[str] | None = None,
    method: Literal["linear", "nearest"] = "linear",
    accumulated: str | Mapping[str, str] | None = None,
) -> xr.Dataset:
    """The variables of a grid or a raster at some sites.

    Parameters
    ----------
    grid
        A Dataset over longitude and latitude, and perhaps time, or the path of a NetCDF file or a
        GeoTIFF. With the `maps` extra it may be in any projection that it declares. A GeoTIFF's
        one band is named after the file, and several by their descriptions.
    sites, site_column
        A site table (a file or a DataFrame) and its column of names, or a Dataset such as a store.
        If the store's hours begin at another minute than UTC's, the result is on those hours.
    coordinates
        The sites' columns of longitude and latitude, if they are not called that, or lon and lat.
    method
        "linear" interpolates between the four points around a site, leaving out any that is NaN,
        and takes directions round the circle. Use "nearest" for categories.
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
    table, degrees = site_degrees(sites, site_column, coordinates)
    targets = degrees["target"].values
    raster = isinstance(grid, str | os.PathLike) and Path(grid).suffix.lower() in ENDINGS
    grid = _as_dataset(grid, method)
    around = _around(grid, degrees)
    grid = with_valid_time(grid)
    time = next((key for key in times_in(grid) if grid[key].dims), None)
    time = "time" if time is None and "time" in grid.dims else time
    along = grid[time].dims if time else ()
    # A level, or an ensemble of one member.
    grid = grid.squeeze([d for d, n in grid.sizes.items() if n == 1 and d not in (*around, *along)])
    fields = {name: a.variable for name, a in grid.data_vars.items() if set(around) <= set(a.dims)}
    sampled = xr.Dataset(coords={"target": targets})
    series, stamps = {}, grid[time].variable if time else None
    for name, field in fields.items():
        values = _sample(name, field, around, along, method)
        if stamps is None or values.ndim == 1:
            sampled[name] = values
        else:
            series[name] = _along_time(name, values, grid, time, accumulated, around)
    if unknown := set(accumulated if isinstance(accumulated, Mapping) else ()) - set(series):
        raise unknown_name("variable", min(unknown), series)
    if series:
        sampled = sampled.assign(
            xr.Dataset(dict(zip(series, xr.align(*series.values(), join="outer"), strict=True)))
        )
    sampled = sampled[list(fields)].assign_coords(target=targets)
    # A file that only this machine has must not be left for a cluster's workers to read.
    return (
        sampled.load(scheduler="sync") if raster else _on_the_stores_hours(sampled, table, method)
    )


def _as_dataset(grid: Any, method: str) -> xr.Dataset:
    if isinstance(grid, str | os.PathLike):
        if not (path := Path(grid).expanduser()).is_file():
            raise FileNotFoundError(f"There is no file {grid} on this machine.")
        if path.suffix.lower() in ENDINGS:
            return open_raster(path, method)
        return xr.open_dataset(path.resolve(), chunks={})
    if isinstance(grid, xr.DataArray):
        grid = grid.to_dataset(name=grid.name or "value")
    return unpacked(grid)


def _around(grid: xr.Dataset, sites: xr.Dataset) -> dict[Any, Neighbours]:
    """For each of the grid's two horizontal dimensions, the points on either side of the sites."""
    lon, lat, names = sites["lon"].values, sites["lat"].values, sites["target"].values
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
        dim = _named(ALIASES[axis], grid.indexes, "The grid needs a coordinate of degrees.")
        if np.abs(grid[dim].values).max() > 360:
            raise ValueError(
                "The grid's coordinates are not degrees, and it declares no projection. Declare "
                "one, as with rioxarray's grid.rio.write_crs('EPSG:3035'), or reproject it."
            )
        around[dim] = _neighbours(axis, grid[dim].values, given, names)
    return around


def _along_time(
    name: Any,
    values: xr.Variable,
    grid: xr.Dataset,
    time: Any,
    accumulated: str | Mapping[str, str] | None,
    horizontal: Iterable[Any],
) -> xr.DataArray:
    """A sampled variable over (target, time), stamped with the starts of the periods it is for."""
    starts = None if is_instant(grid[name].attrs) else starts_by_bounds(grid, time)
    stamps = grid[time].variable if starts is None else starts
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
    series = series if index.is_monotonic_increasing else series.sortby("time")
    if series["time"].dtype.kind != "M" or starts is not None:
        return series
    spacing = max(
        float(np.median(np.abs(np.diff(grid[d].values)) if grid.sizes[d] > 1 else [0]))
        for d in horizontal
    )
    one_run = any(grid[d].dtype.kind != "M" for d in stamps.dims) and stamps.squeeze().ndim == 1
    return _to_period_starts(
        name, series, grid[name].attrs, grid.attrs, spacing, one_run, accumulated
    )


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


def site_table(sites: Any, column: str = "station", side: Sequence[str] = ()) -> xr.Dataset:
    """A site table as a Dataset over `target`: its positions and `side`, or else every column."""
    wanted = [*side, *ALIASES["lon"], *ALIASES["lat"]] if side else []
    tally, options = Tally(), Options(side=wanted)
    rows, facts = read_site_table(sites, [column], options, tally)
    if not rows:
        raise ValueError("The site table lists no site.")
    names = Spellings()
    targets = list(dict.fromkeys(map(names.of, rows)))
    facts = [fact._replace(target=names.of(fact.target)) for fact in facts]
    table = side_information(facts, targets, None, options, tally)
    for message in tally.warnings.values():
        warn(message, IngestWarning)
    return table


def site_degrees(
    sites: Any, column: str, coordinates: Sequence[str] | None, whose: str = "sites"
) -> tuple[xr.Dataset, xr.Dataset]:
    """The sites as a Dataset, and another with only their `lon` and `lat`, checked."""
    if coordinates is not None:
        check_coordinates(coordinates)
    if not isinstance(sites, xr.Dataset):
        sites = site_table(sites, column, coordinates or ["lon"])
    sites = with_targets(sites)
    labels = np.array([str(label) for label in sites["target"].values], object)
    degrees = xr.Dataset(coords={"target": labels})
    for axis, given in zip(ALIASES, coordinates or (None, None), strict=True):
        advice = f"Name the {whose}' two columns of degrees with coordinates=."
        own = sites[_named([given] if given else ALIASES[axis], sites.variables, advice)]
        if own.dims != ("target",) or own.dtype.kind not in "fiu":
            raise ValueError(f"{own.name!r} must hold one number of degrees for each site.")
        if np.isnan(values := own.values.astype(float)).any():
            raise ValueError(f"There is no {own.name!r} for {listing(labels[np.isnan(values)])}.")
        degrees[axis] = "target", values
    return sites, degrees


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
    """NaN for a code such as -9999, which a raster may hold without declaring it."""
    if values.dtype.kind not in "fi" or not (values <= -999).any():
        return values
    codes = [code for code in find_codes(values) if code <= -999]
    return np.where(np.isin(values, codes), np.nan, values) if codes else values


def _between_corners(points: np.ndarray, corners: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if len(corners) == 1:
        values = points[corners[0]]
        return _without_codes(values) if values.dtype.kind == "f" else values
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


def _to_period_starts(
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
