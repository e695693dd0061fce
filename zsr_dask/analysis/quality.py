"""FAIRMODE's modelling quality indicator (MQI): a model's error over what measurement allows.

The formulas are those of Thunis, Tarrasón, Pisoni and Janssen (2026), FAIRMODE Guidance Document on
Modelling Quality Objectives and Benchmarking, version 4.0. `data/law.py` has the parameters.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

from zsr_dask._checks import listing
from zsr_dask.analysis.record import NotSavedError
from zsr_dask.analysis.run import CrossValidationRun, tested_times
from zsr_dask.analysis.scores import Columns, pair, pair_sums, scan
from zsr_dask.analysis.summaries import stations as tested_stations
from zsr_dask.data.law import SEASON, Pollutant, known_pollutant, names_daily_peaks, stated_units
from zsr_dask.data.periods import (
    PERIODS,
    Periods,
    group_sums,
    periods_in,
    sampling_intervals,
    step_of,
)

_DATA_CAPTURE = 0.75
# With fewer stations than this, every one must meet the objective.
FEW_STATIONS = 10
# In place of a year, for a record that has no whole one.
WHOLE_RECORD = "all"
# And for one value at each site, which is taken for the mean of a year that is not named.
SOME_YEAR = "given"
_INDICATORS = ["short_term", "annual"]
_DAY = pd.Timedelta("1D")
# Ozone's season, April to September, in months from January, and its length.
_SUMMER, _SUMMER_LENGTH = range(3, 9), pd.Timedelta("183D")
# A year of which no station has this much is only the edge of the record.
_EDGE = 0.1


@dataclass(frozen=True, repr=False)
class QualityIndicator:
    """What `quality_indicator` found. The objective is met where an indicator is at most 1.

    Attributes
    ----------
    pollutant : its name in the law, such as "NO2" or "benzo[a]pyrene"
    period : what the short-term indicator compares: "hour", "day" or "max8h"; None if there is none
    stations : a row for each (target, year) that has 75% of its data
        `observed` and `predicted` are means in the law's units, and `short_term` and `annual` the
        indicators. `bias` and `crmse` place it on the target plot. For ozone, the means and
        `annual` are of April to September. A record that has no whole year has the year "all", and
        no annual indicator.
    left_out : the data `capture` of each (target, year) that has less than 75%

    Examples
    --------
    >>> days = {"time": pd.date_range("2023-01-01", "2023-12-31")}
    >>> observed = xr.DataArray(np.full(365, 50.0), days, name="PM10")
    >>> quality_indicator(observed, observed + 14).stations.iloc[0, -2:].round(2).to_dict()
    {'short_term': 0.46, 'annual': 0.85}
    """

    pollutant: str
    period: str | None
    stations: pd.DataFrame
    left_out: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def years(self) -> pd.DataFrame:
        """For each year, its number of `stations` and the 90th percentile of their indicators.

        With fewer than ten stations, it is the greatest indicator.
        """
        years = self.stations.groupby(level="year")
        table = years[_INDICATORS].agg(_ninetieth)
        return table.assign(stations=years.size())[["stations", "short_term", "annual"]]

    @property
    def short_term(self) -> float:
        """The network's indicator for the values of `period`, in its worst year."""
        return float(self.years["short_term"].max())

    @property
    def annual(self) -> float:
        """The network's indicator for annual means, in its worst year. NaN without a whole year."""
        return float(self.years["annual"].max())

    @property
    def met(self) -> bool:
        """Whether, in each year, nine stations in ten are at 1 or below by each indicator."""
        return all(map(self._meets, _INDICATORS))

    def _meets(self, indicator: str) -> bool:
        # The stations are counted, since a percentile between two ranks can hide one too many.
        above = (self.stations[indicator].dropna() > 1).groupby(level="year")
        return bool((10 * above.sum() <= above.size()).all())

    def _notes(self) -> list[str]:
        """Sentences on the stations that were left out, and on what decided the verdict."""
        notes = []
        for year, rows in self.left_out.groupby(level="year") if len(self.left_out) else ():
            span = "the record" if year == WHOLE_RECORD else year
            notes.append(
                f"{len(rows):,} station{' was' if len(rows) == 1 else 's were'} left out for "
                f"having under {_DATA_CAPTURE:.0%} of {span}: {listing(rows.index.unique(0), 4)}."
            )
        if self.years["stations"].min() < FEW_STATIONS:
            notes.append(f"With fewer than {FEW_STATIONS} stations, each must be at 1 or below.")
        if any(getattr(self, name) <= 1 and not self._meets(name) for name in _INDICATORS):
            notes.append(
                "The 90th percentile is within 1, but over a tenth of the stations are not."
            )
        return notes

    def __repr__(self) -> str:
        verdict = "meets" if self.met else "does not meet"
        headline = f"{self.pollutant} {verdict} FAIRMODE's objective, an MQI of at most 1."
        table = self.years.to_string(float_format="{:.2f}".format, na_rep="–")
        return "\n".join([headline, table, *self._notes()])


