"""Under default settings, a model is kept from each kind of wrong result."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import zsr_dask as zsr

pytestmark = pytest.mark.filterwarnings("ignore:Outside the area")
WEATHER = ["temperature", "rain", "wind_speed"]
MODELS = [
    zsr.DSIL(loss="squared"),
    zsr.DSIL(loss="squared", side_scale=0.3),
    zsr.AutoDSIL(budget=1, n_components=20),
    zsr.Baseline(loss="squared"),
]
each_model = pytest.mark.parametrize("model", MODELS, ids=repr)


@pytest.fixture
def data():
    return zsr.synthetic_network(n_targets=7, days=21)


def posed(data, *more, side=("traffic",)):
    return zsr.Problem(data, "NO2", [*WEATHER, *more], side)


@each_model
def test_an_output_that_is_never_negative_has_a_floor_unless_the_method_is_raw(model, data):
    data["NO2"] = (8 - 3 * data.wind_speed).clip(0) ** 2
    assert model.fit(posed(data)).predict(data).min() >= 0
    raw = zsr.DSIL(loss="squared", standardize=False).fit(posed(data))
    assert raw.predict(data).min() < 0


@each_model
def test_weather_beyond_the_training_range_is_flagged_and_followed_only_so_far(model, data):
    site = data.isel(target=[0]).copy(deep=True)
    site.wind_speed[0, 100] = 150
    found = model.fit(posed(data)).predict(site)
    assert np.flatnonzero(~found.in_range).tolist() == [100]
    assert 0 <= found[0, 100] < 2 * data.NO2.max()


@each_model
def test_kelvin_are_refused_by_name_and_another_season_is_predicted(model, data):
    model.fit(posed(data))
    with pytest.raises(ValueError, match="'temperature' is mostly near"):
        model.predict(data.assign(temperature=data.temperature + 273.15))
    assert model.predict(data.assign(temperature=data.temperature + 22)).notnull().any()


@each_model
@pytest.mark.parametrize("noise", [0, 1e-7])
def test_a_variable_that_was_constant_is_ignored_and_flagged(model, data, noise):
    data["height"] = xr.ones_like(data.rain, float) * (4 + noise * (data.traffic > data.traffic[3]))
    usual = model.fit(posed(data, "height")).predict(data)
    moved = model.predict(data.assign(height=data.height + 400))
    np.testing.assert_allclose(moved, usual, atol=1e-4)
    assert not moved.in_range.any()


def test_a_few_impossible_values_do_not_bend_the_fit(data):
    spoilt, model = data.copy(deep=True), zsr.DSIL(loss="squared")
    spoilt.wind_speed[2, 40:43], spoilt.NO2[4, 300] = 4321, 54321
    found, expected = (model.fit(posed(one)).predict(data) for one in (spoilt, data))
    assert abs(found - expected).mean() < 0.1


@pytest.mark.parametrize("name", ["NO2", "temperature"])
def test_a_code_for_a_gap_is_refused_by_name(data, name):
    data[name][:, ::40] = -9999
    with pytest.raises(ValueError, match=f"'{name}' holds -9999"):
        zsr.DSIL().fit(posed(data))


def test_a_fit_that_drops_most_rows_names_the_variable(data):
    data.rain[:, 100:] = np.nan
    with pytest.warns(UserWarning, match="'rain'"):
        zsr.DSIL(loss="squared").fit(posed(data))


def test_three_weeks_teach_no_annual_cycle(data):
    model = zsr.DSIL(loss="squared").fit(posed(data, zsr.Calendar()))
    data = data.assign_coords(target=list("abcdefg"))  # sites with no record of their own
    spring = data.assign_coords(time=data.time + np.timedelta64(7 * 8, "D"))
    np.testing.assert_allclose(model.predict(spring), model.predict(data))


def test_a_model_without_a_zone_keeps_its_clock(data):
    model = zsr.DSIL(loss="squared").fit(posed(bare := data.drop_attrs(), zsr.Calendar()))
    np.testing.assert_allclose(
        model.predict(bare.assign_attrs(timezone="Asia/Tokyo")), model.predict(bare)
    )


def test_longitude_is_continuous_across_the_date_line(data):
    lon = data.lon.astype(float) - data.lon.median()
    found, expected = (
        zsr.DSIL(loss="squared", side_scale=1).fit(posed(one, side=["lon"])).predict(one)
        for one in (data.assign(lon=lon % 360 - 180), data.assign(lon=lon))
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_transform_refuses_readings_that_are_truly_negative(data):
    with pytest.raises(ValueError, match="negative only by noise"):
        zsr.DSIL(output_transform="sqrt").fit(posed(data.assign(NO2=data.NO2 - 20)))


def test_instruments_at_one_place_share_their_folds(data):
    both = xr.concat([data, data.assign_coords(target=list("abcdefg"))], "target")
    for fold in zsr.ZeroShotKFold(3, time_block="1D").split(posed(both)):
        assert not {*fold.train_targets % 7} & {*fold.test_targets % 7}


def test_kriging_is_drawn_to_a_monitor_and_widens_when_it_is_down(data):
    stations = data.isel(target=slice(1, None))
    model = zsr.DSIL(loss="squared").fit(zsr.Problem(stations, "NO2", [zsr.NetworkReadings()]))
    site = data.isel(target=[1]).drop_vars("NO2").assign_coords(target=["beside"])
    down = stations.assign(NO2=stations.NO2.where(stations.target > stations.target[3]))
    near, far = (model.predict_interval(site, readings=one) for one in (stations, down))
    errors = [np.nanstd(one.prediction[0] - data.NO2[1].values) for one in (near, far)]
    assert errors[0] < 0.7 * errors[1]
    assert (far.upper - far.lower).mean() > 1.1 * (near.upper - near.lower).mean()


def test_a_csv_keeps_the_flag_of_applicability(data, tmp_path):
    sites = data.isel(target=[0, 1], time=[0]).assign(traffic=("target", [data.traffic[0], 700]))
    zsr.write_predictions(zsr.DSIL().fit(posed(data)).predict(sites), tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv").applicable.tolist() == [True, False]
