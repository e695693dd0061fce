"""The distribution of a number y, held on a few of its values, and its conditional embedding.

The values are called atoms. With features z(x), the weights of the atoms given x are a ridge
regression of each row's `shares` on z. It has an intercept, so the weights sum to 1, and a large λ
gives y's marginal. Weights may be negative, so `valid_cdf` repairs their running sum.
`ConditionalEmbedding` and `ConditionalDSIL` both rest on this.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from zsr_dask._archive import archived
from zsr_dask.embeddings.options import choose_map
from zsr_dask.kernels.features import FeatureMap, Scaling, strips
from zsr_dask.kernels.functions import Kernel

# Rows whose features are held at a time.
STRIP_ROWS = 2048
# The values of λ to try, as shares of the kernel's trace.
_GRID = np.logspace(1, -10, 34)
# The most values of y that the low-rank form tells apart.
ATOMS = 512
_CUTS = 32
_NONE = np.empty(0)


def choose_atoms(values: np.ndarray, count: int) -> np.ndarray:
    """At most `count` increasing values, from the least to the greatest: all, if they are few."""
    distinct = np.unique(values)
    if len(distinct) <= count:
        return distinct
    # Quantiles follow the bulk and land on common values. Even steps cover the tails.
    even = np.linspace(distinct[0], distinct[-1], count // 4 + 2)[1:-1]
    bulk = np.quantile(values, np.linspace(0, 1, count - len(even)), method="inverted_cdf")
    return np.union1d(bulk, even)


def shares(values: np.ndarray, atoms: np.ndarray) -> csr_array:
    """A row for each value, which splits it between the atoms on either side and keeps its mean.

    >>> shares(np.array([1.0, 4.0, 9.0]), np.array([0.0, 4.0, 6.0])).toarray()
    array([[0.75, 0.25, 0.  ],
           [0.  , 1.  , 0.  ],
           [0.  , 0.  , 1.  ]])
    """
    place = np.interp(values, atoms, np.arange(len(atoms)))
    lower = place.astype(int)
    weights = np.column_stack([lower + 1 - place, place - lower]).ravel()
    columns = np.column_stack([lower, np.minimum(lower + 1, len(atoms) - 1)]).ravel()
    starts = np.arange(0, len(weights) + 1, 2)
    return csr_array((weights, columns, starts), shape=(len(values), len(atoms)))


def function_values(
    function: Callable[[np.ndarray], ArrayLike] | None, points: np.ndarray
) -> np.ndarray:
    """A user's function at each point, or the points themselves."""
    values = np.asarray(points if function is None else function(points.copy()), float)
    if values.shape[:1] != points.shape[:1] or not np.isfinite(values).all():
        raise ValueError(
            f"The function is given {len(points):,} points at once, from {points.min():g} to "
            f"{points.max():g}, and must return a finite value or row for each."
        )
    return values


def valid_cdf(raw: np.ndarray) -> np.ndarray:
    """Clip each row to [0, 1], sort it, and end it at 1. A valid CDF is left as it is.

    Sorting is the rearrangement of Chernozhukov, Fernández-Val and Galichon (2009). Neither step
    can move the values, taken together, further from those of the true CDF.

    >>> valid_cdf(np.array([[-0.1, 0.5, 0.4, 0.9]]))
    array([[0. , 0.4, 0.5, 1. ]])
    """
    cdf = np.clip(raw, 0, 1)
    cdf[:, -1] = 1
    cdf.sort(axis=1)
    return cdf


def valid_weights(raw: np.ndarray) -> np.ndarray:
    """Drop the negative weights, and scale the rest to sum to 1. With none left, all are equal."""
    weights = np.maximum(raw, 0)
    total = weights.sum()
    return weights / total if total > 0 else np.full(len(raw), 1 / len(raw))


