"""The client's half of a write: claim the store, plan the arrays, commit once at the end."""

import pickle
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, get_args

import filelock
import fsspec
import icechunk
import numpy as np
import pandas as pd
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec

from zsr_dask._checks import check_choice
from zsr_dask.cluster.progress import progress_bar
from zsr_dask.cluster.runner import Handle, Runner
from zsr_dask.io.store import chunks
from zsr_dask.io.store.merging import OnConflict, Writer, Written
from zsr_dask.io.store.repository import (
    BRANCH,
    STAGING,
    create_repository,
    find_repository,
    is_remote,
    reaching,
)
from zsr_dask.io.store.schema import Schema
from zsr_dask.io.store.snapshot import COUNTS, FORMAT, TIME_UNITS, latest
from zsr_dask.io.store.stamps import Stamps

_LOCK = "writer.lock"
# All that is left if a writer is killed before its repository exists.
_OURS = {"snapshots", STAGING, _LOCK}


def _busy(location: str) -> ValueError:
    return ValueError(
        f"Another writer is using {location}, so this write changed nothing. "
        "Run it again when the other has finished."
    )


@contextmanager
def _claim(location: str) -> Iterator[None]:
    """Hold a local folder against other writers: on a disk, Icechunk's commits can race."""
    folder = Path(location)
    fresh = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise _busy(location) from None
    with held:
        try:
            yield
        except BaseException:
            if fresh and latest(location, find_repository(location)) is None:
                shutil.rmtree(folder, ignore_errors=True)
            raise


def _check_vacant(location: str) -> None:
    files, path = fsspec.url_to_fs(location, use_listings_cache=False)
    names = {Path(name).name for name in files.ls(path, detail=False)} if files.exists(path) else ()
    if (files.isfile(path) or not _OURS.issuperset(names)) and not find_repository(location):
        raise FileExistsError(
            f"{location} already exists, and is not a store that can be appended to. "
            "Choose another path. A plain zarr folder becomes a store with "
            "write_store(open_store(folder), new_path)."
        )


@contextmanager
def transaction(location: str, append: bool, on_conflict: OnConflict) -> Iterator["Transaction"]:
    """Begin a write. Unless it is committed, the store stays as it was."""
    check_choice("on_conflict rule", on_conflict, get_args(OnConflict))
    if find_repository(location) is None:
        _check_vacant(location)
    with ExitStack() as stack:
        if not is_remote(location):
            stack.enter_context(_claim(location))
        begun = Transaction(location, on_conflict)
        if begun.base is not None and not append:
            raise FileExistsError(
                f"The store {location} already exists. Add to it with append=True (--append), "
                "or choose another path."
            )
        yield begun


