"""The kernels that DSIL and the embeddings share, on arrays with one row per instance."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist, pdist

from zsr_dask._archive import archived
from zsr_dask._checks import check_choice

KERNELS = ["linear", "rbf", "laplacian", "matern", "poly", "delta"]

# The median heuristic looks at no more rows than this.
MEDIAN_ROWS = 1000
# Kernel values that stay in the processor's cache through every step of their formula.
_CACHED = 2**16
# A multiple of the rows that BLAS multiplies at a time.
_TILE = 48


@archived("Kernel")
@dataclass(frozen=True)
class Kernel:
    """With σ the bandwidth and d = ‖a − b‖ / σ:

    linear     a·b
    rbf        exp(−d² / 2)
    laplacian  exp(−‖a − b‖₁ / σ)
    matern     (1 + √3 d) exp(−√3 d), which is ν = 3/2
    poly       (1 + a·b / σ²)³
    delta      1 if a = b, else 0

    >>> Kernel("laplacian", 2.0)(np.array([[0.0]]), np.array([[0.0], [2.0]])).round(3)
    array([[1.   , 0.368]])
    """

    name: str
    bandwidth: float = 1.0

    def __post_init__(self) -> None:
        check_choice("kernel", self.name, KERNELS)
        if not 0 < self.bandwidth < np.inf:
            raise ValueError(f"A bandwidth must be a finite number above 0, not {self.bandwidth}.")

    @classmethod
    def on(cls, sample: np.ndarray, name: str, bandwidth: float | None = None) -> "Kernel":
        """The kernel for a sample. No bandwidth means the median distance of its distinct rows."""
        if bandwidth is None and name not in ("linear", "delta"):
            rows = sample[:: -(-len(sample) // MEDIAN_ROWS)]
            distances = pdist(rows, "cityblock" if name == "laplacian" else "euclidean")
            apart = distances[distances > 1e-9 * distances.max(initial=0)]
            bandwidth = np.median(apart) if len(apart) else None
        return cls(name, 1.0 if bandwidth is None else float(bandwidth))

    def __call__(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The kernel between the rows of `a` and those of `b`."""
        if self.name == "linear":
            return a @ b.T
        if self.name == "delta":
            return (cdist(a, b, "cityblock") == 0).astype(float)
        if self.name == "poly":
            values = (a / self.bandwidth) @ (b / self.bandwidth).T + 1
            return values * values * values
        if self.name == "laplacian":
            values = cdist(a / self.bandwidth, b / self.bandwidth, "cityblock")
            return np.exp(np.negative(values, out=values), out=values)
        left, right = self._factors(a, b)
        values = left @ right
        for rows in _cached(len(a), len(b)):
            self._from_products(values[rows])
        return values

    def times(self, a: np.ndarray, b: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """`self(a, b) @ coef`, without holding the kernel's values."""
        products = np.empty((len(a), *coef.shape[1:]))
        # A subclass has a formula of its own.
        if self.name not in ("rbf", "matern") or type(self) is not Kernel:
            for rows in _cached(len(a), len(b)):
                products[rows] = self(a[rows], b) @ coef
            return products
        left, right = self._factors(a, b)
        for rows in _cached(len(a), len(b)):
            products[rows] = self._from_products(left[rows] @ right) @ coef
        return products

    def times_in_single(self, a: np.ndarray, b: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """`times` for rbf or matern, with the kernel's values in single precision.

        The sum over `b` is still in double precision.
        """
        left, right = self._factors(a, b)
        # BLAS rounds the last rows of a matrix in another way. In blocks of one shape, a row's
        # result does not depend on the rows that it is computed with.
        step = _TILE * max(1, _CACHED // (_TILE * len(b)))
        padded = np.zeros((-(-len(a) // step) * step, len(right)), np.float32, order="F")
        padded[: len(a)], right = left, right.astype(np.float32)
        products = np.empty((len(padded) // step, step, *coef.shape[1:]))
        single, double = np.empty((step, len(b)), np.float32), np.empty((step, len(b)))
        for number, product in enumerate(products):
            block = padded[number * step : (number + 1) * step]
            double[...] = self._from_products(np.matmul(block, right, out=single))
            np.matmul(double, coef, out=product)
        return products.reshape(-1, *coef.shape[1:])[: len(a)]

    def _factors(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Two matrices whose product is −d² / 2 for rbf, and 3 d² for matern."""
        b = b / self.bandwidth
        left = np.ones_like(a, np.result_type(a, b), shape=(len(a), a.shape[1] + 2))
        a = np.divide(a, self.bandwidth, out=left[:, :-2])
        # Centring keeps it accurate far from the origin.
        center = b.mean(axis=0)
        a, b = np.subtract(a, center, out=a), b - center
        np.einsum("ij,ij->i", a, a, out=left[:, -2])
        right = np.column_stack([-2 * b, np.ones(len(b), b.dtype), np.einsum("ij,ij->i", b, b)])
        return left, np.multiply(-0.5 if self.name == "rbf" else 3.0, right.T, order="C")

    def _from_products(self, values: np.ndarray) -> np.ndarray:
        """Turn the products of `_factors` into the kernel's values, in place."""
        if self.name == "rbf":
            return np.exp(values, out=values)
        np.sqrt(np.abs(values, out=values), out=values)
        decay = np.negative(values)
        values += 1
        return np.multiply(values, np.exp(decay, out=decay), out=values)

    def diagonal(self, a: np.ndarray) -> np.ndarray:
        """The kernel between each row and itself."""
        squares = np.einsum("ij,ij->i", a, a)
        if self.name == "poly":
            return (1 + squares / self.bandwidth**2) ** 3
        return squares if self.name == "linear" else np.ones(len(a))


def _cached(rows: int, width: int) -> Iterator[slice]:
    step = max(16, _CACHED // max(width, 1))
    return (slice(start, start + step) for start in range(0, rows, step))


def quadratic_kernel(a: np.ndarray, b: np.ndarray, coef0: float) -> np.ndarray:
    """The kernel between the rows of `a` and those of `b`."""
    kernel = a @ b.T
    kernel += coef0
    return np.square(kernel, out=kernel)


def pair_count(columns: int) -> int:
    return columns * (columns + 1) // 2


def pair_products(values: np.ndarray) -> np.ndarray:
    """For (column, row) values, the aᵢ² and √2 aᵢaⱼ, whose inner products are (a·b)².

    >>> pair_products(np.array([[1.0], [2.0]])).ravel() ** 2
    array([ 1.,  8., 16.])
    """
    products, start = np.empty((pair_count(len(values)), values.shape[1])), 0
    for i, column in enumerate(values):
        own = products[start : (start := start + len(values) - i)]
        np.multiply(values[i:], np.sqrt(2) * column, out=own)
        np.square(column, out=own[0])
    return products


def quadratic_form(coef: np.ndarray, columns: int) -> np.ndarray:
    """The upper triangular A for which aᵀAa = coef · pair_products(a)."""
    form, (i, j) = np.zeros((columns, columns)), np.triu_indices(columns)
    form[i, j] = np.where(i == j, coef, np.sqrt(2) * coef)
    return form
