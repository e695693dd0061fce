"""Weights that make one sample's embedding match another's: covariate shift and target shift."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.optimize import brentq, minimize
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from zsr_dask._archive import archived
from zsr_dask._checks import check_number, warn
from zsr_dask.embeddings.bags import ArrayBags, sample_size
from zsr_dask.embeddings.embedders import mean_vectors
from zsr_dask.embeddings.estimators import Outputs, explained, new_rows, same_columns, training_rows
from zsr_dask.embeddings.spaces import Options
from zsr_dask.kernels.features import FeatureMap

# The low-rank forms fit their weight function to at most this many rows.
FITTED_ROWS = 20_000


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
    fitted = np.random.default_rng(options.seed).permutation(len(rows))[:FITTED_ROWS]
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
        """Sets `weights_` for the rows of X, and `effective_rows_`, their worth in equal rows."""
        options, rows = self._check(), training_rows(self, X)
        space, fitted, goal = embed_shift(options, rows, same_columns(self, X_test), "KMM")
        return self._weigh(space, self._match(space(rows[fitted]), goal), rows)

    def predict(self, X: Any) -> np.ndarray:
        """The weight of each row."""
        rows = new_rows(self, X)
        return self.weighting_(rows)


class TargetShift(_Matcher):
    """Weights β(y) for when y's distribution changes and that of x given y does not.

    They minimise ‖mean β(yᵢ) E[z(x) | yᵢ] − μ_test‖ (Zhang and others, 2013), bounded and
    regularised as in `KMM`. No test outputs are needed. For classes, give text labels or
    `output_kernel="delta"`.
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
        """Sets `weights_` for the rows of X, and `effective_rows_`."""
        options, rows = self._check(), training_rows(self, X)
        space, fitted, goal = embed_shift(options, rows, same_columns(self, X_test), "target shift")
        self.outputs_ = Outputs(y, rows, self.output_kernel, options, "target shift")
        outputs = self.outputs_.numbers(y)
        z, given = space(rows[fitted]), self.outputs_.space(outputs[fitted])
        given -= given.mean(axis=0)
        rule = explained(given.T @ z, given.T @ given)
        coefficients = rule @ self._match(given @ rule, goal - z.mean(axis=0))
        return self._weigh(self.outputs_.space, coefficients, outputs)

    def predict(self, y: Any) -> np.ndarray:
        """The weight of each output."""
        check_is_fitted(self)
        return self.weighting_(self.outputs_.numbers(y))
