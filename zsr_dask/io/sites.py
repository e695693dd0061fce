"""Sites as users hold them: tables, GIS layers and Datasets, in degrees or in a projection."""

import os
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask._checks import listed, listing, unknown_name, warn, without_secrets
from zsr_dask._files import filesystem
from zsr_dask.data.problem import with_targets
from zsr_dask.data.sites import check_coordinates
from zsr_dask.io.gis import (
    NAME_THE_CRS,
    WGS84,
    could_be_degrees,
    is_layer,
    layer_crs,
    read_crs,
    read_layer,
    transform,
)
from zsr_dask.io.ingest.layouts import storable
from zsr_dask.io.ingest.numbers import GAPS, meanings
from zsr_dask.io.ingest.options import Options
from zsr_dask.io.ingest.sheet import Spellings, fold
from zsr_dask.io.ingest.sites import FALLBACK_KEYS, KEYS, read_site_table, side_information
from zsr_dask.io.ingest.summary import IngestWarning, Tally
from zsr_dask.io.store import open_store

# The usual names of the columns of a position, east and then north.
DEGREES = (
    ["lon", "longitude", "long", "lng", "site_longitude"],
    ["lat", "latitude", "site_latitude"],
)
EASTINGS = (
    ["easting", "eastings", "x", "x_coord", "xcoord", "point_x", "utm_x", "rechtswert"],
    ["northing", "northings", "y", "y_coord", "ycoord", "point_y", "utm_y", "hochwert"],
)
# Countries use a projection somewhat beyond its stated area, as Spain does for the Canaries.
_DEGREES_BEYOND_AREA = 15


def read_sites(
    sites: Any,
    *,
    site_column: str = "station",
    coordinates: Sequence[str] | None = None,
    crs: Any = None,
    encoding: str | None = None,
    side: Sequence[str] | None = None,
    need_positions: bool = True,
) -> xr.Dataset:
    """Sites from a table, a GIS layer or a Dataset, as a Dataset over `target`.

    Parameters
    ----------
    sites
        A DataFrame, a GeoDataFrame, a Dataset, or the path of a site table, a store, a NetCDF file
        or a layer: GeoJSON, GeoPackage, GeoParquet or a shapefile, zipped or not. A polygon, such
        as a building, stands for a point inside it. Layers and projections need the `maps` extra.
    site_column
        The column of names, if it is not called station, target, site, code, id or name. Without
        one, a DataFrame's rows are named by its index, and a file's are numbered from 0.
    coordinates
        The columns of the position, east and then north, if they are not called lon and lat,
        longitude and latitude, easting and northing, or x and y.
    crs
        The projection of eastings and northings, or of a layer that declares none, such as
        "EPSG:27700".
    encoding
        That of a text file or a shapefile, such as "cp1252".
    side
        The columns of a table or a layer to read besides the position. By default all.
    need_positions
        Whether to refuse sites that cannot be placed. If False, they come without `lon` and `lat`.

    Returns
    -------
    xarray.Dataset
        `lon` and `lat` in degrees on WGS 84, and the other columns as numbers or text.

    Examples
    --------
    >>> table = pd.DataFrame({"site": ["Alder"], "x": [4321000], "y": [3210000], "NO2": [21.5]})
    >>> sites = read_sites(table, crs="EPSG:3035")
    >>> [round(sites[name].item(), 6) for name in ("lon", "lat", "NO2")]
    [10.0, 52.0, 21.5]
    """
    if coordinates is not None:
        check_coordinates(coordinates)
    if isinstance(sites, str | os.PathLike):
        sites = _opened(os.fspath(sites), encoding)
    if isinstance(sites, xr.DataArray):
        sites = sites.to_dataset(name=sites.name or "value")
    if isinstance(sites, pd.Series):
        sites = sites.to_frame(sites.name or "geometry")
    if isinstance(sites, pd.DataFrame):
        sites, site_column = _named_rows(sites, site_column)
        if getattr(sites, "active_geometry_name", None):
            sites, coordinates, crs = _with_degrees(sites, site_column, crs), None, None
    if not isinstance(sites, xr.Dataset):
        usual = [[x, y] for east, north in (DEGREES, EASTINGS) for x in east for y in north]
        places = [list(coordinates)] if coordinates else usual
        sites = _from_table(sites, site_column, side, places, encoding)
    sites = with_targets(sites)
    if "target" not in sites.dims:
        raise ValueError(
            f"Sites need the dimension 'target', and these have {listing(sites.dims)}. Rename "
            "it, as in data.rename(station='target')."
        )
    return _placed(sites, coordinates, crs, need_positions)


