"""Estimating a site's series from its neighbours' readings, and learning their covariance.

`readings` is (neighbour, time), with gaps. A time without any reading gives NaN.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize

from zsr_dask._archive import archived

# The share of the nugget that is the instrument's, and so not shared even at one place.
_INSTRUMENT = 0.3
# The precision of the prior on the logarithms of the covariance's parameters.
_PRIOR = 0.02
# Readings that stay in the processor's cache while they are worked on.
_SPAN = 2**15


def _spans(readings: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Spans of time, each with its readings in double precision, 0 at a gap, and the gaps."""
    step = max(1, _SPAN // max(len(readings), 1))
    for span in (slice(start, start + step) for start in range(0, readings.shape[1], step)):
        values = readings[:, span].astype(float)
        gaps = np.isnan(values)
        values[gaps] = 0
        yield span, values, gaps


def inverse_distance(
    readings: np.ndarray,
    away: np.ndarray,
    power: float,
    counts: np.ndarray | float = 1,
    adjustment: np.ndarray | None = None,
) -> np.ndarray:
    """The mean weighted by 1/distance^power. A neighbour at distance 0 takes all the weight.

    Each of `counts` instruments at one place gets its share of that place's weight. With each
    neighbour's level and gain in `adjustment`, a second row has that of (reading − level) / gain.
    """
    relative = np.maximum(away / (away.max(initial=0) or 1), 1e-12)
    weights = np.exp(np.minimum(-power * np.log(relative), 600)) / counts
    levels, gains = (0, 1) if adjustment is None else adjustment.T
    on_values, on_present = (np.array([weights, weights * x / gains]) for x in (1, levels))
    sums, (total, shift) = np.empty((2, 2, readings.shape[1]))
    for span, values, gaps in _spans(readings):
        sums[:, span], (total[span], shift[span]) = on_values @ values, on_present @ (1.0 - gaps)
    sums[1] -= shift
    return sums[0 if adjustment is None else slice(None)] / np.where(total > 0, total, np.nan)


def kriging_weights(
    present: np.ndarray,
    between: np.ndarray,
    to_site: np.ndarray,
    at_site: float,
    ordinary: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Kriging's weights over (neighbour, time), and its variance at each time.

    `between`, `to_site` and `at_site` are covariances. Ordinary kriging's weights sum to 1, and
    simple kriging's are for values of mean 0. Hours with the same neighbours up share one solution,
    which comes from the inverse for all of them by taking out those that are down.
    """
    count = len(to_site)
    _, first, pattern = np.unique(2.0 ** np.arange(count) @ present, True, True)
    system = np.pad(between, (0, 1), constant_values=ordinary)
    system[-1, -1] = not ordinary
    inverse, wanted = np.linalg.inv(system), np.append(to_site, ordinary)
    weights, down = np.tile(inverse @ wanted, (len(first), 1)), ~present.T[first]
    missing = down.sum(axis=1)
    for size in np.unique(missing[missing > 0]):
        own = np.flatnonzero(missing == size)
        if size == count:
            weights[own] = np.nan if ordinary else 0
            continue
        out = down[own].nonzero()[1].reshape(-1, size)
        excess = np.take_along_axis(weights[own], out, axis=1)[..., None]
        removed = np.zeros((len(own), count + 1))
        solved = np.linalg.solve(inverse[out[:, :, None], out[:, None, :]], excess)
        np.put_along_axis(removed, out, solved[..., 0], axis=1)
        weights[own] -= removed @ inverse
    variance = np.maximum(at_site - weights @ wanted, 0)
    return (weights[:, :-1] * ~down).T[:, pattern], variance[pattern]


def krige(
    readings: np.ndarray,
    adjustment: np.ndarray,
    between: np.ndarray,
    to_site: np.ndarray,
    at_site: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Ordinary kriging of the readings, and of (reading − level) / gain; and its variance.

    `adjustment` has each neighbour's level and gain. The other arguments are covariances.
    """
    patterns, (levels, gains) = 1 << np.arange(len(readings)), adjustment.T
    codes = np.zeros(readings.shape[1], int)
    for bit, own in zip(patterns, readings, strict=True):
        codes[np.flatnonzero(np.isnan(own))] += bit
    # Hours with the same neighbours down share one solution.
    pattern, distinct = pd.factorize(codes)
    present = distinct & patterns[:, None] == 0
    weights, variance = kriging_weights(present, between, to_site, at_site)
    weights = np.ascontiguousarray(weights.T)
    sums, factors = np.empty((2, len(codes))), np.array([np.ones(len(gains)), 1 / gains])
    for span, values, _ in _spans(readings):
        values *= weights.take(pattern[span], axis=0).T
        sums[:, span] = factors @ values
    return sums[0], sums[1] - (weights @ (levels / gains))[pattern], variance[pattern]


def levels_and_gains(readings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each station, a and b such that (reading − a) / b is what an average one would read.

    Each is compared with the network's common signal in its own hours, so gaps bias neither.
    """
    present = ~np.isnan(readings)
    counts, values = present.sum(axis=1).clip(1), np.where(present, readings, 0)

    def moments(series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = (series * present).sum(axis=1) / counts
        return mean, np.sqrt(((series - mean[:, None]) ** 2 * present).sum(axis=1) / counts)

    mean, spread = moments(values)
    levels, gains = np.zeros(len(readings)), np.ones(len(readings))
    for _ in range(4):
        neutral = (values - levels[:, None]) / gains[:, None] * present
        common = neutral.sum(axis=0) / present.sum(axis=0).clip(1)
        usual, usual_spread = moments(common[None])
        if (varying := usual_spread * spread > 0).any():
            ratio = spread[varying] / usual_spread[varying]
            gains[varying] = np.clip(ratio / ratio.mean(), 0.25, 4)
        levels = mean - gains * usual
        levels -= gains * levels.mean() / gains.mean()
    return levels, gains


class Separation(NamedTuple):
    """Between two sets of sites: their distance, and their squared difference in each group."""

    distance: np.ndarray
    differences: np.ndarray


@archived("Covariance")
@dataclass(frozen=True)
class Covariance:
    """The covariance of two sites' readings in one hour, once their levels and gains are off.

    It is a nugget, a term that decays exponentially in distance and in side information together,
    and a smooth term in distance. `reaches` has the two distances, and `unlike` the weight of each
    group of side columns.
    """

    nugget: float
    sills: np.ndarray
    reaches: np.ndarray
    unlike: np.ndarray

    @property
    def variance(self) -> float:
        return float(self.nugget + self.sills.sum())

    def __call__(self, apart: Separation, one_place: np.ndarray) -> np.ndarray:
        """Between different instruments. Those at one place share most of the nugget."""
        rough = np.sqrt((apart.distance / self.reaches[0]) ** 2 + apart.differences @ self.unlike)
        smooth = apart.distance / self.reaches[1]
        terms = self.sills[0] * np.exp(-rough) + self.sills[1] * np.exp(smooth**2 / -2)
        return terms + (1 - _INSTRUMENT) * self.nugget * one_place

    @classmethod
    def fit(cls, readings: np.ndarray, apart: Separation) -> "Covariance":
        """Maximise the restricted likelihood of the stations' mean squared differences."""
        m, present = len(readings), (~np.isnan(readings)).astype(float)
        values = np.nan_to_num(readings - np.nansum(readings, axis=0) / present.sum(axis=0).clip(1))
        squares, shared = values**2 @ present.T, present @ present.T
        halves = (squares + squares.T - 2 * values @ values.T) / (2 * shared.clip(1))
        others = ~np.eye(m, dtype=bool)
        measured = others & (shared >= min(20, shared[others].max(initial=0))) & (shared > 0)
        unit = float(halves[measured].mean()) if measured.any() else 0.0
        spacing = float(np.median(apart.distance[others])) if m > 1 else 0.0
        groups = apart.differences.shape[-1]
        start = np.log([0.2, 0.6, 0.6, 1, 1, *[0.05] * groups])

        def covariance(logs: np.ndarray, unit: float = 1.0) -> "Covariance":
            own = np.exp(logs)
            return cls(float(own[0] * unit), own[1:3] * unit, own[3:5] * (spacing or 1), own[5:])

        def loss(logs: np.ndarray) -> float:
            model = covariance(logs)
            matrix = np.where(others, model(apart, np.zeros(1)), model.variance)
            factor = cho_factor(matrix, check_finite=False)
            inverse = cho_solve(factor, np.eye(m), check_finite=False)
            ones = inverse.sum(axis=0)
            # Stations that never ran together differ as the model expects.
            seen = np.where(measured, halves / unit, model.variance - matrix)
            misfit = -np.vdot(inverse - np.outer(ones, ones) / ones.sum(), seen)
            size = 2 * np.log(factor[0].diagonal()).sum() + np.log(ones.sum())
            # The prior matters where stations are too few to tell the terms apart.
            return float(size + max(misfit, 0) + _PRIOR * np.sum((logs - start) ** 2))

        if m < 3 or not unit > 0:
            return covariance(start, unit or 1.0)
        bounds = [(value - 6, value + 5) for value in start]
        found = minimize(
            loss, start, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-7, "eps": 1e-5}
        )
        return covariance(found.x, unit)
