"""From a problem's Dataset to blocks of rows, in batches that workers read for themselves."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from zsr_dask.cluster.checkpoint import digest
from zsr_dask.cluster.executor import ClusterExecutor, Executor, Handle, check_visible
from zsr_dask.cluster.passes import Batch, Subgraph, split_by_chunk
from zsr_dask.data.features import Columns, hours_of
from zsr_dask.data.problem import Fold, Inputs, Problem, over_grid
from zsr_dask.data.sites import read_side
from zsr_dask.solvers.blocks import BLOCK_ROWS, RowBlock, Runs, bounds_of_runs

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
class TimeAxis:
    """A problem's times, kept as runs of equal steps so that a task carries only a few numbers."""

    steps: Runs
    dtype: np.dtype

    @classmethod
    def of(cls, time: pd.Index) -> "TimeAxis":
        values = time.to_numpy()
        values = values if values.dtype.kind == "M" else values.astype(f"{values.dtype.kind}8")
        return cls(Runs.of(np.diff(values.view(np.int64), prepend=0)), values.dtype)

    @property
    def values(self) -> np.ndarray:
        return self.steps.expand().cumsum().view(self.dtype)

    @property
    def clock(self) -> np.ndarray:
        """The times as `hours_of` gives them."""
        return hours_of(pd.Index(self.values))


@dataclass(frozen=True)
class Source:
    """The variables and feature columns of some consecutive targets, each over (target, time)."""

    read: _Reader
    inputs: Inputs
    targets: range
    labels: list[object]
    time: TimeAxis

    def __call__(self, *needs: Any) -> tuple[Columns, list[np.ndarray]]:
        columns = self.read(*needs)
        time = self.time.values
        refuse_infinities(columns, self.labels, time)
        return columns, self.inputs.derive(columns, time)


@dataclass(frozen=True)
class _Loader:
    """Reads one batch, and returns its complete rows as blocks.

    `kept` limits it to the two sides of a fold, each as masks of the source's targets and of the
    times. If it is empty, every row is loaded. `first` is as for `problem_batches`.
    """

    source: Source
    groups: Runs
    outputs: tuple[str, ...]
    first: int
    kept: list[tuple[np.ndarray, Runs]]

    def __call__(self, *needs: Any) -> list[RowBlock]:
        columns, derived = self.source(*needs)
        count = len(self.source.inputs.feature_names)
        features, extra = derived[:count], derived[count:]
        masks = [targets[:, None] & times.expand() for targets, times in self.kept]
        blocks = []
        for number, output in enumerate(self.outputs):
            y = (
                np.where(np.any(masks, axis=0), columns[output], np.nan)
                if masks
                else columns[output]
            )
            start, groups = self.source.targets.start, self.groups.expand()
            for block in _grid_blocks(features, extra, y, start, groups):
                series = self.first + number + len(self.outputs) * block.targets
                blocks.append(replace(block, targets=series))
        return blocks


def sources(
    problem: Problem, variables: dict[str, xr.Variable], executor: Executor
) -> list[tuple[Source, list[Handle]]]:
    """A source for each batch of the problem's targets, and the arguments to call it with."""
    lazy = any(variable.chunks for variable in variables.values())
    if lazy and isinstance(executor, ClusterExecutor) and "source" in problem.data.encoding:
        check_visible(executor.client, problem.data.encoding["source"])
    time, found = TimeAxis.of(problem.time), []
    for targets, reader, needs in _readers(problem, variables, executor):
        labels = problem.targets[targets.start : targets.stop].tolist()
        found.append((Source(reader, problem._inputs, targets, labels, time), needs))
    return found


def problem_batches(
    problem: Problem,
    groups: np.ndarray,
    executor: Executor,
    first: int = 0,
    fold: Fold | None = None,
) -> list[Batch]:
    """The batches that load the problem's rows, or a fold's, given the time group of each time.

    To the solvers each output at each station is a target of its own. Output j of k at target t
    has the number `first` + k t + j, so several outputs, or several folds' features, can share one
    pass.
    """
    variables, labels = _variables(problem), Runs.of(groups)
    held = not any(variable.chunks for variable in variables.values())
    outputs, n, batches = problem._outputs, len(problem.time), []
    blocks = (
        [(fold.train_targets, fold.train_times), (fold.test_targets, fold.test_times)]
        if fold
        else []
    )
    for source, needs in sources(problem, variables, executor):
        own = source.targets
        kept = [(np.isin(own, targets), Runs.marking(times, n)) for targets, times in blocks]
        whole = sum(at.sum() * when.expand().mean() for at, when in kept) if fold else len(own)
        if whole:
            series = range(first + len(outputs) * own.start, first + len(outputs) * own.stop)
            load = _Loader(source, labels, outputs, first, kept)
            nbytes = whole * _target_bytes(problem, len(problem._inputs.extra_names))
            batches.append(Batch(load, series, int(nbytes), held, needs))
    return batches


