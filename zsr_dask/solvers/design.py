"""The design matrix Φ, whose rows are s̃ ⊗ x̃, as products that never form it."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import LinAlgError, cho_factor

from zsr_dask.kernels.formulas import with_constant
from zsr_dask.solvers.blocks import Block

_JITTERS = (0, 1e-15, 1e-13, 1e-11, 1e-9, 1e-7, 1e-5, 1e-3)


@dataclass(frozen=True)
class Scaling:
    """The map from features to x̃ = (1, (x − center) / scale)."""

    center: np.ndarray
    scale: np.ndarray

    def matrix(self, block: Block) -> np.ndarray:
        """The matrix that takes a column of `block.values` to x̃."""
        size = len(self.center) + 1
        matrix = np.eye(size, size + 1)
        matrix[1:, 0] = block.origin - self.center
        matrix[1:] /= self.scale[:, None]
        return matrix

    def unscale(self, lines: np.ndarray) -> np.ndarray:
        """Coefficients on (1, x) from those on x̃."""
        slopes = lines[..., 1:] / self.scale
        return np.concatenate([lines[..., :1] - slopes @ self.center[:, None], slopes], axis=-1)


class Design:
    """The side of Φ that belongs to the targets. Coefficients W have a row per column of s̃."""

    def __init__(self, side: np.ndarray) -> None:
        # Only inner products of s matter, so W needs no more rows than the targets span.
        left, singular, right = np.linalg.svd(side, full_matrices=False)
        spanned = singular > singular.max(initial=0) * max(side.shape) * np.finfo(float).eps
        self._basis = right[spanned]
        self.side = with_constant(left[:, spanned] * singular[spanned])

    def lift(self, coef: np.ndarray) -> np.ndarray:
        """Coefficients on the given side information, from those on its span."""
        return np.vstack([coef[:1], self._basis.T @ coef[1:]])

    def project(self, coef: np.ndarray) -> np.ndarray:
        """The inverse of `lift`."""
        return np.vstack([coef[:1], self._basis @ coef[1:]])

    def lines(self, coef: np.ndarray) -> np.ndarray:
        """Each target's coefficients on x̃."""
        return self.side @ coef

    def gradient(self, sums: np.ndarray) -> np.ndarray:
        """Φᵀα, from each target's Σ α x̃."""
        return self.side.T @ sums

    def hessian(self, outer: np.ndarray) -> np.ndarray:
        """ΦᵀDΦ, from each target's Σ D x̃ x̃ᵀ. Only its upper triangle of blocks is filled."""
        (m, q), d = self.side.shape, outer.shape[1]
        hessian = np.zeros((q, d, q, d))
        flat = outer.reshape(m, d * d)
        for row in range(q):
            blocks = (self.side[:, row:] * self.side[:, row, None]).T @ flat
            hessian[row, :, row:, :] = blocks.reshape(q - row, d, d).swapaxes(0, 1)
        return hessian.reshape(q * d, q * d)


def penalised(coef: np.ndarray) -> np.ndarray:
    """The coefficients that the norm counts: all but the constant."""
    counted = coef.copy()
    counted[0, 0] = 0
    return counted


def factorise(hessian: np.ndarray, penalty: float = 1.0) -> tuple[np.ndarray, bool]:
    """The Cholesky factor of a Hessian plus that of the norm, for `cho_solve`."""
    diagonal = hessian.diagonal() + penalty * (np.arange(len(hessian)) > 0)
    # Rounding can make a nearly singular matrix indefinite; a slightly larger diagonal cures it.
    for jitter in _JITTERS if np.isfinite(diagonal).all() else ():
        matrix = hessian.copy()
        np.fill_diagonal(matrix, diagonal * (1 + jitter))
        try:
            return cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)
        except LinAlgError:
            continue
    raise ValueError(
        "The problem is too badly scaled. Use standardize=True, and a smaller C or side_scale."
    )
