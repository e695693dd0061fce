"""The station effect: each station's departure from a response that all of them share.

One pass regresses each station's errors on a small basis. A Gaussian process then carries those
coefficients to new sites, as far as the stations' descriptions explain them. So the evidence about
side information is the stations, however many hours each one has.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from zsr_dask._archive import archived
from zsr_dask.data.features import RunningMeans
from zsr_dask.data.network import KRIGED_COLUMN, NEUTRAL_COLUMN, SPREAD_COLUMN
from zsr_dask.data.periods import Periods, group_sums, lacks, step_of
from zsr_dask.data.rows import TrainingSet
from zsr_dask.data.sites import EAST, NORTH, Sites
from zsr_dask.kernels.features import thinning, varies
from zsr_dask.solvers.blocks import (
    Arrays,
    Pass,
    Program,
    RowBlock,
    by_target,
    join,
    measured,
    on_changed,
)
from zsr_dask.stations.errors import (
    SPANS,
    Persistence,
    SiteDistribution,
    mean_and_deviation,
    span_sums,
)
from zsr_dask.stations.process import StationProcess, candidate_kernels
from zsr_dask.training.predictor import Calibration, Predictor, Rows

# The errors that are kept for their quantiles.
_ERROR_ROWS = 60_000
# The most numbers in all the stations' matrices, which limits the size of the basis.
_ENTRIES = 2**22
# With more columns than this, a description is taken by ranks, so that no skewed one rules.
_RANKED = 10
_PERIODS = ("day", "max8h")


@archived("Description")
@dataclass(frozen=True)
class Description:
    """Turns sites into the points between which the process measures distances.

    Each column goes through `knots`, which keep it near the stations' range, and is then scaled so
    that every group of columns counts alike. Group 0 is the position, and a category is one group.
    """

    knots: np.ndarray
    values: np.ndarray
    groups: np.ndarray

    @classmethod
    def of(cls, train: TrainingSet) -> "Description":
        raw, sizes = (
            _raw(train.sites),
            [len(own or "1") for own in train.encoder.categories.values()],
        )
        groups = np.append(
            np.repeat(np.arange(len(sizes)) + 1, sizes), np.zeros(train.sites.positions.shape[1])
        )
        names = np.array([name.casefold() for name in train.encoder.names], str)
        east, north = (np.flatnonzero(np.isin(names, own)) for own in (EAST, NORTH))
        stretch = varies(raw.mean(axis=0), raw.var(axis=0)).astype(float)
        if len(east) == len(north) == 1:
            groups[east] = groups[north] = 0
            if np.abs(raw[:, north]).max() <= 90:
                stretch[east] *= np.cos(np.radians(raw[:, north].mean()))
            stretch[[*east, *north]] *= not train.sites.positions.shape[1]
        knots = np.quantile(raw, np.linspace(0, 1, min(len(raw), 50)), axis=0)
        reach = np.ptp(raw, axis=0) * np.where(groups == 0, 10, 1)
        knots = np.vstack([knots[0] - reach, knots, knots[-1] + reach])
        values = knots - raw.mean(axis=0)
        if len(sizes) > _RANKED:
            values[:, groups > 0] = pd.DataFrame(knots[:, groups > 0]).rank().to_numpy()
        unscaled = cls(knots, values * stretch, groups.astype(int))
        variance = np.bincount(unscaled.groups, unscaled(train.sites).var(axis=0))[unscaled.groups]
        return replace(
            unscaled, values=unscaled.values / np.sqrt(np.where(variance > 0, variance, 1))
        )

    def __call__(self, sites: Sites) -> np.ndarray:
        return self.points(_raw(sites))

    def points(self, raw: np.ndarray) -> np.ndarray:
        """As a call, from the sites' side information and positions side by side."""
        points = raw.copy()
        for column, knots, values in zip(points.T, self.knots.T, self.values.T, strict=True):
            column[:] = np.interp(column, knots, values)
        return points


