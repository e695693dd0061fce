"""Rows as the solvers see them: blocks, their moments, and passes over them.

A cell is one target in one time group, and each side of a fold is a set of cells. Arrays of rows
are laid out (variable, row), and cell k of a block is the rows `bounds[k]:bounds[k + 1]`.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import groupby, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from zsr_dask.kernels.features import Scaling, strips

# A block this long stays in the processor's cache for the several sweeps of one pass.
BLOCK_ROWS = 2**15


@dataclass(frozen=True)
class RowBlock:
    """The complete rows of one target over one span of time, or of a few short targets.

    `values` holds one column per row: 1, the features less `origin`, and the output. The origin
    keeps sums of squares accurate for features such as pressure. Rows are sorted into cells:
    cell k is `bounds[k]:bounds[k + 1]`, of target `targets[k]` in time group `groups[k]`.
    `times` has each row's position on the time axis, and `extra` any columns that are no features.
    """

    values: np.ndarray
    origin: np.ndarray
    bounds: np.ndarray
    targets: np.ndarray
    groups: np.ndarray
    times: np.ndarray
    weight: np.ndarray | None = None
    extra: np.ndarray | None = None

    def __len__(self) -> int:
        return self.values.shape[1]

    def __sizeof__(self) -> int:
        # Dask weighs results by this when it places tasks and spills to disk.
        return self.values.nbytes + (0 if self.extra is None else self.extra.nbytes)

    @property
    def y(self) -> np.ndarray:
        return self.values[-1]

    def residuals(self, to_x: np.ndarray, lines: np.ndarray) -> np.ndarray:
        """y less each target's line, whose coefficients are on `to_x @ values`."""
        weights = -lines[self.targets] @ to_x
        weights[:, -1] = 1
        return apply_lines(weights, self.values, self.bounds)

    def to_scaled(self, scaling: Scaling) -> np.ndarray:
        """The matrix that takes a column of `values` to x̃ = (1, scaled features)."""
        size = len(scaling.center) + 1
        matrix = np.eye(size, size + 1)
        matrix[1:, 0] = self.origin - scaling.center
        matrix[1:] /= scaling.scale[:, None]
        return matrix

    def take(self, rows: np.ndarray | slice, **cells: np.ndarray) -> "RowBlock":
        """Some rows, by a mask or a slice, with their new `bounds`, `targets` or `groups`."""

        def part(array: np.ndarray | None) -> Any:
            if array is None or isinstance(rows, slice):
                return None if array is None else array[..., rows]
            return array.compress(rows, axis=-1)

        by_row = {
            name: part(getattr(self, name)) for name in ("values", "times", "weight", "extra")
        }
        return replace(self, **by_row, **cells)

    def with_columns(self, x: np.ndarray, y: np.ndarray) -> "RowBlock":
        """The same rows with other features, given as (row, feature), and another output."""
        values = np.empty((x.shape[1] + 2, len(self)))
        values[0], values[1:-1], values[-1] = 1, x.T, y
        return replace(self, values=values, origin=np.zeros(x.shape[1]))

    def features(self) -> np.ndarray:
        """The features in their own units, as (row, feature)."""
        return self.values[1:-1].T + self.origin

    def row_targets(self) -> np.ndarray:
        """The target of each row."""
        return np.repeat(self.targets, np.diff(self.bounds))

    def weights(self) -> np.ndarray:
        """The weight of each row."""
        return np.ones(len(self)) if self.weight is None else self.weight


