"""A small problem whose minimum is never above that of a large one, and soon equals it.

The rows that may end near a kink of the loss are kept. A target's other rows are merged into mean
rows, by whether they lie above, inside or below the ε-tube. The loss is convex, so merging can only
lower it, and it is linear in each of those parts, so merging loses nothing once no merged row
changes its part. The idea is Portnoy and Koenker's, for quantile regression.
"""

from collections.abc import Sequence

import numpy as np

from zsr_dask.solvers.blocks import Answer, Block, join
from zsr_dask.solvers.design import Scaling
from zsr_dask.solvers.segments import weighted_sums

# The lines of the best coefficients at one round, and of the trial that the round before gave.
Round = tuple[np.ndarray, np.ndarray | None]


def all_rows(scaling: Scaling, blocks: Sequence[Block]) -> Answer:
    """The target, x̃, y and weight of every row."""
    return join(
        (block.row_targets(), block.values.T @ scaling.matrix(block).T, block.y, block.weights())
        for block in blocks
    )


def reduced_rows(
    scaling: Scaling, epsilon: float, share: float, rounds: Sequence[Round], blocks: Sequence[Block]
) -> Answer:
    """As `all_rows`, keeping about `share` of the rows for each round and merging the rest."""
    return join(_reduce(scaling.matrix(block), epsilon, share, rounds, block) for block in blocks)


def _reduce(
    to_x: np.ndarray, epsilon: float, share: float, rounds: Sequence[Round], block: Block
) -> Answer:
    quota = int(share * len(block)) + 2 * len(to_x)
    kept, parts = np.zeros(len(block), bool), np.zeros(len(block), np.int64)
    # Choosing each earlier round's rows again is what spares the blocks any state.
    for number, (best, trial) in enumerate(rounds):
        residual = block.residuals(to_x, best)
        if trial is None:
            # An unusual row, such as an hour of heavy rain, moves furthest when W changes.
            x = to_x @ block.values
            distance = np.abs(np.abs(residual) - epsilon) / np.sqrt(np.einsum("ij,ij->j", x, x))
            for side in map(np.flatnonzero, (residual >= 0, residual < 0)):
                kept[side[_smallest(distance[side], quota // 2)]] = True
        else:
            at_trial = block.residuals(to_x, trial)
            before, beyond = _kink_ahead(residual, at_trial, epsilon)
            count = quota * (1 + number // 10) // 3
            # The rows that cross a kink first on the way to the trial, and those that go furthest.
            for score in before / np.maximum(before + beyond, 1e-100), -beyond:
                kept[_smallest(np.where(kept | (before < 0), np.inf, score), count)] = True
            # Merging only rows that agreed at the last few trials keeps those from coming back.
            parts = (3 * parts + _part(at_trial, epsilon)) % 3**4
    parts = np.where(kept, -1, 3 * parts + _part(residual, epsilon))

    targets, weights = block.row_targets(), block.weights()
    rows = [(targets[kept], block.values.compress(kept, axis=1).T, weights[kept])]
    for part in np.flatnonzero(np.bincount(parts + 1)[1:]):
        sums = weighted_sums(block.values, weights * (parts == part), block.bounds)
        filled = sums[:, 0] > 0
        rows.append((block.targets[filled], sums[filled] / sums[filled, :1], sums[filled, 0]))
    targets, values, weights = join(rows)
    order = np.argsort(targets, kind="stable")
    return targets[order], values[order] @ to_x.T, values[order, -1], weights[order]


def _part(residual: np.ndarray, epsilon: float) -> np.ndarray:
    """0 below the tube, 1 inside it and 2 above."""
    return np.add(residual >= -epsilon, residual > epsilon, dtype=np.int8)


def _kink_ahead(start: np.ndarray, end: np.ndarray, epsilon: float) -> tuple[np.ndarray, ...]:
    """How far each residual moves before it meets a kink (negative if never), and beyond it."""
    turned = np.where(start < end, -start, start)
    before = np.where(turned >= epsilon, turned - epsilon, turned + epsilon)
    return before, np.abs(start - end) - before


def _smallest(scores: np.ndarray, count: int) -> np.ndarray | slice:
    return slice(None) if count >= len(scores) else np.argpartition(scores, count)[:count]
