"""The periods of air-quality limits: the hour, the daily mean, the daily maximum 8-hour mean."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from zsr_dask._archive import archived
from zsr_dask.data.features import Columns, Feature
from zsr_dask.data.periods import MIN_COVERAGE, Periods, periods, time_step

# Each period's name, and what its values are called.
PERIODS = {"hour": "reading", "day": "daily mean", "max8h": "daily maximum 8-hour mean"}
_WINDOW, _DAY = 8 * 3600, 24 * 3600


def counted_in(period: str) -> str:
    """What a count of exceedances is a count of."""
    return "readings" if period == "hour" else "days"


@archived("Clock")
@dataclass(frozen=True)
class Clock(Feature):
    """The time as a column, by which a model that is given rows can put them into days.

    It counts seconds in UTC, and `step` is the usual gap. A plain index has no step.
    """

    step: int | None
    predictive = False

    @classmethod
    def of(cls, time: pd.Index) -> "Clock":
        return cls(max(1, int(time_step(time).total_seconds())) if time.dtype.kind == "M" else None)

    @property
    def sources(self) -> tuple[str, ...]:
        return ()

    @property
    def names(self) -> tuple[str, ...]:
        return ("(clock)",)

    def derive(self, columns: Columns, time: pd.Index) -> list[np.ndarray]:
        dated = isinstance(time, pd.DatetimeIndex)
        return [time.as_unit("s").asi8.astype(float) if dated else time.to_numpy(float)]

    def lacks(self, period: str) -> str | None:
        """Why such times have no such period, if they have none."""
        if period == "hour":
            return None
        if self.step is None:
            return f"A {PERIODS[period]} needs dates, but 'time' is a plain index."
        if self.step > (_DAY if period == "day" else _WINDOW):
            return f"Readings every {self.step / 3600:g} hours have no {PERIODS[period]}."
        return None

    def days(self, period: str, time: pd.Index, timezone: str | None) -> "Days":
        """The days of other times, which must be about as frequent as this clock's."""
        other = Clock.of(time)
        if why := self.lacks(period) or other.lacks(period):
            raise ValueError(why)
        assert self.step
        assert other.step
        if other.step * MIN_COVERAGE > self.step:
            raise ValueError(
                f"The data has a time every {other.step / 3600:g} hours, and training had one "
                f"every {self.step / 3600:g}, so no day is complete. Interpolate the features."
            )
        return Days(time.to_numpy(), timezone, min(self.step, other.step))


class Days:
    """The local days that some UTC times fall in. Values are (series, time), NaN where missing."""

    def __init__(self, time: np.ndarray, timezone: str | None, step: int) -> None:
        self._ticks, self._timezone, self._step = time.astype("M8[s]").astype(int), timezone, step
        self._days = self._of(self._ticks)
        self.begin = self._days.begin

    def _of(self, ticks: np.ndarray) -> Periods:
        time, step = pd.Index(ticks.astype("M8[s]")), pd.Timedelta(seconds=self._step)
        return periods(time, self._timezone, "day", MIN_COVERAGE, step=step)

    def values(self, period: str, readings: np.ndarray) -> np.ndarray:
        """Over (series, day): the mean, or for "max8h" the greatest 8-hour mean."""
        return self._days.means(0, readings) if period == "day" else self._peaks(readings)

    def _peaks(self, readings: np.ndarray) -> np.ndarray:
        """A window belongs to the day of its last hour, as in Directive 2008/50/EC, Annex VII."""
        order = np.argsort(self._ticks)
        ticks, readings = self._ticks[order], readings[:, order]
        # A window may end at a time that has no reading, or that the axis lacks.
        ends = np.arange(ticks[0], ticks[-1] + _WINDOW, self._step)
        start, stop = (np.searchsorted(ticks, edge, "right") for edge in (ends - _WINDOW, ends))
        held = stop > start
        sums, counts = (
            _window_sums(terms, start[held], stop[held])
            for terms in (np.nan_to_num(readings), ~np.isnan(readings))
        )
        means = sums / np.where(counts >= MIN_COVERAGE * _WINDOW / self._step, counts, np.nan)
        days = self._of(ends[held])
        codes = days.codes.expand()
        # Where clocks go back at midnight, a day's hours are not all in one run.
        by_day = np.argsort(codes, kind="stable")
        firsts = np.searchsorted(codes[by_day], np.arange(len(days.begin)))
        peaks = np.fmax.reduceat(means[:, by_day], firsts, axis=1)
        peaks[np.isnan(days.means(0, means))] = np.nan
        return pd.DataFrame(peaks, columns=days.begin).reindex(columns=self.begin).to_numpy()


def _window_sums(terms: np.ndarray, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
    """Term by term: the rounding of a running total would put a mean at a limit above it."""
    padded = np.pad(terms.astype(float), [(0, 0), (0, 1)])
    return np.add.reduceat(padded, np.column_stack([start, stop]).ravel(), axis=1)[:, ::2]
