"""A table's time columns, as people and agencies spell them, to seconds on their own clock."""

import datetime as dt
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from zsr_dask.io.ingest.options import Options
from zsr_dask.io.ingest.sheet import Block, Sheet, distinct, fold, labels
from zsr_dask.io.ingest.titles import Title
from zsr_dask.io.ingest.zones import CLOCK, UTC, is_zone, zone_named
from zsr_dask.io.store.schema import DAY, HOUR, NEVER, to_wall

_PARTS = ["year", "month", "day", "hour", "minute", "second"]
_ZONE_COLUMN = re.compile(
    r"tz([ _]?(cd|code|name|id|offset))?|(\w+[ _])?time[ _]?zone([ _]?\w+)?|(utc|gmt)[ _]?offset"
    r"|zeitzone|fuseau horaire|zona horaria|huso horario|tijdzone|tidszon|aikavyöhyke"
)
_AMERICAN = {"EST", "EDT", "CDT", "MST", "MDT", "PDT"}
_ZONE_IN_HEADER = re.compile(r"(?<![a-z])(?:utc|gmt)(?![a-z])( ?[+-] ?\d\d?(?::?\d\d)?)?")

# The seconds since 1970 if the day comes first, and if the month does. None where impossible.
Date = tuple[int | None, int | None]
# The seconds since midnight, and whether an offset has made them UTC.
Clock = tuple[int, bool]

_EPOCH = dt.datetime(1970, 1, 1)
_EXCEL_DAYS_TO_1970 = 25569

_ZONE = r"\s*(?P<utc>Z|UTC|GMT)?\s*(?:(?P<sign>[+-])(?P<zh>\d\d?):?(?P<zm>\d\d)?)?"
_CLOCK = re.compile(
    r"(?P<h>\d\d?)(?:[:.h]?(?P<m>\d\d)(?:[:.]?(?P<s>\d\d(?:[.,]\d+)?))?|\.0)?"
    rf"\s*(?:(?P<half>[ap])\.? ?m\.?|h|uhr)?{_ZONE}",
    re.IGNORECASE,
)
_INTERVAL = re.compile(r"(\d\d?):(\d\d) ?[-–] ?(\d\d?):(\d\d)")
_ISO_MINUTES = re.compile(r"(\dT\d\d:\d\d)-")
_NUMERIC_DATE = r"\d{1,4}[-/.] ?\d\d?[-/.] ?\d{1,4}\.?|\d{8}|\d{6}"
_DATE_THEN_CLOCK = re.compile(rf"({_NUMERIC_DATE})(?:[T_]|,? )(\d.*)")
_CLOCK_WITHIN = re.compile(
    r"(.*?)(?:^|[T:]|,? )(\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?(?: ?(?:Z|UTC|GMT))?"
    r"(?: ?[+-]\d\d:?\d\d)?),?( .*|)",
    re.IGNORECASE,
)
_YEAR_FIRST = re.compile(r"(\d{4})(?:\.0)?[-/.|年] ?(\d\d?)(?:\.0)?[-/.|月] ?(\d\d?)(?:\.0)?[日.]?")
_YEAR_LAST = re.compile(r"(\d\d?)[-/. |] ?(\d\d?)[-/. |] ?(\d{4}|(?<!\|)\d\d)\.?")
_COMPACT = re.compile(r"((?:19|20)\d\d)(\d\d)(\d\d)(\d\d)?(\d\d)?(\d\d)?")

# A date's order, spelt out in English, or with the letters of German, French or Spanish.
_DATE_FORMAT = re.compile(
    r"(?<![a-z])(y{2,4}|a{2,4}|j{2,4}|dd?|tt|mm?)[-/. ]?(mm?|dd?)[-/. ]?"
    r"(y{2,4}|a{2,4}|j{2,4}|dd?|tt|mm?)(hh(?:mm)?(?:ss)?)?(?![a-su-z])"
)


@dataclass
class Times:
    """The stamp of each row in a block."""

    seconds: np.ndarray
    zones: np.ndarray  # `CLOCK`, `UTC`, or a position in `TimeReader.zones`
    valid: np.ndarray


