"""The kernel (a·b + c)² and its finite feature map, (√(2c) a, the products of pairs of a)."""

import numpy as np


def quadratic_kernel(a: np.ndarray, b: np.ndarray, coef0: float) -> np.ndarray:
    """The kernel between the rows of `a` and those of `b`."""
    kernel = a @ b.T
    kernel += coef0
    return np.square(kernel, out=kernel)


def pair_count(columns: int) -> int:
    return columns * (columns + 1) // 2


def pair_products(values: np.ndarray) -> np.ndarray:
    """For (column, row) values, the aᵢ² and √2 aᵢaⱼ, whose inner products are (a·b)².

    >>> pair_products(np.array([[1.0], [2.0]])).ravel() ** 2
    array([ 1.,  8., 16.])
    """
    products, start = np.empty((pair_count(len(values)), values.shape[1])), 0
    for i, column in enumerate(values):
        own = products[start : (start := start + len(values) - i)]
        np.multiply(values[i:], np.sqrt(2) * column, out=own)
        np.square(column, out=own[0])
    return products


def quadratic_form(coef: np.ndarray, columns: int) -> np.ndarray:
    """The upper triangular A for which aᵀAa = coef · pair_products(a)."""
    form, (i, j) = np.zeros((columns, columns)), np.triu_indices(columns)
    form[i, j] = np.where(i == j, coef, np.sqrt(2) * coef)
    return form