class Transaction:
    """One write: `plan`, then tasks that call the `Writer`, then `commit`."""

    def __init__(self, location: str, on_conflict: OnConflict) -> None:
        self.location, self.on_conflict = location, on_conflict
        repository = find_repository(location) or create_repository(location)
        with reaching(location):
            # The session comes first: a commit after this moment then fails ours.
            self._session = repository.writable_session(BRANCH)
        self.base = latest(location, repository)

    def plan(self, new: Schema) -> tuple[Writer, dict[str, int]]:
        """Make room for new data. Returns the writer, and the row of each target."""
        base = self.base
        schema = Schema.of(base).extend(new, self.on_conflict) if base else new
        targets = schema.side["target"].values
        length = base.length if base else chunks.LENGTH
        fork = self._session.fork()
        group = zarr.open_group(fork.store, mode="a", zarr_format=3)
        for name, series in schema.series.items():
            shape = (len(targets), len(schema.time))[-len(series.dims) :]
            if base and name in base.series:
                # Not `resize`, which would visit every chunk to see whether it must go.
                metadata = base.array(name).metadata.update_shape(shape)
                files = metadata.update_attributes(series.attrs).to_buffer_dict(chunks.PROTOTYPE)
                chunks.put(fork.store, {f"{name}/zarr.json": files["zarr.json"].to_bytes()})
                continue
            group.create_array(
                name,
                shape=shape,
                dtype=series.dtype,
                chunks=(1, length)[-len(shape) :],
                compressors=chunks.codecs(series.dtype),
                fill_value=np.nan,
                dimension_names=series.dims,
                attributes=series.attrs,
            )
        self._schema = schema
        self._writer = Writer(
            location=self.location,
            session=pickle.dumps(fork),
            base=base.id if base else None,
            series=schema.series,
            time=Stamps.pack(schema.time),
            dated=schema.dated,
            length=length,
            moved=bool(base and not np.array_equal(base.time, schema.time[: len(base.time)])),
            on_conflict=self.on_conflict,
        )
        return self._writer, {target: row for row, target in enumerate(targets)}

    def commit(self, runner: Runner, written: list[Written]) -> None:
        """Make everything that the tasks wrote visible at once. No change makes no version."""
        if self.base and self._writer.moved:
            done = {row for part in written for row in part.rows}
            rest = [row for row in range(chunks.SHARED, len(self.base.targets)) if row not in done]
            tasks = [
                runner.submit(_move_rows, self._writer, rest[start : start + 8])
                for start in range(0, len(rest), 8)
            ]
            written = written + runner.gather(tasks)
        counts = {chunk: count for part in written for chunk, count in part.counts.items()}
        if self.base and not counts and Schema.of(self.base).equals(self._schema):
            return
        with reaching(self.location):
            for session in [self._writer.session, *(part.session for part in written)]:
                self._session.merge(pickle.loads(session))
            self._describe(counts)
            try:
                self._session.commit("Append" if self.base else "Create")
            except icechunk.ConflictError:
                raise _busy(self.location) from None

    def _describe(self, changed: dict[tuple[str, int, int], int]) -> None:
        """Write the coordinates, the side information and the count of readings in each chunk."""
        schema, base, length = self._schema, self.base, self._writer.length
        targets = schema.side["target"].values
        group = zarr.open_group(self._session.store, mode="a", zarr_format=3)
        shape = len(schema.series), len(targets) + 1, -(-len(schema.time) // length)
        counts = np.zeros(shape, np.int32)
        by_name = dict(zip(schema.series, counts, strict=True))
        for name, old in base.counts.items() if base else ():
            by_name[name][: len(old) - 1, : old.shape[1]] = old[:-1]
            by_name[name][chunks.SHARED, : old.shape[1]] = old[chunks.SHARED]
        for (name, row, number), count in changed.items():
            by_name[name][row, number] = count
        _write_whole(group, COUNTS, ["series", "row", "chunk"], counts, {})
        dates = {"units": TIME_UNITS, "calendar": "proleptic_gregorian"} if schema.dated else {}
        _write_whole(group, "time", ["time"], schema.time, dates)
        if not (base and base.side.identical(schema.side)):
            for label, variable in schema.side.variables.items():
                _write_whole(group, str(label), ["target"], variable.values, variable.attrs)
        ours: dict[str, Any] = {
            "zsr_format": FORMAT,
            "zsr_sorted": base.sorted if base else pd.Index(targets).is_monotonic_increasing,
            "zsr_chunk_length": length,
            "zsr_series": list(schema.series),
            "zsr_side": list(schema.side.data_vars),
        }
        group.attrs.put(schema.attrs | ours)


def _write_whole(
    group: zarr.Group, name: str, dims: list[str], values: np.ndarray, attrs: dict[Any, Any]
) -> None:
    if values.dtype == object:
        values = np.where(pd.isna(values), "", values).astype(np.dtypes.StringDType())
    group.create_array(
        name,
        data=values,
        chunks=tuple(max(size, 1) for size in values.shape),
        compressors=[ZstdCodec(level=1), Crc32cCodec()],
        dimension_names=dims,
        attributes=attrs,
        overwrite=True,
    )


def _move_rows(writer: Writer, rows: list[int]) -> Written:
    return writer.write((row, {}) for row in rows)


def collect(runner: Runner, tasks: Sequence[Handle], label: str, progress: bool) -> list[Any]:
    """The tasks' results in order, behind a progress bar."""
    results = {}
    with progress_bar(label, len(tasks), progress) as advance:
        for position, result in runner.completed(tasks):
            results[position] = result
            advance(1)
    return [results[position] for position in range(len(tasks))]