def _raw(sites: Sites) -> np.ndarray:
    return np.hstack([sites.side, sites.positions]).astype(float)


@archived("DepartureBasis")
@dataclass(frozen=True)
class Basis:
    """The functions in which a station departs: 1, the shared response, and some features.

    Where the response was fitted to a root, the features act in proportion to that root. The
    `whitening` makes the functions uncorrelated over all rows, so that they can be treated apart.
    """

    columns: np.ndarray
    center: np.ndarray
    scale: np.ndarray
    rooted: bool
    whitening: np.ndarray | None = None

    @classmethod
    def of(cls, train: TrainingSet, rooted: bool) -> "Basis":
        running = train.inputs.marks(lambda feature: isinstance(feature, RunningMeans))
        most = int(np.sqrt(_ENTRIES / len(train.sites))) - 3
        columns, x = np.flatnonzero(~running)[:most], train.x_scaling()
        center = np.append(train.total.mean[0, -1], x.center[columns])
        return cls(columns, center, np.append(train.y_scale(), x.scale[columns]), rooted)

    def __call__(self, shared: np.ndarray, x: np.ndarray) -> np.ndarray:
        values = np.ones((len(x), 2 + self.rooted + len(self.columns)))
        values[:, 1] = (shared - self.center[0]) / self.scale[0]
        values[:, 2 + self.rooted :] = (x[:, self.columns] - self.center[1:]) / self.scale[1:]
        if self.rooted:
            root = np.sqrt(np.maximum(shared / self.center[0], 0) + 0.05)
            values[:, 2] = root - 1
            values[:, 3:] *= root[:, None]
        return values if self.whitening is None else values @ self.whitening


@archived("KnownSites")
@dataclass(frozen=True)
class KnownSites:
    """The sites that have readings of their own, and their coefficients' posterior.

    The training stations come first. Each row of `campaigns` has the number of a later site, and
    the first and last time of some readings that it has learned from.
    """

    labels: tuple[str, ...]
    descriptions: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray
    campaigns: np.ndarray = field(default_factory=lambda: np.empty((0, 3)))

    @cached_property
    def _named(self) -> dict[str, list[int]]:
        named: dict[str, list[int]] = {}
        for row, label in enumerate(self.labels):
            named.setdefault(label, []).append(row)
        return named

    @cached_property
    def _rounding(self) -> np.ndarray:
        return 1e-3 * np.ptp(self.descriptions, axis=0) + 1e-6 * np.abs(self.descriptions)

    def find(self, sites: Sites) -> np.ndarray:
        """Each site's row, or -1. It needs both the name and the description."""
        rows, raw = np.full(len(sites), -1), _raw(sites)
        for site, label in enumerate(sites.labels.tolist()):
            for row in self._named.get(label, ()):
                if (np.abs(self.descriptions[row] - raw[site]) <= self._rounding[row]).all():
                    rows[site] = row
        return rows

    def rows(self, labels: Sequence[str]) -> np.ndarray:
        """The first rows that have these names, or -1."""
        return np.array([self._named.get(label, [-1])[0] for label in labels], int)

    def including(
        self, sites: Sites, mean: np.ndarray, covariance: np.ndarray, spans: Sequence[np.ndarray]
    ) -> "KnownSites":
        """With these sites' posteriors, which have learned from these spans of time."""
        rows = self.find(sites)
        new = rows < 0
        rows[new] = len(self.labels) + np.arange(new.sum())
        old = self.descriptions, self.mean, self.covariance
        descriptions, means, covariances = join(
            [old, (_raw(sites)[new], mean[new], covariance[new])]
        )
        means[rows], covariances[rows] = mean, covariance
        added = [np.insert(own, 0, row, axis=1) for row, own in zip(rows, spans, strict=True)]
        labels = (*self.labels, *sites.labels[new].tolist())
        return KnownSites(
            labels, descriptions, means, covariances, np.vstack([self.campaigns, *added])
        )


