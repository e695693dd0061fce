"""The network's slow level, seasons that training never saw, dry days, and the time step."""

import numpy as np
import pytest

import zsr_dask as zsr
from tests.stations.towns import annual, fit, split, town

pytestmark = pytest.mark.filterwarnings("ignore:Outside the area")


@pytest.fixture(scope="module")
def falling():
    """Five years of a 10% fall, of which the stations have four. Busy ones open in the last."""
    stations, sites = split(town(24, 1826, own=0.03, fall=0.1), 12)
    stations = stations.sel(time=slice("2021"))
    running = (stations.traffic < 0.5) | (stations.time.dt.year == 2021)
    return fit(stations.assign(NO2=stations.NO2.where(running))), sites


@pytest.mark.parametrize("year", ["2018", "2021"])
def test_a_training_year_is_at_the_level_that_the_stations_measured(falling, year):
    model, sites = falling
    table = annual(model, sites.sel(time=year))
    for _, kind in table.groupby(sites.traffic.values < 0.5):
        assert kind.prediction.mean() == pytest.approx(kind.true.mean(), rel=0.04)


def test_a_later_year_is_forecast_with_a_wider_interval(falling):
    model, sites = falling
    last, later = (annual(model, sites.sel(time=year)) for year in ("2021", "2022"))
    assert later.inside.mean() >= 0.8
    assert (later.upper / later.lower > last.upper / last.lower).all()


def test_tubes_of_a_later_year_correct_that_year_and_not_the_earlier_ones(falling):
    model, sites = falling
    lower = sites.sel(time="2022").assign(NO2=lambda data: 0.93 * data.NO2)
    updated = model.update(lower.isel(target=slice(8)))
    measured = annual(updated, lower.isel(target=[0]))
    assert measured.prediction.item() == pytest.approx(measured.true.item(), rel=0.002)
    np.testing.assert_allclose(measured[["lower", "upper"]], measured.true.item(), rtol=0.02)
    for table in (
        annual(updated, lower[{"target": slice(8, None)}]),
        annual(updated, sites.sel(time="2021")),
    ):
        assert table.prediction.mean() == pytest.approx(table.true.mean(), rel=0.04)


@pytest.mark.parametrize("features", [[], [zsr.NetworkReadings()]])
def test_the_trend_has_neither_the_weather_nor_the_seasons(features):
    data = town(5, 1096, fall=0.1)
    windy = 0.6 * (data.time.dt.year == 2019)
    data = data.assign(wind=data.wind + windy, NO2=data.NO2 * np.exp(-0.3 * windy))
    found = fit(data, ["traffic"], *features).trend()
    assert found.sizes == {"time": 36}
    true = np.exp(-0.1 * np.arange(36) / 12)
    np.testing.assert_allclose(found.prediction / found.prediction.mean(), true / true.mean(), 0.05)
    assert ((found.lower < found.prediction) & (found.prediction < found.upper)).all()


def test_a_summer_vouches_for_no_winter():
    stations, sites = split(town(8), 6)
    model = fit(stations.sel(time=slice("2018-06-10", "2018-07-31")))
    with pytest.raises(ValueError, match="no season like 'January'"):
        annual(model, sites)
    found = model.predict_interval(sites)
    widths = (
        ((found.upper - found.lower) / found.prediction).groupby("time.month").mean().mean("target")
    )
    assert widths.sel(month=1) > 2 * widths.sel(month=7)


def test_a_dry_day_has_a_chance_of_its_own():
    data, rng = town(16), np.random.default_rng(0)
    rain = (2 * data.wind.values - 1 + rng.normal(size=(16, 365))).clip(0) ** 2
    stations, sites = split(data.assign(rain=(data.NO2.dims, rain)), 10)
    wet = fit(stations, y="rain").expected_exceedances(sites, 0.01)
    assert wet.sum() == pytest.approx((sites.rain > 0.01).sum().item(), rel=0.1)


@pytest.mark.parametrize("model", [zsr.DSIL(loss="squared"), zsr.MPLC(loss="squared")], ids=repr)
def test_hours_and_days_are_never_taken_for_each_other(model):
    hours = zsr.synthetic_network(4, days=30)[["NO2", "wind_speed"]]
    days = hours.resample(time="1D").mean()
    for trained, other, cause in (hours, days, "hourly"), (days, hours, "daily"):
        model.fit(zsr.Problem(trained, "NO2", ["wind_speed"]))
        assert model.predict(trained.isel(time=[3, 8, 20])).notnull().any()
        with pytest.raises(ValueError, match=f"Give {cause} weather"):
            model.predict(other)
