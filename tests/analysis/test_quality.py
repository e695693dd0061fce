"""FAIRMODE's indicator, against its formulas written out for one station at a time."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

import zsr_dask as zsr
from tests.oracles import daily_values
from zsr_dask.analysis.scores import pair_sums

# LV, U0, Ur and β, by pollutant and period.
GUIDANCE = {
    ("NO2", "hour"): (200, 3, 0.15, 3.2),
    ("NO2", "day"): (50, 3, 0.15, 3.2),
    ("NO2", "year"): (20, 6, 0.30, 1.4),
    ("PM10", "day"): (45, 4, 0.25, 2.2),
    ("PM10", "year"): (20, 4, 0.20, 1.3),
    ("PM2.5", "day"): (25, 3, 0.25, 2.5),
    ("PM2.5", "year"): (10, 3, 0.30, 1.7),
    ("O3", "max8h"): (120, 10, 0.15, 2.2),
    ("O3", "year"): (60, 9, 0.15, 1.7),
    ("SO2", "hour"): (350, 5, 0.15, 3.2),
    ("SO2", "day"): (50, 5, 0.15, 3.2),
    ("SO2", "year"): (20, 6, 0.30, 1.4),
    ("CO", "day"): (4, 0.5, 0.15, 3.2),
    ("CO", "max8h"): (10, 0.5, 0.10, 4.9),
    ("benzene", "year"): (3.4, 0.85, 0.25, 1.7),
    ("lead", "year"): (0.5, 0.125, 0.25, 1.7),
    ("arsenic", "year"): (6, 2.4, 0.40, 1.1),
    ("cadmium", "year"): (5, 2, 0.40, 1.1),
    ("nickel", "year"): (20, 8, 0.40, 1.1),
    ("BaP", "year"): (1, 0.5, 0.50, 1.1),
}
UNITS = {"CO": "mg/m3"} | dict.fromkeys(["arsenic", "cadmium", "nickel", "BaP"], "ng/m3")
DAYS = pd.date_range("2021", periods=365)
YEAR = pd.date_range("2021", periods=8760, freq="h")


def series(values, name="NO2", time=YEAR, units="µg/m³"):
    attrs = {"units": units} if units else {}
    return xr.DataArray(values, {"time": time}, ("target", "time"), name, attrs)


def network(name="NO2", stations=6, seed=0):
    rng = np.random.default_rng(seed)
    observed = rng.gamma(3, rng.uniform(5, 20, (stations, 1)), (stations, len(YEAR)))
    predicted = observed * rng.uniform(0.3, 1.8, (stations, 1)) + rng.normal(0, 15, observed.shape)
    observed[rng.random(observed.shape) < 0.08] = np.nan
    return series(observed, name), series(predicted, name)


def allowed_error(name, period, observed):
    limit, at_zero, relative, beta = GUIDANCE[name, period]
    below = at_zero + observed * (relative * limit - at_zero) / limit
    return np.sqrt(1 + beta**2) * np.where(observed <= limit, below, relative * observed)


def by_the_book(name, period, observed, predicted):
    pairs = pd.DataFrame({"o": observed, "m": predicted}, YEAR).dropna()
    if period != "hour":
        pairs = pd.DataFrame({key: daily_values(pairs[key], "UTC", period) for key in pairs})
    o, m = pairs.dropna().to_numpy().T
    summer = pd.DatetimeIndex(pairs.index).month.isin(range(4, 10))
    long = (pairs[summer] if name == "O3" else pairs).mean()
    allowed, bias = np.sqrt(np.mean(allowed_error(name, period, o) ** 2)), m.mean() - o.mean()
    amplitude = abs(m.std() - o.std()) / np.sqrt(
        2 * o.std() * m.std() * (1 - np.corrcoef(o, m)[0, 1])
    )
    return {
        "bias": bias / allowed,
        "crmse": np.sign(amplitude - 1) * np.std(m - o) / allowed,
        "short_term": np.sqrt(np.mean((o - m) ** 2)) / allowed,
        "annual": abs(long.m - long.o) / allowed_error(name, "year", long.o),
    }


@pytest.mark.parametrize(("name", "period"), [("NO2", "hour"), ("O3", "max8h"), ("PM10", "day")])
@settings(max_examples=2)
@given(stations=st.integers(10, 13), seed=st.integers(0, 100))
def test_the_indicators_are_those_of_the_guidance(name, period, stations, seed):
    observed, predicted = network(name, stations, seed)
    found = zsr.quality_indicator(observed, predicted)
    rows = zip(observed.values, predicted.values, strict=True)
    expected = pd.DataFrame(by_the_book(name, period, *row) for row in rows)
    np.testing.assert_allclose(found.stations[list(expected)], expected)
    rank = int(0.9 * stations)
    for kind in "short_term", "annual":
        low, high = np.sort(expected[kind])[rank - 1 : rank + 1]
        assert getattr(found, kind) == pytest.approx(low + (high - low) * (0.9 * stations - rank))


@pytest.mark.parametrize(("name", "period"), GUIDANCE)
def test_each_row_of_the_table_on_both_sides_of_its_limit_value(name, period):
    limit, at_zero, relative, beta = GUIDANCE[name, period]
    time = YEAR[:48] if period == "hour" else DAYS
    label = f"{name} MDA8" if period == "max8h" or name == "O3" else name
    values = np.outer([0.5, 1, 2], np.full(len(time), limit))
    observed = series(values, label, time, UNITS.get(name, "ug/m3"))
    found = zsr.quality_indicator(observed, observed + 1).stations
    uncertainty = np.array([at_zero + relative * limit, 2 * relative * limit, 4 * relative * limit])
    column = "annual" if period == "year" else "short_term"
    np.testing.assert_allclose(found[column], 2 / (np.hypot(1, beta) * uncertainty))


@pytest.mark.parametrize(
    ("right", "wrong", "met"), [(9, 1, True), (8, 1, False), (13, 2, False), (18, 2, True)]
)
def test_nine_stations_in_ten_must_meet_it_and_all_of_fewer(right, wrong, met):
    # 7 µg/m³ is just over the 6.56 that an annual mean of 20 allows.
    observed = series(np.full((right + wrong, 365), 20.0), "PM10", DAYS)
    errors = xr.DataArray([0] * right + [7] * wrong, dims="target")
    assert zsr.quality_indicator(observed, observed + errors).met == met


def test_ozone_that_is_measured_only_in_summer_has_its_seasonal_indicator():
    observed = series(np.full((2, 365), 60.0), "O3 MDA8", DAYS)
    observed[0, (DAYS.month < 4) | (DAYS.month > 9)] = observed[1, 100:160] = np.nan
    found = zsr.quality_indicator(observed, observed + 9).stations[["short_term", "annual"]]
    expected = [[np.nan, 1 / np.hypot(1, 1.7)], [9 / 14 / np.hypot(1, 2.2), np.nan]]
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize(
    ("name", "units", "factor"),
    [
        ("no2", "ug m-3", 1),
        ("NO₂", "μg/m3", 1),
        ("Nitrogen dioxide", "mg/m3", 1000),
        ("NO2", "ppb", 1.912),
        ("NO2 (ppm)", None, 1912),
        ("Nitrogen dioxide (NO2)", "Micrograms/cubic meter (25 C)", 1),
    ],
)
def test_names_and_units_as_people_write_them(name, units, factor):
    arrays = network(stations=2)
    expected = zsr.quality_indicator(*arrays).stations
    found = zsr.quality_indicator(
        *(series(own.values / factor, name, units=units) for own in arrays)
    )
    np.testing.assert_allclose(found.stations, expected, rtol=1e-3)


def test_a_station_without_its_data_is_left_out_and_a_short_record_has_no_annual_indicator():
    observed, predicted = network(stations=3)
    observed[0, ::3] = np.nan
    observed.loc[1, "2021-07":"2021-08"] = np.nan
    found = zsr.quality_indicator(observed, predicted)
    assert found.stations.index.tolist() == [(1, "2021"), (2, "2021")]
    assert found.left_out.capture.to_dict() == {(0, "2021"): observed[0].notnull().mean()}
    assert "1 station was left out for having under 75% of 2021" in repr(found)
    short = zsr.quality_indicator(observed[:, :2000], predicted[:, :2000])
    assert short.stations.index.tolist() == [(1, "all"), (2, "all")]
    assert np.isnan(short.annual)
    assert "fewer than 10 stations" in repr(short)


def test_daily_values_judge_only_what_they_can():
    daily = [own.fillna(30).resample(time="D").mean() for own in network(stations=2)]
    by_day = zsr.quality_indicator(*(own.fillna(30) for own in network(stations=2)), period="day")
    pd.testing.assert_frame_equal(zsr.quality_indicator(*daily).stations, by_day.stations)
    assert np.isnan(zsr.quality_indicator(*daily, "benzene").short_term)
    with pytest.raises(ValueError, match="no short-term indicator by 'hour'"):
        zsr.quality_indicator(*daily, period="hour")
    with pytest.raises(ValueError, match="needs hourly values"):
        zsr.quality_indicator(*daily, "O3")


@pytest.mark.parametrize(
    ("name", "units", "message"),
    [
        ("NOx", "ppb", "not one of them"),
        ("NO2", None, "no stated units"),
        ("PM10", "ppb", "cannot"),
    ],
)
def test_what_cannot_be_judged_is_refused(name, units, message):
    observed = series(np.ones((1, 8760)), name, units=units)
    with pytest.raises(ValueError, match=message):
        zsr.quality_indicator(observed, observed)


def test_germany_is_judged_on_every_station_with_three_quarters_of_its_year(real_data):
    observed = xr.load_dataset(real_data / "networks" / "germany.nc").PM10
    found = zsr.quality_indicator(observed, observed + 5)
    enough = observed.target.values[observed.notnull().mean("time") >= 0.75]
    samplers = observed.sel(target=found.stations.index.unique("target").difference(enough))
    assert (len(enough), len(found.stations), len(found.left_out)) == (65, 67, 2)
    for days in samplers.notnull().values:
        assert np.mean(np.diff(np.flatnonzero(days)) == 3) > 0.9


def test_a_result_is_judged_by_its_out_of_fold_predictions():
    data = zsr.synthetic_network(n_targets=4, days=365)
    problem = zsr.Problem(data, "NO2", ["wind_speed"], ["traffic"])
    result = zsr.cross_validate(
        zsr.MPLC(loss="squared"), problem, cv=zsr.ZeroShotKFold(2, all_pairs=True)
    )
    found, expected = (
        result.quality_indicator(),
        zsr.quality_indicator(data.NO2, result.predictions),
    )
    pd.testing.assert_frame_equal(found.stations, expected.stations)
    assert found.years.index.tolist() == ["2021"]

    # With no models, a result of format 2 has only these sums to be judged by.
    paired = result.predictions.where(data.NO2.notnull())
    sums = pair_sums(data.NO2.where(paired.notnull()).values, paired.values)
    saved = {"yearly moments by hour": sums.set_axis(found.stations.index)}
    stored = replace(result, models=[], _summaries=saved).quality_indicator()
    pd.testing.assert_frame_equal(stored.stations, found.stations, rtol=1e-3)

    points = zsr.plot_target(result, ax=Figure().subplots()).collections[0].get_offsets()
    drawn = expected.stations.sort_values("short_term", ascending=False)
    np.testing.assert_allclose(points, drawn[["crmse", "bias"]])
    np.testing.assert_allclose(np.hypot(*points.T), drawn.short_term)
