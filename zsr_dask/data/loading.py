"""Describing a problem's rows as batches that workers read for themselves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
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
from zsr_dask.data.fold import Fold
from zsr_dask.data.inputs import Inputs, over_grid, refuse_infinities
from zsr_dask.data.problem import Problem
from zsr_dask.data.side import read_side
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
    """`kept` holds the blocks to load, as masks of the source's targets and of the times."""

    source: Source
    groups: Runs
    outputs: tuple[str, ...]
    first: int
    kept: list[tuple[np.ndarray, Runs]]

    def __call__(self, *needs: Any) -> list[Block]:
        columns, features = self.source(*needs)
        masks = [targets[:, None] & times.expand() for targets, times in self.kept]
        blocks = []
        for number, output in enumerate(self.outputs):
            y = (
                np.where(np.any(masks, axis=0), columns[output], np.nan)
                if masks
                else columns[output]
            )
            for block in grid_blocks(features, y, self.source.targets.start, self.groups.expand()):
                series = self.first + number + len(self.outputs) * block.targets
                blocks.append(replace(block, targets=series))
        return blocks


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


def problem_batches(
    problem: Problem, groups: TimeGroups, runner: Runner, first: int = 0, fold: Fold | None = None
) -> list[Batch]:
    """The problem's rows, or a fold's, with each row's cell set by `groups`.

    To the solvers each series is a target. Output j of k at target t has the number
    `first` + k t + j, so several outputs, or several folds' features, can share one pass.
    """
    variables, labels = _variables(problem), Runs.of(groups.labels)
    held = not any(variable.chunks for variable in variables.values())
    outputs, n, batches = problem._outputs, len(problem.time), []
    blocks = (
        [(fold.train_targets, fold.train_times), (fold.test_targets, fold.test_times)]
        if fold
        else []
    )
    for source, needs in sources(problem, variables, runner):
        own = source.targets
        kept = [(np.isin(own, targets), Runs.marking(times, n)) for targets, times in blocks]
        whole = sum(at.sum() * when.expand().mean() for at, when in kept) if fold else len(own)
        if whole:
            series = range(first + len(outputs) * own.start, first + len(outputs) * own.stop)
            load = _Loader(source, labels, outputs, first, kept)
            batches.append(Batch(load, series, int(whole * _target_bytes(problem)), held, needs))
    return batches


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
    side = read_side(problem.data, [n for one in problem._learned for n in one.site_sources])
    described = *problem._side.values(), *side.values(), *problem._inputs.learned_side
    return digest(
        stored, contents, problem.targets.tolist(), time, *described, *problem._outputs[1:]
    )


def _digest(read: _Reader, *needs: Any) -> str:
    columns = read(*needs)
    return digest(*(columns[name] for name in sorted(columns)))


def _variables(problem: Problem) -> dict[str, xr.Variable]:
    inputs = problem._inputs
    if inputs.y is None:
        raise ValueError("This problem has no output to learn from. Give y, or Y for from_arrays.")
    names = *inputs.sources, *problem._outputs
    return {name: over_grid(problem.data.variables[name]) for name in names}


def _target_bytes(problem: Problem) -> int:
    return len(problem.time) * (len(problem.feature_names) + 2) * 8 * max(1, len(problem._outputs))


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
