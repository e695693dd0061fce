"""Means over periods at a map's cells, without each cell's hours.

A period's mean is exp(ℓ) (ḡ + β·b̄), where ḡ and b̄ are that period's means of the shared response
and of the shape's functions. Those vary only as the weather and the kriged readings do, so they are
worked out hour by hour at some cells, the knots, and interpolated. The sharp detail is all in the
level ℓ and the shape β, which need no hours.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array
from scipy.spatial import KDTree
from sklearn.metrics.pairwise import euclidean_distances

from zsr_dask.cluster.checkpoint import digest
from zsr_dask.data.features import hours_of
from zsr_dask.data.periods import Periods
from zsr_dask.data.sites import EARTH_RADIUS_KM, Sites, in_km
from zsr_dask.stations.distribution import Hours, SiteDistribution
from zsr_dask.stations.effect import EffectFit, SitePosterior
from zsr_dask.stations.errors import mean_and_deviation
from zsr_dask.training.fitted import FittedModel, Question, SiteColumns, SiteData, with_interval
from zsr_dask.training.predictor import Distribution, Rows
from zsr_dask.training.response import Limited
from zsr_dask.training.supplying import describing_weather
from zsr_dask.training.tiles import Piece, Tiles, computed, shortcut

logger = logging.getLogger(__name__)

# How far a checked cell may be from its hourly result, as a share of its 90% interval's half-width.
TOLERANCE = 0.03
# With fewer sites than this, the knots and the checks would be a good part of them.
FEWEST_SITES = 400
# The cells that knots are chosen among, the least that a round adds, and the most knots.
_CANDIDATES, _ROUND, _MOST_KNOTS = 4096, 48, 1500
# The times that stand for a period in what is not linear, and the values worked on at once.
_TIMES, _STRIP = 192, 2**19
# Of the stations' spacing. Kriging jumps at 0.01, where a site begins to share a station's place.
_BESIDE_A_STATION = 0.0101
# How far apart two cells are for each unit of squared difference in the stations' weights, in mean
# distances between the knots. It is large, so that the weights explain all that they can.
_BY_WEIGHTS = 50
# The columns of a period's means, which those of the shape's functions follow.
_RESPONSE, _SPREAD, _WIDENING, _SQUARED_WIDENING, _BASIS = range(5)


class PeriodMeans(NamedTuple):
    """Some cells' values in each period, as arrays over (cell, period, ...). NaN is a gap.

    Attributes
    ----------
    sites, posterior : the cells, and their levels and shapes
    response, basis : the means of the shared response, and of each of the shape's functions
    mean, centre : the prediction, and the mean of the distribution
    loadings : on the independent lasting errors: the level's, the shape's, and last the trend's
    deviation : the standard deviation of the passing error
    doubt : over period alone, the variance of the network's level, which all cells share
    """

    sites: Sites
    posterior: SitePosterior
    response: np.ndarray
    basis: np.ndarray
    mean: np.ndarray
    centre: np.ndarray
    loadings: np.ndarray
    deviation: np.ndarray
    doubt: np.ndarray


@dataclass(frozen=True)
class _Averaging:
    """A model, some periods, and the times that count in them."""

    model: FittedModel
    periods: Periods
    counted: Any

    @property
    def effect(self) -> EffectFit:
        assert isinstance(self.model.unlimited, EffectFit)
        return self.model.unlimited

    @property
    def columns(self) -> int:
        return _BASIS + len(self.effect.offset)

    @property
    def times(self) -> int:
        return min(_TIMES, int(np.bincount(self.periods.codes).max()))

    def doubt(self) -> np.ndarray:
        """The variance of the network's level in each period."""
        if not (trend := self.effect.updated_trend):
            return np.zeros(len(self.periods))
        clock = pd.Series(hours_of(pd.Index(self.periods.time))).groupby(self.periods.codes)
        return trend.doubt(
            clock.min().to_numpy(), clock.max().to_numpy() + self.effect.persistence.step
        )

    def by_hours(self, given: SiteColumns, site: int) -> tuple[Rows, np.ndarray, np.ndarray]:
        """One site's rows, its means over (period, column), and its g and b over (column, time)."""
        rows, fit = given.rows(slice(site, site + 1), counted=self.counted), self.model.fit
        rows = fit.clipped(rows) if isinstance(fit, Limited) else rows
        response, basis = self.effect.parts(rows, self.effect.updated_trend)
        widening = self.effect.widening(rows)
        values = np.vstack([response, response**2, widening, widening**2, basis.T])
        means = self.periods.means(series := rows.series(values, self.periods))
        means[_SPREAD] = np.sqrt((means[_SPREAD] - means[_RESPONSE] ** 2).clip(0))
        return rows, means.T, series[[_RESPONSE, *range(_BASIS, len(series))]]

    def departures(self, means: np.ndarray, series: np.ndarray) -> np.ndarray:
        """Over (period, column, time): g and b about their means, at evenly spaced ranks of g."""
        departures = np.zeros((len(means), len(series), self.times))
        order = np.lexsort([series[0], self.periods.codes])
        order = order[~np.isnan(series[0, order])]
        counts = np.bincount(self.periods.codes[order], minlength=len(means))
        ranks = (counts[:, None] * (np.arange(self.times) + 0.5) / self.times).astype(int)
        taken = order[((counts.cumsum() - counts)[:, None] + ranks)[counts > 0]]
        departures[counts > 0] = series[:, taken].swapaxes(0, 1)
        return departures - departures.mean(axis=2, keepdims=True)


