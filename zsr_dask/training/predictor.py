"""What training returns: coefficients that give a mean and, if they can, a distribution."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from zsr_dask._archive import archived
from zsr_dask.data.loading import TimeAxis
from zsr_dask.data.periods import Periods
from zsr_dask.data.rows import TrainingSet
from zsr_dask.data.sites import Sites
from zsr_dask.kernels.features import strips
from zsr_dask.solvers.blocks import (
    Arrays,
    Pass,
    Program,
    RowBlock,
    RowMap,
    bounds_of_runs,
    sum_by_target,
    weighted_sums,
)

PROBABILITIES = np.linspace(0, 1, 1001)
_MOST_BINS, _LEAST_ROWS = 12, 400


@dataclass(frozen=True, eq=False)
class Rows:
    """Complete rows to predict.

    Attributes
    ----------
    x : the features, as (row, column), in the data's units
    sites, targets : some sites, and for each row the number of its site among them
    extra : any columns that are no features, as (column, row)
    times : each row's position on the time axis, if there is one
    clock : each row's time, as hours since 1970 or as a plain index, if it is known
    """

    x: np.ndarray
    sites: Sites
    targets: np.ndarray
    extra: np.ndarray | None = None
    times: np.ndarray | None = None
    clock: np.ndarray | None = None

    @classmethod
    def of(cls, block: RowBlock, sites: Sites, clock: np.ndarray | None = None) -> "Rows":
        """A block's rows. `clock` is that of the whole time axis."""
        clock = None if clock is None else clock[block.times]
        return cls(block.features(), sites, block.row_targets(), block.extra, block.times, clock)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Any) -> "Rows":
        extra = None if self.extra is None else self.extra[:, rows]
        times, clock = (None if part is None else part[rows] for part in (self.times, self.clock))
        return Rows(self.x[rows], self.sites, self.targets[rows], extra, times, clock)

    @property
    def side(self) -> np.ndarray:
        """Each row's encoded side information."""
        return self.sites.side[self.targets]

    def series(self, values: np.ndarray, periods: Periods) -> np.ndarray:
        """One site's values, over (..., row), laid out on the time axis with NaN in the gaps."""
        laid = np.full((*values.shape[:-1], len(periods.time)), np.nan)
        laid[..., self.times] = values
        return laid


class Distribution(ABC):
    """The distribution of one site's value in each of some periods.

    Arrays have a row for each period, which is NaN if the period has too few complete rows.
    """

    mean: np.ndarray

    @abstractmethod
    def quantile(self, q: np.ndarray) -> np.ndarray:
        """The values that are not passed with these probabilities, with a column for each."""

    def exceedance(self, thresholds: np.ndarray) -> np.ndarray:
        """The chance of being above each threshold, with a column for each."""
        grid = np.concatenate([[0, 0.001, 0.003], np.linspace(0.01, 0.99, 50), [0.997, 0.999, 1]])
        values, rows = np.sort(self.quantile(grid), axis=1), np.arange(len(self.mean))
        chances = np.empty((len(rows), len(thresholds)))
        for column, threshold in enumerate(thresholds):
            count = (values <= threshold).sum(axis=1)
            above = count.clip(1, len(grid) - 1)
            low, high = values[rows, above - 1], values[rows, above]
            part = np.clip((threshold - low) / np.maximum(high - low, 1e-100), 0, 1)
            below = grid[above - 1] + part * np.diff(grid)[above - 1]
            chances[:, column] = np.where(count == len(grid), 0, 1 - below)
        return chances

    def count_quantile(self, thresholds: np.ndarray, q: np.ndarray) -> np.ndarray:
        """Quantiles of the number of periods above each threshold, as (threshold, q)."""
        raise ValueError(
            "An interval for a count needs to know how a site's errors go together. Use AutoDSIL, "
            "or DSIL without a side_scale, or leave level out."
        )


