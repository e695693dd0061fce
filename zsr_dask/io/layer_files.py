"""What a GIS layer holds, read and checked: shapes or a raster, and the part of it near a place."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from zsr_dask._checks import listing, unknown_name, warn
from zsr_dask.cluster.checkpoint import digest
from zsr_dask.io.fetching import local_file
from zsr_dask.io.gis import WGS84, is_layer, layer_crs, read_crs, read_layer
from zsr_dask.io.ingest.files import Request, expand, reading, tables
from zsr_dask.io.ingest.numbers import NumberReader
from zsr_dask.io.ingest.options import Options
from zsr_dask.io.ingest.sheet import clean, fold
from zsr_dask.io.ingest.sites import Fact, facts_in, side_information
from zsr_dask.io.ingest.summary import IngestWarning, Tally
from zsr_dask.io.rasters import maps_library
from zsr_dask.io.sites import DEGREES, EASTINGS

MAX_CLASSES = 100
# West, south, east and north.
Box = tuple[float, float, float, float]
Groups = Mapping[str, Sequence[str]]

_KINDS = ("points", "lines", "polygons")
_TABLES = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods")
_POSITIONS = [list(pair) for names in (DEGREES, EASTINGS) for pair in product(*names)]
_METRES_PER_DEGREE = 111_195
_PIXELS_READ, _BLOCK = 2**22, 512


class Amounts(NamedTuple):
    """Amounts at points, such as pieces of road, each with the number of its class."""

    xy: np.ndarray
    classes: np.ndarray
    amounts: np.ndarray


@lru_cache(maxsize=64)
def _transformer(source: Any, target: Any) -> Any:
    return maps_library("pyproj").Transformer.from_crs(source, target, always_xy=True)


def reproject(xy: np.ndarray, source: Any, target: Any) -> np.ndarray:
    """Positions, with east and north along the last axis, in another projection."""
    # pyproj takes an array of one number for that number.
    x, y = xy.ravel() if xy.size == 2 else np.moveaxis(xy, -1, 0)
    return np.stack(_transformer(source, target).transform(x, y), axis=-1).reshape(xy.shape)


def east_of(west: float, degrees: np.ndarray) -> np.ndarray:
    """Positions with their longitudes in the 360° that begin just before `west`."""
    turns = np.floor((degrees[:, 0] - west + 1e-6) / 360)
    return np.column_stack([degrees[:, 0] - 360 * turns, degrees[:, 1]])


def boxes_in(crs: Any, box: Box, box_crs: Any) -> list[Box]:
    """Boxes in `crs` that hold a box of another projection. Longitudes repeat every 360°."""
    west, south, east, north = _transformer(box_crs, crs).transform_bounds(*box)
    if not crs.is_geographic:
        return [(west, south, east, north)]
    east += 360 * (east < west)
    return [(west + turn, south, east + turn, north) for turn in (-360, 0, 360)]


def metres_per_unit(crs: Any) -> float:
    return _METRES_PER_DEGREE if crs.is_geographic else crs.axis_info[0].unit_conversion_factor


def class_name(value: Any) -> str:
    """A class in one spelling, whether a file holds it as text or as a number.

    >>> class_name(111.0), class_name(" Motorway")
    ('111', 'motorway')
    """
    return f"{value:.15g}" if isinstance(value, float | np.floating) else fold(value)


def _number_classes(
    values: Sequence[Any], groups: Groups | None, label: str
) -> tuple[list[str], np.ndarray]:
    """The names of the classes, and the number of each value's class, or -1 if it is left out."""
    spelt = [class_name(value) for value in values]
    if groups is None:
        groups = {name: [name] for name in sorted(set(spelt), key=lambda name: (len(name), name))}
    for group, members in groups.items():
        if not set(members) & set(spelt):
            raise ValueError(
                f"{label}, group {group!r}: {unknown_name('class', members[0], spelt)}"
            )
    if len(groups) > MAX_CLASSES:
        raise ValueError(
            f"{label} has {len(groups):,} classes, and the limit is {MAX_CLASSES}. Join them with "
            "groups=, or use weight= if they are amounts."
        )
    numbers = {name: number for number, members in enumerate(groups.values()) for name in members}
    return list(groups), np.array([numbers.get(name, -1) for name in spelt], int)


