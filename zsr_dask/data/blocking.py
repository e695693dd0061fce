"""Laying rows out as the solvers' blocks."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from zsr_dask.solvers.blocks import BLOCK_ROWS, Block
from zsr_dask.solvers.segments import bounds_of_runs


def grid_blocks(
    features: Sequence[np.ndarray], y: np.ndarray, first_target: int, groups: np.ndarray
) -> Iterator[Block]:
    """The complete rows of (target, time) arrays, given the group of each time."""
    m, n = y.shape
    columns = [np.broadcast_to(column, y.shape) for column in (*features, y)]
    order = np.argsort(groups, kind="stable") if groups.any() else None
    span = -(-n // max(1, round(n / BLOCK_ROWS)))
    together = max(1, BLOCK_ROWS // n)
    for start in range(0, m, together):
        targets = range(start, min(start + together, m))
        for begin in range(0, n, span):
            times: Any = (
                slice(begin, begin + span) if order is None else order[begin : begin + span]
            )
            labels = groups[times]
            values = np.empty((len(columns) + 1, len(targets), len(labels)))
            for row, column in zip(values[1:], columns, strict=True):
                part = column[targets.start : targets.stop]
                row[...] = part[:, times] if order is None else part.take(times, axis=1)
            runs = bounds_of_runs(labels)
            block = _block(
                values.reshape(len(values), -1),
                lengths=np.tile(np.diff(runs), len(targets)),
                targets=first_target + np.repeat(targets, len(runs) - 1),
                groups=np.tile(labels[runs[:-1]], len(targets)),
            )
            if len(block):
                yield block


def plain_blocks(
    x: np.ndarray, y: np.ndarray, targets: np.ndarray, weight: np.ndarray | None
) -> list[Block]:
    """Blocks of finite rows, each row with its target's number."""
    order, blocks = np.argsort(targets, kind="stable"), []
    for start in range(0, len(order), BLOCK_ROWS):
        rows = order[start : start + BLOCK_ROWS]
        values = np.empty((x.shape[1] + 2, len(rows)))
        values[1:-1], values[-1] = x[rows].T, y[rows]
        cells, lengths = np.unique(targets[rows], return_counts=True)
        weights = None if weight is None else weight[rows]
        blocks.append(_block(values, lengths, cells, np.zeros_like(cells), weights))
    return blocks


def _block(
    values: np.ndarray,
    lengths: np.ndarray,
    targets: np.ndarray,
    groups: np.ndarray,
    weight: np.ndarray | None = None,
) -> Block:
    values[0] = 1
    complete = ~np.isnan(values[:-1].sum(axis=0))
    # The origin ignores y, so that not even rounding carries one fold's outputs into another.
    origin = values[1:-1, complete.argmax()].copy()
    complete &= ~np.isnan(values[-1])
    if not complete.all():
        values = values.compress(complete, axis=1)
        lengths = np.add.reduceat(complete, lengths.cumsum() - lengths, dtype=int)
    values[1:-1] -= origin[:, None]
    filled = lengths > 0
    bounds = np.concatenate([[0], lengths[filled].cumsum()])
    return Block(values, origin, bounds, targets[filled], groups[filled], weight)
