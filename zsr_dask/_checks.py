"""Checks of arguments, and the wording of errors about bad input."""

import re
import warnings
from collections.abc import Callable, Collection, Iterable
from difflib import get_close_matches
from inspect import currentframe
from numbers import Integral, Real
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
from dask.utils import format_bytes
from numpy.typing import ArrayLike

SHARE_THE_DATA = (
    "Workers read the data themselves: put it on S3, or on a file system that they all mount at "
    "that path."
)


def listing(items: Iterable[object], most: int = 8) -> str:
    """Quote the first few items and count the rest.

    >>> listing(["a", "b", "c"], most=2)
    "'a', 'b' and 1 more"
    """
    names = [repr(str(item)) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def unknown_name(kind: str, name: object, known: Iterable[object]) -> ValueError:
    """The error for a name that is not among the known ones, with its near matches.

    >>> print(unknown_name("variable", "no2", ["NO2", "TEMP"]))
    There is no variable 'no2'. Did you mean 'NO2'? The choices are 'NO2', 'TEMP'.
    """
    names = [str(item) for item in known]
    folded = {item.casefold(): item for item in names}
    near = [folded[match] for match in get_close_matches(str(name).casefold(), folded)]
    hint = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
    choices = f" The choices are {listing(names, most=30)}." if names else ""
    return ValueError(f"There is no {kind} {str(name)!r}.{hint}{choices}")


def without_secrets(text: str) -> str:
    """Take the user, password and query out of any URL.

    >>> without_secrets("s3://key:se/cret@bucket/air.zarr?token=1")
    's3://bucket/air.zarr'
    """
    text = re.sub(r"(?<=://)([^\s'\"/@]*:[^\s'\"]*|[^\s'\"/]*)@", "", text)
    return re.sub(r"(://[^\s'\"?]*)\?[^\s'\"]*", r"\1", text)


def check_number(name: str, value: Any, zero: bool = False) -> None:
    """Require a finite number above zero, or at least zero."""
    if not isinstance(value, Real) or not 0 <= float(value) < np.inf or (value == 0 and not zero):
        kind = "of at least 0" if zero else "above 0"
        raise ValueError(f"{name} must be a finite number {kind}, not {value!r}.")


def check_count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if not isinstance(value, str | bool | np.bool_) or value not in choices:
        raise unknown_name(name, value, choices)


def check_level(level: Any) -> None:
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.9 for 90%, not {level!r}.")


def check_share(name: str, value: Any) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a share from 0 to 1, not {value!r}.")


def check_timezone(zone: Any) -> str:
    """Require a zone's name, or an offset as pandas writes one. It misreads others, as +0530."""
    if re.fullmatch(r"utc|(UTC)?[+-][01]\d:[0-5]\d", name := str(zone)):
        return name
    try:
        return ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        hint = str(unknown_name("time zone", name, sorted(available_timezones())))
        raise ValueError(
            f"{hint.partition(' The choices')[0]} Use a name such as 'Europe/Madrid', 'UTC', or "
            "'Etc/GMT-1' for one hour ahead of UTC all year."
        ) from None


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, pointing at the line of the user's code that called into this package."""
    frame, level = currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("zsr_dask."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def listed(given: Any) -> list[Any]:
    """One item or several, as a list. None gives an empty one.

    >>> listed("NO2"), listed((1, 2)), listed(None)
    (['NO2'], [1, 2], [])
    """
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def attempt(function: Callable[..., Any], *args: Any) -> Any:
    """The function's result, or the error that it raised."""
    try:
        return function(*args)
    except Exception as error:
        return error


def columns_by_name(frame: Any, names: list[str]) -> Any:
    """The values of these columns of a DataFrame. Named columns are never taken by position."""
    for name in names:
        if name not in frame.columns:
            raise unknown_name("column", name, frame.columns)
    return frame[names].to_numpy()


def too_large(what: str, needed: int, memory_limit: int) -> str:
    """A sentence that says that something does not fit a worker."""
    return (
        f"{what} needs {format_bytes(needed)}, and a worker has room for "
        f"{format_bytes(memory_limit)} (60% of its memory)."
    )


def check_numbers(values: ArrayLike, name: str, least: float, most: float) -> np.ndarray:
    """One number in a range, or a list of them, as floats."""
    numbers = np.asarray(values)
    numeric = numbers.dtype.kind in "iuf" and numbers.ndim < 2 and numbers.size
    if not numeric or not ((least <= numbers) & (numbers <= most)).all():
        raise ValueError(
            f"{name} must be a number from {least} to {most}, or a list of them, not {values!r}."
        )
    return numbers.astype(float)
