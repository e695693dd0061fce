"""What a table says of its own means: which are not valid, and which cover too little time."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from zsr_dask.io.ingest.means_header import KEEPS, REJECTS, Header, Heading, Period
from zsr_dask.io.ingest.numbers import GAPS, NumberReader
from zsr_dask.io.ingest.sheet import Block, Sheet, distinct, fold

# The share of its period, in percent, that a mean must cover to stand for all of it.
MIN_CAPTURE = 75
_INVALID = "Means that the table marks as not valid are left out: {}."
_SHORT = (
    f"Means with a data capture under {MIN_CAPTURE}% are left out, since it is not known which "
    "times they cover: {}. Give their own start and end or, if they are annualised, add that "
    "word to their column's name."
)

_YES, _NO = {"y", "yes", "true", "t", "1", "1.0"}, {"n", "no", "false", "f", "0", "0.0"}
_GOOD = re.compile(
    r"v|valid(ated)?|ok(ay)?|good|pass(ed)?|accept(ed)?|included?|ratified|verified|provisional"
)
_BAD = re.compile(
    r"(invalid(ated)?|not valid|bad|fail(ed)?|reject(ed)?|excluded?|void|suspect|outlier|erroneous"
    r"|faulty|contaminated|damaged|lost|missing|stolen)\b.*"
)
_SAYS_ANNUALISED = re.compile(r"\bannuali[sz](ed|ation has been)")
_DENIES = re.compile(r"\b(not?|non|un|never|before|be|needs?|pre|without)\b|n['’]t")


def is_valid(name: str, cell: str) -> bool | None:
    """Whether a flag lets a mean be used, or None if that is unclear. `name` is its column's.

    >>> is_valid("valid", "N"), is_valid("excluded", "N"), is_valid("flag", "N")
    (False, True, None)
    """
    cell = fold(cell)
    rejects = bool(re.search(rf"\b({REJECTS})\b", name))
    if _BAD.fullmatch(cell) or (rejects and cell in ("x", "*")):
        return False
    if cell in GAPS or _GOOD.fullmatch(cell):
        return True
    if cell not in _YES | _NO:
        # A status may as well be the site's, such as "closed".
        return True if name == "status" and len(cell) > 2 else None
    if rejects:
        return cell in _NO
    # Networks number their grades of quality from 0 or from 1, and from either end.
    graded = cell[0].isdigit() and re.search(r"\bq[ac]", name) and "pass" not in name
    return cell in _YES if re.search(rf"\b({KEEPS})\b", name) and not graded else None


def says_annualised(texts: Iterable[str]) -> bool:
    """Whether a column's name, a title or a note says that short records were scaled to the year.

    >>> says_annualised(["Annualised means"]), says_annualised(["Means are not annualised"])
    (True, False)
    """
    clauses = [part for text in texts for part in re.split(r"[.;\n]", text.casefold())]
    before = [part[: said.start()] for part in clauses if (said := _SAYS_ANNUALISED.search(part))]
    return bool(before) and not any(map(_DENIES.search, before))


class Screen:
    """Picks the usable means of one table. `left_out` counts the others, by a sentence on why."""

    def __init__(self, sheet: Sheet, header: Header, block: Block, numbers: NumberReader) -> None:
        self._sheet, self._header, self._block, self._numbers = sheet, header, block, numbers
        self.left_out: Counter[str] = Counter()

    def usable(
        self, value: Heading, rows: np.ndarray, start: np.ndarray, end: np.ndarray
    ) -> np.ndarray:
        """Those of some rows whose mean in a column is valid and stands for its whole period."""
        valid = rows.copy()
        for flag in self._header.flags(value):
            valid &= self._passes(flag, rows)
        short = np.zeros(len(rows), bool)
        undated = np.isnat(start)
        annual = undated | (end - start > np.timedelta64(350, "D"))
        year = (start + (end - start) // 2).astype("M8[Y]").astype(int) + 1970
        captures = self._header.captures(value)
        # Defra's tables give the latest year's capture twice, and name the year only once.
        if any(
            heading.period.year
            for heading in self._header.captures(replace(value, period=Period()))
        ):
            captures = [heading for heading in captures if any(heading.period)]
        for heading in captures:
            applies = valid.copy()
            if not heading.period.month:
                if heading.period.year:
                    applies &= annual & (undated | (year == heading.period.year))
                elif {"annual", "year", "months"} & set(heading.words):
                    applies &= annual
            short |= applies & (self._percent(heading, applies) < MIN_CAPTURE)
        if short.any():
            short &= ~(annual & self._annualised(value))
        self.left_out += Counter({_INVALID: int((rows & ~valid).sum()), _SHORT: int(short.sum())})
        return valid & ~short

    def _passes(self, flag: Heading, rows: np.ndarray) -> np.ndarray:
        codes, texts = distinct(self._block.columns[flag.column])
        verdicts = [is_valid(" ".join(flag.words), text) for text in texts]
        self._refuse(
            flag,
            rows & np.array([verdict is None for verdict in verdicts])[codes],
            "does not say whether the mean is valid. Name the column 'Valid' and fill it with Y "
            "and N, or delete it.",
        )
        return np.array(verdicts, bool)[codes]

    def _percent(self, capture: Heading, rows: np.ndarray) -> np.ndarray:
        """A column of data capture in percent, though it be in shares or in months."""
        codes, texts = distinct(self._block.columns[capture.column])
        bare = pa.array([text.removesuffix("%").strip() for text in texts]).take(codes)
        block = replace(self._block, columns=[bare] * (capture.column + 1))
        cells = self._numbers.read(block, [capture.column])[capture.column]
        percent = cells.values
        if not any(text.endswith("%") for text in texts):
            if "months" in capture.words and capture.units != "%":
                percent = percent * 100 / 12
            elif not (percent > 1.1).any():
                percent = percent * 100
        # Tubes that are changed a few days late cover a little more than the year.
        wrong = cells.text | (percent < 0) | (percent > 110)
        self._refuse(capture, rows & wrong, "is not a data capture. Give a percentage.")
        return percent

    def _annualised(self, value: Heading) -> np.ndarray | bool:
        """Which of a column's means the table calls annualised."""
        for heading in self._header.annualised(value):
            codes, texts = distinct(self._block.columns[heading.column])
            if heading.column != value.column:
                return np.array([fold(text) in _YES for text in texts])[codes]
        if "raw" in value.words:
            return False
        notes = [text for text in distinct(self._block.columns[0])[1] if text.count(" ") > 1]
        return says_annualised([" ".join(value.words), self._header.title, *notes])

    def _refuse(self, heading: Heading, rows: np.ndarray, why: str) -> None:
        for row in np.flatnonzero(rows).tolist():
            place = self._sheet.at(self._block.lines[row], heading.column)
            raise ValueError(f"{place}: {self._block.row(row)[heading.column]!r} {why}")
