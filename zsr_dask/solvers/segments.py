"""Linear algebra on consecutive segments of rows.

Arrays here are laid out (variable, row), and segment k is rows `bounds[k]:bounds[k + 1]`.
Long segments go to BLAS one by one; short ones would drown in Python, so they go together.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np


def bounds_of_runs(labels: np.ndarray) -> np.ndarray:
    """The bounds of the runs of equal labels.

    >>> bounds_of_runs(np.array([4, 4, 7]))
    array([0, 2, 3])
    """
    if len(labels) == 0:
        return np.zeros(1, int)
    return np.concatenate([[0], np.flatnonzero(labels[1:] != labels[:-1]) + 1, [len(labels)]])


def _are_short(bounds: np.ndarray) -> bool:
    return len(bounds) > 9 and bounds[-1] < 8 * (len(bounds) - 1)


def _slices(bounds: np.ndarray) -> Iterator[slice]:
    return (slice(start, stop) for start, stop in pairwise(bounds.tolist()))


def _reduce(terms: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    sums = np.zeros((len(bounds) - 1, len(terms)))
    filled = bounds[:-1] < bounds[1:]
    sums[filled] = np.add.reduceat(terms, bounds[:-1][filled], axis=1).T
    return sums


def apply_lines(lines: np.ndarray, values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """For each row, its product with its own segment's line of coefficients."""
    if _are_short(bounds):
        return np.einsum("ij,ji->i", np.repeat(lines, np.diff(bounds), axis=0), values)
    products = np.empty(values.shape[1])
    for line, rows in zip(lines, _slices(bounds), strict=True):
        np.matmul(line, values[:, rows], out=products[rows])
    return products


def weighted_sums(values: np.ndarray, weight: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """For each segment, Σ weight · row."""
    if _are_short(bounds):
        return _reduce(values * weight, bounds)
    return np.array([values[:, rows] @ weight[rows] for rows in _slices(bounds)])


def outer_sums(values: np.ndarray, weight: np.ndarray | None, bounds: np.ndarray) -> np.ndarray:
    """For each segment, Σ weight · row rowᵀ."""
    if weight is not None:
        values = values * np.sqrt(weight)
    if _are_short(bounds):
        return np.stack([_reduce(values * variable, bounds) for variable in values], axis=1)
    return np.array([(part := values[:, rows]) @ part.T for rows in _slices(bounds)])
