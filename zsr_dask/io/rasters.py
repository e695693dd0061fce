"""Rasters: reading a GeoTIFF, placing sites in its projection, and writing one."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

ENDINGS = (".tif", ".tiff")
# The attributes by which CF and GDAL describe a projection.
_PROJECTION = ("crs_wkt", "spatial_ref", "grid_mapping_name")
_PACKING = ("_FillValue", "missing_value", "scale_factor", "add_offset")
_TILE = 2048
MAX_BANDS = 65_535  # The format counts them in 16 bits.
# Of a cell's side: how far rounding may have moved its centre.
_ROUNDING = 0.05
# A grid may have this many cells for each site, as one of islands or of roads does.
_MOST_EMPTY = 1000
_VALUES_WRITTEN = 2**23


def maps_library(name: str) -> Any:
    """One of the libraries of the `maps` extra."""
    try:
        return import_module(name)
    except ImportError as error:
        raise ValueError(
            f"GeoTIFFs and projections need {name} ({error}). Install zsr-dask with its maps extra."
        ) from None


def open_raster(path: str | os.PathLike[str], method: str) -> xr.Dataset:
    """A GeoTIFF as a lazy Dataset. One band is named after the file, several by description."""
    rasterio, rioxarray = maps_library("rasterio"), maps_library("rioxarray")
    with rasterio.open(path) as file:
        if file.crs is None:
            raise ValueError(
                f"{path} does not say what projection it is in. Assign one in a GIS, or with "
                "`gdal_edit -a_srs EPSG:...`."
            )
        if file.transform.b or file.transform.d:
            raise ValueError(f"{path} is rotated. Turn it north up with gdalwarp.")
        has_colours = file.colorinterp[0] == rasterio.enums.ColorInterp.palette
        if has_colours and method != "nearest":
            raise ValueError(
                f"{path} has a colour table, so its numbers stand for categories, which have no "
                "values in between. Sample it with classes=True, or with classes=False if they "
                "are quantities after all."
            )
        legend = {"flag_values": list(file.colormap(1))} if has_colours else {}
        stored = np.dtype(file.dtypes[0])
        stem, descriptions, units = Path(path).stem, file.descriptions, file.units
        packing = list(zip(file.scales, file.offsets, strict=True))
    if len(descriptions) == 1:
        descriptions = [stem]
    elif None in descriptions or len(set(descriptions)) < len(descriptions):
        descriptions = [f"{stem}_{number + 1}" for number in range(len(descriptions))]
    raster = rioxarray.open_rasterio(path, masked=True, cache=False, lock=False)
    raster = raster.chunk(band=1, y=_TILE, x=_TILE)
    bands = {}
    for number, (name, (scale, offset)) in enumerate(zip(descriptions, packing, strict=True)):
        band = raster.isel(band=number, drop=True).astype(float)
        if stored.kind in "iu" and stored.itemsize > 1:
            # The type's last value marks a gap, and could not be told for one once it is scaled.
            band = band.where(np.abs(band) < np.iinfo(stored).max)
        band = band * scale + offset
        band.attrs = legend | ({"units": units[number]} if units[number] else {})
        band.encoding = {"dtype": stored, "scale_factor": scale}
        bands[name] = band
    return xr.Dataset(bands)


def unpacked(grid: xr.Dataset) -> xr.Dataset:
    """The grid with any fill value and scale applied, which rioxarray does only on request."""
    packed = [name for name, one in grid.data_vars.items() if set(_PACKING) & set(one.attrs)]
    decoded = xr.decode_cf(
        xr.Dataset({name: grid.variables[name] for name in packed}),
        decode_times=False,
        decode_coords=False,
        decode_timedelta=False,
    )
    return grid.assign({name: decoded.variables[name] for name in packed})


def projection_of(grid: xr.Dataset) -> dict[Any, Any] | None:
    """The attributes that describe a grid's projection, if it has any."""
    return next((v.attrs for v in grid.variables.values() if set(_PROJECTION) & set(v.attrs)), None)


