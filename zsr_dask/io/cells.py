"""The cells of a map: making them as sites, and finding their grid again from a result."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr

from zsr_dask._checks import check_number, listed
from zsr_dask.data.sites import positions, usual_coordinates
from zsr_dask.io.gis import WGS84, could_be_degrees, layer_crs, read_crs, read_layer, transform
from zsr_dask.io.rasters import maps_library

MAX_CELLS = 4_000_000
# The cells of the rectangle around a map, most of which may be empty.
_MAX_RECTANGLE = 100_000_000
# A grid may have this many cells for each site, as one of islands or of roads does.
_MOST_EMPTY = 1000
# Of a cell's side: how far rounding may have moved its centre.
_ROUNDING = 0.05
# INSPIRE's code of a cell gives its projection, its side and its south-west corner. So a result
# keeps its grid for as long as it keeps its sites' names.
_CODE = (
    r"^(?P<grid>CRS(?P<crs>(?:ESRI)?\d+)RES(?P<side>[\d.]+)(?:m|ft))"
    r"N(?P<north>-?[\d.]+)E(?P<east>-?[\d.]+)$"
)
_ROW_AND_COLUMN = r"r\d+c\d+"


def grid_sites(
    area: Any, resolution: float | Sequence[float] = 0.05, *, crs: Any = None
) -> xr.Dataset:
    """The cells of a map, as sites.

    Parameters
    ----------
    area
        (west, south, east, north), in degrees or in the units of `crs`. To cross 180°, give an
        east beyond it, such as 182. Or polygons, as a GIS file or a GeoDataFrame: a cell is then
        kept if its centre lies in one of them.
    resolution
        A cell's side, in the projection's units: metres for most. In degrees it may also be a
        width and a height.
    crs
        The grid's projection, such as "EPSG:3035". By default that of the polygons, or else
        degrees. Projections and polygons need the `maps` extra.

    Returns
    -------
    xarray.Dataset
        Over `target`, in rows from the north-west, with each cell's centre as `lon` and `lat`.
        Cells in degrees start at the area's south-west corner, and are named by row and column.
        Those in a projection have their edges at multiples of the resolution, so in EPSG:3035 they
        are the cells of the EEA's reference grid. Their names are INSPIRE's codes, from which
        `write_predictions` and `plot_map` know the grid.

    Examples
    --------
    >>> cells = grid_sites((4, 51, 5, 52), resolution=0.5)
    >>> cells.target.values.tolist(), cells.lon.values.tolist()
    (['r0c0', 'r0c1', 'r1c0', 'r1c1'], [4.25, 4.75, 4.25, 4.75])
    >>> grid_sites((4321200, 3210100, 4322500, 3210900), 1000, crs="EPSG:3035").target.values
    array(['CRS3035RES1000mN3210000E4321000',
           'CRS3035RES1000mN3210000E4322000'], dtype=object)
    """
    sides = listed(resolution)
    for side in sides if len(sides) in (1, 2) else [resolution]:
        check_number("resolution", side)
    width, height = float(sides[0]), float(sides[-1])
    crs = None if crs is None else read_crs(crs)
    polygons = _polygons(area, crs)
    if polygons is not None:
        crs, area = polygons.crs, polygons.total_bounds
    projected = crs is not None and not crs.is_geographic
    west, south, east, north = _bounds(area, crs if projected else None)
    if projected:
        if width != height:
            raise ValueError("Cells in a projection are square. Give one number as the resolution.")
        west, south = np.floor(np.round([west / width, south / width], 6)) * width
    columns, rows = np.ceil(np.round([(east - west) / width, (north - south) / height], 6)).clip(1)
    units = f"the {crs.axis_info[0].unit_name}s of {crs.name}" if projected else None
    advice = (
        f"It is in {units or 'degrees, of which 0.01 is about a kilometre'}, and the limit is "
        f"{MAX_CELLS:,} cells.{'' if projected else ' For metres, name a projection.'}"
    )
    too_coarse = not projected and (width > 2 * (east - west) or height > 2 * (north - south))
    if too_coarse or rows * columns > (MAX_CELLS if polygons is None else _MAX_RECTANGLE):
        raise ValueError(
            f"A resolution of {resolution} gives {columns:,.0f} × {rows:,.0f} cells. {advice}"
        )
    inside = np.ones((int(rows), int(columns)), bool)
    if polygons is not None:
        placing = maps_library("rasterio").Affine(width, 0, west, 0, -height, south + rows * height)
        mask = maps_library("rasterio.features").geometry_mask
        inside = mask(polygons, inside.shape, placing, invert=True)
        if not 0 < (count := np.count_nonzero(inside)) <= MAX_CELLS:
            raise ValueError(
                f"A resolution of {resolution} gives {count:,} cells in the polygons. {advice}"
            )
    lefts, bottoms = west + width * np.arange(columns), south + height * np.arange(rows)[::-1]
    row, column = inside.nonzero()
    lon, lat = lefts[column] + width / 2, bottoms[row] + height / 2
    if projected:
        start = _grid_code(crs, width)
        down = [f"{start}N{edge + 0:.12g}" for edge in bottoms.round(6)]
        across = [f"E{edge + 0:.12g}" for edge in lefts.round(6)]
        lon, lat = transform(lon, lat, crs, WGS84)
        if not np.isfinite(lon + lat).all():
            raise ValueError(f"The area reaches beyond what {crs.name} can show. Check its bounds.")
    else:
        # With leading zeros the names sort in the cells' order.
        down, across = (
            [f"{letter}{number:0{len(str(size - 1))}}" for number in range(size)]
            for letter, size in zip("rc", inside.shape, strict=True)
        )
    names = np.array(down, object)[row] + np.array(across, object)[column]
    return xr.Dataset(
        {"lon": ("target", lon.round(10)), "lat": ("target", lat.round(10))}, {"target": names}
    )


def _polygons(area: Any, crs: Any) -> Any:
    """The area's polygons in the grid's projection, or None if it is given by its bounds."""
    if isinstance(area, str | os.PathLike):
        area = read_layer(os.fspath(area), "Polygon")
    elif hasattr(area, "geom_type") and not hasattr(area, "crs"):  # One of shapely's shapes.
        area = maps_library("geopandas").GeoSeries([area])
        if could_be_degrees(area.total_bounds[::2], area.total_bounds[1::2]):
            area = area.set_crs(WGS84)
    elif not hasattr(area, "total_bounds"):
        return None
    shapes = area.geometry[~area.geometry.is_empty].dropna()
    shapes = shapes.set_crs(layer_crs(shapes, crs), allow_override=True).explode()
    shapes = shapes[shapes.geom_type.str.contains("Polygon")]
    if shapes.empty:
        raise ValueError("The area has no polygons. Give its outline as polygons, or its bounds.")
    crs = shapes.crs if crs is None else crs
    # An edge that is straight in one projection is curved in another.
    longest = np.ptp(shapes.total_bounds.reshape(2, 2), axis=0).max() / 100
    return shapes.segmentize(longest).to_crs(WGS84 if crs.is_geographic else crs)


def _bounds(area: Any, projection: Any) -> tuple[float, float, float, float]:
    """The area's west, south, east and north, in the projection or else in degrees."""
    edges = np.asarray(area)
    if edges.shape != (4,) or edges.dtype.kind not in "fiu" or not np.isfinite(edges).all():
        raise ValueError(
            f"The area must be four numbers, (west, south, east, north), or polygons, not {area!r}."
        )
    west, south, east, north = edges.astype(float)
    degrees = -180 <= west < east <= min(west + 360, 360) and -90 <= south < north <= 90
    if not (degrees or (projection is not None and west < east and south < north)):
        raise ValueError(
            f"{tuple(edges.tolist())} is not (west, south, east, north) in degrees or in a named "
            "projection. West must be less than east, and south less than north."
        )
    if degrees and projection is not None:
        transformer = maps_library("pyproj").Transformer.from_crs(WGS84, projection, always_xy=True)
        return transformer.transform_bounds(west, south, east, north)
    return west, south, east, north


