"""Joint draws of many sites' values, tile by tile.

Each of a site's errors is drawn as a standard normal value that is correlated with other sites'.
Their weighted sum is then read off the site's own distribution, so one site's draws have the
quantiles of `predict_interval`. This is a Gaussian copula.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from dask.utils import format_bytes
from distributed.system import MEMORY_LIMIT
from scipy.special import ndtr

from zsr_dask._checks import check_count
from zsr_dask.cluster.checkpoint import digest
from zsr_dask.data.features import hours_of
from zsr_dask.data.periods import PERIODS, Periods
from zsr_dask.data.sites import Sites
from zsr_dask.stations.distribution import SiteDistribution
from zsr_dask.stations.effect import Effect, EffectFit, SitePosterior, effect_of
from zsr_dask.stations.lattice import PeriodMeans, period_means
from zsr_dask.stations.pathwise import Departures, LevelDraws
from zsr_dask.training.fitted import site_coordinates
from zsr_dask.training.response import Limited
from zsr_dask.training.supplying import readings_in
from zsr_dask.training.tiles import Piece, Tiles

# The values that are drawn at once, and the most periods, whose correlation is a dense matrix.
_STRIP, _MOST_PERIODS = 2**20, 1500
# Where a distribution with no formula is tabulated, in standard deviations.
_SCORES = np.linspace(-4, 4, 81)


def with_current_effect(tiles: Tiles) -> Tiles:
    """The tiles of a model that has a station effect, in today's form."""
    model, effect, readings = tiles.model, effect_of(tiles.model), tiles.readings
    if not tiles.data.sizes.get("target"):
        raise ValueError("There are no sites. Give them over the dimension 'target'.")
    if tiles.options.get("checkpoint") is not None:
        raise ValueError("Only a map can resume. Leave the checkpoint out.")
    if readings is None and model.inputs.network:
        readings = readings_in(tiles.data, [model.inputs.y])
    fit = replace(model.fit, fit=effect) if isinstance(model.fit, Limited) else effect
    return replace(tiles, model=replace(model, fit=fit, calibration=None), readings=readings)


def check_memory(values: int, what: str, advice: str) -> None:
    """Refuse a result that would take over a quarter of the memory."""
    if 8 * values > MEMORY_LIMIT / 4:
        raise ValueError(
            f"{what} need {format_bytes(8 * values)}, over a quarter of this machine's memory. "
            f"{advice}"
        )


def whole_periods(periods: Periods) -> int:
    """How many of the periods have enough of their times on the axis to have a value."""
    return int(np.isfinite(periods.means(np.ones((1, len(periods.time))))).sum())


def each_tile(tiles: Tiles, period: str, function: Callable[[PeriodMeans], Any]) -> Iterator[Piece]:
    """As `period_means`, and for a model with no time too, which has one period."""
    if not tiles.model.inputs.timeless:
        return period_means(tiles, period, function)
    quick = partial(_without_time, effect_of(tiles.model), function)
    return tiles.pieces(quick, lambda at: None)


def _without_time(
    effect: Effect, function: Callable[[PeriodMeans], Any], sites: Sites, data: xr.Dataset
) -> tuple[np.ndarray, Any]:
    level, variance = effect.places.level(sites, effect.places.measured.find(sites))
    response, none = np.full((len(sites), 1), effect.usual), np.empty((len(sites), 1, 0))
    centre = effect.at_level(response, level[:, None], variance[:, None])
    loadings = np.dstack([effect.deviation(centre, variance[:, None]), 0 * centre])
    posterior = SitePosterior(level, variance, none, none, {})
    values = response, none, effect.floored(centre), centre, loadings, 0 * centre, np.zeros(1)
    return np.ones(len(sites), bool), function(PeriodMeans(sites, posterior, *values))


