"""The first pass: a file's rows of data are told from the rest, and put aside by station."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple
from uuid import uuid4

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from zsr_dask._files import filesystem
from zsr_dask.data.plausible import Extremes
from zsr_dask.data.units import looks_like_units, normal_form
from zsr_dask.io.ingest.files import Request, Source, reading, tables
from zsr_dask.io.ingest.layouts import Columns, Findings, Reshaper, assign
from zsr_dask.io.ingest.numbers import GAPS, NumberReader, meanings
from zsr_dask.io.ingest.options import Options
from zsr_dask.io.ingest.sheet import (
    Block,
    Sheet,
    distinct,
    fold,
    headless,
    labels,
    station_in,
    stations_in_title,
    unbracketed,
    units_in,
)
from zsr_dask.io.ingest.sites import Fact, facts_in, facts_in_title
from zsr_dask.io.ingest.summary import Tally
from zsr_dask.io.ingest.times import TimeReader, Times
from zsr_dask.io.ingest.zones import UTC, Localiser, Period, Records, SeriesKey, merge_stamps
from zsr_dask.io.store.repository import STAGING, is_remote, unseen
from zsr_dask.io.store.schema import DAY, HOUR, Stamps, is_daily

BATCH_BYTES = 24 * 2**20
_OBJECT_BYTES = 800
_HINT = (
    "Name the columns with time= and target=. If no column names the station, see target_name=, "
    "target_pattern=, wide= and shared=. For an agency's file, see source=."
)

_TIME_LIKE = re.compile(
    r"\d[\d\WTZ]*|\d+[-/.:]\w+[-/.:]\d.*|\d\d? \w+ \d{4}.*|\w+\.? \d\d?, \d{4}.*"
)
_EARLIEST, _LATEST = np.array(["1800", "2101"], "M8[s]").astype(np.int64)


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
            reader = TimeReader(sheet, options)
            localiser = Localiser(sheet, options, zone, steps, reader, staged.tally)
            for batch in localiser.convert_all(_gathered(_records(sheet, options, reader, staged))):
                staged.pieces += [_put(out, path, sheet, records) for records in batch]
                _survey(batch, sheet.source, reader.only_dates, staged.found)
                stamps = merge_stamps(stamps, *(records.stamps for records in batch))
            staged.periods += localiser.periods.items()
            staged.found.zones = (
                dict.fromkeys(localiser.zones_met, sheet.source) | staged.found.zones
            )
    staged.stamps = Stamps.pack(stamps)
    return staged


def _fit(sheet: Sheet, layout: Options) -> float:
    """The share of a layout's columns that a table has."""
    return float(np.mean([bool(sheet.find_all(name)) for name in layout.required]))


def _survey(batch: list[Records], source: str, only_dates: bool, found: Findings) -> None:
    """Note each variable's extremes, whether it is daily, and where in the hour it is stamped."""
    columns: dict[str, list[np.ndarray]] = {}
    for records in batch:
        stamps = merge_stamps(records.stamps)
        minutes = stamps % HOUR
        minute = int(minutes[0]) if (minutes == minutes[0]).all() else None
        daily_rows = only_dates or is_daily(stamps)
        place = source if records.target is None else f"{source}, at {records.target!r}"
        for name, values in zip(records.names, records.values, strict=True):
            columns.setdefault(name, []).append(values)
            if not (count := np.count_nonzero(present := ~np.isnan(values))):
                continue
            found.minutes.setdefault(name, set()).add(minute)
            if daily_rows:
                daily: bool | None = True
            elif count > (stamps[-1] - stamps[0]) / (DAY - HOUR) + 1 + len(values) - len(stamps):
                daily = False
            else:  # Among hourly rows, a few readings may be whole days apart by chance.
                daily = is_daily(merge_stamps(records.stamps[present]))
                daily = None if daily and count < 5 else daily
            if daily is not None:
                found.daily.setdefault((name, daily), place)
            else:
                found.undecided.setdefault(name, (int(records.stamps[present][0]), place))
    for name, parts in columns.items():
        extremes = Extremes.of(np.concatenate(parts))
        found.extremes[name] = (
            found.extremes[name] + extremes if name in found.extremes else extremes
        )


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
    sheet: Sheet, options: Options, reader: TimeReader, staged: Staged
) -> Iterator[Records]:
    tally = staged.tally
    columns = assign(sheet, options, [*reader.columns, *reader.zone_columns])
    rows = RowFilter(sheet, columns, reader, options.target_pattern, tally)
    reshaper = Reshaper(sheet, columns, options, staged.found, tally)
    side_numbers = NumberReader(sheet, options, tally)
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


