"""A table of means over periods, as diffusion tubes give: a row for each site and period."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from zsr_dask._checks import unknown_name
from zsr_dask.data.plausible import find_codes
from zsr_dask.io.ingest.files import Request, expand, reading, tables
from zsr_dask.io.ingest.numbers import NumberReader
from zsr_dask.io.ingest.options import Options
from zsr_dask.io.ingest.sheet import Block, Sheet, labels, split_units, units_in
from zsr_dask.io.ingest.sites import TOTAL
from zsr_dask.io.ingest.summary import Tally
from zsr_dask.io.ingest.times import TimeReader
from zsr_dask.io.store.schema import to_utc

_KEYS, _ENDS = ("target", "station", "site"), ("start", "end")
MAX_ROWS = 1_000_000


def read_means(
    files: Any, outputs: Sequence[str], dayfirst: bool | None = None, encoding: str = "utf-8"
) -> pd.DataFrame:
    """The columns `target`, `start` and `end`, and those of the outputs and `uncertainty`.

    `files` are paths or DataFrames. Times come back in UTC, which is what they are taken to be
    unless they, their header or a column give a zone. `attrs["units"]` has the header's units.
    """
    options, tally = Options(dayfirst=dayfirst, encoding=encoding), Tally()
    advice = "A table of means has the columns target, start, end and the output."
    request = Request([[key, *_ENDS] for key in _KEYS], encoding, advice)
    parts: list[pd.DataFrame] = []
    units: dict[str, str] = {}
    for number, source in enumerate(expand(files)):
        with reading(source):
            for sheet in tables(source, request, tally):
                table = _Table(sheet, outputs, options, tally)
                for block in sheet.blocks():
                    parts.append(table.read(block).assign(_file=number))
                    if sum(map(len, parts)) > MAX_ROWS:
                        raise ValueError(
                            f"{sheet.source} has more than {MAX_ROWS:,} means. Ingest it as "
                            "readings, and give the store to update."
                        )
                units |= table.units
    if not any(map(len, parts)):
        raise ValueError("The table of means has no row with a value.")
    means = pd.concat(parts, ignore_index=True)
    # Replicate tubes all count, even if they agree. Only another file's copy of a row does not.
    copy = means.groupby(list(means), dropna=False).cumcount()
    means = means.drop(columns="_file")
    means = means[~means.assign(_copy=copy).duplicated()]
    means.attrs["units"] = units
    return means


class _Table:
    def __init__(self, sheet: Sheet, outputs: Sequence[str], options: Options, tally: Tally):
        found = {name: sheet.find(name) for name in (*outputs, "uncertainty")}
        self.columns = {name: at for name, at in found.items() if at is not None}
        if self.columns.keys().isdisjoint(outputs):
            raise ValueError(f"{sheet.source}: {unknown_name('column', outputs[0], sheet.names)}")
        self.key = sheet.column(next((key for key in _KEYS if sheet.find_all(key)), _KEYS[0]))
        self.sheet, self.numbers, self.top = sheet, NumberReader(sheet, options, tally), True
        self.ends = {name: TimeReader(sheet, replace(options, time=[name])) for name in _ENDS}

    @property
    def units(self) -> dict[str, str]:
        names, given = self.sheet.names, self.sheet.units
        each = {y: given.get(at, split_units(names[at])[1]) for y, at in self.columns.items()}
        return {y: units for y, units in each.items() if units}

    def read(self, block: Block) -> pd.DataFrame:
        sheet, (codes, names) = self.sheet, labels([block.columns[self.key]])
        ends = self._times(block)
        cells = self.numbers.read(block, list(self.columns.values()))
        measured = np.isfinite([own.values for own in cells.values()]).sum(axis=0) > 0
        dated = ~np.isnat(list(ends.values()))
        # A row with neither a date nor a number is a second header, a note or empty.
        if self.top and len(codes) and not (measured[0] or dated[:, 0].any()):
            sheet.units = units_in(block.row(0), self.columns.values()) | sheet.units
        self.top, targets = False, np.array(names, object)[codes]
        totals = np.array([bool(TOTAL.fullmatch(name)) for name in names], bool)[codes]
        measured &= ~totals | dated.any(axis=0)
        wrong = [(self.key, measured & dated.any(axis=0) & (targets == ""), "a site's name")]
        wrong += [(at, own.text & dated.any(axis=0), "a number") for at, own in cells.items()]
        for name, at in self.columns.items():
            coded = np.isin(cells[at].values, find_codes(cells[at].values))
            wrong.append((at, coded, "a reading, but a code for a gap"))
            if name == "uncertainty":
                wrong.append((at, cells[at].values < 0, "a standard error"))
        for reader, known in zip(self.ends.values(), dated, strict=True):
            wrong.append((reader.columns[0], measured & ~known, "a date"))
        for column, rows, wanted in wrong:
            for row in np.flatnonzero(rows).tolist():
                raise ValueError(
                    f"{sheet.at(block.lines[row], column)}: {block.row(row)[column]!r} is not "
                    f"{wanted}. Correct it, or delete the row."
                )
        values = {name: cells[at].values for name, at in self.columns.items()}
        return pd.DataFrame({"target": targets, **ends, **values})[measured]

    def _times(self, block: Block) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        undecided = None
        # Periods that all start on the 1st leave the order of day and month to their ends.
        for name in *_ENDS, _ENDS[0]:
            reader = self.ends[name]
            try:
                found[name] = found[name] if name in found else _in_utc(reader, block)
            except ValueError as error:
                undecided = undecided or error
            for other in self.ends.values():
                other.dayfirst = reader.dayfirst if other.dayfirst is None else other.dayfirst
        if undecided and len(found) < len(_ENDS):
            raise undecided
        return {name: found[name] for name in _ENDS}


def _in_utc(reader: TimeReader, block: Block) -> np.ndarray:
    reader.place(block, times := reader.read(block))
    for code, zone in enumerate(reader.zones):
        if zone not in ("", "UTC"):
            rows = times.valid & (times.zones == code)
            times.seconds[rows] = to_utc(times.seconds[rows], zone, skipped="shift_forward")
    return np.where(times.valid, times.seconds.astype("M8[s]"), np.datetime64("NaT", "s"))
