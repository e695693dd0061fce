"""Opening a store as a lazy Dataset."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import dask.array as da
import fsspec
import numpy as np
import xarray as xr
from dask.base import tokenize

from zsr_dask.io.store.chunks import SHARED
from zsr_dask.io.store.repository import StorePath, find_repository, locate
from zsr_dask.io.store.snapshot import Snapshot, check_format, latest, open_snapshot, unseen

# Steps in a dask chunk: fifteen years of hours, so most series are one task.
SPAN = 2**17


@dataclass(frozen=True)
class StoredArray:
    """A variable of one version of a store. It touches the store only when it is indexed."""

    location: str
    snapshot: str
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Any) -> np.ndarray:
        index = index if isinstance(index, tuple) else (index,)
        index += (slice(None),) * (self.ndim - len(index))
        picked = [range(size)[part] for size, part in zip(self.shape, index, strict=True)]
        spans = [part if isinstance(part, range) else range(part, part + 1) for part in picked]
        shape = [len(part) for part in picked if isinstance(part, range)]
        if not all(spans):
            return np.empty(shape, self.dtype)
        steps = spans[-1]
        start, stop = min(steps[0], steps[-1]), max(steps[0], steps[-1]) + 1
        positions = spans[0] if self.ndim == 2 else [SHARED]
        rows = [self._read(position, start, stop)[:: steps.step] for position in positions]
        return (rows[0] if len(rows) == 1 else np.stack(rows)).reshape(shape)

    def _read(self, position: int, start: int, stop: int) -> np.ndarray:
        snapshot = open_snapshot(self.location, self.snapshot)
        row = SHARED if position == SHARED else int(snapshot.order[position])
        return snapshot.read_span(self.name, row, start, stop)

    def lazy(self) -> da.Array:
        return da.from_array(
            self,
            chunks=(1, SPAN)[-self.ndim :],
            name=f"store-{tokenize(self.location, self.snapshot, self.name)}",
            fancy=False,
            meta=np.empty((0,) * self.ndim, self.dtype),
        )


class PlainArray(StoredArray):
    """A variable of a zarr folder that xarray wrote."""

    def _read(self, position: int, start: int, stop: int) -> np.ndarray:
        variable = _open_plain(self.location, self.snapshot).variables[self.name]
        row = {} if position == SHARED else {"target": position}
        return variable.isel({"time": slice(start, stop), **row}).values


def open_store(store: StorePath) -> xr.Dataset:
    """Open a store, on a disk or at an s3:// URL, as a lazy Dataset over (target, time).

    The Dataset keeps showing the store as it was when opened, whatever is appended later.
    A zarr folder of the same shape that xarray wrote opens too.
    """
    location = locate(store)
    snapshot = find_snapshot(location)
    dataset = _from_plain(location) if snapshot is None else _from_snapshot(snapshot)
    dataset.encoding["source"] = location
    return dataset


def find_snapshot(location: str) -> Snapshot | None:
    """The newest version of a store, or None for a plain zarr folder. Anything else is an error."""
    repository = find_repository(location)
    snapshot = latest(location, repository)
    if snapshot is None and (repository is not None or not is_plain(location)):
        why = "" if repository is None else " The first write to it has not finished."
        raise FileNotFoundError(
            f"There is no store at {location}.{why} Make one with `ingest` or `write_store`."
        )
    return snapshot


def is_plain(location: str) -> bool:
    files, path = fsspec.url_to_fs(location, use_listings_cache=False)
    return any(files.exists(f"{path}/{name}") for name in ("zarr.json", ".zgroup"))


def _from_snapshot(snapshot: Snapshot) -> xr.Dataset:
    time = snapshot.time.astype("M8[s]").astype("M8[ns]") if snapshot.dated else snapshot.time
    side = snapshot.side.isel(target=snapshot.order)
    sizes = {"target": len(snapshot.targets), "time": len(time)}
    variables: dict[Any, Any] = {}
    for name, series in snapshot.series.items():
        shape = tuple(sizes[dim] for dim in series.dims)
        array = StoredArray(snapshot.location, snapshot.id, name, shape, series.dtype)
        variables[name] = (series.dims, array.lazy(), series.attrs)
    coords = {"target": side["target"], "time": time}
    return xr.Dataset(variables | dict(side.data_vars), coords, snapshot.attrs)


@lru_cache(maxsize=4)
def _open_plain(location: str, version: str) -> xr.Dataset:
    if not is_plain(location):
        raise unseen(location)
    return xr.open_dataset(location, engine="zarr", consolidated=False, cache=False)


def _from_plain(location: str) -> xr.Dataset:
    files, path = fsspec.url_to_fs(location, use_listings_cache=False)
    listed = files.find(path, detail=True).items()
    version = tokenize([(name, f["size"], f.get("mtime"), f.get("ETag")) for name, f in listed])
    dataset = _open_plain(location, version).copy()
    check_format(dataset.attrs, location)
    dataset.attrs.pop("zsr_format", None)
    if not {"target", "time"} <= set(dataset.dims):
        raise ValueError(
            f"{location} is not a store: its dimensions are {list(dataset.dims)}, "
            "not 'target' and 'time'."
        )
    dataset = dataset.transpose("target", "time", ...)
    for name, variable in list(dataset.variables.items()):
        if name != "time" and variable.dims in [("target", "time"), ("time",)]:
            array = PlainArray(location, version, str(name), variable.shape, variable.dtype)
            dataset[name] = (variable.dims, array.lazy(), variable.attrs)
        elif name != "target" and variable.dims == ("target",):
            dataset[name] = variable.compute()
    return dataset.assign_coords(target=np.array(list(map(str, dataset.target.values)), object))
