"""Kernel belief propagation (Song, Gretton, Bickson, Low and Guestrin, 2011)."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order, connected_components, laplacian
from scipy.special import ndtri
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from zsr_dask._checks import check_choice, check_count, check_number, listing, unknown_name, warn
from zsr_dask.embeddings.distributions import choose_atoms, shares
from zsr_dask.embeddings.options import check_map, choose_kernel
from zsr_dask.embeddings.samples import as_frame, in_order, with_gaps, without_codes
from zsr_dask.kernels.features import Nystroem

Edge = tuple[int, int]

# The least density ratio. It is above 0, so that evidence never seen together still has beliefs.
_FLOOR = 1e-12
# Rounds of scaling that restore an edge's marginals.
_BALANCING = 20
# An edge's range leaves out this share of its rows at each end, so a stray reading cannot widen it.
_TAIL = 0.005
# It is extended if this share of a node's values lies past one end, beyond what chance would give.
_MISSED = 0.03


@dataclass(frozen=True)
class Beliefs:
    """What `BeliefPropagation.infer` found.

    `mean` is the table with each gap filled by its belief's mean. `changes` has, for each sweep
    on a graph with loops, the most that any belief moved, in total variation and before damping.
    """

    mean: Any = field(repr=False)
    converged: bool
    n_iter: int
    changes: tuple[float, ...] = field(repr=False)
    _marginals: dict[Hashable, pd.DataFrame] = field(repr=False)

    def marginal(self, node: Hashable) -> pd.DataFrame:
        """The probability of each value (the columns), in the rows where the node is hidden."""
        if node not in self._marginals:
            raise unknown_name("node", node, self._marginals)
        return self._marginals[node]


class BeliefPropagation(BaseEstimator):
    """Infers the missing values in each row of a table, whose columns are the nodes of a graph.

    Parameters
    ----------
    edges : sequence of pairs
        Of a DataFrame's or a DataArray's column names, or of an array's column numbers.
    kernel : {"rbf", "laplacian", "matern", "poly", "linear", "delta"}
        It acts on each node's normal scores, so units and skew do not matter.
    bandwidth : float
        In normal scores.
    regularization : float
        λ of the conditional embeddings.
    n_components : int
        The most values that a node's belief tells apart. They are also its landmarks.
    reweight : bool
        On a graph with loops, count each edge by its share of the spanning trees (Wainwright,
        Jaakkola and Willsky, 2003). Without it, evidence returns round a loop and counts again.
    damping : float
        The share of the old message that is kept in each sweep on a graph with loops.
    tol : float
        Sweeps stop when no belief moves by more than this, in total variation.
    max_iter : int
        The most sweeps. A graph without loops takes one.

    Examples
    --------
    >>> model = BeliefPropagation([(0, 1)], "delta", regularization=1e-8)
    >>> model.fit([[0, 0], [0, 1], [1, 1], [1, 1]]).infer([[0, np.nan]]).mean.round(6)
    array([[0. , 0.5]])
    """

    def __init__(
        self,
        edges: Sequence[tuple[Hashable, Hashable]],
        kernel: str = "rbf",
        bandwidth: float = 0.5,
        regularization: float = 0.1,
        n_components: int = 64,
        *,
        reweight: bool = True,
        damping: float = 0.3,
        tol: float = 1e-4,
        max_iter: int = 100,
    ) -> None:
        self.edges = edges
        self.kernel = kernel
        self.bandwidth = bandwidth
        self.regularization = regularization
        self.n_components = n_components
        self.reweight = reweight
        self.damping = damping
        self.tol = tol
        self.max_iter = max_iter

    def fit(self, X: Any, y: None = None) -> Self:
        """Learn each edge from the rows of X in which both its nodes are known; y is ignored."""
        self._check_params()
        values, known = with_gaps(X := as_frame(X), "X")
        if self.kernel != "delta":
            known = without_codes(values, known, "X")
        nodes = list(X.columns if isinstance(X, pd.DataFrame) else range(values.shape[1]))
        edges = _numbered(self.edges, nodes)
        if empty := [node for a, node in enumerate(nodes) if not known[:, a].any()]:
            raise ValueError(f"X has no value of {listing(empty)}. Leave such columns out.")
        for a, b in edges:
            if not (known[:, a] & known[:, b]).any():
                raise ValueError(f"No row has both {nodes[a]!r} and {nodes[b]!r}. Drop that edge.")
        # The delta kernel's values are symbols, which lie on no line.
        values, known, short = extended(values, known, [] if self.kernel == "delta" else edges)
        if short:
            warn(
                f"The records of {listing(nodes[a] for a in short)} miss conditions that their "
                "neighbours saw, as when a monitor ran in one season. They were extended along a "
                "straight line, so beliefs in those conditions are extrapolations."
            )
        described = [self._describe(values[known[:, a], a], node) for a, node in enumerate(nodes)]
        self._atoms, self._masses, features = zip(*described, strict=True)
        ratios = {}
        for a, b in edges:
            both = known[:, a] & known[:, b]
            first, second = (shares(values[both, end], self._atoms[end]) for end in (a, b))
            counts = (first.T @ second).toarray()
            ratios[a, b] = density_ratio(counts, features[a], features[b], self.regularization)
            ratios[b, a] = ratios[a, b].T
        order, self._tree = schedule(edges, len(nodes))
        self._ratios = {edge: ratios[edge] for edge in order}
        powers = np.ones(len(edges))
        if self.reweight and not self._tree:
            powers = appearances(edges, len(nodes))
        self._powers = dict(zip(edges, powers.tolist(), strict=True))
        self._powers |= {(b, a): power for (a, b), power in self._powers.items()}
        self.nodes_ = nodes
        return self

    def infer(self, X: Any) -> Beliefs:
        """Return the `Beliefs` about each NaN in the table X, given the other values in its row."""
        check_is_fitted(self, "nodes_")
        self._check_params()
        framed = isinstance(X := as_frame(X), pd.DataFrame)
        ordered = in_order(X, self.nodes_, "X")
        values, known = with_gaps(ordered, "X", len(self.nodes_))
        if self.kernel != "delta":
            ends = np.array([atoms[[0, -1]] for atoms in self._atoms]).T
            known = without_codes(values, known, "X", ends)
        logs = self._evidence(values, known)
        sweeps = (0.0, self.tol, 1) if self._tree else (self.damping, self.tol, self.max_iter)
        changes = propagate(logs, ~known, self._ratios, self._powers, *sweeps)
        if not (converged := self._tree or changes[-1] <= self.tol):
            warn(
                f"Beliefs still moved by {changes[-1]:.2g} after {len(changes)} sweeps. Raise "
                "damping or max_iter, or remove edges that close loops.",
                ConvergenceWarning,
            )
        index, marginals = X.index if framed else pd.RangeIndex(len(values)), {}
        mean: Any = values.copy()
        for a, (node, atoms) in enumerate(zip(self.nodes_, self._atoms, strict=True)):
            belief = normalised(logs[a])
            mean[~known[:, a], a] = belief @ atoms
            marginals[node] = pd.DataFrame(belief, index[~known[:, a]], atoms)
        if framed:
            mean = pd.DataFrame(mean, index, ordered.columns)[X.columns]
        return Beliefs(mean, converged, len(changes), () if self._tree else (*changes,), marginals)

    def _evidence(self, values: np.ndarray, known: np.ndarray) -> list[np.ndarray]:
        """Each hidden node's log marginal, plus the log likelihoods of its observed neighbours."""
        logs = []
        for a, (atoms, mass) in enumerate(zip(self._atoms, self._masses, strict=True)):
            if self.kernel == "delta" and len(new := np.setdiff1d(values[known[:, a], a], atoms)):
                raise ValueError(
                    f"Training never saw {listing(new)} at node {self.nodes_[a]!r}, and the delta "
                    "kernel relates no value to another. Make it NaN."
                )
            logs.append(np.tile(np.log(mass), (np.sum(~known[:, a]), 1)))
        for (a, b), ratio in self._ratios.items():
            seen = shares(values[known[:, a] & ~known[:, b], a], self._atoms[a])
            logs[b][known[~known[:, b], a]] += self._powers[a, b] * np.log(seen @ ratio)
        return logs

    def _describe(self, values: np.ndarray, node: Hashable) -> tuple[np.ndarray, ...]:
        """A node's atoms, their probabilities and their features."""
        if self.kernel == "delta" and (count := len(np.unique(values))) > self.n_components:
            raise ValueError(
                f"Node {node!r} has {count:,} values. For the delta kernel, raise n_components to "
                "that. For measurements, use another kernel."
            )
        atoms = choose_atoms(values, self.n_components)
        mass = shares(values, atoms).sum(axis=0) / len(values)
        atoms, mass = atoms[mass > 0], mass[mass > 0]
        scores = ndtri(np.cumsum(mass) - mass / 2)[:, None]
        kernel = choose_kernel(scores, self.kernel, self.bandwidth)
        return atoms, mass, Nystroem.at(kernel, scores)(scores)

    def _check_params(self) -> None:
        check_map(check_count("n_components", self.n_components, 2), "nystroem", 0)
        check_choice("reweight", self.reweight, [True, False])
        check_count("max_iter", self.max_iter, 1)
        check_number("regularization", self.regularization)
        check_number("tol", self.tol, zero=True)
        check_number("damping", self.damping, zero=True)
        if self.damping >= 1:
            raise ValueError(f"damping must be below 1, not {self.damping}.")


