"""Predicting with a station effect: the shared response, a site's level and its shape.

For an amount, a reading is exp(ℓ + m) (f₀ + β·b) + e, and for any other quantity the sum of those
parts. Here f₀ is the shared response, m the network's slow level, ℓ the site's level, and
β its shape.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from zsr_dask._archive import archived
from zsr_dask._checks import listing
from zsr_dask.data.features import hours_of
from zsr_dask.data.periods import PERIODS, Periods
from zsr_dask.data.sites import Sites
from zsr_dask.stations import priors
from zsr_dask.stations.distribution import Hours, SiteDistribution
from zsr_dask.stations.errors import Persistence
from zsr_dask.stations.places import Places, SiteErrors
from zsr_dask.stations.shapes import Basis, Shapes
from zsr_dask.stations.shared import neutral_features
from zsr_dask.stations.trend import YEAR, Trend, factor_and_shift, strangeness
from zsr_dask.training.fitted import FittedModel
from zsr_dask.training.predictor import Calibration, Predictor, Rows

NO_EFFECT = (
    "The model has no station effect, which this needs. Fit AutoDSIL(), zsr.StationEffect(model), "
    "or DSIL without a side_scale, to a Problem that has stations at two places or more."
)


class Effect(Predictor):
    """A predictor that knows `places`, and so has a distribution for every period."""

    places: Places
    floor: float | None

    @property
    def ratio(self) -> bool:
        return self.places.evidence.ratio

    @property
    @abstractmethod
    def usual(self) -> float:
        """The long-term mean at a site whose level is 0."""

    def current(self, model: FittedModel) -> "Effect":
        """Itself. One that an earlier release saved gives its equivalent today."""
        return self

    def floored(self, values: np.ndarray) -> np.ndarray:
        return values if self.floor is None else np.maximum(values, self.floor)

    def at_level(self, values: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """The expected values at sites whose levels have this posterior."""
        return values * np.exp(mean + variance / 2) if self.ratio else values + mean

    def deviation(self, values: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """The standard deviation that this variance of level gives to some expected values."""
        return (
            values * np.sqrt(np.expm1(variance)) if self.ratio else np.sqrt(variance) + 0 * values
        )

    def has_distribution(self, period: str | None) -> bool:
        return True

    def had_campaign(self, site: Sites) -> bool:
        return bool(self.places.measured.find(site).item() >= self.places.measured.stations)

    def applicability(self, sites: Sites) -> pd.DataFrame | None:
        return self.places.applicability(sites)


def effect_of(model: FittedModel) -> Effect:
    """A model's station effect, or an error that says how to get one."""
    if not hasattr(model.unlimited, "current"):
        raise ValueError(NO_EFFECT)
    return model.unlimited.current(model)


