"""Gaussians, whose embeddings have a closed form, and densities that are mixtures of them."""

import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import multivariate_normal
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from sklearn.utils.validation import check_is_fitted

from zsr_dask._checks import check_count, check_number
from zsr_dask.embeddings.bags import SAMPLED_ROWS
from zsr_dask.embeddings.options import Options
from zsr_dask.embeddings.programs import simplex_program
from zsr_dask.embeddings.samples import as_sample, check_shape, new_rows, random_rows, training_rows
from zsr_dask.kernels.features import FeatureMap, Scaling
from zsr_dask.kernels.functions import Kernel

_MOST_CANDIDATES = 2000
# Each of the default candidates is fitted to about this many rows for each column, or more.
_ROWS_EACH = 20


class Gaussians:
    """Normal distributions, to stand where a list of samples would.

    `means` is (distribution, column). `covariances` is (distribution, column, column), or the
    variances in the shape of `means`.

    Examples
    --------
    >>> Gaussians(means=[[0, 0], [1, 2]], covariances=[[1, 1], [0.5, 2]])
    <Gaussians: 2 of 2 columns>
    """

    def __init__(self, means: ArrayLike, covariances: ArrayLike) -> None:
        self.means = as_sample(means, "means")
        count, width = self.means.shape
        spread = np.asarray(covariances, float)
        if spread.shape in (self.means.shape, np.shape(means)):
            spread = spread.reshape(count, width, 1) * np.eye(width)
        if spread.shape != (count, width, width):
            raise ValueError(
                f"covariances must have shape {(count, width, width)}, or {(count, width)} for "
                f"variances, not {spread.shape}."
            )
        slack = 1e-9 * np.abs(as_sample(spread.ravel(), "covariances")).max()
        if np.abs(spread - spread.mT).max() > slack or np.linalg.eigvalsh(spread).min() < -slack:
            raise ValueError("Each covariance must be symmetric, with no negative eigenvalue.")
        self.covariances = spread

    def __len__(self) -> int:
        return len(self.means)

    def __getitem__(self, which: ArrayLike | slice) -> "Gaussians":
        chosen = np.atleast_1d(np.arange(len(self))[which])  # type: ignore[index]
        return Gaussians(self.means[chosen], self.covariances[chosen])

    def __repr__(self) -> str:
        return f"<Gaussians: {len(self):,} of {self.means.shape[1]} columns>"


