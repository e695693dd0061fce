"""A Gaussian process across sites, conditioned on measurements and averaged over its covariances.

Up to a thousand measurements the algebra is exact. Beyond that, landmarks carry what is smooth, and
Vecchia's approximation carries the rest from each site's nearest neighbours (Gyger, Furrer and
Sigrist, 2025). Both whiten the measurements and krige from them, and share all else.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import blas, lapack
from scipy.spatial import KDTree

from zsr_dask._archive import archived
from zsr_dask.kernels.features import strips
from zsr_dask.stations.covariance import Covariance, Points

EXACT = 1000
_LANDMARKS, _NEIGHBOURS, _LARGE_DRAWS = 200, 24, 2
# Of a site's variance: what keeps two exact measurements at one site apart.
_JITTER = 1e-8


def condition(
    mean: np.ndarray, covariance: np.ndarray, information: np.ndarray, evidence: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A Gaussian's mean and covariance, after a likelihood exp(evidence·x − xᵀ information x / 2).

    Leading axes count sites.
    """
    after = np.linalg.solve(np.eye(mean.shape[-1]) + covariance @ information, covariance)
    surprise = evidence[..., None] - information @ mean[..., None]
    return mean + (after @ surprise)[..., 0], (after + after.mT) / 2


def _strips(count: int, width: int) -> Iterator[slice]:
    """Few enough sites at a time that `width` covariances for each stay in the cache."""
    step = max(2**17 // width, 64)
    return (slice(start, start + step) for start in range(0, count, step))


def _inverse_roots(matrices: np.ndarray) -> np.ndarray:
    """The inverse of each matrix's lower Cholesky factor."""
    roots = np.linalg.cholesky(matrices)
    return np.ascontiguousarray([lapack.dtrtri(root, lower=1)[0] for root in roots])


class _Kriged(NamedTuple):
    """At some sites, over (draw, site, ...): kriged columns, the variance left, more features."""

    columns: np.ndarray
    variance: np.ndarray
    features: np.ndarray


class _Exact:
    """Dense algebra, for all the draws of a covariance at once."""

    def __init__(self, covariance: Covariance, points: Points, noise: np.ndarray) -> None:
        self.covariance, self.points, self.width = (
            covariance,
            points,
            len(points) * len(covariance),
        )
        matrices = covariance(points, points)
        matrices += (noise + _JITTER * covariance.diagonal(points))[..., None] * np.eye(len(noise))
        self.whitening = _inverse_roots(matrices)
        self.features = np.empty((len(covariance), len(points), 0))

    def whiten(self, columns: np.ndarray) -> np.ndarray:
        return self.whitening @ columns

    def to_measured(self, points: Points) -> np.ndarray:
        """The whitened covariances with the measurements, over (draw, site, measurement)."""
        cross = self.covariance(points, self.points)
        if len(self.points) < 200:
            return cross @ self.whitening.mT
        # The whitening is triangular, which halves the work.
        each = zip(self.whitening, cross, strict=True)
        return np.array([blas.dtrmm(1, w.T, k.T, trans_a=1, overwrite_b=1).T for w, k in each])

    def krige(self, points: Points, columns: np.ndarray, whitened: np.ndarray) -> _Kriged:
        cross = self.to_measured(points)
        left = self.covariance.diagonal(points) - np.einsum("dij,dij->di", cross, cross)
        return _Kriged(cross @ whitened, left, cross[..., :0])


class _Vecchia:
    """Landmarks and nearest neighbours, for one draw of a covariance."""

    def __init__(self, covariance: Covariance, points: Points, noise: np.ndarray) -> None:
        self.covariance, self.points, self.width = covariance, points, _NEIGHBOURS * _LANDMARKS // 4
        self.noise = noise + _JITTER * covariance.diagonal(points)[0]
        order = np.random.default_rng(0).permutation(len(points))
        nobody = np.full(len(order[:_LANDMARKS]), -1)
        self.landmarks = replace(points[order[:_LANDMARKS]], sites=nobody, places=nobody)
        between = covariance(self.landmarks, self.landmarks)
        np.einsum("dii->di", between)[:] = (1 + 1e-6) * covariance.diagonal(self.landmarks)
        (self.to_features,) = _inverse_roots(between).mT
        self.features = np.hstack(
            [self._features(points[strip]) for strip in strips(len(points), _LANDMARKS)]
        )
        self.tree = KDTree(where := _where(covariance, points))
        self.near = np.empty((len(points), _NEIGHBOURS), int)
        self.near[order] = np.append(order, -1)[_earlier_neighbours(where[order])]
        parts = [
            self._weights(points[strip], self.features[0, strip], self.near[strip])
            for strip in _strips(len(points), self.width)
        ]
        self.weights, left = map(np.concatenate, zip(*parts, strict=True))
        self.deviations = np.sqrt(left + self.noise)

    def _features(self, points: Points) -> np.ndarray:
        return self.covariance(points, self.landmarks) @ self.to_features

    def _weights(
        self, points: Points, features: np.ndarray, near: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Kriging what the landmarks leave: the neighbours' weights, and the variance left."""
        others, theirs, exists = self.points[near], self.features[0, near], near >= 0
        between = self.covariance(others, others) - theirs @ theirs.mT
        between *= exists[:, None] & exists[..., None]
        np.einsum("sii->si", between)[:] += self.noise[near] + ~exists
        cross = (self.covariance(others, points[:, None]) - theirs @ features[..., None])[..., 0]
        weights = np.linalg.solve(between, (cross * exists)[..., None])[..., 0]
        left = self.covariance.diagonal(points)[0] - (features**2).sum(axis=1)
        return weights, (left - (weights * cross).sum(axis=1)).clip(0)

    def whiten(self, columns: np.ndarray) -> np.ndarray:
        rest = columns[0].copy()
        for strip in strips(len(rest), _NEIGHBOURS * rest.shape[1]):
            rest[strip] -= (self.weights[strip, None] @ columns[0, self.near[strip]])[:, 0]
        return (rest / self.deviations[:, None])[None]

    def krige(self, points: Points, columns: np.ndarray, whitened: np.ndarray) -> _Kriged:
        near = self.tree.query(_where(self.covariance, points), _NEIGHBOURS)[1]
        features = self._features(points)
        weights, left = self._weights(points, features[0], near)
        return _Kriged((weights[:, None] @ columns[0, near]).swapaxes(0, 1), left[None], features)


def _where(covariance: Covariance, points: Points) -> np.ndarray:
    """The coordinates in which neighbours are near. A site's own measurements are nearest."""
    where = points.positions if points.positions.size else covariance.weighted(points)[0]
    return np.column_stack([where, 1e-12 * points.sites])


def _earlier_neighbours(where: np.ndarray) -> np.ndarray:
    """Each point's nearest among those before it, padded with -1."""
    near, start = np.full((len(where), _NEIGHBOURS), -1), 1
    while start < len(where):
        # Most of a tree's points are then earlier than any point that is looked up in it.
        stop = min(len(where), max(start + start // 4, 3 * _NEIGHBOURS))
        found = KDTree(where[:stop]).query(where[start:stop], min(3 * _NEIGHBOURS, stop))[1]
        later = found >= np.arange(start, stop)[:, None]
        first = np.argsort(later, axis=1, kind="stable")[:, :_NEIGHBOURS]
        chosen = np.take_along_axis(np.where(later, -1, found), first, axis=1)
        near[start:stop, : chosen.shape[1]], start = chosen, stop
    return near


class _Conditioned:
    """The process under some draws of its covariance.

    The overall mean, the shared errors and any landmarks are weights on features. `weights` is
    their posterior mean, and `root` a root of their posterior covariance.
    """

    def __init__(self, solver: _Exact | _Vecchia, values: np.ndarray, shared: np.ndarray) -> None:
        self.solver, self.count, self.errors = solver, values.shape[-1], shared.shape[1]
        draws = len(solver.covariance)
        fixed = np.column_stack([np.ones(len(shared)), shared])
        parts = (np.broadcast_to(part, (draws, *part.shape[-2:])) for part in (values, fixed))
        self.columns = np.concatenate([*parts, solver.features], axis=2)
        self.whitened = solver.whiten(self.columns)
        y, z = np.split(self.whitened, [self.count], axis=2)
        # The overall mean has a flat prior.
        precision = z.mT @ z + np.diag(np.arange(z.shape[2]) > 0)
        self.root = _inverse_roots(precision).mT
        along = self.root.mT @ (z.mT @ y)
        self.weights = self.root @ along
        self.squares = (y**2).sum(axis=1) - (along**2).sum(axis=1)

    def at(self, points: Points) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Over (draw, site, ...): the mean, the variance if the weights were known, and the
        loadings on the weights' independent errors."""
        kriged = self.solver.krige(points, self.columns, self.whitened)
        mean, features = kriged.columns[..., : self.count], -kriged.columns[..., self.count :]
        features[..., 0] += 1
        features[..., 1 + self.errors :] += kriged.features
        return mean + features @ self.weights, kriged.variance.clip(0), features @ self.root


def _means(fits: list[_Conditioned], points: Points) -> np.ndarray:
    parts = [points[strip] for strip in _strips(len(points), fits[0].solver.width)]
    return np.concatenate([np.hstack([fit.at(part)[0] for part in parts]) for fit in fits])


@archived("Process")
@dataclass(frozen=True)
class Process:
    """One or more quantities across sites, as a mixture over draws of their covariance.

    Attributes
    ----------
    points, values, noise : each measurement's site, its values and the variance of its own error
    shared_errors : over (measurement, error): the deviations of errors that several share
    weights, scales : over (draw, quantity): each draw's weight, and what multiplies its variances
    """

    covariance: Covariance
    points: Points
    values: np.ndarray
    noise: np.ndarray
    shared_errors: np.ndarray
    weights: np.ndarray
    scales: np.ndarray

    @classmethod
    def of(
        cls,
        covariance: Covariance,
        points: Points,
        values: np.ndarray,
        noise: np.ndarray,
        shared_errors: np.ndarray,
    ) -> "Process":
        """The process of one quantity, in which all draws count alike."""
        if len(points) > EXACT:
            # So many sites leave the parameters in little doubt.
            halves = np.array_split(covariance.parameters, _LARGE_DRAWS)
            covariance = replace(covariance, parameters=np.array([h.mean(axis=0) for h in halves]))
        ones = np.ones((len(covariance), 1))
        return cls(
            covariance, points, values[:, None], noise, shared_errors, ones / len(ones), ones
        )

    @classmethod
    def by_evidence(
        cls, candidates: Covariance, points: Points, values: np.ndarray, noise: np.ndarray
    ) -> "Process":
        """The process in which each quantity weighs the candidates by its restricted likelihood.

        Each quantity has a scale of its own, and `noise` is relative to that.
        """
        some = np.linspace(0, len(points) - 1, min(len(points), 200)).round().astype(int)
        none = np.empty((len(points), 0))
        exact = _Exact(candidates, points[some], noise[some])
        fit = _Conditioned(exact, values[some] - values.mean(axis=0), none[some])
        scales = fit.squares.clip(1e-100) / (len(some) - 1)
        volume = np.log(np.einsum("dii->di", exact.whitening)).sum(axis=1) + np.log(
            fit.root[:, 0, 0]
        )
        evidence = volume[:, None] - (len(some) - 1) / 2 * np.log(scales)
        relative = np.exp(evidence - evidence.max(axis=0))
        worth = relative / relative.sum(axis=0) @ values.var(axis=0)
        kept = np.sort(np.argsort(-worth, kind="stable")[: max(3000 // len(points), _LARGE_DRAWS)])
        weights = np.exp(evidence[kept] - evidence[kept].max(axis=0))
        return cls(
            candidates[kept], points, values, noise, none, weights / weights.sum(0), scales[kept]
        )

    def __getstate__(self) -> dict[str, Any]:
        # The factors are far larger than the measurements, and a worker can make its own.
        return {name: value for name, value in vars(self).items() if name != "_conditioned"}

    def _solvers(self) -> Iterator[_Exact | _Vecchia]:
        if len(self.points) <= EXACT:
            yield _Exact(self.covariance, self.points, self.noise)
            return
        for draw in range(len(self.covariance)):
            yield _Vecchia(self.covariance[[draw]], self.points, self.noise)

    @cached_property
    def _conditioned(self) -> list[_Conditioned]:
        return [_Conditioned(one, self.values, self.shared_errors) for one in self._solvers()]

    def _by_draw(self, points: Points) -> list[np.ndarray]:
        each = [fit.at(points) for fit in self._conditioned]
        return [np.concatenate(parts) for parts in zip(*each, strict=True)]

    def at(self, points: Points) -> tuple[np.ndarray, np.ndarray]:
        """The posterior mean and variance, over (site, quantity)."""
        mean, variance = np.empty((2, len(points), self.values.shape[1]))
        for strip in _strips(len(points), self._conditioned[0].solver.width):
            means, left, loadings = self._by_draw(points[strip])
            mean[strip] = np.einsum("dq,dsq->sq", self.weights, means)
            within = (left + (loadings**2).sum(axis=2))[..., None] * self.scales[:, None]
            between = (means - mean[strip]) ** 2
            variance[strip] = np.einsum("dq,dsq->sq", self.weights, within + between)
        return mean, variance

    def mean_given(self, values: np.ndarray) -> Callable[[Points], np.ndarray]:
        """What gives each draw's posterior mean, had other values been measured.

        Both those and the means are over (draw, site, set of values).
        """
        solvers = [fit.solver for fit in self._conditioned]
        parts = zip(solvers, np.split(values, len(solvers)), strict=True)
        return partial(_means, [_Conditioned(*part, self.shared_errors) for part in parts])

    def with_shared_errors(self, points: Points) -> tuple[np.ndarray, np.ndarray]:
        """The joint posterior of one quantity at a few sites and then of the shared errors, which
        are in units of their deviations: the mean and the covariance. It leaves out how the sites'
        own errors go together."""
        means, left, loadings = self._by_draw(points)
        errors = slice(1, 1 + self.shared_errors.shape[1])
        weights = np.concatenate([fit.weights[:, errors] for fit in self._conditioned])
        roots = np.concatenate([fit.root[:, errors] for fit in self._conditioned])
        means, loadings = np.hstack([means, weights])[..., 0], np.hstack([loadings, roots])
        mean, left = means.mean(axis=0), np.append(left.mean(axis=0), np.zeros(roots.shape[1]))
        between = (means - mean).T @ (means - mean) / len(means)
        return mean, (loadings @ loadings.mT).mean(axis=0) + np.diag(left) + between

    def correlation(self, points: Points) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        """The posterior correlation between some of these sites and others, given by number."""
        near = np.arange(len(self.points))
        if len(near) > EXACT:
            where = [_where(self.covariance, one) for one in (points, self.points)]
            near = np.argsort(KDTree(where[0]).query(where[1])[0], kind="stable")[:EXACT]
        covariance = self.covariance.thinned(8)
        exact = _Exact(covariance, self.points[near], self.noise[near])
        fit = _Conditioned(exact, self.values[near], self.shared_errors[near])

        @lru_cache(maxsize=2)
        def parts(numbers: bytes) -> tuple[Points, np.ndarray, np.ndarray, np.ndarray]:
            sites = points[np.frombuffer(numbers, int)]
            _, left, loadings = fit.at(sites)
            deviation = np.sqrt((left + (loadings**2).sum(axis=2)).mean(axis=0))
            return sites, exact.to_measured(sites), loadings, deviation

        def between(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
            b, cross_b, loadings_b, deviation_b = parts(columns.tobytes())
            a, cross_a, loadings_a, deviation_a = parts(rows.tobytes())
            each = covariance(a, b) - cross_a @ cross_b.mT + loadings_a @ loadings_b.mT
            return each.mean(axis=0) / np.outer(deviation_a, deviation_b).clip(1e-100)

        return between
