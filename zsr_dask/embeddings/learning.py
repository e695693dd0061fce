"""Learning from distributions: regression and classification with a bag for each label."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pandas as pd
from distributed import Client
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.kernel_ridge import KernelRidge
from sklearn.svm import SVC
from sklearn.utils.validation import check_is_fitted

from zsr_dask._checks import check_choice, check_number, listing
from zsr_dask.embeddings.mmd import BagEmbeddings, distances
from zsr_dask.embeddings.options import Options
from zsr_dask.embeddings.samples import as_sample

# Kernels between embeddings at distance d, with the parameter σ. The linear one is ⟨μ, ν⟩.
OUTER_KERNELS: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "gaussian": lambda d, sigma: np.exp(-(d**2) / (2 * sigma**2)),
    "exponential": lambda d, sigma: np.exp(-d / (2 * sigma**2)),
    "cauchy": lambda d, sigma: 1 / (1 + d**2 / sigma**2),
    "generalized_t": lambda d, sigma: 1 / (1 + d**sigma),
    "inverse_multiquadric": lambda d, sigma: (d**2 + sigma**2) ** -0.5,
}


class _OnBags(BaseEstimator):
    """Builds the outer kernel's matrices."""

    outer_kernel: str
    outer_bandwidth: float | None

    def _fit_gram(self, X: Any, y: Any, client: Client | None) -> tuple[np.ndarray, np.ndarray]:
        """The training bags' matrix, and their labels in the same order."""
        name, sigma = self.outer_kernel, self.outer_bandwidth
        check_choice("outer_kernel", name, ["linear", *OUTER_KERNELS])
        if sigma is not None:
            check_number("outer_bandwidth", sigma)
            if name == "generalized_t" and sigma > 2:
                raise ValueError("For generalized_t, outer_bandwidth is a power of at most 2.")
        self.embedded_ = BagEmbeddings(X, Options.of(self), client)
        labels = _in_order(y, self.embedded_.labels)
        products = self.embedded_.gram()
        self.squares_ = products.diagonal().copy()
        if sigma is None:
            apart = distances(products, self.squares_, self.squares_)
            apart = apart[apart > 1e-6 * np.sqrt(self.squares_.max())]
            median = float(np.median(apart)) if len(apart) else 1.0
            sigma = {"exponential": (median / 2) ** 0.5, "generalized_t": 1.0}.get(name, median)
        self.outer_bandwidth_ = sigma
        return self._outer(products, self.squares_), labels

    def _gram(self, X: Any, client: Client | None) -> np.ndarray:
        check_is_fitted(self, "model_")
        return self._outer(*self.embedded_.against(X, client))

    def _outer(self, products: np.ndarray, squares: np.ndarray) -> np.ndarray:
        if self.outer_kernel == "linear":
            return products
        apart = distances(products, squares, self.squares_)
        # Rounding parts a bag from itself by 1e-8, which a small power would magnify.
        apart[apart < 1e-7 * np.sqrt(self.squares_)] = 0
        return OUTER_KERNELS[self.outer_kernel](apart, self.outer_bandwidth_)


