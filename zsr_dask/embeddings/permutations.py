"""The two-sample test and the tests of independence, which permute blocks of rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from distributed import Client
from scipy.sparse import csr_array

from zsr_dask._checks import check_choice, check_count, unknown_name
from zsr_dask.data.problem import Problem
from zsr_dask.embeddings.bags import TargetBags, options_for_each, sample_size
from zsr_dask.embeddings.dependence import LowRankDHSIC, as_variables, from_means, spaces_of
from zsr_dask.embeddings.mmd import TwoSamples
from zsr_dask.embeddings.options import Options
from zsr_dask.kernels.features import FeatureMap, strips

# By default a Problem's times are cut into this many blocks: about the fewest, and so the longest,
# that cost a test little power.
PROBLEM_BLOCKS = 20
# Fewer blocks in all than this have too few orders to give a p-value below 0.05.
LEAST_BLOCKS = 4
MOST_PERMUTATIONS = 100_000
# Blocks that a test chooses itself are this many times as long as the correlation that it can see,
# but leave at least so many. A correlation counts if it is this many standard errors above 0.
_MARGIN, _LEAST_CHOSEN, _CLEARLY = 8, 8, 2.8
# Dealing out more blocks of the shorter sample than this adds time and no power.
_ENOUGH_BLOCKS, _ENOUGH_ROWS = 250, 100
# Permuting this many groups of rows is as valid as permuting each row, and as powerful. It costs
# one product for each pair of groups, however many permutations there are.
_GROUPS = 32
# The exact test reorders a Gram matrix for each permutation.
_EXACT_ROWS = 2000
_HELD = 2**22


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


def correlated_span(centered: np.ndarray) -> int:
    """How many neighbouring rows to join, so that the joined blocks are nearly independent.

    It sums the series' leading components over 1, 2, 4, … rows, and finds the longest of those at
    which neighbours are still clearly correlated. Independent rows give 1.

    >>> noise = np.random.default_rng(0).normal(size=(800, 1))
    >>> correlated_span(noise), correlated_span(noise[:100].repeat(8, axis=0)) >= 32
    (1, True)
    """
    spread, axes = np.linalg.eigh(centered.T @ centered)
    series = (centered @ axes[:, spread > 1e-6 * spread[-1]][:, -3:]).reshape(len(centered), -1)
    length, span = 1, 1
    while len(series) >= _LEAST_CHOSEN:
        series = series - series.mean(axis=0)
        squares = (series**2).sum(axis=0).clip(1e-300)
        # Centring alone makes neighbours correlate by −1 / rows.
        correlation = (series[1:] * series[:-1]).sum(axis=0) / squares + 1 / len(series)
        if (correlation * np.sqrt(len(series)) > _CLEARLY).any():
            span = _MARGIN * length
        series, length = series[:-1:2] + series[1::2], 2 * length
    return span


def draw_orders(count: int, n_permutations: int, rng: np.random.Generator) -> np.ndarray:
    """The data's own order of `count` things, then random ones, as rows."""
    orders = np.tile(np.arange(count), (n_permutations + 1, 1))
    rng.permuted(orders[1:], axis=1, out=orders[1:])
    return orders


