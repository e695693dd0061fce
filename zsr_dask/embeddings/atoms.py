"""A few values that stand for all of a variable's, so that its distribution is a short vector."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array


def choose_atoms(values: np.ndarray, count: int) -> np.ndarray:
    """At most `count` increasing values, from the least to the greatest: all, if they are few."""
    distinct = np.unique(values)
    if len(distinct) <= count:
        return distinct
    # Quantiles follow the bulk and land on common values. Even steps cover the tails.
    even = np.linspace(distinct[0], distinct[-1], count // 4 + 2)[1:-1]
    bulk = np.quantile(values, np.linspace(0, 1, count - len(even)), method="inverted_cdf")
    return np.union1d(bulk, even)


def shares(values: np.ndarray, atoms: np.ndarray) -> csr_array:
    """A row for each value, which splits it between the atoms on either side and keeps its mean.

    >>> shares(np.array([1.0, 4.0, 9.0]), np.array([0.0, 4.0, 6.0])).toarray()
    array([[0.75, 0.25, 0.  ],
           [0.  , 1.  , 0.  ],
           [0.  , 0.  , 1.  ]])
    """
    place = np.interp(values, atoms, np.arange(len(atoms)))
    lower = place.astype(int)
    weights = np.column_stack([lower + 1 - place, place - lower]).ravel()
    columns = np.column_stack([lower, np.minimum(lower + 1, len(atoms) - 1)]).ravel()
    starts = np.arange(0, len(weights) + 1, 2)
    return csr_array((weights, columns, starts), shape=(len(values), len(atoms)))


def function_values(
    function: Callable[[np.ndarray], ArrayLike] | None, points: np.ndarray
) -> np.ndarray:
    """A user's function at each point, or the points themselves."""
    values = np.asarray(points if function is None else function(points.copy()), float)
    if values.shape[:1] != points.shape[:1] or not np.isfinite(values).all():
        raise ValueError(
            f"The function is given {len(points):,} points at once, from {points.min():g} to "
            f"{points.max():g}, and must return a finite value or row for each."
        )
    return values
