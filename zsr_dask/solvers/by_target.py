"""Taking a batch apart by target, and showing a solver other features than those stored."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby

import numpy as np

from zsr_dask.solvers.blocks import Answer, Block, Program, Query, Result, join

# From features as (column, row) in their own units to other features, laid out alike.
FeatureMap = Callable[[np.ndarray], np.ndarray]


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
    try:
        query = next(program)
        while True:
            query = program.send(
                (yield Query(partial(_scan_mapped, feature_map, query.scan), query.finish))
            )
    except StopIteration as stop:
        return stop.value


def _scan_mapped(
    feature_map: FeatureMap, scan: Callable[[Sequence[Block]], Answer], blocks: Sequence[Block]
) -> Answer:
    return join(scan([mapped(block, feature_map) for block in own]) for own in by_target(blocks))
