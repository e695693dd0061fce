"""A density whose embedding is nearest a sample's (Song and others, 2008)."""

import warnings
from typing import Any, Self

import numpy as np
from scipy.stats import multivariate_normal
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from sklearn.utils.validation import check_is_fitted

from zsr_dask._checks import check_count, check_number
from zsr_dask.embeddings.bags import SAMPLED_ROWS
from zsr_dask.embeddings.estimators import new_rows, training_rows
from zsr_dask.embeddings.gaussians import (
    Gaussians,
    draw,
    expected_kernel,
    gaussian_products,
    rescaled,
)
from zsr_dask.embeddings.programs import simplex_program
from zsr_dask.embeddings.samples import check_shape
from zsr_dask.embeddings.spaces import Options

_MOST_CANDIDATES = 2000
# Each of the default candidates is fitted to about this many rows for each column, or more.
_ROWS_EACH = 20


class DensityEstimate(DensityMixin, BaseEstimator):
    """The mixture of Gaussian candidates that minimises ‖μ_mixture − μ_X‖² + λ‖w‖².

    The weights w are probabilities. ‖w‖² falls as their Rényi entropy rises, so λ, which is
    `regularization`, evens them out. The kernel is the rbf. By default the `candidates` are the
    parts of Gaussian mixtures of 1, 2, 4, 8 and 16 parts, as far as the rows allow.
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
        """Sets `candidates_` and their `weights_`."""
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
        """The logarithm of the density at each row."""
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
        """The mean logarithm of the density."""
        return float(self.score_samples(X).mean())

    def sample(self, n_samples: int = 1, seed: int = 0) -> np.ndarray:
        """Rows drawn from the density."""
        check_is_fitted(self)
        rng, count = np.random.default_rng(seed), check_count("n_samples", n_samples, 1)
        return draw(self.candidates_, rng.choice(len(self.weights_), count, p=self.weights_), rng)


def _candidates(rows: np.ndarray, seed: int) -> Gaussians:
    center, spread = rows.mean(axis=0), rows.std(axis=0)
    some = np.random.default_rng(seed).choice(rows, min(len(rows), SAMPLED_ROWS), replace=False)
    most = len(np.unique(some, axis=0)) // (_ROWS_EACH * rows.shape[1])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # A rough fit is candidate enough.
        fits = [
            GaussianMixture(parts, reg_covar=1e-3, random_state=seed).fit((some - center) / spread)
            for parts in (1, 2, 4, 8, 16)
            if parts <= max(most, 1)
        ]
    means = np.vstack([fit.means_ for fit in fits]) * spread + center
    return Gaussians(
        means, np.vstack([fit.covariances_ for fit in fits]) * np.outer(spread, spread)
    )
