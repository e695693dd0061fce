"""Side information, from a site table or from columns repeated on every row of readings."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask.data.plausible import NOT_CODES, Extremes
from zsr_dask.data.units import check_units, is_unit
from zsr_dask.io.ingest.files import Request, expand, reading, tables
from zsr_dask.io.ingest.layouts import storable
from zsr_dask.io.ingest.numbers import GAPS, NumberReader, doubtful_code, meanings, settle_codes
from zsr_dask.io.ingest.options import Options, lookup, matches
from zsr_dask.io.ingest.sheet import (
    Block,
    Sheet,
    Spellings,
    distinct,
    fold,
    headless,
    labels,
    split_units,
    units_in,
)
from zsr_dask.io.ingest.summary import Tally
from zsr_dask.io.ingest.times import parse_date

MAX_SITES = 100_000
KEYS = ["station", "target", "site"]
FALLBACK_KEYS = ["station_id", "site_id", "code", "id", "name"]
_NOTE = re.compile(
    r"(#\D|©|\*|(sources?|notes?) ?:|end of "
    r"|(\w+ ){0,2}(updat|generat|download|export|creat)ed\b).*",
    re.IGNORECASE,
)
_KEY_LABEL = re.compile(
    r"((units?|station|site|name|code|id|estaci[oó]n|esta[cç][aã]o|stazione|messstelle|stacj[ai]"
    r"|nom(bre|e)?|naam|nazwa|c[oó]digo|codice|kod|站点|測站|測定局|名[称稱]?|编码)"
    r"([ _]|d[aeu] |la )*)+"
)
_SPELT_NUMBER = re.compile(r"[-+~<>(]?\d|[NSEW] ?\d|unknown|tb[acd]|not ", re.IGNORECASE)
_MARKED_NUMBER = re.compile(r"([-+(]?\d[\d.,]*) ?(\D{1,5})")
TOTAL = re.compile(r"((annual|grand|overall) )?(total|sum|mean|average):?", re.IGNORECASE)


class Fact(NamedTuple):
    """One cell of side information."""

    target: str
    name: str
    text: str
    number: float  # NaN if it is text
    units: str | None
    place: str


def facts_in(
    sheet: Sheet, block: Block, targets: list[str], columns: dict[int, str], numbers: NumberReader
) -> list[Fact]:
    """The filled cells of the named `columns`. `targets` names the site of each row."""
    facts = []
    for column, cells in numbers.read(block, list(columns)).items():
        names = [columns[column], sheet.names[column], storable(columns[column])]
        numbers.correct(block, column, cells, names, np.ones(len(targets), bool))
        codes, texts = distinct(block.columns[column])
        name, units = storable(columns[column]), split_units(sheet.names[column])[1]
        units = sheet.units.get(column, units)
        for row, (target, code) in enumerate(zip(targets, codes, strict=True)):
            # "None" is a gap among numbers, and a category among words.
            word = cells.text[row] or (fold(texts[code]) == "none" and np.isnan(cells.values).all())
            if word or not np.isnan(cells.values[row]):
                place = sheet.at(block.lines[row], column)
                facts.append(Fact(target, name, texts[code], cells.values[row], units, place))
    return facts


def facts_in_title(sheet: Sheet, options: Options, station_of: dict[int, str]) -> list[Fact]:
    """Side information in title rows such as "Latitude,,51.5,,52.1", above each station."""
    facts = []
    stations = set(station_of.values()) - {""}
    wanted = {name: name for name in options.side} | options.positions
    for number, row in enumerate(sheet.title if stations else ()):
        if row and (name := lookup(wanted, row[0].rstrip(": "))):
            for column, cell in list(enumerate(row))[1:]:
                station = min(stations) if len(stations) == 1 else station_of.get(column)
                if station and fold(cell) not in GAPS:
                    found = meanings(cell)
                    value = found.get("," if "," in cell else ".", found.get("", np.nan))
                    facts.append(Fact(station, name, cell, value, None, sheet.at(number + 1)))
    return facts


def read_site_table(
    sites: Any, key: list[str], options: Options, tally: Tally, places: Sequence[list[str]] = ()
) -> tuple[list[str], list[Fact]]:
    """The sites that a table lists, and what it says of them. `key` is its column of names.

    A table with no names has its rows numbered, if it has one of the pairs of columns in `places`.
    """
    naming = [key, *([name] for name in KEYS + FALLBACK_KEYS)]
    wanted = [*naming, *places]
    # A source's encoding is that of the agency's files, and a site table is the user's own.
    encoding = options.encoding if "encoding" in options.given else "utf-8"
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
                nameless = not any(None not in map(sheet.find, names) for names in naming)
                if nameless:
                    tally.warn(
                        "nameless",
                        f"The sites of {sheet.source} are numbered from 0. If a column names "
                        "them, give it with site_column=.",
                    )
                picked = {sheet.find(name) for name in options.side}
                columns = {
                    at: name
                    for at, name in enumerate(sheet.names)
                    if name and (nameless or at not in keys)
                }
                columns = {at: name for at, name in columns.items() if at in picked or not picked}
                numbers, top = NumberReader(sheet, options, tally), True
                for block in sheet.blocks():
                    if len(listed) + len(block.lines) > 20 * MAX_SITES:
                        raise ValueError(f"{sheet.source} is too long for a site table.")
                    block, names = _site_rows(
                        sheet, block, [at for at in keys if at is not None], top
                    )
                    top = top and not names
                    if nameless:
                        names = [str(len(listed) + row) for row in range(len(names))]
                    listed += names
                    if len(listed) > MAX_SITES:
                        raise ValueError(f"{sheet.source} lists more than {MAX_SITES:,} sites.")
                    facts += facts_in(sheet, block, names, columns, numbers) if names else []
    return listed, facts


def _site_rows(sheet: Sheet, block: Block, keys: list[int], top: bool) -> tuple[Block, list[str]]:
    """The rows that describe a site, and their names. `top`: no site has come yet."""
    codes, names = labels([block.columns[column] for column in keys])
    keep, header, blank = np.zeros(len(codes), bool), list(map(fold, sheet.names)), False
    rows = list(zip(*map(_texts, block.columns), strict=True))
    for position, row in enumerate(rows):
        filled = {column: cell for column, cell in enumerate(row) if fold(cell) not in GAPS}
        name, line = names[codes[position]], block.lines[position]
        apart, blank = blank or line in block.short, not any(row)
        first = next(iter(filled.values()), name)
        sentence = apart and len(filled) == 1 and " " in first
        # Beside a site's name, a word such as "average" is a category.
        total = TOTAL.fullmatch(first) and name in ("", first)
        # A site's name may begin as a note does, but a note has no row of values beside it.
        numbers = sum(bool(meanings(cell)) for cell in filled.values())
        full = not apart and len(filled) >= max(sum(map(bool, header)), 3)
        note = _NOTE.fullmatch(first) and (first.startswith("#") or (numbers < 2 and not full))
        if blank or sentence or total or note or list(map(fold, row)) == header:
            continue
        if top and _is_second_header(row, rows[position + 1 : position + 200], keys):
            others = [at for at, name in enumerate(sheet.names) if name and at not in keys]
            sheet.units = units_in(row, others) | sheet.units
        elif surplus := [column for column in filled if not any(header[column:])]:
            raise headless(sheet.at(line), row[surplus[0]])
        elif name:
            keep[position], top = True, False
        elif len(filled) > 1:
            raise ValueError(f"{sheet.at(line, keys[0])} is empty. Name the site.")
    return block.where(keep), [names[code] for code in codes[keep]]


def _is_second_header(row: Sequence[str], below: Sequence[Sequence[str]], keys: list[int]) -> bool:
    """Whether a row under the header holds units, widths or other names, and so is no site."""
    name = fold(" ".join(row[at] for at in keys))
    cells = {at: cell for at, cell in enumerate(row) if at not in keys and fold(cell) not in GAPS}
    columns = {at: [r[at] for r in below if fold(r[at]) not in GAPS] for at in range(len(row))}
    if all(re.fullmatch(r"\d+[sdn]|", cell) for cell in row):
        return True
    if any(map(meanings, cells.values())):
        # Widths are small whole numbers, over names that are not, and over decimals.
        fractions = any(columns[at] and not any(map(str.isdigit, columns[at])) for at in cells)
        alike = any(re.fullmatch(r"\d{1,3}", other) for other in columns[keys[0]])
        return all(re.fullmatch(r"\d?\d?", cell) for cell in row) and fractions and not alike
    if name in GAPS or _KEY_LABEL.fullmatch(name):
        return True
    # A header has words where the sites have numbers, and shares no category with them.
    words = [
        cell
        for at, cell in cells.items()
        if 2 * sum(bool(meanings(other)) for other in columns[at]) > len(columns[at])
    ]
    category = any(fold(cell) in map(fold, columns[at]) for at, cell in cells.items())
    different = len(set(words)) == len(words) or all(map(is_unit, words))
    return bool(words) and different and not category and not any(map(_SPELT_NUMBER.match, words))


def _texts(column: Any) -> list[str]:
    codes, texts = distinct(column)
    return [texts[code] for code in codes]


def side_information(
    facts: list[Fact],
    targets: list[str],
    stored: xr.Dataset | None,
    options: Options,
    tally: Tally,
    arguments: Collection[str] = ("side",),
) -> xr.Dataset:
    """The facts as (target,) variables. Names and categories are spelt as the store has them.

    `arguments` are those of "side" and "missing" that the user's call takes, for errors to advise.
    """
    stored = xr.Dataset() if stored is None else stored
    names = Spellings(map(str, stored.data_vars))
    columns: dict[str, list[Fact]] = {}
    for fact in facts:
        columns.setdefault(names.of(fact.name), []).append(fact)
    side = xr.Dataset(coords={"target": np.array(targets, object)})
    for name, cells in columns.items():
        old = stored[name].values if name in stored else np.array([])
        numeric = old.dtype != object and _is_numeric(cells, tally, arguments)
        cells, real = _without_codes(cells, stored.get(name), options, tally, arguments)
        cells = cells if numeric else _with_iso_dates(cells, options.dayfirst)
        earlier = list(old[pd.notna(old)]) if old.dtype == object else []
        categories = Spellings(earlier)
        cells = cells if numeric else _without_stray_stops(cells, earlier)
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
                    f"({first[1].place}) and {fact.text!r} ({fact.place}). Keep one"
                    + (", or leave the column out with side=." if "side" in arguments else ".")
                )
        values = [known[target][0] if target in known else np.nan for target in targets]
        attrs = ({"units": units} if units else {}) | ({NOT_CODES: real} if real else {})
        side[name] = ("target", np.array(values, float if numeric else object), attrs)
    return side


def _without_codes(
    cells: list[Fact],
    stored: xr.DataArray | None,
    options: Options,
    tally: Tally,
    arguments: Collection[str],
) -> tuple[list[Fact], list[float]]:
    """A column's facts less those that are codes for a gap, and the codes that are real values."""
    name, numbers = cells[0].name, np.array([fact.number for fact in cells])
    if re.search(r"(?<![a-z])(lon|long|lng|longitude?)(?![a-z])|^x$", fold(name)):
        numbers = numbers[np.abs(numbers) > 360]  # Texas is at -99.
    extremes, known = Extremes.of(numbers), [-200]  # The Sea of Galilee lies so low.
    if stored is not None and stored.dtype.kind in "fiu":
        extremes += Extremes.of(stored.values)
        known += stored.attrs.get(NOT_CODES, [])
    ranges = [span for key, span in options.valid_range.items() if matches(key, [name])]
    gaps, doubtful, real = settle_codes(extremes, ranges, known)
    for fact in cells:
        if fact.number in doubtful and "missing" in arguments:
            raise doubtful_code(fact.place, name, fact.number)
        if fact.number in doubtful:
            raise ValueError(
                f"{fact.place}: {name!r} is {fact.number:.8g}, far above its other values. If that "
                "marks a gap, empty the cell. If it is real, give the column in other units."
            )
        if fact.number in gaps and fact.number in numbers:
            tally.readings_dropped[f"coded {fact.number:.8g}"] += 1
    return [fact for fact in cells if fact.number not in gaps or fact.number not in numbers], real


