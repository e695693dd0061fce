"""The network's slow level m(t): what the response leaves of its rise or fall over the years."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from zsr_dask._archive import archived
from zsr_dask.data.periods import group_sums
from zsr_dask.kernels.features import Scaling
from zsr_dask.stations import priors

YEAR = 8766.0
MONTH = YEAR / 12
# Times of year are told apart to within five days.
_SEASONS = 73


def seasons_of(clock: np.ndarray) -> np.ndarray:
    """A mask of the times of year that these times fall in."""
    return np.bincount(_season(clock), minlength=_SEASONS) > 0


def _season(clock: np.ndarray) -> np.ndarray:
    return (clock / YEAR % 1 * _SEASONS).astype(int) % _SEASONS


def strangeness(seen: np.ndarray, clock: np.ndarray) -> np.ndarray:
    """From 0 to 1: how much of its seasonal variance each time keeps, given the seasons `seen`."""
    if seen.all():
        return np.zeros(clock.shape)
    steps = np.abs(np.arange(_SEASONS)[:, None] - np.flatnonzero(seen))
    days = np.minimum(steps, _SEASONS - steps).min(axis=1) * 365 / _SEASONS
    beyond = (days - priors.SEASON_START).clip(0) / priors.SEASON_DAYS
    return -np.expm1(-(beyond**2))[_season(clock)]


def _kernels(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The random walk's and the slope's covariance, each for a variance of 1 in a year."""
    apart, years = np.abs(a[..., None] - b[..., None, :]) / priors.TREND_YEARS, priors.TREND_YEARS
    return np.exp(-apart) * np.array([np.full(apart.shape, years / 2), years**2 * (1 + apart)])