class TimeReader:
    """Reads the stamps of one table, which has one order of day and month throughout."""

    def __init__(self, sheet: Sheet, options: Options) -> None:
        names = options.time
        if names == ["time"] and "time" not in options.given and sheet.find_all("valid_time"):
            names = ["valid_time"]  # A forecast's "time" is when it was made.
        if all(fold(name) in _PARTS for name in names):
            names = sorted(names, key=lambda name: _PARTS.index(fold(name)))
        self.columns = [sheet.column(name) for name in names]
        self._sheet, self._options, self.dayfirst = sheet, options, options.dayfirst
        self.title = Title(sheet)
        self._stated_clocks = {} if "clock" in options.given else self.title.clocks()
        self._format: str | None = None  # such as "dd-mm-yy", where the table spells it out
        self.only_hours = False  # whether a column says that the rows are hours
        others = [column for column in range(len(sheet.names)) if column not in self.columns]
        self.zone_columns = [column for column in others if _holds_zones(sheet, column)]
        self.zones = ["", "UTC"]  # The zones that rows name are added as they come.
        # Whether every stamp so far is a date, with no time of day.
        self.only_dates = not options.hours
        # A date is one column or three. What follows it is the hour, the minute and the second.
        self._date_width = 3 if len(names) > 2 and fold(names[2])[:3] != "min" else 1
        self.only_dates &= len(names) == self._date_width

    @property
    def header(self) -> str:
        """The names and units of the time columns, and any short name of a zone in the title."""
        sheet = self._sheet
        columns = [f"{sheet.names[c]} {sheet.units.get(c, '')}" for c in self.columns]
        return " ".join([*columns, *self.title.short_names])

    @property
    def _states_year_last(self) -> bool:
        return (self._format or "y")[0] != "y"

    def read(self, block: Block) -> Times:
        cells = [block.columns[column] for column in self.columns]
        times = _native(cells[0]) if self._date_width == 1 else None
        times = times or self._spelt(block)
        # Midnight takes two values in UTC where the clocks change.
        if cells[self._date_width :] and len(np.unique(times.seconds[times.valid] % DAY)) > 2:
            raise ValueError(
                f"{self._sheet.source}: {self._sheet.names[self.columns[0]]!r} already holds the "
                "time of day. Name only that column in time=."
            )
        for column, unit in zip(cells[self._date_width :], (None, 60, 1), strict=False):
            codes, texts = distinct(column)
            if unit is None:
                # In a time-of-day column, a spreadsheet puts a day of its own choosing.
                texts = [re.sub(r"^1(899-12-3[01]|900-01-01) ", "", text) for text in texts]
                found = [c if t else None for c, t in zip(parse_clocks(texts), texts, strict=True)]
            else:
                whole = [re.fullmatch(r"([0-5]?\d)(\.0)?", text) for text in texts]
                found = [(int(match[1]) * unit, False) if match else None for match in whole]
            _add(times, found, codes)
        name = self._options.period_column
        if name and (period := self._sheet.find(name)) is not None:
            self.only_hours = set(map(fold, distinct(block.columns[period])[1])) == {"hour"}
        if self.only_dates and times.valid.any():
            self.only_dates = self._are_dates(block, times)
            first = str(cells[0][int(times.valid.argmax())].as_py())
            if self.only_dates and self._options.hour_ending and "24:00" in first:
                times.seconds[times.valid] -= DAY  # The end of the day that the date names.
        return times

    def _are_dates(self, block: Block, times: Times) -> bool:
        seconds = times.seconds[times.valid]
        if (seconds % DAY).any():
            return False
        name = self._options.period_column
        if name and (column := self._sheet.find(name)) is not None:
            return "hour" not in map(fold, distinct(block.columns[column])[1])
        first = block.columns[self.columns[0]][int(times.valid.argmax())].as_py()
        # One midnight may be an hour like any other, if it is written with its time.
        return np.ptp(seconds) > 0 or not split_stamp(str(first))[1]

    def place(self, block: Block, times: Times) -> None:
        """Apply the zone that the header, a column or the title gives to stamps, in place."""
        sheet, local = self._sheet, times.zones == CLOCK
        if found := _ZONE_IN_HEADER.search(fold(re.sub("(?<=[a-z])(?=[A-Z])", " ", self.header))):
            self._set_zone(times, local, zone_named(found[0], None, False))
        elif self.zone_columns and "clock" not in self._options.given and local.any():
            column = self.zone_columns[0]
            codes, texts = distinct(block.columns[column])
            american = fold(sheet.names[column]) == "tz_cd" or not _AMERICAN.isdisjoint(texts)
            for code in np.unique(codes[local]):
                rows = local & (codes == code)
                try:
                    zone = zone_named(texts[code], self._options.timezone, american)
                except ValueError as error:
                    raise ValueError(f"{sheet.at(block.lines[rows][0], column)}: {error}") from None
                self._set_zone(times, rows, zone)
        elif self._stated_clocks:
            for rows, clock in self._rows_by_clock(block):
                self._apply_stated(times, rows, clock)
        elif self._options.states_clock and "clock" not in self._options.given and local.any():
            raise ValueError(
                f"{sheet.source} has lost the rows above its header, which give the stamps' offset "
                "from UTC. Use the file as it was downloaded, or name their zone with clock=, such "
                "as 'UTC', or 'Etc/GMT-2' for two hours ahead of UTC."
            )

    def _apply_stated(self, times: Times, rows: np.ndarray, clock: str | int) -> None:
        local = rows & (times.zones == CLOCK)
        if self._options.states_clock and isinstance(clock, int) and not local.any():
            # Days that are written as Unix times are midnights at the stated offset.
            wall = times.seconds[rows] + clock
            if np.ptp(wall) and not (wall % DAY).any():
                times.seconds[rows], local, self.only_dates = wall, rows, True
        self._set_zone(times, local, self._days_zone(clock) if self.only_dates else clock)

    def _rows_by_clock(self, block: Block) -> list[tuple[np.ndarray, str | int]]:
        """The rows of each location, and the clock that the title states for it."""
        clocks, key = self._stated_clocks, self.title.key
        if len(set(clocks.values())) == 1:
            return [(np.ones(len(block.lines), bool), next(iter(clocks.values())))]
        if key is not None:
            codes, names = labels([block.columns[key]])
            if clocks.keys() >= set(names):
                return [(codes == code, clocks[name]) for code, name in enumerate(names)]
        raise ValueError(
            f"{self._sheet.source} states several time zones above its header, and not which rows "
            "are in each. Save each location as its own file."
        )

    def _days_zone(self, clock: str | int) -> str | int:
        """The zone whose midnights begin a table's days. Unlike an offset, it has summer time."""
        zone = self._options.timezone or self.title.zone
        if isinstance(clock, str) or not zone:
            return clock
        seasons = np.array(["2020-01-15", "2020-07-15"], "M8[s]").astype(np.int64)
        if (apart := np.abs(to_wall(seasons, zone) - seasons - clock).min()) > HOUR:
            raise ValueError(
                f"{self._sheet.source} states that its days are in UTC{clock / HOUR:+g}, so they "
                f"begin {apart / HOUR:g} hours from those in {zone}. Download them in that zone, "
                f"or pass clock={zone!r} to take them for its days all the same."
            )
        return zone

    def _set_zone(self, times: Times, rows: np.ndarray, zone: str | int) -> None:
        if isinstance(zone, int):
            times.seconds[rows] -= zone
            zone = "UTC"
        if zone not in self.zones:
            self.zones.append(zone)
        times.zones[rows] = self.zones.index(zone)

    def _date_cells(self, block: Block) -> tuple[np.ndarray, list[str], list[str]]:
        cells = [block.columns[column] for column in self.columns[: self._date_width]]
        if len(cells) > 1:
            # Rows come in runs of one day, and only the first of each run need be spelt.
            changed = np.zeros(len(block.lines), bool)
            for cell in cells:
                changed[1:] |= pc.not_equal(cell[1:], cell[:-1]).fill_null(True).to_numpy(False)
            changed[:1] = True
            firsts = [cell.filter(changed).cast(pa.string()) for cell in cells]
            parts = [pc.utf8_trim(cell, ' \t"\xa0') for cell in firsts]
            codes, texts = distinct(pc.binary_join_element_wise(*parts, "|"))
            codes = codes[np.cumsum(changed) - 1]
            return codes, texts, [""] * len(texts)
        codes, texts = distinct(cells[0])
        halves = [split_stamp(text.removeprefix("'")) for text in texts]
        if self._format is None:
            # The format may be in the column's name, in a second header row, or in the title.
            title = (cell for row in self._sheet.title for cell in row)
            places = [self._sheet.names[self.columns[0]], *texts[:3], *title]
            self._format = next(filter(None, map(date_format, places)), "")
        if self._format:
            halves = [_by_format(*half, self._format) for half in halves]
        return codes, [date for date, _ in halves], [clock for _, clock in halves]

    def _spelt(self, block: Block) -> Times:
        codes, days, clocks = self._date_cells(block)
        both = [parse_date(day) for day in days]
        self._refuse_year_first(block, codes, days, both)
        if self.dayfirst is None and any(first != second for first, second in both):
            self.dayfirst = self._settle()
        chosen = [pair[self.dayfirst is False] for pair in both]
        seconds = np.array([NEVER if day is None else day for day in chosen], np.int64)[codes]
        zones = np.array([UTC if is_unix_time(day) else CLOCK for day in days], int)[codes]
        times = Times(seconds, zones, seconds != NEVER)
        known = {clock: code for code, clock in enumerate(dict.fromkeys(clocks))}
        recode = np.array([known[clock] for clock in clocks], np.int64)
        _add(times, parse_clocks(list(known)), recode[codes])
        return times

    def _refuse_year_first(
        self, block: Block, codes: np.ndarray, days: list[str], both: list[Date]
    ) -> None:
        """Refuse dates that lie years apart with the year last, and days apart with it first."""
        read = [code for code, pair in enumerate(both) if pair[0] is not None]
        if not read or self._states_year_last or as_year_first(days[read[0]]) is None:
            return
        first: list[Any] = [as_year_first(days[code]) for code in read]
        last: list[Any] = [both[code][0] for code in read]
        if None not in first and 10 * np.ptp(first) < np.ptp(last):
            place = self._sheet.at(block.lines[np.argmax(codes == read[0])], self.columns[0])
            raise ValueError(
                f"{place}: {days[read[0]]!r} may begin with the year, which dayfirst cannot say. "
                "Save the dates with four-digit years."
            )

    def _settle(self) -> bool:
        """Whether days come first, by the dates in the whole table that fit only one order.

        They outrank the header, which a spreadsheet leaves as it is when it saves the dates anew.
        """
        votes, example = {True: 0, False: 0}, ""
        for block in self._sheet.blocks():
            codes, days, _ = self._date_cells(block)
            for code, day in enumerate(days):
                first, second = parse_date(day)
                if first != second and not example:
                    line = block.lines[np.argmax(codes == code)]
                    example = f"{self._sheet.at(line, self.columns[0])}: {day!r}"
                if (first is None) != (second is None) and not may_start_with_year(day):
                    votes[second is None] += 1
            if abs(votes[True] - votes[False]) > 1:
                break
        if votes[True] == votes[False] and self._states_year_last:
            return str(self._format).startswith("d")
        if votes[True] == votes[False]:
            raise ValueError(
                f"{example} may have the day or the month first, and the file does not settle "
                "which. Pass dayfirst=True (--dayfirst) or dayfirst=False (--monthfirst)."
            )
        return votes[True] > votes[False]


