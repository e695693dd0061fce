"""Writing predictions: the choice of a format, and the writers of CSV and of zarr folders."""

import csv
import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import xarray as xr
import zarr
from distributed import Client

from zsr_dask._archive import write_whole
from zsr_dask._files import (
    drafting,
    exchange,
    filesystem,
    in_parallel,
    make_folder,
    names_in,
    remove,
    remove_files,
    replacing,
    sync,
)
from zsr_dask.cluster.executor import current_client, open_executor
from zsr_dask.cluster.passes import submit_batches
from zsr_dask.io.cells import Cells, site_positions
from zsr_dask.io.maps import bands_of, write_geotiff, write_netcdf
from zsr_dask.io.parts import as_dataset, as_table, in_parts
from zsr_dask.io.points import write_geojson, write_geopackage, write_parquet
from zsr_dask.io.rasters import maps_library
from zsr_dask.io.store.reading import SPAN, ZARR_METADATA, is_plain, plain_store
from zsr_dask.io.store.repository import is_remote, locate, unseen

# The version of a zarr folder of predictions.
FORMAT = 1
_WRITERS = {
    ".parquet": write_parquet,
    ".gpkg": write_geopackage,
    ".geojson": write_geojson,
    ".nc": write_netcdf,
    ".tif": write_geotiff,
    ".tiff": write_geotiff,
}
ENDINGS = (".csv", ".zarr", *_WRITERS)
MAX_BANDS = 65_535  # GeoTIFF counts them in 16 bits.
MAX_GEOJSON_POINTS = 10**6
_CSV_ROWS = 2**17
# A series of up to this many times is too short for a file of its own in a map's zarr folder.
_SHORT_SERIES, _CHUNK_VALUES = 2**10, 2**16
_NEEDS_QUOTES = re.compile(r'[,"\r\n]')

# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_NOT_TEXT = re.compile(
    rf"\s*([=+\-@\t\r'].*|[\d\s.,:/%$€£()e+-]*\d[\d\s.,:/%()apm]*|true|false"
    rf"|[\d\s/-]*({_MONTHS})[a-z]*[\s/-]*\d[\d\s,/-]*|\d+[\s/-]*({_MONTHS})[a-z]*)",
    re.IGNORECASE | re.DOTALL,
)


def as_text(label: object) -> str:
    """A label that a spreadsheet keeps as text. `ingest` takes the apostrophe off again.

    >>> [as_text(label) for label in ["Dongsi", "007", "=A1"]]
    ['Dongsi', "'007", "'=A1"]
    """
    return f"'{label}" if _NOT_TEXT.fullmatch(str(label)) else str(label)


def write_table(table: pd.DataFrame, path: str) -> None:
    """Write a table's columns as a CSV file, in which a spreadsheet takes no text for a formula."""
    texts = table.select_dtypes(exclude=["number", "bool", "datetime"])
    texts = texts.map(lambda cell: as_text(cell) if isinstance(cell, str) else cell)
    write_whole(path, table.assign(**texts).to_csv(index=False).encode())


def from_text(cell: str) -> str:
    """The label that `as_text` was given."""
    return cell[1:] if cell.startswith("'") and _NOT_TEXT.fullmatch(cell[1:]) else cell


def write_predictions(
    predictions: xr.DataArray | xr.Dataset,
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    client: Client | None = None,
) -> None:
    """Write predictions, lazy or not, as a table, an array or a map.

    What is already at the path stays until the new values are complete and safely stored.

    Parameters
    ----------
    predictions
        Values over (target, time) or over `target` alone, with their coordinates, such as
        `applicable`, `lon` and `lat`. A further dimension, such as `threshold`, gives a variable
        for each of its labels.
    path
        A local path or an s3:// URL. Its ending picks the format: `.csv`, `.parquet`, `.gpkg`,
        `.geojson`, `.zarr`, `.nc` or `.tif`. GeoPackage, GeoJSON and GeoTIFF need the `maps`
        extra. A GeoTIFF needs sites that lie on a grid, as those of `grid_sites` do. Its first
        band is the value, and the interval, any chances and `applicable` follow.
    overwrite
        Whether to replace what is there. A store is never replaced.
    client
        The Dask client whose workers compute. By default the current one, or else this process.

    Examples
    --------
    >>> import tempfile
    >>> values = xr.DataArray([[41.5]], {"target": ["007"], "time": [pd.Timestamp("2024")]})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_predictions(values.rename("NO2"), f"{folder}/no2.csv")
    ...     Path(folder, "no2.csv").read_text().split()
    ['target,time,NO2', "'007,2024-01-01T00:00:00Z,41.5"]
    """
    location, data = locate(path), as_dataset(predictions)
    kind = Path(location).suffix.lower()
    bands = len(bands_of(data)) if kind in (".tif", ".tiff") else 1
    check_predictions(location, data, data.sizes.get("time", 1), bands, overwrite=overwrite)
    if kind != ".zarr":
        _WRITERS.get(kind, _write_csv)(data, location, current_client(client))
        return
    if is_remote(location) and _is_unfinished(location):
        remove(*filesystem(location))
    if "date" in data.coords:
        data = data.reset_coords("date")[["date", *data]]
    with drafting(location) as draft:
        try:
            _write_zarr(data, draft, _unused_separator(location), client)
            _put_in_place(draft, location)
        except ConnectionError:
            raise  # Tidying would wait for S3 all over again.
        except BaseException:
            with suppress(OSError):
                remove(*filesystem(draft))
            raise
        remove(*filesystem(draft))


