"""How much of a layer lies around each site: a sum of its parts, weighted by their distance.

A site is measured in its own UTM zone. Where few parts are in reach, they are summed one by one.
Elsewhere the layer is burnt into a grid, which is convolved with the weights and interpolated.
The grid's nodes are multiples of its spacing, and the choice between the two ways depends only on
the layer and the distance. So a site's description never depends on the other sites.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft
from scipy.spatial import KDTree

from zsr_dask.cluster.executor import Executor
from zsr_dask.data.sites import EARTH_RADIUS_KM, positions
from zsr_dask.io.gis import WGS84, read_crs
from zsr_dask.io.layer_files import Amounts, Box, Raster, Shapes, in_squares, reproject
from zsr_dask.io.rasters import maps_library

# Decaying weights stop at this many scales, beyond which lies 0.3% of their total.
_SCALES_REACHED = 8
# The nodes along a tile's side, the tiles along a task's, and the most sites in a task.
_TILE, _TILES, _SITES = 256, 8, 2**17
# Lines are summed piece by piece up to this reach in metres, and points up to this many in reach.
_LINES_REACH, _POINTS_IN_REACH = 300, 500
# A polygon is burnt at this many samples along each side of a node's square. With an even
# number, no sample lies on an edge at a round coordinate, where two polygons would both claim it.
_SAMPLES = 6

# For each class that is present, its amounts at the nodes of a window, over (north, east).
Images = Iterable[tuple[int, np.ndarray]]


@dataclass(frozen=True)
class Neighbourhood:
    """A circle of this radius, or weights that decay as exp(-distance / metres)."""

    metres: float
    circle: bool

    @property
    def reach(self) -> float:
        return self.metres * (1 if self.circle else _SCALES_REACHED)

    def spacing(self, kind: str) -> float:
        """The grid's spacing. Thin shapes need a finer one than areas do."""
        if kind in ("points", "lines"):
            return self.metres / (32 if self.circle else 4)
        return self.metres / (12 if self.circle else 3)

    def weights(self, distances: np.ndarray) -> np.ndarray:
        """The weights at distances that are in reach."""
        return np.ones_like(distances) if self.circle else np.exp(-distances / self.metres)

    def kernel(self, spacing: float) -> np.ndarray:
        """The weights at the nodes around one. A node on the rim counts in part."""
        steps = np.arange(-(most := round(self.reach / spacing)), most + 1)
        distances = np.hypot(*np.meshgrid(steps, steps))
        return self.weights(distances * spacing) * (most + 0.5 - distances).clip(0, 1)


class Zone(NamedTuple):
    """The sites in one UTM zone: its projection, their numbers, and their positions in it."""

    crs: Any
    sites: np.ndarray
    xy: np.ndarray


