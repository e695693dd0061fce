"""The maximum mean discrepancy: how far apart distributions are (Gretton and others, 2012)."""

from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import pandas as pd
from distributed import Client

from zsr_dask.data.problem import Problem
from zsr_dask.embeddings.bags import (
    ArrayBags,
    Scan,
    TargetBags,
    as_bags,
    check_same_columns,
    fit_space,
    mean_vectors,
    sample_size,
)
from zsr_dask.embeddings.core import kernel_sums
from zsr_dask.embeddings.gaussians import Gaussians, draw, gaussian_products, rescaled
from zsr_dask.embeddings.options import Options
from zsr_dask.embeddings.samples import check_shape, check_varying
from zsr_dask.kernels.features import FeatureMap, strips
from zsr_dask.kernels.functions import MEDIAN_ROWS, Kernel


class BagEmbeddings:
    """The embeddings of some bags, with which those of other bags can be compared."""

    # Vectors, a list of scaled samples, or scaled Gaussians.
    members: Any

    def __init__(self, data: Any, options: Options, client: Client | None = None) -> None:
        self.names = None
        if isinstance(data, Gaussians):
            rng = np.random.default_rng(options.seed)
            sample = draw(data, np.arange(max(MEDIAN_ROWS, len(data))) % len(data), rng)
            check_varying(sample, "the Gaussians")
            self.space = Options(options.kernel, options.bandwidth).space(sample)
            self.labels, self.members = pd.RangeIndex(len(data)), rescaled(data, self.space)
            return
        bags = as_bags(data, client)
        rows = bags.rows("an embedding") if options.exact else []
        self.labels, self.names, self.space = bags.labels, bags.names, fit_space(bags, options)
        self.members = [self.space.scaled(x) for x in rows] or mean_vectors(bags, self.space)

    def gram(self) -> np.ndarray:
        """Gᵢⱼ = ⟨μᵢ, μⱼ⟩."""
        if not isinstance(self.members, list):
            return self._products(self.members, self.members)
        gram = np.empty((len(self.members),) * 2)
        for i, j in combinations_with_replacement(range(len(gram)), 2):
            gram[i, j] = gram[j, i] = mean_kernel(
                self.space.kernel, *(self.members[k] for k in (i, j))
            )
        return gram

    def against(self, data: Any, client: Client | None = None) -> tuple[np.ndarray, np.ndarray]:
        """For other bags, ⟨ν, μ⟩ as (other, own), and each ⟨ν, ν⟩."""
        others: Any
        if isinstance(data, Gaussians) != isinstance(self.members, Gaussians):
            raise ValueError("Give Gaussians both to fit and to predict, or samples to both.")
        if isinstance(data, Gaussians):
            check_shape(data.means.shape, "means", self.space.columns)
            others = rescaled(data, self.space)
        else:
            check_same_columns(bags := as_bags(data, client), self.space.columns, self.names)
            if self.space.features is None:
                others = [self.space.scaled(x) for x in bags.rows("an embedding")]
            else:
                others = mean_vectors(bags, self.space)
        each = (others[i : i + 1] for i in range(len(others)))
        squares = np.array([self._products(one, one).item() for one in each])
        return self._products(others, self.members), squares

    def _products(self, first: Any, second: Any) -> np.ndarray:
        if isinstance(first, Gaussians):
            return gaussian_products(self.space.kernel, first, second)
        if isinstance(first, list):
            return np.array([[mean_kernel(self.space.kernel, a, b) for b in second] for a in first])
        return first @ second.T


def mean_kernel(kernel: Kernel, a: np.ndarray, b: np.ndarray) -> float:
    """The mean of k over all pairs of rows."""
    # Tiles stay in cache, and a sample against itself needs only half of them.
    total, size = 0.0, 2048
    for start in range(0, len(b), size):
        tile = b[start : start + size]
        sums = kernel_sums(kernel, a[start:] if a is b else a, tile, np.ones(len(tile)))
        total += sums.sum() + (sums[size:].sum() if a is b else 0)
    return total / (len(a) * len(b))


