"""Extending a node's record to the conditions that only its neighbours saw.

A monitor that ran in winter says nothing of its neighbour's summer values. A kernel estimate is
arbitrary there, and those values have mass enough to take over a belief, even in winter.
"""

from collections.abc import Sequence

import numpy as np

from zsr_dask.embeddings.propagation_messages import Edge

# An edge's range leaves out this share of its rows at each end, so a stray reading cannot widen it.
_TAIL = 0.005
# It is extended if this share of a node's values lies past one end, beyond what chance would give.
_MISSED = 0.03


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
