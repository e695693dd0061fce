"""What the process of levels says of places, mostly from tables with one value for each site."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import zsr_dask as zsr
from tests.stations.towns import annual, fit, split, town

pytestmark = pytest.mark.filterwarnings("ignore:Outside the area")


def table(count, seed=0, **options):
    return town(count, 30, seed, **options).drop_vars("wind").mean("time").to_dataframe()


def of_table(sites, *side, y="NO2"):
    return zsr.AutoDSIL().fit(zsr.Problem(sites, y, side=side), progress=False)


@pytest.fixture(scope="module")
def sites():
    return table(140)


@pytest.fixture(scope="module")
def model(sites):
    return of_table(sites[:40], "traffic", "lon", "lat")


def test_a_table_gives_results_over_its_sites_alone(model, sites, tmp_path):
    new = sites[40:].drop(columns="NO2")
    found, true = model.predict_interval(new), sites.NO2[40:].to_numpy()
    assert found.prediction.dims == ("target",)
    assert 0.82 <= ((found.lower <= true) & (true <= found.upper)).mean() <= 0.97
    assert np.log(found.prediction / true).std() < 0.125  # 0.104 at best
    assert model.exceedance(new[:1], found.upper[0].item()).item() == pytest.approx(0.05)
    model.save(tmp_path / "model.zsr")
    loaded = zsr.load_model(tmp_path / "model.zsr")
    xr.testing.assert_allclose(loaded.predict(new.to_xarray()), found.prediction)


@pytest.mark.parametrize("values", [(2.0, 16.0), (1.0, 30.0)])
def test_two_sites_that_differ_widely_do_not_put_others_above_both(sites, values):
    model = of_table(sites[:2].assign(NO2=values), "lon", "lat")
    assert values[0] < model.predict(sites[2:]).median() < values[1]


def test_a_table_takes_no_feature_that_needs_times(sites):
    with pytest.raises(ValueError, match="one value for each site"):
        zsr.Problem(sites, "NO2", [zsr.Calendar()])


def test_an_amount_scales_and_a_temperature_shifts(model, sites):
    side, new = ["traffic", "lon", "lat"], sites[40:45]
    tenfold = of_table(sites[:40].assign(NO2=10 * sites.NO2), *side).predict_interval(new)
    xr.testing.assert_allclose(tenfold, 10 * model.predict_interval(new), rtol=1e-4)
    celsius, kelvin = (
        of_table(sites[:40].assign(temp=sites.NO2 + zero), *side, y="temp").predict_interval(new)
        for zero in (0, 273.15)
    )
    xr.testing.assert_allclose(kelvin - 273.15, celsius, atol=1e-3)


def test_roads_and_a_regional_gradient_add_up():
    sites = table(130, own=0.02)
    sites["NO2"] *= np.exp(3 * sites.lon)
    model = of_table(sites[:30], "traffic", "lon", "lat")
    assert np.log(model.predict(sites[30:]) / sites.NO2[30:].to_numpy()).std() < 0.06
    summary = model.summary()
    assert summary.shares["unexplained"] < 0.1 < summary.shares.drop("unexplained").min()
    assert summary.descriptors.effect["traffic"] == pytest.approx(26, abs=6)  # exp(0.8 / √12)
    assert "traffic" in str(summary)


@pytest.fixture(scope="module")
def cluttered():
    sites, noise = table(160, own=0.03, slope=1.2), np.random.default_rng(0).normal(size=(160, 199))
    sites = sites.join(pd.DataFrame(noise, sites.index).add_prefix("n"))
    sites["NO2"] *= np.exp(-0.2 * sites.n7)
    return sites, of_table(sites[:60], "traffic", *sites.filter(regex=r"n\d"))


def test_two_of_two_hundred_descriptors_are_found(cluttered):
    sites, model = cluttered
    assert np.log(model.predict(sites[60:]) / sites.NO2[60:].to_numpy()).std() < 0.07
    assert model.summary().descriptors.direction[:2].to_dict() == {
        "traffic": "higher",
        "n7": "lower",
    }


def test_only_what_matters_puts_a_site_outside(cluttered):
    sites, model = cluttered
    assert model.applicability(sites[60:].assign(n3=6.0)).applicable.mean() > 0.8
    found = model.applicability(sites[60:].assign(traffic=1.6))
    assert not found.applicable.any()
    assert set(found.beyond) == {"traffic"}


def test_a_constant_and_the_order_of_sites_and_columns_change_nothing(model, sites):
    sites = sites.assign(height=2.5)
    other = of_table(sites[39::-1], "lat", "height", "lon", "traffic")
    xr.testing.assert_allclose(*(m.predict_interval(sites[40:50]) for m in (model, other)))


def test_two_sites_that_agree_do_not_vouch_for_the_rest(sites):
    found = of_table(sites[:2].assign(NO2=[30, 30.1])).predict_interval(sites[2:3])
    assert found.lower < 26 < 35 < found.upper


def test_gardens_have_narrower_intervals_and_no_bulls_eyes():
    data, rng = town(50, 60, own=0, slope=0), np.random.default_rng(0)
    factors = np.r_[rng.normal(0.5, 0.02, 14), rng.lognormal(0, 0.3, 35), 2.5]
    kinds = ("target", ["garden"] * 14 + ["street"] * 36)
    data = data.assign(NO2=data.NO2 * factors[:, None], setting=kinds)
    model = fit(data, ["setting"], zsr.NetworkReadings())
    near = data.drop_vars("NO2").assign(lat=data.lat + 0.002).assign_coords(target=range(50))
    found = model.predict_interval(near, period="month", readings=data).isel(time=0)
    relative = (found.upper - found.lower) / found.prediction
    assert relative[:14].mean() < 0.5 * relative[14:].mean()
    gardens = model.predict(near.assign(setting=("target", ["garden"] * 50)), readings=data)
    np.testing.assert_allclose(gardens.mean("time"), data.NO2[:14].mean(), rtol=0.07)


def test_borrowed_weather_widens_a_new_sites_interval():
    data = town(50, own=0.02)
    shelter = xr.DataArray(np.random.default_rng(1).normal(0, 0.5, 50), dims="target")
    stations, new = split(
        data.assign(wind=shelter + data.wind, NO2=data.NO2 / np.exp(0.3 * shelter)), 20
    )
    model, wind = fit(stations), zsr.sample_stations(stations[["wind", "lon", "lat"]], new).wind
    assert annual(model, new.assign(wind=wind)).inside.mean() >= 0.8
    assert annual(model, new.assign(wind=wind.drop_attrs())).inside.mean() < 0.6


def test_a_site_that_reads_next_to_nothing_sways_no_other(model, sites):
    odd = sites[:40].copy()
    odd.iloc[3, odd.columns.get_loc("NO2")] = 0.01
    spoilt = of_table(odd, "traffic", "lon", "lat")
    np.testing.assert_allclose(
        *(m.predict_interval(sites[40:60]).to_dataarray() for m in (model, spoilt)), rtol=0.08
    )
    assert spoilt.predict(odd)[3].item() == pytest.approx(0.01, rel=0.01)
    with pytest.raises(ValueError, match="works in ratios"):
        model.update(sites[40:41].assign(NO2=0.0))


def test_a_word_among_numbers_does_not_make_them_categories(sites):
    with pytest.raises(ValueError, match="mostly numbers, but holds 'n/a'"):
        of_table(sites.assign(traffic=["n/a", *sites.traffic[1:]]), "traffic")


def test_a_measured_site_at_0_0_is_refused_by_name(sites):
    lost = sites[:9].copy()
    lost.loc["s004", ["lon", "lat"]] = 0
    with pytest.raises(ValueError, match="'s004' are at"):
        of_table(lost, "lon", "lat")


def test_one_unusual_site_among_many_does_not_break_the_fit(monkeypatch):
    monkeypatch.setattr("zsr_dask.stations.covariance._MOST_SITES", 24)
    east, north, noise = np.random.default_rng(0).random((3, 100))
    table = pd.DataFrame({"lon": 4 + east, "lat": 51 + north, "NO2": 20 + 10 * east + noise})
    for unusual in range(4):
        table["kind"] = np.where(table.index == unusual, "garden", "street")
        problem = zsr.Problem(table[:90], "NO2", side=["lon", "lat", "kind"])
        found = zsr.AutoDSIL().fit(problem, progress=False).predict_interval(table[90:])
        np.testing.assert_allclose(found.prediction, table.NO2[90:], atol=2)
