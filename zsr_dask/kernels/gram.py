"""The DSIL kernel in three forms, and its Gram matrix as a lazy, blockwise dask array."""

from collections.abc import Callable
from functools import partial
from itertools import chain, combinations_with_replacement, pairwise
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.task_spec import Alias, Task, TaskRef
from numpy.typing import ArrayLike

from zsr_dask._checks import check_choice
from zsr_dask.kernels.features import with_constant

Formula = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]

# Entries of a strip of the Gram matrix that stays in cache while it is being combined.
_STRIP = 2**16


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


# 32 MiB a block: large enough to hide the scheduler's overhead, small enough for a 1 GB worker.
_AUTO_ROWS = 2048


def gram(
    X: ArrayLike,
    S: ArrayLike,
    X2: ArrayLike | None = None,
    S2: ArrayLike | None = None,
    formula: str = "quadratic",
    chunks: Any = "auto",
) -> da.Array:
    """The kernel (1 + x·x′)(1 + s·s′) between all pairs of rows, lazily and in float64.

    Parameters
    ----------
    X, S : NumPy or dask arrays
        Features and side information, with a row of `S` for each row of `X`.
    X2, S2 : NumPy or dask arrays, optional
        The rows to compare with. Without them the matrix is symmetric, and each block below
        the diagonal is the transpose of one above.
    formula : {"quadratic", "phi", "product"}
        The paper's K_Q, its K_φ, or the product as written above. K_Q subtracts large squares,
        so standardise the inputs or use "product".
    chunks : "auto", or the chunks of the result in any form that dask takes

    Returns
    -------
    A dask array with a row for each row of `X`, and a column for each of `X2`.

    Examples
    --------
    >>> gram([[0.0], [2.0]], [[1.0], [2.0]]).compute()
    array([[ 2.,  3.],
           [ 3., 25.]])
    """
    check_choice("formula", formula, FORMULAS)
    if (X2 is None) != (S2 is None):
        raise ValueError("Give both X2 and S2, or neither.")
    left = _rows(X, S, "X", "S")
    right = left if X2 is None else _rows(X2, S2, "X2", "S2")
    for name, ours, theirs in zip("XS", left, right, strict=True):
        if ours.shape[1] != theirs.shape[1]:
            raise ValueError(
                f"{name} has {ours.shape[1]} columns but {name}2 has {theirs.shape[1]}."
            )

    grid = da.core.normalize_chunks(
        _AUTO_ROWS if chunks == "auto" else chunks, (len(left[0]), len(right[0])), dtype="f8"
    )
    if X2 is None and grid[0] == grid[1]:
        return _symmetric(formula, left, grid)
    rows, columns = (
        [_chunked(part, grid[axis]) for part in parts] for axis, parts in enumerate([left, right])
    )
    indices = chain(*zip([*rows, *columns], ["ix", "is", "jx", "js"], strict=True))
    return da.blockwise(
        partial(_block, formula),
        "ij",
        *indices,
        concatenate=True,
        token="gram",
        meta=np.empty((0, 0)),
    )


def _symmetric(formula: str, parts: list[Any], grid: tuple[tuple[int, ...], ...]) -> da.Array:
    # With so few inputs, Dask queues the blocks and lets each one's users finish first. Otherwise
    # every block would wait in memory for its transpose's turn.
    wholes: list[Any] = [_chunked(part, (len(part),)) for part in parts]
    inputs = [TaskRef((whole.name, 0, 0)) for whole in wholes]
    token = tokenize(formula, grid, *wholes)
    name, spans = f"gram-{token}", [slice(*ends) for ends in pairwise(np.cumsum([0, *grid[0]]))]
    tasks: dict[Any, Any] = {**wholes[0].__dask_graph__(), **wholes[1].__dask_graph__()}
    for i, j in combinations_with_replacement(range(len(spans)), 2):
        key = (f"upper_gram-{token}", i, j)
        tasks[key] = Task(key, partial(_upper_block, formula, spans[i], spans[j]), *inputs)
        tasks[name, j, i] = Task((name, j, i), np.transpose, TaskRef(key))
        tasks[name, i, j] = Alias((name, i, j), key)
    return da.Array(tasks, name, grid, meta=np.empty((0, 0)))


def assemble(matrix: da.Array) -> np.ndarray:
    """Compute a matrix in this thread. Unlike `compute`, never hold both it and all its blocks."""
    whole = np.empty(matrix.shape)
    da.store(matrix, whole, lock=False, scheduler="sync")
    return whole


def _rows(x: Any, s: Any, x_name: str, s_name: str) -> list[Any]:
    parts = [part if isinstance(part, da.Array) else np.asarray(part, float) for part in (x, s)]
    for name, part in zip((x_name, s_name), parts, strict=True):
        if part.ndim != 2:
            raise ValueError(f"{name} must have rows and columns, but its shape is {part.shape}.")
        if np.isnan(part.shape).any():
            raise ValueError(f"The shape of {name} is unknown: call its compute_chunk_sizes().")
        if isinstance(part, np.ndarray) and not np.isfinite(part).all():
            raise ValueError(f"{name} holds NaN or infinity. Leave those rows out.")
    if len(parts[0]) != len(parts[1]):
        raise ValueError(
            f"{x_name} has {len(parts[0])} rows but {s_name} has {len(parts[1])}. Repeat each "
            "target's side information for each of its rows."
        )
    return parts


def _chunked(part: Any, rows: tuple[int, ...]) -> da.Array:
    chunks = (rows, (part.shape[1],))
    return part.rechunk(chunks) if isinstance(part, da.Array) else da.from_array(part, chunks)


def _block(formula: str, *parts: np.ndarray) -> np.ndarray:
    return FORMULAS[formula](*(np.asarray(part, float) for part in parts))


def _upper_block(formula: str, rows: Any, columns: Any, x: np.ndarray, s: np.ndarray) -> np.ndarray:
    return _block(formula, x[rows], s[rows], x[columns], s[columns])
