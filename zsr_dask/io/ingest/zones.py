"""From stamps on a local clock to UTC, across both clock changes, and to one regular axis."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple, Protocol
from zoneinfo import available_timezones

import numpy as np
import pandas as pd

from zsr_dask._checks import check_timezone
from zsr_dask.io.ingest.options import Options
from zsr_dask.io.ingest.sheet import Sheet
from zsr_dask.io.ingest.summary import Tally
from zsr_dask.io.store.schema import (
    DAY,
    HOUR,
    MAX_STEPS,
    NEVER,
    is_daily,
    merge_stamps,
    skipped_hour,
    spell,
    to_utc,
    to_wall,
    usual_step,
)

# What is known of a stamp's zone: only what the user says of the whole file, or that it is UTC.
CLOCK, UTC = 0, 1

_HOURS_AHEAD = {
    **{"Z": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2, "EET": 2},
    **{"EEST": 3, "MSK": 3, "SAST": 2, "PKT": 5, "NPT": 5.75, "ICT": 7, "WIB": 7, "HKT": 8},
    **{"SGT": 8, "AWST": 8, "JST": 9, "KST": 9, "ACST": 9.5, "ACDT": 10.5, "AEST": 10, "AEDT": 11},
    **{"NZST": 12, "NZDT": 13, "BRT": -3, "NST": -3.5, "NDT": -2.5, "ADT": -3, "EST": -5},
    **{"EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "AKST": -9, "AKDT": -8},
    "HST": -10,
}
# Elsewhere these are China's time and Arabia's.
_IN_AMERICA = {"CST": -6, "AST": -4}
_OFFSET = re.compile(r"(?:UTC|GMT|UT)?(?:([+-]?)(\d\d?)(?::?(\d\d)(?::00)?|(\.\d+))?)?")

_MAX_GAP_YEARS = 10

# A reading that its file flags as invalid is a NaN with these bits. So it is a gap in every step
# of an ingest, and the last step can still tell that it withdraws a stored reading.
_FLAGGED_BITS = np.uint64(0x7FF8_0000_0000_0BAD)
FLAGGED = _FLAGGED_BITS.view(np.float64)

SeriesKey = tuple[str | None, tuple[str, ...]]  # a station, and variables that share their rows


class Period(NamedTuple):
    """How far `hour_ending` moved a series back, and whether its own stamps made that plain."""

    seconds: int = HOUR
    is_plain: bool = False


def is_flagged(values: np.ndarray) -> np.ndarray:
    """Which of a file's values are `FLAGGED`, and so no plain gaps."""
    return values.view(np.uint64) == _FLAGGED_BITS


def is_zone(text: str) -> bool:
    """Whether a text can only be a time zone, as "CEST" and "Europe/Rome" can, and "2" cannot."""
    if re.fullmatch(r"(UTC|GMT)([+-][\d:]+)?|IST", text) or text in _HOURS_AHEAD | _IN_AMERICA:
        return len(text) > 2
    return "/" in text and text in available_timezones()


def is_short_name(text: str) -> bool:
    """Whether a text is the abbreviation of a zone other than UTC, such as CET."""
    return len(text) > 2 and text in _HOURS_AHEAD | _IN_AMERICA


def zone_named(text: str, timezone: str | None, american: bool) -> str | int:
    """What a cell in a column of time zones means: a zone's name, or seconds ahead of UTC.

    It is "" if the cell leaves the matter open. The stations' `timezone`, or knowing that the file
    is `american`, settles a short name that several zones share.

    >>> zone_named("EDT", None, False), zone_named("IST", "Asia/Kolkata", False)
    (-14400, 19800)
    """
    short = text.upper().replace(" ", "").replace("−", "-")
    if short in ("", "NA", "LOCAL", "LT"):
        return ""
    if re.fullmatch(r"-?[1-9]\d{3,4}", short) and int(short) % 1800 == 0:
        return int(short)
    if (match := _OFFSET.fullmatch(short)) and int(match[2] or 0) <= 14:
        hours = int(match[2] or 0) + int(match[3] or 0) / 60 + float(match[4] or 0)
        return round(hours * HOUR) * (-1 if match[1] == "-" else 1)
    for month in ("2020-01-15", "2020-07-15") if timezone else ():
        moment = pd.Timestamp(month, tz=timezone)
        if moment.tzname() == short or (short == "LST" and not moment.dst()):
            return int(moment.utcoffset().total_seconds())
    american |= str(timezone).startswith(("America/", "US/"))
    if short in (known := _HOURS_AHEAD | (_IN_AMERICA if american else {})):
        return round(known[short] * HOUR)
    try:
        return check_timezone(text)
    except ValueError:
        raise ValueError(
            f"cannot tell which time zone {text!r} is. If it is a short name of the stations' own "
            "zone, name that with timezone=, such as 'Asia/Kolkata'. To read every stamp in one "
            "zone whatever this column says, name it with clock=."
        ) from None


