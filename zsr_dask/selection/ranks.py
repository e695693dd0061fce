"""Comparing methods over several data sets by their ranks: Friedman's test and Nemenyi's."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats


class Friedman(NamedTuple):
    """A small `pvalue` says that the methods do not all rank alike."""

    statistic: float
    pvalue: float


def rank(errors: pd.DataFrame) -> pd.DataFrame:
    """The ranks within each row, from 1 for the lowest. Ties share their mean rank."""
    # Digits beyond these are rounding, which may differ with the number of workers.
    rounded = errors.map(lambda value: float(f"{value:.9g}"))
    ranks = stats.rankdata(rounded, axis=1, nan_policy="propagate")
    return pd.DataFrame(ranks, errors.index, errors.columns)


def friedman(ranks: np.ndarray) -> Friedman:
    """The test on (data set, method) ranks. It is NaN with fewer than two of either."""
    if min(ranks.shape) < 2:
        return Friedman(np.nan, np.nan)
    if np.ptp(ranks) == 0:
        return Friedman(0.0, 1.0)
    if ranks.shape[1] == 2:
        # SciPy wants three methods. For two, the statistic is the χ² of their wins.
        result = stats.chisquare((ranks == 1).sum(axis=0))
    else:
        result = stats.friedmanchisquare(*ranks.T)
    return Friedman(float(result.statistic), float(result.pvalue))


def critical_difference(methods: int, data_sets: int, alpha: float) -> float:
    """The least difference of two mean ranks that Nemenyi's test calls significant.

    >>> round(critical_difference(6, 6, 0.05), 2)
    3.08
    """
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, such as 0.05, not {alpha!r}.")
    if min(methods, data_sets) < 2:
        return np.nan
    q = stats.studentized_range.ppf(1 - alpha, methods, np.inf) / np.sqrt(2)
    return float(q * np.sqrt(methods * (methods + 1) / (6 * data_sets)))


def cliques(mean_ranks: np.ndarray, difference: float) -> list[tuple[int, int]]:
    """The first and last of each longest run of sorted mean ranks that the test cannot tell apart.

    >>> cliques(np.array([1.0, 1.5, 2.2, 4.0]), 1.0)
    [(0, 1), (1, 2)]
    """
    lasts, firsts = np.unique(mean_ranks.searchsorted(mean_ranks + difference) - 1, True)
    return [(int(a), int(b)) for a, b in zip(firsts, lasts, strict=True) if a < b]
