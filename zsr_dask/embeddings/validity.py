"""From an embedding's raw weights, which may be negative, to valid distributions.

A distribution here is its CDF at some increasing values, the atoms, with a row for each case.
"""

import numpy as np


def valid_cdf(raw: np.ndarray) -> np.ndarray:
    """Clip each row to [0, 1], sort it, and end it at 1. A valid CDF is left as it is.

    Sorting is the rearrangement of Chernozhukov, Fernández-Val and Galichon (2009). Neither step
    can move the values, taken together, further from those of the true CDF.

    >>> valid_cdf(np.array([[-0.1, 0.5, 0.4, 0.9]]))
    array([[0. , 0.4, 0.5, 1. ]])
    """
    cdf = np.clip(raw, 0, 1)
    cdf[:, -1] = 1
    cdf.sort(axis=1)
    return cdf


def valid_weights(raw: np.ndarray) -> np.ndarray:
    """Drop the negative weights, and scale the rest to sum to 1. With none left, all are equal."""
    weights = np.maximum(raw, 0)
    total = weights.sum()
    return weights / total if total > 0 else np.full(len(raw), 1 / len(raw))


def exceedances(cdf: np.ndarray, atoms: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """P(y > threshold), with a column for each threshold."""
    below = np.searchsorted(atoms, thresholds, side="right")
    return np.where(below > 0, 1 - cdf[:, below - 1], 1.0)


def quantiles(cdf: np.ndarray, atoms: np.ndarray, q: np.ndarray) -> np.ndarray:
    """The first atom at which the CDF reaches q, for a row of q or one for each row of the CDF."""
    # The quantile at 0 is the first atom that has any probability.
    q = np.broadcast_to(np.maximum(q, np.finfo(float).tiny), (len(cdf), q.shape[-1]))
    return atoms[np.array([row.searchsorted(wanted) for row, wanted in zip(cdf, q, strict=True)])]
