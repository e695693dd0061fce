"""Zero-shot folds: each tests on targets and times that its training never saw."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from datetime import timedelta
from itertools import cycle, product
from numbers import Integral

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from zsr_dask._checks import check_choice, check_count, check_number
from zsr_dask.data.problem import Fold, Problem
from zsr_dask.data.sites import check_coordinates, distances, positions, read_side

# A duration such as "3D", or a number of steps.
Length = str | timedelta | int


# The positions to train on and to test on, along one dimension.
Sides = tuple[np.ndarray, np.ndarray]


class Splitter(ABC):
    """A rule for making folds, of a whole problem or of one training set in it."""

    def split(self, problem: Problem) -> list[Fold]:
        """The folds of a problem, supposing that every target has readings."""
        return self._split(problem, np.arange(len(problem.targets)), np.arange(len(problem.time)))

    @abstractmethod
    def _split(self, problem: Problem, targets: np.ndarray, times: np.ndarray) -> list[Fold]:
        """The folds of some of a problem's targets and times."""

    @property
    def _has_narrow_tests(self) -> bool:
        """Whether one short-lived station is enough to leave a test block without rows."""
        return False

    def _inner(self, targets: int) -> "Splitter":
        """The folds to tune on inside a training set of that many targets, if none are given."""
        return ZeroShotKFold(int(np.clip(targets, 2, 3)))

    def _inner_split(self, problem: Problem, targets: np.ndarray, times: np.ndarray) -> list[Fold]:
        return self._inner(_count_places(problem, targets))._split(problem, targets, times)


@dataclass(frozen=True)
class ZeroShotKFold(Splitter):
    """Deal the targets and the blocks of time at random into `n_splits` groups each.

    Fold j tests on group j of the targets at group j of the times, and trains on the other targets
    at the other times. Time is dealt in blocks because neighbouring hours are nearly copies.
    Instruments at one place always go into one group.

    Parameters
    ----------
    n_splits : int
        The number of folds.
    time_block : str, timedelta, int or None
        A duration such as "3D", or a number of steps. None is a week, or for a plain index a row.
        "all" holds out whole targets, and trains and tests at all times, as an assessment does.
    seed : int
        Fixes the deal.
    gap : str, timedelta or int
        Times no further than this from a test time are left out of that fold's training.
    forward : bool
        Train on the past only. The blocks are cut into `n_splits` + 1 spans in order, and each
        span after the first is tested on, with those before it to train on.
    all_pairs : bool
        Test every group of targets at every group of times. Then each reading gets one out-of-fold
        prediction, but for the first span if `forward`.
    n_repeats : int
        How many times to deal afresh.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> problem = zsr.Problem(zsr.synthetic_network(n_targets=4, days=21), "NO2", ["rain"])
    >>> cv = ZeroShotKFold(2, time_block="3D", gap="6h")
    >>> zsr.cross_validate(zsr.MPLC(loss="squared"), problem, cv=cv).folds.test_targets.tolist()
    [2, 2]
    """

    n_splits: int = 3
    time_block: Length | None = None
    seed: int = 0
    _: KW_ONLY
    gap: Length = 0
    forward: bool = False
    all_pairs: bool = False
    n_repeats: int = 1

    def __post_init__(self) -> None:
        check_count("n_splits", self.n_splits, least=2)
        check_count("seed", self.seed, least=0)
        check_count("n_repeats", self.n_repeats, least=1)
        check_choice("value of forward", self.forward, [True, False])
        check_choice("value of all_pairs", self.all_pairs, [True, False])
        if self._keeps_all_times and (self.gap or self.forward):
            raise ValueError("time_block='all' holds out no times, so it takes no gap or forward.")

    @property
    def _keeps_all_times(self) -> bool:
        return isinstance(self.time_block, str) and self.time_block.casefold() == "all"

    def _split(self, problem: Problem, targets: np.ndarray, times: np.ndarray) -> list[Fold]:
        rng, folds = np.random.default_rng(self.seed), []
        for _ in range(self.n_repeats):
            target_rng, time_rng = rng.spawn(2)
            where = self._target_sides(problem, targets, target_rng)
            when = self._time_sides(problem, times, time_rng)
            pairs = product(where, when) if self.all_pairs else zip(where, cycle(when))
            folds += [Fold(w[0], t[0], w[1], t[1]) for w, t in pairs]
        return folds

    def _target_sides(
        self, problem: Problem, targets: np.ndarray, rng: np.random.Generator
    ) -> list[Sides]:
        if (count := _count_places(problem, targets)) < (k := self.n_splits):
            raise ValueError(
                f"{k} folds need at least {k} targets with readings, and there are {count}. "
                "Use fewer folds, or more targets."
            )
        return _held_out(targets, deal(_label_ranks(problem), targets, k, rng), k)

    def _time_sides(
        self, problem: Problem, times: np.ndarray, rng: np.random.Generator
    ) -> list[Sides]:
        if problem._inputs.timeless or self._keeps_all_times:
            return [(times, times)]
        k, blocks = self.n_splits, time_blocks(problem.time, self.time_block)
        present = np.bincount(blocks[times]) > 0
        if (count := present.sum()) < (spans := k + self.forward):
            raise ValueError(
                f"{k} folds need at least {spans} blocks of time, and there are {count}. Use a "
                "shorter time_block, as in ZeroShotKFold(time_block='1D'), or more data."
            )
        if self.forward:
            span = (present.cumsum() - 1)[blocks[times]] * spans // count
            sides = [(times[span < j], times[span == j]) for j in range(1, spans)]
        else:
            sides = _held_out(times, deal(blocks, times, k, rng), k)
        if not self.gap:
            return sides
        return [(beyond_gap(problem.time, train, test, self.gap), test) for train, test in sides]

    @property
    def _has_narrow_tests(self) -> bool:
        return self.all_pairs or isinstance(self, LeaveOneTargetOut)

    def _inner(self, targets: int) -> Splitter:
        return replace(self, n_splits=int(np.clip(targets, 2, 3)), all_pairs=False, n_repeats=1)


