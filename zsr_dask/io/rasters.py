"""Rasters: reading a GeoTIFF, and placing sites in its projection."""

import os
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
