"""The chance that a site with no monitor breaches each limit, year by year."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from zsr_dask.data.law import (
    SEASON,
    ChosenLimits,
    LegalLimit,
    LimitChoice,
    choose_limits,
    names_daily_peaks,
    stated_units,
)
from zsr_dask.data.periods import MIN_COVERAGE, Periods, periods_in
from zsr_dask.stations.distribution import SiteDistribution
from zsr_dask.stations.drawing import with_current_effect
from zsr_dask.stations.errors import DRAWS
from zsr_dask.training.fitted import Question
from zsr_dask.training.predictor import Distribution
from zsr_dask.training.tiles import Tiles

MET, EXCEEDED, UNKNOWN = "met", "exceeded", "unknown"
# The table of the monitors, to which that of a model adds two.
COLUMNS = ["target", "year", "standard", "period", "threshold", "allowed", "count", "mean"]
COLUMNS += ["capture", "statistic", "verdict"]
SEASON_MONTHS = 6
# What is worked out for each site, year and limit, in the model's units.
_FIGURES = ["count", "capture", "statistic", "chance"]
_DAY = pd.Timedelta("1D")
_NEGLIGIBLE = 1 / DRAWS


def year_numbers(years: Periods) -> np.ndarray:
    return pd.DatetimeIndex(years.dates).year.to_numpy()


def stub_years(years: Periods) -> np.ndarray:
    """The years that a record only spills into by a few hours, as in another time zone."""
    spans = pd.Series(years.codes).value_counts().sort_index() * years.step
    return year_numbers(years)[spans < min(_DAY, spans.max())]


def compliance(
    tiles: Tiles, limits: LimitChoice, pollutant: str | None, units: str | None
) -> pd.DataFrame:
    """What `StationEffect.compliance` returns for one output."""
    tiles = with_current_effect(tiles)
    inputs, name = tiles.model.inputs, str(tiles.model.inputs.y)
    chosen = choose_limits(
        pollutant or name, stated_units(name, units or inputs.units.get(name)), limits
    )
    at, annual = tiles.site_data(), [one for one in chosen.limits if one.period == "year"]
    years, thresholds = at.periods("year"), _thresholds(annual, chosen)
    values, sites = at.answer(
        Question(partial(_annual, thresholds), years, (len(years), 1 + len(annual)))
    )
    mean = values[..., 0]
    figures = {
        limit: np.dstack([np.nan * mean, ~np.isnan(mean), mean, values[..., number]])
        for number, limit in enumerate(annual, 1)
    }
    step, peaks = years.step or _DAY, names_daily_peaks(f"{pollutant or ''} {name}")
    possible = ["year"] if inputs.timeless else periods_in(step, peaks)
    if "year" not in possible:
        figures = {}
    for period, span in dict.fromkeys((one.period, one.years) for one in chosen.limits):
        kind = "max8h" if period == SEASON else period
        if kind == "year" or kind not in possible:
            continue
        alike = [one for one in chosen.limits if (one.period, one.years) == (period, span)]
        # A daily value is its own day's mean or peak.
        periods = at.periods(kind if kind == "month" or step < _DAY else None)
        counting = _Counting.of(alike, chosen, periods, years)
        reader: Callable[[Any], np.ndarray] = counting.season if period == SEASON else counting
        shape = len(alike), len(years), len(_FIGURES)
        answers = at.answer(Question(reader, periods, shape, True, counting.thresholds))[0]
        figures |= dict(zip(alike, answers.swapaxes(0, 1), strict=True))
    if not figures:
        raise ValueError(
            "The model's values cannot be held to any of these limits. One value for each site is "
            "an annual mean. If daily values are 8-hour maxima, say so, as in pollutant='O3 MDA8'."
        )

    labels = pd.array([None], "Int64") if inputs.timeless else year_numbers(years)
    site, year = np.indices(mean.shape).reshape(2, -1)
    shared = {"target": sites["target"].values[site], "year": labels[year]}
    shared |= {"mean": chosen.factor * mean.ravel(), "applicable": sites["applicable"][1][site]}
    nothing = np.broadcast_to([np.nan, 0, np.nan, np.nan], (*mean.shape, len(_FIGURES)))
    tables = [
        _rows(one, figures.get(one, nothing), chosen).assign(**shared) for one in chosen.limits
    ]
    table = pd.concat(tables).sort_index(kind="stable")[[*COLUMNS, "chance", "applicable"]]
    if not inputs.timeless:
        table = table[~table["year"].isin(stub_years(years))]
    table.attrs["units"] = chosen.units
    return table.reset_index(drop=True)


def _thresholds(limits: list[LegalLimit], chosen: ChosenLimits) -> np.ndarray:
    """In the model's units."""
    return np.array([limit.threshold for limit in limits], float) / chosen.factor


def _annual(thresholds: np.ndarray, distribution: Distribution) -> np.ndarray:
    return np.column_stack([distribution.mean, distribution.exceedance(thresholds)])


