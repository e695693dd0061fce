"""Passes over batches of rows on the workers.

A batch is some whole targets. One task reads it, and it stays in a worker's memory while there is
room. Many fits advance together, so that one pass over the batches serves them all.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast
from uuid import uuid4

import cloudpickle
import dask
import dask.array as da
import numpy as np
import xarray as xr
from dask.optimization import cull
from dask.task_spec import DataNode
from dask.utils import format_bytes, parse_bytes
from distributed import Future

from zsr_dask._checks import attempt
from zsr_dask.cluster.executor import ClusterExecutor, Executor, Handle, LocalExecutor
from zsr_dask.solvers.blocks import Arrays, Cells, Pass, Program, RowBlock, join

_SHARED = -1


@dataclass(frozen=True)
class Subgraph:
    """A batch's share of a Dask graph. Called with its `inputs`, it gives a chunk of each array.

    A lazy Dataset has a task for every chunk of every variable. Hiding a batch's share of those in
    one task keeps the scheduler's load small, and lets a worker read the batch again at any time.
    """

    tasks: dict[Any, Any] | bytes
    outputs: dict[str, Any]
    inputs: list[Any]

    def __call__(self, *values: Any) -> dict[str, np.ndarray]:
        tasks = cloudpickle.loads(self.tasks) if isinstance(self.tasks, bytes) else self.tasks
        known = {key: DataNode(key, value) for key, value in zip(self.inputs, values, strict=True)}
        chunks = dask.get(tasks | known, list(self.outputs.values())) if self.outputs else []
        return dict(zip(self.outputs, chunks, strict=True))


def split_by_chunk(
    executor: Executor, arrays: Mapping[str, da.Array], count: int
) -> list[tuple[Subgraph, list[Handle]]]:
    """A subgraph and its arguments for each of `count` chunks. A lone chunk goes to all of them.

    Work that several subgraphs need is done once, by the executor, and passed to them.
    """
    graph = {key: task for array in arrays.values() for key, task in array.__dask_graph__().items()}
    keys = {
        name: [row[0] for row in cast(Any, array).__dask_keys__()] for name, array in arrays.items()
    }
    graph, needs = cull(graph, list(keys.values()))
    outputs = [{name: own[i % len(own)] for name, own in keys.items()} for i in range(count)]
    shared = _shared_keys(graph, needs, [list(wanted.values()) for wanted in outputs])

    subgraphs = []
    for wanted in outputs:
        tasks, inputs, pending = {}, set(), list(wanted.values())
        while pending:
            if (key := pending.pop()) in shared:
                inputs.add(key)
            elif key not in tasks:
                tasks[key] = graph[key]
                pending.extend(needs[key])
        # Packed once, the tasks cost the client and the scheduler nothing at each later pass.
        packed = cloudpickle.dumps(tasks) if isinstance(executor, ClusterExecutor) else tasks
        subgraphs.append(Subgraph(packed, wanted, list(inputs)))

    needed = list({key for subgraph in subgraphs for key in subgraph.inputs})
    results = executor.submit_graph(cull(graph, needed)[0], needed) if needed else []
    handles = dict(zip(needed, results, strict=True))
    return [(subgraph, [handles[key] for key in subgraph.inputs]) for subgraph in subgraphs]


def _shared_keys(
    graph: dict[Any, Any], needs: dict[Any, Any], outputs: Sequence[list[Any]]
) -> set[Any]:
    owners: dict[Any, int] = {}
    for number, wanted in enumerate(outputs):
        pending = list(wanted)
        while pending:
            key = pending.pop()
            if owners.get(key) in (number, _SHARED):
                continue
            persisted = isinstance(graph[key], Future)
            owners[key] = _SHARED if key in owners or persisted else number
            pending.extend([] if persisted else needs[key])
    return {key for key, owner in owners.items() if owner == _SHARED and not _is_small(graph[key])}


def _is_small(node: Any) -> bool:
    """Whether this is a description, such as a store's address, that is cheap to copy."""
    value = node.value if isinstance(node, DataNode) else node
    return not dask.istask(node) and not isinstance(value, np.ndarray | Future)