def _ninetieth(indicators: pd.Series) -> float:
    """The guidance's percentile: the value at rank 0.9 N, or of a few values the greatest."""
    values = indicators.dropna().sort_values()
    if len(values) < FEW_STATIONS:
        return float(values.max())
    return float(np.interp(0.9 * len(values), range(1, len(values) + 1), values))


def quality_indicator(
    observed: xr.DataArray,
    predicted: xr.DataArray,
    pollutant: str | None = None,
    *,
    period: str | None = None,
    units: str | None = None,
    timezone: str | None = None,
    client: Client | None = None,
) -> QualityIndicator:
    """Judge predictions by FAIRMODE's modelling quality objective, as EU assessments do.

    A station's indicator is its error over the error that Directive (EU) 2024/2881 allows. The
    objective is that 90% of the stations have an indicator of at most 1, or all of fewer than ten.

    Parameters
    ----------
    observed, predicted : DataArrays over `target` and `time`, matched by label
        Over `target` alone, they are taken for annual means.
        Daily O3 must be 8-hour maxima, and say so in its name, as "O3 MDA8" does.
    pollutant : one that the directive lists, in any usual spelling; by default `observed`'s name
    period : {None, "hour", "day", "max8h"}
        What the short-term indicator compares. By default, the pollutant's shortest that the
        values allow.
    units : such as "µg/m³" or "ppb"; by default the `units` attribute, or those in the name
    timezone : where days and years begin; by default the `timezone` attribute, or else UTC
    client : the cluster; by default the current client, or else this process

    Returns
    -------
    A `QualityIndicator`, with the network's `short_term` and `annual` indicators, whether the
    objective is `met`, a table of the `stations`, and those `left_out`. `plot_target` draws it.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> observed = zsr.synthetic_network(n_targets=5, days=7).NO2
    >>> [quality_indicator(observed, observed + bias).met for bias in (5, 90)]
    [True, False]
    """
    pairs = pair(observed, predicted)
    name = observed.name or predicted.name
    given = units or observed.attrs.get("units") or predicted.attrs.get("units")
    time, zone = pairs.get_index("time"), timezone or pairs.attrs.get("timezone")
    if "time" not in {*observed.dims, *predicted.dims}:
        return _of_annual_means(pairs, _Rule.of(name, pollutant, given, period, None))
    rule = _Rule.of(name, pollutant, given, period, time)
    years = Periods("year", time, zone, min_coverage=_DATA_CAPTURE)
    tested = np.ones((1, len(time)), bool), np.zeros(pairs.sizes["target"], int)
    return _indicator(_Sums(rule, time, zone, years, tested).over(pairs, client), rule)


def run_quality(
    run: CrossValidationRun,
    pollutant: str | None,
    units: str | None,
    client: Client | None,
    period: str | None = None,
) -> QualityIndicator:
    """The indicator of a run's out-of-fold predictions. Data capture is of the times tested."""
    record, time = run._record, pd.Index(run._record.time)
    if run._timeless:
        rule = _Rule.of(record.output, pollutant, units or record.units, period, None)
        return _of_annual_means(tested_stations(run, client).to_xarray(), rule)
    rule = _Rule.of(record.output, pollutant, units or record.units, period, time)

    def compute() -> pd.DataFrame:
        years = run._periods("year", _DATA_CAPTURE)
        sums = _Sums(rule, time, record.timezone, years, tested_times(run))
        return sums.over(run._pairs(client), client)

    key = f"quality of {rule.pollutant.name} by {rule.period} times {rule.factor:g}"
    try:
        return _indicator(run._summary(key, compute), rule)
    except NotSavedError:
        if (moments := run._summaries.get(f"yearly moments by {rule.averaging}")) is None:
            raise
        return _indicator(_from_moments(moments, rule), rule)