def _opened(path: str, encoding: str | None) -> Any:
    """A store, a NetCDF file or a layer, opened. A table stays a path."""
    files, name = filesystem(path)
    if not files.isfile(name):
        try:
            return open_store(path)
        except FileNotFoundError:
            if files.glob(f"{name}/*.csv" if files.isdir(name) else name):
                return path  # A folder of tables, or a pattern.
            if Path(name).suffix.lower() in ("", ".zarr"):
                raise
            raise FileNotFoundError(f"There is no file {without_secrets(path)}.") from None
    if name.lower().endswith(".nc"):
        return xr.open_dataset(files.open(name) if path.startswith("s3://") else name, chunks={})
    return read_layer(path, "Point", encoding) if is_layer(path) else path


def _named_rows(frame: pd.DataFrame, column: str) -> tuple[pd.DataFrame, str]:
    """The frame, and its column of names, which is made from the index if there is none."""
    indexes = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(indexes) if indexes else frame
    headers = {fold(header): header for header in frame.columns}
    if fold(column) not in headers and column != "station":
        raise unknown_name("column", column, frame.columns)
    for key in fold(column), *KEYS, *FALLBACK_KEYS, "object_id", "objectid", *map(fold, indexes):
        if key in headers:
            names = frame[headers[key]]
            # Shops and schools share a `name`, or have none.
            if key in (fold(column), *KEYS) or (names.is_unique and not names.hasnans):
                return frame, str(headers[key])
    if not frame.index.is_unique:
        frame = frame.reset_index(drop=True)
    return frame.assign(target=frame.index.astype(str)), "target"


def _with_degrees(layer: Any, column: str, crs: Any) -> pd.DataFrame:
    """A GeoDataFrame as a plain table, with `lon` and `lat` in place of its shapes."""
    names, shapes = layer[column].to_numpy(), layer.geometry
    if (absent := (shapes.is_empty | shapes.isna()).to_numpy()).any():
        raise ValueError(f"There is no position for {listing(names[absent])}.")
    kinds = shapes.geom_type
    spread = ~kinds.str.contains("Polygon") & (shapes.count_coordinates() > 1)
    if spread.any():
        raise ValueError(
            f"A site is one point or a polygon, but {listing(names[spread.to_numpy()], 1)} is a "
            f"{kinds[spread].iloc[0]}. Is this the layer of sites?"
        )
    declared = layer_crs(layer, crs)
    if crs is not None and not declared.equals(read_crs(crs), ignore_axis_order=True):
        code = declared.to_epsg()
        if code is None or code != read_crs(crs).to_epsg():
            raise ValueError(
                f"The layer says that it is in {declared.name}, not {crs}. Name no projection, "
                "or correct the layer's own in a GIS."
            )
    points = shapes.representative_point()
    lon, lat = _to_degrees(points.x.to_numpy(), points.y.to_numpy(), declared, names)
    outdated = [name for name in layer if fold(storable(str(name))) in ("lon", "lat")]
    table = pd.DataFrame(layer.drop(columns=[*layer.select_dtypes("geometry"), *outdated]))
    for name, cells in table.items():
        # A layer declares its text, so house numbers such as 12 and 12a are no faulty numbers.
        if name != column and pd.api.types.is_string_dtype(cells.dropna()):
            filled = cells.dropna()[lambda text: ~text.map(fold).isin(GAPS)]
            if not all(map(meanings, filled)):
                table[name] = cells.astype("category")
    return table.assign(lon=lon, lat=lat)