def _holds_zones(sheet: Sheet, column: int) -> bool:
    """Whether a column gives each row's time zone. If its name leaves doubt, its cells decide."""
    name = fold(sheet.names[column])
    if name != "tz" and _ZONE_COLUMN.fullmatch(name):
        return True
    if not re.search(r"\b(tz|zon[ae]|strefa)\b", name.replace("_", " ")):
        return False
    texts = [
        text for block in islice(sheet.blocks(), 1) for text in distinct(block.columns[column])[1]
    ]
    if name == "tz":  # It is also the period of waves.
        return not any(re.fullmatch(r"\d+[.,](?!0+$|50*$|750*$)\d+", text) for text in texts)
    return any(texts) and all(is_zone(text) for text in texts if text)


def _native(column: pa.Array) -> Times | None:
    """The quick way, for a column that is typed as time or is ISO 8601 throughout."""
    if pa.types.is_timestamp(column.type):
        kinds = [pa.timestamp("ms", column.type.tz)]
    elif pa.types.is_date(column.type) or column.type in (pa.string(), pa.large_string()):
        kinds = [pa.timestamp("ms"), pa.timestamp("ms", "UTC")]
        # Without seconds, an offset may be the end of a period: 04:00-05:00.
        kinds = kinds[:1] if len(str(column[0])) == len("2020-01-01 04:00-05:00") else kinds
    else:
        return None
    for kind in kinds:
        with suppress(pa.ArrowInvalid):
            column[:1].cast(kind, safe=False)
            stamps = column.cast(kind, safe=False).cast(pa.int64())
            seconds = (stamps.fill_null(0).to_numpy() + 500) // 1000
            valid = stamps.is_valid().to_numpy(False, writable=True)
            return Times(seconds, np.full(len(seconds), UTC if kind.tz else CLOCK), valid)
    return None


