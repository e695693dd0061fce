"""The station effect of format 2, which only predicts, and its migration to today's.

Each of a station's coefficients was μ + g(s) + u, where g had the covariance ρ k(s, s′) and u the
variance 1 − ρ, averaged over some kernels k and some values of ρ. Levels were differences.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.spatial.distance import cdist
from scipy.special import gammaincc, gammaincinv

from zsr_dask._archive import archived, migration
from zsr_dask.data.periods import Periods
from zsr_dask.data.sites import Sites
from zsr_dask.kernels.functions import Kernel
from zsr_dask.stations import priors
from zsr_dask.stations.description import Description
from zsr_dask.stations.distribution import Hours, SiteDistribution
from zsr_dask.stations.effect import EffectFit
from zsr_dask.stations.errors import Persistence
from zsr_dask.stations.measurements import MeasuredSites, Measurements
from zsr_dask.stations.places import Evidence, Places
from zsr_dask.stations.shapes import Basis, Shapes
from zsr_dask.stations.shared import Undescribed, neutral_features
from zsr_dask.training.fitted import FittedModel
from zsr_dask.training.predictor import Calibration, Predictor, Rows

_SHARES = np.array([0, 0.2, 0.4, 0.6, 0.8, 0.9, 0.97, 0.997])
# With more stations than this, the posterior went through as many landmarks.
_EXACT = 800


@archived("Exponential")
@dataclass(frozen=True)
class Exponential(Kernel):
    """The Laplacian kernel with the Euclidean distance, which has no preferred directions."""

    def __call__(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.exp(cdist(a, b) / -self.bandwidth)


@dataclass(frozen=True)
class _Posterior:
    """The posterior under one kernel, for each of its ρ. `k` is that kernel at the landmarks.

    The mean is level + k·coef. In units of `scale`, the variance is the prior's, less kᵀ shrink k,
    plus (1 − k·ones)² / total for the uncertainty of μ.
    """

    shares: np.ndarray
    weights: np.ndarray
    level: np.ndarray
    scale: np.ndarray
    total: np.ndarray
    coef: np.ndarray
    ones: np.ndarray
    shrink: np.ndarray


@archived("StationProcess")
@dataclass(frozen=True)
class _StationProcess:
    """The stations' coefficients, with the weight of each kernel and ρ in explaining them.

    Attributes
    ----------
    points : the stations' descriptions
    values : their estimated coefficients, as (station, coefficient)
    noise : the variance of each station's estimates, relative to that between stations
    kernels, columns : the kernels, and the columns of the description that each one reads
    weights : over (kernel, ρ, coefficient)
    level, coef : the posterior mean is level + Σ kernel(s, landmarks) · coef
    """

    points: np.ndarray
    values: np.ndarray
    noise: np.ndarray
    kernels: tuple[Kernel, ...]
    columns: np.ndarray
    weights: np.ndarray
    level: np.ndarray
    coef: np.ndarray

    @property
    def _landmarks(self) -> np.ndarray:
        return self.points[_spread_over(len(self.points), _EXACT)]

    def _to_landmarks(self, points: np.ndarray) -> Iterator[np.ndarray]:
        for kernel, mask in zip(self.kernels, self.columns, strict=True):
            yield kernel(points[:, mask], self._landmarks[:, mask])

    def mean(self, points: np.ndarray) -> np.ndarray:
        """The posterior mean of the coefficients at sites that are no stations."""
        each = zip(self._to_landmarks(points), self.coef, strict=True)
        return self.level + sum(values @ coef for values, coef in each)

    def variance(self, points: np.ndarray) -> np.ndarray:
        """Their posterior variance, which includes the spread between the models."""
        total, centre = np.zeros((len(points), len(self.level))), self.mean(points)
        each = zip(
            self.kernels, self.columns, self._to_landmarks(points), self._posteriors, strict=True
        )
        for kernel, mask, k, one in each:
            prior = 1 + one.shares[:, None] * (kernel.diagonal(points[:, mask]) - 1)
            left = (
                prior
                - ((k @ one.shrink) * k).sum(axis=2)
                + (1 - one.ones @ k.T) ** 2 / one.total[:, None]
            )
            squares = (
                left.clip(0)[..., None] * one.scale[:, None]
                + (one.level[:, None] + k @ one.coef - centre) ** 2
            )
            total += np.einsum("rc,rsc->sc", one.weights, squares)
        return total

    @cached_property
    def _posteriors(self) -> list[_Posterior]:
        return list(self._solve())

    def _solve(self) -> Iterator[_Posterior]:
        m = len(self.points)
        each = zip(
            self.kernels, self.columns, self._to_landmarks(self.points), self.weights, strict=True
        )
        for kernel, mask, k, weights in each:
            parts, used = [], weights.any(axis=1)
            if m > _EXACT:
                at = k[_spread_over(m, _EXACT)]
                spectrum, axes = np.linalg.eigh(at)
                whitening = axes[:, spectrum > 1e-9 * spectrum[-1]]
                whitening = whitening / np.sqrt(spectrum[len(at) - whitening.shape[1] :])
                z = k @ whitening
                unexplained = (kernel.diagonal(self.points[:, mask]) - (z * z).sum(axis=1)).clip(0)
            wanted = np.column_stack([np.ones(m), self.values])
            for share in _SHARES[used]:
                own = 1 - share + self.noise
                if m <= _EXACT:
                    factor = cho_factor(share * k + np.diag(own), check_finite=False)
                    solved = on_kernel = cho_solve(factor, wanted, check_finite=False)
                    inverse = cho_solve(factor, np.eye(m), check_finite=False)
                else:
                    # The covariance is low rank plus diagonal, so Woodbury's identity inverts it.
                    own = (own + share * unexplained)[:, None]
                    inner = z.T @ (z / own)
                    factor = cho_factor(np.eye(len(inner)) + share * inner, check_finite=False)
                    on_z = cho_solve(factor, z.T @ (wanted / own), check_finite=False)
                    solved, on_kernel = (wanted - share * z @ on_z) / own, whitening @ on_z
                    inverse = whitening @ cho_solve(factor, inner) @ whitening.T
                total = solved[:, 0].sum()
                level = solved[:, 1:].sum(axis=0) / total
                scale = ((self.values - level) * (solved[:, 1:] - solved[:, :1] * level)).sum(
                    axis=0
                ) / (m - 1)
                coef = share * (on_kernel[:, 1:] - on_kernel[:, :1] * level)
                parts.append(
                    (level, scale, total, coef, share * on_kernel[:, 0], share**2 * inverse)
                )
            yield _Posterior(_SHARES[used], weights[used], *map(np.array, zip(*parts, strict=True)))


def _spread_over(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


@archived("Description")
@dataclass(frozen=True)
class _Knots:
    """Turns each column of a description into a coordinate, by straight lines between knots."""

    knots: np.ndarray
    values: np.ndarray
    groups: np.ndarray

    def __call__(self, sites: Sites) -> np.ndarray:
        points = np.hstack([sites.side, sites.positions]).astype(float)
        for column, knots, values in zip(points.T, self.knots.T, self.values.T, strict=True):
            column[:] = np.interp(column, knots, values)
        return points


@archived("KnownSites")
@dataclass(frozen=True)
class _KnownSites:
    """The posteriors of the stations' coefficients, and then of sites that `update` had seen."""

    labels: tuple[str, ...]
    descriptions: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray
    campaigns: np.ndarray = field(default_factory=lambda: np.empty((0, 3)))

    @cached_property
    def measured(self) -> MeasuredSites:
        sites = replace(Sites.described(self.descriptions), labels=np.array(self.labels))
        return MeasuredSites(sites, np.arange(len(sites)), len(sites), np.empty((0, 4)))


