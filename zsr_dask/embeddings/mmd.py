"""The maximum mean discrepancy: how far apart distributions are (Gretton and others, 2012)."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from distributed import Client

from zsr_dask.data.problem import Problem
from zsr_dask.embeddings.bags import (
    ArrayBags,
    Scan,
    TargetBags,
    check_same_columns,
    sample_size,
)
from zsr_dask.embeddings.products import Embedded, distances, mean_kernel
from zsr_dask.embeddings.spaces import Options
from zsr_dask.kernels.features import FeatureMap, strips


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
    """‖μ_X − μ_Y‖², for two NumPy or dask arrays or two Problems. Exact without `n_components`.

    The unbiased form leaves out each row's kernel with itself, and can be negative.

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

    >>> mmd_matrix({"a": [0, 2], "b": [3, 5]}, kernel="linear").round(6)
         a    b
    a  0.0  3.0
    b  3.0  0.0
    """
    options = Options(kernel, bandwidth, n_components, approximation, seed)
    gram = (embedded := Embedded(bags, options, client)).gram()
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
    """tr(G)/N − ΣG/N² over N bags: the mean squared distance of an embedding from their mean."""
    options = Options(kernel, bandwidth, n_components, approximation, seed)
    gram = Embedded(bags, options, client).gram()
    return float(max(gram.diagonal().mean() - gram.mean(), 0))


def _sums(space: FeatureMap, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Σ z, then Σ ‖z‖², then the number of rows."""
    total = np.zeros(space.width + 2)
    for part in strips(len(rows), space.width):
        z = space(rows[part])
        total += np.append(z.sum(axis=0), [np.vdot(z, z), len(z)])
    return total
