"""Tables of means over periods, such as diffusion tubes give, as councils keep them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from zsr_dask._checks import check_timezone, warn
from zsr_dask.data.plausible import find_codes
from zsr_dask.data.units import check_units, normal_form
from zsr_dask.io.ingest.files import Request, expand, reading, tables
from zsr_dask.io.ingest.layouts import storable
from zsr_dask.io.ingest.means_header import (
    SITE_COLUMNS,
    Header,
    Heading,
    Period,
    concentration_units,
    financial_years,
    is_date,
    months_dated,
    spans_two_years,
    split_period,
    without_output,
    words_of,
)
from zsr_dask.io.ingest.means_quality import Screen
from zsr_dask.io.ingest.numbers import GAPS, NumberReader
from zsr_dask.io.ingest.options import Options
from zsr_dask.io.ingest.sheet import (
    Block,
    NoHeaderError,
    Sheet,
    Spellings,
    distinct,
    fold,
    headless,
    labels,
    units_in,
)
from zsr_dask.io.ingest.sites import TOTAL, Fact, facts_in, side_information
from zsr_dask.io.ingest.summary import IngestWarning, Tally
from zsr_dask.io.ingest.times import TimeReader, Times
from zsr_dask.io.ingest.zones import CLOCK
from zsr_dask.io.store.schema import DAY, to_utc

MAX_ROWS = 1_000_000
_ERRORS = ["relative_error", "absolute_error"]
# What a laboratory writes for a tube that gave no result.
_LOST = ["lost", "stolen", "damaged", "void", "tube missing", "missing tube", "no tube", "nr"]
_STATISTIC = re.compile(r"min(imum)?|max(imum)?|median|count|(monthly|site) (mean|average)", re.I)
_NO_TIME = np.datetime64("NaT", "s")

# The start and the end of each row's period, in UTC.
Span = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Means:
    """What some tables of means hold.

    Attributes
    ----------
    table : a row for each mean, replicates included
        It has `target`, `start` and `end` (in UTC, up to but not including the end, and NaT in a
        table with no dates), and a column for each output found, of which a row fills one. The
        standard error is `relative_error`, as a share of the mean, or `absolute_error`, or NaN in
        both. `table` numbers the file or DataFrame.
    sites : the side information over `target`, or None if the tables have none that was asked for
    """

    table: pd.DataFrame
    sites: xr.Dataset | None


def read_means(
    files: Any,
    outputs: Mapping[str, str],
    *,
    timezone: str = "UTC",
    amounts: Collection[str] = (),
    describe: Sequence[str] = (),
    dayfirst: bool | None = None,
    encoding: str = "utf-8",
) -> Means:
    """Read tables with a row for each site and period, or a column for each month or year.

    Parameters
    ----------
    files : paths or DataFrames
    outputs : the model's units for each output, or "" if they are not known
    timezone : the zone in which dates, months and years begin
    amounts : the outputs that cannot be negative
    describe : the side information and coordinates to read, where a table has them
    dayfirst, encoding : as for `ingest`

    Examples
    --------
    >>> tubes = pd.DataFrame({"Site ID": ["A"], "Jul 2021": [31.5]})
    >>> read_means(tubes, {"NO2": ""}, timezone="Europe/London").table.iloc[:, :4]
      target               start                 end   NO2
    0      A 2021-06-30 23:00:00 2021-07-31 23:00:00  31.5
    """
    options = Options(
        timezone=check_timezone(timezone),
        dayfirst=dayfirst,
        encoding=encoding,
        missing={"*": _LOST},
    )
    advice = "A table of means needs a column of sites, such as 'site' or 'Site ID'."
    request, tally = Request([[name] for name in SITE_COLUMNS], encoding, advice), Tally()
    units, names = dict(outputs), Spellings()
    parts: list[pd.DataFrame] = []
    facts: list[Fact] = []
    left_out: Counter[str] = Counter()
    for number, source in enumerate(expand(files)):
        with reading(source):
            sheets = tables(source, request, tally)
            for sheet, header in _with_means(sheets, outputs, describe, dayfirst, tally):
                room = (MAX_ROWS - sum(map(len, parts))) // len(header.values)
                if (block := _all_rows(sheet, room)) is not None:
                    table = _Table(sheet, header, block, names, options, tally)
                    parts += [part.assign(table=number) for part in table.means(units, amounts)]
                    facts += table.facts()
                    left_out += table.screen.left_out
    reasons = " ".join(reason.format(f"{count:,}") for reason, count in left_out.items())
    if not parts:
        ending = f" that can be used. {reasons}" if reasons else "."
        raise ValueError(f"The table of means has no row with a value{ending}")
    if reasons:
        tally.warn("left out", reasons)
    means = pd.concat(parts, ignore_index=True)
    columns = ["target", "start", "end", *(y for y in outputs if y in means), *_ERRORS]
    # Replicate tubes all count, even if they agree. Only another file's copy of a row does not.
    copy = means.groupby([*columns, "table"], dropna=False).cumcount()
    means = means.loc[~means[columns].assign(table=copy).duplicated(), [*columns, "table"]]
    sites = None
    if facts:
        targets = means["target"].unique().tolist()
        sites = side_information(facts, targets, None, options, tally, arguments=())
        sites = sites.rename({storable(y): y for y in describe if storable(y) in sites})
    for message in tally.warnings.values():
        warn(message, IngestWarning)
    return Means(means.reset_index(drop=True), sites)


def _with_means(
    sheets: Iterable[Sheet],
    outputs: Collection[str],
    describe: Sequence[str],
    dayfirst: bool | None,
    tally: Tally,
) -> Iterator[tuple[Sheet, Header]]:
    """The tables of one file that have a column of means. A workbook may hold others too."""
    errors, count = [], 0
    for sheet in sheets:
        count += 1
        try:
            header = Header(sheet, outputs, describe, dayfirst)
        except NoHeaderError as error:
            errors.append(error)
        else:
            yield sheet, header
    if len(errors) == count:
        raise errors[0]
    if errors:
        tally.warn("skipped", f"A part of a workbook or an archive was not read. {errors[0]}")


def _all_rows(sheet: Sheet, most: int) -> Block | None:
    """A table's rows as one block, or None if it has none."""
    blocks: list[Block] = []
    for block in sheet.blocks():
        blocks.append(block)
        if sum(len(block.lines) for block in blocks) > most:
            raise ValueError(
                f"{sheet.source} has more than {MAX_ROWS:,} means. Ingest it as readings, and "
                "give the store to update."
            )
    if not blocks:
        return None
    columns = zip(*(block.columns for block in blocks), strict=True)
    return Block(
        [pa.concat_arrays([part.cast(parts[0].type) for part in parts]) for parts in columns],
        np.concatenate([block.lines for block in blocks]),
    )