@archived("SiteLevels")
@dataclass(frozen=True)
class SiteLevels(Effect):
    """The model of one value for each site, where the level is all that there is."""

    places: Places
    floor: float | None

    @property
    def usual(self) -> float:
        return float(self.places.evidence.measurements.response[0])

    def _posterior(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        present, site = np.unique(rows.targets, return_inverse=True)
        sites = rows.sites[present]
        level, variance = self.places.level(sites, self.places.measured.find(sites))
        mean = self.at_level(np.array(self.usual), level, variance)
        return mean[site], self.deviation(mean, variance)[site]

    def mean(self, rows: Rows) -> np.ndarray:
        return self.floored(self._posterior(rows)[0])

    def distribution(self, rows: Rows, periods: Periods) -> SiteDistribution:
        mean, deviation = rows.series(np.array(self._posterior(rows)), periods)
        parts = self.floored(mean), mean, deviation[:, None], 0 * mean
        return SiteDistribution(*parts, None, self.floor, self.ratio)


class SitePosterior(NamedTuple):
    """The posterior of some sites' levels and shapes, and more about those that were measured."""

    level: np.ndarray
    variance: np.ndarray
    shape: np.ndarray
    shape_covariance: np.ndarray
    measured: dict[int, SiteErrors]


@archived("EffectFit")
@dataclass(frozen=True)
class EffectFit(Effect):
    """A shared response `fit`, with each site's level and shape.

    Attributes
    ----------
    trend : the network's slow level as training left it, if the times are dates
    offset : the stations' average shape, but for its seasons. It is subtracted from a prediction,
        so that the shared response alone sets how an average site responds
    errors : the quantiles of stations' errors about their own models, by "time" and by period
    persistence : how long those errors last
    neutral : with the network's readings, what `neutral_columns` gives
    borrowing : the variance that a new site's level gains if its weather is borrowed
    """

    fit: Predictor
    basis: Basis
    places: Places
    trend: Trend | None
    offset: np.ndarray
    errors: dict[str, Calibration]
    persistence: Persistence
    neutral: tuple[int, ...] | None
    floor: float | None
    converged: bool
    borrowing: float = 0.0

    @property
    def inner(self) -> Predictor:
        return self.fit

    @property
    def usual(self) -> float:
        return float(self.basis.center[0])

    @property
    def shapes(self) -> Shapes:
        assert self.places.evidence.shapes
        return self.places.evidence.shapes

    @property
    def _of_means(self) -> Persistence:
        assert self.places.evidence.persistence
        return self.places.evidence.persistence

    @cached_property
    def updated_trend(self) -> Trend | None:
        """The trend, with what later measurements say of the years beyond the record."""
        return self.trend and self.trend.with_years(self.places.years)

    def parts(self, rows: Rows, trend: Trend | None) -> tuple[np.ndarray, np.ndarray]:
        """The shared response and the shape's functions at each row, at this slow level."""
        rows = replace(rows, x=neutral_features(self.neutral, rows.x, rows.extra))
        response = self.fit.mean(rows)
        factor, shift = factor_and_shift(trend, rows.clock, self.ratio)
        return response * factor + shift, self.basis(response, rows.x, rows.clock) * factor[:, None]

    def regression(self, rows: Rows, g: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The raw functions of a shape, and the readings, both with the slow level taken off."""
        factor, shift = factor_and_shift(self.trend, rows.clock, self.ratio)
        x = neutral_features(self.neutral, rows.x, rows.extra)
        return self.basis.raw((g - shift) / factor, x, rows.clock), (y - shift) / factor

    def widening(self, rows: Rows) -> np.ndarray:
        return self.errors["time"].units(rows) * self.fit.widening(rows)

    def check_periods(self, periods: Periods) -> None:
        if not self.trend or self.trend.in_readings or periods.period not in ("month", "year"):
            return
        time = pd.DatetimeIndex(periods.time)
        unseen = strangeness(self.trend.seen, hours_of(time)) > 0.5
        if (periods.means(unseen[None].astype(float)) > priors.MOST_UNSEEN).any():
            raise ValueError(
                f"Training saw no season like {listing(time[unseen].month_name().unique(), 12)}, "
                f"so weather alone gives no {PERIODS[periods.period]} there. Train on a record "
                "that covers those months, or add NetworkReadings()."
            )

    def posterior(self, sites: Sites) -> SitePosterior:
        numbers, seasons = self.places.measured.find(sites), slice(self.basis.seasons)
        level, variance = self.places.level(sites, numbers)
        variance = variance + self.borrowing * (sites.borrowed & (numbers < 0))
        shape, covariance = self.shapes.at(sites, numbers)
        known = np.flatnonzero(numbers >= 0).tolist()
        measured = {n: self.places.site_errors(numbers[n]) for n in known}
        for site, errors in measured.items():
            # Means teach the seasons, and nothing else of a shape.
            taught = errors.site.seasons.T @ errors.weights
            shape[site, seasons] += covariance[site, seasons, seasons] @ taught
        return SitePosterior(level, variance, shape, covariance, measured)

    def _passing(self, errors: SiteErrors, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """The covariance of a measured site's passing error in some spans with that of its rows."""
        lasting = self._of_means.between(start, end, errors.rows.start, errors.rows.end)
        return self._deviation_at(errors) * lasting * errors.site.deviation

    def _deviation_at(self, errors: SiteErrors) -> float:
        """Of a measured site's passing error at any time. A few dry days overstate it."""
        stations = self.places.evidence.measurements[: self.places.measured.stations]
        usual = np.median(stations.deviation / stations.value.clip(1e-100))
        overstated = self.ratio and errors.site.deviation > 3 * usual
        return float(usual if overstated else errors.site.deviation)

    def _means(
        self, rows: Rows, site: np.ndarray, sites: SitePosterior, *shapes: np.ndarray
    ) -> Iterator[np.ndarray]:
        """The shape's functions, and then the expected readings under each of some shapes."""
        response, basis = self.parts(rows, self.updated_trend)
        yield basis
        level = sites.level[site]
        for number, errors in sites.measured.items() if rows.clock is not None else ():
            assert rows.clock is not None
            # What was measured in a span also shows that span's passing error. Days are enough.
            width = self.persistence.step * (24 if self.trend and self.persistence.step <= 1 else 1)
            spans, span = np.unique(rows.clock[site == number] // width, return_inverse=True)
            passing = self._passing(errors, spans * width, (spans + 1) * width) @ errors.weights
            level[site == number] += (np.log1p(passing.clip(-0.9)) if self.ratio else passing)[span]
        for shape in shapes:
            values = response + np.einsum("ij,ij->i", basis, shape[site])
            yield self.floored(self.at_level(values, level, sites.variance[site]))

    def mean(self, rows: Rows) -> np.ndarray:
        present, site = np.unique(rows.targets, return_inverse=True)
        sites = self.posterior(rows.sites[present])
        _, mean = self._means(rows, site, sites, sites.shape - self.offset)
        return mean

    def distribution(self, rows: Rows, periods: Periods) -> SiteDistribution:
        site = self.posterior(rows.sites)
        basis, mean, centre = self._means(
            rows, rows.targets, site, site.shape - self.offset, site.shape
        )
        (covariance,), errors = site.shape_covariance, site.measured.get(0)
        # A month's or a year's mean at a measured site is conditioned on the measurements whole.
        conditioned = errors if periods.period in ("month", "year") else None
        seasons = self.basis.seasons
        if errors:
            # A measured level already holds what the weather of those times does at this site.
            lengths = errors.rows.end - errors.rows.start
            basis[:, seasons:] -= np.average(errors.rows.basis, 0, lengths)[seasons:]
        spectrum, axes = np.linalg.eigh(covariance)
        factor = self.at_level(np.ones(1), site.level, site.variance) if self.ratio else 1.0
        of_shape = factor * basis @ (axes * np.sqrt(spectrum.clip(0)))
        loadings = np.column_stack([self.deviation(centre, site.variance), of_shape])
        hours = Hours(mean, centre, loadings, self.widening(rows))
        model = self.errors, self.persistence, self.floor, self.ratio
        found = SiteDistribution.of(hours, rows, periods, *model)
        if not len(rows) or rows.clock is None:
            return found
        start, end = _spans(rows, periods, self.persistence.step)
        forecast = np.zeros((len(start), 0))
        if conditioned:
            forecast = self._in_measured_years((start + end) / 2)
            seasonal = periods.means(rows.series(basis[:, :seasons].T * factor, periods)).T
            seasonal /= found.centre[:, None].clip(1e-100) if self.ratio else 1
            spread = covariance[:seasons, :seasons]
            lasting, passing = self._conditioned(
                conditioned, start, end, seasonal, spread, forecast
            )
            lasting, passing = (self.deviation(found.centre, part) for part in (lasting, passing))
            found = replace(found, loadings=lasting[:, None], deviation=passing)
        if trend := self.updated_trend:
            doubt = trend.doubt(start, end) * ~forecast.any(axis=1)
            centre = self.at_level(found.centre, 0 * doubt, doubt)
            loadings = np.column_stack([found.loadings, self.deviation(centre, doubt)])
            found = replace(found, centre=centre, loadings=loadings)
        return found

    def _in_measured_years(self, clock: np.ndarray) -> np.ndarray:
        """Over (time, measured year beyond the record): the loading on that year's level."""
        years, deviations = self.places.evidence.years.T
        beyond = self.trend.beyond(clock) if self.trend else np.zeros(len(clock), bool)
        return (beyond[:, None] & (clock[:, None] // YEAR == years)) * deviations

    def _conditioned(
        self,
        errors: SiteErrors,
        start: np.ndarray,
        end: np.ndarray,
        seasons: np.ndarray,
        seasonal: np.ndarray,
        forecast: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The lasting and the passing variance of a measured site's level in some spans of time."""
        site, deviation = errors.site, self._deviation_at(errors)
        cross = self._passing(errors, start, end) + seasons @ seasonal @ site.seasons.T
        gains = cross @ np.linalg.inv(site.covariance)
        spans = start[:, None], end[:, None]
        prior = deviation**2 * self._of_means.between(*spans, *spans)[:, 0, 0]
        passing = prior + (seasons @ seasonal * seasons).sum(axis=1) - (gains * cross).sum(axis=1)
        # Whatever the rows leave of the level's error, and whatever they bring of the shared ones.
        loadings = np.eye(1, len(errors.mean)) - gains @ errors.loadings
        loadings[:, len(errors.mean) - forecast.shape[1] :] += forecast
        return (loadings @ errors.covariance * loadings).sum(axis=1).clip(0), np.maximum(
            passing, priors.LEFT_OF_PASSING * prior
        )


def _spans(rows: Rows, periods: Periods, step: float) -> tuple[np.ndarray, np.ndarray]:
    """When each period's rows start and end. A period with none gets some other period's."""
    assert rows.clock is not None
    first, last = np.full((2, len(periods)), [[np.inf], [-np.inf]])
    np.minimum.at(first, codes := periods.codes[rows.times], rows.clock)
    np.maximum.at(last, codes, rows.clock)
    present = np.flatnonzero(first <= last)
    nearest = present[np.searchsorted((present[1:] + present[:-1]) / 2, range(len(first)), "right")]
    return first[nearest], last[nearest] + step