def exceedances(cdf: np.ndarray, atoms: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """P(y > threshold), with a column for each threshold."""
    below = np.searchsorted(atoms, thresholds, side="right")
    return np.where(below > 0, 1 - cdf[:, below - 1], 1.0)


def quantiles(cdf: np.ndarray, atoms: np.ndarray, q: np.ndarray) -> np.ndarray:
    """The first atom at which the CDF reaches q, for a row of q or one for each row of the CDF."""
    # The quantile at 0 is the first atom that has any probability.
    q = np.broadcast_to(np.maximum(q, np.finfo(float).tiny), (len(cdf), q.shape[-1]))
    return atoms[np.array([row.searchsorted(wanted) for row, wanted in zip(cdf, q, strict=True)])]


@archived("ProductKernel")
@dataclass(frozen=True)
class ProductKernel(Kernel):
    """DSIL's (1 + k(x, x′))(1 + weight · side(s, s′)), where the last `n_side` columns are s."""

    n_side: int = 1
    side: Kernel = Kernel("linear")  # noqa: RUF009
    weight: float = 1.0

    def __call__(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        cut = -self.n_side
        values = super().__call__(a[:, :cut], b[:, :cut])
        values += 1
        # Rows come site by site, so the kernel on s is needed only where s changes.
        changes = np.append(True, (a[1:, cut:] != a[:-1, cut:]).any(axis=1))
        on_side = 1 + self.weight * self.side(a[changes, cut:], b[:, cut:])
        values *= on_side if len(on_side) == 1 else on_side[changes.cumsum() - 1]
        return values

    def diagonal(self, a: np.ndarray) -> np.ndarray:
        cut = -self.n_side
        on_side = 1 + self.weight * self.side.diagonal(a[:, cut:])
        return (1 + super().diagonal(a[:, :cut])) * on_side


@archived("Embedded")
@dataclass(frozen=True)
class ConditionalWeights:
    """A solved conditional embedding: given x, the raw weights of `atoms` are (1, basis(x)) @ coef.

    `choice` holds the parameters that it was fitted with.
    """

    basis: FeatureMap
    coef: np.ndarray
    atoms: np.ndarray
    choice: dict[str, Any]

    @cached_property
    def _running(self) -> np.ndarray:
        return self.coef.cumsum(axis=1)

    def expect(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        """For each row, the sum under the raw weights of `values`, which has an entry per atom."""
        coef = self.coef @ values
        return coef[0] + self.basis.project(rows, coef[1:])

    def exceedance(self, rows: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """P(y > threshold | x), as (row, threshold)."""
        found = np.empty((len(rows), len(thresholds)))
        for strip in strips(len(rows), len(self.coef)):
            found[strip] = exceedances(self._cdf(rows[strip]), self.atoms, thresholds)
        return found

    def quantile(self, rows: np.ndarray, q: np.ndarray) -> np.ndarray:
        """The quantiles of y, as (row, q). `q` is a vector, or has a row for each row."""
        q = np.broadcast_to(q, (len(rows), q.shape[-1]))
        found = np.empty(q.shape)
        for strip in strips(len(rows), len(self.coef)):
            found[strip] = quantiles(self._cdf(rows[strip]), self.atoms, q[strip])
        return found

    def _cdf(self, rows: np.ndarray) -> np.ndarray:
        return valid_cdf(self.basis(rows) @ self._running[1:] + self._running[0])


@dataclass(frozen=True)
class Sums:
    """All that a fit needs of its rows. Those of several blocks add up with `+`.

    For each fold, `gram` has the products of (1, z) with itself, and `steps` those with the
    indicators 1[y ≤ cut]. For all folds together, `shares` has those with y's shares of the atoms.
    """

    gram: np.ndarray
    steps: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(
        cls,
        features: FeatureMap,
        rows: np.ndarray,
        y: np.ndarray,
        *,
        cuts: np.ndarray = _NONE,
        atoms: np.ndarray = _NONE,
        folds: np.ndarray | None = None,
        n_splits: int = 1,
        weights: np.ndarray | None = None,
        least_ridge: float = 1e-7,
    ) -> "Sums":
        """The sums of some rows, which lie in the numbered `folds`.

        Cross-validation needs `cuts`, and solving needs `atoms`. `least_ridge` is the smallest λ
        that will matter, divided by the number of rows.
        """
        width = features.width + 1
        plain, whitening = features.unwhitened(np.eye(width))
        # Whitening the sums spares whitening each row, but magnifies their rounding.
        size = features.kernel.diagonal(features.scaled(rows[:STRIP_ROWS])).max(initial=1)
        late = np.finfo(float).eps * size**2 * np.vdot(whitening, whitening) < 1e-4 * least_ridge
        gram, steps = np.zeros((n_splits, width, width)), np.zeros((n_splits, width, len(cuts)))
        total = np.zeros((len(atoms), width))
        for fold in range(n_splits):
            members = np.arange(len(y)) if folds is None else np.flatnonzero(folds == fold)
            for start in range(0, len(members), STRIP_ROWS):
                part = members[start : start + STRIP_ROWS]
                z = np.ones((len(part), width))
                for strip in strips(len(part), width):
                    z[strip, 1:] = (plain if late else features)(rows[part[strip]])
                weighted = (
                    z if weights is None or (weights[part] == 1).all() else z * weights[part, None]
                )
                gram[fold] += z.T @ weighted
                steps[fold] += weighted.T @ (y[part, None] <= cuts)
                if len(atoms):
                    total += shares(y[part], atoms).T @ weighted
        if late:
            return cls(whitening.T @ gram @ whitening, whitening.T @ steps, (total @ whitening).T)
        return cls(gram, steps, total.T)

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(self.gram + other.gram, self.steps + other.steps, self.shares + other.shares)

    def cross_validate(
        self, regularization: float | None = None, trains: np.ndarray | None = None
    ) -> tuple[float, float]:
        """The best λ, or the given one, and its held-out loss less that of y's marginal.

        The loss is the squared distance in the feature space of y whose coordinates are
        1[y ≤ cut]. That is the Brier score, averaged over the cuts. `trains` has a row for each
        fold, which marks the folds to train on when it is held out: by default, all the others.
        """
        gram, steps = self.gram.sum(axis=0), self.steps.sum(axis=0)
        trains = ~np.eye(len(self.gram), dtype=bool) if trains is None else trains
        trace = np.trace(gram[1:, 1:]) or 1.0
        grid = trace * _GRID if regularization is None else np.array([regularization])
        losses = np.zeros(len(grid))
        for held_gram, held_steps, train in zip(self.gram, self.steps, trains, strict=True):
            train_gram, train_steps = self.gram[train].sum(axis=0), self.steps[train].sum(axis=0)
            if not (held_gram[0, 0] and train_gram[0, 0]):
                continue
            spectrum, axes = _principal_axes(train_gram)
            fitted = axes.T @ train_steps
            marginal = train_steps[0] / train_gram[0, 0]
            wanted = axes.T @ (held_steps - np.outer(held_gram[0], marginal))
            square = (axes.T @ held_gram @ axes) * (fitted @ fitted.T)
            shrink = 1 / (spectrum + grid[:, None])
            losses += np.sum(shrink * (shrink @ square - 2 * np.sum(fitted * wanted, axis=1)), 1)
        best = losses.argmin()
        return float(grid[best]), float(losses[best] / (gram[0, 0] * steps.shape[1]))

    def solve(
        self, features: FeatureMap, atoms: np.ndarray, choice: dict[str, Any]
    ) -> ConditionalWeights:
        """The embedding of all folds' rows, with the λ of `choice["regularization"]`."""
        gram = self.gram.sum(axis=0)
        spectrum, axes = _principal_axes(gram)
        coef = (axes / (spectrum + choice["regularization"])) @ (axes.T @ self.shares)
        coef[0] += self.shares[0] / gram[0, 0]
        return ConditionalWeights(*features.unwhitened(coef), atoms, choice)


def _principal_axes(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The spectrum of the centred features, and the map from (1, z) to their principal axes."""
    mean = gram[0, 1:] / gram[0, 0]
    spectrum, vectors = np.linalg.eigh(gram[1:, 1:] - np.outer(gram[0, 1:], mean))
    # An axis with no more variance than rounding gives would only magnify it under a small λ.
    kept = spectrum > 1e-14 * np.trace(gram[1:, 1:])
    return spectrum[kept], np.vstack([-mean @ vectors[:, kept], vectors[:, kept]])


def cuts_of(y: np.ndarray) -> np.ndarray:
    """The values at which cross-validation scores the CDF."""
    return np.unique(np.quantile(y, (np.arange(_CUTS) + 0.5) / _CUTS, method="inverted_cdf"))


def searches_bandwidth(kernel: str, bandwidth: float | None) -> bool:
    """Whether the bandwidth is left to cross-validation."""
    return bandwidth is None and kernel not in ("linear", "delta")


def with_landmarks(
    scaling: Scaling, kernel: Kernel, rows: np.ndarray, rank: int, seed: int
) -> FeatureMap:
    """The kernel's feature map, with up to `rank` of these scaled rows as landmarks."""
    # Pivoting finds all of a finite span, where landmarks at random miss a rare site.
    approximation = "cholesky" if kernel.name == "linear" else "nystroem"
    features = choose_map(rows, kernel, rank, approximation, seed)
    return FeatureMap(scaling.center, scaling.scale, kernel, features)
