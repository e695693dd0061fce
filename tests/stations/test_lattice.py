"""Maps that need no hours for each cell, against the same cells hour by hour."""

import logging

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import zsr_dask as zsr
from zsr_dask.stations import lattice
from zsr_dask.training import tiles

pytestmark = pytest.mark.filterwarnings("ignore:Outside the area")
SOME = slice(3, None, 23)


@pytest.fixture(scope="module")
def stations():
    return zsr.synthetic_network(n_targets=8, days=31).isel(time=slice(None, None, 3))


@pytest.fixture(scope="module")
def model(stations):
    features = ["wind_speed", "temperature", zsr.NetworkReadings()]
    problem = zsr.Problem(stations, "NO2", features, ["traffic"])
    return zsr.AutoDSIL(budget=1, n_components=30).fit(problem, progress=False)


@pytest.fixture(scope="module")
def cells(stations):
    """A grid with random traffic, and last a station."""
    west, east, south, north = (f(stations[x].values) for x in ("lon", "lat") for f in (min, max))
    grid = zsr.grid_sites((west, south, east, north), [(east - west) / 25, (north - south) / 20])
    grid["traffic"] = "target", np.random.default_rng(0).choice(stations.traffic, 500)
    return xr.concat([grid, stations[["lon", "lat", "traffic"]].isel(target=[0])], "target")


@pytest.fixture(scope="module")
def hourly(cells, stations):
    some = xr.concat([cells.isel(target=SOME), cells.isel(target=[-1])], "target")
    weather = stations[["wind_speed", "temperature", "lon", "lat"]]
    return some.merge(zsr.sample_stations(weather, some)).compute()


def test_a_map_agrees_with_the_hours(model, cells, stations, hourly, caplog, monkeypatch):
    monkeypatch.setattr(tiles, "TILE", 200)
    with caplog.at_level(logging.INFO, "zsr_dask"):
        fast = model.predict_interval(cells, 0.9, "month", threshold=30, weather=stations)
    assert "Checked" in caplog.text
    assert "differ too much" not in caplog.text
    assert (fast.target == cells.target).all()
    exact = model.predict_interval(hourly, 0.9, "month", readings=stations)
    fast = fast.sel(target=exact.target)
    for name, values in exact.items():
        assert (fast[name].isnull() == values.isnull()).all()
        assert (abs(fast[name] - values) / (exact.upper - exact.lower)).max() < 0.025
        np.testing.assert_allclose(fast[name][-1], values[-1])
    assert (fast.applicable == exact.applicable).all()
    chances = model.exceedance(hourly, 30, "month", readings=stations)
    np.testing.assert_allclose(fast.probability, chances, atol=0.03)


def test_lazy_weather_is_read_once(model, cells, stations):
    reads = []
    lazy = stations.wind_speed.chunk(target=4)
    counted = lazy.data.map_blocks(lambda part: reads.append(1) or part, meta=np.empty((0, 0)))
    weather = stations.assign(wind_speed=lazy.copy(data=counted))
    found = model.predict(cells, period="month", weather=weather)
    assert len(reads) == 2
    xr.testing.assert_allclose(found, model.predict(cells, period="month", weather=stations))


def test_counts_of_days_agree_with_the_hours(model, cells, stations, hourly):
    fast = model.expected_exceedances(cells, 30, "day", weather=stations)
    exact = model.expected_exceedances(hourly, 30, "day", readings=stations)
    np.testing.assert_allclose(fast.sel(target=exact.target), exact, atol=0.5)
    assert (fast.n.sel(target=exact.target) == exact.n).all()


def test_period_means_make_up_the_distribution(model, cells, stations, hourly):
    pieces = lattice.period_means(model._tiles(cells, weather=stations), "month", lambda x: x)
    means, variances = np.zeros((2, cells.sizes["target"]))
    for numbers, _, _, tile in pieces:
        means[numbers] = tile.mean[:, 0]
        variances[numbers] = (tile.loadings[:, 0] ** 2).sum(axis=1) + tile.deviation[:, 0] ** 2
    exact = model.predict_interval(hourly, 0.68, "month", readings=stations).isel(time=0)
    numbers = cells.get_index("target").get_indexer(exact.target)
    np.testing.assert_allclose(means[numbers], exact.prediction, rtol=0.02)
    np.testing.assert_allclose(2 * variances[numbers] ** 0.5, exact.upper - exact.lower, rtol=0.15)


def test_cells_that_never_agree_go_hour_by_hour(
    model, cells, stations, hourly, monkeypatch, caplog
):
    monkeypatch.setattr(lattice, "FEWEST_SITES", 0)
    some = cells.sel(target=hourly.target)
    means = model.predict(some, period="month", weather=stations)
    assert "each goes hour by hour" in caplog.text
    hours = model.predict(hourly, readings=stations)
    np.testing.assert_allclose(means[:, 0], hours.mean("time"), rtol=0.01)


def test_update_takes_weather_and_readings_from_the_stations(model, stations, hourly):
    site = hourly.isel(target=[0])
    tubes = pd.DataFrame(
        {"target": site.target, "start": "2021-01-02", "end": "2021-01-30", "NO2": 90}
    )
    supplied = model.update(site.drop_dims("time"), tubes, weather=stations)
    by_hand = model.update(site, tubes, readings=stations)
    xr.testing.assert_allclose(*(m.predict(site, readings=stations) for m in (supplied, by_hand)))