def zones_of(degrees: np.ndarray, sites: np.ndarray) -> list[Zone]:
    """These rows of longitude and latitude, by zone. Southern northings are negative."""
    numbers = ((degrees[sites, 0] + 180) // 6 % 60).astype(int) + 1
    members = {read_crs(32600 + int(n)): sites[numbers == n] for n in np.unique(numbers)}
    return [Zone(crs, at, reproject(degrees[at], WGS84, crs)) for crs, at in members.items()]


def _box_around(xy: np.ndarray, margin: float) -> Box:
    (west, south), (east, north) = xy.min(axis=0) - margin, xy.max(axis=0) + margin
    return west, south, east, north


@dataclass(frozen=True, eq=False)
class _Window:
    """The nodes from `first` to `last`, east and north, of the grid with this spacing."""

    first: np.ndarray
    last: np.ndarray
    spacing: float

    @property
    def shape(self) -> tuple[int, int]:
        width, height = self.last - self.first + 1
        return height, width

    @property
    def box(self) -> Box:
        return _box_around(np.array([self.first, self.last]) * self.spacing, self.spacing / 2)

    def corners(self, xy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The four nodes around each position, numbered along rows, and their bilinear weights."""
        before, beyond = np.divmod(xy / self.spacing, 1)
        (column, row), (u, v) = (before.astype(int) - self.first).T, beyond.T
        width = self.shape[1]
        nodes = row * width + column + np.array([[0], [1], [width], [width + 1]])
        return nodes, np.array([(1 - u) * (1 - v), u * (1 - v), (1 - u) * v, u * v])

    def burn(self, parts: Amounts) -> dict[int, np.ndarray]:
        """Share each amount between the four nodes around it."""
        x, y = (parts.xy / self.spacing).T
        kept = (x >= self.first[0]) & (x < self.last[0]) & (y >= self.first[1]) & (y < self.last[1])
        present, classes = np.unique(parts.classes[kept], return_inverse=True)
        nodes, shares = self.corners(parts.xy[kept])
        size = self.shape[0] * self.shape[1]
        nodes, shares = nodes + size * classes, shares * parts.amounts[kept]
        images = np.bincount(nodes.ravel(), shares.ravel(), size * len(present))
        return dict(zip(present.tolist(), images.reshape(-1, *self.shape), strict=True))


def _pieces_of_lines(
    lines: np.ndarray, longest: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The middle and the length of each short piece of some lines, and the number of its line."""
    shapely = maps_library("shapely")
    xy, line = shapely.get_coordinates(shapely.segmentize(lines, longest), return_index=True)
    joined = line[1:] == line[:-1]
    starts, ends = xy[:-1][joined], xy[1:][joined]
    return (starts + ends) / 2, np.hypot(*(ends - starts).T), line[1:][joined]


@dataclass(frozen=True, eq=False)
class _Nearby:
    """The shapes near one task's sites, in their zone's projection."""

    kind: str
    shapes: np.ndarray
    classes: np.ndarray
    weights: np.ndarray
    spacing: float
    # Whether polygons count by the area that they cover, so that an overlap counts once.
    cover: bool

    @cached_property
    def _edges(self) -> np.ndarray:
        return maps_library("shapely").bounds(self.shapes).T

    @cached_property
    def _is_small(self) -> np.ndarray:
        """Which polygons might slip between the samples, and so count as points."""
        west, south, east, north = self._edges
        return np.hypot(east - west, north - south) < 1.5 * self.spacing

    @cached_property
    def parts(self) -> Amounts:
        """Points, short pieces of lines, or small polygons."""
        shapely = maps_library("shapely")
        if self.kind == "points":
            return Amounts(shapely.get_coordinates(self.shapes), self.classes, self.weights)
        if self.kind == "lines":
            xy, lengths, line = _pieces_of_lines(self.shapes, self.spacing)
            return Amounts(xy, self.classes[line], lengths * self.weights[line])
        small = self.shapes[self._is_small]
        amounts = shapely.area(small) * self.weights[self._is_small]
        xy = shapely.get_coordinates(shapely.centroid(small))
        return Amounts(xy, self.classes[self._is_small], amounts)

    def images(self, window: _Window) -> Images:
        yield from window.burn(self.parts).items()
        if self.kind != "polygons":
            return
        shapely, rasterio = maps_library("shapely"), maps_library("rasterio")
        (west, south, east, north), edges = window.box, self._edges
        near = (edges[0] < east) & (edges[1] < north) & (edges[2] > west) & (edges[3] > south)
        rows = np.flatnonzero(near & ~self._is_small)
        clipped = shapely.clip_by_rect(self.shapes[rows], *window.box)
        rows, clipped = rows[filled := shapely.area(clipped) > 0], clipped[filled]
        (height, width), step = window.shape, window.spacing / _SAMPLES
        for number in np.unique(self.classes[rows]):
            chosen = self.classes[rows] == number
            samples = maps_library("rasterio.features").rasterize(
                zip(clipped[chosen], self.weights[rows[chosen]], strict=True),
                (height * _SAMPLES, width * _SAMPLES),
                transform=rasterio.Affine(step, 0, west, 0, step, south),
                merge_alg=rasterio.enums.MergeAlg["replace" if self.cover else "add"],
                dtype="uint8" if self.cover else "float32",
            )
            summed = samples.reshape(height, _SAMPLES, -1).sum(axis=1, dtype=np.float32)
            yield number, summed.reshape(height, width, _SAMPLES) @ np.full(_SAMPLES, step**2)


def _convolve(
    xy: np.ndarray, images_of: Any, kernel: np.ndarray, spacing: float, classes: int
) -> np.ndarray:
    """The weighted sums over (class, site), from the images of one tile's window at a time."""
    sums, half = np.zeros((classes, len(xy))), len(kernel) // 2
    for sites in in_squares(xy, _TILE * spacing):
        before = np.floor(xy[sites] / spacing).astype(int)
        inner = _Window(before.min(axis=0), before.max(axis=0) + 1, spacing)
        # One node more, since the outermost lack the amounts from beyond them.
        window = _Window(inner.first - half - 1, inner.last + half + 1, spacing)
        nodes, shares = inner.corners(xy[sites])
        rows, columns = np.divmod(nodes, inner.shape[1])
        shape = [fft.next_fast_len(size, real=True) for size in window.shape]
        # The same sums come quicker from their definition if the sites are few.
        few = nodes.size * kernel.size < 10 * shape[0] * shape[1]
        spectrum = None if few else fft.rfft2(kernel, shape)
        for number, image in images_of(window):
            if few:
                around = sliding_window_view(image, kernel.shape)[rows + 1, columns + 1]
                values = np.tensordot(around, kernel)
            else:
                whole = fft.irfft2(fft.rfft2(image, shape) * spectrum, shape)
                values = whole[rows + len(kernel), columns + len(kernel)]
                # The transform's rounding must not pass for a trace of something.
                values[np.abs(values) < 1e-12 * np.abs(whole).max()] = 0
            sums[number, sites] += (shares * values).sum(axis=0)
    return sums


def _sum_pairs(xy: np.ndarray, parts: Amounts, around: Neighbourhood, classes: int) -> np.ndarray:
    """The weighted sums over (class, site), from each pair of a site and a part in its reach."""
    sums, tree = [], KDTree(parts.xy)
    for start in range(0, len(xy), 1024):
        sites = KDTree(xy[start : start + 1024])
        pairs = sites.sparse_distance_matrix(tree, around.reach, output_type="ndarray")
        amounts = parts.amounts[pairs["j"]] * around.weights(pairs["v"])
        cells = parts.classes[pairs["j"]] * sites.n + pairs["i"]
        sums.append(np.bincount(cells, amounts, classes * sites.n).reshape(classes, -1))
    return np.hstack(sums)


def _measure_shapes(
    xy: np.ndarray, nearby: _Nearby, around: Neighbourhood, classes: int, in_pairs: bool
) -> np.ndarray:
    if in_pairs:
        return _sum_pairs(xy, nearby.parts, around, classes).astype(np.float32)
    kernel = around.kernel(nearby.spacing)
    sums = _convolve(xy, nearby.images, kernel, nearby.spacing, classes)
    if nearby.cover:
        sums = np.minimum(sums / (kernel.sum() * nearby.spacing**2), 1)
    return sums.astype(np.float32)


def _measure_raster(
    xy: np.ndarray, raster: Raster, crs: Any, around: Neighbourhood, amounts: bool
) -> np.ndarray:
    """The sum of a raster of amounts. Of any other, the mean or shares where it has data."""
    spacing, classes = around.spacing("raster"), len(raster.class_names)

    def images(window: _Window) -> Images:
        burnt: dict[int, Any] = {}
        for centres, areas, values, share in raster.samples(file, window.box, crs, spacing):
            numbers = raster.classes_of(values)
            if amounts:
                parts = [Amounts(centres, numbers, values * share)]
            elif raster.codes is None:
                parts = [Amounts(centres, numbers, values * areas)]
                parts.append(Amounts(centres, numbers + 1, areas))
            else:  # What is in no class goes into one more, after the others.
                parts = [Amounts(centres, numbers % (classes + 1), areas)]
            for part in parts:
                burnt |= {n: burnt.get(n, 0) + image for n, image in window.burn(part).items()}
        return burnt.items()

    with raster.opened() as file:
        sums = _convolve(xy, images, around.kernel(spacing), spacing, classes + 1)
    if not amounts:
        sums /= sums[-1] if raster.codes is None else sums.sum(axis=0)
    return sums[:-1].astype(np.float32)


def _sums_in_pairs(shapes: Shapes, around: Neighbourhood) -> bool:
    """Whether few enough parts of a layer are in a site's reach to be summed one by one."""
    if shapes.kind != "points":
        return shapes.kind == "lines" and around.reach <= _LINES_REACH
    lon, lat = reproject(shapes.shapes.get_coordinates().to_numpy(), shapes.crs, WGS84).T
    points = positions(xr.Dataset({"x": ("target", lon), "y": ("target", lat)}), ["x", "y"])
    sample, reach = points[:: len(points) // 200 + 1], around.reach / (1000 * EARTH_RADIUS_KM)
    counts = KDTree(points).query_ball_point(sample, reach, return_length=True)
    return counts.mean() <= _POINTS_IN_REACH


def _tasks(xy: np.ndarray, spacing: float) -> Iterator[np.ndarray]:
    for sites in in_squares(xy, _TILES * _TILE * spacing):
        by_tile = sites[np.concatenate(in_squares(xy[sites], _TILE * spacing))]
        yield from np.array_split(by_tile, -(-len(sites) // _SITES))


def measure(
    content: Shapes | Raster,
    weighted: bool,
    zone: Zone,
    neighbourhoods: list[Neighbourhood],
    executor: Executor,
) -> Iterator[tuple[Neighbourhood, np.ndarray, np.ndarray]]:
    """Yield a neighbourhood, some of the sites' numbers, and their values over (class, site)."""
    shapely = maps_library("shapely")
    if isinstance(content, Shapes) and neighbourhoods:
        furthest = max(around.reach for around in neighbourhoods)
        rows, shapes = content.near(_box_around(zone.xy, 1.3 * furthest), zone.crs)
        rows, shapes = rows[counted := content.classes[rows] >= 0], shapes[counted]
        tree = shapely.STRtree(shapes)
    for around in neighbourhoods:
        spacing, group = around.spacing(content.kind), uuid4().hex
        tasks, handles = list(_tasks(zone.xy, spacing)), []
        in_pairs = isinstance(content, Shapes) and _sums_in_pairs(content, around)
        for sites in tasks:
            xy = zone.xy[sites]
            if isinstance(content, Raster):
                call: Any = _measure_raster, xy, content, zone.crs, around, weighted
            else:
                near = np.sort(
                    tree.query(shapely.box(*_box_around(xy, around.reach + 3 * spacing)))
                )
                classes, weights = content.classes[rows[near]], content.weights[rows[near]]
                cover = content.kind == "polygons" and not weighted
                nearby = _Nearby(content.kind, shapes[near], classes, weights, spacing, cover)
                call = _measure_shapes, xy, nearby, around, len(content.class_names), in_pairs
            handles.append(executor.submit(*call, group=group))
        for number, values in executor.completed(handles):
            yield around, zone.sites[tasks[number]], values
