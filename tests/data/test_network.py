import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import haversine_distances

import zsr_dask as zsr
from tests.networks import FEATURES, SIDE, no_computing
from zsr_dask.data.sites import positions
from zsr_dask.solvers.kriging import inverse_distance, krige

EVERYTHING = [*FEATURES, zsr.Lags("temperature"), zsr.NetworkReadings()]


def plain_idw(data, known, power=2):
    away = haversine_distances(np.radians(np.column_stack([data.lat, data.lon])))
    np.fill_diagonal(away, np.inf)
    weights, y = away[:, known] ** -power, data.NO2.values[known]
    return weights @ np.nan_to_num(y) / (weights @ np.isfinite(y))


@pytest.mark.parametrize("power", [1, 2])
def test_idw_draws_on_each_folds_training_targets(small_network, power):
    data = small_network.assign(lon=(small_network.lon + 183.7 + 180) % 360 - 180)
    problem, cv = zsr.Problem(data, "NO2"), zsr.ZeroShotKFold()
    result = zsr.cross_validate(zsr.IDW(power), problem, cv=cv)
    for fold, mse in zip(cv.split(problem), result.folds.mse, strict=True):
        block = np.ix_(fold.test_targets, fold.test_times)
        expected = plain_idw(data, fold.train_targets, power)[block]
        np.testing.assert_allclose(result.predictions.values[block], expected)
        assert mse == pytest.approx(np.nanmean((expected - data.NO2.values[block]) ** 2))


def test_a_training_target_never_sees_itself(small_network):
    found = zsr.IDW().fit(zsr.Problem(small_network, "NO2")).predict(small_network)
    np.testing.assert_allclose(found, plain_idw(small_network, np.arange(9)))


def test_the_power_can_be_tuned(small_network):
    found = zsr.search(zsr.IDW(), zsr.Problem(small_network, "NO2"), {"power": [0, 2, 9]})
    assert found.tuning.mse.nunique() == 3


@given(st.integers(0, 99))
def test_kriging_solves_its_system_for_the_neighbours_present(seed):
    rng = np.random.default_rng(seed)
    points, readings = rng.normal(size=(6, 2)), rng.normal(size=(5, 12))
    readings[rng.random(readings.shape) < 0.5] = np.nan
    apart = np.linalg.norm(points[:, None] - points, axis=2)
    covariance, adjustment = 9 - apart + 0.7 * np.eye(6), rng.uniform(0.5, 2, (5, 2))
    found = krige(readings, adjustment, covariance[:5, :5], covariance[5, :5], covariance[5, 5])
    for estimates, values in zip(np.transpose(found), readings.T, strict=True):
        if not len(at := np.flatnonzero(np.isfinite(values))):
            assert np.isnan(estimates).all()
            continue
        between, (levels, gains) = covariance[np.ix_(at, at)], adjustment[at].T
        simple, mean = np.linalg.solve(between, np.c_[covariance[5, at], np.ones(len(at))]).T
        weights = simple + mean * (1 - simple.sum()) / mean.sum()
        variance = covariance[5, 5] - 2 * weights @ covariance[5, at] + weights @ between @ weights
        neutral = weights @ ((values[at] - levels) / gains)
        assert estimates == pytest.approx([weights @ values[at], neutral, variance])


def test_the_stations_weights_give_the_estimates_of_an_hour_with_no_gap():
    data = zsr.synthetic_network(n_targets=40, days=2)
    stations, sites = data.isel(target=slice(28)), data.isel(target=slice(28, None), time=[0])
    problem = zsr.Problem(stations, "NO2", [zsr.NetworkReadings(n_neighbors=24)], ["traffic"])
    network = zsr.DSIL(loss="squared", side_scale=1.0).fit(problem)._state.inputs.network
    readings = stations.isel(time=[0]).fillna(20.0)
    columns = network.attach(sites, readings)
    weights = network.weights(positions(sites, ["lon", "lat"]), network.side_of(sites)).toarray()
    for name, part in zip(network.names, np.hsplit(weights, 2), strict=True):
        np.testing.assert_allclose(part @ readings.NO2.values, columns[name])


def test_a_long_record_in_single_precision_gives_each_hour_its_own_estimate():
    rng = np.random.default_rng(0)
    readings, away = rng.gamma(2, 20, (24, 5000)).astype("f4"), rng.uniform(1, 9, 24)
    readings[rng.random(readings.shape) < 0.05] = np.nan
    weights = away**-2
    expected = weights @ np.nan_to_num(readings) / (weights @ np.isfinite(readings))
    np.testing.assert_allclose(inverse_distance(readings, away, 2), expected, rtol=1e-12)
    # Among uncorrelated neighbours, kriging takes the plain mean.
    kriged = krige(readings, np.ones((24, 2)), np.eye(24), np.zeros(24), 1.0)[0]
    np.testing.assert_allclose(kriged, np.nanmean(readings.astype(float), axis=0), rtol=1e-12)