@dataclass(frozen=True)
class LeaveOneTargetOut(ZeroShotKFold):
    """As `ZeroShotKFold`, but each target is a group of its own: the most that training can keep.

    `n_splits` counts the groups of time, which the targets take in turn. Tuning uses k folds.

    Parameters
    ----------
    time_block, seed, gap, forward, all_pairs, n_repeats : as for `ZeroShotKFold`

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> problem = zsr.Problem(zsr.synthetic_network(n_targets=4, days=21), "NO2", ["rain"])
    >>> cv = LeaveOneTargetOut()
    >>> zsr.cross_validate(zsr.MPLC(loss="squared"), problem, cv=cv).folds.test_targets.tolist()
    [1, 1, 1, 1]
    """

    def _target_sides(
        self, problem: Problem, targets: np.ndarray, rng: np.random.Generator
    ) -> list[Sides]:
        if (count := _count_places(problem, targets)) < 2:
            raise ValueError("Leaving one target out needs at least 2 targets with readings.")
        return _held_out(targets, pd.factorize(_label_ranks(problem)[targets], sort=True)[0], count)

    def _inner(self, targets: int) -> Splitter:
        return ZeroShotKFold(**vars(self))._inner(targets)


def _count_places(problem: Problem, targets: np.ndarray) -> int:
    return len(np.unique(problem._places[targets]))


def _label_ranks(problem: Problem) -> np.ndarray:
    """A number for each target's place. It goes by label, so that their order changes no fold."""
    ranks = pd.Series(problem.targets.astype(str).argsort().argsort())
    return pd.factorize(ranks.groupby(problem._places).transform("min"), sort=True)[0]


def _held_out(members: np.ndarray, group: np.ndarray, k: int) -> list[Sides]:
    return [(members[group != j], members[group == j]) for j in range(k)]