class Predictor(ABC):
    """What a model's `solve` returns: a trained function of features and side information.

    It is small, and never changes. A subclass writes `mean`, which is given `rows`: their features
    `rows.x` as (row, column), and their encoded side information `rows.side`. `Estimator` shows a
    whole model.

    Examples
    --------
    >>> class Constant(Predictor):
    ...     def mean(self, rows):
    ...         return np.full(len(rows), 40.0)
    >>> Constant().has_distribution("year")
    False
    """

    converged: bool = True
    # False for one that holds code, which no file may.
    storable = True

    @abstractmethod
    def mean(self, rows: Rows) -> np.ndarray:
        """The prediction for each row."""

    def has_distribution(self, period: str | None) -> bool:
        """Whether `distribution` can be had for this period, or with None for each time."""
        return False

    def distribution(self, rows: Rows, periods: Periods) -> Distribution:
        """The distribution in each period, from the rows of one site."""
        raise NotImplementedError

    def check_periods(self, periods: Periods) -> None:
        """Refuse periods that it knows too little of."""
        if self.inner is not None:
            self.inner.check_periods(periods)

    def had_campaign(self, site: Sites) -> bool:
        """Whether it has learned from one site's own readings since it was trained."""
        return self.inner is not None and self.inner.had_campaign(site)

    def applicability(self, sites: Sites) -> pd.DataFrame | None:
        """The table of `Estimator.applicability`, if it has its own measure of how sites differ."""
        return None if self.inner is None else self.inner.applicability(sites)

    def widening(self, rows: Rows) -> np.ndarray:
        """How many times as large as usual each row's error is, for lack of some input."""
        return np.ones(len(rows))

    @property
    def inner(self) -> "Predictor | None":
        """The predictor that this one builds on, if any."""
        return None

    @property
    def innermost(self) -> Any:
        """The solver's own predictor, without what the options put around it."""
        return self if self.inner is None else self.inner.innermost

    @property
    def family(self) -> Hashable:
        """Equal for predictors that share the costly part of predicting."""
        return id(self)

    def means(self, family: Sequence[Any], rows: Rows) -> np.ndarray:
        """As `mean`, with a column for each of some predictors of this one's family."""
        return np.column_stack([one.mean(rows) for one in family])

    def squared_errors(self, test: TrainingSet, family: Sequence[Any]) -> Program[np.ndarray]:
        """Each test target's sum of squared errors, with a column for each of the family."""
        (errors,) = yield Pass(partial(_squared_errors, family, test.sites, test.time))
        return errors


# A candidate that fails leaves its error in place of a predictor.
Outcome = Predictor | Exception


def _squared_errors(
    family: Sequence[Predictor], sites: Sites, time: TimeAxis, blocks: Sequence[RowBlock]
) -> Arrays:
    by_cell, clock = [], time.clock
    for block in blocks:
        predicted = family[0].means(family, Rows.of(block, sites, clock))
        errors = np.square(predicted - block.y[:, None])
        by_cell.append((weighted_sums(errors.T, block.weights(), block.bounds),))
    return sum_by_target(blocks, by_cell)


class LinearPredictor(Predictor):
    """A predictor that is linear in the features at each site, so moments can score it."""

    @abstractmethod
    def lines(self, side: np.ndarray) -> np.ndarray:
        """For each row of side information, the coefficients on (1, x) in the data's units."""

    def mean(self, rows: Rows) -> np.ndarray:
        return self.means([self], rows)[:, 0]

    @property
    def family(self) -> Hashable:
        return LinearPredictor

    def means(self, family: Sequence[Any], rows: Rows) -> np.ndarray:
        return by_site(rows, [one.lines for one in family], np.asarray)

    def squared_errors(self, test: TrainingSet, family: Sequence[Any]) -> Program[np.ndarray]:
        yield from ()
        return np.column_stack(
            [test.moments.squared_errors(one.lines(test.side)) for one in family]
        )


def by_site(
    rows: Rows, lines: Sequence[Callable[[np.ndarray], np.ndarray]], features: RowMap
) -> np.ndarray:
    """(1, features(x)) times its site's line, for each row and each function from side to lines."""
    bounds = bounds_of_runs(rows.targets)
    present, site = np.unique(rows.targets[bounds[:-1]], return_inverse=True)
    coef = np.stack([line(rows.sites.side[present]) for line in lines], axis=2)
    products, site = np.empty((len(rows), len(lines))), np.repeat(site, np.diff(bounds))
    order = None if len(present) == len(bounds) - 1 else np.argsort(site, kind="stable")
    for strip in strips(len(rows), coef.shape[1]):
        at = strip if order is None else order[strip]
        z, own = features(rows.x[at]), site[at]
        if 16 * len(runs := bounds_of_runs(own)) > len(own):
            products[at] = np.einsum("ij,ijk->ik", z, coef[own, 1:]) + coef[own, 0]
        else:
            each = ((z[start:stop], coef[own[start]]) for start, stop in pairwise(runs))
            products[at] = np.concatenate([part @ line[1:] + line[0] for part, line in each])
    return products


