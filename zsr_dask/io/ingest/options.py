"""The user's description of the files, checked before any of them is opened."""

import codecs
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from zsr_dask._checks import check_choice, check_share

Duplicates = Literal["error", "first", "last", "mean"]

HOUR, DAY = 3600, 86400


@dataclass(frozen=True)
class Options:
    """The arguments of `ingest` that say how to read. Its docstring gives their meanings."""

    target: list[str]
    target_name: str | None
    target_pattern: str | None
    shared: bool
    time: list[str]
    clock: str | None
    dayfirst: bool | None
    hour_ending: bool
    variables: dict[str, str]
    variable: str | None
    value: str | None
    wide: str | None
    hours: list[str]
    side: list[str]
    units: dict[str, str]
    unit_column: str | None
    missing: list[str]
    flag: list[str]
    valid: list[str]
    encoding: str
    decimal: str | None
    duplicates: Duplicates
    step: int | None
    min_coverage: float
    wind: list[str]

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
            (not self.target, "target= takes the name of at least one column."),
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


def as_list(names: Any) -> list[str]:
    """None, one name or several, as a list of text."""
    if names is None:
        return []
    several = isinstance(names, Iterable) and not isinstance(names, str)
    return [str(name) for name in names] if several else [str(names)]


def as_renaming(names: Any) -> dict[str, str]:
    if isinstance(names, Mapping):
        return {str(old): str(new) for old, new in names.items()}
    return {name: name for name in as_list(names)}


def step_seconds(step: str | None) -> int | None:
    if step is None:
        return None
    match = re.fullmatch(r"(\d*)\s*(s|min|h|d)[a-z]*", str(step).strip().lower())
    unit = {"s": 1, "min": 60, "h": HOUR, "d": DAY}
    seconds = int(match[1] or 1) * unit[match[2]] if match else 0
    if not seconds or DAY % seconds:
        raise ValueError(f"step= must divide a day, as '15min', '1h' and '1D' do, not {step!r}.")
    return seconds
