"""The clustering and the low-dimensional layout that maximise HSIC (Song and others, 2007)."""

from typing import Any, Self

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import quadratic_assignment
from scipy.sparse.csgraph import laplacian, minimum_spanning_tree
from scipy.spatial.distance import cdist
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.cluster import KMeans

from zsr_dask._checks import check_count
from zsr_dask.embeddings.options import Options, as_outputs
from zsr_dask.embeddings.programs import semidefinite_program
from zsr_dask.embeddings.samples import as_sample, training_rows

_STARTS = 10
# The program's time grows with the sixth power of its rank.
_MOST_RANK, _MOST_ROWS, _MOST_ENTRIES = 50, 2000, 20_000_000
# Rows that are nearly the same may part by this share of a typical neighbour's distance.
_SLACK = 1e-3


class CLUHSIC(ClusterMixin, BaseEstimator):
    """Clusters rows, by finding the labels that depend most on them.

    It climbs to a local maximum of tr(HKH Π A Πᵀ) / n², where Π marks each row's cluster, with
    columns of unit length. The columns of X are not scaled, so the rows may be embeddings.

    Parameters
    ----------
    n_clusters : how many clusters to find
    structure : A, a kernel between the clusters, which can arrange them as a chain, a ring or a
        tree. The default, the identity, gives kernel k-means
    max_iter : the most rounds of moving rows between clusters
    kernel, bandwidth, n_components, approximation, seed : as for `mmd_squared`

    Examples
    --------
    >>> labels = CLUHSIC(2).fit_predict([[0.0], [0.1], [5.0], [5.1]])
    >>> (labels == labels[0]).tolist()
    [True, True, False, False]
    """

    def __init__(
        self,
        n_clusters: int = 2,
        *,
        structure: Any = None,
        kernel: str = "rbf",
        bandwidth: float | None = None,
        n_components: int | None = None,
        approximation: str = "nystroem",
        max_iter: int = 300,
        seed: int = 0,
    ) -> None:
        self.n_clusters = n_clusters
        self.structure = structure
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.n_components = n_components
        self.approximation = approximation
        self.max_iter = max_iter
        self.seed = seed

    def fit(self, X: Any, y: Any = None) -> Self:
        """Cluster the rows of X; y is ignored. Sets `labels_`, and their objective `hsic_`."""
        options, rows = Options.of(self), training_rows(self, X)
        count = check_count("n_clusters", self.n_clusters, 1)
        check_count("max_iter", self.max_iter, 1)
        if count > (distinct := len(np.unique(rows, axis=0))):
            raise ValueError(f"n_clusters is {count}, but X has only {distinct} distinct rows.")
        structure = np.eye(count)
        if self.structure is not None:
            structure = as_sample(self.structure, "structure")
            if structure.shape != (count, count) or not np.allclose(structure, structure.T):
                raise ValueError(f"structure must be a symmetric {count} × {count} matrix.")
        z = options.mapped(rows, "CLUHSIC", standardize=False)(rows)
        z -= z.mean(axis=0)
        rng, found = np.random.default_rng(self.seed), []
        for seed in rng.integers(2**31, size=_STARTS):
            labels = KMeans(count, n_init=1, random_state=seed).fit_predict(z)
            if len(np.unique(labels)) < count:
                raise ValueError(
                    f"The kernel's features tell fewer than {count} groups of rows apart. Give "
                    "fewer clusters, more n_components or a smaller bandwidth."
                )
            found.append(_climb(z, _arranged(z, labels, structure, rng), structure, self.max_iter))
        value, self.labels_, self.n_iter_ = max(found, key=lambda result: result[0])
        self.hsic_ = value / len(z) ** 2
        return self


