"""A Gaussian process across stations, from their descriptions to their coefficients.

Each coefficient of station t is μ + g(sₜ) + uₜ, where g has the covariance ρ k(s, s′) and the
station's own effect u has the variance 1 − ρ, both times that coefficient's scale. Neither ρ nor
the kernel k is chosen: predictions are averaged over them, weighted by the restricted likelihood.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.spatial.distance import cdist
from scipy.special import softmax

from zsr_dask._archive import archived
from zsr_dask.kernels.features import Scaling
from zsr_dask.kernels.functions import Kernel

_SHARES = np.array([0, 0.2, 0.4, 0.6, 0.8, 0.9, 0.97, 0.997])
# The evidence is weighed on this many stations, and beyond the second count the posterior goes
# through that many landmarks.
_WEIGHED, _EXACT = 300, 800
# The most numbers that the posterior's matrices may hold, which limits the models that are kept.
_ENTRIES = 2**22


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
class StationProcess:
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

    @classmethod
    def fit(
        cls,
        points: np.ndarray,
        values: np.ndarray,
        noise: np.ndarray,
        candidates: Sequence[tuple[Kernel, np.ndarray]],
    ) -> "StationProcess":
        """Weigh some kernels, each with a mask of its columns, on two stations or more."""
        # Without a description, ρ = 0 is the only model, and any kernel will do for it.
        kernels, columns = zip(
            *(candidates or [(Kernel("linear"), np.zeros(points.shape[1], bool))]), strict=True
        )
        some = _spread_over(len(points), _WEIGHED)
        evidence = np.array(
            [
                _log_evidence(kernel(own := points[some][:, mask], own), values[some], noise[some])
                for kernel, mask in zip(kernels, columns, strict=True)
            ]
        )
        evidence[:, 1:] -= 0 if candidates else np.inf
        weights = softmax(evidence, axis=(0, 1))
        weights[0, 0], weights[1:, 0] = weights[:, 0].sum(axis=0), 0
        # The models that explain most of the differences between stations are the ones to keep.
        worth = weights @ (values.var(axis=0) + 1e-100)
        most = max(_ENTRIES // min(len(points), _EXACT) ** 2, 4)
        least = max(np.sort(worth, axis=None)[-most:][0], 1e-4 * worth.max())
        kept = worth >= least
        weights = softmax(np.where(kept[..., None], np.log(weights + 1e-300), -np.inf), axis=(0, 1))
        used = kept.any(axis=1)
        chosen = tuple(kernel for kernel, use in zip(kernels, used, strict=True) if use)
        blank = cls(
            points, values, noise, chosen, np.array(columns)[used], weights[used], values[0], values
        )
        posteriors = list(blank._solve(variance=False))
        level = np.vstack([one.weights * one.level for one in posteriors]).sum(axis=0)
        coef = np.array([np.einsum("rc,rlc->lc", one.weights, one.coef) for one in posteriors])
        return replace(blank, level=level, coef=coef)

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

    def covariance(self, points: np.ndarray, others: np.ndarray, worth: np.ndarray) -> np.ndarray:
        """The posterior covariance between different sites, summed over weighted coefficients."""
        total = np.zeros((len(points), len(others)))
        both = zip(self._to_landmarks(points), self._to_landmarks(others), strict=True)
        each = zip(self.kernels, self.columns, both, self._posteriors, strict=True)
        for kernel, mask, (k, k2), one in each:
            weights = (one.weights * one.scale) @ worth
            total += weights @ one.shares * kernel(points[:, mask], others[:, mask])
            total -= k @ np.tensordot(weights, one.shrink, 1) @ k2.T
            total += ((1 - k @ one.ones.T) * (weights / one.total)) @ (1 - one.ones @ k2.T)
        return total

    @cached_property
    def _posteriors(self) -> list[_Posterior]:
        return list(self._solve(variance=True))

    def _solve(self, variance: bool) -> Iterator[_Posterior]:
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
                    inverse = cho_solve(factor, np.eye(m), check_finite=False) if variance else 0
                else:
                    # The covariance is low rank plus diagonal, so Woodbury's identity inverts it.
                    own = (own + share * unexplained)[:, None]
                    inner = z.T @ (z / own)
                    factor = cho_factor(np.eye(len(inner)) + share * inner, check_finite=False)
                    on_z = cho_solve(factor, z.T @ (wanted / own), check_finite=False)
                    solved, on_kernel = (wanted - share * z @ on_z) / own, whitening @ on_z
                    inverse = whitening @ cho_solve(factor, inner) @ whitening.T if variance else 0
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

    @property
    def explained(self) -> float:
        """The posterior mean of ρ: the share of stations' differences that descriptions hold."""
        worth = self.values.var(axis=0) + 1e-100
        return float(_SHARES @ self.weights.sum(axis=0) @ worth / worth.sum())