def _add(times: Times, clocks: list[Clock | None], codes: np.ndarray) -> None:
    table = np.array([(*clock, True) if clock else (0, 0, 0) for clock in clocks], np.int64)
    times.seconds += table[:, 0][codes]
    times.zones[table[:, 1].astype(bool)[codes]] = UTC
    times.valid &= table[:, 2].astype(bool)[codes]


def split_stamp(text: str) -> tuple[str, str]:
    """The date and the time of day in a stamp.

    >>> split_stamp("10/03/2004 18.00.00"), split_stamp("6:00 PM 1 Feb 2020")
    (('10/03/2004', '18.00.00'), ('1 Feb 2020', '6:00 PM'))
    """
    # After ISO's T, what follows the minutes is an offset and never the end of a period.
    text = _ISO_MINUTES.sub(r"\1:00-", text) if "T" in text else text
    if match := _DATE_THEN_CLOCK.fullmatch(text):
        return match[1], match[2]
    if match := _CLOCK_WITHIN.fullmatch(text):
        return (match[1] + match[3]).strip(), match[2]
    return text, ""


def date_format(text: str) -> str | None:
    """The format of a date that a text spells out, in English letters and with hyphens.

    >>> [date_format(text) for text in ["FECHA (YYMMDD)", "TT.MM.JJJJ", "jj/mm/aa", "hh:mm"]]
    ['yymmdd', 'dd-mm-yyyy', 'dd-mm-yy', None]
    """
    for match in _DATE_FORMAT.finditer(fold(text)):
        mark = "" if match[0].isalpha() else "-"
        letters = mark.join(part.ljust(2, part[0]) for part in match.groups()[:3])
        # J is the French day beside A for the year, and otherwise the German year.
        letters = letters.translate(str.maketrans("atj", "ydd" if "a" in letters else "ydy"))
        if re.fullmatch("(yy|yyyy)(mmdd|ddmm)|(mmdd|ddmm)(yy|yyyy)", letters.replace("-", "")):
            return letters + (match[4] or "")
    return None