def _sums(z: np.ndarray, labels: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    members = np.equal.outer(np.arange(count), labels).astype(float)
    return members @ z, members.sum(axis=1)


def _between(z: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """Πᵀ HKH Π."""
    sums, sizes = _sums(z, labels, count)
    return sums @ sums.T / np.sqrt(np.outer(sizes, sizes))


def _arranged(
    z: np.ndarray, labels: np.ndarray, structure: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The same clusters, numbered to suit the structure."""
    between = _between(z, labels, len(structure))
    best = quadratic_assignment(between, structure, "2opt", {"maximize": True, "rng": rng})
    return best.col_ind[labels]


def _gains(z: np.ndarray, labels: np.ndarray, structure: np.ndarray) -> np.ndarray:
    """The exact change of the objective if one row moved, as (row, new cluster)."""
    sums, sizes = _sums(z, labels, len(structure))
    dots, gram, own = z @ sums.T, sums @ sums.T, np.einsum("ij,ij->i", z, z)[:, None]
    # A cluster's term is its sum over the root of its size. A move adds p·sum + q·z to each of two.
    root, a, rows = sizes**-0.5, labels[:, None], np.arange(len(z))[:, None]
    q_out, q_in = -((sizes - 1).clip(1)[a] ** -0.5), (sizes + 1) ** -0.5
    p_out, p_in = -q_out - root[a], q_in - root
    pulls, held = (dots * root) @ structure, (gram * root * structure).sum(axis=1)

    def change(b: Any, p: np.ndarray, q: np.ndarray) -> np.ndarray:
        square = p * p * gram[b, b] + 2 * p * q * dots[rows, b] + q * q * own
        return 2 * (p * held[b] + q * pulls[rows, b]) + structure[b, b] * square

    cross = p_out * (p_in * gram[labels] + q_in * dots[rows, a]) + q_out * (
        p_in * dots + q_in * own
    )
    gains = change(a, p_out, q_out) + change(np.arange(len(sizes)), p_in, q_in)
    gains += 2 * structure[labels] * cross
    gains[rows, a] = gains[sizes[labels] == 1] = 0
    return gains


def _climb(
    z: np.ndarray, labels: np.ndarray, structure: np.ndarray, max_iter: int
) -> tuple[float, np.ndarray, int]:
    """Move rows while that helps: all that would gain, or else the better half, and so on."""

    def objective(labels: np.ndarray) -> float:
        whole = len(np.unique(labels)) == len(structure)
        return float(np.vdot(_between(z, labels, len(structure)), structure)) if whole else -np.inf

    value, rounds, least = objective(labels), 0, 1e-10 * np.vdot(z, z) * np.abs(structure).max()
    while rounds < max_iter:
        rounds += 1
        gains = _gains(z, labels, structure)
        best = gains.max(axis=1)
        movers = np.argsort(-best)[: (best > least).sum()]
        while len(movers):
            trial = labels.copy()
            trial[movers] = gains[movers].argmax(axis=1)
            if (reached := objective(trial)) > value:
                break
            movers = movers[: len(movers) // 2]
        else:
            break
        value, labels = reached, trial
    return value, labels, rounds


class MUHSIC(BaseEstimator):
    """Lays rows out so that no neighbours move apart, and the layout depends most on y.

    It maximises tr(HKH L) over the layout's Gram matrix K. L is the kernel on y, such as the
    stations' classes, or on X itself if there is no y. Each row is tied to its `n_neighbors`
    nearest, and separate groups by their shortest links. The columns are not scaled, so the rows
    may be embeddings.

    The layout is sought among the `n_components` smoothest functions on the neighbour graph, which
    is exact for up to that many rows and one more. None asks for the exact form.

    Parameters
    ----------
    n_dimensions : the number of columns in the layout
    kernel, bandwidth : of L, as for `mmd_squared`

    Examples
    --------
    >>> MUHSIC(1, n_neighbors=1).fit_transform([[0, 0], [1, 0], [1, 1], [2, 1]]).shape
    (4, 1)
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
        """Lay out the rows of X, given any y. Sets `embedding_`, and K's `eigenvalues_`."""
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
        """Fit to X and any y, and return the layout, as (row, dimension)."""
        return self.fit(X, y).embedding_


def _neighbours(apart: np.ndarray, count: int) -> np.ndarray:
    """Which rows are tied. Without the spanning tree, groups could fly apart without bound."""
    # Adding a constant keeps the tree, and stops a distance of 0 from meaning no link.
    lengths = apart / apart.max() + 1
    linked = minimum_spanning_tree(lengths).toarray() > 0
    np.fill_diagonal(lengths, np.inf)
    np.put_along_axis(linked, np.argsort(lengths, kind="stable")[:, :count], True, axis=1)
    return linked | linked.T
