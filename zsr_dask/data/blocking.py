"""Laying rows out as the solvers' blocks."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from zsr_dask.solvers.blocks import BLOCK_ROWS, Block
from zsr_dask.solvers.segments import bounds_of_runs


def grid_blocks(
    features: Sequence[np.ndarray], y: np.ndarray, first_target: int, groups: np.ndarray
) -> Iterator[Block]:
    """The complete rows of (target, time) arrays, given the group of each time."""
    m, n = y.shape
    described = np.ones(y.shape, bool)
    for feature in features:
        described &= ~np.isnan(feature)
    complete = described & ~np.isnan(y)
    order = np.argsort(groups, kind="stable")
    span = -(-n // max(1, round(n / BLOCK_ROWS)))
    together = max(1, BLOCK_ROWS // n)
    for start, begin in product(range(0, m, together), range(0, n, span)):
        targets, times = slice(start, start + together), order[begin : begin + span]
        kept = complete[targets].take(times, axis=1)
        if not kept.any():
            continue
        # The origin ignores y, so that not even rounding carries one fold's outputs into another.
        first = np.unravel_index(described[targets].argmax(), described[targets].shape)
        parts = [np.broadcast_to(column, y.shape)[targets] for column in (*features, y)]
        origin = np.array([part[first] for part in parts[:-1]], float)

        # With no gaps and no groups the rows are a slice, which is far cheaper than a gather.
        whole = kept.all() and not groups.any()
        rows = None if whole else (n * np.arange(len(kept))[:, None] + times)[kept]
        values = np.empty((len(parts) + 1, np.count_nonzero(kept)))
        values[0] = 1
        for row, part, zero in zip(values[1:], parts, np.append(origin, 0), strict=True):
            picked = part[:, begin : begin + span].ravel() if rows is None else part.take(rows)
            np.subtract(picked, zero, out=row)

        runs = bounds_of_runs(groups[times])[:-1]
        lengths = np.add.reduceat(kept, runs, axis=1, dtype=int)
        target, run = lengths.nonzero()
        bounds = np.concatenate([[0], lengths[target, run].cumsum()])
        yield Block(values, origin, bounds, first_target + start + target, groups[times[runs[run]]])


def plain_blocks(
    x: np.ndarray, y: np.ndarray, targets: np.ndarray, weight: np.ndarray | None
) -> list[Block]:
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
        blocks.append(Block(values, origin, bounds, cells, np.zeros_like(cells), weights))
    return blocks