class _Coordinates(NamedTuple):
    """Where cells lie, for interpolation: in space, and in whatever else their hours depend on.

    `weights` are those of `Network.weights`. The means are nearly linear in them, even beside a
    station, where they change too fast for any lattice.
    """

    space: np.ndarray
    side: np.ndarray
    weights: csr_array

    @classmethod
    def of(cls, model: FittedModel, sites: Sites, data: xr.Dataset) -> "_Coordinates":
        """In km. Side information counts for as much distance as it does in kriging."""
        if not ((network := model.inputs.network) and (kriging := network.kriging)):
            return cls(sites.located, np.empty((len(sites), 0)), csr_array((len(sites), 1)))
        reach = kriging.covariance.reaches[0] / (1 if network.geographic else 1000)
        lengths = reach * np.sqrt(kriging.covariance.unlike[kriging.groups]) / kriging.scale
        side = network.side_of(data)
        return cls(sites.located, side * lengths, network.weights(sites.positions, side))

    def take(self, which: Any) -> "_Coordinates":
        return _Coordinates(self.space[which], self.side[which], self.weights[which])

    def distances(self, other: "_Coordinates") -> np.ndarray:
        """The distance in space, plus that in space and side information together."""
        origin = other.space[0]
        squares = euclidean_distances(self.space - origin, other.space - origin, squared=True)
        if not self.side.size:
            return np.sqrt(squares)
        unlike = euclidean_distances(self.side, other.side, squared=True)
        return np.sqrt(squares) + np.sqrt(squares + unlike)


class _Strip(NamedTuple):
    """Some cells' numbers, posterior and means, and what `Lattice.distribution` makes of those."""

    numbers: np.ndarray
    posterior: SitePosterior
    means: np.ndarray
    distribution: SiteDistribution
    lift: np.ndarray


