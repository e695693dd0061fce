"""Embeddings as weighted samples: the exact form, and the oracle of the low-rank ones."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from zsr_dask.embeddings.samples import as_sample, as_weights, check_exact, check_paired
from zsr_dask.embeddings.spaces import FeatureMap, choose_kernel
from zsr_dask.kernels.functions import Kernel
from zsr_dask.kernels.maps import strips

# Sums over pairs of rows hold one strip at a time, so only their time limits them.
SUMMED_ROWS = 50_000


class Embedding:
    """μ = Σᵢ aᵢ k(xᵢ, ·). The weights are 1/n unless given, and may be negative.

    Embeddings can be compared if they share a kernel: give both one `bandwidth`, or give the
    second `kernel=first.kernel`.

    >>> p = Embedding([0, 0, 1, 1], kernel="delta")
    >>> p([0, 2]), p.inner(Embedding([1], kernel="delta")), float(p.expect(lambda x: x[:, 0] + 1))
    (array([0.5, 0. ]), 0.5, 1.5)
    """

    def __init__(
        self,
        points: ArrayLike,
        weights: ArrayLike | None = None,
        kernel: str | Kernel = "rbf",
        bandwidth: float | None = None,
    ) -> None:
        self.points = as_sample(points, "The sample")
        self.weights = as_weights(weights, len(self.points))
        self.kernel = choose_kernel(self.points, kernel, bandwidth)

    def __call__(self, rows: ArrayLike) -> np.ndarray:
        """μ(x) at each row."""
        rows = as_sample(rows, "The rows", self.points.shape[1])
        return kernel_sums(self.kernel, rows, self.points, self.weights)

    def expect(self, function: Callable[[np.ndarray], ArrayLike] | None = None) -> np.ndarray:
        """E[f(X)] = ⟨f, μ⟩, for an f that gives a value or a row for each point. No f: E[X]."""
        values = np.asarray(self.points if function is None else function(self.points), float)
        if values.shape[:1] != self.weights.shape:
            raise ValueError(
                f"The function must give a result for each of the {len(self.points):,} points, "
                f"not an array of shape {values.shape}."
            )
        return np.tensordot(self.weights, values, 1)

    def inner(self, other: "Embedding") -> float:
        """⟨μ, ν⟩."""
        _check_comparable(self, other)
        return float(other.weights @ self(other.points))

    def distance(self, other: "Embedding") -> float:
        """‖μ − ν‖, the biased MMD. Not its square."""
        return _distance(self.inner(other), self.inner(self), other.inner(other))

    def _vector(self, features: FeatureMap) -> np.ndarray:
        """Σᵢ aᵢ z(xᵢ), for a finite feature map z."""
        parts = strips(len(self.points), features.width)
        return np.sum([self.weights[part] @ features(self.points[part]) for part in parts], axis=0)

    def __repr__(self) -> str:
        return f"<Embedding: {len(self.points):,} points, {self.kernel}>"


class JointEmbedding:
    """C = Σᵢ aᵢ k(xᵢ, ·) ⊗ l(yᵢ, ·), from two embeddings whose points are paired.

    The weights are 1/n unless given. `x` and `y` are then its marginals.
    """

    def __init__(self, x: Embedding, y: Embedding, weights: ArrayLike | None = None) -> None:
        check_paired(x=x.points, y=y.points)
        self.weights = as_weights(weights, len(x.points))
        self.x = Embedding(x.points, self.weights, x.kernel)
        self.y = Embedding(y.points, self.weights, y.kernel)

    def __call__(self, x: ArrayLike, y: ArrayLike) -> np.ndarray:
        """C(x, y) at each pair of rows."""
        x = as_sample(x, "x", self.x.points.shape[1])
        y = as_sample(y, "y", self.y.points.shape[1])
        check_paired(x=x, y=y)
        values = np.empty(len(x))
        for part in strips(len(x), len(self.weights)):
            product = self.x.kernel(x[part], self.x.points) * self.y.kernel(y[part], self.y.points)
            values[part] = product @ self.weights
        return values

    def inner(self, other: "JointEmbedding") -> float:
        """⟨C, D⟩."""
        _check_comparable(self.x, other.x)
        _check_comparable(self.y, other.y)
        return float(other.weights @ self(other.x.points, other.y.points))

    def distance(self, other: "JointEmbedding") -> float:
        """‖C − D‖."""
        return _distance(self.inner(other), self.inner(self), other.inner(other))

    def __repr__(self) -> str:
        return f"<JointEmbedding: {len(self.weights):,} pairs, {self.x.kernel} ⊗ {self.y.kernel}>"


def kernel_sums(
    kernel: Kernel, rows: np.ndarray, points: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """k(rows, points) @ weights, without holding the whole matrix."""
    parts = strips(len(rows), len(points))
    return np.concatenate([kernel(rows[part], points) @ weights for part in parts])


def _check_comparable(first: Embedding, second: Embedding) -> None:
    if first.kernel != second.kernel:
        raise ValueError(
            f"Embeddings under {first.kernel} and {second.kernel} cannot be compared. "
            "Make the second with kernel=first.kernel."
        )
    check_exact(max(len(first.points), len(second.points)), "an inner product", SUMMED_ROWS)


def _distance(between: float, first: float, second: float) -> float:
    return float(np.sqrt(max(first + second - 2 * between, 0)))