def _shared_by_months(years: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An annual cycle's covariance, and what makes a year's anomalies sum to 0, per unit variance.

    The second keeps a whole year's level as it was measured.
    """
    angles = 2 * np.pi * (years[:, None] - years)
    return np.cos(angles) + np.cos(2 * angles) / 4, (years[:, None] // 1 == years // 1) / 12


class Sample(NamedTuple):
    """Some training rows: their readings, responses, stations and times.

    `functions`, over (row, function), are those in which the stations may depart from the response.
    """

    y: np.ndarray
    response: np.ndarray
    functions: np.ndarray
    stations: np.ndarray
    clock: np.ndarray


@archived("Trend")
@dataclass(frozen=True)
class Trend:
    """A Gaussian process in time: of the logarithm of a factor for an amount, or else of a shift.

    Attributes
    ----------
    years, values, noise : each training month's time in years since 1970, its measured level, and
        the variance of that level's own error, its anomaly included
    variances : of the random walk and of the slope
    cycle, anomaly : the variances of the annual cycle that is left, and of a month's anomaly
    usual : the stations' mean reading where the level is 0
    seen, unseen : the times of year that training saw, and the deviation of a season far from them
    in_readings : whether the network's readings already bring this level into the response
    measured_years : rows of a later or earlier year, what measurements have added to its level,
        and the share of its variance that they left
    """

    years: np.ndarray
    values: np.ndarray
    noise: np.ndarray
    variances: np.ndarray
    cycle: float
    anomaly: float
    usual: float
    seen: np.ndarray
    unseen: float
    in_readings: bool
    measured_years: np.ndarray = field(default_factory=lambda: np.empty((0, 3)))

    @classmethod
    def of(
        cls, sample: Sample, share: float, step: float, spread: float, ratio: bool, readings: bool
    ) -> "Trend":
        """From a sample that is this `share` of the rows, which are `step` hours apart.

        `spread` is the readings' standard deviation, as a share of their mean if `ratio`.
        """
        months, month = np.unique(sample.clock // MONTH, return_inverse=True)
        values, errors = _monthly_levels(_with_mean_shape(sample, month, ratio), month, ratio)
        counts = np.bincount(month)
        years = np.bincount(month, sample.clock) / counts / YEAR
        # The share of each month that was recorded, to the day.
        days = np.unique(sample.clock // max(step, 24), return_index=True)[1]
        recorded = np.bincount(month[days], minlength=len(months)) * max(step, 24) / MONTH
        recorded = recorded.clip(0.01, 1)
        cycles, centring = _shared_by_months(years)
        anomalies, cycle = np.diag(1 / recorded) - centring, (priors.LEFT_CYCLE * spread) ** 2
        sampling = errors.var() * (1 - share) / counts + 1e-6 * spread**2
        known = cycle * cycles + np.diag(sampling)
        kernels = np.array([*_kernels(years, years), anomalies])
        variances = _posterior_variances(kernels, known, values, spread)
        level = np.average(np.exp(values), weights=counts) if ratio else 1.0
        unseen = spread * (priors.UNSEEN_WITH_READINGS if readings else priors.UNSEEN_SEASON)
        noise, seen = sampling + variances[2] / recorded, seasons_of(sample.clock)
        usual, shared = float(sample.y.mean() / level), (float(cycle), float(variances[2]))
        return cls(years, values, noise, variances[:2], *shared, usual, seen, unseen, readings)

    @cached_property
    def covers_a_year(self) -> bool:
        """Whether training saw enough of the year to show each station's seasons."""
        return bool(strangeness(self.seen, np.arange(_SEASONS) * YEAR / _SEASONS).max() < 0.3)

    def _prior(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        # The constant stands for the level that the sites' own levels are measured from.
        return np.tensordot(self.variances, _kernels(a, b), 1) + 1e3 * self.variances.sum()

    @property
    def _inverse(self) -> np.ndarray:
        cycles, centring = _shared_by_months(self.years)
        errors = np.diag(self.noise) + self.cycle * cycles - self.anomaly * centring
        return np.linalg.inv(self._prior(self.years, self.years) + errors)

    def of_years(self, clock: np.ndarray, column: int, otherwise: float) -> np.ndarray:
        """A column of `measured_years` at each time."""
        values = np.full(clock.shape, otherwise)
        for row in self.measured_years:
            values[(clock // YEAR == row[0]) & self.beyond(clock)] = row[column]
        return values

    def level(self, clock: np.ndarray) -> np.ndarray:
        """The posterior mean at these times."""
        knots = np.arange(clock.min() // MONTH - 1, clock.max() // MONTH + 2) + 0.5
        values = self._prior(knots / 12, self.years) @ (self._inverse @ self.values)
        return np.interp(clock, knots * MONTH, values)

    def variance(self, start: np.ndarray, end: np.ndarray, forecast: bool = False) -> np.ndarray:
        """The posterior variance of the level's mean over each span, less the record's mean.

        For a `forecast`, only the part of a span that lies beyond the record counts.
        """
        clock = np.linspace(start, end, 25)[1::2].T
        years, weights = clock / YEAR, (self.beyond(clock) | (not forecast)) / 12
        share, record = weights.sum(axis=1), self._prior(self.years, self.years).mean(axis=0)
        cross = np.einsum("st,stm->sm", weights, self._prior(years, self.years))
        prior = np.einsum("st,stu,su->s", weights, self._prior(years, years), weights)
        prior += share**2 * record.mean() - 2 * share * cross.mean(axis=1)
        cross -= share[:, None] * record
        left = (prior - (cross @ self._inverse * cross).sum(axis=1)).clip(0)
        return left * self.of_years((start + end) / 2, 2, 1.0)

    def doubt(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """The variance that a forecast of the level, and any season that training never saw, add
        to each span. Within the record, the stations' own errors hold all that the level misses."""
        if len(start) > 12 and (end - start).max() < MONTH / 2:
            weeks = np.arange(start.min() // 168, start.max() // 168 + 2) * 168
            return np.interp(start, weeks, self._doubt(weeks, weeks))
        return self._doubt(start, end)

    def _doubt(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        clock = np.linspace(start, end, 25)[1::2]
        seasonal = (self.unseen * np.sqrt(strangeness(self.seen, clock)).mean(axis=0)) ** 2
        return seasonal + (self.variance(start, end, True) if self.beyond(clock).any() else 0)

    def beyond(self, clock: np.ndarray) -> np.ndarray:
        """Which of these times are over a month from the record, so that their level is a guess."""
        months = self.years * YEAR
        after = np.searchsorted(months, clock).clip(max=len(months) - 1)
        away = np.abs(clock - months[np.array([after, (after - 1).clip(0)])]).min(axis=0)
        return (away > MONTH) & (not self.in_readings)

    def with_years(self, rows: np.ndarray) -> "Trend":
        return replace(self, measured_years=rows)


def factor_and_shift(trend: Trend | None, clock: np.ndarray | None, ratio: bool) -> tuple[Any, Any]:
    """What takes a value to the network's level at these times: value · factor + shift."""
    if trend is None or trend.in_readings or clock is None or not len(clock):
        return np.ones(1), np.zeros(1)
    # Part of a year cannot tell a trend from a season.
    level = trend.of_years(clock, 1, 0.0) + (trend.level(clock) if trend.covers_a_year else 0)
    return (np.exp(level), np.zeros(1)) if ratio else (np.ones(1), level)


def _with_mean_shape(sample: Sample, month: np.ndarray, ratio: bool) -> Sample:
    """With the stations' mean shape in the response, as the differences within months show it.

    The shapes that are fitted later then leave each year's level as it is.
    """
    functions = Scaling.of(sample.functions).scaled(sample.functions)
    cell = pd.factorize(sample.stations * (month.max() + 1) + month)[0]
    columns = np.column_stack([_monthly_levels(sample, month, ratio)[1], functions])
    columns -= (group_sums(columns.T, cell, cell.max() + 1) / np.bincount(cell)).T[cell]
    products = columns.T @ columns + 1e-3 * len(cell) * np.eye(columns.shape[1])
    shape = functions @ np.linalg.solve(products[1:, 1:], products[1:, 0])
    return sample._replace(response=sample.response + shape * (sample.y.mean() if ratio else 1))


def _monthly_levels(
    sample: Sample, month: np.ndarray, ratio: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each month's level, fitted together with each station's, and each row's error as a level.

    A station that opened late is so compared with the others in its own months.
    """
    count = month.max() + 1
    cells, cell = np.unique(sample.stations * count + month, return_inverse=True)
    stations, months = np.unique(cells // count, return_inverse=True)[1], cells % count
    response = sample.response.clip(0) if ratio else sample.response
    sums = np.bincount(cell, sample.y if ratio else sample.y - response)
    sizes = np.bincount(cell, response if ratio else None) + 1e-100
    by_month = np.full(count, float(ratio))

    def fitted(groups: np.ndarray, others: np.ndarray) -> np.ndarray:
        if not ratio:
            return np.bincount(groups, sums - sizes * others) / np.bincount(groups, sizes)
        factors = np.bincount(groups, sums) / np.bincount(groups, sizes * others)
        return factors.clip(priors.LEAST_RATIO, 1 / priors.LEAST_RATIO)

    for _ in range(200):
        by_station, before = fitted(stations, by_month[months]), by_month
        by_month = fitted(months, by_station[stations])
        if np.abs(by_month - before).max() <= 1e-6 * np.abs(by_month).max():
            break
    at_station, in_month = by_station[stations[cell]], by_month[month]
    if ratio:
        errors = (sample.y / (at_station * in_month) - response) / sample.y.mean()
    else:
        errors = sample.y - response - at_station - in_month
    values = np.log(by_month) if ratio else by_month
    return values - np.average(values, weights=np.bincount(month)), errors


def _posterior_variances(
    kernels: np.ndarray, known: np.ndarray, values: np.ndarray, spread: float
) -> np.ndarray:
    """The posterior means of the walk's, the slope's and the anomalies' variances, on a grid."""
    scores = np.array(list(product([-2.0, -0.7, 0.7, 2.0], repeat=3)))
    medians, deviations = np.array([priors.WALK, priors.SLOPE, priors.ANOMALY]).T
    variances = (spread * medians * np.exp(deviations * scores)) ** 2
    deviance = (scores**2).sum(axis=1)
    for number, row in enumerate(variances):
        root = np.linalg.cholesky(np.tensordot(row, kernels, 1) + known + 100 * spread**2)
        deviance[number] += 2 * np.log(root.diagonal()).sum()
        deviance[number] += (np.linalg.solve(root, values) ** 2).sum()
    return softmax(-deviance / 2) @ variances
