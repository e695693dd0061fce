"""Fitting the station effect to what a shared response leaves, in two passes over the rows.

The first takes a sample, for the network's slow level. The second sums each station's departures.
So the evidence about side information is the stations, however many hours each one has.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from zsr_dask.data.network import SPREAD_COLUMN
from zsr_dask.data.periods import Periods, group_sums, lacks, step_of
from zsr_dask.data.rows import TrainingSet
from zsr_dask.kernels.features import thinning
from zsr_dask.solvers.blocks import Arrays, Pass, Program, RowBlock, by_target, join
from zsr_dask.stations import priors
from zsr_dask.stations.description import Description
from zsr_dask.stations.effect import EffectFit, SiteLevels
from zsr_dask.stations.errors import SPANS, Persistence, span_sums
from zsr_dask.stations.measurements import MeasuredSites, Measurements, rough_ratios
from zsr_dask.stations.places import Evidence, Places
from zsr_dask.stations.shapes import Basis, Shapes
from zsr_dask.stations.shared import is_amount, label_offsets, neutral_columns, time_steps
from zsr_dask.stations.trend import Sample, Trend, factor_and_shift
from zsr_dask.training.predictor import Calibration, Predictor, Rows

# The rows that show the slow level, and the errors that are kept for their quantiles.
_TREND_ROWS, _ERROR_ROWS = 30_000, 60_000
_PERIODS = ("day", "max8h")

# Predicts training rows as a fit that never saw them would.
HeldOut = Callable[[Rows], np.ndarray]


def _measured_sites(train: TrainingSet) -> MeasuredSites:
    return MeasuredSites(train.sites, train.places, len(train.sites), np.empty((0, 4)))


def site_levels(train: TrainingSet, floor: float | None) -> SiteLevels:
    """The model of a training set that has one value for each site."""
    if len(np.unique(train.places)) < 2:
        raise ValueError("One value for each site needs sites at two places or more.")
    values = train.moments.mean[:, -1]
    ratio = train.inputs.y not in train.inputs.shifting and bool(values.min() > 0)
    spread = priors.SITE_SPREAD if ratio else float(values.std() or 1)
    usual = float(np.median(values)) if ratio else 0.0
    table = Measurements.of(np.arange(len(values)), value=values, response=usual)
    evidence = Evidence(
        _measured_sites(train), table, np.empty((0, 3)), None, 0, None, ratio, spread
    )
    description = Description.of(train.sites, train.encoder, train.inputs)
    return SiteLevels(Places.learn(evidence, description), floor)


def with_effect(
    train: TrainingSet,
    shared: Predictor,
    held_out: HeldOut,
    rooted: bool,
    floor: float | None,
    centred: bool = False,
    bandwidth: float | None = None,
) -> Program[Predictor]:
    """Add a station effect to a shared response. A lone station has nothing to depart from.

    `rooted` is as for `Basis`, and `bandwidth` as for `prior_of`. If `centred`, the effect leaves
    an average site's shape as it is.
    """
    if len(np.unique(train.places)) < 2:
        return shared
    ratio, trend = is_amount(train) and floor is not None, None
    basis = Basis.of(train, rooted, ratio)
    if train.time.dtype.kind == "M":
        sample = partial(_sample, train, held_out, None if centred else basis)
        trend = yield Pass(sample, partial(_trend, train, ratio))
        basis = replace(basis, seasons=2 * trend.covers_a_year)
    departures = _Departures(train, shared, held_out, trend, basis, floor, centred, bandwidth)
    return (yield Pass(departures.sums, departures.finish))


def _spread(train: TrainingSet, ratio: bool) -> float:
    """The readings' standard deviation at a station, in the units of a level."""
    moments = train.moments
    deviation = np.sqrt(moments.scatter[:, -1, -1].sum() / moments.weight.sum())
    deviation = max(deviation, train.y_scale() / 3)
    return float(min(deviation / train.total.mean[0, -1], 1) if ratio else deviation)


def _sample(
    train: TrainingSet, held_out: HeldOut, basis: Basis | None, blocks: Sequence[RowBlock]
) -> Arrays:
    """The fields of a `Sample`. With the network's readings, it has the weather alone."""
    offsets, clock, parts = label_offsets(train.sites), train.time.clock, []
    weather = ~train.inputs.marks(lambda feature: feature.uses_readings)
    for block in blocks:
        kept = thinning(block.times + offsets[block.row_targets()], _TREND_ROWS / train.rows)
        rows = Rows.of(block, train.sites, clock)[kept]
        response, functions = np.full(len(rows), train.total.mean[0, -1]), rows.x[:, weather]
        if not train.inputs.network:
            response = held_out(rows) if len(rows) else response
            functions = basis.raw(response, rows.x, None)[:, 1:] if basis else functions[:, :0]
        parts.append((block.y[kept], response, functions, rows.targets, clock[block.times[kept]]))
    return join(parts)


