"""Domain-invariant component analysis (Muandet, Balduzzi and Schölkopf, 2013)."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.linalg import eigh
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin

from zsr_dask._archive import archived
from zsr_dask._checks import check_choice, check_count, check_number
from zsr_dask.embeddings.options import Options, Outputs, explained
from zsr_dask.embeddings.samples import as_labels, new_rows, training_rows
from zsr_dask.kernels.features import FeatureMap, strips

# y may explain fewer directions than are wanted. This share of x's own variance orders the rest.
_FILL = 1e-4


@archived("Projection")
@dataclass(frozen=True)
class Projection:
    """The components z(x) @ directions − offset."""

    space: FeatureMap
    directions: np.ndarray
    offset: np.ndarray

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return self.space.project(rows, self.directions) - self.offset


class DICA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Features whose distribution is alike in every domain, and that keep their relation to y.

    The directions w in the kernel's space maximise wᵀSw / wᵀ(Q + λvI)w. Q is the covariance of the
    domains' embeddings, whose trace is the distributional variance. S is the covariance of
    E[z(x) | y], or of z(x) itself without `supervised` or without y. v is the variance of x in
    that space and λ is `regularization`: the smaller, the more invariant. Each component has mean
    0 and variance 1 on the training rows.

    Parameters
    ----------
    n_dimensions : how many features to make
    output_kernel : the kernel on y. Text labels get "delta", which only tells equal from unequal
    kernel, bandwidth, n_components, approximation, seed : as for `mmd_squared`

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(60, 3))
    >>> DICA(2, n_components=20).fit_transform(X, X[:, 0], groups=np.arange(60) % 3).shape
    (60, 2)
    """

    def __init__(
        self,
        n_dimensions: int = 2,
        *,
        supervised: bool = True,
        regularization: float = 1e-3,
        kernel: str = "rbf",
        bandwidth: float | None = None,
        output_kernel: str = "rbf",
        n_components: int | None = 200,
        approximation: str = "nystroem",
        seed: int = 0,
    ) -> None:
        self.n_dimensions = n_dimensions
        self.supervised = supervised
        self.regularization = regularization
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.output_kernel = output_kernel
        self.n_components = n_components
        self.approximation = approximation
        self.seed = seed

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Learn `projection_` from the rows X, their outputs y and their domains `groups`."""
        options, rows = Options.of(self), training_rows(self, X)
        wanted = check_count("n_dimensions", self.n_dimensions, 1)
        check_number("regularization", self.regularization)
        check_choice("supervised", self.supervised, [True, False])
        if groups is None or (domains := as_labels(groups, "groups", rows)).max() == 0:
            raise ValueError("Give groups, the domain of each row, with at least two domains.")
        space = options.mapped(rows, "DICA")
        maps, samples = [space], [rows]
        if self.supervised and y is not None:
            outputs = Outputs(y, rows, self.output_kernel, options, "DICA")
            maps, samples = [space, outputs.space], [rows, outputs.numbers(y)]
        mean, covariance = _moments(maps, samples)
        width = space.width
        own = signal = covariance[:width, :width]
        if len(maps) == 2:
            cross = covariance[width:, :width]
            signal = cross.T @ explained(cross, covariance[width:, width:]) + _FILL * own

        means = space.sums(rows, domains, domains.max() + 1) / np.bincount(domains)[:, None]
        means -= means.mean(axis=0)
        cost = means.T @ means / len(means) + self.regularization * own.trace() * np.eye(width)
        values, directions = eigh(signal, cost)
        if wanted > (rank := int((values > 1e-12 * values[-1]).sum())):
            raise ValueError(
                f"n_dimensions is {wanted}, but the kernel gives these rows only {rank} feature(s)."
            )
        directions = directions[:, ::-1][:, :wanted]
        directions = directions / np.sqrt(((own @ directions) * directions).sum(axis=0))
        directions *= np.sign(directions[np.abs(directions).argmax(axis=0), np.arange(wanted)])
        self.projection_ = Projection(space, directions, mean[:width] @ directions)
        self.eigenvalues_, self._n_features_out = values[::-1][:wanted], wanted
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return the new features of the rows X, as (row, dimension)."""
        rows = new_rows(self, X)
        return self.projection_(rows)

    def fit_transform(self, X: Any, y: Any = None, groups: Any = None) -> np.ndarray:
        """Fit to X, y and `groups`, and return the new features of X."""
        return self.fit(X, y, groups).transform(X)


def _moments(spaces: list[FeatureMap], samples: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance of the samples' features, side by side."""
    n, pairs = len(samples[0]), list(zip(spaces, samples, strict=True))
    mean = np.hstack([space.sums(x, np.zeros(n, int), 1)[0] for space, x in pairs]) / n
    covariance = np.zeros((len(mean), len(mean)))
    for part in strips(n, min(len(mean), 128)):
        z = np.hstack([space(x[part]) for space, x in pairs]) - mean
        covariance += z.T @ z
    return mean, covariance / n
