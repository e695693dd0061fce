"""The passes of the smoothed Newton method over one batch of blocks.

With z = |r| − ε the smoothed loss is 0 up to z = 0, z²/2μ in the zone 0 < z < μ, and z − μ/2
beyond. Everything here leaves out the factor C.
"""

from collections.abc import Sequence

import numpy as np

from zsr_dask.solvers.blocks import Answer, Block, sum_by_target
from zsr_dask.solvers.design import Scaling
from zsr_dask.solvers.segments import apply_lines, outer_sums, weighted_sums

LENGTHS = np.concatenate([[0], np.geomspace(1e-12, 1, 511)])


def derivatives(
    scaling: Scaling, lines: np.ndarray, epsilon: float, mu: float, blocks: Sequence[Block]
) -> Answer:
    """Per target Σ α x̃ and Σ D x̃x̃ᵀ; then the batch's totals.

    The totals are the loss, Σ |α| z, the smoothed loss, and the number of rows in the zone.
    """
    by_cell, totals = [], np.zeros((1, 4))
    for block in blocks:
        to_x = scaling.matrix(block)
        residual = block.residuals(to_x, lines)
        excess = np.abs(residual)
        excess -= epsilon
        clipped = np.minimum(np.maximum(excess, 0, out=excess), mu)
        zone = np.flatnonzero((excess > 0) & (excess < mu))
        if block.weight is None:
            loss, size, curvature = excess.sum(), clipped, None
        else:
            loss, size, curvature = (
                excess @ block.weight,
                clipped * block.weight,
                block.weight[zone],
            )
        gain = size @ excess / mu
        totals += loss, gain, gain - size @ clipped / (2 * mu), len(zone)

        alpha = np.copysign(size, residual, out=residual)
        inside, bounds = block.values.take(zone, axis=1), np.searchsorted(zone, block.bounds)
        by_cell.append(
            (
                weighted_sums(block.values, alpha, block.bounds) @ to_x.T,
                to_x @ outer_sums(inside, curvature, bounds) @ to_x.T,
            )
        )
    return (*(sums / mu for sums in sum_by_target(blocks, by_cell)), totals)


def slopes(
    scaling: Scaling,
    lines: np.ndarray,
    d_lines: np.ndarray,
    epsilon: float,
    mu: float,
    blocks: Sequence[Block],
) -> Answer:
    """The slope of the smoothed loss along a step, at each of `LENGTHS`.

    The slope is piecewise linear in the length. It bends where a row crosses an edge of the zone,
    so sorting those crossings into bins gives it at every length for the cost of one.
    """
    first = 0.0
    rate, offset = np.zeros(len(LENGTHS) + 1), np.zeros(len(LENGTHS) + 1)
    for block in blocks:
        to_x, weight = scaling.matrix(block), block.weights()
        rise = apply_lines(d_lines[block.targets] @ to_x, block.values, block.bounds)
        # Turned so that every residual falls as the step grows.
        residual = block.residuals(to_x, lines) * np.sign(rise)
        rise = np.abs(rise)
        first -= (weight * rise) @ np.copysign(np.clip(abs(residual) - epsilon, 0, mu), residual)
        curvature, last = weight * rise**2, residual - rise
        for edge, bend in (epsilon + mu, 1), (epsilon, -1), (-epsilon, 1), (-epsilon - mu, -1):
            rate[0] += bend * (curvature @ (residual <= edge))
            crossing = np.flatnonzero((residual > edge) & (last < edge))
            when = (residual[crossing] - edge) / rise[crossing]
            bins = np.searchsorted(LENGTHS, when)
            rate += bend * np.bincount(bins, curvature[crossing], len(rate))
            offset += bend * np.bincount(bins, curvature[crossing] * when, len(rate))
    slope = first + rate.cumsum()[:-1] * LENGTHS - offset.cumsum()[:-1]
    return (slope[None] / mu,)
