"""One write to a store: the client plans it, tasks merge readings into it, the client commits."""

import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, get_args

import numpy as np
import pandas as pd
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from zsr_dask._checks import check_choice
from zsr_dask.cluster.executor import Executor, Handle, progress_bar
from zsr_dask.io.store.chunks import Encoded, encode, send
from zsr_dask.io.store.reading import (
    COUNTS,
    FORMAT,
    RECENT,
    RECENT_COUNTS,
    SHARED,
    Chunk,
    Series,
    Snapshot,
    count_readings,
    open_snapshot,
    position_of,
)
from zsr_dask.io.store.repository import (
    BRANCH,
    BusyStoreError,
    Draft,
    attempt,
    is_remote,
    open_repository,
    writing_to,
)
from zsr_dask.io.store.schema import (
    NEVER,
    REPLACING,
    OnConflict,
    Schema,
    Stamps,
    agree,
    skipped_hour,
    spell,
    to_utc,
)

# The steps in a chunk. Between these, the first write fills its chunks exactly.
SHORTEST_CHUNK, LONGEST_CHUNK = 2**14, 2**16
# The variables, targets and steps in a chunk of recent readings. An append copies one or two of
# these for each series, so they are short. Reading takes time for each, so they are wide.
RECENT_CHUNK = 8, 16, 128
# So few readings cost less to copy than to keep apart.
FEW = 256
# A chunk takes in its recent readings when they are a quarter of the others, in it or in the chunk
# before it, or when they are this many.
_MOST_RECENT = 4096
# Recent readings pass through the client. A write that could bring it more rewrites chunks.
_MOST_TO_CLIENT = 2**24
_THREADS = 8
# The series that a thread merges in one go. On a disk, handing over each would cost more than
# merging it. On S3 each has its own thread, since it may have to wait for stored chunks.
_SERIES_AT_ONCE = 16
_DATES = {"units": "seconds since 1970-01-01 00:00:00", "calendar": "proleptic_gregorian"}


class NewSeries(NamedTuple):
    """What a write brings for one variable of one row."""

    stamps: np.ndarray  # sorted and distinct
    values: np.ndarray
    # The first and the last stamp of each span in which a gap withdraws the stored reading.
    withdrawn: np.ndarray = np.empty((0, 2), np.int64)


Readings = Mapping[str, NewSeries]
# A series' variable and row, and the sorted columns and the values that a write brings for it.
_Placed = tuple[str, int, np.ndarray, np.ndarray]


class ConflictError(ValueError):
    """A new reading differs from the stored one."""

    variable: str
    row: int
    stamp: int