@archived("StationEffect")
@dataclass(frozen=True)
class EffectFit(Predictor):
    """A shared response `fit`, plus each site's departure from it.

    Attributes
    ----------
    process, signal : the process across stations, and what its variance is multiplied by
    offset : taken off every site's coefficients in `mean`, to leave the average to `fit`'s loss
    errors : the quantiles of stations' errors about their own models, by "time" and by period
    neutral : with the network's readings, the kriged feature and the extra column to put there
    """

    fit: Predictor
    basis: Basis
    description: Description
    process: StationProcess
    signal: np.ndarray
    offset: np.ndarray
    known: KnownSites
    errors: dict[str, Calibration]
    persistence: Persistence
    neutral: tuple[int, int] | None
    floor: float | None
    converged: bool

    @property
    def inner(self) -> Predictor:
        return self.fit

    def coefficients(self, sites: Sites) -> np.ndarray:
        """The posterior mean of each site's departure."""
        rows = self.known.find(sites)
        new = self.process.mean(self.description(sites))
        return np.where(rows[:, None] >= 0, self.known.mean[rows], new)

    def predicted(self, labels: Sequence[str]) -> np.ndarray:
        """The departures of new sites that have the descriptions of these known ones."""
        descriptions = self.known.descriptions[self.known.rows(labels)]
        return self.process.mean(self.description.points(descriptions))

    def covariance(self, site: Sites) -> np.ndarray:
        """The posterior covariance of one site's departure."""
        if (row := self.known.find(site).item()) >= 0:
            return self.known.covariance[row]
        return np.diag(self.process.variance(self.description(site))[0] * self.signal)

    def parts(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The shared response and the basis at each row."""
        rows = replace(rows, x=neutral_features(self.neutral, rows.x, rows.extra))
        shared = self.fit.mean(rows)
        return shared, self.basis(shared, rows.x)

    def mean(self, rows: Rows) -> np.ndarray:
        present, site = np.unique(rows.targets, return_inverse=True)
        shared, basis = self.parts(rows)
        coef = self.coefficients(rows.sites[present]) - self.offset
        return shared + np.einsum("ij,ij->i", basis, coef[site])

    def widening(self, rows: Rows) -> np.ndarray:
        return self.errors["time"].units(rows) * self.fit.widening(rows)

    def floored(self, values: np.ndarray) -> np.ndarray:
        return values if self.floor is None else np.maximum(values, self.floor)

    def has_distribution(self, period: str | None) -> bool:
        return True

    def had_campaign(self, site: Sites) -> bool:
        return self.known.find(site).item() in self.known.campaigns[:, 0]

    def check_step(self, step: pd.Timedelta | None, advice: str = "") -> None:
        """Refuse daily data for a model of hours, which would take each day for its first hour."""
        if self.persistence.step < 24 and step and step >= pd.Timedelta("1D"):
            raise ValueError(
                "The model was trained on hours, and the data has one time a day or fewer. Give "
                f"hourly weather{advice}."
            )

    def distribution(self, rows: Rows, periods: Periods) -> SiteDistribution:
        if not periods.are_times:
            self.check_step(periods.step)
        (shared, basis), (coef,) = self.parts(rows), self.coefficients(rows.sites)
        mean = self.floored(
            shared + np.einsum("ij,ij->i", basis, (coef - self.offset)[None][rows.targets])
        )
        centre, widening = self.floored(shared + basis @ coef), self.widening(rows)
        spectrum, axes = np.linalg.eigh(self.covariance(rows.sites))
        bias, deviation = mean_and_deviation(self.errors["time"], centre) * widening
        # Summing the basis over each period first would save little: it has few columns.
        loadings = periods.means(
            rows.series((basis @ (axes * np.sqrt(spectrum.clip(0)))).T, periods)
        ).T
        others = periods.means(rows.series(np.array([bias, deviation**2, widening]), periods))
        mean, centre = periods.values(rows.series(np.array([mean, centre]), periods))
        bias, variance, widening = others
        steps = np.bincount(periods.codes, minlength=len(periods))
        hours = self.persistence.step if periods.step is None else periods.step / pd.Timedelta("1h")
        length = steps * hours / self.persistence.step
        kind = "time" if length.max() <= 1 else str(periods.period)
        if calibration := self.errors.get(kind):
            bias, deviation = mean_and_deviation(calibration, centre) * widening
            # The peak of a smooth prediction is lower than the peak to expect.
            mean = mean + bias if kind == "max8h" else mean
        else:
            window = np.minimum(length, 8 / self.persistence.step) if kind == "max8h" else length
            deviation = np.sqrt(variance * self.persistence.of_mean(window))
        shape = (calibration, centre) if calibration else None
        return SiteDistribution(
            self.floored(mean),
            centre + bias,
            loadings,
            deviation,
            shape,
            self.floor,
            self.persistence,
            max(length.max(), 1),
        )


def neutral_columns(train: TrainingSet) -> tuple[int, int] | None:
    """The kriged value's place among the features, and its neutral form's among the extras."""
    if NEUTRAL_COLUMN not in (extra := train.inputs.extra_names):
        return None
    return train.inputs.feature_names.index(KRIGED_COLUMN), extra.index(NEUTRAL_COLUMN)


def neutral_features(neutral: tuple[int, int] | None, x: np.ndarray, extra: Any) -> np.ndarray:
    """The features with what an average station would read in place of the kriged value.

    The neighbours' own levels are then left to the process, which knows their descriptions.
    """
    if neutral is not None:
        x = x.copy()
        x[:, neutral[0]] = extra[neutral[1]]
    return x


def with_neutral(
    train: TrainingSet, program: Callable[[TrainingSet], Program[Any]]
) -> Program[Any]:
    """Run a program on a training set whose rows have `neutral_features`."""
    if neutral_columns(train) is None:
        return program(train)

    def changed() -> Program[Any]:
        return (yield from program(replace(train, moments=(yield from measured(len(train.sites))))))

    return on_neutral(train, changed())


def on_neutral(train: TrainingSet, program: Program[Any]) -> Program[Any]:
    """As `with_neutral`, for a program that measures the changed rows itself."""
    neutral = neutral_columns(train)
    return program if neutral is None else on_changed(partial(_neutral_block, neutral), program)


def _neutral_block(neutral: tuple[int, int], block: RowBlock) -> RowBlock:
    assert block.extra is not None
    values = block.values.copy()
    values[1 + neutral[0]] = block.extra[neutral[1]] - block.origin[neutral[0]]
    return replace(block, values=values)


def posterior(
    mean: np.ndarray,
    covariance: np.ndarray,
    design: np.ndarray,
    noise: np.ndarray,
    seen: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Update coefficients on seeing design · coefficients + noise. Leading axes count sites."""
    cross = design @ covariance
    gain = np.linalg.pinv(cross @ design.mT + noise, 1e-11, hermitian=True) @ cross
    surprise = seen[..., None] - design @ mean[..., None]
    return mean + (gain.mT @ surprise)[..., 0], covariance - gain.mT @ cross


def time_steps(train: TrainingSet) -> tuple[np.ndarray, float, int]:
    """Each time as a count of steps, the hours in a step, and the steps in a block of time.

    Errors in different blocks are nearly independent. One is a week, or four weeks of daily data,
    but shorter if the record would have fewer than a dozen.
    """
    time = pd.Index(train.time.values)
    if (step := step_of(time)) is None:
        return np.argsort(np.argsort(time)), 1.0, max(1, len(time) // 48)
    steps, hours = (
        ((time - time.min()) / step).to_numpy().round().astype(int),
        step / pd.Timedelta("1h"),
    )
    return steps, hours, int(np.clip(len(time) / 12, 1, max(168 / hours, 28)))


def label_offsets(sites: Sites) -> np.ndarray:
    """A number for each site, so that subsamples differ between sites but not with their order."""
    return 1009 * np.argsort(np.argsort(sites.labels))


@dataclass(frozen=True)
class Departures:
    """Adds a station effect to a shared response.

    `held_out` predicts training rows for the errors' sake, as a fit that never saw them would.
    """

    train: TrainingSet
    shared: Predictor
    held_out: Callable[[Rows], np.ndarray]
    basis: Basis
    floor: float | None
    centred: bool
    kernel: tuple[str, float | None] | None = None

    def sums(self, blocks: Sequence[RowBlock]) -> Arrays:
        """For each station, the sums of its regression, and a sample of its errors."""
        steps, _, block = time_steps(self.train)
        time, zone = pd.Index(self.train.time.values), self.train.inputs.local_zone
        periods = [
            Periods(name, time, zone)
            if not lacks(name, step := step_of(time)) and step < pd.Timedelta("1D")
            else None
            for name in _PERIODS
        ]
        return join(self._station(own, steps, block, periods) for own in by_target(blocks))

    def _station(
        self,
        blocks: Sequence[RowBlock],
        steps: np.ndarray,
        block: int,
        periods: list[Periods | None],
    ) -> Arrays:
        train, target = self.train, blocks[0].targets[0]
        parts = [Rows.of(one, train.sites) for one in blocks]
        shared = np.concatenate([self.held_out(rows) for rows in parts])
        basis = self.basis(shared, np.vstack([rows.x for rows in parts]))
        y, times = (
            np.concatenate([getattr(one, name) for one in blocks]) for name in ("y", "times")
        )
        gram, cross = basis.T @ basis, basis.T @ (y - shared)
        fitted = shared + basis @ np.linalg.solve(
            gram + np.eye(len(gram)) * (1 + 1e-4 * len(y)), cross
        )
        # Hours are not independent, so the noise comes from how whole blocks of time differ.
        numbers = np.unique(steps[times] // block, return_inverse=True)[1]
        by_block = group_sums((basis * (y - fitted)[:, None]).T, numbers, numbers.max() + 1)
        fitted = fitted if self.floor is None else np.maximum(fitted, self.floor)
        spread = np.concatenate([self._spread(rows) for rows in parts])
        widening = spread * np.concatenate([self.shared.widening(rows) for rows in parts])
        errors, offset = (y - fitted) / widening, label_offsets(train.sites)[target]
        quota = _ERROR_ROWS / len(train.sites)
        kept = thinning(times + offset, quota / len(y))
        samples = [np.column_stack([fitted, errors, np.full(len(y), target)])[kept]]
        for own in periods:
            sample = np.empty((0, 3))
            # A few dozen stations are enough to show the errors of a day.
            if own and thinning(offset, 40 / len(train.sites)):
                series = np.full((3, len(steps)), np.nan)
                series[:, times] = fitted, y, widening
                (predicted, observed), usual = own.values(series[:2]), own.means(series[2:])[0]
                sample = np.column_stack(
                    [predicted, (observed - predicted) / usual, np.full(len(own), target)]
                )
            samples.append(sample[~np.isnan(sample).any(axis=1)])
        counts = [len(y), by_block.shape[1], np.ptp(steps[times]) + 1, np.sum((y - fitted) ** 2)]
        spans = span_sums(errors, steps[times])
        return (
            gram[None],
            cross[None],
            (by_block @ by_block.T)[None],
            np.array([counts]),
            spans[None],
            spread[kept],
            *samples,
        )

    @property
    def _spread_column(self) -> int | None:
        names = self.train.inputs.extra_names
        return names.index(SPREAD_COLUMN) if SPREAD_COLUMN in names else None

    def _spread(self, rows: Rows) -> np.ndarray:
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
        train, (rows, blocks, lengths, squares) = self.train, counts.T
        hours = time_steps(train)[1]
        reached = lengths[:, None] >= 2 * SPANS
        reached[:, 0] = True
        variances = (spans * reached).sum(axis=0) / (rows @ reached).clip(1)
        persistence = Persistence.of(variances, np.average(lengths, weights=rows), hours)

        whitening = _whitening((gram / rows[:, None, None]).mean(axis=0))
        gram, noise = (whitening.T @ own @ whitening / rows[:, None, None] for own in (gram, noise))
        cross, size = cross @ whitening / rows[:, None], whitening.shape[1]
        # Few blocks understate their own noise, so what the errors' persistence implies is added.
        usual = (
            squares.sum() / rows.sum() * persistence.of_mean(rows) * np.minimum(size / blocks, 1)
        )
        noise = noise / rows[:, None, None] + usual[:, None, None] * gram
        own = np.linalg.solve(gram + 0.01 * np.eye(size), cross[..., None])[..., 0]
        centre, between = own.mean(axis=0), own.var(axis=0, ddof=1) + 1e-12 * train.y_scale() ** 2
        mean, covariance = posterior(
            centre, np.diag(between + (centre**2) / len(own)), gram, noise, cross
        )
        left = np.einsum("tii->ti", covariance).clip(0, between)
        relative = left.sum(axis=1) / np.maximum((between - left).sum(axis=1), 0.02 * between.sum())
        values = centre + (mean - centre) * (1 + np.minimum(relative, 1))[:, None]

        description, order = Description.of(train), np.argsort(train.sites.labels)
        # Instruments at one place are one piece of evidence.
        by_place = pd.DataFrame(
            np.column_stack([relative, values, description(train.sites)])[order]
        )
        places = by_place.groupby(train.places[order], sort=False).mean().to_numpy()
        relative, values, points = places[:, 0], places[:, 1 : 1 + size], places[:, 1 + size :]
        kernels = candidate_kernels(points, description.groups, values, self.kernel)
        process = StationProcess.fit(points, values, relative, kernels)
        # With few stations the scale is itself uncertain, which widens an interval as Student's t.
        caution = (stdtrit(len(points) - 1, 0.95) / ndtri(0.95)) ** 2
        signal = caution * np.clip(
            (1 - left.mean(axis=0) / between) * (1 + relative.mean()), 0.1, 1
        )

        column = self._spread_column
        errors = {
            name: Calibration.of(fitted, left, at, self.floor).in_units_of(column, spreads)
            for name, (fitted, left, at) in zip(
                ("time", *_PERIODS), map(np.transpose, samples), strict=True
            )
            if name == "time" or len(at) >= 50
        }
        return EffectFit(
            self.shared,
            replace(self.basis, whitening=whitening),
            description,
            process,
            signal,
            process.mean(points).mean(axis=0) * self.centred,
            KnownSites(tuple(train.sites.labels.tolist()), _raw(train.sites), mean, covariance),
            errors,
            persistence,
            neutral_columns(train),
            self.floor,
            self.shared.converged,
        )

    def program(self) -> Program[Predictor]:
        """The pass that gives the predictor. A lone station has nothing to depart from."""
        if len(np.unique(self.train.places)) < 2:
            return self.shared
        return (yield Pass(self.sums, self.finish))


def _whitening(gram: np.ndarray) -> np.ndarray:
    """Gram-Schmidt on the basis, in its order, without any function that the earlier ones span."""
    columns = np.empty((len(gram), 0))
    for unit in np.eye(len(gram)):
        rest = unit - columns @ (columns.T @ gram @ unit)
        if (square := rest @ gram @ rest) > 1e-3 * max(unit @ gram @ unit, 1e-6):
            columns = np.column_stack([columns, rest / np.sqrt(square)])
    return columns
