"""The distribution of a site's value in each period, from its lasting and its passing errors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from zsr_dask.data.periods import Periods
from zsr_dask.stations.errors import DRAWS, Persistence, mean_and_deviation
from zsr_dask.training.predictor import Calibration, Distribution, Rows


class Hours(NamedTuple):
    """One site's model at each of its rows.

    Attributes
    ----------
    mean, centre : the prediction, and the mean of the distribution, which may differ by the loss
    loadings : over (row, independent part of the site's lasting error)
    widening : how many times as large as usual the passing error is
    """

    mean: np.ndarray
    centre: np.ndarray
    loadings: np.ndarray
    widening: np.ndarray


@dataclass(frozen=True)
class SiteDistribution(Distribution):
    """A site's values in some periods, with its lasting errors kept apart from the passing ones.

    Attributes
    ----------
    mean, centre : the prediction, and the mean of the distribution
    loadings : over (period, independent part of the lasting error). These do not average out
    deviation : the standard deviation of the passing error
    shape : the errors that stations made in such periods, and the value to look them up by.
        Without it the distribution is log-normal for a `ratio`, and else normal
    length : the time steps in a period
    """

    mean: np.ndarray
    centre: np.ndarray
    loadings: np.ndarray
    deviation: np.ndarray
    shape: tuple[Calibration, np.ndarray] | None
    floor: float | None
    ratio: bool
    persistence: Persistence | None = None
    length: float = 1.0

    @classmethod
    def of(
        cls,
        hours: Hours,
        rows: Rows,
        periods: Periods,
        errors: dict[str, Calibration],
        persistence: Persistence,
        floor: float | None,
        ratio: bool,
    ) -> Self:
        """From the model at each row, and the stations' `errors` by "time" and by period."""
        bias, deviation = mean_and_deviation(errors["time"], hours.centre) * hours.widening
        columns = np.vstack([bias, deviation**2, hours.widening, hours.loadings.T])
        bias, variance, widening, *loadings = periods.means(rows.series(columns, periods))
        mean, centre = periods.values(rows.series(np.array([hours.mean, hours.centre]), periods))
        means = Hours(mean, centre, np.transpose(loadings), widening)
        model = errors, persistence, floor, ratio
        return cls.of_means(means, lambda: (bias, variance), periods, *model)

    @classmethod
    def of_means(
        cls,
        means: Hours,
        passing: Callable[[], tuple[np.ndarray, np.ndarray]],
        periods: Periods,
        errors: dict[str, Calibration],
        persistence: Persistence,
        floor: float | None,
        ratio: bool,
    ) -> Self:
        """From the model's means over (..., period). Several sites' periods are laid end to end.

        `passing` gives the means of the bias and of the variance of each time's passing error.
        """
        mean, centre, loadings, widening = means
        step = persistence.step if periods.step is None else periods.step / pd.Timedelta("1h")
        length = np.bincount(periods.codes, minlength=len(periods)) * step / persistence.step
        kind = "time" if length.max() <= 1 else str(periods.period)
        if calibration := errors.get(kind):
            bias, deviation = mean_and_deviation(calibration, centre) * widening
            # The peak of a smooth prediction is lower than the peak to expect.
            mean = mean + bias if kind == "max8h" else mean
        else:
            bias, variance = passing()
            window = np.minimum(length, 8 / persistence.step) if kind == "max8h" else length
            deviation = np.sqrt(variance * persistence.of_mean(window))
        return cls(
            np.ravel(mean if floor is None else np.maximum(mean, floor)),
            np.ravel(centre + bias),
            loadings.reshape(centre.size, -1),
            deviation.ravel(),
            (calibration, centre.ravel()) if calibration else None,
            floor,
            ratio,
            persistence,
            max(length.max(), 1),
        )

    def __getitem__(self, periods: np.ndarray) -> Self:
        return replace(
            self,
            mean=self.mean[periods],
            centre=self.centre[periods],
            loadings=self.loadings[periods],
            deviation=self.deviation[periods],
            shape=self.shape and (self.shape[0], self.shape[1][periods]),
        )

    @property
    def site_variance(self) -> np.ndarray:
        return (self.loadings**2).sum(axis=1)

    @property
    def variance(self) -> np.ndarray:
        return self.site_variance + self.deviation**2 + 1e-100

    def _normal(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and deviation, as columns: of the value or, for a ratio, of its logarithm."""
        if not self.ratio:
            return self.centre[:, None], np.sqrt(self.variance)[:, None]
        centre = np.maximum(self.centre, 0.2 * np.sqrt(self.variance))[:, None]
        variance = np.log1p(self.variance[:, None] / centre**2)
        return np.log(centre) - variance / 2, np.sqrt(variance)

    def quantile(self, q: np.ndarray) -> np.ndarray:
        normal = ndtri(q.clip(1e-5, 1 - 1e-5))
        if self.shape is None:
            mean, deviation = self._normal()
            values = np.exp(mean + deviation * normal) if self.ratio else mean + deviation * normal
            return values if self.floor is None else np.maximum(values, self.floor)
        calibration, at = self.shape
        bias, deviation = mean_and_deviation(calibration, at)[..., None]
        passing = (calibration.errors(at, q) - bias) / np.maximum(deviation, 1e-100)
        # The more of the variance is the site's, the more normal is the sum.
        standard = passing + (self.site_variance / self.variance)[:, None] * (normal - passing)
        values = self.centre[:, None] + np.sqrt(self.variance)[:, None] * standard
        return calibration.censored(values, at, q)

    def exceedance(self, thresholds: np.ndarray) -> np.ndarray:
        if self.shape is not None:
            return super().exceedance(thresholds)
        mean, deviation = self._normal()
        limits = np.log(thresholds.clip(1e-300)) if self.ratio else thresholds
        below_floor = thresholds < (-np.inf if self.floor is None else self.floor)
        return np.maximum(ndtr((mean - limits) / deviation), below_floor)

    def count_quantile(self, thresholds: np.ndarray, q: np.ndarray) -> np.ndarray:
        return np.quantile(self.counts(thresholds), q, axis=1, method="inverted_cdf").T.astype(
            float
        )

    def counts(self, thresholds: np.ndarray) -> np.ndarray:
        """Draws of the number of periods above each threshold, over (threshold, draw).

        They come from a Gaussian copula, so that each period keeps its own chance.
        """
        assert self.persistence
        site = np.random.default_rng(1).standard_normal((DRAWS, self.loadings.shape[1]))
        passing = self.persistence.draws(len(self.mean), self.length)
        latent = (site @ self.loadings.T + self.deviation * passing) / np.sqrt(self.variance)
        chances = self.exceedance(thresholds).T
        return np.array([(latent > -ndtri(chance)).sum(axis=1) for chance in chances])
