"""Directions: which variables are one, their degrees, and their means round the circle."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from zsr_dask.data.units import looks_like_units, normal_form

# The attribute by which a user, or a store, says that a variable is a direction (1) or is not (0).
IS_DIRECTION = "is_direction"

_NAMES = "N NNE NE ENE E ESE SE SSE S SSW SW WSW W WNW NW NNW"
POINTS = {name: 22.5 * position for position, name in enumerate(_NAMES.split())}
NO_DIRECTION = {"", "C", "CALM", "CV", "VAR", "VARIABLE", "VRB"}

_CF_NAME = re.compile(
    r"(\w+_)?(from|to)_direction(_at_\w+)?|direction_of_\w+|\w+_azimuth_angle"
    r"|platform_(course|orientation)"
)
# These match whole words of a name, in lower case and without accents.
_SAYS_DIRECTION = re.compile(
    r"\b(wd|wdir|wdr|wdd|wdf|wdv|wdrn|drct|mwd|mdww|mdts|dwi|dirn?|direc|azimuth|bearing"
    r"|\w*(direction|richtung|richting|riktning|retning|suunta)s?"
    r"|(direccion?|direzione|direcc?ao|kierunek)\w*"
    r"|\w*(wind|wnd|wave|gust|swell|current)(dir|direc|dirn)\w{0,4}|dir(vent|vient)o?"
    r"|(wind|wnd) ?(\w+ )?(deg|degrees?|angle|bearing|heading))\b"
    r"|^(ddd?|dv|dxy|dxi)( \d.*| deg\w*)?$|风向|風向|풍향|направление"
)
_SAYS_OTHERWISE = re.compile(
    r"\b(sd|std\w*|sdev|\w*deviation|dev|sig|sigma|variance|variability|spread|range|error|rmse"
    r"|flags?|qc|qa|quality|status|valid\w*|count|samples|sector|sin|cos|sine|cosine|u|v|x|y"
    r"|speed|spd|chill|time|rad|\w*radiation|irradiance|beam|sw|par)\b"
    r"|^dir (solar|norm)|solar dir\b"
)


def is_direction(name: str, attrs: Mapping[Any, Any] | None = None) -> bool:
    """Whether a variable is a direction in degrees, so that 350 and 10 lie close together.

    The first of these that has an answer decides: the attribute `is_direction`, the units, the CF
    `standard_name`, and the words of the name or of the `long_name`.

    Parameters
    ----------
    name : the variable's name
    attrs : its attributes, if it has any

    Examples
    --------
    >>> is_direction("HourlyWindDirection"), is_direction("wind_dir_std")
    (True, False)
    >>> is_direction("DIR", {"units": "W/m2"}), is_direction("theta", {"is_direction": 1})
    (False, True)
    """
    attrs = attrs or {}
    if IS_DIRECTION in attrs:
        return bool(attrs[IS_DIRECTION])
    units = str(attrs.get("units", ""))
    if looks_like_units(units) and normal_form(units) != "deg":
        return False
    if _CF_NAME.fullmatch(str(attrs.get("standard_name", ""))):
        return True
    words = name_in_words(name)
    if _SAYS_OTHERWISE.search(words):
        return False
    if _SAYS_DIRECTION.search(words) or re.search(r"deg.*(true|compass)", units, re.IGNORECASE):
        return True
    return normal_form(units) == "deg" and is_direction(str(attrs.get("long_name", "")))


def name_in_words(name: str) -> str:
    """A name as lower-case words: "WindDir10m" gives "wind dir 10 m"."""
    letters = unicodedata.normalize("NFKD", str(name))
    plain = unicodedata.normalize(
        "NFC", "".join(c for c in letters if not unicodedata.combining(c))
    )
    breaks = (
        r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})|(?<=\d)(?=\D)|(?<=\D)(?=\d)"
    )
    return " ".join(re.sub(breaks, " ", plain).casefold().split())


def to_vectors(degrees: np.ndarray) -> np.ndarray:
    """Directions as complex numbers of length one, which can be averaged like any numbers.

    A code beyond 360, such as 990 for a variable wind, is no direction and gives NaN.

    >>> float(to_bearing(np.nanmean(to_vectors(np.array([350, 990, 30])))))
    10.0
    """
    degrees = np.asarray(degrees, float)
    return np.exp(1j * np.radians(np.where(np.abs(degrees) > 360, np.nan, degrees)))


def to_bearing(vectors: np.ndarray) -> np.ndarray:
    """The degrees, from 0 to 360, of means of `to_vectors`. Directions that cancel give NaN.

    >>> to_bearing(np.array([1j, 0])).tolist()
    [90.0, nan]
    """
    return np.where(np.abs(vectors) > 1e-9, np.degrees(np.angle(vectors)).round(9) % 360, np.nan)


def to_degrees(values: np.ndarray) -> np.ndarray:
    """Degrees clockwise from north. A gap, a calm and a variable wind give NaN.

    >>> to_degrees(np.array(["N", " wsw", "calm", 10], dtype=object)).tolist()
    [0.0, 247.5, nan, 10.0]
    """
    values = np.asarray(values)
    if values.dtype.kind in "fiu":
        return values if values.dtype.kind == "f" else values.astype(float)
    codes, distinct = pd.factorize(values.ravel().astype(object, copy=False))
    # A missing value has the code -1, which picks the NaN at the end.
    return np.array([*map(_degrees, distinct), np.nan])[codes].reshape(values.shape)


def _degrees(value: object) -> float:
    text = (value.decode() if isinstance(value, bytes) else str(value)).strip().upper()
    if text in NO_DIRECTION:
        return np.nan
    try:
        return POINTS[text] if text in POINTS else float(text)
    except ValueError:
        raise ValueError(
            f"{str(value)!r} is not a wind direction. Use degrees, or the 16 compass points "
            "N, NNE, NE and so on."
        ) from None
