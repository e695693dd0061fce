"""Running a function on a lazy Dataset's values, a few whole targets at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from zsr_dask.cluster.runner import Handle, LocalRunner, Runner
from zsr_dask.cluster.subgraphs import Subgraph, split_by_chunk

BATCH_BYTES = 32 * 2**20

# Takes the position of a batch's first target, and its (target, time) values by name.
Consumer = Callable[[int, dict[str, np.ndarray]], Any]


def _write_batch(consume: Consumer, start: int, read: Subgraph, *needs: Any) -> Any:
    return consume(start, read(*needs))


def _write_loaded(consume: Consumer, start: int, part: dict[str, xr.Variable]) -> Any:
    return consume(start, {name: variable.values for name, variable in part.items()})


def submit_batches(
    runner: Runner, variables: Mapping[str, xr.Variable], consume: Consumer
) -> tuple[Runner, Sequence[Handle]]:
    """Schedule `consume` on every batch. Returns the runner that has the tasks, and the tasks."""
    if not variables:
        return runner, []
    targets, steps = next(iter(variables.values())).shape
    row_bytes = steps * sum(max(variable.dtype.itemsize, 4) for variable in variables.values())
    size = max(1, min(BATCH_BYTES // max(row_bytes, 1), -(-targets // runner.capacity.threads)))
    starts = range(0, targets, size)
    if all(variable.chunks is None for variable in variables.values()):
        local = LocalRunner()  # The values are here already: sending them would only add a copy.
        parts = [
            {name: v[start : start + size] for name, v in variables.items()} for start in starts
        ]
        pairs = zip(starts, parts, strict=True)
        return local, [local.submit(_write_loaded, consume, start, part) for start, part in pairs]

    arrays = {name: _batched(variable, size) for name, variable in variables.items()}
    reads = zip(starts, split_by_chunk(runner, arrays, len(starts)), strict=True)
    return runner, [
        runner.submit(_write_batch, consume, start, read, *needs) for start, (read, needs) in reads
    ]


def _batched(variable: xr.Variable, size: int) -> da.Array:
    if variable.chunks is None:
        variable = variable.chunk(dict(zip(variable.dims, (size, -1), strict=True)))
    return variable.data.rechunk((size, -1), method="tasks")
