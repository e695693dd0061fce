"""Side information, from a site table or from columns repeated on every row of readings."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask.data.units import check_units
from zsr_dask.io.ingest.columns import storable
from zsr_dask.io.ingest.dates import parse_date
from zsr_dask.io.ingest.names import Spellings
from zsr_dask.io.ingest.numbers import GAPS, NumberReader, meanings, suspects
from zsr_dask.io.ingest.sheet import (
    Block,
    Sheet,
    distinct,
    fold,
    headless,
    labels,
    split_units,
    unbracketed,
)
from zsr_dask.io.ingest.sources import Request, expand, reading, tables
from zsr_dask.io.ingest.summary import Tally

MAX_SITES = 100_000
_KEYS = ["station", "target", "site"]
_FALLBACK_KEYS = ["station_id", "site_id", "code", "id", "name"]
_NOTE = re.compile(
    r"(#\D|©|\*|(sources?|notes?) ?:|end of "
    r"|(\w+ ){0,2}(updat|generat|download|export|creat)ed\b).*",
    re.IGNORECASE,
)
_TOTAL = re.compile(r"(total|sum|mean|average):?", re.IGNORECASE)


class Fact(NamedTuple):
    """One cell of side information."""

    target: str
    name: str
    text: str
    number: float  # NaN if it is text
    units: str | None
    place: str


def facts_in(
    sheet: Sheet, block: Block, targets: list[str], columns: list[int], numbers: NumberReader
) -> list[Fact]:
    """The filled cells of some columns. `targets` names the site of each row."""
    facts = []
    for column, cells in numbers.read(block, columns).items():
        codes, texts = distinct(block.columns[column])
        name, units = storable(sheet.names[column]), split_units(sheet.names[column])[1]
        units = sheet.units.get(column, units)
        for row, (target, code) in enumerate(zip(targets, codes, strict=True)):
            # "None" is a gap among numbers, and a category among words.
            word = cells.text[row] or (fold(texts[code]) == "none" and np.isnan(cells.values).all())
            if word or not np.isnan(cells.values[row]):
                place = sheet.at(block.lines[row], column)
                facts.append(Fact(target, name, texts[code], cells.values[row], units, place))
    return facts


def read_site_table(
    sites: Any,
    key: list[str],
    *,
    side: Iterable[str] = (),
    encoding: str = "utf-8",
    decimal: str | None = None,
    missing: Iterable[str] = (),
    tally: Tally,
) -> tuple[list[str], list[Fact]]:
    """The sites that a table lists, and what it says of them."""
    wanted = [key, *([name] for name in _KEYS + _FALLBACK_KEYS)]
    request = Request(wanted, encoding, "Name its column of sites with site_column=.")
    listed: list[str] = []
    facts: list[Fact] = []
    for source in expand(sites):
        with reading(source):
            for sheet in tables(source, request, tally):
                found = ([sheet.find(name) for name in names] for names in wanted)
                keys = next((ats for ats in found if None not in ats), None) or [
                    sheet.column(name) for name in key
                ]
                picked = {sheet.find(name) for name in side}
                columns = [at for at, name in enumerate(sheet.names) if name and at not in keys]
                columns = [at for at in columns if at in picked or not picked]
                numbers = NumberReader(sheet, decimal, list(missing))
                for block in sheet.blocks():
                    if len(listed) + len(block.lines) > 20 * MAX_SITES:
                        raise ValueError(f"{sheet.source} is too long for a site table.")
                    block, names = _site_rows(sheet, block, [at for at in keys if at is not None])
                    listed += names
                    if len(listed) > MAX_SITES:
                        raise ValueError(f"{sheet.source} lists more than {MAX_SITES:,} sites.")
                    facts += facts_in(sheet, block, names, columns, numbers) if names else []
    return listed, facts


def _site_rows(sheet: Sheet, block: Block, keys: list[int]) -> tuple[Block, list[str]]:
    """The rows that describe a site, and their names."""
    codes, names = labels([block.columns[column] for column in keys])
    keep, header, blank = np.zeros(len(codes), bool), list(map(fold, sheet.names)), False
    for position, row in enumerate(zip(*map(_texts, block.columns), strict=True)):
        filled = {column: cell for column, cell in enumerate(row) if fold(cell) not in GAPS}
        name, line = names[codes[position]], block.lines[position]
        apart, blank = blank or line in block.short, not any(row)
        first = next(iter(filled.values()), name)
        sentence = apart and len(filled) == 1 and " " in first
        # Beside a site's name, a word such as "average" is a category.
        total = _TOTAL.fullmatch(first) and name in ("", first)
        if blank or sentence or total or _NOTE.fullmatch(first) or list(map(fold, row)) == header:
            continue
        nameless = fold(name) in {*GAPS, "unit", "units"}
        if nameless and not keep.any() and not any(map(meanings, filled.values())):
            sheet.units |= {column: unbracketed(cell) for column, cell in filled.items()}
        elif surplus := [column for column in filled if not any(header[column:])]:
            raise headless(sheet.at(line), row[surplus[0]])
        elif name:
            keep[position] = True
        elif len(filled) > 1:
            raise ValueError(f"{sheet.at(line, keys[0])} is empty. Name the site.")
    return block.where(keep), [names[code] for code in codes[keep]]


def _texts(column: Any) -> list[str]:
    codes, texts = distinct(column)
    return [texts[code] for code in codes]


def side_information(
    facts: list[Fact],
    targets: list[str],
    stored: xr.Dataset | None,
    tally: Tally,
    dayfirst: bool | None = None,
) -> xr.Dataset:
    """The facts as (target,) variables. Names and categories are spelt as the store has them."""
    stored = xr.Dataset() if stored is None else stored
    names = Spellings(map(str, stored.data_vars))
    columns: dict[str, list[Fact]] = {}
    for fact in facts:
        columns.setdefault(names.of(fact.name), []).append(fact)
    side = xr.Dataset(coords={"target": np.array(targets, object)})
    for name, cells in columns.items():
        old = stored[name].values if name in stored else np.array([])
        numeric = old.dtype != object and _is_numeric(cells, tally)
        cells = cells if numeric else _with_iso_dates(cells, dayfirst)
        categories = Spellings(old[pd.notna(old)] if old.dtype == object else ())
        tallies = Counter(fact.text for fact in cells)
        # Of several spellings the commonest is kept, and of equals the one with fewest capitals.
        for text in sorted(tallies, key=lambda text: (-tallies[text], sum(map(str.isupper, text)))):
            categories.of(text)
        known: dict[str, tuple[Any, Fact]] = {}
        units = next((fact.units for fact in cells if fact.units), None)
        for fact in cells:
            check_units(name, units, fact.units, "another file")
            value = fact.number if numeric else categories.of(fact.text)
            if (first := known.setdefault(fact.target, (value, fact)))[0] != value:
                raise ValueError(
                    f"{fact.target!r} has two values of {name!r}: {first[1].text!r} "
                    f"({first[1].place}) and {fact.text!r} ({fact.place}). Keep one."
                )
        values = [known[target][0] if target in known else np.nan for target in targets]
        attrs = {"units": units} if units else {}
        side[name] = ("target", np.array(values, float if numeric else object), attrs)
    return side


def _is_numeric(cells: list[Fact], tally: Tally) -> bool:
    words = [fact for fact in cells if np.isnan(fact.number)]
    if not words:
        for value in suspects(np.array([fact.number for fact in cells])):
            fact = next(fact for fact in cells if fact.number == value)
            message = f"{fact.place}: {fact.text} may mark a gap. If so, pass missing=[{value:g}]."
            tally.warn(f"side {fact.name}", message)
        return True
    message = f"{words[0].place}: {words[0].text!r} is not a number"
    if 2 * len(words) <= len(cells):
        raise ValueError(
            f"{message}, as most of its column is. Correct it, declare it a gap with missing=, "
            "or pick the columns to keep with side=."
        )
    if len(words) < len(cells) or all(
        re.fullmatch(r"[-+(]?[\d.,]+ ?\D{1,5}", w.text) for w in words
    ):
        tally.warn(f"side {words[0].name}", f"{message}, so its column was stored as categories.")
    return False


def _with_iso_dates(cells: list[Fact], dayfirst: bool | None) -> list[Fact]:
    """Spell a column of dates one way, if it is clear what they mean."""
    if any(meanings(fact.text) for fact in cells):
        return cells
    orders = list(zip(*(parse_date(fact.text) for fact in cells), strict=True))
    possible = [days for days in dict.fromkeys(orders) if None not in days]
    if not possible or (len(possible) > 1 and dayfirst is None):
        return cells
    days = np.array(possible[-1 if dayfirst is False else 0], "M8[s]").astype("M8[D]")
    return [fact._replace(text=str(day)) for fact, day in zip(cells, days, strict=True)]
