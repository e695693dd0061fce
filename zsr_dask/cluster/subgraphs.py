"""Cutting a Dask graph into pieces that each run inside one task.

A lazy Dataset has a task for every chunk of every variable. Hiding a batch's share of those in one
task keeps the scheduler's load small, and lets a worker read the batch again at any time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import dask.core
import numpy as np
from dask.core import flatten, get_dependencies, istask
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull
from dask.task_spec import DataNode
from distributed import Future
from distributed.protocol import pickle

from zsr_dask.cluster.runner import ClusterRunner, Handle, Runner

_SHARED = -1


@dataclass(frozen=True)
class Subgraph:
    """Call it with the results of its `inputs` to get one chunk of each array."""

    tasks: dict[Any, Any] | bytes
    outputs: dict[str, Any]
    inputs: list[Any]

    def __call__(self, *values: Any) -> dict[str, np.ndarray]:
        known = dict(zip(self.inputs, values, strict=True))
        pending = [key for key in self.outputs.values() if key not in known]
        tasks = pickle.loads(self.tasks) if isinstance(self.tasks, bytes) else self.tasks
        chunks = dask.core.get(tasks, pending, cache=dict(known))
        known.update(zip(pending, chunks, strict=True))
        return {name: known[key] for name, key in self.outputs.items()}


def split_by_chunk(
    runner: Runner, arrays: Mapping[str, da.Array], count: int
) -> list[tuple[Subgraph, list[Handle]]]:
    """A subgraph and its arguments for each of `count` chunks. A lone chunk goes to all of them.

    Work that several subgraphs need is done once, by the runner, and passed to them.
    """
    graph = dict(HighLevelGraph.merge(*(array.dask for array in arrays.values())))
    keys = {name: list(flatten(array.__dask_keys__())) for name, array in arrays.items()}
    outputs = [{name: own[i % len(own)] for name, own in keys.items()} for i in range(count)]
    shared = _shared_keys(graph, [list(wanted.values()) for wanted in outputs])

    subgraphs = []
    for wanted in outputs:
        tasks, inputs, pending = {}, set(), list(wanted.values())
        while pending:
            if (key := pending.pop()) in shared:
                inputs.add(key)
            elif key not in tasks:
                tasks[key] = graph[key]
                pending.extend(get_dependencies(graph, key))
        # Packed once, the tasks cost the client and the scheduler nothing at each later pass.
        packed = pickle.dumps(tasks) if isinstance(runner, ClusterRunner) else tasks
        subgraphs.append(Subgraph(packed, wanted, list(inputs)))

    needed = list({key for subgraph in subgraphs for key in subgraph.inputs})
    results = runner.submit_graph(cull(graph, needed)[0], needed) if needed else []
    handles = dict(zip(needed, results, strict=True))
    return [(subgraph, [handles[key] for key in subgraph.inputs]) for subgraph in subgraphs]


def _shared_keys(graph: dict[Any, Any], outputs: Sequence[list[Any]]) -> set[Any]:
    owners: dict[Any, int] = {}
    for number, wanted in enumerate(outputs):
        pending = list(wanted)
        while pending:
            key = pending.pop()
            if owners.get(key) in (number, _SHARED):
                continue
            persisted = isinstance(graph[key], Future)
            owners[key] = _SHARED if key in owners or persisted else number
            pending.extend([] if persisted else get_dependencies(graph, key))
    return {key for key, owner in owners.items() if owner == _SHARED and not _is_small(graph[key])}


def _is_small(node: Any) -> bool:
    """Whether this is a description, such as a store's address, that is cheap to copy."""
    value = node.value if isinstance(node, DataNode) else node
    return not istask(node) and not isinstance(value, np.ndarray | Future)
