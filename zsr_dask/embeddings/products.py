"""Inner products between the embeddings of bags: exact, low-rank, or in closed form."""

from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import pandas as pd
from distributed import Client

from zsr_dask.embeddings.bags import as_bags, check_same_columns, fit_space
from zsr_dask.embeddings.core import kernel_sums
from zsr_dask.embeddings.embedders import mean_vectors
from zsr_dask.embeddings.gaussians import Gaussians, draw, gaussian_products, rescaled
from zsr_dask.embeddings.samples import check_shape, check_varying
from zsr_dask.embeddings.spaces import Options
from zsr_dask.kernels.functions import MEDIAN_ROWS, Kernel


class Embedded:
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