class PredefinedFolds(Splitter):
    """Folds from a whole number for each target and for each time.

    Fold j tests on the targets numbered j at the times numbered j. A negative number is never
    tested, and always trained on.

    Parameters
    ----------
    target_fold, time_fold : those numbers, in the order of the problem's targets and times
        `target_fold` may instead name a variable over `target`, of such numbers or of text.
        Without a `time_fold`, whole targets are held out, and all times are trained and tested on.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> problem = zsr.Problem(zsr.synthetic_network(n_targets=4, days=21), "NO2", ["rain"])
    >>> cv = PredefinedFolds([0, 0, 1, -1], np.arange(504) // 24 % 2)
    >>> zsr.cross_validate(zsr.MPLC(loss="squared"), problem, cv=cv).folds.test_targets.tolist()
    [2, 1]
    """

    def __init__(self, target_fold: ArrayLike | str, time_fold: ArrayLike | None = None) -> None:
        self.target_fold: np.ndarray | str = (
            target_fold
            if isinstance(target_fold, str)
            else _fold_numbers("target_fold", target_fold)
        )
        self.time_fold = None if time_fold is None else _fold_numbers("time_fold", time_fold)

    def __repr__(self) -> str:
        times = "" if self.time_fold is None else f", <{len(self.time_fold)} times>"
        if isinstance(self.target_fold, str):
            return f"PredefinedFolds({self.target_fold!r}{times})"
        return f"PredefinedFolds(<{len(self.target_fold)} targets>{times})"

    def _target_numbers(self, problem: Problem) -> np.ndarray:
        if not isinstance(name := self.target_fold, str):
            return name
        values = read_side(problem.data, [name])[name]
        if values.dtype.kind == "f":
            return _fold_numbers(repr(name), values)
        return pd.factorize(values, sort=True)[0]

    def _split(self, problem: Problem, targets: np.ndarray, times: np.ndarray) -> list[Fold]:
        time_fold = np.full(len(problem.time), -1) if self.time_fold is None else self.time_fold
        target_fold = self._target_numbers(problem)
        given = len(target_fold), len(time_fold)
        if given != (shape := (len(problem.targets), len(problem.time))):
            raise ValueError(f"The problem has (targets, times) = {shape}, but the folds {given}.")
        folds = paired_folds(targets, target_fold[targets], times, time_fold[times])
        if self.time_fold is None:
            folds = [replace(fold, test_times=times) for fold in folds]
        if not folds:
            raise ValueError("No target and no time has a fold number of 0 or more.")
        return folds


def _fold_numbers(name: str, values: ArrayLike) -> np.ndarray:
    numbers = np.asarray(values)
    if numbers.ndim != 1 or numbers.dtype.kind not in "iuf" or (numbers % 1 != 0).any():
        raise ValueError(f"{name} must be a one-dimensional array of whole numbers.")
    return numbers.astype(int)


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


@dataclass(frozen=True, kw_only=True)
class SpatialKFold(ZeroShotKFold):
    """As `ZeroShotKFold`, but each group of targets is a cluster of neighbours, by k-means.

    Parameters
    ----------
    coordinates : names of variables over `target`
        They need not be side information.
    buffer : float
        Targets nearer than this to a test target are left out of that fold's training.
    geographic : bool
        If true the coordinates are longitude and latitude in degrees, and `buffer` is in km along
        the Earth. If not they are plane coordinates, and `buffer` is in their unit.
    n_splits, time_block, seed, gap, forward, all_pairs, n_repeats : as for `ZeroShotKFold`

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> problem = zsr.Problem(zsr.synthetic_network(n_targets=6, days=21), "NO2", ["rain"])
    >>> cv = SpatialKFold(2, coordinates=("lon", "lat"))
    >>> len(zsr.cross_validate(zsr.MPLC(loss="squared"), problem, cv=cv).folds)
    2
    """

    coordinates: Sequence[str] = ("lon", "lat")
    buffer: float = 0.0
    geographic: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("buffer", self.buffer, zero=True)
        check_choice("value of geographic", self.geographic, [True, False])
        check_coordinates(self.coordinates, self.geographic)

    def _target_sides(
        self, problem: Problem, targets: np.ndarray, rng: np.random.Generator
    ) -> list[Sides]:
        points = positions(problem.data.isel(target=targets), self.coordinates, self.geographic)
        # Sorted, so that the order of a Dataset's targets changes no fold.
        centres = pd.DataFrame(points).groupby(problem._places[targets]).transform("mean")
        places, place = np.unique(centres.to_numpy(), axis=0, return_inverse=True)
        if len(places) < (k := self.n_splits):
            raise ValueError(
                f"{k} spatial folds need targets with readings at {k} different places, and there "
                f"are {len(places)}. Use fewer folds."
            )
        from sklearn.cluster import KMeans  # Slow to import, and needed nowhere else.

        means = KMeans(k, n_init=10, random_state=int(rng.integers(2**31)))
        cluster = means.fit_predict(places)[place.ravel()]
        sides = []
        for tested in cluster == np.arange(k)[:, None]:
            distance = distances(points, points[tested], self.geographic).min(axis=1)
            if not (trained := ~tested & (distance >= self.buffer)).any():
                raise ValueError(
                    f"A buffer of {self.buffer:g} leaves a fold no target to train on: the "
                    f"furthest is {distance.max():.3g} away. Use a smaller buffer or more folds."
                )
            sides.append((targets[trained], targets[tested]))
        return sides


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
