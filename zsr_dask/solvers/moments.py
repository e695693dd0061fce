"""Sums of squares per cell: all that the squared loss, scaling and scores need of the rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zsr_dask.solvers.blocks import Answer, Block, Program, Query, Selection, join
from zsr_dask.solvers.segments import bounds_of_runs, outer_sums, weighted_sums


class Moments(NamedTuple):
    """For each cell: its rows, their weight, and the mean and centred scatter of (x, y)."""

    targets: np.ndarray
    groups: np.ndarray
    rows: np.ndarray
    weight: np.ndarray
    mean: np.ndarray
    scatter: np.ndarray

    def of(self, selection: Selection) -> "Moments":
        """The selected cells pooled by target. A target without rows there is left out."""
        kept = selection.covers(self.targets, self.groups)
        cells = Moments(*(field[kept] for field in self))
        return cells._pool(bounds_of_runs(cells.targets))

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


def measure(blocks: Sequence[Block]) -> Answer:
    """The query whose answer is the fields of `Moments`."""
    return join(_measure_block(block) for block in blocks)


def measured(targets: int) -> Program[Moments]:
    """A pass for the moments of each target of a training set."""
    cells = yield Query(measure, Moments)
    return cells.of(Selection(np.arange(targets), np.ones(1, bool)))


def _measure_block(block: Block) -> Moments:
    rows, values, weights = np.diff(block.bounds), block.values[1:], block.weights()
    weight = np.add.reduceat(weights, block.bounds[:-1])
    first = values[:, block.bounds[:-1]]
    centred = values - (first if len(rows) == 1 else np.repeat(first, rows, axis=1))
    shift = weighted_sums(centred, weights, block.bounds) / weight[:, None]
    scatter = outer_sums(centred, block.weight, block.bounds)
    scatter -= np.einsum("t,ti,tj->tij", weight, shift, shift)
    mean = first.T + shift + np.append(block.origin, 0)
    return Moments(block.targets, block.groups, rows, weight, mean, scatter)