@dataclass(frozen=True, eq=False)
class Cells:
    """Some targets (sorted indices) at some time groups (a mask): one side of a fold."""

    targets: np.ndarray
    groups: np.ndarray

    def covers(self, targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Which of these cells are selected."""
        return np.isin(targets, self.targets, kind="table") & self.groups[groups]

    def of(self, blocks: Iterable[RowBlock]) -> list[RowBlock]:
        """The selected rows, one cell a target, with targets numbered by their place here."""
        selected = []
        for block in blocks:
            kept = self.covers(block.targets, block.groups)
            if not kept.any():
                continue
            lengths = np.diff(block.bounds)
            rows = slice(None) if kept.all() else np.repeat(kept, lengths)
            runs = bounds_of_runs(block.targets[kept])
            bounds = np.concatenate([[0], lengths[kept].cumsum()])[runs]
            targets = np.searchsorted(self.targets, block.targets[kept][runs[:-1]])
            groups = np.zeros_like(targets)
            selected.append(block.take(rows, bounds=bounds, targets=targets, groups=groups))
        return selected


Arrays = tuple[np.ndarray, ...]


def join(parts: Iterable[Arrays]) -> Arrays:
    """The arrays of several batches or blocks, stacked along their first axis."""
    return tuple(np.concatenate(own) for own in zip(*parts, strict=True))


def add(parts: Iterable[Arrays]) -> Arrays:
    """The sums of several batches' arrays."""
    return reduce(lambda total, part: tuple(map(np.add, total, part)), parts)


@dataclass(frozen=True)
class Pass:
    """One pass over the rows: map, combine and finish.

    `map` turns a batch of blocks, which holds whole targets in order, into arrays. `combine` makes
    one set of arrays from several batches': `join` stacks them, and `add` sums them. `finish`
    turns those into the result, without their leaving the workers.

    Examples
    --------
    A model's `solve` counts its rows with `rows = yield count`:

    >>> count = Pass(lambda blocks: (np.array([len(block.y) for block in blocks]),), finish=sum)
    >>> int(count.result([(np.array([3, 4]),), (np.array([5]),)]))
    12
    """

    map: Callable[[Sequence[RowBlock]], Arrays]
    finish: Callable[..., Any] | None = None
    combine: Callable[[Iterable[Arrays]], Arrays] = join

    def result(self, parts: Iterable[Arrays]) -> Any:
        """The result, from what `map` gave for each batch."""
        combined = self.combine(parts)
        return combined if self.finish is None else self.finish(*combined)


# A program is a solver that never holds rows: it yields a `Pass` whenever it needs them, and is
# sent the result. So the same code runs inside one task, or over a whole cluster.
Result = TypeVar("Result")
Program = Generator[Pass, Any, Result]


def sum_by_target(blocks: Sequence[RowBlock], by_cell: Iterable[Arrays]) -> Arrays:
    """Turn each block's arrays with an entry per cell into arrays with an entry per target."""
    starts = bounds_of_runs(np.concatenate([block.targets for block in blocks]))[:-1]
    return tuple(np.add.reduceat(array, starts) for array in join(by_cell))


def run_program(program: Program[Result], batches: Sequence[Sequence[RowBlock]]) -> Result:
    """Run a program on rows that are all at hand. An error in a pass is thrown into the program."""
    try:
        wanted = next(program)
        while True:
            try:
                reply = wanted.result(wanted.map(batch) for batch in batches if batch)
            except Exception as error:
                wanted = program.throw(error)
            else:
                wanted = program.send(reply)
    except StopIteration as stop:
        return stop.value


class Moments(NamedTuple):
    """For each cell: its rows, their weight, and the mean and centred scatter of (x, y)."""

    targets: np.ndarray
    groups: np.ndarray
    rows: np.ndarray
    weight: np.ndarray
    mean: np.ndarray
    scatter: np.ndarray

    def of(self, cells: Cells) -> "Moments":
        """The selected cells pooled by target. A target without rows there is left out."""
        kept = cells.covers(self.targets, self.groups)
        chosen = Moments(*(field[kept] for field in self))
        return chosen._pool(bounds_of_runs(chosen.targets))

    def total(self) -> "Moments":
        """All cells pooled into one."""
        return self._pool(np.array([0, len(self.rows)]))

    def _pool(self, bounds: np.ndarray) -> "Moments":
        starts, sizes = bounds[:-1], np.diff(bounds)
        if len(starts) == len(self.rows):
            return self
        weight = np.add.reduceat(self.weight, starts)
        # Averaging differences from the first cell keeps a constant column exactly constant.
        offset = self.mean - np.repeat(self.mean[starts], sizes, axis=0)
        shift = np.add.reduceat(offset * self.weight[:, None], starts) / weight[:, None]
        offset -= np.repeat(shift, sizes, axis=0)
        scatter = np.add.reduceat(self.scatter, starts) + outer_sums(offset.T, self.weight, bounds)
        rows, mean = np.add.reduceat(self.rows, starts), self.mean[starts] + shift
        return Moments(self.targets[starts], self.groups[starts], rows, weight, mean, scatter)

    def products(self, center: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """For each cell, Σ z zᵀ with z = (1, ((x, y) − center) / scale)."""
        mean = np.column_stack([np.ones(len(self.rows)), (self.mean - center) / scale])
        products = np.einsum("t,ti,tj->tij", self.weight, mean, mean)
        products[:, 1:, 1:] += self.scatter / np.outer(scale, scale)
        return products

    def squared_errors(self, lines: np.ndarray) -> np.ndarray:
        """For each cell, Σ (y − line · (1, x))², given one line per cell."""
        direction = np.column_stack([-lines[:, 1:], np.ones(len(lines))])
        bias = np.einsum("ti,ti->t", direction, self.mean) - lines[:, 0]
        spread = (direction[:, None, :] @ self.scatter @ direction[:, :, None]).ravel()
        return np.maximum(spread, 0) + self.weight * bias**2


def measure(blocks: Sequence[RowBlock]) -> Arrays:
    """The fields of `Moments` for a batch."""
    return join(_measure_block(block) for block in blocks)


def measured(targets: int) -> Program[Moments]:
    """A pass for the moments of each target of a training set."""
    cells = yield Pass(measure, Moments)
    return cells.of(Cells(np.arange(targets), np.ones(1, bool)))


def _measure_block(block: RowBlock) -> Moments:
    rows, first = np.diff(block.bounds), block.values[:, block.bounds[:-1]]
    first[0] = 0  # The row of ones stays, so that one product gives the weight and the sums too.
    if len(rows) == 1 and block.weight is None:
        # A strip at a time, so that the centred copy never leaves the processor's cache.
        parts = (block.values[:, strip] - first for strip in strips(len(block), 4 * len(first)))
        products = np.sum([part @ part.T for part in parts], axis=0)[None]
    else:
        centred = block.values - np.repeat(first, rows, axis=1)
        products = outer_sums(centred, block.weight, block.bounds)
    weight = products[:, 0, 0].copy()
    shift = products[:, 0, 1:] / weight[:, None]
    scatter = products[:, 1:, 1:] - np.einsum("t,ti,tj->tij", weight, shift, shift)
    mean = first[1:].T + shift + np.append(block.origin, 0)
    return Moments(block.targets, block.groups, rows, weight, mean, scatter)


# From features as (row, column) in their own units to other features, laid out alike.
RowMap = Callable[[np.ndarray], np.ndarray]

_MAPPED_ROWS = 2048


def by_target(blocks: Sequence[RowBlock]) -> Iterator[list[RowBlock]]:
    """The blocks of each target in turn, as views."""
    cells = (_cell(block, k) for block in blocks for k in range(len(block.targets)))
    return (list(own) for _, own in groupby(cells, key=lambda cell: cell.targets[0]))


def _cell(block: RowBlock, k: int) -> RowBlock:
    ends, cell = block.bounds[k : k + 2], slice(k, k + 1)
    labels = {"targets": block.targets[cell], "groups": block.groups[cell]}
    return block.take(slice(*ends), bounds=ends - ends[0], **labels)


def on_changed(change: Callable[[RowBlock], RowBlock], program: Program[Result]) -> Program[Result]:
    """Run a program on changed blocks, such as ones with other weights or outputs."""
    return _through(lambda one: partial(_map_changed, change, one.map), program)


def on_mapped(feature_map: RowMap, program: Program[Result]) -> Program[Result]:
    """Run a program on mapped features. They are wide, so they exist for one target at a time."""
    return _through(lambda one: partial(_map_targets, feature_map, one.map, one.combine), program)


def _through(new_map: Callable[[Pass], Any], program: Program[Result]) -> Program[Result]:
    try:
        wanted = next(program)
        while True:
            wanted = program.send((yield replace(wanted, map=new_map(wanted))))
    except StopIteration as stop:
        return stop.value


def _map_changed(change: Any, function: Any, blocks: Sequence[RowBlock]) -> Arrays:
    return function([change(block) for block in blocks])


def _map_targets(
    feature_map: RowMap, function: Any, combine: Any, blocks: Sequence[RowBlock]
) -> Arrays:
    return combine(
        function([block.with_columns(feature_map(block.features()), block.y) for block in own])
        for own in by_target(blocks)
    )


def measure_mapped(feature_map: RowMap, blocks: Sequence[RowBlock]) -> Arrays:
    """As `measure` on mapped features, with a cell for each target. Few rows are mapped at once."""
    return join(_measure_target(feature_map, own) for own in by_target(blocks))


def _measure_target(feature_map: RowMap, blocks: Sequence[RowBlock]) -> Moments:
    products: Any = 0
    level = blocks[0].y[0]
    for block in blocks:
        x, roots = block.features(), np.sqrt(block.weights())
        for rows in (slice(at, at + _MAPPED_ROWS) for at in range(0, len(block), _MAPPED_ROWS)):
            features = feature_map(x[rows])
            values = np.column_stack([np.ones(len(features)), features, block.y[rows] - level])
            if block.weight is not None:
                values *= roots[rows, None]
            products += values.T @ values
    weight, mean = products[0, :1], products[0, 1:] / products[0, 0]
    scatter = products[1:, 1:] - weight * np.outer(mean, mean)
    mean[-1] += level
    count = np.array([sum(map(len, blocks))])
    return Moments(blocks[0].targets, blocks[0].groups, count, weight, mean[None], scatter[None])


def all_rows(scaling: Scaling, blocks: Sequence[RowBlock]) -> Arrays:
    """The target, x̃, y and weight of every row."""
    return join(
        (block.row_targets(), block.values.T @ block.to_scaled(scaling).T, block.y, block.weights())
        for block in blocks
    )


@dataclass(frozen=True)
class Runs:
    """An array as its runs of equal values."""

    values: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray) -> "Runs":
        bounds = bounds_of_runs(array)
        return cls(array[bounds[:-1]], np.diff(bounds).astype(np.int32))

    @classmethod
    def marking(cls, positions: np.ndarray | None, count: int) -> "Runs":
        """The mask of these positions, or of all."""
        mask = np.zeros(count, bool)
        mask[slice(None) if positions is None else positions] = True
        return cls.of(mask)

    def expand(self) -> np.ndarray:
        return np.repeat(self.values, self.lengths)


def bounds_of_runs(labels: np.ndarray) -> np.ndarray:
    """The bounds of the runs of equal labels.

    >>> bounds_of_runs(np.array([4, 4, 7]))
    array([0, 2, 3])
    """
    if len(labels) == 0:
        return np.zeros(1, int)
    return np.concatenate([[0], np.flatnonzero(labels[1:] != labels[:-1]) + 1, [len(labels)]])


def _are_short(bounds: np.ndarray) -> bool:
    # Long cells go to BLAS one by one. Short ones would drown in Python, so they go together.
    return len(bounds) > 9 and bounds[-1] < 8 * (len(bounds) - 1)


def _slices(bounds: np.ndarray) -> Iterator[slice]:
    return (slice(start, stop) for start, stop in pairwise(bounds.tolist()))


def _reduce(terms: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    sums = np.zeros((len(bounds) - 1, len(terms)))
    filled = bounds[:-1] < bounds[1:]
    sums[filled] = np.add.reduceat(terms, bounds[:-1][filled], axis=1).T
    return sums


def apply_lines(lines: np.ndarray, values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """For each row, its product with its own cell's line of coefficients."""
    if _are_short(bounds):
        return np.einsum("ij,ji->i", np.repeat(lines, np.diff(bounds), axis=0), values)
    products = np.empty(values.shape[1])
    for line, rows in zip(lines, _slices(bounds), strict=True):
        np.matmul(line, values[:, rows], out=products[rows])
    return products


def weighted_sums(values: np.ndarray, weight: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """For each cell, Σ weight · row."""
    if _are_short(bounds):
        return _reduce(values * weight, bounds)
    return np.array([values[:, rows] @ weight[rows] for rows in _slices(bounds)])


def outer_sums(values: np.ndarray, weight: np.ndarray | None, bounds: np.ndarray) -> np.ndarray:
    """For each cell, Σ weight · row rowᵀ."""
    if weight is not None:
        values = values * np.sqrt(weight)
    if _are_short(bounds):
        return np.stack([_reduce(values * variable, bounds) for variable in values], axis=1)
    return np.array([(part := values[:, rows]) @ part.T for rows in _slices(bounds)])


def sums_bytes(targets: int, width: int) -> int:
    """The memory of each target's sums of squares, with the solver's copies."""
    return 4 * 8 * targets * (width + 2) ** 2
