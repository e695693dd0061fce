"""Passing messages on a pairwise graph, for many rows of evidence at once.

A message is a function of its receiver, held as its logarithm at that node's atoms. Only rows in
which a node is hidden have messages to it.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order, connected_components, laplacian

Edge = tuple[int, int]

# The least density ratio. It is above 0, so that evidence never seen together still has beliefs.
_FLOOR = 1e-12
# Rounds of scaling that restore an edge's marginals.
_BALANCING = 20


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
