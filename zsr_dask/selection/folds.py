"""Zero-shot folds: each tests on targets and times that its training never saw."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import timedelta
from numbers import Integral

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from zsr_dask.data.problem import Problem
from zsr_dask.models.parameters import check_count


@dataclass(frozen=True, eq=False)
class Fold:
    """Positions along `problem.targets` and `problem.time`.

    Training is (train_targets × train_times), the test is (test_targets × test_times), and the two
    mixed blocks are discarded.
    """

    train_targets: np.ndarray
    train_times: np.ndarray
    test_targets: np.ndarray
    test_times: np.ndarray


class Splitter(ABC):
    """A rule for making folds, of a whole problem or of one training set in it."""

    def split(self, problem: Problem) -> list[Fold]:
        """The folds of a problem, supposing that every target has readings."""
        return self._split(problem, np.arange(len(problem.targets)), np.arange(len(problem.time)))

    @abstractmethod
    def _split(self, problem: Problem, targets: np.ndarray, times: np.ndarray) -> list[Fold]:
        """The folds of some of a problem's targets and times."""

    def _inner(self, targets: int) -> "Splitter":
        """The folds to tune on inside a training set of that many targets, if none are given."""
        return ZeroShotKFold(int(np.clip(targets, 2, 3)))


@dataclass(frozen=True)
class ZeroShotKFold(Splitter):
    """Deal the targets and the blocks of time at random into `n_splits` groups each.

    Fold j tests on group j of the targets at group j of the times, and trains on the other targets
    at the other times. Time is dealt in blocks because neighbouring hours are nearly copies.

    Parameters
    ----------
    n_splits : int
    time_block : str, timedelta, int or None
        A duration such as "3D", or a number of steps. None is a week, or for a plain index a row.
    seed : int
    """

    n_splits: int = 3
    time_block: str | timedelta | int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("n_splits", self.n_splits, least=2)
        check_count("seed", self.seed, least=0)

    def _split(self, problem: Problem, targets: np.ndarray, times: np.ndarray) -> list[Fold]:
        k = self.n_splits
        if len(targets) < k:
            raise ValueError(
                f"{k} folds need at least {k} targets with readings, and there are {len(targets)}. "
                "Use fewer folds, or more targets."
            )
        blocks = time_blocks(problem.time, self.time_block)
        if (count := np.count_nonzero(np.bincount(blocks[times]))) < k:
            raise ValueError(
                f"{k} folds need at least {k} blocks of time, and there are {count}. Use a shorter "
                "time_block, as in ZeroShotKFold(time_block='1D'), or more data."
            )
        # By label, so that the order of a Dataset's targets changes no fold.
        ranks = problem.targets.astype(str).argsort().argsort()
        target_rng, time_rng = np.random.default_rng(self.seed).spawn(2)
        target_fold, time_fold = (
            deal(ranks, targets, k, target_rng),
            deal(blocks, times, k, time_rng),
        )
        return paired_folds(targets, target_fold, times, time_fold)

    def _inner(self, targets: int) -> Splitter:
        return ZeroShotKFold(int(np.clip(targets, 2, 3)), self.time_block, self.seed)


class PredefinedFolds(Splitter):
    """Folds from a whole number for each target and for each time.

    Fold j tests on the targets numbered j at the times numbered j. A negative number is never
    tested, and always trained on.
    """

    def __init__(self, target_fold: ArrayLike, time_fold: ArrayLike) -> None:
        self.target_fold = _fold_numbers("target_fold", target_fold)
        self.time_fold = _fold_numbers("time_fold", time_fold)

    def __repr__(self) -> str:
        return f"PredefinedFolds(<{len(self.target_fold)} targets>, <{len(self.time_fold)} times>)"

    def _split(self, problem: Problem, targets: np.ndarray, times: np.ndarray) -> list[Fold]:
        given = len(self.target_fold), len(self.time_fold)
        if given != (shape := (len(problem.targets), len(problem.time))):
            raise ValueError(f"The problem has (targets, times) = {shape}, but the folds {given}.")
        folds = paired_folds(targets, self.target_fold[targets], times, self.time_fold[times])
        if not folds:
            raise ValueError("No target and no time has a fold number of 0 or more.")
        return folds


def _fold_numbers(name: str, values: ArrayLike) -> np.ndarray:
    numbers = np.asarray(values)
    if numbers.ndim != 1 or numbers.dtype.kind not in "iuf" or (numbers % 1 != 0).any():
        raise ValueError(f"{name} must be a one-dimensional array of whole numbers.")
    return numbers.astype(int)


def time_blocks(time: pd.Index, length: str | timedelta | int | None) -> np.ndarray:
    """The number of each time's block, counting the blocks that hold any time from 0."""
    dated = isinstance(time, pd.DatetimeIndex)
    if length is None:
        length = "7D" if dated else 1
    if isinstance(length, Integral):
        ranks = np.arange(len(time)) if time.is_monotonic_increasing else time.argsort().argsort()
        return ranks // check_count("time_block", length, least=1)
    if not dated:
        raise ValueError(f"time is a plain index, so time_block must count steps, not {length!r}.")
    try:
        duration = pd.Timedelta(length)
    except ValueError:
        duration = pd.NaT
    if not duration >= pd.Timedelta(seconds=1):
        raise ValueError(f"time_block must be a duration such as '7D' or '12h', not {length!r}.")
    return pd.factorize((time - time.min()) // duration, sort=True)[0]


def deal(units: np.ndarray, members: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """A fold for each member, from its unit. Folds get equally many units, give or take one."""
    # One shuffle of all units serves every subset, which keeps nested folds to few time groups.
    order = rng.permutation(units.max() + 1)
    present = order[np.bincount(units[members], minlength=len(order))[order] > 0]
    fold = np.empty(len(order), int)
    fold[present] = np.arange(len(present)) % k
    return fold[units[members]]


def paired_folds(
    targets: np.ndarray, target_fold: np.ndarray, times: np.ndarray, time_fold: np.ndarray
) -> list[Fold]:
    """For each number j, the fold that tests targets j at times j."""
    return [
        Fold(
            targets[target_fold != j],
            times[time_fold != j],
            targets[target_fold == j],
            times[time_fold == j],
        )
        for j in np.union1d(pd.unique(target_fold), pd.unique(time_fold))
        if j >= 0
    ]


def check_splitter(name: str, splitter: object) -> None:
    if splitter is not None and not isinstance(splitter, Splitter):
        raise TypeError(f"{name} must be folds such as ZeroShotKFold(3), not {splitter!r}.")
