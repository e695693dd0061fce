"""What kind of quantity a variable is, which decides how two stations' values are compared."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from zsr_dask.data.compass import is_direction, name_in_words
from zsr_dask.data.law import find_pollutant
from zsr_dask.data.units import looks_like_units, normal_form

_LEVEL_UNITS = {"degc", "degf", "k", "db", "dba"}
_LEVEL_UNITS |= {"pa", "hpa", "kpa", "bar", "atm", "inhg", "mmhg", "psi"}
_LEVEL_NAMES = re.compile(
    r"\b(\w*temp|\w*temperatur\w*|t ?(max|min|mean|avg|air|as|2 m)|tmp|sst|dew ?(p|pt|point)"
    r"|\w*pressure|press?|presion|pression|\w*druck|baro\w*|m?slp|msl)\b"
)
# Values whose low end is this many standard deviations above zero never come near it.
_FAR_FROM_ZERO = 8


def quantity_kind(
    name: str, attrs: Mapping[Any, Any], values: ArrayLike = ()
) -> Literal["amount", "level", "direction"]:
    """Whether a variable is an amount, a level or a direction.

    An amount, such as a concentration or rain, starts at 0, and differs between stations by a
    factor. A level, such as a temperature or a pressure, differs by a shift, whatever its units. A
    direction goes round the circle.

    Parameters
    ----------
    name, attrs : the variable's name and its attributes, such as `units`
    values : some or all of its values, or their daily means. NaN is passed over.
        They make it a level if they take either sign, or stay far from zero.

    Examples
    --------
    >>> quantity_kind("T", {"units": "K"}), quantity_kind("wind_dir", {})
    ('level', 'direction')
    >>> quantity_kind("y", {}, [0, 3, 40]), quantity_kind("y", {}, [1009, 1013, 1021])
    ('amount', 'level')
    """
    if is_direction(name, attrs):
        return "direction"
    units = str(attrs.get("units", ""))
    if normal_form(units) in _LEVEL_UNITS:
        return "level"
    names = " ".join(name_in_words(text) for text in (name, attrs.get("standard_name", "")))
    if not looks_like_units(units) and _LEVEL_NAMES.search(names):
        return "level"
    numbers = np.asarray(values, float)
    if not len(numbers := numbers[np.isfinite(numbers)]) or not (spread := numbers.std()):
        return "amount"
    low = np.quantile(numbers, 0.02) / spread
    if find_pollutant(name):
        # An analyser's noise takes clean air below zero, but not a quarter of the time.
        return "level" if low < -1 and np.quantile(numbers, 0.25) < 0 else "amount"
    return "level" if low < -0.1 or low > _FAR_FROM_ZERO else "amount"
