"""Which part of the year a record covers. Its weather stands for that part alone."""

from functools import partial

import numpy as np
import pandas as pd

from zsr_dask.cluster.executor import Executor
from zsr_dask.data.loading import scan_features
from zsr_dask.data.problem import Problem

_SEASONS, _LEAST_OVERLAP = 24, 0.7


def seasons(problem: Problem, executor: Executor) -> np.ndarray:
    """Each target's complete rows in each half month, or in each 24th of a plain index."""
    time = problem.time
    if isinstance(time, pd.DatetimeIndex):
        season = (time.day_of_year.to_numpy() - 1) * _SEASONS // 366
    else:
        season = np.argsort(np.argsort(time)) * _SEASONS // len(time)
    return np.array(scan_features(problem, partial(_count, season), executor, times=True))


def _count(season: np.ndarray, rows: np.ndarray, times: np.ndarray) -> np.ndarray:
    return np.bincount(season[times], minlength=_SEASONS)


def lopsided(counts: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Which records are spread over the seasons unlike the usual one. Scattered gaps are harmless.

    >>> lopsided(np.array([[5, 5], [9, 1], [0, 0]]), np.array([20, 20])).tolist()
    [False, True, False]
    """
    rows = counts.sum(axis=1)
    overlap = np.minimum(counts / np.maximum(rows, 1)[:, None], usual / usual.sum()).sum(axis=1)
    return (overlap < _LEAST_OVERLAP) & (rows > 0)