@dataclass(frozen=True, eq=False)
class Shapes:
    """Points, lines or polygons. Each array has an entry for each single-part shape.

    `classes` is -1 for a shape in no class. `weights` is an amount at a point, for each metre of
    a line, or for each square metre of a polygon. `values` is what a site takes from its shape.
    """

    kind: str
    crs: Any
    bounds: Box
    digest: str
    class_names: list[str]
    shapes: Any  # a GeoSeries
    classes: np.ndarray
    weights: np.ndarray
    values: np.ndarray | None

    @cached_property
    def total(self) -> float:
        """What all the points or polygons hold."""
        sizes = ground_areas(self.shapes.to_numpy(), self.crs) if self.kind == "polygons" else 1
        return (self.weights * sizes).sum()

    def near(self, box: Box, crs: Any) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the shapes that reach into a box, and those shapes in its projection."""
        shapely = maps_library("shapely")
        boxes = [shapely.box(*edges) for edges in boxes_in(self.crs, box, crs)]
        rows = np.unique(self.shapes.sindex.query(boxes)[1])
        shapes = self.shapes.iloc[rows].to_numpy()
        if self.kind == "polygons" and len(rows):
            # The far side of a continent or an ocean may have no place in a local projection.
            west, south, east, north = shapely.bounds(shapes).T
            vast = np.hypot(east - west, north - south) * metres_per_unit(self.crs) > 2e6
            around = shapely.union_all(shapely.buffer(boxes, 1e4 / metres_per_unit(self.crs)))
            shapes[vast] = _with_short_edges(shapely.intersection(shapes[vast], around), self.crs)
        return rows, shapely.transform(shapes, lambda xy: reproject(xy, self.crs, crs))


def _with_short_edges(shapes: np.ndarray, crs: Any) -> np.ndarray:
    """A long straight edge is a curve in another projection, so it needs more vertices."""
    return maps_library("shapely").segmentize(shapes, 1000 / metres_per_unit(crs))


def read_shapes(
    frame: Any,
    label: str,
    crs: Any,
    columns: Mapping[str, str],
    groups: Groups | None,
) -> Shapes:
    """The shapes of a GeoDataFrame. `columns` names those of "classes", "weight" and "value"."""
    shapely, geopandas = maps_library("shapely"), maps_library("geopandas")
    frame = frame[
        ~shapely.is_missing(whole := frame.geometry.to_numpy()) & ~shapely.is_empty(whole)
    ]
    try:
        crs = layer_crs(frame, crs)
    except ValueError as error:
        raise ValueError(f"{label}: {error}") from None
    cells = {role: _column(frame, name, label) for role, name in columns.items()}
    parts = geopandas.GeoSeries(shapely.force_2d(frame.geometry.to_numpy()))
    parts = parts.explode().explode()  # A collection may hold shapes of several parts.
    kinds = [_KINDS[dimension] for dimension in np.unique(shapely.get_dimensions(parts.to_numpy()))]
    if len(kinds) != 1:
        raise ValueError(
            f"{label} holds {' and '.join(kinds) or 'no shapes'}. A layer needs shapes of one kind."
        )
    west, south, east, north = map(float, parts.total_bounds)
    content = digest(
        crs.to_epsg() or crs.to_wkt(),
        *shapely.get_coordinates(parts.to_numpy(), return_index=True),
        *([class_name(v) for v in cells[role].dropna()] for role in sorted(cells)),
        *(cells[role].isna().to_numpy() for role in sorted(cells)),
    )
    if kinds == ["polygons"]:
        parts = parts.make_valid(method="structure", keep_collapsed=False).explode()
    parts = parts[~parts.is_empty]
    rows, shapes = parts.index.to_numpy(), _with_short_edges(parts.to_numpy(), crs)

    class_names, classes = [""], np.zeros(len(frame), int)
    if "classes" in cells:
        codes, distinct = pd.factorize(cells["classes"])
        class_names, numbers = _number_classes(list(distinct), groups, label)
        classes = np.append(numbers, -1)[codes]
    weights = np.ones(len(rows))
    if "weight" in cells:
        weights = _amounts(cells["weight"], label)[rows]
        if kinds != ["lines"]:  # An amount is shared between the parts of its shape.
            sizes = ground_areas(shapes, crs) if kinds == ["polygons"] else np.ones(len(rows))
            weights = weights / np.bincount(rows, sizes)[rows]
    for role in sorted(cells.keys() - {"value"}):
        if gaps := cells[role].isna().sum():
            warn(f"{label} has no {columns[role]!r} for {gaps:,} of its shapes. They are left out.")
    values = None
    if "value" in cells:
        column = cells["value"]
        if column.dtype.kind in "biuf" and columns["value"] != columns.get("classes"):
            values = column.to_numpy(float, na_value=np.nan)[rows]
        elif columns["value"] == columns.get("classes"):
            values = np.array([*class_names, None], object)[classes[rows]]
        else:
            values = column.map(clean, na_action="ignore").to_numpy(object, na_value=None)[rows]
    bounds, series = (west, south, east, north), geopandas.GeoSeries(shapes)
    return Shapes(
        kinds[0], crs, bounds, content, class_names, series, classes[rows], weights, values
    )


def _column(frame: Any, name: str, label: str) -> pd.Series:
    """A column, whatever its letter case, with blank text as a gap."""
    matches = [name] if name in frame else [key for key in frame if fold(key) == fold(name)]
    if not matches:
        known = frame.columns.drop(frame.geometry.name)
        raise ValueError(f"{label}: {unknown_name('column', name, known)}")
    column = frame[matches[0]]
    if column.dtype.kind not in "biuf":
        column = column.astype(object).mask(column.map(clean) == "")
    if len(column) and column.isna().all():
        raise ValueError(f"The column {name!r} of {label} is empty.")
    return column


def _amounts(column: pd.Series, label: str) -> np.ndarray:
    numbers = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    if (wrong := column.notna().to_numpy() & ~(np.isfinite(numbers) & (numbers >= 0))).any():
        raise ValueError(
            f"A weight is a number of at least 0, but {column.name!r} in {label} holds "
            f"{listing(column[wrong].unique(), 3)}. Correct or empty those cells."
        )
    return np.nan_to_num(numbers)


def ground_areas(shapes: np.ndarray, crs: Any) -> np.ndarray:
    """Polygons' areas in square metres, whatever their projection does to them."""
    shapely = maps_library("shapely")
    if not len(vertices := shapely.get_coordinates(shapes)):
        return np.zeros(len(shapes))
    middle = reproject(np.median(vertices, axis=0), crs, WGS84)
    equal_area = f"+proj=laea +lon_0={middle[0]:.0f} +lat_0={middle[1]:.0f} +datum=WGS84"
    return shapely.area(shapely.transform(shapes, lambda xy: reproject(xy, crs, equal_area)))