def pvalue(statistics: np.ndarray) -> float:
    """From the data's statistic followed by the permutations'. Ties within rounding count."""
    return float(np.mean(statistics >= statistics[0] - 1e-9 * np.abs(statistics).max()))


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

    Parameters
    ----------
    n_permutations : how many shuffles the statistic is compared with
    seed, kernel, bandwidth, n_components, approximation, client : as for `mmd_squared`

    Returns
    -------
    A `PermutationResult`: the `statistic`, and its `pvalue`.

    Examples
    --------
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

    # Sorted values are no series. Bundling them in order would hide every difference.
    if block_size is None and all(map(_is_sorted, samples.parts[0].arrays)):
        block_size = 1
    shuffle = seed if block_size == 1 and size > 1 and not samples.timed else None
    scans = [partial(_block_sums, space, rows, rows // size, shuffle) for rows in samples.lengths]
    x, y = samples.total(*scans)
    if min(np.count_nonzero(blocks[:, -1]) for blocks in (x, y)) < 2:
        raise ValueError("A sample's complete rows lie in one block. Give a smaller block_size.")
    if samples.timed:
        # Targets share their weather, so a block of time counts once however many it covers.
        x, y = (blocks / blocks[:, -1].max() for blocks in (x, y))
    if not paired:
        x, y = x[x[:, -1] > 0], y[y[:, -1] > 0]
    gap, span = _block_mean(x) - _block_mean(y), 1
    if block_size is None:
        span = max(map(correlated_span, _series(x, y, paired)))
        span = min(span, max(1, min(len(x), len(y)) // _LEAST_CHOSEN))
        x, y = _joined(x, span), _joined(y, span)
    statistics = _dealt(x, y, paired, n_permutations, np.random.default_rng(seed))
    # The correlation of a few single rows is mostly chance.
    if (block_size or span) > 1 or (block_size is None and shorter >= _ENOUGH_ROWS):
        statistics[1:] *= _inflation(_series(x, y, paired))
    return PermutationResult(float(gap @ gap), pvalue(statistics))


def _is_sorted(sample: Any) -> bool:
    """Whether every column of a NumPy or dask array only rises, or only falls."""
    # The first rows nearly always settle it, which spares reading the rest.
    for rows in sample[:1000], sample:
        steps = np.diff(rows, axis=0)
        if not ((steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)).all():
            return False
    return True


def _joined(blocks: np.ndarray, span: int) -> np.ndarray:
    """The sums of about `span` neighbouring blocks at a time."""
    count = len(blocks) // span
    return np.add.reduceat(blocks, np.arange(count) * len(blocks) // count)


def _series(x: np.ndarray, y: np.ndarray, paired: bool) -> list[np.ndarray]:
    """The series whose correlation in time matters. What paired samples share cancels out."""
    first, second = _centered_blocks(x), _centered_blocks(y)
    return [first - second] if paired else [first, second]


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


def _block_mean(blocks: np.ndarray) -> np.ndarray:
    return blocks[:, :-1].sum(axis=0) / blocks[:, -1].sum()


def _centered_blocks(blocks: np.ndarray) -> np.ndarray:
    return blocks[:, :-1] - blocks[:, -1:] * _block_mean(blocks)


def _dealt(
    x: np.ndarray, y: np.ndarray, paired: bool, n_permutations: int, rng: np.random.Generator
) -> np.ndarray:
    """MMD² over its scale, 1/n + 1/m, for the data and then for random deals of the blocks."""
    blocks = np.vstack([x, y])
    sums, counts = _centered_blocks(blocks), blocks[:, -1]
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


def hsic_test(
    X: Any,
    Y: Any = None,
    block_size: int | None = None,
    seed: int = 0,
    *,
    n_permutations: int = 1000,
    kernel: Any = "rbf",
    bandwidth: Any = None,
    n_components: int | None = 100,
    approximation: str = "nystroem",
    client: Client | None = None,
) -> PermutationResult:
    """Test whether X and Y, whose rows are paired, are independent. The statistic is biased HSIC.

    For series, give a `block_size` of several times the rows over which they stay correlated.
    None means independent rows. `kernel` and `bandwidth` may be pairs, for X and for Y.

    If X is a Problem, the test is whether, within targets, its output depends on the features that
    Y names, by default all. Blocks then default to a twentieth of the record, and the statistic is
    the mean over the targets, weighted by their rows.

    Parameters
    ----------
    n_permutations : how many shuffles the statistic is compared with
    seed, kernel, bandwidth, n_components, approximation, client : as for `mmd_squared`

    Returns
    -------
    A `PermutationResult`: the `statistic`, and its `pvalue`.

    Examples
    --------
    >>> x, y = np.random.default_rng(0).normal(size=(2, 300))
    >>> hsic_test(x, y).pvalue > 0.05, hsic_test(x, x**2 + y).pvalue < 0.01
    (True, True)
    """
    shared = {"n_components": n_components, "approximation": approximation, "seed": seed}
    options = options_for_each(2, kernel, bandwidth, **shared)
    check_permutations(block_size, n_permutations)
    if isinstance(X, Problem):
        return _test_problem(X, Y, block_size, n_permutations, options, client)
    if Y is None:
        raise ValueError("Give Y, the sample whose rows are paired with those of X.")
    return _test_arrays([X, Y], block_size, n_permutations, options)


def dhsic_test(
    variables: Sequence[Any],
    block_size: int | None = None,
    seed: int = 0,
    *,
    n_permutations: int = 1000,
    kernel: Any = "rbf",
    bandwidth: Any = None,
    n_components: int | None = 100,
) -> PermutationResult:
    """Test whether a list of variables is jointly independent. See `hsic_test`.

    Parameters
    ----------
    variables : a list of samples whose rows are paired
    block_size, seed, n_permutations, kernel, bandwidth, n_components : as for `hsic_test`

    Returns
    -------
    A `PermutationResult`: the `statistic`, and its `pvalue`.

    Examples
    --------
    >>> x, y = np.random.default_rng(0).choice([-1, 1], size=(2, 200))
    >>> dhsic_test([x, y, x * y], n_permutations=200).pvalue < 0.01
    True
    """
    if not isinstance(variables, list | tuple):
        raise ValueError("Give the variables as a list. For the columns of X, give list(X.T).")
    options = options_for_each(
        len(variables), kernel, bandwidth, n_components=n_components, seed=seed
    )
    check_permutations(block_size, n_permutations)
    return _test_arrays(variables, block_size, n_permutations, options)


def _test_arrays(
    variables: Sequence[Any], block_size: int | None, n_permutations: int, options: list[Options]
) -> PermutationResult:
    samples = as_variables(variables, options[0].n_components, _EXACT_ROWS)
    n, rng = len(samples[0]), np.random.default_rng(options[0].seed)
    size = _group_size(n, block_size or _chosen_block_size(samples, options))
    orders = [draw_orders(n // size, n_permutations, rng) for _ in samples[1:]]
    # Rows that are said to be independent are grouped at random, in case they were sorted.
    rows = rng.permutation(n) if block_size == 1 else np.arange(n)
    if len(samples) == 2 and not options[0].exact:
        spaces = spaces_of(samples, options)
        x, y = (_centered(s(sample[rows])) for s, sample in zip(spaces, samples, strict=True))
        statistics = _squared_products(x, y, size, orders[0]) / n**2
    else:
        measure = (_exact if options[0].exact else LowRankDHSIC.on)(samples, options)
        groups, places = rows[: n - n % size].reshape(-1, size), np.argsort(rows)
        statistics = np.array(
            [
                measure([np.append(groups[order], rows[groups.size :])[places] for order in each])
                for each in zip(*orders, strict=True)
            ]
        )
    return PermutationResult(float(statistics[0]), pvalue(statistics))


def _test_problem(
    problem: Problem,
    features: Any,
    block_size: int | None,
    n_permutations: int,
    options: list[Options],
    client: Client | None,
) -> PermutationResult:
    bags, known = TargetBags(problem, client, output=True), problem.feature_names
    names = known if features is None else [features] if isinstance(features, str) else features
    if not isinstance(names, list | tuple) or not names:
        raise ValueError("With a Problem, Y is the name of a feature, a list of names, or None.")
    for name in names:
        if name not in known:
            raise unknown_name("feature", name, known)
    if options[0].exact:
        raise ValueError("The test of a Problem is always low-rank: give n_components.")
    columns, times = [known.index(name) for name in names], len(problem.time)
    size = _group_size(times, block_size or max(1, times // PROBLEM_BLOCKS))
    sample = bags.sample(sample_size(options[0]), options[0].seed)
    spaces = options[0].space(sample[:, columns], True), options[1].space(sample[:, -1:], True)
    # Targets share their weather, so all of them get the same permutations of time.
    orders = draw_orders(times // size, n_permutations, np.random.default_rng(options[0].seed))
    found = np.array(bags.total(partial(_target_products, spaces, columns, times, size, orders)))
    squares, pairs = found[:, 0], found[:, 1]
    # Gaps make the number of pairs vary with the order. An order that leaves none shows nothing.
    scaled = squares.sum(axis=0) / pairs.sum(axis=0).clip(1)
    statistic = (squares[:, 0] / pairs[:, 0]).sum() / pairs[:, 0].sum()
    return PermutationResult(float(statistic), pvalue(scaled[pairs.sum(axis=0) > 0.5]))


def _target_products(
    spaces: tuple[FeatureMap, FeatureMap],
    columns: list[int],
    times: int,
    size: int,
    orders: np.ndarray,
    rows: np.ndarray,
    steps: np.ndarray,
) -> np.ndarray:
    """For one target and each order, ‖Σ z z′ᵀ‖² and the number of pairs in that sum."""
    x, y, present = (np.zeros((times, width)) for width in (spaces[0].width, spaces[1].width, 1))
    x[steps], y[steps] = _centered(spaces[0](rows[:, columns])), _centered(spaces[1](rows[:, -1:]))
    present[steps] = 1
    pairs = np.sqrt(_squared_products(present, present, size, orders))
    return np.array([_squared_products(x, y, size, orders), pairs])


def _chosen_block_size(samples: list[np.ndarray], options: list[Options]) -> int:
    """Blocks that outlast the correlation in time of all but one variable, which is enough."""
    rows, spans = len(samples[0]), []
    count = min(rows, 4 * _ENOUGH_BLOCKS)
    for sample, own in zip(samples, options, strict=True):
        space = Options(own.kernel, own.bandwidth, 16, seed=own.seed).space(sample)
        blocks = _block_sums(space, rows, count, None, sample, np.arange(rows))
        span = correlated_span(_centered_blocks(blocks))
        spans.append(1 if span == 1 else span * rows // count)
    return max(1, min(sorted(spans)[-2], rows // _LEAST_CHOSEN))


def _group_size(rows: int, block_size: int) -> int:
    """The rows that move together: whole neighbouring blocks."""
    check_blocks(rows, block_size)
    return block_size * -(-(rows // block_size) // _GROUPS)


def _centered(features: np.ndarray) -> np.ndarray:
    features -= features.mean(axis=0)
    return features


def _squared_products(x: np.ndarray, y: np.ndarray, size: int, orders: np.ndarray) -> np.ndarray:
    """‖xᵀy‖² for each order of y's groups of rows. Rows after the last whole group stay put."""
    count = orders.shape[1]
    cells = (np.arange(count) * count + orders).ravel()
    starts = np.arange(0, len(cells) + 1, count)
    chosen = csr_array((np.ones(len(cells)), cells, starts), (len(orders), count**2))
    moved = count * size
    right = y[:moved].reshape(count, size, -1).swapaxes(0, 1).reshape(size, -1)
    squares, step = np.zeros(len(orders)), max(1, _HELD // (max(chosen.shape) * y.shape[1]))
    for start in range(0, x.shape[1], step):
        part = x[:, start : start + step]
        left = part[:moved].reshape(count, size, -1).swapaxes(0, 1).reshape(size, -1)
        pairs = (left.T @ right).reshape(count, -1, count, y.shape[1]).swapaxes(1, 2)
        sums = chosen @ pairs.reshape(count**2, -1)
        sums += (part[moved:].T @ y[moved:]).ravel()
        squares += np.einsum("ij,ij->i", sums, sums)
    return squares


def _exact(
    samples: list[np.ndarray], options: list[Options]
) -> Callable[[Sequence[np.ndarray]], float]:
    """HSIC as a function of the orders of the rows of each variable after the first."""
    spaces = zip(spaces_of(samples, options), samples, strict=True)
    first, *others = (s.kernel(s.scaled(x), s.scaled(x)) for s, x in spaces)
    first_mean, *other_means = (gram.mean(axis=1) for gram in (first, *others))

    def measure(orders: Sequence[np.ndarray]) -> float:
        product, means = first.copy(), [first_mean]
        for gram, mean, order in zip(others, other_means, orders, strict=True):
            product *= gram[order][:, order]
            means.append(mean[order])
        return from_means(product.mean(), np.array(means))

    return measure
