"""The cells of an assessment's map, with the people and the zone of each."""

import os
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask.cluster.checkpoint import digest
from zsr_dask.evaluation.steps import Steps
from zsr_dask.io.cells import grid_sites, site_positions
from zsr_dask.io.counts import Amounts, share_out, zone_names
from zsr_dask.io.gis import WGS84, layer_crs, read_crs, read_layer
from zsr_dask.io.layer_files import Raster, Shapes
from zsr_dask.io.layers import degrees_of
from zsr_dask.io.rasters import maps_library

# The model may read side information that is named "people" or "zone".
PEOPLE, ZONE = "counted people", "zone of the cell"
# With no resolution given, the area's longer side gets at most this many cells.
_MOST_ACROSS = 200
_ROUND_SIDES = np.outer(10.0 ** np.arange(-5, 7), [1, 2, 5]).ravel().round(5)
# A map of the stations' surroundings reaches this share of their span beyond the outermost.
_MARGIN = 0.05


def cells_of(
    area: Any,
    resolution: float | None,
    crs: Any,
    stations: xr.Dataset,
    layers: list[Shapes | Raster | None],
) -> xr.Dataset:
    """The cells of `area`, or else of the first of `layers` with polygons, or around the stations.

    With no `crs` they are in the polygons' projection, or else in the area's UTM zone.
    """
    geopandas, shapely = maps_library("geopandas"), maps_library("shapely")
    if area is None:
        shapes = (c for c in layers if isinstance(c, Shapes) and c.kind == "polygons")
        area = next((c.shapes.set_crs(c.crs) for c in shapes), None)
    if area is None:
        points = geopandas.GeoSeries.from_xy(*site_positions(stations), crs=WGS84)
        points = points.to_crs(points.estimate_utm_crs() if crs is None else read_crs(crs))
        west, south, east, north = points.total_bounds
        margin = _MARGIN * max(east - west, north - south)
        box = shapely.box(west - margin, south - margin, east + margin, north + margin)
        area = geopandas.GeoSeries([box], crs=points.crs)
    elif isinstance(area, str | os.PathLike):
        area = read_layer(os.fspath(area), "Polygon")
    elif not hasattr(area, "total_bounds"):
        if np.shape(area) != (4,) or np.asarray(area).dtype.kind not in "fiu":
            raise ValueError(f"area is polygons, or (west, south, east, north), not {area!r}.")
        box = geopandas.GeoSeries([shapely.box(*area)])
        area = box.set_crs(layer_crs(box.set_crs(WGS84), crs), allow_override=True)
    area = area.set_crs(layer_crs(area, crs), allow_override=True)
    if crs is None:
        crs = area.estimate_utm_crs() if area.crs.is_geographic else area.crs
    if resolution is None:
        span = np.ptp(area.to_crs(read_crs(crs)).total_bounds.reshape(2, 2), axis=0).max()
        resolution = float(_ROUND_SIDES[_ROUND_SIDES.searchsorted(span / _MOST_ACROSS)])
    return grid_sites(area, resolution, crs=crs)


def sites_digest(sites: xr.Dataset) -> str:
    """A digest of the sites' names and of all that describes them."""
    names = sorted(sites.variables, key=str)
    return digest(names, *(np.asarray(sites[name]) for name in names))


def count_people(
    cells: xr.Dataset, people: Amounts, zones: Shapes | None, steps: Steps
) -> pd.Series:
    """The people of each cell and zone. With no `zones`, every zone's name is missing."""
    needs = sites_digest(cells), people.content.digest, zones and zones.digest

    def count() -> pd.DataFrame:
        counts = share_out(cells, people, zones)
        return (counts if zones else counts.to_series()).rename("people").reset_index()

    table = steps.table("counting people", needs, count)
    if not table["people"].any():
        raise ValueError("The layer of people has nobody in the area. Check its projection.")
    index = pd.MultiIndex.from_frame(table.reindex(columns=["target", "zone"]))
    return table["people"].set_axis(index)


def with_people(cells: xr.Dataset, people: pd.Series) -> xr.Dataset:
    """The cells with the variable `PEOPLE`."""
    counts = people.groupby("target").sum().reindex(cells.get_index("target"), fill_value=0.0)
    return cells.assign({PEOPLE: ("target", counts.to_numpy())})


def with_zones(cells: xr.Dataset, zones: Shapes) -> xr.Dataset:
    """The cells with the variable `ZONE`: the name of the zone that holds each one's centre."""
    return cells.assign({ZONE: ("target", zone_names(zones, degrees_of(cells)))})
