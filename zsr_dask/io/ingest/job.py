"""One ingest, from the client's side: stage the files, settle the axes, write, commit."""

import numpy as np
import pandas as pd

from zsr_dask.cluster.runner import Runner
from zsr_dask.io.ingest.averaging import Averaging
from zsr_dask.io.ingest.axis import StrayStampError, merge_stamps, period_starts, time_axis
from zsr_dask.io.ingest.catalogue import Catalogue, SiteTable, catalogue
from zsr_dask.io.ingest.options import Options
from zsr_dask.io.ingest.series import Rules, place_of, write_stations
from zsr_dask.io.ingest.sources import Source
from zsr_dask.io.ingest.staging import Piece, Staged, stage, staging_area
from zsr_dask.io.ingest.summary import IngestSummary, Tally
from zsr_dask.io.store.reading import SHARED
from zsr_dask.io.store.schema import (
    CLOCK,
    HOUR,
    NEVER,
    UNKNOWN,
    Schema,
    to_utc,
    unknown_zone,
    usual_step,
)
from zsr_dask.io.store.transaction import Transaction, Written, collect

_TASK_BYTES = 32 * 2**20


class Job:
    """One ingest into an open transaction.

    `layouts` are the ways in which a file may be read. They agree on all that concerns the store.
    """

    def __init__(
        self,
        runner: Runner,
        write: Transaction,
        layouts: list[Options],
        timezone: str | None,
        tally: Tally,
        progress: bool,
    ) -> None:
        self._runner, self._write, self._tally, self._progress = runner, write, tally, progress
        self._layouts, self._options = layouts, layouts[0]
        attrs = write.base.attrs if write.base else {}
        stored, self._unknown = attrs.get("timezone"), attrs.get(CLOCK) == UNKNOWN
        self._zone = stored or timezone
        if stored and timezone and stored != timezone:
            tally.warn("zone", f"The store keeps its time zone, {stored}, and not {timezone}.")
        if write.base and timezone and not (stored or CLOCK in attrs) and timezone != "UTC":
            tally.warn(
                "zone",
                f"The store had no time zone, and now has {timezone}. Its times are taken for UTC. "
                "If they are local times, ingest everything into a new store.",
            )
        if write.base and not write.base.dated:
            raise ValueError(f"{write.location} has a plain index for time, and takes no dates.")

    def run(self, sources: list[Source], sites: SiteTable | None) -> IngestSummary:
        """Read the sources, write them and commit. Returns the account of it."""
        write, tally = self._write, self._tally
        if sources and self._unknown and (self._zone or self._options.clock):
            raise unknown_zone()
        with staging_area(write.location) as folder:
            files = self._stage(sources, folder)
            attrs = self._zone_attrs(files)
            found = catalogue(files, sites, write.base, self._options, self._zone, tally)
            stamps = _all_stamps(files, found)
            if not len(stamps) and not write.base:
                raise ValueError("There are no readings to make a store from.")
            if files:
                schema = Schema(found.side, self._axis(stamps, files), True, found.series, attrs)
            else:
                schema = self._description(found, attrs, sites is not None)
            written = self._write_stations(schema, found, usual_step(stamps))
            write.commit(self._runner, written)
        conflicting = sum(part.conflicting for part in written)
        replaced = conflicting if write.on_conflict == "replace" else 0
        tally.readings_dropped["already stored"] += sum(part.repeated for part in written)
        tally.readings_dropped["stored value kept"] += conflicting - replaced
        return IngestSummary(
            files=len(sources),
            rows_read=tally.rows_read,
            rows_dropped=+tally.rows_dropped,
            readings_added=sum(part.added for part in written),
            readings_replaced=replaced,
            readings_dropped=+tally.readings_dropped,
            text_columns=found.text_columns,
            warnings=list(tally.warnings.values()),
        )

    def _stage(self, sources: list[Source], folder: str) -> list[Staged]:
        files, tasks = {}, {}
        for number, source in enumerate(sources):
            arguments = source, self._layouts, self._zone, f"{folder}/{number}"
            if isinstance(source, pd.DataFrame):  # It is here already, and stays out of the graph.
                files[number] = stage(*arguments)
            else:
                tasks[number] = self._runner.submit(stage, *arguments)
        read = collect(self._runner, list(tasks.values()), "Reading files", self._progress)
        files |= zip(tasks, read, strict=True)
        for number in range(len(sources)):
            self._tally.add(files[number].tally)
        return [files[number] for number in range(len(sources))]

    def _zone_attrs(self, files: list[Staged]) -> dict[str, str]:
        """What the store is to record of the zone: its name, or else whether the times are UTC."""
        zones = {zone: place for file in files[::-1] for zone, place in file.found.zones.items()}
        known = [zone for zone in zones if zone]
        if "" in zones and known:
            raise ValueError(
                f"{zones[known[0]]} has stamps in a known time zone, and {zones['']} has stamps "
                "in none, so they may be hours apart. Name the stations' zone with timezone=, or "
                "the zone of those stamps with clock=."
            )
        if self._unknown and known:
            raise unknown_zone()
        named = [zone for zone in known if "/" in zone and zone != self._options.clock]
        if not self._zone and len(known) == len(named) == 1:
            self._zone = named[0]
        if self._zone:
            return {"timezone": self._zone}
        return {CLOCK: "UTC" if known else UNKNOWN} if zones else {}

    def _description(self, found: Catalogue, attrs: dict[str, str], has_sites: bool) -> Schema:
        """With no files to read, the arguments say what the stored readings are."""
        base, time = self._write.base, np.array([], np.int64)
        clock = (self._options.clock or self._zone) if self._unknown else None
        if base and clock:
            stamps = to_utc(base.time, clock)
            time = time_axis(time, stamps[stamps != NEVER], None, self._zone or clock)
        describes = bool(clock or self._options.units) or not has_sites
        return Schema(found.side, time, True, found.series, attrs, describes, stored_clock=clock)

    def _axis(self, stamps: np.ndarray, files: list[Staged]) -> np.ndarray:
        base, step, zone = self._write.base, self._options.step, self._zone or "UTC"
        starts = period_starts(stamps, step, zone) if step else stamps
        try:
            axis = time_axis(np.unique(starts), base.time if base else stamps[:0], step, zone)
        except StrayStampError as error:
            stamp = int(stamps[np.argmax(starts == error.stamp)])
            file = next(file for file in files if stamp in file.stamps.unpack())
            (place,) = self._runner.gather([self._runner.submit(place_of, file.pieces, stamp)])
            raise ValueError(f"{place}: {error}") from None
        if base and len(base.time) > 1 and np.diff(axis).min() < HOUR <= np.diff(base.time).min():
            self._tally.warn(
                "step",
                f"The store's time step is now {np.diff(axis).min() / 60:g} minutes. To keep a "
                "store hourly, append finer data with step='1h'.",
            )
        return axis

    def _write_stations(self, schema: Schema, found: Catalogue, usual: int | None) -> list[Written]:
        options, averaging = self._options, None
        if options.step:
            zone, interval = self._zone or "UTC", usual or options.step
            averaging = Averaging(options.step, options.min_coverage, zone, found.wind, interval)
        rules = Rules(found.treatments, options.duplicates, averaging)
        writer, row_of = self._write.plan(schema)
        stations = [(SHARED if t is None else row_of[t], p) for t, p in found.pieces.items()]
        batches = _batches(stations, self._runner.capacity.threads)
        tasks = [self._runner.submit(write_stations, writer, batch, rules) for batch in batches]
        results = collect(self._runner, tasks, "Writing stations", self._progress)
        for _, tally in results:
            self._tally.add(tally)
        return [written for written, _ in results]


def _all_stamps(files: list[Staged], found: Catalogue) -> np.ndarray:
    """The times of all the readings, once those to be interpolated have been."""
    stamps = np.array([], np.int64)
    packed = {(f.stamps.steps.tobytes(), f.stamps.repeats.tobytes()): f for f in files}
    for file in packed.values():
        stamps = merge_stamps(stamps, file.stamps.unpack())
    if start := max((one.moved for one in found.treatments.values()), default=0):
        whole = stamps % HOUR == 0
        return merge_stamps(stamps[~whole], stamps[whole][:-1] + start)
    return stamps


def _batches(
    stations: list[tuple[int, list[Piece]]], threads: int
) -> list[list[tuple[int, list[Piece]]]]:
    """Stations in groups large enough to be worth a task, and numerous enough to share out."""
    sizes = [sum(piece.stop - piece.start for piece in pieces) for _, pieces in stations]
    most = min(_TASK_BYTES, sum(sizes) / threads)
    batches: dict[int, list[tuple[int, list[Piece]]]] = {}
    for station, before in zip(stations, np.cumsum(sizes) - sizes, strict=True):
        batches.setdefault(int(before // most), []).append(station)
    return list(batches.values())
