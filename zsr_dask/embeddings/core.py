"""Embeddings as weighted samples, and the kernel sum, chain and Bayes rules on them.

Each rule (Song, Fukumizu and Gretton, 2013) learns x given y from a joint embedding, and applies
that to a prior on y. The weights that result are raw: some may be negative, and their sum is near 1
only where the pairs cover the prior.
"""

from collections.abc import Callable
from copy import copy

import numpy as np
from numpy.typing import ArrayLike

from zsr_dask._checks import check_number, warn
from zsr_dask.embeddings.options import Options, choose_kernel
from zsr_dask.embeddings.samples import (
    as_sample,
    as_weights,
    check_exact,
    check_paired,
    check_shape,
    column_names,
    column_order,
    in_order,
    one_row,
)
from zsr_dask.kernels.features import FeatureMap, strips
from zsr_dask.kernels.functions import Kernel

# Sums over pairs of rows hold one strip at a time, so only their time limits them.
SUMMED_ROWS = 50_000
# The chain rule's result holds a row for each pair.
MOST_PAIRS = 10_000_000
# A rule's weights sum to about 1. Below this, the pairs have nothing like its input.
UNHEARD_OF = 1e-3


class Embedding:
    """A distribution as a weighted sample under a kernel: μ = Σᵢ aᵢ k(xᵢ, ·).

    Embeddings can be compared if they share a kernel: give both one `bandwidth`, or give the
    second `kernel=first.kernel`.

    Parameters
    ----------
    points : the sample, over (row, column)
    weights : one for each row, which may be negative; by default 1/n
    kernel : a name, as for `mmd_squared`, or another embedding's kernel
    bandwidth : the kernel's width. None is the median distance between the points

    Examples
    --------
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
        """Return the mean of `function`, which gives a value or a row for each point: ⟨f, μ⟩.

        Without one it is the mean point. A kernel rule's weights sum only roughly to 1, so for its
        result this divides by their sum.
        """
        values = np.asarray(self.points if function is None else function(self.points), float)
        if values.shape[:1] != self.weights.shape:
            raise ValueError(
                f"The function must give a result for each of the {len(self.points):,} points, "
                f"not an array of shape {values.shape}."
            )
        return np.tensordot(self.weights, values, 1) / self._total

    def inner(self, other: "Embedding") -> float:
        """Return the inner product ⟨μ, ν⟩ with the `other` embedding."""
        _check_comparable(self, other)
        return float(other.weights @ self(other._like(self).points))

    def distance(self, other: "Embedding") -> float:
        """Return ‖μ − ν‖, the biased MMD from the `other` embedding. Not its square."""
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
    """The joint distribution of paired samples.

    C = Σᵢ aᵢ k(xᵢ, ·) ⊗ l(yᵢ, ·), from two embeddings whose points are paired.

    Unless given, the weights are those that x or y was made with, or else 1/n. `x` and `y` are then
    its marginals.

    Examples
    --------
    >>> x, y = Embedding([0, 0, 1, 1], kernel="delta"), Embedding([0, 1, 1, 1], kernel="delta")
    >>> JointEmbedding(x, y)([0, 1], [0, 1])
    array([0.25, 0.5 ])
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
        """Return the inner product ⟨C, D⟩ with the `other` joint embedding."""
        _check_comparable(self.x, other.x)
        _check_comparable(self.y, other.y)
        x, y = other.x._like(self.x), other.y._like(self.y)
        return float(other.weights @ self(x.points, y.points))

    def distance(self, other: "JointEmbedding") -> float:
        """Return the distance ‖C − D‖ from the `other` joint embedding."""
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


