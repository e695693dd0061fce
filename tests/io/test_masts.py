import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics.pairwise import haversine_distances

import zsr_dask as zsr
from zsr_dask.io import masts as module

TIME = pd.date_range("2024-01-01", periods=120, freq="h")
DAILY = 15 + 5 * np.sin(np.arange(120) * np.pi / 12)


def masts(count, seed=0, **series):
    rng = np.random.default_rng(seed)
    series = series or {"temp": DAILY + rng.normal(0, 0.3, (count, 120))}
    return xr.Dataset(
        {name: (("target", "time"), values) for name, values in series.items()}
        | {
            "lon": ("target", rng.uniform(4, 5, count)),
            "lat": ("target", rng.uniform(51, 52, count)),
        },
        {"target": [f"m{number}" for number in range(count)], "time": TIME},
        {"timezone": "Europe/Brussels"},
    )


def beside(weather, mast=0):
    lon, lat = (float(weather[name][mast]) + 0.001 for name in ("lon", "lat"))
    return xr.Dataset({"lon": ("target", [lon]), "lat": ("target", [lat])}, {"target": ["site"]})


@settings(max_examples=10)
@given(st.integers(1, 8), st.integers(0, 99))
def test_few_masts_are_weighted_by_inverse_squared_distance(count, seed):
    rng = np.random.default_rng(seed)
    # Each mast in turn is the warmest, so that none stands apart.
    values = DAILY + (np.arange(120) + np.arange(count)[:, None]) % count
    values[rng.random(values.shape) < 0.05] = np.nan
    weather, cells = masts(count, seed, temp=values), zsr.grid_sites((4, 51, 5, 52), 0.5)
    here, there = (np.radians(np.c_[one.lat, one.lon]) for one in (cells, weather))
    weights = haversine_distances(here, there) ** -2.0
    with np.errstate(invalid="ignore"):
        expected = weights @ np.nan_to_num(values) / (weights @ ~np.isnan(values))
    np.testing.assert_allclose(zsr.sample_stations(weather, cells).temp, expected, rtol=1e-4)


@pytest.mark.parametrize("count", [3, 5, 30])
@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x * np.nan,
        lambda x: x * 0 + 15,
        lambda x: x + 12,
        lambda x: x * 1.8 + 32,
        lambda x: np.where(np.arange(120) > 70, -999, x),
        lambda x: np.where(np.arange(120) == 7, 80, x),
    ],
    ids=["silent", "stuck", "offset", "fahrenheit", "code", "spike"],
)
def test_a_broken_mast_does_not_reach_the_site_beside_it(count, fault):
    weather = masts(count)
    weather.temp[0] = fault(weather.temp.values[0])
    np.testing.assert_allclose(
        zsr.sample_stations(weather, beside(weather)).temp[0], DAILY, atol=1.3
    )


def test_a_sound_mast_is_followed_and_keeps_its_labels(file):
    weather = masts(20).assign(sun=("time", DAILY), height=("target", np.arange(20)))
    weather.temp.attrs["units"] = "degC"
    table = file(f"Name;Longitude;Latitude\nA;{weather.lon[3]:.9f};{weather.lat[3]:.9f}\n")
    found = zsr.sample_stations(weather, table)
    np.testing.assert_allclose(found.temp.sel(target="A"), weather.temp[3])
    assert list(found) == ["temp", "sun"]
    assert (found.temp.units, found.timezone) == ("degC", "Europe/Brussels")


def test_directions_go_round_north_and_a_turned_vane_is_left_out():
    degrees = np.random.default_rng(0).normal(0, 20, (6, 120))
    degrees[0] += 180
    weather = masts(6, wd=degrees % 360)
    found = zsr.sample_stations(weather, beside(weather)).wd.values
    assert np.abs((found + 180) % 360 - 180).max() < 60


def test_a_shower_on_one_gauge_is_rain_and_days_of_it_are_not():
    rain = np.zeros((6, 120))
    rain[:, 10:13], rain[0, 30], rain[0, 60:] = 2, 9, 5 + np.arange(60) % 2
    weather = masts(6, rain=rain)
    found = zsr.sample_stations(weather, beside(weather)).rain.values[0]
    assert found[30] == pytest.approx(9, rel=0.01)
    assert found[60:].max() == 0


def test_stations_that_lack_a_variable_are_not_counted_as_neighbours(monkeypatch):
    monkeypatch.setattr(module, "_MADE", 240)
    weather = masts(30)
    weather.temp[1:] = np.nan
    found = zsr.sample_stations(weather.chunk(target=1), zsr.grid_sites((4, 51, 5, 52), 0.25))
    assert found.temp.data.npartitions == 8
    np.testing.assert_allclose(found.temp, weather.temp[[0] * 16])


def test_a_map_has_no_seam_where_the_nearest_masts_change():
    weather = masts(12)
    line = zsr.grid_sites((4, 51.5, 5, 51.5005), 0.0005)
    found = zsr.sample_stations(weather, line, n_neighbors=3).temp.values[:, 0]
    assert np.abs(np.diff(found)).max() < 0.05 * np.ptp(found)


def test_swapped_coordinates_are_refused():
    with pytest.raises(ValueError, match=r"'site' is [\d,]+ km from"):
        zsr.sample_stations(masts(4), beside(masts(4)).rename(lon="lat", lat="lon"))