def project(
    projection: dict[Any, Any], units: str, lon: np.ndarray, lat: np.ndarray
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Positions on WGS 84 as x and y of a grid whose axes have these units, and if in degrees."""
    pyproj = maps_library("pyproj")
    try:
        crs = pyproj.CRS.from_cf(projection)
        x, y = pyproj.Transformer.from_crs("EPSG:4326", crs, always_xy=True).transform(lon, lat)
    except pyproj.exceptions.ProjError as error:
        raise ValueError(f"The grid's projection cannot be used: {error}") from None
    axis = crs.axis_info[0]
    # CF describes a projection in metres even where its axes are in kilometres.
    scale = axis.unit_conversion_factor / 1000 if units.startswith(("km", "kilomet")) else 1
    return x * scale, y * scale, axis.unit_name.startswith("degree")


@dataclass(frozen=True)
class Cells:
    """Where some sites lie in a grid of degrees, whose first row is the northernmost."""

    rows: np.ndarray
    columns: np.ndarray
    west: float
    north: float
    width: float
    height: float

    @classmethod
    def find(cls, lon: np.ndarray, lat: np.ndarray) -> "Cells":
        """The grid that has these centres, in any order. It may have other cells too.

        >>> cells = Cells.find(np.array([4.5, 5.5, 4.5]), np.array([51.5, 51.5, 50.5]))
        >>> cells.rows.tolist(), cells.columns.tolist(), round(cells.west), round(cells.north)
        ([0, 0, 1], [0, 1, 0], 4, 52)
        """
        # The grid starts after the widest gap, so that it may cross any meridian.
        around = np.unique(lon % 360)
        first = around[(np.diff(around, append=around[0] + 360).argmax() + 1) % len(around)]
        if np.ptp(lon) > (across := (lon - first + 1e-9) % 360 - 1e-9).max() + 1e-6:
            lon = first + across
        columns, west, width = _evenly_spaced(lon - 360 * (lon.min() >= 180))
        rows, top, height = _evenly_spaced(-lat)
        width, height = width or height, height or width
        # Scattered sites also lie on a grid, that of their last decimal, but do not touch in it.
        numbers = rows * (stride := columns.max() + 2) + columns
        touching = np.isin(numbers[:, None] + [-1, 1, -stride, stride], numbers).any(axis=1)
        empty = (rows.max() + 1.0) * stride > _MOST_EMPTY * len(numbers)
        if not np.isfinite(width + height) or touching.mean() < 0.5 or empty:
            raise ValueError(
                "A GeoTIFF needs sites at the centres of a regular grid of longitude and latitude, "
                "as grid_sites makes them, with two cells or more. Write other sites to .geojson."
            )
        if len(np.unique(numbers)) < len(numbers):
            raise ValueError("Two sites lie in one cell of the grid. Keep one, or write .geojson.")
        return cls(rows, columns, west - width / 2, height / 2 - top, width, height)


def _evenly_spaced(values: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Each value's number of steps from the least, the least, and the step, or NaN if uneven."""
    distinct, which = np.unique(values, return_inverse=True)
    gaps = np.diff(distinct)
    if not (real := gaps[gaps > 1e-7]).size:
        return np.zeros(len(values), int), float(distinct[0]), 0.0
    steps = np.append(0, np.round(gaps / real[real < 1.5 * real.min()].mean()).cumsum())
    step, least = np.polyfit(steps, distinct, 1)
    regular = np.abs(least + step * steps - distinct).max() <= _ROUNDING * step
    return steps.astype(int)[which], round(least, 11), round(step, 13) if regular else np.nan


def write_raster(
    path: Path,
    cells: Cells,
    values: np.ndarray,
    bands: Iterable[tuple[int, str, str]],
    tags: dict[str, str],
) -> None:
    """Write values over (site, column). Each band is a column, its description and its units."""
    rasterio = maps_library("rasterio")
    columns, descriptions, units = zip(*bands, strict=True)
    height, width = int(cells.rows.max()) + 1, int(cells.columns.max()) + 1
    order = np.argsort(cells.rows, kind="stable")
    starts = np.searchsorted(cells.rows[order], np.arange(height + 1))
    together = min(height, max(1, _VALUES_WRITTEN // (width * len(columns))))
    with rasterio.open(
        path,
        "w",
        driver="GTiff",
        width=width,
        height=height,
        count=len(columns),
        dtype="float32",
        nodata=np.nan,
        crs="EPSG:4326",
        transform=rasterio.Affine(cells.width, 0, cells.west, 0, -cells.height, cells.north),
        interleave="band",
        blockysize=together,
        compress="deflate",
        bigtiff="if_safer",
    ) as file:
        file.descriptions, file.units = descriptions, units
        file.update_tags(**tags)
        for top in range(0, height, together):
            rows = min(together, height - top)
            sites = order[starts[top] : starts[top + rows]]
            block = np.full((len(columns), rows, width), np.nan, np.float32)
            block[:, cells.rows[sites] - top, cells.columns[sites]] = values[sites][:, columns].T
            file.write(block, window=((top, top + rows), (0, width)))
