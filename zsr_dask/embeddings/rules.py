"""The kernel sum, chain and Bayes rules (Song, Fukumizu and Gretton, 2013).

Each learns x given y from a joint embedding, and applies that to a prior on y. The weights that
result are raw: some may be negative, and their sum is near 1 only where the pairs cover the prior.
"""

import numpy as np
from numpy.typing import ArrayLike

from zsr_dask._checks import check_number, warn
from zsr_dask.embeddings.core import Embedding, JointEmbedding
from zsr_dask.embeddings.labels import one_row
from zsr_dask.embeddings.samples import check_exact, check_shape
from zsr_dask.embeddings.spaces import FeatureMap, choose_map
from zsr_dask.kernels.features import Nystroem
from zsr_dask.kernels.functions import Kernel

# The chain rule's result holds a row for each pair.
MOST_PAIRS = 10_000_000
# A rule's weights sum to about 1. Below this, the pairs have nothing like its input.
UNHEARD_OF = 1e-3


def sum_rule(
    joint: JointEmbedding,
    prior: Embedding,
    regularization: float = 0.1,
    n_components: int | None = None,
    seed: int = 0,
) -> Embedding:
    """The embedding of Σ_y P(x | y) π(y): weights (G + λI)⁻¹ G̃ a on the joint's x.

    λ is `regularization`. The kernel on y is the joint's. `n_components` is the rank of the
    low-rank form, and None is exact. A prior of one point gives the embedding of x given that y.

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
    """The embedding of P(x | y) π(y): weights (G + λI)⁻¹ G̃ diag(a) on the pairs (xᵢ, ỹⱼ).

    The arguments are those of `sum_rule`.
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
    """The posterior of y, given one observed x: weights D K ((D K)² + λ′I)⁻¹ D kₓ on the joint's y.

    D holds the weights of `sum_rule`, whose arguments these are. λ′ is `bayes_regularization`,
    by default λ / 100n for n pairs.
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
    if n_components is not None:
        return choose_map(sample, kernel, n_components, seed=seed)
    check_exact(len(sample), "a kernel rule")
    return Nystroem.at(kernel, sample)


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