def _by_format(date: str, clock: str, letters: str) -> tuple[str, str]:
    """A stamp's date and time, with the date in ISO's order if only its format explains it."""
    day = letters.partition("h")[0]
    order = list(dict.fromkeys(day.replace("-", "")))
    year_first = rf"\d{{{day.count('y')}}}[-/.]\d\d?[-/.]\d\d?"
    if letters.isalpha() and date.isdigit() and len(letters) - len(date) in (0, 1):
        date = date.zfill(len(letters))  # A spreadsheet drops the zero that begins a number.
        parts = [date[day.index(letter) : day.rindex(letter) + 1] for letter in order]
        clock = date[len(day) :] or clock
    elif order[0] == "y" and re.fullmatch(year_first, date):
        parts = re.split("[-/.]", date)
    else:
        return date, clock
    named = dict(zip(order, parts, strict=True))
    return f"{_full_year(named['y'])}-{named['m']}-{named['d']}", clock


def _full_year(year: str) -> int:
    return int(year) + (0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000)


def _day(year: object, month: object, day: object) -> int | None:
    try:
        date = dt.date(*(int(str(part)) for part in (year, month, day)))
    except ValueError:
        return None
    return (date.toordinal() - _EPOCH.toordinal()) * DAY


def is_unix_time(text: str) -> bool:
    return text.isdigit() and len(text) in (9, 10, 13) and not _COMPACT.fullmatch(text)


