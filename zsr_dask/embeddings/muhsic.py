"""A layout in few dimensions that maximises HSIC: coloured unfolding (Song and others, 2007)."""

from typing import Any, Self

import numpy as np
from scipy.linalg import eigh
from scipy.sparse.csgraph import laplacian, minimum_spanning_tree
from scipy.spatial.distance import cdist
from sklearn.base import BaseEstimator

from zsr_dask._checks import check_count
from zsr_dask.embeddings.estimators import as_outputs, training_rows
from zsr_dask.embeddings.programs import semidefinite_program
from zsr_dask.embeddings.spaces import Options

# The program's time grows with the sixth power of its rank.
_MOST_RANK, _MOST_ROWS, _MOST_ENTRIES = 50, 2000, 20_000_000
# Rows that are nearly the same may part by this share of a typical neighbour's distance.
_SLACK = 1e-3


class MUHSIC(BaseEstimator):
    """Lays rows out so that no neighbours move apart, and the layout depends most on y.

    It maximises tr(HKH L) over the layout's Gram matrix K. L is the kernel on y, such as the
    stations' classes, or on X itself if there is no y. Each row is tied to its `n_neighbors`
    nearest, and separate groups by their shortest links. The columns are not scaled, so the rows
    may be embeddings.

    The layout is sought among the `n_components` smoothest functions on the neighbour graph, which
    is exact for up to that many rows and one more. None asks for the exact form.
    """

    def __init__(
        self,
        n_dimensions: int = 2,
        *,
        n_neighbors: int = 4,
        kernel: str = "rbf",
        bandwidth: float | None = None,
        n_components: int | None = 20,
    ) -> None:
        self.n_dimensions = n_dimensions
        self.n_neighbors = n_neighbors
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.n_components = n_components

    def fit(self, X: Any, y: Any = None) -> Self:
        """Sets `embedding_`, the layout, and `eigenvalues_`, the spread along all of K's axes."""
        options, rows = Options.of(self), training_rows(self, X)
        n, wanted = len(rows), check_count("n_dimensions", self.n_dimensions, 1)
        neighbors = min(check_count("n_neighbors", self.n_neighbors, 1), n - 1)
        rank = min(n - 1, self.n_components or n)
        if rank > _MOST_RANK:
            raise ValueError(
                f"The exact form of MUHSIC takes at most {_MOST_RANK + 1} rows, not {n:,}. Use the "
                f"low-rank form, by giving n_components of at most {_MOST_RANK}, such as 20."
            )
        if n > _MOST_ROWS or n * neighbors * rank**2 > 2 * _MOST_ENTRIES:
            raise ValueError(
                f"MUHSIC takes at most {_MOST_ROWS:,} rows, and rows × n_neighbors × n_components² "
                f"of at most {2 * _MOST_ENTRIES:,}. Lower these, or lay out targets and not hours."
            )
        if wanted > _MOST_RANK:
            raise ValueError(f"n_dimensions may be at most {_MOST_RANK}, not {wanted}.")
        side = rows
        if y is not None:
            side, options = as_outputs(y, rows, self.kernel, bandwidth=self.bandwidth)
        space = Options(options.kernel, options.bandwidth).space(
            side, None if y is not None else False
        )

        apart = cdist(rows, rows)
        linked = _neighbours(apart, neighbors)
        i, j = np.nonzero(np.triu(linked))
        unit = apart[i, j].mean()
        # The graph is connected, so only its first eigenvector is constant: the rest are centred.
        basis = eigh(laplacian(linked.astype(float)), subset_by_index=(1, rank))[1]
        gain = basis.T @ space.kernel(space.scaled(side), space.scaled(side)) @ basis
        bounds = np.maximum(apart[i, j] / unit, _SLACK) ** 2
        values, axes = eigh(semidefinite_program(gain / gain.trace(), basis[i] - basis[j], bounds))
        self.eigenvalues_ = values[::-1].clip(0) * unit**2
        layout = (basis @ axes[:, ::-1] * np.sqrt(self.eigenvalues_))[:, :wanted]
        layout *= np.sign(layout.max(axis=0) + layout.min(axis=0) + 1e-12 * unit)
        self.embedding_ = np.pad(layout, [(0, 0), (0, wanted - layout.shape[1])])
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        return self.fit(X, y).embedding_


def _neighbours(apart: np.ndarray, count: int) -> np.ndarray:
    """Which rows are tied. Without the spanning tree, groups could fly apart without bound."""
    # Adding a constant keeps the tree, and stops a distance of 0 from meaning no link.
    lengths = apart / apart.max() + 1
    linked = minimum_spanning_tree(lengths).toarray() > 0
    np.fill_diagonal(lengths, np.inf)
    np.put_along_axis(linked, np.argsort(lengths, kind="stable")[:, :count], True, axis=1)
    return linked | linked.T