def _sublayers(path: Path) -> list[str]:
    pyogrio = maps_library("pyogrio")
    try:
        return [name for name, geometry in pyogrio.list_layers(path) if geometry]
    except pyogrio.errors.DataSourceError:
        return []


def read_frame(path: Path, sublayer: Any, columns: Sequence[str], crs: Any, encoding: Any) -> Any:
    """A file of shapes or a table of points, as a GeoDataFrame. None for any other file."""
    if path.suffix.lower() not in _TABLES:
        names = _sublayers(path)
        if sublayer in names:
            return maps_library("pyogrio").read_dataframe(path, sublayer, encoding)
        if names and (sublayer is not None or len(names) > 1):
            raise ValueError(f"{path} holds the layers {listing(names)}. Name one with sublayer=.")
        if names or is_layer(str(path)):
            return read_layer(str(path), "", encoding)
        if path.suffix.lower() != ".parquet":
            return None
    return _read_points(path, columns, crs, encoding)


def _read_points(path: Path, columns: Sequence[str], crs: Any, encoding: Any) -> Any:
    """A table with a point in each row. It is read as a site table is, but needs no names."""
    advice = "A table of points needs the columns lon and lat, easting and northing, or x and y."
    request = Request(_POSITIONS, encoding or "utf-8", advice)
    tally, options, (source,) = Tally(), Options(), expand(path)
    rows: list[str] = []
    facts: list[Fact] = []
    with reading(source):
        for sheet in tables(source, request, tally):
            # With a projection named, the columns that need one come first.
            pairs = _POSITIONS[::-1] if crs and read_crs(crs).is_projected else _POSITIONS
            pair = next(pair for pair in pairs if None not in map(sheet.find, pair))
            names = {sheet.column(name): name for name in columns}
            names |= dict(zip(map(sheet.column, pair), ["east", "north"], strict=True))
            numbers = NumberReader(sheet, options, tally)
            for block in sheet.blocks():
                labels = [str(len(rows) + number) for number in range(len(block.lines))]
                facts += facts_in(sheet, block, labels, names, numbers)
                rows += labels
    described = side_information(facts, rows, None, options, tally, arguments=())
    table = described.to_pandas().dropna(how="all")
    for message in tally.warnings.values():
        warn(message, IngestWarning)
    if not all(axis in table and table[axis].dtype.kind == "f" for axis in ("east", "north")):
        raise ValueError(f"{path} holds no positions as numbers. {advice}")
    placed = table.dropna(subset=["east", "north"])
    if len(placed) < len(table):
        warn(f"{path} has no position in {len(table) - len(placed):,} rows. They are left out.")
    geopandas = maps_library("geopandas")
    points = geopandas.points_from_xy(placed["east"], placed["north"])
    return geopandas.GeoDataFrame(
        placed, geometry=points, crs=WGS84 if pair[0] in DEGREES[0] else None
    )


