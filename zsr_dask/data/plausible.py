"""Which values to believe: codes for a gap, impossible values, and the range that training saw."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
from numpy.typing import ArrayLike

from zsr_dask._archive import archived
from zsr_dask.data.features import Calendar
from zsr_dask.data.problem import Inputs
from zsr_dask.kernels.features import varies
from zsr_dask.solvers.blocks import Moments, RowBlock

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
_TAIL, _STRIDE = 10, 17


# A value is impossible if it is among the most extreme few of its station, and this many times as
# far from the median as all the rest. Episodes and floods are real, so the output gets more room.
_FEW, _FEATURE_GAP, _OUTPUT_GAP = 0.02, 4, 8


# Such a value is at least this many standard deviations from the mean.
_SUSPECT = 6


# A model follows a feature beyond training's range by this share of that range, and no further.
_MARGIN = 0.5
# Weather this many standard deviations outside a whole year's range is in other units.
_FAR = 8
# Fewer rows than this have shown little of their range, so the margin widens.
_FEW_ROWS = 100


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
        numbers = numbers[np.isfinite(numbers)]
        # Only values beyond a sample's tails can be in the tails, and the rest need no sorting.
        sample = np.unique(numbers[::_STRIDE])
        if len(sample := sample[~is_customary(sample)]) > 2 * _TAIL:
            low, high = sample[_TAIL - 1], sample[-_TAIL]
            kept = (numbers <= low) | (numbers >= high)
            for code in _CUSTOMARY[(low < _CUSTOMARY) & (high > _CUSTOMARY)]:
                kept |= numbers == code
            numbers = numbers[kept]
        return cls._trimmed(*np.unique(numbers, return_counts=True))

    @classmethod
    def _trimmed(cls, values: np.ndarray, counts: np.ndarray) -> "Extremes":
        keep = is_customary(values)
        others = np.flatnonzero(~keep)
        keep[others[:_TAIL]] = keep[others[-_TAIL:]] = True
        return cls(values[keep], counts[keep])

    def __add__(self, other: "Extremes") -> "Extremes":
        values, which = np.unique(np.append(self.values, other.values), return_inverse=True)
        counts = np.bincount(which, np.append(self.counts, other.counts), len(values))
        return self._trimmed(values, counts.astype(np.int64))

    def codes(self, readings: Iterable[float] = ()) -> list[float]:
        """What `find_codes` returns for the values that these are the extremes of."""
        doubtful = is_customary(self.values) & ~np.isin(self.values, np.ravel(list(readings)))
        codes = []
        # From zero outwards, since a 999 that proves to be a reading brings 999.9 near.
        for at in sorted(np.flatnonzero(doubtful), key=lambda at: abs(self.values[at])):
            value, count = float(self.values[at]), int(self.counts[at])
            if _stands_apart(value, count, self.values[~doubtful], self.counts[~doubtful]):
                codes.append(value)
            else:
                doubtful[at] = False
        return sorted(codes)


def code_error(name: str, code: float) -> ValueError:
    """The error for a Dataset that holds a code for a gap."""
    name = str(name)  # A NumPy string would be shown with its type.
    return ValueError(
        f"{name!r} holds {code:g}, which looks like a code for a gap. Make it NaN, as in "
        f"data.assign({{{name!r}: data[{name!r}].where(data[{name!r}] != {code:g})}}). If it is a "
        f"true value, set data[{name!r}].attrs[{NOT_CODES!r}] = [{code:g}]."
    )


def is_customary(values: np.ndarray) -> np.ndarray:
    """Which values are ones that agencies use as codes."""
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


def cell_extremes(block: RowBlock, moments: Moments) -> np.ndarray:
    """Each cell's least value, the least and the greatest that are not isolated, and its greatest.

    The array is over (cell, those four, column), and the output is the last column.
    """
    values, origin = block.values[1:], np.append(block.origin, 0)
    low, high = (
        end.reduceat(values, block.bounds[:-1], axis=1).T for end in (np.minimum, np.maximum)
    )
    extremes = np.stack([low, low, high, high], axis=1)
    variance = np.einsum("tii->ti", moments.scatter) / moments.weight[:, None]
    reach, mean = (
        _SUSPECT * np.sqrt(np.abs(variance)) + 1e-9 * np.abs(moments.mean),
        moments.mean - origin,
    )
    suspect = np.stack([mean - low, high - mean], axis=-1) > reach[..., None]
    for cell, column in np.argwhere(suspect.any(axis=-1)):
        own, gap = values[column, slice(*block.bounds[cell : cell + 2])], _gaps(len(values))[column]
        for end, sign in compress([(1, -1), (2, 1)], suspect[cell, column]):
            extremes[cell, end, column] = sign * _last_joined(sign * own, gap)
    return extremes + origin


def _last_joined(values: np.ndarray, gap: float) -> float:
    """The greatest value that is not isolated."""
    few, most = 2 + int(_FEW * len(values)), values.max()
    # With the median under `bound`, no gap can part the values of `tail`. That spares the sorting.
    bound = values.mean() + values.std() / 2
    below, tail = values <= bound, values >= bound + (most - bound) / gap
    if 2 * np.count_nonzero(below) > len(values) + 1 and np.count_nonzero(tail) >= few:
        return float(most)
    ordered = np.sort(values)
    top = ordered[-few:]
    away = top - ordered[len(values) // 2]
    jumps = (away[:-1] > 0) & (away[1:] > gap * away[:-1])
    return float(top[jumps.argmax()] if jumps.any() else most)


def _gaps(columns: int) -> np.ndarray:
    return np.append(np.full(columns - 1, _FEATURE_GAP), _OUTPUT_GAP)


def pooled_extremes(cells: np.ndarray) -> np.ndarray:
    """The extremes of several cells. A value isolated in one is sound if others come near it."""
    if not len(cells):
        return np.zeros(cells.shape[1:])
    low, high = cells[:, 1].min(axis=0), cells[:, 2].max(axis=0)
    room = (_gaps(len(low)) - 1) * (high - low) / 2
    least, most = cells[:, 0], cells[:, 3]
    low = np.where(least >= low - room, least, low).min(axis=0).clip(max=low)
    high = np.where(most <= high + room, most, high).max(axis=0).clip(min=high)
    return np.array([least.min(axis=0), low, high, most.max(axis=0)])


@archived("Limits")
@dataclass(frozen=True)
class Limits:
    """The range of a training set, with an entry for each feature column.

    `low` and `high` leave out impossible values. Features are clipped to `least` and `most` before
    a prediction, and these are equal for one that is ignored. A median further than `far` outside
    the range is refused. `floor` is 0 for an output that is never negative, noise aside.
    """

    low: np.ndarray
    high: np.ndarray
    least: np.ndarray
    most: np.ndarray
    far: np.ndarray
    floor: float | None

    @classmethod
    def of(cls, extremes: np.ndarray, total: Moments, inputs: Inputs, years: float) -> "Limits":
        """From the pooled extremes and moments of a record that spans some years."""
        (_, low, high, _), mean = extremes[..., :-1], total.mean[0]
        spread = np.sqrt(total.scatter[0].diagonal()[:-1].clip(0) / total.weight[0])
        rows = total.rows[0]
        middle, half = (low + high) / 2, (high - low) / 2
        constant = ~varies(middle, half**2)
        reach = np.where(constant, 0, half * (1 + 2 * (_MARGIN + _FEW_ROWS / rows)))
        # A record of a few weeks has seen less of the weather than a year's would have.
        far = np.minimum(spread, half) * _FAR / np.sqrt(np.clip(years, 0.04, 1))
        # So has one of a variable that is mostly at one end of its range, such as rain.
        far[constant | (np.minimum(mean[:-1] - low, high - mean[:-1]) < spread / 2)] = np.inf
        # An episode worse than any in training must pass from the network to the prediction.
        reach[inputs.marks(lambda feature: feature.uses_readings)] = np.inf
        cycle = unseen_annual_cycle(total, inputs)
        middle[cycle] = reach[cycle] = 0
        _, bottom, top, _ = extremes[:, -1]
        skewed = top - mean[-1] > 2 * (mean[-1] - bottom)
        floor = 0.0 if -bottom <= (0.05 if skewed else 0.01) * max(top, 0) else None
        # A warm climate's temperatures are all above 0 too, but nothing keeps them there.
        floor = None if rows < _FEW_ROWS / 4 or inputs.y in inputs.shifting else floor
        return cls(low, high, middle - reach, middle + reach, far, floor)

    def within(self, column: int, values: np.ndarray) -> np.ndarray:
        """Which of a feature's values lie in training's range. A gap does too."""
        low, high = self.low[column], self.high[column]
        rounding = 1e-6 * max(abs(low), abs(high))
        return ~((values < low - rounding) | (values > high + rounding))

    def check(self, column: int, name: str, values: np.ndarray) -> None:
        """Refuse a feature that holds a code for a gap, or that is plainly in other units."""
        low, high, far = self.low[column], self.high[column], self.far[column]
        beyond = values[(values < self.least[column]) | (values > self.most[column])]
        if not len(beyond):
            return
        if 2 * len(beyond) > np.count_nonzero(~np.isnan(values)):
            median, sizes = np.nanmedian(values), np.abs([low, high])
            # Height moves pressure a long way, but other units change a value's very size.
            resized = abs(median) > 2 * sizes.max() or (
                low * high > 0 and abs(median) < sizes.min() / 2
            )
            if max(low - median, median - high) > far * (1 if resized else 3):
                raise ValueError(
                    f"{name!r} is mostly near {median:.4g}, but in training it ran from {low:.4g} "
                    f"to {high:.4g}. Convert it to training's units, or train on such stations."
                )
        for code in find_codes(np.append(beyond, [low, high])):
            if code in beyond and abs(code) > 200 and self.most[column] > self.least[column]:
                raise code_error(name, code)


def unseen_annual_cycle(total: Moments, inputs: Inputs) -> list[int]:
    """The columns of the day of the year, if the rows cover too little of a year to learn it."""
    if not any(isinstance(feature, Calendar) for feature in inputs.features):
        return []
    columns = [inputs.feature_names.index(name) for name in ("day_sin", "day_cos")]
    covariance = total.scatter[0][np.ix_(columns, columns)] / total.weight[0]
    # This is 0.5 for whole years, 0.3 for nine months, and 0.1 for six.
    return columns if np.linalg.eigvalsh(covariance)[0] < 0.25 else []
