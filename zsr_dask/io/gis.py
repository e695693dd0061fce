"""Projections, and the files in which a GIS keeps points and polygons."""

import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet

from zsr_dask._checks import listing
from zsr_dask._files import filesystem
from zsr_dask.io.fetching import local_file
from zsr_dask.io.rasters import maps_library
from zsr_dask.io.store.repository import is_remote

WGS84 = "EPSG:4326"
_LAYERS = (".geojson", ".json", ".gpkg", ".shp", ".fgb", ".kml", ".gml")
NAME_THE_CRS = "Name the projection with crs=, such as EPSG:27700."


def read_crs(crs: Any) -> Any:
    """A projection, however it is named, as pyproj's CRS of its two horizontal axes."""
    pyproj = maps_library("pyproj")
    try:
        return pyproj.CRS.from_user_input(crs).to_2d()
    except pyproj.exceptions.CRSError:
        raise ValueError(f"There is no projection {crs!r}. Name one as in EPSG:27700.") from None


def transform(x: Any, y: Any, source: Any, to: Any) -> tuple[np.ndarray, np.ndarray]:
    """Positions, east and then north, in another projection."""
    transformer = maps_library("pyproj").Transformer.from_crs(source, to, always_xy=True)
    # pyproj takes an array of one number for that number.
    east, north = transformer.transform(np.append(x, 0.0), np.append(y, 0.0))
    return east[:-1], north[:-1]


def could_be_degrees(x: Any, y: Any) -> bool:
    """Whether no position lies beyond the range of longitude and latitude."""
    return not ((np.abs(x) > 360).any() or (np.abs(y) > 90).any())


def is_layer(path: str) -> bool:
    """Whether a file holds shapes, to judge by its name, its members or its metadata."""
    files, name = filesystem(path)
    if not name.lower().endswith((".zip", ".parquet")):
        return name.lower().endswith(_LAYERS)
    with files.open(name, "rb") as file:
        if name.lower().endswith(".parquet"):
            return b"geo" in (pyarrow.parquet.read_schema(file).metadata or {})
        return zipfile.is_zipfile(file) and bool(_layers_in(file))


def _layers_in(archive: Any) -> list[str]:
    with zipfile.ZipFile(archive) as opened:
        members = [name for name in opened.namelist() if not Path(name).name.startswith(".")]
    # A plain .json in an archive is more often a table's metadata.
    return [name for name in members if name.lower().endswith((".geojson", ".gpkg", ".shp"))]


def read_layer(path: str, shape: str, encoding: str | None = None) -> Any:
    """A file's shapes as a GeoDataFrame. Of several layers it takes the one of this `shape`."""
    geopandas, pyogrio = maps_library("geopandas"), maps_library("pyogrio")
    files, name = filesystem(path)
    if not files.exists(name):
        raise FileNotFoundError(f"There is no file {path}.")
    if name.lower().endswith(".parquet"):
        return geopandas.read_parquet(io.BytesIO(files.cat_file(name)))
    source = name = str(local_file(path)) if is_remote(path) else name
    if zipfile.is_zipfile(name) and len(members := _layers_in(name)) == 1:
        source = f"/vsizip/{name}/{members[0]}"  # GDAL does not look in an archive's folders.
    try:
        kinds = {layer: kind for layer, kind in pyogrio.list_layers(source) if kind}
        layers = [layer for layer, kind in kinds.items() if len(kinds) == 1 or shape in kind]
        if len(layers) != 1:
            raise ValueError(
                f"{path} should have one layer of {shape.lower()}s, and has the layers "
                f"{listing(kinds) or 'none'}. Save the one that you mean as a file of its own."
            )
        # GeoJSON and GeoPackage are always UTF-8.
        if encoding and "Shapefile" not in pyogrio.read_info(source, layers[0])["driver"]:
            encoding = None
        return geopandas.read_file(source, layer=layers[0], encoding=encoding, engine="pyogrio")
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise ValueError(f"Cannot read {path} as a GIS layer: {error}") from None
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"Cannot read the text of {path} ({error}). Name its encoding, such as cp1252, with "
            "encoding=."
        ) from None


def layer_crs(layer: Any, given: Any = None) -> Any:
    """The projection of a GeoDataFrame's shapes: the one that it declares, or else `given`."""
    bounds = layer.total_bounds
    degrees = could_be_degrees(bounds[::2], bounds[1::2])
    # GeoJSON counts as degrees unless it says otherwise, even if it holds eastings.
    if layer.crs is not None and (degrees or not layer.crs.is_geographic):
        return read_crs(layer.crs)
    if given is None and not degrees:
        raise ValueError(f"The layer's positions are not degrees. {NAME_THE_CRS}")
    return read_crs(WGS84 if given is None else given)
