"""The first pass: a file's readings are put aside by station, and what they show is noted."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, NamedTuple
from uuid import uuid4

import numpy as np
import pandas as pd

from zsr_dask._files import filesystem
from zsr_dask.data.plausible import Extremes
from zsr_dask.io.ingest.files import Request, Source, reading, tables
from zsr_dask.io.ingest.layouts import Columns, assign
from zsr_dask.io.ingest.numbers import GAPS, NumberReader
from zsr_dask.io.ingest.options import Options, lookup
from zsr_dask.io.ingest.reshaping import Findings, Reshaper
from zsr_dask.io.ingest.rows import RowFilter
from zsr_dask.io.ingest.sheet import (
    Block,
    Sheet,
    distinct,
    fold,
)
from zsr_dask.io.ingest.sites import Fact, facts_in, facts_in_title
from zsr_dask.io.ingest.summary import Tally
from zsr_dask.io.ingest.times import TimeReader
from zsr_dask.io.ingest.titles import Title, number_in
from zsr_dask.io.ingest.zones import UTC, Localiser, Period, Records, SeriesKey
from zsr_dask.io.store.repository import STAGING, is_remote, unseen
from zsr_dask.io.store.schema import DAY, HOUR, Stamps, is_daily, merge_stamps

BATCH_BYTES = 24 * 2**20
_OBJECT_BYTES = 800
_HINT = (
    "Name the columns with time= and target=. If no column names the station, see target_name=, "
    "target_pattern=, wide= and shared=. For an agency's file, see source=."
)


class Piece(NamedTuple):
    """Where some records are staged: their stamps, their lines, then each variable's values."""

    target: str | None
    names: tuple[str, ...]
    origin: str  # what comes before the line number in a message
    path: str
    start: int
    stop: int


@dataclass
class Staged:
    """All that the client learns of a file."""

    pieces: list[Piece] = field(default_factory=list)
    stamps: Stamps = field(default_factory=lambda: Stamps.pack(np.array([], np.int64)))
    facts: list[Fact] = field(default_factory=list)
    found: Findings = field(default_factory=Findings)
    tally: Tally = field(default_factory=Tally)
    periods: list[tuple[SeriesKey, Period]] = field(default_factory=list)  # of all its tables


@contextmanager
def staging_area(location: str) -> Iterator[str]:
    """A temporary folder in the store, which is the one place that every worker can reach."""
    files, root = filesystem(f"{location}/{STAGING}")
    name = uuid4().hex
    doomed: list[str] = []
    earlier = files.ls(root, detail=False) if files.exists(root) else []
    if not is_remote(location):
        Path(root, name).mkdir(parents=True)
    try:
        yield f"{location}/{STAGING}/{name}"
        # Writers that began before this one were killed, or have now lost the race to commit.
        doomed = earlier
    finally:
        for path in [f"{root}/{name}", *doomed]:
            with suppress(OSError):
                files.rm(path, recursive=True)


def stage(
    source: Source,
    layouts: list[Options],
    zone: str | None,
    steps: Mapping[SeriesKey, int],
    path: str,
) -> Staged:
    """Read a file into the staging file `path`, each table by the first layout that it fits.

    `zone` is the stations' zone, and `steps` are the series' own, where they are known.
    """
    if not is_remote(path) and not Path(path).parent.is_dir():
        raise unseen(str(Path(path).parents[2]))
    staged, stamps, first = Staged(), np.array([], np.int64), layouts[0]
    axes = first.time[0] if "time" in first.given else None, next(iter(first.target_columns), None)
    wanted = [layout.required for layout in layouts]
    if first.time == ["time"] and "time" not in first.given:
        wanted.append(["valid_time", *first.required[1:]])
    files, inner = filesystem(path)
    with files.open(inner, "wb") as out, reading(source):
        for sheet in tables(source, Request(wanted, first.encoding, _HINT, axes), staged.tally):
            options = max(layouts, key=lambda one: _fit(sheet, one))
            reader = TimeReader(sheet, replace(options, timezone=options.timezone or zone))
            columns = assign(sheet, options, [*reader.columns, *reader.zone_columns], reader.title)
            localiser = Localiser(sheet, options, zone, steps, reader, columns.totals, staged.tally)
            read = _records(sheet, options, reader, columns, staged)
            for batch in localiser.convert_all(_gathered(read)):
                staged.pieces += [_put(out, path, sheet, records) for records in batch]
                _survey(batch, sheet.source, reader, staged.found)
                stamps = merge_stamps(stamps, *(records.stamps for records in batch))
            staged.found.local_zones.update(filter(None, [reader.title.zone]))
            staged.periods += localiser.periods.items()
            staged.found.zones = (
                dict.fromkeys(localiser.zones_met, sheet.source) | staged.found.zones
            )
    staged.stamps = Stamps.pack(stamps)
    return staged


def _fit(sheet: Sheet, layout: Options) -> float:
    """The share of a layout's columns that a table has."""
    return float(np.mean([bool(sheet.find_all(name)) for name in layout.required]))


