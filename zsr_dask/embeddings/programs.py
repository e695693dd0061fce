"""The quadratic and semidefinite programs, solved by Clarabel."""

from typing import Any

import clarabel
import numpy as np
from scipy import sparse


def simplex_program(quadratic: np.ndarray, linear: np.ndarray) -> np.ndarray:
    """The x ≥ 0 of sum 1 that minimises ½ xᵀ quadratic x − linear·x."""
    count = len(linear)
    rows, bounds = np.vstack([np.ones(count), -np.eye(count)]), np.append(1, np.zeros(count))
    cones = [clarabel.ZeroConeT(1), clarabel.NonnegativeConeT(count)]
    x = _solve(np.triu(quadratic), -linear, rows, bounds, cones).clip(0)
    return x / x.sum()


def semidefinite_program(gain: np.ndarray, vectors: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The A ⪰ 0 that maximises tr(gain A), with vᵀAv at most its bound for each row v."""
    # Clarabel stores a triangle, with √2 times each entry off the diagonal.
    i, j = np.tril_indices(len(gain))
    factor, size = np.where(i == j, 1, np.sqrt(2)), len(i)
    rows = sparse.vstack(
        [sparse.csr_array(vectors[:, i] * vectors[:, j] * factor), -sparse.eye(size)]
    )
    cones = [clarabel.NonnegativeConeT(len(bounds)), clarabel.PSDTriangleConeT(len(gain))]
    x = _solve((size, size), -gain[i, j] * factor, rows, np.append(bounds, np.zeros(size)), cones)
    matrix = np.empty_like(gain)
    matrix[i, j] = matrix[j, i] = x / factor
    return matrix


def _solve(
    quadratic: Any, linear: np.ndarray, rows: Any, bounds: np.ndarray, cones: list[Any]
) -> np.ndarray:
    settings = clarabel.DefaultSettings()
    settings.verbose, settings.max_threads = False, 1
    matrices = sparse.csc_matrix(quadratic), linear, sparse.csc_matrix(rows), bounds
    solution = clarabel.DefaultSolver(*matrices, cones, settings).solve()
    if solution.status not in (clarabel.SolverStatus.Solved, clarabel.SolverStatus.AlmostSolved):
        raise ValueError(
            f"The solver stopped without an answer ({solution.status}). Scale the columns alike, "
            "and drop far outliers."
        )
    return np.array(solution.x)
