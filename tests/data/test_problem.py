import dask.array as da
import numpy as np
import pytest
import xarray as xr

import zsr_dask as zsr
from tests.networks import FEATURES, no2_problem, no_computing
from tests.oracles import network


def coefficients(data, client=None):
    return zsr.DSIL(loss="squared").fit(no2_problem(data), client=client).coef_


def test_making_a_problem_reads_no_rows(small_store):
    with no_computing():
        problem = no2_problem(zsr.open_store(small_store))
    assert problem.feature_names[:4] == ["temperature", "rain", "wind_speed", "wind_speed_u"]


LAYOUTS = {
    "by time": lambda data: data.chunk(time=500, target=-1),
    "uneven": lambda data: data.chunk(target=4).assign(rain=data.rain.chunk(target=3, time=700)),
    "half lazy": lambda data: data.assign(NO2=data.NO2.chunk(target=1)),
    "transposed": lambda data: data.transpose("time", "target"),
    "shuffled": lambda data: data.chunk(target=1).isel(target=[3, 1, 8, 0, 2, 4, 7, 6, 5]),
    "backwards": lambda data: data.isel(time=slice(None, None, -1)),
    "zoned": lambda data: data.assign_coords(time=data.indexes["time"].tz_localize("UTC")),
    "reduced": lambda data: (lazy := data.chunk(target=1)).assign(
        rain=lazy.rain + 0 * lazy.rain.sum()
    ),
    "coordinates": lambda data: data.set_coords(["traffic", "setting"]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_of_the_dataset_changes_nothing(small_network, layout, client, monkeypatch):
    expected = coefficients(small_network)
    monkeypatch.setattr("zsr_dask.data.loading._LEAST_BYTES", 2**19)
    monkeypatch.setattr("zsr_dask.data.loading._MOST_BYTES", 2**19)
    for where in None, client:
        found = coefficients(LAYOUTS[layout](small_network), where)
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-9)


@pytest.mark.filterwarnings("ignore:The data type")
def test_persisted_and_plain_zarr_datasets(small_network, client, tmp_path):
    expected = coefficients(small_network)
    persisted = client.persist(small_network.chunk(target=2))
    with client.as_current():
        np.testing.assert_allclose(coefficients(persisted, client), expected, rtol=1e-6)
    small_network.to_zarr(tmp_path / "plain.zarr", consolidated=False)
    for chunks in None, {}:
        data = xr.open_zarr(tmp_path / "plain.zarr", chunks=chunks, consolidated=False)
        np.testing.assert_allclose(coefficients(data, client), expected, rtol=1e-6)


def test_shared_instances_equal_repeated_ones(client):
    X, S, Y = network()
    repeated = zsr.Problem.from_arrays(np.broadcast_to(X[0], X.shape), S, Y)
    expected = zsr.DSIL().fit(repeated).coef_
    for shared in X[0], da.from_array(X[0], (7, 1)):
        found = zsr.DSIL().fit(zsr.Problem.from_arrays(shared, S, Y), client).coef_
        np.testing.assert_allclose(found, expected, atol=1e-9)


def test_incomplete_rows_are_left_out_and_counted(small_network):
    complete = int((small_network.NO2 + small_network.temperature).count())
    model = zsr.DSIL(loss="squared").fit(no2_problem(small_network))
    assert (model.n_rows_, model.n_dropped_rows_) == (complete, small_network.NO2.size - complete)


def changed(data, name, index, value):
    data = data.copy(deep=True)
    data[name][index] = value
    return data


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d.rename(NO2="no2"), "no variable 'NO2'. Did you mean 'no2'"),
        (lambda d: d.rename(traffic="trafic"), "Did you mean 'trafic'"),
        (lambda d: changed(d, "traffic", 2, np.nan), "no side information 'traffic'.*-002"),
        (lambda d: changed(d, "setting", 1, " "), "no side information 'setting'.*-001"),
        (lambda d: changed(d, "traffic", 2, np.inf), "infinite side information"),
        (lambda d: changed(d, "rain", (4, 30), -np.inf), "'rain' is infinite.*-004.*01-02T06"),
        (lambda d: changed(d, "wind_direction", (0, 0), 999), "999, which is no direction"),
        (lambda d: d.assign(traffic=d.rain), "one value per target"),
        (lambda d: d.assign(rain=d.rain.astype(str)), "does not hold numbers"),
        (lambda d: d.assign(rain=d.rain * np.nan), "No row has both"),
        (lambda d: d.isel(target=[0, 0, 1]), "repeats the target"),
        (lambda d: d.isel(time=[]), "empty"),
        (lambda d: d.rename(target="station"), "needs dimensions"),
        (lambda d: d.drop_vars("time"), "Calendar needs dates"),
        (lambda d: d.assign_attrs(timezone="Madrid"), "no time zone 'Madrid'"),
    ],
)
def test_bad_data_is_named(small_network, spoil, message):
    with pytest.raises(ValueError, match=message):
        coefficients(spoil(small_network))


def test_bad_roles_are_named(small_network):
    with pytest.raises(ValueError, match="cannot be a feature too"):
        zsr.Problem(small_network, "NO2", ["NO2"])
    with pytest.raises(TypeError, match=r"Calendar\(\)"):
        zsr.Problem(small_network, "NO2", [zsr.Calendar])
    with pytest.raises(ValueError, match="no output"):
        zsr.DSIL().fit(zsr.Problem(small_network, None, FEATURES))
    with pytest.raises(ValueError, match=r"\(2, 5\), not \(5, 2\)"):
        zsr.Problem.from_arrays(np.ones((5, 3)), np.ones((2, 1)), np.ones((5, 2)))


def test_features_may_not_overwrite_each_other(small_network):
    data = small_network.assign(weekend=small_network.rain)
    with pytest.raises(ValueError, match="both make a column 'weekend'"):
        zsr.Problem(data, "NO2", ["weekend", zsr.Calendar()])
    twice = zsr.Problem(data, "NO2", ["wind_speed", zsr.Wind("wind_speed", "wind_direction")])
    assert len(twice.feature_names) == 3


def test_rounding_never_becomes_a_feature(small_network):
    data = small_network.assign_attrs(timezone="UTC")
    data["traffic"] = "target", [0.1 + 0.2 - 0.3, *[0] * 8]
    noons = data.isel(time=slice(None, None, 12))
    noons["wind_direction"] = 180.0 * (noons.wind_direction > 180)
    model = zsr.DSIL(loss="squared").fit(no2_problem(noons))
    assert abs(model.predict(data.assign(traffic=data.traffic + 1))).max() < 10 * data.NO2.max()