@dataclass(frozen=True, eq=False)
class Raster:
    """One band of a file, which is read only where it is needed.

    `codes` are the sorted values of a raster of classes, and `classes` their classes' numbers.
    `pixel` is the longer side of a pixel in metres.
    """

    path: str
    band: int
    crs: Any
    bounds: Box
    pixel: float
    units: str
    total: float
    digest: str
    class_names: list[str]
    codes: np.ndarray | None
    classes: np.ndarray

    kind = "raster"

    def classes_of(self, values: np.ndarray) -> np.ndarray:
        """The number of each value's class, or -1."""
        if self.codes is None:
            return np.zeros(len(values), int)
        return self.classes[np.searchsorted(self.codes, values)]

    def at(self, xy: np.ndarray) -> np.ndarray:
        """The pixels' values at positions in the raster's projection, or NaN."""
        values = np.full(len(xy), np.nan)
        with _opened(self.path) as file:
            size = np.array(file.shape[::-1])
            place = np.column_stack(_apply(~file.transform, *xy.T))
            inside = np.flatnonzero(((place >= 0) & (place <= size)).all(axis=1))
            pixels = np.minimum(place[inside].astype(int), size - 1)
            for members in in_squares(pixels, _BLOCK):
                first, last = pixels[members].min(axis=0), pixels[members].max(axis=0)
                block = _read(file, self.band, (first[1], last[1] + 1), (first[0], last[0] + 1))
                columns, rows = (pixels[members] - first).T
                values[inside[members]] = block[rows, columns]
        return values

    def samples(
        self, file: Any, box: Box, crs: Any, spacing: float
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, float]]:
        """The pixels that have data in a box, cut into parts at most `spacing` metres wide.

        Each block of parts is their centres and areas in `crs`, their pixels' values, and the
        share of a pixel that a part is. The parts do not depend on the box.
        """
        cuts = int(np.ceil(self.pixel / spacing))
        for west, south, east, north in boxes_in(self.crs, box, crs):
            corners = np.array(list(product([west, east], [south, north])))
            place = cuts * np.column_stack(_apply(~file.transform, *corners.T))
            size = cuts * np.array(file.shape[::-1])
            left, top = np.floor(place.min(axis=0)).clip(0, size).astype(int)
            right, bottom = np.ceil(place.max(axis=0)).clip(0, size).astype(int)
            for x, y in product(range(left, right, _BLOCK), range(top, bottom, _BLOCK)):
                columns = np.arange(x, min(x + _BLOCK, right))
                rows = np.arange(y, min(y + _BLOCK, bottom))
                spans = [(at[0] // cuts, at[-1] // cuts + 1) for at in (rows, columns)]
                values = _read(file, self.band, *spans)
                values = values[np.ix_(rows // cuts - y // cuts, columns // cuts - x // cuts)]
                xy, areas = self._place(file.transform, columns, rows, cuts, crs)
                known = ~np.isnan(values)
                yield xy[known], areas[known], values[known], 1 / cuts**2

    def _place(
        self, transform: Any, columns: np.ndarray, rows: np.ndarray, cuts: int, crs: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """The centres and areas of a block of parts, interpolated from a few that are projected."""
        knots = [np.linspace(at[0], at[-1] + 1, 9) for at in (columns, rows)]
        mesh = np.stack(_apply(transform, *np.meshgrid(knots[0] / cuts, knots[1] / cuts)), axis=-1)
        x, y = np.moveaxis(reproject(mesh, self.crs, crs), -1, 0)
        if crs.is_geographic:
            x = x - 360 * np.round((x - x[0, 0]) / 360)
        (x_down, x_across), (y_down, y_across) = (np.gradient(z, *knots[::-1]) for z in (x, y))
        areas = np.abs(x_across * y_down - x_down * y_across)
        across, down = (
            np.array([np.interp(at + 0.5, along, unit) for unit in np.eye(len(along))])
            for at, along in zip((columns, rows), knots, strict=True)
        )
        x, y, areas = (down.T @ field @ across for field in (x, y, areas))
        return np.stack([x, y], axis=-1), areas

    def opened(self) -> Any:
        """The file, for `samples`, as a context manager."""
        return _opened(self.path)


def _apply(transform: Any, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    a, b, c, d, e, f = transform[:6]
    return a * x + b * y + c, d * x + e * y + f


def in_squares(xy: np.ndarray, side: float) -> list[np.ndarray]:
    """The numbers of the positions in each square of a grid that holds any.

    >>> in_squares(np.array([[1, 1], [12, 1], [3, 9]]), 10)
    [array([0, 2]), array([1])]
    """
    if not len(xy):
        return []
    column, row = (xy // side).astype(np.int64).T
    squares = column * (np.ptp(row) + 1) + row
    order = np.argsort(squares, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(squares[order])) + 1)


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    rasterio = maps_library("rasterio")
    try:
        # GDAL's own cache would take a twentieth of the machine's memory in each worker.
        with rasterio.Env(GDAL_CACHEMAX=2**27), rasterio.open(local_file(path)) as file:
            yield file
    except rasterio.errors.RasterioIOError as error:
        raise ValueError(f"Cannot read {path} as shapes or as a raster: {error}") from None


def _read(file: Any, band: int, rows: tuple[int, int], columns: tuple[int, int]) -> np.ndarray:
    values = file.read(band, window=(rows, columns), masked=True).astype(float).filled(np.nan)
    values[~np.isfinite(values)] = np.nan
    return values * file.scales[band - 1] + file.offsets[band - 1]


def read_raster(
    path: str, band: Any, crs: Any, classes: bool | None, groups: Groups | None, amounts: bool
) -> Raster:
    """Look through a raster. With `classes` None, one that has a colour table holds classes."""
    label, hasher, seen, total = path, hashlib.sha256(), set[float](), 0.0
    with _opened(label) as file:
        if not (crs := file.crs.to_wkt() if file.crs else crs):
            raise ValueError(f"{path} names no projection. Give it, as in crs='EPSG:27700'.")
        crs = read_crs(crs)
        if not file.count:
            raise ValueError(f"{path} holds several rasters. Save one as a file of its own.")
        if band is None and file.count > 1:
            raise ValueError(f"{path} has {file.count} bands. Give one's number as sublayer=.")
        if band in file.descriptions and band is not None:
            band = file.descriptions.index(band) + 1
        if (band := 1 if band is None else band) not in file.indexes:
            raise ValueError(f"{path}: {unknown_name('band', band, file.indexes)}")
        if classes is None:
            classes = file.colorinterp[band - 1].name == "palette" and not amounts
        height, width = file.shape
        for top in range(0, height, step := max(1, _PIXELS_READ // width)):
            values = _read(file, band, (top, min(top + step, height)), (0, width))
            hasher.update(values.tobytes())
            total += np.nansum(values)
            seen |= set(pd.unique(values[~np.isnan(values)]).tolist()) if classes else set()
            if len(seen) > 100 * MAX_CLASSES:
                raise ValueError(f"{path} has too many values to be classes. Leave out classes=.")
            if amounts and (values < 0).any():
                raise ValueError(
                    f"A weight is at least 0, but {path} holds {np.nanmin(values):g}. If that "
                    "marks a gap, make it the file's no-data value."
                )
        corners = np.array(list(product([0, width], [0, height])))
        x, y = _apply(file.transform, *corners.T)
        pixel = max(file.res) * metres_per_unit(crs)
        content = digest(crs.to_epsg() or crs.to_wkt(), x, y, width, hasher.hexdigest())
        units = file.units[band - 1] or ""
    codes = np.array(sorted(seen)) if classes else None
    names, numbers = _number_classes(sorted(seen), groups, label) if classes else ([""], [0])
    bounds = x.min(), y.min(), x.max(), y.max()
    return Raster(
        label, band, crs, bounds, pixel, units, total, content, names, codes, np.array(numbers)
    )