def may_start_with_year(text: str) -> bool:
    """Whether a date such as 19-01-15 could as well be in 2019."""
    return re.fullmatch(r"\d\d-\d\d?-\d\d?", text) is not None


def as_year_first(text: str) -> int | None:
    """The seconds of a date such as 21/03/01 if it is the first of March 2021."""
    match = re.fullmatch(r"(\d\d)[-/.](\d\d?)[-/.](\d\d)", text)
    return _day(2000 + int(match[1]), match[2], match[3]) if match else None


@lru_cache(maxsize=2**15)
def parse_date(text: str) -> Date:
    if match := _YEAR_LAST.fullmatch(text):
        first, second, year = match.groups()
        return _day(_full_year(year), second, first), _day(_full_year(year), first, second)
    if match := _YEAR_FIRST.fullmatch(text):
        seconds = _day(*match.groups())
    elif match := re.fullmatch(r"(\d{4})[-/](\d\d)", text):
        seconds = _day(match[1], match[2], 1)
    elif match := _COMPACT.fullmatch(text):
        day = _day(*match.groups()[:3])
        clock = _parse_clock(":".join(filter(None, match.groups()[3:])))
        seconds = None if day is None or clock is None else day + clock[0]
    elif is_unix_time(text):
        seconds = int(text) // (1000 if len(text) == 13 else 1)
    elif re.fullmatch(r"[2-6]\d{4}([.,]\d+)?", text):
        # A spreadsheet's count of days. Its few decimals cannot place the second.
        seconds = round((float(text.replace(",", ".")) - _EXCEL_DAYS_TO_1970) * 1440) * 60
    else:
        seconds = _with_month_name(text.replace("|", " "))
    return seconds, seconds


def _with_month_name(text: str) -> int | None:
    months = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
    if len(text) > 40 or ":" in text or not re.search(months, text, re.IGNORECASE):
        return None
    try:
        # A part that the text lacks would come from the default, so two defaults must agree.
        first, second = (
            parser.parse(
                text, default=dt.datetime(year, 1, year % 10), dayfirst=True, ignoretz=True
            )
            for year in (2001, 2002)
        )
    except (ValueError, OverflowError):
        return None
    return int((first - _EPOCH).total_seconds()) if first == second else None


def parse_clocks(texts: list[str]) -> list[Clock | None]:
    """The times of day in one column. Whether 100 or 04:00-05:00 is meant depends on the rest."""
    spans = [match for text in texts if (match := _INTERVAL.fullmatch(text))]
    minutes = [(int(m[3]) * 60 + int(m[4]) - int(m[1]) * 60 - int(m[2])) % 1440 for m in spans]
    if spans and max(minutes) <= 60:  # Periods, not offsets: take the start of each.
        texts = [_INTERVAL.sub(r"\1:\2", text) for text in texts]
    if any(text.isdigit() and len(text) in (3, 4) for text in texts):
        texts = [text.zfill(4) if text.isdigit() else text for text in texts]
    return [_parse_clock(text) for text in texts]


def _parse_clock(text: str) -> Clock | None:
    if not text:
        return 0, False
    if not (match := _CLOCK.fullmatch(text)):
        return None
    hour, minute = int(match["h"]), int(match["m"] or 0)
    second = float((match["s"] or "0").replace(",", "."))
    if match["half"]:
        if hour > 12:
            return None
        hour = hour % 12 + 12 * (match["half"].lower() == "p")
    seconds = hour * HOUR + minute * 60 + round(second)
    offset = int(match["zh"] or 0) * HOUR + int(match["zm"] or 0) * 60
    if minute > 59 or second >= 60 or seconds >= DAY + HOUR or offset > 14 * HOUR:
        return None
    return seconds + (offset if match["sign"] == "-" else -offset), bool(
        match["utc"] or match["sign"]
    )