@archived("Calibration")
@dataclass(frozen=True)
class Calibration:
    """The quantiles of held-out errors, as (bin, probability), in bins of the predicted value.

    Errors grow with the level of pollution, so one width would be too wide for clean hours and too
    narrow for episodes. `least` is 0 for an output that is never negative. With the network's
    readings, errors are in units of the kriging's spread, which is the extra column `spread` and
    was mostly under `usual_spread`. `at_least` has each bin's share of readings that were exactly
    the least, as rain is on a dry day.
    """

    centres: np.ndarray
    quantiles: np.ndarray
    least: float | None
    targets: int
    spread: int | None = None
    usual_spread: float = 0.0
    at_least: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        predicted: np.ndarray,
        errors: np.ndarray,
        targets: np.ndarray,
        least: float | None,
        at_least: np.ndarray | None = None,
    ) -> "Calibration":
        """From rows' predictions, errors and targets, which count equally.

        `at_least` marks the rows whose reading was exactly `least`.
        """
        _, own, counts = np.unique(targets, return_inverse=True, return_counts=True)
        bins = int(np.clip(len(predicted) // _LEAST_ROWS, 1, _MOST_BINS))
        number = np.searchsorted(np.quantile(predicted, np.arange(1, bins) / bins), predicted)
        centres, quantiles, shares = [], [], []
        for rows in (number == one for one in np.unique(number)):
            options: Any = {"weights": 1 / counts[own[rows]], "method": "inverted_cdf"}
            centres.append(np.median(predicted[rows]))
            quantiles.append(np.quantile(errors[rows], PROBABILITIES, **options))
            shares.append(0.0 if at_least is None else at_least[rows].mean())
        censored = np.array(shares) if any(shares) else None
        return cls(np.array(centres), np.array(quantiles), least, len(counts), at_least=censored)

    def censored(self, values: np.ndarray, predicted: np.ndarray, q: np.ndarray) -> np.ndarray:
        """Quantiles over (prediction, q), set to the least value as often as stations read it."""
        if self.least is None:
            return values
        if self.at_least is not None:
            chance = np.interp(predicted, self.centres, self.at_least)[:, None]
            values = np.where((q < chance) & ~np.isnan(values), self.least, values)
        return np.maximum(values, self.least)

    def errors(self, predicted: np.ndarray, q: np.ndarray) -> np.ndarray:
        """The quantiles of the error, as (prediction, q)."""
        by_bin = np.array([np.interp(q, PROBABILITIES, own) for own in self.quantiles])
        return np.column_stack([np.interp(predicted, self.centres, own) for own in by_bin.T])

    def in_units_of(self, column: int | None, spreads: np.ndarray) -> "Calibration":
        """For errors that were divided by these values of an extra column."""
        return replace(self, spread=column, usual_spread=float(np.quantile(spreads, 0.75)))

    def units(self, rows: Rows) -> np.ndarray:
        """What each row's error is multiplied by."""
        if self.spread is None or rows.extra is None:
            return np.ones(len(rows))
        # A model may beat kriging's variance, but not the part that comes of losing neighbours.
        variance = rows.extra[self.spread] ** 2
        shortfall = max(1 / max(np.mean(self.quantiles[:, 1:-1] ** 2), 1e-6) - 1, 0)
        return np.sqrt(variance + shortfall * np.maximum(variance - self.usual_spread**2, 0))


@dataclass(frozen=True)
class Calibrated(Predictor):
    """A predictor whose distribution at each time is that of its errors at held-out stations."""

    fit: Predictor
    calibration: Calibration

    @property
    def inner(self) -> Predictor:
        return self.fit

    def mean(self, rows: Rows) -> np.ndarray:
        return self.fit.mean(rows)

    def has_distribution(self, period: str | None) -> bool:
        return period is None or self.fit.has_distribution(period)

    def distribution(self, rows: Rows, periods: Periods) -> Distribution:
        if not periods.are_times or self.had_campaign(rows.sites):
            return self.fit.distribution(rows, periods)
        values = np.array([self.mean(rows), self.calibration.units(rows)])
        mean, spread = rows.series(values, periods)
        return _AroundMean(mean, spread, self.calibration)


@dataclass(frozen=True)
class _AroundMean(Distribution):
    mean: np.ndarray
    spread: np.ndarray
    calibration: Calibration

    def quantile(self, q: np.ndarray) -> np.ndarray:
        values = self.mean[:, None] + self.spread[:, None] * self.calibration.errors(self.mean, q)
        return self.calibration.censored(values, self.mean, q)
