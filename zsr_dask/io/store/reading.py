"""Reading a store: its format, checked reads of one version, and the lazy Dataset over them.

Each variable is a zarr array in long chunks, which are quick to read. A small append would have
to copy such a chunk, so its readings go to one array of short chunks, `RECENT`, until there are
enough of them. A number in that array takes the place of what the variable's own array holds.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar

import dask.array as da
import icechunk
import numpy as np
import xarray as xr
import zarr
from dask.base import tokenize
from zarr.storage import FsspecStore, LocalStore, WrapperStore

from zsr_dask._files import filesystem, s3_settings
from zsr_dask.io.store.chunks import read_row
from zsr_dask.io.store.repository import (
    BRANCH,
    StorePath,
    UnusableStoreError,
    attempt,
    find_repository,
    first_line,
    in_background,
    is_remote,
    is_written,
    locate,
    open_repository,
    unseen,
)

FORMAT = 2
# In a subgroup, where xarray does not look. A store of format 1 has only the first.
COUNTS, RECENT, RECENT_COUNTS = "_zsr/counts", "_zsr/recent", "_zsr/recent_counts"
# The row of a (time,) variable, which belongs to no target.
SHARED = -1
# The most steps in a dask chunk: fifteen years of hours, so most series are one task.
SPAN = 2**17
# The names of zarr's files that describe an array or a group.
ZARR_METADATA = {"zarr.json", ".zarray", ".zattrs", ".zgroup", ".zmetadata"}

Chunk = tuple[str, int, int]  # variable, row, number along time
Result = TypeVar("Result")


@dataclass(frozen=True)
class Series:
    """The description of a variable that runs along time."""

    shared: bool
    dtype: np.dtype
    attrs: dict[str, Any] = field(default_factory=dict)

    @property
    def dims(self) -> tuple[str, ...]:
        return ("time",) if self.shared else ("target", "time")


class DamagedChunkError(ValueError):
    """A chunk of readings cannot be read. `fault` says in a few words what is wrong."""

    fault: str


def position_of(row: int, number: int) -> tuple[int, ...]:
    """The position of one of a row's chunks, in the grid of a variable's array."""
    return (number,) if row == SHARED else (row, number)


def count_readings(values: np.ndarray) -> int:
    """The number of values that are not gaps."""
    return values.size - int(np.count_nonzero(np.isnan(values)))


def _check_format(attrs: Any, location: str) -> None:
    if (found := attrs.get("zsr_format", FORMAT)) > FORMAT:
        raise ValueError(
            f"{location} has format {found}, and this zsr-dask reads formats up to {FORMAT}. "
            "Upgrade zsr-dask."
        )


class Snapshot:
    """One version of a store.

    Its arrays have a row for each target and a column for each time, both in order of arrival.
    """

    def __init__(self, location: str, repository: icechunk.Repository, version: str) -> None:
        self.location, self.id = location, version
        self._session = attempt(location, partial(repository.readonly_session, snapshot_id=version))
        open_group = partial(zarr.open_group, self._session.store, mode="r", zarr_format=3)
        self._group = attempt(location, open_group)
        attrs: dict[str, Any] = dict(self._group.attrs)
        _check_format(attrs, location)
        if "zsr_format" not in attrs:
            raise ValueError(
                f"{location} is an Icechunk repository but not a store. Open it with xarray, "
                "and pass the Dataset to write_store."
            )
        self.format: int = attrs["zsr_format"]
        self.attrs = {key: value for key, value in attrs.items() if not key.startswith("zsr_")}
        self.sorted: bool = attrs["zsr_sorted"]
        self.length: int = attrs["zsr_chunk_length"]
        self._arrays: dict[str, Any] = attempt(location, lambda: dict(self._group.arrays()))
        self.series = {
            name: Series(array.ndim == 1, array.dtype, dict(array.attrs))
            for name in attrs["zsr_series"]
            for array in [self._arrays[name]]
        }
        self.dated = "units" in self._arrays["time"].attrs
        self._side = attrs["zsr_side"]

    def _array(self, name: str) -> Any:
        if name not in self._arrays:
            self._arrays[name] = attempt(self.location, lambda: self._group[name])
        return self._arrays[name]

    def _load(self, name: str) -> np.ndarray:
        try:
            values = np.asarray(attempt(self.location, lambda: self._array(name)[...]))
        except (ValueError, RuntimeError) as error:
            _check_not_pruned(self.location, self.id)
            raise ValueError(
                f"{self.location} is damaged: cannot read {name!r} ({first_line(error)}). "
                "Restore a copy, or ingest the files into a new store."
            ) from None
        return values.astype(object) if values.dtype.kind == "T" else values

    @cached_property
    def targets(self) -> np.ndarray:
        """The name of each row's target."""
        return self._load("target")

    @cached_property
    def order(self) -> np.ndarray:
        """The rows in the order that users see."""
        return np.argsort(self.targets) if self.sorted else np.arange(len(self.targets))

    @cached_property
    def stamps(self) -> np.ndarray:
        """The time of each column."""
        return self._load("time")

    @cached_property
    def _columns(self) -> np.ndarray | None:
        """The columns in order of time, or None if they are stored in that order."""
        in_order = (self.stamps[1:] > self.stamps[:-1]).all()
        return None if in_order else np.argsort(self.stamps, kind="stable")

    @cached_property
    def time(self) -> np.ndarray:
        """The times, in order."""
        return self.stamps if self._columns is None else self.stamps[self._columns]

    @cached_property
    def counts(self) -> dict[str, np.ndarray]:
        """The readings in each chunk, by variable, row and number. The last row is `SHARED`."""
        return dict(zip(self.series, self._load(COUNTS), strict=True))

    @cached_property
    def recent_counts(self) -> dict[str, np.ndarray]:
        """How many of `counts` are in the array of recent readings."""
        if self.format == 1:
            return {name: np.zeros_like(counts) for name, counts in self.counts.items()}
        return dict(zip(self.series, self._load(RECENT_COUNTS), strict=True))

    @cached_property
    def side(self) -> xr.Dataset:
        """The side information, in the order of the rows."""
        side = xr.Dataset(coords={"target": self.targets})
        for name in self._side:
            values = self._load(name)
            if values.dtype == object:
                values[values == ""] = np.nan
            side[name] = xr.Variable("target", values, dict(self._arrays[name].attrs))
        return side

    def count(self, name: str, row: int, number: int) -> tuple[int, int]:
        """A chunk's readings, and how many are recent. It may lie beyond what the store holds."""
        if name not in self.series or row >= len(self.targets):
            return 0, 0
        counts, recent = self.counts[name][row], self.recent_counts[name][row]
        return (int(counts[number]), int(recent[number])) if number < len(counts) else (0, 0)

    def settled(self, name: str, row: int, number: int) -> int:
        """The readings that a chunk holds itself: those that are not recent."""
        count, recent = self.count(name, row, number)
        return count - recent

    def readings_in(self, name: str, row: int) -> int:
        """The readings of a variable in a row. The store may have neither yet."""
        known = name in self.series and row < len(self.targets)
        return int(self.counts[name][row].sum()) if known else 0

    def read_span(self, name: str, row: int, start: int, stop: int) -> np.ndarray:
        """One row's values at `time[start:stop]`."""
        wanted: Any = None if self._columns is None else self._columns[start:stop]
        if wanted is not None:
            start, stop = int(wanted.min()), int(wanted.max()) + 1
        numbers = range(start // self.length, -(-stop // self.length))
        values = self.read_chunks(name, row, numbers)[start % self.length :][: stop - start]
        return values if wanted is None else values[wanted - start]

    def read_chunks(self, name: str, row: int, numbers: range) -> np.ndarray:
        """Some chunks' values, recent ones included. Raises `DamagedChunkError` if any is lost.

        A chunk that is not there reads as gaps, so the readings are counted.
        """
        start, stop = numbers[0] * self.length, min(numbers.stop * self.length, len(self.stamps))
        counts = {number: self.count(name, row, number) for number in numbers}
        if any(due > recent for due, recent in counts.values()):
            positions = [
                position_of(row, number) if due > recent else None
                for number, (due, recent) in counts.items()
            ]
            read = partial(read_row, self._array(name), positions)
            values = self._fetch(name, row, read)[: stop - start]
        else:
            values = np.full(stop - start, np.nan, self.series[name].dtype)
        for number, (due, recent) in counts.items():
            if recent:
                columns, newer = self.read_recent(name, row, number)
                values[columns - start] = newer
            held = count_readings(values[number * self.length - start :][: self.length])
            if held != due:
                fault = "missing" if held == recent else f"changed ({held} readings, not {due})"
                raise self._damage(name, row, fault)
        return values

    def read_recent(self, name: str, row: int, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The columns and the values of a chunk's recent readings."""
        if not (due := self.count(name, row, number)[1]):
            return np.empty(0, int), np.empty(0)
        place = list(self.series).index(name), max(row, 0)
        block = tuple(np.floor_divide(place, self._array(RECENT).chunks[:2]).tolist())
        found = self._fetch(name, row, partial(_recent_block, self, block, number))
        if place not in found or len(found[place][0]) != due:
            raise self._damage(name, row, "missing some of its recent readings")
        return found[place]

    @cached_property
    def _recent_chunks(self) -> np.ndarray:
        """The position in its grid of every chunk that the array of recent readings has."""

        async def listed() -> list[Any]:
            return [position async for position in self._session.chunk_coordinates(f"/{RECENT}")]

        # In a thread, since a notebook's own has an event loop running.
        found = in_background(lambda: asyncio.run(listed())).result()
        return np.array(found, int).reshape(-1, 3)

    def _fetch(self, name: str, row: int, read: Callable[[], Result]) -> Result:
        try:
            return attempt(self.location, read)
        except UnusableStoreError as error:
            raise self._damage(name, row, f"missing or unreadable ({first_line(error)})") from None
        except (ValueError, RuntimeError) as error:
            raise self._damage(name, row, f"damaged ({first_line(error).rstrip('.')})") from None

    def _damage(self, name: str, row: int, fault: str) -> DamagedChunkError:
        _check_not_pruned(self.location, self.id)
        owner = "" if row == SHARED else f" at {self.targets[row]!r}"
        error = DamagedChunkError(
            f"Cannot read {self.location}: a chunk of {name!r}{owner} is {fault}. "
            "`zsr verify` lists all the damage."
        )
        error.fault = fault
        return error


@lru_cache(maxsize=16)
def _recent_block(
    snapshot: Snapshot, block: tuple[int, int], number: int
) -> dict[tuple[int, int], tuple[np.ndarray, np.ndarray]]:
    """The recent readings of the series that share short chunks, over one long chunk's time.

    Returns their columns and values, by the variable's position and the row.
    """
    array, present = snapshot._array(RECENT), snapshot._recent_chunks
    depth, height, width = array.chunks
    firsts = np.sort(present[(present[:, :2] == block).all(axis=1), 2]) * width
    columns = (firsts[:, None] + np.arange(width)).ravel()
    columns = columns[(columns // snapshot.length == number) & (columns < array.shape[2])]
    front, top = block[0] * depth, block[1] * height
    values = array.oindex[front : front + depth, top : top + height, columns]
    held = ~np.isnan(values)
    return {
        (front + variable, top + row): (columns[own], values[variable, row, own])
        for variable, row in np.argwhere(held.any(axis=2)).tolist()
        for own in [held[variable, row]]
    }


def _check_not_pruned(location: str, version: str) -> None:
    """Tell a version that was deleted on request from one that is damaged."""
    repository = open_repository(location)
    try:
        kept = attempt(location, lambda: [v.id for v in repository.ancestry(branch=BRANCH)])
    except UnusableStoreError:
        return
    if version not in kept:
        raise FileNotFoundError(
            f"The version of {location} that was opened has since been pruned. Open the store "
            "again. To spare running jobs, prune with --keep."
        )


def open_snapshot(location: str, version: str) -> Snapshot:
    """A version by its id, opened once in each process."""
    return _open_snapshot(location, version, s3_settings() if is_remote(location) else None)


@lru_cache(maxsize=4)
def _open_snapshot(location: str, version: str, settings: object) -> Snapshot:
    try:
        return Snapshot(location, open_repository(location), version)
    except UnusableStoreError:
        _check_not_pruned(location, version)
        raise


def find_snapshot(location: str) -> Snapshot | None:
    """The newest version of a store, or None for a plain zarr folder. Anything else is an error."""
    if repository := find_repository(location):
        version = attempt(location, partial(repository.lookup_branch, BRANCH))
        if is_written(location, repository, version):
            return open_snapshot(location, version)
    elif is_plain(location):
        return None
    why = " The first write to it has not finished." if repository else ""
    raise FileNotFoundError(
        f"There is no store at {location}.{why} Make one with `ingest` or `write_store`."
    )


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
        """The variable as a dask array, with one target in each chunk."""
        return da.from_array(
            self,
            chunks=(1, SPAN)[-self.ndim :],
            name=f"store-{tokenize(self.location, self.snapshot, self.name)}",
            fancy=False,
            meta=np.empty((0,) * self.ndim, self.dtype),
        )


def open_store(store: StorePath) -> xr.Dataset:
    """Open a store as a lazy Dataset.

    Parameters
    ----------
    store
        A local path or an s3:// URL. A zarr folder of the same shape that xarray wrote opens too.

    Returns
    -------
    xarray.Dataset
        Readings over (target, time), which are read only when they are used, and side information
        over target. It keeps showing the store as it was when opened, whatever is appended later.

    Examples
    --------
    >>> import tempfile
    >>> import zsr_dask as zsr
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     zsr.write_store(zsr.synthetic_network(n_targets=3, days=2), f"{folder}/air.zarr")
    ...     zsr.open_store(f"{folder}/air.zarr").NO2.sizes["time"]
    48
    """
    location = locate(store)
    snapshot = find_snapshot(location)
    dataset = _from_plain(location) if snapshot is None else _from_snapshot(snapshot)
    dataset.encoding["source"] = location
    return dataset


def _from_snapshot(snapshot: Snapshot) -> xr.Dataset:
    time = snapshot.time.astype("M8[s]").astype("M8[ns]") if snapshot.dated else snapshot.time
    side = snapshot.side.isel(target=snapshot.order)
    sizes = {"target": len(snapshot.targets), "time": len(time)}
    variables: dict[Any, Any] = {}
    for name, series in snapshot.series.items():
        shape = tuple(sizes[dim] for dim in series.dims)
        array = StoredArray(snapshot.location, snapshot.id, name, shape, series.dtype)
        variables[name] = (series.dims, array.lazy(), series.attrs)
    zone = {key: value for key, value in snapshot.attrs.items() if key == "timezone"}
    coords = {"target": side["target"], "time": xr.Variable("time", time, encoding=zone)}
    return xr.Dataset(variables | dict(side.data_vars), coords, snapshot.attrs)


def is_plain(location: str) -> bool:
    """Whether a location is a zarr folder with no Icechunk repository around it."""
    files, path = filesystem(location)
    return any(files.exists(f"{path}/{name}") for name in ("zarr.json", ".zgroup"))


def plain_store(location: str, read_only: bool = False) -> Any:
    """zarr's access to a plain folder."""
    if not is_remote(location):
        return LocalStore(location, read_only=read_only)
    files, path = filesystem(location, asynchronous=True)
    return FsspecStore(files, path=path, read_only=read_only)


class PlainArray(StoredArray):
    """A variable of a zarr folder that xarray wrote."""

    def _read(self, position: int, start: int, stop: int) -> np.ndarray:
        variable = _open_plain(self.location, self.snapshot).variables[self.name]
        row = {} if position == SHARED else {"target": position}
        return variable.isel({"time": slice(start, stop), **row}).values


def _fills_with_gaps(array: Any, ours: bool) -> bool:
    """Whether it is safe to read an absent chunk of this array as zarr does: as its fill value."""
    fill = array.fill_value
    if array.basename in ("target", "time"):
        return array.size == 1  # zarr leaves out a lone 0.
    if array.dtype.kind not in "biuf" or (ours and array.dtype.kind != "f" and not fill):
        return True  # Text, or the flags of predictions.
    if array.metadata.zarr_format == 2:  # There xarray takes the fill value for the gap.
        return fill is not None
    return bool(np.isnan(fill)) or fill in map(array.attrs.get, ("_FillValue", "missing_value"))


@lru_cache(maxsize=4)
def _open_plain(location: str, version: str) -> xr.Dataset:
    if not is_plain(location):
        raise unseen(location)
    store = plain_store(location, read_only=True)
    group = zarr.open_group(store, mode="r")
    ours = "zsr_format" in group.attrs
    # While predictions are being replaced, only the consolidated metadata describes a whole set.
    consolidated = ours and group.metadata.consolidated_metadata is not None
    group = zarr.open_group(store, mode="r", use_consolidated=consolidated)
    strict = {name for name, array in group.arrays() if not _fills_with_gaps(array, ours)}

    def check(key: str, found: Any) -> Any:
        name, _, rest = key.partition("/")
        if found is None and name in strict and rest not in ZARR_METADATA:
            raise ValueError(
                f"Cannot read {location}: the chunk {key} is not there, and zarr would make up "
                f"values for {name!r}. Restore it if it is lost. If it held only zeros, write the "
                "folder again with to_zarr(..., write_empty_chunks=True)."
            )
        return found

    class Checked(WrapperStore):
        async def get(self, key: str, *args: Any, **kwargs: Any) -> Any:
            return check(key, await store.get(key, *args, **kwargs))

        def get_sync(self, key: str, **kwargs: Any) -> Any:
            return check(key, store.get_sync(key, **kwargs))

    checked: Any = Checked(store)
    return xr.open_dataset(checked, engine="zarr", consolidated=consolidated, cache=False)


def _from_plain(location: str) -> xr.Dataset:
    files, path = filesystem(location)
    listed = files.find(path, detail=True).items()
    version = tokenize([(name, f["size"], f.get("mtime"), f.get("ETag")) for name, f in listed])
    dataset = _open_plain(location, version).copy()
    _check_format(dataset.attrs, location)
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
