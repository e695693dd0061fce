"""Wording shared by the messages about bad input."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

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
