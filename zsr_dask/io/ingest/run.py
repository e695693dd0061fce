"""`ingest`: read the files, settle the stations and the time axis, write, and commit."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from distributed import Client

from zsr_dask._checks import warn
from zsr_dask.cluster.executor import Executor, open_executor
from zsr_dask.data.periods import MIN_COVERAGE
from zsr_dask.io.ingest.catalogue import Catalogue, SiteTable, catalogue
from zsr_dask.io.ingest.eea import STATION, StationTable
from zsr_dask.io.ingest.endings import shorter_periods
from zsr_dask.io.ingest.files import Source, expand
from zsr_dask.io.ingest.options import Duplicates, Options, as_list, read_arguments
from zsr_dask.io.ingest.series import Averaging, Rules, place_of, write_stations
from zsr_dask.io.ingest.sheet import fold
from zsr_dask.io.ingest.sites import read_site_table
from zsr_dask.io.ingest.staging import Piece, Staged, stage, staging_area
from zsr_dask.io.ingest.summary import IngestSummary, IngestWarning, Tally
from zsr_dask.io.ingest.zones import (
    SeriesKey,
    StrayStampError,
    period_starts,
    time_axis,
)
from zsr_dask.io.store.reading import SHARED
from zsr_dask.io.store.repository import StorePath, locate
from zsr_dask.io.store.schema import (
    CLOCK,
    HOUR,
    NEVER,
    REPLACING,
    UNKNOWN,
    OnConflict,
    Schema,
    merge_stamps,
    to_utc,
    unknown_zone,
    usual_step,
)
from zsr_dask.io.store.transaction import Transaction, Written, collect, transaction

Names = str | Sequence[str]

_TASK_BYTES = 32 * 2**20


def ingest(
    files: Any,
    store: StorePath,
    *,
    source: str | None = None,
    sites: Any = None,
    site_column: str | None = None,
    side: Names | None = None,
    target: Names | None = None,
    target_name: str | None = None,
    target_pattern: str | None = None,
    shared: bool = False,
    time: Names | None = None,
    timezone: str | None = None,
    clock: str | None = None,
    dayfirst: bool | None = None,
    hour_ending: bool | None = None,
    variables: Names | Mapping[Any, str] | None = None,
    variable: str | None = None,
    value: str | None = None,
    wide: str | None = None,
    hours: Names | None = None,
    skip: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    units: Mapping[str, str] | str | None = None,
    missing: Any = None,
    replace: Mapping[Any, Any] | None = None,
    valid_range: Mapping[str, tuple[float | None, float | None]] | None = None,
    directions: Names | Mapping[str, bool] | None = None,
    flag: Names | None = None,
    valid: Any = None,
    encoding: str | None = None,
    decimal: str | None = None,
    step: str | None = None,
    min_coverage: float = MIN_COVERAGE,
    wind: Sequence[str] | None = None,
    duplicates: Duplicates = "error",
    append: bool = False,
    on_conflict: OnConflict = "error",
    client: Client | None = None,
    progress: bool = True,
) -> IngestSummary:
    """Read station files into a store, all or nothing, and say what was kept and dropped.

    Parameters
    ----------
    files
        A path, folder, glob, fsspec URL or DataFrame, or a list of them. CSV (also gzip and
        zip), Parquet, Excel and CF time-series NetCDF are told apart by their endings. With no
        files, `timezone`, `units` and `directions` say what the readings in the store are.
    store
        A local path or an s3:// URL.
    source
        Who published the files: "uk-air", "eea", "openaq", "epa", "madrid", "ndbc",
        "open-meteo", "stateair" or "uci-air-quality". It sets the arguments that their files
        need. Any that you pass wins.
    sites, site_column
        A table with a row of side information for each site, and its column of names if that
        differs from `target`. It must list every station that has readings.
    side
        The columns to keep as side information, from the site table or from the readings.
    target
        The column that names the station, by default "station". Several are joined by hyphens.
    target_name, target_pattern, shared
        For files with no such column: the station's name; a regular expression whose first
        group finds it in the file's name or title; or True for one series shared by all sites.
    time
        The column of stamps, by default "time"; or date and time; or year, month, day, hour and
        minute.
    timezone, clock
        The stations' zone, which the store records, and the zone that the stamps are written
        in if that differs. Stamps with offsets, or whose zone the file states, need neither.
    dayfirst
        Whether 01/02/2020 is in February. Needed only if the file cannot settle it.
    hour_ending
        Whether stamps mark the end of their period. They are then moved back an hour, or one
        step if that is shorter.
    variables
        The variables (in a wide file of one variable, the stations) to keep, or
        a mapping from their names in the files to new names.
    variable, value
        Long layout: the columns with each row's variable and its reading.
    wide
        Wide layout, a column for each station: the variable that they hold, or the column
        that names it.
    hours
        A row for each day: the hour columns, as a list or a pattern such as "H??".
    skip
        Rows to leave out, by the values in their columns, such as {"AggType": "day"}. A row must
        fit every column of the mapping, or of one in a list of mappings.
    units
        The units of each variable, or the column that holds them.
    missing
        Numbers and words that mark a gap, beyond the usual spellings and negative codes such as
        -999: a list for every column, or a mapping such as {"wd": [999]}.
    replace
        The numbers that words stand for, such as {"NR": 0, "<5": 2.5}, or for one column
        {"rain": {"NR": 0}}.
    valid_range
        The lowest and highest possible values, such as {"humidity": (0, 100)}. Others become gaps.
        None leaves an end open. A value such as 9999 within a closed end is a reading.
    directions
        The variables that are directions in degrees, beyond those whose names or attributes say
        so. A mapping such as {"DIR": False} says that one is not.
    flag, valid
        The validity columns, as names or a pattern, and the flags of readings to keep.
    encoding, decimal
        The text's encoding, by default UTF-8, and its decimal mark if the file cannot settle it.
    step, min_coverage, wind
        Average onto a step such as "1h", where this fraction of it has readings. `wind` names
        a speed and a direction to average as one vector.
    duplicates
        For different readings at one time: "error", "first", "last" or "mean".
    append, on_conflict
        Add to the store if it exists. For a reading that differs from the stored one, or
        that a flag withdraws: "error", "keep" or "replace". With "replace-span", each file
        replaces all that is stored from a station's first row in it to its last, gaps included.
    client, progress
        The Dask client whose workers read and write, by default the current one or else this
        process; and whether to show progress bars.

    Returns
    -------
    IngestSummary
        The rows and readings that were read, kept and dropped, and why. It prints as a report.

    Examples
    --------
    >>> import tempfile
    >>> rows = pd.DataFrame({"station": "Alder", "time": ["2024-05-01 08:00", "2024-05-01 09:00"]})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     print(ingest(rows.assign(NO2=[21.5, -999]), f"{folder}/air.zarr", timezone="UTC"))
    Files: 1
    Rows: 2 read, 2 kept, 0 dropped
    Readings: 1 added, 1 dropped (1 coded -999)
    """
    layouts = read_arguments(source, locals())
    sources, tally, options = expand(files), Tally(), layouts[0]
    timezone = options.timezone or _zone_of_frames(sources)
    if not sources and sites is None and (missing or replace or valid_range):
        raise ValueError(
            "missing=, replace= and valid_range= correct files as they are read, and not a store. "
            "Ingest the files into a new store with them."
        )
    table = None if sites is None else _site_table(sites, site_column, options, tally)
    with open_executor(client) as runner, transaction(locate(store), append, on_conflict) as write:
        summary = Job(runner, write, layouts, timezone, tally, progress).run(sources, table)
    for message in summary.warnings:
        warn(message, IngestWarning)
    return summary


def _site_table(
    sites: Any, site_column: str | None, options: Options, tally: Tally
) -> SiteTable | StationTable:
    by_code = site_column is None or fold(site_column) == fold(STATION)
    if options.eea_stations and by_code and (eea := StationTable.recognise(sites, options, tally)):
        return eea
    return read_site_table(sites, as_list(site_column) or options.target, options, tally)


def _zone_of_frames(sources: Sequence[Any]) -> str | None:
    """The named zone that the DataFrames' times are in, if they agree on one."""
    frames = [
        source.head(0).reset_index(allow_duplicates=True)
        for source in sources
        if isinstance(source, pd.DataFrame)
    ]
    zones = {str(kind.tz) for frame in frames for kind in frame.dtypes if hasattr(kind, "tz")}
    return zones.pop() if len(zones) == 1 and "/" in min(zones) else None


