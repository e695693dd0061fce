"""Rows as the solvers see them, and the passes that solvers make over them."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from zsr_dask.solvers.segments import apply_lines, bounds_of_runs

# A block this long stays in the processor's cache for the several sweeps of one pass.
BLOCK_ROWS = 2**15


@dataclass(frozen=True)
class Block:
    """The complete rows of one target over one span of time, or of a few short targets.

    `values` holds one column per row: 1, the features less `origin`, and the output. The origin
    keeps sums of squares accurate for features such as pressure. Rows are sorted into cells:
    cell k is `bounds[k]:bounds[k + 1]`, of target `targets[k]` in time group `groups[k]`.
    """

    values: np.ndarray
    origin: np.ndarray
    bounds: np.ndarray
    targets: np.ndarray
    groups: np.ndarray
    weight: np.ndarray | None = None

    def __len__(self) -> int:
        return self.values.shape[1]

    def __sizeof__(self) -> int:
        # Dask weighs results by this when it places tasks and spills to disk.
        return self.values.nbytes

    @property
    def y(self) -> np.ndarray:
        return self.values[-1]

    def residuals(self, to_x: np.ndarray, lines: np.ndarray) -> np.ndarray:
        """y less each target's line, whose coefficients are on `to_x @ values`."""
        weights = -lines[self.targets] @ to_x
        weights[:, -1] = 1
        return apply_lines(weights, self.values, self.bounds)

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
class Selection:
    """Some targets (sorted indices) at some time groups (a mask): one side of a fold."""

    targets: np.ndarray
    groups: np.ndarray

    def covers(self, targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Which of these cells are selected."""
        return np.isin(targets, self.targets, kind="table") & self.groups[groups]

    def of(self, blocks: Iterable[Block]) -> list[Block]:
        """The selected rows, one cell a target, with targets numbered by their place here."""
        selected = []
        for block in blocks:
            kept = self.covers(block.targets, block.groups)
            if not kept.any():
                continue
            values, weight, lengths = block.values, block.weight, np.diff(block.bounds)
            if not kept.all():
                rows = np.repeat(kept, lengths)
                values = values.compress(rows, axis=1)
                weight = None if weight is None else weight[rows]
            runs = bounds_of_runs(block.targets[kept])
            bounds = np.concatenate([[0], lengths[kept].cumsum()])[runs]
            targets = np.searchsorted(self.targets, block.targets[kept][runs[:-1]])
            groups = np.zeros_like(targets)
            selected.append(Block(values, block.origin, bounds, targets, groups, weight))
        return selected


Answer = tuple[np.ndarray, ...]
Scan = Callable[[Sequence[Block]], Answer]


@dataclass(frozen=True)
class Query:
    """One pass over the rows.

    `scan` reads a batch of blocks, which holds whole targets in order, and returns arrays. Those
    of all batches are joined along their first axis, or with `additive` are added up a few at a
    time. If there is a `finish`, it turns them into the reply without their leaving the workers.
    """

    scan: Scan
    finish: Callable[..., Any] | None = None
    additive: bool = False

    def reply(self, answers: Iterable[Answer]) -> Any:
        joined = (add if self.additive else join)(answers)
        return joined if self.finish is None else self.finish(*joined)


# A program is a solver that never holds rows: it yields a query for each pass and is sent the
# reply. So the same code runs inside one task, or drives passes over a whole cluster.
Result = TypeVar("Result")
Program = Generator[Query, Any, Result]


def join(answers: Iterable[Answer]) -> Answer:
    """One answer from those of several batches or blocks."""
    return tuple(np.concatenate(parts) for parts in zip(*answers, strict=True))


def add(answers: Iterable[Answer]) -> Answer:
    """The sum of several answers of one shape."""
    return reduce(lambda total, answer: tuple(map(np.add, total, answer)), answers)


def sum_by_target(blocks: Sequence[Block], by_cell: Iterable[Answer]) -> Answer:
    """Turn each block's arrays with an entry per cell into arrays with an entry per target."""
    starts = bounds_of_runs(np.concatenate([block.targets for block in blocks]))[:-1]
    return tuple(np.add.reduceat(array, starts) for array in join(by_cell))


def run_program(program: Program[Result], batches: Sequence[Sequence[Block]]) -> Result:
    """Run a program on rows that are all at hand. A query's error is thrown into the program."""
    try:
        query = next(program)
        while True:
            try:
                reply = query.reply(query.scan(batch) for batch in batches if batch)
            except Exception as error:
                query = program.throw(error)
            else:
                query = program.send(reply)
    except StopIteration as stop:
        return stop.value
