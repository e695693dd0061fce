"""The periods of air-quality law, the data capture that each needs, and limits on them.

Days, months and years are in local standard time, as in 40 CFR Part 50 (Appendices N and S), so a
day always has 24 hours. A mean needs 75% of its readings, and a year 85% (Directive (EU) 2024/2881,
Annex V). A sampler that runs every few days needs those shares of its schedule.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from zsr_dask._checks import (
    check_choice,
    check_share,
    check_timezone,
    listed,
    listing,
    unknown_name,
)
from zsr_dask.solvers.blocks import Runs

MIN_COVERAGE, YEAR_COVERAGE = 0.75, 0.85
# Each period's name, and what its values are called.
PERIODS = {
    "hour": "reading",
    "day": "daily mean",
    "max8h": "daily maximum 8-hour mean",
    "month": "monthly mean",
    "year": "annual mean",
}
_UNITS = {"hour": "h", "day": "D", "max8h": "D", "month": "M", "year": "Y"}
_HOUR, _WINDOW = pd.Timedelta("1h"), pd.Timedelta("8h")
_LONGEST_STEP = {"day": "1D", "max8h": "8h", "month": "31D", "year": "92D"}
# However little of a year the folds test, its mean rests on this much, and on every season.
_LEAST_OF_A_YEAR, _LEAST_OF_A_QUARTER = pd.Timedelta("14D"), pd.Timedelta("2D")
# Samplers run as seldom as every twelfth day. It takes a few samples to show a schedule.
_SPARSEST_SCHEDULE, _LEAST_ON_SCHEDULE = pd.Timedelta("12D"), 4


def counted_in(period: str) -> str:
    """What a count of exceedances is a count of."""
    return {"hour": "readings", "max8h": "days"}.get(period, f"{period}s")


def local_time(time: pd.Index, timezone: str | None) -> pd.DatetimeIndex:
    """What the clocks showed at these UTC times."""
    if not isinstance(time, pd.DatetimeIndex):
        raise ValueError("Days, months and years need dates, but 'time' is a plain index.")
    check_timezone(timezone or "UTC")
    return time.tz_localize("UTC").tz_convert(timezone or "UTC").tz_localize(None)


def time_step(time: pd.Index) -> pd.Timedelta:
    """The commonest gap between dates."""
    gaps, counts = np.unique(np.diff(np.sort(time.values)), return_counts=True)
    return pd.Timedelta(gaps[counts.argmax()] if len(gaps) else "1h")


def group_sums(values: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """For each row, the sum over each group of columns, with NaN as 0."""
    members = csr_array(
        (np.ones(len(groups)), (groups, np.arange(len(groups)))), (count, len(groups))
    )
    return (members @ np.where(np.isnan(values), 0, values).T).T


def standard_offset(time: pd.Index, timezone: str | None) -> np.timedelta64:
    """How far local standard time is ahead of UTC: the lesser of January's and July's offsets."""
    year = pd.Timestamp(time[len(time) // 2]).year
    seasons = pd.DatetimeIndex([f"{year}-01-15", f"{year}-07-15"])
    return (local_time(seasons, timezone) - seasons).min().to_timedelta64().astype("m8[s]")


def lacks(period: str, step: pd.Timedelta | None) -> str | None:
    """Why times with this step have no such period, if they have none. An index has no step."""
    if period == "hour":
        return None
    if step is None:
        return f"A {PERIODS[period]} needs dates, but 'time' is a plain index."
    if step > pd.Timedelta(_LONGEST_STEP[period]):
        return f"Readings every {step / _HOUR:g} hours have no {PERIODS[period]}."
    return None


def periods_in(step: pd.Timedelta, daily_peaks: bool = False) -> list[str]:
    """The periods whose values, as the law means them, readings at this step can give.

    Readings from one to six days apart are each of one day: its mean or, with `daily_peaks`, its
    greatest 8-hour mean.

    >>> periods_in(pd.Timedelta("3h")), periods_in(pd.Timedelta("3D"))
    (['day', 'max8h', 'month', 'year'], ['day', 'month', 'year'])
    """
    if pd.Timedelta("1D") <= step < pd.Timedelta("7D"):
        return ["max8h"] if daily_peaks else ["day", "month", "year"]
    return [name for name in PERIODS if step <= pd.Timedelta(_LONGEST_STEP.get(name, _HOUR))]


def step_of(time: pd.Index) -> pd.Timedelta | None:
    """The `time_step` of dates, or None for a plain index."""
    return time_step(time) if time.dtype.kind == "M" else None


def sampling_intervals(
    present: np.ndarray, time: np.ndarray, step: pd.Timedelta, groups: np.ndarray, count: int
) -> np.ndarray:
    """Over (series, group of times): every how many steps a sampler of daily values is due to run.

    That is the longest interval of which two thirds of the gaps between its samples are multiples,
    so samples that were missed or made up a day late do not hide it. With no schedule it is 1.

    >>> days = pd.date_range("2024", periods=30).to_numpy()
    >>> present = np.arange(30) % np.array([[1], [3]]) == 0
    >>> sampling_intervals(present, days, pd.Timedelta("1D"), np.zeros(30, int), 1).tolist()
    [[1], [3]]
    """
    intervals = np.ones((len(present), count), int)
    if step < pd.Timedelta("1D"):
        return intervals
    order = np.argsort(time)
    steps = np.round((time[order] - time.min()) / step.to_timedelta64()).astype(int)
    series, column = np.nonzero(present[:, order])
    cells = series * count + groups[order][column]
    same = cells[1:] == cells[:-1]
    gaps, cells = np.diff(steps[column])[same], cells[1:][same]
    least = np.maximum(2 / 3 * np.bincount(cells, minlength=intervals.size), _LEAST_ON_SCHEDULE)
    gaps, cells = gaps[gaps > 1], cells[gaps > 1]
    for interval in range(2, _SPARSEST_SCHEDULE // step + 1):
        on_schedule = np.bincount(cells[gaps % interval == 0], minlength=intervals.size)
        intervals[(on_schedule >= least).reshape(intervals.shape)] = interval
    return intervals


def resolution(time: pd.Index, timezone: str | None) -> str | None:
    """Whether values at these times are of "hours", "days", "months" or "years".

    Times that all fall at one time of day are days, and so on. One time or an index shows none.

    >>> resolution(pd.date_range("2024", periods=9, freq="3D"), None)
    'days'
    """
    if time.dtype.kind != "M" or len(time) < 2:
        return None
    for clock in local_time(time, timezone), pd.DatetimeIndex(time):
        if np.ptp((clock - clock.normalize()).to_numpy()) > np.timedelta64(0, "s"):
            continue
        if time_step(time) < pd.Timedelta("27D") or not (
            np.ptp(clock.day) <= 2 or clock.is_month_end.all()
        ):
            return "days"
        return "months" if np.ptp(clock.month) else "years"
    return "hours"


def check_period(period: str | None, min_coverage: float | None) -> None:
    if period is not None:
        check_choice("period", period, PERIODS)
    if min_coverage is not None:
        check_share("min_coverage", min_coverage)


class Periods:
    """The periods that some UTC times fall in. With no period, each time is its own.

    Parameters
    ----------
    step : the time that a value stands for; by default the usual gap between the times
    min_coverage : the share of its times that a period needs, in place of the law's
    tested : masks over (pattern, time) of the times that folds test, and each series' pattern
        A year then needs its data capture only of the share that was tested. Unless
        `min_coverage` is under 75%, that share must touch every quarter.

    Attributes
    ----------
    begin : the UTC time at which each period begins

    Examples
    --------
    >>> days = Periods("day", pd.date_range("2024-07-01", periods=48, freq="h"), "Europe/Madrid")
    >>> days.values(np.ones((1, 48))), str(days.begin[0])
    (array([[ 1.,  1., nan]]), '2024-06-30T23:00:00')
    """

    def __init__(
        self,
        period: str | None,
        time: pd.Index,
        timezone: str | None,
        *,
        step: pd.Timedelta | None = None,
        min_coverage: float | None = None,
        tested: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        check_period(period, min_coverage)
        self.period, self.timezone, self.step = period, timezone, step or step_of(time)
        if period and (why := lacks(period, self.step)):
            raise ValueError(why)
        self.time, self.begin = time.to_numpy(), time.to_numpy()
        self.are_times = not period or not self.step or (period == "hour" and self.step >= _HOUR)
        if self.are_times:
            return
        assert period
        assert self.step
        self._offset = standard_offset(time, timezone)
        # The stamp of a daily value names its date, and in summer is an hour before it begins.
        daily = self.step >= pd.Timedelta("1D")
        local = local_time(time, timezone).to_numpy() if daily else self.time + self._offset
        starts, codes = np.unique(local.astype(f"M8[{_UNITS[period]}]"), return_inverse=True)
        self.begin, self._codes = starts.astype("M8[s]") - self._offset, Runs.of(codes)
        in_law = YEAR_COVERAGE if period == "year" else MIN_COVERAGE
        self._share = in_law if min_coverage is None else min_coverage
        # Over (series, period), or with one row for all series: the count of a period with no gap.
        self._full = self._lengths(starts, starts + np.array(1, f"m8[{_UNITS[period]}]"))[None]
        if period == "year" and tested is not None:
            masks, pattern = tested
            quarters = 4 * codes + local.astype("M8[M]").astype(int) % 12 // 3
            self._full = self._tested_lengths(masks, quarters)[pattern]

    def _tested_lengths(self, masks: np.ndarray, quarters: np.ndarray) -> np.ndarray:
        """Over (mask, year): the year's steps, cut to the share that is tested.

        It is infinite, so that no readings are enough, where the mask leaves out a season.
        """
        assert self.step
        held = np.bincount(quarters, minlength=4 * len(self)).reshape(-1, 4)
        tested = group_sums(masks, quarters, held.size).reshape(len(masks), -1, 4)
        least = np.minimum(_LEAST_OF_A_YEAR / self.step / (self._share or 1), self._full)
        lengths = np.maximum(self._full * tested.sum(axis=2) / held.sum(axis=1), least)
        seasons = (tested >= np.minimum(held, _LEAST_OF_A_QUARTER / self.step)).all(axis=2)
        return np.where(seasons | (self._share < MIN_COVERAGE), lengths, np.inf)

    def __len__(self) -> int:
        return len(self.begin)

    def _lengths(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """How many steps each span holds."""
        return np.round((ends.astype("M8[s]") - starts.astype("M8[s]")) / self.step)

    @property
    def codes(self) -> np.ndarray:
        """The number of each time's period."""
        return np.arange(len(self.time)) if self.are_times else self._codes.expand()

    @property
    def dates(self) -> np.ndarray:
        """The local date on which each period begins."""
        return (self.begin + self._offset).astype("M8[D]").astype("M8[s]")

    def values(self, series: np.ndarray, first_target: int = 0) -> np.ndarray:
        """Each period's value, from values over (series, time). It is NaN if too many are NaN."""
        return self._peaks(series) if self.period == "max8h" else self.means(series, first_target)

    def means(self, series: np.ndarray, first_target: int = 0) -> np.ndarray:
        """As `values`, but the mean of a day where that gives its 8-hour peak."""
        if self.are_times:
            return series
        present = ~np.isnan(series)
        counts = group_sums(present, self.codes, len(self))
        enough = (counts > 0) & (self._capture(present, counts, first_target) >= self._share - 1e-9)
        return group_sums(series, self.codes, len(self)) / np.where(enough, counts, np.nan)

    def capture(self, series: np.ndarray, first_target: int = 0) -> np.ndarray:
        """Each period's data capture: the share of the values that were due which are not NaN."""
        present = ~np.isnan(series)
        if self.are_times:
            return present.astype(float)
        return self._capture(present, group_sums(present, self.codes, len(self)), first_target)

    def _capture(self, present: np.ndarray, counts: np.ndarray, first_target: int) -> np.ndarray:
        assert self.step
        full = self._full if len(self._full) == 1 else self._full[first_target:][: len(present)]
        intervals = sampling_intervals(present, self.time, self.step, self.codes, len(self))
        return np.minimum(counts * intervals / np.maximum(full, 1), 1)

    @cached_property
    def _windows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, "Periods"]:
        """The order of the times, each 8-hour window's start and stop in it, and their days.

        A window belongs to the day of its last hour, as in the EU's directives.
        """
        assert self.step
        order, window = np.argsort(self.time), _WINDOW.to_timedelta64()
        time = self.time[order]
        # A window may end at a time that has no reading, or that the axis lacks.
        ends = np.arange(time[0], time[-1] + window, self.step.to_timedelta64())
        start, stop = (np.searchsorted(time, edge, "right") for edge in (ends - window, ends))
        held = stop > start
        options = {"step": self.step, "min_coverage": self._share}
        days = Periods("day", pd.Index(ends[held]), self.timezone, **options)
        return order, start[held], stop[held], days

    def _peaks(self, series: np.ndarray) -> np.ndarray:
        assert self.step
        order, start, stop, days = self._windows
        series = series[:, order]
        sums, counts = (
            _window_sums(terms, start, stop) for terms in (np.nan_to_num(series), ~np.isnan(series))
        )
        means = sums / np.where(
            counts >= max(self._share * (_WINDOW / self.step), 1), counts, np.nan
        )
        peaks = np.fmax.reduceat(means, np.searchsorted(days.codes, np.arange(len(days))), axis=1)
        peaks[np.isnan(days.means(means))] = np.nan
        own = pd.Index(days.begin).get_indexer(self.begin)
        return np.where(own >= 0, peaks[:, own], np.nan)