def _spread_over(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _log_evidence(gram: np.ndarray, values: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The restricted likelihood over (ρ, coefficient), with μ and the scale integrated out."""
    m = len(values)
    # Scaled so that the noise is alike everywhere, one eigendecomposition serves every ρ.
    root = 1 / np.sqrt(1 + noise)
    spectrum, axes = np.linalg.eigh((gram - np.eye(m)) * np.outer(root, root))
    turned = axes.T @ (np.column_stack([np.ones(m), values - values.mean(axis=0)]) * root[:, None])
    precision = 1 / (1 + _SHARES[:, None] * spectrum)
    total, cross = precision @ turned[:, :1] ** 2, precision @ (turned[:, :1] * turned[:, 1:])
    squares = np.maximum(precision @ turned[:, 1:] ** 2 - cross**2 / total, 1e-100)
    return (np.log(precision).sum(axis=1)[:, None] - np.log(total) - (m - 1) * np.log(squares)) / 2


def candidate_kernels(
    points: np.ndarray,
    groups: np.ndarray,
    values: np.ndarray,
    named: tuple[str, float | None] | None = None,
) -> list[tuple[Kernel, np.ndarray]]:
    """Kernels on subsets of a description's groups of columns. Group 0 is the position.

    `named`, a kernel's name and any bandwidth, replaces the usual shapes.
    """
    present = [int(group) for group in np.unique(groups[np.ptp(points, axis=0) > 0])]
    described = [group for group in present if group]
    if len(present) <= 4:
        subsets = [own for size in range(len(present)) for own in combinations(present, size + 1)]
    else:
        telling = _telling(points, groups, values, described)
        parts = [
            described,
            telling[:3],
            telling[:10],
            *([one] for one in (described if len(described) <= 10 else telling[:3])),
        ]
        subsets = [(0,), *((*own, *where) for own in parts for where in ((), (0,)))]
        subsets = list(dict.fromkeys(tuple(sorted({*own} & {*present})) for own in subsets))
    found: list[tuple[Kernel, np.ndarray]] = []
    for mask in (np.isin(groups, own) for own in subsets if own):
        own = points[:, mask]
        usual = Kernel.on(own, "matern").bandwidth
        if named is not None:
            found.append((Kernel.on(own, *named), mask))
            continue
        # Only a dense network can show what happens over a short distance.
        reaches = [0.5, 2.0, *([0.1] if len(points) > 40 and own.shape[1] <= 4 else [])]
        found += [(Exponential("laplacian", usual * reach), mask) for reach in reaches]
        found.append((Kernel("matern", 2 * usual), mask))
    return found


def _telling(
    points: np.ndarray, groups: np.ndarray, values: np.ndarray, among: list[int]
) -> list[int]:
    """The groups that go with the coefficients by more than chance would give, the best first."""
    x, y = (Scaling.of(array).scaled(array) for array in (points, values))
    worth = values.var(axis=0) / (values.var(axis=0).sum() or 1)
    strength = (x.T @ y) ** 2 / len(x)
    best = {group: strength[groups == group].max(axis=0) for group in among}
    real = {
        g: own @ worth
        for g, own in best.items()
        if own[worth > 0.05].max(initial=0) > 2 * np.log(20 * len(among))
    }
    return sorted(real, key=real.__getitem__, reverse=True)
