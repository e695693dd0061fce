"""What the permutation tests share: their result, their blocks and their p-value."""

from typing import NamedTuple

import numpy as np

from zsr_dask._checks import check_count

# By default a Problem's times are cut into this many blocks: about the fewest, and so the longest,
# that cost a test little power.
PROBLEM_BLOCKS = 20
# Fewer blocks in all than this have too few orders to give a p-value below 0.05.
LEAST_BLOCKS = 4
MOST_PERMUTATIONS = 100_000


class PermutationResult(NamedTuple):
    """A test's statistic, and the share of permutations that reached it, counting the data's."""

    statistic: float
    pvalue: float


def check_permutations(block_size: int | None, n_permutations: int) -> None:
    if block_size is not None:
        check_count("block_size", block_size, 1)
    if check_count("n_permutations", n_permutations, 1) > MOST_PERMUTATIONS:
        raise ValueError(f"n_permutations may be at most {MOST_PERMUTATIONS:,}.")


def check_blocks(rows: int, size: int, least: int = LEAST_BLOCKS) -> None:
    if rows < least * size:
        if size == 1:
            raise ValueError(f"The test needs at least {least} rows in a sample, not {rows}.")
        raise ValueError(
            f"The test needs at least {least} blocks in a sample, and {rows:,} rows hold "
            f"{rows // size} of {size:,}. Give a smaller block_size, or more rows."
        )


def draw_orders(count: int, n_permutations: int, rng: np.random.Generator) -> np.ndarray:
    """The data's own order of `count` things, then random ones, as rows."""
    orders = np.tile(np.arange(count), (n_permutations + 1, 1))
    rng.permuted(orders[1:], axis=1, out=orders[1:])
    return orders


def pvalue(statistics: np.ndarray) -> float:
    """From the data's statistic followed by the permutations'. Ties within rounding count."""
    return float(np.mean(statistics >= statistics[0] - 1e-9 * np.abs(statistics).max()))