@dataclass(frozen=True)
class _Rule:
    """How a variable is judged.

    Attributes
    ----------
    factor : what turns its values into the law's units
    period : that of the short-term indicator, if the pollutant and the values have one
    averaging : the period to average over first, or None if the values are taken as they are
    """

    pollutant: Pollutant
    factor: float
    period: str | None
    averaging: str | None

    @classmethod
    def of(
        cls,
        name: object,
        pollutant: str | None,
        units: object,
        period: str | None,
        time: pd.Index | None,
    ) -> "_Rule":
        law, names = known_pollutant(pollutant or name), f"{pollutant or ''} {name}"
        factor = law.factor(stated_units(names, units))
        if time is None:
            if period not in (None, "year") or not {"year", SEASON} & {*law.uncertainties}:
                raise ValueError(
                    "One value for each site is judged as a long-term mean, so it has no "
                    f"short-term indicator of {law.name}. That needs a series of readings."
                )
            return cls(law, factor, None, None)
        if (step := step_of(time)) is None:
            raise ValueError("The quality indicator needs dates, but 'time' is a plain index.")
        in_law = [each for each in law.uncertainties if each in ("hour", "day", "max8h")]
        possible = [each for each in in_law if each in periods_in(step, names_daily_peaks(names))]
        if period is not None and period not in possible:
            choices = f"Choose {listing(possible)}." if possible else "Leave the period out."
            raise ValueError(
                f"{law.name} at this time step has no short-term indicator by {period!r}. {choices}"
            )
        if not possible and SEASON in law.uncertainties:
            raise ValueError(
                f"O3 is judged by its {PERIODS['max8h']}, which needs hourly values. If these "
                "are daily values of such maxima, pass pollutant='O3 MDA8'."
            )
        period = period or next(iter(possible), None)
        return cls(law, factor, period, period if step < _DAY else None)

    @property
    def long_term(self) -> str | None:
        """The period of the long-term indicator, if the pollutant has one."""
        return next((one for one in ("year", SEASON) if one in self.pollutant.uncertainties), None)

    def allowed_error(self, period: str | None, observed: Any) -> Any:
        """The error that the law allows at these values, in their units. NaN with no period."""
        if period is None:
            return np.nan * observed
        uncertainty = self.pollutant.uncertainties[period]
        return uncertainty.allowed_error(self.factor * observed) / self.factor