class DistributionRegressor(RegressorMixin, _OnBags):
    """Predicts a number from a whole sample, such as a station's level from its weather.

    Ridge regression from embeddings to labels: kᵀ(G + ℓλI)⁻¹y (Szabó and others, 2016).

    X is a Problem, a list or dict of samples, or `Gaussians`; y has a number or a row for each
    bag. λ is `regularization`. With `fit_intercept`, y is centred first. By default the outer
    kernel's σ suits the median distance between the bags.

    Parameters
    ----------
    outer_kernel : the kernel between bags: "gaussian", "exponential", "cauchy", "generalized_t",
        "inverse_multiquadric" or "linear"
    outer_bandwidth : its σ
    kernel, bandwidth, n_components, approximation, seed : as for `mmd_squared`

    Examples
    --------
    >>> spreads = np.linspace(1, 3, 20)
    >>> bags = [spread * np.linspace(-1, 1, 30) for spread in spreads]
    >>> DistributionRegressor().fit(bags, spreads).predict([np.linspace(-2, 2, 30)]).round(1)
    array([2.])
    """

    def __init__(
        self,
        regularization: float = 1e-3,
        *,
        outer_kernel: str = "gaussian",
        outer_bandwidth: float | None = None,
        fit_intercept: bool = True,
        kernel: str = "rbf",
        bandwidth: float | None = None,
        n_components: int | None = 200,
        approximation: str = "nystroem",
        seed: int = 0,
    ) -> None:
        self.regularization = regularization
        self.outer_kernel = outer_kernel
        self.outer_bandwidth = outer_bandwidth
        self.fit_intercept = fit_intercept
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.n_components = n_components
        self.approximation = approximation
        self.seed = seed

    def fit(self, X: Any, y: Any, client: Client | None = None) -> Self:
        """Train on the bags X and their labels y, on the cluster of `client`."""
        check_number("regularization", self.regularization)
        check_choice("fit_intercept", self.fit_intercept, [True, False])
        gram, labels = self._fit_gram(X, y, client)
        labels = as_sample(labels, "y").reshape(labels.shape)
        self.intercept_ = labels.mean(axis=0) * self.fit_intercept
        ridge = KernelRidge(len(gram) * self.regularization, kernel="precomputed")
        self.model_ = ridge.fit(gram, labels - self.intercept_)
        return self

    def predict(self, X: Any, client: Client | None = None) -> np.ndarray:
        """Return a label for each bag of X, which is embedded on the cluster of `client`."""
        gram = self._gram(X, client)
        return self.model_.predict(gram) + self.intercept_


class SupportMeasureMachine(ClassifierMixin, _OnBags):
    """An SVM that classifies distributions (Muandet and others, 2012).

    X is a Problem, a list or dict of samples, or `Gaussians`; y has a class for each bag.

    Parameters
    ----------
    C : the weight of errors against smoothness, as in any SVM
    outer_kernel, outer_bandwidth : as for `DistributionRegressor`
    kernel, bandwidth, n_components, approximation, seed : as for `mmd_squared`

    Examples
    --------
    >>> bags = [spread * np.linspace(-1, 1, 30) for spread in (1, 1.2, 3, 3.2)]
    >>> machine = SupportMeasureMachine().fit(bags, ["calm", "calm", "gusty", "gusty"])
    >>> machine.predict([np.linspace(-3, 3, 50)]).tolist()
    ['gusty']
    """

    def __init__(
        self,
        C: float = 1.0,
        *,
        outer_kernel: str = "gaussian",
        outer_bandwidth: float | None = None,
        kernel: str = "rbf",
        bandwidth: float | None = None,
        n_components: int | None = 200,
        approximation: str = "nystroem",
        seed: int = 0,
    ) -> None:
        self.C = C
        self.outer_kernel = outer_kernel
        self.outer_bandwidth = outer_bandwidth
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.n_components = n_components
        self.approximation = approximation
        self.seed = seed

    def fit(self, X: Any, y: Any, client: Client | None = None) -> Self:
        """Train on the bags X and their classes y, on the cluster of `client`."""
        check_number("C", self.C)
        self.model_ = SVC(C=self.C, kernel="precomputed").fit(*self._fit_gram(X, y, client))
        self.classes_ = self.model_.classes_
        return self

    def decision_function(self, X: Any, client: Client | None = None) -> np.ndarray:
        """Return the SVM's score for each bag of X. `client` is as for `fit`."""
        gram = self._gram(X, client)
        return self.model_.decision_function(gram)

    def predict(self, X: Any, client: Client | None = None) -> np.ndarray:
        """Return the class of each bag of X. `client` is as for `fit`."""
        gram = self._gram(X, client)
        return self.model_.predict(gram)


def _in_order(y: Any, bags: pd.Index) -> np.ndarray:
    """A label for each bag. Labels that are indexed by the bags' names are matched by name."""
    if hasattr(y, "to_pandas"):
        y = y.to_pandas()
    named = isinstance(y, pd.Series | pd.DataFrame) and y.index.inferred_type == "string"
    if named and bags.inferred_type == "string":
        if len(missing := bags.difference(y.index)):
            raise ValueError(f"y has no label for {listing(missing)}.")
        y = y.loc[bags]
    if (labels := np.asarray(y)).shape[:1] != bags.shape:
        raise ValueError(f"y must have a label for each of {len(bags)} bags, not {labels.shape}.")
    return labels