@dataclass
class Records:
    """The readings of one station from part of a file: `values` has a row for each name."""

    target: str | None  # None for what all stations share
    names: tuple[str, ...]
    stamps: np.ndarray
    zones: np.ndarray
    lines: np.ndarray
    values: np.ndarray

    @staticmethod
    def join(parts: list["Records"]) -> "Records":
        if len(parts) == 1:
            return parts[0]
        arrays = zip(*((p.stamps, p.zones, p.lines, p.values) for p in parts), strict=True)
        return Records(parts[0].target, parts[0].names, *(np.concatenate(a, -1) for a in arrays))

    def take(self, which: np.ndarray) -> "Records":
        parts = self.stamps[which], self.zones[which], self.lines[which], self.values[:, which]
        return Records(self.target, self.names, *parts)


def _both_ways(wall: np.ndarray, zone: str, skipped: str) -> np.ndarray:
    """The earlier and the later UTC time of each stamp. They differ in a repeated hour."""
    summer = np.arange(2 * len(wall)) < len(wall)
    first, second = to_utc(np.tile(wall, 2), zone, summer, skipped).reshape(2, -1)
    return np.stack([np.minimum(first, second), np.maximum(first, second)])


class Stamped(Protocol):
    """What has been learnt of a table's stamps by reading them."""

    zones: list[str]
    only_dates: bool

    @property
    def header(self) -> str: ...


