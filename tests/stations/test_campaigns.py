"""`update`, against a Gaussian update in plain NumPy, and with tables as people keep them."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import zsr_dask as zsr
from zsr_dask.cli import app
from zsr_dask.stations.errors import Persistence
from zsr_dask.stations.process import condition

pytestmark = pytest.mark.filterwarnings("ignore:Outside the area")


@pytest.fixture(scope="module")
def data():
    """The last two sites read 25 more than their descriptions suggest."""
    data = zsr.synthetic_network(n_targets=12, days=56)
    raised = data.NO2 + 25 * (data.target >= data.target[10])
    return data.assign(NO2=raised.assign_attrs(data.NO2.attrs), O3=90 - data.NO2 / 3)


@pytest.fixture(scope="module")
def sites(data):
    return data.isel(target=[10, 11])


def fit(data, y="NO2", *more):
    features = ["wind_speed", zsr.Calendar(), *more]
    problem = zsr.Problem(data.isel(target=slice(10)), y, features, ["traffic"])
    return zsr.AutoDSIL(budget=1, n_components=30).fit(problem)


@pytest.fixture(scope="module")
def model(data):
    return fit(data)


def tubes(sites, span="14D"):
    weeks = sites.NO2.resample(time=span).mean().to_dataframe().reset_index()
    return weeks.rename(columns={"time": "start"}).assign(end=weeks.time + pd.Timedelta(span))


@settings(max_examples=20)
@given(st.integers(0, 1000), st.integers(1, 5), st.integers(1, 6))
def test_the_update_is_that_of_the_precisions(seed, size, count):
    rng = np.random.default_rng(seed)
    prior, noise = (np.cov(rng.normal(size=(n, 30))).reshape(n, n) for n in (size, count))
    mean, design, seen = (rng.normal(size=shape) for shape in (size, (count, size), count))
    inverse = np.linalg.inv
    covariance = inverse(inverse(prior) + design.T @ inverse(noise) @ design)
    expected = covariance @ (inverse(prior) @ mean + design.T @ inverse(noise) @ seen)
    found = condition(
        mean, prior, design.T @ inverse(noise) @ design, design.T @ inverse(noise) @ seen
    )
    np.testing.assert_allclose(found[0], expected, atol=1e-8)
    np.testing.assert_allclose(found[1], covariance, atol=1e-8)


def test_errors_go_together_as_their_dense_matrix_says():
    rng = np.random.default_rng(0)
    lasting = Persistence(np.array([0.01, 2, 30]), np.array([0.2, 0.5, 0.3]), 1.0)
    clock, values = np.sort(rng.choice(300, 80, replace=False)).astype(float), rng.random((2, 80))

    def dense(clock):
        return np.exp(-abs(clock - clock[:, None])[..., None] / lasting.scales) @ lasting.shares

    np.testing.assert_allclose(lasting.times(values, clock), values @ dense(clock))
    assert lasting.of_mean(np.array([50])) == pytest.approx(dense(np.arange(50)).mean())


@pytest.mark.parametrize("kind", ["readings", "means"])
def test_a_campaign_removes_the_bias_and_narrows_later_intervals(model, sites, kind):
    first = sites.isel(time=slice(336))
    updated = model.update(first) if kind == "readings" else model.update(sites, tubes(first))
    bare, true = sites.drop_vars("NO2"), sites.NO2.sel(time="2021-02").mean("time")
    before, after = (
        one.predict_interval(bare, period="month").isel(time=1) for one in (model, updated)
    )
    assert (abs(after.prediction - true) < abs(before.prediction - true) / 2).all()
    assert (after.upper - after.lower < before.upper - before.lower).all()


def test_only_a_site_with_the_same_name_and_description_is_known(model, sites):
    def width(at):
        found = updated.predict_interval(at, period="month").isel(time=0)
        return (found.upper - found.lower).values

    updated = model.update(sites)
    for others in (
        sites.assign_coords(target=["x", "y"]),
        sites.assign(traffic=sites.traffic * 1.2),
    ):
        assert (width(others) > 5 * width(sites)).all()


def test_nothing_is_learned_twice(model, data, sites):
    updated = model.update(sites.isel(time=slice(336)))
    with pytest.raises(ValueError, match="no new reading"):
        updated.update(data.isel(time=slice(336)))
    overlapping, rest = sites, sites.assign(NO2=sites.NO2.where(sites.time >= sites.time[336]))
    xr.testing.assert_allclose(*(updated.update(one).predict(sites) for one in (overlapping, rest)))


def scatter(model, sites, table):
    """The level is off by the tubes' mean error, so it is the errors about it that count."""
    return (model.update(sites, table).predict(sites) - sites.NO2).std("time").mean()


@pytest.fixture(scope="module", params=[np.nan, 0.1])
def exact_tubes(request, model, sites):
    """Weekly means, with or without a stated uncertainty, and the scatter that they leave."""
    table = tubes(sites, "7D").assign(uncertainty=request.param)
    return table, scatter(model, sites, table)