def check_predictions(
    path: str | os.PathLike[str],
    sites: xr.Dataset,
    times: int = 1,
    bands: int = 1,
    *,
    overwrite: bool = False,
) -> None:
    """Refuse a file that `write_predictions` could not write, before any value is computed.

    `times` is the number of times or periods, and `bands` that of a site's values in all.
    """
    location = locate(path)
    kind = Path(location).suffix.lower()
    if kind not in ENDINGS:
        raise ValueError(
            f"Cannot tell the format of {location}: end the name in {' or '.join(ENDINGS)}."
        )
    check_folder(location)
    files, final = filesystem(location)
    unfinished = kind == ".zarr" and is_remote(location) and _is_unfinished(location)
    if files.exists(final) and not unfinished:
        if not overwrite:
            raise FileExistsError(
                f"{location} already exists. Overwrite it, or choose another path."
            )
        if files.isdir(final) and not (kind == ".zarr" and is_plain(location)):
            raise FileExistsError(
                f"{location} is a store or another folder, so it is not replaced."
            )
    if kind in (".tif", ".tiff"):
        maps_library("rasterio")
        Cells.find(sites)
        if bands > MAX_BANDS:
            raise ValueError(
                f"A GeoTIFF holds at most {MAX_BANDS:,} bands, and these values need {bands:,}. "
                "Write means over a period, fewer times, or a .nc file."
            )
    elif kind in (".geojson", ".gpkg"):
        maps_library("geopandas")
        site_positions(sites)
        if kind == ".geojson" and (count := sites.sizes["target"] * times) > MAX_GEOJSON_POINTS:
            raise ValueError(
                f"GeoJSON would have {count:,} points, one for each site and time, and the limit "
                f"is {MAX_GEOJSON_POINTS:,}. Write means over a period, fewer times, or a .gpkg "
                "or .parquet file."
            )


