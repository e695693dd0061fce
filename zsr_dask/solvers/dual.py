"""Both losses on a Gram matrix: LIBSVM for the ε-insensitive one, Cholesky for the squared."""

import warnings

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVR

from zsr_dask.solvers.least_squares import Settings, Solution


def solve_svr(
    kernel: np.ndarray, y: np.ndarray, weight: np.ndarray, settings: Settings
) -> Solution:
    """The solution's coefficients are the constant and then each row's α."""
    C, epsilon = settings.C, settings.epsilon
    svr = SVR(
        kernel="precomputed",
        C=C,
        epsilon=epsilon,
        tol=settings.tol,
        max_iter=settings.max_iter or max(10**7, 100 * len(y)),
    )
    with warnings.catch_warnings():
        # On a worker nobody would see it. The client warns instead, from `converged`.
        warnings.simplefilter("ignore", ConvergenceWarning)
        svr.fit(kernel, y, sample_weight=weight)
    alpha = np.zeros(len(y))
    alpha[svr.support_] = svr.dual_coef_[0]
    fitted = kernel @ alpha
    residual = y - fitted - svr.intercept_[0]
    loss = C * weight @ np.maximum(np.abs(residual) - epsilon, 0)
    gap = loss - alpha @ residual + epsilon * np.abs(alpha).sum()
    return Solution(
        coef=np.append(svr.intercept_, alpha),
        objective=float(0.5 * alpha @ fitted + loss),
        gap=max(float(gap), 0.0),
        steps=int(svr.n_iter_),
        converged=svr.fit_status_ == 0,
    )


def solve_kernel_ridge(
    kernel: np.ndarray, y: np.ndarray, weight: np.ndarray, settings: Settings
) -> Solution:
    """As `solve_svr`. It holds a second matrix of the kernel's size."""
    matrix = kernel.copy()
    matrix[np.diag_indices(len(y))] += 1 / (2 * settings.C * weight)
    try:
        factor = cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)
    except np.linalg.LinAlgError:
        raise ValueError(
            "Rounding has made the Gram matrix indefinite at this C. Use standardize=True, "
            'a smaller C, or solver="structured".'
        ) from None
    of_y, of_one = cho_solve(factor, np.column_stack([y, np.ones(len(y))]), check_finite=False).T
    constant = of_y.sum() / of_one.sum()
    alpha = of_y - constant * of_one
    fitted = kernel @ alpha
    residual = y - fitted - constant
    box = settings.C * weight
    return Solution(
        coef=np.append(constant, alpha),
        objective=float(0.5 * alpha @ fitted + box @ residual**2),
        gap=float(box @ (residual - alpha / (2 * box)) ** 2),
        steps=1,
        converged=True,
    )