@dataclass
class Written:
    """What one task wrote. None of it is visible until the client commits."""

    session: bytes = b""
    rows: list[int] = field(default_factory=list)
    # For each chunk that has changed, its readings and how many of them are recent.
    counts: dict[Chunk, tuple[int, int]] = field(default_factory=dict)
    # Columns and values for the client to put among the recent readings. NaN takes one out.
    recent: dict[Chunk, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    unsent: Encoded = field(default_factory=dict)  # empty by the time a task returns
    added: int = 0
    repeated: int = 0
    conflicting: int = 0
    withdrawn: int = 0  # the stored readings that conflict with a gap

    def include(self, other: "Written") -> None:
        """Add what was written to other chunks."""
        self.counts |= other.counts
        self.recent |= other.recent
        self.added += other.added
        self.repeated += other.repeated
        self.conflicting += other.conflicting
        self.withdrawn += other.withdrawn


@dataclass(frozen=True)
class Writer:
    """All that a task needs to write its rows."""

    location: str
    parent: str  # the version that the write adds to
    is_first: bool
    # The client's session, which has made room for the new readings. It is pickled here, because
    # unpickling a session touches storage that the scheduler may not see.
    session: bytes
    series: dict[str, Series]
    stamps: Stamps  # of the columns, after the write
    dated: bool
    length: int
    moved: bool  # whether stored readings change their columns
    most_to_client: int  # of one chunk's new readings
    on_conflict: OnConflict
    # The zone that the stored stamps turn out to be in, if this write converts them to UTC.
    stored_clock: str | None = None

    def write(self, rows: Iterable[tuple[int, Readings]]) -> Written:
        """Merge readings into whole rows. No two tasks may share a row."""
        # A session of this process's own: the client's would reach S3 at the client's address.
        repository = open_repository(self.location)
        session = attempt(self.location, partial(repository.writable_session, BRANCH))
        if session.snapshot_id != self.parent:
            raise BusyStoreError.at(self.location)
        fork = attempt(self.location, session.fork)
        fork.merge(pickle.loads(self.session))
        merger, written = _Merger(self, fork.store), Written()
        size = 1 if is_remote(self.location) else _SERIES_AT_ONCE
        threads = ThreadPoolExecutor(_THREADS)
        try:
            sending: list[Future[Written]] = []
            for row, readings in rows:  # One row is sent while the next is made.
                written.rows.append(row)
                for part in sending:
                    written.include(part.result())
                series = list(merger.split(row, readings))
                sending = [
                    threads.submit(merger.merge, series[start : start + size])
                    for start in range(0, len(series), size)
                ]
            for part in sending:
                written.include(part.result())
        finally:
            threads.shutdown(cancel_futures=True)
        written.session = pickle.dumps(fork)
        return written


class _Merger:
    """Merges new readings with the stored ones in a task."""

    def __init__(self, writer: Writer, store: Any) -> None:
        self._writer, self._store = writer, store
        self._base = None if writer.is_first else open_snapshot(writer.location, writer.parent)
        self._stamps = writer.stamps.unpack()
        self._order = np.argsort(self._stamps, kind="stable")
        self._time = self._stamps[self._order]
        self._arrays: dict[str, Any] = {}

    def _columns(self, stamps: np.ndarray) -> np.ndarray:
        return self._order[np.searchsorted(self._time, stamps)]

    def split(self, row: int, new: Readings) -> Iterator[_Placed]:
        """Each series of a row that may change.

        Where the series has stored readings, a gap among the values withdraws one.
        """
        seen = None
        for name, series in new.items():
            is_stored = self._base and self._base.readings_in(name, row)
            stamps, values = self._with_withdrawals(series) if is_stored else series[:2]
            if stamps is not seen:  # Variables usually share their stamps.
                seen, columns = stamps, self._columns(stamps)
                order: Any = np.argsort(columns) if (np.diff(columns) < 0).any() else slice(None)
            yield name, row, columns[order], values[order]
        if self._base and self._writer.moved:
            for name in self._base.series.keys() - new.keys():
                if self._base.readings_in(name, row):
                    yield name, row, np.empty(0, int), np.empty(0)

    def _with_withdrawals(self, series: NewSeries) -> tuple[np.ndarray, np.ndarray]:
        """The stamps and the values of a series, with a gap only where it withdraws a reading."""
        stamps, values, spans = series
        if (gaps := np.isnan(values)).any():
            stamps, values = stamps[~gaps], values[~gaps]
        if not len(spans):
            return stamps, values
        firsts, lasts = np.sort(spans, axis=0).T
        time = self._time[slice(*np.searchsorted(self._time, [firsts[0], lasts[-1] + 1]))]
        inside = np.searchsorted(firsts, time, "right") > np.searchsorted(lasts, time)
        empty = np.setdiff1d(time[inside], stamps, assume_unique=True)
        return np.append(stamps, empty), np.append(
            values, np.full(len(empty), np.nan, values.dtype)
        )

    def merge(self, series: Sequence[_Placed]) -> Written:
        """Merge some series' new readings, and send the chunks that change."""
        written = Written()
        for each in series:
            self._merge_series(*each, written)
        if written.unsent:
            attempt(self._writer.location, partial(send, self._store, written.unsent))
        return replace(written, unsent={})

    def _merge_series(
        self, name: str, row: int, columns: np.ndarray, values: np.ndarray, written: Written
    ) -> None:
        base, length = self._base, self._writer.length
        if base is None or not base.readings_in(name, row):
            if count := count_readings(values):
                written.added += count
                self._put_series(name, row, self._laid_out(name, columns, values), written)
            return
        if self._writer.moved:
            held = self._moved(base, name, row)
            columns, values = self._changes(name, row, columns, held[columns], values, written)
            held[columns] = values
            self._put_series(name, row, held, written)
            return
        edges = np.searchsorted(columns, range(0, len(self._stamps) + length, length))
        for number in np.flatnonzero(np.diff(edges)).tolist():
            part = slice(edges[number], edges[number + 1])
            self._merge_chunk(base, (name, row, number), columns[part], values[part], written)

    def _laid_out(self, name: str, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
        """A whole series, with these values in these sorted columns and gaps in the others."""
        dtype = self._writer.series[name].dtype
        if len(columns) == len(self._stamps):
            return values.astype(dtype, copy=False)
        held = np.full(len(self._stamps), np.nan, dtype)
        held[columns] = values
        return held

    def _moved(self, base: Snapshot, name: str, row: int) -> np.ndarray:
        """A stored series, laid out in the columns that this write gives it."""
        stored, clock = base.read_span(name, row, 0, len(base.time)), self._writer.stored_clock
        stamps = to_utc(base.time, clock) if clock else base.time
        real = stamps != NEVER
        if len(lost := base.time[~real & ~np.isnan(stored)]):
            raise skipped_hour(f"The stored {name!r}", lost[0], str(clock))
        return self._laid_out(name, self._columns(stamps[real]), stored[real])

    def _put_series(self, name: str, row: int, held: np.ndarray, written: Written) -> None:
        length = self._writer.length
        for number, start in enumerate(range(0, len(held), length)):
            self._put((name, row, number), held[start : start + length], written)

    def _merge_chunk(
        self,
        base: Snapshot,
        chunk: Chunk,
        columns: np.ndarray,
        values: np.ndarray,
        written: Written,
    ) -> None:
        name, row, number = chunk
        start, (count, recent), added = number * base.length, base.count(*chunk), written.added
        held, old = None, np.full(len(columns), np.nan)
        if overlaps := count and columns[0] < len(base.stamps):
            held = self._stored(base, chunk)
            old = held[columns - start]
        columns, values = self._changes(name, row, columns, old, values, written)
        if not len(columns):
            return
        if overlaps:
            recent -= int(np.isin(columns, base.read_recent(*chunk)[0]).sum())
        # A chunk that has only just begun will be about as full as the one before it.
        settled = max(base.settled(name, row, one) for one in (max(number - 1, 0), number))
        removed = len(values) - count_readings(values)
        count, recent = count + written.added - added - removed, recent + len(columns)
        if (
            not removed  # Among the recent readings, a gap lets the older value show through.
            and base.readings_in(name, row) > FEW
            and recent < np.clip(settled / 4, FEW, _MOST_RECENT)
            and len(columns) <= self._writer.most_to_client
        ):
            written.recent[chunk] = columns, values.astype(self._writer.series[name].dtype)
            written.counts[chunk] = count, recent
            return
        held = self._stored(base, chunk) if held is None else held
        held[columns - start] = values
        self._put(chunk, held, written)
        if len(taken_in := base.read_recent(*chunk)[0]):
            written.recent[chunk] = taken_in, np.broadcast_to(np.nan, len(taken_in))

    def _stored(self, base: Snapshot, chunk: Chunk) -> np.ndarray:
        """A chunk's stored values, and gaps for the times that this write adds to it."""
        name, row, number = chunk
        size = min(base.length, len(self._stamps) - number * base.length)
        held = np.full(size, np.nan, self._writer.series[name].dtype)
        if base.count(*chunk)[0]:
            stored = base.read_chunks(name, row, range(number, number + 1))
            held[: len(stored)] = stored
        return held

    def _changes(
        self,
        name: str,
        row: int,
        columns: np.ndarray,
        old: np.ndarray,
        new: np.ndarray,
        written: Written,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The columns and values of those new readings that change the store. Counts each kind."""
        stored, given = ~np.isnan(old), ~np.isnan(new)
        fills, differs = given & ~stored, stored & ~agree(old, new)
        if differs.any() and self._writer.on_conflict == "error":
            stamps = self._stamps[columns[differs]]
            raise self._conflict(name, row, stamps, old[differs], new[differs])
        written.added += int(fills.sum())
        written.conflicting += int((differs & given).sum())
        written.withdrawn += int((differs & ~given).sum())
        written.repeated += int((stored & ~differs).sum())
        take = fills | differs if self._writer.on_conflict in REPLACING else fills
        return columns[take], new[take]

    def _conflict(
        self, name: str, row: int, stamps: np.ndarray, old: np.ndarray, new: np.ndarray
    ) -> ConflictError:
        owner = f" at {self._base.targets[row]!r}" if self._base and row != SHARED else ""
        shown = "; ".join(
            f"{spell(stamp, self._writer.dated)} is stored as {was} and "
            + ("is now flagged as invalid" if np.isnan(now) else f"given as {now}")
            for stamp, was, now in zip(stamps[:3], old, new, strict=False)
        )
        error = ConflictError(
            f"New readings of {name!r}{owner} conflict with the store: {shown}. Nothing was "
            "written. Pass on_conflict='replace' to correct the store, or 'keep' to leave it."
        )
        error.variable, error.row, error.stamp = name, row, int(stamps[0])
        return error

    def _put(self, chunk: Chunk, values: np.ndarray, written: Written) -> None:
        """Replace a whole chunk, which then has no recent readings."""
        name, row, number = chunk
        if name not in self._arrays:
            open_array = partial(zarr.open_array, self._store, path=name, zarr_format=3)
            self._arrays[name] = attempt(self._writer.location, open_array)
        written.unsent |= encode(self._arrays[name], position_of(row, number), values)
        written.counts[chunk] = count_readings(values), 0


@contextmanager
def transaction(location: str, append: bool, on_conflict: OnConflict) -> Iterator["Transaction"]:
    """Begin a write. Unless it is committed, the store stays as it was."""
    check_choice("on_conflict rule", on_conflict, get_args(OnConflict))
    with writing_to(location) as draft:
        begun = Transaction(draft, on_conflict)
        if begun.base is not None and not append:
            raise FileExistsError(
                f"The store {location} already exists. Add to it with append=True (--append), "
                "or choose another path."
            )
        yield begun


class Transaction:
    """One write: `plan`, then tasks that call the `Writer`, then `commit`.

    `base` is the version that it adds to, or None for a new store.
    """

    def __init__(self, draft: Draft, on_conflict: OnConflict) -> None:
        self._draft, self.location, self.on_conflict = draft, draft.location, on_conflict
        self.base = None if draft.is_first else open_snapshot(self.location, draft.parent)

    def plan(self, new: Schema) -> tuple[Writer, dict[str, int]]:
        """Make room for new data. Returns the writer, and the row of each target."""
        base = self.base
        self._schema = schema = Schema.of(base).extend(new, self.on_conflict) if base else new
        targets = schema.side["target"].values
        self._stamps, moved = _arrange_columns(base, schema)
        length = base.length if base else _chunk_length(len(schema.time))
        fork = attempt(self.location, self._draft.session.fork)
        attempt(self.location, partial(self._make_room, fork.store, length), overlap=False)
        self._writer = Writer(
            location=self.location,
            parent=self._draft.parent,
            is_first=base is None,
            session=pickle.dumps(fork),
            series=schema.series,
            stamps=Stamps.pack(self._stamps),
            dated=schema.dated,
            length=length,
            moved=moved,
            most_to_client=_MOST_TO_CLIENT // max(len(targets) * len(new.series), 1),
            on_conflict=self.on_conflict,
            stored_clock=schema.stored_clock,
        )
        return self._writer, {target: row for row, target in enumerate(targets)}

    def _make_room(self, store: Any, length: int) -> None:
        group = zarr.open_group(store, mode="a", zarr_format=3)
        for name, series in self._schema.series.items():
            shape = (self._schema.side.sizes["target"], len(self._stamps))[-len(series.dims) :]
            if (array := _resized(group, name, shape)) is None:
                # LZ4 decodes three times as fast as Zstandard.
                chunks = (1, length)[-len(shape) :]
                array = _create(group, name, series.dims, shape, chunks, series.dtype, "lz4")
            if dict(array.attrs) != series.attrs:
                array.attrs.put(series.attrs)

    def commit(self, runner: Executor, written: list[Written]) -> None:
        """Make everything that the tasks wrote visible at once. No change makes no version."""
        if self.base and self._writer.moved:
            done = {row for part in written for row in part.rows}
            rest = [row for row in range(SHARED, len(self.base.targets)) if row not in done]
            tasks = [
                runner.submit(_move_rows, self._writer, rest[start : start + 8])
                for start in range(0, len(rest), 8)
            ]
            written = written + runner.gather(tasks)
        changes = Written()
        for part in written:
            changes.include(part)
        if self.base and not changes.counts and Schema.of(self.base).equals(self._schema):
            return
        session = self._draft.session
        for fork in [self._writer.session, *(part.session for part in written)]:
            session.merge(pickle.loads(fork))
        group = attempt(self.location, partial(zarr.open_group, session.store, zarr_format=3))
        self._write_recent(group, changes)
        for step in partial(self._write_counts, group, changes), partial(self._describe, group):
            attempt(self.location, step, overlap=False)
        self._draft.commit("Append" if self.base else "Create")

    def _write_recent(self, group: zarr.Group, changes: Written) -> None:
        names, rows = list(self._schema.series), self._schema.side.sizes["target"]
        shape = len(names), max(rows, 1), len(self._stamps)

        def make_room() -> Any:
            array = None if self._writer.moved else _resized(group, RECENT, shape)
            dims = "series", "target", "time"
            return (
                _create(group, RECENT, dims, shape, RECENT_CHUNK, "f8") if array is None else array
            )

        array = attempt(self.location, make_room, overlap=False)
        # In batches that share no chunk, so that memory is bounded and S3 is kept busy.
        batches = defaultdict(list)
        for (name, row, _), (columns, values) in changes.recent.items():
            place = np.broadcast_arrays(names.index(name), max(row, 0), columns)
            batches[max(row, 0) // (4 * RECENT_CHUNK[1])].append((*place, values))
        for batch in batches.values():
            *cells, values = map(np.concatenate, zip(*batch, strict=True))
            put = partial(array.set_coordinate_selection, tuple(cells), values.astype("f8"))
            attempt(self.location, put)

    def _write_counts(self, group: zarr.Group, changes: Written) -> None:
        base, names = self.base, list(self._schema.series)
        rows, numbers = (
            self._schema.side.sizes["target"],
            -(-len(self._stamps) // self._writer.length),
        )
        for which, path in enumerate([COUNTS, RECENT_COUNTS]):
            counts = np.zeros((len(names), rows + 1, numbers), np.int32)
            by_name = dict(zip(names, counts, strict=True))
            if base and not self._writer.moved:
                for name, old in (base.counts, base.recent_counts)[which].items():
                    by_name[name][: len(old) - 1, : old.shape[1]] = old[:-1]
                    by_name[name][SHARED, : old.shape[1]] = old[SHARED]
            for (name, row, number), both in changes.counts.items():
                by_name[name][row, number] = both[which]
            _write_whole(group, path, ("series", "row", "chunk"), counts, {})

    def _describe(self, group: zarr.Group) -> None:
        """Write the coordinates, the side information and the attributes."""
        schema, base = self._schema, self.base
        if not (base and np.array_equal(base.stamps, self._stamps)):
            _write_whole(group, "time", ("time",), self._stamps, _DATES if schema.dated else {})
        if not (base and base.side.identical(schema.side)):
            for label, variable in schema.side.variables.items():
                _write_whole(group, str(label), ("target",), variable.values, variable.attrs)
        in_order = schema.side.get_index("target").is_monotonic_increasing
        ours: dict[str, Any] = {
            "zsr_format": FORMAT,
            "zsr_sorted": base.sorted if base else in_order,
            "zsr_chunk_length": self._writer.length,
            "zsr_series": list(schema.series),
            "zsr_side": list(schema.side.data_vars),
        }
        group.attrs.put(schema.attrs | ours)


def _chunk_length(steps: int) -> int:
    """The chunk length for a new store with so many steps."""
    chunks = max(-(-steps // LONGEST_CHUNK), 1)
    return max(-(-steps // chunks), SHORTEST_CHUNK)


def _arrange_columns(base: Snapshot | None, schema: Schema) -> tuple[np.ndarray, bool]:
    """The time of each column after a write, and whether stored readings must move.

    New times go last. Only many that are earlier are worth writing the store again in order.
    """
    if base is None or schema.stored_clock:
        return schema.time, base is not None
    new = np.setdiff1d(schema.time, base.time, assume_unique=True)
    earlier = np.count_nonzero(new < base.time[-1]) if len(base.time) else 0
    if earlier and (len(base.time) <= FEW or earlier >= len(base.time) / 4):
        return schema.time, True
    return np.concatenate([base.stamps, new]), False


def _resized(group: zarr.Group, name: str, shape: tuple[int, ...]) -> Any:
    """An array with a new shape, or None if the group has none of this name."""
    array: Any = group.get(name)
    if array is not None and array.shape != shape:
        array.resize(shape)
    return array


def _create(
    group: zarr.Group,
    name: str,
    dims: tuple[str, ...],
    shape: tuple[int, ...],
    chunks: tuple[int, ...],
    dtype: Any,
    compressor: Any = "zstd",
    attrs: dict[Any, Any] | None = None,
) -> Any:
    dtype = np.dtype(dtype)
    size = 1 if dtype.kind == "T" else dtype.itemsize
    level = 5 if compressor == "lz4" else 1
    blosc = BloscCodec(typesize=size, cname=compressor, clevel=level, shuffle="shuffle")
    return group.create_array(
        name,
        shape=shape,
        dtype=dtype,
        chunks=chunks,
        compressors=[blosc, Crc32cCodec()],
        fill_value=np.nan if dtype.kind == "f" else None,
        dimension_names=dims,
        attributes=attrs,
        overwrite=True,
    )


def _write_whole(
    group: zarr.Group, name: str, dims: tuple[str, ...], values: np.ndarray, attrs: dict[Any, Any]
) -> None:
    if values.dtype == object:
        values = np.where(pd.isna(values), "", values).astype(np.dtypes.StringDType())
    chunks = tuple(max(size, 1) for size in values.shape)
    _create(group, name, dims, values.shape, chunks, values.dtype, attrs=attrs)[...] = values


def _move_rows(writer: Writer, rows: list[int]) -> Written:
    return writer.write((row, {}) for row in rows)


def collect(runner: Executor, tasks: Sequence[Handle], label: str, progress: bool) -> list[Any]:
    """The tasks' results in order, behind a progress bar."""
    results = {}
    with progress_bar(label, len(tasks), progress) as advance:
        for position, result in runner.completed(tasks):
            results[position] = result
            advance(1)
    return [results[position] for position in range(len(tasks))]