def fingerprint(problem: Problem, executor: Executor) -> str:
    """A digest of the values that the problem reads."""
    variables = _variables(problem)
    # The name of an array straight from `open_store` covers its version, which spares a reading.
    names = {name: v.data.name for name, v in variables.items() if v.chunks}
    stored = {name: token for name, token in names.items() if token.startswith("store-")}
    others = {name: v for name, v in variables.items() if name not in stored}
    readers = _readers(problem, others, executor) if others else []
    contents = executor.gather(
        [executor.submit(_digest, read, *needs) for _, read, needs in readers]
    )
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


def _target_bytes(problem: Problem, extras: int = 0) -> int:
    columns = len(problem.feature_names) + 2 + extras
    return len(problem.time) * columns * 8 * max(1, len(problem._outputs))


def _readers(
    problem: Problem, variables: dict[str, xr.Variable], executor: Executor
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
        pairwise(cuts), split_by_chunk(executor, arrays, len(sizes)), strict=True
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


def _grid_blocks(
    features: Sequence[np.ndarray],
    extra: Sequence[np.ndarray],
    y: np.ndarray,
    first_target: int,
    groups: np.ndarray,
) -> Iterator[RowBlock]:
    """The complete rows of (target, time) arrays, given the group of each time."""
    m, n = y.shape
    lacking = np.zeros(y.shape, bool)
    for feature in features:
        lacking |= np.isnan(feature)
    described, columns = ~lacking, [np.broadcast_to(column, y.shape) for column in (*features, y)]
    complete = described & ~np.isnan(y)
    order = np.argsort(groups, kind="stable")
    span = -(-n // max(1, round(n / BLOCK_ROWS)))
    together = max(1, BLOCK_ROWS // n)
    # One large array gets huge pages, which Linux hands out ten times as fast as small ones.
    room = np.empty((len(features) + 2) * np.count_nonzero(complete))
    for start, begin in product(range(0, m, together), range(0, n, span)):
        targets, times = slice(start, start + together), order[begin : begin + span]
        kept = complete[targets].take(times, axis=1)
        if not kept.any():
            continue
        # The origin ignores y, so that not even rounding carries one fold's outputs into another.
        first = np.unravel_index(described[targets].argmax(), described[targets].shape)
        parts = [column[targets] for column in columns]
        origin = np.array([part[first] for part in parts[:-1]], float)

        # With no gaps and no groups the rows are a slice, which is far cheaper than a gather.
        whole = kept.all() and not groups.any()
        rows = None if whole else (n * np.arange(len(kept))[:, None] + times)[kept]
        size = (len(parts) + 1) * np.count_nonzero(kept)
        values, room = room[:size].reshape(len(parts) + 1, -1), room[size:]
        values[0] = 1
        for row, part, zero in zip(values[1:], parts, np.append(origin, 0), strict=True):
            picked = part[:, begin : begin + span].ravel() if rows is None else part.take(rows)
            np.subtract(picked, zero, out=row)

        runs = bounds_of_runs(groups[times])[:-1]
        lengths = np.add.reduceat(kept.view(np.uint8), runs, axis=1, dtype=np.int32)
        target, run = lengths.nonzero()
        bounds = np.concatenate([[0], lengths[target, run].cumsum(dtype=int)])
        beside = [np.broadcast_to(column, y.shape)[targets][:, times][kept] for column in extra]
        others = np.array(beside, float) if extra else None
        when = np.broadcast_to(times.astype(np.int32), kept.shape)[kept]
        yield RowBlock(
            values,
            origin,
            bounds,
            first_target + start + target,
            groups[times[runs[run]]],
            when,
            extra=others,
        )


def plain_blocks(
    x: np.ndarray, y: np.ndarray, targets: np.ndarray, weight: np.ndarray | None
) -> list[RowBlock]:
    """Blocks of finite rows, each row with its target's number."""
    order, blocks = np.argsort(targets, kind="stable"), []
    for start in range(0, len(order), BLOCK_ROWS):
        rows = order[start : start + BLOCK_ROWS]
        origin = x[rows[0]]
        values = np.ascontiguousarray(
            np.column_stack([np.ones(len(rows)), x[rows] - origin, y[rows]]).T
        )
        bounds = bounds_of_runs(targets[rows])
        cells, weights = targets[rows[bounds[:-1]]], None if weight is None else weight[rows]
        blocks.append(RowBlock(values, origin, bounds, cells, np.zeros_like(cells), rows, weights))
    return blocks


def scan_features(
    problem: Problem,
    function: Callable[..., Any],
    executor: Executor,
    output: bool = False,
    times: bool = False,
    extra: bool = False,
) -> list[Any]:
    """The function's result for each target, in one pass. A target needs no output for this.

    The function gets the target's complete rows, as (row, column) in the order of the time axis,
    and there may be none. `extra` adds the columns that are no features, and `output` adds y
    last. With `times`, it also gets each row's position on the time axis.
    """
    problem = problem._plain
    inputs = problem._inputs
    y = str(inputs.y) if output else None
    marked = Runs.marking(problem._times, len(problem.time))
    scan = partial(_scan_targets, function, marked, y, times, extra)
    batches = scan_variables(problem, [*inputs.sources, *filter(None, [y])], scan, executor)
    return [result for batch in batches for result in batch]


def scan_variables(
    problem: Problem, names: Sequence[str], function: Callable[..., Any], executor: Executor
) -> list[Any]:
    """What `function(source, *arguments)` gives for each batch's `Source` of these variables."""
    variables = {name: over_grid(problem.data.variables[name]) for name in names}
    found = sources(problem, variables, executor)
    return executor.gather([executor.submit(_call, function, one, *needs) for one, needs in found])


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _scan_targets(
    function: Callable[..., Any],
    marked: Runs,
    y: str | None,
    times: bool,
    extra: bool,
    source: Source,
    *needs: Any,
) -> list[Any]:
    columns, features = source(*needs)
    counted = marked.expand()
    shape, results = (len(source.targets), len(counted)), []
    wanted = [
        *features[: None if extra else len(source.inputs.feature_names)],
        *([columns[y]] if y else []),
    ]
    for target in range(shape[0]):
        rows = np.empty((len(counted), len(wanted)))
        for number, column in enumerate(wanted):
            rows[:, number] = np.broadcast_to(column, shape)[target]
        kept = counted & ~np.isnan(rows).any(axis=1)
        results.append(
            function(rows[kept], np.flatnonzero(kept)) if times else function(rows[kept])
        )
    return results


def sample_features(
    problem: Problem,
    count: int,
    executor: Executor,
    output: bool = False,
    seed: int = 0,
    extra: bool = False,
    times: bool = False,
) -> list[np.ndarray]:
    """About `count` complete rows in all, at random: an equal share from each target.

    With `times`, a last column has each row's position on the time axis.
    """
    share = -(-count // len(problem.targets))
    return scan_features(problem, partial(_sample, share, seed), executor, output, times, extra)


def _sample(count: int, seed: int, rows: np.ndarray, *times: np.ndarray) -> np.ndarray:
    # Seeded by the features too, or targets with equally many rows would give the same hours.
    rng = np.random.default_rng([seed, *rows[:8, :1].astype(np.float32).view(np.uint32).ravel()])
    kept = np.sort(rng.choice(len(rows), min(count, len(rows)), replace=False))
    return np.column_stack([rows[kept], *(positions[kept] for positions in times)])


def refuse_infinities(columns: Columns, targets: Sequence[object], time: np.ndarray) -> None:
    """Name the first infinite reading, if there is one."""
    for name, values in columns.items():
        if values.dtype.kind == "f" and np.isinf(values).any():
            target, step = np.argwhere(np.isinf(values))[0]
            raise ValueError(
                f"{name!r} is infinite at target {str(targets[target])!r}, time {time[step]}. "
                "Correct it, or make it NaN to leave the row out."
            )
