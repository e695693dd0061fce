"""Location-scale shift (Zhang and others, 2013): the test features are X·W(y) + B(y)."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from zsr_dask._checks import check_choice, check_count, check_number, warn
from zsr_dask.embeddings.estimators import Outputs, new_rows, same_columns, training_rows
from zsr_dask.embeddings.matching import FITTED_ROWS
from zsr_dask.embeddings.samples import EXACT_ROWS, as_sample, check_paired, check_varying
from zsr_dask.embeddings.spaces import Options
from zsr_dask.kernels.features import FeatureMap, Nystroem

# W, B and β vary along the principal components of y's features that have this share of the first.
_SMOOTH = 1e-3
# Where either would do, a change in y's distribution is a likelier cause than a y-dependent sensor.
_WEIGHTS_PRICE = 0.01


class LocationScaleShift(BaseEstimator):
    """Finds W(y) > 0 and B(y), elementwise, under which X·W + B has the embedding of X_test.

    `regularization` is the price of letting them vary with y, so a shift that is the same for all
    y is found without bias. With `target_shift`, weights β(y) of mean 1 are fitted with them. The
    kernel is the rbf on standardised columns, and `bandwidth` defaults to half the root of their
    number. For classes, give text labels or `output_kernel="delta"`.
    """

    def __init__(
        self,
        *,
        target_shift: bool = False,
        regularization: float = 1e-3,
        bandwidth: float | None = None,
        output_kernel: str = "rbf",
        n_components: int | None = 100,
        max_iter: int = 1000,
        seed: int = 0,
    ) -> None:
        self.target_shift = target_shift
        self.regularization = regularization
        self.bandwidth = bandwidth
        self.output_kernel = output_kernel
        self.n_components = n_components
        self.max_iter = max_iter
        self.seed = seed

    def fit(self, X: Any, y: Any, X_test: Any) -> Self:
        """Sets `weights_` for the rows of X, which are all 1 without `target_shift`."""
        options, rows = Options.of(self), training_rows(self, X)
        check_number("regularization", self.regularization)
        check_choice("target_shift", self.target_shift, [True, False])
        check_count("max_iter", self.max_iter, 1)
        test = as_sample(same_columns(self, X_test), "X_test", rows.shape[1])
        check_varying(test, "X_test")
        self.outputs_ = Outputs(y, rows, self.output_kernel, options, "location-scale shift")
        rng = np.random.default_rng(self.seed)
        fitted = rng.permutation(len(rows))[:FITTED_ROWS]
        given = self.outputs_.space(self.outputs_.numbers(y)[fitted])
        spread, axes = np.linalg.eigh(np.atleast_2d(np.cov(given.T, bias=True)))
        self.axes_ = axes[:, spread > _SMOOTH * spread[-1]] / np.sqrt(spread.sum())
        self.offset_ = given.mean(axis=0) @ self.axes_

        # Each sample is standardised by itself, so the search starts with their moments matched.
        self.moments_ = np.array([(x.mean(axis=0), x.std(axis=0)) for x in (rows, test)])
        x, test = ((one - m) / s for one, (m, s) in zip((rows, test), self.moments_, strict=True))
        some = [rng.permutation(one)[: EXACT_ROWS // 2] for one in (x, test)]
        pooled = np.vstack([x, test] if options.exact else some)
        # The median distance is too wide to tell shapes apart once the moments agree.
        options = replace(options, bandwidth=self.bandwidth or x.shape[1] ** 0.5 / 2)
        space = options.mapped(pooled, "location-scale shift", standardize=False)
        goal = space.sums(test, np.zeros(len(test), int), 1)[0] / len(test)
        basis = self._basis(y)
        loss = _Loss(space, x[fitted], basis[fitted], goal, test, options.exact, self)
        start = np.zeros((basis.shape[1], 2 * x.shape[1] + 1))
        settings = {"maxiter": self.max_iter, "ftol": 1e-11, "gtol": 1e-7}
        found = minimize(loss, start.ravel(), jac=True, method="L-BFGS-B", options=settings)
        if found.nit >= self.max_iter:
            warn("The shift did not converge. Raise max_iter.", ConvergenceWarning)
        self.coefficients_, self.n_iter_ = found.x.reshape(start.shape), found.nit
        self.weights_ = len(rows) * softmax(basis @ self.coefficients_[:, -1])
        return self

    def scale(self, y: Any) -> np.ndarray:
        """W(y), as (row, column)."""
        stretch = np.exp(self._basis(y) @ self.coefficients_[:, : self.n_features_in_])
        return stretch * self.moments_[1, 1] / self.moments_[0, 1]

    def location(self, y: Any) -> np.ndarray:
        """B(y), as (row, column)."""
        shift = self._basis(y) @ self.coefficients_[:, self.n_features_in_ : -1]
        (mean, _), (test_mean, test_spread) = self.moments_
        return test_mean + shift * test_spread - mean * self.scale(y)

    def transform(self, X: Any, y: Any) -> np.ndarray:
        """X·W(y) + B(y): training rows as the test site would have measured them."""
        rows, scale = new_rows(self, X), self.scale(y)
        check_paired(X=rows, y=scale)
        return rows * scale + self.location(y)

    def _basis(self, y: Any) -> np.ndarray:
        """A constant, then smooth functions of y with mean 0."""
        check_is_fitted(self, "axes_")
        varying = self.outputs_.space.project(self.outputs_.numbers(y), self.axes_) - self.offset_
        return np.column_stack([np.ones(len(varying)), varying])


@dataclass(frozen=True)
class _Loss:
    """The penalised MMD² and its gradient, from the coefficients of log W, B and log β."""

    space: FeatureMap
    x: np.ndarray
    basis: np.ndarray
    goal: np.ndarray
    test: np.ndarray
    exact: bool
    settings: LocationScaleShift

    def __call__(self, flat: np.ndarray) -> tuple[float, np.ndarray]:
        coefficients, width = flat.reshape(self.basis.shape[1], -1), self.x.shape[1]
        stretch, shift, logits = np.split(self.basis @ coefficients, [width, 2 * width], axis=1)
        stretched, weights = self.x * np.exp(stretch.clip(-20, 20)), softmax(logits[:, 0])
        moved, kernel = stretched + shift, self.space.kernel
        # The witness, μ_moved − μ_test, is a weighted sum of kernels at some points.
        if self.exact:
            points = np.vstack([moved, self.test])
            values = kernel(moved, points)
            witness = np.append(weights, np.full(len(self.test), -1 / len(self.test)))
            sums = weights @ values
            square = sums @ witness - sums[len(moved) :].mean() + self.goal @ self.goal
        else:
            features = self.space.features
            assert isinstance(features, Nystroem)
            points = features.landmarks
            values = kernel(moved, points)
            gap = weights @ values @ features.whitening - self.goal
            witness, square = features.whitening @ gap, gap @ gap
        heights = values @ witness
        slopes = (values @ (witness[:, None] * points) - heights[:, None] * moved) * weights[
            :, None
        ]
        slopes /= kernel.bandwidth**2
        tilts = weights * (heights - weights @ heights) * self.settings.target_shift
        gradient = self.basis.T @ np.column_stack([slopes * stretched, slopes, tilts])
        varying = self.settings.regularization * coefficients
        varying[0] = 0
        varying[:, -1] *= _WEIGHTS_PRICE
        return square + np.vdot(varying, coefficients), 2 * (gradient + varying).ravel()