def draw(gaussians: Gaussians, which: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A row from each of the distributions that `which` numbers."""
    values, vectors = np.linalg.eigh(gaussians.covariances)
    rows = rng.normal(size=(len(which), values.shape[1])) * np.sqrt(values.clip(0))[which]
    for number in np.unique(which):
        rows[which == number] = rows[which == number] @ vectors[number].T
    return rows + gaussians.means[which]


def rescaled(gaussians: Gaussians, space: FeatureMap) -> Gaussians:
    scales = np.outer(space.scale, space.scale)
    return Gaussians(space.scaled(gaussians.means), gaussians.covariances / scales)


def expected_kernel(kernel: Kernel, gaps: np.ndarray, covariances: np.ndarray) -> np.ndarray:
    """E exp(−‖u‖² / 2σ²) for u ~ N(gap, covariance), with one covariance or one for each gap."""
    widened = np.eye(gaps.shape[-1]) + covariances / kernel.bandwidth**2
    squares = np.einsum("...i,...ij,...j->...", gaps, np.linalg.inv(widened), gaps)
    return np.exp(-0.5 * (squares / kernel.bandwidth**2 + np.linalg.slogdet(widened)[1]))


def gaussian_products(kernel: Kernel, first: Gaussians, second: Gaussians) -> np.ndarray:
    """⟨μ_P, μ_Q⟩ for each P of the first and each Q of the second."""
    if kernel.name == "linear":
        return first.means @ second.means.T
    if kernel.name != "rbf":
        raise ValueError(
            f"Gaussians have a closed form under the rbf and linear kernels, not {kernel.name}. "
            "Use one of those, or give samples."
        )
    return np.array(
        [
            expected_kernel(kernel, second.means - mean, second.covariances + covariance)
            for mean, covariance in zip(first.means, first.covariances, strict=True)
        ]
    )


class DensityEstimate(DensityMixin, BaseEstimator):
    """Estimates a probability density from a sample.

    The mixture of Gaussian candidates that minimises ‖μ_mixture − μ_X‖² + λ‖w‖².

    The weights w are probabilities. ‖w‖² falls as their Rényi entropy rises, so λ, which is
    `regularization`, evens them out. The kernel is the rbf. By default the `candidates` are the
    parts of Gaussian mixtures of 1, 2, 4, 8 and 16 parts, as far as the rows allow.

    Parameters
    ----------
    bandwidth, seed : as for `mmd_squared`

    Examples
    --------
    >>> density = DensityEstimate().fit(np.random.default_rng(0).normal(size=(1000, 1)))
    >>> np.exp(density.score_samples([[1], [5]])).round(1)
    array([0.2, 0. ])
    """

    def __init__(
        self,
        candidates: Gaussians | None = None,
        *,
        regularization: float = 1e-4,
        bandwidth: float | None = None,
        seed: int = 0,
    ) -> None:
        self.candidates = candidates
        self.regularization = regularization
        self.bandwidth = bandwidth
        self.seed = seed

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to the rows of X; y is ignored. Sets `candidates_` and their `weights_`."""
        options, rows = Options.of(self), training_rows(self, X)
        check_number("regularization", self.regularization, zero=True)
        given = _candidates(rows, self.seed) if self.candidates is None else self.candidates
        if not isinstance(given, Gaussians) or len(given) > _MOST_CANDIDATES:
            raise ValueError(f"candidates must be Gaussians, at most {_MOST_CANDIDATES:,} of them.")
        check_shape(given.means.shape, "candidates", rows.shape[1])
        space = options.space(rows)
        rows, scaled = space.scaled(rows), rescaled(given, space)
        if np.linalg.eigvalsh(scaled.covariances).min() <= 0:
            raise ValueError("A candidate has no density: its covariance is singular.")
        matches = [
            expected_kernel(space.kernel, rows - mean, covariance).mean()
            for mean, covariance in zip(scaled.means, scaled.covariances, strict=True)
        ]
        products = gaussian_products(space.kernel, scaled, scaled)
        products += self.regularization * np.eye(len(products))
        self.candidates_, self.weights_ = given, simplex_program(products, np.array(matches))
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """Return the logarithm of the density at each row of X."""
        rows = new_rows(self, X)
        total, parts = np.full(len(rows), -np.inf), self.candidates_
        for weight, mean, covariance in zip(
            self.weights_, parts.means, parts.covariances, strict=True
        ):
            if weight > 0:
                # In correlations, because SciPy takes columns of very different scales as singular.
                spread = np.sqrt(covariance.diagonal())
                normal = multivariate_normal(cov=covariance / np.outer(spread, spread))
                own = normal.logpdf((rows - mean) / spread) - np.log(spread).sum()
                total = np.logaddexp(total, np.log(weight) + own)
        return total

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean logarithm of the density over the rows of X; y is ignored."""
        return float(self.score_samples(X).mean())

    def sample(self, n_samples: int = 1, seed: int = 0) -> np.ndarray:
        """Return `n_samples` rows drawn from the density. `seed` fixes the draws."""
        check_is_fitted(self)
        rng, count = np.random.default_rng(seed), check_count("n_samples", n_samples, 1)
        return draw(self.candidates_, rng.choice(len(self.weights_), count, p=self.weights_), rng)


def _candidates(rows: np.ndarray, seed: int) -> Gaussians:
    scaling = Scaling.of(rows)
    some = rows[random_rows(len(rows), SAMPLED_ROWS, np.random.default_rng(seed))]
    most = len(np.unique(some, axis=0)) // (_ROWS_EACH * rows.shape[1])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # A rough fit is candidate enough.
        fits = [
            GaussianMixture(parts, reg_covar=1e-3, random_state=seed).fit(scaling.scaled(some))
            for parts in (1, 2, 4, 8, 16)
            if parts <= max(most, 1)
        ]
    means = np.vstack([fit.means_ for fit in fits]) * scaling.scale + scaling.center
    scales = np.outer(scaling.scale, scaling.scale)
    return Gaussians(means, np.vstack([fit.covariances_ for fit in fits]) * scales)
