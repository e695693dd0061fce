"""`fill`: readings stay, and gaps get the best that neighbours and nearby hours allow."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.signal import lfilter
from typer.testing import CliRunner

import zsr_dask as zsr
from zsr_dask.cli import app
from zsr_dask.stations.errors import Persistence
from zsr_dask.stations.gaps import _krige_in_time


@pytest.fixture(scope="module")
def truth():
    """Each station has a slow error of its own, and shares another with the network."""
    data, rng = zsr.synthetic_network(n_targets=6, days=70), np.random.default_rng(0)
    slow = lfilter([1], [1, -0.9], rng.normal(size=(7, data.sizes["time"])))
    no2 = 80 + 3 * data.wind_speed + 6 * slow[0] + 2 * slow[1:]
    return data.assign(NO2=no2.interpolate_na("time"), O3=200 - no2)


@pytest.fixture(scope="module")
def data(truth):
    data = truth.copy(deep=True)
    for station in range(6):
        data.NO2[station, 200 * station + 100 : 200 * station + 268] = np.nan
        data.NO2[station, 7 * station + 5 :: 50] = np.nan
    return data


def fit(data, y="NO2"):
    return zsr.DSIL(loss="squared").fit(zsr.Problem(data, y, ["wind_speed"], ["traffic"]))


@pytest.fixture(scope="module")
def filled(data):
    return fit(data).fill(data)


def test_one_gap_in_an_autoregressive_series_has_the_closed_form():
    known, r = np.delete(np.arange(21.0), 10), np.exp(-1 / 4)
    values = np.random.default_rng(0).normal(size=20)
    lasting = Persistence(np.array([4.0]), np.ones(1), 1.0)
    mean, variance = _krige_in_time(values, known, np.array([10.0]), lasting)
    assert mean == pytest.approx(r / (1 + r**2) * (values[9] + values[10]), abs=1e-4)
    assert variance == pytest.approx((1 - r**2) / (1 + r**2), abs=1e-4)


def test_readings_stay_as_they_are(data, filled):
    np.testing.assert_array_equal(filled.filled, data.NO2.isnull())
    for name in "prediction", "lower", "upper":
        np.testing.assert_array_equal(filled[name].where(~filled.filled), data.NO2)


def test_gaps_are_filled_nearly_as_well_as_they_can_be(truth, data, filled):
    errors, gaps = (filled.prediction - truth.NO2).values, filled.filled.values
    single = gaps & ~np.roll(gaps, 1, axis=1) & ~np.roll(gaps, -1, axis=1)
    line = (data.NO2.interpolate_na("time") - truth.NO2).values
    # A station's own error has a deviation of 4.6. Five neighbours add a fifth to its variance.
    assert np.sqrt(np.nanmean(errors[gaps & ~single] ** 2)) < 1.15 * 4.6 * 1.2**0.5
    assert np.nanmean(errors[single] ** 2) < np.nanmean(line[single] ** 2) / 2
    inside = (filled.lower <= truth.NO2) & (filled.upper >= truth.NO2)
    assert 0.84 < inside.values[gaps].mean() < 0.95


def test_an_outage_of_the_whole_network_and_its_weather_is_filled(data):
    down = data.copy(deep=True)
    down.NO2[:, 1500:1503] = down.wind_speed[:, 1500:1503] = np.nan
    found = fit(data).fill(down).isel(time=slice(1500, 1503))
    assert found.filled.all()
    assert ((found.lower < found.prediction) & (found.prediction < found.upper)).all()


def test_lazy_data_and_a_part_of_the_network_give_the_same(data, filled):
    model = fit(data)
    xr.testing.assert_allclose(model.fill(data.chunk(target=2, time=500)).compute(), filled)
    part = model.fill(data.isel(target=[4]), readings=data)
    xr.testing.assert_allclose(part, filled.isel(target=[4]))


def test_several_outputs_have_a_mask_each(data, filled):
    found = fit(data, ["NO2", "O3"]).fill(data)
    np.testing.assert_allclose(found.NO2_upper, filled.upper)
    np.testing.assert_array_equal(found.O3_filled, data.O3.isnull())


def test_a_code_for_a_gap_is_refused(data):
    with pytest.raises(ValueError, match="-999"):
        fit(data).fill(data.assign(NO2=data.NO2.fillna(-999)))


def test_the_command_writes_the_filled_records(data, filled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    zsr.write_store(data, "air.zarr")
    fit(data).save("no2.zsr")
    CliRunner().invoke(app, ["fill", "no2.zsr", "air.zarr", "out.csv"], catch_exceptions=False)
    found = pd.read_csv("out.csv")
    np.testing.assert_allclose(found.prediction, filled.prediction.values.ravel(), rtol=1e-4)
    np.testing.assert_array_equal(found.filled, filled.filled.values.ravel())


def test_a_direction_is_refused_and_a_temperature_has_no_floor(data):
    with pytest.raises(ValueError, match="is a direction"):
        fit(data, "wind_direction").fill(data)
    warm = data.assign(temperature=(data.NO2 - data.NO2.min()).assign_attrs(units="degC"))
    cold = fit(warm, "temperature").fill(
        warm.assign(temperature=(warm.temperature - 300).assign_attrs(units="degC"))
    )
    assert cold.upper.max() < 0