def _numbered(edges: Sequence[tuple[Hashable, Hashable]], nodes: list[Hashable]) -> list[Edge]:
    """The edges as pairs of column numbers. One that is given twice counts once."""
    number = {node: at for at, node in enumerate(nodes)}
    if len(number) < len(nodes):
        raise ValueError("X repeats a column name. Give each node its own.")
    pairs = set()
    for edge in edges:
        if (
            isinstance(edge, str)
            or not hasattr(edge, "__len__")
            or not len(edge) == len(set(edge)) == 2
        ):
            raise ValueError(f"An edge must be a pair of two different nodes, not {edge!r}.")
        for node in edge:
            if node not in number:
                raise unknown_name("node", node, nodes)
        a, b = sorted(number[node] for node in edge)
        pairs.add((a, b))
    if not pairs:
        raise ValueError("The graph has no edges. Give pairs of columns, such as [(0, 1)].")
    return sorted(pairs)


def density_ratio(
    counts: np.ndarray, first: np.ndarray, second: np.ndarray, regularization: float
) -> np.ndarray:
    """p(a, b) / p(a) p(b) between two nodes' atoms, from their joint counts and their features.

    It is 1 + n z(a)ᵀ (C_aa + λI)⁻¹ C_ab (C_bb + λI)⁻¹ z(b), in centred features. Times p(a) it is
    the conditional embedding of a given b, and for an observed a it is the likelihood of b.
    """
    total = counts.sum()
    masses, smoothers = (counts.sum(axis=1) / total, counts.sum(axis=0) / total), []
    for features, mass in zip((first, second), masses, strict=True):
        centred = features - mass @ features
        covariance = (centred.T * mass) @ centred
        covariance[np.diag_indices_from(covariance)] += regularization / total
        smoothers.append(centred @ np.linalg.solve(covariance, centred.T))
    # Products of messages of either sign mean nothing, and keep loops from settling.
    ratio = np.maximum(1 + smoothers[0] @ (counts / total) @ smoothers[1], _FLOOR)
    for _ in range(_BALANCING):
        ratio /= (ratio @ masses[1])[:, None]
        ratio /= masses[0] @ ratio
    return ratio