class Job:
    """One ingest into an open transaction.

    `layouts` are the ways in which a file may be read. They agree on all that concerns the store.
    """

    def __init__(
        self,
        runner: Executor,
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

    def run(self, sources: list[Source], sites: SiteTable | StationTable | None) -> IngestSummary:
        """Read the sources, write them and commit. Returns the account of it."""
        write, tally = self._write, self._tally
        if sources and self._unknown and (self._zone or self._options.clock):
            raise unknown_zone()
        with staging_area(write.location) as folder:
            files = self._stage(sources, folder)
            attrs = self._zone_attrs(files)
            if isinstance(sites, StationTable):
                read = [piece.target for file in files for piece in file.pieces if piece.target]
                sites = sites.describe([*read, *(write.base.targets if write.base else ())])
            found = catalogue(files, sites, write.base, self._options, self._zone, tally)
            stamps = _all_stamps(files, found)
            if not len(stamps) and not write.base:
                raise ValueError("There are no readings to make a store from.")
            if files:
                schema = Schema(found.side, self._axis(stamps, files), True, found.series, attrs)
            else:
                schema = self._description(found, attrs, sites is not None)
            written = self._write_stations(schema, found, stamps)
            write.commit(self._runner, written)
        conflicting = sum(part.conflicting for part in written)
        withdrawn = sum(part.withdrawn for part in written)
        replaced, removed = (conflicting, withdrawn) if write.on_conflict in REPLACING else (0, 0)
        if withdrawn > removed:
            tally.warn(
                "withdrawn", f"Stored readings kept, though now flagged invalid: {withdrawn}."
            )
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
            readings_removed=removed,
        )

    def _stage(self, sources: list[Source], folder: str) -> list[Staged]:
        def read(steps: dict[int, dict[SeriesKey, int]]) -> dict[int, Staged]:
            files, tasks = {}, {}
            for number, own in steps.items():
                arguments = sources[number], self._layouts, self._zone, own, f"{folder}/{number}"
                if isinstance(sources[number], pd.DataFrame):  # It stays out of the graph.
                    files[number] = stage(*arguments)
                else:
                    tasks[number] = self._runner.submit(stage, *arguments)
            done = collect(self._runner, list(tasks.values()), "Reading files", self._progress)
            return files | dict(zip(tasks, done, strict=True))

        numbers = range(len(sources))
        files = read({number: {} for number in numbers})
        steps = shorter_periods([files[number].periods for number in numbers], self._write.base)
        if any(steps):
            files |= read({number: own for number, own in enumerate(steps) if own})
        for number in numbers:
            self._tally.add(files[number].tally)
        return [files[number] for number in numbers]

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
        stated = {zone for file in files for zone in file.found.local_zones if "/" in zone}
        if not self._zone and known and len(stated) == 1:
            self._zone = stated.pop()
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

    def _write_stations(
        self, schema: Schema, found: Catalogue, stamps: np.ndarray
    ) -> list[Written]:
        options, averaging = self._options, None
        if options.step:
            zone = self._zone or "UTC"
            # A lone stamp at twenty past belongs to a step of twenty minutes at most.
            late = stamps[:1] - period_starts(stamps[:1], options.step, zone)
            interval = usual_step(stamps) or int(np.gcd.reduce([options.step, *late]))
            averaging = Averaging(options.step, options.min_coverage, zone, found.wind, interval)
        whole_span = self._write.on_conflict == "replace-span"
        rules = Rules(found.treatments, options.duplicates, averaging, whole_span)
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