def sum_rule(
    joint: JointEmbedding,
    prior: Embedding,
    regularization: float = 0.1,
    n_components: int | None = None,
    seed: int = 0,
) -> Embedding:
    """Find the distribution of x if y followed a prior: Σ_y P(x | y) π(y).

    Parameters
    ----------
    joint : the pairs from which x given y is learned
    prior : an embedding on y, which is read under the joint's kernel. One of a single point gives x
        given that y
    regularization : λ, which smooths the estimate of x given y
    n_components, seed : as for `mmd_squared`

    Returns
    -------
    An `Embedding` on the joint's x, with weights (G + λI)⁻¹ G̃ a.

    Examples
    --------
    >>> x, y = Embedding([0, 1, 1, 1], kernel="delta"), Embedding([0, 0, 1, 1], kernel="delta")
    >>> sum_rule(JointEmbedding(x, y), Embedding([0, 1], [0.8, 0.2]), 1e-8)([0, 1]).round(6)
    array([0.4, 0.6])
    """
    prior, features, operator = _given_y(joint, prior, regularization, n_components, seed)
    weights = operator @ prior._vector(features)
    return joint.x._with(joint.x.points, weights, _total(weights, "prior", prior, joint.y))


def chain_rule(
    joint: JointEmbedding,
    prior: Embedding,
    regularization: float = 0.1,
    n_components: int | None = None,
    seed: int = 0,
) -> JointEmbedding:
    """Find the joint distribution of x and y if y followed a prior: P(x | y) π(y).

    Parameters
    ----------
    joint, prior, regularization, n_components, seed : as for `sum_rule`

    Returns
    -------
    A `JointEmbedding` on the pairs (xᵢ, ỹⱼ), with weights (G + λI)⁻¹ G̃ diag(a).

    Examples
    --------
    >>> x, y = Embedding([0, 1, 1, 1], kernel="delta"), Embedding([0, 0, 1, 1], kernel="delta")
    >>> found = chain_rule(JointEmbedding(x, y), Embedding([0, 1], [0.8, 0.2]), 1e-8)
    >>> found([1, 1], [0, 1]).round(6)
    array([0.4, 0.2])
    """
    rows, points = len(joint.weights), len(prior.weights)
    if rows * points > MOST_PAIRS:
        raise ValueError(
            f"The chain rule pairs each of {rows:,} rows with each of the prior's {points:,} "
            f"points, and takes at most {MOST_PAIRS:,} pairs. Give the prior fewer points."
        )
    prior, features, operator = _given_y(joint, prior, regularization, n_components, seed)
    weights = (operator @ (features(prior.points).T * prior.weights)).ravel()
    total = _total(weights, "prior", prior, joint.y)
    x = joint.x._with(np.repeat(joint.x.points, points, axis=0), weights, total)
    return JointEmbedding(x, joint.y._with(np.tile(prior.points, (rows, 1)), weights, total))


def bayes_rule(
    joint: JointEmbedding,
    prior: Embedding,
    observed: ArrayLike,
    regularization: float = 0.1,
    n_components: int | None = None,
    seed: int = 0,
    *,
    bayes_regularization: float | None = None,
) -> Embedding:
    """Find the posterior distribution of y, given one observed x.

    Parameters
    ----------
    joint, prior, regularization, n_components, seed : as for `sum_rule`
    observed : one row of x
    bayes_regularization : λ′; by default λ / 100n for n pairs

    Returns
    -------
    An `Embedding` on the joint's y, with weights D K ((D K)² + λ′I)⁻¹ D kₓ, where D holds the
    weights of `sum_rule`.

    Examples
    --------
    >>> x, y = Embedding([0, 1, 1, 1], kernel="delta"), Embedding([0, 0, 1, 1], kernel="delta")
    >>> bayes_rule(JointEmbedding(x, y), Embedding([0, 1], [0.8, 0.2]), 1, 1e-6)([0, 1]).round(2)
    array([0.67, 0.33])
    """
    prior, on_y, operator = _given_y(joint, prior, regularization, n_components, seed)
    x = joint.x._rows(one_row(observed, joint.x._names, "The observed x"), "The observed x")
    before = operator @ prior._vector(on_y)
    _total(before, "prior", prior, joint.y)
    second = second_regularization(bayes_regularization, regularization, len(before))
    features = span(joint.x.points, joint.x.kernel, n_components, seed)
    weights = posterior_weights(features(joint.x.points), before, features(x)[0], second)
    return joint.y._with(
        joint.y.points, weights, _total(weights, "observation", prior, joint.x, joint.y)
    )


