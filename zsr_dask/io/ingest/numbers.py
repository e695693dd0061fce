"""Cells to numbers: gaps, decimal commas, grouped thousands, and the user's corrections."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsr_dask.data.plausible import Extremes
from zsr_dask.data.sites import EAST, NORTH
from zsr_dask.io.ingest.options import Options, matches
from zsr_dask.io.ingest.sheet import NARROW, Block, Sheet, distinct, fold, split_units
from zsr_dask.io.ingest.summary import Tally

GAPS = {
    *["", "-", "--", "---", "----", "–", "—", ".", "..", "?", "#n/a", "#na", "<na>", "missing"],
    *["n.a.", "n/a", "na", "nan", "no data", "no_data", "nodata", "none", "null", "not available"],
    *["not measured", "not recorded", "not reported"],
}
_PLAIN = re.compile(r"[-+.\deE]*|NA|NaN")

_GROUP_MARK = {".": ",", ",": "."}  # for each decimal mark
_SPACED = re.compile(r"[+-]?\d{1,3}([ '’]\d{3})+([.,]\d+)?")
_WHOLE = re.compile(r"[+-]?\d+(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_SPELLINGS = {
    mark: re.compile(
        rf"[+-]?((\d+[{mark}]\d*|[{mark}]\d+)(e[+-]?\d+)?"
        rf"|[1-9]\d?\d?([{group}]\d{{3}})+([{mark}]\d*)?)",
        re.IGNORECASE | re.ASCII,
    )
    for mark, group in _GROUP_MARK.items()
}


@dataclass
class Cells:
    """A column as numbers. Where `text` is set, the cell is neither a number nor a gap."""

    values: np.ndarray
    text: np.ndarray


def meanings(text: str) -> dict[str, float]:
    """The number that a text spells under each decimal mark. A whole number needs no mark.

    >>> meanings("1,5"), meanings("1,234"), meanings("12"), meanings("<5")
    ({',': 1.5}, {'.': 1234.0, ',': 1.234}, {'': 12.0}, {})
    """
    text = (text if text.isascii() else text.translate(NARROW).replace("−", "-")).removeprefix("'")
    if _SPACED.fullmatch(text):
        text = re.sub("[ '’]", "", text)
    if _WHOLE.fullmatch(text):
        return {"": float(text)}
    return {
        mark: float(text.replace(group, "").replace(mark, "."))
        for mark, group in _GROUP_MARK.items()
        if _SPELLINGS[mark].fullmatch(text)
    }


class NumberReader:
    """Reads the numeric columns of one table, and remembers the decimal marks that it has seen."""

    def __init__(self, sheet: Sheet, options: Options, tally: Tally) -> None:
        self._sheet, self._options, self._tally = sheet, options, tally
        self._decimal = options.decimal
        self._marks: dict[int, set[str]] = {}
        marks = [*options.missing.get("*", []), *options.replace.get("*", {})]
        # A mark such as -9,999 must not be taken for evidence of the decimal mark.
        self._gaps = GAPS | {fold(mark) for mark in marks if len(meanings(mark)) > 1}

    def read(self, block: Block, columns: list[int]) -> dict[int, Cells]:
        read = self._cast_all(block, columns)
        spelt = {column: self._spell(block, column) for column in columns if column not in read}
        if any("," in found for _, _, options in spelt.values() for found in options):
            # With commas about, a point elsewhere is evidence, and may group thousands.
            texts = [c for c in columns if c not in spelt and _is_text(block.columns[c])]
            spelt |= {column: self._spell(block, column) for column in texts}
        read |= {column: self._choose(block, column, *spelt[column]) for column in spelt}
        for found in read.values():
            found.text |= np.isinf(found.values)
            found.values[found.text] = np.nan
        return {column: read[column] for column in columns}

    def correct(
        self, block: Block, column: int, cells: Cells, names: Sequence[str], rows: np.ndarray
    ) -> None:
        """Apply missing=, replace= and valid_range= to some rows of a column, in place.

        `names` are the names by which these arguments may mean it.
        """
        options = self._options
        swaps: dict[str, float] = {}
        gaps = [(key, dict.fromkeys(marks, np.nan)) for key, marks in options.missing.items()]
        # What is said of one column outranks what is said of all.
        for pattern, said in sorted([*gaps, *options.replace.items()], key=lambda r: r[0] != "*"):
            swaps |= said if matches(pattern, names) else {}
        if swaps:
            self._swap(block.columns[column], cells, swaps, rows)
        ranges = [span for key, span in options.valid_range.items() if matches(key, names)]
        stated = self._sheet.attrs.get(column, {}).get("valid_range")
        for low, high in ranges or filter(None, [stated]):
            outside = rows & ((cells.values < low) | (cells.values > high))
            self._tally.readings_dropped["outside the valid range"] += int(outside.sum())
            cells.values[outside] = np.nan

    def _swap(
        self, column: pa.Array, cells: Cells, swaps: dict[str, float], rows: np.ndarray
    ) -> None:
        written = cells.values.copy()
        words = {}
        for mark, new in swaps.items():
            if numbers := meanings(mark):
                old = numbers.get(self._decimal or ".", next(iter(numbers.values())))
                # It may have passed through single precision.
                cells.values[rows & np.isin(written, [old, float(np.float32(old))])] = new
            if len(numbers) != 1:
                words[fold(mark).replace(" ", "")] = new
        if words and len(positions := np.flatnonzero(rows & np.isnan(written))):
            codes, texts = distinct(column.take(positions))
            for code, text in enumerate(texts):
                if (word := fold(text).replace(" ", "")) in words:
                    hit = positions[codes == code]
                    cells.values[hit], cells.text[hit] = words[word], False

    def _cast_all(self, block: Block, columns: list[int]) -> dict[int, Cells]:
        """The quick way, for the columns that hold only plain numbers."""
        commas = self._decimal == "," or any("," in marks for marks in self._marks.values())
        plain = not commas and (self._sheet.separator != ";" or self._decimal == ".")
        texts = [c for c in columns if block.columns[c].type == pa.string()]
        hopeful = [c for c in texts if plain and _PLAIN.fullmatch(str(block.columns[c][0]))]
        groups = [
            [c] for c in columns if c not in texts and (plain or not _is_text(block.columns[c]))
        ]
        read: dict[int, Cells] = {}
        # All at once if they allow it, since in a small file the calls cost more than the cells.
        for group in (groups := [*groups, *filter(None, [hopeful])]):
            values = _cast(pa.concat_arrays([block.columns[column] for column in group]))
            if values is not None:
                rows = zip(group, values.reshape(len(group), -1), strict=True)
                read |= {column: Cells(row, np.zeros(len(row), bool)) for column, row in rows}
            elif len(group) > 1:
                groups.extend([column] for column in group)
        return read

    def _spell(
        self, block: Block, column: int
    ) -> tuple[np.ndarray, list[str], list[dict[str, float]]]:
        codes, texts = distinct(block.columns[column])
        options = [{"": np.nan} if t.casefold() in self._gaps else meanings(t) for t in texts]
        marks = self._marks.setdefault(column, set())
        marks.update(*(found for found in options if len(found) == 1 and "" not in found))
        return codes, texts, options

    def _choose(
        self,
        block: Block,
        column: int,
        codes: np.ndarray,
        texts: list[str],
        options: list[dict[str, float]],
    ) -> Cells:
        values = np.full(len(texts), np.nan)
        whole = any(abs(found.get("", np.nan)) < 1000 and found[""] != 0 for found in options)
        for code, (text, found) in enumerate(zip(texts, options, strict=True)):
            if len(found) == 1:
                (values[code],) = found.values()
            elif found:
                mark = self._decimal or self._infer(column, "," if "," in text else ".", whole)
                if mark is None:
                    raise ValueError(
                        f"{self._sheet.at(block.lines[codes == code][0], column)}: {text!r} "
                        f"is {found['.']:g} with decimal='.' and {found[',']:g} with decimal=','. "
                        "Retype it so that it has one meaning or, in ingest, pass the one that "
                        "applies."
                    )
                values[code] = found[mark]
        return Cells(values[codes], np.array([not found for found in options], bool)[codes])

    def _infer(self, column: int, written: str, whole: bool) -> str | None:
        """The decimal mark for a cell such as 1,234, if its column or its table settles it."""
        if own := self._marks[column]:
            return min(own) if len(own) == 1 else None
        others, semicolons = set().union(*self._marks.values()), self._sheet.separator == ";"
        if others == {written}:
            return written
        if others:  # Among smaller whole numbers it groups thousands. Alone it may be a latitude.
            return min(others) if len(others) == 1 and (whole or written == ",") else None
        if semicolons:
            # Where semicolons are the custom, a point groups thousands, though not of degrees.
            degrees = fold(split_units(self._sheet.names[column])[0]) in (*EAST, *NORTH)
            return None if whole or (written == "." and not degrees) else written
        return "." if written == "." else None


def _cast(column: pa.Array) -> np.ndarray | None:
    if _is_text(column):
        gaps = pc.or_(pc.equal(column, ""), pc.equal(column, "NA"))
        column = pc.if_else(gaps, pa.scalar(None, column.type), column)
    try:
        return column.cast(pa.float64(), safe=False).to_numpy(False, writable=True)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def _is_text(column: pa.Array) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def settle_codes(
    extremes: Extremes, ranges: Iterable[tuple[float, float]], known: Iterable[float]
) -> tuple[list[float], list[float], list[float]]:
    """Sort a variable's far-off codes into gaps, doubtful values, and readings.

    A code is a reading if the user gave a valid range whose end reaches it, or if the store
    already has it as one, in `known`. Otherwise a negative one is a gap.
    """
    codes, spans = extremes.codes(), list(ranges)
    known = set(known)
    real = [c for c in codes if c in known or any(np.isfinite(s[c > 0]) for s in spans)]
    rest = extremes.codes(real) if real else codes
    # Nothing that a station measures comes near the values with which NetCDF fills its gaps.
    gaps = [code for code in rest if code < 0 or code > 1e19]
    return gaps, [code for code in rest if code not in gaps], real


def doubtful_code(place: str, name: str, value: float) -> ValueError:
    """The error for a high value that may be a code for a gap."""
    return ValueError(
        f"{place}: {name!r} is {value:.8g}, far above its other values. If that marks a gap, pass "
        f"missing={{{name!r}: [{value:.8g}]}}. If it is real, pass a range that holds it, such as "
        f"valid_range={{{name!r}: (None, {np.ceil(value) + 1:.10g})}}."
    )
