"""`rank_sites` and `redundancy`, against dense Gaussian processes in plain NumPy."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from typer.testing import CliRunner

import zsr_dask as zsr
from tests.stations.oracle import dense
from zsr_dask.cli import app
from zsr_dask.stations import siting

pytestmark = pytest.mark.filterwarnings("ignore:Outside the area")


@pytest.fixture(scope="module")
def data():
    return zsr.synthetic_network(n_targets=24, days=21)


def fit(stations, y="NO2", network=True, **options):
    features = ["wind_speed", *[zsr.NetworkReadings()] * network]
    problem = zsr.Problem(stations, y, features, ["traffic"])
    return zsr.DSIL(loss="squared", **options).fit(problem)


@pytest.fixture(scope="module")
def model(data):
    return fit(data.isel(target=slice(10)))


@pytest.fixture(scope="module")
def table():
    """Sites with one exact value each, of which the first sixty are measured."""
    rng = np.random.default_rng(0)
    east, north, traffic, people = rng.uniform(size=(4, 90))
    level = np.sin(5 * east) + 2 * traffic + 0.1 * rng.normal(size=90)
    columns = {"temperature": level, "traffic": traffic, "people": people**4}
    return pd.DataFrame(columns | {"lon": east / 5, "lat": north / 5 + 50})


@pytest.fixture(scope="module")
def of_table(table):
    return zsr.AutoDSIL().fit(
        zsr.Problem(table[:60], "temperature", side=["traffic", "lon", "lat"])
    )


def variances(model, sites):
    found = model.predict_interval(sites, level=0.6826895)
    return ((found.upper - found.lower).values / 2) ** 2


@pytest.mark.parametrize("weights", [None, "people"])
def test_the_picks_are_those_of_a_dense_search(table, of_table, weights):
    sites, places = table[60:], of_table._state.unlimited.places
    points = places.description(of_table._state.describe(zsr.Problem(sites).data))
    covariance = dense(
        replace(places.levels, covariance=places.levels.covariance.thinned(8)), points
    )[1]
    deviation = np.sqrt(variances(of_table, sites) / covariance.diagonal())
    covariance *= np.outer(deviation, deviation)
    care = np.ones(30) if weights is None else sites.people.to_numpy()
    total = care @ covariance.diagonal()
    for label, row in of_table.rank_sites(sites, 3, weights=weights).iterrows():
        gains = care @ covariance**2 / covariance.diagonal().clip(1e-9)
        best = gains.argmax()
        assert label == sites.index[best]
        assert row.reduction == pytest.approx(gains[best] / total, rel=0.1)
        covariance -= np.outer(covariance[best], covariance[best]) / covariance[best, best]


def test_a_picks_promised_gain_is_what_update_gives(table, of_table):
    sites = table[60:]
    picks = of_table.rank_sites(sites, 8)
    # Each pick is as surprising as usual, which leaves the covariance as it was.
    measured = sites.loc[picks.index]
    surprises = np.sqrt(variances(of_table, measured)) * (-1) ** np.arange(8)
    measured["temperature"] = of_table.predict(measured).values + surprises
    left = variances(of_table.update(measured), sites).mean()
    assert picks.remaining.iloc[-1] == pytest.approx(np.sqrt(left), rel=0.1)
    assert picks.remaining.iloc[-1] < 0.85 * np.sqrt(variances(of_table, sites).mean())


def test_the_bias_is_that_of_kriging_each_station_from_the_others(table, of_table):
    levels = of_table._state.unlimited.places.levels
    inverse = np.linalg.inv(levels.covariance(levels.points, levels.points).mean(axis=0) + 1e4)
    expected = -(inverse @ levels.values[:, 0]) / inverse.diagonal()
    found = of_table.redundancy()
    assert found.loss.is_monotonic_increasing
    labels = levels.points.sites.astype(str)
    np.testing.assert_allclose(found.bias[labels], expected, atol=0.01)


def test_no_pick_is_at_a_station_or_beside_another_pick(table, of_table):
    posts = table[:5].set_axis([f"post {n}" for n in range(5)])
    twins = table.iloc[[70] * 4].assign(lon=table.lon[70] + 1e-6 * np.arange(4)).set_axis([*"abcd"])
    candidates = pd.concat([posts, twins, table[80:81].set_axis(["apart"])])
    assert "apart" in of_table.rank_sites(candidates, 2).index
    with pytest.raises(ValueError, match="there are 2 candidates"):
        of_table.rank_sites(candidates, 3)
    with pytest.raises(ValueError, match=r"'apart' are at \(0, 0\)"):
        of_table.rank_sites(candidates.assign(lon=[1] * 9 + [0], lat=[1] * 9 + [0]))


@pytest.mark.parametrize("network", [True, False])
def test_a_twin_is_missed_least_and_an_odd_station_most(data, network):
    twin = data.isel(target=[0]).assign_coords(target=["twin"])
    twin["NO2"] = twin.NO2 + np.random.default_rng(0).normal(0, 0.3, twin.NO2.shape)
    stations = xr.concat([data.isel(target=slice(10)), twin], "target", data_vars="minimal")
    stations.NO2[4] += 60
    found = fit(stations, network=network).redundancy()
    assert found.stand_in[:2].to_dict() == {"twin": "synthetic-000", "synthetic-000": "twin"}
    assert (found.index[-1], found.bias.iloc[-1]) == ("synthetic-004", pytest.approx(-60, abs=25))


def test_stations_and_copies_are_passed_over_in_any_order(data, model):
    sites = data.drop_dims("time")
    copies = sites.assign_coords(target=[f"the same as {one}" for one in sites.target.values])
    found = model.rank_sites(
        xr.concat([copies, sites.isel(target=slice(None, None, -1))], "target")
    )
    pd.testing.assert_frame_equal(found, model.rank_sites(sites.isel(target=slice(10, None))))
    np.testing.assert_array_equal(found.lon, sites.lon.sel(target=found.index))


def test_a_station_without_readings_is_closed(data, model):
    with pytest.warns(UserWarning, match="lack the training stations"):
        found = model.redundancy(readings=data.isel(target=slice(3, None)))
    assert {*found.index} == {*data.target.values[3:10]} >= {*found.stand_in}
    with pytest.warns(UserWarning, match="lack the training stations"):
        again = model.rank_sites(data.isel(target=[0, 1]), 1, readings=data.drop_isel(target=0))
    assert again.index.tolist() == ["synthetic-000"]


def test_some_candidates_stand_for_many(model, monkeypatch):
    sites = zsr.synthetic_network(n_targets=400, days=1).assign_coords(target=np.arange(400))
    exact = model.rank_sites(sites)
    monkeypatch.setattr(siting, "_ENTRIES", 400 * 100)
    assert model.rank_sites(sites).reduction.sum() > 0.95 * exact.reduction.sum()


def test_several_outputs_survive_saving(data, tmp_path):
    stations = data.assign(NOx=2 * data.NO2).isel(target=slice(6))
    problem = zsr.Problem(stations, ["NO2", "NOx"], ["wind_speed"], ["traffic"])
    model = zsr.AutoDSIL(1, 20).fit(problem)
    model.save(tmp_path / "model.zsr")
    loaded = zsr.load_model(tmp_path / "model.zsr")
    pd.testing.assert_frame_equal(found := loaded.rank_sites(data), model.rank_sites(data))
    pd.testing.assert_frame_equal(loaded.redundancy(), model.redundancy())
    np.testing.assert_allclose(found.remaining["NOx"], 2 * found.remaining["NO2"], rtol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, data: model.rank_sites(data, 0), "n must"),
        (lambda model, data: model.rank_sites(data, 15), "there are 14 candidates"),
        (lambda model, data: model.rank_sites(data.isel(target=[])), "from 1 to 100,000"),
        (lambda model, data: model.rank_sites(data.traffic), "Expected a Dataset"),
        (lambda model, data: model.rank_sites(data.drop_vars("traffic")), "traffic"),
        (lambda model, data: model.redundancy(readings=data.where(False)), "no value of 'NO2'"),
        (lambda _, data: fit(data, network=False).redundancy(readings=data), "leave readings out"),
        (lambda _, data: fit(data, side_scale=1).redundancy(), "has no station effect"),
        (lambda *_: zsr.AutoDSIL().redundancy(), "not fitted"),
    ],
)
def test_bad_input_is_refused(data, model, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(model, data)


def test_the_commands_read_a_table_and_write_one(data, model, tmp_path):
    saved, sites, table = (str(tmp_path / name) for name in ("a.zsr", "sites.csv", "out.csv"))
    model.save(saved)
    named = data.drop_dims("time").isel(target=slice(10, None))
    named = named.assign_coords(target=[f"={one}" for one in named.target.values])
    named.to_dataframe().rename_axis("station").to_csv(sites)
    run = CliRunner().invoke(app, ["rank-sites", saved, sites, "-n", "2", "--table", table])
    expected = model.rank_sites(named, 2)
    assert expected.index[1] in run.output
    np.testing.assert_allclose(pd.read_csv(table).reduction, expected.reduction, rtol=1e-4)
    assert not pd.read_csv(table).target.str.startswith("=").any()
    zsr.write_store(data, store := str(tmp_path / "network.zarr"))
    options = ["--readings", store, "--table", table, "--overwrite"]
    run = CliRunner().invoke(app, ["redundancy", saved, *options])
    assert pd.read_csv(table).target.tolist() == model.redundancy().index.tolist()
