"""The user's description of the files, checked before any of them is opened."""

import codecs
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from typing import Any, Literal, get_args

import numpy as np

from zsr_dask._checks import check_choice, check_share, check_timezone, listed
from zsr_dask.data.periods import MIN_COVERAGE
from zsr_dask.io.ingest.agencies import layouts_of
from zsr_dask.io.ingest.sheet import fold, split_units
from zsr_dask.io.store.schema import DAY, HOUR

Duplicates = Literal["error", "first", "last", "mean"]

# Arguments that settle one matter between them. Giving one discards what a source says of all.
_ALTERNATIVES = [
    {"target", "target_name", "target_pattern", "shared", "wide"}
    | {"station_code", "named_by_position"},
    {"value", "wide", "hours", "readings"},
]


@dataclass(frozen=True)
class Options:
    """How to read one layout of file. The docstring of `ingest` gives the meanings."""

    target: list[str] = field(default_factory=lambda: ["station"])
    target_name: str | None = None
    target_pattern: str | None = None
    shared: bool = False
    time: list[str] = field(default_factory=lambda: ["time"])
    timezone: str | None = None
    clock: str | None = None
    dayfirst: bool | None = None
    hour_ending: bool = False
    variables: dict[str, str] = field(default_factory=dict)
    variable: str | None = None
    value: str | None = None
    wide: str | None = None
    hours: list[str] = field(default_factory=list)
    side: list[str] = field(default_factory=list)
    skip: list[dict[str, list[str]]] = field(default_factory=list)
    units: dict[str, str] = field(default_factory=dict)
    unit_column: str | None = None
    # These three go by the name of a column or variable, in which * is a wildcard.
    missing: dict[str, list[str]] = field(default_factory=dict)
    replace: dict[str, dict[str, float]] = field(default_factory=dict)
    valid_range: dict[str, tuple[float, float]] = field(default_factory=dict)
    directions: dict[str, bool] = field(default_factory=dict)
    flag: list[str] = field(default_factory=list)
    valid: list[str] = field(default_factory=list)
    encoding: str = "utf-8"
    decimal: str | None = None
    duplicates: Duplicates = "error"
    step: int | None = None
    min_coverage: float = MIN_COVERAGE
    wind: list[str] = field(default_factory=list)
    given: frozenset[str] = frozenset()  # the arguments that the user passed

    # What only a source can say.
    readings: str | None = None  # a pattern for the columns of readings
    names: dict[str, str] = field(default_factory=dict)  # for the variables' codes
    usual_units: dict[str, str] = field(default_factory=dict)  # where the file gives none
    positions: dict[str, str] = field(default_factory=dict)  # side information, where present
    station_code: str | None = None  # a regular expression that finds it in a longer name
    # Where present, one of these has the percentage of a day's readings that its mean rests on.
    percent_columns: list[str] = field(default_factory=list)
    totals: str | None = None  # a regular expression for the columns whose stamps end their period
    states_clock: bool = False  # whether stamps mean nothing without the offset in the title
    named_by_position: bool = False  # whether stations take their names from the title's positions
    modelled: bool = False  # whether the positions are a model's cells, and not the stations' own
    eea_stations: bool = False  # whether sites= may be the EEA's table of stations
    period_column: str | None = None  # where present, it tells "hour" from "day" and longer

    def __post_init__(self) -> None:
        naming = [self.target_name, self.target_pattern, self.shared, self.wide]
        for wrong, message in [
            (
                sum(map(bool, naming)) > 1,
                "Give only one of target_name=, target_pattern=, shared= and wide=.",
            ),
            (
                sum(map(bool, [self.value, self.wide, self.hours])) > 1,
                "Give only one of value=, wide= and hours=.",
            ),
            (
                bool(self.variable) != bool(self.value or self.hours) and not self.hours,
                "The long layout needs both variable= and value=. To pick columns of a tidy "
                "file, use variables=.",
            ),
            (
                self.hours and not self.variable and len(self.variables) != 1,
                "With hours=, name the column of variables with variable=, or the one variable "
                "that the file holds with variables=.",
            ),
            (
                bool(self.flag) != bool(self.valid),
                "flag= and valid= go together: the flag's column, and the flags of good readings.",
            ),
            (not 1 <= len(self.time) <= 6, "time= takes one to six columns."),
            (
                not (self.target or self.named_by_position),
                "target= takes the name of at least one column.",
            ),
            (self.decimal not in (None, ".", ","), "decimal= is '.' or ','."),
            (len(self.wind) not in (0, 2), "wind= takes two variables: speed, then direction."),
        ]:
            if wrong:
                raise ValueError(message)
        check_share("min_coverage", self.min_coverage)
        check_choice("duplicates rule", self.duplicates, get_args(Duplicates))
        try:
            codecs.lookup(self.encoding)
            re.compile(self.target_pattern or "")
        except LookupError:
            raise ValueError(f"There is no encoding {self.encoding!r}. Try 'cp1252'.") from None
        except re.error as error:
            raise ValueError(f"target_pattern= is not a regular expression: {error}.") from None

    @property
    def target_columns(self) -> list[str]:
        """The columns that name the station, if the layout has any."""
        otherwise = self.target_name or self.target_pattern or self.shared or self.wide
        return [] if otherwise else self.target

    @property
    def required(self) -> list[str]:
        """The names by which a header is recognised."""
        return [*self.time, *self.target_columns, *filter(None, [self.variable, self.value])]

    def station_name(self, name: str) -> str:
        """What to call a station that a file calls `name`."""
        match = re.search(self.station_code, name) if self.station_code else None
        return match[match.lastindex or 0] if match else name

    def stored_name(self, name: str) -> str | None:
        """What to call a variable that a file calls `name`. None if it is not asked for."""
        forms = [name, split_units(name)[0]]
        usual = next(filter(None, (lookup(self.names, form) for form in forms)), name)
        if not self.variables:
            return usual
        return next(filter(None, (lookup(self.variables, form) for form in [*forms, usual])), None)


