"""Running a function on a lazy Dataset's values, a few whole targets at a time."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

import dask
import dask.array as da
import numpy as np
import xarray as xr
from dask.core import flatten, get_dependencies, istask
from distributed import futures_of

from zsr_dask.cluster.runner import Handle, LocalRunner, Runner

BATCH_BYTES = 32 * 2**20

# Takes the position of a batch's first target, and its (target, time) values by name.
Consumer = Callable[[int, dict[str, np.ndarray]], Any]


@dataclass
class _Batch:
    """A consumer with its input. Dask does not look inside, so a graph here is a single task."""

    consume: Consumer
    start: int
    keys: dict[str, Any]
    graph: dict[Any, Any] = field(default_factory=dict)

    def __call__(self, *blocks: np.ndarray) -> Any:
        return self.consume(self.start, dict(zip(self.keys, blocks, strict=True)))


def _write_batch(batch: _Batch) -> Any:
    return batch(*dask.get(batch.graph, list(batch.keys.values())))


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
    merged = dask.highlevelgraph.HighLevelGraph.merge(*(array.dask for array in arrays.values()))
    graph = dict(merged)
    keys = {name: list(flatten(array.__dask_keys__())) for name, array in arrays.items()}
    batches = [
        _Batch(consume, start, {name: keys[name][number] for name in keys})
        for number, start in enumerate(starts)
    ]
    if not futures_of(list(arrays.values())) and _separate(graph, batches):
        return runner, [runner.submit(_write_batch, batch) for batch in batches]
    name = f"write_batch-{uuid4().hex}"
    for batch in batches:
        batch.graph = {}
        graph[name, batch.start] = (batch, *batch.keys.values())
    wanted = [(name, start) for start in starts]
    if isinstance(runner, LocalRunner):
        return runner, [runner.submit(lambda done: done, r) for r in dask.get(graph, wanted)]
    return runner, runner.submit_graph(graph, wanted)


def _batched(variable: xr.Variable, size: int) -> da.Array:
    if variable.chunks is None:
        variable = variable.chunk(dict(zip(variable.dims, (size, -1), strict=True)))
    return variable.data.rechunk((size, -1), method="tasks")


def _separate(graph: dict[Any, Any], batches: list[_Batch]) -> bool:
    """Give each batch the tasks that it needs, unless a task would then be run many times."""
    uses: Counter[Any] = Counter()
    for batch in batches:
        pending = list(batch.keys.values())
        while pending:
            if (key := pending.pop()) not in batch.graph:
                batch.graph[key] = graph[key]
                pending.extend(get_dependencies(graph, key))
                uses[key] += istask(graph[key])
                if uses[key] > 2:  # Two neighbours may share the chunk on their border.
                    return False
    return True