class Drawn(NamedTuple):
    """Some of a tile's sites: their rows in it, their distribution with each one's periods in turn,
    and their values over (site, period, draw)."""

    rows: np.ndarray
    distribution: SiteDistribution
    values: np.ndarray


@dataclass(frozen=True)
class Draws:
    """Joint draws, which are the same ones in every tile.

    Attributes
    ----------
    network : each draw's error in the network's level, in standard deviations
    passing : a root of the correlation between the periods' passing errors, or None if each period
        is looked at alone
    period : the kind of period, if the stations' errors in it give the distribution its shape
    """

    effect: Effect
    levels: LevelDraws
    departures: Departures
    network: np.ndarray
    passing: np.ndarray | None
    period: str | None
    seed: int

    @classmethod
    def of(cls, effect: Effect, periods: Periods, count: int, seed: int, in_time: bool) -> "Draws":
        """`in_time` says whether they must be joint over the periods too, which costs more."""
        seed, passing, shaped = check_count("seed", seed, 0), None, None
        if isinstance(effect, EffectFit):
            passing = _passing_root(effect, periods) if in_time else None
            single = np.bincount(periods.codes).max() <= 1 and periods.period in ("hour", "day")
            shaped = "time" if single else periods.period
        levels, network = effect.places.levels, np.random.default_rng([seed, 0])
        fields = LevelDraws(levels, count, seed), Departures(levels, count, seed)
        return cls(effect, *fields, network.standard_normal(count), passing, shaped, seed)

    def at(self, means: PeriodMeans, wanted: np.ndarray) -> Iterator[Drawn]:
        """The draws at the wanted rows of a tile, a few sites at a time."""
        _, periods, parts = means.loadings.shape
        width = len(self.network) * (periods if self.passing is None else periods + parts)
        size = max(_STRIP // width, 16)
        for start in range(0, len(wanted), size):
            rows = wanted[start : start + size]
            distribution = self._distribution(means, rows)
            scores = self._scores(means, rows).reshape(len(rows) * periods, -1)
            values = _quantiles(distribution, scores).reshape(len(rows), periods, -1)
            yield Drawn(rows, distribution, values)

    def _distribution(self, means: PeriodMeans, rows: np.ndarray) -> SiteDistribution:
        effect, centre = self.effect, means.centre[rows].ravel()
        errors = effect.errors.get(str(self.period)) if isinstance(effect, EffectFit) else None
        return SiteDistribution(
            means.mean[rows].ravel(),
            centre,
            means.loadings[rows].reshape(len(centre), -1),
            means.deviation[rows].ravel(),
            (errors, centre) if errors else None,
            effect.floor,
            effect.ratio,
        )

    def _scores(self, means: PeriodMeans, rows: np.ndarray) -> np.ndarray:
        """The sum of all the errors in standard deviations, over (site, period, draw)."""
        effect, sites, posterior = self.effect, means.sites[rows], means.posterior
        numbers = effect.places.measured.find(sites)
        points = effect.places.points(sites, numbers)
        # What no two sites share must not repeat from one tile to the next.
        name = digest(sites.labels[[0, -1]], sites.side, sites.located)
        rng = np.random.default_rng([self.seed, 2, int(name, 16)])

        variance = posterior.variance[rows].clip(1e-100)
        borrowed = getattr(effect, "borrowing", 0.0) * (sites.borrowed & (numbers < 0))
        of_level = (variance - borrowed).clip(1e-100)
        levels = (self.levels.at(points, rng) - posterior.level[rows]) / np.sqrt(of_level)

        parts = np.dstack([means.loadings[rows], means.deviation[rows]])
        if effect.ratio:
            # The errors of an amount are factors, so it is their logarithms that add.
            relative = parts / means.centre[rows, :, None].clip(1e-100)
            parts = np.sign(parts) * np.sqrt(np.log1p(relative.clip(-1e100, 1e100) ** 2))
        parts /= np.linalg.norm(parts, axis=2, keepdims=True).clip(1e-100)
        level, shape, trend, passing = np.split(parts, [1, -2, -1], axis=2)
        scores = level * (levels * np.sqrt(of_level / variance)).T[:, None] + trend * self.network
        if not isinstance(effect, EffectFit):
            return scores
        lasting = np.dstack([level * np.sqrt(borrowed / variance)[:, None, None], shape])
        if self.passing is None:
            # In one period, lasting and passing errors cannot be told apart.
            rest = np.linalg.norm(np.dstack([lasting, passing]), axis=2, keepdims=True)
            return scores + rest * self.departures.at(points, 1, rng).swapaxes(0, 1)
        periods = len(self.passing)
        errors = self.departures.at(points, periods + lasting.shape[2], rng).swapaxes(0, 1)
        scores += passing * (self.passing @ errors[:, :periods])
        return scores + lasting @ errors[:, periods:]


def _passing_root(effect: EffectFit, periods: Periods) -> np.ndarray:
    """The Cholesky factor of the correlation between one site's passing errors in the periods."""
    if len(periods) > _MOST_PERIODS:
        raise ValueError(
            f"Draws are of at most {_MOST_PERIODS:,} periods, and these times hold "
            f"{len(periods):,}. Give fewer times, or a longer period."
        )
    clock = pd.Series(hours_of(pd.Index(periods.time))).groupby(periods.codes)
    spans = clock.min().to_numpy(), clock.max().to_numpy() + effect.persistence.step
    covariance = effect.persistence.between(*spans, *spans)
    deviations = np.sqrt(covariance.diagonal())
    return np.linalg.cholesky(
        covariance / np.outer(deviations, deviations) + 1e-6 * np.eye(len(periods))
    )


def _quantiles(distribution: SiteDistribution, scores: np.ndarray) -> np.ndarray:
    """Each row's values at its own standard normal scores."""
    if distribution.shape is None:
        # A normal value, or the logarithm of a log-normal one, is a line through two quantiles.
        two = replace(distribution, floor=None).quantile(ndtr(np.arange(2.0)))
        middle, high = np.hsplit(np.log(two) if distribution.ratio else two, 2)
        values = middle + (high - middle) * scores
        values = np.exp(values, out=values) if distribution.ratio else values
        return values if distribution.floor is None else np.maximum(values, distribution.floor)
    table = distribution.quantile(ndtr(_SCORES))
    return np.array([np.interp(z, _SCORES, row) for z, row in zip(scores, table, strict=True)])


def _values(draws: Draws, means: PeriodMeans) -> np.ndarray:
    each = draws.at(means, np.arange(len(means.sites)))
    return np.concatenate([drawn.values.astype("f4") for drawn in each])


def draw(tiles: Tiles, count: int, period: str, seed: int) -> xr.DataArray:
    """What `StationEffect.draw` returns."""
    count, tiles = check_count("n", count, 1), with_current_effect(tiles)
    periods = tiles.sample.periods(period or "hour")
    check_memory(
        count * len(tiles) * len(periods),
        f"{count:,} draws of {len(tiles) * len(periods):,} {PERIODS[period or 'hour']}s",
        "Ask for fewer, or use exposure, which keeps only sums.",
    )
    draws = Draws.of(effect_of(tiles.model), periods, count, seed, whole_periods(periods) > 1)
    values = np.empty((len(tiles), len(periods), count), "f4")
    covered, applicable = np.zeros((2, len(tiles)), bool)
    for piece in each_tile(tiles, period or "hour", partial(_values, draws)):
        values[piece.numbers] = piece.result
        covered[piece.numbers], applicable[piece.numbers] = True, piece.applicable
    sites = site_coordinates(tiles.data.isel(target=covered), applicable[covered])
    values = values if covered.all() else values[covered]
    labelled = tiles.sample.labelled(values, periods, sites, draw=np.arange(count))
    return tiles.sample.as_output(labelled).transpose("draw", ...)
