"""Telling a code for a gap, such as -999, from a reading that happens to have that value."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

# The attribute that lists the values of a variable which look like codes, and are readings.
NOT_CODES = "not_codes"

_NINES = [float(f"{'9' * whole}.{'9' * part}0") for whole in range(2, 10) for part in range(4)]
_EITHER_SIGN = [*_NINES, 7777, 8888, 9998, 88888, 32767, 2147483647]
_NEGATIVE = [200, 555, 666, 777, 888, 990, 995, 996, 997, 998, 999.25, 1111, 5555, 6666, 6999]
_NEGATIVE += [7999, 9900, 9990, 9996, 9997, 32766, 32768, 2147483648]
_CUSTOMARY = np.array([*_EITHER_SIGN, 65535, *np.negative([*_EITHER_SIGN, *_NEGATIVE])])
# A code may have passed through single precision.
_CUSTOMARY = np.union1d(_CUSTOMARY, _CUSTOMARY.astype(np.float32))
_HUGE = 9.9e19  # NetCDF fills with 9.97e36, and climate models with 1e20.
_TAIL = 10


def find_codes(values: ArrayLike, readings: Iterable[float] = ()) -> list[float]:
    """The customary codes for a gap, such as -999 and 9999, that lie far from the other values.

    A value among or near the others is a reading, as a pressure of 999 hPa is.

    Parameters
    ----------
    values : all the values of one variable, in any shape. NaN is passed over.
    readings : values that are known to be readings, such as a variable's attribute `not_codes`

    Returns
    -------
    The codes, in rising order.

    Examples
    --------
    >>> find_codes([3, -999, 8, 9999]), find_codes([999, 1001.5]), find_codes([-200, -170, 40])
    ([-999.0, 9999.0], [], [])
    """
    return Extremes.of(values).codes(readings)


@dataclass(frozen=True)
class Extremes:
    """All that `find_codes` needs of some values. Those of several parts add up with `+`.

    It counts each customary code, and the ten lowest and ten highest other values.

    >>> (Extremes.of([999, 20]) + Extremes.of([870])).codes()
    []
    """

    values: np.ndarray = field(default_factory=lambda: np.empty(0))
    counts: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    @classmethod
    def of(cls, values: ArrayLike) -> "Extremes":
        """The extremes of an array of numbers."""
        numbers = np.asarray(values, float).ravel()
        return cls._trimmed(*np.unique(numbers[np.isfinite(numbers)], return_counts=True))

    @classmethod
    def _trimmed(cls, values: np.ndarray, counts: np.ndarray) -> "Extremes":
        keep = _is_customary(values)
        others = np.flatnonzero(~keep)
        keep[others[:_TAIL]] = keep[others[-_TAIL:]] = True
        return cls(values[keep], counts[keep])

    def __add__(self, other: "Extremes") -> "Extremes":
        values, which = np.unique(np.append(self.values, other.values), return_inverse=True)
        counts = np.bincount(which, np.append(self.counts, other.counts), len(values))
        return self._trimmed(values, counts.astype(np.int64))

    def codes(self, readings: Iterable[float] = ()) -> list[float]:
        """What `find_codes` returns for the values that these are the extremes of."""
        doubtful = _is_customary(self.values) & ~np.isin(self.values, np.ravel(list(readings)))
        codes = []
        # From zero outwards, since a 999 that proves to be a reading brings 999.9 near.
        for at in sorted(np.flatnonzero(doubtful), key=lambda at: abs(self.values[at])):
            value, count = float(self.values[at]), int(self.counts[at])
            if _stands_apart(value, count, self.values[~doubtful], self.counts[~doubtful]):
                codes.append(value)
            else:
                doubtful[at] = False
        return sorted(codes)


def _is_customary(values: np.ndarray) -> np.ndarray:
    nearest = np.searchsorted(_CUSTOMARY, values).clip(max=len(_CUSTOMARY) - 1)
    return (_CUSTOMARY[nearest] == values) | (np.abs(values) >= _HUGE)


def _stands_apart(code: float, count: int, others: np.ndarray, counts: np.ndarray) -> bool:
    """Whether a value that occurs `count` times is too far from the others to be one of them."""
    size = abs(code)
    if not len(others):
        return code < 0 or code >= 9999
    if size >= _HUGE:  # Counts of molecules are as large, but are many different numbers.
        return bool(count > 1 or np.abs(others).max() < size / 1e6)
    # How far short of the code each of the nearest values stops: negative if it lies beyond.
    short = (code - others) * np.sign(code)
    nearest = np.argsort(short)[:_TAIL]
    short, counts = short[nearest], counts[nearest]
    if (near := short < size / 4).any():
        # A few stray values do not vouch for hundreds of equal negative ones.
        return bool(code < 0 and not near.all() and count > 20 * counts[near].sum())
    gap, spread, repeated = short[0], short[-1] - short[0], count >= 3
    if code < 0:
        return bool(repeated or gap > spread or gap > 2 / 3 * size)
    if code == 99:  # An ordinary number too, as a day's rain or a percentage.
        return bool(repeated and gap > max(2 * spread, size / 2))
    # Rain and particles have long upper tails, so a high value has to stand out more.
    return bool(gap > 3 / 4 * size or (gap > 2 * spread and (repeated or gap > size / 2)))
