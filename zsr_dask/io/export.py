"""Writing predictions to CSV or to a plain zarr folder."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import uuid4

import fsspec
import numpy as np
import pandas as pd
import xarray as xr
import zarr
from distributed import Client

from zsr_dask.cluster.runner import Runner, current_client, open_runner
from zsr_dask.io.store.batches import submit_batches
from zsr_dask.io.store.reading import SPAN, is_plain
from zsr_dask.io.store.repository import is_remote, locate
from zsr_dask.io.store.snapshot import FORMAT, unseen

_CSV_ROWS = 2**20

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
    """Write (target, time) values, lazy or not, to a `.csv` file or a `.zarr` folder.

    The path may be an s3:// URL. What is already there stays until the new values are complete.
    """
    location = locate(path)
    kind = location.rpartition(".")[2].lower()
    if kind not in ("csv", "zarr"):
        raise ValueError(f"Cannot tell the format of {location}: end the name in .csv or .zarr.")
    data = _as_dataset(predictions)
    files, final = fsspec.url_to_fs(location, use_listings_cache=False)
    if files.exists(final):
        if not overwrite:
            raise FileExistsError(
                f"{location} already exists. Overwrite it, or choose another path."
            )
        if files.isdir(final) and not is_plain(location):
            raise FileExistsError(
                f"{location} is a store or another folder, so it is not replaced."
            )
    suffix = f".{uuid4().hex[:8]}.partial"
    try:
        if kind == "csv":
            with fsspec.open(location + suffix, "wt", encoding="utf-8", newline="") as file:
                for number, frame in enumerate(_frames(data, current_client(client))):
                    frame.to_csv(file, index=False, header=number == 0)
        else:
            with open_runner(client) as runner:
                _write_zarr(data, location + suffix, runner)
            if files.exists(final):
                files.rm(final, recursive=True)
        if kind == "zarr" and is_remote(location):
            # Object by object: some servers list folders as empty objects, but cannot copy them.
            found = files.find(final + suffix, detail=True)
            parts = [name for name in found if found[name]["size"]]
            files.copy(parts, [final + name.removeprefix(final + suffix) for name in parts])
        else:
            files.mv(final + suffix, final)
    finally:
        with suppress(FileNotFoundError):
            files.rm(final + suffix, recursive=True)


def _as_dataset(predictions: xr.DataArray | xr.Dataset) -> xr.Dataset:
    if isinstance(predictions, xr.DataArray):
        zone = {key: value for key, value in predictions.attrs.items() if key == "timezone"}
        predictions = predictions.to_dataset(name=predictions.name or "prediction")
        predictions = predictions.assign_attrs(zone)
    if set(predictions.dims) != {"target", "time"} or not _over_both(predictions):
        raise ValueError(f"Predictions must be over (target, time), not {tuple(predictions.dims)}.")
    if "date" in predictions.coords:
        # A local day begins on another date in UTC.
        predictions = predictions.reset_coords("date")[["date", *predictions]]
    labels = np.array([str(label) for label in predictions["target"].values], object)
    return predictions.transpose("target", "time").assign_coords(target=labels).drop_encoding()


def _over_both(data: xr.Dataset) -> dict[str, xr.Variable]:
    return {str(name): array.variable for name, array in data.data_vars.items() if array.ndim == 2}


def _frames(data: xr.Dataset, client: Client | None) -> Iterator[pd.DataFrame]:
    """The rows of the file, a bounded number at a time."""
    time: Any = data["time"].values
    if time.dtype.kind == "M":
        time = np.datetime_as_string(time, unit="s", timezone="UTC").astype(object)
    size = max(1, _CSV_ROWS // max(len(time), 1))
    for start in range(0, data.sizes["target"], size):
        part = data.isel(target=slice(start, start + size)).compute(scheduler=client or "sync")
        for position, label in enumerate(part["target"].values):
            columns = {"target": as_text(label), "time": time}
            for name, array in part.isel(target=position).data_vars.items():
                values = np.broadcast_to(array.values, len(time))
                text = values.dtype.kind in "OUT"
                columns[as_text(name)] = (
                    pd.Series(values).map(as_text, na_action="ignore") if text else values
                )
            yield pd.DataFrame(columns)


def _write_zarr(data: xr.Dataset, location: str, runner: Runner) -> None:
    variables = _over_both(data)
    frame = data.drop_vars(variables).assign_attrs(zsr_format=FORMAT)
    frame.compute().to_zarr(location, mode="w-", consolidated=False, zarr_format=3)
    group = zarr.open_group(location, mode="r+")
    for name, variable in variables.items():
        group.create_array(
            name,
            shape=variable.shape,
            dtype=variable.dtype,
            chunks=(1, max(1, min(SPAN, variable.shape[1]))),
            fill_value=np.nan if variable.dtype.kind == "f" else None,
            dimension_names=("target", "time"),
            attributes={key: np.asarray(value).tolist() for key, value in variable.attrs.items()},
        )
    runner, tasks = submit_batches(runner, variables, partial(_write_block, location))
    runner.gather(tasks)


def _write_block(location: str, start: int, blocks: dict[str, np.ndarray]) -> None:
    if not is_plain(location):
        raise unseen(location)
    for name, block in blocks.items():
        zarr.open_array(location, path=name, mode="r+")[start : start + len(block)] = block
