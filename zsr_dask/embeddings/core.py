"""Embeddings as weighted samples: the exact form, and the oracle of the low-rank ones."""

from collections.abc import Callable
from copy import copy

import numpy as np
from numpy.typing import ArrayLike

from zsr_dask.embeddings.labels import column_names, column_order, in_order
from zsr_dask.embeddings.samples import as_sample, as_weights, check_exact, check_paired
from zsr_dask.embeddings.spaces import FeatureMap, choose_kernel
from zsr_dask.kernels.features import strips
from zsr_dask.kernels.functions import Kernel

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
        self._names, self._total = column_names(points), 1.0

    def __call__(self, rows: ArrayLike) -> np.ndarray:
        """μ(x) at each row."""
        return kernel_sums(self.kernel, self._rows(rows, "The rows"), self.points, self.weights)

    def expect(self, function: Callable[[np.ndarray], ArrayLike] | None = None) -> np.ndarray:
        """E[f(X)] = ⟨f, μ⟩, for an f that gives a value or a row for each point. No f: E[X].

        A kernel rule's weights sum only roughly to 1, so for its result this divides by their sum.
        """
        values = np.asarray(self.points if function is None else function(self.points), float)
        if values.shape[:1] != self.weights.shape:
            raise ValueError(
                f"The function must give a result for each of the {len(self.points):,} points, "
                f"not an array of shape {values.shape}."
            )
        return np.tensordot(self.weights, values, 1) / self._total

    def inner(self, other: "Embedding") -> float:
        """⟨μ, ν⟩."""
        _check_comparable(self, other)
        return float(other.weights @ self(other._like(self).points))

    def distance(self, other: "Embedding") -> float:
        """‖μ − ν‖, the biased MMD. Not its square."""
        return _distance(self.inner(other), self.inner(self), other.inner(other))

    def _rows(self, rows: ArrayLike, name: str) -> np.ndarray:
        return as_sample(in_order(rows, self._names), name, self.points.shape[1])

    def _like(self, other: "Embedding", name: str | None = None) -> "Embedding":
        """The same embedding, with its columns in the other's order. See `column_order`."""
        if (order := column_order(self._names, other._names, name)) is None:
            return self
        same = copy(self)
        same.points, same._names = self.points[:, order], other._names
        return same

    def _with(self, points: np.ndarray, weights: np.ndarray, total: float) -> "Embedding":
        """Another embedding with the same kernel and columns. `expect` divides by `total`."""
        other = copy(self)
        other.points, other.weights, other._total = points, weights, total
        return other

    def _vector(self, features: FeatureMap) -> np.ndarray:
        """Σᵢ aᵢ z(xᵢ), for a finite feature map z."""
        parts = strips(len(self.points), features.width)
        return np.sum([self.weights[part] @ features(self.points[part]) for part in parts], axis=0)

    def __repr__(self) -> str:
        return f"<Embedding: {len(self.points):,} points, {self.kernel}>"


class JointEmbedding:
    """C = Σᵢ aᵢ k(xᵢ, ·) ⊗ l(yᵢ, ·), from two embeddings whose points are paired.

    Unless given, the weights are those that x or y was made with, or else 1/n. `x` and `y` are then
    its marginals.
    """

    def __init__(self, x: Embedding, y: Embedding, weights: ArrayLike | None = None) -> None:
        if not isinstance(x, Embedding) or not isinstance(y, Embedding):
            raise TypeError(
                "Give two embeddings, as in JointEmbedding(Embedding(x), Embedding(y))."
            )
        check_paired(x=x.points, y=y.points)
        total = 1.0
        if weights is None:
            weighted = [one for one in (x, y) if (one.weights != 1 / len(one.weights)).any()] or [x]
            if not np.array_equal(weighted[0].weights, weighted[-1].weights):
                raise ValueError("x and y have different weights. Give the pairs' own as weights=.")
            weights, total = weighted[0].weights, weighted[0]._total
        self.weights = as_weights(weights, len(x.points))
        self.x, self.y = (one._with(one.points, self.weights, total) for one in (x, y))

    def __call__(self, x: ArrayLike, y: ArrayLike) -> np.ndarray:
        """C(x, y) at each pair of rows."""
        x, y = self.x._rows(x, "x"), self.y._rows(y, "y")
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
        x, y = other.x._like(self.x), other.y._like(self.y)
        return float(other.weights @ self(x.points, y.points))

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
