import numpy as np
import pytest
import xarray as xr

import zsr_dask as zsr
from tests.networks import no2_problem, no_computing


@pytest.fixture(scope="module")
def model(small_network):
    return zsr.DSIL(loss="squared").fit(no2_problem(small_network.isel(target=slice(7))))


@pytest.fixture
def sites(small_network):
    return small_network.isel(target=[7, 8]).drop_vars("NO2")


def test_lazy_input_gives_the_same_values_lazily(model, small_network, small_store, client):
    with no_computing():
        lazy = model.predict(zsr.open_store(small_store))
    assert (lazy.name, lazy.dims, lazy.units) == ("NO2", ("target", "time"), "ug m-3")
    eager = model.predict(small_network)
    assert eager.chunks is None
    xr.testing.assert_allclose(lazy.compute(scheduler=client), eager)
    np.testing.assert_array_equal(eager.isnull(), small_network.temperature.isnull())


def test_weather_may_be_one_series_for_many_sites(model, small_network):
    weather = small_network[["temperature", "rain", "wind_speed", "wind_direction"]]
    weather = weather.isel(target=0, time=slice(300), drop=True)
    sites = small_network[["traffic", "elevation", "setting"]].isel(target=np.arange(300) % 9)
    sites = sites.assign_coords(target=np.arange(300)).merge(weather)
    expected = model.predict(sites.assign(weather.expand_dims(target=sites.target)))
    xr.testing.assert_allclose(model.predict(sites.chunk(time=100)).compute(), expected)


def test_calendar_uses_the_sites_zone_or_else_the_models(model, sites):
    expected = model.predict(sites)
    with pytest.warns(UserWarning, match="no time zone.*Europe/Madrid"):
        xr.testing.assert_equal(model.predict(sites.drop_attrs()), expected)
    # In winter London's clock shows Madrid's an hour later.
    london = sites.assign_attrs(timezone="Europe/London")
    later = london.assign_coords(time=sites.time + np.timedelta64(1, "h"))
    np.testing.assert_allclose(model.predict(later), expected)


def test_an_unseen_category_is_the_average_of_the_known_ones(small_network, sites):
    problem = no2_problem(small_network.isel(target=slice(7)))
    model = zsr.DSIL(loss="squared", side_scale=1, floor=-np.inf).fit(problem)

    def as_setting(name):
        return model.predict(sites.assign(setting=("target", [name, name])))

    with pytest.warns(UserWarning, match="never saw setting 'harbour'.*synthetic-007"):
        found = as_setting("harbour")
    np.testing.assert_allclose(found, sum(map(as_setting, ["urban", " Suburban", "RURAL"])) / 3)
    assert not found.applicable.any()


def test_sites_that_do_not_match_are_refused(model, sites):
    with pytest.raises(ValueError, match="no variable 'rain'"):
        model.predict(sites.drop_vars("rain"))
    with pytest.raises(ValueError, match=r"'K', but the model has it in 'degC'"):
        model.predict(sites.assign(temperature=sites.temperature.assign_attrs(units="K")))
    with pytest.raises(ValueError, match=r"'ft', but the model has it in 'm'"):
        model.predict(sites.assign(elevation=sites.elevation.assign_attrs(units="ft")))
    with pytest.raises(ValueError, match="holds text, but numbers in training"):
        model.predict(sites.assign(traffic=("target", ["high", "low"])))
    with pytest.raises(ValueError, match="not trained with 'lon'"):
        model.predict(zsr.Problem(sites, features=["rain"], side=["lon"]))
