"""What AutoDSIL chooses, remembers and says of each period."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.signal import lfilter

import zsr_dask as zsr
from zsr_dask.models import shared_response

pytestmark = pytest.mark.filterwarnings("ignore:Outside the area")


@pytest.fixture(scope="module")
def data():
    """Pollution that builds up over calm hours, with an unexplained level at each site."""
    rng, time = np.random.default_rng(0), pd.date_range("2021", periods=8760 // 4, freq="4h")
    wind = rng.gamma(3, 1, (36, len(time)))
    calm = lfilter([0.2], [1, -0.8], 3 - wind)
    no2 = 40 + 15 * calm + 4 * rng.normal(size=(36, 1)) + rng.normal(size=wind.shape)
    grid, names = ("target", "time"), [f"s{n:02}" for n in range(36)]
    return xr.Dataset({"wind": (grid, wind), "NO2": (grid, no2)}, {"target": names, "time": time})


def fit(data, **options):
    problem = zsr.Problem(data.isel(target=slice(12)), "NO2", ["wind"])
    return zsr.AutoDSIL(n_components=30, **options).fit(problem)


@pytest.fixture(scope="module")
def model(data):
    return fit(data)


@pytest.fixture(scope="module")
def sites(data):
    return data.isel(target=slice(12, None))


def test_it_adds_running_means_where_they_help_and_loses_no_row(model, sites):
    errors = model.predict(sites) - sites.NO2
    assert errors.notnull().all()
    assert errors.std("time").mean() < 2.5  # 6.9 from this hour's wind alone
    assert model.n_dropped_rows_ == 0


def test_a_site_without_earlier_weather_gets_a_sound_prediction_and_a_wider_interval(model, sites):
    hours = np.arange(200, 2000, 200)  # too far apart to remember each other
    alone = xr.concat([model.predict_interval(sites.isel(time=[n])) for n in hours], "time")
    known = model.predict_interval(sites).isel(time=hours)
    best = 40 + 3 * (3 - sites.wind.isel(time=hours))
    assert ((alone.prediction - sites.NO2) ** 2).mean() < 1.15 * ((best - sites.NO2) ** 2).mean()
    assert (alone.upper - alone.lower > known.upper - known.lower).all()


def test_the_budget_bounds_the_candidates_and_their_record_is_saved(data, model, tmp_path):
    assert len(fit(data, budget=2).tuning_) == 2
    model.save(tmp_path / "model.zsr")
    loaded = zsr.load_model(tmp_path / "model.zsr")
    pd.testing.assert_frame_equal(loaded.tuning_, model.tuning_)
    assert zsr.DSIL(**loaded.best_params_).get_params().items() >= model.best_params_.items()


def test_the_order_of_the_stations_changes_nothing(data, model, sites):
    backwards = fit(data.isel(target=slice(11, None, -1)))
    xr.testing.assert_allclose(backwards.predict_interval(sites), model.predict_interval(sites))


def test_single_precision_errs_by_under_a_thousandth_of_the_interval(data, monkeypatch):
    found = fit(data, budget=1).predict_interval(data[["wind"]].isel(target=[20]))
    monkeypatch.setattr(shared_response, "_ROUNDING", 0)
    exact = fit(data, budget=1).predict_interval(data[["wind"]].isel(target=[20]))
    assert 0 < (abs(found - exact) / (exact.upper - exact.lower)).to_dataarray().max() < 1e-3
    xr.testing.assert_allclose(found, exact, atol=0.02)


def test_a_sites_own_error_does_not_average_out_over_a_year(model, sites):
    year = model.predict_interval(sites, 0.9, "year").squeeze("time")
    np.testing.assert_allclose(year.prediction, model.predict(sites).mean("time"))
    # The sites' levels have a deviation of 4, which twelve stations measure only roughly.
    assert (abs((year.upper - year.lower) / (2 * 1.645 * 4) - 1) < 0.5).all()
    true = sites.NO2.mean("time")
    assert ((year.lower <= true) & (true <= year.upper)).mean() > 0.75


@pytest.mark.parametrize("period", ["hour", "day", "max8h", "month", "year"])
def test_the_chance_of_passing_an_upper_bound_is_the_intervals_tail(model, sites, period):
    site = sites.isel(target=[0])
    upper = model.predict_interval(site, 0.8, period).upper.dropna("time").isel(time=-1)
    chance = model.exceedance(site, upper.item(), period).sel(time=upper.time)
    assert chance.item() == pytest.approx(0.1, abs=0.01)


def test_a_counts_interval_allows_for_the_sites_own_error(model, sites):
    found = model.expected_exceedances(sites, 45, "day", level=0.9)
    true = (sites.NO2.resample(time="1D").mean() > 45).sum("time")
    assert ((found.lower <= true) & (true <= found.upper)).mean() > 0.75
    assert (found.upper - found.lower > 2 * 1.645 * 365**0.5).all()  # twice any binomial's


def test_a_year_without_a_summer_has_no_mean(model, sites):
    summer = (sites.time >= np.datetime64("2021-07-01")) & (sites.time < np.datetime64("2021-09"))
    site = sites.isel(target=[0])
    found = model.predict_interval(site.assign(wind=site.wind.where(~summer)), period="year")
    assert found.prediction.isnull().all()