def distances(products: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """‖μ − ν‖, from inner products and the squared norms of their rows and columns."""
    return np.sqrt((first[:, None] + second - 2 * products).clip(0))


class TwoSamples:
    """X and Y: two arrays, or two Problems, each with its targets pooled."""

    def __init__(self, X: Any, Y: Any, client: Client | None) -> None:
        self.timed = isinstance(X, Problem)
        if self.timed != isinstance(Y, Problem):
            raise ValueError("X and Y must both be arrays, or both be Problems.")
        self.parts: list[Any]
        if self.timed:
            self.parts = [TargetBags(X, client), TargetBags(Y, client)]
            check_same_columns(self.parts[1], self.parts[0].width, self.parts[0].names)
            self.lengths = [len(X.time), len(Y.time)]
        else:
            self.parts = [ArrayBags({"X": X, "Y": Y}, client)]
            self.lengths = [len(array) for array in self.parts[0].arrays]

    def space(self, options: Options) -> FeatureMap:
        count = sample_size(options) // len(self.parts)
        sample = np.vstack([bags.sample(count, options.seed) for bags in self.parts])
        return options.space(sample, self.parts[0].standardize)

    def rows(self, what: str) -> list[np.ndarray]:
        found = [bags.rows(what) for bags in self.parts]
        return [np.vstack(targets) for targets in found] if self.timed else found[0]

    def total(self, for_x: Scan, for_y: Scan) -> list[np.ndarray]:
        """Each function's results over its sample, added up."""
        parts = self.parts
        if not self.timed:
            both = zip("XY", parts[0].arrays, strict=True)
            parts = [ArrayBags({name: array}, parts[0].client) for name, array in both]
        return [
            np.sum(bags.total(f), axis=0) for bags, f in zip(parts, (for_x, for_y), strict=True)
        ]


def mmd_squared(
    X: Any,
    Y: Any,
    *,
    unbiased: bool = False,
    kernel: str = "rbf",
    bandwidth: float | None = None,
    n_components: int | None = None,
    approximation: str = "nystroem",
    seed: int = 0,
    client: Client | None = None,
) -> float:
    """Measure how far apart two samples' distributions are: the squared MMD, ‖μ_X − μ_Y‖².

    Parameters
    ----------
    X, Y : two NumPy or dask arrays over (row, column), or two Problems, whose features are compared
    unbiased : leave out each row's kernel with itself. The result can then be negative
    kernel : "rbf", "laplacian", "matern", "poly", "linear" or "delta"
    bandwidth : the kernel's width. None is the median distance between standardised rows
    n_components : the rank of the approximation to the kernel. More is more accurate and slower,
        and None is exact
    approximation : how that rank is spent: on random rows ("nystroem"), on the most informative
        rows ("cholesky"), or on random frequencies ("fourier")
    seed : fixes every random choice
    client : the cluster; by default the current client, or else this process

    Returns
    -------
    A number that is near 0 for samples of one distribution.

    Examples
    --------
    >>> mmd_squared([0, 0], [1, 5], kernel="linear")
    9.0
    """
    options = Options(kernel, bandwidth, n_components, approximation, seed)
    samples = TwoSamples(X, Y, client)
    rows = samples.rows("MMD") if options.exact else []
    space = samples.space(options)
    if options.exact:
        x, y = rows = [space.scaled(sample) for sample in rows]
        between = mean_kernel(space.kernel, x, y)
        within = np.array([mean_kernel(space.kernel, sample, sample) for sample in rows])
        own = np.array([space.kernel.diagonal(sample).mean() for sample in rows])
        counts = np.array([len(x), len(y)])
    else:
        sums = np.array(samples.total(*[partial(_sums, space)] * 2))
        counts = sums[:, -1]
        means, own = sums[:, :-2] / counts[:, None], sums[:, -2] / counts
        between, within = means[0] @ means[1], (means**2).sum(axis=1)
    if not unbiased:
        return float(max(within.sum() - 2 * between, 0))
    if counts.min() < 2:
        raise ValueError("The unbiased MMD needs at least 2 rows in each sample.")
    return float(((counts * within - own) / (counts - 1)).sum() - 2 * between)


def mmd_matrix(
    bags: Any,
    *,
    kernel: str = "rbf",
    bandwidth: float | None = None,
    n_components: int | None = 200,
    approximation: str = "nystroem",
    seed: int = 0,
    client: Client | None = None,
) -> pd.DataFrame:
    """The biased MMD, not squared, between all targets of a Problem, or all samples of a list.

    Parameters
    ----------
    bags : a Problem, whose targets' features are compared, or a list or dict of samples
    kernel, bandwidth, n_components, approximation, seed : as for `mmd_squared`
    client : the cluster; by default the current client, or else this process

    Returns
    -------
    A square DataFrame, with a row and a column for each target or sample.

    Examples
    --------
    >>> mmd_matrix({"a": [0, 2], "b": [3, 5]}, kernel="linear").round(6)
         a    b
    a  0.0  3.0
    b  3.0  0.0
    """
    options = Options(kernel, bandwidth, n_components, approximation, seed)
    gram = (embedded := BagEmbeddings(bags, options, client)).gram()
    apart = distances(gram, gram.diagonal(), gram.diagonal())
    return pd.DataFrame((apart + apart.T) / 2, embedded.labels, embedded.labels)


def distributional_variance(
    bags: Any,
    *,
    kernel: str = "rbf",
    bandwidth: float | None = None,
    n_components: int | None = 200,
    approximation: str = "nystroem",
    seed: int = 0,
    client: Client | None = None,
) -> float:
    """Measure how much some samples' distributions differ from one another.

    tr(G)/N − ΣG/N² over N bags: the mean squared distance of an embedding from their mean.

    Parameters
    ----------
    bags : a Problem, whose targets' features are compared, or a list or dict of samples
    kernel, bandwidth, n_components, approximation, seed : as for `mmd_squared`
    client : the cluster; by default the current client, or else this process

    Returns
    -------
    A number that is near 0 if all the samples have one distribution.

    Examples
    --------
    >>> distributional_variance([[0, 0], [2, 2]], kernel="linear", n_components=None)
    1.0
    """
    options = Options(kernel, bandwidth, n_components, approximation, seed)
    gram = BagEmbeddings(bags, options, client).gram()
    return float(max(gram.diagonal().mean() - gram.mean(), 0))


def _sums(space: FeatureMap, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Σ z, then Σ ‖z‖², then the number of rows."""
    total = np.zeros(space.width + 2)
    for part in strips(len(rows), space.width):
        z = space(rows[part])
        total += np.append(z.sum(axis=0), [np.vdot(z, z), len(z)])
    return total
