"""Taking a batch apart by target, and showing a solver other features than those stored."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from zsr_dask.solvers.blocks import Answer, Block, Program, Query, Result, Scan, join
from zsr_dask.solvers.moments import Moments

# From features as (column, row) in their own units to other features, laid out alike.
FeatureMap = Callable[[np.ndarray], np.ndarray]

_MAPPED_ROWS = 2048


def by_target(blocks: Sequence[Block]) -> Iterator[list[Block]]:
    """The blocks of each target in turn, as views."""
    cells = (_cell(block, k) for block in blocks for k in range(len(block.targets)))
    return (list(own) for _, own in groupby(cells, key=lambda cell: cell.targets[0]))


def _cell(block: Block, k: int) -> Block:
    rows, cell = slice(*block.bounds[k : k + 2]), slice(k, k + 1)
    weight = None if block.weight is None else block.weight[rows]
    bounds = block.bounds[k : k + 2] - block.bounds[k]
    return Block(
        block.values[:, rows], block.origin, bounds, block.targets[cell], block.groups[cell], weight
    )


def mapped(block: Block, feature_map: FeatureMap) -> Block:
    """The same rows with mapped features."""
    features = feature_map(block.features().T)
    values = np.vstack([block.values[:1], features, block.values[-1:]])
    origin = np.zeros(len(features))
    return Block(values, origin, block.bounds, block.targets, block.groups, block.weight)


def on_mapped(feature_map: FeatureMap, program: Program[Result]) -> Program[Result]:
    """Run a program on mapped features, which exist for one target at a time."""
    return _through(partial(_scan_mapped, feature_map), program)


def on_changed(change: Callable[[Block], Block], program: Program[Result]) -> Program[Result]:
    """Run a program on changed blocks, such as ones with other weights or outputs."""
    return _through(partial(_scan_changed, change), program)


def _through(adapt: Callable[..., Answer], program: Program[Result]) -> Program[Result]:
    try:
        query = next(program)
        while True:
            query = program.send((yield Query(partial(adapt, query.scan), query.finish)))
    except StopIteration as stop:
        return stop.value


def _scan_mapped(feature_map: FeatureMap, scan: Scan, blocks: Sequence[Block]) -> Answer:
    return join(scan([mapped(block, feature_map) for block in own]) for own in by_target(blocks))


def _scan_changed(change: Callable[[Block], Block], scan: Scan, blocks: Sequence[Block]) -> Answer:
    return scan([change(block) for block in blocks])


def measure_mapped(feature_map: FeatureMap, blocks: Sequence[Block]) -> Answer:
    """As `measure` on mapped features, with a cell for each target. Few rows are mapped at once."""
    return join(_measure_target(feature_map, own) for own in by_target(blocks))


def _measure_target(feature_map: FeatureMap, blocks: Sequence[Block]) -> Moments:
    products: Any = 0
    level = blocks[0].y[0]
    for block in blocks:
        x, roots = block.features().T, np.sqrt(block.weights())
        for rows in (slice(at, at + _MAPPED_ROWS) for at in range(0, len(block), _MAPPED_ROWS)):
            features = feature_map(x[:, rows]).T
            values = np.column_stack([np.ones(len(features)), features, block.y[rows] - level])
            if block.weight is not None:
                values *= roots[rows, None]
            products += values.T @ values
    weight, mean = products[0, :1], products[0, 1:] / products[0, 0]
    scatter = products[1:, 1:] - weight * np.outer(mean, mean)
    mean[-1] += level
    count = np.array([sum(map(len, blocks))])
    return Moments(blocks[0].targets, blocks[0].groups, count, weight, mean[None], scatter[None])
