"""The DSIL Gram matrix as a lazy, blockwise dask array."""

from functools import partial
from itertools import chain, combinations_with_replacement
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, Task, TaskRef
from numpy.typing import ArrayLike

from zsr_dask._checks import check_choice
from zsr_dask.kernels.formulas import FORMULAS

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
    name, spans = f"gram-{token}", da.core.slices_from_chunks(grid[:1])
    tasks: dict[Any, Any] = {}
    for i, j in combinations_with_replacement(range(len(spans)), 2):
        key = (f"upper_gram-{token}", i, j)
        tasks[key] = Task(key, partial(_upper_block, formula, spans[i], spans[j]), *inputs)
        tasks[name, j, i] = Task((name, j, i), np.transpose, TaskRef(key))
        tasks[name, i, j] = Alias((name, i, j), key)
    graph = HighLevelGraph.from_collections(name, tasks, wholes)
    return da.Array(graph, name, grid, meta=np.empty((0, 0)))


def assemble(matrix: da.Array) -> np.ndarray:
    """Compute a matrix in this thread. Unlike `compute`, never hold both it and all its blocks."""
    whole, name = np.empty(matrix.shape), f"place-{matrix.name}"
    graph = dict(matrix.dask)
    keys = []
    regions = da.core.slices_from_chunks(matrix.chunks)
    for index, region in zip(np.ndindex(matrix.numblocks), regions, strict=True):
        keys.append(key := (name, *index))
        graph[key] = Task(key, partial(whole.__setitem__, region), TaskRef((matrix.name, *index)))
    dask.get(graph, keys)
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
