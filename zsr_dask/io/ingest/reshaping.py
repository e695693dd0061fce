"""From the rows of a table in any layout to each station's records."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from zsr_dask.data.compass import NO_DIRECTION, POINTS, is_direction, to_degrees
from zsr_dask.data.plausible import Extremes
from zsr_dask.data.units import is_unit
from zsr_dask.io.export import from_text
from zsr_dask.io.ingest.layouts import Columns, storable
from zsr_dask.io.ingest.numbers import GAPS, Cells, NumberReader, meanings
from zsr_dask.io.ingest.options import Options, lookup, matches
from zsr_dask.io.ingest.sheet import (
    Block,
    Sheet,
    distinct,
    fold,
    labels,
    split_units,
)
from zsr_dask.io.ingest.summary import Tally
from zsr_dask.io.ingest.times import Times
from zsr_dask.io.ingest.zones import FLAGGED, Records


@dataclass
class Findings:
    """What must be compared across files. Where an entry is a place, it is the first one seen."""

    text: dict[str, str] = field(default_factory=dict)  # columns with text and no number
    numeric: set[str] = field(default_factory=set)
    any_valid: bool | None = None  # whether a flag has matched valid=, if the file has flags
    compass: set[str] = field(default_factory=set)
    offered: set[str] = field(default_factory=set)  # the names that variables= could pick
    # By variable and units, which are empty where a table gives none.
    units: dict[tuple[str, str], str] = field(default_factory=dict)
    attrs: dict[str, dict[str, Any]] = field(default_factory=dict)
    aliases: dict[str, set[str]] = field(default_factory=dict)  # a variable's names in the file
    extremes: dict[str, Extremes] = field(default_factory=dict)
    daily: dict[tuple[str, bool], str] = field(default_factory=dict)  # by variable and answer
    # By variable, a stamp of a series that is too short to show whether it is daily, and its place.
    undecided: dict[str, tuple[int, str]] = field(default_factory=dict)
    # The seconds past the hour at which a variable's stamps fall. None if a series has several.
    minutes: dict[str, set[int | None]] = field(default_factory=dict)
    zones: dict[str, str] = field(default_factory=dict)  # of the stamps; empty if not known
    local_zones: set[str] = field(default_factory=set)  # those that titles name for their places


class Reshaper:
    """Turns the data rows of one table into records."""

    def __init__(
        self, sheet: Sheet, columns: Columns, options: Options, found: Findings, tally: Tally
    ) -> None:
        self._sheet, self._columns, self._options = sheet, columns, options
        self._found, self._tally = found, tally
        self._numbers = NumberReader(sheet, options, tally)
        self._valid = {_flag(text) for text in options.valid}
        self._has_units: dict[str, bool] = {}
        for column, name in columns.values.items():
            total = sheet.attrs.get(column, {}).get("GRIB_stepType") == "accum"
            if total and not sheet.stamps_are_starts and "hour_ending" not in options.given:
                raise ValueError(
                    f"{sheet.source}: {name!r} is a total, and the file does not say over what. If "
                    "it is for the hour before its stamp, as in ERA5, ingest it on its own, with "
                    "variables= and hour_ending=True. For a grid, use sample_grid."
                )
        if columns.variable is None:
            found.offered.update(sheet.names, columns.values.values())
            found.offered.update(filter(None, (lookup(options.names, n) for n in sheet.names)))
            found.offered.update(options.variables if columns.hours else ())

    def stations(self, block: Block) -> tuple[np.ndarray, list[str]]:
        """A code for each row's station, and the name for each code."""
        if not self._columns.target:
            return np.zeros(len(block.lines), np.int64), [*self._columns.station_of.values()][:1]
        codes, names = labels([block.columns[column] for column in self._columns.target])
        return codes, [self._columns.renamed.get(n) or self._options.station_name(n) for n in names]

    def finish(self) -> None:
        """Note the variables for which the whole table gave no units."""
        for name, has_units in self._has_units.items():
            if not has_units:
                units = self._options.usual_units.get(name, "")
                self._found.units.setdefault((name, units), self._sheet.source)

    def records(self, block: Block, times: Times) -> Iterator[Records]:
        columns = self._columns
        kinds, variables, written = self._variables(block)
        wanted = np.array([name is not None for name in variables])[kinds]
        self._tally.rows_dropped["variable not asked for"] += int((~wanted).sum())
        skipped = wanted & self._skipped(block)
        self._tally.rows_dropped["skipped"] += int(skipped.sum())
        wanted &= ~skipped
        values = self._values(block, wanted, kinds, variables, written)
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
            parts = times.seconds[rows], times.zones[rows], block.lines[rows], table[:, rows]
            yield from self._spread(Records(station or None, names, *parts), list(values))

    def _skipped(self, block: Block) -> np.ndarray:
        """The rows that have every cell that one of the rules in skip= lists."""
        skipped = np.zeros(len(block.lines), bool)
        for rule in self._options.skip:
            fits = np.ones(len(block.lines), bool)
            for name, cells in rule.items():
                codes, texts = distinct(block.columns[self._sheet.column(name)])
                listed = set(map(_flag, cells))
                fits &= np.array([_flag(text) in listed for text in texts])[codes]
            skipped |= fits
        return skipped

    def _spread(self, records: Records, columns: list[int]) -> Iterator[Records]:
        """Unfold the layouts in which a row holds several stations or several hours."""
        _, names, stamps, zones, lines, values = vars(records).values()
        if self._options.wide:
            for column, row in zip(columns, values, strict=True):
                station = from_text(self._columns.values[column])
                yield Records(station, names[:1], stamps, zones, lines, row[None])
        elif self._columns.hours:
            hours = np.array([self._columns.hours[column] for column in columns])
            stamps, values = (stamps[:, None] + hours).ravel(), values.T.reshape(1, -1)
            zones, lines = zones.repeat(len(hours)), lines.repeat(len(hours))
            yield Records(records.target, names[:1], stamps, zones, lines, values)
        elif len(set(owners := [self._columns.station_of[c] for c in columns])) > 1:
            for station in dict.fromkeys(owners):
                own = [at for at, owner in enumerate(owners) if owner == station]
                yield Records(
                    station, tuple(names[at] for at in own), stamps, zones, lines, values[own]
                )
        else:
            yield replace(records, target=owners[0] or records.target)

    def _variables(self, block: Block) -> tuple[np.ndarray, list[str | None], list[str]]:
        """A code for each row's variable, with its stored name and its name in the file.

        The stored name is None if it is not asked for, and "" if the columns name the variables.
        """
        options = self._options
        if self._columns.variable is None:
            only = options.wide or ("".join(options.variables.values()) if options.hours else "")
            return np.zeros(len(block.lines), np.int64), [storable(only)], [only]
        codes, names = labels([block.columns[self._columns.variable]])
        chosen: list[str | None] = []
        for name in names:
            new = options.stored_name(name) if name else ""
            chosen.append(new and storable(new))
            self._found.offered.update([name, lookup(options.names, name) or name])
            if new and (units := split_units(name)[1]):
                self._found.units.setdefault((storable(new), units), self._sheet.source)
                self._has_units[storable(new)] = True
        return codes, chosen, names

    def _values(
        self,
        block: Block,
        wanted: np.ndarray,
        kinds: np.ndarray,
        variables: list[str | None],
        written: list[str],
    ) -> dict[int, np.ndarray]:
        """The readings in each column, with NaN for gaps and for what is flagged as invalid."""
        read = self._numbers.read(block, list(self._columns.values))
        flags = {flag: self._flags(block, flag) for flag in set(self._columns.flag_of.values())}
        thin = self._too_thin(block)
        rows_of = {k: wanted & (kinds == k) for k, one in enumerate(variables) if one is not None}
        values = {}
        for column, name in self._columns.values.items():
            cells, header = read[column], self._sheet.names[column]
            kept, good = True, np.ones(len(wanted), bool)
            if (flag := self._columns.flag_of.get(column)) is not None:
                good, invalid = flags[flag]
                self._drop(cells, wanted & ~good, "flagged invalid")
                cells.values[invalid] = FLAGGED
            if thin is not None:
                self._drop(cells, wanted & thin, "too little coverage")
                cells.values[thin] = FLAGGED
            for kind, rows in rows_of.items():
                variable, rows = variables[kind] or name, rows & good
                aliases = self._found.aliases.setdefault(variable, {variable})
                own = {variable, header, split_units(header)[0], written[kind]} - {""}
                aliases |= own
                numeric = bool(cells.text.any() and (rows & ~np.isnan(cells.values)).any())
                self._numbers.correct(block, column, cells, list(own), rows)
                if (cells.text & rows).any():
                    kept = self._settle_text(block, column, variable, cells, rows, numeric)
                if kept:
                    self._note_units(block, column, variable, cells.values, rows)
            if kept:
                values[column] = cells.values
                if not np.isnan(cells.values).all():
                    self._found.numeric.add(name)
        return values

    def _drop(self, cells: Cells, rows: np.ndarray, reason: str) -> None:
        self._tally.readings_dropped[reason] += int((rows & ~np.isnan(cells.values)).sum())
        cells.values[rows], cells.text[rows] = np.nan, False

    def _flags(self, block: Block, column: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows that are flagged as valid, and as invalid. An empty flag is neither."""
        codes, flags = distinct(block.columns[column])
        valid = np.array([_flag(_split_status(flag)[0]) in self._valid for flag in flags], bool)
        filled = np.array([fold(flag) not in GAPS for flag in flags], bool)
        self._found.any_valid = self._found.any_valid or bool(valid.any())
        return valid[codes], (filled & ~valid)[codes]

    def _too_thin(self, block: Block) -> np.ndarray | None:
        """The rows whose mean rests on too few readings, if a column says on how many."""
        for name in self._options.percent_columns:
            if (column := self._sheet.find(name)) is not None:
                percent = self._numbers.read(block, [column])[column].values
                return percent / 100 < self._options.min_coverage
        return None

    def _says_direction(self, name: str, column: int) -> bool:
        """What the user says of a variable, or failing that its name and attributes."""
        said = dict.fromkeys(self._options.wind[1:], True) | self._options.directions
        answers = [yes for key, yes in said.items() if matches(key, self._found.aliases[name])]
        return answers[-1] if answers else is_direction(name, self._sheet.attrs.get(column))

    def _settle_text(
        self,
        block: Block,
        column: int,
        name: str,
        cells: Cells,
        rows: np.ndarray,
        has_numbers: bool,
    ) -> bool:
        """Read compass points, pass over a column of mere text, and refuse any other text."""
        positions = np.flatnonzero(cells.text & rows)
        codes, texts = distinct(block.columns[column].take(positions))
        points = {text.upper() for text in texts} & set(POINTS)
        # A few N and S are as likely to be flags as winds.
        plainly = (
            not has_numbers
            and any(len(point) > 1 for point in points)
            and 2 * len(points) > len(texts)
        )
        direction = plainly or self._says_direction(name, column)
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
            f"missing=[{text[:60]!r}]. If it stands for a number, pass "
            f"replace={{{text[:60]!r}: 0}} or the like. Otherwise correct it, or pick other "
            "columns with variables=."
        )
        options = self._options
        asked = options.variables or options.value or options.hours or options.readings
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
        sheet, found = self._sheet, {}
        for units in (split_units(sheet.names[column])[1], sheet.units.get(column)):
            if units:
                found[units] = f"the header of {sheet.source}"
        present = rows & ~np.isnan(values)
        unit_column = self._columns.unit_of.get(column)
        source = self._columns.status_of.get(column) if unit_column is None else unit_column
        if source is not None:
            positions = np.flatnonzero(present)
            codes, texts = distinct(block.columns[source].take(positions))
            for code, text in enumerate(texts):
                units = _split_status(text)[1] if unit_column is None else text
                if fold(units) not in GAPS:
                    line = block.lines[positions[np.argmax(codes == code)]]
                    found.setdefault(units, sheet.at(line, source))
        if self._columns.units and not found and present.any():
            found[self._columns.units] = f"the title of {sheet.source}"
        for units, place in found.items():
            self._found.units.setdefault((name, units), place)
        if found or present.any():
            self._has_units[name] = self._has_units.get(name) or bool(found)
        if attrs := sheet.attrs.get(column):
            self._found.attrs.setdefault(name, attrs)


def _split_status(text: str) -> tuple[str, str]:
    """The flag and the units in a cell such as "V ugm-3 (FIDAS)"."""
    flag, _, units = text.partition(" ")
    return (flag, units) if len(flag) <= 2 and is_unit(units) else (text, "")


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
