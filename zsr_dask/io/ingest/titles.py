"""What the rows above a table's header state: the clock of its stamps, its units, its places."""

import re
from contextlib import suppress

from zsr_dask.data.units import is_unit
from zsr_dask.io.ingest.numbers import meanings
from zsr_dask.io.ingest.sheet import UNITS_LABEL, Sheet, fold, languages, unbracketed
from zsr_dask.io.ingest.zones import is_short_name, zone_named
from zsr_dask.io.store.schema import HOUR

_OFFSET = re.compile(r"(?:(?:utc|gmt|time ?zone) ?offset|offset (?:from|to) (?:utc|gmt))(?: (.+))?")
_SECONDS_IN = {"seconds": 1, "sec": 1, "s": 1, "minutes": 60, "min": 60}
_ZONE = re.compile(r"time ?zone|tz|zeitzone|fuseau horaire|zona horaria|huso horario|tijdzone")
# Such as "All Data GMT hour ending" and "Times are in UTC+1", but not "Made at 12:00 UTC".
_SENTENCE = re.compile(
    r"\b(?:all (?:data|dates|times|time ?stamps)|(?:data|dates|times|time ?stamps) (?:are|is|in))"
    r"(?: (?:are|is|in|given|shown|reported|recorded))* "
    r"((?:utc|gmt)(?: ?[+-] ?\d\d?(?:[:.]?\d\d?)?)?)(?![\w/+-]| or | and [a-z]{3,4}\b)"
)
_PLACE = {"latitude", "longitude", "elevation"}


class Title:
    """The statements in a title, as labels and their values.

    A label stands before its value, or above it in a small table with a row for each location.
    `locations` holds those rows, by what they have in the readings' column `key`, if there is one.
    """

    def __init__(self, sheet: Sheet) -> None:
        self.key: int | None = None
        self.locations: dict[str, dict[str, str]] = {}
        self._pairs: dict[str, str] = {}
        self._sheet = sheet
        heading: list[str] = []
        key = ""
        for row in filter(any, sheet.title):
            labels = list(map(_label, row))
            if sum(map(_is_known, labels)) > 1 and not any(map(meanings, row)):
                heading = labels
                columns = list(map(_label, sheet.names))
                shared = (name for name in labels if name in columns and not _is_known(name))
                key = next(filter(None, shared), "")
                self.key = columns.index(key) if key else None
            elif heading and sum(bool(meanings(cell)) for cell in row) > 1:
                location = dict(zip(heading, row, strict=False))
                name = location.get(key, "") if key else str(len(self.locations))
                self.locations[name.removesuffix(".0")] = location
            else:
                cells = [cell for cell in row if cell]
                label, *inline = re.split("[:=]", cells[0], maxsplit=1)
                value = next(filter(None, map(str.strip, [*inline, *cells[1:]])), "")
                self._pairs.setdefault(_label(label), value)

    @property
    def units(self) -> str | None:
        """The units in a row such as "Units, ppb"."""
        stated = (unbracketed(v) for k, v in self._pairs.items() if UNITS_LABEL.fullmatch(k))
        return next(filter(is_unit, stated), None)

    def _zones(self) -> set[str]:
        places = [self._pairs, *self.locations.values()]
        return {text for place in places for key, text in place.items() if _ZONE.fullmatch(key)}

    @property
    def zone(self) -> str | None:
        """The zone's name, such as Europe/Rome, if the title gives one and no other."""
        zones = [_zone(text) for text in self._zones()]
        return zones[0] if len(zones) == 1 and isinstance(zones[0], str) else None

    @property
    def short_names(self) -> list[str]:
        """Zones such as CET, which people write both for standard time and for the local clock."""
        return sorted(filter(is_short_name, self._zones()))

    def clocks(self) -> dict[str, str | int]:
        """The clock of the stamps at each location, as a zone or as seconds ahead of UTC.

        It is empty if the title does not say.
        """
        text = " ".join(fold(cell) for row in self._sheet.title for cell in row if cell)
        in_words = _zone(sentence[1]) if (sentence := _SENTENCE.search(text)) else None
        clocks = {}
        for name, place in (self.locations or {"": {}}).items():
            stated = self._pairs | place
            offsets = [
                _offset(value, match[1])
                for label, value in stated.items()
                if (match := _OFFSET.fullmatch(label))
            ]
            zones = [_zone(value) for label, value in stated.items() if _ZONE.fullmatch(label)]
            # A zone beside an offset only says where the place is.
            if known := [clock for clock in [*offsets, in_words, *zones] if clock is not None]:
                clocks[name] = known[0]
        return clocks

    def names_by_position(self) -> dict[str, str]:
        """A name for each location, such as 52.52N13.42E38m."""
        names = {}
        for name, place in self.locations.items():
            north, east, up = (
                number_in(place.get(label, "")) for label in ("latitude", "longitude", "elevation")
            )
            if north is not None and east is not None:
                position = f"{abs(north):.2f}{'NS'[north < 0]}{abs(east):.2f}{'EW'[east < 0]}"
                names[name] = position if up is None else f"{position}{up:.0f}m"
        return names


def number_in(cell: str) -> float | None:
    """The number in a title's cell, where a lone comma or point is a decimal mark."""
    numbers = meanings(cell)
    return numbers.get("," if "," in cell else ".", next(iter(numbers.values()), None))


def _label(cell: str) -> str:
    return " ".join(re.sub(r"[_#:()\[\]]", " ", fold(languages(cell)[0])).split())


def _is_known(label: str) -> bool:
    return bool(label in _PLACE or _OFFSET.fullmatch(label) or _ZONE.fullmatch(label))


def _zone(text: str) -> str | int | None:
    with suppress(ValueError):
        zone = "" if is_short_name(text.upper()) else zone_named(text, None, False)
        return None if zone == "" else zone
    return None


def _offset(text: str, units: str | None) -> str | int | None:
    if units not in _SECONDS_IN:
        return _zone(text)
    # Of 3,600's two meanings, only one is a whole quarter of an hour.
    seconds = [number * _SECONDS_IN[units] for number in meanings(text).values()]
    return next((int(s) for s in seconds if not s % 900 and abs(s) <= 14 * HOUR), None)
