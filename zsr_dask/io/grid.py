"""Values of a gridded Dataset, such as a reanalysis or an elevation raster, at sites."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import dask.array as da
import numpy as np
import xarray as xr
from scipy.sparse import csr_array

from zsr_dask._checks import check_choice, listing, unknown_name
from zsr_dask.data.globe import check_coordinates
from zsr_dask.io.ingest.names import Spellings
from zsr_dask.io.ingest.options import as_list
from zsr_dask.io.ingest.sheet import fold
from zsr_dask.io.ingest.sites import read_site_table, side_information
from zsr_dask.io.ingest.summary import IngestWarning, Tally

_ALIASES = {
    "lon": ["lon", "longitude", "long", "lng", "site_longitude", "x"],
    "lat": ["lat", "latitude", "site_latitude", "y"],
}

# The grid points on either side of each site, and the weight of the second.
Neighbours = tuple[np.ndarray, np.ndarray, np.ndarray]

_CHUNK_VALUES = 2**19


def sample_grid(
    grid: xr.Dataset,
    sites: Any,
    *,
    site_column: str = "station",
    coordinates: Sequence[str] | None = None,
    method: Literal["linear", "nearest"] = "linear",
) -> xr.Dataset:
    """The variables of a longitude-latitude grid at some sites, as a lazy Dataset.

    A variable with a time dimension gives (target, time) features, and one without gives
    (target,) side information. `sites` is a site table (a file or a DataFrame whose
    `site_column` names the sites) or a Dataset such as a store. `coordinates` names its columns of
    longitude and latitude, if they are not called that, or lon and lat.

    "linear" interpolates between the four points around a site, leaving out any that is NaN.
    Use "nearest" for categories and for directions in degrees.
    """
    check_choice("method", method, ["linear", "nearest"])
    if coordinates is not None:
        check_coordinates(coordinates)
    lon, lat = coordinates or (None, None)
    table = sites if isinstance(sites, xr.Dataset) else _site_table(sites, site_column, lon, lat)
    grid = grid.to_dataset(name=grid.name or "value") if isinstance(grid, xr.DataArray) else grid
    targets = np.array([str(label) for label in table["target"].values], object)
    around = {}
    for axis, column in [("lon", lon), ("lat", lat)]:
        dim = _named(axis, None, grid.indexes, "The grid needs a coordinate of degrees.")
        advice = "Name the sites' two columns of degrees with coordinates=."
        degrees = table[_named(axis, column, table.variables, advice)]
        around[dim] = _neighbours(axis, grid[dim].values, degrees, targets)
    grid = _with_time(grid, set(around))
    sampled = {
        name: _sample(name, array.variable, around, method)
        for name, array in grid.data_vars.items()
        if set(around) <= set(array.dims)
    }
    coords = {"target": targets} | ({"time": grid["time"].values} if "time" in grid.dims else {})
    return xr.Dataset(sampled, coords)


def _site_table(sites: Any, column: str, lon: str | None, lat: str | None) -> xr.Dataset:
    wanted = [*(as_list(lon) or _ALIASES["lon"]), *(as_list(lat) or _ALIASES["lat"])]
    tally = Tally()
    listed, facts = read_site_table(sites, [column], side=wanted, tally=tally)
    names = Spellings()
    targets = list(dict.fromkeys(map(names.of, listed)))
    facts = [fact._replace(target=names.of(fact.target)) for fact in facts]
    table = side_information(facts, targets, None, tally)
    for message in tally.warnings.values():
        warnings.warn(message, IngestWarning, stacklevel=3)
    return table


def _named(axis: str, given: str | None, names: Iterable[Any], advice: str) -> Any:
    folded = {fold(name): name for name in names}
    for name in [fold(given)] if given else _ALIASES[axis]:
        if name in folded:
            return folded[name]
    raise ValueError(f"{unknown_name('coordinate', given or axis, folded.values())} {advice}")


def _with_time(grid: xr.Dataset, horizontal: set[Any]) -> xr.Dataset:
    """Call the dimension of dates "time" (ERA5 has "valid_time"), and drop those of length one."""
    dated = [dim for dim in grid.dims if grid[dim].dtype.kind == "M"]
    if dated and "time" not in grid.dims:
        grid = grid.drop_vars("time", errors="ignore").rename({dated[0]: "time"})
    kept = {*horizontal, "time"}
    return grid.squeeze([dim for dim, size in grid.sizes.items() if size == 1 and dim not in kept])


def _neighbours(
    axis: str, points: np.ndarray, sites: xr.DataArray, names: np.ndarray
) -> Neighbours:
    if sites.dims != ("target",) or sites.dtype.kind not in "fiu":
        raise ValueError(f"{sites.name!r} must hold one number of degrees for each site.")
    given = sites.values.astype(float)
    if np.isnan(given).any():
        raise ValueError(f"There is no {sites.name!r} for {listing(names[np.isnan(given)])}.")
    if np.abs(points).max() > 360:
        raise ValueError("The grid's coordinates are not degrees. Reproject it to them first.")
    # Single precision moves a point, and a site on the grid's edge must not fall off it.
    slack = 4e-5 if points.dtype == np.float32 else 1e-9
    points, at = points.astype(float), given
    ordered, order = np.unique(points % 360 if axis == "lon" else points, return_index=True)
    if axis == "lon":
        # The grid starts after its widest gap, wherever its own numbering jumps.
        gaps = np.diff(ordered, append=ordered[0] + 360)
        start = (int(gaps.argmax()) + 1) % len(order)
        order, west = np.roll(order, -start), ordered[start]
        ordered = (np.roll(ordered, -start) - west) % 360
        at = np.where(np.abs(given) <= 360, (given - west + slack) % 360 - slack, np.inf)
        if len(gaps) > 2 and gaps.max() < 1.5 * np.median(gaps):  # It goes round the world.
            order, ordered = np.append(order, order[0]), np.append(ordered, 360)
    if (outside := (at < ordered[0] - slack) | (at > ordered[-1] + slack)).any():
        raise ValueError(
            f"Outside the grid: {listing(names[outside])}. The first has {axis} "
            f"{given[outside][0]:g}, and the grid runs from {points[order[0]]:g} to "
            f"{points[order[-1]]:g}. Use a larger grid, or check that lon and lat are not swapped."
        )
    position = np.interp(at, ordered, np.arange(len(ordered)))
    before = position.astype(int)
    return order[before], order[np.minimum(before + 1, len(order) - 1)], position - before


def _sample(
    name: Any, field: xr.Variable, around: dict[Any, Neighbours], method: str
) -> xr.Variable:
    if extra := set(field.dims) - {*around, "time"}:
        raise ValueError(
            f"{name!r} also has the dimension {listing(extra)}. Select one level first."
        )
    if field.chunks is None:  # It may be a large file that xarray has not read yet.
        field = field.chunk(
            {dim: "auto" if dim == "time" or field.ndim == 2 else -1 for dim in field.dims}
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
    times = "t" * (picked.ndim - 1)
    series = picked.data.rechunk({0: -1, 1: "auto"} if times else -1)
    chunks = (-1, max(1, _CHUNK_VALUES // (series.chunksize[1] if times else 1)))
    values = da.blockwise(
        _between_corners,
        "s" + times,
        *(series, "p" + times),
        *(da.from_array(corners.reshape(weights.shape), chunks), "cs"),
        *(da.from_array(weights, chunks), "cs"),
        concatenate=True,
        meta=np.empty((0,) * picked.ndim, dtype),
    )
    kept = {
        key: field.attrs[key]
        for key in ("units", "long_name", "standard_name")
        if key in field.attrs
    }
    return xr.Variable(("target", *picked.dims[1:]), values, kept)


def _between_corners(points: np.ndarray, corners: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if len(corners) == 1:
        return points[corners[0]]
    used, columns = np.unique(corners, return_inverse=True)
    shares = csr_array((weights.ravel(), (np.indices(weights.shape)[1].ravel(), columns.ravel())))
    present = ~np.isnan(values := points[used])
    total = shares @ present
    mean = shares @ np.where(present, values, 0) / np.where(total, total, np.nan)
    return mean.astype(points.dtype if points.dtype.kind == "f" else float)