def _rows(limit: LegalLimit, figures: np.ndarray, chosen: ChosenLimits) -> pd.DataFrame:
    """One limit's rows, from its `_FIGURES` over (site, year, figure)."""
    table = pd.DataFrame(figures.reshape(-1, len(_FIGURES)), columns=_FIGURES)
    if limit.period in ("year", SEASON):
        table["statistic"] *= chosen.factor
    likely = table["chance"] > 0.5
    # The periods that are missing could only add to a count.
    table["chance"] = table["chance"].where(likely | (table["capture"] >= chosen.capture - 1e-9))
    verdict = np.select([likely, table["chance"].notna()], [EXCEEDED, MET], UNKNOWN)
    table = table.assign(standard=limit.standard, period=limit.period, verdict=verdict)
    return table.assign(threshold=float(limit.threshold), allowed=limit.allowed)


@dataclass(frozen=True)
class _Counting:
    """Reads the `_FIGURES` of some limits on one kind of period, over (limit, year, figure).

    Attributes
    ----------
    year, month : each period's position among the years, and its month from 0
    due : how many periods each year has
    window : over (year, year), whether the first counts in the mean that judges the second
    """

    thresholds: np.ndarray
    allowed: np.ndarray
    capture: float
    year: np.ndarray
    month: np.ndarray
    due: np.ndarray
    window: np.ndarray

    @classmethod
    def of(
        cls, limits: list[LegalLimit], chosen: ChosenLimits, periods: Periods, years: Periods
    ) -> "_Counting":
        first, numbers = np.unique(periods.codes, return_index=True)[1], year_numbers(years)
        months = Periods("month", pd.Index(years.time), years.timezone)
        month = pd.DatetimeIndex(months.dates).month.to_numpy()[months.codes[first]] - 1
        days = 365 + pd.DatetimeIndex(years.dates).is_leap_year
        due = {"hour": 24 * days, "month": np.full(len(days), 12)}.get(limits[0].period, days)
        apart = numbers - numbers[:, None]
        window = (apart >= 0) & (apart < limits[0].years)
        allowed = np.array([limit.allowed for limit in limits])
        thresholds = _thresholds(limits, chosen)
        return cls(thresholds, allowed, chosen.capture, years.codes[first], month, due, window)

    def _captures(self, distribution: SiteDistribution) -> np.ndarray:
        return np.minimum(np.bincount(self.year, ~np.isnan(distribution.mean)) / self.due, 1)

    def __call__(self, distribution: SiteDistribution) -> np.ndarray:
        figures = np.full((len(self.thresholds), len(self.due), len(_FIGURES)), np.nan)
        figures[..., 1] = capture = self._captures(distribution)
        chances = np.nan_to_num(distribution.exceedance(self.thresholds))
        enough, longest = (
            capture >= self.capture - 1e-9,
            (np.bincount(self.year) @ self.window).max(),
        )
        for year in np.flatnonzero(capture):
            averaged = self.window[:, year] & (enough if enough[year] else True)
            rows = np.flatnonzero(averaged[self.year])
            figures[:, year, 0] = chances[self.year == year].sum(axis=0)
            figures[:, year, 2] = expected = chances[rows].sum(axis=0) / averaged.sum()
            # By Markov's inequality, so low a count leaves a chance that the draws could not show.
            if (expected < _NEGLIGIBLE * (self.allowed + 1 / averaged.sum())).all():
                figures[:, year, 3] = 0
                continue
            # Series of one length share their random numbers, so each is padded with gaps.
            padded = distribution[np.resize(rows, longest)]
            gaps = np.where(np.arange(longest) < len(rows), 0, np.nan)
            counts = replace(padded, deviation=padded.deviation + gaps).counts(self.thresholds)
            figures[:, year, 3] = (counts / averaged.sum() > self.allowed[:, None]).mean(axis=1)
        return figures

    def season(self, peaks: SiteDistribution) -> np.ndarray:
        """For the mean of the daily peaks in the six running months of highest prediction."""
        assert peaks.persistence
        figures = np.full((len(self.thresholds), len(self.due), len(_FIGURES)), np.nan)
        figures[..., 1] = self._captures(peaks)
        for year, days in enumerate(self.due):
            valid = (self.year == year) & ~np.isnan(peaks.mean)
            seasons = (
                valid & (self.month >= first) & (self.month < first + SEASON_MONTHS)
                for first in range(13 - SEASON_MONTHS)
            )
            whole = [
                one for one in seasons if one.sum() >= MIN_COVERAGE * days * SEASON_MONTHS / 12
            ]
            if not whole:
                continue
            daily = peaks[max(whole, key=lambda rows: peaks.mean[rows].mean())]
            of_day, of_season = peaks.persistence.of_mean(
                peaks.length * np.array([1, len(daily.mean)])
            )
            parts = (
                daily.mean,
                daily.centre,
                daily.loadings,
                daily.deviation**2 * of_season / of_day,
            )
            mean, centre, loadings, variance = (part.mean(axis=0, keepdims=True) for part in parts)
            season = SiteDistribution(
                mean, centre, loadings, np.sqrt(variance), None, peaks.floor, peaks.ratio
            )
            figures[:, year, 2], figures[:, year, 3] = mean, season.exceedance(self.thresholds)[0]
        return figures
