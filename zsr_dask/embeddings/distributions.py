"""The distribution of a number y, held on a few of its values, and its conditional embedding.

The values are called atoms. With features z(x), the weights of the atoms given x are a ridge
regression of each row's `shares` on z. It has an intercept, so the weights sum to 1, and a large λ
gives y's marginal. Weights may be negative, so `valid_cdf` repairs their running sum.
`ConditionalEmbedding` and `ConditionalDSIL` both rest on this.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from zsr_dask._archive import archived
from zsr_dask.kernels.features import Fourier, Nystroem, with_constant
from zsr_dask.kernels.functions import Kernel

# Rows whose features are held at a time.
STRIP_ROWS = 2048
# The values of λ to try, as shares of the kernel's trace.
_GRID = np.logspace(1, -10, 34)
# The most values of y that the low-rank form tells apart.
ATOMS = 512
_CUTS = 32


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
        on_side = 1 + self.weight * self.side(a[:, cut:], b[:, cut:])
        return (1 + super().__call__(a[:, :cut], b[:, :cut])) * on_side

    def diagonal(self, a: np.ndarray) -> np.ndarray:
        cut = -self.n_side
        on_side = 1 + self.weight * self.side.diagonal(a[:, cut:])
        return (1 + super().diagonal(a[:, :cut])) * on_side


@dataclass(frozen=True)
class Basis:
    """The coordinates of x and of y. Cross-validation scores the CDF of y at the `cuts`."""

    center: np.ndarray
    scale: np.ndarray
    features: Nystroem | Fourier
    atoms: np.ndarray
    cuts: np.ndarray

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """(1, z(x)) for each row."""
        return with_constant(self.features((rows - self.center) / self.scale))


@dataclass(frozen=True)
class Conditional:
    """A solved embedding: the raw weights of the atoms given x are basis(x) @ coef."""

    basis: Basis
    coef: np.ndarray
    regularization: float

    def cdf(self, rows: np.ndarray) -> np.ndarray:
        """A valid CDF at the atoms, for each row."""
        return valid_cdf(np.cumsum(self.basis(rows) @ self.coef, axis=1))


@dataclass(frozen=True)
class Sums:
    """Products of (1, z) with itself and with 1[y ≤ cut] by fold, and with y's shares in all."""

    gram: np.ndarray
    steps: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(
        cls, basis: Basis, rows: np.ndarray, y: np.ndarray, folds: np.ndarray, n_splits: int
    ) -> "Sums":
        """The sums of one block, whose rows lie in the numbered `folds`."""
        width = basis.features.width + 1
        gram = np.zeros((n_splits, width, width))
        steps = np.zeros((n_splits, width, len(basis.cuts)))
        total = np.zeros((len(basis.atoms), width))
        for fold in range(n_splits):
            members = np.flatnonzero(folds == fold)
            for start in range(0, len(members), STRIP_ROWS):
                part = members[start : start + STRIP_ROWS]
                z = basis(rows[part])
                gram[fold] += z.T @ z
                steps[fold] += z.T @ (y[part, None] <= basis.cuts)
                total += shares(y[part], basis.atoms).T @ z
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

    def solve(self, basis: Basis, regularization: float | None = None) -> Conditional:
        """The embedding of all folds' rows, at this λ or at the best."""
        if regularization is None:
            regularization, _ = self.cross_validate()
        gram = self.gram.sum(axis=0)
        spectrum, axes = _principal_axes(gram)
        coef = (axes / (spectrum + regularization)) @ (axes.T @ self.shares)
        coef[0] += self.shares[0] / gram[0, 0]
        return Conditional(basis, coef, float(regularization))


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
    return bandwidth is None and kernel not in ("linear", "delta")