def _grid_code(crs: Any, side: float) -> str:
    """What the codes of a projected grid's cells begin with."""
    code = crs.to_epsg() or "".join(crs.to_authority("ESRI") or ())
    if not code:
        raise ValueError(
            f"The projection {crs.name!r} has no EPSG or ESRI code, by which a grid is known. "
            "Name one that has, such as EPSG:3035."
        )
    return f"CRS{code}RES{side:.12g}{'m' if crs.axis_info[0].unit_name == 'metre' else 'ft'}"


def site_positions(data: xr.Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Each site's longitude and latitude, which a map cannot do without."""
    names, geographic = usual_coordinates(data)
    if not geographic:
        raise ValueError(
            "A map needs each site's `lon` and `lat`, in degrees. Predictions have them if the "
            "sites did. Add them with assign_coords(lon=sites.lon, lat=sites.lat)."
        )
    positions(data, names)  # Refuses one that is missing.
    return data[names[0]].values.astype(float), data[names[1]].values.astype(float)


@dataclass(frozen=True)
class Cells:
    """Where some sites lie in a grid, whose first row is the northernmost."""

    rows: np.ndarray
    columns: np.ndarray
    west: float
    north: float
    width: float
    height: float
    crs: str = WGS84

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        return int(self.rows.max()) + 1, int(self.columns.max()) + 1

    @property
    def centres(self) -> tuple[np.ndarray, np.ndarray]:
        """The x of each column's centre, and the y of each row's."""
        down, across = (np.arange(0.5, size) for size in self.shape)
        x, y = self.west + self.width * across, self.north - self.height * down
        return x.round(10), y.round(10)

    @classmethod
    def find(cls, data: xr.Dataset) -> "Cells":
        """The grid of some sites, from their codes or else their positions, in any order.

        >>> cells = Cells.find(grid_sites((4, 50, 6, 52), 1).isel(target=[1, 0, 2]))
        >>> cells.rows.tolist(), cells.columns.tolist(), round(cells.west), round(cells.north)
        ([0, 0, 1], [1, 0, 0], 4, 52)
        """
        cells = cls._from_codes(data["target"].values) or cls._from_degrees(*site_positions(data))
        height, width = cells.shape
        if height * width > max(_MAX_RECTANGLE, _MOST_EMPTY * len(cells.rows)):
            raise ValueError(f"These cells are scattered over {width:,} × {height:,}. Map fewer.")
        if len(np.unique(cells.rows * width + cells.columns)) < len(cells.rows):
            raise ValueError("Two sites lie in one cell of the grid. Keep one, or write .geojson.")
        return cells

    @classmethod
    def named(cls, data: xr.Dataset) -> "Cells | None":
        """The grid of sites that are named as `grid_sites` names cells. Else None.

        Stations that happen to lie on a grid are no map, and must keep their names.
        """
        if not re.fullmatch(f"{_CODE}|{_ROW_AND_COLUMN}", str(data["target"].values[0])):
            return None
        try:
            return cls.find(data)
        except ValueError:
            return None

    @classmethod
    def _from_codes(cls, names: np.ndarray) -> "Cells | None":
        if not (first := re.match(_CODE, str(names[0]))):
            return None
        corners, side = np.empty((2, len(names))), float(first["side"])
        for start in range(0, len(names), step := 2**16):
            parts = pc.extract_regex(pa.array(names[start : start + step], pa.string()), _CODE)
            if parts.null_count or parts.field("grid").unique().to_pylist() != [first["grid"]]:
                return None
            for edges, name in zip(corners, ("east", "north"), strict=True):
                edges[start : start + step] = parts.field(name).cast(pa.float64()).to_numpy()
        west, top = float(corners[0].min()), float(corners[1].max())
        columns, rows = np.rint([(corners[0] - west) / side, (top - corners[1]) / side]).astype(int)
        crs = first["crs"].replace("ESRI", "ESRI:")
        return cls(
            rows, columns, west, top + side, side, side, crs if ":" in crs else f"EPSG:{crs}"
        )

    @classmethod
    def _from_degrees(cls, lon: np.ndarray, lat: np.ndarray) -> "Cells":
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
        empty = (rows.max() + 1.0) * stride > _MOST_EMPTY * len(numbers)
        touching = np.any([np.isin(numbers + to, numbers) for to in (-1, 1, -stride, stride)], 0)
        if not np.isfinite(width + height) or touching.mean() < 0.5 or empty:
            raise ValueError(
                "A GeoTIFF needs sites at the centres of a regular grid, as grid_sites makes and "
                "names them, with two cells or more. Write other sites to .gpkg or .geojson."
            )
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