class _GammaAboveFloor(SiteDistribution):
    def _gamma(self) -> tuple[np.ndarray, np.ndarray]:
        above = np.maximum(self.centre - self.floor, 0.2 * np.sqrt(self.variance))
        return (above**2 / self.variance)[:, None], (self.variance / above)[:, None]

    def quantile(self, q: np.ndarray) -> np.ndarray:
        if self.shape is not None or self.floor is None:
            return super().quantile(q)
        shape, scale = self._gamma()
        return self.floor + scale * gammaincinv(shape, q.clip(0, 1 - 1e-9))

    def exceedance(self, thresholds: np.ndarray) -> np.ndarray:
        if self.shape is not None or self.floor is None:
            return super().exceedance(thresholds)
        shape, scale = self._gamma()
        return gammaincc(shape, np.maximum(thresholds - self.floor, 0) / scale)


@archived("StationEffect")
@dataclass(frozen=True)
class ReleasedEffect(Predictor):
    """A shared response `fit`, plus each site's coefficients on 1 and the functions of `basis`."""

    fit: Predictor
    basis: Basis
    description: _Knots
    process: _StationProcess
    signal: np.ndarray
    offset: np.ndarray
    known: _KnownSites
    errors: dict[str, Calibration]
    persistence: Persistence
    neutral: tuple[int, int] | None
    floor: float | None
    converged: bool

    @property
    def inner(self) -> Predictor:
        return self.fit

    def _parts(self, rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """At each row: the shared response, the basis, and its site's coefficients."""
        rows = replace(rows, x=neutral_features(self.neutral, rows.x, rows.extra))
        shared = self.fit.mean(rows)
        present, site = np.unique(rows.targets, return_inverse=True)
        numbers = self.known.measured.find(sites := rows.sites[present])
        new = self.process.mean(self.description(sites))
        coef = np.where(numbers[:, None] >= 0, self.known.mean[numbers], new)
        return shared, self.basis.raw(shared, rows.x, None) @ self.basis.whitening, coef[site]

    def mean(self, rows: Rows) -> np.ndarray:
        shared, basis, coef = self._parts(rows)
        return shared + np.einsum("ij,ij->i", basis, coef - self.offset)

    def widening(self, rows: Rows) -> np.ndarray:
        return self.errors["time"].units(rows) * self.fit.widening(rows)

    def has_distribution(self, period: str | None) -> bool:
        return True

    def had_campaign(self, site: Sites) -> bool:
        return self.known.measured.find(site).item() in self.known.campaigns[:, 0]

    def distribution(self, rows: Rows, periods: Periods) -> SiteDistribution:
        shared, basis, coef = self._parts(rows)
        if (number := self.known.measured.find(rows.sites).item()) >= 0:
            covariance = self.known.covariance[number]
        else:
            covariance = np.diag(
                self.process.variance(self.description(rows.sites))[0] * self.signal
            )
        spectrum, axes = np.linalg.eigh(covariance)
        centre = shared + np.einsum("ij,ij->i", basis, coef)
        floor = -np.inf if self.floor is None else self.floor
        mean, centre = np.maximum([centre - basis @ self.offset, centre], floor)
        hours = Hours(mean, centre, basis @ (axes * np.sqrt(spectrum.clip(0))), self.widening(rows))
        model = self.errors, self.persistence, self.floor
        return _GammaAboveFloor.of(hours, rows, periods, *model, ratio=False)

    def current(self, model: FittedModel) -> EffectFit:
        """Today's effect, learned from what this one kept of each station."""
        known, count = self.known, len(model.targets)
        if len(known.campaigns):
            raise ValueError(
                "This model was updated by release 0.2.0, which moved each site alone, so it can "
                "only predict. Refit it, and give update its campaigns and tubes again."
            )
        side, positions = np.split(known.descriptions, [model.side.shape[1]], axis=1)
        sites = replace(known.measured.sites, side=side, positions=positions)
        places = np.arange(count) if model.places is None else model.places
        scale = self.basis.scale[0]
        variances = np.einsum("sii->si", known.covariance).clip(1e-9 * scale**2)
        information = np.eye(variances.shape[1] - 1) / variances[:, 1:, None]
        shapes = Shapes.of(information, known.mean[:, 1:] / variances[:, 1:], scale)
        levels = {"value": known.mean[:, 0], "noise": variances[:, 0]}
        table = Measurements.of(np.arange(count), 0 * known.mean[:, 1:], **levels)
        measured = MeasuredSites(sites, places, count, np.empty((0, 4)))
        in_time = shapes, 0, self.persistence
        evidence = Evidence(
            measured, table, np.empty((0, 3)), *in_time, False, priors.SITE_SPREAD * scale
        )
        learned = Places.learn(evidence, Description.of(sites, model.encoder, model.inputs))
        shapes = shapes.across(sites, places, learned.description, learned.levels.covariance)
        return EffectFit(
            Undescribed(self.fit, side.mean(axis=0), self.converged),
            self.basis,
            replace(learned, evidence=replace(evidence, shapes=shapes)),
            None,
            self.offset[1:],
            self.errors,
            self.persistence,
            self.neutral,
            self.floor,
            self.converged,
        )


@migration("Trained", to_format=3)
def _with_resolution(fields: dict[str, Any]) -> dict[str, Any]:
    """Format 2 kept no time step but a station effect's, which is 1 for a plain index too."""
    effect = getattr(fields["fit"], "fit", None)
    if not isinstance(effect, ReleasedEffect):
        return fields
    step = effect.persistence.step
    resolution = "hours" if step < 23 else "days" if step < 24 * 27 else None
    return fields | {"inputs": replace(fields["inputs"], resolution=resolution)}