def _survey(batch: list[Records], source: str, reader: TimeReader, found: Findings) -> None:
    """Note each variable's extremes, whether it is daily, and where in the hour it is stamped."""
    columns: dict[str, list[np.ndarray]] = {}
    for records in batch:
        stamps = merge_stamps(records.stamps)
        minutes = stamps % HOUR
        minute = int(minutes[0]) if (minutes == minutes[0]).all() else None
        daily_rows = reader.only_dates or is_daily(stamps)
        place = source if records.target is None else f"{source}, at {records.target!r}"
        for name, values in zip(records.names, records.values, strict=True):
            columns.setdefault(name, []).append(values)
            if not (count := np.count_nonzero(present := ~np.isnan(values))):
                continue
            found.minutes.setdefault(name, set()).add(minute)
            if reader.only_hours or daily_rows:
                daily: bool | None = not reader.only_hours
            elif count > (stamps[-1] - stamps[0]) / (DAY - HOUR) + 1 + len(values) - len(stamps):
                daily = False
            else:
                daily = _is_daily_among_hours(merge_stamps(records.stamps[present]))
            if daily is not None:
                found.daily.setdefault((name, daily), place)
            else:
                found.undecided.setdefault(name, (int(records.stamps[present][0]), place))
    for name, parts in columns.items():
        extremes = Extremes.of(np.concatenate(parts))
        found.extremes[name] = (
            found.extremes[name] + extremes if name in found.extremes else extremes
        )


def _is_daily_among_hours(stamps: np.ndarray) -> bool | None:
    """Like `is_daily`, for readings among finer rows, where a few may be days apart by chance.

    A daily sampler keeps to a schedule, such as every day or every third day.
    """
    if not (daily := is_daily(stamps)):
        return daily
    days = np.rint(np.diff(stamps) / DAY).astype(int)
    return True if len(days) >= 4 and 2 * np.bincount(days).max() > len(days) else None


def _gathered(stream: Iterator[Records]) -> Iterator[list[Records]]:
    """Join each series' records over many blocks. A file sorted by time has few in any one."""
    held: dict[object, list[Records]] = {}
    size = 0
    for records in stream:
        held.setdefault((records.target, records.names), []).append(records)
        size += records.values.nbytes + 2 * records.stamps.nbytes + _OBJECT_BYTES
        if size > BATCH_BYTES:
            yield [Records.join(held.pop(key)) for key in list(held)]
            size = 0
    yield [Records.join(held.pop(key)) for key in list(held)]


def _records(
    sheet: Sheet, options: Options, reader: TimeReader, columns: Columns, staged: Staged
) -> Iterator[Records]:
    tally = staged.tally
    rows = RowFilter(sheet, columns, reader, options.target_pattern, tally)
    reshaper = Reshaper(sheet, columns, options, staged.found, tally)
    side_numbers = NumberReader(sheet, options, tally)
    if reader.title.locations:
        staged.facts += _location_facts(sheet, reader.title, options, columns)
    else:
        staged.facts += facts_in_title(sheet, options, columns.station_of)
    for block in sheet.blocks():
        block, times = rows.data(block)
        if not len(block.lines):
            continue
        reader.place(block, times)
        yield from reshaper.records(block, times)
        if columns.side and not (options.shared or options.wide):
            staged.facts += _side_facts(sheet, block, reshaper, columns.side, side_numbers)
        for column in columns.unused_flags:
            if len(distinct(block.columns[column])[1]) > 1:
                tally.warn(
                    "flags",
                    f"{sheet.source}: column {sheet.names[column]!r} looks like a validity flag, "
                    "and was not applied. To apply it, pass flag= and valid=.",
                )
    rows.finish()
    reshaper.finish()


def _location_facts(sheet: Sheet, title: Title, options: Options, columns: Columns) -> list[Fact]:
    """Side information from a title's table of locations."""
    wanted, facts = {name: name for name in options.side} | options.positions, []
    for key, location in title.locations.items():
        by_key = key if title.key in columns.target else ""
        station = columns.renamed.get(key) or min(columns.station_of.values()) or by_key
        for label, cell in location.items():
            if station and (name := lookup(wanted, label)) and fold(cell) not in GAPS:
                number = np.nan if (parsed := number_in(cell)) is None else parsed
                facts.append(
                    Fact(station, name, cell, number, None, f"the title of {sheet.source}")
                )
    return facts


def _side_facts(
    sheet: Sheet, block: Block, reshaper: Reshaper, columns: dict[int, str], numbers: NumberReader
) -> list[Fact]:
    codes, stations = reshaper.stations(block)
    cells = [codes, *(distinct(block.columns[column])[0] for column in columns)]
    first = ~pd.DataFrame(dict(enumerate(cells))).duplicated().to_numpy()
    targets = [stations[code] for code in codes[first]]
    return [f for f in facts_in(sheet, block.where(first), targets, columns, numbers) if f.target]


def _put(out: IO[bytes], path: str, sheet: Sheet, records: Records) -> Piece:
    start = out.tell()
    for array in (records.stamps, records.lines.astype(np.int64), records.values):
        out.write(np.ascontiguousarray(array).data.cast("B"))
    origin = f"{sheet.source}, {sheet.line_word}"
    return Piece(records.target, records.names, origin, path, start, out.tell())


def fetch(pieces: list[Piece]) -> list[Records]:
    """The staged records of some pieces."""
    files, _ = filesystem(pieces[0].path)
    _, _, _, paths, starts, stops = map(list, zip(*pieces, strict=True))
    records = []
    for piece, data in zip(pieces, files.cat_ranges(paths, starts, stops), strict=True):
        if isinstance(data, ConnectionError):
            raise data
        if isinstance(data, Exception):
            raise ValueError(f"Cannot read the staged readings ({data!r}). Run the ingest again.")
        table = np.frombuffer(data, np.float64).reshape(len(piece.names) + 2, -1)
        stamps, lines = table[:2].view(np.int64)
        zones = np.full(len(stamps), UTC)
        records.append(Records(piece.target, piece.names, stamps, zones, lines, table[2:]))
    return records
