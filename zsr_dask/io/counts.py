"""Bringing a layer's amounts, such as people, to cells or sites, with their total kept."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple, overload

import numpy as np
import pandas as pd
import xarray as xr
from scipy.spatial import KDTree

from zsr_dask._checks import warn
from zsr_dask.io.cells import Cells
from zsr_dask.io.gis import WGS84, read_crs
from zsr_dask.io.layer_files import (
    Box,
    Raster,
    Shapes,
    boxes_in,
    class_name,
    east_of,
    ground_areas,
    metres_per_unit,
    reproject,
)
from zsr_dask.io.layers import Layer, degrees_of, layer_name, read_content, values_of_shapes
from zsr_dask.io.rasters import maps_library
from zsr_dask.io.sites import read_sites
from zsr_dask.io.surroundings import zones_of

NO_ZONE = "in no zone"
# A grid is of the layer's own area if this share of the total lies in its cells or beside them.
_COVERED = 0.99
# The cells beyond a grid that are searched for such amounts, and the cuts along a cell's side
# with which a pixel is shared out.
_MARGIN, _CUTS = 5, 10
# The cuts along a cell's side that keep pixels apart, where zones meet in that cell.
_ZONE_CUTS = 32
# For scattered sites a layer is cut into this many squares along its longer side.
_SQUARES, _WIDEST_METRES = 500, 3e6

# Amounts, and their positions in cells' sides from the grid's south-west corner.
Pieces = Iterator[tuple[np.ndarray, np.ndarray]]


class Amounts(NamedTuple):
    """What a layer of amounts holds, the layer's name, and that of its amounts."""

    content: Shapes | Raster
    layer: str
    name: str


class _Shared(NamedTuple):
    """The pieces of a layer: each one's site by number, its amount, and its position in `crs`."""

    sites: np.ndarray
    amounts: np.ndarray
    xy: np.ndarray
    crs: Any


@overload
def count_in_cells(cells: Any, layer: Layer, zones: None = None) -> xr.DataArray: ...
@overload
def count_in_cells(cells: Any, layer: Layer, zones: Layer) -> pd.Series: ...
def count_in_cells(cells: Any, layer: Layer, zones: Layer | None = None) -> Any:
    """How much of a layer's `weight`, such as people, each cell holds.

    A polygon's amount is spread evenly over it, and so is a pixel's. Points with no weight are
    counted.

    Parameters
    ----------
    cells
        Those of `grid_sites`. If they are of the layer's own area, its total is kept: what lies
        just outside their stepped outline goes to the nearest one. If the layer reaches further,
        that part is left out, with a warning. Other sites each take what is nearest to them.
    layer
        Polygons with a `weight`, points, or a raster of amounts per pixel.
    zones
        Polygons whose `value` is the column of their names. A cell's amount is then split
        between the zones that it reaches into.

    Returns
    -------
    xarray.DataArray or pandas.Series
        Over `target`, named after the weight or else the layer. With `zones`, a Series indexed by
        cell and zone, which `model.exposure` takes as its weights.

    Examples
    --------
    >>> import geopandas, shapely
    >>> from zsr_dask import grid_sites
    >>> town = {"people": [600], "geometry": [shapely.box(4, 51, 4.03, 51.02)]}
    >>> census = Layer(geopandas.GeoDataFrame(town, crs=4326), weight="people")
    >>> count_in_cells(grid_sites((4, 51, 4.04, 51.02), 0.02), census).values.round()
    array([400., 200.])
    """
    amounts = read_amounts(layer)
    return share_out(read_sites(cells, side=[]), amounts, read_zones(zones) if zones else None)


def read_amounts(layer: Layer) -> Amounts:
    """The contents of a layer that `count_in_cells` can count."""
    if not isinstance(layer, Layer) or layer.classes:
        raise ValueError("Give one Layer with no classes, such as Layer(path, weight='people').")
    content = read_content(layer, amounts=True)
    name = layer_name(layer, content)
    if content.kind == "lines" or (content.kind == "polygons" and not layer.weight):
        raise ValueError(
            f"The layer {name!r} must be points, a raster, or polygons with their amounts named, "
            "as in weight='people'."
        )
    return Amounts(content, name, layer.weight if isinstance(layer.weight, str) else name)


