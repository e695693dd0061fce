"""How far a station's readings stray from its own model, and how long such errors last."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.optimize import nnls

from zsr_dask._archive import archived
from zsr_dask.data.features import decayed_sums
from zsr_dask.training.predictor import Calibration

# The lengths, in time steps, over which errors are averaged to see how they die down.
SPANS = 3 ** np.arange(12)
DRAWS = 400


@archived("Persistence")
@dataclass(frozen=True)
class Persistence:
    """The correlation of errors over time: a sum of exponential decays.

    `scales` are their lifetimes, in the same hours (or units of a plain index) as `step`, and
    `shares` their parts of the variance.
    """

    scales: np.ndarray
    shares: np.ndarray
    step: float

    @classmethod
    def of(cls, variances: np.ndarray, length: float, step: float) -> "Persistence":
        """From the variance of the mean error over each of `SPANS`, in records of some length."""
        seen = (SPANS == 1) | ((length / 2 >= SPANS) & (variances > 0))
        scales = np.append(0.01, 2 * 4.0 ** np.arange(9))
        scales = scales[scales <= max(length / 2, 1)]
        # A station's errors are measured about its own mean, which takes their slowest part away.
        expected = _of_mean(scales, SPANS[seen]) - _of_mean(scales, np.array([max(length, 2)]))
        weights = np.minimum(length / SPANS[seen], 30) ** 0.5
        wanted = variances[seen] / variances[0] if variances[0] > 0 else 1 / SPANS[seen]
        shares = nnls(expected * (weights / wanted)[:, None], weights)[0]
        # Errors do not stop at the length of the record: the next scale holds a little too.
        scales, shares = (
            np.append(scales, 4 * scales[-1]),
            np.append(shares, shares[1:][-2:].sum() / 4),
        )
        return cls(step * scales, shares / shares.sum(), step)

    def of_mean(self, counts: np.ndarray) -> np.ndarray:
        """The variance of a mean of so many consecutive errors, as a share of one error's."""
        return _of_mean(self.scales / self.step, counts) @ self.shares

    def correlation(self, apart: np.ndarray) -> np.ndarray:
        """The correlation of two errors that are this far apart in time."""
        terms = zip(self.scales, self.shares, strict=True)
        return sum(
            (share * np.exp(np.abs(apart) / -scale) for scale, share in terms if share), np.zeros(1)
        )

    def between(
        self, start: np.ndarray, end: np.ndarray, other_start: np.ndarray, other_end: np.ndarray
    ) -> np.ndarray:
        """The covariance of mean errors over two sets of spans, as a share of one error's variance.

        Leading axes count sites.
        """
        a, b = start[..., None], end[..., None]
        c, d = other_start[..., None, :], other_end[..., None, :]
        gaps, total = np.abs([b - c, a - d, a - c, b - d]), np.zeros(1)
        for scale, share in zip(self.scales, self.shares, strict=True):
            if share:
                # The lifetime in continuous time that gives a long mean of steps the same variance.
                life = self.step / 2 / np.tanh(self.step / 2 / scale)
                integrals = np.expm1(gaps / -life) + gaps / life
                total = total + share * life**2 * (integrals[:2].sum(0) - integrals[2:].sum(0))
        return total / ((b - a) * (d - c))

    def of_gaps(self, counts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """The variance that a mean gains by having only so many readings in a span of time."""
        zeros, lengths = np.zeros((len(lengths), 1)), lengths[:, None]
        return (self.of_mean(counts) - self.between(zeros, lengths, zeros, lengths)[:, 0, 0]).clip(
            0
        )

    def times(self, values: np.ndarray, clock: np.ndarray) -> np.ndarray:
        """Values over (..., time) times the errors' correlation matrix at these rising times."""
        total = np.zeros(values.shape)
        for scale, share in zip(self.scales, self.shares, strict=True):
            if scale < self.step / 10:
                total += share * values
            elif share:
                later = decayed_sums(values[..., ::-1], -clock[::-1], scale)[..., ::-1]
                total += share * (decayed_sums(values, clock, scale) + later - values)
        return total

    def draws(self, periods: int, length: float) -> np.ndarray:
        """Standard normal errors of consecutive means of `length` steps, as (draw, period)."""
        scales = self.scales / self.step
        shares = _of_mean(scales, np.array([length]))[0] * self.shares
        return _draws(tuple(scales / length), tuple(shares / shares.sum()), periods)


def _of_mean(scales: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Over (count, scale): the variance of a mean of an autoregressive series of variance 1."""
    n, rest = np.maximum(counts, 1)[:, None], -np.expm1(-1 / scales)
    return ((2 - rest) / rest + 2 * (1 - rest) * np.expm1(-n / scales) / (n * rest**2)) / n


# Every site of a map takes the same draws.
@lru_cache(maxsize=1)
def _draws(scales: tuple[float, ...], shares: tuple[float, ...], periods: int) -> np.ndarray:
    rng, total = np.random.default_rng(0), np.zeros((DRAWS, periods))
    for scale, share in zip(scales, shares, strict=True):
        noise = rng.standard_normal(total.shape)
        if scale > 0.1:
            noise[:, 1:] *= np.sqrt(-np.expm1(-2 / scale))
            noise = decayed_sums(noise, np.arange(periods, dtype=float), scale)
        total += np.sqrt(share) * noise
    return total


def span_sums(errors: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """For each of `SPANS`, the sum over rows of the squared mean error of the row's span."""
    sums = np.zeros(len(SPANS))
    for number, span in enumerate(SPANS[: np.searchsorted(SPANS, np.ptp(steps) + 1, "right")]):
        spans = (steps - steps.min()) // span
        sums[number] = (np.bincount(spans, errors) ** 2 / np.bincount(spans).clip(1)).sum()
    return sums


def mean_and_deviation(calibration: Calibration, predicted: np.ndarray) -> np.ndarray:
    """The mean and the standard deviation of the errors at these predictions."""
    inner = calibration.quantiles[:, 1:-1]
    by_bin = inner.mean(axis=1), inner.std(axis=1)
    return np.array([np.interp(predicted, calibration.centres, own) for own in by_bin])
