"""One committed version of a store: what it holds, and checked reads of its chunks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import icechunk
import numpy as np
import xarray as xr
import zarr

from zsr_dask._checks import SHARE_THE_DATA
from zsr_dask.io.store import chunks
from zsr_dask.io.store.repository import BRANCH, find_repository, first_line, reaching

FORMAT = 1
TIME_UNITS = "seconds since 1970-01-01 00:00:00"
# In a subgroup, where xarray does not look.
COUNTS = "_zsr/counts"

Chunk = tuple[str, int, int]  # variable, row, number along time


@dataclass(frozen=True)
class Series:
    """The description of a variable that runs along time."""

    shared: bool
    dtype: np.dtype
    attrs: dict[str, Any] = field(default_factory=dict)

    @property
    def dims(self) -> tuple[str, ...]:
        return ("time",) if self.shared else ("target", "time")


def check_format(attrs: Any, location: str) -> None:
    if (found := attrs.get("zsr_format", FORMAT)) > FORMAT:
        raise ValueError(
            f"{location} has format {found}, and this zsr-dask reads formats up to {FORMAT}. "
            "Upgrade zsr-dask."
        )


class Snapshot:
    """A version of a store. Targets are in the order of their rows, which is that of arrival."""

    def __init__(self, location: str, session: icechunk.Session) -> None:
        self.location, self.id, self._store = location, session.snapshot_id, session.store
        self._group = zarr.open_group(self._store, mode="r", zarr_format=3)
        attrs: dict[str, Any] = dict(self._group.attrs)
        check_format(attrs, location)
        if "zsr_format" not in attrs:
            raise ValueError(
                f"{location} is an Icechunk repository but not a store. Open it with xarray, "
                "and pass the Dataset to write_store."
            )
        self.attrs = {key: value for key, value in attrs.items() if not key.startswith("zsr_")}
        self.sorted: bool = attrs["zsr_sorted"]
        self.length: int = attrs["zsr_chunk_length"]
        self._arrays = dict(self._group.arrays())
        self.series = {
            name: Series(array.ndim == 1, array.dtype, dict(array.attrs))
            for name in attrs["zsr_series"]
            for array in [self._arrays[name]]
        }
        self.dated = "units" in self._arrays["time"].attrs
        self._side = attrs["zsr_side"]

    def array(self, name: str) -> Any:
        return self._arrays[name]

    def _load(self, array: Any) -> np.ndarray:
        try:
            values = np.asarray(array[...])
        except (icechunk.IcechunkError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"{self.location} is damaged: cannot read {array.basename!r} "
                f"({first_line(error)}). Restore a copy, or ingest the files into a new store."
            ) from None
        return values.astype(object) if values.dtype.kind == "T" else values

    @cached_property
    def targets(self) -> np.ndarray:
        return self._load(self._arrays["target"])

    @cached_property
    def order(self) -> np.ndarray:
        """The rows in the order that users see."""
        return np.argsort(self.targets) if self.sorted else np.arange(len(self.targets))

    @cached_property
    def time(self) -> np.ndarray:
        return self._load(self._arrays["time"])

    @cached_property
    def counts(self) -> dict[str, np.ndarray]:
        """The readings in each chunk, by variable, row and number. The last row is `SHARED`."""
        return dict(zip(self.series, self._load(self._group[COUNTS]), strict=True))

    @cached_property
    def side(self) -> xr.Dataset:
        side = xr.Dataset(coords={"target": self.targets})
        for name in self._side:
            values = self._load(self._arrays[name])
            if values.dtype == object:
                values[values == ""] = np.nan
            side[name] = xr.Variable("target", values, dict(self._arrays[name].attrs))
        return side

    def count(self, name: str, row: int, number: int) -> int:
        """The readings in a chunk, which may lie beyond what this version holds."""
        if name not in self.series or row >= len(self.targets):
            return 0
        counts = self.counts[name][row]
        return int(counts[number]) if number < len(counts) else 0

    def read_into(self, wanted: Sequence[Chunk], outs: Sequence[np.ndarray]) -> dict[Chunk, str]:
        """Fill each array with its chunk. Returns what is wrong with those that cannot be read."""
        faults = {}
        keys = {chunk: chunks.key(*chunk) for chunk in wanted if self.count(*chunk)}
        fetched = dict(zip(keys, chunks.fetch(self._store, list(keys.values())), strict=True))
        for chunk, out in zip(wanted, outs, strict=True):
            if chunk not in fetched:  # The record says that it holds only gaps.
                out[:] = np.nan
            elif (data := fetched[chunk]) is None:
                faults[chunk] = "missing"
            elif isinstance(data, BaseException):
                faults[chunk] = f"missing or unreadable ({first_line(data)})"
            else:
                try:
                    chunks.decode(data, out)
                except (ValueError, RuntimeError) as error:
                    faults[chunk] = f"damaged ({error})"
        return faults

    def read(self, wanted: Sequence[Chunk], outs: Sequence[np.ndarray]) -> None:
        """Fill each array with its chunk, or raise."""
        for (name, row, _), fault in self.read_into(wanted, outs).items():
            owner = "" if row == chunks.SHARED else f" at {self.targets[row]!r}"
            raise ValueError(
                f"Cannot read {self.location}: a chunk of {name!r}{owner} is {fault}. "
                "`zsr verify` lists all the damage."
            )

    def read_span(self, name: str, row: int, start: int, stop: int) -> np.ndarray:
        numbers = range(start // self.length, -(-stop // self.length))
        out = np.empty((len(numbers), self.length), self.series[name].dtype)
        self.read([(name, row, number) for number in numbers], list(out))
        return out.ravel()[start % self.length :][: stop - start]


def latest(location: str, repository: icechunk.Repository | None) -> Snapshot | None:
    """The newest version, or None if no write has ever finished."""
    if repository is None:
        return None
    with reaching(location):
        session = repository.readonly_session(BRANCH)
        if repository.lookup_snapshot(session.snapshot_id).parent_id is None:
            return None
        return Snapshot(location, session)


@lru_cache(maxsize=4)
def open_snapshot(location: str, snapshot: str) -> Snapshot:
    """A version by its id, opened once in each process."""
    repository = find_repository(location)
    if repository is None:
        raise unseen(location)
    with reaching(location):
        return Snapshot(location, repository.readonly_session(snapshot_id=snapshot))


def unseen(location: str) -> FileNotFoundError:
    return FileNotFoundError(f"This process cannot see the store {location}. {SHARE_THE_DATA}")
