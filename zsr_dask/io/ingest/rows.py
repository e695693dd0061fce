"""Telling a table's rows of data from its other headers, its notes and its footers."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsr_dask.data.units import looks_like_units, normal_form
from zsr_dask.io.ingest.layouts import Columns
from zsr_dask.io.ingest.numbers import GAPS, meanings
from zsr_dask.io.ingest.sheet import (
    Block,
    Sheet,
    fold,
    headless,
    labels,
    short_forms,
    split_units,
    station_in,
    stations_in_title,
    unbracketed,
    units_in,
)
from zsr_dask.io.ingest.summary import Tally
from zsr_dask.io.ingest.times import TimeReader, Times, parse_date, split_stamp

_NOTE = "note or footer"
_TIME_LIKE = re.compile(
    r"\d[\d\WTZ]*|\d+[-/.:]\w+[-/.:]\d.*|\d\d? \w+ \d{4}.*|\w+\.? \d\d?, \d{4}.*"
)
_EARLIEST, _LATEST = np.array(["1800", "2101"], "M8[s]").astype(np.int64)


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
        self._refuse_table_above()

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
        """Count the rows that have no time by what they are, and refuse any that are data."""
        others = block.where(~keep)
        filled = np.any([_filled(column) for column in others.columns], axis=0)
        self._tally.rows_dropped["empty"] += int((~filled).sum())
        data_lines, notes = block.lines[keep], []
        for position in np.flatnonzero(filled).tolist():
            row, line = others.row(position), others.lines[position]
            at_top = not self._started and not (data_lines < line).any()
            reason = self._kind_of(block, keep, row, line, at_top)
            self._tally.rows_dropped[reason] += 1
            if reason == _NOTE and not at_top:
                notes.append((line, row))
        if notes and self._title_pattern:
            self._check_titles(notes, self._title_pattern, data_lines)

    def _kind_of(
        self, block: Block, keep: np.ndarray, row: list[str], line: int, at_top: bool
    ) -> str:
        """What a filled row with no time is."""
        if list(map(fold, row)) == list(map(fold, self._sheet.names)):
            return "repeated header"
        if not at_top and (change := self._change(row)):
            self._end_table(line, block.lines[keep], change)
            return _NOTE
        if not at_top and row[0].startswith("#"):
            return _NOTE
        cells = [row[column] for column in self._columns.values]
        stamp = [row[column] for column in self._reader.columns]
        numbers = any(meanings(cell) and not (at_top and cell == "1") for cell in cells)
        is_header = at_top and self._is_header(row, stamp, numbers)
        if is_header and not self._names_a_station(block, keep, row):
            return self._take_units(row)
        timed = any(map(_TIME_LIKE.fullmatch, stamp))
        if numbers or (timed and any(cell.casefold() not in GAPS for cell in cells)):
            self._expect_footer(block, keep, row, line, stamp)
        return _NOTE

    def _expect_footer(
        self, block: Block, keep: np.ndarray, row: list[str], line: int, stamp: list[str]
    ) -> None:
        """Refuse a row with readings and no time, unless it is a total below all the data."""
        error = self._bad_time(line, stamp)
        timed = (
            any(map(_TIME_LIKE.fullmatch, stamp)) or len(re.findall(r"\d+", " ".join(stamp))) > 1
        )
        if timed or (block.lines[keep] > line).any() or not self._labelled(block, keep, row):
            raise error
        self._footer = self._footer or error

    def _check_titles(
        self, notes: list[tuple[int, list[str]]], pattern: str, data_lines: np.ndarray
    ) -> None:
        """End the table where the notes below its data are another station's title."""
        ours = list(dict.fromkeys(self._columns.station_of.values()))
        for stations in stations_in_title([row for _, row in notes], pattern):
            names = list(stations.values())
            if fold(name := " ".join(names)) not in map(fold, ours) and names != ours:
                self._end_table(notes[0][0], data_lines, f"another station, {name!r}")

    def _refuse_table_above(self) -> None:
        """Refuse a title that is itself a table of readings, which would be lost."""
        sheet, rows = self._sheet, list(filter(any, self._sheet.title))
        name = fold(split_units(sheet.names[self._reader.columns[0]])[0])
        for number, row in enumerate(rows[:-2] if name else ()):
            for column in (at for at, cell in enumerate(row) if name in short_forms(cell)):
                stamps = ["".join(below[column:][:1]) for below in rows[number + 1 :][:2]]
                if all(any(parse_date(split_stamp(stamp)[0])) for stamp in stamps):
                    raise ValueError(
                        f"{sheet.at(len(sheet.title) + 1)} begins a table with another header. "
                        "Save each table as its own file."
                    )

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
