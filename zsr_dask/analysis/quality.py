"""FAIRMODE's modelling quality indicator (MQI): a model's error over what measurement allows.

The formulas and parameters are those of Janssen and Thunis (2022), FAIRMODE Guidance Document on
Modelling Quality Objectives and Benchmarking, version 3.3, Joint Research Centre.
"""

import re
import unicodedata
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

from zsr_dask._checks import listing
from zsr_dask.analysis.run import CrossValidationRun, tested_times
from zsr_dask.analysis.scores import Columns, pair, pair_sums, scan
from zsr_dask.data.periods import PERIODS, Periods, step_of
from zsr_dask.data.units import normal_form

# The model may be off by this many times the measurement's uncertainty.
_BETA = 2
_DATA_CAPTURE = 0.75
LEAST_STATIONS = 5
# In place of a year, for a record that has no whole one.
WHOLE_RECORD = "all"
# Litres in a mole at 293 K and 101.3 kPa, to which the EU's directives refer gases.
_MOLAR_VOLUME = 8.314462 * 293 / 101.3
_MASS_UNITS = {"ugm-3": 1, "mcgm-3": 1, "ngm-3": 1e-3, "mgm-3": 1e3, "gm-3": 1e6, "kgm-3": 1e9}
_MOLE_UNITS = {"ppb": 1, "nmolmol-1": 1, "ppm": 1e3, "umolmol-1": 1e3, "molmol-1": 1e9}
_UNITS_IN_NAME = re.compile(r"(?<![a-z])(pp[bm]v?|[uμm]g[ _/]?m[-^]?3)(?![a-z0-9])")


@dataclass(frozen=True)
class Pollutant:
    """What the guidance says of a pollutant. Concentrations are in µg/m³.

    Attributes
    ----------
    spellings : a pattern that finds it in a variable's name
    period : the averaging time of its short-term indicator
    uncertainty, reference : the relative uncertainty U_r of a measurement at the value RV
    alpha : the part of that uncertainty that is not proportional to the concentration
    n_p, n_np : by how much each part's variance shrinks in an annual mean
    molar_mass : in g/mol, for a gas
    annual_limits : the EU's limit values for the annual mean: until 2030, and from then on
    """

    name: str
    spellings: str
    period: str
    uncertainty: float
    reference: float
    alpha: float
    n_p: float
    n_np: float
    molar_mass: float | None
    annual_limits: tuple[float, ...]

    def allowed_error(self, mean_square: pd.Series, n_p: float = 1, n_np: float = 1) -> pd.Series:
        """β times the uncertainty of measurements whose squares have this mean."""
        fixed = (self.alpha * self.reference) ** 2 / n_np
        return _BETA * self.uncertainty * ((1 - self.alpha**2) * mean_square / n_p + fixed) ** 0.5

    def factor(self, units: str) -> float:
        """What turns values in these units into µg/m³. Particles are in µg/m³ unless stated."""
        form = re.sub(r"gm3$", "gm-3", normal_form(units))
        if form in _MASS_UNITS or not (form or self.molar_mass):
            return _MASS_UNITS.get(form, 1)
        if form in _MOLE_UNITS and self.molar_mass:
            return _MOLE_UNITS[form] * self.molar_mass / _MOLAR_VOLUME
        fault = f"cannot be in {units!r}" if form else "has no stated units"
        choices = "units='ug/m3' or units='ppb'" if self.molar_mass else "units='ug/m3'"
        raise ValueError(
            f"The quality indicator depends on the concentration, and this {self.name} {fault}. "
            f"Pass {choices}."
        )


POLLUTANTS = [
    Pollutant(
        "NO2", r"no_?2|nitrogen.?dioxide", "hour", 0.24, 200, 0.2, 5.2, 5.5, 46.0055, (40, 20)
    ),
    Pollutant("O3", r"o_?3|ozon[eo]?", "max8h", 0.18, 120, 0.79, 11, 3, 47.9982, ()),
    Pollutant("PM10", r"pm[ _-]?10", "day", 0.28, 50, 0.25, 20, 1.5, None, (40, 20)),
    Pollutant("PM2.5", r"pm[ _-]?2[.,_p-]?5", "day", 0.36, 25, 0.5, 20, 1.5, None, (25, 10)),
]


def _folded(name: object) -> str:
    return unicodedata.normalize("NFKC", str(name)).casefold()


def find_pollutant(name: object) -> Pollutant | None:
    """The pollutant that a variable's name stands for, if it is just one of the four.

    >>> [getattr(find_pollutant(name), "name", None) for name in ("NO₂ (ppb)", "pm2p5", "NOx")]
    ['NO2', 'PM2.5', None]
    """
    # "PM10-2.5" is the coarse fraction, and "NO3" no ozone.
    pattern = r"(?<![a-z0-9])(s?conc|vmr)?({})(?!\d|[-_.]2[.,]?5)(mda8)?(?![a-z])"
    found = [one for one in POLLUTANTS if re.search(pattern.format(one.spellings), _folded(name))]
    return found[0] if len(found) == 1 else None


