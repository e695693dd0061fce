"""Lengths of time in a fold: the blocks that time is dealt in, and the gap around a test."""

from datetime import timedelta
from numbers import Integral

import numpy as np
import pandas as pd

from zsr_dask._checks import check_count

# A duration such as "3D", or a number of steps.
Length = str | timedelta | int


def time_blocks(time: pd.Index, length: Length | None) -> np.ndarray:
    """The number of each time's block, counting the blocks that hold any time from 0."""
    if length is None:
        length = "7D" if isinstance(time, pd.DatetimeIndex) else 1
    clock, ticks = _clock(time, "time_block", length, least=1)
    return pd.factorize(clock // ticks, sort=True)[0]


def beyond_gap(time: pd.Index, train: np.ndarray, test: np.ndarray, gap: Length) -> np.ndarray:
    """The training times that are more than `gap` from every test time."""
    clock, ticks = _clock(time, "gap", gap, least=0)
    tested, trained = np.sort(clock[test]), clock[train]
    near = tested.searchsorted(trained + ticks, "right") - tested.searchsorted(trained - ticks)
    if near.all():
        raise ValueError(
            f"A gap of {gap!r} leaves no time to train on. Use a shorter gap or longer time_block."
        )
    return train[near == 0]


def _clock(time: pd.Index, name: str, length: Length, least: int) -> tuple[np.ndarray, int]:
    """Each time since the first, and the length, as whole numbers of one unit."""
    if isinstance(length, Integral) and not isinstance(length, np.timedelta64):
        ranks = np.arange(len(time)) if time.is_monotonic_increasing else time.argsort().argsort()
        return ranks, check_count(name, length, least)
    if not isinstance(time, pd.DatetimeIndex):
        raise ValueError(f"time is a plain index, so {name} must count steps, not {length!r}.")
    try:
        # Pandas would take a bare number for nanoseconds.
        bare = isinstance(length, float) or str(length).isdigit()
        duration = pd.NaT if bare else pd.Timedelta(length)
    except ValueError:
        duration = pd.NaT
    if not duration >= pd.Timedelta(seconds=least):
        raise ValueError(f"{name} must be a duration such as '7D' or '12h', not {length!r}.")
    tick = pd.Timedelta(microseconds=1)
    return np.asarray((time - time.min()) // tick), duration // tick
