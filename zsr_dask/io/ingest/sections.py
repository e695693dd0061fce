"""Picking one table from an Open-Meteo download, which has one for each time step asked for."""

import csv
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from zsr_dask._checks import listing
from zsr_dask.io.ingest.sheet import HEAD_LINES, fold, split_units
from zsr_dask.io.ingest.summary import Tally
from zsr_dask.io.ingest.times import parse_clocks, parse_date, split_stamp
from zsr_dask.io.store.schema import DAY, HOUR

# The label in the title by which a download is known.
MARK = re.compile("utc[ _]offset[ _]seconds", re.IGNORECASE)

_TIME, _LOCATION = ("time", "current_weather_time"), "location_id"
_PREFERRED = "hourly", "15-minute", "daily"
# The rows at the top of a table from which its step is judged.
_SAMPLE = 4


@dataclass
class Section:
    """One of the tables. Lines are counted from 0."""

    start: int  # the line of its header
    stop: int  # the line after its last row
    header: list[str]
    rows: int = 0
    sample: list[list[str]] = field(default_factory=list)
    kind: str = ""

    @property
    def variables(self) -> list[str]:
        names = (split_units(name.strip())[0] for name in self.header)
        return [name for name in names if fold(name) not in ("", _LOCATION, *_TIME)]


@dataclass(frozen=True)
class Choice:
    """The table to read, and the others."""

    title_lines: int
    kept: Section
    others: list[Section]

    def report(self, source: str, line_word: str, tally: Tally) -> None:
        """Account for the tables that are left out."""
        for other in self.others:
            tally.rows_read += other.rows
            tally.rows_dropped[f"in a table of {other.kind} values"] += other.rows
            tally.warn(
                f"{other.kind} table",
                f"{source}, {line_word} {other.start + 1}: the {other.kind} values of "
                f"{listing(other.variables)} were left out, and the {self.kept.kind} table was "
                "read. To store them, download them as a file of their own.",
            )


def choose(lines: Iterable[str], separator: str) -> Choice | None:
    """The hourly table, or failing that the finest. None if there is no plain choice to make."""
    sections = _sections(lines, separator)
    for section in sections:
        section.kind = _kind(section, is_first=section is sections[0])
    kinds = [section.kind for section in sections]
    best = next((kind for kind in _PREFERRED if kind in kinds), None)
    if len(sections) < 2 or "" in kinds or best is None or kinds.count(best) > 1:
        return None
    if sections[0].start >= HEAD_LINES:  # So long a title is never read whole.
        return None
    kept = sections[kinds.index(best)]
    return Choice(sections[0].start, kept, [one for one in sections if one is not kept])


def _sections(lines: Iterable[str], separator: str) -> list[Section]:
    """The tables below the title. There are none if a second title follows, for another place."""

    def cells(line: str) -> list[str]:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))

    sections: list[Section] = []
    for number, line in enumerate(lines):
        if not line.strip(f' \t\n"{separator}'):
            continue
        last = sections[-1] if sections else None
        if last and MARK.search(line):
            return []
        header = cells(line) if "time" in line.casefold() else []
        repeated = last and (last.header, last.stop) == (header, number)
        if any(fold(name) in _TIME for name in header) and not repeated:
            sections.append(Section(number, number + 1, header))
        elif last:
            last.stop, last.rows = number + 1, last.rows + 1
            if len(last.sample) < _SAMPLE:
                last.sample.append(cells(line))
    return sections


def _kind(section: Section, is_first: bool) -> str:
    """What a table holds, by the step of its first rows. Empty if they do not show it."""
    names = list(map(fold, section.header))
    rows = [dict(zip(names, row, strict=False)) for row in section.sample]
    time = next(name for name in names if name in _TIME)
    stamps = [
        split_stamp(row.get(time, "").strip())
        for row in rows
        if row.get(_LOCATION) == rows[0].get(_LOCATION)
    ]
    stamps = [stamp for stamp in stamps if any(parse_date(stamp[0]))]
    if len(stamps) > 1:
        step = _step(*stamps[:2])
        limits = {"": 1, "15-minute": HOUR, "hourly": DAY - HOUR, "daily": 7 * DAY - HOUR}
        return next((kind for kind, limit in limits.items() if step < limit), "weekly or monthly")
    if not stamps:
        return ""
    date, clock = stamps[0]
    if is_first and (clock or date.isdigit()):  # A download puts the current values first.
        return "current"
    return "hourly" if clock not in ("", "0:00", "00:00", "00:00:00") else "daily"


def _step(first: tuple[str, str], second: tuple[str, str]) -> int:
    """The seconds between two stamps, in the order of day and month that makes them fewest."""
    early, late = parse_clocks([first[1], second[1]])
    if early is None or late is None:
        return 0
    days = zip(parse_date(first[0]), parse_date(second[0]), strict=True)
    steps = [abs(b + late[0] - a - early[0]) for a, b in days if a is not None and b is not None]
    return min(steps, default=0)
