"""From a table in any layout to each station's records."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zsr_dask.data.compass import NO_DIRECTION, POINTS, to_degrees
from zsr_dask.io.export import from_text
from zsr_dask.io.ingest.columns import Columns, storable
from zsr_dask.io.ingest.numbers import GAPS, Cells, NumberReader, meanings
from zsr_dask.io.ingest.options import Options
from zsr_dask.io.ingest.sheet import Block, Sheet, distinct, fold, labels, split_units
from zsr_dask.io.ingest.summary import Tally
from zsr_dask.io.ingest.times import Times
from zsr_dask.io.ingest.zones import Records

_DIRECTION = re.compile(
    r"(.*[ _.])?(wd|wdir|wdr|drct|(wind|wnd).{0,6}(dir|direction|deg|degrees?|bearing))([ _.\d].*)?"
    r"|(ddd?|dir|direction)([ _.]?\d.*)?"
)


def is_direction(name: str, options: Options) -> bool:
    return fold(name) in map(fold, options.wind[1:]) or bool(_DIRECTION.fullmatch(fold(name)))


@dataclass
class Findings:
    """What must be compared across files. Each entry says where it was first seen."""

    text: dict[str, str] = field(default_factory=dict)  # columns with text and no number
    numeric: set[str] = field(default_factory=set)
    any_valid: bool = False  # whether a flag has matched valid=
    compass: set[str] = field(default_factory=set)
    offered: set[str] = field(default_factory=set)  # the names that variables= could pick
    units: dict[tuple[str, str], str] = field(default_factory=dict)  # by variable and units


class Reshaper:
    """Turns the data rows of one table into records."""

    def __init__(
        self, sheet: Sheet, columns: Columns, options: Options, found: Findings, tally: Tally
    ) -> None:
        self._sheet, self._columns, self._options = sheet, columns, options
        self._found, self._tally = found, tally
        self._numbers = NumberReader(sheet, options.decimal, options.missing)
        self._renaming = {fold(old): new for old, new in options.variables.items()}
        self._valid = {_flag(text) for text in options.valid}
        self._station = _station_of(sheet, options)
        if columns.variable is None:
            found.offered.update(sheet.names, options.variables if columns.hours else ())

    def stations(self, block: Block) -> tuple[np.ndarray, list[str]]:
        if self._columns.target:
            return labels([block.columns[column] for column in self._columns.target])
        return np.zeros(len(block.lines), np.int64), [self._station]

    def records(self, block: Block, times: Times) -> Iterator[Records]:
        columns = self._columns
        kinds, variables = self._variables(block)
        wanted = np.array([name is not None for name in variables])[kinds]
        self._tally.rows_dropped["variable not asked for"] += int((~wanted).sum())
        values = self._values(block, wanted, kinds, variables)
        filled = wanted & ~np.all([np.isnan(column) for column in values.values()], axis=0)
        self._tally.rows_dropped["no valid reading"] += int((wanted & ~filled).sum())
        if not values:
            return
        codes, stations = self.stations(block)
        naming: list[Any] = [(stations, codes, column) for column in columns.target[:1]]
        for texts, found, column in [*naming, (variables, kinds, columns.variable)]:
            if column is not None and "" in texts:
                blank = found == texts.index("")
                if (blank & filled).any():
                    place = self._sheet.at(block.lines[blank & filled][0], column)
                    raise ValueError(f"{place} is empty, but the row has readings. Fill it in.")
                wanted &= ~blank
        table = np.stack(list(values.values()))
        for group, rows in _groups(codes * len(variables) + kinds, wanted):
            station, variable = stations[group // len(variables)], variables[group % len(variables)]
            names = tuple(variable or columns.values[column] for column in values)
            parts = times.seconds[rows], times.utc[rows], block.lines[rows], table[:, rows]
            yield from self._spread(Records(station or None, names, *parts), list(values))

    def _spread(self, records: Records, columns: list[int]) -> Iterator[Records]:
        """Unfold the layouts in which a row holds several stations or several hours."""
        _, names, stamps, utc, lines, values = vars(records).values()
        if self._options.wide:
            for column, row in zip(columns, values, strict=True):
                station = from_text(self._columns.values[column])
                yield Records(station, names[:1], stamps, utc, lines, row[None])
        elif self._columns.hours:
            hours = np.array([self._columns.hours[column] for column in columns])
            stamps, values = (stamps[:, None] + hours).ravel(), values.T.reshape(1, -1)
            utc, lines = utc.repeat(len(hours)), lines.repeat(len(hours))
            yield Records(records.target, names[:1], stamps, utc, lines, values)
        else:
            yield records

    def _variables(self, block: Block) -> tuple[np.ndarray, list[str | None]]:
        """Each row's variable: None if it is not asked for, and "" if the columns name them."""
        if self._columns.variable is None:
            only = self._options.wide or (
                "".join(self._renaming.values()) if self._columns.hours else ""
            )
            return np.zeros(len(block.lines), np.int64), [storable(only)]
        codes, names = labels([block.columns[self._columns.variable]])
        self._found.offered.update(names)
        chosen: list[str | None] = []
        for name in names:
            bare, units = split_units(name)
            new = self._renaming.get(fold(name)) or self._renaming.get(fold(bare))
            chosen.append(storable(new or name) if new or not (self._renaming and name) else None)
            if units and chosen[-1]:
                self._found.units.setdefault((chosen[-1], units), self._sheet.source)
        return codes, chosen

    def _values(
        self, block: Block, wanted: np.ndarray, kinds: np.ndarray, variables: list[str | None]
    ) -> dict[int, np.ndarray]:
        """The readings in each column, with NaN for gaps and for what is flagged as invalid."""
        read = self._numbers.read(block, list(self._columns.values))
        valid = {flag: self._is_valid(block, flag) for flag in set(self._columns.flag_of.values())}
        values = {}
        for column, name in self._columns.values.items():
            cells = read[column]
            if (flag := self._columns.flag_of.get(column)) is not None:
                flagged = wanted & ~valid[flag] & ~np.isnan(cells.values)
                self._tally.readings_dropped["flagged invalid"] += int(flagged.sum())
                cells.values[~valid[flag]], cells.text[~valid[flag]] = np.nan, False
            kept = True
            for kind, variable in enumerate(variables):
                if variable is not None:
                    rows = kinds == kind
                    if (cells.text & rows).any():
                        kept = self._settle_text(block, column, variable or name, cells, rows)
                    if kept:
                        self._note_units(block, column, variable or name, cells.values, rows)
            if kept:
                values[column] = cells.values
                if not np.isnan(cells.values).all():
                    self._found.numeric.add(name)
        return values

    def _is_valid(self, block: Block, column: int) -> np.ndarray:
        codes, flags = distinct(block.columns[column])
        valid = np.array([_flag(flag) in self._valid for flag in flags], bool)
        self._found.any_valid |= bool(valid.any())
        return valid[codes]

    def _settle_text(
        self, block: Block, column: int, name: str, cells: Cells, rows: np.ndarray
    ) -> bool:
        """Read compass points, pass over a column of mere text, and refuse any other text."""
        positions = np.flatnonzero(cells.text & rows)
        codes, texts = distinct(block.columns[column].take(positions))
        has_numbers = not np.isnan(cells.values[rows]).all()
        points = {text.upper() for text in texts} & set(POINTS)
        # A few N and S are as likely to be flags as winds.
        plainly = (
            not has_numbers
            and any(len(point) > 1 for point in points)
            and 2 * len(points) > len(texts)
        )
        direction = plainly or is_direction(name, self._options)
        strange = [not (direction and text.upper() in {*POINTS, *NO_DIRECTION}) for text in texts]
        if not any(strange):
            cells.values[positions] = to_degrees(np.array(texts, object))[codes]
            self._found.compass.add(name)
            return True
        first = int(np.array(strange)[codes].argmax())
        text = texts[codes[first]]
        message = (
            f"{self._sheet.at(block.lines[positions[first]], column)}: {text[:60]!r} is not a "
            f"{'wind direction' if direction else 'number'}. If it marks a gap, pass "
            f"missing=[{text[:60]!r}]. Otherwise correct it, or pick other columns with variables=."
        )
        asked = self._options.variables or self._options.value or self._options.hours
        if (
            has_numbers
            or (points and direction)
            or asked
            or re.match(r"[<>≤≥]\s*[\d.]|-?inf", text.lower())
        ):
            raise ValueError(message)
        if len(texts) > 1 and all(re.fullmatch(r"-?[\d.,]+ ?[^\d,.]{1,8}\d?", t) for t in texts):
            self._tally.warn(f"text {name}", f"{message} The column was not stored.")
        self._found.text.setdefault(self._columns.values[column], message)
        return False

    def _note_units(
        self, block: Block, column: int, name: str, values: np.ndarray, rows: np.ndarray
    ) -> None:
        sheet = self._sheet
        for units in (split_units(sheet.names[column])[1], sheet.units.get(column)):
            if units:
                self._found.units.setdefault((name, units), f"the header of {sheet.source}")
        if (source := self._columns.unit_of.get(column)) is not None:
            positions = np.flatnonzero(rows & ~np.isnan(values))
            codes, texts = distinct(block.columns[source].take(positions))
            for code, units in enumerate(texts):
                if fold(units) not in GAPS:
                    line = block.lines[positions[np.argmax(codes == code)]]
                    self._found.units.setdefault((name, units), sheet.at(line, source))