def lookup(table: Mapping[str, str], name: str) -> str | None:
    """The entry for a name, in any letter case. A code such as 08 is the same as 8."""
    forms = {fold(name), name.lstrip("0") if name.isdigit() else None}
    return next((entry for key, entry in table.items() if fold(key) in forms), None)


def matches(pattern: str, names: Iterable[str]) -> bool:
    """Whether any name fits a pattern in which * and ? are wildcards, in any letter case."""
    literal = fold(pattern).replace("[", "[[]")
    return any(fnmatchcase(fold(name), literal) for name in names)


def read_arguments(source: str | None, arguments: Mapping[str, Any]) -> list[Options]:
    """The options for each layout that the files may have, from the arguments of `ingest`.

    An argument that is not None overrides what the source says.
    """
    known = {one.name for one in fields(Options)}
    given = {key: one for key, one in arguments.items() if key in known and one is not None}
    layouts = []
    for layout in [{}] if source is None else layouts_of(source):
        dropped = {key for keys in _ALTERNATIVES if any(map(given.get, keys)) for key in keys}
        if "side" in given or arguments.get("sites") is not None:
            dropped.add("positions")
        if "flag" in given and not as_list(given["flag"]):
            dropped.add("valid")
        if "hour_ending" in given:
            dropped.add("totals")
        both = {key: one for key, one in layout.items() if key not in dropped} | given
        if isinstance(both.get("units"), str):
            both["unit_column"] = both.pop("units")
        plain = {key: _PLAIN.get(key, lambda one: one)(one) for key, one in both.items()}
        layouts.append(Options(**plain, given=frozenset(given)))
    return layouts


def as_list(names: Any) -> list[str]:
    """None, one name or several, as a list of text."""
    return [str(name) for name in listed(names)]


def _renaming(names: Any) -> dict[str, str]:
    if isinstance(names, Mapping):
        return {str(old): str(new) for old, new in names.items()}
    return {name: name for name in as_list(names)}


def _step_seconds(step: str) -> int:
    match = re.fullmatch(r"(\d*)\s*(s|min|h|d)[a-z]*", str(step).strip().lower())
    unit = {"s": 1, "min": 60, "h": HOUR, "d": DAY}
    seconds = int(match[1] or 1) * unit[match[2]] if match else 0
    if not seconds or DAY % seconds:
        raise ValueError(f"step= must divide a day, as '15min', '1h' and '1D' do, not {step!r}.")
    return seconds


def _missing(missing: Any) -> dict[str, list[str]]:
    by_name = missing if isinstance(missing, Mapping) else {"*": missing}
    return {str(name): as_list(marks) for name, marks in by_name.items()}


def _replacements(replace: Any) -> dict[str, dict[str, float]]:
    by_name: dict[str, dict[str, float]] = {}
    try:
        for key, entry in replace.items():
            name, pairs = (key, entry) if isinstance(entry, Mapping) else ("*", {key: entry})
            numbers = {str(word): float(np.nan if n is None else n) for word, n in pairs.items()}
            by_name.setdefault(str(name), {}).update(numbers)
            if np.isinf(list(numbers.values())).any():
                raise ValueError
    except (AttributeError, TypeError, ValueError):
        raise ValueError(
            "replace= gives the number that each word stands for, as in {'NR': 0}, or for one "
            f"column {{'rain': {{'NR': 0}}}}. It cannot be {replace!r}."
        ) from None
    return by_name


def _ranges(ranges: Any) -> dict[str, tuple[float, float]]:
    try:
        found = {
            str(name): (float(-np.inf if a is None else a), float(np.inf if b is None else b))
            for name, (a, b) in ranges.items()
        }
        if not all(low <= high for low, high in found.values()):
            raise ValueError
    except (AttributeError, TypeError, ValueError):
        raise ValueError(
            "valid_range= gives the lowest and the highest value of each variable, as in "
            f"{{'humidity': (0, 100), 'NO2': (-5, None)}}. It cannot be {ranges!r}."
        ) from None
    return found


def _directions(names: Any) -> dict[str, bool]:
    pairs = names if isinstance(names, Mapping) else dict.fromkeys(as_list(names), True)
    return {str(name): bool(answer) for name, answer in pairs.items()}


def _skip(rules: Any) -> list[dict[str, list[str]]]:
    rules = list(rules) if isinstance(rules, list | tuple) else [rules]
    if not all(isinstance(rule, Mapping) for rule in rules):
        raise ValueError("skip= names a column and its values, as in {'AggType': 'day'}.")
    return [{str(name): as_list(cells) for name, cells in rule.items()} for rule in rules if rule]


# From the forms that each argument may take, to the one that `Options` holds.
_PLAIN: dict[str, Any] = {
    **dict.fromkeys(["target", "time", "hours", "side", "flag", "valid", "wind"], as_list),
    **dict.fromkeys(["variables", "names", "positions", "units"], _renaming),
    **dict.fromkeys(["timezone", "clock"], check_timezone),
    "target_name": str,
    "missing": _missing,
    "replace": _replacements,
    "valid_range": _ranges,
    "directions": _directions,
    "skip": _skip,
    "step": _step_seconds,
}