@pytest.mark.parametrize("seed", range(3))
def test_the_tubes_own_errors_are_not_taken_for_a_response(model, sites, seed, exact_tubes):
    table, exact = exact_tubes
    noisy = table.assign(NO2=table.NO2 * np.random.default_rng(seed).normal(1, 0.15, len(table)))
    assert scatter(model, sites, noisy) < 1.3 * exact


def test_an_uncertain_mean_counts_for_less(model, sites):
    sure, unsure = (model.update(sites, tubes(sites).assign(uncertainty=u)) for u in (0, 1000))
    moved, hardly = (
        one.predict(sites).mean() - model.predict(sites).mean() for one in (sure, unsure)
    )
    assert moved > 15
    # The new sites' descriptions still change how the descriptors are standardised.
    assert abs(hardly) < 0.03 * moved


def test_an_update_is_the_same_from_lazy_data_and_after_saving(data, sites, tmp_path):
    model = fit(data, ["NO2", "O3"], zsr.NetworkReadings())
    expected = model.update(sites.drop_vars("O3"), readings=data).predict(sites, readings=data)
    model.update(data.drop_vars("O3").chunk(target=1)).save(tmp_path / "model.zsr")
    found = zsr.load_model(tmp_path / "model.zsr").predict(sites, readings=data)
    xr.testing.assert_allclose(found, expected)
    xr.testing.assert_allclose(found.O3, model.predict(sites, readings=data).O3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"NO2": "high"}, "'high' is not a number"),
        ({"NO2": [-999, *range(30, 37)]}, "-999"),
        ({"end": "soon"}, "'soon' is not a date"),
        ({"start": "01/02/2021", "end": "01/03/2021"}, "day or the month first"),
        ({"end": "2020-01-01"}, "end after it starts"),
        ({"target": "synthetic-01"}, "Did you mean"),
        ({"start": "2030-01-01", "end": "2030-02-01"}, "weather that covers"),
    ],
)
def test_a_wrong_table_is_explained(model, sites, change, message):
    with pytest.raises(ValueError, match=message):
        model.update(sites, tubes(sites).assign(**change))


def test_means_in_other_units_are_refused(model, sites):
    with pytest.raises(ValueError, match="ppb"):
        model.update(sites, tubes(sites).rename(columns={"NO2": "NO2 (ppb)"}))


def test_the_papers_model_cannot_be_updated(data, sites):
    model = zsr.DSIL(loss="squared", side_scale=1).fit(zsr.Problem(data, "NO2", ["wind_speed"]))
    with pytest.raises(ValueError, match="no station effect"):
        model.update(sites)


@pytest.mark.parametrize("given", ["campaign.zarr new.zsr", "sites.csv new.zsr --means tubes.csv"])
def test_the_command_brings_the_sites_their_weather(model, data, given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stations, sites = data.isel(target=slice(10)), data.isel(target=[10, 11])
    sites = sites[["NO2", "traffic", "lon", "lat"]]
    campaign = sites.isel(time=slice(672, 1008))
    zsr.write_store(stations, "air.zarr")
    zsr.write_store(campaign, "campaign.zarr")
    sites.drop_dims("time").to_dataframe().to_csv("sites.csv")
    tubes(campaign).to_csv("tubes.csv", index=False)
    model.save("no2.zsr")
    words = f"update no2.zsr {given} --weather air.zarr".split()
    CliRunner().invoke(app, words, catch_exceptions=False)

    sites = sites.merge(zsr.sample_stations(stations[["wind_speed", "lon", "lat"]], sites))
    means = tubes(campaign) if "--means" in given else None
    expected = model.update(sites.assign(NO2=campaign.NO2), means).predict(sites)
    np.testing.assert_allclose(zsr.load_model("new.zsr").predict(sites), expected, rtol=1e-3)


def test_an_uncertainty_may_be_a_percentage_but_not_a_code(model, sites):
    table = tubes(sites)
    absolute = model.update(sites, table.assign(uncertainty=table.NO2 / 10))
    relative = model.update(sites, table.assign(**{"uncertainty (%)": 10}))
    xr.testing.assert_allclose(relative.predict(sites), absolute.predict(sites))
    with pytest.raises(ValueError, match="-999"):
        model.update(sites, table.assign(uncertainty=-999))


def test_daily_means_are_not_taken_for_midnights(model, sites):
    with pytest.raises(ValueError, match="trained on hours"):
        model.update(daily := sites.isel(time=slice(None, None, 24)))
    with pytest.raises(ValueError, match="trained on hours"):
        model.predict_interval(daily, period="month")


def test_two_stations_that_are_alike_do_not_overrule_a_campaign():
    data = zsr.synthetic_network(n_targets=12, days=59).isel(time=slice(744))
    stations, site = data.isel(target=[0, 1]), data.isel(target=[6])
    problem = zsr.Problem(stations, "NO2", ["wind_speed", zsr.NetworkReadings()], ["traffic"])
    model = zsr.AutoDSIL(1, 30).fit(problem).update(site, readings=stations)
    found = model.predict_interval(site, period="month", readings=stations).isel(time=0, target=0)
    assert found.lower < site.NO2.mean() < found.upper
    assert float(found.prediction) == pytest.approx(float(site.NO2.mean()), rel=0.05)