def share_out(sites: xr.Dataset, amounts: Amounts, zones: Shapes | None) -> Any:
    """`count_in_cells`, from layers that have been read."""
    (content, layer, name), grid = amounts, Cells.named(sites)
    if grid:
        shared = _in_cells(grid, content, zones)
    else:
        shared = _at_nearest(degrees_of(sites), content, zones)
    counts = np.bincount(shared.sites, shared.amounts, sites.sizes["target"])
    if content.total and not counts.any():
        raise ValueError(f"Nothing of the layer {layer!r} lies in these cells. Check their area.")
    if counts.sum() < 0.999 * content.total:
        warn(
            f"The cells hold {counts.sum():,.0f} of the {content.total:,.0f} in the layer "
            f"{layer!r}. The rest lies outside them."
        )
    if not zones:
        return xr.DataArray(counts, {"target": sites["target"].values}, name=name)
    zone = zone_names(zones, reproject(shared.xy, shared.crs, WGS84))
    split = pd.Series(shared.amounts, name=name).groupby([shared.sites, zone]).sum()
    numbers, zone = (split.index.get_level_values(level) for level in (0, 1))
    levels = [sites.get_index("target")[numbers], zone]
    return split.set_axis(pd.MultiIndex.from_arrays(levels, names=["target", "zone"]))


def read_zones(zones: Layer) -> Shapes:
    """The named polygons of a layer of zones."""
    if isinstance(zones, Layer) and zones.value:
        plain = not (zones.classes or zones.weight or zones.scales or zones.radii)
        if (
            plain
            and isinstance(shapes := read_content(zones), Shapes)
            and shapes.kind == "polygons"
        ):
            return shapes
    raise ValueError(
        "The layer of zones is of polygons. It takes the column of their names as its value, and "
        "no classes, weight, scales or radii."
    )


def zone_names(zones: Shapes, degrees: np.ndarray) -> np.ndarray:
    """The name of the zone that holds each position, or `NO_ZONE`."""
    assert zones.values is not None
    xy, everywhere = reproject(degrees, WGS84, zones.crs), np.arange(len(degrees))
    names = pd.Series(values_of_shapes(zones, zones.values, degrees, xy, everywhere))
    if names.dtype.kind == "f":  # Zones may be numbered.
        names = names.map(class_name, na_action="ignore").astype(object)
    return names.where(names.notna() & (names != "none"), NO_ZONE).to_numpy(object)


def _together(pieces: Pieces) -> tuple[np.ndarray, np.ndarray]:
    xy, amounts = map(np.concatenate, zip((np.empty((0, 2)), np.empty(0)), *pieces, strict=True))
    return xy[amounts != 0], amounts[amounts != 0]


def _in_cells(grid: Cells, content: Shapes | Raster, zones: Shapes | None) -> _Shared:
    (height, width), sides = grid.shape, np.array([grid.width, grid.height])
    size, corner = np.array([width, height]), np.array([grid.west, grid.north - height * sides[1]])
    squares = np.column_stack([grid.columns, height - 1 - grid.rows])
    numbering = np.array([1, width + 4 * _MARGIN])
    crs, start = read_crs(grid.crs), corner - _MARGIN * sides
    xy, amounts = _together(_pieces(content, zones, crs, start, sides, size + 2 * _MARGIN, _CUTS))
    xy -= _MARGIN
    cell = pd.Index(squares @ numbering).get_indexer(np.floor(xy).astype(int) @ numbering)
    if (lost := cell < 0).any() and amounts.sum() >= _COVERED * content.total:
        tree = KDTree(squares + 0.5)
        # A cell is dropped if its centre is outside the area, so a straight edge sheds half a cell
        # at most. A ragged one may shed whole cells.
        reach = 1.5 if len(squares) < size.prod() else 0.99
        beside = tree.query(xy[lost], p=np.inf)[0] < reach
        if amounts[~lost].sum() + amounts[lost][beside].sum() >= _COVERED * content.total:
            cell[lost] = tree.query(xy[lost])[1]
    kept = cell >= 0
    return _Shared(cell[kept], amounts[kept], corner + xy[kept] * sides, crs)


def _at_nearest(degrees: np.ndarray, content: Shapes | Raster, zones: Shapes | None) -> _Shared:
    zone = max(zones_of(degrees, np.arange(len(degrees))), key=lambda zone: len(zone.sites))
    ((west, south, east, north),) = boxes_in(crs := zone.crs, content.bounds, content.crs)
    if not (span := max(east - west, north - south, 1)) < _WIDEST_METRES:
        raise ValueError(
            f"A layer that is shared between sites can be {_WIDEST_METRES / 1000:,.0f} km wide at "
            "most. Clip it to the sites' area."
        )
    side = span / _SQUARES
    corner = np.array([west, south]) - side
    tree = KDTree((reproject(degrees, WGS84, crs) - corner) / side)
    sides, size = np.full(2, side), np.full(2, _SQUARES + 2)
    xy, amounts = _together(_pieces(content, zones, crs, corner, sides, size, cuts=1))
    return _Shared(tree.query(xy)[1], amounts, corner + xy * side, crs)


