"""Predictions as a point for each site and time: GeoParquet, GeoPackage and GeoJSON."""

import io
import json
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import xarray as xr
from distributed import Client

from zsr_dask._files import replacing
from zsr_dask.data.sites import usual_coordinates
from zsr_dask.io.cells import Cells
from zsr_dask.io.gis import WGS84
from zsr_dask.io.parts import as_table, in_parts, local_draft, plain_attrs
from zsr_dask.io.rasters import maps_library

_ROWS = 2**17
_GEOMETRY = "geometry"
# Each site's x and y, and their projection.
Places = tuple[np.ndarray, np.ndarray, str]


def write_parquet(data: xr.Dataset, location: str, client: Client | None) -> None:
    """Write GeoParquet, or a plain table if there are no positions or no `maps` extra."""
    places = _places(data, Cells.named(data)) if find_spec("geopandas") else None
    with replacing(location) as file:
        _write_rows(data, places, file, client)


def write_geopackage(data: xr.Dataset, location: str, client: Client | None) -> None:
    """Write one layer, which is named after the file."""
    facts = _facts(data)
    facts |= {f"units of {name}": units for name, units in facts.pop("units").items()}
    options = {
        "driver": "GPKG",
        "layer_metadata": {key: str(value) for key, value in facts.items()},
        # A GIS that is a few years old warns about later versions.
        "dataset_options": {"VERSION": "1.2"},
    }
    _write_layer(data, _places(data, Cells.named(data)), location, client, options)


def write_geojson(data: xr.Dataset, location: str, client: Client | None) -> None:
    """Write points in degrees, as RFC 7946 asks."""
    options = {
        "RFC7946": "YES",
        "COORDINATE_PRECISION": "10",
        "AUTODETECT_JSON_STRINGS": "NO",
        "FOREIGN_MEMBERS_COLLECTION": json.dumps({"zsr": _facts(data)}),
    }
    places = _places(data, None)
    _write_layer(data, places, location, client, {"driver": "GeoJSON", "layer_options": options})


def _places(data: xr.Dataset, cells: Cells | None) -> Places | None:
    """Where the sites are, if they say. The cells of a projected grid stay in its projection."""
    if cells and cells.crs != WGS84:
        x, y = cells.centres
        return x[cells.columns], y[cells.rows], cells.crs
    names, geographic = usual_coordinates(data)
    if not geographic:
        return None
    lon, lat = (data[name].values.astype(float) for name in names)
    return np.where(lon > 180, lon - 360, lon), lat, WGS84


def _write_layer(
    data: xr.Dataset, places: Places | None, location: str, client: Client | None, options: Any
) -> None:
    assert places  # `check_predictions` has seen to that.
    pyogrio = maps_library("pyogrio")
    with local_draft(location) as draft, draft.with_name("rows").open("w+b") as rows:
        # The rows wait on disk: an error raised while GDAL drew on them would lose its kind.
        _write_rows(data, places, rows, client)
        staged = pyarrow.parquet.ParquetFile(rows)
        batches = pa.RecordBatchReader.from_batches(staged.schema_arrow, staged.iter_batches())
        try:
            pyogrio.write_arrow(
                batches,
                str(draft),
                layer=Path(location).stem,
                geometry_name=_GEOMETRY,
                geometry_type="Point",
                crs=places[2],
                **options,
            )
        except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
            raise ValueError(f"Cannot write {location}: {error}") from None


def _write_rows(
    data: xr.Dataset, places: Places | None, file: IO[bytes], client: Client | None
) -> None:
    """Write Parquet, part by part."""
    metadata: dict[Any, Any] = {"zsr": json.dumps(_facts(data))}
    if places:
        metadata[b"geo"] = _geo_metadata(*places)
    tables = _tables(data, places, client)
    first = next(tables)
    with pyarrow.parquet.ParquetWriter(file, first.schema.with_metadata(metadata)) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _geo_metadata(x: np.ndarray, y: np.ndarray, crs: str) -> bytes:
    """GeoParquet's description of these points. geopandas writes only whole tables, so it is
    given the two corners that have the same bounds."""
    geopandas, sample = maps_library("geopandas"), io.BytesIO()
    ends = ([np.fmin.reduce(axis), np.fmax.reduce(axis)] for axis in (x, y))
    geopandas.GeoDataFrame(geometry=geopandas.points_from_xy(*ends), crs=crs).to_parquet(sample)
    return pyarrow.parquet.read_schema(sample).metadata[b"geo"]


def _tables(data: xr.Dataset, places: Places | None, client: Client | None) -> Iterator[pa.Table]:
    data, names = as_table(data)
    start, steps = 0, data.sizes.get("time", 1)
    for part in in_parts(data, _ROWS, client):
        table, sites = _table(part, names), slice(start, start := start + part.sizes["target"])
        if places:
            shapely, x, y = maps_library("shapely"), places[0][sites], places[1][sites]
            points = pa.array(shapely.to_wkb(shapely.points(x, y)), pa.binary(), np.isnan(x + y))
            table = table.append_column(_GEOMETRY, points.take(np.arange(len(x)).repeat(steps)))
        yield table


def _table(part: xr.Dataset, names: list[Any]) -> pa.Table:
    """A row for each site and time."""
    columns, sizes = {}, {dim: part.sizes[dim] for dim in ("target", "time") if dim in part.dims}
    for name in names:
        variable = part[name].variable
        values = variable.values.ravel()
        if values.dtype.kind in "OUST":
            words = [None if pd.isna(word) else _text(word) for word in values]
            column = pa.array(words, pa.string())
        elif values.dtype.kind == "M" and name == "date":
            column = pa.array(values.astype("M8[D]"))
        elif values.dtype.kind == "M":
            column = pa.array(values.astype("M8[ms]"), pa.timestamp("ms", "UTC"))
        else:
            column = pa.array(values, from_pandas=True)
        if variable.dims != tuple(sizes):
            numbers = xr.Variable(variable.dims, np.arange(len(values)).reshape(variable.shape))
            column = column.take(numbers.set_dims(sizes).values.ravel())
        columns[str(name)] = column
    return pa.table(columns)


def _text(word: object) -> str:
    return word.decode() if isinstance(word, bytes) else str(word)


def _facts(data: xr.Dataset) -> dict[str, Any]:
    """What a table's rows do not say: the units, the period, the level and the time zone."""
    units = {
        str(name): str(one.attrs["units"]) for name, one in data.items() if "units" in one.attrs
    }
    return plain_attrs(data.attrs) | {"units": units}