@dataclass(frozen=True)
class Lattice:
    """The means at the knots, as a linear radial basis function and a term in stations' weights.

    Attributes
    ----------
    by_knot, by_station, constant : the coefficients of both, with a last axis of period × column
    complete : over (knot, period), whether enough of the period has its weather and readings
    departures : how g and b vary within each period, as `_Averaging.departures` gives them
    most_lift : a cell goes hour by hour if the floor lifts its mean by more deviations than this
    """

    averaging: _Averaging
    knots: _Coordinates
    by_knot: np.ndarray
    by_station: np.ndarray
    constant: np.ndarray
    complete: np.ndarray
    departures: np.ndarray
    doubt: np.ndarray
    most_lift: float = np.inf

    @classmethod
    def through(
        cls, averaging: _Averaging, knots: _Coordinates, means: np.ndarray, departures: np.ndarray
    ) -> "Lattice":
        """From each knot's means, over (knot, period, column)."""
        apart, complete = knots.distances(knots), ~np.isnan(means[..., _RESPONSE])
        filled = np.nan_to_num(means)
        for period in np.flatnonzero(complete.any(axis=0) & ~complete.all(axis=0)):
            nearest = np.where(complete[:, period], apart, np.inf).argmin(axis=1)
            filled[:, period] = means[nearest, period]
        # Two knots at one point must still leave something to invert.
        np.fill_diagonal(apart, -1e-6 * (unit := apart.mean() or 1))
        # `by_knot` sums to 0, so of the weights' squared differences only the products count.
        weighted = -2 * _BY_WEIGHTS * unit * knots.weights.T
        system = np.pad(apart + (knots.weights @ weighted).toarray(), (0, 1), constant_values=1)
        system[-1, -1] = 0
        solved = np.linalg.solve(system, np.pad(filled.reshape(len(apart), -1), [(0, 1), (0, 0)]))
        coefficients = solved[:-1], weighted @ solved[:-1], solved[-1]
        return cls(averaging, knots, *coefficients, complete, departures, averaging.doubt())

    def _interpolated(self, cells: _Coordinates) -> tuple[np.ndarray, np.ndarray]:
        """The means over (cell, period, column), and which cells lie at the edge of a gap."""
        apart = cells.distances(self.knots)
        means = apart @ self.by_knot + cells.weights @ self.by_station + self.constant
        means = means.reshape(len(apart), len(self.doubt), -1)
        complete = self.complete[None]
        if (self.complete != self.complete[0]).any():
            complete = self.complete[np.argpartition(apart, 3, axis=1)[:, :4]]
        some, every = complete.any(axis=1), complete.all(axis=1)
        at_edge = np.broadcast_to((some != every).any(axis=1), len(apart))
        return np.where(np.expand_dims(some, 2), means, np.nan), at_edge

    def distribution(
        self, means: np.ndarray, posterior: SitePosterior
    ) -> tuple[SiteDistribution, np.ndarray]:
        """That of each cell's periods in turn, and by how many deviations the floor lifts a cell.

        This is `EffectFit.distribution` at sites that were never measured.
        """
        effect, basis = self.averaging.effect, means[..., _BASIS:]
        level, variance = posterior.level[:, None], posterior.variance[:, None]
        usual_spread = self.departures[:, 0].std(axis=1)
        spread = means[..., _SPREAD].clip(0) / np.where(usual_spread > 0, usual_spread, np.inf)

        def at_times(shape: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """The values at the times that stand for each period, and their means with no floor."""
            linear = means[..., _RESPONSE] + np.einsum("cpk,ck->cp", basis, shape)
            values = np.tensordot(np.insert(shape, 0, 1, axis=1), self.departures, (1, 1))
            values = linear[..., None] + spread[..., None] * values
            values = effect.at_level(values, level[..., None], variance[..., None])
            return effect.floored(values), effect.at_level(linear, level, variance)

        mean = at_times(posterior.shape - effect.offset)[0].mean(axis=2)
        values, unfloored = at_times(posterior.shape)
        centre, widening = values.mean(axis=2), means[..., _WIDENING]
        factor = effect.at_level(np.ones(1), level, variance) if effect.ratio else 1.0
        deviations = factor * np.sqrt(np.einsum("ckk->ck", posterior.shape_covariance).clip(0))
        loadings = np.dstack([effect.deviation(centre, variance), basis * deviations[:, None]])

        def passing() -> tuple[np.ndarray, np.ndarray]:
            bias, deviation = mean_and_deviation(effect.errors["time"], values)
            squares = (deviation**2).mean(axis=2) * means[..., _SQUARED_WIDENING].clip(0)
            return bias.mean(axis=2) * widening, squares

        model = effect.errors, effect.persistence, effect.floor, effect.ratio
        hours = Hours(mean, centre, loadings, widening)
        joint = SiteDistribution.of_means(hours, passing, self.averaging.periods, *model)
        doubt = np.tile(self.doubt, len(means))
        doubted = effect.at_level(joint.centre, 0 * doubt, doubt)
        loadings = np.column_stack([joint.loadings, effect.deviation(doubted, doubt)])
        joint = replace(joint, centre=doubted, loadings=loadings)
        lift = (centre - unfloored) / np.sqrt(joint.variance).reshape(centre.shape)
        return joint, np.nan_to_num(lift).max(axis=1)

    def strips(self, sites: Sites, cells: _Coordinates) -> Iterator[_Strip]:
        """Those of some cells that need no hours, a few at a time."""
        effect, network = self.averaging.effect, self.averaging.model.inputs.network
        plain = effect.places.measured.find(sites) < 0
        if network:
            spacing = network.nugget / (EARTH_RADIUS_KM if network.geographic else 1)
            plain &= KDTree(network.places).query(sites.positions)[0] > _BESIDE_A_STATION * spacing
        numbers = np.flatnonzero(plain)
        if not len(numbers):
            return
        whole = effect.posterior(sites[numbers])
        width = len(self.doubt) * max(self.departures.shape[1:]) + len(self.by_knot)
        for start in range(0, len(numbers), size := max(_STRIP // width, 1)):
            rows = np.arange(start, min(start + size, len(numbers)))
            means, at_edge = self._interpolated(cells.take(numbers[rows]))
            joint, lift = self.distribution(means, _some(whole, rows))
            kept = ~at_edge & (lift <= self.most_lift)
            if kept.any():
                joint, rows = joint[kept.repeat(len(self.doubt))], rows[kept]
                yield _Strip(numbers[rows], _some(whole, rows), means[kept], joint, lift[kept])


def _some(posterior: SitePosterior, rows: np.ndarray) -> SitePosterior:
    """Part of the posterior of sites that were never measured."""
    level, variance, shape, covariance = (part[rows] for part in posterior[:-1])
    return SitePosterior(level, variance, shape, covariance, {})


def _verdict(counted_above: np.ndarray | None, distribution: Distribution) -> np.ndarray:
    """What a check compares, in rows of values that end with the unit of their errors.

    Those are each period's mean and bounds, or else each expected count and its half-width.
    """
    if counted_above is None:
        values = with_interval(0.9, distribution)
        return np.column_stack([values, (values[:, 2] - values[:, 1]) / 2])
    counts = np.nansum(distribution.exceedance(counted_above), axis=0)
    lower, upper = distribution.count_quantile(counted_above, np.array([0.05, 0.95])).T
    # No limit turns on a fraction of a day.
    return np.column_stack([counts, np.maximum((upper - lower) / 2, 0.3 / TOLERANCE)])


def _read_each(
    reader: Callable[[Distribution], np.ndarray], joint: SiteDistribution, cells: int, apart: bool
) -> np.ndarray:
    """A row for each cell of what the reader makes of their periods, cell by cell if `apart`."""
    if not apart:
        return reader(joint).reshape(cells, -1)
    periods = np.arange(len(joint.mean)).reshape(cells, -1)
    return np.array([reader(joint[rows]).ravel() for rows in periods])


def _at_knots(averaging: _Averaging, above: np.ndarray | None, given: SiteColumns) -> np.ndarray:
    """A row for each site of its means, its departures from them, and its `_verdict`."""
    rows = []
    for site in range(len(given.sites)):
        hours, means, series = averaging.by_hours(given, site)
        verdict = _verdict(above, averaging.effect.distribution(hours, averaging.periods))
        rows.append(np.concatenate([means, averaging.departures(means, series), verdict], None))
    return np.array(rows)


class _Candidates(NamedTuple):
    """The cells that may become knots. The first `beside` are the nearest to the stations."""

    numbers: np.ndarray
    data: xr.Dataset
    sites: Sites
    coordinates: _Coordinates
    beside: int

    @classmethod
    def of(cls, tiles: Tiles, rng: np.random.Generator) -> "_Candidates":
        model, stations = tiles.model, [np.empty((0, 3))]
        if network := model.inputs.network:
            places = network.places
            stations.append(
                places * EARTH_RADIUS_KM if network.geographic else in_km(places, False)
            )
        if tiles.weather is not None and {"lon", "lat", "target"} <= set(tiles.weather.variables):
            stations.append(in_km(np.column_stack([tiles.weather.lon, tiles.weather.lat]), True))
        nearest = KDTree(tiles.located, balanced_tree=False).query(np.vstack(stations))[1]
        nearest = np.unique(nearest)[: _CANDIDATES // 4]
        others = rng.choice(len(tiles), min(len(tiles), _CANDIDATES), replace=False)
        numbers, data = tiles.described(pd.unique(np.append(nearest, others)))
        sites = model.inspect(data).sites
        sites = replace(sites, borrowed=np.full(len(sites), tiles.sample.sites.borrowed.any()))
        beside = int(np.isin(numbers, nearest).sum())
        return cls(numbers, data, sites, _Coordinates.of(model, sites, data), beside)


def _can_interpolate(tiles: Tiles, periods: Periods) -> bool:
    """Whether the cells' hours depend on nothing but where they are and what kriging reads."""
    inputs = tiles.model.inputs
    given = [tiles.data[name] for name in inputs.sources if name in tiles.data.variables]
    return (
        len(tiles) >= FEWEST_SITES
        and not periods.are_times
        and periods.period in ("day", "month", "year")
        and not any("target" in variable.dims for variable in given)
        and not describing_weather(inputs)
        and bool(np.isfinite(tiles.sample.sites.located).all())
    )


def lattice_for(
    tiles: Tiles, periods: Periods, counted: Any = True, above: np.ndarray | None = None
) -> Lattice | None:
    """A lattice that agrees with the hourly results at cells that it has not seen, if one does.

    Each round checks some cells hour by hour, and then makes them knots too. Half are drawn at
    random, and half lie beside stations or furthest from the knots. With thresholds in `above`, it
    is the counts of periods above those that must agree.
    """
    if not _can_interpolate(tiles, periods):
        return None
    shared = tiles.options.get("_lattices", {}) if above is None and counted is True else {}
    if periods.period not in shared:
        shared[periods.period] = _checked_lattice(tiles, periods, counted, above)
    return shared[periods.period]


def _checked_lattice(
    tiles: Tiles, periods: Periods, counted: Any, above: np.ndarray | None
) -> Lattice | None:
    averaging, rng = _Averaging(tiles.model, periods, counted), np.random.default_rng(0)
    cells = _Candidates.of(tiles, rng)
    shapes = [
        (len(periods), averaging.columns),
        (len(periods), averaging.columns - _BASIS + 1, averaging.times),
        (len(periods), 4) if above is None else (len(above), 2),
    ]
    ends = np.cumsum([np.prod(shape) for shape in shapes])
    most = min(_MOST_KNOTS, len(tiles) // 2, len(cells.numbers) // 2, 2**24 // ends[0])
    knots, means = np.arange(0), np.empty((0, *shapes[0]))
    lattice, most_lift = None, np.inf
    while len(knots) + _ROUND <= most:
        batch = _next_knots(cells, knots, max(_ROUND, len(knots) // 3), rng)
        at = tiles.at(cells.numbers[batch], cells.data.isel(target=batch))
        rows = computed(partial(_at_knots, averaging, above), int(ends[-1]), at)
        parts = zip(np.split(rows, ends[:-1], axis=1), shapes, strict=True)
        new, departures, hourly = (part.reshape(-1, *shape) for part, shape in parts)
        errors = None if lattice is None else _errors(lattice, cells, batch, hourly, above)[0]
        knots, means = np.append(knots, batch), np.concatenate([means, new])
        if lattice is None:
            # For each period, the knot with the median spread shows how its hours vary.
            spread = np.nan_to_num(new[..., _SPREAD], nan=np.inf)
            middle = np.isfinite(spread).sum(axis=0, keepdims=True) // 2
            usual = np.take_along_axis(spread.argsort(axis=0), middle, axis=0)[0]
            variation = departures[usual, np.arange(len(periods))]
        lattice = Lattice.through(averaging, cells.coordinates.take(knots), means, variation)
        # At a knot the means are exact, so what is left of an error comes from the floor.
        left, lift = _errors(lattice, cells, batch, hourly, above)
        most_lift = min(most_lift, 0.5 * lift[left > 0.7 * TOLERANCE].min(initial=np.inf))
        lattice = replace(lattice, most_lift=most_lift)
        if errors is not None:
            worst = errors[lift <= most_lift].max(initial=0)
            logger.info(
                "Checked %d cells hour by hour: off by at most %.1f%% of an interval's half-width.",
                *(len(batch), 100 * worst),
            )
            if worst <= TOLERANCE:
                return lattice
    logger.warning("These cells differ too much to interpolate, so each goes hour by hour.")
    return None


def _next_knots(
    cells: _Candidates, knots: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Some more of the candidates: at random, and then each time the furthest from all so far."""
    free = np.setdiff1d(np.arange(len(cells.numbers)), knots)
    chosen = list(rng.choice(free, count // 2 if len(knots) else 1, replace=False))
    taken = np.append(knots, chosen)
    away = cells.coordinates.distances(cells.coordinates.take(taken)).min(axis=1)
    away[taken] = -1
    # Weather and readings change fastest around a station.
    priority = np.where(np.arange(len(away)) < cells.beside, 3, 1)
    while len(chosen) < count:
        chosen.append(furthest := (away * priority).argmax())
        away = np.minimum(
            away, cells.coordinates.distances(cells.coordinates.take([furthest]))[:, 0]
        )
        away[furthest] = -1
    return np.array(chosen)


def _errors(
    lattice: Lattice,
    cells: _Candidates,
    batch: np.ndarray,
    hourly: np.ndarray,
    above: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's greatest error and the floor's lift. Both are 0 if it would go hour by hour."""
    errors, lifts = np.zeros((2, len(batch)))
    for rows, _, _, joint, lift in lattice.strips(
        cells.sites[batch], cells.coordinates.take(batch)
    ):
        exact = hourly[rows]
        quick = _read_each(partial(_verdict, above), joint, len(rows), above is not None)
        quick = quick.reshape(exact.shape)
        error = np.abs(quick - exact)[..., :-1] / (
            exact[..., -1:] + 1e-6 * np.abs(exact[..., :1]) + 1e-100
        )
        # A gap that only one of the two has is a miss.
        error[(np.isnan(quick) != np.isnan(exact))[..., :-1]] = np.inf
        errors[rows], lifts[rows] = np.where(np.isnan(error), 0, error).max(axis=(1, 2)), lift
    return errors, lifts


@dataclass(frozen=True)
class _Answering:
    """The `TileFunction` that answers a question from a lattice."""

    lattice: Lattice
    question: Question

    @property
    def digest(self) -> str:
        return digest(self.lattice.by_knot.astype("f4"), self.lattice.most_lift)

    def __call__(self, sites: Sites, data: xr.Dataset) -> tuple[np.ndarray, np.ndarray]:
        done, answers = np.zeros(len(sites), bool), np.empty((len(sites), self.question.width))
        cells = _Coordinates.of(self.lattice.averaging.model, sites, data)
        reader, apart = self.question.reader, self.question.counted_above is not None
        for rows, _, _, joint, _ in self.lattice.strips(sites, cells):
            done[rows], answers[rows] = True, _read_each(reader, joint, len(rows), apart)
        return done, answers[done]


@shortcut.register
def _by_lattice(effect: EffectFit, tiles: Tiles, question: Question) -> _Answering | None:
    lattice = lattice_for(tiles, question.periods, question.counted, question.counted_above)
    return None if lattice is None else _Answering(lattice, question)


def period_means(
    tiles: Tiles, period: str, function: Callable[[PeriodMeans], Any]
) -> Iterator[Piece]:
    """The function of the `PeriodMeans` of each tile of cells, which the workers apply.

    The periods are `tiles.sample.periods(period)`. Cells that need their hours, such as measured
    ones, come in pieces of their own. The model must be an `EffectFit`.
    """
    periods = tiles.sample.periods(period)
    tiles.model.fit.check_periods(periods)
    averaging, lattice = _Averaging(tiles.model, periods, True), lattice_for(tiles, periods)
    quick = None if lattice is None else partial(_from_lattice, lattice, function)
    hourly = partial(_from_hours, averaging, function)
    return tiles.pieces(quick, hourly, 2 * len(periods) * averaging.columns)


def _from_lattice(
    lattice: Lattice, function: Callable[[PeriodMeans], Any], sites: Sites, data: xr.Dataset
) -> tuple[np.ndarray, Any]:
    done = np.zeros(len(sites), bool)
    strips = list(lattice.strips(sites, _Coordinates.of(lattice.averaging.model, sites, data)))
    if not strips:
        return done, None
    done[np.concatenate([strip.numbers for strip in strips])] = True
    parts = []
    for _, posterior, means, joint, _ in strips:
        flat = joint.mean, joint.centre, joint.loadings, joint.deviation
        by_cell = (part.reshape(*means.shape[:2], *part.shape[1:]) for part in flat)
        parts.append([*posterior[:-1], means[..., _RESPONSE], means[..., _BASIS:], *by_cell])
    arrays: list[Any] = [np.concatenate(part) for part in zip(*parts, strict=True)]
    posterior = SitePosterior._make([*arrays[:4], {}])
    return done, function(PeriodMeans._make([sites[done], posterior, *arrays[4:], lattice.doubt]))


def _from_hours(averaging: _Averaging, function: Callable[[PeriodMeans], Any], at: SiteData) -> Any:
    size, periods = len(averaging.effect.offset), len(averaging.periods)
    rows = computed(partial(_exact_means, averaging), periods * (2 * size + 6), at)
    values = rows.reshape(len(rows), periods, -1)
    response, mean, centre, deviation = np.moveaxis(values[..., :4], -1, 0)
    basis, loadings = np.split(values[..., 4:], [size], axis=2)
    arrays = response, basis, mean, centre, loadings, deviation, averaging.doubt()
    return function(PeriodMeans(at.sites, averaging.effect.posterior(at.sites), *arrays))


def _exact_means(averaging: _Averaging, given: SiteColumns) -> np.ndarray:
    rows, effect = [], averaging.effect
    for site in range(len(given.sites)):
        hours, means, _ = averaging.by_hours(given, site)
        exact = effect.distribution(hours, averaging.periods)
        # A measured site has fewer loadings on its shape, and a model with no trend none on that.
        loadings = np.zeros((len(means), len(effect.offset) + 2))
        before = exact.loadings.shape[1] - bool(effect.trend and len(hours))
        loadings[:, :before] = exact.loadings[:, :before]
        loadings[:, -1] = exact.loadings[:, before:].sum(axis=1)
        columns = means[:, _RESPONSE], exact.mean, exact.centre, exact.deviation
        rows.append(np.column_stack([*columns, means[:, _BASIS:], loadings]).ravel())
    return np.array(rows)