def span(sample: np.ndarray, kernel: Kernel, n_components: int | None, seed: int) -> FeatureMap:
    """A low-rank map or, with no `n_components`, the exact one: every row is a landmark."""
    return Options(kernel, None, n_components, seed=seed).mapped(sample, "a kernel rule")


def conditioning(
    features: np.ndarray, regularization: float, counts: np.ndarray | float = 1.0
) -> np.ndarray:
    """The matrix that takes z(y) to the rows' weights (G + λI)⁻¹ g_y, where G = Z Zᵀ."""
    weighted = features.T * counts
    gram = weighted @ features
    gram[np.diag_indices_from(gram)] += regularization
    return np.linalg.solve(gram, weighted).T


def posterior_weights(
    features: np.ndarray, prior: np.ndarray, observed: np.ndarray, regularization: float
) -> np.ndarray:
    """Bayes' rule through features: with K = Z Zᵀ and C = Zᵀ D Z, it is D Z (C² + λ′I)⁻¹ C z."""
    # A matrix times its own transpose takes half the time of a general product.
    positive, negative = (
        features[side] * np.sqrt(np.abs(prior[side, None])) for side in (prior > 0, prior < 0)
    )
    covariance = positive.T @ positive - negative.T @ negative
    # C / (C² + λ′) is the real part of 1 / (C + i√λ′), which spares squaring the condition number.
    shifted = covariance + 1j * np.sqrt(regularization) * np.eye(len(covariance))
    return prior * (features @ np.linalg.solve(shifted, observed).real)


def second_regularization(given: float | None, first: float, rows: int) -> float:
    """λ′ of Bayes' rule. It stands beside weights that sum to 1, where λ stands beside counts."""
    if given is None:
        return first / (100 * rows)
    check_number("bayes_regularization", given)
    return given


def _total(weights: np.ndarray, what: str, prior: Embedding, *given: Embedding) -> float:
    """What expectations are divided by. A sum of 0.99 would make 1,000 hPa into 990."""
    if any(one.kernel.name == "linear" for one in given):
        return 1.0  # It has no constant feature, so the sum means nothing.
    if abs(prior.weights.sum()) < UNHEARD_OF * np.abs(prior.weights).sum():
        return 1.0  # A difference of two distributions gives a difference of means.
    if not 0.5 < (total := float(weights.sum())) < 1.5:
        warn(
            f"The result's weights sum to {total:.2g} rather than 1, so it is not to be trusted. "
            f"Check that the pairs cover the {what}, and that the prior's weights sum to 1."
        )
    return total if total > UNHEARD_OF else np.nan


def _given_y(
    joint: JointEmbedding,
    prior: Embedding,
    regularization: float,
    n_components: int | None,
    seed: int,
) -> tuple[Embedding, FeatureMap, np.ndarray]:
    """The prior in the joint's columns, the features of y, and their `conditioning`."""
    if not isinstance(joint, JointEmbedding) or not isinstance(prior, Embedding):
        raise TypeError(
            "A rule takes JointEmbedding(Embedding(x), Embedding(y)), then an Embedding on y."
        )
    check_number("regularization", regularization)
    prior = prior._like(joint.y, "The prior")
    check_shape(prior.points.shape, "The prior", joint.y.points.shape[1])
    features = span(joint.y.points, joint.y.kernel, n_components, seed)
    counts = len(joint.weights) * joint.weights
    return prior, features, conditioning(features(joint.y.points), regularization, counts)