class RowFilter:
    """Keeps the rows that have a time. A row with readings and no time is an error."""

    def __init__(
        self, sheet: Sheet, columns: Columns, reader: TimeReader, pattern: str | None, tally: Tally
    ) -> None:
        named_outside = pattern and station_in(sheet.holders, pattern)
        self._title_pattern = None if named_outside else pattern
        self._sheet, self._columns, self._reader, self._tally = sheet, columns, reader, tally
        self._started = self._has_widths = False
        self._footer: ValueError | None = None  # what to raise if data follows it

    def data(self, block: Block) -> tuple[Block, Times]:
        times = self._reader.read(block)
        self._tally.rows_read += len(block.lines)
        keep = times.valid
        if self._footer and keep.any():
            raise self._footer
        if not keep.all():
            self._account(block, keep)
            block = block.where(keep)
            times = Times(times.seconds[keep], times.zones[keep], keep[keep])
        self._started |= bool(keep.any())
        self._check(block, times)
        return block, times

    def finish(self) -> None:
        if not self._started and self._footer:
            raise self._footer

    def _account(self, block: Block, keep: np.ndarray) -> None:
        others = block.where(~keep)
        filled = np.any([_filled(column) for column in others.columns], axis=0)
        self._tally.rows_dropped["empty"] += int((~filled).sum())
        data_lines = block.lines[keep]
        header = [fold(name) for name in self._sheet.names]
        notes = []
        for position in np.flatnonzero(filled).tolist():
            row, line = others.row(position), others.lines[position]
            cells = [row[column] for column in self._columns.values]
            stamp = [row[column] for column in self._reader.columns]
            timed = any(_TIME_LIKE.fullmatch(cell) for cell in stamp)
            at_top = not self._started and not (data_lines < line).any()
            numbers = [cell for cell in cells if meanings(cell) and not (at_top and cell == "1")]
            if [fold(cell) for cell in row] == header:
                reason = "repeated header"
            elif not at_top and (change := self._change(row)):
                reason = "note or footer"
                self._end_table(line, data_lines, change)
            elif row[0].startswith("#") and not at_top:
                reason = "note or footer"
            elif (
                at_top
                and self._is_header(row, stamp, bool(numbers))
                and not self._names_a_station(block, keep, row)
            ):
                reason = self._take_units(row)
            elif numbers or (timed and any(cell.casefold() not in GAPS for cell in cells)):
                error = self._bad_time(line, stamp)
                timed = timed or len(re.findall(r"\d+", " ".join(stamp))) > 1
                if timed or (data_lines > line).any() or not self._labelled(block, keep, row):
                    raise error
                reason, self._footer = "note or footer", self._footer or error
            else:
                reason = "note or footer"
            self._tally.rows_dropped[reason] += 1
            if reason == "note or footer" and not at_top:
                notes.append((line, row))
        if notes and self._title_pattern:
            ours = list(self._columns.station_of.values())
            later = stations_in_title([row for _, row in notes], self._title_pattern)
            for found in later:
                names = list(found.values())
                name = " ".join(names)
                if fold(name) not in map(fold, ours) and names != list(dict.fromkeys(ours)):
                    self._end_table(notes[0][0], data_lines, f"another station, {name!r}")

    def _change(self, row: list[str]) -> str | None:
        """What a row below the data would change about the rows after it, if anything."""
        cells = [fold(cell) for cell in row]
        stamp = {fold(self._sheet.names[column]) for column in self._reader.columns}
        if stamp <= set(cells) and sum(map(bool, cells)) > len(stamp - {""}) and any(stamp):
            return "another header"
        for column in self._columns.values:
            units, known = unbracketed(row[column]), self._sheet.units.get(column)
            if known and looks_like_units(units) and normal_form(units) != normal_form(known):
                return f"other units, {units!r} after {known!r}"
        return None

    def _end_table(self, line: int, data_lines: np.ndarray, change: str) -> None:
        """Refuse any data below this line, which would be read under the wrong heading."""
        error = ValueError(
            f"{self._sheet.at(line)} begins a table with {change}. Save each table as its own file."
        )
        if (data_lines > line).any():
            raise error
        self._footer = self._footer or error

    def _labelled(self, block: Block, keep: np.ndarray, row: list[str]) -> bool:
        """Whether a row starts with a word such as "Mean", and not with a station or a variable."""
        column = next(at for at, cell in enumerate(row) if cell)
        above = labels([block.where(keep).columns[column]])[1] if keep.any() else []
        known = {fold(name) for name in above} | GAPS
        return not meanings(row[column]) and fold(row[column]) not in known

    def _is_header(self, row: list[str], stamp: list[str], numbers: bool) -> bool:
        """Whether a row above the first data is part of the header, and no data with a bad time."""
        if (
            not self._has_widths
            and all(re.fullmatch(r"\d?\d?", cell) for cell in row)
            and all(stamp)
        ):
            self._has_widths = True  # The columns' widths, or their numbers.
            return True
        if numbers:  # Heights or codes, beside a word that says so.
            return not re.search(r"\d", "".join(stamp)) and any(fold(c) not in GAPS for c in stamp)
        return not any(_TIME_LIKE.fullmatch(cell) for cell in stamp)

    def _names_a_station(self, block: Block, keep: np.ndarray, row: list[str]) -> bool:
        """Whether a row with numbers has the station of a row of data, and so is data itself."""
        if not any(meanings(row[column]) for column in self._columns.values) or not keep.any():
            return False
        stations = (labels([block.where(keep).columns[at]])[1] for at in self._columns.target)
        return any(
            row[at] in names for at, names in zip(self._columns.target, stations, strict=True)
        )

    def _take_units(self, row: list[str]) -> str:
        """Note any units, and any word of UTC, in a row of the header. Returns what the row is."""
        units = units_in(row, self._columns.values)
        if units:
            units = units_in(row, self._columns.side) | units
        zones = {at: row[at] for at in self._reader.columns if re.search("(?i)utc|gmt", row[at])}
        self._sheet.units = units | zones | self._sheet.units
        return "units row" if units else "second header row"

    def _bad_time(self, line: int, stamp: list[str]) -> ValueError:
        order = {None: "", True: ", day first", False: ", month first"}[self._reader.dayfirst]
        return ValueError(
            f"{self._sheet.at(line, *self._reader.columns)}: cannot read "
            f"{' '.join(stamp).strip()[:60]!r} as a date and time{order}. Correct it or, if the "
            "date and the time are in several columns, list them all in time=, from the year down."
        )

    def _check(self, block: Block, times: Times) -> None:
        if (wild := (times.seconds < _EARLIEST) | (times.seconds >= _LATEST)).any():
            position = int(wild.argmax())
            stamp = " ".join(block.row(position)[column] for column in self._reader.columns)
            raise ValueError(
                f"{self._sheet.at(block.lines[position], *self._reader.columns)}: {stamp!r} is "
                "outside the years 1800 to 2100. Is the year mistyped?"
            )
        for column in self._columns.unnamed:
            if column and (filled := _filled(block.columns[column])).any():
                position = int(filled.argmax())
                place, cell = self._sheet.at(block.lines[position]), block.row(position)[column]
                if not any(self._sheet.names[column:]):
                    raise headless(place, cell)
                self._tally.warn(
                    "unnamed", f"{place}: {cell!r} is in a column with no name, which was not read."
                )
        if short := block.short and block.short.intersection(block.lines.tolist()):
            self._tally.warn(
                "short",
                f"{self._sheet.at(min(short))} has fewer cells than the header. The last columns "
                "of such rows were read as gaps.",
            )


def _filled(column: pa.Array) -> np.ndarray:
    text = pc.utf8_trim(column.cast(pa.string()), " \t\xa0\x1a")
    return pc.not_equal(text, "").fill_null(False).to_numpy(False)
