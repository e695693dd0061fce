"""The conditional embedding on NumPy arrays: sums for each block, their total, and its solution.

With features z(x), the weights of the atoms of y given x are a ridge regression of each row's
`shares` on z. It has an intercept, so the weights sum to 1, and a large λ gives y's marginal.
"""

from dataclasses import dataclass

import numpy as np

from zsr_dask.embeddings.atoms import shares
from zsr_dask.embeddings.validity import valid_cdf
from zsr_dask.kernels.features import Fourier, Nystroem, with_constant

# Rows whose features are held at a time.
STRIP_ROWS = 2048
# The values of λ to try, as shares of the kernel's trace.
_GRID = np.logspace(1, -10, 34)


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