@dataclass(frozen=True)
class _Sums:
    """Reduces pairs to a row for each (target, year), and one for each target's whole record.

    A row has the `pair_sums` of the short-term values, the sum of their squared `allowed` errors,
    and its data `capture`. The columns that begin with `long_` are those of the long-term period.

    `tested` holds masks over (pattern, time) of the times that could be paired, and each target's
    pattern.
    """

    rule: _Rule
    time: pd.Index
    timezone: str | None
    years: Periods
    tested: tuple[np.ndarray, np.ndarray]

    def over(self, pairs: xr.Dataset, client: Client | None) -> pd.DataFrame:
        table = pd.concat(scan(pairs, self, client)).sort_values(["target", "year"])
        table["target"] = pairs.get_index("target")[table["target"]]
        return table.set_index(["target", "year"])

    def __call__(self, start: int, columns: Columns) -> pd.DataFrame:
        readings, years = columns["observed"], self.years
        targets, present = start + np.arange(len(readings)), ~np.isnan(readings)
        tested = self.tested[0][self.tested[1][targets]]
        averages = Periods(self.rule.averaging, self.time, self.timezone)
        observed, predicted = averages.values(readings), averages.values(columns["predicted"])
        allowed = self.rule.allowed_error(self.rule.period, observed) ** 2

        def sums(span: np.ndarray, long_span: np.ndarray) -> pd.DataFrame:
            long = pair_sums(
                *(np.where(long_span, v, np.nan)[:, span] for v in (observed, predicted))
            )
            return pair_sums(observed[:, span], predicted[:, span]).assign(
                target=targets,
                allowed=np.nansum(allowed[:, span], axis=1),
                long_observed=long["observed"],
                long_predicted=long["predicted"],
            )

        every = np.ones(len(averages), bool)
        whole = self._record_capture(present, tested)
        parts = [sums(every, every).assign(year=WHOLE_RECORD, capture=whole, long_capture=0.0)]
        capture = long_capture = years.capture(readings, start)
        long_span = every
        if self.rule.long_term == SEASON:
            long_capture, summer = self._summer_capture(present, tested)
            long_span = np.bincount(averages.codes, summer) > 0
        year_of = np.zeros(len(averages), int)
        year_of[averages.codes] = years.codes
        for number, year in enumerate(years.dates.astype("M8[Y]")):
            shares = {"capture": capture[:, number], "long_capture": long_capture[:, number]}
            parts.append(sums(year_of == number, long_span).assign(year=str(year), **shares))
        return pd.concat(parts)

    def _record_capture(self, present: np.ndarray, tested: np.ndarray) -> np.ndarray:
        step, one_group = self.years.step, np.zeros(len(self.time), int)
        due = tested.mean(axis=1) * (np.ptp(self.time) / step + 1)
        intervals = sampling_intervals(present, self.years.time, step, one_group, 1)[:, 0]
        return np.minimum(present.sum(axis=1) * intervals / np.maximum(due, 1), 1)

    def _summer_capture(
        self, present: np.ndarray, tested: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The data capture of ozone's season over (target, year), and which times are in it."""
        months = Periods("month", self.time, self.timezone)
        month = (months.dates.astype("M8[M]").astype(int) % 12)[months.codes]
        summer = np.isin(month, _SUMMER)
        paired, due, held = (
            group_sums(marks & summer, self.years.codes, len(self.years))
            for marks in (present, tested, summer[None])
        )
        due = due / np.maximum(held, 1) * (_SUMMER_LENGTH / self.years.step)
        # Folds that test only one half of the season would not give its mean.
        second = month >= np.mean(_SUMMER)
        halves = [
            group_sums(tested & summer & half, self.years.codes, len(self.years)) > 0
            for half in (second, ~second)
        ]
        return np.where(halves[0] & halves[1], paired / np.maximum(due, 1), 0), summer


def _of_annual_means(pairs: xr.Dataset, rule: _Rule) -> QualityIndicator:
    """The indicator of one `observed` and one `predicted` value for each target."""
    values = np.array([pairs[name].to_numpy().ravel() for name in ("observed", "predicted")], float)
    observed, predicted = np.where(np.isnan(values).any(axis=0), np.nan, values)
    index = pd.MultiIndex.from_product(
        [pairs.get_index("target"), [SOME_YEAR]], names=["target", "year"]
    )
    sums = pair_sums(observed[:, None], predicted[:, None]).set_axis(index)
    means = {"long_observed": observed, "long_predicted": predicted, "allowed": np.nan}
    return _indicator(sums.assign(**means, capture=1.0, long_capture=1.0).query("n > 0"), rule)


def _from_moments(moments: pd.DataFrame, rule: _Rule) -> pd.DataFrame:
    """What `_Sums` gives, for a result of format 2 that has only its saved `pair_sums`.

    The allowed error is taken at one standard deviation on either side of the mean. That is exact
    wherever it is linear in the concentration, as it nearly is.
    """
    mean, spread = moments["observed"], (moments["oo"] / moments["n"]) ** 0.5
    ends = (rule.allowed_error(rule.period, mean + sign * spread) ** 2 for sign in (-1, 1))
    whole = moments.index.get_level_values("year") == WHOLE_RECORD
    return moments.assign(
        allowed=moments["n"] * sum(ends) / 2,
        long_observed=mean,
        long_predicted=moments["predicted"],
        capture=1.0,
        long_capture=np.where(whole | (rule.long_term == SEASON), 0.0, 1.0),
    )


def _indicator(sums: pd.DataFrame, rule: _Rule) -> QualityIndicator:
    enough = sums[["capture", "long_capture"]].ge(_DATA_CAPTURE - 1e-9)
    counted = enough.any(axis=1) & (sums["n"] > 0)
    whole = sums.index.get_level_values("year") == WHOLE_RECORD
    judged = ~whole if counted[~whole].any() else whole
    judged &= sums["capture"].groupby(level="year").transform("max").gt(_EDGE).to_numpy()
    left_out, kept = sums.loc[judged & ~counted, ["capture"]], judged & counted
    if not kept.any():
        raise ValueError(
            f"No station has pairs for {_DATA_CAPTURE:.0%} of its times, which the quality "
            "indicator asks for. Narrow the data to the period that was monitored."
        )
    sums, enough = sums[kept], enough[kept]
    oo, pp, op, mse = (sums[name] / sums["n"] for name in ("oo", "pp", "op", "squared"))
    allowed = (sums["allowed"] / sums["n"]).where(enough["capture"] & bool(rule.period)) ** 0.5
    centred = (oo + pp - 2 * op).clip(0)
    # The centred error is one part from the amplitude, and one from the correlation.
    amplitude = (oo**0.5 - pp**0.5) ** 2
    observed, predicted = sums["long_observed"], sums["long_predicted"]
    annual = (predicted - observed).abs() / rule.allowed_error(rule.long_term, observed)
    table = {
        "n": sums["n"],
        "observed": rule.factor * observed,
        "predicted": rule.factor * predicted,
        "bias": (sums["predicted"] - sums["observed"]) / allowed,
        "crmse": np.where(2 * amplitude > centred, 1, -1) * centred**0.5 / allowed,
        "short_term": mse**0.5 / allowed,
        "annual": annual.where(enough["long_capture"]),
    }
    stations = pd.DataFrame(table)
    if stations[_INDICATORS].isna().all(axis=None):
        needs = ["a whole year"] * bool(rule.long_term)
        needs += ["a value for each day"] * ("day" in rule.pollutant.uncertainties)
        raise ValueError(
            f"The quality indicator of {rule.pollutant.name} needs {', or '.join(needs)}."
        )
    return QualityIndicator(rule.pollutant.name, rule.period, stations, left_out)
