"""Low-rank embeddings: a vector or a matrix for each bag, from one pass over all of them."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from distributed import Client
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from zsr_dask.data.problem import Problem
from zsr_dask.embeddings.bags import (
    ArrayBags,
    Bags,
    TargetBags,
    as_bags,
    check_same_columns,
    fit_space,
    sample_size,
)
from zsr_dask.embeddings.samples import check_paired
from zsr_dask.embeddings.spaces import Options, check_map
from zsr_dask.kernels.features import FeatureMap, strips


class _Embedder(BaseEstimator):
    def __init__(
        self,
        kernel: Any = "rbf",
        bandwidth: Any = None,
        n_components: int = 200,
        approximation: str = "nystroem",
        seed: int = 0,
    ) -> None:
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.n_components = n_components
        self.approximation = approximation
        self.seed = seed


class MeanEmbedder(TransformerMixin, _Embedder):
    """Turns each bag into a vector. Distances between the vectors are MMDs, not squared.

    The bags are the targets of a Problem, whose features are embedded and never its output, or a
    list or dict of NumPy or dask arrays. `fit` chooses the map, `space_`, from a sample of rows.
    `transform` applies it to any bags with the same columns, in one pass.

    >>> MeanEmbedder("delta").fit_transform([[0, 0, 0, 1], [1, 1]]).max(axis=1)
    array([0.75, 1.  ])
    """

    def fit(self, X: Any, y: Any = None, client: Client | None = None) -> Self:
        check_map(self.n_components, self.approximation, self.seed)
        bags = as_bags(X, client)
        self.space_, self.feature_names_ = fit_space(bags, Options.of(self)), bags.names
        return self

    def transform(self, X: Any, client: Client | None = None) -> np.ndarray:
        """The embeddings, as (bag, component)."""
        check_is_fitted(self)
        check_same_columns(bags := as_bags(X, client), self.space_.columns, self.feature_names_)
        return mean_vectors(bags, self.space_)

    def fit_transform(self, X: Any, y: Any = None, client: Client | None = None) -> np.ndarray:
        return self.fit(X, client=client).transform(X, client)


class JointEmbedder(_Embedder):
    """Turns each bag of pairs into the matrix mean z(x) z′(y)ᵀ.

    Give a Problem, for each target's features and output, or two lists of NumPy or dask arrays.
    `kernel` and `bandwidth` may be pairs: one for x and one for y.
    """

    def fit(self, X: Any, Y: Any = None, client: Client | None = None) -> Self:
        check_map(self.n_components, self.approximation, self.seed)
        options = options_for_each(2, **self.get_params())
        bags, split = paired_bags(X, Y, client)
        sample = bags.sample(sample_size(options[0]), self.seed)
        self.x_space_ = options[0].space(sample[:, :split], bags.standardize)
        self.y_space_ = options[1].space(sample[:, split:], bags.standardize)
        self.feature_names_ = bags.names
        return self

    def transform(
        self, X: Any, Y: Any = None, centered: bool = False, client: Client | None = None
    ) -> np.ndarray:
        """The embeddings, as (bag, x component, y component).

        `centered` subtracts the product of the marginals. A matrix's sum of squares is then the
        bag's biased HSIC.
        """
        check_is_fitted(self)
        bags, split = paired_bags(X, Y, client)
        x, y = self.x_space_, self.y_space_
        if (split, bags.width - split) != (x.columns, y.columns):
            raise ValueError(
                f"X and Y have {split} and {bags.width - split} columns where {x.columns} and "
                f"{y.columns} are expected."
            )
        check_same_columns(bags, bags.width, self.feature_names_)
        sums = np.array(bags.total(partial(_products, x, y)))
        means = sums / sums[:, -1:, -1:]
        return means[:, :-1, :-1] - centered * means[:, :-1, -1:] * means[:, -1:, :-1]


def mean_vectors(bags: Bags, space: FeatureMap) -> np.ndarray:
    """Each bag's mean of z, as (bag, component)."""
    sums = np.array(bags.total(partial(_sum, space)))
    return sums[:, :-1] / sums[:, -1:]


def options_for_each(count: int, kernel: Any, bandwidth: Any, **shared: Any) -> list[Options]:
    """Options for each of several variables, from one kernel and bandwidth or one for each."""
    each = [v if isinstance(v, list | tuple) else [v] * count for v in (kernel, bandwidth)]
    if any(len(values) != count for values in each):
        raise ValueError(
            f"Give one kernel and one bandwidth, or one for each of {count} variables."
        )
    # Variables that shared a seed would share Fourier frequencies, which biases their products.
    base = Options(**shared)
    return [
        replace(base, kernel=own, bandwidth=width, seed=base.seed + number)
        for number, (own, width) in enumerate(zip(*each, strict=True))
    ]


def paired_bags(X: Any, Y: Any, client: Client | None) -> tuple[Bags, int]:
    """Bags whose rows are x then y, and the column where y starts."""
    if isinstance(X, Problem) and Y is None:
        return TargetBags(X, client, output=True), len(X.feature_names)
    x, y = as_bags(X), None if Y is None else as_bags(Y)
    if not (isinstance(x, ArrayBags) and isinstance(y, ArrayBags) and x.labels.equals(y.labels)):
        raise ValueError("Give a Problem alone, or X and Y as lists of equally many samples.")
    joined = {}
    for label, first, second in zip(x.labels, x.arrays, y.arrays, strict=True):
        check_paired(X=first, Y=second)
        joined[label] = np.concatenate([first, second], axis=1)
    return ArrayBags(joined, client), x.width


def _sum(space: FeatureMap, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
    return np.append(space.sums(rows, np.zeros(len(rows), int), 1), len(rows))


def _products(x: FeatureMap, y: FeatureMap, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Σ (z, 1)(z′, 1)ᵀ, whose last row and column hold the marginal sums and the count."""
    total = np.zeros((x.width + 1, y.width + 1))
    for part in strips(len(rows), max(total.shape)):
        first, second = np.split(rows[part], [x.columns], axis=1)
        ones = np.ones((len(first), 1))
        total += np.hstack([x(first), ones]).T @ np.hstack([y(second), ones])
    return total