def schedule(edges: Sequence[Edge], nodes: int) -> tuple[list[Edge], bool]:
    """Each edge both ways, in an order that is exact on trees, and whether there is no loop."""
    ends = np.array(edges, np.int32).T
    graph = coo_array((np.ones(len(edges)), tuple(ends)), shape=(nodes, nodes)).tocsr()
    count, component = connected_components(graph, directed=False)
    roots = np.unique(component, return_index=True)[1]
    order = np.concatenate([breadth_first_order(graph, root, False, False) for root in roots])
    depth = np.argsort(order)
    outward = [(a, b) if depth[a] < depth[b] else (b, a) for a, b in edges]
    outward.sort(key=lambda edge: depth[edge[0]])
    return [(b, a) for a, b in reversed(outward)] + outward, len(edges) == nodes - count


def appearances(edges: Sequence[Edge], nodes: int) -> np.ndarray:
    """The share of the spanning trees that hold each edge, which is its effective resistance.

    >>> appearances([(0, 1), (1, 2), (0, 2), (2, 3)], 4).round(3)
    array([0.667, 0.667, 0.667, 1.   ])
    """
    a, b = np.transpose(edges)
    graph = np.zeros((nodes, nodes))
    graph[a, b] = graph[b, a] = 1
    inverse = np.linalg.pinv(laplacian(graph), 1e-11, hermitian=True)
    return inverse[a, a] + inverse[b, b] - 2 * inverse[a, b]


