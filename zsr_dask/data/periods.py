"""Means over local days and years, which count only if they have enough of their hours."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from zsr_dask._checks import check_choice, check_share, check_timezone
from zsr_dask.data.fold import Fold
from zsr_dask.data.time_groups import Runs

# The share of its times that a mean needs, as in the EU and US rules.
MIN_COVERAGE = 0.75
_UNITS = {"day": "D", "year": "Y"}
# However little of a year the folds test, its mean rests on no less than this.
_LEAST_OF_A_YEAR = pd.Timedelta("14D")


def local_time(time: pd.Index, timezone: str | None) -> pd.DatetimeIndex:
    """What the clocks showed at these UTC times."""
    if not isinstance(time, pd.DatetimeIndex):
        raise ValueError("Days, months and years need dates, but 'time' is a plain index.")
    check_timezone(timezone or "UTC")
    return time.tz_localize("UTC").tz_convert(timezone or "UTC").tz_localize(None)


def time_step(time: pd.Index) -> pd.Timedelta:
    """The commonest gap between dates."""
    gaps = time.sort_values().to_series().diff().mode()
    return gaps.iloc[0] if len(gaps) else pd.Timedelta("1h")


def group_sums(values: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """For each row, the sum over each group of columns, with NaN as 0."""
    members = csr_array(
        (np.ones(len(groups)), (groups, np.arange(len(groups)))), (count, len(groups))
    )
    return (members @ np.nan_to_num(values).T).T


@dataclass(frozen=True)
class Periods:
    """Each time's period, and the pairs that a mean needs: in one row, or a row per target.

    `begin` has the UTC time at which each period begins.
    """

    codes: Runs
    needed: np.ndarray
    begin: np.ndarray

    def means(self, start: int, values: np.ndarray) -> np.ndarray:
        """Over (target, period), for the targets from `start` on."""
        codes, size = self.codes.expand(), self.needed.shape[1]
        needed = self.needed if len(self.needed) == 1 else self.needed[start : start + len(values)]
        counts = group_sums(~np.isnan(values), codes, size)
        enough = counts >= np.maximum(needed - 1e-9, 1)
        return group_sums(values, codes, size) / np.where(enough, counts, np.nan)


def check_period(period: str | None, min_coverage: float) -> None:
    if period is not None:
        check_choice("period", period, _UNITS)
    check_share("min_coverage", min_coverage)


def periods(
    time: pd.Index,
    timezone: str | None,
    period: str,
    min_coverage: float,
    folds: Sequence[Fold] = (),
    n_targets: int = 1,
    step: pd.Timedelta | None = None,
) -> Periods:
    """With `folds`, a year needs its coverage only of the share of it that they test."""
    local = local_time(time, timezone).to_numpy()
    starts, codes = np.unique(local.astype(f"M8[{_UNITS[period]}]"), return_inverse=True)
    begin, end = (
        pd.DatetimeIndex(edge.astype("M8[s]")).tz_localize(
            timezone or "UTC", ambiguous=np.ones(len(edge), bool), nonexistent="shift_forward"
        )
        for edge in (starts, starts + 1)
    )
    step = step or time_step(time)
    needed = min_coverage * np.round(((end - begin) / step).to_numpy())[None]
    if folds and period == "year":
        least = np.minimum(_LEAST_OF_A_YEAR / step, needed)
        needed = np.maximum(needed * _tested_shares(folds, n_targets, codes), least)
    return Periods(Runs.of(codes), needed, begin.tz_convert(None).to_numpy())


def _tested_shares(folds: Sequence[Fold], n_targets: int, codes: np.ndarray) -> np.ndarray:
    """Over (target, period). Targets that are tested in the same folds share the work."""
    member = np.zeros((n_targets, len(folds)), bool)
    for number, fold in enumerate(folds):
        member[fold.test_targets, number] = True
    patterns, pattern = np.unique(member, axis=0, return_inverse=True)
    shares = []
    for own in patterns:
        tested = np.zeros(len(codes))
        for fold in compress(folds, own):
            tested[fold.test_times] = 1
        shares.append(np.bincount(codes, tested) / np.bincount(codes))
    return np.array(shares)[pattern.ravel()]