def _from_table(
    table: Any,
    column: str,
    side: Sequence[str] | None,
    places: list[list[str]],
    encoding: str | None,
) -> xr.Dataset:
    """A site table by ingest's rules. `places` are the pairs of columns that may place a site."""
    wanted = [] if side is None else list(dict.fromkeys(chain(listed(side), *places)))
    tally = Tally()
    options = Options(side=wanted, encoding=encoding or "utf-8", given=frozenset({"encoding"}))
    rows, facts = read_site_table(
        table, [column], options, tally, places if column == "station" else ()
    )
    if not rows:
        raise ValueError("The site table lists no site.")
    names = Spellings()
    targets = list(dict.fromkeys(map(names.of, rows)))
    facts = [fact._replace(target=names.of(fact.target)) for fact in facts]
    # Columns that are declared to be categories are read as those of a store that holds text.
    declared = table.select_dtypes("category") if isinstance(table, pd.DataFrame) else ()
    as_text = {storable(str(name)): ("target", np.array([], object)) for name in declared}
    sites = side_information(facts, targets, xr.Dataset(as_text), options, tally)
    for message in tally.warnings.values():
        warn(message, IngestWarning)
    return sites


def as_categories(values: np.ndarray) -> np.ndarray:
    """Numbers that stand for classes, as text. Text stays as it is."""
    if values.dtype.kind not in "fiu":
        return values
    return np.array([None if np.isnan(code) else f"{code:.15g}" for code in values], object)


def _placed(
    sites: xr.Dataset, coordinates: Sequence[str] | None, crs: Any, needed: bool
) -> xr.Dataset:
    """The sites with `lon` and `lat`, from whichever columns give their positions."""
    crs = None if crs is None else read_crs(crs)
    projected = crs is not None and not crs.is_geographic
    choices = [[[name] for name in coordinates]] if coordinates else [DEGREES, EASTINGS]
    for choice in choices[::-1] if projected else choices:
        if len(pair := [name for axis in choice for name in _first(axis, sites.variables)]) == 2:
            break
    else:
        if not needed and not coordinates and crs is None:
            return sites
        wanted = coordinates or ["lon", "lat"]
        absent = next(name for name in wanted if not _first([name], sites.variables))
        raise ValueError(
            f"{unknown_name('coordinate', absent, set(sites.variables) - {'target'})} Call the "
            "columns of the position lon and lat, or easting and northing. Or name them "
            "with coordinates=."
        )
    try:
        x, y = (_numbers(sites[name]) for name in pair)
        if crs is None and not could_be_degrees(x, y):
            raise ValueError(
                f"{pair[0]!r} and {pair[1]!r} are not longitude and latitude in degrees. Are they "
                f"swapped, or eastings and northings? {NAME_THE_CRS}"
            )
    except ValueError:
        if needed or crs is not None:
            raise
        return sites
    if crs is not None and not (projected and choice is DEGREES and could_be_degrees(x, y)):
        x, y = _to_degrees(x, y, crs, sites["target"].values)
    elif pair == ["lon", "lat"]:
        return sites
    return sites.assign(lon=("target", x), lat=("target", y))


def _first(aliases: Sequence[str], names: Iterable[Any]) -> list[Any]:
    """The name that matches the earliest alias, as a list that is empty if none does."""
    folded = {fold(name): name for name in names} | {name: name for name in names}
    return [folded[key] for alias in aliases for key in (alias, fold(alias)) if key in folded][:1]


def _numbers(column: xr.DataArray) -> np.ndarray:
    if column.dims != ("target",) or column.dtype.kind not in "fiu":
        raise ValueError(f"{column.name!r} must hold one number for each site.")
    if (absent := ~np.isfinite(values := column.values.astype(float))).any():
        raise ValueError(
            f"There is no {column.name!r} for {listing(column.target[absent].values)}."
        )
    return values


def _to_degrees(
    x: np.ndarray, y: np.ndarray, crs: Any, names: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Longitude and latitude on WGS 84. A position far from where `crs` is used is refused."""
    if crs.is_projected and len(x) and could_be_degrees(x, y):
        raise ValueError(f"The positions look like degrees, but {crs.name} is not in degrees.")
    lon, lat = transform(x, y, crs, WGS84)
    west, south, east, north = crs.area_of_use.bounds if crs.area_of_use else (-180, -90, 180, 90)
    margin, width = _DEGREES_BEYOND_AREA, (east - west) % 360 or 360
    with np.errstate(invalid="ignore"):
        inside = (lon - west + margin) % 360 <= width + 2 * margin
    inside &= (lat >= max(south - margin, -90)) & (lat <= min(north + margin, 90))
    if not inside.all():
        raise ValueError(
            f"In {crs.name}, {listing(names[~inside])} would lie far from where that projection "
            "is used. Check the projection, and that east and north are not swapped."
        )
    return lon, lat