def stated_units(name: object, units: object) -> str:
    """The given units, or else any that the variable's name holds, as in "no2_ppb"."""
    found = _UNITS_IN_NAME.search(_folded(name))
    return str(units or (found[0] if found else ""))


@dataclass(frozen=True, repr=False)
class QualityIndicator:
    """What `quality_indicator` found. The objective is met where an indicator is at most 1.

    Attributes
    ----------
    pollutant : "NO2", "O3", "PM10" or "PM2.5"
    period : what the short-term indicator compares: "hour", "day" or "max8h"
    stations : a row for each (target, year) that has 75% of its data
        `observed` and `predicted` are means in µg/m³, and `short_term` and `annual` the indicators.
        `bias` and `crmse` place it on the target plot. A record that has no whole year has the year
        "all", and no annual indicator.

    Examples
    --------
    >>> days = {"time": pd.date_range("2023-01-01", "2023-12-31")}
    >>> observed = xr.DataArray(np.full(365, 50.0), days, name="PM10")
    >>> quality_indicator(observed, observed + 14).stations.iloc[0, -2:].round(2).to_dict()
    {'short_term': 0.5, 'annual': 1.68}
    """

    pollutant: str
    period: str
    stations: pd.DataFrame

    @property
    def years(self) -> pd.DataFrame:
        """For each year, its number of `stations` and the 90th percentile of their indicators."""
        years = self.stations.groupby(level="year")
        table = years[["short_term", "annual"]].agg(_ninetieth)
        return table.assign(stations=years.size())[["stations", "short_term", "annual"]]

    @property
    def short_term(self) -> float:
        """The network's indicator for hourly NO2, daily PM or 8-hour O3, in its worst year."""
        return float(self.years["short_term"].max())

    @property
    def annual(self) -> float:
        """The network's indicator for annual means, in its worst year. NaN without a whole year."""
        return float(self.years["annual"].max())

    @property
    def met(self) -> bool:
        """Whether each of the two indicators that could be worked out is at most 1."""
        return not (self.short_term > 1 or self.annual > 1)

    def __repr__(self) -> str:
        verdict = "meets" if self.met else "does not meet"
        table = self.years.to_string(float_format="{:.2f}".format, na_rep="–")
        few = self.years["stations"].min() < LEAST_STATIONS
        note = f"\nThe guidance asks for at least {LEAST_STATIONS} stations." * int(few)
        return (
            f"{self.pollutant} {verdict} FAIRMODE's objective, an MQI of at most 1.\n{table}{note}"
        )


def _ninetieth(values: pd.Series) -> float:
    """The guidance's percentile: the value at rank 0.9 N, between ranks from 0 at rank 0."""
    return float(np.interp(0.9 * len(values), range(len(values) + 1), [0, *np.sort(values)]))


def quality_indicator(
    observed: xr.DataArray,
    predicted: xr.DataArray,
    pollutant: str | None = None,
    *,
    units: str | None = None,
    timezone: str | None = None,
    client: Client | None = None,
) -> QualityIndicator:
    """Judge predictions by FAIRMODE's modelling quality objective, as EU assessments do.

    A station's indicator is its error over twice the uncertainty of its measurements. The objective
    is that 90% of the stations have an indicator of at most 1.

    Parameters
    ----------
    observed, predicted : DataArrays over `target` and `time`, matched by label
        Hourly values give both indicators. Daily ones give both for particles, and the annual one
        for NO2. Daily O3 must be 8-hour maxima, and say so in its name, as "O3 MDA8" does.
    pollutant : NO2, O3, PM10 or PM2.5, in any usual spelling; by default the name of `observed`
    units : such as "µg/m³" or "ppb"; by default the `units` attribute, or those in the name
    timezone : where days and years begin; by default the `timezone` attribute, or else UTC
    client : the cluster; by default the current client, or else this process

    Returns
    -------
    A `QualityIndicator`, with the network's `short_term` and `annual` indicators, whether the
    objective is `met`, and a table of the `stations`. `plot_target` draws it.

    Examples
    --------
    >>> import zsr_dask as zsr
    >>> observed = zsr.synthetic_network(n_targets=5, days=7).NO2
    >>> [quality_indicator(observed, observed + bias).met for bias in (5, 90)]
    [True, False]
    """
    pairs = pair(observed, predicted)
    which = _pollutant(name := pollutant or observed.name or predicted.name)
    given = units or observed.attrs.get("units") or predicted.attrs.get("units")
    factor = which.factor(stated_units(f"{name} {observed.name}", given))
    time, zone = pairs.get_index("time"), timezone or pairs.attrs.get("timezone")
    period = _averaging(which, name, time)
    years = Periods("year", time, zone, min_coverage=_DATA_CAPTURE)
    expected = np.full(pairs.sizes["target"], np.ptp(time) / years.step + 1)
    moments = _moments(pairs, Periods(period, time, zone), years, expected, client)
    return _indicator(moments, which, factor, time)