logger = logging.getLogger(__name__)

# Of a worker's memory. With the interpreter and a task's copies this stays under the 60% at which
# Dask starts to spill to disk.
_CACHE_SHARE = 0.3


@dataclass(frozen=True)
class Batch:
    """How to get the blocks of some consecutive targets: `load(*needs)`."""

    load: Callable[..., list[RowBlock]]
    targets: range
    nbytes: int
    in_memory: bool
    needs: list[Handle] = field(default_factory=list)


class BatchCache:
    """Runs functions on batches, wherever those are."""

    def __init__(self, executor: Executor, batches: Sequence[Batch]) -> None:
        self.executor, self.batches = executor, batches
        self.nbytes = sum(batch.nbytes for batch in batches)
        self.spare = executor.capacity.spare(max((batch.nbytes for batch in batches), default=0))
        self._kept: dict[int, Handle] | None = None

    def keep(self) -> None:
        """Keep as many batches as fit, from their next reading on."""
        if self._kept is not None:
            return
        capacity = self.executor.capacity
        limit = dask.config.get("zsr.cache-limit", None)
        usual = min(int(_CACHE_SHARE * capacity.memory), self.spare)
        each = usual if limit is None else parse_bytes(limit)
        room, self._kept, group = each * capacity.workers, {}, uuid4().hex
        for number, batch in enumerate(self.batches):
            # Rows from the client's memory have no store to be read from, so they are sent once.
            if batch.nbytes <= room or batch.in_memory:
                room -= batch.nbytes
                self._kept[number] = self.executor.submit(
                    load, batch.load, *batch.needs, group=group
                )
        logger.info(
            "Keeping %d of %d batches (%s in all) in memory; any others are read at each pass.",
            len(self._kept),
            len(self.batches),
            format_bytes(self.nbytes),
        )

    def holding(self, targets: np.ndarray) -> list[int]:
        """The numbers of the batches that hold any of these targets."""
        starts = [batch.targets.start for batch in self.batches]
        return np.unique(np.searchsorted(starts, targets, side="right") - 1).tolist()

    def kept(self, numbers: Sequence[int]) -> list[Handle] | None:
        """The blocks of these batches, if all are kept."""
        kept = self._kept or {}
        return [kept[n] for n in numbers] if all(n in kept for n in numbers) else None

    def submit(
        self, function: Callable[..., Any], numbers: Sequence[int], *args: Any
    ) -> list[Handle]:
        """Schedule `function(*args, blocks)` on each of these batches."""
        group, handles = uuid4().hex, []
        for number in numbers:
            if kept := self.kept([number]):
                handles.append(self.executor.submit(function, *args, *kept))
            else:
                batch = self.batches[number]
                parts = function, list(args), batch.load, batch.needs
                handles.append(self.executor.submit(read, *parts, group=group))
        return handles


def load(loader: Callable[..., list[RowBlock]], *needs: Any) -> list[RowBlock]:
    return loader(*needs)


def read(
    function: Callable[..., Any],
    args: list[Any],
    loader: Callable[..., list[RowBlock]],
    needs: list[Any],
) -> Any:
    return function(*args, loader(*needs))


# How many batches' answers one task adds up.
FAN_IN = 4


@dataclass(frozen=True)
class _Maps:
    """For each set of cells, the functions to map over its rows, by the number of their program."""

    by_cells: dict[Cells, dict[int, Callable[..., Arrays]]]


