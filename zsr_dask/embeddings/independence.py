"""Tests of independence, by permuting blocks of rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from distributed import Client
from scipy.sparse import csr_array

from zsr_dask._checks import unknown_name
from zsr_dask.data.problem import Problem
from zsr_dask.embeddings.bags import TargetBags, sample_size
from zsr_dask.embeddings.dependence import Witness, as_variables, from_means, spaces_of
from zsr_dask.embeddings.embedders import options_for_each
from zsr_dask.embeddings.permutations import (
    PROBLEM_BLOCKS,
    PermutationResult,
    check_blocks,
    check_permutations,
    draw_orders,
    pvalue,
)
from zsr_dask.embeddings.spaces import Options
from zsr_dask.kernels.features import FeatureMap

# Permuting this many groups of rows is as valid as permuting each row, and as powerful. It costs
# one product for each pair of groups, however many permutations there are.
_GROUPS = 32
# The exact test reorders a Gram matrix for each permutation.
_EXACT_ROWS = 2000
_HELD = 2**22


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
    """Test whether a list of variables is jointly independent. See `hsic_test`."""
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
    size = _group_size(n, block_size or 1)
    orders = [draw_orders(n // size, n_permutations, rng) for _ in samples[1:]]
    # Independent rows are grouped at random, in case they were sorted.
    rows = rng.permutation(n) if block_size is None else np.arange(n)
    if len(samples) == 2 and not options[0].exact:
        spaces = spaces_of(samples, options)
        x, y = (_centered(s(sample[rows])) for s, sample in zip(spaces, samples, strict=True))
        statistics = _squared_products(x, y, size, orders[0]) / n**2
    else:
        measure = (_exact if options[0].exact else Witness.on)(samples, options)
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
    found = np.array(bags.total(partial(_scan, spaces, columns, times, size, orders)))
    squares, pairs = found[:, 0], found[:, 1]
    # Gaps make the number of pairs vary with the order. An order that leaves none shows nothing.
    scaled = squares.sum(axis=0) / pairs.sum(axis=0).clip(1)
    statistic = (squares[:, 0] / pairs[:, 0]).sum() / pairs[:, 0].sum()
    return PermutationResult(float(statistic), pvalue(scaled[pairs.sum(axis=0) > 0.5]))


def _scan(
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
