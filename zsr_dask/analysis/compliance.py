"""`compliance`: whether each monitor met each limit, year by year."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client
from numpy.lib.stride_tricks import sliding_window_view

from zsr_dask._checks import warn
from zsr_dask.analysis.scores import Columns, on_grid, reduce_batches
from zsr_dask.data.law import (
    SEASON,
    ChosenLimits,
    LegalLimit,
    LimitChoice,
    choose_limits,
    names_daily_peaks,
    stated_units,
)
from zsr_dask.data.periods import (
    MIN_COVERAGE,
    Periods,
    group_sums,
    local_time,
    periods_in,
    sampling_intervals,
    standard_offset,
    step_of,
)
from zsr_dask.data.plausible import NOT_CODES, Extremes, code_error
from zsr_dask.stations.breaches import (
    COLUMNS,
    EXCEEDED,
    MET,
    SEASON_MONTHS,
    UNKNOWN,
    stub_years,
    year_numbers,
)

_DAY = pd.Timedelta("1D")
# A value that equals a limit must not pass it by the rounding of single precision.
_ROUNDING = 1e-7


def compliance(
    readings: xr.DataArray,
    limits: LimitChoice = "EU",
    *,
    pollutant: str | None = None,
    units: str | None = None,
    timezone: str | None = None,
    client: Client | None = None,
) -> pd.DataFrame:
    """Say whether each monitor met each limit, in each calendar year.

    Parameters
    ----------
    readings : one pollutant's DataArray over `target` and `time`, lazy or in memory
    limits : "EU" for today's and those from 2030, "WHO" for its guidelines of 2021, or your own
        Your own are in the readings' units, as a list of dicts or a DataFrame with a `period`, a
        `threshold` and perhaps the count that is `allowed` in a year.
    pollutant : such as "NO2"; by default the name of `readings`
    units : such as "µg/m³" or "ppb"; by default the `units` attribute, or those in the name
    timezone : where days and years begin; by default the `timezone` attribute, or else UTC
        A variable does not take that attribute from its Dataset, so pass `data.timezone`.
    client : the cluster; by default the current client, or else this process

    Returns
    -------
    A row for each `target`, `year` and limit. Values are in the units of `attrs["units"]`.

    - `standard`, `period`, `threshold`, `allowed`: whose limit it is, and what it asks
    - `count`: how many of the year's periods were above the threshold. An annual limit has none
    - `mean`: the mean of the year's readings
    - `capture`: the share of the year's periods that have a value
    - `statistic`: what was judged: a mean against `threshold`, or a count against `allowed`
    - `verdict`: "met", "exceeded", or "unknown" where gaps leave it open

    Examples
    --------
    >>> days = {"time": pd.date_range("2025-01-01", "2025-12-31")}
    >>> table = compliance(xr.DataArray(np.full(365, 30.0), days, name="PM10"))
    >>> table.query("period == 'year'").set_index("threshold")["verdict"].to_dict()
    {40.0: 'met', 20.0: 'exceeded'}
    """
    data = on_grid("readings", readings)
    name, time = str(readings.name or "readings"), data.get_index("time")
    chosen = choose_limits(
        pollutant or name, stated_units(name, units or readings.attrs.get("units")), limits
    )
    if (step := step_of(time)) is None:
        raise ValueError("Limits are for calendar years, but 'time' is a plain index.")
    possible = periods_in(step, names_daily_peaks(f"{pollutant or ''} {name}"))
    judge = _Judge(chosen, time, timezone or data.attrs.get("timezone"), possible)
    if not any(map(judge.can_judge, chosen.limits)):
        raise ValueError(
            f"Readings every {step / pd.Timedelta('1h'):g} hours cannot be held to any of these "
            "limits. If they are daily 8-hour maxima, say so, as in pollutant='O3 MDA8'."
        )
    if step < _DAY and not judge.timezone:
        warn(
            "The readings name no time zone, so their days and years begin at midnight UTC. "
            "Name the stations' zone with timezone=."
        )
    batches = reduce_batches({"y": data["readings"].variable}, judge, client)
    tables, extremes = zip(*batches, strict=True)
    for code in sum(extremes, Extremes()).codes(readings.attrs.get(NOT_CODES, ())):
        raise code_error(name, code)
    table = pd.concat(tables)
    table = table[~table["year"].isin(stub_years(judge.years))]
    table = table.sort_values(["target", "year"], kind="stable")
    table = table.assign(target=data.get_index("target")[table["target"]])[COLUMNS]
    table.attrs["units"] = chosen.units
    return table.reset_index(drop=True)


def _above(values: np.ndarray, threshold: float) -> np.ndarray:
    return values > threshold + _ROUNDING * abs(threshold)


def _verdicts(exceeded: np.ndarray, conclusive: np.ndarray) -> np.ndarray:
    return np.select([exceeded, conclusive], [EXCEEDED, MET], UNKNOWN)


def _ratio(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    return total / np.where(count > 0, count, np.nan)


@dataclass(frozen=True)
class _Judge:
    """Turns a batch of stations' readings into their rows.

    Its methods give columns as arrays over (station, year). `possible` holds the periods whose
    values the readings can give.
    """

    chosen: ChosenLimits
    time: pd.Index
    timezone: str | None
    possible: list[str]

    @cached_property
    def years(self) -> Periods:
        return Periods("year", self.time, self.timezone, min_coverage=0)

    def can_judge(self, limit: LegalLimit) -> bool:
        return ("max8h" if limit.period == SEASON else limit.period) in self.possible

    def __call__(self, start: int, columns: Columns) -> tuple[pd.DataFrame, Extremes]:
        if np.isinf(columns["y"]).any():
            raise ValueError("Some readings are infinite. Make them NaN to leave them out.")
        readings = self.chosen.factor * columns["y"].astype(float)
        mean, tables = self.years.means(readings), []
        targets, years = np.meshgrid(start + np.arange(len(mean)), year_numbers(self.years))
        for limit in self.chosen.limits:
            if not self.can_judge(limit):
                judged = {"capture": np.zeros(mean.shape), "verdict": np.full(mean.shape, UNKNOWN)}
            elif limit.period == "year":
                judged = self._annual(readings, mean, limit)
            elif limit.period == SEASON:
                judged = self._peak_season(readings, limit)
            else:
                judged = self._counted(readings, limit)
            judged |= {"target": targets.T, "year": years.T, "mean": mean}
            table = pd.DataFrame({name: values.ravel() for name, values in judged.items()})
            table = table.assign(standard=limit.standard, period=limit.period)
            table = table.assign(threshold=float(limit.threshold), allowed=limit.allowed)
            tables.append(table.reindex(columns=COLUMNS))
        return pd.concat(tables), Extremes.of(columns["y"])

    def _is_enough(self, capture: np.ndarray) -> np.ndarray:
        return capture >= self.chosen.capture - 1e-9

    def _annual(self, readings: np.ndarray, mean: np.ndarray, limit: LegalLimit) -> Columns:
        enough = self._is_enough(capture := self.years.capture(readings))
        # With too few readings, it is still exceeded if it would be with clean air in every gap.
        least = np.where(enough, mean, mean * capture)
        verdict = _verdicts(_above(least, limit.threshold), enough)
        return {"capture": capture, "statistic": mean, "verdict": verdict}

    def _values(self, readings: np.ndarray, period: str) -> tuple[np.ndarray, pd.DatetimeIndex]:
        """The values of the periods over (station, period), and the local times of the periods."""
        step = self.years.step
        if period == "month" or step < _DAY:
            periods = Periods(period, self.time, self.timezone)
            begin = periods.begin + standard_offset(self.time, self.timezone)
            return periods.values(readings), pd.DatetimeIndex(begin)
        return readings, local_time(self.time, self.timezone).normalize()

    def _counted(self, readings: np.ndarray, limit: LegalLimit) -> Columns:
        values, local = self._values(readings, limit.period)
        years, present = year_numbers(self.years), ~np.isnan(values)
        year_of = years.searchsorted(local.year)
        count, valid = (
            group_sums(marks, year_of, len(years))
            for marks in (_above(values, limit.threshold), present)
        )
        days = 365 + pd.DatetimeIndex(self.years.dates).is_leap_year
        total = {"hour": 24 * days, "month": 12}.get(limit.period, days)
        interval = np.ones(count.shape)
        if limit.period != "month" and self.years.step >= _DAY:
            interval = sampling_intervals(present, local.to_numpy(), _DAY, year_of, len(years))
        capture = np.minimum(valid * interval / total, 1)
        enough = self._is_enough(capture)
        # A sampler's days stand for those between them.
        statistic = np.where(enough & (interval > 1), _ratio(count, valid) * total, count)
        # A year of too few values still settles it if no gap could change the verdict.
        conclusive = enough | (count + total - valid <= limit.allowed)
        if limit.years > 1:
            window = (years[:, None] <= years) & (years[:, None] > years - limit.years)
            average = _ratio((statistic * enough) @ window, enough.astype(int) @ window)
            # The days that were seen above it are the least that those years can have had.
            least = count @ window / window.sum(axis=0)
            statistic, conclusive = np.where(enough, average, least), enough
        verdict = _verdicts(statistic > limit.allowed, conclusive)
        count, statistic = (np.where(valid > 0, column, np.nan) for column in (count, statistic))
        return {"count": count, "capture": capture, "statistic": statistic, "verdict": verdict}

    def _peak_season(self, readings: np.ndarray, limit: LegalLimit) -> Columns:
        """The highest mean of the daily 8-hour maxima over six running months of a year."""
        peaks, local = self._values(readings, "max8h")
        years = year_numbers(self.years)
        month_of = 12 * years.searchsorted(local.year) + local.month.to_numpy() - 1
        months = self.years.dates.astype("M8[M]")[:, None] + np.arange(13)
        lengths = np.diff(months.astype("M8[D]")).astype(int)
        sums, valid, days = (
            sliding_window_view(by_month.reshape(-1, len(years), 12), SEASON_MONTHS, 2).sum(axis=3)
            for by_month in (
                group_sums(peaks, month_of, lengths.size),
                group_sums(~np.isnan(peaks), month_of, lengths.size),
                lengths,
            )
        )
        means = np.where(valid >= MIN_COVERAGE * days, _ratio(sums, valid), np.nan)
        highest = np.fmax.reduce(means, axis=2)
        capture = group_sums(~np.isnan(peaks), month_of // 12, len(years)) / lengths.sum(axis=1)
        verdict = _verdicts(_above(highest, limit.threshold), self._is_enough(capture))
        return {"capture": capture, "statistic": highest, "verdict": verdict}
