"""FAIRMODE's indicator, against its formulas written out for one station at a time."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

import zsr_dask as zsr
from tests.oracles import daily_values

# U_r(RV), RV, α, N_p and N_np, and the period of the short-term indicator.
GUIDANCE = {
    "NO2": (0.24, 200, 0.20, 5.2, 5.5, "hour"),
    "O3": (0.18, 120, 0.79, 11, 3, "max8h"),
    "PM10": (0.28, 50, 0.25, 20, 1.5, "day"),
    "PM2.5": (0.36, 25, 0.50, 20, 1.5, "day"),
}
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


def by_the_book(name, observed, predicted):
    relative, reference, alpha, n_p, n_np, period = GUIDANCE[name]
    pairs = pd.DataFrame({"o": observed, "m": predicted}, YEAR).dropna()
    if period != "hour":
        pairs = pd.DataFrame({key: daily_values(pairs[key], "UTC", period) for key in pairs})
    o, m = pairs.dropna().to_numpy().T
    each = relative * np.sqrt((1 - alpha**2) * o**2 + alpha**2 * reference**2)
    yearly = relative * np.sqrt(
        (1 - alpha**2) / n_p * o.mean() ** 2 + alpha**2 * reference**2 / n_np
    )
    allowed, bias = 2 * np.sqrt(np.mean(each**2)), m.mean() - o.mean()
    amplitude = abs(m.std() - o.std()) / np.sqrt(
        2 * o.std() * m.std() * (1 - np.corrcoef(o, m)[0, 1])
    )
    return {
        "bias": bias / allowed,
        "crmse": np.sign(amplitude - 1) * np.std(m - o) / allowed,
        "short_term": np.sqrt(np.mean((o - m) ** 2)) / allowed,
        "annual": abs(bias) / (2 * yearly),
    }


@pytest.mark.parametrize("name", GUIDANCE)
@settings(max_examples=2)
@given(stations=st.integers(5, 11), seed=st.integers(0, 100))
def test_the_indicators_are_those_of_the_guidance(name, stations, seed):
    observed, predicted = network(name, stations, seed)
    found = zsr.quality_indicator(observed, predicted)
    expected = pd.DataFrame(map(by_the_book, [name] * stations, observed.values, predicted.values))
    np.testing.assert_allclose(found.stations[list(expected)], expected)
    rank = int(0.9 * stations)
    for kind in "short_term", "annual":
        low, high = np.sort(expected[kind])[rank - 1 : rank + 1]
        assert getattr(found, kind) == pytest.approx(low + (high - low) * (0.9 * stations - rank))
    assert found.met == (max(found.short_term, found.annual) <= 1)


def test_a_worked_example():
    # At the reference value the uncertainty is 24% of 200, and twice that is allowed.
    observed = series(np.full((10, 8760), 200.0))
    assert zsr.quality_indicator(observed, observed + 96).short_term == pytest.approx(1)
    nine_right = observed + xr.DataArray([0] * 9 + [500], dims="target")
    assert zsr.quality_indicator(observed, nine_right).met
    assert not zsr.quality_indicator(observed[1:], nine_right[1:]).met


@pytest.mark.parametrize(
    ("name", "units", "factor"),
    [
        ("no2", "ug m-3", 1),
        ("NO₂", "μg/m3", 1),
        ("Nitrogen dioxide", "mg/m3", 1000),
        ("NO2", "ppb", 1.912),
        ("NO2 (ppm)", None, 1912),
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
    assert zsr.quality_indicator(observed, predicted).stations.index.tolist() == [(2, "2021")]
    short = zsr.quality_indicator(observed[:, :2000], predicted[:, :2000])
    assert short.stations.index.tolist() == [(1, "all"), (2, "all")]
    assert np.isnan(short.annual)
    assert "at least 5 stations" in repr(short)


def test_daily_values_judge_only_what_they_can():
    daily = [own.fillna(30).resample(time="D").mean() for own in network(stations=2)]
    assert np.isnan(zsr.quality_indicator(*daily).short_term)
    assert np.isfinite(zsr.quality_indicator(*daily, "PM10").short_term)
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

    points = zsr.plot_target(result, ax=Figure().subplots()).collections[0].get_offsets()
    drawn = expected.stations.sort_values("short_term", ascending=False)
    np.testing.assert_allclose(points, drawn[["crmse", "bias"]])
    np.testing.assert_allclose(np.hypot(*points.T), drawn.short_term)