class Localiser:
    """Converts one table's records. Those of a repeated hour wait until both have been seen."""

    def __init__(
        self,
        sheet: Sheet,
        options: Options,
        zone: str | None,
        steps: Mapping[SeriesKey, int],
        reader: Stamped,
        totals: frozenset[str],
        tally: Tally,
    ) -> None:
        """`zone` is the stations' zone, and `steps` are the series' own, where they are known.

        `totals` are the variables whose stamps end their period, though the others' do not.
        """
        self._totals, self._step = totals, 0
        self._sheet, self._reader, self._tally = sheet, reader, tally
        self._ending = options.hour_ending and not sheet.stamps_are_starts
        self._clock = options.clock or options.timezone or zone or ""
        # An agency that converts its hours to one clock leaves its days as the station had them.
        self._day_clock = self._clock if "clock" in options.given else zone or self._clock
        self._zone, self._has_clock = zone, bool(options.clock)
        self.zones_met: set[str] = set()  # with "" for stamps whose zone nothing gives
        self.periods = {key: Period(step) for key, step in steps.items()}
        self._waiting: dict[object, list[tuple[Records, np.ndarray]]] = {}
        self._forward = self._backward = 0
        self._last: tuple[tuple[int, str], np.ndarray, np.ndarray] | None = None

    def convert_all(self, batches: Iterator[list[Records]]) -> Iterator[list[Records]]:
        for batch in batches:
            parts = (part for records in batch for part in self._totals_apart(records))
            yield [records for records in map(self._convert, parts) if len(records.stamps)]
        yield list(self._repeated_hours())

    def _totals_apart(self, records: Records) -> Iterator[Records]:
        is_total = np.array([name in self._totals for name in records.names])
        if is_total.all() or not is_total.any():
            yield records
            return
        for part in ~is_total, is_total:
            names = tuple(compress(records.names, part))
            yield replace(records, names=names, values=records.values[part])

    def _ends(self, records: Records) -> tuple[np.ndarray, int]:
        """The stamps, and how many seconds before its stamp each reading's period begins."""
        key, wall = (records.target, records.names), records.stamps
        if self._reader.only_dates:  # A date stands for its day, and has no hour to end.
            return wall, 0
        if records.names[0] in self._totals:
            self._step = self._step or usual_step(wall) or HOUR
            return wall, self._step if self._step < DAY - HOUR else 0
        if not self._ending:
            return wall, 0
        if (starts := self._day_starts(records)) is not None:
            return starts, 0
        step, before = usual_step(wall) or HOUR, self.periods.get(key, Period())
        repeats = np.count_nonzero(np.diff(merge_stamps(wall)) == step)
        plain = bool(repeats > 2 or (repeats and step == HOUR))
        self.periods[key] = Period(min(step, before.seconds), before.is_plain or plain)
        return wall, self.periods[key].seconds

    def _convert(self, records: Records) -> Records:
        key, written = (records.target, records.names), records.stamps
        days = self._reader.only_dates or (len(written) > 2 and not (written % DAY).any())
        wall, period = self._ends(records)
        options = np.tile(wall - period, (3, 1))
        zones = {
            code: self._reader.zones[code] for code in np.flatnonzero(np.bincount(records.zones))
        }
        zones = {code: z or (self._day_clock if days else self._clock) for code, z in zones.items()}
        self.zones_met.update(zones.values())
        for code, zone in zones.items():
            if zone not in ("", "UTC"):
                rows = records.zones == code
                options[:, rows] = self._options(wall[rows], period, zone)
        early, late, alone = options
        if not days and (local := (records.zones == CLOCK) & (early != NEVER)).any():
            self._check_header(wall[local] - period - early[local])
        lost = (early == NEVER) & ~np.isnan(records.values).all(0)
        if lost.any():
            place = self._sheet.at(records.lines[lost.argmax()])
            raise skipped_hour(place, wall[lost.argmax()], zones[records.zones[lost.argmax()]])
        if (twice := early != late).any():
            waiting = records.take(twice), np.stack([early, late, alone])[:, twice]
            self._waiting.setdefault(key, []).append(waiting)
            self._forward += int((np.diff(records.stamps) > 0).sum())
            self._backward += int((np.diff(records.stamps) < 0).sum())
        records, keep = replace(records, stamps=early), ~twice & (early != NEVER)
        return records if keep.all() else records.take(keep)

    def _day_starts(self, records: Records) -> np.ndarray | None:
        """For a series of daily values that are stamped at midnight, the midnights before."""
        if not is_daily(merge_stamps(records.stamps)):
            return None
        wall, utc, zone = records.stamps.copy(), records.zones == UTC, self._zone or "UTC"
        wall[utc] = to_wall(wall[utc], zone)
        if not (wall % DAY).any():
            wall -= DAY
            wall[utc] = to_utc(wall[utc], zone, skipped="shift_forward")
            return wall
        if utc.any() and not self._zone:
            raise ValueError(
                f"{self._sheet.source} has one value a day, whose stamp may end a day or an hour. "
                "Name the stations' zone with timezone=, so that its midnights are known."
            )
        return None

    def _check_header(self, ahead: np.ndarray) -> None:
        """Refuse stamps taken to be this far ahead of UTC, if their header names another clock."""
        names = sorted(set(filter(is_short_name, re.findall(r"\w+", self._reader.header))))
        if len(names) != 1 or self._has_clock or not self._clock:
            return
        named = zone_named(names[0], self._clock, True)
        # People write "CET" both for standard time and for whatever the clocks show.
        if (ahead != named).any():
            raise ValueError(
                f"{self._sheet.source}: the header says {names[0]}, which is not always the time "
                f"in {self._clock}. Pass clock='Etc/GMT{-int(named) / HOUR:+g}' if the stamps keep "
                f"it all year, or clock={self._clock!r} if they follow the local clocks."
            )

    def _options(self, wall: np.ndarray, period: int, zone: str) -> np.ndarray:
        """The earlier and the later meaning of each stamp, and its meaning if it comes alone."""
        if self._last and self._last[0] == (period, zone) and np.array_equal(self._last[1], wall):
            return self._last[2]  # The stations of a file usually share their stamps.
        # A date stands for its day, even where the clocks skip midnight.
        skipped = "NaT" if (wall % DAY).any() else "shift_forward"
        early, late = _both_ways(wall - period, zone, skipped)
        alone = early
        if period:
            # Some agencies number the hour by its start plus one, others read the clock at its end.
            ends = _both_ways(wall, zone, "NaT")
            repeated = ends[0] != ends[1]
            use = repeated | ((early == NEVER) & (ends[0] != NEVER))
            early, late = np.where(use, ends - period, [early, late])
            alone = np.where(repeated, early, late)
        self._last = (period, zone), wall, np.stack([early, late, alone])
        return self._last[2]

    def _repeated_hours(self) -> Iterator[Records]:
        """The records of repeated hours, told apart by their order in the file."""
        for parts in self._waiting.values():
            for records, options in parts:
                yield replace(records, stamps=self._choose(parts, records, options))

    def _choose(
        self, parts: list[tuple[Records, np.ndarray]], records: Records, options: np.ndarray
    ) -> np.ndarray:
        walls = np.concatenate([part.stamps for part, _ in parts])
        lines = np.concatenate([part.lines for part, _ in parts])
        values = np.concatenate([part.values for part, _ in parts], axis=1)
        newest_first = self._backward > self._forward
        unordered = 3 * min(self._forward, self._backward) > max(self._forward, self._backward)
        chosen = options[2].copy()
        for position, (wall, line) in enumerate(zip(records.stamps, records.lines, strict=True)):
            same = np.flatnonzero(walls == wall)
            zone = self._reader.zones[records.zones[position]] or self._clock
            place = f"{self._sheet.at(line)}: {wall.astype('M8[s]')} came twice in {zone}"
            if len(same) == 1:
                near = walls[abs(walls - wall) <= HOUR]
                if len(np.unique(near)) == len(near):
                    message = f"{place}, and is given once. It was taken for the first."
                    self._tally.warn(
                        "repeated hour",
                        message if not self._ending else f"{place}, and is given once.",
                    )
                continue
            first = values[:, same[0]]
            like = [np.array_equal(values[:, at], first, equal_nan=True) for at in same]
            if unordered and not all(like):
                raise ValueError(
                    f"{place}, and the rows are not in order of time, so the two cannot be told "
                    "apart. Sort the rows by time, or add offsets to the stamps."
                )
            rank = int(np.argmax(lines[same] == line))
            second = rank > 0 if all(like) else not like[rank]
            chosen[position] = options[int(second != newest_first), position]
        return chosen


