"""Describing a problem's rows as batches that workers read for themselves."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr

from zsr_dask.cluster.cache import Batch
from zsr_dask.cluster.checkpoint import digest
from zsr_dask.cluster.preflight import check_visible
from zsr_dask.cluster.runner import ClusterRunner, Handle, Runner
from zsr_dask.cluster.subgraphs import Subgraph, split_by_chunk
from zsr_dask.data.blocking import grid_blocks
from zsr_dask.data.features import Columns
from zsr_dask.data.inputs import Inputs, over_grid, refuse_infinities
from zsr_dask.data.problem import Problem
from zsr_dask.data.time_groups import Runs, TimeGroups
from zsr_dask.solvers.blocks import Block

# A batch is one task in each pass. Its size depends on the problem and never on the cluster,
# so that sums are taken in the same order everywhere.
_BATCHES, _LEAST_BYTES, _MOST_BYTES = 32, 8 * 2**20, 48 * 2**20


@dataclass(frozen=True)
class _Reader:
    """The raw variables of one batch: slices of those in memory, and tasks for the lazy ones."""

    held: dict[str, xr.Variable]
    lazy: Subgraph

    def __call__(self, *needs: Any) -> dict[str, np.ndarray]:
        columns = {name: part.values for name, part in self.held.items()} | self.lazy(*needs)
        return {name: np.ascontiguousarray(values) for name, values in columns.items()}


@dataclass(frozen=True)
class Source:
    """The variables and feature columns of some consecutive targets, each over (target, time)."""

    read: _Reader
    inputs: Inputs
    targets: range
    labels: list[object]
    time_steps: Runs
    time_type: np.dtype

    def __call__(self, *needs: Any) -> tuple[Columns, list[np.ndarray]]:
        columns = self.read(*needs)
        time = self.time_steps.expand().cumsum().view(self.time_type)
        refuse_infinities(columns, self.labels, time)
        return columns, self.inputs.derive(columns, time)


@dataclass(frozen=True)
class _Loader:
    source: Source
    groups: Runs

    def __call__(self, *needs: Any) -> list[Block]:
        columns, features = self.source(*needs)
        y = columns[str(self.source.inputs.y)]
        return list(grid_blocks(features, y, self.source.targets.start, self.groups.expand()))


def sources(
    problem: Problem, variables: dict[str, xr.Variable], runner: Runner
) -> list[tuple[Source, list[Handle]]]:
    """A source for each batch of the problem's targets, and the arguments to call it with."""
    lazy = any(variable.chunks for variable in variables.values())
    if lazy and isinstance(runner, ClusterRunner) and "source" in problem.data.encoding:
        check_visible(runner.client, problem.data.encoding["source"])
    time = problem.time.to_numpy()
    time = time if time.dtype.kind == "M" else time.astype(f"{time.dtype.kind}8")
    steps, found = Runs.of(np.diff(time.view(np.int64), prepend=0)), []
    for targets, reader, needs in _readers(problem, variables, runner):
        labels = problem.targets[targets.start : targets.stop].tolist()
        found.append((Source(reader, problem._inputs, targets, labels, steps, time.dtype), needs))
    return found


def problem_batches(problem: Problem, groups: TimeGroups, runner: Runner) -> list[Batch]:
    """The problem's rows, with each row's cell set by `groups`."""
    variables, labels = _variables(problem), Runs.of(groups.labels)
    held = not any(variable.chunks for variable in variables.values())
    return [
        Batch(
            _Loader(one, labels),
            one.targets,
            len(one.targets) * _target_bytes(problem),
            held,
            needs,
        )
        for one, needs in sources(problem, variables, runner)
    ]


def fingerprint(problem: Problem, runner: Runner) -> str:
    """A digest of the values that the problem reads."""
    variables = _variables(problem)
    # The name of an array straight from `open_store` covers its version, which spares a reading.
    names = {name: v.data.name for name, v in variables.items() if v.chunks}
    stored = {name: token for name, token in names.items() if token.startswith("store-")}
    others = {name: v for name, v in variables.items() if name not in stored}
    readers = _readers(problem, others, runner) if others else []
    contents = runner.gather([runner.submit(_digest, read, *needs) for _, read, needs in readers])
    time = (
        problem.time.as_unit("us").asi8 if problem.time.dtype.kind == "M" else problem.time.values
    )
    return digest(stored, contents, problem.targets.tolist(), time, *problem._side.values())


def _digest(read: _Reader, *needs: Any) -> str:
    columns = read(*needs)
    return digest(*(columns[name] for name in sorted(columns)))


def _variables(problem: Problem) -> dict[str, xr.Variable]:
    inputs = problem._inputs
    if inputs.y is None:
        raise ValueError("This problem has no output to learn from. Give y, or Y for from_arrays.")
    return {name: over_grid(problem.data.variables[name]) for name in [*inputs.sources, inputs.y]}


def _target_bytes(problem: Problem) -> int:
    return len(problem.time) * (len(problem.feature_names) + 2) * 8


def _readers(
    problem: Problem, variables: dict[str, xr.Variable], runner: Runner
) -> list[tuple[range, _Reader, list[Handle]]]:
    m = len(problem.targets)
    lazy = {name: variable.data for name, variable in variables.items() if variable.chunks}
    cuts = _cuts(m, _target_bytes(problem), [a.chunks[0] for a in lazy.values() if len(a) == m])
    sizes = tuple(np.diff(cuts).tolist())
    arrays = {
        name: array.rechunk((sizes if len(array) == m else 1, -1), method="tasks")
        for name, array in lazy.items()
    }
    readers = []
    for (start, stop), (subgraph, needs) in zip(
        pairwise(cuts), split_by_chunk(runner, arrays, len(sizes)), strict=True
    ):
        held = {
            name: variable[start:stop] if len(variable) == m else variable
            for name, variable in variables.items()
            if name not in lazy
        }
        readers.append((range(start, stop), _Reader(held, subgraph), needs))
    return readers


def _cuts(m: int, target_bytes: int, chunkings: Sequence[Sequence[int]]) -> list[int]:
    """Where batches begin and end: between chunks, unless that would make them far too large."""
    wanted = np.clip(m * target_bytes / _BATCHES, _LEAST_BYTES, _MOST_BYTES)
    size = max(1, int(wanted // target_bytes))
    edges = np.arange(1, m + 1)
    for chunks in chunkings:
        edges = np.intersect1d(edges, np.cumsum(chunks))
    cuts = [0]
    while cuts[-1] < m:
        ideal = min(cuts[-1] + size, m)
        edge = int(edges[np.searchsorted(edges, ideal)])
        cuts.append(edge if (edge - cuts[-1]) * target_bytes <= 2 * _MOST_BYTES else ideal)
    return cuts
