"""What the writers of predictions share: one layout, computed in parts, and its description."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

from zsr_dask._files import filesystem, remove_files, replacing
from zsr_dask.cluster.executor import progress_bar
from zsr_dask.data.periods import PERIODS
from zsr_dask.data.problem import with_targets

# The most values of one variable, and the most sites, that are computed together.
_COMPUTED, _SITES = 2**23, 2**17
# The attributes of a DataArray that describe the whole file.
_OF_THE_WHOLE = ("timezone", "period", "output", "threshold")
_CHANCE = re.compile(r"(exceedance|probability)(_.+)?|(?P<output>.+)_above_(?P<limit>-?[\d.]+)")
# What a GIS keeps beside a file, and would show in place of the new one's contents: pyramids,
# statistics, masks, and SQLite's journals.
_SIDECARS = [".ovr", ".aux.xml", ".aux", ".ovr.aux.xml", ".msk", ".msk.ovr"]
_SIDECARS += ["-wal", "-shm", "-journal"]


def as_dataset(predictions: xr.DataArray | xr.Dataset) -> xr.Dataset:
    """The values over (target, time) or over target alone, with times in UTC and chances named."""
    if isinstance(predictions, xr.DataArray):
        attrs = {k: v for k, v in predictions.attrs.items() if k in _OF_THE_WHOLE}
        predictions = predictions.to_dataset(name=predictions.name or "prediction")
        predictions = predictions.assign_attrs(attrs)
    data = with_targets(predictions).drop_vars(
        "time_bounds", errors="ignore"
    )  # As read from NetCDF.
    if "time" in data.coords and not data["time"].dims:  # One time was selected.
        dates = {"date": ("time", [data["date"].values])} if "date" in data.coords else {}
        data = data.expand_dims("time").assign_coords(dates)
    further = [dim for dim in data.dims if dim not in ("target", "time")]
    labelled = all(dim in data.indexes for dim in further)
    if not labelled or not any("target" in one.dims for one in data.values()):
        raise ValueError(
            f"Predictions must be over (target, time) or over target, not {tuple(data.dims)}."
        )
    if not data.sizes["target"]:
        raise ValueError("There are no sites to write.")
    for dim in further:
        data = _unfolded(data, dim)
    if getattr(index := data.indexes.get("time"), "tz", None):
        data = data.assign_coords(time=pd.DatetimeIndex(index).tz_convert(None))
    labels = np.array([str(label) for label in data["target"].values], object)
    data = data.transpose("target", ...).assign_coords(target=labels).drop_encoding()
    return _with_chances_described(data)


def _unfolded(data: xr.Dataset, dim: Any) -> xr.Dataset:
    """A variable for each label along a dimension, such as exceedance_40 along `threshold`."""
    variables = {}
    for name, array in data.items():
        if dim not in array.dims:
            variables[name] = array.variable
            continue
        for number, label in enumerate(data[dim].values.tolist()):
            text = f"{label:.15g}" if isinstance(label, float) else label
            variables[f"{name}_{text}"] = variable = array.variable.isel({dim: number})
            if dim == "threshold":
                variable.attrs = variable.attrs | {"threshold": label}
    return xr.Dataset(variables, data.drop_dims(dim).coords, data.attrs)


def is_chance(name: object) -> bool:
    """Whether a variable, by its name, holds chances of exceeding a limit."""
    return bool(_CHANCE.fullmatch(str(name)))


def _with_chances_described(data: xr.Dataset) -> xr.Dataset:
    """The Dataset with its one `threshold` as an attribute, and a `long_name` for each chance."""
    data = data.copy()
    if "threshold" in data.coords and not data["threshold"].dims:
        data.attrs["threshold"] = data["threshold"].values.item()
    for name in data.data_vars:
        if chance := _CHANCE.fullmatch(str(name)):
            attrs = data.variables[name].attrs
            facts = data.attrs | attrs
            if (limit := chance["limit"] or facts.get("threshold")) is not None:
                period = PERIODS.get(facts.get("period", ""))
                output = chance["output"] or facts.get("output")
                what = (
                    " of ".join(filter(None, [period and f"the {period}", output])) or "the value"
                )
                attrs.setdefault("long_name", f"Chance that {what} exceeds {float(limit):.15g}")
    return data


def in_parts(data: xr.Dataset, rows: int, client: Client | None) -> Iterator[xr.Dataset]:
    """The Dataset in memory, as many targets at a time as make a table of about so many rows.

    All variables are computed together, so a chunk that several of them share is computed once.
    """
    steps = max(data.sizes.get("time", 1), 1)
    size = max(1, rows // steps)
    edges = _edges(data, max(1, _COMPUTED // steps))
    lazy = any(variable.chunks for variable in data.variables.values())
    with progress_bar("Writing", edges[-1], lazy and len(edges) > 2) as advance:
        for start, stop in pairwise(edges):
            loaded = data.isel(target=slice(start, stop)).compute(scheduler=client or "sync")
            for first in range(0, stop - start, size):
                yield loaded.isel(target=slice(first, first + size))
            advance(stop - start)


def _edges(data: xr.Dataset, most: int) -> list[int]:
    """Where to cut the targets: between chunks, unless one has more than `most` targets.

    Parts are large, since each repeats the work that all sites share, such as reading the weather.
    """
    count = data.sizes["target"]
    lazy = [variable for variable in data.variables.values() if "target" in variable.chunksizes]
    ends = [np.cumsum(variable.chunksizes["target"]) for variable in lazy]
    ends = ends or [np.append(np.arange(0, count, min(most, _SITES)), count)]
    shared = ends[0][np.all([np.isin(ends[0], others) for others in ends], axis=0)]
    edges = [0]
    while (start := edges[-1]) < count:
        for choices in shared, max(ends, key=len):
            if len(fitting := choices[(choices > start) & (choices <= start + most)]):
                edges.append(int(fitting[fitting <= max(start + _SITES, fitting[0])][-1]))
                break
        else:
            edges.append(start + most)
    return edges


def as_table(data: xr.Dataset) -> tuple[xr.Dataset, list[Any]]:
    """The Dataset for a table, and its columns: the labels, the values, then other coordinates.

    A table of chances or counts also says on each row what limit they are of.
    """
    labels = [name for name in ("target", "time", "date") if name in {*data.dims, *data.variables}]
    others = [name for name, coordinate in data.coords.items() if coordinate.dims]
    limit = {}
    if "threshold" in data.attrs or any(map(is_chance, data.data_vars)):
        limit = {key: data.attrs[key] for key in ("threshold", "period") if key in data.attrs}
    data = data.assign_coords({key: limit[key] for key in limit if key not in data.variables})
    return data, list(dict.fromkeys([*labels, *data.data_vars, *others, *limit]))


def plain_attrs(attrs: dict[Any, Any]) -> dict[str, Any]:
    """The attributes that every format can hold: text and single numbers."""
    plain = {str(k): v.item() if isinstance(v, np.generic) else v for k, v in attrs.items()}
    return {key: value for key, value in plain.items() if type(value) in (str, int, float)}


@contextmanager
def local_draft(location: str) -> Iterator[Path]:
    """A path for a library that must seek in its file. The file then replaces `location`."""
    with TemporaryDirectory() as folder:
        yield (draft := Path(folder, f"draft{Path(location).suffix.lower()}"))
        with draft.open("rb") as written, replacing(location) as file:
            shutil.copyfileobj(written, file, 2**22)
            files, path = filesystem(location)
            remove_files(files, filter(files.isfile, (path + ending for ending in _SIDECARS)))