def _window_sums(terms: np.ndarray, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
    """Term by term: the rounding of a running total would put a mean at a limit above it."""
    padded = np.pad(terms.astype(float), [(0, 0), (0, 1)])
    return np.add.reduceat(padded, np.column_stack([start, stop]).ravel(), axis=1)[:, ::2]


# One threshold or several, or those by the output's name.
Thresholds = float | Sequence[float] | Mapping[str, float | Sequence[float]] | None


@dataclass(frozen=True)
class Limit:
    """A value that the output should not pass over a period."""

    threshold: float
    period: str

    def __post_init__(self) -> None:
        check_choice("period", self.period, PERIODS)
        number = isinstance(self.threshold, Real) and not isinstance(self.threshold, bool)
        if not (number and np.isfinite(self.threshold)):
            raise ValueError(f"threshold must be one finite number, not {self.threshold!r}.")
        object.__setattr__(self, "threshold", float(self.threshold))

    def check(self, time: pd.Index) -> None:
        """Refuse times that have no such period."""
        if why := lacks(self.period, step_of(time)):
            raise ValueError(why)


def limits_of(outputs: Sequence[str], threshold: Thresholds, period: str) -> dict[str, list[Limit]]:
    """The limits of each output that has any.

    >>> limits_of(["NO2", "O3"], {"O3": 120}, "max8h")
    {'O3': [Limit(threshold=120.0, period='max8h')]}
    """
    if threshold is None:
        if period != "hour":
            raise ValueError(f"The period {period!r} is that of a threshold. Give one too.")
        return {}
    if not isinstance(threshold, Mapping):
        if len(outputs) > 1:
            raise ValueError(
                f"Say which of {listing(outputs)} a threshold is for: threshold="
                f"{{{outputs[0]!r}: 50}}, or --threshold {outputs[0]}=50."
            )
        threshold = {outputs[0]: threshold}
    for name in (name for name in threshold if name not in outputs):
        raise unknown_name("output", name, outputs)
    return {
        name: list(dict.fromkeys(Limit(one, period) for one in listed(own)))
        for name, own in threshold.items()
    }
