"""Correcting for a shift between training and test data: in x, in y, or in the sensors."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import softmax
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from zsr_dask._archive import archived
from zsr_dask._checks import check_choice, check_count, check_number, warn
from zsr_dask.embeddings.bags import ArrayBags, mean_vectors, sample_size
from zsr_dask.embeddings.options import Options, Outputs, explained
from zsr_dask.embeddings.samples import (
    EXACT_ROWS,
    as_in_training,
    as_readings,
    check_paired,
    check_varying,
    new_rows,
    random_rows,
    training_rows,
)
from zsr_dask.kernels.features import FeatureMap, Nystroem, Scaling

# The low-rank forms fit their weight function to at most this many rows.
FITTED_ROWS = 20_000
# W, B and β vary along the principal components of y's features that have this share of the first.
_SMOOTH = 1e-3
# Where either would do, a change in y's distribution is a likelier cause than a y-dependent sensor.
_WEIGHTS_PRICE = 0.01


@archived("Weighting")
@dataclass(frozen=True)
class Weighting:
    """The weight function β(x) = z(x)·coefficients + offset, held between 0 and `bound`."""

    space: FeatureMap
    coefficients: np.ndarray
    offset: float
    bound: float

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return (self.space.project(rows, self.coefficients) + self.offset).clip(0, self.bound)

    @classmethod
    def of_mean_one(
        cls, space: FeatureMap, coefficients: np.ndarray, bound: float, rows: np.ndarray
    ) -> Self:
        """The function with the offset that makes these rows' mean weight 1."""
        raw = space.project(rows, coefficients)
        offset = brentq(lambda b: (raw + b).clip(0, bound).mean() - 1, -raw.max(), 2 - raw.min())
        return cls(space, coefficients, offset, bound)


def matching_coefficients(
    z: np.ndarray, goal: np.ndarray, ridge: float, bound: float
) -> np.ndarray:
    """Minimise ‖mean βᵢzᵢ − goal‖² + ridge · mean βᵢ², over 0 ≤ β ≤ bound with mean 1.

    The optimum is β = clip(z·w + b), and this gives w. It solves the quadratic program's dual,
    which is smooth, has no constraints, and has a variable for each feature and not each row.
    """
    center = z.mean(axis=0)
    z = z - center
    spread, axes = np.linalg.eigh(z.T @ z / len(z))
    # Along these axes the dual's Hessian is the identity while no weight is at a bound.
    axes /= np.sqrt(spread := spread.clip(0) + ridge)
    z = np.column_stack([z @ axes, np.ones(len(z))])
    goal, penalty = np.append((goal - center) @ axes, 1), np.append(ridge / spread, 0)

    def dual(w: np.ndarray) -> tuple[float, np.ndarray]:
        weights = (raw := z @ w).clip(0, bound)
        value = np.mean(weights * (raw - weights / 2)) - w @ goal + w @ (penalty * w) / 2
        return value, weights @ z / len(z) - goal + penalty * w

    settings = {"gtol": 1e-8, "ftol": 1e-15, "maxiter": 5000, "maxcor": 30}
    found = minimize(dual, goal, jac=True, method="L-BFGS-B", options=settings)
    if np.abs(found.jac).max() > 1e-3:
        warn("The weights did not converge. Raise regularization.", ConvergenceWarning)
    return axes @ found.x[:-1]


def embed_shift(
    options: Options, rows: np.ndarray, X_test: Any, what: str
) -> tuple[FeatureMap, np.ndarray, np.ndarray]:
    """The space of a shift, the numbers of the training rows to fit to, and the test embedding."""
    both = ArrayBags({"X": rows, "X_test": X_test})
    # In the exact form the map spans the training rows. No weights can match the rest of μ_test.
    sample = rows if options.exact else both.sample(sample_size(options), options.seed)
    space = options.mapped(rows, what, landmarks=sample)
    fitted = random_rows(len(rows), FITTED_ROWS, np.random.default_rng(options.seed))
    return space, fitted, mean_vectors(ArrayBags({"X_test": both.arrays[1]}), space)[0]


class _Matcher(BaseEstimator):
    max_weight: float
    regularization: float

    def _check(self) -> Options:
        check_number("regularization", self.regularization)
        check_number("max_weight", self.max_weight)
        if self.max_weight <= 1:
            raise ValueError("max_weight must be above 1, since the weights' mean is 1.")
        return Options.of(self)

    def _match(self, z: np.ndarray, goal: np.ndarray) -> np.ndarray:
        ridge = self.regularization * max(z.var(axis=0).sum(), 1e-12)
        return matching_coefficients(z, goal, ridge, self.max_weight)

    def _weigh(self, space: FeatureMap, coefficients: np.ndarray, rows: np.ndarray) -> Self:
        self.weighting_ = Weighting.of_mean_one(space, coefficients, float(self.max_weight), rows)
        self.weights_ = self.weighting_(rows)
        self.effective_rows_ = float(len(rows) / np.mean(self.weights_**2))
        return self


