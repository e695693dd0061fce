"""A design in which each group of feature columns has side information of its own."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from zsr_dask.solvers.design import Design


class GroupedDesign(Design):
    """The rows of Φ are (u₁ ⊗ x̃₁, u₂ ⊗ x̃₂, …), where x̃ is cut into consecutive groups.

    `sides` holds each group's u as (target, column), and `widths` its number of columns of x̃.
    The first entry of Φ must be the constant. Coefficients are one row, in the order of Φ.
    """

    def __init__(self, sides: Sequence[np.ndarray], widths: Sequence[int]) -> None:
        self._sides, self._widths = sides, widths
        self._columns = _consecutive(widths)
        self._terms = _consecutive([u.shape[1] * d for u, d in zip(sides, widths, strict=True)])

    def split(self, coef: np.ndarray) -> list[np.ndarray]:
        """Each group's coefficients, with a row per column of its u."""
        groups = zip(self._terms, self._sides, self._widths, strict=True)
        return [coef[0, terms].reshape(u.shape[1], width) for terms, u, width in groups]

    def lines(self, coef: np.ndarray) -> np.ndarray:
        return np.hstack([u @ own for u, own in zip(self._sides, self.split(coef), strict=True)])

    def gradient(self, sums: np.ndarray) -> np.ndarray:
        groups = zip(self._sides, self._columns, strict=True)
        return np.concatenate([(u.T @ sums[:, columns]).ravel() for u, columns in groups])[None]

    def hessian(self, outer: np.ndarray) -> np.ndarray:
        hessian = np.zeros((self._terms[-1].stop,) * 2)
        groups = list(zip(self._sides, self._columns, self._terms, strict=True))
        for number, (u, columns, terms) in enumerate(groups):
            for v, other_columns, other_terms in groups[number:]:
                m, d, e = (part := outer[:, columns, other_columns]).shape
                flat, block = part.reshape(m, d * e), hessian[terms, other_terms]
                for row in range(u.shape[1]):
                    first = row if other_terms is terms else 0
                    rest = v.shape[1] - first
                    sums = ((v[:, first:] * u[:, row, None]).T @ flat).reshape(rest, d, e)
                    block[row * d : (row + 1) * d, first * e :] = sums.swapaxes(0, 1).reshape(
                        d, rest * e
                    )
        return hessian


def _consecutive(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
