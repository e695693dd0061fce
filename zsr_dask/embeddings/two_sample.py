"""The two-sample test: whether two samples come from one distribution."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from distributed import Client

from zsr_dask._checks import check_choice
from zsr_dask.embeddings.mmd import TwoSamples
from zsr_dask.embeddings.permutations import (
    PROBLEM_BLOCKS,
    PermutationResult,
    check_blocks,
    check_permutations,
    pvalue,
)
from zsr_dask.embeddings.spaces import Options
from zsr_dask.kernels.features import FeatureMap, strips

# Dealing out more blocks of the shorter sample than this adds time and no power.
_ENOUGH_BLOCKS = 250


def mmd_test(
    X: Any,
    Y: Any,
    block_size: int | None = None,
    seed: int = 0,
    *,
    paired: bool | None = None,
    n_permutations: int = 1000,
    kernel: str = "rbf",
    bandwidth: float | None = None,
    n_components: int | None = 100,
    approximation: str = "nystroem",
    client: Client | None = None,
) -> PermutationResult:
    """Test whether X and Y have one distribution. The statistic is the biased MMD, squared.

    X and Y are NumPy or dask arrays, or two Problems, whose features are compared. For series,
    give a `block_size` of several times the rows over which they stay correlated. None means
    independent rows for arrays, and a twentieth of the shorter record for Problems.

    `paired` says that row i of X and of Y are of the same time. Blocks then only swap with their
    partners, so the weather that two sites share hides no difference between them. None pairs
    Problems that have the same dates, and never arrays.

    >>> x, y = np.random.default_rng(0).normal(size=(2, 300))
    >>> mmd_test(x, y).pvalue > 0.05, mmd_test(x, 2 * y).pvalue < 0.01
    (True, True)
    """
    options = Options(kernel, bandwidth, n_components, approximation, seed)
    check_permutations(block_size, n_permutations)
    samples = TwoSamples(X, Y, client)
    shorter = min(samples.lengths)
    if block_size is None and samples.timed:
        block_size = max(1, shorter // PROBLEM_BLOCKS)
    together = X.time.equals(Y.time) if samples.timed else shorter == max(samples.lengths)
    if paired is None:
        paired = samples.timed and together and X.time.dtype.kind == "M"
    check_choice("paired", paired, [True, False])
    if paired and not together:
        raise ValueError("Paired samples need the same times, or as many rows as each other.")
    size = block_size or 1
    check_blocks(shorter, size, 2)
    size *= max(1, shorter // (size * _ENOUGH_BLOCKS))
    if options.exact:
        space = options.mapped(np.vstack(samples.rows("MMD")), "MMD", samples.parts[0].standardize)
    else:
        space = samples.space(options)

    # Independent rows are bundled at random, in case they were sorted.
    shuffle = seed if block_size is None and size > 1 else None
    scans = [partial(_block_sums, space, rows, rows // size, shuffle) for rows in samples.lengths]
    x, y = samples.total(*scans)
    if min(np.count_nonzero(blocks[:, -1]) for blocks in (x, y)) < 2:
        raise ValueError("A sample's complete rows lie in one block. Give a smaller block_size.")
    if samples.timed:
        # Targets share their weather, so a block of time counts once however many it covers.
        x, y = (blocks / blocks[:, -1].max() for blocks in (x, y))
    if not paired:
        x, y = x[x[:, -1] > 0], y[y[:, -1] > 0]
    gap = _mean(x) - _mean(y)
    statistics = _dealt(x, y, paired, n_permutations, np.random.default_rng(seed))
    if block_size is not None and block_size > 1:
        series = [_centered(x) - _centered(y)] if paired else [_centered(x), _centered(y)]
        statistics[1:] *= _inflation(series)
    return PermutationResult(float(gap @ gap), pvalue(statistics))


def _block_sums(
    space: FeatureMap,
    length: int,
    count: int,
    shuffle: int | None,
    rows: np.ndarray,
    steps: np.ndarray,
) -> np.ndarray:
    """Σ z and then the number of rows, for each of `count` blocks of a series of that length."""
    blocks = steps * count // length
    if shuffle is not None:
        salt = np.random.default_rng(shuffle).integers(2**62)
        blocks = (pd.util.hash_array(steps + salt) % count).astype(int)
    return np.column_stack([space.sums(rows, blocks, count), np.bincount(blocks, minlength=count)])


def _mean(blocks: np.ndarray) -> np.ndarray:
    return blocks[:, :-1].sum(axis=0) / blocks[:, -1].sum()


def _centered(blocks: np.ndarray) -> np.ndarray:
    return blocks[:, :-1] - blocks[:, -1:] * _mean(blocks)


def _dealt(
    x: np.ndarray, y: np.ndarray, paired: bool, n_permutations: int, rng: np.random.Generator
) -> np.ndarray:
    """MMD² over its scale, 1/n + 1/m, for the data and then for random deals of the blocks."""
    blocks = np.vstack([x, y])
    sums, counts = _centered(blocks), blocks[:, -1]
    in_x = (np.arange(len(blocks)) < len(x)).astype(float)
    statistics, rounding = np.empty(n_permutations + 1), 1e-18 * np.vdot(sums, sums)
    for part in strips(len(statistics), len(blocks)):
        if paired:
            stays = rng.integers(2, size=(len(statistics[part]), len(x))).astype(float)
            deals = np.hstack([stays, 1 - stays])
        else:
            deals = rng.permuted(np.tile(in_x, (len(statistics[part]), 1)), axis=1)
        if part.start == 0:
            deals[0] = in_x
        rows = deals @ counts
        # With gaps, swaps can leave one side empty.
        scale = (rows * (counts.sum() - rows)).clip(1e-9)
        squares = ((deals @ sums) ** 2).sum(axis=1)
        statistics[part] = np.where(squares > rounding, squares, 0) / scale
    return statistics


def _inflation(series: list[np.ndarray]) -> float:
    """How much the correlation between neighbouring blocks adds to the variance of a mean.

    Dealing the blocks out breaks that correlation, which would make the test reject too often.
    """
    squares = neighbours = 0.0
    for blocks in series:
        squares += (own := np.vdot(blocks, blocks))
        # Centring alone makes neighbours correlate by −1 / blocks.
        neighbours += np.vdot(blocks[1:], blocks[:-1]) + own / len(blocks)
    return 1 + 2 * max(neighbours, 0) / squares if squares else 1.0