def _pieces(
    content: Shapes | Raster,
    zones: Shapes | None,
    crs: Any,
    corner: np.ndarray,
    sides: np.ndarray,
    size: np.ndarray,
    cuts: int,
) -> Pieces:
    """The layer's part in a grid of `size` columns and rows, cut along cells and zones."""
    shapely = maps_library("shapely")
    box: Box = (*corner, *(corner + size * sides))

    def in_grid(xy: np.ndarray) -> np.ndarray:
        middle = (box[0] + box[2]) / 2
        return ((east_of(middle - 180, xy) if crs.is_geographic else xy) - corner) / sides

    outlines = zones.near(box, crs)[1] if zones else np.empty(0, object)
    outlines = shapely.transform(outlines, in_grid)
    if isinstance(content, Raster):
        borders = shapely.boundary(outlines)
        spacing = sides.min() * metres_per_unit(crs) / cuts
        with content.opened() as file:
            for centres, _, values, share in content.samples(file, box, crs, spacing):
                xy = in_grid(centres)
                kept = ((xy >= 0) & (xy < size)).all(axis=1)
                group = _pixel_groups(xy[kept], size[0], borders)
                sums = [np.bincount(group, along) for along in xy[kept].T]
                middles = np.column_stack(sums) / np.bincount(group)[:, None]
                yield middles, np.bincount(group, values[kept] * share)
        return
    rows, shapes = content.near(box, crs)
    if content.kind == "points":
        xy = in_grid(shapely.get_coordinates(shapes))
        kept = ((xy >= 0) & (xy < size)).all(axis=1)
        yield xy[kept], content.weights[rows[kept]]
        return
    polygons = shapely.make_valid(shapely.transform(shapes, in_grid))
    amounts = content.weights[rows] * ground_areas(shapes, crs)
    tree = shapely.STRtree(shapely.make_valid(outlines))
    for polygon, amount in zip(polygons, amounts, strict=True):
        if amount and polygon.area:
            for part in _by_zone(polygon, tree.geometries[np.sort(tree.query(polygon))]):
                for xy, areas in _cut(part, size):
                    yield xy, areas * (amount / polygon.area)


def _pixel_groups(xy: np.ndarray, width: int, borders: np.ndarray) -> np.ndarray:
    """A number for each position: that of its cell, or of a small part of one that zones share."""
    shapely = maps_library("shapely")
    cell, numbers = pd.factorize(xy.astype(int) @ [1, width])
    if not len(borders):
        return cell
    rows, columns = np.divmod(numbers, width)
    squares = shapely.STRtree(shapely.box(columns, rows, columns + 1, rows + 1))
    crossed = np.isin(cell, squares.query(borders, "intersects")[1])
    part = (xy % 1 * _ZONE_CUTS).astype(int) @ [1, _ZONE_CUTS]
    return pd.factorize(cell * _ZONE_CUTS**2 + part * crossed)[0]


def _by_zone(polygon: Any, zones: np.ndarray) -> Iterator[Any]:
    """A polygon's part in each of these zones in turn, and what lies in none."""
    # Two layers' copies of one border differ by rounding.
    sliver = 1e-6 * polygon.area
    for zone in zones:
        part = polygon.intersection(zone)
        if part.area > polygon.area - sliver:
            break
        if part.area > sliver:
            # The buffer drops any line or point in which the two merely touch.
            yield part.buffer(0)
            polygon = polygon.difference(zone)
    yield polygon


def _cut(polygon: Any, size: np.ndarray) -> Pieces:
    """A point inside, and the area of, a polygon's part in each unit square of a grid."""
    shapely, step = maps_library("shapely"), 64
    left, bottom = np.floor(polygon.bounds[:2]).clip(0, size).astype(int)
    right, top = np.ceil(polygon.bounds[2:]).clip(0, size).astype(int)
    for x, y in product(range(left, right, step), range(bottom, top, step)):
        part = polygon.intersection(shapely.box(x, y, x + step, y + step))
        shapely.prepare(part)
        columns, rows = np.mgrid[x : min(x + step, right), y : min(y + step, top)].reshape(2, -1)
        squares = shapely.box(columns, rows, columns + 1, rows + 1)
        xy, areas = np.column_stack([columns, rows]) + 0.5, 1.0 * shapely.contains(part, squares)
        edge = np.flatnonzero((areas == 0) & shapely.intersects(part, squares))
        pieces = shapely.intersection(squares[edge], part)
        areas[edge] = shapely.area(pieces)
        filled = areas[edge] > 1e-12
        xy[edge[filled]] = shapely.get_coordinates(shapely.point_on_surface(pieces[filled]))
        yield xy[areas > 1e-12], areas[areas > 1e-12]