class _Table:
    """The rows of one table. `measured` marks those that hold a site's means."""

    def __init__(
        self,
        sheet: Sheet,
        header: Header,
        block: Block,
        names: Spellings,
        options: Options,
        tally: Tally,
    ) -> None:
        self.sheet, self.header, self.block, self.options = sheet, header, block, options
        self.numbers = NumberReader(sheet, options, tally)
        self.screen = Screen(sheet, header, block, self.numbers)
        codes, sites = labels([block.columns[header.site]])
        self.targets = np.array([names.of(site) for site in sites], object)[codes]
        self.cells = self.numbers.read(block, [value.column for value in header.values])
        for column, cells in self.cells.items():
            self.numbers.correct(block, column, cells, [sheet.names[column]], cells.text.copy())
        numeric = np.any([np.isfinite(cells.values) for cells in self.cells.values()], axis=0)
        summaries = [bool(TOTAL.fullmatch(site) or _STATISTIC.fullmatch(site)) for site in sites]
        self.stamps = self._read_stamps()
        dated = np.any([np.zeros(len(codes), bool), *(t.valid for _, t in self.stamps)], axis=0)
        self.measured = numeric & (dated | ~np.array(summaries)[codes])
        # A row with neither a date nor a number is a second header, a note or empty.
        if not (numeric[0] or dated[0]):
            others = [at for at, name in enumerate(sheet.names) if name and at != header.site]
            second = block.row(0)
            sheet.units = units_in(second, others) | units_in(second, self.cells) | sheet.units
        repeated = self._where(header.site, re.escape(sheet.names[header.site]))
        self.measured &= ~repeated
        self._refuse(header.site, self.measured & (self.targets == ""), "a site's name")
        for column, cells in self.cells.items():
            spelt = self._where(column, r"[<>~]? ?\d.*") & (self.targets != "")
            self._refuse(
                column, cells.text & (self.measured | dated | (spelt & ~repeated)), "a number"
            )
        last = max(column for column, name in enumerate(sheet.names) if name)
        for column in range(last + 1, len(sheet.names)):
            for row in np.flatnonzero(self.measured & self._where(column, r"\d.*")).tolist():
                raise headless(sheet.at(block.lines[row]), block.row(row)[column])

    def means(self, units: dict[str, str], amounts: Collection[str]) -> list[pd.DataFrame]:
        """The means of each column. Where `units` has none for an output, it gains the table's."""
        outputs = np.full(len(self.targets), None, object)
        if self.header.pollutant is not None:
            codes, texts = distinct(self.block.columns[self.header.pollutant])
            named = [without_output(text, units) for text in texts]
            # "NOx as NO2" and "lead in PM10" are not the pollutant that they mention.
            whole = [None if re.search(r"\b(as|in)\b", rest) else y for y, rest in named]
            outputs = np.array(whole, object)[codes]
            self._refuse(
                self.header.pollutant,
                self.measured & self._where(self.header.pollutant, ""),
                "a pollutant",
            )
        span = None if self.header.is_wide else self._span_of_rows()
        parts = []
        for output in units:
            chosen = {
                value: self.measured
                & ~np.isnan(self.cells[value.column].values)
                & ((outputs == output) | (value.output == output))
                for value in self.header.values
                if value.output in (None, output)
            }
            read = [self.cells[value.column].values[rows] for value, rows in chosen.items()]
            gaps = find_codes(np.concatenate([[], *read]))
            for value, rows in chosen.items():
                if not rows.any():
                    continue
                start, end = span or self._span_of_column(value.period)
                rows = self.screen.usable(replace(value, output=output), rows, start, end)
                if not rows.any():
                    continue
                column, means = value.column, self.cells[value.column].values
                self._refuse(column, rows & np.isin(means, gaps), "a reading, but a code for a gap")
                if output in amounts:
                    self._refuse(
                        column, rows & (means < 0), f"a mean of {output}, as it is negative"
                    )
                self._check_units(value, output, rows, units)
                errors = self._errors(replace(value, output=output), rows, units[output])
                part = {"target": self.targets, "start": start, "end": end, output: means}
                parts.append(pd.DataFrame(part | errors)[rows])
        return parts

    def facts(self) -> list[Fact]:
        """What the table says of the sites that have means."""
        if not (columns := self.header.described):
            return []
        codes = {column: distinct(self.block.columns[column])[0] for column in columns}
        rows = pd.DataFrame(codes, index=self.targets).reset_index()
        keep = (~rows.duplicated() & rows["index"].isin(self.targets[self.measured])).to_numpy()
        if not keep.any():
            return []
        targets = self.targets[keep].tolist()
        return facts_in(self.sheet, self.block.where(keep), targets, columns, self.numbers)

    def _where(self, column: int, pattern: str) -> np.ndarray:
        """Which of a column's cells match a pattern."""
        codes, texts = distinct(self.block.columns[column])
        return np.array([bool(re.fullmatch(pattern, text, re.I)) for text in texts], bool)[codes]

    def _refuse(self, column: int, rows: np.ndarray, wanted: str) -> None:
        for row in np.flatnonzero(rows).tolist():
            raise ValueError(
                f"{self.sheet.at(self.block.lines[row], column)}: {self.block.row(row)[column]!r} "
                f"is not {wanted}. Correct it, or delete it."
            )

    def _check_units(
        self, value: Heading, output: str, rows: np.ndarray, units: dict[str, str]
    ) -> None:
        stated = [value.units, self.sheet.units.get(value.column)]
        for column in self.header.units_columns(output):
            codes, texts = distinct(self.block.columns[column])
            cells = [texts[code] for code in np.unique(codes[rows])]
            stated += [cell for cell in cells if fold(cell) not in GAPS]
        if not any(stated):
            in_title = concentration_units(self.header.title)
            # A title may also give a limit or a conversion in other units.
            if normal_form(units[output]) not in map(normal_form, in_title):
                stated += in_title
        for text in filter(None, stated):
            found = text if normal_form(text) == normal_form(units[output]) else _tidied(text)
            try:
                check_units(output, units[output], found, "the model or another mean")
            except ValueError as error:
                raise ValueError(f"{self.sheet.source}: {error}") from None
            units[output] = units[output] or found

    def _errors(self, value: Heading, rows: np.ndarray, units: str) -> dict[str, Any]:
        """The standard errors of a column's means, as shares of them or in their units."""
        if (heading := self.header.uncertainty(value)) is None:
            return dict.fromkeys(_ERRORS, np.nan)
        column, name = heading.column, self.sheet.names[heading.column]
        codes, texts = distinct(self.block.columns[column])
        bare = pa.array([re.sub(r"^(±|\+/?-) ?| ?%$", "", text) for text in texts]).take(codes)
        signed = self._where(column, r"(±|\+/?-).*|.*%").any()
        block = replace(self.block, columns=[bare] * (column + 1)) if signed else self.block
        cells = self.numbers.read(block, [column])[column]
        errors = np.where(rows, cells.values, np.nan)
        wrong = cells.text | (errors < 0) | np.isin(errors, find_codes(errors))
        self._refuse(column, rows & wrong, "a standard error")
        stated = _tidied(heading.units or self.sheet.units.get(column, ""))
        in_percent = normal_form(stated) == "%"
        called_relative = bool({"rel", "relative"} & set(heading.words))
        percent = self._where(column, ".*%") | (in_percent and (units != "%" or called_relative))
        below_one = (errors > 0).any() and not (errors >= 1).any()
        if called_relative and not (in_percent or below_one):
            percent[:] = True
        elif below_one and not called_relative and ", sheet " in self.sheet.source and in_percent:
            # A workbook keeps a cell that shows 15% as 0.15.
            raise ValueError(
                f"{self.sheet.source}: {name!r} may hold shares or percentages. If 0.15 means 15%, "
                "name the column 'relative uncertainty'."
            )
        if not in_percent:
            check_units(name, units, stated, "the model")
        # An expanded uncertainty is for 95%, which is two standard errors.
        if {"expanded", "95", "2"} & set(heading.words):
            errors = errors / 2
        errors, relative = np.where(percent, errors / 100, errors), percent | called_relative
        shares, absolute = np.where([relative, ~relative], errors, np.nan)
        return {"relative_error": shares, "absolute_error": absolute}

    def _read_stamps(self) -> list[tuple[TimeReader, Times]]:
        """Each row's start and end, or its date, as they are written. Empty if it has neither."""
        header, ends = self.header, list(self.header.ends.values())
        if not (ends or header.is_wide) and header.day is not None:
            ends = [[header.day]]
            if header.year is not None and header.month is not None:
                numbered = self._where(header.day, r"\d\d?").any()
                ends = [[header.year, header.month, header.day]] if numbered else ends
        readers = [
            TimeReader(self.sheet, replace(self.options, time=[self.sheet.names[c] for c in end]))
            for end in ends
        ]
        read: dict[TimeReader, Times] = {}
        undecided = None
        # Periods that all start on the 1st leave the order of day and month to their ends.
        for reader in readers + readers[:1]:
            try:
                if reader not in read:
                    reader.place(self.block, times := reader.read(self.block))
                    read[reader] = times
            except ValueError as error:
                undecided = undecided or error
            for other in readers:
                other.dayfirst = reader.dayfirst if other.dayfirst is None else other.dayfirst
        if undecided and len(read) < len(readers):
            raise undecided
        return [(reader, read[reader]) for reader in readers]

    def _span_of_rows(self) -> Span:
        header = self.header
        if len(self.stamps) == 1:
            reader, times = self.stamps[0]
            days = np.unique(times.seconds[self.measured & times.valid])
            # Monthly means are often stamped with one day too.
            if np.diff(days).min(initial=2 * DAY) == DAY:
                self.stamps.append((reader, replace(times, seconds=times.seconds + DAY)))
            elif header.month is None or len(reader.columns) > 1:
                raise ValueError(
                    f"{self.sheet.source}: {self.sheet.names[reader.columns[-1]]!r} does not say "
                    "how long each period is. Give columns 'start' and 'end', or name it 'month'."
                )
        if len(self.stamps) == 2:
            return self._span_of_stamps()
        if header.month is not None:
            years, months = self._periods(header.month)
            return self._calendar(self._years(years), months)
        for column in set(range(len(self.sheet.names))) - {header.site, *header.described}:
            codes, texts = distinct(self.block.columns[column])
            if self.measured.any() and is_date(texts[codes[self.measured.argmax()]]):
                raise ValueError(
                    f"{self.sheet.source} has dates in {self.sheet.names[column]!r}, but not both "
                    "ends of their periods. Name two columns 'start' and 'end', or delete this one."
                )
        if header.year is not None:
            return self._span_of_column(Period())
        return np.full(len(self.targets), _NO_TIME), np.full(len(self.targets), _NO_TIME)

    def _span_of_column(self, period: Period) -> Span:
        years, months = (np.full(len(self.targets), part) for part in period)
        return self._calendar(self._years(years), months)

    def _span_of_stamps(self) -> Span:
        for reader, times in self.stamps:
            self._refuse(reader.columns[0], self.measured & ~times.valid, "a date")
        # A stamp with a time of day is in UTC, as a Dataset's is, unless the time has a column.
        local = any(len(reader.columns) > 1 for reader, _ in self.stamps) or not any(
            (times.seconds[self.measured & (times.zones == CLOCK)] % DAY).any()
            for _, times in self.stamps
        )
        ends = []
        for reader, times in self.stamps:
            ends.append(np.full(len(self.targets), _NO_TIME))
            for code, zone in enumerate(reader.zones):
                rows = self.measured & (times.zones == code)
                zone = zone or (str(self.options.timezone) if local else "UTC")
                ends[-1][rows] = _in_utc(times.seconds[rows], zone)
        start, end = ends
        for row in np.flatnonzero(end <= start).tolist():
            first, last = (self.block.row(row)[reader.columns[0]] for reader, _ in self.stamps)
            raise ValueError(
                f"{self.sheet.at(self.block.lines[row])}: a period runs from {first} to {last}. "
                "Each must end after it starts: one day runs up to the next day's date."
            )
        return start, end

    def _periods(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """The year and the month in each cell of a column, with 0 for one that it lacks."""
        codes, texts = distinct(self.block.columns[column])
        name = words_of(self.sheet.names[column])
        periods = np.zeros((len(texts), 2), int)
        used = np.unique(codes[self.measured]).tolist()
        written = [texts[code] for code in used]
        if (
            "month" not in name
            and "year" not in name
            and written
            and all(map(spans_two_years, written))
        ):
            raise financial_years(self.sheet.source, written)
        for code in used:
            text = texts[code].removesuffix(".0")
            period, rest = split_period(words_of(text))
            if "month" in name and text.isdecimal() and int(text) <= 12:
                period, rest = Period(0, int(text)), []
            periods[code] = Period() if rest else period
        dated = [code for code in used if is_date(texts[code])]
        if dated and (months := months_dated([texts[c] for c in dated], self.options.dayfirst)):
            periods[dated] = months if "month" in name else Period()
        years, months_of_rows = periods[codes].T
        if "month" in name:
            self._refuse(column, self.measured & (months_of_rows == 0), "a month")
        elif "year" in name:
            wrong = (years == 0) | (months_of_rows > 0)
            self._refuse(column, self.measured & wrong, "a calendar year")
        else:
            self._refuse(column, self.measured & (years + months_of_rows == 0), "a month or a year")
        return years, months_of_rows

    def _years(self, given: np.ndarray) -> np.ndarray:
        """Each row's year: as given, or else from the column of years or the title."""
        if given[self.measured].all():
            return given
        column = self.header.year
        stated = self.header.year_in_title() if column is None else self._periods(column)[0]
        return np.where(given, given, stated)

    def _calendar(self, years: np.ndarray, months: np.ndarray) -> Span:
        """The bounds of local months, or of years where the month is 0."""
        first = np.where(self.measured, 12 * (years - 1970) + np.maximum(months - 1, 0), 0)
        start, end = (
            _in_utc(month.astype("M8[M]").astype("M8[s]"), str(self.options.timezone))
            for month in (first, first + np.where(months, 1, 12))
        )
        return start, end


def _tidied(units: str) -> str:
    """Units as they were typed, or as "ug/m3" if they are a loose spelling such as "ugm3"."""
    return next(iter(concentration_units(units)), units)


def _in_utc(wall: np.ndarray, zone: str) -> np.ndarray:
    return to_utc(wall, zone, skipped="shift_forward").astype("M8[s]")