def normalised(logs: np.ndarray) -> np.ndarray:
    """Probabilities in each row, from logarithms that are known up to a constant."""
    weights = np.exp(logs - logs.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def propagate(
    logs: list[np.ndarray],
    hidden: np.ndarray,
    ratios: dict[Edge, np.ndarray],
    powers: dict[Edge, float],
    damping: float,
    tol: float,
    max_iter: int,
) -> list[float]:
    """Add the hidden nodes' messages to the log beliefs, and return each sweep's largest change.

    `ratios` holds p(a, b) / p(a) p(b) between the atoms of sender and receiver, in the order of
    sending, and each message enters its receiver's belief to its edge's power. A change is the
    total variation distance between a belief before and after a sweep.
    """
    place = np.cumsum(hidden, axis=0) - 1
    rows = {(a, b): place[hidden[:, a] & hidden[:, b], a] for a, b in ratios}
    sent = {(a, b): np.zeros((len(rows[a, b]), ratios[a, b].shape[1])) for a, b in ratios}
    beliefs, changes = [normalised(log) for log in logs], list[float]()
    while len(changes) < max_iter and (not changes or changes[-1] > tol):
        for (a, b), ratio in ratios.items():
            others = normalised(logs[a][rows[a, b]] - sent[b, a])
            message = others @ ratio
            if damping and changes:
                message = (1 - damping) * message + damping * np.exp(sent[a, b])
            message = np.log(message)
            logs[b][rows[b, a]] += powers[a, b] * (message - sent[a, b])
            sent[a, b] = message
        before, beliefs = beliefs, [normalised(log) for log in logs]
        moves = (np.abs(new - old).sum(axis=1) for new, old in zip(beliefs, before, strict=True))
        # Damping shortens each step, which must not pass for convergence.
        changes.append(float(max(move.max(initial=0) for move in moves) / 2 / (1 - damping)))
    return changes


def extended(
    values: np.ndarray, known: np.ndarray, edges: Sequence[Edge]
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """The table and its mask with such rows filled along a line, and the nodes that were filled."""
    lines = []
    for a, b in [*edges, *(edge[::-1] for edge in edges)]:
        both = known[:, a] & known[:, b]
        x, y = values[both, a], values[both, b]
        if len(x) and np.ptp(x) and np.ptp(y):
            rows = _missed(values[:, a], known[:, a], x) & ~known[:, b]
            if rows.any():
                line = _along_line(x, y, values[rows, a])
                lines.append((abs(np.corrcoef(x, y)[0, 1]), b, rows, line))
    values, known = values.copy(), known.copy()
    # The closest neighbour writes last.
    for _, b, rows, line in sorted(lines, key=lambda one: one[0]):
        values[rows, b], known[rows, b] = line, True
    return values, known, sorted({one[1] for one in lines})


def _missed(column: np.ndarray, known: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """The rows in any tail of a column that the `shared` values fall short of."""
    least, most = np.quantile(shared, [_TAIL, 1 - _TAIL])
    rows = np.zeros(len(column), bool)
    for tail in known & (column < least), known & (column > most):
        if tail.sum() / known.sum() > _MISSED + 7 / len(shared):
            rows |= tail
    return rows


def _along_line(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The least-squares line at new x, plus its residuals at random so that the spread is kept."""
    line = np.polynomial.Polynomial.fit(x, y, 1)
    filled = line(new) + np.random.default_rng(0).choice(y - line(x), len(new))
    return filled.clip(0) if y.min() >= 0 else filled
