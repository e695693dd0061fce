"""Three forms of the DSIL kernel, on NumPy arrays with one row per instance."""

from collections.abc import Callable

import numpy as np

Formula = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]

# Entries of a strip of the Gram matrix that stays in cache while it is being combined.
_STRIP = 2**16


def with_constant(values: np.ndarray) -> np.ndarray:
    """Put a 1 before the entries of the last axis."""
    return np.concatenate([np.ones((*values.shape[:-1], 1)), values], axis=-1)


def phi(x: np.ndarray, s: np.ndarray) -> np.ndarray:
    """The feature map (1, s) ⊗ (1, x), in the order x̃, s₁x̃, s₂x̃, …

    >>> phi(np.array([[3.0]]), np.array([[2.0]]))
    array([[1., 3., 2., 6.]])
    """
    outer = with_constant(s)[:, :, None] * with_constant(x)[:, None, :]
    return outer.reshape(len(x), (s.shape[1] + 1) * (x.shape[1] + 1))


def _by_phi(x: np.ndarray, s: np.ndarray, x2: np.ndarray, s2: np.ndarray) -> np.ndarray:
    return phi(x, s) @ phi(x2, s2).T


def _by_product(x: np.ndarray, s: np.ndarray, x2: np.ndarray, s2: np.ndarray) -> np.ndarray:
    kernel = with_constant(x) @ with_constant(x2).T
    kernel *= with_constant(s) @ with_constant(s2).T
    return kernel


def _by_quadratic(x: np.ndarray, s: np.ndarray, x2: np.ndarray, s2: np.ndarray) -> np.ndarray:
    kernel = np.empty((len(x), len(x2)))
    x2, s2 = np.ascontiguousarray(x2.T), np.ascontiguousarray(s2.T)
    step = max(16, _STRIP // max(1, kernel.shape[1]))
    scratch = np.empty((2, step, kernel.shape[1]))
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        strip = kernel[rows]
        u, v = scratch[:, : len(strip)]
        np.add(np.matmul(x[rows], x2, out=u), np.matmul(s[rows], s2, out=v), out=strip)
        strip += 1
        strip *= strip
        strip -= np.square(u, out=u)
        strip -= np.square(v, out=v)
        strip += 1
        strip *= 0.5
    return kernel


FORMULAS: dict[str, Formula] = {
    "quadratic": _by_quadratic,
    "phi": _by_phi,
    "product": _by_product,
}