def _trend(train: TrainingSet, ratio: bool, *fields: np.ndarray) -> Trend:
    share, readings = min(_TREND_ROWS / train.rows, 1), train.inputs.network is not None
    step = time_steps(train)[1]
    return Trend.of(Sample(*fields), share, step, _spread(train, ratio), ratio, readings)


@dataclass(frozen=True)
class _Departures:
    """The pass that sums each station's departures from the shared response, and its result."""

    train: TrainingSet
    shared: Predictor
    held_out: HeldOut
    trend: Trend | None
    basis: Basis
    floor: float | None
    centred: bool
    bandwidth: float | None

    def sums(self, blocks: Sequence[RowBlock]) -> Arrays:
        """For each station, the sums of its regression, and a sample of its errors."""
        steps, _, length = time_steps(self.train)
        time, zone = pd.Index(self.train.time.values), self.train.inputs.local_zone
        periods = [
            Periods(name, time, zone)
            if not lacks(name, step := step_of(time)) and step < pd.Timedelta("1D")
            else None
            for name in _PERIODS
        ]
        axis = self.train.time.clock, steps, length, periods
        return join(self._station(station, *axis) for station in by_target(blocks))

    def _station(
        self,
        blocks: Sequence[RowBlock],
        clock: np.ndarray,
        steps: np.ndarray,
        block_length: int,
        periods: list[Periods | None],
    ) -> Arrays:
        train, target = self.train, blocks[0].targets[0]
        parts = [Rows.of(block, train.sites, clock) for block in blocks]
        y, times = join((block.y, block.times) for block in blocks)
        response = np.concatenate([self.held_out(rows) for rows in parts])
        # The regression is without the slow level, or it would shrink that along with the response.
        factor, shift = factor_and_shift(self.trend, clock[times], self.basis.ratio)
        readings, y = y, (y - shift) / factor
        basis = self.basis.raw(response, np.vstack([rows.x for rows in parts]), clock[times])
        gram, cross = basis.T @ basis, basis.T @ y
        ridge = np.eye(len(gram)) * (1 + 1e-4 * len(y))
        fitted = response + basis @ np.linalg.solve(gram + ridge, cross - basis.T @ response)
        # Hours are not independent, so the noise comes from how whole blocks of time differ.
        numbers = np.unique(steps[times] // block_length, return_inverse=True)[1]
        by_block = group_sums((basis * (y - fitted)[:, None]).T, numbers, numbers.max() + 1)
        fitted = fitted * factor + shift
        fitted = fitted if self.floor is None else np.maximum(fitted, self.floor)
        spread = np.concatenate([self._kriging_spread(rows) for rows in parts])
        widening = spread * np.concatenate([self.shared.widening(rows) for rows in parts])
        errors, offset = (readings - fitted) / widening, label_offsets(train.sites)[target]
        kept = thinning(times + offset, _ERROR_ROWS / len(train.sites) / len(y))
        samples = [np.column_stack([fitted, errors, np.full(len(y), target), readings])[kept]]
        for period in periods:
            sample = np.empty((0, 4))
            # A few dozen stations are enough to show the errors of a day.
            if period and thinning(offset, 40 / len(train.sites)):
                series = np.full((3, len(steps)), np.nan)
                series[:, times] = fitted, readings, widening
                predicted, observed = period.values(series[:2])
                missed = (observed - predicted) / period.means(series[2:])[0]
                sample = np.column_stack(
                    [predicted, missed, np.full(len(period), target), observed]
                )
            samples.append(sample[~np.isnan(sample).any(axis=1)])
        # Means show only a site's level and seasons, so their errors are what those two leave.
        level = response if self.basis.ratio else basis[:, 0]
        slow = np.column_stack([level, basis[:, 1 : 1 + self.basis.seasons]])
        coef = np.linalg.lstsq(slow.T @ slow, (y - response) @ slow)[0]
        unshaped = (y - response - slow @ coef) * factor / widening
        counts = [
            len(y),
            np.ptp(steps[times]) + 1,
            np.mean((readings - fitted) ** 2),
        ]
        return (
            gram[None] / len(y),
            cross[None] / len(y),
            (by_block @ by_block.T)[None] / len(y) ** 2,
            np.array([[*counts, clock[times].min(), clock[times].max()]]),
            np.array([[span_sums(part, steps[times]) for part in (errors, unshaped)]]),
            spread[kept],
            *samples,
        )

    @property
    def _spread_column(self) -> int | None:
        names = self.train.inputs.extra_names
        return names.index(SPREAD_COLUMN) if SPREAD_COLUMN in names else None

    def _kriging_spread(self, rows: Rows) -> np.ndarray:
        column = self._spread_column
        return np.ones(len(rows)) if column is None or rows.extra is None else rows.extra[column]

    def finish(
        self,
        gram: np.ndarray,
        cross: np.ndarray,
        noise: np.ndarray,
        counts: np.ndarray,
        spans: np.ndarray,
        spreads: np.ndarray,
        *samples: np.ndarray,
    ) -> EffectFit:
        """The predictor, from all the stations' `sums`."""
        train, (rows, lengths, squares, first, last) = self.train, counts.T
        step, ratio = time_steps(train)[1], self.basis.ratio
        reached = lengths[:, None] >= 2 * SPANS
        reached[:, 0] = True
        variances = (spans * reached[:, None]).sum(axis=0) / (rows @ reached).clip(1)
        length = np.average(lengths, weights=rows)
        persistence, of_means = (Persistence.of(part, length, step) for part in variances)
        growth = variances[1, 0] / variances[0, 0] if variances[0, 0] > 0 else 1
        of_means = replace(of_means, shares=of_means.shares * growth)

        basis = self.basis.whitened(gram.mean(axis=0))
        assert basis.whitening is not None
        # Few blocks understate their own noise, so what the errors' persistence implies is added.
        usual = np.average(squares, weights=rows)
        implied = usual * persistence.of_mean(rows)
        responses, readings = gram[:, 0] @ basis.response, cross[:, 0]
        factors = rough_ratios(readings, responses).clip(priors.LEAST_RATIO) ** ratio
        likelihood = basis.likelihood(gram, cross, noise + implied[:, None, None] * gram, factors)
        shapes = Shapes.of(*likelihood, train.y_scale())

        table = Measurements.of(
            np.arange(len(rows)),
            gram[:, 0] @ basis.whitening[:, 1:],
            start=first,
            end=last + step,
            value=readings,
            response=responses,
            deviation=np.sqrt(squares),
            noise=squares * persistence.of_gaps(rows, last + step - first),
        )
        spread = priors.SITE_SPREAD * _spread(train, ratio)
        in_time = shapes, basis.seasons, of_means
        evidence = Evidence(
            _measured_sites(train), table, np.empty((0, 3)), *in_time, ratio, spread, self.bandwidth
        )
        description = Description.of(train.sites, train.encoder, train.inputs)
        places = Places.learn(evidence, description)
        shapes = shapes.across(train.sites, train.places, description, places.levels.covariance)
        errors = {
            name: Calibration.of(fitted, missed, stations, self.floor, y == self.floor).in_units_of(
                self._spread_column, spreads
            )
            for name, (fitted, missed, stations, y) in zip(
                ("time", *_PERIODS), map(np.transpose, samples), strict=True
            )
            if name == "time" or len(y) >= 50
        }
        return EffectFit(
            self.shared,
            basis,
            replace(places, evidence=replace(evidence, shapes=shapes)),
            self.trend,
            shapes.usual * self.centred * (np.arange(len(shapes.usual)) >= basis.seasons),
            errors,
            persistence,
            neutral_columns(train),
            self.floor,
            self.shared.converged,
            _borrowing(train, np.log(responses.clip(1e-100)) if ratio else responses, rows),
        )


def _borrowing(train: TrainingSet, responses: np.ndarray, rows: np.ndarray) -> float:
    """The mean square by which a station's mean response differs from its neighbours'.

    Shelter and height give a site lasting weather of its own, which borrowed weather lacks.
    """
    # A short record's mean response is more of its season than of its site.
    long = (rows >= np.median(rows) * 0.75) & np.isfinite(train.sites.located).all(axis=1)
    first = np.flatnonzero(long)[np.unique(train.places[long], return_index=True)[1]]
    if len(first) < 2:
        return float(responses.var(ddof=1))
    located, responses = train.sites.located[first], responses[first]
    away, near = KDTree(located).query(located, [*range(2, min(len(first), 5) + 1)])
    weights = 1 / away.clip(1e-6) ** 2
    borrowed = (weights * responses[near]).sum(axis=1) / weights.sum(axis=1)
    return float(np.mean((responses - borrowed) ** 2))