class KMM(_Matcher):
    """Kernel mean matching (Huang and others, 2007): weights under which X resembles X_test.

    The weights lie between 0 and `max_weight` and have mean 1. They minimise the squared MMD plus
    λv · mean β², where λ is `regularization` and v the variance of X in the kernel's space. They
    are a function of x, so `predict` weights rows that `fit` never saw.

    Parameters
    ----------
    kernel, bandwidth, n_components, approximation, seed : as for `mmd_squared`

    Examples
    --------
    >>> X, X_test = np.random.default_rng(0).normal([[[0]], [[0.5]]], size=(2, 1000, 1))
    >>> float(np.average(X[:, 0], weights=KMM().fit(X, X_test).weights_).round(1))
    0.5
    """

    def __init__(
        self,
        max_weight: float = 10.0,
        *,
        regularization: float = 1e-3,
        kernel: str = "rbf",
        bandwidth: float | None = None,
        n_components: int | None = 200,
        approximation: str = "nystroem",
        seed: int = 0,
    ) -> None:
        self.max_weight = max_weight
        self.regularization = regularization
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.n_components = n_components
        self.approximation = approximation
        self.seed = seed

    def fit(self, X: Any, X_test: Any) -> Self:
        """Match X to X_test.

        Sets `weights_` for the rows of X, and `effective_rows_`, their worth in equal rows.
        """
        options, rows = self._check(), training_rows(self, X)
        space, fitted, goal = embed_shift(
            options, rows, as_in_training(self, X_test, "X_test"), "KMM"
        )
        return self._weigh(space, self._match(space(rows[fitted]), goal), rows)

    def predict(self, X: Any) -> np.ndarray:
        """Return the weight of each row of X."""
        rows = new_rows(self, X)
        return self.weighting_(rows)


class TargetShift(_Matcher):
    """Weights β(y) for when y's distribution changes and that of x given y does not.

    They minimise ‖mean β(yᵢ) E[z(x) | yᵢ] − μ_test‖ (Zhang and others, 2013), bounded and
    regularised as in `KMM`. No test outputs are needed. For classes, give text labels or
    `output_kernel="delta"`.

    Parameters
    ----------
    max_weight, regularization : as for `KMM`
    kernel, bandwidth, n_components, approximation, seed : as for `mmd_squared`

    Examples
    --------
    >>> X, y, X_test = [[0], [0], [1], [1]], ["low", "low", "high", "high"], [[0], [1], [1], [1]]
    >>> TargetShift().fit(X, y, X_test).predict(["low", "high"]).round(1)
    array([0.5, 1.5])
    """

    def __init__(
        self,
        max_weight: float = 10.0,
        *,
        regularization: float = 1e-3,
        kernel: str = "rbf",
        bandwidth: float | None = None,
        output_kernel: str = "rbf",
        n_components: int | None = 200,
        approximation: str = "nystroem",
        seed: int = 0,
    ) -> None:
        self.max_weight = max_weight
        self.regularization = regularization
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.output_kernel = output_kernel
        self.n_components = n_components
        self.approximation = approximation
        self.seed = seed

    def fit(self, X: Any, y: Any, X_test: Any) -> Self:
        """Match X, whose outputs are y, to X_test. Sets `weights_` and `effective_rows_`."""
        options, rows = self._check(), training_rows(self, X)
        space, fitted, goal = embed_shift(
            options, rows, as_in_training(self, X_test, "X_test"), "target shift"
        )
        self.outputs_ = Outputs(y, rows, self.output_kernel, options, "target shift")
        outputs = self.outputs_.numbers(y)
        z, given = space(rows[fitted]), self.outputs_.space(outputs[fitted])
        given -= given.mean(axis=0)
        rule = explained(given.T @ z, given.T @ given)
        coefficients = rule @ self._match(given @ rule, goal - z.mean(axis=0))
        return self._weigh(self.outputs_.space, coefficients, outputs)

    def predict(self, y: Any) -> np.ndarray:
        """Return the weight of each output in y."""
        check_is_fitted(self)
        return self.weighting_(self.outputs_.numbers(y))


class LocationScaleShift(BaseEstimator):
    """Corrects training rows for a sensor whose gain and offset differ at the test site.

    Finds W(y) > 0 and B(y), elementwise, under which X·W + B has the embedding of X_test.

    `regularization` is the price of letting them vary with y, so a shift that is the same for all
    y is found without bias. With `target_shift`, weights β(y) of mean 1 are fitted with them. The
    kernel is the rbf on standardised columns, and `bandwidth` defaults to half the root of their
    number. For classes, give text labels or `output_kernel="delta"`.

    Parameters
    ----------
    max_iter : the most steps of the optimiser
    n_components, seed : as for `mmd_squared`

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(200, 1))
    >>> shift = LocationScaleShift().fit(X, X[:, 0], 2 * X + 5)
    >>> shift.scale([0]).round(1).item(), shift.location([0]).round(1).item()
    (2.0, 5.0)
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
        """Match X, whose outputs are y, to X_test.

        Sets `weights_` for the rows of X, which are all 1 without `target_shift`.
        """
        options, rows = Options.of(self), training_rows(self, X)
        check_number("regularization", self.regularization)
        check_choice("target_shift", self.target_shift, [True, False])
        check_count("max_iter", self.max_iter, 1)
        test = as_readings(as_in_training(self, X_test, "X_test"), "X_test", rows.shape[1])
        check_varying(test, "X_test")
        self.outputs_ = Outputs(y, rows, self.output_kernel, options, "location-scale shift")
        rng = np.random.default_rng(self.seed)
        fitted = random_rows(len(rows), FITTED_ROWS, rng)
        given = self.outputs_.space(self.outputs_.numbers(y)[fitted])
        spread, axes = np.linalg.eigh(np.atleast_2d(np.cov(given.T, bias=True)))
        self.axes_ = axes[:, spread > _SMOOTH * spread[-1]] / np.sqrt(spread.sum())
        self.offset_ = given.mean(axis=0) @ self.axes_

        # Each sample is standardised by itself, so the search starts with their moments matched.
        scalings = Scaling.of(rows), Scaling.of(test)
        self.moments_ = np.array([(one.center, one.scale) for one in scalings])
        x, test = scalings[0].scaled(rows), scalings[1].scaled(test)
        some = [one[random_rows(len(one), EXACT_ROWS // 2, rng)] for one in (x, test)]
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
