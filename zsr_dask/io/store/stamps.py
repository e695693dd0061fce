"""Sorted integer time stamps, small enough to travel in every task."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Stamps:
    """Stamps as runs of equal steps: a regular axis of any length is four numbers.

    >>> Stamps.pack(np.array([5, 7, 9, 20])).unpack().tolist()
    [5, 7, 9, 20]
    """

    steps: np.ndarray
    repeats: np.ndarray

    @classmethod
    def pack(cls, stamps: np.ndarray) -> "Stamps":
        steps = np.diff(stamps, prepend=0)
        starts = np.flatnonzero(np.diff(steps, prepend=steps[:1] - 1))
        return cls(steps[starts], np.diff(starts, append=len(steps)))

    def unpack(self) -> np.ndarray:
        return np.repeat(self.steps, self.repeats).cumsum()


def spell(stamp: int, dated: bool = True) -> str:
    """A stamp for a message: seconds since 1970, or a position on a plain index."""
    if not dated:
        return f"time {stamp}"
    return f"{np.datetime64(int(stamp), 's')} UTC".replace("T", " ", 1).replace(":00 UTC", " UTC")
