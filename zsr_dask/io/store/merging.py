"""The workers' half of a write: merging new readings into the chunks of their rows."""

import pickle
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from zsr_dask.io.store import chunks
from zsr_dask.io.store.repository import find_repository, is_remote, reaching
from zsr_dask.io.store.snapshot import Chunk, Series, Snapshot, open_snapshot, unseen
from zsr_dask.io.store.stamps import NEVER, Stamps, spell, to_utc

OnConflict = Literal["error", "keep", "replace"]

# For each variable of one row, its sorted distinct stamps and its values at them.
Readings = Mapping[str, tuple[np.ndarray, np.ndarray]]


class ConflictError(ValueError):
    """A new reading differs from the stored one."""

    variable: str
    stamp: int


@dataclass
class Written:
    """What one task wrote. None of it is visible until the client commits."""

    session: bytes = b""
    rows: list[int] = field(default_factory=list)
    counts: dict[Chunk, int] = field(default_factory=dict)
    added: int = 0
    repeated: int = 0
    conflicting: int = 0


def agree(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Equality up to the rounding of the less precise type, or of a spreadsheet's 15 digits."""
    precision = max(np.finfo(first.dtype).eps, np.finfo(second.dtype).eps, 1e-14)
    return np.abs(first - second) <= precision * np.abs(first)


def skipped_hour(place: str, stamp: int, zone: str) -> ValueError:
    """The error for a reading at a local time that never was."""
    return ValueError(
        f"{place}: there was no {np.datetime64(int(stamp), 's')} in {zone}, because the clocks "
        "went forward. If the stamps mark the end of each hour, as hours 1 to 24 do, ingest the "
        "files with hour_ending=True. If they keep standard time all year, name that zone with "
        "clock=, such as 'UTC', or 'Etc/GMT-1' for one hour ahead of UTC."
    )


@dataclass(frozen=True)
class Writer:
    """All that a task needs to write its rows."""

    location: str
    # Pickled here, because unpickling a session touches storage that the scheduler may not see.
    session: bytes
    base: str | None
    series: dict[str, Series]
    time: Stamps
    dated: bool
    length: int
    moved: bool  # whether stored readings change their position along time
    on_conflict: OnConflict
    # The zone that the stored stamps turn out to be in, if this write converts them to UTC.
    stored_clock: str | None = None

    def write(self, rows: Iterable[tuple[int, Readings]]) -> Written:
        """Merge readings into whole rows. No two tasks may share a row."""
        if not is_remote(self.location) and find_repository(self.location) is None:
            raise unseen(self.location)
        base = open_snapshot(self.location, self.base) if self.base else None
        time, written = self.time.unpack(), Written()
        with reaching(self.location), ThreadPoolExecutor(1) as uploads:
            session = pickle.loads(self.session)
            sending = uploads.submit(chunks.put, session.store, {})
            for row, readings in rows:  # One row is sent while the next is merged.
                written.rows.append(row)
                encoded = self._merge_row(base, time, row, readings, written)
                sending.result()
                sending = uploads.submit(chunks.put, session.store, encoded)
            sending.result()
        written.session = pickle.dumps(session)
        return written

    def _merge_row(
        self, base: Snapshot | None, time: np.ndarray, row: int, new: Readings, written: Written
    ) -> dict[str, bytes | None]:
        incoming = self._split(time, row, new)
        held = self._stored(base, time, row, list(incoming)) if base else {}
        changed = set(held) if self.moved else set()
        for chunk, (offsets, values) in incoming.items():
            name, _, number = chunk
            if chunk not in held:
                held[chunk] = self._blank(name)
            old = held[chunk][offsets]
            take = np.isnan(old)
            added = int(np.count_nonzero(take))
            if added < len(old):
                differs = ~take & ~agree(old, values)
                if base and differs.any() and self.on_conflict == "error":
                    stamps = time[number * self.length + offsets[differs]]
                    raise self._conflict(base, chunk, stamps, old[differs], values[differs])
                written.conflicting += int(differs.sum())
                written.repeated += len(old) - added - int(differs.sum())
                take |= differs & (self.on_conflict == "replace")
                offsets, values = offsets[take], values[take]
            written.added += added
            if len(offsets):
                held[chunk][offsets] = values
                changed.add(chunk)
        encoded: dict[str, bytes | None] = {}
        for chunk in changed:
            count = self.length - int(np.count_nonzero(np.isnan(held[chunk])))
            if count or (base and base.count(*chunk)):
                written.counts[chunk] = count
                encoded[chunks.key(*chunk)] = chunks.encode(held[chunk]) if count else None
        return encoded

    def _blank(self, name: str) -> np.ndarray:
        return np.full(self.length, np.nan, self.series[name].dtype)

    def _split(
        self, time: np.ndarray, row: int, new: Readings
    ) -> dict[Chunk, tuple[np.ndarray, np.ndarray]]:
        """The readings that are not gaps, by chunk, with their offsets in it."""
        pieces, seen = {}, None
        for name, (stamps, values) in new.items():
            if stamps is not seen:  # Variables usually share their stamps.
                seen, positions = stamps, np.searchsorted(time, stamps)
                edges = np.searchsorted(positions, range(0, len(time) + self.length, self.length))
                offsets = positions % self.length
            for number in np.flatnonzero(np.diff(edges)).tolist():
                part = slice(edges[number], edges[number + 1])
                valid = ~np.isnan(values[part])
                if valid.all():
                    pieces[name, row, number] = offsets[part], values[part]
                elif valid.any():
                    pieces[name, row, number] = offsets[part][valid], values[part][valid]
        return pieces

    def _stored(
        self, base: Snapshot, time: np.ndarray, row: int, touched: list[Chunk]
    ) -> dict[Chunk, np.ndarray]:
        """The stored chunks that this write may change, laid out on the new time axis."""
        if not self.moved:
            held = {c: np.empty(self.length, self.series[c[0]].dtype) for c in touched}
            base.read(list(held), list(held.values()))
            return held
        stamps = to_utc(base.time, self.stored_clock) if self.stored_clock else base.time
        held, real = {}, stamps != NEVER
        positions = np.searchsorted(time, stamps[real])
        for name, series in base.series.items():
            if row < len(base.targets) and base.counts[name][row].any():
                laid = np.full((-(-len(time) // self.length), self.length), np.nan, series.dtype)
                values = base.read_span(name, row, 0, len(stamps))
                if len(lost := base.time[~real & ~np.isnan(values)]):
                    raise skipped_hour(f"The stored {name!r}", lost[0], str(self.stored_clock))
                laid.ravel()[positions] = values[real]
                held |= {(name, row, number): values for number, values in enumerate(laid)}
        return held

    def _conflict(
        self, base: Snapshot, chunk: Chunk, stamps: np.ndarray, old: np.ndarray, new: np.ndarray
    ) -> ConflictError:
        name, row, _ = chunk
        owner = "" if row == chunks.SHARED else f" at {base.targets[row]!r}"
        shown = "; ".join(
            f"{spell(stamp, self.dated)} is stored as {was} and given as {now}"
            for stamp, was, now in zip(stamps[:3], old, new, strict=False)
        )
        error = ConflictError(
            f"New readings of {name!r}{owner} conflict with the store: {shown}. Nothing was "
            "written. Pass on_conflict='replace' to correct the store, or 'keep' to leave it."
        )
        error.variable, error.stamp = name, int(stamps[0])
        return error