class StrayStampError(ValueError):
    """A stamp does not belong with the rest. The caller knows which line it came from."""

    def __init__(self, message: str, stamp: int) -> None:
        super().__init__(f"{spell(stamp)} {message}")
        self.stamp = stamp


def period_starts(stamps: np.ndarray, step: int, zone: str) -> np.ndarray:
    """The start of each stamp's period. Days are local, and shorter periods keep standard time."""
    if step == DAY:
        return to_utc(to_wall(stamps, zone) // DAY * DAY, zone, skipped="shift_forward")
    seasons = np.array(["2020-01-01", "2020-07-01"], "M8[s]").astype(np.int64)
    offset = (to_wall(seasons, zone) - seasons).min()
    return (stamps + offset) // step * step - offset


def time_axis(new: np.ndarray, stored: np.ndarray, step: int | None, zone: str) -> np.ndarray:
    """The coarsest regular axis through all the stamps, however they were split into appends."""
    stamps = merge_stamps(stored, new)
    if len(stamps) < 2:
        return stamps
    gaps = np.diff(stamps)
    _check_isolated(stamps, gaps, new)
    finest = int(np.gcd.reduce(gaps, initial=step or DAY))
    if finest < DAY and gaps.min() >= DAY - HOUR:
        # Local days are 23 or 25 hours long when the clocks change.
        wall = to_wall(stamps, zone)
        days = np.arange(wall[0] // DAY, wall[-1] // DAY + 1) * DAY + (wall % DAY).min()
        days = to_utc(days, zone, skipped="shift_forward")
        if np.isin(stamps, days).all():
            return days
    if finest % HOUR and finest != step and np.mean(gaps == finest) < 0.25:
        usual = usual_step(stamps) or HOUR
        usual = HOUR if HOUR % usual else usual
        phases, counts = np.unique((stored if len(stored) else new) % usual, return_counts=True)
        strays = new[new % usual != phases[counts.argmax()]]
        raise StrayStampError(
            "is out of step with the other times, "
            f"which are mostly {usual / 60:g} minutes apart. Correct it, or pass step='1h' to "
            "average the readings within each hour.",
            (strays if len(strays) else new)[0],
        )
    if (steps := (stamps[-1] - stamps[0]) // finest + 1) > MAX_STEPS:
        raise ValueError(
            f"From {spell(stamps[0])} to {spell(stamps[-1])} there are {steps:,} steps of "
            f"{finest} seconds, and a store holds {MAX_STEPS:,}. Average them with step='1h'."
        )
    return np.arange(stamps[0], stamps[-1] + 1, finest)


def _check_isolated(stamps: np.ndarray, gaps: np.ndarray, new: np.ndarray) -> None:
    """Refuse a day or two of new stamps that lie a decade from all the others."""
    cuts = np.flatnonzero(gaps > _MAX_GAP_YEARS * 365 * DAY) + 1
    if not len(cuts):
        return
    for island in sorted(np.split(stamps, cuts), key=len):
        if island[-1] - island[0] <= 2 * DAY and np.isin(island, new).all():
            raise StrayStampError(
                f"is over {_MAX_GAP_YEARS} years from the other times. Is the year mistyped?",
                island[0],
            )