def _is_numeric(cells: list[Fact], tally: Tally, arguments: Collection[str]) -> bool:
    words = [fact for fact in cells if np.isnan(fact.number)]
    if not words:
        return True
    message = f"{words[0].place}: {words[0].text!r} is not a number"
    pick = ", or pick the columns to keep with side=" if "side" in arguments else ""
    if 2 * len(words) <= len(cells):
        gap = "declare it a gap with missing=" if "missing" in arguments else "empty the cell"
        raise ValueError(f"{message}, as most of its column is. Correct it or {gap}{pick}.")
    marked = [match for word in words if (match := _MARKED_NUMBER.fullmatch(word.text))]
    # 3.7 W, (3.7) and 637 m are measurements. 1A and 2B are classes of road.
    if len(marked) == len(words) and any(
        not match[1].isdigit() or match[2] == "-" or (is_unit(match[2]) and match[2].islower())
        for match in marked
    ):
        raise ValueError(
            f"{message}. Write plain numbers, with any minus sign in front and the units in the "
            f"header{pick}."
        )
    if len(words) < len(cells) or len(marked) == len(words):
        tally.warn(f"side {words[0].name}", f"{message}, so its column was stored as categories.")
    return False


def _without_stray_stops(cells: list[Fact], stored: list[str]) -> list[Fact]:
    """Take "urban." for "urban", where both occur."""
    known = {fold(text) for text in [*stored, *(fact.text for fact in cells)]}
    return [
        fact._replace(text=fact.text[:-1])
        if fact.text.endswith(".") and fold(fact.text[:-1]) in known
        else fact
        for fact in cells
    ]


def _with_iso_dates(cells: list[Fact], dayfirst: bool | None) -> list[Fact]:
    """Spell a column of dates one way, if it is clear what they mean."""
    if not cells or any(meanings(fact.text) for fact in cells):
        return cells
    orders = list(zip(*(parse_date(fact.text) for fact in cells), strict=True))
    possible = [days for days in dict.fromkeys(orders) if None not in days]
    if not possible or (len(possible) > 1 and dayfirst is None):
        return cells
    days = np.array(possible[-1 if dayfirst is False else 0], "M8[s]").astype("M8[D]")
    return [fact._replace(text=str(day)) for fact, day in zip(cells, days, strict=True)]