def check_folder(location: str) -> None:
    """Refuse a path whose folder cannot be made or written to, or whose bucket is not there."""
    if is_remote(location):
        names_in(location)
        return
    folder = next(parent for parent in Path(filesystem(location)[1]).parents if parent.exists())
    if not folder.is_dir():
        raise ValueError(f"Cannot write {location}, since {folder} is a file and not a folder.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(f"Cannot write {location}: you may not write in {folder}.")


def _over_both(data: xr.Dataset) -> dict[str, xr.Variable]:
    return {str(name): variable for name, variable in data.variables.items() if variable.ndim == 2}


def _write_csv(data: xr.Dataset, location: str, client: Client | None) -> None:
    data, names = as_table(data)
    header = io.StringIO()
    csv.writer(header, lineterminator="\n").writerow(map(as_text, names))
    with replacing(location) as file:
        file.write(header.getvalue().encode())
        for table, quoted in _tables(data, names, client):
            # pyarrow quotes all text or none.
            style = "needed" if quoted else "none"
            rows = pa.BufferOutputStream()
            options = pyarrow.csv.WriteOptions(include_header=False, quoting_style=style)
            pyarrow.csv.write_csv(table, rows, options)
            file.write(memoryview(rows.getvalue()))


def _tables(
    data: xr.Dataset, names: list[Any], client: Client | None
) -> Iterator[tuple[pa.Table, bool]]:
    """The file's rows, a bounded number at a time, and whether any of their text needs quotes."""
    steps = data.sizes.get("time", 1)
    # What is the same for every target is put into words once.
    if "time" in data.dims:
        data = data.assign_coords(time=data["time"])  # A plain index has no coordinate.
    fixed = [name for name in names if "target" not in data[name].dims]
    cells = {name: _cells(data[name].compute(scheduler=client or "sync")) for name in fixed}
    for part in in_parts(data.drop_vars(fixed), _CSV_ROWS, client):
        cells |= {name: _cells(part[name]) for name in names if name not in fixed}
        targets = part.sizes["target"]
        positions = {
            (): lambda count: np.zeros(count * steps, np.int32),
            ("target",): lambda count: np.arange(count, dtype=np.int32).repeat(steps),
            ("time",): lambda count: np.tile(np.arange(steps, dtype=np.int32), count),
        }
        columns = []
        for name in names:
            column, dims = cells[name][0], data[name].dims
            columns.append(column.take(positions[dims](targets)) if len(dims) < 2 else column)
        yield pa.table(columns, list(map(str, names))), any(own[1] for own in cells.values())


def _cells(array: xr.DataArray) -> tuple[pa.Array, bool]:
    """An array's values as cells, in one column, and whether any of them needs quotes."""
    values = array.values.ravel()
    if values.dtype.kind == "b":
        return pa.array(["False", "True"]).take(values.view(np.int8)), False
    if values.dtype.kind in "iuf":
        numbers = pa.array(
            values.astype("f4") if values.dtype == "f2" else values, from_pandas=True
        )
        # A number that will be repeated is spelled only once.
        return numbers if array.ndim == 2 else numbers.cast(pa.string()), False
    codes, distinct = pd.factorize(values)
    if array.name == "time" and isinstance(index := array.to_index(), pd.DatetimeIndex):
        stamps = np.datetime_as_string(index.to_numpy(), unit="s", timezone="UTC")
        return pa.array(stamps.tolist()), False
    if values.dtype.kind in "mM":
        words = list(pd.Index(distinct).astype(str))
    else:
        words = [as_text(word.decode() if isinstance(word, bytes) else word) for word in distinct]
    column = pa.array(words, pa.string()).take(pa.array(codes, mask=codes < 0))
    return column, any(map(_NEEDS_QUOTES.search, words))


def _write_zarr(data: xr.Dataset, location: str, separator: str, client: Client | None) -> None:
    if not is_remote(location):
        make_folder(Path(location).parent)
    sites, steps = data.sizes["target"], data.sizes.get("time", 1)
    # Workers write long series, a file for each site. A map's cells share files, so they are
    # written from here, in order.
    is_map = "time" not in data.dims or steps < min(sites, _SHORT_SERIES)
    rows = min(sites, _CHUNK_VALUES // max(steps, 1)) if is_map else 1
    variables = {
        str(name): variable
        for name, variable in data.variables.items()
        if variable.ndim == 2
        or (is_map and "target" in variable.chunksizes and variable.dtype.kind in "biuf")
    }
    store = plain_store(location)
    keys: Any = {"name": "default", "configuration": {"separator": separator}}
    frame = data.drop_vars(variables).assign_attrs(zsr_format=FORMAT)
    frame = frame.compute(scheduler=current_client(client) or "sync")
    frame.to_zarr(
        store,
        mode="w-",
        consolidated=False,
        zarr_format=3,
        write_empty_chunks=True,  # Then a chunk that is absent is known to be lost.
        encoding={name: {"chunk_key_encoding": keys} for name in frame.variables},
    )
    group = zarr.open_group(store, mode="r+")
    if coordinates := [str(name) for name in data.coords if name not in data.dims]:
        group.attrs["coordinates"] = " ".join(name for name in coordinates if " " not in name)
    for name, variable in variables.items():
        group.create_array(
            name,
            shape=variable.shape,
            dtype=str if variable.dtype.kind in "OUT" else variable.dtype,
            chunks=(rows, max(1, min(SPAN, steps)))[: variable.ndim],
            chunk_key_encoding=keys,
            fill_value=_gap(variable.dtype),
            dimension_names=("target", "time")[: variable.ndim],
            attributes={key: np.asarray(value).tolist() for key, value in variable.attrs.items()},
        )
    if not is_map:
        with open_executor(client) as runner:
            runner, tasks = submit_batches(runner, variables, partial(_write_block, location))
            runner.gather(tasks)
    elif variables:
        start = 0
        for part in in_parts(xr.Dataset(variables), 16 * rows * steps, current_client(client)):
            _write_block(location, start, {name: part[name].values for name in variables})
            start += part.sizes["target"]


def _gap(dtype: np.dtype) -> Any:
    """What a lost chunk reads as in other programs. It is never a likely number, such as 0."""
    return np.iinfo(dtype).max if dtype.kind in "iu" else np.nan if dtype.kind == "f" else None


def _write_block(location: str, start: int, blocks: dict[str, np.ndarray]) -> None:
    if not is_plain(location):
        raise unseen(location)
    for name, block in blocks.items():
        array = zarr.open_array(plain_store(location), path=name, mode="r+")
        array[start : start + len(block)] = block


def _unused_separator(location: str) -> str:
    """A separator for chunks' names that the zarr folder at this location does not use."""
    if "zarr.json" not in names_in(location):
        return "/"
    with suppress(ValueError):
        for _, array in zarr.open_group(plain_store(location, read_only=True), mode="r").arrays():
            return "." if "/" in array.metadata.encode_chunk_key((0,)) else "/"
    return "/"


def _is_unfinished(location: str) -> bool:
    """Whether a folder holds only the chunks of a first write that was killed as it moved them."""
    names = set() if is_plain(location) else _contents(location)
    return bool(names) and all(re.fullmatch(r"[^/]+/c(/\d+)*", name) for name in names)


def _put_in_place(draft: str, location: str) -> None:
    """Make a complete zarr folder the one at `location`. What is left at `draft` can be deleted."""
    if is_remote(location):
        _switch_metadata(draft, location)
        return
    final = Path(location)
    sync([Path(draft), *Path(draft).rglob("*")])
    if not final.exists():
        Path(draft).rename(final)
    elif not exchange(draft, location):
        if final.is_file():
            final.unlink()
        _switch_metadata(draft, location)
    sync([final.parent])


def _switch_metadata(draft: str, location: str) -> None:
    """Replace a zarr folder where folders cannot be swapped, as on S3, Windows and NFS.

    The new chunks have names of their own, so they go in beside the old. Then one file, the
    group's consolidated metadata, switches every array at once.
    """
    (files, source), (_, final) = filesystem(draft), filesystem(location)
    new, old = _contents(draft), _contents(location)
    arrays = {name for name in new if name.endswith("/zarr.json")}
    group = files.cat_file(f"{source}/zarr.json")
    _consolidate(draft)
    # With these gone first, a reader that ignores consolidated metadata finds some variables
    # missing for a moment, but never old ones with new. A lone variable needs no such step.
    outdated = {name for name in old if name.partition("/")[2] in ZARR_METADATA}
    if "zarr.json" in old:
        _consolidate(location)
        outdated = set() if _same_frame(draft, location) else outdated

    def discard(names: set[str]) -> None:
        remove_files(files, [f"{final}/{name}" for name in names])

    def publish(name: str) -> None:
        write_whole(f"{location}/{name}", files.cat_file(f"{source}/{name}"))

    # The chunks of a write that was killed would show through where the new values are gaps.
    ours = "/" if _unused_separator(draft) == "." else "."
    discard({name for name in old - new if re.fullmatch(rf"[^/]+/c(\{ours}\d+)+", name)})
    _move(draft, location, new - arrays - {"zarr.json"})
    discard(outdated)
    publish("zarr.json")
    in_parallel(publish, arrays)
    for name in {name.partition("/")[0] for name in old} - {name.partition("/")[0] for name in new}:
        remove(files, f"{final}/{name}")
    write_whole(f"{location}/zarr.json", group)
    discard(_contents(location) - new)


def _move(source: str, final: str, names: set[str]) -> None:
    """Put some files of one folder in another."""
    if is_remote(source):
        files, _ = filesystem(source)
        in_parallel(lambda name: files.cp_file(f"{source}/{name}", f"{final}/{name}"), names)
        return
    for name in names:
        Path(final, name).parent.mkdir(parents=True, exist_ok=True)
        Path(source, name).replace(Path(final, name))
    sync([Path(final), *filter(Path.is_dir, Path(final).rglob("*"))])


def _same_frame(first: str, second: str) -> bool:
    """Whether two consolidated folders differ in the values of one variable at most."""
    with suppress(ValueError, KeyError):
        one, other = (xr.open_zarr(plain_store(url, True), chunks=None) for url in (first, second))
        big = _over_both(one).keys() | _over_both(other).keys()
        return (
            len(big) == 1
            and one.keys() == other.keys()
            and one.drop_vars(big).equals(other.drop_vars(big))
        )
    return False


def _contents(location: str) -> set[str]:
    files, path = filesystem(location)
    # Some S3 servers list folders as empty objects.
    found = files.find(path, detail=True).items()
    return {name.removeprefix(f"{path}/") for name, facts in found if facts["size"]}


def _consolidate(location: str) -> None:
    store = plain_store(location)
    if zarr.open_group(store, mode="r").metadata.consolidated_metadata is None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Consolidated metadata")
            zarr.consolidate_metadata(store)
