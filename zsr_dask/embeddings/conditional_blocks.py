"""The two passes that train a conditional embedding, over NumPy or dask arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import delayed
from distributed import Client

from zsr_dask.cluster.executor import current_client, one_blas_thread
from zsr_dask.embeddings.conditional_basis import Pilot
from zsr_dask.embeddings.conditional_sums import Basis, Sums
from zsr_dask.embeddings.samples import as_sample, check_paired

# By default the rows are cut into about this many runs, which are dealt to the folds in turn.
_RUNS = 50
# The sums that one task adds up.
_FAN_IN = 4


@dataclass(frozen=True)
class Folding:
    """Deals runs of `block_size` rows, or groups with these labels, to the folds in turn."""

    n_splits: int
    block_size: int = 1
    labels: np.ndarray | None = None

    def __call__(self, start: int, rows: int, groups: np.ndarray | None) -> np.ndarray:
        if self.labels is None or groups is None:
            return np.arange(start, start + rows) // self.block_size % self.n_splits
        return np.searchsorted(self.labels, groups) % self.n_splits


class Blocks:
    """Paired rows. If any of the arrays is a dask array, each chunk is read in a task."""

    def __init__(self, X: Any, y: Any, groups: Any, client: Client | None) -> None:
        self._X, self._y, self._groups = X, y, groups
        check_paired(X=X, y=y, **({} if groups is None else {"groups": groups}))
        self._scheduler = current_client(client) or "threads"
        lazy = [array for array in (X, y, groups) if isinstance(array, da.Array)]
        if client is not None and not lazy:
            raise ValueError("NumPy arrays train in this process. A cluster takes dask arrays.")
        self._chunks = lazy[0].chunks[0] if lazy else None

    def folding(self, n_splits: int, block_size: int | None) -> Folding:
        rows, labels = len(self._X), None
        if self._groups is None:
            block_size = block_size or max(1, rows // max(_RUNS, n_splits))
            parts, what = -(-rows // block_size), f"{rows} sample(s) in blocks of {block_size}"
        elif block_size is not None:
            raise ValueError("Folds are made of blocks of rows or of groups. Give only one.")
        else:
            labels = np.unique(self._groups)
            if isinstance(labels, da.Array):
                labels = labels.compute(scheduler=self._scheduler)
            parts, what = len(labels), "the groups"
        if parts < 2:
            raise ValueError(
                f"Cross-validation needs two folds, and {what} make one. Give more rows or "
                "groups, a smaller block_size, or both regularization and bandwidth."
            )
        return Folding(min(n_splits, parts), block_size or 1, labels)

    def survey(self, folding: Folding, finish: Callable[[Pilot], Any]) -> Any:
        """`finish` of the pilot sample, which stays with the workers."""
        return self._total(_pilot, folding, len(self._X), finish)

    def sums(self, folding: Folding, basis: Basis) -> Sums:
        return self._total(_sums, folding, basis)

    def _total(
        self, scan: Callable[..., Any], folding: Folding, shared: Any, finish: Any = None
    ) -> Any:
        arrays = (self._X, self._y, self._groups)
        if self._chunks is None:
            total = scan(shared, folding, 0, *arrays)
            return finish(total) if finish else total
        starts = np.cumsum([0, *self._chunks[:-1]]).tolist()
        # One copy in the graph serves every task.
        once = [delayed(value, traverse=False) for value in (shared, folding)]
        task = partial(delayed(_on_one_thread), scan, *once)
        parts = [task(*block) for block in zip(starts, *map(self._cut, arrays), strict=True)]
        while len(parts) > 1:
            steps = range(0, len(parts), _FAN_IN)
            parts = [delayed(reduce)(add, parts[at : at + _FAN_IN]) for at in steps]
        total = delayed(_on_one_thread)(finish, parts[0]) if finish else parts[0]
        return total.compute(scheduler=self._scheduler)

    def _cut(self, array: Any) -> Any:
        assert self._chunks is not None
        if array is None:
            return [None] * len(self._chunks)
        return da.asarray(array).rechunk((self._chunks, *array.shape[1:])).to_delayed().ravel()


def _on_one_thread(function: Callable[..., Any], *args: Any) -> Any:
    with one_blas_thread():
        return function(*args)


def _read(folding: Folding, start: int, X: Any, y: Any, groups: Any) -> tuple[np.ndarray, ...]:
    if len(y):
        X = as_sample(X, f"The chunk of X from row {start:,}")
        y = as_sample(y, f"The chunk of y from row {start:,}")[:, 0]
    return X, y, folding(start, len(y), groups)


def _pilot(total: int, folding: Folding, start: int, *block: Any) -> Pilot:
    rows, y, folds = _read(folding, start, *block)
    return Pilot.of(rows, y, folds, start, total)


def _sums(basis: Basis, folding: Folding, start: int, *block: Any) -> Sums:
    rows, y, folds = _read(folding, start, *block)
    return Sums.of(basis, rows, y, folds, folding.n_splits)