def _flag(text: str) -> object:
    """A flag in a form in which 1, 1.0 and 01 are the same, and so are V and v."""
    return next(iter(meanings(text).values()), fold(text))


def _groups(codes: np.ndarray, wanted: np.ndarray) -> Iterator[tuple[int, np.ndarray | slice]]:
    if wanted.all() and (codes == codes[0]).all():
        yield int(codes[0]), slice(None)
    elif wanted.any():
        order = np.flatnonzero(wanted)[np.argsort(codes[wanted], kind="stable")]
        for rows in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
            yield int(codes[rows[0]]), rows


def stations_in(text: str, pattern: str) -> list[str]:
    """The names that `target_pattern` finds in a text."""
    matches = re.finditer(pattern, text, re.MULTILINE | re.IGNORECASE)
    return [name for m in matches if (name := (m[1 if m.lastindex else 0] or "").strip())]


def _station_of(sheet: Sheet, options: Options) -> str:
    """The station that a whole table belongs to, if it is named outside the rows."""
    if not options.target_pattern:
        return (options.target_name or "").strip()
    for text in [*sheet.holders, sheet.title]:
        if names := stations_in(text, options.target_pattern):
            return names[0]
    raise ValueError(
        f"{sheet.source}: target_pattern={options.target_pattern!r} matches neither the file's "
        "name nor its title rows."
    )
