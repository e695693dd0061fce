"""A table from any kind of file: its title, its header, its rows in blocks, and names in them."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsr_dask._checks import unknown_name
from zsr_dask.data.units import is_unit, looks_like_units
from zsr_dask.io.export import from_text

HEAD_LINES = 200
MAX_COLUMNS = 20_000
BLOCK_CELLS = 2**20
# East Asian keyboards type ASCII at full width.
NARROW = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}

# Quotes that the CSV reader leaves, and ="007", which keeps a spreadsheet from dropping zeros.
_QUOTED = re.compile(r"""=?(["'])(.*)\1""")

UNITS_LABEL = re.compile(
    r"#? ?(units?|unités?|unità|unidad(e|es)?|einheit(en)?|eenheid|enhet|jednostka|单位|單位):?",
    re.IGNORECASE,
)
_BRACKETED = re.compile(r"(.+?)[ _]*([(\[{（【])((?:[^()\[\]{}（）【】]|\([^()]*\))*)[)\]}）】]")
# What also stands in the place of units: codes, indices, and the ways of writing a time.
_LIKE_UNITS = re.compile(
    r"pphm|wmo code|e?aqi|usaqi|iso ?8601|unixtime|(?:(?:yy|aa|jj|dd|tt|mm|hh|ss)\W?){2,}|",
    re.IGNORECASE,
)
# In round brackets these are as likely part of a name: "Temp (min)", "NO2 (1)", "NO2 (Site-2)".
_UNITS_OR_NOT = re.compile(r"min|[1vg]|ly|mi|deg(?!rees?\b).{3,}|[^/ ]*-\d.*", re.IGNORECASE)
# What stands before a station's name in a title, and what may follow it.
_LABEL = (
    r"(?:site|station|location|monitor|estaci[oó]n|messstelle|stacja)(?:[ _]?(?:name|id|code))?"
)
_NAME_LABEL = re.compile(
    rf"{_LABEL}s?\s*(?:[:=]\s*|$)|(?:site|station) name\s+|.*:$", re.IGNORECASE
)
_OTHER_LABEL = re.compile(r"(lat(itude)?|lon(gitude)?|altitude|elevation|(site )?type)(:.*)?", re.I)

Opener = Callable[[], AbstractContextManager[IO[bytes]]]

# Sets of column names. The header is a row that holds every name of one set.
Wanted = Sequence[Sequence[str]]


class NoHeaderError(ValueError):
    """A table lacks the columns asked for."""


@dataclass
class Block:
    columns: list[pa.Array]
    lines: np.ndarray
    short: frozenset[int] = frozenset()  # lines with fewer cells than the header

    def where(self, keep: np.ndarray) -> "Block":
        if keep.all():
            return self
        mask = pa.array(keep)
        return Block([column.filter(mask) for column in self.columns], self.lines[keep], self.short)

    def row(self, position: int) -> list[str]:
        return [clean(column[position].as_py()) for column in self.columns]


@dataclass
class Sheet:
    source: str
    names: list[str]
    blocks: Callable[[], Iterator[Block]]
    title: list[list[str]] = field(default_factory=list)  # the cells of the rows above the header
    separator: str = ""
    line_word: str = "line"
    # The names of what holds the table: a worksheet, a member of an archive, a file.
    holders: list[str] = field(default_factory=list)
    units: dict[int, str] = field(default_factory=dict)
    # What a NetCDF file says of its columns: which are side information, and their attributes.
    side: list[int] = field(default_factory=list)
    attrs: dict[int, dict[str, Any]] = field(default_factory=dict)
    stamps_are_starts: bool = False

    def __post_init__(self) -> None:
        if len(self.names) > MAX_COLUMNS:
            raise ValueError(f"{self.source} has more than {MAX_COLUMNS:,} columns. Split it.")
        self.names = _uncommented([clean(name) for name in self.names])
        self.title = [[clean(cell) for cell in row] for row in self.title]

    def at(self, line: int, *columns: int) -> str:
        """A place in the file, for a message."""
        names = " and ".join(repr(self.names[column] or column + 1) for column in columns)
        return f"{self.source}, {self.line_word} {line}" + (f", column {names}" if names else "")

    def find(self, name: str) -> int | None:
        """The column with this name: as spelt, else in any case, else by a shorter form."""
        found = self.find_all(name)
        if len(found) > 1:
            raise ValueError(f"{self.source} has several columns named {name!r}. Rename them.")
        return found[0] if found else None

    def find_all(self, name: str) -> list[int]:
        """Like `find`, where several columns may have the name."""
        if not name:  # pandas writes an index with no name.
            return [0] if self.names[:1] == [""] else []
        spelt, folded = clean(name), fold(name)
        return (
            [at for at, other in enumerate(self.names) if other == spelt]
            or [at for at, other in enumerate(self.names) if fold(other) == folded]
            or [at for at, other in enumerate(self.names) if folded in short_forms(other)]
        )

    def column(self, name: str) -> int:
        if (found := self.find(name)) is None:
            error = unknown_name("column", name, filter(None, self.names))
            raise ValueError(f"{self.source}: {error}")
        return found


def clean(cell: object) -> str:
    """A cell's text without stray spaces, quotes or invisible marks."""
    text = "" if cell is None else " ".join(str(cell).split())
    if not text.isascii():
        text = unicodedata.normalize("NFC", re.sub("[\ufeff\u200b]", "", text)).strip()
    if text.endswith(('"', "'")) and (quoted := _QUOTED.fullmatch(text)):
        return quoted[2].strip()
    return text


@lru_cache(maxsize=2**12, typed=True)
def fold(name: Hashable) -> str:
    """A name in the form in which names are compared: no stray spaces, and one letter case."""
    return clean(name).translate(NARROW).casefold()


@lru_cache(maxsize=2**12)
def split_units(name: str) -> tuple[str, str | None]:
    """A column's name in its first language, and the units in brackets after it.

    >>> split_units("NO2 [pphm]"), split_units("CO(GT)"), split_units("Rain//Pluie (inch)")
    (('NO2', 'pphm'), ('CO(GT)', None), ('Rain', 'inch'))
    """
    versions = [_in_brackets(text) for text in re.split(r"(?<=[^:/ ]) ?// ?(?=[^/])", name)]
    return versions[0][0], next((units for _, units in versions if units), None)


def _in_brackets(name: str) -> tuple[str, str | None]:
    if not (match := _BRACKETED.fullmatch(name)):
        return name, None
    text, is_plural = match[3].strip(), name.endswith(f"{match[1]}(s)")
    doubtful = is_plural or (match[2] in "(（" and _UNITS_OR_NOT.fullmatch(text))
    if looks_like_units(text) or _LIKE_UNITS.fullmatch(text) or (is_unit(text) and not doubtful):
        return match[1], text or None
    return name, None


def languages(name: str) -> list[str]:
    """A name in each language that it is given in, as in "City//Ville" and "City / Ville"."""
    return re.split(r" ?// ?| / ", name)


@lru_cache(maxsize=2**15)
def short_forms(name: str) -> frozenset[str]:
    """The folded forms by which a column is also known: without units, and in one language."""
    versions = [name, *languages(name)]
    return frozenset(fold(form) for text in versions for form in (text, split_units(text)[0]))


def _uncommented(header: list[str]) -> list[str]:
    """A header without the # that some programs put before it."""
    return [re.sub(r"^# ?(?=\w)", "", name) for name in header[:1]] + header[1:]


def unbracketed(units: str) -> str:
    brackets = "()", "[]", "{}", "（）", "【】"
    return units[1:-1].strip() if units[:1] + units[-1:] in brackets else units


def units_in(row: Sequence[str], columns: Iterable[int]) -> dict[int, str]:
    """The units that a second header row gives for some columns.

    A row of column widths, of the quantities' names or in another language gives none.

    >>> units_in(["", "ppb", "[cfs]"], [1, 2]), units_in(["20d", "14n", "Ozon (ppb)"], [1, 2])
    ({1: 'ppb', 2: 'cfs'}, {2: 'ppb'})
    """
    cells = {at: unbracketed(row[at]) for at in columns if row[at].strip("-–—.? ")}
    cells = {at: cell for at, cell in cells.items() if not UNITS_LABEL.fullmatch(cell)}
    if named := {at: units for at, cell in cells.items() if (units := split_units(cell)[1])}:
        cells = {at: cell for at, cell in cells.items() if is_unit(cell)}
        return named | {at: cell for at, cell in cells.items() if " (" not in cell}
    cells = {at: cell for at, cell in cells.items() if fold(cell) not in ("na", "n/a", "none")}
    if UNITS_LABEL.fullmatch(next(filter(None, row), "")):
        return cells
    known = {at: cell for at, cell in cells.items() if is_unit(cell)}
    if all(cell.isdigit() or not cell for cell in row) or 2 * len(known) < len(cells):
        return {}
    # Among plain units, a cell that we do not know is a unit too.
    return cells if 2 * len(known) > len(cells) else known


def distinct(column: pa.Array) -> tuple[np.ndarray, list[str]]:
    """A code for each cell and the text of each code, so that text is handled once per value."""
    encoded = pc.dictionary_encode(column, null_encoding="encode")
    texts = encoded.dictionary.cast(pa.large_string()).to_pylist()
    return encoded.indices.to_numpy(), [clean(text) for text in texts]


def labels(columns: Sequence[pa.Array]) -> tuple[np.ndarray, list[str]]:
    """Like `distinct`, for names. Several columns make one name, joined by hyphens."""
    codes, names = distinct(columns[0])
    # A column of whole numbers that has passed through floats writes 7 as 7.0.
    names = [re.sub(r"^(\d+)\.0$", r"\1", from_text(name)) for name in names]
    for column in columns[1:]:
        more, parts = labels([column])
        pairs, codes = np.unique(codes.astype(np.int64) * len(parts) + more, return_inverse=True)
        halves = [(names[pair // len(parts)], parts[pair % len(parts)]) for pair in pairs]
        names = ["-".join(half) if all(half) else "" for half in halves]
    merged: dict[str, tuple[int, str]] = {}
    recode = [merged.setdefault(fold(name), (len(merged), name))[0] for name in names]
    return np.array(recode, np.int64)[codes], [name for _, name in merged.values()]


def pick_header(rows: Iterable[tuple[int, list[str]]], wanted: Wanted) -> int | None:
    """The number of the row that is the header. A title such as "Date,2020-01-01" is not."""
    ranked = []
    for number, row in rows:
        cells = _uncommented([fold(cell) for cell in row])
        names = set().union(*map(short_forms, cells))
        if any(names.issuperset(map(fold, choice)) for choice in wanted):
            numeric = sum(cell[:1].isdigit() for cell in cells)
            ranked.append((-sum(map(bool, cells)), numeric, number))
    return min(ranked)[2] if ranked else None


def no_header(source: str, rows: Sequence[list[str]], wanted: Wanted) -> NoHeaderError:
    """Name the first missing column, against the row that looks most like a header."""
    filled = [[cell for cell in map(clean, row) if cell] for row in rows]
    if not any(filled):
        return NoHeaderError(f"{source} is empty.")
    present = {fold(cell) for row in filled for cell in row}
    wanted = [max(wanted, key=lambda names: sum(fold(name) in present for name in names))]
    asked = {fold(name) for name in wanted[0]}
    guess = max(filled, key=lambda row: (len(asked.intersection(map(fold, row))), len(row)))
    absent = [name for name in wanted[0] if fold(name) not in map(fold, guess)]
    error = unknown_name("column", (absent or wanted[0])[0], [cell[:60] for cell in guess])
    return NoHeaderError(f"{source}: {error}")


def headless(place: str, cell: str) -> ValueError:
    return ValueError(
        f"{place}: {cell!r} has no header above it. Name the column, or quote the cell of this "
        "row that holds a separator or a decimal comma."
    )


def _names_in(text: str, pattern: str) -> list[re.Match[str]]:
    """Where `target_pattern` finds a name in a text. The name is the match's `_group`."""
    found = re.finditer(pattern, text, re.MULTILINE | re.IGNORECASE)
    return [match for match in found if match[_group(match)].strip()]


def _group(match: re.Match[str]) -> int:
    return next((n for n, part in enumerate(match.groups(), 1) if part is not None), 0)


def station_in(texts: Iterable[str], pattern: str) -> str | None:
    """The station that `target_pattern` finds in the first of these texts to hold one."""
    found = (match for text in texts for match in _names_in(text, pattern))
    return next((match[_group(match)].strip() for match in found), None)


def stations_in_title(rows: Sequence[Sequence[str]], pattern: str) -> list[dict[int, str]]:
    """For each title row in which `target_pattern` finds names, the name in each of its cells.

    The pattern sees a row's cells with spaces between them. A label is no part of a name.

    >>> stations_in_title([["Site Name", "", "Alder Road", "", "Birch"]], "(Site.+)")
    [{2: 'Alder Road', 4: 'Birch'}]
    """
    text, cells = "", []
    for number, row in enumerate(rows):
        filled = [(column, cell) for column, cell in enumerate(row) if cell]
        for position, (column, cell) in enumerate(filled):
            text += (" " if position else "\n") if text else ""
            cells.append((number, column, len(text), len(text := text + cell)))
    found: dict[int, dict[int, str]] = {}
    for match in _names_in(text, pattern):
        start, stop = match.span(_group(match))
        for number, column, first, last in cells:
            name = text[max(start, first) : min(stop, last)].strip()
            if found.get(number) and _OTHER_LABEL.fullmatch(name):
                break
            if name := name[label.end() :] if (label := _NAME_LABEL.match(name)) else name:
                found.setdefault(number, {})[column] = name
    return list(found.values())


def _key(name: str) -> str:
    return re.sub(r"^(\d+)\.0$", r"\1", fold(name)).removesuffix(".")


class Spellings:
    """The first spelling of a name stands for every later one.

    >>> names = Spellings(["NO2"])
    >>> names.of(" no2"), names.together(["No", "NO"])
    ('NO2', ['No', 'NO'])
    """

    def __init__(self, known: Iterable[str] = ()) -> None:
        self._exact: dict[str, str] = {}
        self._folded: dict[str, str] = {}
        for name in known:
            self._exact[name] = name
            self._folded.setdefault(_key(name), name)

    def of(self, name: str) -> str:
        if name not in self._exact:
            return self._folded.setdefault(_key(name), name)
        return name

    def stands_for(self, other: str, name: str) -> None:
        """Spell `other` as `name`, unless it is a name itself."""
        self._folded.setdefault(_key(other), name)

    def together(self, names: Iterable[str]) -> list[str]:
        """Spell the names of one header, where two that differ only in case are two things."""
        names = list(names)
        folded = [_key(name) for name in names]
        if len(set(folded)) < len(folded):
            twins = [n for n, key in zip(names, folded, strict=True) if folded.count(key) > 1]
            self._exact |= {name: name for name in twins}
        return [self.of(name) for name in names]