def run_together(cache: BatchCache, programs: Sequence[tuple[Cells, Program[Any]]]) -> list[Any]:
    """The result of each program on its own cells. An error in a pass is thrown into it."""
    results: dict[int, Any] = {}
    replies: dict[int, Any] = dict.fromkeys(range(len(programs)))
    while True:
        passes = {}
        for number, reply in replies.items():
            program = programs[number][1]
            try:
                failed = isinstance(reply, Exception)
                passes[number] = program.throw(reply) if failed else program.send(reply)
            except StopIteration as stop:
                results[number] = stop.value
        if not passes:
            return [results[number] for number in range(len(programs))]
        replies = _as_one_pass(cache, passes, [cells for cells, _ in programs])


def _as_one_pass(
    cache: BatchCache, passes: dict[int, Pass], cells: Sequence[Cells]
) -> dict[int, Any]:
    """Answer several programs' passes in one trip over the batches, by the program's number."""
    maps: dict[Cells, dict[int, Callable[..., Arrays]]] = defaultdict(dict)
    for number, one in passes.items():
        maps[cells[number]][number] = one.map
    batches = cache.holding(np.concatenate([own.targets for own in maps]))
    logger.debug("A pass over %d batches for %d programs.", len(batches), len(passes))

    executor = cache.executor
    # As a task's result the functions reach each worker once, rather than once for every batch.
    parts = cache.submit(_map, batches, executor.submit(_share, _Maps(dict(maps))))
    # Sums shrink as they are combined, so a tree keeps any one task from holding them all.
    combine = {number: one.combine for number, one in passes.items()}
    while len(parts) > FAN_IN and any(own is not join for own in combine.values()):
        starts = range(0, len(parts), FAN_IN)
        parts = [executor.submit(_combine, combine, parts[at : at + FAN_IN]) for at in starts]
    replies = [executor.submit(_finish, number, one, parts) for number, one in passes.items()]
    return dict(zip(passes, executor.gather(replies), strict=True))


def _share(maps: _Maps) -> _Maps:
    return maps


def _map(maps: _Maps, blocks: Sequence[RowBlock]) -> dict[int, Any]:
    return {
        number: attempt(function, selected)
        for cells, functions in maps.by_cells.items()
        if (selected := cells.of(blocks))
        for number, function in functions.items()
    }


def _apply(function: Callable[..., Any], number: int, parts: list[dict[int, Any]]) -> Any:
    """A function of one program's arrays from several batches, or the first of their errors."""
    own = [part[number] for part in parts if number in part]
    return next((one for one in own if isinstance(one, Exception)), None) or attempt(function, own)


def _combine(combine: dict[int, Any], parts: list[dict[int, Any]]) -> dict[int, Any]:
    return {number: _apply(combine[number], number, parts) for number in set().union(*parts)}


def _finish(number: int, one: Pass, parts: list[dict[int, Any]]) -> Any:
    return _apply(one.result, number, parts)


BATCH_BYTES = 32 * 2**20

# Takes the position of a batch's first target, and its (target, time) values by name.
Consumer = Callable[[int, dict[str, np.ndarray]], Any]


def _write_batch(consume: Consumer, start: int, read: Subgraph, *needs: Any) -> Any:
    return consume(start, read(*needs))


def _write_loaded(consume: Consumer, start: int, part: dict[str, xr.Variable]) -> Any:
    return consume(start, {name: variable.values for name, variable in part.items()})


def submit_batches(
    runner: Executor, variables: Mapping[str, xr.Variable], consume: Consumer
) -> tuple[Executor, Sequence[Handle]]:
    """Schedule `consume` on every batch. Returns the runner that has the tasks, and the tasks."""
    if not variables:
        return runner, []
    targets, steps = next(iter(variables.values())).shape
    row_bytes = steps * sum(max(variable.dtype.itemsize, 4) for variable in variables.values())
    size = max(1, min(BATCH_BYTES // max(row_bytes, 1), -(-targets // runner.capacity.threads)))
    starts = range(0, targets, size)
    if all(variable.chunks is None for variable in variables.values()):
        local = LocalExecutor()  # The values are here already: sending them would only add a copy.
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