def test_a_station_at_the_same_place_takes_the_weight_while_it_runs(small_network):
    model = zsr.IDW().fit(zsr.Problem(small_network, "NO2"))
    twin = small_network.isel(target=[2]).assign_coords(target=["twin"])
    found = model.predict(twin.drop_vars("NO2"), readings=small_network).values[0]
    expected = twin.NO2[0].fillna(plain_idw(small_network, np.arange(9))[2])
    np.testing.assert_allclose(found, expected)


def test_new_sites_are_predicted_lazily_from_given_readings(small_store, tmp_path):
    data = zsr.open_store(small_store)
    problem = zsr.Problem(data.isel(target=slice(8)), "NO2", EVERYTHING, SIDE)
    zsr.DSIL(1e-3, loss="squared").fit(problem).save(tmp_path / "m.zsr")
    model, site = zsr.load_model(tmp_path / "m.zsr"), data.isel(target=[8], time=slice(500))
    with pytest.raises(ValueError, match="readings=data"):
        model.predict(site)
    with pytest.warns(UserWarning, match="lack the training stations"):
        model.predict(site, readings=data.isel(target=slice(3)))
    with pytest.raises(ValueError, match="none of the times"):
        model.predict(site, readings=data.isel(time=slice(600, None)))
    with no_computing():
        found = model.predict(
            site.drop_vars("NO2"), readings=data.isel(target=slice(None, None, -1))
        )
    np.testing.assert_allclose(found, model.predict(data)[8:, :500])


def test_no_test_output_reaches_a_fold_with_every_feature_on(small_network):
    model = zsr.DSIL(loss="squared", kernel_x="rbf", kernel_s="rbf", n_components=20, relevance=1)
    model.set_params(weights="targets", output_transform="log", floor=0)

    def run(data):
        problem = zsr.Problem(data, "NO2", EVERYTHING, SIDE)
        cv = zsr.PredefinedFolds([0] * 3 + [-1] * 6, np.where(np.arange(2016) // 168 % 3, -1, 0))
        result = zsr.cross_validate(model, problem, {"C": [1e-3, 1]}, cv)
        return result, result.intervals().compute()

    changed = small_network.copy(deep=True)
    changed.NO2[:3] = np.random.default_rng(0).uniform(0, 900, (3, 2016))
    (before, expected), (after, found) = run(small_network), run(changed)
    xr.testing.assert_identical(found, expected)
    pd.testing.assert_frame_equal(after.tuning, before.tuning, check_exact=True)

    # The training targets' readings at test hours serve prediction, and never fitting.
    changed.NO2[3:, :168] *= 2
    after, found = run(changed)
    pd.testing.assert_frame_equal(after.tuning, before.tuning, rtol=1e-9)
    xr.testing.assert_allclose(
        *(one.isel(time=slice(168, None)) for one in (found, expected)), rtol=1e-7
    )
    assert found.prediction[:, :168].mean() > 1.5 * expected.prediction[:, :168].mean()


def test_a_cluster_and_a_checkpoint_change_nothing(small_network, small_store, client, tmp_path):
    def run(data, **where):
        problem = zsr.Problem(data, "NO2", EVERYTHING, SIDE)
        return zsr.cross_validate(zsr.DSIL(loss="squared"), problem, {"C": [1e-3, 1]}, **where)

    expected = run(small_network).tuning
    for _ in range(2):
        found = run(zsr.open_store(small_store), client=client, checkpoint=tmp_path)
        pd.testing.assert_frame_equal(found.tuning, expected, rtol=1e-9)


def test_positions_are_checked_at_once(small_network):
    with pytest.raises(ValueError, match="no variable 'lat'"):
        zsr.Problem(small_network.drop_vars("lat"), "NO2", [zsr.NetworkReadings()])
    with pytest.raises(ValueError, match="geographic=False"):
        zsr.Problem(small_network, "NO2", [zsr.NetworkReadings(("traffic", "elevation"))])


def test_a_site_that_only_shares_a_stations_name_sees_it(small_network):
    model = zsr.IDW().fit(zsr.Problem(small_network, "NO2"))
    site = small_network[["lon", "lat", "time"]].isel(target=[0])
    site["lon"] = site.lon + 0.02
    expected = model.predict(site.assign_coords(target=["new"]), readings=small_network)
    with pytest.warns(UserWarning, match="lie elsewhere"):
        np.testing.assert_allclose(model.predict(site, readings=small_network), expected)


def test_a_site_far_from_the_network_is_flagged(small_network):
    model = zsr.IDW().fit(zsr.Problem(small_network, "NO2"))
    sites = small_network[["lon", "lat", "time"]].isel(target=[0, 1])
    sites = sites.assign(lon=sites.lon + np.array([0.001, 10])).assign_coords(target=["a", "b"])
    assert model.applicability(sites).remote.tolist() == [False, True]
    with pytest.warns(UserWarning, match="applicability: 'b'"):
        found = model.predict(sites, readings=small_network)
    assert found.applicable.values.tolist() == [True, False]