def run_quality(
    run: CrossValidationRun, pollutant: str | None, units: str | None, client: Client | None
) -> QualityIndicator:
    """The indicator of a run's out-of-fold predictions. Data capture is of the times tested."""
    record, time = run._record, pd.Index(run._record.time)
    which = _pollutant(name := pollutant or record.output)
    factor = which.factor(stated_units(f"{name} {record.output}", units or record.units))
    period = _averaging(which, name, time)

    def compute() -> pd.DataFrame:
        masks, pattern = tested_times(run)
        periods = run._periods(period), run._periods("year", _DATA_CAPTURE)
        return _moments(run._pairs(client), *periods, masks.sum(axis=1)[pattern], client)

    return _indicator(run._summary(f"yearly moments by {period}", compute), which, factor, time)


def _pollutant(name: object) -> Pollutant:
    if (found := find_pollutant(name)) is None:
        raise ValueError(
            f"FAIRMODE's indicator is defined for {listing(one.name for one in POLLUTANTS)}, and "
            f"{str(name)!r} is not one of them. If it is, say which, as in pollutant='NO2'."
        )
    return found


def _averaging(pollutant: Pollutant, name: object, time: pd.Index) -> str | None:
    """The period to average over, or None if the values are to be taken as they are."""
    if (step := step_of(time)) is None:
        raise ValueError("The quality indicator needs dates, but 'time' is a plain index.")
    if step < pd.Timedelta("1D"):
        return pollutant.period
    if pollutant.period == "max8h" and not re.search(r"mda8|8.?h", _folded(name)):
        raise ValueError(
            f"O3 is judged by its {PERIODS['max8h']}, which needs hourly values. If these daily "
            "values are such maxima, pass pollutant='O3 MDA8'."
        )
    return None


def _moments(
    pairs: xr.Dataset,
    averages: Periods,
    years: Periods,
    expected: np.ndarray,
    client: Client | None,
) -> pd.DataFrame:
    """The `pair_sums` of each (target, year) that has its data capture.

    If none has, they are of each target's whole record, which has `expected` times.
    """
    table = pd.concat(scan(pairs, partial(_yearly_sums, averages, years, expected), client))
    whole = table["year"] == WHOLE_RECORD
    table = table[whole if whole.all() else ~whole].sort_values(["target", "year"])
    table["target"] = pairs.get_index("target")[table["target"]]
    return table.set_index(["target", "year"])


def _yearly_sums(
    averages: Periods, years: Periods, expected: np.ndarray, start: int, columns: Columns
) -> pd.DataFrame:
    readings = columns["observed"]
    targets = start + np.arange(len(readings))
    observed, predicted = averages.values(readings), averages.values(columns["predicted"])
    enough = (~np.isnan(readings)).sum(axis=1) >= _DATA_CAPTURE * expected[targets]
    parts = [pair_sums(observed, predicted).assign(target=targets, year=WHOLE_RECORD)[enough]]
    captured = ~np.isnan(years.means(readings, start))
    year_of = years.begin.searchsorted(averages.begin.astype(years.begin.dtype), "right") - 1
    for number in np.flatnonzero(captured.any(axis=0)):
        sums = pair_sums(observed[:, year_of == number], predicted[:, year_of == number])
        year = str(years.dates[number].astype("M8[Y]"))
        parts.append(sums.assign(target=targets, year=year)[captured[:, number]])
    return pd.concat(parts).query("n > 0")


def _indicator(
    sums: pd.DataFrame, pollutant: Pollutant, factor: float, time: pd.Index
) -> QualityIndicator:
    if sums.empty:
        raise ValueError(
            f"No station has pairs for {_DATA_CAPTURE:.0%} of its times, which the quality "
            "indicator asks for. Narrow the data to the period that was monitored."
        )
    observed, predicted = factor * sums["observed"], factor * sums["predicted"]
    oo, pp, op, mse = (factor**2 * sums[name] / sums["n"] for name in ("oo", "pp", "op", "squared"))
    allowed = pollutant.allowed_error(observed**2 + oo)
    # Daily means of NO2 hide the hourly errors that its short-term indicator is about.
    if step_of(time) > pd.Timedelta("1h" if pollutant.period == "hour" else "1D"):
        allowed *= np.nan
    bias, centred = predicted - observed, (oo + pp - 2 * op).clip(0)
    # The centred error is one part from the amplitude, and one from the correlation.
    amplitude = (oo**0.5 - pp**0.5) ** 2
    annual = bias.abs() / pollutant.allowed_error(observed**2, pollutant.n_p, pollutant.n_np)
    table = {
        "n": sums["n"],
        "observed": observed,
        "predicted": predicted,
        "bias": bias / allowed,
        "crmse": np.where(2 * amplitude > centred, 1, -1) * centred**0.5 / allowed,
        "short_term": mse**0.5 / allowed,
        "annual": annual.where(sums.index.get_level_values("year") != WHOLE_RECORD),
    }
    stations = pd.DataFrame(table)
    if stations[["short_term", "annual"]].isna().all(axis=None):
        raise ValueError(
            f"The quality indicator of {pollutant.name} needs a whole year, or a value for each "
            f"{'hour' if pollutant.period == 'hour' else 'day'}."
        )
    return QualityIndicator(pollutant.name, pollutant.period, stations)
